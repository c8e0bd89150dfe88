//! The traffic that leaves with an address, from a pool's entry or from a Service's annotations.
//!
//! A mistake never narrows a selection, because the traffic that it left out would leave with a
//! node's address. The selection stays as it was, or is widened to whatever may have been meant.

mod entry;
mod service;

use std::net::IpAddr;

use holdfast_crds::assignment::WIDENED;
use holdfast_crds::egress::Selection;
use holdfast_crds::{Address, Family, Problem};
use ipnet::IpNet;

pub use self::entry::{node_selector, of_entry};
pub use self::service::{KUBE_VIP_ANNOTATIONS, OWN_ANNOTATIONS, of_service};

#[derive(Debug, Default)]
pub struct Reading {
    pub selection: Option<Selection>,
    pub mistakes: Vec<Problem>,
}

fn is_widened(selection: &Selection) -> bool {
    selection.position & WIDENED != 0
}

/// An address stands for itself, and a CIDR with host bits for its whole block.
fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    match net {
        // A netmask that follows its network would otherwise pass for a second host.
        Ok(net) if !text.starts_with("255.") => Ok(net.trunc()),
        _ => Err(format!("{} is not a network: write it like 203.0.113.0/24", quoted(text))),
    }
}

fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.100}"))
}

/// The items of a list that can be read, and what is wrong with the first that cannot.
struct List<T> {
    items: Vec<T>,
    mistake: Option<String>,
}

impl<T> List<T> {
    fn read(texts: &[impl AsRef<str>], parse: fn(&str) -> Result<T, String>) -> Self {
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
    fn of(&self, family: Family) -> Vec<IpNet> {
        self.items.iter().copied().filter(|net| Family::of(net.addr()) == family).collect()
    }

    /// The list stands for everything if it is empty or has a mistake.
    fn destinations(&self, family: Family) -> Vec<IpNet> {
        if self.items.is_empty() || self.mistake.is_some() {
            Vec::from_iter(IpNet::new(Address::from_number(family, 0).0, 0).ok())
        } else {
            self.of(family)
        }
    }
}
