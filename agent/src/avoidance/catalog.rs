//! Holdfast's Services and their pods, as kube-proxy reads them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use holdfast_cluster::change::Change;
use holdfast_cluster::view::{Endpoint, EndpointSlice, Service};
use holdfast_crds::names::SERVICE_CONDITION;
use holdfast_crds::{Address, Family, Port, condition};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::maps::SetOrRemove;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Catalog {
    /// By `namespace/name`.
    services: BTreeMap<String, KnownService>,
    /// By their Service, and then by their own names. Any Service may become one of Holdfast's.
    slices: BTreeMap<String, BTreeMap<String, Slice>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KnownService {
    /// Each address, with the only networks that may use it.
    pub addresses: Vec<(Address, Option<Vec<IpNet>>)>,
    pub ports: Vec<(String, Port)>,
    pub is_local: bool,
    pub affinity: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Slice {
    ports: Vec<(String, u16)>,
    pods: Vec<Pod>,
}

/// An endpoint that still serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    ip: IpAddr,
    /// It is empty for an endpoint outside the cluster.
    pub node: String,
    /// If not, the pod is terminating.
    pub ready: bool,
}

impl KnownService {
    fn of(service: &Service) -> Option<Self> {
        condition::find(&service.status.conditions, SERVICE_CONDITION)?;
        let with_sources = |ip| (Address(ip), service.source_ranges(Family::of(ip)));
        Some(Self {
            addresses: service.published().map(with_sources).collect(),
            ports: service
                .spec
                .ports
                .iter()
                .map(|named| (named.name.clone(), named.port))
                .collect(),
            is_local: service.is_local(),
            affinity: service.spec.affinity.seconds(),
        })
    }
}

impl Slice {
    fn of(slice: &EndpointSlice) -> Self {
        let pod = |Endpoint { addresses, node_name, conditions }: &Endpoint| {
            let ip = addresses.first()?.parse().ok()?;
            let ready = conditions.is_ready();
            (ready || conditions.is_last_resort()).then(|| Pod {
                ip,
                node: node_name.clone().unwrap_or_default(),
                ready,
            })
        };
        Self {
            ports: slice
                .ports
                .iter()
                .filter_map(|port| Some((port.name.clone(), port.port?)))
                .collect(),
            pods: slice.endpoints.iter().filter_map(pod).collect(),
        }
    }
}

impl Catalog {
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.services.keys()
    }

    pub fn service(&self, key: &str) -> Option<&KnownService> {
        self.services.get(key)
    }

    /// The nodes that have the Service's pods.
    pub fn nodes(&self, key: &str) -> BTreeSet<&str> {
        self.slices_of(key).flat_map(|slice| &slice.pods).map(|pod| pod.node.as_str()).collect()
    }

    /// The pods behind one named port. Each slice has its own number for the name.
    pub fn backends(&self, key: &str, port: &str, family: Family) -> Vec<(SocketAddr, &Pod)> {
        let mut all = Vec::new();
        for slice in self.slices_of(key) {
            if let Some((_, number)) = slice.ports.iter().find(|(name, _)| name == port) {
                let pods = slice.pods.iter().filter(|pod| Family::of(pod.ip) == family);
                all.extend(pods.map(|pod| (SocketAddr::new(pod.ip, *number), pod)));
            }
        }
        all
    }

    fn slices_of(&self, key: &str) -> impl Iterator<Item = &Slice> {
        self.slices.get(key).into_iter().flat_map(BTreeMap::values)
    }

    /// A copy with only these Services.
    pub fn part(&self, keys: &BTreeSet<String>) -> Self {
        let mut part = Self::default();
        for key in keys {
            part.services.set(key.clone(), self.services.get(key).cloned());
            part.slices.set(key.clone(), self.slices.get(key).cloned());
        }
        part
    }

    /// Returns the Services that have changed.
    pub fn observe_services(&mut self, change: Change<Service>) -> Vec<String> {
        let mut changed = Vec::new();
        for (key, service) in change.by_key(Service::key, self.services.keys().cloned()) {
            let new = service.as_ref().and_then(KnownService::of);
            if self.services.set(key.clone(), new.clone()) != new {
                changed.push(key);
            }
        }
        changed
    }

    /// Returns those of Holdfast's Services that may have changed.
    pub fn observe_slices(&mut self, change: Change<EndpointSlice>) -> Vec<String> {
        let mut changed = match change {
            Change::Listed(slices) => {
                self.slices.clear();
                for slice in &slices {
                    self.insert(slice);
                }
                self.keys().cloned().collect()
            }
            Change::Applied(slice) => {
                Vec::from_iter(self.remove(&slice).into_iter().chain(self.insert(&slice)))
            }
            Change::Deleted(slice) => Vec::from_iter(self.remove(&slice)),
        };
        changed.retain(|key| self.services.contains_key(key));
        changed
    }

    fn insert(&mut self, slice: &EndpointSlice) -> Option<String> {
        let key = slice.service()?;
        self.slices
            .entry(key.clone())
            .or_default()
            .insert(slice.metadata.name.clone(), Slice::of(slice));
        Some(key)
    }

    /// Returns the Service that the slice belonged to, which its label may no longer name.
    fn remove(&mut self, slice: &EndpointSlice) -> Option<String> {
        let name = &slice.metadata.name;
        let prefix = format!("{}/", slice.metadata.namespace);
        let named = slice.service().and_then(|key| self.slices.get_key_value(&key));
        let in_namespace =
            self.slices.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
        let (key, _) =
            named.into_iter().chain(in_namespace).find(|(_, slices)| slices.contains_key(name))?;
        let key = key.clone();
        let slices = self.slices.get_mut(&key)?;
        slices.remove(name);
        if slices.is_empty() {
            self.slices.remove(&key);
        }
        Some(key)
    }
}
