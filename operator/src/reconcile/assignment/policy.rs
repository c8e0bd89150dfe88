//! Whether Cilium can use an address for a CiliumEgressGatewayPolicy that names it.

use std::time::Duration;

use holdfast_cluster::change::Object;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Gateway, Policy};
use holdfast_crds::cilium::CiliumAgent;
use holdfast_crds::pool::Attach;
use holdfast_crds::{
    Address, Family, Link, Problem, Reason, VipAssignmentSpec, VipNodeSpec, names,
};

use crate::cache::nodes::{NodeCache, NodeInfo};
use crate::cache::policies::{addresses_of, is_own};
use holdfast_cluster::selector::Matcher;

/// The longest pause of Cilium's watches between two attempts.
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// The first thing that is wrong with the policy's use of the address.
pub fn judge(policy: &Policy, spec: &VipAssignmentSpec, nodes: &NodeCache) -> Option<Problem> {
    let name = policy.name();
    let holder = spec.holder.as_ref().and_then(|holder| nodes.get(holder)?.report.as_ref());
    for gateway in policy.gateways() {
        if !is_own(policy) && !addresses_of(gateway).contains(&spec.address) {
            continue;
        }
        // The operator keeps the selector of its own policy on the holder.
        if !is_own(policy)
            && let Some(cause) = selector_fault(gateway, spec, nodes)
        {
            let cure = format!(
                "use nodeSelector: {{matchLabels: {{{}: \"true\"}}}}",
                names::has_ip(spec.address)
            );
            return Some(Reason::WrongSelector.because(format!("policy {name} {cause}: {cure}")));
        }
        let fault =
            source_fault(gateway, spec, holder).or_else(|| destination_fault(policy, spec.address));
        if let Some(fault) = fault {
            return Some(Reason::WrongSource.because(format!("policy {name} {fault}")));
        }
    }
    None
}

/// What keeps the holder's Cilium from acting on any policy.
pub fn judge_holder(name: &str, info: &NodeInfo, refusal: Option<&String>) -> Option<Problem> {
    let cause = match info.cilium() {
        Some(CiliumAgent::Stopped) => {
            "fails its health check: see its pod, or set agent.ciliumHealthPort if it runs"
        }
        Some(CiliumAgent::Absent) => "has not started: see its pod",
        _ if info.cilium_node.is_none() => "has made no CiliumNode: restart its pod",
        _ => {
            let refusal = refusal?;
            return Some(Reason::CiliumNodeStale.because(format!(
                "the CiliumNode {name} is out of date, and cannot be repaired ({refusal}): apply Holdfast's RBAC again"
            )));
        }
    };
    Some(Reason::CiliumNotRunning.because(format!("Cilium's agent on {name} {cause}")))
}

/// Until when the holder's Cilium counts as behind, if it has not copied a label by itself. It writes
/// nothing if it sees a label go and return in one step, so the doubt has to end by itself.
pub fn behind_until(info: &NodeInfo, now: Time) -> Option<Time> {
    Some(info.cilium_repaired? + LONGEST_BACKOFF).filter(|end| now < *end)
}

pub fn holder_is_behind(name: &str) -> Problem {
    Reason::CiliumNodeStale.because(format!(
        "Cilium on {name} has not heard that its node has the address, so the traffic may be dropped: after an outage of the API that lasts up to a minute, or until you restart Cilium's agents"
    ))
}

/// A node whose Cilium is dead goes on sending its pods' traffic to the last gateway that it knew.
pub fn judge_senders(nodes: &NodeCache) -> Option<Problem> {
    let is_stopped =
        |info: &NodeInfo| info.cilium() == Some(CiliumAgent::Stopped) && !info.is_silent();
    let (name, _) = nodes.registered().find(|(_, info)| is_stopped(info))?;
    Some(Reason::CiliumNotRunning.because(format!(
        "Cilium's agent on {name} fails its health check, so that node's pods do not follow a move, and new ones have no egress: see its pod"
    )))
}

/// A selector must pick whichever node has the label, and no node that lacks it.
fn selector_fault(
    gateway: &Gateway,
    spec: &VipAssignmentSpec,
    nodes: &NodeCache,
) -> Option<String> {
    let label = names::has_ip(spec.address);
    let spelling = spec.address.kube_vip_spelling();
    let selector = Matcher::new(Some(&gateway.node_selector));
    let picks = |info: &NodeInfo, holding: bool| {
        let mut labels = info.labels().clone();
        labels.retain(|key, value| {
            *key != label && (key != names::KUBE_VIP_HAS_IP || *value != spelling)
        });
        if holding {
            labels.insert(label.clone(), "true".into());
        }
        if holding && spec.settings.kube_vip_label {
            labels.insert(names::KUBE_VIP_HAS_IP.into(), spelling.clone());
        }
        selector.matches(&labels)
    };
    if let Some((node, _)) = nodes.registered().find(|(_, info)| picks(info, false)) {
        return Some(format!("selects {node} whether or not it has the address"));
    }
    let has_no_label = spec.settings.unlabelled && spec.unfenced.is_none();
    let is_missed =
        |node: &&String| nodes.get(node).is_some_and(|info| has_no_label || !picks(info, true));
    spec.planned()
        .find(is_missed)
        .map(|node| format!("does not select {node} when it has the address"))
}

/// Cilium takes `egressIP`, which must be IPv4. Without it, it takes the first address of
/// `interface`, or else of the default route's link. Cilium ignores a policy that has both.
fn source_fault(
    gateway: &Gateway,
    spec: &VipAssignmentSpec,
    holder: Option<&VipNodeSpec>,
) -> Option<String> {
    let address = spec.address;
    let egress_ip = gateway.egress_ip.as_deref().filter(|ip| !ip.is_empty());
    let interface = gateway.interface.as_deref().filter(|name| !name.is_empty());
    let link = holder.and_then(|holder| {
        Link::serving(&holder.links, address, spec.settings.interface.as_deref())
    });
    let default_link = holder.and_then(|holder| Link::of_default_route(&holder.links));
    let uses_link =
        |link: &Link| interface.map_or(default_link == Some(link), |name| name == link.name);
    let is_first = holder.map(|holder| holder.first_on_link.contains(&address));
    if address.family() == Family::IPv4 {
        return match (egress_ip, interface) {
            (Some(_), Some(_)) => Some(
                "has both egressIP and interface, so Cilium ignores it: remove interface".into(),
            ),
            (Some(ip), None) if ip.parse() == Ok(address) => None,
            (Some(ip), None) => Some(format!(
                "has egressIP {ip}, which does not move with the label: use egressIP: {address}"
            )),
            (None, _) if link.is_some_and(uses_link) && is_first == Some(true) => None,
            (None, _) => Some(format!(
                "has no egressIP, so pods leave with the node's own address: use egressIP: {address}, and no interface"
            )),
        };
    }
    if egress_ip.is_some() {
        Some("has an egressIP, with which Cilium drops IPv6 traffic: remove it".into())
    } else if spec.settings.attach != Attach::Link {
        Some(format!(
            "makes pods leave with the node's own address, because {address} is on lo: set attach: Link on pool {}",
            spec.pool
        ))
    } else if let Some(link) = link.filter(|link| !uses_link(link)) {
        Some(format!(
            "takes its source from a link that does not have {address}: use interface: {}",
            link.name
        ))
    } else if is_first == Some(false) {
        Some(format!(
            "makes pods leave with a newer IPv6 address of the holder's link: remove that one, or move {address} to another node"
        ))
    } else {
        None
    }
}

/// One policy has one source, so it can use the address only for destinations of the address's
/// family.
fn destination_fault(policy: &Policy, address: Address) -> Option<String> {
    let other = policy
        .spec
        .destinations
        .iter()
        .find(|subnet| subnet.contains(':') != address.0.is_ipv6())?;
    Some(format!("cannot reach {other} from {address}: give each family a policy of its own"))
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::{Value, json};

    use super::*;

    const V4: &str = "192.0.2.51";
    const V6: &str = "2001:db8::51";

    /// What is said of a policy that selects the holder, n1, whose `eth0` has the default route.
    fn verdict(
        address: &str,
        attach: Attach,
        first: bool,
        mut gateway: Value,
        destination: &str,
    ) -> String {
        let address: Address = address.parse().unwrap();
        let mut spec = VipAssignmentSpec::unplaced(address, "out", Purpose::Egress);
        spec.holder = Some("n1".into());
        spec.settings.attach = attach;
        let link = json!({
            "name": "eth0", "mac": "02:00:00:00:00:01", "carrier": true,
            "subnets": ["192.0.2.0/24", "2001:db8::/64"], "defaultRoutes": ["IPv4"],
        });
        let report = json!({"links": [link], "cilium": "Running", "firstOnLink": Vec::from_iter(first.then_some(address))});
        let mut nodes = NodeCache::default();
        let info = nodes.entry("n1", Default::default());
        info.node = Some(Default::default());
        info.report = Some(serde_json::from_value(report).unwrap());
        gateway["nodeSelector"] = json!({"matchLabels": {names::has_ip(address): "true"}});
        let policy = json!({"spec": {"destinationCIDRs": [destination], "egressGateway": gateway}});
        let problem = judge(&serde_json::from_value(policy).unwrap(), &spec, &nodes);
        problem.map_or("fine".into(), |problem| problem.message)
    }

    #[test]
    fn a_policy_is_right_only_if_cilium_would_pick_the_address_as_its_source() {
        use Attach::{Link, Loopback};
        let to_v4 = "203.0.113.0/24";
        let to_v6 = "2001:db8:3::/64";
        for (address, attach, first, gateway, destination, said) in [
            (V4, Loopback, false, json!({"egressIP": V4}), to_v4, "fine"),
            (V4, Link, false, json!({"egressIP": V4, "interface": ""}), to_v4, "fine"),
            (V4, Loopback, false, json!({"egressIP": V4}), to_v6, "a policy of its own"),
            (
                V4,
                Loopback,
                false,
                json!({"egressIP": "192.0.2.52"}),
                to_v4,
                "use egressIP: 192.0.2.51",
            ),
            (
                V4,
                Link,
                false,
                json!({"egressIP": V4, "interface": "eth0"}),
                to_v4,
                "remove interface",
            ),
            (V4, Loopback, false, json!({}), to_v4, "use egressIP: 192.0.2.51"),
            (V4, Link, false, json!({"interface": "eth0"}), to_v4, "use egressIP: 192.0.2.51"),
            (V4, Link, true, json!({"interface": "eth0"}), to_v4, "fine"),
            (V4, Link, true, json!({"interface": "eth1"}), to_v4, "use egressIP: 192.0.2.51"),
            (V6, Link, true, json!({}), to_v6, "fine"),
            (V6, Link, true, json!({"interface": "eth0"}), to_v6, "fine"),
            (V6, Link, true, json!({"interface": "eth0"}), to_v4, "a policy of its own"),
            (V6, Link, true, json!({"interface": "eth1"}), to_v6, "use interface: eth0"),
            (V6, Link, true, json!({"egressIP": V4}), to_v6, "remove it"),
            (V6, Link, false, json!({}), to_v6, "a newer IPv6 address"),
            (
                V6,
                Loopback,
                false,
                json!({"interface": "lo"}),
                to_v6,
                "set attach: Link on pool out",
            ),
        ] {
            let verdict = verdict(address, attach, first, gateway.clone(), destination);
            assert!(
                verdict.contains(said),
                "{address} {attach:?} {gateway} {destination}: {verdict}"
            );
        }
    }
}
