//! The other nodes, as their agents report them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_crds::report::is_link_local;
use holdfast_crds::{Link, Mac};

use super::frame::{Body, Frame};
use super::maps::SetOrRemove;
use super::plan::Plan;

#[derive(Default)]
pub struct PeerNodes {
    /// Each link has the MAC that it was last heard to use.
    links: BTreeMap<String, Vec<Link>>,
    /// The reports of the nodes whose MACs have been heard to change since.
    outdated_reports: BTreeMap<String, Vec<Link>>,
    names: BTreeMap<Mac, String>,
}

/// A link's addresses, without the VIPs that other tools have added.
pub fn own_addresses(link: &Link) -> impl Iterator<Item = IpAddr> {
    link.addresses.iter().filter(|own| !link.is_extra(own)).map(|own| own.addr())
}

impl PeerNodes {
    /// Returns whether anything has changed, apart from carrier, which the wire shows sooner.
    pub fn set(&mut self, node: &str, mut links: Vec<Link>) -> bool {
        for link in &mut links {
            link.carrier = true;
        }
        if self.outdated_reports.get(node) == Some(&links) {
            return false;
        }
        self.outdated_reports.remove(node);
        let old = self.links.remove(node).unwrap_or_default();
        for mac in old.iter().flat_map(Link::macs) {
            // A machine that has come back under a new name has two reports for a while.
            let has_mac = |links: &[Link]| links.iter().flat_map(Link::macs).any(|own| own == mac);
            let other = self.links.iter().find(|(_, links)| has_mac(links));
            self.names.set(mac, other.map(|(name, _)| name.clone()));
        }
        self.names.extend(links.iter().flat_map(Link::macs).map(|mac| (mac, node.to_owned())));
        let changed = old != links;
        if !links.is_empty() {
            self.links.insert(node.into(), links);
        }
        changed
    }

    /// The MAC by which the sender of a frame is known. A bond may send from the MAC of any of its
    /// ports: `balance-alb` does all the time, and `fail_over_mac` after a port has failed. Notices
    /// and announcements come from the one that the bond has now, so they show such a change even
    /// while the API is down.
    pub fn identify(&mut self, Frame { from, body, .. }: Frame) -> Mac {
        let Some((node, links)) =
            self.names.get(&from).and_then(|node| Some((node, self.links.get_mut(node)?)))
        else {
            return from;
        };
        if links.iter().any(|link| link.mac == from) {
            return from;
        }
        let Some(bond) = links.iter().find(|link| link.other_macs.contains(&from)) else {
            return from;
        };
        if !matches!(body, Body::Notice(..) | Body::Announce { .. }) {
            return bond.mac;
        }
        self.outdated_reports.entry(node.clone()).or_insert_with(|| links.clone());
        for link in links.iter_mut().filter(|link| link.other_macs.contains(&from)) {
            link.other_macs.retain(|mac| *mac != from);
            link.other_macs.push(std::mem::replace(&mut link.mac, from));
        }
        from
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn name(&self, mac: Mac) -> Option<&str> {
        self.names.get(&mac).map(String::as_str)
    }

    /// The MAC with which a node would serve the plan's address.
    pub fn mac(&self, node: &str, plan: &Plan) -> Option<Mac> {
        Some(Link::serving(self.links.get(node)?, plan.address, plan.interface.as_deref())?.mac)
    }

    /// Whether `ip` is an own address of the link behind a MAC.
    pub fn owns(&self, mac: Mac, ip: IpAddr) -> bool {
        self.links_with(mac).flat_map(own_addresses).any(|own| own == ip)
    }

    /// The own address of the node behind a MAC, in the family of `like`.
    pub fn own_address(&self, mac: Mac, like: IpAddr) -> Option<IpAddr> {
        self.links_with(mac).find_map(|link| link.own_address(like))
    }

    fn links_with(&self, mac: Mac) -> impl Iterator<Item = &Link> {
        let links = self.name(mac).into_iter().flat_map(|node| self.links_of(node));
        links.filter(move |link| link.mac == mac)
    }

    /// The node's own address on the link of its default route, or else its first.
    pub fn routed_address(&self, node: &str) -> Option<IpAddr> {
        let own = |link| own_addresses(link).find(|ip| !is_link_local(*ip));
        let links = self.links.get(node)?;
        Link::of_default_route(links).into_iter().chain(links).find_map(own)
    }

    pub fn by_name(&self) -> &BTreeMap<String, Vec<Link>> {
        &self.links
    }

    pub fn all_links(&self) -> impl Iterator<Item = &Link> {
        self.links.values().flatten()
    }

    /// The nodes' own addresses.
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.all_links().flat_map(own_addresses).collect()
    }

    pub fn links_of(&self, node: &str) -> &[Link] {
        self.links.get(node).map_or(&[], Vec::as_slice)
    }

    /// One address of each node that shares a subnet with a link of ours.
    pub fn neighbours<'a>(&'a self, ours: &'a Link) -> impl Iterator<Item = (IpAddr, Mac)> + 'a {
        let is_on_link = |ip: &IpAddr| ours.subnets.iter().any(|subnet| subnet.contains(ip));
        self.links.values().filter_map(move |links| {
            links.iter().find_map(|link| Some((own_addresses(link).find(is_on_link)?, link.mac)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::link;

    #[test]
    fn a_machine_with_two_reports_is_known_by_whichever_is_left() {
        for (first, second) in [("old", "new"), ("new", "old")] {
            let mut nodes = PeerNodes::default();
            nodes.set(first, vec![link(2)]);
            nodes.set(second, vec![link(2)]);
            nodes.set("old", Vec::new());
            assert_eq!(nodes.name(link(2).mac), Some("new"));
        }
    }

    #[test]
    fn a_bond_is_known_by_the_mac_that_it_last_announced_from_whatever_an_old_report_says() {
        let first = link(2).mac;
        let second = Mac([2, 0, 0, 0, 1, 2]);
        let stranger = Mac([2, 9, 9, 9, 9, 9]);
        let report = vec![Link { other_macs: vec![second], ..link(2) }];
        let own = IpAddr::from([192, 0, 2, 2]);
        let reply = Body::EchoReply { source: own, target: own };
        let announcement = Body::Announce { target: own };
        let mut nodes = PeerNodes::default();
        nodes.set("n2", report.clone());
        for (from, body, known_as) in [
            (stranger, announcement, stranger),
            (second, reply, first),
            (second, announcement, second),
            (first, reply, second),
            (first, announcement, first),
        ] {
            assert_eq!(
                nodes.identify(Frame { from, to: Mac::BROADCAST, body }),
                known_as,
                "{from} {body:?}"
            );
            assert!(!nodes.set("n2", report.clone()));
            assert_eq!(nodes.owns(known_as, own), from != stranger);
        }
        nodes.set("n2", Vec::new());
        assert_eq!([first, second].map(|mac| nodes.name(mac)), [None, None]);
    }
}
