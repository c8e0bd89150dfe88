//! One entry of a pool's `addresses`, read as people type it.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use crate::{Address, Family};

/// Consecutive addresses of one family, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    first: Address,
    last: Address,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRange {
    #[error(
        "{0:?} is not an address, a CIDR or a range: write it like 192.0.2.9, 192.0.2.64/27 or 192.0.2.1-192.0.2.9"
    )]
    Syntax(String),
    #[error("{0:?} ends before it starts: put the lower address first")]
    Reversed(String),
    #[error("{0:?} mixes IPv4 and IPv6: give each family an entry of its own")]
    Mixed(String),
    #[error("{0:?} has a prefix length that its family does not allow: use 0 to {1}")]
    Prefix(String, u8),
}

impl Range {
    pub fn first(self) -> Address {
        self.first
    }

    pub fn family(self) -> Family {
        self.first.family()
    }

    pub fn numbers(self) -> RangeInclusive<u128> {
        self.first.number()..=self.last.number()
    }

    pub fn from_numbers(family: Family, numbers: &RangeInclusive<u128>) -> Self {
        Self {
            first: Address::from_number(family, *numbers.start()),
            last: Address::from_number(family, *numbers.end()),
        }
    }
}

impl From<Address> for Range {
    fn from(address: Address) -> Self {
        Self { first: address, last: address }
    }
}

impl From<IpNet> for Range {
    fn from(net: IpNet) -> Self {
        Self { first: Address(net.network()), last: Address(net.broadcast()) }
    }
}

impl FromStr for Range {
    type Err = BadRange;

    /// A CIDR with host bits set means its whole block, as it does to kube-vip and MetalLB.
    fn from_str(entry: &str) -> Result<Self, BadRange> {
        let syntax = || BadRange::Syntax(entry.into());
        let address = |text: &str| text.parse::<Address>().map_err(|_| syntax());
        // Text pasted from a document often has an en dash.
        if let Some((first, last)) = entry.split_once(['-', '\u{2013}']) {
            let first = address(first)?;
            let last = address(last)?;
            if first.family() != last.family() {
                return Err(BadRange::Mixed(entry.into()));
            }
            return if first <= last {
                Ok(Self { first, last })
            } else {
                Err(BadRange::Reversed(entry.into()))
            };
        }
        if let Some((base, length)) = entry.split_once('/') {
            let base = address(base)?;
            let length: u32 = length.trim().parse().map_err(|_| syntax())?;
            let net = u8::try_from(length).ok().and_then(|length| IpNet::new(base.0, length).ok());
            return net
                .map(Self::from)
                .ok_or_else(|| BadRange::Prefix(entry.into(), base.family().bits()));
        }
        address(entry).map(Self::from)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            self.first.fmt(f)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_taken_as_people_type_them() {
        for (typed, meant) in [
            (" 192.0.2.9\t", "192.0.2.9"),
            ("192.0.2.1 - 192.0.2.9", "192.0.2.1-192.0.2.9"),
            ("192.0.2.1\u{a0}\u{2013} 192.0.2.9", "192.0.2.1-192.0.2.9"),
            ("192.168.0.220/29", "192.168.0.216-192.168.0.223"),
            ("192.0.2.8 / 31", "192.0.2.8-192.0.2.9"),
            ("2001:0DB8:0000:0000:0000:0000:0000:0100/120", "2001:db8::100-2001:db8::1ff"),
            ("::/0", "::-ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"),
        ] {
            assert_eq!(typed.parse::<Range>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_bad_entry_is_quoted_with_its_cause() {
        for (typed, cause) in [
            ("192.0.2.9-192.0.2.1", "ends before it starts"),
            ("192.0.2.1-2001:db8::1", "mixes IPv4 and IPv6"),
            ("192.0.2.0/33", "use 0 to 32"),
            ("2001:db8::/300", "use 0 to 128"),
            ("192.0.2.1-9", "is not an address"),
            ("192.0.2.010", "is not an address"),
            ("lan", "is not an address"),
            ("", "is not an address"),
        ] {
            let message = typed.parse::<Range>().unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("{typed:?}")) && message.contains(cause),
                "{message}"
            );
        }
    }
}
