//! What an address is for, and what follows from that.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Purpose {
    Service,
    ControlPlane,
    Egress,
    Drill,
}

/// Everything that differs by [`Purpose`]. Code tests these, and never the purpose itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// The address is allocated to Services, and a service proxy on every node forwards its
    /// traffic. A pool names any other address.
    pub owned_by_services: bool,
    /// The address is taken over, confirmed and labelled before the addresses of Services. A
    /// Service works as soon as a node has its address, but a Cilium policy waits for the label.
    pub goes_first: bool,
    /// A node may serve it only while the API server behind it is ready.
    pub health_gated: bool,
    /// Every control-plane node is in its plan, and no other node is.
    pub on_control_plane_nodes: bool,
    /// Static pods serve it where no agent does. Static pods report nothing to the API and know no
    /// other nodes.
    pub shared_with_static_pods: bool,
    /// Programs on the node itself answer at it.
    pub served_by_host: bool,
    /// The address's holder may carry `kube-vip.io/has-ip`.
    pub carries_kube_vip_label: bool,
    /// With BGP, routers must prefer one node, because that node keeps the connections' state.
    pub single_active: bool,
    /// No connection is made to it. The address is only their source.
    pub only_sends: bool,
    /// The address is useless on a node whose Cilium does not run, unless it selects pods by
    /// itself.
    pub needs_cilium: bool,
    /// A drill has borrowed the address. What happens to it says nothing about its nodes.
    pub is_borrowed: bool,
}

impl Purpose {
    pub fn properties(self) -> Properties {
        let none = Properties::default();
        match self {
            Self::Service => Properties { owned_by_services: true, ..none },
            Self::ControlPlane => Properties {
                goes_first: true,
                health_gated: true,
                on_control_plane_nodes: true,
                shared_with_static_pods: true,
                served_by_host: true,
                carries_kube_vip_label: true,
                ..none
            },
            Self::Drill => {
                Properties { is_borrowed: true, served_by_host: true, single_active: true, ..none }
            }
            Self::Egress => Properties {
                goes_first: true,
                single_active: true,
                only_sends: true,
                needs_cilium: true,
                ..none
            },
        }
    }
}
