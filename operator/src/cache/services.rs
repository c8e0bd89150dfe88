//! The LoadBalancer Services, whoever serves them.

use std::collections::BTreeMap;

use holdfast_cluster::view::Service;
use holdfast_crds::Address;

use super::index::Index;
use super::request;

#[derive(Default)]
pub struct Services {
    all: BTreeMap<String, Service>,
    /// The Services, by the addresses in their status. Such an address is not given to another
    /// Service, whoever wrote it there.
    pub by_published: Index<Address, String>,
    /// The Services, by their cluster IPs and external IPs.
    pub by_other_address: Index<Address, String>,
    /// The Services, by the addresses that they ask for, or had before they were restored from a
    /// backup.
    pub by_requested: Index<Address, String>,
    /// The Services, by the DNS names that they ask for.
    pub by_dns_name: Index<String, String>,
    pub by_sharing_key: Index<String, String>,
    /// The Services, by their name without the namespace, which is how their EndpointSlices are
    /// selected.
    pub by_name: Index<String, String>,
}

impl Services {
    pub fn get(&self, key: &str) -> Option<&Service> {
        self.all.get(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.all.keys()
    }

    /// Returns the Service as it was.
    pub fn set(&mut self, key: &str, service: Option<Service>) -> Option<Service> {
        let old = self.all.remove(key);
        if let Some(old) = &old {
            self.index(key, old, false);
        }
        if let Some(service) = service {
            self.index(key, &service, true);
            self.all.insert(key.into(), service);
        }
        old
    }

    fn index(&mut self, key: &str, service: &Service, present: bool) {
        for ip in service.published() {
            self.by_published.set(&Address(ip), key.into(), present);
        }
        for address in service
            .spec
            .cluster_ips
            .iter()
            .chain(&service.spec.external_ips)
            .flat_map(|text| text.parse())
        {
            self.by_other_address.set(&address, key.into(), present);
        }
        let before_restore = if service.published().next().is_none() {
            request::last_addresses(service)
        } else {
            Vec::new()
        };
        let request = request::read(service).unwrap_or_default();
        if let Some(name) = &request.name {
            self.by_dns_name.set(name, key.into(), present);
        }
        for address in request.addresses.into_iter().chain(before_restore) {
            self.by_requested.set(&address, key.into(), present);
        }
        if let Some(sharing_key) = request::sharing_key(service) {
            self.by_sharing_key.set(&sharing_key.into(), key.into(), present);
        }
        self.by_name.set(&service.metadata.name, key.into(), present);
    }
}
