//! Scenarios on the real lab. Each runs in a sandbox of its own, and most use both families at
//! once.

mod addresses;
mod advertisements;
mod annotations;
mod any_input;
mod backup;
mod bad_input;
mod bad_links;
mod basics;
mod bgp;
mod bundle;
mod calico;
mod chart;
mod cilium;
mod cilium_admission;
mod cilium_layout;
mod cilium_modes;
mod clients;
mod connections;
mod control_plane;
mod cures;
mod dead_pods;
mod dhcp_servers;
mod distributions;
mod drill;
mod egress;
mod egress_bystanders;
mod egress_leaks;
mod egress_many;
mod egress_moves;
mod egress_pods;
mod egress_racks;
mod examples;
mod faults;
mod gateway;
mod gateway_api;
mod history;
mod hosts;
mod kube_router;
mod load_balancers;
mod migration;
mod misfits;
mod monitoring;
mod neighbours;
mod partitions;
mod placement;
mod plugin;
mod policies;
mod port_filter;
mod privilege;
mod reading;
mod reconnect;
mod renewals;
mod replication;
mod routers;
mod services;
mod shared_addresses;
mod sick_api;
mod spread;
mod tenants;
mod truth;
mod wire;

use holdfast_e2e::lab::cilium::Flavour;
use holdfast_e2e::lab::sandbox::scenario as cilium_scenario;

const FLAVOUR: Flavour = Flavour::StandIn;

/// What nearly every scenario uses.
mod prelude {
    pub use holdfast_cluster::call::Kind;
    pub use holdfast_e2e::lab::api::{condition, items, label_of, name_of, text};
    pub use holdfast_e2e::lab::cni::Network;
    pub use holdfast_e2e::lab::judge::{ConnectionSet, Traffic};
    pub use holdfast_e2e::lab::net::{
        self, API_HOST, CLIENT, DMZ, FAR, LAN, MANAGEMENT, ROUTER, SWITCH,
    };
    pub use holdfast_e2e::lab::sandbox::scenario;
    pub use holdfast_e2e::lab::traffic::{self, Clients, answerer};
    pub use holdfast_e2e::lab::wait::{
        PATIENCE, closely, closely_until, found, millis, seconds, throughout, until, within,
    };
    pub use holdfast_e2e::lab::*;
    pub use serde_json::{Value, json};

    /// Changes that make a Service single-stack.
    pub const ONLY_V4: &str = "ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]";
    pub const ONLY_V6: &str = "ipFamilyPolicy: SingleStack, ipFamilies: [IPv6]";

    /// An IPv4 Service with these annotations.
    pub fn annotated(annotations: &str) -> String {
        format!("metadata: {{annotations: {{{annotations}}}}}, spec: {{{ONLY_V4}}}")
    }

    /// The usual lab, with an API server that the scenario may stop.
    pub fn with_own_api() -> Lab {
        Setup { own_api: true, ..Setup::default() }.start()
    }

    /// A lab on this network, with kube-proxy in this mode.
    pub fn on(network: Network, proxy: &'static str) -> Setup {
        Setup { network: Some(network), proxy: Some(proxy), ..Setup::default() }
    }

    pub fn without_proxy() -> Lab {
        Setup::bare().start()
    }
}
