//! The form in which the kernel is given an address, so that it is never used for traffic that did
//! not ask for it.
//!
//! Linux takes an IPv4 address of global scope on `lo` for the source towards any link that has no
//! address, such as Calico's. Cilium builds every address on `lo` into its datapath unless its
//! scope is narrower than `host`: it then serves node ports on it, and reloads all its programs
//! whenever one comes or goes.

use std::net::Ipv4Addr;

use holdfast_crds::pool::Attach;
use holdfast_crds::{Address, Family};

use crate::dataplane::Audience;
use crate::model::network::LinkId;

/// The protocol number on Holdfast's addresses, routes and rules.
pub const MARK: u8 = 0x48;
/// The primary address of every [`Form::Secondary`]. Of the addresses that have the same peer, all
/// but the first are secondary.
pub const ANCHOR: Ipv4Addr = Ipv4Addr::new(169, 254, 72, 73);
pub const ANCHOR_PEER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 73);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// An address of global scope. An IPv6 one is deprecated, which keeps Linux from choosing it as
    /// a source.
    Global,
    /// An IPv4 address of scope `host`: never a source, but known to Cilium.
    HostScope,
    /// The same, as a secondary address of the [anchor](super::anchor).
    Secondary,
    /// An IPv4 address of scope `nowhere`, which Cilium finds only when a policy names it.
    NoScope,
    /// No address, but a route of type `local`. An IPv6 address has no scope to choose, and Cilium
    /// ignores the route.
    LocalRoute,
}

/// Where and how the kernel has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub device: LinkId,
    pub(super) form: Form,
}

#[derive(Clone, Copy, Default)]
pub struct Surroundings {
    pub has_cilium: bool,
    /// Even a deprecated IPv6 address on `lo` would become the node's own. Linux takes it for a
    /// source if the node has no other of global scope, and Talos for the node's IP.
    pub would_adopt_ipv6: bool,
}

impl Form {
    pub fn choose(
        address: Address,
        attach: Attach,
        audience: Audience,
        node: Surroundings,
    ) -> Self {
        match (attach, address.family(), audience) {
            (Attach::Link, ..) => Self::Global,
            (Attach::Loopback, Family::IPv4, Audience::Host) => Self::HostScope,
            (Attach::Loopback, Family::IPv4, Audience::Pods) => Self::NoScope,
            (Attach::Loopback, Family::IPv6, Audience::Pods) if node.has_cilium => Self::LocalRoute,
            // Cilium must know an address of the node's own programs.
            (Attach::Loopback, Family::IPv6, _) if node.would_adopt_ipv6 && !node.has_cilium => {
                Self::LocalRoute
            }
            (Attach::Loopback, Family::IPv6, _) => Self::Global,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_of_the_host_or_on_the_link_is_shown_to_cilium() {
        let v4 = "192.0.2.64".parse().unwrap();
        let v6 = "2001:db8::100".parse().unwrap();
        for (address, attach, audience, beside_cilium, form) in [
            (v4, Attach::Loopback, Audience::Pods, false, Form::NoScope),
            (v4, Attach::Loopback, Audience::Pods, true, Form::NoScope),
            (v4, Attach::Loopback, Audience::Host, true, Form::HostScope),
            (v4, Attach::Link, Audience::Pods, true, Form::Global),
            (v6, Attach::Loopback, Audience::Pods, false, Form::Global),
            (v6, Attach::Loopback, Audience::Pods, true, Form::LocalRoute),
            (v6, Attach::Loopback, Audience::Host, true, Form::Global),
            (v6, Attach::Link, Audience::Pods, true, Form::Global),
        ] {
            let chosen = Form::choose(
                address,
                attach,
                audience,
                Surroundings { has_cilium: beside_cilium, would_adopt_ipv6: false },
            );
            assert_eq!(chosen, form, "{address} {attach:?} {audience:?} {beside_cilium}");
        }
    }

    #[test]
    fn a_node_that_would_adopt_an_ipv6_address_gets_only_a_route() {
        let node = Surroundings { has_cilium: false, would_adopt_ipv6: true };
        for audience in [Audience::Pods, Audience::Host] {
            let form = |address: &str| {
                Form::choose(address.parse().unwrap(), Attach::Loopback, audience, node)
            };
            assert_eq!(form("2001:db8::100"), Form::LocalRoute);
            assert_ne!(form("192.0.2.64"), Form::LocalRoute);
        }
    }
}
