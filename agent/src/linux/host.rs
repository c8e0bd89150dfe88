//! Drives a [`Core`] on this machine: tells it what the kernel, the wire and the routers say, and
//! carries out its output.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use holdfast_cluster::clock::Clock;
use holdfast_cluster::time::{Time, next_beat};
use holdfast_crds::pool::Attach;
use holdfast_crds::{Address, Family};

use super::alarm::Alarm;
use super::api_check::{Access, Checks};
use super::avoidance::AvoidanceThread;
use super::bgp::Speaker;
use super::challenge;
use super::dhcp::DhcpSockets;
use super::drill::DrillSockets;
use super::egress::EgressThread;
use super::egress::messages::Messages;
use super::firewall::Firewall;
use super::kernel::{Kernel, exports, policy_routes, vlans};
use super::sysctl;
use super::tracker::TrackerThread;
use super::upnp::UpnpClient;
use super::wire::Wire;
use super::wire::groups::{Groups, StandbyGroups};
use super::wire::hints::{self, Hints};
use super::wire::ping::Pinger;
use crate::core::Core;
use crate::dataplane::{Audience, Command, REMOVE_AGAIN};
use crate::io::{BgpOrder, Input, Output};
use crate::model::drill::Sighting;
use crate::model::failures::FailureLog;
use crate::model::frame::{Body, Frame, Notice};
use crate::model::network::{LOOPBACK, LinkId, Network, Placement};
use crate::model::settings::{HostSettings, KernelErrors};

/// Changes to links and addresses come in bursts.
const BETWEEN_REFRESHES: Duration = Duration::from_millis(50);
/// How long changes to the firewall are gathered, unless an address is waiting for them.
const GATHER: Duration = Duration::from_millis(10);
/// How often the firewall and the ARP settings are inspected. Neither sends an event that is cheap
/// to follow.
const INSPECT_EVERY: Duration = Duration::from_secs(1);
/// How often the rest of the node's settings are read.
const READ_SETTINGS_EVERY: Duration = Duration::from_secs(3);
const RETURN_MEMORY_EVERY: Duration = Duration::from_secs(15);
/// The sockets are read between timers, because in a large takeover another standby may claim an
/// address whose timer is far down the line.
const TIMERS_PER_READ: usize = 16;

pub struct Host {
    pub clock: Clock,
    pub tracker: TrackerThread,
    alarm: Alarm,
    pub egress: EgressThread,
    avoidance: AvoidanceThread,
    messages: Messages,
    kernel: Kernel,
    firewall: Firewall,
    wire: Wire,
    groups: Groups,
    standby_groups: StandbyGroups,
    pinger: Pinger,
    hints: Hints,
    dhcp: DhcpSockets,
    upnp: UpnpClient,
    drill: Option<DrillSockets>,
    /// The results of the commands that the kernel has refused, and what the core has been told of
    /// them.
    errors: KernelErrors,
    told_errors: KernelErrors,
    speaker: Speaker,
    checks: Checks,
    failures: FailureLog,
    kernel_answers_arp: BTreeMap<LinkId, bool>,
    /// Connections to the control plane's IPv4 address are translated, and so can outlive it.
    needs_anchor: bool,
    refreshed: Time,
    next_refresh: Option<Time>,
    next_commit: Option<Time>,
    next_inspection: Time,
    settings: HostSettings,
    next_settings: Time,
    next_memory_return: Time,
}

impl Host {
    /// `table` names this program's nftables tables.
    pub async fn open(table: &'static str, access: Access) -> anyhow::Result<Self> {
        let mut wire = Wire::default();
        let kernel = Kernel::open().await?;
        wire.keep(&BTreeSet::new(), &[LOOPBACK].into())
            .context("cannot open a packet socket: the agent needs the capability NET_RAW")?;
        let clock = Clock::start();
        let mut firewall = Firewall::new(table);
        firewall.paused = true;
        firewall.try_passing();
        let mut host = Self {
            clock,
            tracker: TrackerThread::default(),
            alarm: Alarm::new().context("cannot make a timer")?,
            egress: EgressThread::default(),
            avoidance: AvoidanceThread::default(),
            messages: Messages::default(),
            kernel,
            firewall,
            wire,
            groups: Groups::default(),
            standby_groups: StandbyGroups::default(),
            pinger: Pinger::default(),
            hints: Hints::default(),
            dhcp: DhcpSockets::default(),
            upnp: UpnpClient::default(),
            drill: None,
            errors: KernelErrors::default(),
            told_errors: KernelErrors::default(),
            speaker: Speaker::new(clock),
            checks: Checks::new(access),
            failures: FailureLog::default(),
            kernel_answers_arp: BTreeMap::new(),
            needs_anchor: false,
            refreshed: Time::ZERO,
            next_refresh: None,
            next_commit: None,
            next_inspection: Time::ZERO,
            settings: HostSettings::default(),
            next_settings: Time::ZERO,
            next_memory_return: Time::ZERO,
        };
        host.note_held_addresses();
        Ok(host)
    }

    pub fn network(&self) -> &Network {
        &self.kernel.network
    }

    /// Completes when [`Self::work`] has something to do. It may be cancelled.
    pub async fn wait(&mut self, core: &mut impl Core) -> anyhow::Result<()> {
        if self.firewall.is_dirty() {
            self.next_commit.get_or_insert(self.clock.now() + GATHER);
        }
        let times = [
            self.next_refresh,
            self.next_commit,
            self.wire.poll_timeout(),
            self.hints.poll_timeout(),
            Some(self.next_inspection),
        ];
        let deadline = times.into_iter().flatten().fold(core.poll_timeout(), Time::min);
        tokio::select! {
            () = self.wire.readable() => {}
            () = self.hints.readable() => {}
            rung = self.alarm.wait(deadline, self.clock.now()) => rung?,
            () = self.speaker.changed() => {}
            () = self.dhcp.readable() => {}
            Some((address, reply)) = self.upnp.next() => core.handle(self.clock.now(), Input::Upnp(address, reply)),
            status = self.tracker.changed() => core.handle(self.clock.now(), Input::Tracker(status.into())),
            Some((server, check, verdict)) = self.checks.next() => core.handle(self.clock.now(), Input::Checked(server, check, verdict)),
            outcome = self.avoidance.next() => core.handle(self.clock.now(), Input::Avoidance(outcome?)),
            finding = self.egress.next() => core.handle(self.clock.now(), Input::Egress(finding?)),
            Ok(message) = self.messages.next() => core.handle(self.clock.now(), Input::Tunnel(message)),
            Some(sighting) = OptionFuture::from(self.drill.as_mut().map(DrillSockets::next)) => {
                if let Some(sighting) = sighting {
                    core.handle(self.clock.now(), Input::Drill(sighting));
                }
            }
            changed = self.kernel.changed() => {
                changed?;
                self.refresh_soon();
            }
        }
        Ok(())
    }

    /// Does everything that is due.
    pub async fn work(&mut self, core: &mut impl Core) -> anyhow::Result<()> {
        // Replies to pings wake nobody, and a feature would take an unread one for a lost one.
        let now = self.clock.now();
        self.pinger.receive(now, |from| core.handle(now, Input::PingReply(from)));
        self.flush(core).await?;
        self.maintain(core).await;
        loop {
            let heard = self.listen(core);
            self.flush(core).await?;
            if !core.node().is_due(heard) {
                break;
            }
            for _ in 0..TIMERS_PER_READ {
                core.node().handle_timeout(self.clock.now(), heard);
                self.flush(core).await?;
                if !core.node().is_due(heard) {
                    break;
                }
            }
            // API requests make progress only in the caller's loop.
            if core.has_urgent_request() {
                break;
            }
        }
        let node = core.node();
        let changed = node.take_announcements_changed();
        if let Some(peerings) =
            self.speaker.work(changed, node.announcements(), &self.kernel.network.links)?
        {
            core.handle(self.clock.now(), Input::Sessions(peerings));
            self.flush(core).await?;
        }
        Ok(())
    }

    /// Ends the BGP sessions as a restart would.
    pub async fn stop(&mut self) {
        self.speaker.stop().await;
    }

    /// Carries out all that the core has to say.
    pub async fn flush(&mut self, core: &mut impl Core) -> anyhow::Result<()> {
        while let Some(output) = self.renew_until_other_output(core).await {
            match output {
                Output::Send(link, frame) => self.send(link, frame),
                Output::Ping(to) => {
                    // A ping that cannot be sent counts as one that was lost.
                    let _ = self.pinger.ping(to, self.clock.now());
                }
                Output::Hint(to, hint) => {
                    let message = hints::encode(Family::of(to), hint);
                    let _ = self.pinger.send(to, &message, self.clock.now());
                }
                Output::CheckConnections(address) => self.check_connections(address).await,
                Output::Kernel(command) => self.execute(command, core).await,
                Output::CheckServers(servers) => self.checks.keep(&servers),
                Output::Bgp(BgpOrder::SetPeers(peers)) => self.speaker.set_peers(peers),
                Output::Bgp(BgpOrder::StepAside(aside)) => self.speaker.step_aside(aside),
                Output::Bgp(BgpOrder::Stop) => self.speaker.stop().await,
                Output::Track(order) => self.tracker.give(order),
                Output::Avoid(rules) => {
                    if let Err(error) = self.avoidance.set(rules) {
                        core.handle(
                            self.clock.now(),
                            Input::Avoidance(Err(format!("its thread cannot start ({error})"))),
                        );
                    }
                }
                Output::Dhcp(id, query) => {
                    // The server's ping may follow at once. A failure has been logged.
                    if self.firewall.filters_are_dirty() {
                        let _ = self.commit_firewall();
                    }
                    if let Some(link) = self.kernel.network.links.get(&id) {
                        self.failures.note(
                            "cannot send DHCP",
                            self.dhcp.send((id, link), &query, self.clock.now()),
                        );
                    }
                }
                Output::Upnp(address, request) => self.upnp.send(address, request),
                Output::Tunnel(to, message) => {
                    // A message that cannot be sent counts as one that was lost.
                    let _ = self.messages.send(to, &message);
                }
                Output::Drill(responder) => {
                    self.drill = None;
                    match responder.map(DrillSockets::open).transpose() {
                        Ok(sockets) => self.drill = sockets,
                        Err(error) => core.handle(
                            self.clock.now(),
                            Input::Drill(Sighting::Error(error.to_string())),
                        ),
                    }
                }
                Output::Exit(reason) => anyhow::bail!(reason),
            }
        }
        Ok(())
    }

    /// Carries out the renewals that come next together, and returns the output that follows them.
    async fn renew_until_other_output(&mut self, core: &mut impl Core) -> Option<Output> {
        let mut renewals = Vec::new();
        loop {
            self.firewall.read_errors(&mut self.errors);
            if self.errors != self.told_errors {
                self.told_errors = self.errors.clone();
                core.handle(self.clock.now(), Input::Errors(self.errors.clone()));
            }
            match core.poll(self.clock.now()) {
                Some(Output::Kernel(Command::Add(placement, audience)))
                    if self.kernel.is_renewal(placement, audience)
                        && self.prepare_for(placement).is_ok() =>
                {
                    renewals.push((placement, audience));
                }
                other if renewals.is_empty() => return other,
                other => {
                    self.renew(std::mem::take(&mut renewals), core).await;
                    if other.is_some() {
                        return other;
                    }
                }
            }
        }
    }

    async fn renew(&mut self, renewals: Vec<(Placement, Audience)>, core: &mut impl Core) {
        let addresses: Vec<_> = renewals.iter().map(|(placement, _)| placement.address).collect();
        let all_succeeded = self.kernel.renew(&addresses).await;
        for (placement, audience) in renewals {
            if all_succeeded {
                self.renew_rules(placement.address);
                core.handle(self.clock.now(), Input::Added(placement, Ok(())));
            } else {
                // This finds out which of them the kernel refuses, and why.
                self.execute(Command::Add(placement, audience), core).await;
            }
        }
    }

    async fn execute(&mut self, command: Command, core: &mut impl Core) {
        match command {
            Command::Add(placement, audience) => {
                let result =
                    self.add(placement, audience).await.map_err(|error| format!("{error:#}"));
                core.handle(self.clock.now(), Input::Added(placement, result));
            }
            Command::Remove(placement) => {
                let succeeded = self.remove(placement).await;
                core.handle(self.clock.now(), Input::Removed(placement, succeeded));
            }
            Command::Disown(address) => self.kernel.disown(address),
            Command::SetFilter(address, filter) => self.firewall.set_filter(address, filter),
            Command::Listen(address, link) => {
                let joined = self.standby_groups.set(address, link);
                self.failures.note("cannot join an address's multicast group", joined);
            }
            Command::IgnoreDhcpPings(address, ignores) => {
                self.firewall.ignore_dhcp_pings(address, ignores)
            }
            Command::SetLayout(layout) => {
                let needs_anchor = layout.balancers.iter().any(|balancer| balancer.front.is_ipv4());
                if std::mem::replace(&mut self.needs_anchor, needs_anchor) != needs_anchor {
                    self.keep_anchor().await;
                }
                // Whether the node can forward must be known before a check of another node's API
                // server has ended.
                if self.firewall.set_layout(layout) {
                    self.next_settings = Time::ZERO;
                }
            }
            Command::SetConnectionRules(address, care) => {
                self.firewall.connections.set(address, care)
            }
            Command::SetOutward(links) => self.firewall.connections.set_outward(links),
            Command::ReadNetwork => self.refresh(core).await,
            Command::SetEgress(rules) => {
                self.firewall.set_carries_egress(rules.is_in_use());
                self.failures
                    .note("cannot listen in the tunnel", self.messages.listen(rules.is_in_use()));
                self.failures.note("cannot start the thread for egress", self.egress.set(rules));
            }
            Command::RetryRules => self.firewall.retry_lost_features(),
            Command::TakeOverRules => self.firewall.paused = false,
            Command::SetRoutes(routes) => {
                let result = policy_routes::set_gateways(&self.kernel.handle, &routes).await;
                self.failures.note("cannot route replies through a pool's gateway", result);
            }
            Command::SetExports(routes) => {
                let result = exports::apply(&self.kernel.handle, &routes).await;
                self.errors.exports = result.err().map(|error| format!("{error:#}"));
            }
            Command::SetVlans(wanted) => {
                let result = vlans::apply(&self.kernel.handle, &wanted, &self.kernel.network).await;
                if let Some(errors) =
                    self.failures.note("cannot read or remove VLANs' links", result)
                {
                    self.errors.vlans = errors;
                }
            }
            Command::EndConnections(dropped) => {
                if self.commit_firewall().is_ok() {
                    for (front, backend) in dropped {
                        tokio::task::spawn_blocking(move || end_connections(front, backend));
                    }
                }
            }
        }
    }

    async fn check_connections(&mut self, address: Address) {
        let network = self.network();
        let has_address = self.kernel.spot(address).is_some()
            || network.found.contains_key(&address)
            || network.foreign.contains(&address.0);
        if has_address && address.0.is_ipv6() {
            let result = self.kernel.forget_cached_routes(address).await;
            self.failures.note("cannot clear the routes of dead connections", result);
        }
        tokio::task::spawn_blocking(move || {
            if let Err(error) = challenge::check_connections(address, has_address) {
                tracing::warn!(%address, %error, "cannot end the dead connections to the address");
            }
        });
    }

    async fn keep_anchor(&mut self) {
        let result = self.kernel.keep_anchor(self.needs_anchor).await;
        self.failures.note("cannot give this node's own API clients a lasting source", result);
    }

    fn refresh_soon(&mut self) {
        self.next_refresh.get_or_insert(self.refreshed + BETWEEN_REFRESHES);
    }

    async fn maintain(&mut self, core: &mut impl Core) {
        let now = self.clock.now();
        if self.next_inspection <= now {
            self.next_inspection = next_beat(now, INSPECT_EVERY);
            self.kernel_answers_arp.clear();
            self.egress.renew_inherited();
            self.tracker.revive();
            if !self.firewall.verify() {
                tracing::warn!("someone has changed Holdfast's nftables rules: restoring them");
                self.next_commit = Some(now);
            }
            if let Some(Some(ports)) =
                self.failures.note("cannot read the pods' host ports", self.firewall.host_ports())
            {
                core.handle(now, Input::HostPorts(ports));
            }
        }
        if self.next_commit.is_some_and(|due| due <= now) {
            // A failure has been logged, and is tried again later.
            let _ = self.commit_firewall();
        }
        if self.next_refresh.is_some_and(|due| due <= now) {
            self.refresh(core).await;
        }
        if self.next_memory_return <= now {
            self.next_memory_return = now + RETURN_MEMORY_EVERY;
            return_free_memory();
        }
        if self.next_settings <= now {
            self.next_settings = next_beat(now, READ_SETTINGS_EVERY);
            self.read_settings(core);
            self.keep_anchor().await;
            if !core.node().heeds_hints()
                && let Some(listeners) = self
                    .failures
                    .note("cannot read the node's open ports", super::sockets::listeners())
            {
                core.handle(now, Input::Listeners(listeners));
            }
        }
    }

    fn read_settings(&mut self, core: &mut impl Core) {
        let mut settings = HostSettings {
            links: self
                .kernel
                .network
                .links
                .iter()
                .map(|(id, link)| (*id, sysctl::of_link(&link.name)))
                .collect(),
            not_forwarded: Family::ALL
                .into_iter()
                .filter(|family| !sysctl::forwards(*family))
                .collect(),
            ..self.settings.clone()
        };
        self.failures.note("cannot read the node's firewall", self.firewall.inspect(&mut settings));
        if settings != self.settings {
            self.settings = settings.clone();
            core.handle(self.clock.now(), Input::Settings(settings));
        }
    }

    fn note_held_addresses(&mut self) {
        let held = if self.kernel.network.has_ipvs {
            self.kernel.addresses().collect()
        } else {
            BTreeSet::new()
        };
        self.firewall.set_held(held);
    }

    async fn refresh(&mut self, core: &mut impl Core) {
        let result = self.kernel.refresh().await;
        self.refreshed = self.clock.now();
        self.next_refresh = result.is_err().then(|| self.refreshed + INSPECT_EVERY);
        if let Some(lost) = self.failures.note("cannot read the node's network", result) {
            self.note_held_addresses();
            self.egress.network_has_changed();
            for address in lost {
                core.handle(self.refreshed, Input::Vanished(address));
            }
            core.handle(self.refreshed, Input::Network(self.kernel.network.clone()));
        }
    }

    fn commit_firewall(&mut self) -> Result<(), String> {
        let [ip, gate] =
            self.firewall.commit().map(|result| result.map_err(|error| error.to_string()));
        self.next_commit =
            (ip.is_err() || gate.is_err()).then(|| self.clock.now() + 5 * INSPECT_EVERY);
        self.failures.note("cannot program nftables", ip.as_ref());
        self.failures.note(
            "cannot filter pings, so beside IPVS other nodes may not notice a dead agent here",
            gate,
        );
        ip
    }

    /// Returns the time up to which every frame has been handled.
    fn listen(&mut self, core: &mut impl Core) -> Time {
        let opened = self.wire.keep(
            &core.node().links_in_use().collect(),
            &self.kernel.network.links.keys().copied().collect(),
        );
        self.failures.note("cannot listen on a link", opened);
        self.failures.note("cannot listen for hints", self.hints.listen(core.node().heeds_hints()));
        let now = self.clock.now();
        self.hints.receive(now, |hint| core.handle(now, Input::Hint(hint)));
        self.pinger.receive(now, |from| core.handle(now, Input::PingReply(from)));
        self.dhcp.receive(now, |link, answer| core.handle(now, Input::Dhcp(link, answer)));
        self.wire.receive(now, |link, frame| core.handle(now, Input::Frame(link, frame)));
        now
    }

    fn send(&mut self, link: LinkId, frame: Frame) {
        if let (Body::Answer { target: IpAddr::V4(_), .. }, Some(ours)) =
            (frame.body, self.kernel.network.links.get(&link))
            && *self
                .kernel_answers_arp
                .entry(link)
                .or_insert_with(|| sysctl::answers_arp_for_loopback(&ours.name))
        {
            return;
        }
        // A claim is about to need its filter, which can be written while the probe waits for
        // answers.
        if matches!(frame.body, Body::Notice(_, Notice::Want(_)))
            && self.firewall.filters_are_dirty()
        {
            let now = self.clock.now();
            self.next_commit = self.next_commit.filter(|retry| *retry > now + GATHER).or(Some(now));
        }
        // A frame that cannot be sent counts as one that was lost.
        if let Err(error) = self.wire.send(link, frame) {
            tracing::debug!(link, %error, "cannot send a frame");
        }
    }

    async fn add(&mut self, placement: Placement, audience: Audience) -> anyhow::Result<()> {
        self.prepare_for(placement)?;
        let added = self.kernel.add(placement, audience).await;
        added.context("the kernel refused the address: the agent needs NET_ADMIN, and the family must be enabled")?;
        self.renew_rules(placement.address);
        Ok(())
    }

    fn renew_rules(&mut self, address: Address) {
        self.failures.note(
            "cannot renew the rules that depend on an address",
            self.firewall.hold(address, self.clock.now()),
        );
    }

    /// Does what must come before the kernel gets the address.
    fn prepare_for(&mut self, placement: Placement) -> anyhow::Result<()> {
        let address = placement.address;
        if !self.kernel.is_placed(address)
            && self.firewall.filters_are_dirty()
            && let Err(error) = self.commit_firewall()
            && self.firewall.filters(address)
        {
            anyhow::bail!(
                "cannot install the port filter ({error}): load nf_tables and nft_ct, or set filter: false on the pool"
            );
        }
        match (placement.attach, address.0) {
            (Attach::Loopback, IpAddr::V6(ip)) if placement.link != LOOPBACK => {
                self.groups.join(placement.link, ip).context(
                    "cannot join the address's multicast group: enable IPv6 on the link",
                )?;
            }
            // The order of the link's addresses is about to change.
            (Attach::Link, _)
                if self.kernel.spot(address).is_none_or(|spot| spot.device != placement.link) =>
            {
                self.refresh_soon()
            }
            _ => {}
        }
        Ok(())
    }

    async fn remove(&mut self, placement: Placement) -> bool {
        match (placement.attach, placement.address.0) {
            (Attach::Loopback, IpAddr::V6(ip)) => self.groups.leave(placement.link, ip),
            (Attach::Loopback, IpAddr::V4(_)) => {}
            (Attach::Link, _) => self.refresh_soon(),
        }
        let removed = self.kernel.remove(placement).await.with_context(|| placement.address);
        if self.kernel.spot(placement.address).is_none() {
            self.firewall.release(placement.address);
        }
        if removed.is_err() {
            self.next_refresh.get_or_insert(self.clock.now() + REMOVE_AGAIN);
        }
        self.failures
            .note("cannot remove an address: trying again until it lapses", removed)
            .is_some()
    }
}

/// After a burst of work, glibc keeps freed memory that lies between blocks in use.
#[allow(unsafe_code)]
fn return_free_memory() {
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

fn end_connections(front: SocketAddr, backend: SocketAddr) {
    if let Err(error) = challenge::end_connections(front, backend) {
        tracing::warn!(%backend, %error, "cannot clear an API server's tracked connections");
    }
}
