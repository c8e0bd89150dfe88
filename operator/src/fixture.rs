//! A cache to start unit tests from.

use holdfast_cluster::call::{Call, Verb};

use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Node, Service};
use holdfast_crds::reach::Reach;
use holdfast_crds::{Purpose, VipAssignment, VipAssignmentSpec, VipNodeSpec, VipPool};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cache::Cache;
use crate::cache::nodes::{Liveness, NodeInfo};
use crate::cache::pools::Pools;
use crate::ipam::Facts;
use crate::reconcile::context::Context;
use crate::schedule::Constraints;

/// Long enough after the start for every grace period that began then to be over.
pub const NOW: Time = Time::from_secs(1000);

pub fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// Healthy nodes n1 to n4 at 192.0.2.1 to .4, with the router at .254.
pub struct Cluster {
    pub cache: Cache,
    pub cx: Context,
}

impl Cluster {
    pub fn new() -> Self {
        let mut cache = Cache::default();
        for number in 1..=4 {
            let link = json!({
                "name": "eth0", "mac": format!("02:00:00:00:00:0{number}"), "carrier": true,
                "addresses": [format!("192.0.2.{number}/24")], "subnets": ["192.0.2.0/24", "2001:db8::/64"],
                "routers": ["192.0.2.254"],
            });
            let info = cache.nodes.entry(&format!("n{number}"), Time::ZERO);
            info.node = Some(Node::default());
            info.report = Some(read(json!({"links": [link], "cilium": "Running"})));
            info.liveness = Liveness::Alive;
        }
        let mut cx = Context::default();
        cx.now = NOW;
        cx.leading = true;
        Self { cache, cx }
    }

    pub fn with_pool(mut self, name: &str, spec: Value) -> Self {
        let (mut pools, _) = std::mem::take(&mut self.cache.pools).into_parts();
        pools.push(VipPool::new(name, read(spec)));
        self.cache.pools = Pools::new(pools, self.cache.topology(&self.cx.lookups));

        self
    }

    /// Adds a Service to the cache, with an assignment for each address in `owns`.
    pub fn with_service(mut self, service: Service, owns: &[&str]) -> Self {
        for address in owns {
            let known = self.cx.plans.get(address.parse().unwrap()).cloned();
            let mut spec = known.unwrap_or_else(|| spec(address, Purpose::Service, "n1", &[]));
            spec.owners.push(service.key());
            self.cx.plans.intend(spec);
        }
        self.cache.services.set(&service.key(), Some(service));
        self
    }

    pub fn node(&mut self, name: &str) -> &mut NodeInfo {
        self.cache.nodes.all.get_mut(name).unwrap()
    }

    pub fn label(&mut self, name: &str, label: &str, value: &str) {
        self.node(name).node.as_mut().unwrap().metadata.labels.insert(label.into(), value.into());
    }

    pub fn report(&mut self, name: &str) -> &mut VipNodeSpec {
        self.node(name).report.as_mut().unwrap()
    }

    /// Has the node report whether its router answers, if it has one, and which nodes do not.
    pub fn reach(
        &mut self,
        name: &str,
        router_answers: Option<bool>,
        silent: &[&str],
    ) -> &mut Reach {
        let router = |answers| {
            Vec::from_iter(
                self.cache.nodes.all[name]
                    .report
                    .iter()
                    .flat_map(|report| report.links[0].routers.clone())
                    .filter(|_| router_answers == Some(answers)),
            )
        };
        let mut reach = Reach {
            link: "eth0".into(),
            answering_routers: router(true),
            silent_routers: router(false),
            ..Reach::default()
        };
        reach.silent_macs = silent.iter().map(|node| self.report(node).links[0].mac).collect();
        self.report(name).reach = vec![reach];
        &mut self.report(name).reach[0]
    }

    pub fn with_stored(mut self, spec: VipAssignmentSpec, status: Value) -> Self {
        self.cx.plans.intend(spec.clone());
        self.cache.assignments.insert(spec.address, stored(spec, status));
        self
    }

    pub fn facts(&self) -> Facts<'_> {
        self.cx.facts(&self.cache)
    }

    pub fn constraints<'a>(&'a self, spec: &'a VipAssignmentSpec) -> Constraints<'a> {
        Constraints::of(&self.cache, &self.cx.plans, &self.cx.health, spec, NOW).unwrap()
    }

    pub fn compare_nodes(&mut self) {
        self.cx.health.compare(&self.cache.nodes, NOW);
    }
}

/// A spec from the pool `lan`.
pub fn spec(address: &str, purpose: Purpose, holder: &str, standbys: &[&str]) -> VipAssignmentSpec {
    VipAssignmentSpec {
        holder: Some(holder.into()),
        standbys: standbys.iter().map(ToString::to_string).collect(),
        ..VipAssignmentSpec::unplaced(address.parse().unwrap(), "lan", purpose)
    }
}

/// An assignment at generation 1.
pub fn stored(spec: VipAssignmentSpec, status: Value) -> VipAssignment {
    let metadata = json!({"name": spec.address.name(), "generation": 1, "resourceVersion": "1"});
    read(json!({"metadata": metadata, "spec": spec, "status": status}))
}

/// The content of a write.
pub fn patch(call: &Call) -> &Value {
    match &call.verb {
        Verb::Create(content) | Verb::Patch(content) | Verb::PatchStatus(content) => content,
        verb => panic!("{verb:?} is no write"),
    }
}
