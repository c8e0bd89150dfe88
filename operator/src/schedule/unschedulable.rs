//! Why a node should not have an address.

use holdfast_crds::Reason;

/// The variants are in the order of the checks, so a later variant means that the node came closer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unschedulable {
    NoNode,
    NotSelected,
    NoAgent,
    Unheard,
    Drained,
    NotReady,
    NoLink,
    NoCarrier,
    NoPeering,
    NoEndpoint,
    LinkSilent,
    Excluded,
    Cordoned,
    NoCilium,
    ProxyUnhealthy,
    Full,
}

impl Unschedulable {
    /// Whether the node only looks unhealthy, and may still be able to serve. Such a node is better
    /// than none.
    pub fn is_doubt(self) -> bool {
        matches!(
            self,
            Self::NoAgent
                | Self::Unheard
                | Self::NotReady
                | Self::NoCarrier
                | Self::LinkSilent
                | Self::ProxyUnhealthy
        )
    }

    /// Whether the node can serve, and is only meant not to.
    pub fn is_preference(self) -> bool {
        matches!(self, Self::Excluded | Self::Cordoned)
    }

    pub fn reason(self) -> Reason {
        match self {
            Self::NoNode => Reason::NodeGone,
            Self::NoAgent | Self::Unheard => Reason::AgentSilent,
            Self::Drained => Reason::Drained,
            Self::Cordoned => Reason::Cordoned,
            Self::NoLink | Self::NoCarrier => Reason::LinkDown,
            Self::NoPeering => Reason::NoPeering,
            Self::LinkSilent => Reason::LinkSilent,
            Self::NoEndpoint => Reason::NoEndpoint,
            Self::NoCilium => Reason::CiliumNotRunning,
            Self::ProxyUnhealthy => Reason::ProxyUnhealthy,
            Self::Full => Reason::NodesFull,
            Self::NotSelected | Self::NotReady | Self::Excluded => Reason::NodeIneligible,
        }
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::NoNode => "there is no such Node",
            Self::NotSelected => "not selected (see the pool's nodeSelector and the Node's labels)",
            Self::NoAgent | Self::Unheard => "no agent is heard from (see its pod)",
            Self::Drained => "drained (remove the annotation holdfast.dev/drain)",
            Self::NotReady => "not Ready, or its network is unavailable",
            Self::NoLink => {
                "no link for the address (see the pool's interface, and whether IPv6 is off)"
            }
            Self::NoCarrier => "its link has no carrier",
            Self::LinkSilent => {
                "it is cut off from the router or from other nodes on its link (see `kubectl holdfast doctor`)"
            }
            Self::NoPeering => "no BGP session is up for its family (see the BgpPeers)",
            Self::NoEndpoint => {
                "no usable endpoint, and externalTrafficPolicy is Local (start a pod there)"
            }
            Self::Excluded => "labelled exclude-from-external-load-balancers",
            Self::Cordoned => "cordoned (run kubectl uncordon, or set the pool's ignoreCordon)",
            Self::NoCilium => "its Cilium agent is not running (see its pod)",
            Self::ProxyUnhealthy => {
                "its service proxy is not healthy (see its kube-proxy or Cilium pod)"
            }
            Self::Full => "full (raise the pool's maxPerNode, or add nodes)",
        }
    }
}
