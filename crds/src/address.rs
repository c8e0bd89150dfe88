//! One virtual IP, and the ways it is spelled.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Unspecified, loopback, link-local, multicast, broadcast and IPv4-mapped addresses.
pub const UNUSABLE: [&str; 9] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/127",
    "::ffff:0:0/96",
    "fe80::/10",
    "ff00::/8",
];

/// An IP family, spelled as in a Service's `ipFamilies`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum Family {
    IPv4,
    IPv6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::IPv4, Self::IPv6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }

    /// The prefix length of a single address.
    pub fn bits(self) -> u8 {
        match self {
            Self::IPv4 => 32,
            Self::IPv6 => 128,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A virtual IP. Addresses sort numerically, IPv4 first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Address(pub IpAddr);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an IP address")]
pub struct NotAnAddress(pub String);

impl Address {
    pub fn family(self) -> Family {
        Family::of(self.0)
    }

    /// Whether a host could have it as a unicast address that others reach.
    pub fn is_usable(self) -> bool {
        !UNUSABLE
            .iter()
            .filter_map(|net| net.parse::<ipnet::IpNet>().ok())
            .any(|net| net.contains(&self.0))
    }

    pub fn number(self) -> u128 {
        match self.0 {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        }
    }

    /// The inverse of [`Self::number`]. IPv4 takes the low 32 bits.
    pub fn from_number(family: Family, number: u128) -> Self {
        Self(match family {
            Family::IPv4 => Ipv4Addr::from_bits(number as u32).into(),
            Family::IPv6 => Ipv6Addr::from_bits(number).into(),
        })
    }

    /// The name of the address's VipAssignment. The name is also a valid label name, which rules
    /// out colons.
    pub fn name(self) -> String {
        self.joined("-")
    }

    /// Accepts only the exact spelling of [`Self::name`], so that an address has one name.
    pub fn from_name(name: &str) -> Option<Self> {
        let address = Self(name.replace('-', ":").parse().ok()?);
        (address.name() == name).then_some(address)
    }

    /// The value that kube-vip gives its `has-ip` label.
    pub fn kube_vip_spelling(self) -> String {
        self.joined("")
    }

    pub fn from_kube_vip_spelling(value: &str) -> Option<Self> {
        let ipv6 = u128::from_str_radix(value, 16)
            .ok()
            .map(|number| Self::from_number(Family::IPv6, number));
        ipv6.or(value.parse().ok()).filter(|address| address.kube_vip_spelling() == value)
    }

    fn joined(self, separator: &str) -> String {
        match self.0 {
            IpAddr::V4(ip) => ip.to_string(),
            IpAddr::V6(ip) => ip.segments().map(|group| format!("{group:04x}")).join(separator),
        }
    }

    /// The address in network byte order.
    pub fn octets(self) -> Vec<u8> {
        match self.0 {
            IpAddr::V4(ip) => ip.octets().into(),
            IpAddr::V6(ip) => ip.octets().into(),
        }
    }
}

/// The text as a DNS name, in lower case, unless it cannot be one or looks more like a mistyped
/// address.
pub fn dns_name(text: &str) -> Option<String> {
    let name = text.trim().to_ascii_lowercase();
    let labels: Vec<_> = name.strip_suffix('.').unwrap_or(&name).split('.').collect();
    let is_valid = |label: &&str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let has_no_letter = |label: &str| !label.contains(|letter: char| letter.is_ascii_alphabetic());
    let looks_numeric =
        has_no_letter(labels.last()?) || (labels.len() <= 4 && has_no_letter(labels[0]));
    (name.len() <= 253 && labels.iter().all(is_valid) && !looks_numeric).then_some(name)
}

impl FromStr for Address {
    type Err = NotAnAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse().map(Self).map_err(|_| NotAnAddress(text.trim().into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl JsonSchema for Address {
    fn schema_name() -> Cow<'static, str> {
        "Address".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 45,
            "x-kubernetes-validations": [{"rule": "isIP(self)", "message": "must be an IPv4 or IPv6 address"}],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv6_is_named_in_eight_groups_of_four() {
        let address: Address = " 2001:DB8::1F ".parse().unwrap();
        assert_eq!(address.name(), "2001-0db8-0000-0000-0000-0000-0000-001f");
        assert_eq!(address.kube_vip_spelling(), "20010db800000000000000000000001f");
        assert_eq!(Address::from_name(&address.name()), Some(address));
    }

    #[test]
    fn an_address_has_only_one_name() {
        assert_eq!(Address::from_name("192.0.2.1"), "192.0.2.1".parse().ok());
        assert_eq!(Address::from_name("2001-db8--1f"), None);
        assert_eq!(Address::from_name("web"), None);
    }

    #[test]
    fn addresses_sort_by_number_not_by_text() {
        let mut all =
            ["2001:db8::1", "192.0.2.10", "192.0.2.9"].map(|text| text.parse::<Address>().unwrap());
        all.sort();
        assert_eq!(
            all.map(|address| address.to_string()),
            ["192.0.2.9", "192.0.2.10", "2001:db8::1"]
        );
    }
}
