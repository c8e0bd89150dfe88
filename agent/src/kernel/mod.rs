//! The node's addresses, by netlink.

pub mod gateways;
mod survey;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::BoxStream;
use holdfast_crds::Address;
use holdfast_crds::pool::Attach;
use holdfast_crds::report::is_link_local;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressProtocol, CacheInfo};
use rtnetlink::{Handle, MulticastGroup};

pub use self::survey::Marked;
use self::survey::{read_address, read_link, read_route};
pub use crate::ownership::LOOPBACK;
use crate::ownership::{Network, Placement};

/// The protocol number on our addresses, routes and rules.
const MARK: u8 = 0x48;
const DEADLINE: Duration = Duration::from_secs(5);

pub struct Kernel {
    pub handle: Handle,
    events: BoxStream<'static, NetlinkPayload<Message>>,
    /// Linux keeps [`MARK`] on an address from 5.18.
    marks: bool,
    pub network: Network,
    /// What this process has added, and where.
    placed: BTreeMap<Address, u32>,
    /// What another Holdfast process has added, before this one or beside it.
    pub others: BTreeMap<Address, Marked>,
}

fn device(placement: Placement) -> u32 {
    if placement.attach == Attach::Link { placement.link } else { LOOPBACK }
}

async fn within_deadline<T>(request: impl Future<Output = Result<T, rtnetlink::Error>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(DEADLINE, request).await.context("the kernel does not answer")??)
}

impl Kernel {
    pub async fn open() -> anyhow::Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        // Events have their own socket, so that a burst of them cannot drown a reply.
        let (listener, _, events) =
            rtnetlink::new_multicast_connection(&[Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route])?;
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(listener);
        tokio::spawn(connection);
        let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
        let version: Vec<u32> = release.split(['.', '-']).take(2).filter_map(|part| part.parse().ok()).collect();
        let events = events.map(|(message, _)| message.payload).boxed();
        let mut kernel = Self {
            handle,
            events,
            marks: version >= vec![5, 18],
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

    /// Pods come and go all day, and every renewal is an event too.
    fn matters(&self, event: &NetlinkPayload<Message>) -> bool {
        let NetlinkPayload::InnerMessage(message) = event else { return true };
        let known = |index: &u32| self.network.links.contains_key(index);
        match message {
            Message::NewLink(link) | Message::DelLink(link) => {
                known(&link.header.index) || read_link(link).is_some_and(|(_, pods)| !pods)
            }
            Message::NewRoute(route) | Message::DelRoute(route) => {
                read_route(route).iter().any(|(index, _)| known(index))
            }
            Message::NewAddress(event) | Message::DelAddress(event) => {
                read_address(event, self.marks).is_some_and(|found| {
                    let address = Address(found.net.addr());
                    let expected = self.placed.contains_key(&address) || self.others.contains_key(&address);
                    match found.ours {
                        true => expected == matches!(message, Message::DelAddress(_)),
                        false => known(&found.device) || !is_link_local(address.0),
                    }
                })
            }
            _ => false,
        }
    }

    /// Reads everything again. Returns the addresses that the kernel has lost.
    pub async fn refresh(&mut self) -> anyhow::Result<Vec<Address>> {
        let survey =
            within_deadline(survey::survey(&self.handle, self.marks)).await.context("cannot read the node's links")?;
        (self.network, self.others) = (survey.network, survey.marked);
        let mut lost = Vec::new();
        for (address, device) in self.placed.clone() {
            match self.others.remove(&address) {
                None => lost.push(address),
                Some(marked) if marked.ahead => {
                    self.delete(address, device).await?;
                    self.insert(address, device).await?;
                }
                Some(_) => {}
            }
        }
        self.placed.retain(|address, _| !lost.contains(address));
        Ok(lost)
    }

    pub fn is_placed(&self, address: Address) -> bool {
        self.placed.contains_key(&address)
    }

    /// Leaves an address to another Holdfast process.
    pub fn disown(&mut self, address: Address) {
        if let Some(device) = self.placed.remove(&address) {
            self.others.insert(address, Marked { device, remaining: ADDRESS_LIFETIME, ahead: false });
        }
    }

    pub async fn add(&mut self, placement: Placement) -> anyhow::Result<()> {
        self.insert(placement.address, device(placement)).await?;
        self.others.remove(&placement.address);
        self.placed.insert(placement.address, device(placement));
        Ok(())
    }

    pub async fn remove(&mut self, placement: Placement) -> anyhow::Result<()> {
        let (address, device) = (placement.address, device(placement));
        self.others.remove(&address);
        if self.placed.get(&address) == Some(&device) {
            self.placed.remove(&address);
        }
        self.delete(address, device).await
    }

    async fn insert(&self, address: Address, device: u32) -> anyhow::Result<()> {
        let mut request = self.handle.address().add(device, address.0, address.family().bits()).replace();
        let mut times = CacheInfo::default();
        times.ifa_valid = ADDRESS_LIFETIME.as_secs() as u32;
        let flags = match address.0 {
            IpAddr::V4(_) => {
                times.ifa_preferred = times.ifa_valid;
                AddressFlags::Noprefixroute
            }
            // With no preferred lifetime it is never chosen as a source. The probe has done the work of DAD.
            IpAddr::V6(_) => AddressFlags::Noprefixroute | AddressFlags::Nodad,
        };
        let attributes = &mut request.message_mut().attributes;
        attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
        attributes.extend([
            AddressAttribute::CacheInfo(times),
            AddressAttribute::Flags(flags),
            AddressAttribute::Protocol(AddressProtocol::Other(MARK)),
        ]);
        within_deadline(request.execute()).await
    }

    pub async fn delete(&self, address: Address, device: u32) -> anyhow::Result<()> {
        let message = self.handle.address().add(device, address.0, address.family().bits()).message_mut().clone();
        let request = async {
            match self.handle.address().del(message).execute().await {
                Err(rtnetlink::Error::NetlinkError(error))
                    if [libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENXIO].contains(&-error.raw_code()) =>
                {
                    Ok(())
                }
                other => other,
            }
        };
        within_deadline(request).await
    }
}

/// Whether the kernel answers ARP on a link for an address on `lo`. kube-proxy's `strictARP` stops it.
pub fn answers_arp_for_loopback(link: &str) -> bool {
    let is_off = |link: &str, setting: &str| {
        std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{link}/{setting}"))
            .is_ok_and(|value| value.trim() == "0")
    };
    ["all", link].into_iter().all(|link| is_off(link, "arp_ignore") && is_off(link, "arp_filter"))
}
