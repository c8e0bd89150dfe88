//! The few nftables objects and expressions that Holdfast uses.

use std::net::SocketAddr;
use std::time::Duration;

use holdfast_crds::{Address, Family};
use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, HookNumber, Immediate, ListAttribute,
    Lookup, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register, RuleAttribute, RuleMessage, SetAttribute,
    SetElementAttribute, SetElementList, SetElementMessage, SetFlags, SetMessage, TableAttribute, TableMessage,
    Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::{DefaultNla, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, Nla};

use crate::linux::netfilter::{Message, protocol_family};
use crate::model::care::Hop;

/// The first of the registers of four bytes. Consecutive ones make up a concatenation.
const FIRST: Register = Register::Reg32_00;
/// One message's elements must fit an attribute, whose length has 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 1000;

// The attributes of expressions that the library does not have, from `linux/netfilter/nf_tables.h`.
/// The destination register of `ct`, `fib` and `numgen`.
const DREG: u16 = 1;
const CT_KEY: u16 = 2;
const CT_DIRECTION: u16 = 3;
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
const DUP_ADDRESS: u16 = 1;
const DUP_LINK: u16 = 2;
const REJECT_TYPE: u16 = 1;

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

pub fn read_number(attributes: &[DefaultNla], kind: u16) -> Option<u32> {
    let attribute = attributes.iter().find(|attribute| attribute.kind() == kind && attribute.value_len() == 4)?;
    let mut bytes = [0; 4];
    attribute.emit_value(&mut bytes);
    Some(u32::from_be_bytes(bytes))
}

pub fn list_rules(family: i32, table: &str) -> Message {
    let attributes = vec![RuleAttribute::Table(table.into())];
    Message::new(family, NLM_F_DUMP, NfTablesMessage::GetRule(RuleMessage { attributes }))
}

fn value(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.into())
}

fn register(place: u32) -> Register {
    (u32::from(FIRST) + place).into()
}

/// The parts of a set's key: the type by which `nft list` shows each, and its length in the key.
#[derive(Clone, Copy)]
pub enum Part {
    Address(Family),
    Protocol,
    Port,
    Link,
}

impl Part {
    fn layout(self) -> (u32, u32) {
        match self {
            Self::Address(Family::IPv4) => (7, 4),
            Self::Address(Family::IPv6) => (8, 16),
            Self::Protocol => (12, 4),
            Self::Port => (13, 4),
            Self::Link => (20, 4),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Table {
    pub family: i32,
    pub name: &'static str,
}

impl Table {
    pub fn create(self) -> Message {
        Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewTable(self.named()))
    }

    /// Deleting a table that does not exist would fail the batch, so it is created first.
    pub fn remove(self) -> [Message; 2] {
        [self.create(), Message::new(self.family, 0, NfTablesMessage::DeleteTable(self.named()))]
    }

    /// It fails if there is no such table.
    pub fn look_up(self) -> Message {
        Message::new(self.family, 0, NfTablesMessage::GetTable(self.named()))
    }

    fn named(self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.name.into())] }
    }

    /// `hook` is the chain's type, its hook and its priority.
    pub fn chain(self, name: &str, hook: Option<(&str, i32, i32)>) -> Message {
        let mut attributes = vec![ChainAttribute::Table(self.name.into()), ChainAttribute::Name(name.into())];
        if let Some((kind, hook, priority)) = hook {
            attributes.push(ChainAttribute::Hook(vec![
                Hook::Number(HookNumber::Other(hook as u32)),
                Hook::Priority(priority as u32),
            ]));
            attributes.push(ChainAttribute::Type(kind.into()));
        }
        Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewChain(ChainMessage { attributes }))
    }

    pub fn rule(self, chain: &str, rule: Rule) -> Message {
        let expressions = RuleAttribute::Expressions(rule.expressions.into_iter().map(Into::into).collect());
        let attributes = vec![RuleAttribute::Table(self.name.into()), RuleAttribute::Chain(chain.into()), expressions];
        Message::new(self.family, NLM_F_CREATE | NLM_F_APPEND, NfTablesMessage::NewRule(RuleMessage { attributes }))
    }

    pub fn list_rules(self) -> Message {
        list_rules(self.family, self.name)
    }

    pub fn set(self, name: &str, id: u32, key: &[Part]) -> Message {
        self.set_with(name, id, key, Vec::new())
    }

    /// A set whose elements last only for `lifetime`.
    pub fn timed_set(self, name: &str, id: u32, key: &[Part], lifetime: Duration) -> Message {
        self.set_with(
            name,
            id,
            key,
            vec![SetAttribute::Flags(SetFlags::Timeout), SetAttribute::Timeout(lifetime.as_millis() as u64)],
        )
    }

    fn set_with(self, name: &str, id: u32, key: &[Part], mut attributes: Vec<SetAttribute>) -> Message {
        // The type of a concatenation has six bits for the type of each part.
        let kind = key.iter().fold(0, |kind, part| kind << 6 | part.layout().0);
        let length = key.iter().map(|part| part.layout().1).sum();
        attributes.extend([
            SetAttribute::Table(self.name.into()),
            SetAttribute::Name(name.into()),
            SetAttribute::KeyType(kind),
            SetAttribute::KeyLen(length),
            SetAttribute::Id(id),
        ]);
        Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewSet(SetMessage { attributes }))
    }

    fn keys_of(self, set: &str, keys: &[Vec<u8>]) -> SetElementMessage {
        let mut attributes = vec![SetElementList::Table(self.name.into()), SetElementList::Set(set.into())];
        if !keys.is_empty() {
            let element = |key: &Vec<u8>| ListAttribute::Element(vec![SetElementAttribute::Key(value(key))]);
            attributes.push(SetElementList::Elements(keys.iter().map(element).collect()));
        }
        SetElementMessage { attributes }
    }

    /// It fails if the set lacks the key.
    pub fn lookup(self, set: &str, key: &[u8]) -> Message {
        Message::new(self.family, 0, NfTablesMessage::GetSetElement(self.keys_of(set, &[key.into()])))
    }

    pub fn list_elements(self, set: &str) -> Message {
        Message::new(self.family, NLM_F_DUMP, NfTablesMessage::GetSetElement(self.keys_of(set, &[])))
    }

    pub fn flush(self, set: &str) -> Message {
        Message::new(self.family, 0, NfTablesMessage::DeleteSetElement(self.keys_of(set, &[])))
    }

    /// Adds the keys to the set, or else removes them.
    pub fn elements(self, set: &str, add: bool, keys: &[Vec<u8>]) -> impl Iterator<Item = Message> {
        keys.chunks(ELEMENTS_PER_MESSAGE).map(move |keys| {
            if add {
                Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewSetElement(self.keys_of(set, keys)))
            } else {
                Message::new(self.family, 0, NfTablesMessage::DeleteSetElement(self.keys_of(set, keys)))
            }
        })
    }
}

/// Values are loaded one after another, and then compared or looked up together.
#[derive(Clone, Default)]
pub struct Rule {
    expressions: Vec<Expressions>,
    /// The number of registers that have been loaded.
    loaded: u32,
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
            Expressions::Meta(vec![Meta::Key((key as u32).into()), Meta::DestinationRegister(register)])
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
        let (offset, length) = if family == Family::IPv4 { (16, 4) } else { (24, 16) };
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
    }

    /// The packet came in an Ethernet frame, and this loads its source.
    pub fn source_mac(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_LL_HEADER, 6, 6)
    }

    pub fn protocol(self, protocol: i32) -> Self {
        self.meta(libc::NFT_META_L4PROTO).equals(&[protocol as u8])
    }

    /// The packet is TCP, and not the first of a connection.
    pub fn continues_tcp(self) -> Self {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        let flags = self.protocol(libc::IPPROTO_TCP).payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
        flags.bitwise(&[SYN | ACK], &[0]).differs_from(&[SYN])
    }

    /// The kernel has no entry for the packet's connection yet, or finds that the packet does not fit it.
    pub fn is_unknown(self) -> Self {
        const INVALID: u32 = 1;
        const NEW: u32 = 1 << 3;
        self.conntrack(libc::NFT_CT_STATE).has_bits(INVALID | NEW)
    }

    pub fn time_to_live(self, family: Family) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, if family == Family::IPv4 { 8 } else { 7 }, 1)
    }

    pub fn port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
    }

    pub fn conntrack(self, key: i32) -> Self {
        self.load_other("ct", 4, vec![number(CT_KEY, key as u32)])
    }

    /// Loads a field of the connection's first packet, as it was before any NAT.
    fn original(self, key: u32, length: u32) -> Self {
        self.load_other("ct", length, vec![number(CT_KEY, key), DefaultNla::new(CT_DIRECTION, vec![0])])
    }

    pub fn original_destination(self, family: Family) -> Self {
        if family == Family::IPv4 { self.original(CT_DST_IP, 4) } else { self.original(CT_DST_IP6, 16) }
    }

    pub fn original_port(self) -> Self {
        self.original(libc::NFT_CT_PROTO_DST as u32, 2)
    }

    fn compare(self, operator: Operator, bytes: &[u8]) -> Self {
        self.then(Expressions::Cmp(vec![Cmp::SourceRegister(FIRST), Cmp::Op(operator), Cmp::Data(value(bytes))]))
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

    pub fn is_at_most(self, value: &[u8]) -> Self {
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
        let address_type = vec![number(FIB_RESULT, FIB_RESULT_ADDRTYPE), number(FIB_FLAGS, FIB_F_DADDR)];
        self.load_other("fib", 4, address_type).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// Matches one packet in every `count`.
    pub fn one_in(self, count: usize) -> Self {
        let counter = vec![number(NG_MODULUS, count as u32), number(NG_TYPE, libc::NFT_NG_INCREMENTAL as u32)];
        self.load_other("numgen", 4, counter).equals(&[0; 4])
    }

    pub fn set_mark(self, mask: u32, bits: u32) -> Self {
        let store = Expressions::Meta(vec![Meta::Key(MetaKey::Mark), Meta::SourceRegister(FIRST)]);
        self.meta(libc::NFT_META_MARK).bitwise(&(!mask).to_ne_bytes(), &bits.to_ne_bytes()).then(store)
    }

    fn immediate(self, register: Register, data: DataAttribute) -> Self {
        self.then(Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)]))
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

    /// Translates the source to the address that has just been loaded.
    pub fn snat(self, family: Family) -> Self {
        let nat = vec![
            number(NAT_TYPE, libc::NFT_NAT_SNAT as u32),
            number(NAT_FAMILY, protocol_family(family) as u32),
            number(NAT_REG_ADDR_MIN, FIRST.into()),
        ];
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

    pub fn and(mut self, more: &Self) -> Self {
        self.expressions.extend(more.expressions.iter().cloned());
        self
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(vec![VerdictAttribute::Code(Verdict::Jump), VerdictAttribute::Chain(chain.into())])
    }
}
