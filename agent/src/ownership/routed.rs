//! Addresses that are announced to routers. Routers do the failing over, so nothing is claimed: a node announces
//! an address while it is planned to and is able to serve it.
//!
//! Only the holder's kernel has a Service's or an egress address, and only it carries the label. The first two
//! standbys ping the holder, so that the label leaves a dead node without waiting for its Lease.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::pool::Attach;
use holdfast_crds::timing::FALTER_GRACE;
use holdfast_crds::{Address, Family, Link, Purpose, Reason};

use super::hold::ORPHAN_GRACE;
use super::world::{Timer, World};
use super::{Action, LOOPBACK, Placement, Plan, Role, Standing};

/// A router's answers show that this node's own network works. One could be from before the silence.
const WITNESS_ROUNDS: u8 = 2;

/// A holder's own address, and the interval and the timeout with which it is pinged.
pub type SentryKey = (IpAddr, Duration, Duration);

/// The routers with which a session is up, by their BgpPeers' names, each with the families that it is told of.
pub type Peers = BTreeMap<String, (IpAddr, Vec<Family>)>;

/// What to tell the routers about one address.
pub struct Announcement<'a> {
    pub address: Address,
    pub advertisement: &'a Advertisement,
    /// With a single active node: 0 for the holder, and then the standbys' order.
    pub rank: Option<u32>,
    pub term: i64,
}

struct Route {
    plan: Plan,
    fit: bool,
    orphaned: bool,
    placed: Option<Placement>,
    /// The kernel's answer to the last `Add`.
    added: Option<Result<(), String>>,
    sentry: Option<SentryKey>,
    standing: Standing,
}

#[derive(Default)]
struct Sentry {
    followed: BTreeSet<Address>,
    /// Pings since the last answer. Absent until there has been one: a firewall may drop them all.
    unanswered: Option<u32>,
    witnessed: u8,
    witness_awaited: bool,
}

#[derive(Default)]
pub struct Routed {
    routes: BTreeMap<Address, Route>,
    sentries: BTreeMap<SentryKey, Sentry>,
    peers: Peers,
    /// When a session last ended. A restart counts as that.
    faltered: Time,
    changed: bool,
}

impl Route {
    fn is_willing(&self) -> bool {
        self.plan.may_hold() && self.fit
    }

    /// kube-proxy forwards a Service's address whether or not the kernel has it.
    fn announces(&self) -> bool {
        self.is_willing() && (self.plan.purpose == Purpose::Service || !matches!(self.added, Some(Err(_))))
    }
}

impl Routed {
    pub fn has(&self, address: Address) -> bool {
        self.routes.contains_key(&address)
    }

    pub fn standing(&self, address: Address) -> Option<&Standing> {
        self.routes.get(&address).map(|route| &route.standing)
    }

    /// Whether [`Self::announcements`] has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn announcements(&self) -> impl Iterator<Item = Announcement<'_>> {
        self.routes.values().filter(|route| route.announces()).filter_map(|Route { plan, .. }| {
            let advertisement = plan.bgp.as_deref()?;
            let rank = if let Role::Standby(place) = plan.role { place + 1 } else { 0 };
            Some(Announcement {
                address: plan.address,
                advertisement,
                rank: advertisement.is_single().then_some(rank),
                term: plan.term,
            })
        })
    }

    /// The peers that this node tells of the address.
    pub fn audience(&self, address: Address) -> Vec<&str> {
        let advertisement =
            self.routes.get(&address).filter(|route| route.announces()).and_then(|route| route.plan.bgp.as_ref());
        self.peers
            .iter()
            .filter(|(_, peer)| peer.1.contains(&address.family()))
            .map(|(name, _)| name.as_str())
            .filter(|peer| advertisement.is_some_and(|bgp| bgp.is_for(peer)))
            .collect()
    }

    /// Whether the address would be announced, but for a session that may only be restarting.
    pub fn awaits_session(&self, address: Address, now: Time) -> bool {
        self.is_faltering(now) && self.routes.get(&address).is_some_and(Route::announces)
    }

    fn is_faltering(&self, now: Time) -> bool {
        now < self.faltered + FALTER_GRACE
    }

    /// `found`: where the kernel has it already.
    pub(super) fn set_plan(&mut self, plan: Plan, found: Option<Placement>, world: &mut World) {
        let (address, fit) = (plan.address, plan.purpose != Purpose::ControlPlane || found.is_some());
        let new = Route {
            plan: plan.clone(),
            fit,
            orphaned: false,
            placed: found,
            added: None,
            sentry: None,
            standing: Standing::Away,
        };
        let route = self.routes.entry(address).or_insert(new);
        (route.plan, route.orphaned, self.changed) = (plan, false, true);
        world.timers.cancel(&Timer::Seat(address));
        self.settle(address, world);
        world.out.push_back(Action::Changed(address));
    }

    /// The assignment is gone. The route outlives it for a moment, in case it is restored.
    pub(super) fn orphan(&mut self, address: Address, world: &mut World) {
        if let Some(route) = self.routes.get_mut(&address).filter(|route| !route.orphaned) {
            route.orphaned = true;
            world.after(Timer::Seat(address), if route.announces() { ORPHAN_GRACE } else { Duration::ZERO });
        }
    }

    /// With `keep`, the kernel's address is left to another process.
    pub(super) fn forget(&mut self, address: Address, keep: bool, world: &mut World) {
        let Some(route) = self.routes.get_mut(&address) else { return };
        route.plan.role = Role::Bystander;
        route.placed.take_if(|_| keep);
        self.settle(address, world);
        self.routes.remove(&address);
        world.timers.cancel(&Timer::Seat(address));
        self.changed = true;
    }

    pub(super) fn set_fit(&mut self, address: Address, fit: bool, world: &mut World) {
        if let Some(route) = self.routes.get_mut(&address).filter(|route| route.fit != fit) {
            (route.fit, self.changed) = (fit, true);
            self.settle(address, world);
            world.out.push_back(Action::Changed(address));
        }
    }

    pub(super) fn added(&mut self, address: Address, result: Result<(), String>, world: &mut World) {
        if let Some(route) = self.routes.get_mut(&address).filter(|route| route.placed.is_some()) {
            let announced = route.announces();
            route.added = Some(result);
            self.changed |= route.announces() != announced;
            self.settle(address, world);
        }
    }

    /// Adds the address again, or all of them.
    pub(super) fn renew(&mut self, only: Option<Address>, world: &mut World) {
        let routes = only.map_or(self.routes.range(..), |address| self.routes.range(address..=address));
        world.out.extend(routes.filter_map(|(_, route)| route.placed.map(Action::Add)));
    }

    pub(super) fn set_peers(&mut self, peers: Peers, world: &mut World) {
        if self.peers.keys().any(|peer| !peers.contains_key(peer)) {
            self.faltered = world.now;
        }
        if std::mem::replace(&mut self.peers, peers) != self.peers || self.is_faltering(world.now) {
            self.review(world);
        }
    }

    /// Looks at every address again, after the peers, the links or the other nodes have changed.
    pub(super) fn review(&mut self, world: &mut World) {
        if self.is_faltering(world.now) {
            world.timers.set(Timer::Peerings, self.faltered + FALTER_GRACE);
        }
        for address in self.routes.keys().copied().collect::<Vec<_>>() {
            self.settle(address, world);
            world.out.push_back(Action::Changed(address));
        }
    }

    fn settle(&mut self, address: Address, world: &mut World) {
        let unheard = self.audience(address).is_empty() && !self.is_faltering(world.now);
        let Some(route) = self.routes.get_mut(&address) else { return };
        let (plan, failover) = (&route.plan, route.plan.failover);
        let sentry = match (plan.role, plan.holder.as_ref().and_then(|holder| world.fellows.routed_address(holder))) {
            (Role::Standby(place @ 0..2), Some(holder)) => {
                Some((holder, failover.interval.0, failover.timeout.0 * (2 * place + 1)))
            }
            _ => None,
        };
        if let Some(old) = std::mem::replace(&mut route.sentry, sentry).filter(|old| Some(*old) != sentry) {
            self.sentries.entry(old).or_default().followed.remove(&address);
        }
        if let Some(key) = sentry.filter(|key| self.sentries.entry(*key).or_default().followed.insert(address)) {
            world.timers.no_later_than(Timer::Sentry(key), world.now + key.1);
        }
        let stands_in = sentry.is_some_and(|key| self.sentries[&key].witnessed >= WITNESS_ROUNDS) && !unheard;
        let holds = route.is_willing() && (matches!(plan.role, Role::Holder | Role::Candidate) || stands_in);

        let named = Link::serving(world.links.values(), address, plan.interface.as_deref());
        let uplink = world
            .links
            .iter()
            .find(|(_, link)| named.map_or(!link.routers.is_empty(), |named| named.name == link.name));
        let (link, attach) = uplink
            .filter(|_| plan.attach == Attach::Link)
            .map_or((LOOPBACK, Attach::Loopback), |pair| (*pair.0, Attach::Link));
        let wanted = (holds || (route.is_willing() && plan.purpose == Purpose::ControlPlane)).then_some(Placement {
            address,
            link,
            attach,
        });
        if route.placed != wanted || (wanted.is_some() && route.added.is_none() && route.standing != Standing::Claiming)
        {
            world.out.extend(
                wanted
                    .map(Action::Add)
                    .into_iter()
                    .chain(route.placed.filter(|old| Some(*old) != wanted).map(Action::Remove)),
            );
            self.changed |= matches!(route.added, Some(Err(_)));
            (route.placed, route.added) = (wanted, None);
        }
        let problem = unheard.then(|| Reason::NoPeering.because("no BGP session is up: see `kubectl get bgppeers`"));
        let standing = match &route.added {
            _ if plan.may_hold() && !route.fit => Standing::Failing(super::seat::unfit()),
            None if wanted.is_some() => Standing::Claiming,
            Some(Err(error)) => Standing::Failing(Reason::KernelRefused.because(error)),
            _ if holds => Standing::Holding {
                link: world.links.get(&link).map_or("lo", |link| &link.name).into(),
                witnessed: true,
                problem,
            },
            _ => Standing::Away,
        };
        if std::mem::replace(&mut route.standing, standing) != route.standing {
            world.out.push_back(Action::Changed(address));
        }
    }

    pub(super) fn check_holder(&mut self, key: SentryKey, world: &mut World) {
        let (holder, interval, timeout) = key;
        let Some(sentry) = self.sentries.get_mut(&key).filter(|sentry| !sentry.followed.is_empty()) else {
            self.sentries.remove(&key);
            return;
        };
        // Silence is counted in pings that were really sent.
        sentry.witness_awaited = sentry.unanswered.is_some_and(|count| interval.saturating_mul(count) >= timeout)
            && sentry.witnessed < WITNESS_ROUNDS;
        sentry.unanswered = sentry.unanswered.map(|count| count.saturating_add(1));
        let routers = self.peers.values().map(|peer| peer.0).filter(|_| sentry.witness_awaited);
        world.out.extend([holder].into_iter().chain(routers).map(Action::Ping));
        world.after(Timer::Sentry(key), interval);
    }

    pub(super) fn hear_pong(&mut self, from: IpAddr, world: &mut World) {
        let (router, mut woken) = (self.peers.values().any(|peer| peer.0 == from), Vec::new());
        for (key, sentry) in &mut self.sentries {
            let lost = sentry.witnessed >= WITNESS_ROUNDS;
            if key.0 == from {
                (sentry.unanswered, sentry.witnessed, sentry.witness_awaited) = (Some(0), 0, false);
            } else if router && std::mem::take(&mut sentry.witness_awaited) {
                sentry.witnessed += 1;
            }
            woken.extend(sentry.followed.iter().take_while(|_| lost != (sentry.witnessed >= WITNESS_ROUNDS)));
        }
        woken.into_iter().for_each(|address| self.settle(address, world));
    }
}
