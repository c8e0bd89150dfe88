//! What allocation reads.

use holdfast_crds::Address;

use super::history::Histories;
use super::shared::SharedAddresses;
use crate::cache::Cache;
use crate::cache::pools::Pool;
use crate::dhcp::DhcpRequests;
use crate::dns::Lookups;
use crate::plans::Plans;

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub cache: &'a Cache,
    pub plans: &'a Plans,
    pub histories: &'a Histories,
    pub shared: &'a SharedAddresses,
    pub dhcp: &'a DhcpRequests,
    pub lookups: &'a Lookups,
}

impl<'a> Facts<'a> {
    /// The pool that has the address for Services.
    pub fn pool_of(self, address: Address) -> Option<&'a Pool> {
        self.cache.pools.offering(address, self.plans.get(address))
    }
}
