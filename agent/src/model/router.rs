//! The BGP routers that this node peers with, and what it tells them.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::selector::Matcher;
use holdfast_cluster::view::{Labels, Secret};
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::{Address, BgpPeer, BgpPeerSpec};
use serde::{Deserialize, Serialize};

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
                "Secret {secret} is missing, has no key `password` or may not be read: create it in Holdfast's namespace, and let the agents read it"
            )),
            (_, password) => Ok(password),
        }
    }
}

/// The BgpPeers and their Secrets. Each part is absent until it has been listed.
#[derive(Default)]
pub struct PeerCatalog {
    peers: Option<BTreeMap<String, BgpPeer>>,
    secrets: Option<BTreeMap<String, Secret>>,
}

fn follow<T: Object>(known: &mut Option<BTreeMap<String, T>>, change: Change<T>) {
    let known = known.get_or_insert_default();
    match change {
        Change::Listed(all) => {
            *known = all.into_iter().map(|object| (object.name().into(), object)).collect()
        }
        Change::Applied(object) => {
            known.insert(object.name().into(), object);
        }
        Change::Deleted(object) => {
            known.remove(object.name());
        }
    }
}

impl PeerCatalog {
    pub fn observe_peers(&mut self, change: Change<BgpPeer>) {
        follow(&mut self.peers, change);
    }

    pub fn observe_secrets(&mut self, change: Change<Secret>) {
        follow(&mut self.secrets, change);
    }

    pub fn needs_secrets(&self) -> bool {
        self.peers.iter().flatten().any(|(_, peer)| peer.spec.password_secret.is_some())
    }

    /// The peers of a node with these labels, once that is known. Until the Secrets can be read, a
    /// peer keeps the password that it has among the `present` ones.
    pub fn select(&self, labels: &Labels, present: &[Peer]) -> Option<Vec<Peer>> {
        let mut chosen = Vec::new();
        for (name, BgpPeer { spec, .. }) in self.peers.as_ref()? {
            if Matcher::with_any(spec.node_selector.as_ref(), &spec.node_selectors).matches(labels)
            {
                let password =
                    spec.password_secret.as_ref().and_then(|secret| match &self.secrets {
                        Some(secrets) => secrets.get(secret)?.password(),
                        None => present
                            .iter()
                            .find(|peer| {
                                peer.name == *name
                                    && peer.spec.password_secret == spec.password_secret
                            })?
                            .password
                            .clone(),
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
