//! The links that a pool might name by mistake, so that the operator can say what is wrong with them.

use std::collections::BTreeMap;

use holdfast_crds::Link;
use holdfast_crds::reach::UnusableLink;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};

use crate::model::network::{LOOPBACK, LinkId};

/// Each link that is a port or carries no ARP, with its name and its bridge or bond.
#[derive(Default)]
pub struct Candidates(Vec<(LinkId, String, Option<LinkId>)>);

impl Candidates {
    pub fn read(&mut self, message: &LinkMessage, carries_arp: bool) {
        let mut name = String::new();
        let mut controller = None;
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::IfName(found) => name.clone_from(found),
                LinkAttribute::Controller(index) if carries_arp => controller = Some(*index),
                _ => {}
            }
        }
        let index = message.header.index;
        if (controller.is_some() || !carries_arp) && index != LOOPBACK {
            self.0.push((index, name, controller));
        }
    }

    /// The veth ports of a bridge with no router are taken for those of pods, which come and go.
    pub fn finish(self, usable: &BTreeMap<LinkId, Link>) -> Vec<UnusableLink> {
        let mut links = Vec::new();
        for (index, name, controller) in self.0 {
            let port_of = controller.and_then(|index| usable.get(&index));
            let is_pods =
                name.starts_with("veth") && port_of.is_none_or(|link| link.routers.is_empty());
            if !usable.contains_key(&index) && !is_pods && controller.is_some() == port_of.is_some()
            {
                links.push(UnusableLink { name, port_of: port_of.map(|link| link.name.clone()) });
            }
        }
        links
    }
}
