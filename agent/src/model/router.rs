//! The BGP routers that this node peers with, and what it tells them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::change::Change;
use holdfast_cluster::selector::Matcher;
use holdfast_cluster::view::{Labels, Secret};
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::{Address, BgpPeer, BgpPeerSpec};
use serde::{Deserialize, Serialize};

use super::maps::SetOrRemove;

const DEFAULT_HOLD: Duration = Duration::from_secs(90);
/// This outlasts the restart that promise 3 allows an agent, and the new session's start.
const DEFAULT_RESTART: Duration = Duration::from_secs(15);
/// The kernel takes no longer password.
const LONGEST_PASSWORD: usize = 80;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub spec: BgpPeerSpec,
    /// This is `None` if the peer has no password, or if its Secret cannot be used.
    pub password: Option<String>,
}

impl std::fmt::Debug for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.name, self.spec)
    }
}

impl Peer {
    pub fn is_internal(&self) -> bool {
        self.spec.asn == self.spec.local_asn
    }

    pub fn is_multihop(&self) -> bool {
        self.spec.multihop == Some(true)
    }

    /// Why a router of this AS is refused.
    pub fn objection_to(&self, asn: u32) -> Option<String> {
        let asn = i64::from(asn);
        let wanted = self.spec.asn;
        if self.spec.any_external_asn == Some(true) {
            (asn == self.spec.local_asn)
                .then(|| format!("the router is in the nodes' own AS {asn}: give that as asn"))
        } else {
            (asn != wanted).then(|| format!("the router is AS {asn}, not {wanted}: correct asn"))
        }
    }

    pub fn hold_time(&self) -> Duration {
        self.spec.hold_time.map_or(DEFAULT_HOLD, |span| Duration::from_secs(span.0.as_secs()))
    }

    /// For how long the router is asked to keep the routes while the agent restarts. With BFD there
    /// is no default, because some routers would keep a dead node's routes for that long too.
    pub fn restart_time(&self) -> Option<Duration> {
        let default = self.spec.bfd.is_none().then_some(DEFAULT_RESTART);
        self.spec.graceful_restart.map(|span| span.0).or(default).filter(|time| !time.is_zero())
    }

    pub fn password(&self) -> Result<Option<&str>, String> {
        match (&self.spec.password_secret, self.password.as_deref()) {
            (_, Some(password)) if password.len() > LONGEST_PASSWORD => {
                Err(format!("the password is longer than {LONGEST_PASSWORD} bytes: shorten it"))
            }
            (Some(secret), None) => Err(format!(
                "Secret {secret} is missing, has no key `password` or may not be read: create it in Holdfast's namespace, and let the agents read it with the chart's agent.passwordSecrets"
            )),
            (_, password) => Ok(password),
        }
    }
}

/// The BgpPeers and their passwords.
#[derive(Default)]
pub struct PeerCatalog {
    /// This is absent until they have been listed.
    peers: Option<BTreeMap<String, BgpPeer>>,
    secret_names: BTreeSet<String>,
    /// The password in each of those Secrets that has been looked for.
    passwords: BTreeMap<String, Option<String>>,
}

impl PeerCatalog {
    pub fn observe_peers(&mut self, change: Change<BgpPeer>) {
        let peers = self.peers.get_or_insert_default();
        for (name, peer) in change.by_name(peers.keys()) {
            peers.set(name, peer);
        }
        self.secret_names =
            peers.values().flat_map(|peer| peer.spec.password_secret.clone()).collect();
        self.passwords.retain(|name, _| self.secret_names.contains(name));
    }

    /// Takes a change from the watch of one Secret.
    pub fn observe_secret(&mut self, name: String, change: Change<Secret>) {
        let secret = change.by_name(std::iter::empty()).into_values().flatten().next();
        self.passwords.insert(name, secret.and_then(|secret| secret.password()));
    }

    /// The Secrets that peers name. Each has a watch of its own, so that RBAC can list them.
    pub fn secret_names(&self) -> &BTreeSet<String> {
        &self.secret_names
    }

    /// The peers of a node with these labels, once that is known. Until the Secrets can be read, a
    /// peer keeps the password that it has among the `present` ones.
    pub fn select(&self, labels: &Labels, present: &[Peer]) -> Option<Vec<Peer>> {
        let mut chosen = Vec::new();
        for (name, BgpPeer { spec, .. }) in self.peers.as_ref()? {
            if Matcher::with_any(spec.node_selector.as_ref(), &spec.node_selectors).matches(labels)
            {
                let password = spec.password_secret.as_ref().and_then(|secret| {
                    match self.passwords.get(secret) {
                        Some(password) => password.clone(),
                        None => present
                            .iter()
                            .find(|peer| {
                                peer.name == *name
                                    && peer.spec.password_secret == spec.password_secret
                            })?
                            .password
                            .clone(),
                    }
                });
                // An edit of the selector is no reason to reset the session.
                chosen.push(Peer {
                    name: name.clone(),
                    spec: BgpPeerSpec {
                        node_selector: None,
                        node_selectors: Vec::new(),
                        ..spec.clone()
                    },
                    password,
                });
            }
        }
        Some(chosen)
    }
}

/// A term counts milliseconds, and a MED has too few bits for that.
pub const TERMS_PER_MED: i64 = 100;

/// What to tell the routers about one address.
pub struct Announcement<'a> {
    pub address: Address,
    pub advertisement: &'a Advertisement,
    /// With a single active node, the holder has the rank 0 and the standbys follow in order.
    pub rank: Option<u32>,
    pub term: i64,
}
