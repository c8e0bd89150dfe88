//! The few nftables objects and expressions that Holdfast uses. Numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::{IpAddr, SocketAddr};

use holdfast_crds::{Address, Family};
use libc::{
    NFT_MSG_DELSETELEM, NFT_MSG_DELTABLE, NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE, NFT_MSG_NEWSET, NFT_MSG_NEWSETELEM,
    NFT_MSG_NEWTABLE,
};

use super::netlink::{Attributes, Message};

/// Registers of four bytes each, from the first. Consecutive ones make up a concatenation.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;
/// One message's elements must fit an attribute, whose length has 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 1000;

fn with() -> Attributes {
    Attributes::default()
}

pub fn request(kind: i32, flags: i32, family: i32, attributes: Attributes) -> Message {
    Message { kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, family, attributes }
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
    pub fn message(self, kind: i32, flags: i32, build: impl FnOnce(Attributes) -> Attributes) -> Message {
        request(kind, flags, self.family, build(with().text(1, self.name)))
    }

    pub fn create(self) -> Message {
        self.message(NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, |table| table)
    }

    /// Deleting a table that does not exist would fail the batch.
    pub fn remove(self) -> [Message; 2] {
        [self.create(), self.message(NFT_MSG_DELTABLE, 0, |table| table)]
    }

    /// `hook` is the chain's type, its hook and its priority.
    pub fn chain(self, name: &str, hook: Option<(&str, i32, i32)>) -> Message {
        self.message(NFT_MSG_NEWCHAIN, libc::NLM_F_CREATE, |chain| match hook {
            None => chain.text(3, name),
            Some((kind, hook, priority)) => {
                chain.text(3, name).nest(4, with().number(1, hook as u32).number(2, priority as u32)).text(7, kind)
            }
        })
    }

    pub fn rule(self, chain: &str, rule: Rule) -> Message {
        self.message(NFT_MSG_NEWRULE, libc::NLM_F_CREATE | libc::NLM_F_APPEND, |new| {
            new.text(2, chain).nest(4, Attributes::list(rule.expressions))
        })
    }

    pub fn set(self, name: &str, id: u32, key: &[Part]) -> Message {
        let (kind, length) =
            key.iter().map(|part| part.layout()).fold((0, 0), |all, part| (all.0 << 6 | part.0, all.1 + part.1));
        self.message(NFT_MSG_NEWSET, libc::NLM_F_CREATE, |set| {
            set.text(2, name).number(4, kind).number(5, length).number(10, id)
        })
    }

    pub fn lookup(self, set: &str, key: &[u8]) -> Message {
        let list = Attributes::list([with().nest(1, with().bytes(1, key))]);
        self.message(libc::NFT_MSG_GETSETELEM, 0, |elements| elements.text(2, set).nest(3, list))
    }

    pub fn elements(self, set: &str, add: bool, keys: &[Vec<u8>]) -> impl Iterator<Item = Message> {
        keys.chunks(ELEMENTS_PER_MESSAGE).map(move |keys| {
            let list = Attributes::list(keys.iter().map(|key| with().nest(1, with().bytes(1, key))));
            let (kind, flags) = if add { (NFT_MSG_NEWSETELEM, libc::NLM_F_CREATE) } else { (NFT_MSG_DELSETELEM, 0) };
            self.message(kind, flags, |elements| elements.text(2, set).nest(3, list))
        })
    }
}

/// Values are loaded one after another, and then compared or looked up together.
#[derive(Clone, Default)]
pub struct Rule {
    expressions: Vec<Attributes>,
    loaded: u32,
}

impl Rule {
    fn then(mut self, name: &str, data: Attributes) -> Self {
        self.expressions.push(with().text(1, name).nest(2, data));
        self.loaded = 0;
        self
    }

    fn load(self, name: &str, length: u32, data: Attributes) -> Self {
        let loaded = self.loaded;
        Self { loaded: loaded + length.div_ceil(4), ..self.then(name, data.number(1, REGISTER + loaded)) }
    }

    pub fn meta(self, key: i32) -> Self {
        self.load("meta", 4, with().number(2, key as u32))
    }

    pub fn payload(self, base: i32, offset: u32, length: u32) -> Self {
        self.load("payload", length, with().number(2, base as u32).number(3, offset).number(4, length))
    }

    pub fn destination(self, family: Family) -> Self {
        let (offset, length) = if family == Family::IPv4 { (16, 4) } else { (24, 16) };
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
    }

    pub fn port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
    }

    pub fn conntrack(self, key: i32) -> Self {
        self.load("ct", 4, with().number(2, key as u32))
    }

    /// Where the connection's first packet was going, before any NAT.
    pub fn original_destination(self, family: Family) -> Self {
        let (key, length) = if family == Family::IPv4 { (20, 4) } else { (22, 16) };
        self.load("ct", length, with().number(2, key).bytes(3, &[0]))
    }

    pub fn original_port(self) -> Self {
        self.load("ct", 2, with().number(2, libc::NFT_CT_PROTO_DST as u32).bytes(3, &[0]))
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        self.then("cmp", with().number(1, REGISTER).number(2, operator as u32).nest(3, with().bytes(1, value)))
    }

    pub fn equals(self, value: &[u8]) -> Self {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    pub fn differs_from(self, value: &[u8]) -> Self {
        self.compare(libc::NFT_CMP_NEQ, value)
    }

    pub fn found_in(self, set: &str) -> Self {
        self.then("lookup", with().text(1, set).number(2, REGISTER))
    }

    fn bitwise(self, mask: u32, xor: u32) -> Self {
        let value = |bits: u32| with().bytes(1, &bits.to_ne_bytes());
        self.then(
            "bitwise",
            with().number(1, REGISTER).number(2, REGISTER).number(3, 4).nest(4, value(mask)).nest(5, value(xor)),
        )
    }

    pub fn has_bits(self, bits: u32) -> Self {
        self.bitwise(bits, 0).differs_from(&[0; 4])
    }

    pub fn family(self, family: Family) -> Self {
        self.meta(libc::NFT_META_NFPROTO).equals(&[protocol_family(family) as u8])
    }

    /// The packet is for an address that this node has.
    pub fn for_local_address(self) -> Self {
        // The result is the address type, for the destination.
        self.load("fib", 4, with().number(2, 3).number(3, 2)).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// Matches one packet in every `count`.
    pub fn one_in(self, count: usize) -> Self {
        self.load("numgen", 4, with().number(2, count as u32).number(3, libc::NFT_NG_INCREMENTAL as u32))
            .equals(&[0; 4])
    }

    pub fn set_mark(self, mask: u32, bits: u32) -> Self {
        let mark = with().number(2, libc::NFT_META_MARK as u32).number(3, REGISTER);
        self.meta(libc::NFT_META_MARK).bitwise(!mask, bits).then("meta", mark)
    }

    pub fn dnat(self, to: SocketAddr) -> Self {
        let (ip, family): (IpAddr, _) = (to.ip(), protocol_family(Family::of(to.ip())));
        let immediate = |register: u32, value: &[u8]| with().number(1, register).nest(2, with().bytes(1, value));
        let nat = with()
            .number(1, libc::NFT_NAT_DNAT as u32)
            .number(2, family as u32)
            .number(3, REGISTER)
            .number(5, REGISTER + 4);
        self.then("immediate", immediate(REGISTER, &Address(ip).octets()))
            .then("immediate", immediate(REGISTER + 4, &to.port().to_be_bytes()))
            .then("nat", nat)
    }

    pub fn masquerade(self) -> Self {
        self.then("masq", with())
    }

    fn verdict(self, verdict: Attributes) -> Self {
        self.then("immediate", with().number(1, libc::NFT_REG_VERDICT as u32).nest(2, with().nest(2, verdict)))
    }

    pub fn accept(self) -> Self {
        self.verdict(with().number(1, libc::NF_ACCEPT as u32))
    }

    pub fn discard(self) -> Self {
        self.verdict(with().number(1, libc::NF_DROP as u32))
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(with().number(1, libc::NFT_JUMP as u32).text(2, chain))
    }
}

pub fn protocol_family(family: Family) -> i32 {
    if family == Family::IPv4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }
}
