//! Checks on other nodes: once for each node and link, however many addresses the node holds.
//!
//! A standby pings the holder's own address, and one of its VIPs in turn. A holder pings the nodes
//! that could also have its addresses, more slowly, so that it notices when a partition heals.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::{Time, Timers, next_beat};
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Address, Mac};

use super::sender::{Neighbour, Sender};
use super::silences::Silences;
use crate::damping::Damping;
use crate::model::env::Env;
use crate::model::frame::Notice;
use crate::model::network::LinkId;

/// The timers for a node that holds nothing that this one stands by for.
const SLOW_INTERVAL: Duration = Duration::from_millis(250);
const SLOW_TIMEOUT: Duration = Duration::from_millis(600);
/// A check that is this late means that this process was paused.
const PAUSED: Duration = Duration::from_millis(150);
/// The timers for checks by ARP or NDP, for a node that answers nothing else.
const ARP_INTERVAL: Duration = Duration::from_secs(1);
const ARP_TIMEOUT: Duration = Duration::from_millis(2500);
/// A node that is alive and has answered no ping for this long is behind a firewall.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);
/// A node whose agent has been stopped for this long has no addresses left.
pub const SURELY_LAPSED: Duration = ADDRESS_LIFETIME.saturating_add(Duration::from_secs(1));

/// Pools with different timers get a monitor each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MonitorKey {
    pub node: Neighbour,
    pub interval: Duration,
    pub timeout: Duration,
    /// A drill's address has a monitor of its own. Only replies for that address count, and their
    /// absence says nothing about the node.
    pub is_drill: bool,
}

/// A reply that shows that a node is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A reply to a ping for the node's own address or for a VIP.
    Ping(Address),
    /// The agent's reply to a notice.
    Agent(Address),
    /// A reply to ARP or NDP.
    Arp(Address),
}

/// The monitors that one address uses.
#[derive(Default)]
pub struct Subscriptions {
    keys: Vec<MonitorKey>,
    as_backup: bool,
}

#[derive(Default)]
pub struct PeerMonitors {
    monitors: BTreeMap<MonitorKey, PeerMonitor>,
    pub timers: Timers<MonitorKey>,
    damping: BTreeMap<LinkId, Damping>,
    pub silences: Silences,
}

impl PeerMonitors {
    /// Makes the address use exactly the monitors in `keys`. `as_backup` is true if the monitored
    /// node holds the address and this one would take over, and false if that node should not have
    /// the address.
    pub fn subscribe(
        &mut self,
        address: Address,
        old: &mut Subscriptions,
        keys: Vec<MonitorKey>,
        as_backup: bool,
        now: Time,
    ) {
        let same_role = old.as_backup == as_backup;
        for &key in keys.iter().filter(|key| !(same_role && old.keys.contains(key))) {
            let damping = self.damping(key.node.link, key.timeout, now);
            let monitor = self.monitors.entry(key).or_default();
            monitor.damping = damping;
            if let Some(first_check) = monitor.join(key, address, as_backup, now) {
                self.timers.set(key, first_check);
            }
        }
        for key in old.keys.iter().filter(|key| !(same_role && keys.contains(key))) {
            let Some(monitor) = self.monitors.get_mut(key) else { continue };
            monitor.leave(address, old.as_backup);
            if monitor.held.is_empty() && monitor.not_held.is_empty() {
                self.monitors.remove(key);
                self.timers.cancel(key);
            }
        }
        *old = Subscriptions { keys, as_backup };
    }

    /// Whether the node is alive, but a ping that it does not answer would not show that it lacks
    /// an address.
    pub fn hides_addresses(&self, key: MonitorKey) -> bool {
        self.monitors.get(&key).is_some_and(|monitor| {
            !key.is_drill && !monitor.silent && (monitor.unanswered > 1 || !monitor.vip_ping_works)
        })
    }

    /// How much longer than `timeout` a silence must last on this link.
    pub fn damping(&self, link: LinkId, timeout: Duration, now: Time) -> Duration {
        self.damping.get(&link).map_or(Duration::ZERO, |damping| damping.extra(timeout, now))
    }

    /// The damped links, each with its longest false alarm.
    pub fn unstable_links(&self, now: Time) -> impl Iterator<Item = (LinkId, Duration)> {
        self.damping
            .iter()
            .filter_map(move |(link, damping)| Some((*link, damping.longest_silence(now)?)))
    }

    /// The nodes that are alive and do not answer pings.
    pub fn ping_blocked(&self) -> impl Iterator<Item = Mac> {
        let is_blocked = |(key, monitor): &(&MonitorKey, &PeerMonitor)| {
            let unanswered_for = monitor.timers(**key).0.saturating_mul(monitor.unanswered);
            !key.is_drill
                && monitor.can_ping
                && !monitor.silent
                && unanswered_for >= BLOCKED_AFTER + key.timeout
        };
        self.monitors.iter().filter(is_blocked).map(|(key, _)| key.node.mac)
    }

    pub fn silent(&self) -> impl Iterator<Item = Mac> {
        self.monitors
            .iter()
            .filter(|(key, monitor)| monitor.silent && !key.is_drill)
            .map(|(key, _)| key.node.mac)
    }

    /// If the monitored node does not answer, returns an address to ask it about.
    pub fn silent_about(&self, key: MonitorKey) -> Option<Address> {
        let monitor = self.monitors.get(&key).filter(|monitor| monitor.silent && !key.is_drill)?;
        monitor.held.first().or(monitor.not_held.first()).copied()
    }

    /// If the node has just come back from a silence, returns the addresses that it may have taken
    /// meanwhile.
    pub fn handle_reply(&mut self, node: Neighbour, reply: Reply, env: &Env) -> Vec<Address> {
        let with_timers = |time| MonitorKey {
            node,
            interval: time,
            timeout: time,
            is_drill: time == Duration::MAX,
        };
        let mut may_have_taken = Vec::new();
        for (&key, monitor) in
            self.monitors.range_mut(with_timers(Duration::ZERO)..=with_timers(Duration::MAX))
        {
            let (Reply::Ping(subject) | Reply::Agent(subject) | Reply::Arp(subject)) = reply;
            if key.is_drill && monitor.held.first().is_some_and(|held| *held != subject) {
                continue;
            }
            let damping = self.damping.entry(node.link).or_default();
            if let Some(silence) =
                monitor.end_silence(key, reply, env.now).filter(|_| !key.is_drill)
            {
                self.silences.record(node, silence, env.now);
                if env.safeguards.has(Safeguard::Damp) {
                    damping.record(silence, key.timeout, env.now);
                }
            }
            monitor.damping = damping.extra(key.timeout, env.now);
            may_have_taken.extend(monitor.handle_reply(key, reply, env));
            if !matches!(reply, Reply::Arp(_)) && monitor.ask_agent.take().is_some() {
                self.timers.set(key, monitor.plan_wake());
            }
        }
        may_have_taken
    }

    /// Returns the addresses that the node seems to have lost.
    pub fn handle_timeout(&mut self, key: MonitorKey, net: &mut Sender) -> Vec<Address> {
        let Some(monitor) = self.monitors.get_mut(&key) else { return Vec::new() };
        let lost = monitor.handle_timeout(key, net);
        self.timers.set(key, monitor.wake);
        lost
    }
}

#[derive(Default)]
struct PeerMonitor {
    /// The addresses that the node holds, and that this one would take over.
    held: BTreeSet<Address>,
    /// The addresses that the node should not have.
    not_held: BTreeSet<Address>,
    wake: Time,
    next_check: Time,
    /// When the holder's agent is asked, unless the last ping has been answered by then. If a
    /// firewall has begun to drop pings, a question with the next check would leave a slow link too
    /// little time for the answer.
    ask_agent: Option<Time>,
    /// When the node counts as silent, unless it answers.
    deadline: Time,
    silent: bool,
    /// The node has been silent, and has not been asked since what it took meanwhile.
    was_away: bool,
    checks: u32,
    /// The checks since the last ping reply.
    unanswered: u32,
    /// Both nodes have an address on the link. Without that a ping is not sent, or its reply takes
    /// another link.
    can_ping: bool,
    /// The VIP of the last check.
    last_vip: Option<Address>,
    /// The VIP of the last check, until it answers.
    awaited_vip: Option<Address>,
    /// The VIPs that may be missing although the node answers, and when each counts as lost.
    suspects: BTreeMap<Address, Time>,
    /// The node has answered a ping for a VIP at least once.
    vip_ping_works: bool,
    solicited: Option<Time>,
    /// Since when ARP or NDP has been the only sign of life.
    arp_only_since: Option<Time>,
    /// When the node last answered as a holder. This is `None` if checks have not been sent at the
    /// holder's rate since then.
    last_reply: Option<Time>,
    /// The time by which the timeout is extended.
    damping: Duration,
}

impl PeerMonitor {
    /// Returns the time of the first check, if the address changes how often the node is checked.
    fn join(
        &mut self,
        key: MonitorKey,
        address: Address,
        as_backup: bool,
        now: Time,
    ) -> Option<Time> {
        let is_first = self.held.is_empty() && (as_backup || self.not_held.is_empty());
        if as_backup {
            self.held.insert(address);
        } else {
            self.not_held.insert(address);
        }
        let (interval, timeout) = self.timers(key);
        // An address becomes a backup only on a fresh sign of its holder, so that node is not
        // silent any more.
        if is_first || (as_backup && self.silent) {
            self.deadline = now + timeout;
            self.silent &= !as_backup;
        }
        if !is_first {
            return None;
        }
        self.next_check = next_beat(now, interval);
        self.wake = self.next_check;
        Some(self.wake)
    }

    fn leave(&mut self, address: Address, as_backup: bool) {
        if as_backup {
            self.held.remove(&address);
        } else {
            self.not_held.remove(&address);
        }
        self.suspects.remove(&address);
        self.awaited_vip.take_if(|awaited| *awaited == address);
        if self.held.is_empty() && !self.silent {
            self.last_reply = None;
        }
    }

    /// The interval and the timeout.
    fn timers(&self, key: MonitorKey) -> (Duration, Duration) {
        if self.held.is_empty() {
            (SLOW_INTERVAL, SLOW_TIMEOUT)
        } else {
            (key.interval, key.timeout + self.damping)
        }
    }

    /// Returns for how long a holder has left checks unanswered before this reply, unless this
    /// process was to blame.
    fn end_silence(&mut self, key: MonitorKey, reply: Reply, now: Time) -> Option<Duration> {
        let is_timed = !self.held.is_empty() && !matches!(reply, Reply::Arp(_));
        let last = std::mem::replace(&mut self.last_reply, is_timed.then_some(now))?;
        let was_paused = now > self.wake + key.interval / 2;
        (self.unanswered >= 2 && !was_paused).then(|| now.saturating_sub(last))
    }

    fn handle_reply(&mut self, key: MonitorKey, reply: Reply, env: &Env) -> Vec<Address> {
        let (_, mut timeout) = self.timers(key);
        match reply {
            Reply::Ping(address) | Reply::Agent(address) => {
                if matches!(reply, Reply::Ping(_)) {
                    self.unanswered = 0;
                    self.vip_ping_works |= self.held.contains(&address);
                }
                self.suspects.remove(&address);
                self.awaited_vip.take_if(|awaited| *awaited == address);
                self.arp_only_since = None;
                self.solicited = None;
            }
            // Only an answer to this monitor's unicast counts, because a switch may answer the
            // kernel's broadcasts.
            Reply::Arp(address) => {
                let was_asked = self.solicited.is_some_and(|at| env.now < at + key.timeout);
                if !was_asked
                    || !(env.peer_nodes.owns(key.node.mac, address.0)
                        || self.held.contains(&address))
                {
                    return Vec::new();
                }
                self.arp_only_since.get_or_insert(env.now);
                timeout = timeout.max(ARP_TIMEOUT);
            }
        }
        self.deadline = env.now + timeout;
        self.silent = false;
        if std::mem::take(&mut self.was_away) {
            self.not_held.iter().copied().collect()
        } else {
            Vec::new()
        }
    }

    fn handle_timeout(&mut self, key: MonitorKey, net: &mut Sender) -> Vec<Address> {
        let now = net.env.now;
        let (interval, _) = self.timers(key);
        // Silence counts only while checks are really being sent.
        let late = now.saturating_sub(self.wake);
        if late > interval / 2 {
            self.last_reply = None;
            self.deadline += late;
            for deadline in self.suspects.values_mut() {
                *deadline += late;
            }
        }
        // The node may have taken over while this process was paused, without ever seeing it as
        // silent.
        if late > PAUSED {
            for &address in &self.not_held {
                net.notify(key.node, address, Notice::Ask);
            }
        }

        let mut lost: Vec<_> = self
            .suspects
            .extract_if(.., |_, deadline| *deadline <= now)
            .map(|(address, _)| address)
            .collect();
        let falls_silent = !self.silent && self.deadline <= now;
        if falls_silent {
            lost = self.held.iter().copied().collect();
            self.silent = true;
            self.was_away = true;
            self.arp_only_since = None;
        } else if self.arp_only_since.is_some_and(|since| since + SURELY_LAPSED <= now) {
            // The node's kernel alone has answered for so long that its addresses may have lapsed.
            lost = self.held.iter().copied().collect();
            self.arp_only_since = Some(now);
        }
        let arp_is_due = self.arp_only_since.is_some()
            && self.solicited.is_none_or(|at| at + ARP_INTERVAL <= now);
        if (falls_silent || arp_is_due)
            && let Some(vip) = self.held.first()
            && net
                .solicit(
                    key.node,
                    net.env.peer_nodes.own_address(key.node.mac, vip.0).unwrap_or(vip.0),
                )
                .is_ok()
        {
            self.solicited = Some(now);
        }
        if self.ask_agent.take_if(|at| *at <= now).is_some()
            && let Some(&vip) = self.held.first()
        {
            net.notify(key.node, vip, Notice::Ask);
        }
        if self.next_check <= now {
            self.check(key, net);
            self.next_check = next_beat(now, interval);
        }
        self.plan_wake();
        lost
    }

    fn plan_wake(&mut self) -> Time {
        let deadlines =
            self.suspects.values().copied().chain((!self.silent).then_some(self.deadline));
        self.wake = deadlines.chain(self.ask_agent).fold(self.next_check, Time::min);
        self.wake
    }

    fn check(&mut self, key: MonitorKey, net: &mut Sender) {
        let node = key.node;
        // The node answered the last check, but not for the VIP. If it has lost one it may have
        // lost all.
        if let Some(missed) = self.awaited_vip.take()
            && self.unanswered == 0
        {
            let deadline = net.env.now + key.timeout.saturating_sub(key.interval) + self.damping;
            if self.suspects.is_empty() && self.vip_ping_works && self.held.len() > 1 {
                // The other VIPs have not been pinged yet, so they get one interval more. The
                // missed VIP waits with them. Each standby may have missed a different one, and an
                // earlier deadline for it would let the second standby claim that VIP before the
                // first does.
                self.suspects =
                    self.held.iter().map(|address| (*address, deadline + key.interval)).collect();
            }
            self.suspects.entry(missed).or_insert(deadline);
        }
        for &suspect in self.suspects.keys() {
            net.ping(node, suspect.0);
            net.notify(node, suspect, Notice::Ask);
        }

        let is_holder = !self.held.is_empty();
        let rotation = if is_holder { &self.held } else { &self.not_held };
        let after = self.last_vip.map_or(Bound::Unbounded, Bound::Excluded);
        let Some(&vip) = rotation.range((after, Bound::Unbounded)).next().or(rotation.first())
        else {
            return;
        };
        let own = net.env.peer_nodes.own_address(node.mac, vip.0);
        self.can_ping = own.is_some() && net.env.source(node.link, vip.0).is_some();
        if let Some(own) = own {
            net.ping(node, own);
        }
        if is_holder || own.is_none() {
            net.ping(node, vip.0);
        }
        // A firewall may be dropping pings, so the node's agent is asked too.
        if self.unanswered > 0 {
            net.notify(node, vip, Notice::Ask);
        } else if is_holder {
            self.ask_agent = Some(net.env.now + key.interval / 2);
        }
        // Now and then the node is asked about an address that it should not have, in case a
        // conflict went unnoticed.
        if self.checks.is_multiple_of(8)
            && let Some(&address) = net.random.choice(&self.not_held)
        {
            net.notify(node, address, Notice::Ask);
        }
        self.last_vip = Some(vip);
        self.awaited_vip = is_holder.then_some(vip);
        self.checks = self.checks.wrapping_add(1);
        self.unanswered = self.unanswered.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer2::fixture::{Bench, LINK, PEER_NODE};
    use crate::model::frame::Body;

    /// Follows a holder for 400 ms, in which it answers each ping after `delay` ms or never.
    /// Returns when its agent was first asked, and when the address first counted as lost.
    fn follow(delay: Option<u64>) -> (Option<u64>, Option<u64>) {
        let mut bench = Bench::new();
        let mut monitors = PeerMonitors::default();
        let node = Neighbour { link: LINK, mac: PEER_NODE };
        let key = MonitorKey {
            is_drill: false,
            node,
            interval: Duration::from_millis(100),
            timeout: Duration::from_millis(250),
        };
        monitors.subscribe(
            "192.0.2.64".parse().unwrap(),
            &mut Subscriptions::default(),
            vec![key],
            true,
            Time::ZERO,
        );
        let mut asked = None;
        let mut lost = None;
        let mut replies = Vec::new();
        for now in 0..400 {
            bench.env.now = Time::ZERO + Duration::from_millis(now);
            for (_, target) in replies.extract_if(.., |(due, _)| *due <= now) {
                monitors.handle_reply(node, Reply::Ping(target), &bench.env);
            }
            if monitors.timers.pop_due(bench.env.now).is_some()
                && !monitors.handle_timeout(key, &mut bench.sender()).is_empty()
            {
                lost.get_or_insert(now);
            }
            for body in bench.sent() {
                match body {
                    Body::Echo { target, .. } => {
                        replies.extend(delay.map(|delay| (now + delay, Address(target))))
                    }
                    Body::Notice(_, Notice::Ask) => asked = asked.or(Some(now)),
                    _ => {}
                }
            }
            bench.take_actions();
        }
        (asked, lost)
    }

    /// Follows a holder whose own address answers throughout, and whose VIPs all lapse at 450 ms.
    /// Returns when each counted as lost.
    fn follow_through_lapse(count: u8) -> Vec<u64> {
        let mut bench = Bench::new();
        let mut monitors = PeerMonitors::default();
        let node = Neighbour { link: LINK, mac: PEER_NODE };
        let key = MonitorKey {
            is_drill: false,
            node,
            interval: Duration::from_millis(100),
            timeout: Duration::from_millis(250),
        };
        let vips = (64..64 + count).map(|last| Address([192, 0, 2, last].into()));
        let mut lost: BTreeMap<_, _> = vips.map(|vip| (vip, None)).collect();
        for &vip in lost.keys() {
            monitors.subscribe(vip, &mut Subscriptions::default(), vec![key], true, Time::ZERO);
        }
        for now in 0..1000 {
            bench.env.now = Time::ZERO + Duration::from_millis(now);
            if monitors.timers.pop_due(bench.env.now).is_some() {
                for vip in monitors.handle_timeout(key, &mut bench.sender()) {
                    lost.get_mut(&vip).unwrap().get_or_insert(now);
                }
            }
            for body in bench.sent() {
                if let Body::Echo { target, .. } = body
                    && (now < 450 || !lost.contains_key(&Address(target)))
                {
                    monitors.handle_reply(node, Reply::Ping(Address(target)), &bench.env);
                }
            }
            bench.take_actions();
        }
        lost.into_values().flatten().collect()
    }

    #[test]
    fn addresses_that_lapse_together_count_as_lost_together() {
        assert_eq!(follow_through_lapse(1), [750]);
        assert_eq!(follow_through_lapse(2), [850; 2]);
        assert_eq!(follow_through_lapse(5), [850; 5]);
    }

    #[test]
    fn the_holders_agent_is_asked_half_an_interval_after_a_ping_that_has_no_answer() {
        for (delay, asked, lost) in [
            (Some(1), None, None),
            (Some(45), None, None),
            (Some(70), Some(150), None),
            (None, Some(150), Some(250)),
        ] {
            assert_eq!(follow(delay), (asked, lost), "pings are answered after {delay:?} ms");
        }
    }
}
