//! The operator's part of the settings of an address that pods leave with.

use holdfast_crds::VipAssignmentSpec;
use holdfast_crds::egress::Selection;

use super::pool::stop_aggregating;
use crate::cache::Cache;
use crate::cilium::datapath;

/// Says who carries the traffic, and has one node take the replies. `earlier` is the selection that
/// the address has had.
pub fn complete(cache: &Cache, earlier: Option<&Selection>, spec: &mut VipAssignmentSpec) {
    let settings = &mut spec.settings;
    let Some(selection) = &mut settings.egress else { return };
    // Without its tag, an agent of 0.1.0 that gets the address sends its pods' open connections out
    // with the node's address.
    selection.tag = earlier.map_or(0, |earlier| earlier.tag);
    // The range changes only together with the drains.
    selection.port_range = earlier.map_or(0, |earlier| earlier.port_range);
    let so_far = earlier.is_some_and(|earlier| earlier.by_cilium);
    selection.by_cilium = datapath::policy_carries_all(cache, spec.address, so_far);
    // The policy follows the label while it cannot name a node.
    settings.unlabelled &= !datapath::needs_policy(cache);
    // Replies must come to the node that has translated the request.
    if settings.announce().is_routed() {
        let bgp = settings.bgp.get_or_insert_default();
        bgp.single_active = Some(true);
        stop_aggregating(bgp);
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::{Purpose, names};
    use serde_json::json;

    use crate::fixture::{self, Cluster, read};
    use crate::settings::refresh;

    #[test]
    fn a_refresh_keeps_the_tag_and_the_range_and_leaves_one_node_serving() {
        let annotations = json!({names::EGRESS: "true"});
        let service = json!({
            "metadata": {"namespace": "shop", "name": "pay", "annotations": annotations},
            "spec": {"selector": {"app": "pay"}},
        });
        let entry = json!({"name": "a", "address": "192.0.2.51", "podSelector": {}});
        for mode in ["Layer2", "BGP", "RoutingTable"] {
            for case @ (address, purpose, owner) in [
                ("192.0.2.51", Purpose::Egress, "a"),
                ("192.0.2.52", Purpose::Egress, "in no pool"),
                ("192.0.2.64", Purpose::Service, "shop/pay"),
                ("192.0.2.64", Purpose::Service, "shop/not-in-the-cache"),
            ] {
                let pool = json!({"addresses": ["192.0.2.64"], "egress": [entry], "mode": mode});
                let cluster =
                    Cluster::new().with_pool("lan", pool).with_service(read(service.clone()), &[]);
                let mut spec = fixture::spec(address, purpose, "n1", &["n2"]);
                spec.owners = vec![owner.into()];
                spec.settings.egress = read(json!({"tag": 77, "portRange": 3}));
                refresh(cluster.facts(), &mut spec);
                assert!(spec.serving().eq(["n1"]), "{mode} {case:?}");
                let selection = spec.settings.egress.unwrap();
                assert_eq!((selection.tag, selection.port_range), (77, 3), "{mode} {case:?}");
            }
        }
    }
}
