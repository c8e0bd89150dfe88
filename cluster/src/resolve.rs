//! Looking up a DNS name that stands for an address.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_crds::Address;

const PATIENCE: Duration = Duration::from_secs(10);

/// Asks the node's own resolver.
pub async fn resolve(name: &str) -> Result<BTreeSet<Address>, String> {
    match tokio::time::timeout(PATIENCE, tokio::net::lookup_host((name, 0))).await {
        Ok(Ok(found)) => Ok(found.map(|found| Address(found.ip())).collect()),
        Ok(Err(error)) => {
            Err(error.to_string().replace("failed to lookup address information: ", ""))
        }
        Err(_) => Err("no name server answers".into()),
    }
}
