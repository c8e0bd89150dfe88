//! The control plane's address, where it is given as a DNS name.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use holdfast_cluster::resolve::resolve;
use holdfast_crds::address::dns_name;
use holdfast_crds::{Address, Family};

use crate::model::failures::FailureLog;

const BETWEEN_LOOKUPS: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Address(Address),
    Name(String),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = |error| dns_name(text).map(Self::Name).ok_or(format!("{error}, or a DNS name"));
        text.parse().map(Self::Address).or_else(name)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// One address of each family. One of `known` stays while the name has it, or has none of its
/// family.
fn choose(found: &BTreeSet<Address>, known: &[Address]) -> Vec<Address> {
    let of_family = |family: Family| {
        let records =
            found.iter().filter(|address| address.family() == family && address.is_usable());
        records
            .min_by_key(|address| !known.contains(address))
            .or(known.iter().find(|old| old.family() == family))
    };
    Family::ALL.into_iter().filter_map(of_family).copied().collect()
}

/// The addresses of a name. The last answer is kept in the state directory, because after a power
/// cut the name servers may need the cluster.
pub struct Name<'a> {
    name: &'a str,
    state_dir: &'a Path,
    pub addresses: Vec<Address>,
}

impl<'a> Name<'a> {
    /// Waits until the name has an address.
    pub async fn find(name: &'a str, state_dir: &'a Path) -> Self {
        let saved = std::fs::read_to_string(state_dir.join("bootstrap-name")).unwrap_or_default();
        let (of, list) = saved.split_once('=').unwrap_or_default();
        let addresses =
            if of == name { list.split(',').flat_map(str::parse).collect() } else { Vec::new() };
        let mut found = Self { name, state_dir, addresses };
        let mut failures = FailureLog::default();
        found.look_up(&mut failures).await;
        if found.addresses.is_empty() {
            found.changed().await;
        }
        found
    }

    /// Completes when the name has other addresses.
    pub async fn changed(&mut self) {
        let mut failures = FailureLog::default();
        loop {
            tokio::time::sleep(BETWEEN_LOOKUPS).await;
            if self.look_up(&mut failures).await {
                return;
            }
        }
    }

    async fn look_up(&mut self, failures: &mut FailureLog) -> bool {
        let result = resolve(self.name).await.map_err(|error| format!("{}: {error}", self.name));
        let Some(found) = failures.note("cannot look the name in --address up", result) else {
            return false;
        };
        let addresses = choose(&found, &self.addresses);
        if addresses == self.addresses {
            return false;
        }
        self.addresses = addresses;
        let list: Vec<_> = self.addresses.iter().map(Address::to_string).collect();
        let draft = self.state_dir.join("bootstrap-name.new");
        let file = self.state_dir.join("bootstrap-name");
        let saved = std::fs::write(&draft, format!("{}={}", self.name, list.join(",")));
        failures.note(
            "cannot save the name's addresses",
            saved.and_then(|()| std::fs::rename(draft, file)),
        );
        true
    }
}
