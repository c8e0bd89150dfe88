//! What carries egress traffic, and whether connections can be kept, by Cilium's mode on each node.
//!
//! Holdfast's own rules carry egress wherever nftables sees the packets, because they are faster
//! and need no API. Neither they nor a policy are taken away until the other is known to work.

use holdfast_crds::cilium::CiliumMode;
use holdfast_crds::{Address, VipAssignmentSpec};

use crate::cache::Cache;
use crate::cache::nodes::NodeInfo;

/// The nodes that have Cilium, each with its mode if that is known. A Cilium that is stopped counts,
/// because its datapath stays.
pub fn modes(cache: &Cache) -> impl Iterator<Item = (&str, Option<CiliumMode>)> {
    let nodes = cache.nodes.registered().filter(|(_, info)| info.uses_cilium());
    nodes.map(|(name, info)| (name, mode_of(cache, info)))
}

/// What the node's Cilium says, or else what its ConfigMap does.
pub fn mode_of(cache: &Cache, info: &NodeInfo) -> Option<CiliumMode> {
    let reported = info.report.as_ref().and_then(|report| report.cilium_mode);
    reported.or(cache.cilium_config).filter(|_| info.uses_cilium())
}

/// Whether an address that selects pods needs a Cilium policy. The ConfigMap counts too, so that
/// the policy is there before Cilium's agents restart in a new mode.
pub fn needs_policy(cache: &Cache) -> bool {
    let may_bypass = |mode: Option<CiliumMode>| mode.is_none_or(|mode| mode.bpf_host_routing);
    let will_bypass = cache.cilium_config.is_some_and(|mode| mode.bpf_host_routing);
    modes(cache).any(|(_, mode)| will_bypass || may_bypass(mode))
}

/// Whether the address's policy may go: every node that has Cilium has Holdfast's own rules.
pub fn own_rules_are_ready(cache: &Cache, address: Address) -> bool {
    let mut nodes = cache.nodes.registered().filter(|(_, info)| info.uses_cilium());
    nodes.all(|(_, info)| {
        let report = info.egress(address);
        info.has_tunnel()
            && report.map_or(info.has_full_egress_list(), |report| report.error.is_none())
    })
}

/// Whether the address's policy carries all of its traffic, so that no node needs rules for it.
/// `so_far` stands while a node's mode is not known.
pub fn policy_carries_all(cache: &Cache, address: Address, so_far: bool) -> bool {
    let follows_policy = |mode: CiliumMode| mode.bpf_host_routing && mode.egress_gateway;
    cache.policies.own(address).is_some()
        && cache.cilium_config.is_none_or(follows_policy)
        && modes(cache).next().is_some()
        && modes(cache).all(|(_, mode)| mode.map_or(so_far, follows_policy))
        && cache.nodes.registered().all(|(_, info)| info.uses_cilium() || info.report.is_none())
}

/// Whether the node's pods depend on a policy, because Holdfast's rules do not see their packets.
pub fn bypasses_nftables(cache: &Cache, info: &NodeInfo) -> bool {
    mode_of(cache, info).is_some_and(|mode| mode.bpf_host_routing)
}

/// A node that keeps a policy from working, because its egress gateway is off.
pub fn node_without_gateway<'a>(cache: &'a Cache, holder: Option<&str>) -> Option<&'a str> {
    let known = || modes(cache).filter_map(|(name, mode)| Some((name, mode?)));
    known().find(|(_, mode)| mode.bpf_host_routing)?;
    let takes_part = |name: &str, mode: &CiliumMode| mode.bpf_host_routing || Some(name) == holder;
    known()
        .find(|(name, mode)| takes_part(name, mode) && !mode.egress_gateway)
        .map(|(name, _)| name)
}

/// Whether Cilium takes the packets of the address's connections at its holder, and ends those
/// connections when the address moves.
pub fn ends_connections(cache: &Cache, spec: &VipAssignmentSpec) -> bool {
    let holder = spec.holder.as_ref().and_then(|holder| cache.nodes.get(holder));
    let mode = holder.and_then(|info| mode_of(cache, info));
    let is_balanced = mode.is_some_and(|mode| mode.load_balancer && !mode.keeps_connections);
    (spec.purpose.properties().owned_by_services && is_balanced)
        || cache.policies.by_address.contains(&spec.address)
}

/// Whether the node's table of connections would miss some of the address's.
pub fn hides_connections(cache: &Cache, spec: &VipAssignmentSpec, info: &NodeInfo) -> bool {
    let is_own_egress = spec.purpose.properties().only_sends
        && spec.settings.egress.is_some()
        && mode_of(cache, info).is_some_and(|mode| !mode.bpf_host_routing);
    info.uses_cilium() && !is_own_egress
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::policies;
    use crate::fixture::{self, Cluster, read};

    const ADDRESS: &str = "192.0.2.51";

    /// `d` stands for the chart's defaults, `l` for legacy host routing with the gateway, `b` for
    /// BPF host routing with it and `x` without it. `?` is not known, and `-` is no Cilium.
    fn mode(letter: char) -> Value {
        match letter {
            'd' => json!({}),
            'l' => json!({"egressGateway": true, "loadBalancer": true}),
            'b' => json!({"bpfHostRouting": true, "egressGateway": true, "loadBalancer": true}),
            'x' => json!({"bpfHostRouting": true, "loadBalancer": true}),
            'm' => json!({"loadBalancer": true, "keepsConnections": true}),
            _ => Value::Null,
        }
    }

    fn cluster(nodes: &str, config: char, has_policy: bool) -> Cluster {
        let mut cluster = Cluster::new();
        for (number, letter) in nodes.chars().enumerate() {
            let report = cluster.report(&format!("n{}", number + 1));
            report.cilium = read(json!(if letter == '-' { "Absent" } else { "Running" }));
            report.cilium_mode = read(mode(letter));
        }
        cluster.cache.cilium_config = read(mode(config));
        let policy =
            has_policy.then(|| read(json!({"metadata": {"labels": policies::own_labels()}})));
        cluster.cache.policies.set(policies::own_name(ADDRESS.parse().unwrap()), policy);
        cluster
    }

    #[test]
    fn own_rules_go_only_where_every_node_is_known_to_follow_the_policy() {
        // The nodes, the ConfigMap, and whether the policy exists and has carried all so far. Then
        // whether it is needed and carries all, and the node that lacks the gateway.
        for case @ (nodes, config, has_policy, so_far, needed, carries_all, lacking) in [
            ("----", 'b', false, false, false, false, None),
            ("dddd", 'd', false, false, false, false, None),
            ("dddd", '?', true, true, false, false, None),
            ("llll", 'l', true, true, false, false, None),
            ("llll", 'b', true, false, true, false, None),
            ("bbll", 'b', true, false, true, false, None),
            ("dbbb", 'b', true, false, true, false, Some("n1")),
            ("bdbb", 'b', true, false, true, false, None),
            ("bbbb", 'b', false, false, true, false, None),
            ("bbbb", 'b', true, false, true, true, None),
            ("bbbb", '?', true, false, true, true, None),
            ("bbbb", 'l', true, true, true, false, None),
            ("bbb-", 'b', true, true, true, false, None),
            ("xxxx", 'x', true, true, true, false, Some("n1")),
            ("bxbb", 'b', true, true, true, false, Some("n2")),
            ("????", 'b', true, false, true, true, None),
            ("????", 'd', true, true, false, false, None),
            ("????", '?', true, true, true, true, None),
            ("????", '?', true, false, true, false, None),
        ] {
            let Cluster { cache, .. } = cluster(nodes, config, has_policy);
            let carried = policy_carries_all(&cache, ADDRESS.parse().unwrap(), so_far);
            assert_eq!(
                (needs_policy(&cache), carried, node_without_gateway(&cache, Some("n1"))),
                (needed, carries_all, lacking),
                "{case:?}"
            );
        }
    }

    #[test]
    fn a_move_ends_the_connections_of_ciliums_load_balancer_unless_it_has_dsr_and_maglev() {
        for (nodes, ends) in [("dddd", false), ("lddd", true), ("dlll", false), ("mmmm", false)] {
            let mut cluster = cluster(nodes, '?', false);
            cluster.report("n1").service_proxy = read(json!("KubeProxy"));
            let spec = fixture::spec(ADDRESS, Purpose::Service, "n1", &[]);
            assert_eq!(ends_connections(&cluster.cache, &spec), ends, "{nodes}");
        }
    }
}
