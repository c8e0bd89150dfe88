//! A second rack: a subnet behind the router, for nodes that are not on the LAN.

use super::net::{self, LAN, RACK, ROUTER, Segment};
use super::{Lab, Setup, cni};

impl Setup {
    /// The segment that has the node's InternalIPs and its default routes.
    pub(super) fn uplink(&self, node: &str) -> Segment {
        if self.second_rack.contains(&node) { RACK } else { LAN }
    }

    /// Plugs the router into the second rack. Like a top-of-rack switch, it routes the pods'
    /// subnets too.
    pub(super) fn build_second_rack(&self, nodes: &[String]) {
        RACK.create();
        RACK.plug(ROUTER);
        let mut routes = String::new();
        for node in nodes {
            for (subnet, own) in cni::subnets_of(node).iter().zip(self.uplink(node).ips(node)) {
                routes += &format!("route add {subnet} via {own}\n");
            }
        }
        net::ip(ROUTER, &routes);
    }
}

impl Lab {
    /// The segment that has the node's InternalIPs and its default routes.
    pub fn uplink(&self, node: &str) -> Segment {
        self.setup.uplink(node)
    }
}
