//! Carries out [`Ownership`]'s actions on this machine, and tells it what the kernel and the wire say.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use holdfast_cluster::time::{Clock, Time};
use holdfast_crds::pool::Attach;
use holdfast_crds::{Address, Link};

use crate::firewall::Firewall;
use crate::frame::{Body, Frame};
use crate::journal::Journal;
use crate::kernel::{self, Audience, Kernel, LOOPBACK};
use crate::ownership::{Action, LinkId, Ownership, Placement};
use crate::wire::Wire;
use crate::wire::groups::Groups;
use crate::wire::ping::Pinger;

/// Changes to links and addresses come in bursts.
const BETWEEN_REFRESHES: Duration = Duration::from_millis(50);
/// How long changes to the firewall are gathered, unless an address is waiting for them.
const GATHER: Duration = Duration::from_millis(10);
/// How often the firewall and the ARP settings are looked at. Neither sends an event that is cheap to follow.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Host {
    pub clock: Clock,
    pub kernel: Kernel,
    pub firewall: Firewall,
    pub journal: Journal,
    /// Speak only of these addresses, as a static pod does beside an agent.
    pub only: Option<BTreeSet<Address>>,
    /// The addresses at which the node's own programs answer.
    pub host_addresses: BTreeSet<Address>,
    wire: Wire,
    groups: Groups,
    pinger: Pinger,
    kernel_answers_arp: BTreeMap<LinkId, bool>,
    refresh: Option<Time>,
    refreshed: Time,
    commit: Option<Time>,
    look: Time,
}

impl Host {
    pub async fn open(table: &'static str) -> anyhow::Result<Self> {
        let (mut wire, kernel) = (Wire::default(), Kernel::open().await?);
        wire.keep(&BTreeSet::new(), &[LOOPBACK].into())
            .context("cannot open a packet socket: the agent needs the capability NET_RAW")?;
        Ok(Self {
            clock: Clock::start(),
            kernel,
            firewall: Firewall::new(table),
            journal: Journal::default(),
            only: None,
            host_addresses: BTreeSet::new(),
            wire,
            groups: Groups::default(),
            pinger: Pinger::default(),
            kernel_answers_arp: BTreeMap::new(),
            refresh: None,
            refreshed: Time::ZERO,
            commit: None,
            look: Time::ZERO,
        })
    }

    /// Completes when there is something to do, or at `deadline`.
    pub async fn wait(&mut self, deadline: Time) -> anyhow::Result<()> {
        if self.firewall.is_dirty() {
            self.commit.get_or_insert(self.clock.now() + GATHER);
        }
        let deadline = [self.refresh, self.commit, self.wire.deadline()]
            .into_iter()
            .flatten()
            .fold(deadline.min(self.look), Time::min);
        tokio::select! {
            () = self.wire.readable() => {}
            () = self.clock.sleep_until(deadline) => {}
            changed = self.kernel.changed() => {
                changed?;
                self.refresh_soon();
            }
        }
        Ok(())
    }

    fn refresh_soon(&mut self) {
        self.refresh.get_or_insert(self.refreshed + BETWEEN_REFRESHES);
    }

    /// Does what is due. Returns whether the kernel's network was read again.
    pub async fn maintain(&mut self, ownership: &mut Ownership) -> bool {
        let now = self.clock.now();
        if self.look <= now {
            self.look = now + LOOK_EVERY;
            self.kernel_answers_arp.clear();
            if !self.firewall.verify() {
                tracing::warn!("someone has changed Holdfast's nftables rules: restoring them");
                self.commit = Some(now);
            }
        }
        if self.commit.is_some_and(|due| due <= now) {
            let _ = self.commit_firewall();
        }
        self.refresh.is_some_and(|due| due <= now) && self.refresh(ownership).await
    }

    pub async fn refresh(&mut self, ownership: &mut Ownership) -> bool {
        let result = self.kernel.refresh().await;
        self.refreshed = self.clock.now();
        self.refresh = result.is_err().then(|| self.refreshed + LOOK_EVERY);
        let lost = self.journal.note("cannot read the node's network", result);
        lost.iter().flatten().for_each(|address| ownership.at(self.refreshed).vanished(*address));
        lost.is_some()
    }

    pub fn commit_firewall(&mut self) -> Result<(), String> {
        let [ip, arp] = self.firewall.commit();
        self.commit = (ip.is_err() || arp.is_err()).then(|| self.clock.now() + 5 * LOOK_EVERY);
        let verdict = ip.as_ref().map_err(ToString::to_string).copied();
        self.journal.note("cannot program nftables", ip.map_err(Into::into));
        self.journal.note(
            "cannot filter ARP, so other links of this node may answer for its addresses",
            arp.map_err(Into::into),
        );
        verdict
    }

    /// Tells `ownership` that the kernel has an address from an earlier Holdfast process, if it does.
    pub fn offer(&self, address: Address, ownership: &mut Ownership) {
        let Some(marked) = self.kernel.others.get(&address) else { return };
        let link = marked.spot.device;
        let attach = if link == LOOPBACK { Attach::Loopback } else { Attach::Link };
        ownership.find(Placement { address, link, attach }, marked.remaining);
    }

    pub fn serving_link(&self, address: Address, interface: Option<&str>) -> Option<LinkId> {
        let links = &self.kernel.network.links;
        let name = &Link::serving(links.values(), address, interface)?.name;
        links.iter().find(|(_, link)| link.name == *name).map(|pair| *pair.0)
    }

    /// Returns the time up to which every frame has been heard.
    pub fn listen(&mut self, ownership: &mut Ownership) -> Time {
        let opened =
            self.wire.keep(&ownership.links_in_use().collect(), &self.kernel.network.links.keys().copied().collect());
        self.journal.note("cannot listen on a link", opened.map_err(Into::into));
        let now = self.clock.now();
        self.pinger.receive(|from| ownership.at(now).hear_pong(from));
        self.wire.receive(now, |link, frame| {
            // The agent and a static pod hear the same frames. Neither may deny what the other has.
            let anothers = matches!(frame.body, Body::Notice(address, _)
                if self.kernel.others.contains_key(&address) || self.only.as_ref().is_some_and(|only| !only.contains(&address)));
            if !anothers {
                ownership.at(now).hear(link, frame);
            }
        });
        now
    }

    pub async fn act(&mut self, action: Action, ownership: &mut Ownership) {
        match action {
            Action::Send(link, frame) => self.send(link, frame),
            // One that cannot be sent is one more that was lost.
            Action::Ping(to) => drop(self.pinger.send(to)),
            Action::Add(placement) => {
                let result = self.add(placement).await.map_err(|error| format!("{error:#}"));
                ownership.at(self.clock.now()).added(placement.address, result);
            }
            Action::Remove(placement) => {
                if let (IpAddr::V6(ip), Attach::Loopback) = (placement.address.0, placement.attach) {
                    self.groups.leave(placement.link, ip);
                }
                if placement.attach == Attach::Link {
                    self.refresh_soon();
                }
                let removed = self.kernel.remove(placement).await.with_context(|| placement.address);
                self.journal.note("cannot remove an address, which will lapse by itself", removed);
            }
            Action::Changed(address) => self.journal.standing(address, ownership.standing(address)),
            Action::Reached(address, milestone) => self.journal.milestone(address, milestone, self.clock.now()),
            Action::Consult(_) | Action::Doubt(_) => {}
        }
    }

    fn send(&mut self, link: LinkId, frame: Frame) {
        if let (Body::Answer { target: IpAddr::V4(_), .. }, Some(ours)) =
            (frame.body, self.kernel.network.links.get(&link))
            && *self.kernel_answers_arp.entry(link).or_insert_with(|| kernel::answers_arp_for_loopback(&ours.name))
        {
            return;
        }
        // To the state machine, a frame that cannot be sent is one more that was lost.
        if let Err(error) = self.wire.send(link, frame) {
            tracing::debug!(link, %error, "cannot send a frame");
        }
    }

    async fn add(&mut self, placement: Placement) -> anyhow::Result<()> {
        let address = placement.address;
        if !self.kernel.is_placed(address)
            && self.firewall.is_dirty()
            && let Err(error) = self.commit_firewall()
            && self.firewall.guards(address)
        {
            anyhow::bail!(
                "cannot install the port filter ({error}): load nf_tables and nft_ct, or set filter: false on the pool"
            );
        }
        match (placement.attach, address.0) {
            (Attach::Loopback, IpAddr::V6(ip)) if placement.link != LOOPBACK => self
                .groups
                .join(placement.link, ip)
                .context("cannot join the address's multicast group: enable IPv6 on the link")?,
            // The order of the link's addresses is about to change.
            (Attach::Link, _) if self.kernel.spot(address).is_none_or(|spot| spot.device != placement.link) => {
                self.refresh_soon()
            }
            _ => {}
        }
        let audience = if self.host_addresses.contains(&address) { Audience::Host } else { Audience::Pods };
        self.kernel
            .add(placement, audience)
            .await
            .context("the kernel refused the address: the agent needs NET_ADMIN, and the family must be enabled")
    }
}
