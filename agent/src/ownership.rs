//! Gives each address to the announcer that its plan names, and renews the addresses before the
//! kernel drops them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::Time;
use holdfast_crds::connections::Silence;
use holdfast_crds::report::Spare;
use holdfast_crds::{Address, Announce, Link, Problem, Reason};

use crate::layer2::Layer2;
use crate::model::action::{Action, Outbox, Standing};
use crate::model::dhcp::Tenure;
use crate::model::env::Env;
use crate::model::frame::Frame;
use crate::model::maps::SetOrRemove;
use crate::model::network::{LinkId, Network, Placement};
use crate::model::plan::{Confirmation, Plan, Role};
use crate::model::reservation::{RECENT, Reservation};
use crate::routed::{Routed, Session};

/// This leaves over ten seconds of an address's lifetime for a restart.
const RENEWAL: Duration = Duration::from_secs(8);
/// A gap between two inputs in which a standby could have taken an address over.
const PAUSE: Duration = Duration::from_millis(300);
/// A gap in which an address could have been freed.
const LONG_PAUSE: Duration = Duration::from_secs(15);
/// How long a renewal waits after a pause.
const CATCH_UP: Duration = Duration::from_millis(100);
const BULK_THRESHOLD: usize = 32;

pub struct Ownership {
    env: Env,
    layer2: Layer2,
    routed: Routed,
    /// Addresses that the kernel had before their plans were known, and when they lapse.
    found: BTreeMap<Address, (Placement, Time)>,
    /// Addresses whose plans this node must not carry out.
    refused: BTreeMap<Address, Standing>,
    /// Routed plans that are not carried out yet, because the API has not confirmed them or another
    /// host may have the address.
    held_back: BTreeMap<Address, Plan>,
    renewal: Time,
    renewal_was_postponed: bool,
    out: Outbox,
}

/// Why this node must not carry a plan out, if there is a reason.
fn refusal(plan: &Plan, env: &Env) -> Option<Problem> {
    let address = plan.address;
    // With that address in its kernel, this node could never hear that the plan has been withdrawn.
    if !plan.purpose.shared_with_static_pods
        && env.api_servers.iter().any(|server| server.ip() == address.0)
    {
        return Some(
            Reason::AddressInUse
                .because(format!("{address} is an API server's own address: use another")),
        );
    }
    let ways = match &plan.announce {
        Announce::Layer2 { .. } | Announce::Bgp { .. } | Announce::Table { .. } => return None,
        Announce::None => "an announcer without its settings",
        Announce::Unknown(names) => names,
    };
    Some(Reason::Unsupported.because(format!(
        "its agent cannot announce by {ways}: upgrade the agent to the operator's release"
    )))
}

impl Ownership {
    pub fn new(safeguards: Safeguards, seed: u64) -> Self {
        Self {
            env: Env { safeguards, bulk_threshold: BULK_THRESHOLD, ..Env::default() },
            layer2: Layer2::new(seed),
            routed: Routed::default(),
            found: BTreeMap::new(),
            refused: BTreeMap::new(),
            held_back: BTreeMap::new(),
            renewal: RENEWAL,
            renewal_was_postponed: false,
            out: Outbox::new(),
        }
    }

    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn layer2(&self) -> &Layer2 {
        &self.layer2
    }

    pub fn routed(&self) -> &Routed {
        &self.routed
    }

    pub fn reservation(&mut self) -> &mut Reservation {
        &mut self.env.reservation
    }

    pub fn set_bulk_threshold(&mut self, addresses: usize) {
        self.env.bulk_threshold = addresses;
    }

    pub fn set_static_pod_addresses(&mut self, addresses: Vec<Address>) {
        self.env.static_pod_addresses = addresses;
    }

    /// Takes the control plane's addresses that a node may hold. Returns whether that is a change.
    pub fn set_control_plane(&mut self, node: &str, addresses: Vec<Address>) -> bool {
        let addresses = (!addresses.is_empty()).then_some(addresses);
        self.env.control_plane.set(node.into(), addresses.clone()) != addresses
    }

    /// Returns the servers that were known before.
    pub fn set_api_servers(&mut self, servers: Vec<SocketAddr>) -> Vec<SocketAddr> {
        std::mem::replace(&mut self.env.api_servers, servers)
    }

    /// Whether the announcements by BGP have changed since the last call.
    pub fn take_announcements_changed(&mut self) -> bool {
        self.routed.take_changed()
    }

    /// Every other method acts at the time last given here.
    pub fn set_silences(&mut self, silences: BTreeMap<IpAddr, Silence>) {
        self.env.silences = silences;
    }

    pub fn set_time(&mut self, now: Time) {
        let was_paused = now > self.env.now + PAUSE && self.env.safeguards.has(Safeguard::Lapse);
        if now > self.env.now + LONG_PAUSE {
            self.env.woke = now;
        }
        let may_be_outdated = now > self.env.now + RECENT && self.env.reservation.has_run_out(now);
        self.env.now = now;
        if may_be_outdated && self.env.safeguards.has(Safeguard::DoubtOldPlans) {
            self.hold_back_routes();
        }
        // A renewal would put back an address that lapsed during the pause, so the kernel's events
        // are read first.
        if was_paused && self.renewal <= now + CATCH_UP && !self.renewal_was_postponed {
            self.renewal_was_postponed = true;
            self.renewal = now + CATCH_UP;
        }
    }

    /// Withdraws every route until the API confirms its plan. The control plane's stay, because the
    /// API may need them.
    fn hold_back_routes(&mut self) {
        let plans = self
            .routed
            .plans()
            .filter(|plan| plan.may_hold() && !plan.purpose.shared_with_static_pods);
        for plan in plans.cloned().collect::<Vec<_>>() {
            self.routed.release(plan.address, &self.env, &mut self.out);
            self.held_back.insert(plan.address, plan);
        }
    }

    pub fn poll(&mut self) -> Option<Action> {
        let action = self.out.pop_front()?;
        if let Action::ProbedFree(address) = action {
            self.admit(address);
            self.routed.confirm(address, &self.env, &mut self.out);
        } else if let Action::Changed(address) = action {
            self.routed.set_held_on_layer2(
                address,
                self.layer2.standing(address).is_some_and(Standing::is_holding),
            );
        }
        Some(action)
    }

    pub fn is_held_back(&self, address: Address) -> bool {
        self.held_back.contains_key(&address)
    }

    pub fn held_back(&self) -> impl Iterator<Item = Address> {
        self.held_back.keys().copied()
    }

    /// The routed addresses that wait for nothing but the API's word that their plans still stand.
    pub fn unconfirmed(&self) -> impl Iterator<Item = Address> {
        self.held_back()
            .filter(|address| *self.standing(*address) == Standing::Away)
            .chain(self.routed.unconfirmed())
    }

    /// Whether the kernel has addresses from the last agent, which therefore ran a moment ago.
    pub fn has_adopted(&self) -> bool {
        !self.found.is_empty()
    }

    pub fn standing(&self, address: Address) -> &Standing {
        let announced = self.layer2.standing(address).or_else(|| self.routed.standing(address));
        announced.or_else(|| self.refused.get(&address)).unwrap_or(&Standing::Away)
    }

    pub fn set_network(&mut self, network: Network) {
        let old = std::mem::replace(&mut self.env.network, network);
        if old.links != self.env.network.links {
            self.routed.update_all(&self.env, &mut self.out);
            self.layer2.links_changed(&old.links, &self.env, &mut self.out);
        }
        for ip in old.foreign.symmetric_difference(&self.env.network.foreign) {
            self.layer2.foreign_changed(Address(*ip), &self.env, &mut self.out);
        }
    }

    /// Takes other nodes' links, and returns whether any have changed. A node with none is
    /// forgotten.
    pub fn set_peer_nodes(&mut self, nodes: impl IntoIterator<Item = (String, Vec<Link>)>) -> bool {
        let mut changed = BTreeSet::new();
        for (node, links) in nodes {
            if self.env.peer_nodes.set(&node, links) {
                changed.insert(node);
            }
        }
        if !changed.is_empty() {
            self.routed.update_all(&self.env, &mut self.out);
            self.layer2.peer_nodes_changed(&changed, &self.env, &mut self.out);
        }
        !changed.is_empty()
    }

    pub fn set_probe_ahead(&mut self, requests: Vec<Spare>) {
        self.layer2.set_probe_ahead(requests, &self.env);
    }

    /// If the kernel has the address from another Holdfast process, its plan will find it there.
    pub fn adopt(&mut self, address: Address) {
        let Some(found) = self.env.network.found.get(&address) else { return };
        if self.env.safeguards.has(Safeguard::Adopt) {
            self.found.insert(address, (found.placement, self.env.now + found.remaining));
        } else {
            self.out.push_back(Action::Remove(found.placement));
        }
    }

    /// Removes the adopted addresses that no plan is coming for.
    pub fn remove_unplanned(&mut self, is_planned: impl Fn(&Address) -> bool) {
        for (_, (placement, _)) in self.found.extract_if(.., |address, _| !is_planned(address)) {
            self.out.push_back(Action::Remove(placement));
        }
    }

    pub fn set_plan(&mut self, plan: Plan) {
        let Self { env, layer2, routed, out, .. } = self;
        let address = plan.address;
        let found = self.found.remove(&address);
        self.refused.remove(&address);
        self.held_back.remove(&address);
        if let Some(problem) = refusal(&plan, env) {
            layer2.routed_probes.cancel(address);
            layer2.release(address, env, out);
            routed.release(address, env, out);
            out.extend(found.map(|(placement, _)| Action::Remove(placement)));
            if plan.may_hold() {
                self.refused.insert(address, Standing::Failing(problem));
            }
            out.push_back(Action::Changed(address));
        } else if plan.announce.is_layer2() {
            layer2.routed_probes.cancel(address);
            routed.release(address, env, out);
            routed.follow_layer2(&plan, layer2.standing(address).is_some_and(Standing::is_holding));
            let found = found.filter(|(_, lapses)| env.now < *lapses);
            layer2.set_plan(plan, found.map(|(placement, _)| placement), env, out);
        } else {
            layer2.release(address, env, out);
            let is_new =
                found.is_none() && !routed.is_planned_here(address) && plan.role != Role::Candidate;
            if is_new && plan.may_hold() {
                routed.release(address, env, out);
                self.held_back.insert(address, plan);
            } else {
                layer2.routed_probes.cancel(address);
                routed.set_plan(plan, found.map(|(placement, _)| placement), env, out);
            }
        }
    }

    /// The API has just given the plan that was last set.
    pub fn confirm(&mut self, address: Address, confirmation: Confirmation) {
        self.layer2.confirm(address, confirmation, &self.env, &mut self.out);
        // The probe goes on even if another node has begun to announce the address. That node may
        // not have heard its host.
        let is_being_probed = self.layer2.routed_probes.standing(address).is_some();
        if !is_being_probed && let Some(plan) = self.held_back.get(&address) {
            // Static pods may have been announcing the address, and they report that nowhere.
            let is_unserved =
                confirmation == Confirmation::Unserved && !plan.purpose.shared_with_static_pods;
            match self.env.network.serving_link(address, None) {
                Some(link) if is_unserved => {
                    self.layer2.routed_probes.begin(address, link, self.env.now)
                }
                _ => self.admit(address),
            }
        }
        self.routed.confirm(address, &self.env, &mut self.out);
    }

    /// Carries out a routed plan that has been held back.
    pub fn admit(&mut self, address: Address) {
        if let Some(plan) = self.held_back.remove(&address) {
            self.layer2.routed_probes.cancel(address);
            self.routed.set_plan(plan, None, &self.env, &mut self.out);
        }
    }

    fn drop_unannounced(&mut self, address: Address) {
        self.refused.remove(&address);
        self.held_back.remove(&address);
        self.layer2.routed_probes.cancel(address);
    }

    /// The answer to [`Action::ReadPlan`] has come, and the plan in it has been set.
    pub fn plan_was_read(&mut self, address: Address) {
        self.layer2.plan_was_read(address, &self.env, &mut self.out);
    }

    /// The assignment is gone, or no longer names this node.
    pub fn drop_plan(&mut self, address: Address) {
        self.drop_unannounced(address);
        self.routed.drop_plan(address, &self.env);
        self.layer2.drop_plan(address, &self.env, &mut self.out);
    }

    /// Stops acting on an address, and leaves it in the kernel if it is there.
    pub fn forget(&mut self, address: Address) {
        self.drop_unannounced(address);
        self.routed.forget(address, &self.env, &mut self.out);
        self.layer2.forget(address, &self.env, &mut self.out);
    }

    /// Whether this node can serve an address that is gated by health checks.
    pub fn set_healthy(&mut self, address: Address, healthy: bool) {
        self.routed.set_healthy(address, healthy, &self.env, &mut self.out);
        self.layer2.set_healthy(address, healthy, &self.env, &mut self.out);
    }

    pub fn set_tenure(&mut self, address: Address, tenure: Tenure) {
        self.layer2.set_tenure(address, tenure, &self.env, &mut self.out);
    }

    pub fn set_sessions(&mut self, sessions: BTreeMap<String, Session>) {
        self.routed.set_sessions(sessions, &self.env, &mut self.out);
    }

    pub fn added(&mut self, address: Address, result: Result<(), String>) {
        self.routed.added(address, result.clone(), &self.env, &mut self.out);
        self.layer2.added(address, result, &self.env, &mut self.out);
    }

    pub fn vanished(&mut self, address: Address) {
        self.found.remove(&address);
        self.routed.vanished(address, &mut self.out);
        self.layer2.vanished(address, &self.env, &mut self.out);
    }

    pub fn handle_frame(&mut self, link: LinkId, mut frame: Frame) {
        frame.from = self.env.peer_nodes.identify(frame);
        self.layer2.handle_frame(
            link,
            frame,
            |address| self.found.contains_key(&address),
            &self.env,
            &mut self.out,
        );
    }

    pub fn handle_ping_reply(&mut self, from: IpAddr) {
        self.routed.handle_ping_reply(from, &self.env, &mut self.out);
        self.layer2.handle_routed_reply(Address(from), &self.env, &mut self.out);
    }

    pub fn renew_all(&mut self) {
        self.renewal = self.env.now + RENEWAL;
        self.renewal_was_postponed = false;
        self.routed.renew_all(&mut self.out);
        self.layer2.renew_all(&self.env, &mut self.out);
    }

    pub fn poll_timeout(&self) -> Time {
        [self.layer2.poll_timeout(), self.routed.poll_timeout()]
            .into_iter()
            .flatten()
            .fold(self.renewal, Time::min)
    }

    /// Handles one timer that was due at `heard`, from the announcer that has the earliest.
    pub fn handle_timeout(&mut self, heard: Time) {
        let earliest = self.poll_timeout();
        if heard < earliest {
            return;
        }
        if self.layer2.poll_timeout() == Some(earliest) {
            self.layer2.handle_timeout(heard, &self.env, &mut self.out);
        } else if self.routed.poll_timeout() == Some(earliest) {
            self.routed.handle_timeout(heard, &self.env, &mut self.out);
        } else {
            self.renew_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::fixture::{network, spec};

    #[test]
    fn a_plan_that_this_release_cannot_carry_out_is_refused_and_its_address_is_removed() {
        for (settings, refused) in [
            (json!({"bgp": {}}), None),
            (json!({"announcers": ["RoutingTable"]}), None),
            (json!({"bgp": {}, "announcers": ["BGP", "OSPF"]}), Some("OSPF")),
            (json!({"bgp": {}, "announcers": ["BGP", "Layer2"]}), Some("BGP and Layer2")),
        ] {
            let mut ownership = Ownership::new(Safeguards::ALL, 0);
            ownership.set_network(network());
            let first = spec(json!({"settings": {"bgp": {}}}));
            ownership.set_plan(Plan::of(&first, "n1"));
            ownership.confirm(first.address, Confirmation::Served);
            ownership.added(first.address, Ok(()));
            ownership.set_plan(Plan::of(&spec(json!({"settings": settings})), "n1"));
            let removed = std::iter::from_fn(|| ownership.poll())
                .any(|action| matches!(action, Action::Remove(_)));
            assert_eq!(removed, refused.is_some(), "{settings}");
            match (ownership.standing(first.address), refused) {
                (Standing::Failing(problem), Some(cause)) => {
                    assert!(
                        problem.reason == Reason::Unsupported && problem.message.contains(cause),
                        "{problem:?}"
                    )
                }
                (standing, refused) => {
                    assert!(standing.is_holding() && refused.is_none(), "{settings}: {standing:?}")
                }
            }
        }
    }
}
