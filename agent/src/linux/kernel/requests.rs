//! The netlink requests that add and delete one address.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use holdfast_crds::Address;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressMessage, AddressProtocol, AddressScope, CacheInfo,
};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType};
use rtnetlink::{Handle, RouteMessageBuilder};

use super::form::{ANCHOR_PEER, Form, MARK, Spot};
use crate::model::network::LOOPBACK;

const DEADLINE: Duration = Duration::from_secs(5);

pub async fn within_deadline<T>(
    request: impl Future<Output = Result<T, rtnetlink::Error>>,
) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(DEADLINE, request).await.context("the kernel does not answer")??)
}

const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

/// Identifies the address on a device.
fn address_message(handle: &Handle, address: Address, spot: Spot) -> AddressMessage {
    let mut request = handle.address().add(spot.device, address.0, address.family().bits());
    let mut message = request.message_mut().clone();
    message.attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
    if spot.form == Form::Secondary {
        set_peer(&mut message, address, ANCHOR_PEER);
    }
    message
}

fn set_peer(message: &mut AddressMessage, address: Address, peer: Ipv4Addr) {
    message.attributes =
        vec![AddressAttribute::Local(address.0), AddressAttribute::Address(peer.into())];
}

fn local_route(address: Address) -> anyhow::Result<RouteMessage> {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(address.0, address.family().bits())?;
    let route = route.output_interface(LOOPBACK).kind(RouteType::Local).table_id(LOCAL_TABLE);
    Ok(route.protocol(RouteProtocol::Other(MARK)).build())
}

/// The request that adds the address, or renews it.
pub fn insertion(
    handle: &Handle,
    address: Address,
    spot: Spot,
) -> anyhow::Result<NetlinkMessage<Message>> {
    if spot.form != Form::LocalRoute {
        return Ok(address_insertion(address_message(handle, address, spot), spot.form));
    }
    let mut route = local_route(address)?;
    route.attributes.push(RouteAttribute::Expires(ADDRESS_LIFETIME.as_secs() as u32));
    Ok(create_or_replace(Message::NewRoute(route)))
}

fn create_or_replace(message: Message) -> NetlinkMessage<Message> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_CREATE | NLM_F_REPLACE;
    request
}

pub(super) async fn execute(
    handle: &Handle,
    mut request: NetlinkMessage<Message>,
) -> anyhow::Result<()> {
    request.header.flags |= NLM_F_ACK;
    within_deadline(async {
        match handle.clone().request(request)?.next().await.map(|reply| reply.payload) {
            Some(NetlinkPayload::Error(error)) if error.code.is_some() => {
                Err(rtnetlink::Error::NetlinkError(error))
            }
            _ => Ok(()),
        }
    })
    .await
}

/// Adds the address, or renews it.
pub async fn insert(handle: &Handle, address: Address, spot: Spot) -> anyhow::Result<()> {
    execute(handle, insertion(handle, address, spot)?).await
}

fn address_insertion(mut message: AddressMessage, form: Form) -> NetlinkMessage<Message> {
    message.header.scope = match form {
        Form::HostScope | Form::Secondary => AddressScope::Host,
        Form::NoScope => AddressScope::Nowhere,
        Form::Global | Form::LocalRoute => AddressScope::Universe,
    };
    message.attributes.push(AddressAttribute::Protocol(AddressProtocol::Other(MARK)));
    expiring(message, ADDRESS_LIFETIME)
}

/// The request that adds or renews an address for this long.
pub(super) fn expiring(mut message: AddressMessage, lifetime: Duration) -> NetlinkMessage<Message> {
    let mut times = CacheInfo::default();
    times.ifa_valid = lifetime.as_secs() as u32;
    let flags = if message.header.family == AddressFamily::Inet {
        times.ifa_preferred = times.ifa_valid;
        AddressFlags::Noprefixroute
    } else {
        // With no preferred lifetime it is never chosen as a source. The probe has done the work of
        // DAD.
        AddressFlags::Noprefixroute | AddressFlags::Nodad
    };
    message.attributes.extend([AddressAttribute::CacheInfo(times), AddressAttribute::Flags(flags)]);
    create_or_replace(Message::NewAddress(message))
}

/// Has IPv6 sockets that are connected to the address look their routes up again. Linux does not do
/// so when the address becomes local, but it does after any change on the way to its route.
pub async fn forget_cached_routes(handle: &Handle, address: Address) -> anyhow::Result<()> {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(address.0, address.family().bits())?;
    let mut route = route.kind(RouteType::Throw).protocol(RouteProtocol::Other(MARK)).build();
    route.attributes.push(RouteAttribute::Expires(1));
    execute(handle, create_or_replace(Message::NewRoute(route.clone()))).await?;
    unless_absent(handle.route().del(route).execute()).await
}

/// Succeeds if the address is not there.
pub async fn delete(handle: &Handle, address: Address, spot: Spot) -> anyhow::Result<()> {
    if spot.form == Form::LocalRoute {
        unless_absent(handle.route().del(local_route(address)?).execute()).await
    } else {
        unless_absent(handle.address().del(address_message(handle, address, spot)).execute()).await
    }
}

pub(super) async fn unless_absent(
    deletion: impl Future<Output = Result<(), rtnetlink::Error>>,
) -> anyhow::Result<()> {
    const ABSENT: [i32; 4] = [libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENXIO, libc::ESRCH];
    within_deadline(async {
        match deletion.await {
            Err(rtnetlink::Error::NetlinkError(error)) if ABSENT.contains(&-error.raw_code()) => {
                Ok(())
            }
            other => other,
        }
    })
    .await
}

/// Gives an address another device or form. The kernel accepts packets for it throughout.
pub async fn relocate(
    handle: &Handle,
    address: Address,
    from: Spot,
    to: Spot,
) -> anyhow::Result<()> {
    if from.device != to.device || address.0.is_ipv6() {
        insert(handle, address, to).await?;
        return delete(handle, address, from).await;
    }
    // The scope of an IPv4 address cannot be changed, and a device takes the same address twice
    // only with different peers. So a copy with a peer covers the moment between deleting the
    // address and adding it again.
    let mut copy = address_message(handle, address, to);
    set_peer(&mut copy, address, Ipv4Addr::new(127, 0, 0, 72));
    execute(handle, address_insertion(copy.clone(), to.form)).await?;
    delete(handle, address, from).await?;
    insert(handle, address, to).await?;
    unless_absent(handle.address().del(copy).execute()).await
}
