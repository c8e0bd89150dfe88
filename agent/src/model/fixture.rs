//! A node on one link, for unit tests.

use holdfast_crds::{Link, Mac, VipAssignmentSpec};
use serde_json::{Value, json};

use super::network::{LinkId, Network};

pub const LINK: LinkId = 2;

/// The link of the node at 192.0.2.`number`.
pub fn link(number: u8) -> Link {
    let address: ipnet::IpNet = format!("192.0.2.{number}/24").parse().unwrap();
    let addresses = vec![address];
    let subnets = vec![address.trunc()];
    Link {
        name: "eth0".into(),
        mac: Mac([2, 0, 0, 0, 0, number]),
        carrier: true,
        addresses,
        subnets,
        ..Link::default()
    }
}

/// The network of the node n1, at 192.0.2.1.
pub fn network() -> Network {
    Network {
        links: [(LINK, link(1))].into(),
        foreign: [[192, 0, 2, 1].into()].into(),
        ..Network::default()
    }
}

/// The plan of a Service's address that n1 holds, with these fields replaced.
pub fn spec(fields: Value) -> VipAssignmentSpec {
    let mut spec = json!({"address": "192.0.2.64", "pool": "lan", "purpose": "Service", "holder": "n1", "term": 1});
    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(spec).unwrap()
}
