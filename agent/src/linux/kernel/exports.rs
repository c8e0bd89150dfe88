//! The routes that a routing daemon on the node exports. They must go when the agent dies.
//!
//! An IPv6 route can expire by itself. An IPv4 route cannot, but Linux removes all routes through a
//! link that loses its last IPv4 address. So the routes lead to a link of their own, whose only
//! address has a lifetime. No packet takes them, because no rule names their table.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, bail};
use futures::TryStreamExt;
use holdfast_crds::Address;
use holdfast_crds::pool::RoutingTable;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressScope, CacheInfo};
use rtnetlink::packet_route::link::{LinkFlags, LinkHeader};
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use super::reading::destination;
use super::requests::within_deadline;
use crate::model::network::LinkId;

/// Every kernel that runs pods has veth. Calico and network managers pass over links whose names
/// begin like that.
const LINK: &str = "veth-holdfast";
const OTHER_END: &str = "veth-holdfast-b";
/// It is link-local, so it is never a source. With a prefix of 32 it could pass for a VIP.
const KEEP_ALIVE: (Ipv4Addr, u8) = (Ipv4Addr::new(169, 254, 72, 72), 31);
/// The kernel marks a link as running a moment after it has come up. Waiting for that blocks the
/// agent's main loop, so the wait is short. If it runs out, the next renewal tries again.
const MOST_LOOKS: u32 = 10;
const BETWEEN_LOOKS: Duration = Duration::from_millis(1);

async fn find(handle: &Handle, name: &str) -> Option<LinkHeader> {
    Some(
        within_deadline(handle.link().get().match_name(name).execute().try_next())
            .await
            .ok()??
            .header,
    )
}

/// FRR never exports a route that it has seen before its link was running.
fn is_running(link: &LinkHeader) -> bool {
    link.flags.contains(LinkFlags::Running)
}

/// Makes the kernel have exactly these routes, each with a full lifetime.
pub async fn apply(
    handle: &Handle,
    wanted: &BTreeMap<Address, RoutingTable>,
) -> anyhow::Result<()> {
    let link = match find(handle, LINK).await {
        None if wanted.is_empty() => return Ok(()),
        Some(link) if wanted.is_empty() || is_running(&link) => link.index,
        present => bring_up(handle, present.is_some())
            .await
            .with_context(|| format!("cannot make {LINK}"))?,
    };
    if wanted.keys().any(|address| address.0.is_ipv4()) {
        keep_alive(handle, link).await?;
    }
    let is_ours = |route: &RouteMessage| {
        let is_kernels = route.header.table >= RouteHeader::RT_TABLE_MAIN;
        std::future::ready(!is_kernels && route.attributes.contains(&RouteAttribute::Oif(link)))
    };
    let routes = handle.route().get(RouteMessage::default()).execute().try_filter(is_ours);
    let mut missing = wanted.clone();
    for route in within_deadline(routes.try_collect::<Vec<_>>()).await? {
        let Some(address) = destination(&route).map(|net| Address(net.addr())) else { continue };
        let is_right = |table: &RoutingTable| {
            route.attributes.contains(&RouteAttribute::Table(table.table()))
                && u8::from(route.header.protocol) == table.protocol()
        };
        if !wanted.get(&address).is_some_and(is_right) {
            within_deadline(handle.route().del(route).execute()).await?;
        } else if address.0.is_ipv4() {
            missing.remove(&address);
        }
    }
    if wanted.is_empty() {
        return within_deadline(handle.link().del(link).execute()).await;
    }
    // A family that the kernel lacks must not hold up the other.
    let mut result = Ok(());
    for (address, table) in missing {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(address.0, address.family().bits())?;
        let route =
            route.output_interface(link).table_id(table.table()).protocol(table.protocol().into());
        let mut route = route.scope(RouteScope::Link).build();
        if address.0.is_ipv6() {
            route.attributes.push(RouteAttribute::Expires(ADDRESS_LIFETIME.as_secs() as u32));
        }
        result = result.and(within_deadline(handle.route().add(route).replace().execute()).await);
    }
    result
}

/// Without ARP, the agent does not take the pair for links that can announce addresses.
async fn bring_up(handle: &Handle, exists: bool) -> anyhow::Result<LinkId> {
    if !exists {
        within_deadline(handle.link().add(LinkVeth::new(LINK, OTHER_END).build()).execute())
            .await?;
    }
    for name in [OTHER_END, LINK] {
        let index = find(handle, name).await.with_context(|| format!("{name} is missing"))?.index;
        within_deadline(
            handle.link().set(LinkUnspec::new_with_index(index).arp(false).up().build()).execute(),
        )
        .await?;
    }
    for _ in 0..MOST_LOOKS {
        match find(handle, LINK).await.filter(is_running) {
            Some(link) => return Ok(link.index),
            None => tokio::time::sleep(BETWEEN_LOOKS).await,
        }
    }
    bail!("it is up, but not running: see `ip link show {LINK}`")
}

async fn keep_alive(handle: &Handle, link: LinkId) -> anyhow::Result<()> {
    let mut times = CacheInfo::default();
    times.ifa_valid = ADDRESS_LIFETIME.as_secs() as u32;
    times.ifa_preferred = times.ifa_valid;
    let mut request = handle.address().add(link, KEEP_ALIVE.0.into(), KEEP_ALIVE.1).replace();
    let message = request.message_mut();
    message.header.scope = AddressScope::Link;
    message.attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
    message.attributes.extend([
        AddressAttribute::CacheInfo(times),
        AddressAttribute::Flags(AddressFlags::Noprefixroute),
    ]);
    within_deadline(request.execute()).await
}
