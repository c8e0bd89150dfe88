//! Sends the traffic of the pods that an address selects out with that address, on every node.
//!
//! [`pods`] says which of this node's pods each address selects, [`cluster`] which destinations are
//! outside, and [`holders`] which node has each address. [`rules`] turns that into the
//! [`EgressRules`] for the kernel.

mod cluster;
mod exchange;
mod holders;
pub mod message;
mod pods;
mod report;
mod rules;
pub mod stuck;
#[cfg(test)]
mod tests;
pub mod trials;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::networks::Networks;
use holdfast_cluster::time::{Time, Timers};
use holdfast_cluster::view::{Plain, Pod};
use holdfast_crds::{Address, Family, VipAssignment, VipAssignmentSpec, VipNode, VipNodeSpec};
use serde::{Deserialize, Serialize};

pub use self::cluster::NETWORK_KINDS;
use self::cluster::{ClusterFacts, ClusterView};
use self::exchange::{Exchange, Specs};
use self::pods::{Pods, SelectedPods};
use self::report::Reporter;
use crate::feature::{Event, Feature, Need, View};
use crate::host_check;
use crate::io::Input;
use crate::model::action::ORPHAN_GRACE;
use crate::model::egress::{Cluster, EgressRules, Finding};
use crate::model::maps::SetOrRemove;

/// A VXLAN identifier has 24 bits.
const KEYS: std::ops::Range<u32> = 1..1 << 24;
/// Working the rules out takes the main loop a time that grows with the number of addresses. Each
/// full batch of them adds a pause between two changes of the rules, so that a tenant who edits or
/// fails over hundreds cannot hold other addresses' failover up.
const BATCH: usize = 32;
const PAUSE_PER_BATCH: Duration = Duration::from_millis(8);

/// What lets the next agent carry on with no API.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Remembered {
    pub plans: Vec<VipAssignmentSpec>,
    /// The pods' addresses that each plan selects.
    pub members: BTreeMap<Address, BTreeSet<IpAddr>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterFacts>,
    /// The addresses that may select a pod whose IP is not known yet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub pending: BTreeSet<Address>,
    /// While there are such addresses, the pods that need not wait.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub known: BTreeSet<IpAddr>,
}

impl Remembered {
    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }
}

/// Which kinds have to be watched. The kinds in [`NETWORK_KINDS`] go with the pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watches {
    pub pods: bool,
    pub namespaces: bool,
}

#[derive(Default)]
pub struct Egress {
    specs: Specs,
    /// The plans have been listed or recalled.
    has_specs: bool,
    /// When each address is forgotten whose assignment someone has deleted.
    orphans: Timers<Address>,
    /// The inherited addresses whose pods have not been read yet. Their rules would take the old
    /// load balancer's connections for those of pods that are not selected, and reset them.
    unread: BTreeSet<Address>,
    pods: Pods,
    view: ClusterView,
    exchange: Exchange,
    reporter: Reporter,
    /// The key for this node's end of the tunnel, unless the last agent had one.
    new_key: u32,
    /// The fingerprint of the last agent's rules, until they have been replaced.
    installed: Option<u32>,
    /// What has been worked out so far. The last agent's rules stay as they are until all of it is
    /// known.
    selected: Option<SelectedPods>,
    cluster: Option<Arc<Cluster>>,
    rules: Option<Arc<EgressRules>>,
    /// Until then only a change to the pods has the rules worked out again.
    paused_until: Time,
    stale: Stale,
}

/// What has to be worked out again.
#[derive(Default)]
struct Stale {
    claims: BTreeSet<Address>,
    selected: bool,
    cluster: bool,
    rules: bool,
}

impl Egress {
    pub fn new(seed: u64) -> Self {
        Self { new_key: fastrand::Rng::with_seed(seed).u32(KEYS), ..Self::default() }
    }

    /// After a reboot the selected pods start again with other addresses. They wait until the API
    /// has told which.
    pub fn recall(&mut self, remembered: Remembered, is_same_boot: bool) {
        self.has_specs = true;
        self.stale.rules = true;
        for spec in remembered.plans {
            self.set_spec(spec.address, Some(spec));
        }
        self.view.recall(remembered.cluster);
        let Remembered { members, mut pending, mut known, .. } = remembered;
        self.selected = Some(if is_same_boot {
            known.extend(members.values().flatten());
            SelectedPods {
                members: members.into(),
                pending,
                known: known.into(),
                ..SelectedPods::default()
            }
        } else {
            pending.extend(members.into_keys());
            SelectedPods { pending, ..SelectedPods::default() }
        });
    }

    pub fn remembered(&self) -> Remembered {
        let plans = self.specs.values().cloned().collect();
        let mut remembered =
            Remembered { plans, cluster: self.view.facts().cloned(), ..Remembered::default() };
        if let Some(selected) = &self.selected {
            remembered.members.clone_from(&selected.members);
            remembered.pending.clone_from(&selected.pending);
            remembered.known.extend(selected.not_held_back());
        }
        remembered
    }

    /// Returns the watches that the caller must run from now on. The caller must stop any other,
    /// and begin a new one with a list.
    ///
    /// Objects are forgotten only here, when their watch stops. If the last selection goes and
    /// another comes between two calls, the watch keeps running, so it would not list them again.
    pub fn choose_watches(&mut self) -> Watches {
        let watches =
            Watches { pods: !self.specs.is_empty(), namespaces: self.pods.needs_namespaces() };
        self.pods.keep(watches.pods, watches.namespaces);
        if !watches.pods {
            self.view.forget_objects();
        }
        watches
    }

    /// The address's plan, or this node's part in it, has changed.
    pub fn mark_dirty(&mut self, address: Address) {
        if self.specs.contains_key(&address) {
            self.stale.claims.insert(address);
        }
    }

    /// Returns whether the plan has changed.
    fn set_spec(&mut self, address: Address, spec: Option<VipAssignmentSpec>) -> bool {
        let old = self.specs.set(address, spec);
        let new = self.specs.get(&address);
        if old.as_ref() == new {
            return false;
        }
        let [old, new] = [old.as_ref(), new].map(|spec| spec?.settings.egress.as_deref());
        let selectors = [old, new]
            .map(|selection| selection.map(|it| (&it.namespace_selector, &it.pod_selector)));
        if selectors[0] != selectors[1] {
            self.pods.set_selection(address, new);
            self.stale.selected = true;
            self.stale.cluster = true;
            self.reporter.next_count = Time::ZERO;
        }
        self.stale.claims.insert(address);
        true
    }

    /// Returns whether a plan has changed.
    pub fn observe_plans(&mut self, change: Change<VipAssignment>, now: Time) -> bool {
        let mut is_changed = !std::mem::replace(&mut self.has_specs, true);
        self.stale.selected |= is_changed;
        let known = self.specs.keys().map(|address| address.name());
        for (name, assignment) in change.by_key(|assignment| assignment.name().to_owned(), known) {
            let Some(address) = Address::from_name(&name) else { continue };
            let Some(spec) =
                assignment.map(|assignment| assignment.spec).filter(|spec| spec.address == address)
            else {
                // The operator puts back an assignment that is deleted in use. Its pods must not
                // leave meanwhile.
                if self.specs.contains_key(&address) {
                    self.orphans.no_later_than(address, now + ORPHAN_GRACE);
                }
                continue;
            };
            self.orphans.cancel(&address);
            let selects = !spec.freed && spec.settings.egress.is_some();
            if selects && spec.inherited && !self.specs.contains_key(&address) {
                self.unread.insert(address);
            }
            is_changed |= self.set_spec(address, selects.then_some(spec));
        }
        is_changed
    }

    pub fn observe_pods(&mut self, change: Change<Pod>) {
        self.pods.observe(change);
        self.paused_until = Time::ZERO;
        self.stale.selected = true;
        self.stale.cluster = true;
    }

    pub fn observe_namespaces(&mut self, change: Change<Plain>) {
        self.pods.observe_namespaces(change);
        self.stale.selected = true;
    }

    pub fn observe_networks(&mut self, kind: Kind, change: Change<Networks>) {
        self.stale.cluster |= self.view.observe(kind, change);
    }

    fn observe_vip_node(&mut self, node: &str, object: Option<&VipNode>, view: &View) {
        let tunnel = object.and_then(|object| object.spec.tunnel.as_ref());
        // Other nodes go on using the key and the sources that the last agent has published.
        let is_taken =
            node != view.node() || (tunnel.is_some() && self.view.tunnel(node).is_none());
        if is_taken && self.view.set_tunnel(node, tunnel) {
            self.stale.cluster = true;
            self.exchange.ask_now();
        }
    }

    fn has_own_rules(&self) -> bool {
        self.specs.values().any(|spec| spec.own_egress().is_some())
    }

    /// Works out again whatever the rules depend on.
    fn catch_up(&mut self, view: &View, needs: &mut Vec<Need>) {
        for address in std::mem::take(&mut self.stale.claims) {
            let spec = self.specs.get(&address).filter(|spec| spec.own_egress().is_some());
            self.exchange.update_claim(address, spec, view);
            self.stale.rules = true;
        }
        if std::mem::take(&mut self.stale.selected) {
            let outdated =
                self.selected.take().map(|selected| SelectedPods { is_fresh: false, ..selected });
            let fresh = self.pods.selected();
            if fresh.is_some() {
                self.unread.clear();
            }
            self.selected = fresh.or(outdated);
            self.stale.rules = true;
        }
        if std::mem::take(&mut self.stale.cluster) && !self.specs.is_empty() {
            if self.view.facts().is_some() {
                self.view.update_own_tunnel(view, self.pods.ips(), self.new_key);
            }
            let cluster = self.view.describe(view.node(), view.env).map(Arc::new);
            if cluster != self.cluster {
                self.cluster = cluster;
                self.stale.rules = true;
                needs.extend([Need::Save, Need::Report]);
            }
        }
    }

    /// Returns the rules if they have changed.
    fn update_rules(&mut self, view: &View) -> Option<Arc<EgressRules>> {
        let selected = if self.has_specs { self.selected.as_ref()? } else { return None };
        let cluster = if self.has_own_rules() {
            self.cluster.clone()?
        } else {
            self.cluster.clone().unwrap_or_default()
        };
        let inputs = rules::Inputs {
            specs: &self.specs,
            unread: &self.unread,
            selected,
            cluster,
            tunnels: &self.view,
            exchange: &self.exchange,
        };
        let rules = rules::build(&inputs, self.rules.as_deref(), view);
        // A disk that could not be written is behind the kernel, and its rules would let newer pods
        // out.
        let is_from_api = selected.is_fresh && (!self.specs.is_empty() || view.plans.is_listed());
        if !is_from_api && self.installed.is_some_and(|installed| installed != rules.fingerprint) {
            return None;
        }
        self.installed = None;
        (self.rules.as_deref() != Some(&rules)).then(|| self.rules.insert(rules.into()).clone())
    }
}

impl Feature for Egress {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        match event {
            Event::Address(address) => self.mark_dirty(address),
            Event::Network => {
                self.stale.cluster = true;
                // Another program may have added or removed one of the addresses.
                self.stale.claims.extend(self.specs.keys());
            }
            Event::VipNode(node, object) => self.observe_vip_node(node, object, view),
            Event::Input(Input::Tunnel(bytes)) => {
                self.stale.rules |=
                    self.exchange.receive(bytes, &self.specs, &self.view, view, needs);
            }
            Event::Input(Input::Settings(_)) => self.stale.rules |= !self.specs.is_empty(),
            Event::Input(Input::Egress(finding)) => match finding {
                Finding::Installed(fingerprint) => self.installed = Some(*fingerprint),
                Finding::Applied(result) => self.reporter.kernel_error = result.clone().err(),
                Finding::Tried(passed) => self.reporter.set_trials(passed),
            },
            Event::Input(_) | Event::Silence => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        while let Some(address) = self.orphans.pop_due(view.env.now) {
            self.set_spec(address, None);
        }
        self.catch_up(view, needs);
        self.exchange.tell(&self.view, view, needs);
        let selected = self.selected.as_ref();
        let is_used = |address| {
            selected.is_some_and(|it| {
                it.members.contains_key(&address) || it.pending.contains(&address)
            })
        };
        self.stale.rules |= self.exchange.ask(&self.specs, is_used, &self.view, view, needs);
        let old = self.rules.clone();
        if view.env.now < self.paused_until || !std::mem::take(&mut self.stale.rules) {
            return;
        }
        self.paused_until = view.env.now + PAUSE_PER_BATCH * (self.specs.len() / BATCH) as u32;
        needs.push(Need::Report);
        let Some(rules) = self.update_rules(view) else { return };
        if old.as_ref().map_or(0, |old| old.fingerprint) != rules.fingerprint {
            needs.push(Need::Save);
        }
        // A pod that is the first here to use an address must not depend on a plan that may be out
        // of date.
        if rules.is_in_use()
            && old.is_none_or(|old| !old.is_in_use() || old.remotes.len() < rules.remotes.len())
        {
            self.exchange.ask_now();
        }
        needs.push(Need::Egress(rules));
    }

    fn poll_timeout(&self) -> Option<Time> {
        let pause_ends = Some(self.paused_until).filter(|at| self.stale.rules && !at.is_zero());
        [self.orphans.next(), self.exchange.poll_timeout(), pause_ends].into_iter().flatten().min()
    }

    fn report(&mut self, view: &View, stored: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        if let (Some(selected @ SelectedPods { is_fresh: true, .. }), Some(rules)) =
            (&self.selected, &self.rules)
            && (self.cluster.is_some() || !self.has_own_rules())
        {
            let holders = &self.exchange.holders;
            self.reporter.update(
                &report::Facts {
                    specs: &self.specs,
                    selected,
                    rules,
                    cluster: &self.view,
                    holders,
                },
                view,
            );
        } else if let Some(stored) = stored {
            // What has been reported, perhaps by the last agent, stands until the pods have been
            // read.
            self.reporter.reports.clone_from(&stored.egress);
        }
        report.egress.clone_from(&self.reporter.reports);
        if self.has_own_rules() || !self.has_specs {
            report.tunnel = self.view.tunnel(view.node()).cloned();
            for family in Family::ALL.into_iter().filter(|family| self.reporter.drops_all(*family))
            {
                report.findings.insert(0, host_check::dropped_egress(view.settings, family));
                report.findings.truncate(holdfast_crds::report::LIMIT);
            }
        }
    }
}
