//! Builds one nftables rule from expressions.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use holdfast_crds::{Address, Family};
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, Operator, Payload, Register,
    Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::{DefaultNla, Nla};

use crate::linux::netfilter::protocol_family;
use crate::linux::wire::icmp::Icmp;
use crate::model::connections::Hop;

/// The first of the registers of four bytes. Consecutive ones make up a concatenation.
const FIRST: Register = Register::Reg32_00;

// The attributes of expressions that the library does not have, from `linux/netfilter/nf_tables.h`.
/// The destination register of `ct`, `fib` and `numgen`.
const DREG: u16 = 1;
const CT_KEY: u16 = 2;
const CT_DIRECTION: u16 = 3;
const CT_SRC_IP: u32 = 19;
const CT_SRC_IP6: u32 = 21;
const CT_DST_IP: u32 = 20;
const CT_DST_IP6: u32 = 22;
const FIB_RESULT: u16 = 2;
const FIB_RESULT_ADDRTYPE: u32 = 3;
pub const FIB_FLAGS: u16 = 3;
pub const FIB_F_SADDR: u32 = 1;
const FIB_F_DADDR: u32 = 2;
pub const FIB_F_IIF: u32 = 8;
const NG_MODULUS: u16 = 2;
const NG_TYPE: u16 = 3;
const NAT_TYPE: u16 = 1;
const NAT_FAMILY: u16 = 2;
const NAT_REG_ADDR_MIN: u16 = 3;
const NAT_REG_PROTO_MIN: u16 = 5;
const NAT_REG_PROTO_MAX: u16 = 6;
const DUP_ADDRESS: u16 = 1;
const DUP_LINK: u16 = 2;
const REJECT_TYPE: u16 = 1;
const LOOKUP_FLAGS: u16 = 5;
const RT_KEY: u16 = 2;
const DYNSET_SET_NAME: u16 = 1;
const DYNSET_OP: u16 = 3;
const DYNSET_SREG_KEY: u16 = 4;
const EXTHDR_TYPE: u16 = 2;
const EXTHDR_OFFSET: u16 = 3;
const EXTHDR_LEN: u16 = 4;
const EXTHDR_OP: u16 = 6;
const EXTHDR_OP_TCPOPT: u32 = 1;
const EXTHDR_SREG: u16 = 7;
const HASH_SREG: u16 = 1;
const HASH_DREG: u16 = 2;
const HASH_LEN: u16 = 3;
const HASH_MODULUS: u16 = 4;
const HASH_SEED: u16 = 5;
const BYTEORDER_SREG: u16 = 1;
const BYTEORDER_DREG: u16 = 2;
const BYTEORDER_OP: u16 = 3;
const BYTEORDER_LEN: u16 = 4;
const BYTEORDER_SIZE: u16 = 5;
const PAYLOAD_SREG: u16 = 5;
const DYNSET_OP_DELETE: u32 = 2;
const TCP_OPTION_MSS: u8 = 2;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

// The bits of a connection's state.
pub const INVALID: u32 = 1;
pub const NEW: u32 = 1 << 3;

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

pub fn read_number(attributes: &[DefaultNla], kind: u16) -> Option<u32> {
    let attribute = attributes
        .iter()
        .find(|attribute| attribute.kind() == kind && attribute.value_len() == 4)?;
    let mut bytes = [0; 4];
    attribute.emit_value(&mut bytes);
    Some(u32::from_be_bytes(bytes))
}

pub fn value(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.into())
}

fn destination_field(family: Family) -> (u32, u32) {
    if family == Family::IPv4 { (16, 4) } else { (24, 16) }
}

fn register(place: u32) -> Register {
    (u32::from(FIRST) + place).into()
}

/// Values are loaded one after another, and then compared or looked up together.
#[derive(Clone, Default, PartialEq)]
pub struct Rule {
    pub expressions: Vec<Expressions>,
    /// The number of registers that have been loaded.
    loaded: u32,
}

pub fn rule() -> Rule {
    Rule::default()
}

fn other(name: &str, attributes: Vec<DefaultNla>) -> Expressions {
    Expressions::Other { expression_type: name.into(), attributes }
}

impl Rule {
    fn then(mut self, expression: Expressions) -> Self {
        self.expressions.push(expression);
        self.loaded = 0;
        self
    }

    /// Loads `length` bytes into the next free registers.
    fn load(mut self, length: u32, into: impl FnOnce(Register) -> Expressions) -> Self {
        self.expressions.push(into(register(self.loaded)));
        self.loaded += length.div_ceil(4);
        self
    }

    fn load_other(self, name: &str, length: u32, mut attributes: Vec<DefaultNla>) -> Self {
        self.load(length, |register| {
            attributes.push(number(DREG, register.into()));
            other(name, attributes)
        })
    }

    pub fn meta(self, key: i32) -> Self {
        self.load(4, |register| {
            Expressions::Meta(vec![
                Meta::Key((key as u32).into()),
                Meta::DestinationRegister(register),
            ])
        })
    }

    pub fn payload(self, base: i32, offset: u32, length: u32) -> Self {
        self.load(length, |register| {
            Expressions::Payload(vec![
                Payload::Base(base as u32),
                Payload::Offset(offset),
                Payload::Len(length),
                Payload::DestinationRegister(register),
            ])
        })
    }

    pub fn destination(self, family: Family) -> Self {
        let (offset, length) = destination_field(family);
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
    }

    /// Writes the address that has just been loaded over the destination, and mends no checksum.
    pub fn set_destination(self, family: Family) -> Self {
        let (offset, length) = destination_field(family);
        self.then(Expressions::Payload(vec![
            Payload::Base(libc::NFT_PAYLOAD_NETWORK_HEADER as u32),
            Payload::Offset(offset),
            Payload::Len(length),
            Payload::Other(number(PAYLOAD_SREG, FIRST.into())),
        ]))
    }

    /// Stores the value that has just been loaded.
    pub fn set_meta(self, key: i32) -> Self {
        self.then(Expressions::Meta(vec![
            Meta::Key((key as u32).into()),
            Meta::SourceRegister(FIRST),
        ]))
    }

    /// Begins a key with this address. See [`Self::set_has_zero`] for why it is no constant.
    pub fn address(self, address: Address) -> Self {
        let octets = address.octets();
        let mut rule = self.destination(address.family()).bitwise(&vec![0; octets.len()], &octets);
        rule.loaded = octets.len() as u32 / 4;
        rule
    }

    /// Matches `part` in every `whole` of the keys that have just been loaded, alike on every node.
    pub fn hashes_to(self, seed: u32, part: u32, whole: u32) -> Self {
        let hash = vec![
            number(HASH_SREG, FIRST.into()),
            number(HASH_DREG, FIRST.into()),
            number(HASH_LEN, 4 * self.loaded),
            number(HASH_MODULUS, whole),
            number(HASH_SEED, seed),
        ];
        // Values are compared byte by byte.
        let to_network = vec![
            number(BYTEORDER_SREG, FIRST.into()),
            number(BYTEORDER_DREG, FIRST.into()),
            number(BYTEORDER_OP, libc::NFT_BYTEORDER_HTON as u32),
            number(BYTEORDER_LEN, 4),
            number(BYTEORDER_SIZE, 4),
        ];
        self.then(other("hash", hash))
            .then(other("byteorder", to_network))
            .at_most(&(part - 1).to_be_bytes())
    }

    pub fn source(self, family: Family) -> Self {
        let (offset, length) = if family == Family::IPv4 { (12, 4) } else { (8, 16) };
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
    }

    pub fn source_port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2)
    }

    pub fn constant(self, bytes: &[u8]) -> Self {
        self.load(bytes.len() as u32, |register| {
            Expressions::Immediate(vec![
                Immediate::DestinationRegister(register),
                Immediate::Data(value(bytes)),
            ])
        })
    }

    /// The set, which is one of marks, has 0. nft crashes when it lists a rule that looks a
    /// constant up, so this computes it from a field.
    pub fn set_has_zero(self, set: &str) -> Self {
        self.meta(libc::NFT_META_MARK).bitwise(&[0; 4], &[0; 4]).found_in(set)
    }

    pub fn original_source(self, family: Family) -> Self {
        if family == Family::IPv4 {
            self.original(CT_SRC_IP, 4)
        } else {
            self.original(CT_SRC_IP6, 16)
        }
    }

    /// Loads the source that this node gives the connection's packets.
    pub fn translated_source(self, family: Family) -> Self {
        let (key, length) = if family == Family::IPv4 { (CT_DST_IP, 4) } else { (CT_DST_IP6, 16) };
        self.load_other(
            "ct",
            length,
            vec![number(CT_KEY, key), DefaultNla::new(CT_DIRECTION, vec![1])],
        )
    }

    /// Loads the neighbour to which a packet that has been routed is about to go.
    pub fn next_hop(self, family: Family) -> Self {
        let (key, length) = if family == Family::IPv4 { (1, 4) } else { (2, 16) };
        self.load_other("rt", length, vec![number(RT_KEY, key)])
    }

    /// Loads the bits of the packet's mark that are in `mask`.
    pub fn mark(self, mask: u32) -> Self {
        self.meta(libc::NFT_META_MARK).masked(&mask.to_ne_bytes())
    }

    /// Keeps only these bits of the value that has just been loaded.
    pub fn masked(self, mask: &[u8]) -> Self {
        self.bitwise(mask, &vec![0; mask.len()])
    }

    /// `key` is `NFT_META_IIFNAME` or `NFT_META_OIFNAME`.
    pub fn link_is(self, key: i32, name: &str) -> Self {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(libc::IFNAMSIZ, 0);
        self.meta(key).equals(&padded)
    }

    /// Has the kernel treat a frame for a multicast MAC as one for this node.
    pub fn take_frame(self) -> Self {
        self.constant(&[libc::PACKET_HOST]).set_meta(libc::NFT_META_PKTTYPE)
    }

    /// Lowers the maximum segment size in a SYN. The kernel never raises it.
    pub fn clamp_mss(self, size: u16) -> Self {
        let store = vec![
            DefaultNla::new(EXTHDR_TYPE, vec![TCP_OPTION_MSS]),
            number(EXTHDR_OFFSET, 2),
            number(EXTHDR_LEN, 2),
            number(EXTHDR_OP, EXTHDR_OP_TCPOPT),
            number(EXTHDR_SREG, FIRST.into()),
        ];
        let is_syn = self.tcp_flags().masked(&[SYN]).equals(&[SYN]);
        is_syn.constant(&size.to_be_bytes()).then(other("exthdr", store))
    }

    fn tcp_flags(self) -> Self {
        self.protocol(libc::IPPROTO_TCP).payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1)
    }

    pub fn destination_mac(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_LL_HEADER, 0, 6)
    }

    /// The packet came in an Ethernet frame, and this loads its source.
    pub fn source_mac(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_LL_HEADER, 6, 6)
    }

    pub fn protocol(self, protocol: i32) -> Self {
        self.meta(libc::NFT_META_L4PROTO).equals(&[protocol as u8])
    }

    /// The packet is the family's kind of ICMP, and of this type.
    pub fn icmp(self, family: Family, kind: u8) -> Self {
        self.protocol(Icmp::of(family).protocol)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1)
            .equals(&[kind])
    }

    /// The packet is TCP, and not the first of a connection.
    pub fn continues_tcp(self) -> Self {
        self.tcp_flags().masked(&[SYN | ACK]).differs_from(&[SYN])
    }

    /// The packet is the reset with which a kernel answers a SYN for a closed port. Only that has
    /// the sequence number 0 (RFC 9293, 3.10.7.1).
    pub fn refuses_tcp(self) -> Self {
        let is_reset = self.tcp_flags().equals(&[RST | ACK]);
        is_reset.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 4, 4).equals(&[0; 4])
    }

    /// The kernel has no entry for the packet's connection yet, or finds that the packet does not
    /// fit it.
    pub fn of_unknown_connection(self) -> Self {
        self.conntrack(libc::NFT_CT_STATE).has_bits(INVALID | NEW)
    }

    pub fn time_to_live(self, family: Family) -> Self {
        self.payload(
            libc::NFT_PAYLOAD_NETWORK_HEADER,
            if family == Family::IPv4 { 8 } else { 7 },
            1,
        )
    }

    pub fn port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
    }

    pub fn conntrack(self, key: i32) -> Self {
        self.load_other("ct", 4, vec![number(CT_KEY, key as u32)])
    }

    /// Loads a field of the connection's first packet, as it was before any NAT.
    fn original(self, key: u32, length: u32) -> Self {
        self.load_other(
            "ct",
            length,
            vec![number(CT_KEY, key), DefaultNla::new(CT_DIRECTION, vec![0])],
        )
    }

    /// Loads a port of the connection. `key` is `NFT_CT_PROTO_SRC` or `NFT_CT_PROTO_DST`, and
    /// `direction` is 0 for the first packet's ports and 1 for those of the replies.
    pub fn connection_port(self, key: i32, direction: u8) -> Self {
        let direction = DefaultNla::new(CT_DIRECTION, vec![direction]);
        self.load_other("ct", 2, vec![number(CT_KEY, key as u32), direction])
    }

    pub fn original_destination(self, family: Family) -> Self {
        if family == Family::IPv4 {
            self.original(CT_DST_IP, 4)
        } else {
            self.original(CT_DST_IP6, 16)
        }
    }

    pub fn original_port(self) -> Self {
        self.connection_port(libc::NFT_CT_PROTO_DST, 0)
    }

    fn compare(self, operator: Operator, bytes: &[u8]) -> Self {
        self.then(Expressions::Cmp(vec![
            Cmp::SourceRegister(FIRST),
            Cmp::Op(operator),
            Cmp::Data(value(bytes)),
        ]))
    }

    pub fn equals(self, value: &[u8]) -> Self {
        self.compare(Operator::Equal, value)
    }

    pub fn differs_from(self, value: &[u8]) -> Self {
        self.compare(Operator::NotEqual, value)
    }

    pub fn found_in(self, set: &str) -> Self {
        self.then(Expressions::Lookup(vec![Lookup::Set(set.into()), Lookup::SourceRegister(FIRST)]))
    }

    pub fn missing_from(self, set: &str) -> Self {
        let inverted = Lookup::Other(number(LOOKUP_FLAGS, libc::NFT_LOOKUP_F_INV as u32));
        self.then(Expressions::Lookup(vec![
            Lookup::Set(set.into()),
            Lookup::SourceRegister(FIRST),
            inverted,
        ]))
    }

    /// Replaces the key that has just been loaded by its value in the map.
    pub fn mapped_by(self, map: &str) -> Self {
        self.look_up_into(map, FIRST)
    }

    /// Takes the verdict that the map has for the key that has just been loaded, if it has one.
    pub fn decided_by(self, map: &str) -> Self {
        self.look_up_into(map, Register::Verdict)
    }

    fn look_up_into(self, map: &str, register: Register) -> Self {
        self.then(Expressions::Lookup(vec![
            Lookup::Set(map.into()),
            Lookup::SourceRegister(FIRST),
            Lookup::DestinationRegister(register),
        ]))
    }

    /// Puts the key that has just been loaded into the set.
    pub fn noted_in(self, set: &str) -> Self {
        self.change_set(set, libc::NFT_DYNSET_OP_UPDATE as u32)
    }

    pub fn removed_from(self, set: &str) -> Self {
        self.change_set(set, DYNSET_OP_DELETE)
    }

    fn change_set(self, set: &str, operation: u32) -> Self {
        let update = vec![
            DefaultNla::new(DYNSET_SET_NAME, [set.as_bytes(), &[0]].concat()),
            number(DYNSET_OP, operation),
            number(DYNSET_SREG_KEY, FIRST.into()),
        ];
        self.then(other("dynset", update))
    }

    /// The port that has just been loaded is one of these.
    pub fn within(self, ports: &RangeInclusive<u16>) -> Self {
        self.at_least(&ports.start().to_be_bytes()).at_most(&ports.end().to_be_bytes())
    }

    pub fn at_least(self, value: &[u8]) -> Self {
        self.compare((libc::NFT_CMP_GTE as u32).into(), value)
    }

    pub fn at_most(self, value: &[u8]) -> Self {
        self.compare((libc::NFT_CMP_LTE as u32).into(), value)
    }

    fn bitwise(self, mask: &[u8], xor: &[u8]) -> Self {
        self.then(Expressions::Bitwise(vec![
            Bitwise::SourceRegister(FIRST),
            Bitwise::DestinationRegister(FIRST),
            Bitwise::Length(mask.len() as u32),
            Bitwise::Mask(value(mask)),
            Bitwise::Xor(value(xor)),
        ]))
    }

    pub fn has_bits(self, bits: u32) -> Self {
        self.bitwise(&bits.to_ne_bytes(), &[0; 4]).differs_from(&[0; 4])
    }

    pub fn lacks_bits(self, bits: u32) -> Self {
        self.bitwise(&bits.to_ne_bytes(), &[0; 4]).equals(&[0; 4])
    }

    pub fn family(self, family: Family) -> Self {
        self.meta(libc::NFT_META_NFPROTO).equals(&[protocol_family(family) as u8])
    }

    /// The packet is for an address that this node has.
    pub fn for_local_address(self) -> Self {
        let address_type =
            vec![number(FIB_RESULT, FIB_RESULT_ADDRTYPE), number(FIB_FLAGS, FIB_F_DADDR)];
        self.load_other("fib", 4, address_type).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// Matches one packet in every `count`.
    pub fn one_in(self, count: usize) -> Self {
        let counter = vec![
            number(NG_MODULUS, count as u32),
            number(NG_TYPE, libc::NFT_NG_INCREMENTAL as u32),
        ];
        self.load_other("numgen", 4, counter).equals(&[0; 4])
    }

    pub fn set_mark(self, mask: u32, bits: u32) -> Self {
        self.meta(libc::NFT_META_MARK)
            .bitwise(&(!mask).to_ne_bytes(), &bits.to_ne_bytes())
            .set_meta(libc::NFT_META_MARK)
    }

    fn immediate(self, register: Register, data: DataAttribute) -> Self {
        self.then(Expressions::Immediate(vec![
            Immediate::DestinationRegister(register),
            Immediate::Data(data),
        ]))
    }

    pub fn dnat(self, to: SocketAddr) -> Self {
        let nat = vec![
            number(NAT_TYPE, libc::NFT_NAT_DNAT as u32),
            number(NAT_FAMILY, protocol_family(Family::of(to.ip())) as u32),
            number(NAT_REG_ADDR_MIN, FIRST.into()),
            number(NAT_REG_PROTO_MIN, register(4).into()),
        ];
        self.immediate(FIRST, value(&Address(to.ip()).octets()))
            .immediate(register(4), value(&to.port().to_be_bytes()))
            .then(other("nat", nat))
    }

    /// Translates the source to the address that has just been loaded. The port stays as it is if
    /// it is free, and one of `ports` where those are given.
    pub fn snat(mut self, family: Family, ports: Option<&RangeInclusive<u16>>) -> Self {
        let mut nat = vec![
            number(NAT_TYPE, libc::NFT_NAT_SNAT as u32),
            number(NAT_FAMILY, protocol_family(family) as u32),
            number(NAT_REG_ADDR_MIN, FIRST.into()),
        ];
        if let Some(ports) = ports {
            self = self
                .immediate(register(4), value(&ports.start().to_be_bytes()))
                .immediate(register(5), value(&ports.end().to_be_bytes()));
            nat.push(number(NAT_REG_PROTO_MIN, register(4).into()));
            nat.push(number(NAT_REG_PROTO_MAX, register(5).into()));
        }
        self.then(other("nat", nat))
    }

    /// Sends the packet to a neighbour as it is, whatever the routes say.
    pub fn pass_to(self, hop: Hop) -> Self {
        let dup = vec![number(DUP_ADDRESS, FIRST.into()), number(DUP_LINK, register(4).into())];
        self.immediate(FIRST, value(&Address(hop.ip).octets()))
            .immediate(register(4), value(&hop.link.to_ne_bytes()))
            .then(other("dup", dup))
            .discard()
    }

    pub fn reset(self) -> Self {
        self.then(other("reject", vec![number(REJECT_TYPE, libc::NFT_REJECT_TCP_RST as u32)]))
    }

    pub fn untrack(self) -> Self {
        self.then(other("notrack", Vec::new()))
    }

    pub fn masquerade(self) -> Self {
        self.then(other("masq", Vec::new()))
    }

    fn verdict(self, verdict: Vec<VerdictAttribute>) -> Self {
        self.immediate(Register::Verdict, DataAttribute::Verdict(verdict))
    }

    pub fn accept(self) -> Self {
        self.verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_ACCEPT as u32))])
    }

    pub fn discard(self) -> Self {
        self.verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_DROP as u32))])
    }

    /// Returns to the chain that has jumped to this one.
    pub fn go_back(self) -> Self {
        self.verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NFT_RETURN as u32))])
    }

    /// Goes on in the chain, and does not come back.
    pub fn go_to(self, chain: &str) -> Self {
        self.verdict(vec![
            VerdictAttribute::Code(Verdict::Other(libc::NFT_GOTO as u32)),
            VerdictAttribute::Chain(chain.into()),
        ])
    }

    pub fn jump(self, chain: &str) -> Self {
        self.immediate(Register::Verdict, jump_to(chain))
    }
}

pub fn jump_to(chain: &str) -> DataAttribute {
    DataAttribute::Verdict(vec![
        VerdictAttribute::Code(Verdict::Jump),
        VerdictAttribute::Chain(chain.into()),
    ])
}
