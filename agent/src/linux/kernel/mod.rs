//! The node's addresses, by netlink.

pub mod anchor;
mod bonds;
pub mod exports;
mod form;
pub mod local_networks;
pub mod policy_routes;
mod reading;
mod renewals;
mod requests;
pub mod tunnel_link;
pub mod tunnel_routes;
mod unusable;
pub mod vlans;

use std::collections::BTreeMap;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::BoxStream;
use holdfast_crds::Address;
use holdfast_crds::pool::Attach;
use holdfast_crds::report::is_link_local;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::sys::AsyncSocket;
use rtnetlink::{Handle, MulticastGroup};

use self::form::{Form, Spot, Surroundings};
use self::reading::{
    Marked, carries_arp, is_ciliums, is_for_egress, is_kube_proxys, is_tunnel, read_address,
    read_link, read_local_route, read_route,
};
use self::renewals::Renewals;
use self::requests::within_deadline;
use crate::dataplane::Audience;
use crate::model::network::{Found, LOOPBACK, Network, Placement};

pub struct Kernel {
    pub handle: Handle,
    events: BoxStream<'static, NetlinkPayload<Message>>,
    renewals: Renewals,
    /// Linux keeps Holdfast's protocol number on an address from 5.18.
    marks: bool,
    is_talos: bool,
    /// This process keeps the [`anchor`].
    has_anchor: bool,
    pub network: Network,
    /// What this process has added, and where.
    placed: BTreeMap<Address, Spot>,
    /// What another Holdfast process has added, before this one or beside it.
    pub others: BTreeMap<Address, Marked>,
}

impl Kernel {
    pub async fn open() -> anyhow::Result<Self> {
        use MulticastGroup::{
            Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule, Link,
        };
        // Events have their own socket, so that a burst of them cannot drown a reply.
        let (mut listener, _, events) = rtnetlink::new_multicast_connection(&[
            Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule,
        ])?;
        let (connection, handle, _) = rtnetlink::new_connection()?;
        let renewals = Renewals::open(listener.socket_mut().socket_ref())?;
        tokio::spawn(listener);
        tokio::spawn(connection);
        let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
        let version: Vec<u32> =
            release.split(['.', '-']).take(2).filter_map(|part| part.parse().ok()).collect();
        let events = events.map(|(message, _)| message.payload).boxed();
        let mut kernel = Self {
            handle,
            events,
            renewals,
            marks: version >= vec![5, 18],
            is_talos: release.contains("talos"),
            has_anchor: false,
            network: Network::default(),
            placed: BTreeMap::new(),
            others: BTreeMap::new(),
        };
        kernel.refresh().await?;
        Ok(kernel)
    }

    /// Completes on a change that calls for [`Self::refresh`].
    pub async fn changed(&mut self) -> anyhow::Result<()> {
        loop {
            let event = self.events.next().await.context("the kernel's events have ended")?;
            if self.matters(&event) {
                return Ok(());
            }
        }
    }

    /// Whether an event calls for a refresh. Most do not: they are about pods' links, or about our
    /// own renewals.
    fn matters(&self, event: &NetlinkPayload<Message>) -> bool {
        let NetlinkPayload::InnerMessage(message) = event else { return true };
        let known = |index: &u32| self.network.links.contains_key(index);
        let is_expected = |address: Address| {
            self.placed.contains_key(&address) || self.others.contains_key(&address)
        };
        match message {
            Message::NewLink(link) | Message::DelLink(link) => {
                known(&link.header.index)
                    || is_ciliums(link)
                    || is_kube_proxys(link)
                    || is_tunnel(link)
                    || !carries_arp(link)
                    || is_for_egress(link)
                    || read_link(link).is_some_and(|(_, pods)| !pods)
            }
            Message::NewRoute(route) | Message::DelRoute(route) => match read_local_route(route) {
                Some((address, _)) => {
                    is_expected(address) == matches!(message, Message::DelRoute(_))
                }
                None if policy_routes::tunnel_table(route).is_some() => {
                    matches!(message, Message::DelRoute(_))
                }
                None if reading::is_through(route, &self.network.tunnels) => {
                    !self.network.has_overlay || matches!(message, Message::DelRoute(_))
                }
                None => read_route(route).iter().any(|(index, _)| known(index)),
            },
            Message::NewAddress(event) | Message::DelAddress(event) => {
                read_address(event, self.marks).is_some_and(|found| {
                    let address = Address(found.net.addr());
                    match found.ours {
                        true => is_expected(address) == matches!(message, Message::DelAddress(_)),
                        false => known(&found.device) || !is_link_local(address.0),
                    }
                })
            }
            Message::DelRule(rule) => policy_routes::is_ours(rule),
            _ => false,
        }
    }

    /// Reads everything again. Returns the addresses that the kernel has lost.
    pub async fn refresh(&mut self) -> anyhow::Result<Vec<Address>> {
        let reading = within_deadline(reading::read_network(&self.handle, self.marks))
            .await
            .context("cannot read the node's links")?;
        self.network = reading.network;
        self.others = reading.marked;
        let mut lost = Vec::new();
        for (address, spot) in self.placed.clone() {
            match self.others.remove(&address) {
                None => lost.push(address),
                Some(marked) if marked.ahead => {
                    requests::delete(&self.handle, address, spot).await?;
                    requests::insert(&self.handle, address, spot).await?;
                    self.network.first_on_link.remove(&address);
                }
                Some(_) => {}
            }
        }
        self.placed.retain(|address, _| !lost.contains(address));
        for (&address, marked) in &self.others {
            let link = marked.spot.device;
            let attach = if link == LOOPBACK { Attach::Loopback } else { Attach::Link };
            self.network.found.insert(
                address,
                Found {
                    placement: Placement { address, link, attach },
                    remaining: marked.remaining,
                },
            );
        }
        Ok(lost)
    }

    pub fn is_placed(&self, address: Address) -> bool {
        self.placed.contains_key(&address)
    }

    /// The addresses that any Holdfast process has added.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.placed.keys().chain(self.others.keys()).copied()
    }

    /// Where the kernel has the address, whichever Holdfast process put it there.
    pub fn spot(&self, address: Address) -> Option<Spot> {
        self.placed.get(&address).copied().or(self.others.get(&address).map(|marked| marked.spot))
    }

    /// Leaves an address to another Holdfast process.
    pub fn disown(&mut self, address: Address) {
        if let Some(spot) = self.placed.remove(&address) {
            self.others.insert(address, Marked { spot, remaining: ADDRESS_LIFETIME, ahead: false });
        }
    }

    fn wanted_spot(&self, placement: Placement, audience: Audience) -> Spot {
        let has_ipv6 = self.network.foreign.iter().any(|ip| ip.is_ipv6() && !ip.is_loopback());
        let node = Surroundings {
            has_cilium: self.network.has_cilium,
            would_adopt_ipv6: self.is_talos || !has_ipv6,
        };
        let form = Form::choose(placement.address, placement.attach, audience, node);
        let form = if form == Form::HostScope && self.has_anchor { Form::Secondary } else { form };
        Spot { device: placement.device(), form }
    }

    /// Renews the anchor, or leaves it to lapse. Addresses change their form when they are renewed.
    pub async fn keep_anchor(&mut self, is_wanted: bool) -> anyhow::Result<()> {
        self.has_anchor = false;
        if is_wanted {
            anchor::keep(&self.handle).await?;
            self.has_anchor = true;
        }
        Ok(())
    }

    pub async fn forget_cached_routes(&self, address: Address) -> anyhow::Result<()> {
        requests::forget_cached_routes(&self.handle, address).await
    }

    /// Whether [`Self::add`] would do nothing but renew the address.
    pub fn is_renewal(&self, placement: Placement, audience: Audience) -> bool {
        self.placed.get(&placement.address) == Some(&self.wanted_spot(placement, audience))
    }

    /// Renews addresses that this process has added. Returns whether that has succeeded for all.
    pub async fn renew(&mut self, addresses: &[Address]) -> bool {
        for batch in addresses.chunks(renewals::BATCH) {
            let request = |address: &Address| {
                requests::insertion(&self.handle, *address, *self.placed.get(address)?).ok()
            };
            let requests: Option<_> = batch.iter().map(request).collect();
            if !requests.is_some_and(|requests| self.renewals.send(requests)) {
                return false;
            }
            // The listener reads the batch's events meanwhile.
            tokio::task::yield_now().await;
        }
        true
    }

    /// Adds the address or renews it. If the kernel has it elsewhere or in another form, it is
    /// moved without a gap.
    pub async fn add(&mut self, placement: Placement, audience: Audience) -> anyhow::Result<()> {
        let address = placement.address;
        let wanted = self.wanted_spot(placement, audience);
        match self.spot(address) {
            Some(present) if present != wanted => {
                requests::relocate(&self.handle, address, present, wanted).await?
            }
            _ => requests::insert(&self.handle, address, wanted).await?,
        }
        self.others.remove(&address);
        self.placed.insert(address, wanted);
        Ok(())
    }

    /// Removes the address, unless it has been moved to another device since.
    pub async fn remove(&mut self, placement: Placement) -> anyhow::Result<()> {
        let address = placement.address;
        let device = placement.device();
        let Some(spot) = self.spot(address).filter(|spot| spot.device == device) else {
            // The last reading may have been too early to see it.
            return requests::delete(&self.handle, address, Spot { device, form: Form::Global })
                .await;
        };
        self.others.remove(&address);
        self.placed.remove(&address);
        requests::delete(&self.handle, address, spot).await
    }

    pub async fn delete(&self, address: Address, spot: Spot) -> anyhow::Result<()> {
        requests::delete(&self.handle, address, spot).await
    }
}
