//! The cluster at one moment.

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Node, Service};
use holdfast_crds::timing::AGENT_LEASE;
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec, VipNode, VipPool, names};
use holdfast_operator::cache::Cache;
use holdfast_operator::cache::pools::Pools;
use holdfast_operator::dns::Lookups;
use holdfast_operator::node_health::NodeHealth;
use holdfast_operator::plans::Plans;
use holdfast_operator::schedule::{Constraints, Unschedulable};
use kube::api::ListParams;

use crate::access::{Access, Forbidden, if_allowed, path};
use crate::leases::Leases;

pub struct Snapshot {
    pub pools: Vec<VipPool>,
    pub assignments: Vec<VipAssignment>,
    pub nodes: Vec<Node>,
    /// The LoadBalancer Services.
    pub services: Vec<Service>,
    pub leases: Leases,
}

pub async fn assignments(access: &Access) -> anyhow::Result<Vec<VipAssignment>> {
    let mut all: Vec<VipAssignment> = access.ours(Kind::Assignment).await?;
    all.sort_by_key(|assignment| assignment.spec.address);
    Ok(all)
}

pub async fn load_balancers<T: serde::de::DeserializeOwned>(
    access: &Access,
) -> anyhow::Result<Vec<T>> {
    Ok(access
        .try_list(&path(Kind::Service), ListParams::default().fields("spec.type=LoadBalancer"))
        .await?
        .unwrap_or_default())
}

pub fn drained(nodes: &[Node]) -> Vec<&str> {
    let is_drained = |node: &&Node| {
        node.metadata.annotations.get(names::DRAIN).is_some_and(|value| value == "true")
    };
    nodes.iter().filter(is_drained).map(Node::name).collect()
}

pub fn describe_drain(node: &str) -> String {
    format!(
        "{node} is drained, so it gets only addresses that no other node can take: run `kubectl holdfast undrain {node}` when its maintenance is over"
    )
}

impl Snapshot {
    pub async fn take(access: &Access) -> anyhow::Result<Self> {
        Ok(Self {
            pools: access.ours(Kind::Pool).await?,
            assignments: assignments(access).await?,
            nodes: access.list(&path(Kind::Node)).await?,
            services: load_balancers(access).await?,
            leases: Leases::read(access).await?,
        })
    }

    /// A tenant's snapshot has the Services of one namespace, and the addresses if the user may
    /// read those. Such a snapshot has no Nodes.
    pub async fn take_all_or_namespace(access: &Access, namespace: &str) -> anyhow::Result<Self> {
        match Self::take(access).await {
            Err(error) if error.is::<Forbidden>() => {}
            result => return result,
        }
        let load_balancers = ListParams::default().fields("spec.type=LoadBalancer");
        let services = access
            .try_list(&format!("/api/v1/namespaces/{namespace}/services"), load_balancers)
            .await?;
        Ok(Self {
            pools: Vec::new(),
            assignments: if_allowed(assignments(access).await)?,
            nodes: Vec::new(),
            services: services.unwrap_or_default(),
            leases: Leases::hidden(),
        })
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.nodes.iter().any(|node| node.name() == name)
    }

    pub fn assignment(&self, address: Address) -> Option<&VipAssignment> {
        self.assignments.iter().find(|assignment| assignment.spec.address == address)
    }

    /// What the operator would have in its cache at this moment.
    pub async fn scheduling(&self, access: &Access) -> anyhow::Result<Scheduling> {
        let Scheduling { mut cache, mut plans, mut health } = Scheduling::default();
        if self.nodes.is_empty() {
            return Ok(Scheduling { cache, plans, health });
        }
        for node in &self.nodes {
            cache.nodes.entry(node.name(), Time::ZERO).node = Some(node.clone());
        }
        for report in access.ours::<VipNode>(Kind::Report).await? {
            cache.nodes.entry(report.name(), Time::ZERO).report = Some(report.spec.clone());
        }
        for lease in &self.leases.all {
            cache.nodes.observe_lease(lease, true, self.leases.calendar, Time::ZERO);
        }
        cache.pools = Pools::new(self.pools.clone(), cache.topology(&Lookups::default()));
        for assignment in &self.assignments {
            plans.intend(assignment.spec.clone());
            cache.assignments.insert(assignment.spec.address, assignment.clone());
        }
        for service in &self.services {
            cache.services.set(&service.key(), Some(service.clone()));
        }
        cache.endpoints.restart(None);
        let requires_endpoints = |found: &VipAssignment| {
            found.spec.settings.bgp.as_ref().is_some_and(|bgp| bgp.require_endpoints == Some(true))
        };
        if self.services.iter().any(Service::is_local)
            || self.assignments.iter().any(requires_endpoints)
        {
            for slice in access.list(&path(Kind::EndpointSlice)).await? {
                cache.endpoints.set(&slice, true, Time::ZERO);
            }
        }
        health.compare(&cache.nodes, Time::ZERO);
        Ok(Scheduling { cache, plans, health })
    }
}

/// The operator's rules for scheduling, applied to a snapshot.
#[derive(Default)]
pub struct Scheduling {
    cache: Cache,
    plans: Plans,
    health: NodeHealth,
}

impl Scheduling {
    /// Each Node, and what keeps the address from moving to it.
    pub fn objections(&self, spec: &VipAssignmentSpec) -> Vec<(&str, Option<Unschedulable>)> {
        // By then the grace periods are over that the operator gives to what it has only just seen.
        let Some(constraints) =
            Constraints::of(&self.cache, &self.plans, &self.health, spec, AGENT_LEASE)
        else {
            return Vec::new();
        };
        self.cache.nodes.registered().map(|(name, _)| (name, constraints.check_new(name))).collect()
    }

    /// What is wrong with each of the node's links.
    pub fn link_faults(&self, node: &str) -> Vec<String> {
        let verdicts = self.health.verdicts.of_node(node);
        verdicts.filter_map(|(link, verdict)| verdict.describe(node, link)).collect()
    }
}
