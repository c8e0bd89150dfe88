//! The announcer for BGP and for routing tables. Routers do the failing over, so nothing is
//! claimed: a node advertises an address while it is planned to and is able to serve it.
//!
//! Only the holder's kernel has a Service's or an egress address, and only the holder carries the
//! label.

mod beside_layer2;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::pool::{Attach, RoutingTable};
use holdfast_crds::timing::FALTER_GRACE;
use holdfast_crds::{Address, Family, Reason};

use self::beside_layer2::BesideLayer2;
use crate::model::action::{
    Action, Milestone, ORPHAN_GRACE, Outbox, Standing, api_server_not_ready,
};
use crate::model::env::Env;
use crate::model::network::{LOOPBACK, Placement};
use crate::model::plan::{Plan, Role};
use crate::model::router::Announcement;
use crate::ping::{PingMonitor, Target, Witnesses};

/// A node that leaves the several that advertise a Service's address goes on for this long. The
/// others must have the new plan before routers send them its connections, or they would reset
/// those.
const LINGER: Duration = Duration::from_millis(500);

/// An established BGP session.
#[derive(Clone, PartialEq)]
pub struct Session {
    pub router: IpAddr,
    pub families: Vec<Family>,
}

struct Route {
    plan: Plan,
    healthy: bool,
    orphaned: bool,
    /// The address is advertised for [`LINGER`] more, although the plan no longer says so.
    lingers: bool,
    /// When the API last gave the plan. This is `None` while the plan is only known from the disk.
    confirmed: Option<Time>,
    /// This node would stand in, but the plan may be out of date.
    awaits_confirmation: bool,
    placement: Option<Placement>,
    /// The kernel's answer to the last `Add`.
    added: Option<Result<(), String>>,
    /// The table that has the address's route.
    exported: Option<RoutingTable>,
    standing: Standing,
}

#[derive(Default)]
pub struct Routed {
    routes: BTreeMap<Address, Route>,
    beside_layer2: BesideLayer2,
    /// Standbys ping the holder, so that its label leaves a dead node without waiting for a Lease.
    holders: PingMonitor,
    /// The established sessions, by the names of their BgpPeers.
    sessions: BTreeMap<String, Session>,
    /// When a session last ended. The start of this process counts as that.
    session_ended: Time,
    /// When to look at every address again, because a session has not come back in time.
    update_at: Option<Time>,
    /// When each address whose assignment is gone is forgotten.
    orphans: Timers<Address>,
    /// When each address that lingers is withdrawn.
    lingering: Timers<Address>,
    changed: bool,
}

impl Route {
    fn is_willing(&self) -> bool {
        self.plan.may_hold() && self.healthy
    }

    /// A service proxy forwards a Service's address whether or not the kernel has it.
    fn is_announced(&self) -> bool {
        self.lingers
            || (self.is_willing()
                && (self.plan.purpose.owned_by_services || !matches!(self.added, Some(Err(_)))))
    }

    fn lingers_under(&self, new: &Plan) -> bool {
        self.is_announced()
            && self.plan.announce.is_multipath()
            && new.announce.is_multipath()
            && new.purpose.owned_by_services
            && new.is_draining
            && !new.may_hold()
    }

    /// The first two standbys ping the holder. The second waits three times as long as the first.
    fn ping_target(&self, env: &Env) -> Option<Target> {
        let Role::Standby(place @ 0..2) = self.plan.role else { return None };
        let ip = env.peer_nodes.routed_address(self.plan.holder.as_ref()?)?;
        let interval = self.plan.failover.interval.0;
        let timeout = self.plan.failover.timeout.0 * (2 * place + 1);
        Some(Target { ip, interval, patience: timeout.div_duration_f64(interval).ceil() as u32 })
    }

    /// With `attach: Link`, an address outside the node's subnets goes on the link of the default
    /// route.
    fn place(&self, env: &Env) -> Placement {
        let address = self.plan.address;
        let network = &env.network;
        let link = network
            .serving_link(address, self.plan.interface.as_deref())
            .or_else(|| network.default_link());
        match link {
            Some(link) if self.plan.attach == Attach::Link => {
                Placement { address, link, attach: Attach::Link }
            }
            _ => Placement { address, link: LOOPBACK, attach: Attach::Loopback },
        }
    }
}

/// The routers whose replies show that this node's own network works. A routing daemon's peers are
/// not known.
fn routers(sessions: &BTreeMap<String, Session>, env: &Env) -> Witnesses {
    Witnesses::AnyOf(if sessions.is_empty() {
        env.network.links.values().flat_map(|link| &link.routers).copied().collect()
    } else {
        sessions.values().map(|session| session.router).collect()
    })
}

impl Routed {
    pub fn standing(&self, address: Address) -> Option<&Standing> {
        self.routes.get(&address).map(|route| &route.standing)
    }

    /// The plans whose assignments still exist.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.routes.values().filter(|route| !route.orphaned).map(|route| &route.plan)
    }

    /// Whether this node is already one of those that advertise the address.
    pub fn is_planned_here(&self, address: Address) -> bool {
        self.routes.get(&address).is_some_and(|route| route.plan.may_hold())
    }

    /// Whether [`Self::announcements`] has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn announcements(&self) -> impl Iterator<Item = Announcement<'_>> {
        let routed = self.routes.values().filter(|route| route.is_announced()).map(|route| {
            let plan = &route.plan;
            let rank = match plan.role {
                Role::Standby(place) if !route.standing.is_holding() => place + 1,
                _ => 0,
            };
            (plan, (!plan.announce.is_multipath()).then_some(rank), plan.advertised_term())
        });
        let on_layer2 = self.beside_layer2.held().map(|plan| (plan, Some(0), plan.term));
        routed.chain(on_layer2).flat_map(|(plan, rank, term)| {
            let address = plan.address;
            let announce = move |advertisement| Announcement { address, advertisement, rank, term };
            plan.advertisements.iter().map(announce)
        })
    }

    /// The names of the peers that this node advertises the address to, or of the table that has
    /// its route.
    pub fn advertised_to(&self, address: Address) -> Vec<String> {
        if let Some(table) = self.routes.get(&address).and_then(|route| route.exported) {
            return vec![format!("table {}", table.table())];
        }
        let routed =
            self.routes.get(&address).filter(|route| route.is_announced()).map(|route| &route.plan);
        let Some(plan) = routed.or_else(|| self.beside_layer2.get_held(address)) else {
            return Vec::new();
        };
        let sessions = self.sessions.iter().filter(|(peer, session)| {
            plan.advertisements.iter().any(|bgp| bgp.is_for(peer))
                && session.families.contains(&address.family())
        });
        sessions.map(|(peer, _)| peer.clone()).collect()
    }

    /// Advertises an address of layer 2 while this node has it, if its plan says so.
    pub fn follow_layer2(&mut self, plan: &Plan, is_held: bool) {
        if !plan.advertisements.is_empty() {
            self.beside_layer2.set_plan(plan, is_held);
            self.changed = true;
        }
    }

    pub fn set_held_on_layer2(&mut self, address: Address, is_held: bool) {
        self.changed |= self.beside_layer2.set_held(address, is_held);
    }

    /// What the status is to say of [`Self::advertised_to`]. A restart of the agent or of a session
    /// rewrites no status, so there is no answer while the address would be advertised but for a
    /// session that may only be restarting.
    pub fn report(&self, address: Address, now: Time) -> Option<String> {
        let peers = self.advertised_to(address).join(", ");
        let awaits_session = self.session_may_be_restarting(now)
            && self.routes.get(&address).is_some_and(Route::is_announced);
        (!peers.is_empty() || !awaits_session).then_some(peers)
    }

    fn session_may_be_restarting(&self, now: Time) -> bool {
        now < self.session_ended + FALTER_GRACE
    }

    /// `found` is where the kernel has the address already, which matters only for an address that
    /// is new here.
    pub fn set_plan(&mut self, plan: Plan, found: Option<Placement>, env: &Env, out: &mut Outbox) {
        let address = plan.address;
        let route = self.routes.entry(address).or_insert_with(|| Route {
            // Until the first health check, assume that a node that has the address is as healthy
            // as it was.
            healthy: !plan.purpose.health_gated || found.is_some(),
            plan: plan.clone(),
            orphaned: false,
            lingers: false,
            confirmed: None,
            awaits_confirmation: false,
            placement: found,
            added: None,
            exported: None,
            standing: Standing::Away,
        });
        route.lingers = route.lingers_under(&plan);
        if route.lingers {
            self.lingering.no_later_than(address, env.now + LINGER);
        } else {
            self.lingering.cancel(&address);
        }
        let was_holder = std::mem::replace(&mut route.plan, plan).role == Role::Holder;
        if was_holder && let Some(target) = route.ping_target(env) {
            self.holders.await_reply(address, target);
        }
        route.orphaned = false;
        self.orphans.cancel(&address);
        self.changed = true;
        self.settle(address, env, out);
        out.push_back(Action::Changed(address));
    }

    /// The API has just given the plan.
    pub fn confirm(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        let Some(route) = self.routes.get_mut(&address) else { return };
        route.confirmed = Some(env.now);
        if route.awaits_confirmation {
            self.settle(address, env, out);
        }
    }

    /// The addresses for which this node stands in as soon as the API confirms their plans.
    pub fn unconfirmed(&self) -> impl Iterator<Item = Address> {
        self.routes
            .iter()
            .filter(|(_, route)| route.awaits_confirmation)
            .map(|(address, _)| *address)
    }

    /// The assignment is gone. The route outlives it for a moment, in case the operator restores
    /// it.
    pub fn drop_plan(&mut self, address: Address, env: &Env) {
        self.changed |= self.beside_layer2.remove(address);
        if let Some(route) = self.routes.get_mut(&address).filter(|route| !route.orphaned) {
            route.orphaned = true;
            self.orphans.set(
                address,
                env.now + if route.is_announced() { ORPHAN_GRACE } else { Duration::ZERO },
            );
        }
    }

    /// Withdraws the address, takes it out of the kernel, and forgets it.
    pub fn release(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.changed |= self.beside_layer2.remove(address);
        let Some(route) = self.routes.get_mut(&address) else { return };
        route.plan.role = Role::Bystander;
        route.lingers = false;
        self.settle(address, env, out);
        self.routes.remove(&address);
        self.lingering.cancel(&address);
        self.orphans.cancel(&address);
        self.changed = true;
    }

    /// Withdraws the address and forgets it, but leaves it in the kernel for another process.
    pub fn forget(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        if let Some(route) = self.routes.get_mut(&address) {
            route.placement = None;
        }
        self.release(address, env, out);
    }

    pub fn set_healthy(&mut self, address: Address, healthy: bool, env: &Env, out: &mut Outbox) {
        if let Some(route) = self.routes.get_mut(&address).filter(|route| route.healthy != healthy)
        {
            route.healthy = healthy;
            self.changed = true;
            self.settle(address, env, out);
            out.push_back(Action::Changed(address));
        }
    }

    pub fn added(
        &mut self,
        address: Address,
        result: Result<(), String>,
        env: &Env,
        out: &mut Outbox,
    ) {
        if let Some(route) = self.routes.get_mut(&address).filter(|route| route.placement.is_some())
        {
            let was_announced = route.is_announced();
            route.added = Some(result);
            self.changed |= route.is_announced() != was_announced;
            self.settle(address, env, out);
        }
    }

    /// The kernel has lost the address. No other node has to be asked before it is added again.
    pub fn vanished(&mut self, address: Address, out: &mut Outbox) {
        if let Some(route) = self.routes.get(&address) {
            out.extend(route.placement.map(Action::Add));
            out.push_back(Action::Reached(address, Milestone::Restored));
        }
    }

    pub fn renew_all(&self, out: &mut Outbox) {
        out.extend(self.routes.values().filter_map(|route| route.placement.map(Action::Add)));
        let exported = self.routes.iter().filter(|(_, route)| route.exported.is_some());
        out.extend(exported.map(|(address, route)| Action::Export(*address, route.exported)));
    }

    pub fn set_sessions(
        &mut self,
        sessions: BTreeMap<String, Session>,
        env: &Env,
        out: &mut Outbox,
    ) {
        if self.sessions.keys().any(|peer| !sessions.contains_key(peer)) {
            self.session_ended = env.now;
        }
        if std::mem::replace(&mut self.sessions, sessions) != self.sessions
            || self.session_may_be_restarting(env.now)
        {
            self.update_all(env, out);
        }
    }

    /// Looks at every address again, after the sessions, the links or the other nodes have changed.
    pub fn update_all(&mut self, env: &Env, out: &mut Outbox) {
        if self.session_may_be_restarting(env.now) {
            self.update_at = Some(self.session_ended + FALTER_GRACE);
        }
        out.extend(self.beside_layer2.held().map(|plan| Action::Changed(plan.address)));
        for address in self.routes.keys().copied().collect::<Vec<_>>() {
            self.settle(address, env, out);
            out.push_back(Action::Changed(address));
        }
    }

    pub fn handle_ping_reply(&mut self, from: IpAddr, env: &Env, out: &mut Outbox) {
        for address in self.holders.handle_reply(from, env.now) {
            self.settle(address, env, out);
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        [self.orphans.next(), self.lingering.next(), self.holders.poll_timeout(), self.update_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// Handles one timer that was due at `heard`.
    pub fn handle_timeout(&mut self, heard: Time, env: &Env, out: &mut Outbox) {
        if let Some(address) = self.orphans.pop_due(heard) {
            self.release(address, env, out);
        } else if let Some(address) = self.lingering.pop_due(heard) {
            self.stop_lingering(address, env, out);
        } else if let Some(round) =
            self.holders.poll(heard, env.now, |_| routers(&self.sessions, env))
        {
            out.extend(round.pings.into_iter().map(Action::Ping));
        } else if self.update_at.take_if(|at| *at <= heard).is_some() {
            self.update_all(env, out);
        }
    }

    fn stop_lingering(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        let Some(route) = self.routes.get_mut(&address) else { return };
        route.lingers = false;
        self.changed = true;
        self.settle(address, env, out);
        out.push_back(Action::Changed(address));
    }

    /// Brings the monitor, the kernel and the standing in line with everything that is known of the
    /// address.
    fn settle(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        let unheard =
            self.advertised_to(address).is_empty() && !self.session_may_be_restarting(env.now);
        let Some(route) = self.routes.get_mut(&address) else { return };
        let unheard = unheard && route.plan.announce.is_bgp();
        let target = route.ping_target(env);
        self.holders.watch(address, target.as_slice(), env.now + route.plan.failover.interval.0);
        let holder_is_down = !unheard
            && target.is_some_and(|target| self.holders.has_fallen_silent(address, target));
        let is_current =
            (env.vouches_for(route.confirmed) && !route.orphaned) || route.placement.is_some();
        route.awaits_confirmation = holder_is_down && !is_current;
        let stands_in = holder_is_down && is_current;
        let holds = route.is_willing()
            && (matches!(route.plan.role, Role::Holder | Role::Candidate) || stands_in);

        // Every node that advertises an address of its own programs must accept packets for it.
        let wanted = (holds || (route.is_willing() && route.plan.purpose.served_by_host))
            .then(|| route.place(env));
        let was_only_found =
            wanted.is_some() && route.added.is_none() && route.standing != Standing::Claiming;
        if route.placement != wanted || was_only_found {
            out.extend(wanted.map(Action::Add));
            out.extend(route.placement.filter(|old| Some(*old) != wanted).map(Action::Remove));
            self.changed |= matches!(route.added, Some(Err(_)));
            route.placement = wanted;
            route.added = None;
        }

        // A daemon would not pass a standby's worse path on as such, so with one active node only
        // that has the route.
        let is_exported = route.is_announced() && (holds || route.plan.announce.is_multipath());
        let exported = if is_exported { route.plan.announce.table() } else { None };
        if std::mem::replace(&mut route.exported, exported) != exported {
            out.extend([Action::Export(address, exported), Action::Changed(address)]);
        }

        let standing = match (&route.added, wanted) {
            _ if route.plan.may_hold() && !route.healthy => {
                Standing::Failing(api_server_not_ready())
            }
            (None, Some(_)) => Standing::Claiming,
            (Some(Err(error)), _) => Standing::Failing(Reason::KernelRefused.because(error)),
            (_, Some(placement)) if holds => Standing::Holding {
                link: env.network.links.get(&placement.link).map_or("lo", |link| &link.name).into(),
                witnessed: true,
                problem: unheard.then(|| {
                    Reason::NoPeering
                        .because("no BGP session is up: see `kubectl get bgppeers.holdfast.dev`")
                }),
            },
            _ => Standing::Away,
        };
        if route.standing != standing {
            // A standby's path is the best one while it stands in.
            self.changed |= matches!(route.plan.role, Role::Standby(_));
            route.standing = standing;
            out.push_back(Action::Changed(address));
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::VipAssignmentSpec;
    use serde_json::json;

    use super::*;
    use crate::model::fixture::spec;

    #[test]
    fn only_a_node_that_drains_a_spread_service_advertises_it_for_a_moment_longer() {
        let drains = json!([{"node": "n2", "id": 0, "until": ""}]);
        for (bgp, change, lingers) in [
            (json!({}), json!({"draining": drains}), true),
            (json!({}), json!({}), false),
            (json!({}), json!({"draining": drains, "freed": true}), false),
            (json!({"singleActive": true}), json!({"draining": drains}), false),
        ] {
            let mut routed = Routed::default();
            let mut env = Env::default();
            let mut out = Outbox::new();
            let before = spec(json!({"settings": {"bgp": bgp}, "standbys": ["n2"]}));
            let after =
                VipAssignmentSpec { settings: before.settings.clone(), ..spec(change.clone()) };
            routed.set_plan(Plan::of(&before, "n2"), None, &env, &mut out);
            assert_eq!(routed.announcements().count(), 1);
            // A second version of the plan does not prolong it.
            for now in [Duration::ZERO, LINGER / 2] {
                env.now = now;
                routed.set_plan(Plan::of(&after, "n2"), None, &env, &mut out);
                assert_eq!(routed.announcements().count(), usize::from(lingers), "{bgp} {change}");
            }
            assert_eq!(routed.poll_timeout(), lingers.then_some(LINGER));
            routed.take_changed();
            routed.handle_timeout(LINGER, &env, &mut out);
            assert_eq!((routed.announcements().count(), routed.take_changed()), (0, lingers));
        }
    }
}
