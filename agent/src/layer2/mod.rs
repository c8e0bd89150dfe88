//! The announcer for ARP and NDP: exactly one node has an address, and a standby takes over when it
//! falls silent.
//!
//! Each address has a state machine ([`address`]). As a standby it shares a [`monitor`] of the
//! holder with other addresses. Before a claim it checks this node's [`uplink`], and then asks the
//! link for another holder ([`probe`]). While it is [`active`] it announces the address
//! ([`announce`]), settles any [`conflict`] with another node, and defends it against a
//! [`duplicate`]. A standby can [`cover`] for a holder whose agent does not answer. [`reach`] reports
//! who answers on each link, and [`routed_probe`] probes for routed addresses. [`probe_ahead`] probes
//! for addresses that have no plan yet. A drill has a [`survey`] of the link.

mod active;
mod address;
mod announce;
mod conflict;
mod cover;
mod duplicate;
#[cfg(test)]
mod fixture;
mod monitor;
mod probe;
mod probe_ahead;
mod proxy_arp;
mod rate_limit;
mod reach;
mod routed_probe;
mod sender;
mod silences;
mod survey;
mod uplink;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::reach::Reach;
use holdfast_crds::report::Spare;
use holdfast_crds::{Address, Link, Mac};

use self::address::{Context, VipInstance};
use self::monitor::{PeerMonitors, Reply};
use self::probe_ahead::ProbeAhead;
use self::proxy_arp::Proxies;
use self::rate_limit::ArpRateLimiter;
use self::routed_probe::RoutedProbes;
use self::sender::{Neighbour, Sender};
use self::survey::Survey;
use self::uplink::Uplinks;
use crate::model::action::{Action, Outbox, Standing};
use crate::model::dhcp::Tenure;
use crate::model::env::Env;
use crate::model::frame::{Body, Frame, Notice};
use crate::model::network::{LinkId, Placement};
use crate::model::plan::{Confirmation, Plan};

pub struct Layer2 {
    instances: BTreeMap<Address, VipInstance>,
    timers: InstanceTimers,
    shared: Shared,
    probe_ahead: ProbeAhead,
    proxies: Proxies,
    survey: Option<Survey>,
    pub routed_probes: RoutedProbes,
}

#[derive(Default)]
struct InstanceTimers {
    /// The timers of addresses that go first. In a large takeover those do not wait behind the
    /// others.
    urgent: Timers<Address>,
    others: Timers<Address>,
    /// When each standby answers for its holder.
    covers: Timers<Address>,
}

struct Shared {
    monitors: PeerMonitors,
    uplinks: Uplinks,
    limiters: BTreeMap<LinkId, ArpRateLimiter>,
    routers: BTreeMap<(LinkId, IpAddr), Mac>,
    random: fastrand::Rng,
}

impl Shared {
    fn context<'a>(&'a mut self, env: &'a Env, out: &'a mut Outbox) -> Context<'a> {
        let net = Sender {
            env,
            out,
            limiters: &mut self.limiters,
            routers: &mut self.routers,
            random: &mut self.random,
        };
        Context { net, monitors: &mut self.monitors, uplinks: &mut self.uplinks }
    }
}

impl InstanceTimers {
    fn update(&mut self, instance: &VipInstance) {
        let address = instance.view.address();
        self.urgent.cancel(&address);
        self.others.cancel(&address);
        match instance.timer {
            Some(at) if instance.view.plan.purpose.goes_first => self.urgent.set(address, at),
            Some(at) => self.others.set(address, at),
            None => {}
        }
    }
}

impl Layer2 {
    pub fn new(seed: u64) -> Self {
        let shared = Shared {
            monitors: PeerMonitors::default(),
            uplinks: Uplinks::default(),
            limiters: BTreeMap::new(),
            routers: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
        };
        Self {
            instances: BTreeMap::new(),
            timers: InstanceTimers::default(),
            shared,
            probe_ahead: ProbeAhead::default(),
            proxies: Proxies::default(),
            survey: None,
            routed_probes: RoutedProbes::default(),
        }
    }

    pub fn standing(&self, address: Address) -> Option<&Standing> {
        self.instances
            .get(&address)
            .map(|instance| &instance.standing)
            .or_else(|| self.routed_probes.standing(address))
    }

    /// The links on which frames matter.
    pub fn links_in_use(&self) -> impl Iterator<Item = LinkId> {
        self.shared
            .uplinks
            .in_use()
            .chain(self.routed_probes.links())
            .chain(self.probe_ahead.links())
    }

    pub fn set_probe_ahead(&mut self, mut requests: Vec<Spare>, env: &Env) {
        requests.retain(|request| !self.instances.contains_key(&request.address));
        self.probe_ahead.set(requests, env.now);
    }

    /// The links on which takeovers are damped, each with its longest false alarm.
    pub fn unstable_links(&self, now: Time) -> impl Iterator<Item = (LinkId, Duration)> {
        self.shared.monitors.unstable_links(now)
    }

    /// The nodes that are alive and do not answer pings.
    pub fn ping_blocked<'a>(&self, env: &'a Env) -> BTreeSet<&'a str> {
        self.shared.monitors.ping_blocked().filter_map(|mac| env.peer_nodes.name(mac)).collect()
    }

    /// The nodes that are monitored and do not answer.
    pub fn silent_nodes<'a>(&self, env: &'a Env) -> BTreeSet<&'a str> {
        self.shared.monitors.silent().filter_map(|mac| env.peer_nodes.name(mac)).collect()
    }

    /// The node that was last known to have the address.
    pub fn last_holder(&self, address: Address) -> Option<Mac> {
        self.instances.get(&address)?.last_holder
    }

    /// The nodes make the link of a VLAN only when they get the plan.
    fn update_survey(&mut self, env: &Env) {
        for instance in self.instances.values() {
            Survey::update(&mut self.survey, &instance.view.plan, env);
        }
    }

    pub fn survey(&self, drill: &str) -> Option<holdfast_crds::drill::Survey> {
        self.survey.as_ref().filter(|survey| survey.id == drill)?.report()
    }

    pub fn longest_silences(&self, now: Time) -> impl Iterator<Item = (LinkId, Mac, Duration)> {
        self.shared.monitors.silences.longest(now)
    }

    /// Who answers on each link that is in use.
    pub fn reach(&self, env: &Env) -> Vec<Reach> {
        self.shared.uplinks.reach(env)
    }

    /// Hands an event to the address's state machine, if it has one.
    fn dispatch(
        &mut self,
        address: Address,
        env: &Env,
        out: &mut Outbox,
        event: impl FnOnce(&mut VipInstance, &mut Context),
    ) {
        let Some(instance) = self.instances.get_mut(&address) else { return };
        let mut cx = self.shared.context(env, out);
        let timer = instance.timer;
        event(instance, &mut cx);
        instance.settle(&mut cx);
        if let Some(cover) = &instance.cover {
            self.timers.covers.no_later_than(address, cover.due);
        }
        if instance.timer != timer {
            self.timers.update(instance);
        }
    }

    fn dispatch_to_all(
        &mut self,
        env: &Env,
        out: &mut Outbox,
        mut event: impl FnMut(&mut VipInstance, &mut Context),
    ) {
        for address in self.instances.keys().copied().collect::<Vec<_>>() {
            self.dispatch(address, env, out, &mut event);
        }
    }

    /// `found` is where the kernel has the address already, which matters only for an address that
    /// is new here.
    pub fn set_plan(&mut self, plan: Plan, found: Option<Placement>, env: &Env, out: &mut Outbox) {
        let address = plan.address;
        Survey::update(&mut self.survey, &plan, env);
        if self.instances.contains_key(&address) {
            let is_silenced = plan.is_silenced();
            self.dispatch(address, env, out, |instance, cx| instance.set_plan(plan, cx));
            // A node that has died tells nobody.
            if is_silenced {
                out.retain(|action| !matches!(action, Action::Send(_, Frame { body: Body::Notice(about, _), .. }) if *about == address));
            }
            return;
        }
        let mut cx = self.shared.context(env, out);
        let mut instance = VipInstance::new(plan, found, &mut cx);
        instance.history.clearance = self.probe_ahead.take(address, env.now);
        instance.settle(&mut cx);
        self.timers.update(&instance);
        self.instances.insert(address, instance);
    }

    /// The API has just given the plan.
    pub fn confirm(
        &mut self,
        address: Address,
        confirmation: Confirmation,
        env: &Env,
        out: &mut Outbox,
    ) {
        self.dispatch(address, env, out, |instance, cx| instance.confirm(confirmation, cx));
    }

    /// A ping that the kernel routed has been answered.
    pub fn handle_routed_reply(&mut self, from: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(from, env, out, VipInstance::handle_routed_reply);
    }

    /// The answer to `Action::ReadPlan` has come, and the plan in it has been set.
    pub fn plan_was_read(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, VipInstance::plan_was_read);
    }

    /// The assignment is gone, or no longer names this node.
    pub fn drop_plan(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, VipInstance::orphan);
        if self.instances.get(&address).is_some_and(|instance| instance.active().is_none()) {
            self.forget(address, env, out);
        }
    }

    /// Takes the address out of the kernel at once, and forgets it.
    pub fn release(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, VipInstance::release);
        self.forget(address, env, out);
    }

    /// Stops acting on an address, and leaves it in the kernel if it is there.
    pub fn forget(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, VipInstance::abandon);
        self.instances.remove(&address);
        self.survey.take_if(|survey| survey.address == address);
    }

    /// `old` has this node's links from before the change.
    pub fn links_changed(&mut self, old: &BTreeMap<LinkId, Link>, env: &Env, out: &mut Outbox) {
        let links = &env.network.links;
        self.probe_ahead.begin_again();
        self.update_survey(env);
        self.shared.limiters.retain(|link, _| links.contains_key(link));
        self.shared.uplinks.find_witnesses(|link| old.get(&link) != links.get(&link), env);
        self.dispatch_to_all(env, out, |instance, cx| {
            instance.choose_link(cx);
            if let Some((before, now)) =
                instance.link.and_then(|link| old.get(&link).zip(links.get(&link)))
                && (before.carrier, before.mac) != (now.carrier, now.mac)
            {
                instance.link_changed(now.carrier, cx);
            }
        });
    }

    /// Another program has put the address on this node, or has removed it.
    pub fn foreign_changed(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, VipInstance::foreign_changed);
    }

    pub fn peer_nodes_changed(&mut self, changed: &BTreeSet<String>, env: &Env, out: &mut Outbox) {
        self.shared.uplinks.find_witnesses(|_| true, env);
        self.update_survey(env);
        self.dispatch_to_all(env, out, |instance, cx| {
            instance.peer_nodes_changed(|node| changed.contains(node), cx)
        });
    }

    pub fn set_healthy(&mut self, address: Address, healthy: bool, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, |instance, cx| instance.set_healthy(healthy, cx));
    }

    pub fn set_tenure(&mut self, address: Address, tenure: Tenure, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, |instance, cx| instance.set_tenure(tenure, cx));
    }

    pub fn added(
        &mut self,
        address: Address,
        result: Result<(), String>,
        env: &Env,
        out: &mut Outbox,
    ) {
        self.dispatch(address, env, out, |instance, cx| instance.added(result, cx));
    }

    pub fn vanished(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        self.dispatch(address, env, out, VipInstance::vanished);
    }

    pub fn renew_all(&mut self, env: &Env, out: &mut Outbox) {
        let held = self.instances.iter().filter(|(_, instance)| instance.active().is_some());
        for address in held.map(|(address, _)| *address).collect::<Vec<_>>() {
            self.dispatch(address, env, out, VipInstance::renew);
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let Shared { monitors, uplinks, .. } = &self.shared;
        let InstanceTimers { urgent, others, covers } = &self.timers;
        [
            monitors.timers.next(),
            uplinks.timers.next(),
            uplinks.reach_timers.next(),
            covers.next(),
            urgent.next(),
            others.next(),
            self.routed_probes.timers.next(),
            self.probe_ahead.poll_timeout(),
            self.survey.as_ref().map(|survey| survey.due),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Handles one timer that was due at `heard`: an urgent address's if there is one, and else the
    /// earliest.
    pub fn handle_timeout(&mut self, heard: Time, env: &Env, out: &mut Outbox) {
        let Some(earliest) = self.poll_timeout().filter(|due| *due <= heard) else { return };
        if let Some(address) = self.timers.urgent.pop_due(heard) {
            self.instance_timeout(address, env, out);
        } else if let Some(key) = self.shared.monitors.timers.pop_due(earliest) {
            let mut cx = self.shared.context(env, out);
            let lost = cx.monitors.handle_timeout(key, &mut cx.net);
            if let Some(subject) = cx.monitors.silent_about(key) {
                cx.uplinks.note_silence(key.node, subject, env.now);
            }
            let among_many = lost.len() >= env.bulk_threshold;
            for address in lost {
                self.dispatch(address, env, out, |instance, cx| {
                    instance.holder_lost(among_many, cx)
                });
            }
        } else if let Some(link) = self.shared.uplinks.timers.pop_due(earliest) {
            let mut cx = self.shared.context(env, out);
            cx.uplinks.handle_timeout(link, &mut cx.net);
        } else if let Some(address) = self.timers.others.pop_due(earliest) {
            self.instance_timeout(address, env, out);
        } else if let Some(link) = self.shared.uplinks.reach_timers.pop_due(earliest) {
            let mut cx = self.shared.context(env, out);
            cx.uplinks.check_reach(link, &mut cx.net);
        } else if let Some(address) = self.timers.covers.pop_due(earliest) {
            self.dispatch(address, env, out, VipInstance::finish_cover);
        } else if let Some(address) = self.routed_probes.timers.pop_due(earliest) {
            self.routed_probes.handle_timeout(address, &mut self.shared.context(env, out).net);
        } else if let Some(survey) = self.survey.as_mut().filter(|survey| survey.due <= earliest) {
            let is_holding = self
                .instances
                .get(&survey.address)
                .is_some_and(|instance| instance.standing.is_holding());
            survey.ask(is_holding, &mut self.shared.context(env, out).net);
        } else {
            self.probe_ahead.handle_timeout(&mut self.shared.context(env, out).net);
        }
    }

    fn instance_timeout(&mut self, address: Address, env: &Env, out: &mut Outbox) {
        let Some(instance) = self.instances.get_mut(&address) else { return };
        instance.timer = None;
        let is_orphan = instance.active().is_some_and(|active| active.orphaned.is_some());
        self.dispatch(address, env, out, VipInstance::handle_timeout);
        if is_orphan {
            self.drop_plan(address, env, out);
        }
    }

    fn is_on_link(&self, address: Address, link: LinkId) -> bool {
        self.instances.get(&address).is_some_and(|instance| instance.link == Some(link))
    }

    /// `awaits_plan` says whether the kernel has an address of Holdfast's whose plan has not
    /// arrived yet.
    pub fn handle_frame(
        &mut self,
        link: LinkId,
        frame: Frame,
        awaits_plan: impl Fn(Address) -> bool,
        env: &Env,
        out: &mut Outbox,
    ) {
        let Frame { from, to, body } = frame;
        if !from.is_unicast()
            || env.network.links.values().flat_map(Link::macs).any(|ours| ours == from)
        {
            return;
        }
        if let Some(survey) = &mut self.survey {
            survey.hear(link, frame, env);
        }
        if let Body::Notice(address, _) = body
            && self.instances.get(&address).is_some_and(|instance| instance.view.plan.is_silenced())
        {
            return;
        }
        let sender = Neighbour { link, mac: from };
        let is_unicast = to != Mac::BROADCAST;
        if let Body::Answer { target, .. } = body
            && self.proxies.is_proxy(sender, target, &mut self.shared.context(env, out).net)
        {
            return;
        }
        if let Body::Solicit { target, asker: Some(asker) } = body
            && !is_unicast
            && self.is_on_link(Address(target), link)
        {
            self.dispatch(Address(target), env, out, |instance, cx| {
                instance.cover_for_holder(sender, asker, cx)
            });
        }
        // A request from an address says as much as an announcement of it (RFC 5227, 2.4). That is
        // not so for a node, whose kernel has every Service's address if kube-proxy is in IPVS
        // mode.
        if let Body::Solicit { asker: Some(asker), .. } = body
            && env.peer_nodes.name(from).is_none()
            && self.is_on_link(Address(asker), link)
        {
            let announcement = Body::Announce { target: asker };
            self.dispatch(Address(asker), env, out, |instance, cx| {
                instance.handle_frame(sender, announcement, cx)
            });
        }
        if let Body::EchoReply { target, .. } = body
            && self.is_on_link(Address(target), link)
        {
            return self.dispatch(Address(target), env, out, |instance, cx| {
                instance.handle_offer(from, cx)
            });
        }
        let (address, reply) = match body {
            Body::Echo { .. }
            | Body::AnnounceByReply { .. }
            | Body::AnswerFor { .. }
            | Body::Trial(_) => return,
            Body::Solicit { target, .. } | Body::Announce { target } => (Address(target), None),
            Body::Answer { target, .. } => (Address(target), Some(Reply::Arp(Address(target)))),
            Body::EchoReply { source, .. } => (Address(source), Some(Reply::Ping(Address(source)))),
            Body::Notice(address, Notice::Have(_) | Notice::NotMine | Notice::Leftover) => {
                (address, Some(Reply::Agent(address)))
            }
            Body::Notice(address, _) => (address, None),
        };
        self.routed_probes.handle_frame(address, sender, body, env);
        let is_node = env.peer_nodes.name(from).is_some();
        match body {
            Body::Solicit { asker: Some(asker), .. } => {
                self.probe_ahead.note_sign(Address(asker), env.now)
            }
            // Another node may have been probing for the same address, and a standby may hear of
            // its plan first.
            Body::Solicit { .. } | Body::Notice(_, Notice::Ask | Notice::NotMine) if is_node => {}
            _ => self.probe_ahead.note_sign(address, env.now),
        }
        let instance = self.instances.get(&address).filter(|instance| instance.link == Some(link));
        if let Body::Notice(_, question @ (Notice::Ask | Notice::Want(_))) = body {
            let answer = match instance {
                // The holder's answer to `Want` depends on who wants it, so its state machine gives
                // that.
                Some(holder) if holder.active().is_some() => {
                    (question == Notice::Ask).then(|| Notice::Have(holder.priority()))
                }
                _ if env.network.foreign.contains(&address.0) => Some(Notice::Leftover),
                None if awaits_plan(address) => None,
                _ => is_unicast.then_some(Notice::NotMine),
            };
            if let Some(answer) = answer {
                self.shared.context(env, out).net.notify(sender, address, answer);
            }
        }
        if let Some(instance) = instance {
            if matches!(body, Body::Notice(..)) && !instance.view.trusts(from, env) {
                return;
            }
            self.dispatch(address, env, out, |instance, cx| {
                instance.handle_frame(sender, body, cx)
            });
        }
        // Only a reply to this node shows that frames pass in both directions.
        if is_unicast && let Some(reply) = reply {
            let may_have_taken = self.shared.monitors.handle_reply(sender, reply, env);
            let witnessed = self.shared.uplinks.handle_reply(sender, address.0, env);
            for address in may_have_taken {
                self.dispatch(address, env, out, |instance, cx| {
                    instance.peer_node_returned(sender, cx)
                });
            }
            for address in witnessed {
                self.dispatch(address, env, out, VipInstance::witness_answered);
            }
            let mut cx = self.shared.context(env, out);
            if cx.uplinks.note_reach(sender, reply, &mut cx.net) {
                self.dispatch_to_all(env, out, |instance, cx| {
                    if instance.link == Some(link) {
                        instance.router_returned(cx);
                    }
                });
            }
        }
    }
}
