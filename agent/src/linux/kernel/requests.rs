//! The netlink requests that add and delete one address.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Context;
use holdfast_crds::Address;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressMessage, AddressProtocol, AddressScope, CacheInfo,
};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType};
use rtnetlink::{Handle, RouteMessageBuilder};

use super::form::{Form, MARK, Spot};
use crate::model::network::LOOPBACK;

const DEADLINE: Duration = Duration::from_secs(5);

pub async fn within_deadline<T>(request: impl Future<Output = Result<T, rtnetlink::Error>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(DEADLINE, request).await.context("the kernel does not answer")??)
}

const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

/// Identifies the address on a device.
fn address_message(handle: &Handle, address: Address, device: u32) -> AddressMessage {
    let mut message = handle.address().add(device, address.0, address.family().bits()).message_mut().clone();
    message.attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
    message
}

fn local_route(address: Address) -> anyhow::Result<RouteMessage> {
    let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(address.0, address.family().bits())?;
    let route = route.output_interface(LOOPBACK).kind(RouteType::Local).table_id(LOCAL_TABLE);
    Ok(route.protocol(RouteProtocol::Other(MARK)).build())
}

/// Adds the address, or renews it.
pub async fn insert(handle: &Handle, address: Address, spot: Spot) -> anyhow::Result<()> {
    if spot.form != Form::LocalRoute {
        return insert_address(handle, address, address_message(handle, address, spot.device), spot.form).await;
    }
    let mut route = local_route(address)?;
    route.attributes.push(RouteAttribute::Expires(ADDRESS_LIFETIME.as_secs() as u32));
    within_deadline(handle.route().add(route).replace().execute()).await
}

async fn insert_address(
    handle: &Handle,
    address: Address,
    mut message: AddressMessage,
    form: Form,
) -> anyhow::Result<()> {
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
    message.header.scope = match form {
        Form::HostScope => AddressScope::Host,
        Form::NoScope => AddressScope::Nowhere,
        Form::Global | Form::LocalRoute => AddressScope::Universe,
    };
    message.attributes.extend([
        AddressAttribute::CacheInfo(times),
        AddressAttribute::Flags(flags),
        AddressAttribute::Protocol(AddressProtocol::Other(MARK)),
    ]);
    let mut request = handle.address().add(message.header.index, address.0, address.family().bits()).replace();
    *request.message_mut() = message;
    within_deadline(request.execute()).await
}

/// Succeeds if the address is not there.
pub async fn delete(handle: &Handle, address: Address, spot: Spot) -> anyhow::Result<()> {
    if spot.form == Form::LocalRoute {
        unless_absent(handle.route().del(local_route(address)?).execute()).await
    } else {
        unless_absent(handle.address().del(address_message(handle, address, spot.device)).execute()).await
    }
}

async fn unless_absent(deletion: impl Future<Output = Result<(), rtnetlink::Error>>) -> anyhow::Result<()> {
    const ABSENT: [i32; 4] = [libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENXIO, libc::ESRCH];
    within_deadline(async {
        match deletion.await {
            Err(rtnetlink::Error::NetlinkError(error)) if ABSENT.contains(&-error.raw_code()) => Ok(()),
            other => other,
        }
    })
    .await
}

/// Gives an address another device or form. The kernel accepts packets for it throughout.
pub async fn relocate(handle: &Handle, address: Address, from: Spot, to: Spot) -> anyhow::Result<()> {
    if from.device != to.device || address.0.is_ipv6() {
        insert(handle, address, to).await?;
        return delete(handle, address, from).await;
    }
    // The scope of an IPv4 address cannot be changed, and a device takes the same address twice only with different
    // peers. So a copy with a peer covers the moment between deleting the address and adding it again.
    let mut copy = address_message(handle, address, to.device);
    copy.attributes =
        vec![AddressAttribute::Local(address.0), AddressAttribute::Address(Ipv4Addr::new(127, 0, 0, 72).into())];
    insert_address(handle, address, copy.clone(), to.form).await?;
    delete(handle, address, from).await?;
    insert(handle, address, to).await?;
    unless_absent(handle.address().del(copy).execute()).await
}
