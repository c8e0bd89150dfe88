//! Prints a table for snapshot tests, in words close to those of `nft list`.
//!
//! The printer reads the bytes that the kernel would get, and its numbers are those of
//! `linux/netfilter/nf_tables.h`. An expression or attribute that it does not know is printed in
//! hexadecimal, so every change to a rule shows.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use holdfast_crds::Mac;
use rtnetlink::packet_core::{NetlinkBuffer, NlasIterator};

use super::contents::Contents;
use super::nft::Table;
use super::ruleset::{Definition, Element};
use crate::linux::netfilter::Message;

/// Adds the elements that a managed table would send after its definition.
pub fn with_elements(table: Table, mut all: Definition, elements: Vec<Element>) -> Definition {
    for (set, key) in elements {
        all.fixed.extend(table.elements(&set, true, &[key]));
    }
    all
}

pub fn render_contents(contents: &Contents, table: Table) -> String {
    render(&Definition {
        fixed: contents.changes_from(&Contents::default(), table),
        ..Definition::default()
    })
}

pub fn render(definition: &Definition) -> String {
    let mut listing = Listing::default();
    // A definition has no messages for these sets, and their table makes no difference here.
    let any_table = Table { family: libc::NFPROTO_UNSPEC, name: "" };
    for (name, key) in &definition.sets {
        listing.read(&any_table.set(name, 0, key));
    }
    for message in definition.fixed.iter().chain(&definition.chains).chain(&definition.rules) {
        listing.read(message);
    }
    let mut text = format!("table {} {{\n", listing.table);
    for (heading, lines) in &listing.blocks {
        text += &format!("    {heading} {{\n");
        for line in lines {
            text += &format!("        {line}\n");
        }
        text += "    }\n";
    }
    text + "}\n"
}

/// The attributes of a message that have not been printed yet.
struct Attributes(Vec<(u16, Vec<u8>)>);

impl Attributes {
    fn parse(bytes: &[u8]) -> Self {
        let all = NlasIterator::new(bytes).map(Result::unwrap);
        Self(all.map(|attribute| (attribute.kind(), attribute.value().to_vec())).collect())
    }

    fn take(&mut self, kind: u16) -> Option<Vec<u8>> {
        let place = self.0.iter().position(|attribute| attribute.0 == kind)?;
        Some(self.0.remove(place).1)
    }

    fn number(&mut self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(self.take(kind)?.try_into().ok()?))
    }

    fn text(&mut self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(&self.take(kind)?).trim_end_matches('\0').into())
    }

    fn nested(&mut self, kind: u16) -> Option<Self> {
        Some(Self::parse(&self.take(kind)?))
    }

    /// The bytes of an `NFTA_DATA_VALUE`.
    fn data(&mut self, kind: u16) -> Option<Vec<u8>> {
        self.nested(kind)?.take(1)
    }

    fn list(&mut self, kind: u16) -> Vec<Self> {
        let items = self.nested(kind).into_iter().flat_map(|list| list.0);
        items.map(|(_, item)| Self::parse(&item)).collect()
    }

    fn rest(&self) -> Option<String> {
        let all = self.0.iter().map(|(kind, value)| format!("{kind}: {}", hex(value)));
        (!self.0.is_empty()).then(|| format!("({})", Vec::from_iter(all).join(", ")))
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold("0x".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// The word for a number, from a list such as `1=icmp 6=tcp`.
fn word(number: u32, words: &str) -> String {
    let prefix = format!("{number}=");
    let found = words.split(' ').find_map(|entry| entry.strip_prefix(&prefix));
    found.map_or(number.to_string(), String::from)
}

/// The words for each bit that is set.
fn flags(bits: u32, words: &str) -> String {
    let set = (0..32).map(|place| 1 << place).filter(|bit| bits & bit != 0);
    let all = Vec::from_iter(set.map(|bit| word(bit, words)));
    if all.is_empty() { "0".into() } else { all.join("|") }
}

/// How the bytes of a field are written.
#[derive(Clone, Copy)]
enum Format {
    Bytes,
    Address,
    /// A number in the network's byte order.
    Number,
    Mark,
    Text,
    /// A number in the host's byte order, with the words for its values.
    Words(&'static str),
    Flags(&'static str),
}

const HOST_NUMBER: Format = Format::Words("");
const PROTOCOL: Format = Format::Words("1=icmp 6=tcp 17=udp 58=ipv6-icmp 132=sctp");
const FAMILIES: &str = "1=inet 2=ip 3=arp 10=ip6";

impl Format {
    fn show(self, bytes: &[u8]) -> String {
        let host = match *bytes {
            [byte] => Some(byte.into()),
            _ => bytes.try_into().ok().map(u32::from_ne_bytes),
        };
        match (self, host, bytes.len()) {
            (Self::Address, _, 4) => Ipv4Addr::from_octets(bytes.try_into().unwrap()).to_string(),
            (Self::Address, _, 6) => Mac(bytes.try_into().unwrap()).to_string(),
            (Self::Address, _, 16) => Ipv6Addr::from_octets(bytes.try_into().unwrap()).to_string(),
            (Self::Number, _, ..=4) => {
                bytes.iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte)).to_string()
            }
            (Self::Text, ..) => String::from_utf8_lossy(bytes).trim_end_matches('\0').into(),
            (Self::Mark, Some(mark), _) => format!("{mark:#010x}"),
            (Self::Words(words), Some(number), _) => word(number, words),
            (Self::Flags(words), Some(bits), _) => flags(bits, words),
            _ => hex(bytes),
        }
    }
}

/// The name, format and length of each part of a set's key.
type Key = Vec<(String, Format, usize)>;

fn key_of(mut kind: u32, length: usize) -> Key {
    let mut key = Key::new();
    while kind != 0 {
        let (name, format, length) = match kind & 0x3f {
            7 => ("ipv4_addr", Format::Address, 4),
            8 => ("ipv6_addr", Format::Address, 16),
            9 => ("ether_addr", Format::Address, 6),
            12 => ("inet_proto", PROTOCOL, 1),
            13 => ("inet_service", Format::Number, 2),
            19 => ("mark", Format::Mark, 4),
            20 => ("iface_index", HOST_NUMBER, 4),
            _ => return vec![(format!("{kind:#x}"), Format::Bytes, length)],
        };
        key.insert(0, (name.into(), format, length));
        kind >>= 6;
    }
    key
}

fn show_key(key: &Key, mut bytes: &[u8]) -> String {
    let mut parts = Vec::new();
    for (_, format, length) in key {
        parts.push(format.show(&bytes[..*length]));
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    assert!(bytes.is_empty(), "an element is longer than its set's key");
    parts.join(" . ")
}

#[derive(Default)]
struct Listing {
    table: String,
    family: i32,
    keys: BTreeMap<String, Key>,
    /// The heading and the lines of each set and chain.
    blocks: Vec<(String, Vec<String>)>,
}

impl Listing {
    fn read(&mut self, message: &Message) {
        let mut bytes = Vec::new();
        message.encode(0, false, &mut bytes);
        let packet = NetlinkBuffer::new_checked(&bytes[..]).unwrap();
        let (header, attributes) = packet.payload().split_at(4);
        let mut attributes = Attributes::parse(attributes);
        self.family = header[0].into();
        let table = attributes.text(1).unwrap();
        self.table = format!("{} {table}", word(header[0].into(), FAMILIES));
        let (heading, mut lines) = match i32::from(packet.message_type() & 0xff) {
            libc::NFT_MSG_NEWSET => self.set(&mut attributes),
            libc::NFT_MSG_NEWSETELEM => self.elements(&mut attributes),
            libc::NFT_MSG_NEWCHAIN => self.chain(&mut attributes),
            libc::NFT_MSG_NEWRULE => self.rule(&mut attributes),
            kind => Some((format!("message {kind}"), Vec::new())),
        }
        .expect("a message lacks an attribute that the kernel needs");
        lines.extend(attributes.rest());
        match self.blocks.iter_mut().find(|block| block.0 == heading) {
            Some(block) => block.1.extend(lines),
            None => self.blocks.push((heading, lines)),
        }
    }

    fn set(&mut self, set: &mut Attributes) -> Option<(String, Vec<String>)> {
        let name = set.text(2)?;
        let key = key_of(set.number(4)?, set.number(5)? as usize);
        let parts = Vec::from_iter(key.iter().map(|part| part.0.as_str()));
        let mut lines = vec![format!("type {}", parts.join(" . "))];
        if let Some(bits) = set.number(3) {
            lines.push(format!("flags {}", flags(bits, "4=interval 8=map 16=timeout 32=dynamic")));
        }
        if let Some(millis) = set.take(11) {
            lines.push(format!("timeout {}ms", u64::from_be_bytes(millis.try_into().ok()?)));
        }
        if let Some((kind, length)) = set.number(6).zip(set.number(7)) {
            let is_verdict = kind == libc::NFT_DATA_VERDICT;
            let value = if is_verdict {
                "verdict".into()
            } else {
                key_of(kind, length as usize).remove(0).0
            };
            lines[0] += &format!(" : {value}");
        }
        // The id has a meaning only within its batch.
        set.take(10);
        self.keys.insert(name.clone(), key);
        Some((format!("set {name}"), lines))
    }

    fn elements(&self, message: &mut Attributes) -> Option<(String, Vec<String>)> {
        let name = message.text(2)?;
        let key = self.keys.get(&name).unwrap_or_else(|| panic!("there is no set {name}"));
        let mut lines = Vec::new();
        for mut element in message.list(3) {
            let mut words = vec!["element".into(), show_key(key, &element.data(1)?)];
            if let Some(mut data) = element.nested(2) {
                let address = data.take(1).map(|bytes| Format::Address.show(&bytes));
                words.extend([":".into(), address.or_else(|| verdict(data.nested(2)?))?]);
            }
            words.extend(element.number(3).map(|bits| flags(bits, "1=interval-end")));
            words.extend(element.rest());
            lines.push(words.join(" "));
        }
        Some((format!("set {name}"), lines))
    }

    fn chain(&self, chain: &mut Attributes) -> Option<(String, Vec<String>)> {
        let mut lines = Vec::new();
        if let Some(mut hook) = chain.nested(4) {
            let hooks = match self.family {
                libc::NFPROTO_ARP => "0=input 1=output",
                _ => "0=prerouting 1=input 2=forward 3=output 4=postrouting",
            };
            let name = word(hook.number(1)?, hooks);
            let priority = hook.number(2)? as i32;
            lines.push(format!("type {} hook {name} priority {priority}", chain.text(7)?));
        }
        Some((format!("chain {}", chain.text(3)?), lines))
    }

    fn rule(&self, rule: &mut Attributes) -> Option<(String, Vec<String>)> {
        let mut text = RuleText { listing: self, registers: BTreeMap::new(), words: Vec::new() };
        for mut expression in rule.list(4) {
            let name = expression.text(1)?;
            let data = expression.take(2).unwrap_or_default();
            let mut attributes = Attributes::parse(&data);
            if text.expression(&name, &mut attributes).is_none() {
                attributes = Attributes::parse(&data);
                text.unknown(name);
            }
            text.words.extend(attributes.rest());
        }
        Some((format!("chain {}", rule.text(2)?), vec![text.words.join(" ")]))
    }
}

/// What a register holds.
#[derive(Clone)]
enum Value {
    Field(String, Format),
    Constant(Vec<u8>),
}

impl Value {
    fn show(&self, format: Format) -> String {
        match self {
            Self::Field(name, _) => name.clone(),
            Self::Constant(bytes) => format.show(bytes),
        }
    }

    fn format(&self) -> Format {
        if let Self::Field(_, format) = self { *format } else { Format::Bytes }
    }
}

/// Follows values from the expressions that load them to those that use them.
struct RuleText<'a> {
    listing: &'a Listing,
    registers: BTreeMap<u32, Value>,
    words: Vec<String>,
}

impl RuleText<'_> {
    /// Returns `None` for an expression that the printer does not know.
    fn expression(&mut self, name: &str, attributes: &mut Attributes) -> Option<()> {
        if let Some((field, format)) = field(name, self.listing.family, attributes) {
            if let Some(register) = attributes.number(1) {
                self.registers.insert(register, Value::Field(field, format));
            } else {
                let source = match name {
                    "meta" => 3,
                    "ct" => 4,
                    _ => 5,
                };
                let value = self.take(attributes.number(source)?).show(format);
                self.words.push(format!("{field} set {value}"));
            }
            return Some(());
        }
        let statement = match name {
            "bitwise" => return self.bitwise(attributes),
            "immediate" => match attributes.number(1)? {
                0 => verdict(attributes.nested(2)?.nested(2)?)?,
                register => {
                    self.registers.insert(register, Value::Constant(attributes.data(2)?));
                    return Some(());
                }
            },
            "hash" => {
                let key: Vec<_> = std::mem::take(&mut self.registers)
                    .values()
                    .map(|value| value.show(Format::Bytes))
                    .collect();
                let [_, register, length, modulus, seed] =
                    [1, 2, 3, 4, 5].map(|kind| attributes.number(kind));
                let text = format!(
                    "jhash {} ({} bytes) mod {} seed {:#x}",
                    key.join(" . "),
                    length?,
                    modulus?,
                    seed?
                );
                self.registers.insert(register?, Value::Field(text, HOST_NUMBER));
                return Some(());
            }
            "byteorder" => {
                let text = self.take(attributes.number(1)?).show(Format::Bytes);
                assert_eq!([3, 4, 5].map(|kind| attributes.number(kind)), [1, 4, 4].map(Some));
                self.registers.insert(attributes.number(2)?, Value::Field(text, Format::Number));
                return Some(());
            }
            "cmp" => {
                // A range compares one value twice.
                let register = attributes.number(1)?;
                let left = self.take(register);
                self.registers.insert(register, left.clone());
                let operator = word(attributes.number(2)?, "0=== 1=!= 2=< 3=<= 4=> 5=>=");
                let right = left.format().show(&attributes.data(3)?);
                format!("{} {operator} {right}", left.show(Format::Bytes))
            }
            "lookup" => {
                let set = attributes.text(1)?;
                let key = self.key(&set, attributes.number(2)?);
                match attributes.number(3) {
                    None if attributes.number(5) == Some(1) => format!("{key} != @{set}"),
                    None => format!("{key} @{set}"),
                    Some(0) => format!("{key} vmap @{set}"),
                    Some(register) => {
                        let value = Value::Field(format!("{key} map @{set}"), Format::Address);
                        self.registers.insert(register, value);
                        return Some(());
                    }
                }
            }
            "dynset" => {
                let set = attributes.text(1)?;
                let operation = word(attributes.number(3)?, "0=add 1=update 2=delete");
                format!("{operation} @{set} {{ {} }}", self.key(&set, attributes.number(4)?))
            }
            "exthdr" => {
                let option = (attributes.take(2)?, attributes.number(6)?);
                assert_eq!(
                    (option, attributes.number(3)?, attributes.number(4)?),
                    ((vec![2], 1), 2, 2)
                );
                let size = self.take(attributes.number(7)?).show(Format::Number);
                format!("tcp option maxseg size set {size}")
            }
            "nat" => {
                let kind = word(attributes.number(1)?, "0=snat 1=dnat");
                let family = word(attributes.number(2)?, FAMILIES);
                let address = self.take(attributes.number(3)?).show(Format::Address);
                let mut text = format!("{kind} {family} to {address}");
                for (attribute, before) in [(5, " port "), (6, "-")] {
                    if let Some(register) = attributes.number(attribute) {
                        text += &format!("{before}{}", self.take(register).show(Format::Number));
                    }
                }
                text
            }
            "dup" => {
                let address = self.take(attributes.number(1)?).show(Format::Address);
                let link = self.take(attributes.number(2)?).show(HOST_NUMBER);
                format!("dup to {address} device {link}")
            }
            "reject" => {
                format!("reject with {}", word(attributes.number(1)?, "0=icmp 1=tcp-reset"))
            }
            "masq" => "masquerade".into(),
            _ => return None,
        };
        self.words.push(statement);
        Some(())
    }

    /// An unknown expression may read or write any register, so their values come before it.
    fn unknown(&mut self, name: String) {
        for (register, value) in std::mem::take(&mut self.registers) {
            self.words.push(format!("[reg{register} = {}]", value.show(Format::Bytes)));
        }
        self.words.push(name);
    }

    fn take(&mut self, register: u32) -> Value {
        let unknown = Value::Field(format!("reg{register}"), Format::Bytes);
        self.registers.remove(&register).unwrap_or(unknown)
    }

    fn bitwise(&mut self, attributes: &mut Attributes) -> Option<()> {
        let source = self.take(attributes.number(1)?);
        let format = source.format();
        let mask = attributes.data(4)?;
        let xor = attributes.data(5)?;
        assert_eq!(attributes.number(3)? as usize, mask.len());
        let mut text = format!("{} & {}", source.show(format), format.show(&mask));
        if xor.iter().any(|byte| *byte != 0) {
            text += &format!(" ^ {}", format.show(&xor));
        }
        self.registers.insert(attributes.number(2)?, Value::Field(text, format));
        Some(())
    }

    /// The values that make up a key of the set, from this register on.
    fn key(&mut self, set: &str, mut register: u32) -> String {
        let key = self.listing.keys.get(set).unwrap_or_else(|| panic!("there is no set {set}"));
        let mut parts = Vec::new();
        for (_, format, length) in key {
            parts.push(self.take(register).show(*format));
            register += length.div_ceil(4) as u32;
        }
        parts.join(" . ")
    }
}

fn verdict(mut verdict: Attributes) -> Option<String> {
    let name = match verdict.number(1)? as i32 {
        libc::NF_ACCEPT => "accept",
        libc::NF_DROP => "drop",
        libc::NFT_RETURN => "return",
        libc::NFT_JUMP => "jump",
        libc::NFT_GOTO => "goto",
        _ => return None,
    };
    Some(verdict.text(2).map_or(name.into(), |chain| format!("{name} {chain}")))
}

/// The field that an expression loads or sets.
fn field(expression: &str, family: i32, attributes: &mut Attributes) -> Option<(String, Format)> {
    let (name, format) = match expression {
        "payload" => return payload(family, attributes),
        "ct" => return conntrack(attributes),
        "meta" => match attributes.number(2)? as i32 {
            libc::NFT_META_MARK => ("mark".into(), Format::Mark),
            libc::NFT_META_IIF => ("iif".into(), HOST_NUMBER),
            libc::NFT_META_OIF => ("oif".into(), HOST_NUMBER),
            libc::NFT_META_IIFNAME => ("iifname".into(), Format::Text),
            libc::NFT_META_OIFNAME => ("oifname".into(), Format::Text),
            libc::NFT_META_PRIORITY => ("priority".into(), Format::Mark),
            libc::NFT_META_PKTTYPE => ("pkttype".into(), Format::Words("0=host")),
            libc::NFT_META_NFPROTO => ("nfproto".into(), Format::Words("2=ipv4 10=ipv6")),
            libc::NFT_META_L4PROTO => ("l4proto".into(), PROTOCOL),
            key => (key.to_string(), Format::Bytes),
        },
        "fib" => {
            let key = flags(attributes.number(3)?, "1=saddr 2=daddr 4=mark 8=iif 16=oif");
            let (result, format) = match attributes.number(2)? {
                1 => ("oif", HOST_NUMBER),
                3 => ("type", Format::Words("1=unicast 2=local 3=broadcast 5=multicast")),
                _ => return None,
            };
            (format!("{key} {result}"), format)
        }
        "rt" => (word(attributes.number(2)?, "1=nexthop4 2=nexthop6"), Format::Address),
        "numgen" => {
            let kind = word(attributes.number(3)?, "0=inc 1=random");
            (format!("{kind} mod {}", attributes.number(2)?), HOST_NUMBER)
        }
        _ => return None,
    };
    Some((format!("{expression} {name}"), format))
}

fn conntrack(attributes: &mut Attributes) -> Option<(String, Format)> {
    const DIRECTIONS: Format = Format::Words("0=original 1=reply");
    let (name, format) = match attributes.number(2)? {
        0 => ("state", Format::Flags("1=invalid 2=established 4=related 8=new 64=untracked")),
        1 => ("direction", DIRECTIONS),
        2 => ("status", Format::Flags("2=seen-reply 4=assured 8=confirmed 16=snat 32=dnat")),
        3 => ("mark", Format::Mark),
        10 => ("protocol", PROTOCOL),
        11 => ("proto-src", Format::Number),
        12 => ("proto-dst", Format::Number),
        19 => ("ip saddr", Format::Address),
        20 => ("ip daddr", Format::Address),
        21 => ("ip6 saddr", Format::Address),
        22 => ("ip6 daddr", Format::Address),
        _ => return None,
    };
    let direction = attributes.take(3).map(|direction| DIRECTIONS.show(&direction) + " ");
    Some((format!("ct {}{name}", direction.unwrap_or_default()), format))
}

fn payload(family: i32, attributes: &mut Attributes) -> Option<(String, Format)> {
    let base = word(attributes.number(2)?, "0=ll 1=nh 2=th");
    let offset = attributes.number(3)?;
    let length = attributes.number(4)?;
    let is_arp = family == libc::NFPROTO_ARP;
    let (name, format) = match (base.as_str(), offset, length) {
        ("ll", 0, 6) => ("ether daddr", Format::Address),
        ("ll", 6, 6) => ("ether saddr", Format::Address),
        ("nh", 6, 2) if is_arp => ("arp operation", Format::Number),
        ("nh", 24, 4) if is_arp => ("arp daddr ip", Format::Address),
        ("nh", 8, 1) => ("ip ttl", Format::Number),
        ("nh", 12, 4) => ("ip saddr", Format::Address),
        ("nh", 16, 4) => ("ip daddr", Format::Address),
        ("nh", 7, 1) => ("ip6 hoplimit", Format::Number),
        ("nh", 8, 16) => ("ip6 saddr", Format::Address),
        ("nh", 24, 16) => ("ip6 daddr", Format::Address),
        ("th", 0, 1) => ("icmp type", Format::Number),
        ("th", 4, 2) => ("icmp id", Format::Bytes),
        ("th", 0, 2) => ("th sport", Format::Number),
        ("th", 2, 2) => ("th dport", Format::Number),
        ("th", 13, 1) => ("tcp flags", Format::Flags("1=fin 2=syn 4=rst 8=psh 16=ack")),
        _ => return Some((format!("@{base},{},{}", offset * 8, length * 8), Format::Bytes)),
    };
    Some((name.into(), format))
}

#[cfg(test)]
mod tests {
    use netlink_packet_netfilter::nftables::Expressions;
    use rtnetlink::packet_core::DefaultNla;

    use super::*;
    use crate::linux::firewall::rule::Rule;

    #[test]
    fn an_unknown_expression_is_printed_with_its_attributes_and_the_registers() {
        let mut rule = Rule::default().port();
        let attributes = vec![DefaultNla::new(2, vec![0, 8])];
        rule.expressions.push(Expressions::Other { expression_type: "osf".into(), attributes });
        let table = Table { family: libc::NFPROTO_INET, name: "test" };
        let rules = vec![table.rule("chain", rule.equals(&[1]).accept())];
        let text = render(&Definition { rules, ..Definition::default() });
        assert!(text.contains("[reg8 = th dport] osf (2: 0x0008) reg8 == 0x01 accept"), "{text}");
    }
}
