//! How a Service is announced, when kube-vip may be installed several times.

use holdfast_crds::VipPoolSpec;
use holdfast_crds::bgp::Routes;
use holdfast_crds::pool::Mode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::announce;
use super::classes::Scope;
use super::notes::{Fate, Notes};
use super::selectors::{either, list, one_or_list};
use super::source::Source;

/// A kube-vip that serves Services.
pub struct Announcer<'a> {
    pub source: &'a Source,
    pub scope: Scope,
    /// The only namespace that it watches.
    pub namespace: Option<String>,
    pub way: VipPoolSpec,
}

pub struct Announcers<'a> {
    all: Vec<Announcer<'a>>,
    notes: &'a Notes,
}

pub fn add_peers(pool: &mut VipPoolSpec, other: &VipPoolSpec) {
    if let (Some(bgp), Some(other)) = (&mut pool.bgp, &other.bgp) {
        bgp.peers.extend_from_slice(&other.peers);
        bgp.peers.sort();
        bgp.peers.dedup();
    }
}

fn nodes(way: &VipPoolSpec) -> Vec<LabelSelector> {
    list(&way.node_selector, &way.node_selectors)
}

impl<'a> Announcers<'a> {
    pub fn new(mut all: Vec<Announcer<'a>>, notes: &'a Notes) -> Self {
        // Layer 2 comes first, because BGP can be added to it. One that was skipped comes last.
        all.sort_by_key(|one| (one.way.mode == Some(Mode::None), one.way.mode.is_some()));
        let announcers = Self { all, notes };
        let usual = announcers.for_pool(None, None);
        for one in &announcers.all {
            if let Some(namespace) = &one.namespace {
                let why = format!(
                    "Holdfast serves every namespace: give the pools for {namespace} a namespaceSelector"
                );
                notes.add_for(Fate::ToDo, one.source, "svc_namespace", why);
            }
            let own = announcers.for_service(one.scope.class.as_ref(), one.namespace.as_deref());
            if !one.scope.classless && own.as_ref() != Some(&usual) {
                notes.add(Fate::ToDo, one.source, "a pool cannot choose Services by class: a new Service of its class must name its pool in holdfast.dev/pool, or ask for an address");
            }
        }
        announcers
    }

    /// Returns nothing if no kube-vip serves such a Service.
    pub fn for_service(
        &self,
        class: Option<&String>,
        namespace: Option<&str>,
    ) -> Option<VipPoolSpec> {
        let mut serving = self.all.iter().filter(|one| {
            one.scope.has(class)
                && one.namespace.as_deref().is_none_or(|only| Some(only) == namespace)
        });
        let mut way = serving.next()?.way.clone();
        for other in serving {
            self.join(&mut way, other);
        }
        Some(way)
    }

    /// A pool that no kube-vip serves as a whole is announced as the first of them would.
    pub fn for_pool(&self, class: Option<&String>, namespace: Option<&str>) -> VipPoolSpec {
        let of_first = || {
            let first = self.all.first()?;
            self.for_service(first.scope.class.as_ref(), first.namespace.as_deref())
        };
        self.for_service(class, namespace).or_else(of_first).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn join(&self, way: &mut VipPoolSpec, other: &Announcer) {
        let note = |fate, why: &str| self.notes.add_for(fate, other.source, "svc_enable", why);
        match (way.mode, other.way.mode) {
            (_, Some(Mode::None)) => {}
            (ours, theirs) if ours == theirs && way.routing_table == other.way.routing_table => {
                (way.node_selector, way.node_selectors) =
                    one_or_list(either([nodes(way), nodes(&other.way)]));
                way.upnp = way.upnp.or(other.way.upnp);
                add_peers(way, &other.way);
                if way.interface != other.way.interface {
                    way.interface = None;
                    note(
                        Fate::Changed,
                        "another kube-vip has another link, so every node uses the link whose subnet has the address",
                    );
                }
            }
            (None, Some(Mode::Bgp)) => {
                let routes = Routes {
                    node_selectors: nodes(&other.way),
                    peers: other.way.bgp.clone().unwrap_or_default().peers,
                    ..Routes::default()
                };
                if !way.advertisements.contains(&routes) {
                    way.advertisements.push(routes);
                }
                announce::note_both_ways(
                    other.source,
                    &nodes(way),
                    &way.advertisements,
                    self.notes,
                );
            }
            _ => note(
                Fate::Unsupported,
                "another kube-vip announces the same Services in another mode, and that was converted",
            ),
        }
    }
}
