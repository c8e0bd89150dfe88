//! The guards on ports that a pod has as its `hostPort`.
//!
//! kube-proxy does not translate a connection that a Service turns away, and counts on dropping it
//! later. By then a `hostPort` has translated it, on any address that the node has.

use holdfast_cluster::time::Time;

use holdfast_crds::guard::Guard;
use holdfast_crds::{Port, VipAssignmentSpec};

use crate::cache::Cache;
use crate::cache::request::external_ips;

/// Only a port that clashes gets a guard, so that no other Service depends on the operator to hear
/// of its endpoints. Nothing changes while one of the Services is missing from the cache.
pub fn update<'a>(
    cache: &Cache,
    services: impl Iterator<Item = &'a String>,
    spec: &mut VipAssignmentSpec,
    now: Time,
) {
    let services: Option<Vec<_>> = services.map(|key| cache.services.get(key)).collect();
    let Some(services) = services else { return };
    let family = spec.address.family();
    let mut guards = Vec::new();
    for service in services.into_iter().filter(|_| !spec.settings.is_unannounced()) {
        for port in service.ports() {
            let clashing: Vec<_> =
                spec.planned().filter(|node| has_host_port(cache, node, port)).collect();
            let lacks_endpoint = |node: &&String| {
                cache.endpoints.has_any(service, family) == Some(false)
                    || (!spec.settings.is_spread()
                        && cache.lacks_local_endpoint(service, family, node, now))
            };
            let closed_on: Vec<_> =
                clashing.iter().copied().filter(lacks_endpoint).cloned().collect();
            // kube-proxy's iptables mode applies no source ranges to an external IP.
            let is_external = external_ips(service).any(|address| address == spec.address);
            let sources =
                service.source_ranges(family).filter(|_| is_external || !clashing.is_empty());
            if sources.is_some() || !closed_on.is_empty() {
                guards.push(Guard { port, sources, closed_on });
            }
        }
    }
    spec.settings.guards = guards;
}

fn has_host_port(cache: &Cache, node: &str, port: Port) -> bool {
    let report = cache.nodes.get(node).and_then(|info| info.report.as_ref());
    report.is_some_and(|report| {
        report.host_ports.contains(&port) || report.fallback_host_ports.contains(&port)
    })
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::fixture::{Cluster, NOW, read, spec};

    #[test]
    fn a_port_is_guarded_only_where_a_host_port_could_take_clients_that_its_service_turns_away() {
        let ranges = json!([" 10.0.0.1/8", "2001:db8::/32"]);
        let limited = json!([{"port": {"port": 80, "protocol": "TCP"}, "sources": ["10.0.0.0/8"]}]);
        let closed = json!([{"port": {"port": 80, "protocol": "TCP"}, "closedOn": ["n2"]}]);
        for (host_port, ranges, policy, pod_on, expected) in [
            (80, &ranges, "Cluster", Some("n1"), &limited),
            (81, &ranges, "Cluster", None, &json!([])),
            (80, &json!(["2001:db8::/32"]), "Cluster", Some("n1"), &json!([])),
            (80, &json!([]), "Cluster", None, &closed),
            (80, &json!([]), "Local", Some("n1"), &closed),
            (80, &json!([]), "Local", Some("n2"), &json!([])),
        ] {
            let fields = json!({
                "type": "LoadBalancer", "ports": [{"port": 80}],
                "loadBalancerSourceRanges": ranges, "externalTrafficPolicy": policy,
            });
            let service =
                read(json!({"metadata": {"namespace": "a", "name": "web"}, "spec": fields}));
            let mut cluster = Cluster::new().with_service(service, &[]);
            cluster.report("n2").fallback_host_ports = read(json!([{"port": host_port}]));
            cluster.cache.endpoints.restart(None);
            let endpoints = Vec::from_iter(pod_on.map(|node| json!({"nodeName": node})));
            let metadata = json!({"namespace": "a", "name": "web", "labels": {"kubernetes.io/service-name": "web"}});
            let slice =
                read(json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints}));
            cluster.cache.endpoints.set(&slice, true, NOW);
            let mut spec = spec("192.0.2.100", Purpose::Service, "n1", &["n2"]);
            update(&cluster.cache, ["a/web".to_owned()].iter(), &mut spec, NOW);
            assert_eq!(&json!(spec.settings.guards), expected, "{fields} {pod_on:?}");
        }
    }
}
