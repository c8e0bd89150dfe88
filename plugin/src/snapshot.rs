//! The cluster at one moment.

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Calendar;
use holdfast_cluster::view::{Lease, Node, Service};
use holdfast_crds::names::{LEADER_LEASE, NAMESPACE};
use holdfast_crds::timing::AGENT_LEASE;
use holdfast_crds::{Address, VipAssignment, VipPool};
use holdfast_operator::planner::{Classes, Input, Planner};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;

use crate::access::{Access, path};

pub struct Snapshot {
    pub pools: Vec<VipPool>,
    pub assignments: Vec<VipAssignment>,
    pub nodes: Vec<Node>,
    /// The LoadBalancer Services.
    pub services: Vec<Service>,
    leases: Vec<Lease>,
}

pub async fn assignments(access: &Access) -> anyhow::Result<Vec<VipAssignment>> {
    let mut all: Vec<VipAssignment> = access.ours(Kind::Assignment).await?;
    all.sort_by_key(|assignment| assignment.spec.address);
    Ok(all)
}

pub async fn load_balancers<T: serde::de::DeserializeOwned>(access: &Access) -> anyhow::Result<Vec<T>> {
    Ok(access
        .try_list(&path(Kind::Service), ListParams::default().fields("spec.type=LoadBalancer"))
        .await?
        .unwrap_or_default())
}

impl Snapshot {
    pub async fn take(access: &Access) -> anyhow::Result<Self> {
        Ok(Self {
            pools: access.ours(Kind::Pool).await?,
            assignments: assignments(access).await?,
            nodes: access.list(&path(Kind::Node)).await?,
            services: load_balancers(access).await?,
            leases: access.list(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases")).await?,
        })
    }

    pub fn assignment(&self, address: Address) -> Option<&VipAssignment> {
        self.assignments.iter().find(|assignment| assignment.spec.address == address)
    }

    /// Whether a Lease is being renewed, by this machine's clock.
    pub fn is_renewed(&self, name: &str) -> bool {
        let lease = self.leases.iter().find(|lease| lease.name() == name && lease.spec.holder_identity.is_some());
        let renewed = lease.and_then(|lease| lease.spec.renew_time.as_ref()?.parse::<Timestamp>().ok());
        renewed.is_some_and(|renewed| renewed + AGENT_LEASE > Timestamp::now())
    }

    pub fn has_operator(&self) -> bool {
        self.is_renewed(LEADER_LEASE)
    }

    /// The operator's own rules, applied to this moment.
    pub async fn planner(&self, access: &Access) -> anyhow::Result<Planner> {
        let mut planner = Planner::new(String::new(), Classes::default(), Calendar(Timestamp::now()), Safeguards::ALL);
        let any_local =
            self.services.iter().any(|service| service.spec.external_traffic_policy.as_deref() == Some("Local"));
        let slices = if any_local { access.list(&path(Kind::EndpointSlice)).await? } else { Vec::new() };
        for input in [
            Input::Pools(Change::Listed(self.pools.clone())),
            Input::Assignments(Change::Listed(self.assignments.clone())),
            Input::Nodes(Change::Listed(self.nodes.clone())),
            Input::Services(Change::Listed(self.services.clone())),
            Input::Leases(Change::Listed(self.leases.clone())),
            Input::Reports(Change::Listed(access.ours(Kind::Report).await?)),
            Input::Slices(Change::Listed(slices), None),
        ] {
            planner.observe(input);
        }
        // Past the grace that the operator gives to what it has only just seen.
        planner.at(AGENT_LEASE);
        Ok(planner)
    }
}
