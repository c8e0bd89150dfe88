//! The tunnel's link. It has no remote end of its own: each route names one.

use std::net::Ipv4Addr;

use anyhow::Context;
use futures::TryStreamExt;
use holdfast_crds::egress::{TUNNEL_LINK, TUNNEL_PORT};
use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use rtnetlink::packet_route::address::AddressScope;
use rtnetlink::packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkFlags, LinkMessage,
};
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec, LinkVxlan};

use super::requests::within_deadline;
use crate::linux::sysctl;
use crate::model::egress::EgressRules;

/// Even the loose reverse-path filter drops everything on a link that has no address.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 72, 70);
const STRICT: u8 = 1;
const LOOSE: u32 = 2;
// From `linux/if_link.h` and `linux/ip.h`. The library cannot set a value to 0.
const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_RP_FILTER: u16 = 8;

#[derive(Clone, Copy, PartialEq)]
pub struct Settings {
    key: u32,
    mtu: u16,
}

impl Settings {
    /// Absent if the node needs no link.
    pub fn of(rules: &EgressRules) -> Option<Self> {
        let cluster = &rules.layout.cluster;
        let key = cluster.tunnel.as_ref()?.key;
        rules.is_in_use().then_some(Self { key, mtu: cluster.mtu })
    }

    /// No route leads back into the tunnel, so a strict filter would drop all that comes out of it.
    pub fn is_in_effect(self) -> bool {
        sysctl::rp_filter(TUNNEL_LINK) != STRICT
    }

    /// The kernel drops frames that have the link's own MAC as their source, and udev would give
    /// the same one to machines that were cloned from one image.
    fn mac(self) -> Vec<u8> {
        [&[2, 0x48], &self.key.to_be_bytes()[..]].concat()
    }
}

async fn find(handle: &Handle) -> anyhow::Result<Option<LinkMessage>> {
    if !sysctl::has_link(TUNNEL_LINK) {
        return Ok(None);
    }
    let mut links = handle.link().get().match_name(TUNNEL_LINK.to_owned()).execute();
    within_deadline(links.try_next()).await
}

async fn set_for_family(handle: &Handle, index: u32, setting: AfSpecUnspec) -> anyhow::Result<()> {
    let setting = LinkAttribute::AfSpecUnspec(vec![setting]);
    let link = LinkUnspec::new_with_index(index).append_extra_attribute(setting);
    within_deadline(handle.link().set(link.build()).execute()).await
}

async fn create(handle: &Handle, settings: Settings) -> anyhow::Result<LinkMessage> {
    let link = LinkMessageBuilder::<LinkVxlan>::new(TUNNEL_LINK)
        .collect_metadata(true)
        .learning(false)
        .port(TUNNEL_PORT)
        .address(settings.mac())
        .arp(false)
        .down();
    within_deadline(handle.link().add(link.build()).execute()).await?;
    let link = find(handle).await?.context("it was removed at once")?;
    let silent = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    // A kernel without IPv6 refuses this, and does not need it.
    let _ = set_for_family(handle, link.header.index, silent).await;
    Ok(link)
}

/// Makes the link if it is missing, and changes only what is wrong with it. Returns its index.
pub async fn keep(handle: &Handle, settings: Settings) -> anyhow::Result<u32> {
    let link = match find(handle).await? {
        Some(link) => link,
        None => create(handle, settings).await?,
    };
    let index = link.header.index;
    // The kernel goes by the higher of the link's filter and that of all links.
    let filter = if sysctl::rp_filter("all") == 0 { 0 } else { LOOSE };
    if u32::from(sysctl::rp_filter(TUNNEL_LINK)) != filter {
        let setting = DefaultNla::new(IPV4_DEVCONF_RP_FILTER, filter.to_ne_bytes().into());
        let mut bytes = vec![0; setting.buffer_len()];
        setting.emit(&mut bytes);
        let settings = AfSpecInet::Other(DefaultNla::new(IFLA_INET_CONF | NLA_F_NESTED, bytes));
        set_for_family(handle, index, AfSpecUnspec::Inet(vec![settings])).await?;
    }
    let mtu = settings.mtu.into();
    if !link.header.flags.contains(LinkFlags::Up)
        || !link.attributes.contains(&LinkAttribute::Mtu(mtu))
    {
        let mut address = handle.address().add(index, OWN_ADDRESS.into(), 32).replace();
        address.message_mut().header.scope = AddressScope::Host;
        within_deadline(address.execute()).await?;
        let up = LinkUnspec::new_with_index(index).mtu(mtu).up().build();
        within_deadline(handle.link().set(up).execute()).await?;
    }
    Ok(index)
}

pub async fn remove(handle: &Handle) -> anyhow::Result<()> {
    let Some(link) = find(handle).await? else { return Ok(()) };
    within_deadline(handle.link().del(link.header.index).execute()).await
}
