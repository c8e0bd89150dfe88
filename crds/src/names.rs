//! How labels, annotations and other public names are spelled.

use crate::Address;

/// Where Holdfast is installed unless the chart is given another namespace.
pub const NAMESPACE: &str = "holdfast-system";
pub const CLASS: &str = "holdfast.dev/vip";

/// The Lease that the operator's replicas compete for.
pub const LEADER_LEASE: &str = "holdfast-operator";
/// An agent's Lease is named this, followed by its node.
pub const AGENT_LEASE_PREFIX: &str = "node.";

/// On a Node: every address that it holds. On a Service: the addresses that it asks for.
pub const ADDRESSES: &str = "holdfast.dev/addresses";
/// On a Service: the pool that it asks for.
pub const POOL: &str = "holdfast.dev/pool";
/// On a Service: Services with equal keys may share an address.
pub const SHARING_KEY: &str = "holdfast.dev/sharing-key";
/// On a Service: the name that it gives the DHCP server.
pub const HOSTNAME: &str = "holdfast.dev/hostname";
/// On a Service: the MAC by which the DHCP server knows it. The operator writes it, and a user may.
pub const DHCP_MAC: &str = "holdfast.dev/dhcp-mac";
/// On a Service: `"true"` has the router forward its ports.
pub const UPNP: &str = "holdfast.dev/upnp";
pub const KUBE_VIP_UPNP: &str = "kube-vip.io/forwardUPNP";
/// On a Service: `"true"` has its pods leave with its addresses.
pub const EGRESS: &str = "holdfast.dev/egress";
/// On a Service: the networks to which its pods do so.
pub const EGRESS_DESTINATIONS: &str = "holdfast.dev/egress-destinations";
/// On a Service: the parts of those networks that are left out.
pub const EGRESS_EXCLUDED_DESTINATIONS: &str = "holdfast.dev/egress-excluded-destinations";
/// On a Service: the ports to which its pods leave with its addresses.
pub const EGRESS_PORTS: &str = "holdfast.dev/egress-ports";
/// On a Service: `namespace/name=addresses`, written by the operator. A Service that is restored
/// from a backup has no status, and gets these addresses back.
pub const LAST_ADDRESSES: &str = "holdfast.dev/last-addresses";
/// On a Node: `"true"` hands its addresses over to other nodes.
pub const DRAIN: &str = "holdfast.dev/drain";
/// On a CRD: the release that it is from.
pub const VERSION: &str = "holdfast.dev/version";
/// On a Node: a token for which its agent describes the node's network, for a minute.
pub const BUNDLE: &str = "holdfast.dev/bundle";
/// On a Node or CiliumNode: changed by the operator to make a pending label write fail.
pub const FENCE: &str = "holdfast.dev/fence";
/// On a Node: the labels that have been passed on to stand-ins ahead of their assignments. The Node
/// has a finalizer of this name meanwhile.
pub const HANDED_OVER: &str = "holdfast.dev/handed-over";
/// On a Node: changed by the agent when it gains an address that a Cilium policy may use. The
/// operator copies it to the CiliumNode, because Cilium looks for an address only when that
/// changes.
pub const RESTORED: &str = "holdfast.dev/restored";
/// On a CiliumNode: the operator has added a label that the node's Cilium has not copied. Cilium's
/// next write removes the annotation.
pub const REPAIRED: &str = "holdfast.dev/repaired";
/// On the operator's own Cilium policy: the UID and version of the assignment that it was written
/// for.
pub const WRITTEN_FOR: &str = "holdfast.dev/written-for";
/// The type of the condition that Holdfast keeps on a Service.
pub const SERVICE_CONDITION: &str = "holdfast.dev/Ready";
/// The type of a Service's condition that is present and false while one of its annotations has no
/// effect.
pub const ACCEPTED_CONDITION: &str = "holdfast.dev/Accepted";

pub const HAS_IP_PREFIX: &str = "has-ip.holdfast.dev/";
pub const KUBE_VIP_HAS_IP: &str = "kube-vip.io/has-ip";
pub const KUBE_VIP_HOST: &str = "kube-vip.io/vipHost";
/// On an assignment that selects pods, or once did: every agent watches it. The label is never
/// removed, so that an assignment leaves that watch only by being deleted.
pub const SELECTS_PODS: &str = "holdfast.dev/selects-pods";
pub const PLAN_PREFIX: &str = "node.holdfast.dev/";

pub fn has_ip(address: Address) -> String {
    format!("{HAS_IP_PREFIX}{}", address.name())
}

pub fn labelled_address(label: &str) -> Option<Address> {
    Address::from_name(label.strip_prefix(HAS_IP_PREFIX)?)
}

pub fn agent_lease(node: &str) -> String {
    format!("{AGENT_LEASE_PREFIX}{}", shortened(node, 253 - AGENT_LEASE_PREFIX.len()))
}

/// The label that an assignment carries for each node in its plan, which is what an agent watches.
pub fn plan_label(node: &str) -> String {
    format!("{PLAN_PREFIX}{}", shortened(node, 63))
}

/// The value of [`ADDRESSES`] on a Node, which has no such annotation while it holds nothing.
pub fn address_list(addresses: impl IntoIterator<Item = Address>) -> Option<String> {
    let mut addresses: Vec<_> = addresses.into_iter().collect();
    addresses.sort();
    (!addresses.is_empty())
        .then(|| addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(","))
}

/// FNV-1a with a final mix. The hash's values are stored in labels, so it must never change.
pub fn stable_hash(text: &str) -> u64 {
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A Node's name may be 253 characters long, which is more than a label's name may be.
fn shortened(node: &str, limit: usize) -> String {
    if node.len() <= limit {
        return node.into();
    }
    let head: String = node.chars().take(limit - 16).collect();
    format!("{head}{:016x}", stable_hash(node))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_node_names_give_distinct_labels_that_fit() {
        let [a, b] = ["a", "b"].map(|end| plan_label(&format!("{}.{end}", "x".repeat(200))));
        assert_ne!(a, b);
        assert_eq!(a.len(), PLAN_PREFIX.len() + 63);
        assert_eq!(plan_label("n1.example.org"), "node.holdfast.dev/n1.example.org");
    }

    #[test]
    fn the_address_list_is_sorted_and_absent_when_empty() {
        let addresses =
            ["2001:db8::1", "192.0.2.10", "192.0.2.9"].map(|text| text.parse().unwrap());
        assert_eq!(address_list(addresses).unwrap(), "192.0.2.9,192.0.2.10,2001:db8::1");
        assert_eq!(address_list([]), None);
    }
}
