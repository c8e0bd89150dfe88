//! The choice of the link on which an address is announced or leased.

use holdfast_cluster::view::Service;
use holdfast_crds::vlan::{LINK_PREFIX, Vlan};
use holdfast_crds::{Address, Link, VipPoolSpec};

use super::request;

/// The kernel's limit on an alternative name of a link.
const LONGEST_INTERFACE: usize = 127;

pub struct LinkChoice {
    pub interface: Option<String>,
    pub vlan: Option<Vlan>,
}

impl LinkChoice {
    pub fn of_pool(interface: &Option<String>, vlan: &Option<Vlan>) -> Self {
        Self {
            interface: vlan.as_ref().map(Vlan::link_name).or(interface.clone()),
            vlan: vlan.clone(),
        }
    }
}

/// The link that one of the Services names, if their pool leaves the choice open. Another pool's
/// VLAN is never open, and a Service has no say in an address that another namespace had first.
pub fn named_by(services: &[&Service], pool: &VipPoolSpec) -> Option<String> {
    let namespace = &services.first()?.metadata.namespace;
    let mut own = services.iter().filter(|service| service.metadata.namespace == *namespace);
    let name = own.find_map(|service| request::interface(service))?;
    (pool.interface.is_none() && pool.vlan.is_none() && !name.starts_with(LINK_PREFIX))
        .then(|| name.chars().take(LONGEST_INTERFACE).collect())
}

/// The link that a node needs for the address. For a VLAN that is the parent, because the VLAN's
/// own link is made later.
pub fn needed<'a>(
    links: &'a [Link],
    address: Address,
    interface: Option<&str>,
    vlan: Option<&Vlan>,
) -> Option<&'a Link> {
    match vlan {
        Some(vlan) => vlan.parent_among(links),
        None => Link::serving(links, address, interface),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::read;

    #[test]
    fn a_service_chooses_its_link_only_where_that_is_open_to_it() {
        let naming = |namespace: &str, link: &str| -> Service {
            let annotations = json!({request::KUBE_VIP_INTERFACE: link});
            read(json!({"metadata": {"namespace": namespace, "annotations": annotations}}))
        };
        for case @ (pool, first, second, expected) in [
            (&json!({}), ("a", "eth1"), ("a", "eth2"), Some("eth1")),
            (&json!({}), ("a", "auto"), ("a", "eth2"), Some("eth2")),
            (&json!({}), ("a", "auto"), ("b", "eth2"), None),
            (&json!({}), ("a", "holdfast.30"), ("a", ""), None),
            (&json!({"interface": "eth0"}), ("a", "eth1"), ("a", ""), None),
            (&json!({"vlan": {"id": 30}}), ("a", "eth1"), ("a", ""), None),
        ] {
            let services = [&naming(first.0, first.1), &naming(second.0, second.1)];
            assert_eq!(named_by(&services, &read(pool.clone())).as_deref(), expected, "{case:?}");
        }
    }
}
