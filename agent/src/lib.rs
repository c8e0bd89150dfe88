//! The Holdfast agent. Its modules are public only for this project's tests, and may change in any release.
//!
//! Each module uses only those above it in this list. Down to [`core`] they decide, with no I/O and no clock.
//!
//! | Module | Job |
//! |---|---|
//! | [`model`] | The types that all others share: links, frames, plans, other nodes |
//! | [`layer2`] | The announcer for ARP and NDP: which node has an address, and failover |
//! | [`routed`] | The announcer for BGP: which addresses this node advertises |
//! | [`health`] | Whether an API server is ready, from the results of its checks |
//! | [`proxy_health`] | Whether this node can forward Services' traffic |
//! | [`host_check`] | Which of the node's sysctls, firewall rules and missing modules are in the way |
//! | [`unprotected`] | Whether holders that have no standby still answer |
//! | [`connections`] | Keeping connections alive when an address moves |
//! | [`egress`] | Which pods leave with which address |
//! | [`dhcp`] | Getting, renewing and releasing leases |
//! | [`dataplane`] | The addresses, filters, NAT and routes that the kernel should have |
//! | [`control_plane`] | The handover between static pod and agent, and the load balancer's backends |
//! | [`report`] | Status, labels, the Lease, the VipNode and the log |
//! | [`core`] | Joins all of those. The two programs and the simulation enter only here |
//! | [`bgp`] | BGP and BFD sessions |
//! | [`linux`] | Netlink, nftables, sockets, files and health checks |
//! | [`daemon`], [`static_pod`], [`clean`] | The programs: each reads, calls `core`, and carries out its output |

pub mod bgp;
pub mod clean;
pub mod connections;
pub mod control_plane;
pub mod core;
pub mod daemon;
pub mod dataplane;
pub mod dhcp;
pub mod egress;
pub mod health;
pub mod host_check;
pub mod layer2;
pub mod linux;
pub mod model;
pub mod proxy_health;
pub mod report;
pub mod routed;
pub mod static_pod;
pub mod unprotected;
