//! What reading an entry and reading annotations have in common.

use std::net::IpAddr;

use holdfast_crds::assignment::WIDENED;
use holdfast_crds::egress::Selection;
use holdfast_crds::{Address, Family, Problem};
use ipnet::IpNet;

#[derive(Debug, Default)]
pub struct Reading {
    pub selection: Option<Selection>,
    pub mistakes: Vec<Problem>,
}

pub fn is_widened(selection: &Selection) -> bool {
    selection.position & WIDENED != 0
}

/// An address stands for itself, and a CIDR with host bits for its whole block.
pub fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    match net {
        // A netmask that follows its network would otherwise pass for a second host.
        Ok(net) if !text.starts_with("255.") => Ok(net.trunc()),
        _ => Err(format!("{} is not a network: write it like 203.0.113.0/24", quoted(text))),
    }
}

pub fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.100}"))
}

/// The items of a list that can be read, and what is wrong with the first that cannot.
pub struct List<T> {
    pub items: Vec<T>,
    pub mistake: Option<String>,
}

impl<T> List<T> {
    pub fn read(texts: &[impl AsRef<str>], parse: fn(&str) -> Result<T, String>) -> Self {
        let mut list = Self { items: Vec::new(), mistake: None };
        for text in texts {
            match parse(text.as_ref()) {
                Ok(item) => list.items.push(item),
                Err(cause) => list.mistake = list.mistake.or(Some(cause)),
            }
        }
        list
    }
}

impl List<IpNet> {
    pub fn of(&self, family: Family) -> Vec<IpNet> {
        self.items.iter().copied().filter(|net| Family::of(net.addr()) == family).collect()
    }

    /// The list stands for everything if it is empty or has a mistake.
    pub fn destinations(&self, family: Family) -> Vec<IpNet> {
        if self.items.is_empty() || self.mistake.is_some() {
            Vec::from_iter(IpNet::new(Address::from_number(family, 0).0, 0).ok())
        } else {
            self.of(family)
        }
    }
}
