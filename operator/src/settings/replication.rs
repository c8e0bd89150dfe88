//! Whether an address's connections can be replicated.

use holdfast_crds::finding::Affected;
use holdfast_crds::{Link, VipAssignmentSpec};

use crate::cache::Cache;
use crate::cilium::datapath;

/// Why the holder must not translate clients' addresses to its own. A pod on any node would have to
/// answer that address directly, so one node on which that fails is enough.
pub fn obstacle(cache: &Cache, spec: &VipAssignmentSpec) -> Option<String> {
    if !spec.settings.announce().is_layer2() {
        return Some("with BGP, a pod's replies need not pass the holder: use mode: Layer2".into());
    }
    for (node, info) in cache.nodes.registered() {
        let Some(report) = &info.report else { continue };
        if datapath::hides_connections(cache, spec, info) {
            return Some(format!(
                "Cilium on {node} keeps connections in tables of its own: remove replicate"
            ));
        }
        // No pod answers an egress address.
        if spec.purpose.properties().only_sends {
            continue;
        }
        let mut findings =
            report.findings.iter().filter(|finding| finding.affects == Affected::Replication);
        if let Some(finding) = findings
            .find(|finding| finding.family.is_none_or(|family| family == spec.address.family()))
        {
            return Some(format!("on {node}, {}", finding.message));
        }
        if Link::serving(&report.links, spec.address, None).is_none() {
            return Some(format!(
                "{node} is not on the subnet of {}, so its pods' replies would depend on a router: use a subnet that every node is on",
                spec.address
            ));
        }
    }
    None
}
