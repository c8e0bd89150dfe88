//! The MACs that a bond, and a VLAN on it, may send from.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_crds::Mac;
use rtnetlink::packet_route::link::{
    InfoBondPort, InfoKind, InfoPortData, LinkAttribute, LinkInfo, LinkMessage,
};

use crate::model::network::LinkId;

#[derive(Default)]
pub struct Bonds {
    /// For each bond, the MACs that its ports have now and those that they came with.
    ports: BTreeMap<LinkId, BTreeSet<Mac>>,
    /// For each VLAN, the link that it is on.
    parents: BTreeMap<LinkId, LinkId>,
}

impl Bonds {
    pub fn read(&mut self, message: &LinkMessage) {
        let mut controller = None;
        let mut parent = None;
        let mut macs = Vec::new();
        let mut infos = [].as_slice();
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::Controller(index) => controller = Some(*index),
                LinkAttribute::Link(index) => parent = Some(*index),
                LinkAttribute::Address(octets) => macs.push(octets),
                LinkAttribute::LinkInfo(all) => infos = all,
                _ => {}
            }
        }
        for info in infos {
            match (info, controller, parent) {
                (LinkInfo::Kind(InfoKind::Vlan), _, Some(parent)) => {
                    self.parents.insert(message.header.index, parent);
                }
                (LinkInfo::PortData(InfoPortData::BondPort(port)), Some(bond), _) => {
                    macs.extend(port.iter().filter_map(|found| {
                        if let InfoBondPort::PermHwaddr(mac) = found { Some(mac) } else { None }
                    }));
                    let macs =
                        macs.iter().filter_map(|octets| octets.as_slice().try_into().ok().map(Mac));
                    self.ports.entry(bond).or_default().extend(macs);
                }
                _ => {}
            }
        }
    }

    pub fn port_macs(&self, link: LinkId) -> BTreeSet<Mac> {
        self.ports.get(self.parents.get(&link).unwrap_or(&link)).cloned().unwrap_or_default()
    }
}
