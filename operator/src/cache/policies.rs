//! Cilium's egress gateway policies, by the addresses that they name.

use std::collections::BTreeMap;

use holdfast_cluster::view::{Gateway, Labels, Policy};
use holdfast_crds::{Address, names};

use super::index::Index;

#[derive(Default)]
pub struct Policies {
    pub all: BTreeMap<String, Policy>,
    pub by_address: Index<Address, String>,
}

const OWN_PREFIX: &str = "holdfast-";
const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "holdfast-operator");

/// The name of the operator's own policy for an address.
pub fn own_name(address: Address) -> String {
    format!("{OWN_PREFIX}{}", address.name())
}

pub fn own_labels() -> Labels {
    [(MANAGED_BY.0.into(), MANAGED_BY.1.into())].into()
}

/// A user's policy that happens to have such a name is not the operator's.
pub fn is_own(policy: &Policy) -> bool {
    policy.metadata.labels.get(MANAGED_BY.0).is_some_and(|by| by == MANAGED_BY.1)
}

/// The address for which the operator would write a policy of this name.
pub fn address_named(name: &str) -> Option<Address> {
    Address::from_name(name.strip_prefix(OWN_PREFIX)?)
}

/// The addresses that a policy's gateway names, in its selector or as its `egressIP`.
pub fn addresses_of(gateway: &Gateway) -> Vec<Address> {
    let mut addresses = Vec::new();
    for (label, value) in gateway.node_selector.match_labels.iter().flatten() {
        addresses.extend(names::labelled_address(label));
        if label == names::KUBE_VIP_HAS_IP {
            addresses.extend(Address::from_kube_vip_spelling(value));
        }
    }
    for expression in gateway.node_selector.match_expressions.iter().flatten() {
        addresses.extend(names::labelled_address(&expression.key));
    }
    addresses.extend(gateway.egress_ip.as_ref().and_then(|ip| ip.parse::<Address>().ok()));
    addresses
}

impl Policies {
    pub fn own(&self, address: Address) -> Option<&Policy> {
        self.all.get(&own_name(address)).filter(|policy| is_own(policy))
    }

    /// Returns the addresses that the policy named before, or names now.
    pub fn set(&mut self, name: String, policy: Option<Policy>) -> Vec<Address> {
        let old = self.all.remove(&name);
        let mut affected = Vec::new();
        for (version, present) in [(&old, false), (&policy, true)] {
            let named = version.iter().flat_map(Policy::gateways).flat_map(addresses_of);
            // The operator's policy for an IPv6 address names only its holder.
            let own =
                version.iter().filter(|policy| is_own(policy)).filter_map(|_| address_named(&name));
            for address in named.chain(own) {
                self.by_address.set(&address, name.clone(), present);
                affected.push(address);
            }
        }
        if let Some(policy) = policy {
            self.all.insert(name, policy);
        }
        affected
    }
}
