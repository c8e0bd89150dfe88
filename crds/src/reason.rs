//! The one list of reasons behind every condition, Event and metric label.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

/// `make generate` writes docs/reasons.md from the comments below. Each has the meaning, and then
/// the cure if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, JsonSchema)]
pub enum Reason {
    // All is well.
    /// Every entry of the pool can be used.
    Usable,
    /// A node has the address, and nothing that Holdfast can see keeps a client from being served.
    Serving,
    /// The address is the Service's. The address is a node's own, or its pool has `mode: None` and
    /// something else must bring its traffic to the nodes.
    Unannounced,
    /// Cilium can use the address for every policy that names it.
    Selected,
    /// The address has been given to a Service, the control plane or an egress entry.
    Allocated,
    /// Nothing uses the address any more, and it returns to its pool.
    Released,
    // Why an address moved.
    /// The holder fell silent, and a standby took the address over.
    ///
    /// Look at the old holder's link and agent. If neither was down, raise the pool's
    /// `failover.timeout`.
    StandIn,
    /// The holder was silent for longer than the pool's `failover.timeout`, and then answered
    /// again.
    ///
    /// If that happens often, mend the link or raise the timeout.
    BriefSilence,
    /// A node is cut off from the router or from another node, although its link has carrier.
    ///
    /// Check the switch port, the VLAN and the node's firewall.
    LinkSilent,
    /// The holder stopped answering both on its link and through the API, as a machine that has
    /// crashed does.
    ///
    /// Look at the machine's console and power.
    NodeDown,
    /// The node's service proxy fails its health check, or the node has none.
    ///
    /// Start kube-proxy or Cilium on the node. If another proxy is in use, set the chart's
    /// `agent.proxyHealth`.
    ProxyUnhealthy,
    /// Many nodes look unhealthy at once, so the fault may be the API server's, and addresses stay
    /// where they are.
    ///
    /// Check the API server and the kubelets. Moves resume two minutes after the last node changed.
    /// A standby still takes over from a holder that is silent on its link.
    MovesHeld,
    /// Someone asked for the move, for example with `kubectl holdfast move`.
    Requested,
    /// The node has the annotation `holdfast.dev/drain`.
    ///
    /// Remove the annotation when the maintenance is over.
    Drained,
    /// The node's agent has stopped renewing its Lease, or does not report on an address that
    /// selects pods.
    ///
    /// Look at the agent's pod, and check that it reaches the API server and may list pods.
    AgentSilent,
    /// The holder's Node was deleted.
    NodeGone,
    /// The node is not Ready, no longer matches the pool's `nodeSelector`, or is excluded from load
    /// balancers.
    ///
    /// Run `kubectl holdfast explain`, which says what keeps each node from the address.
    NodeIneligible,
    /// The node has no link for the address, or that link has no carrier.
    ///
    /// Check the cable, the switch port and the pool's `interface`.
    LinkDown,
    /// The Service has no ready endpoint. With `externalTrafficPolicy: Local`, the node has none.
    ///
    /// Start one of the Service's pods, and check its selector. With `Local`, start it on an
    /// eligible node.
    NoEndpoint,
    /// The address followed another one that must be on the same node, such as its Service's
    /// address of the other family.
    Colocated,
    /// The pool has `rebalance: true`, and another node had fewer of its addresses.
    Rebalanced,
    // What is wrong with a pool.
    /// The pool has no `addresses`, `dhcp`, `controlPlane` or `egress`.
    ///
    /// Add one of them, or delete the pool.
    Empty,
    /// An entry is not an address, a range or a subnet, or can never be handed out. An egress entry
    /// whose destinations or ports cannot be read selects more traffic meanwhile.
    ///
    /// Correct or remove the entry that the message quotes.
    InvalidEntry,
    /// One of the pool's label selectors is not valid. One in an egress entry affects only that
    /// entry.
    ///
    /// Use `In` or `NotIn` with values, and `Exists` or `DoesNotExist` without.
    InvalidSelector,
    /// Two pools or entries have the same address, or two egress addresses select the same traffic.
    ///
    /// Remove the address from one of them, or narrow a selector. The message says which one wins
    /// meanwhile.
    Overlap,
    /// No node has a link on the pool's subnet, or a default route for its family.
    ///
    /// Check that agents run. Then correct the addresses, or set `interface` or `mode: BGP`.
    NotOnAnyLink,
    // Why a Service waits.
    /// There is no pool for the Service, or no pool lists an address that is still in use.
    ///
    /// Create the pool, or correct the annotation that names it.
    NoPool,
    /// The pool has no free address of the family.
    ///
    /// Add addresses to the pool, or delete a Service.
    PoolExhausted,
    /// The pool's selectors do not admit the Service.
    ///
    /// Correct the pool's `namespaceSelector` or `serviceSelector`, or the labels that they test.
    NotAdmitted,
    /// The Service asks for an address that is in no pool.
    ///
    /// Add the address to a pool, or ask for another.
    OutsidePools,
    /// The Service asks for an address that something else uses.
    ///
    /// Ask for another address, or give both Services the same sharing key.
    AddressTaken,
    /// The address was just freed and a node may still have it, or the cluster uses it for
    /// something else.
    ///
    /// Ask for another address. A freed one is available after two minutes, or once the silent Node
    /// is deleted.
    AddressReserved,
    /// Another Service, the control plane or the node has that port of the address, or too many
    /// Services share it.
    ///
    /// Change the port or the sharing key.
    PortClash,
    /// One of the Service's annotations cannot be read, or the requested address is of a family
    /// that the Service lacks.
    ///
    /// Correct what the message quotes. To ask for addresses, give one per family, joined by a
    /// comma, or a DNS name.
    InvalidRequest,
    /// An agent has a plan that its release cannot carry out, or a Service asks for something that
    /// cannot work here.
    ///
    /// Upgrade the agent to the operator's release. For a Service, do what the message says.
    Unsupported,
    /// Another load balancer writes the Service's status.
    ///
    /// Stop that load balancer, or keep the two apart with `loadBalancerClass`.
    OtherController,
    /// The Service has an annotation in `holdfast.dev/` that Holdfast does not know.
    ///
    /// Correct its spelling, or remove it.
    UnknownAnnotation,
    /// The Service has the sharing key of a Service in another namespace, and the pool does not
    /// allow that.
    ///
    /// Set `shareAcrossNamespaces` on the pool and ask for the other Service's address, or use
    /// another key.
    NotShared,
    // What is wrong with an address.
    /// Nothing sends traffic from the egress address, or a Service asks for egress and has no
    /// selector.
    ///
    /// Give the entry a `podSelector` or a `namespaceSelector` that matches pods, or the Service a
    /// `selector`.
    Unused,
    /// The API server refuses changes to a Node, so the label cannot follow the address.
    ///
    /// Let Holdfast's two ServiceAccounts through the admission policy or webhook that the message
    /// quotes.
    LabelRefused,
    /// The agent cannot write to its state directory. The agent then needs the API to restart, and
    /// cannot serve the control plane's address.
    ///
    /// Make the directory writable, or set the chart's `agent.stateDir` to one that is.
    StateDirUnwritable,
    /// No node may have the address.
    ///
    /// The message says what keeps each node from it.
    NoEligibleNode,
    /// Every eligible node has as many addresses as it may.
    ///
    /// Raise the pool's `maxPerNode`, or add nodes.
    NodesFull,
    /// The address is served, but by a node labelled
    /// `node.kubernetes.io/exclude-from-external-load-balancers`, because every eligible node has
    /// that label.
    ///
    /// Remove the label from the nodes that should serve it.
    ExcludedNodesUsed,
    /// No node has reported having the address yet.
    ///
    /// This state passes within a second. If it stays, read the log of the planned holder's agent.
    Claiming,
    /// The node has no link with the pool's `interface` name, or none on the address's subnet, or
    /// IPv6 is off there.
    ///
    /// Correct the pool's `interface`, or switch IPv6 on.
    NoLink,
    /// The holder's link has no carrier.
    ///
    /// Check the cable and the switch port.
    NoCarrier,
    /// The node has no BGP session for the address's family.
    ///
    /// Run `kubectl describe bgppeers.holdfast.dev`, which has each node's last error.
    NoPeering,
    /// Neither the router nor another node answers on the link, so this node may be the one that is
    /// cut off.
    ///
    /// Check the cable and the switch.
    NoWitness,
    /// The pool's gateway does not answer the holder, so replies do not reach clients behind it.
    ///
    /// Correct the pool's `gateways`, or bring that router back.
    GatewaySilent,
    /// Another host or program answers for the address.
    ///
    /// Free it on the host whose MAC the message names. Holdfast takes it within a second.
    AddressInUse,
    /// A node serves the address, and another host has begun to use it too. Some clients may reach
    /// that host.
    ///
    /// Remove the address from the host whose MAC the message names. Holdfast then announces it
    /// again.
    DuplicateAddress,
    /// A link is slow or keeps failing, so Holdfast waits longer before it moves the address.
    ///
    /// Mend the link, or give the pool the `failover` timers that the message suggests.
    UnstableLink,
    /// A pod on the holder has one of the Service's ports as its `hostPort`, and kube-proxy is in
    /// nftables mode. That pod can get the Service's connections.
    ///
    /// Give the `hostPort` a `hostIP`, remove it, or keep the pool off that node with
    /// `nodeSelector`.
    HostPortClash,
    /// The kernel would not take the address or its port filter.
    ///
    /// Give the agent `NET_ADMIN`, enable the address family, and load `nf_tables` and `nft_ct`.
    KernelRefused,
    /// The node's own API server fails its readiness check.
    ///
    /// Read that server's `/readyz?verbose`.
    ApiServerNotReady,
    /// No other node can take the address over.
    ///
    /// Run `kubectl holdfast explain`, which says what keeps each node from it.
    NoStandby,
    /// The holder does not answer a standby's pings, so failover may be slower.
    ///
    /// Allow ICMP echo between the nodes, to their own addresses and to the virtual ones.
    EchoBlocked,
    /// A Cilium egress policy names the address, but its `nodeSelector` does not follow the holder.
    ///
    /// Use the selector that the message gives.
    WrongSelector,
    /// A Cilium egress policy follows the address, but its `egressIP`, `interface` or
    /// `destinationCIDRs` gives its traffic another source or none.
    ///
    /// Change the policy or the pool as the message says.
    WrongSource,
    /// Cilium's agent on the node has not started, or fails its health check.
    ///
    /// Look at its pod. If it runs, set the chart's `agent.ciliumHealthPort` to its health port.
    CiliumNotRunning,
    /// The holder's Cilium has not heard that its node has the address, or its CiliumNode has the
    /// wrong labels and the operator may not repair it.
    ///
    /// After an outage of the API, wait for up to a minute or restart Cilium's agents. If the message
    /// quotes a refusal, apply Holdfast's RBAC again.
    CiliumNodeStale,
    /// A node's firewall, one of its sysctls or a missing kernel module keeps the address, or one
    /// of its features, from working.
    ///
    /// Run the command that the message gives on that node, and make the change permanent.
    HostSetting,
    /// The address has left a node that is cordoned.
    ///
    /// Run `kubectl uncordon` when the maintenance is over. To leave addresses on cordoned nodes,
    /// set the pool's `ignoreCordon`.
    Cordoned,
    /// A planned move may end the address's connections, because Cilium or the routers decide where
    /// their packets go.
    ///
    /// Move the address when few clients use it. `connections.drainTimeout: 0s` accepts this, and
    /// removes the condition.
    NotDrainable,
    /// The pool has `connections.replicate`, but the cluster's network does not allow it.
    /// Connections are served as without it.
    ///
    /// Change the setting that the message names, or remove `replicate`.
    NotReplicable,
    /// The pool has `connections.spread`, but a node with ready pods gets no share of the
    /// connections.
    ///
    /// Mend what the message names, or keep the Service's pods off that node.
    NotSpread,
    /// A standby does not have all of the holder's connections.
    ///
    /// Let the nodes reach each other on the TCP port that the message names, and read both agents'
    /// logs.
    ReplicationFailing,
    /// A node cannot send its selected pods' traffic to the holder, or the holder cannot send it
    /// on.
    ///
    /// Let UDP port 9644 pass between the nodes, or do on that node what the message says.
    EgressFailing,
    /// Cilium forwards pods' packets past nftables, and its egress gateway is off or the operator
    /// cannot write the policy that an egress entry needs.
    ///
    /// Switch Cilium's egress gateway on, and apply Holdfast's RBAC again.
    PolicyMissing,
    /// A DNS name that stands for an address cannot be looked up. An address that is in use stays
    /// as it is.
    ///
    /// Correct the name, or mend the name servers of the operator's node.
    LookupFailed,
    /// No DHCP server leases an address to the Service, or renews its lease. An address that is in
    /// use stays as it is.
    ///
    /// Check the server and its range, and that the switch lets DHCP through. With DHCP snooping,
    /// set `dhcp.ownMac`.
    NoLease,
    /// The router does not forward a port that UPnP asks for, or the pool does not allow UPnP.
    ///
    /// Switch UPnP on in the router and in the pool, and free the port on the router's outside.
    NotForwarded,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Something that does not work. The message names cause and cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    /// The other host that has the address, if that is the problem.
    pub host: Option<crate::Mac>,
}

impl Reason {
    pub fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }

    /// A message may quote users' text, so one of more than 2,048 bytes loses its middle. The cure
    /// is at its end.
    pub fn because(self, message: impl Into<String>) -> Problem {
        const KEPT_AT_EACH_END: usize = 1000;
        let mut message = message.into();
        if message.len() > 2048 {
            let end = message.ceil_char_boundary(message.len() - KEPT_AT_EACH_END);
            message.replace_range(message.floor_char_boundary(KEPT_AT_EACH_END)..end, " [...] ");
        }
        Problem { reason: self, message, host: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_its_cause_and_its_cure() {
        let message =
            Reason::NoPool.because(format!("no pool {}: create it", "é".repeat(100_000))).message;
        assert!(
            message.len() < 2048
                && message.starts_with("no pool é")
                && message.ends_with("é: create it")
        );
    }
}
