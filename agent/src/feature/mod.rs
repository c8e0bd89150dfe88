//! The interface between the agent and each of its features.
//!
//! A feature follows the addresses and adds something to them. The feature reads a [`View`], and
//! asks for whatever it [`Need`]s.

#[cfg(test)]
pub mod fixture;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_cluster::time::Time;
use holdfast_crds::connections::Silence;
use holdfast_crds::{Address, VipNode, VipNodeSpec};

use crate::dataplane::Dataplane;
use crate::io::{Input, Output};
use crate::model::action::{AddressReport, Standing};
use crate::model::connections::ConnectionRules;
use crate::model::dhcp::Tenure;
use crate::model::egress::EgressRules;
use crate::model::env::Env;
use crate::model::network::LinkId;
use crate::model::settings::HostSettings;
use crate::ownership::Ownership;
use crate::plans::Plans;

pub struct View<'a> {
    pub plans: &'a Plans,
    pub env: &'a Env,
    pub ownership: &'a Ownership,
    pub dataplane: &'a Dataplane,
    pub settings: &'a HostSettings,
}

impl View<'_> {
    /// This node's name.
    pub fn node(&self) -> &str {
        self.plans.node()
    }

    pub fn standing(&self, address: Address) -> &Standing {
        self.ownership.standing(address)
    }
}

#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// The address's plan has changed or gone, or this node's part in it has changed.
    Address(Address),
    /// This node's links, the other nodes' links or the API servers' addresses have changed.
    Network,
    /// [`Env::silences`] has changed.
    Silence,
    /// The VipNode of this node or of another has changed, or has gone.
    VipNode(&'a str, Option<&'a VipNode>),
    Input(&'a Input),
}

/// Other nodes that watch each other, each with the address to ping.
pub type Ring = BTreeMap<String, IpAddr>;

#[derive(Debug)]
pub enum Need {
    Output(Output),
    ConnectionRules(Address, Option<ConnectionRules>),
    /// The links that lead to other machines.
    Outward(BTreeSet<LinkId>),
    Egress(Arc<EgressRules>),
    Tenure(Address, Tenure),
    /// Whether to find out when any other node falls silent.
    WatchNodes(bool),
    /// The same for the nodes to which packets are passed, on the links by which they are.
    WatchHops(Vec<Ring>),
    Silences(BTreeMap<IpAddr, Silence>),
    /// Whether to ignore the pings with which DHCP servers check that the address is free.
    IgnoreDhcpPings(Address, bool),
    /// The feature's part of the saved plan has changed.
    Save,
    /// The result of [`Feature::report`] may have changed.
    Report,
    /// The result of [`Feature::report_address`] may have changed.
    ReportAddress(Address),
}

pub trait Feature {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>);

    /// Does what is due. The agent calls this whenever failover has nothing left to do.
    fn poll(&mut self, view: &View, needs: &mut Vec<Need>);

    fn poll_timeout(&self) -> Option<Time>;

    /// Fills in the feature's part of this node's VipNode. `stored` is what the API has, perhaps
    /// from the last agent.
    fn report(&mut self, _view: &View, _stored: Option<&VipNodeSpec>, _report: &mut VipNodeSpec) {}

    /// Fills in the feature's part of an assignment's status.
    fn report_address(&self, _address: Address, _view: &View, _report: &mut AddressReport) {}
}
