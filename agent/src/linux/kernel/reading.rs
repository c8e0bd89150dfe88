//! Reading links, addresses and routes from the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures::TryStreamExt;
use holdfast_crds::egress::TUNNEL_LINK;
use holdfast_crds::report::{LIMIT, is_link_local};
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Address, Family, Link, Mac};
use ipnet::IpNet;
use rtnetlink::Handle;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressProtocol, AddressScope,
};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, Prop,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};

use super::bonds::Bonds;
use super::form::{ANCHOR, ANCHOR_PEER, Form, MARK, Spot};
use super::policy_routes::tunnel_table;
use super::unusable::Candidates;
use crate::linux::sysctl;
use crate::model::network::{LOOPBACK, LinkId, Network};

/// An address that Holdfast added, in this process or another.
#[derive(Clone, Copy, Debug)]
pub struct Marked {
    pub spot: Spot,
    pub remaining: Duration,
    /// It is listed before the node's own address, where kubelet would take it for the node's IP.
    pub ahead: bool,
}

#[derive(Default)]
pub struct Reading {
    pub network: Network,
    pub marked: BTreeMap<Address, Marked>,
}

pub struct KernelAddress {
    pub net: IpNet,
    pub device: u32,
    pub ours: bool,
    form: Form,
    remaining: Duration,
    usable: bool,
}

pub fn read_address(message: &AddressMessage, kernel_marks: bool) -> Option<KernelAddress> {
    let mut ip = None;
    let mut marked = false;
    let mut remaining = Duration::MAX;
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(local) => ip = Some(*local),
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            AddressAttribute::Protocol(protocol) => {
                marked = *protocol == AddressProtocol::Other(MARK)
            }
            AddressAttribute::CacheInfo(times) => {
                remaining = Duration::from_secs(times.ifa_valid.into())
            }
            _ => {}
        }
    }
    let net = IpNet::new(ip.filter(|ip| *ip != ANCHOR)?, message.header.prefix_len).ok()?;
    let is_anchored = message.attributes.contains(&AddressAttribute::Address(ANCHOR_PEER.into()));
    let looks_ours = net.prefix_len() == net.max_prefix_len() && remaining <= ADDRESS_LIFETIME;
    // The flag that makes an IPv4 address secondary makes an IPv6 one temporary.
    let temporary =
        net.addr().is_ipv6() && message.header.flags.contains(AddressHeaderFlags::Secondary);
    let usable = !temporary && !message.header.flags.contains(AddressHeaderFlags::Dadfailed);
    Some(KernelAddress {
        net,
        device: message.header.index,
        ours: if kernel_marks { marked } else { looks_ours },
        form: match message.header.scope {
            AddressScope::Host if is_anchored => Form::Secondary,
            AddressScope::Host => Form::HostScope,
            AddressScope::Nowhere => Form::NoScope,
            _ => Form::Global,
        },
        remaining,
        usable,
    })
}

/// The address that one of Holdfast's local routes stands for, and the time until the route
/// expires.
pub fn read_local_route(message: &RouteMessage) -> Option<(Address, Duration)> {
    /// The kernel gives the time in hundredths of a second, and goes on listing an expired route
    /// with a negative one.
    fn until_expiry(ticks: u32) -> Duration {
        Duration::from_millis(10) * u32::try_from(ticks.cast_signed()).unwrap_or(0)
    }
    if message.header.kind != RouteType::Local
        || message.header.protocol != RouteProtocol::Other(MARK)
    {
        return None;
    }
    let mut address = None;
    let mut remaining = Duration::ZERO;
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) => {
                address = Some(Address((*ip).into()))
            }
            RouteAttribute::CacheInfo(times) => remaining = until_expiry(times.expires),
            _ => {}
        }
    }
    Some((address?, remaining))
}

fn is_named(message: &LinkMessage, wanted: &str) -> bool {
    message
        .attributes
        .iter()
        .any(|attribute| matches!(attribute, LinkAttribute::IfName(name) if name == wanted))
}

/// Cilium's agent makes this link when it first starts, and leaves it when it stops.
pub fn is_ciliums(message: &LinkMessage) -> bool {
    is_named(message, "cilium_host")
}

/// kube-proxy puts every Service's address on this link in IPVS mode.
pub fn is_kube_proxys(message: &LinkMessage) -> bool {
    is_named(message, "kube-ipvs0")
}

/// Whether the link is up, and of a kind that a CNI uses to reach other nodes' pods.
pub fn is_tunnel(message: &LinkMessage) -> bool {
    use InfoKind::{Geneve, GreTun, Ip6Tnl, IpIp, Vxlan, Wireguard};
    let is_of_kind = |info: &LinkInfo| {
        matches!(info, LinkInfo::Kind(Vxlan | Geneve | IpIp | Ip6Tnl | GreTun | Wireguard))
    };
    message.header.flags.contains(LinkFlags::Up)
        && !is_for_egress(message)
        && message
            .attributes
            .iter()
            .any(|attribute| matches!(attribute, LinkAttribute::LinkInfo(infos) if infos.iter().any(is_of_kind)))
}

/// Other programs' WireGuard links, such as KubeSpan's or a VPN's, do not check pods' sources.
fn wireguard_for_pods(message: &LinkMessage) -> Option<String> {
    let names = [
        "flannel-wg",
        "flannel-wg-v6",
        "wireguard.cali",
        "wg-v6.cali",
        "cilium_wg0",
        "kilo0",
        "antrea-wg0",
    ];
    names.into_iter().find(|name| is_tunnel(message) && is_named(message, name)).map(String::from)
}

/// Whether the route leads to another node's pods through one of the tunnels. Calico has a tunnel
/// even where it routes every pod without one.
pub fn is_through(message: &RouteMessage, tunnels: &BTreeSet<LinkId>) -> bool {
    next_hops(message).iter().any(|(link, router)| router.is_some() && tunnels.contains(link))
}

pub fn is_for_egress(message: &LinkMessage) -> bool {
    message.attributes.contains(&LinkAttribute::IfName(TUNNEL_LINK.into()))
}

pub fn carries_arp(message: &LinkMessage) -> bool {
    let header = &message.header;
    header.link_layer_type == LinkLayerType::Ether && !header.flags.contains(LinkFlags::Noarp)
}

/// The link, if it can carry ARP and NDP, and whether it looks like a pod's.
pub fn read_link(message: &LinkMessage) -> Option<(Link, bool)> {
    let flags = message.header.flags;
    if !carries_arp(message) {
        return None;
    }
    let mut link =
        Link { carrier: flags.contains(LinkFlags::Up | LinkFlags::LowerUp), ..Link::default() };
    let mut pods = false;
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name.clone(),
            LinkAttribute::Mtu(mtu) => link.mtu = Some(*mtu),
            LinkAttribute::Address(octets) => link.mac = Mac(octets.as_slice().try_into().ok()?),
            LinkAttribute::PropList(properties) => {
                let name = |property: &Prop| {
                    if let Prop::AltIfName(name) = property { Some(name.clone()) } else { None }
                };
                link.alt_names = properties.iter().filter_map(name).take(LIMIT).collect();
            }
            LinkAttribute::Controller(_) => pods = true,
            LinkAttribute::LinkInfo(infos) => {
                pods |= infos.iter().any(|info| {
                    matches!(
                        info,
                        LinkInfo::Kind(InfoKind::Veth | InfoKind::Netkit | InfoKind::Tun)
                    )
                });
            }
            _ => {}
        }
    }
    Some((link, pods))
}

pub enum Route {
    Router(IpAddr),
    Subnet(IpNet),
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}

/// Absent for a default route.
pub fn destination(message: &RouteMessage) -> Option<IpNet> {
    let to = message.attributes.iter().find_map(|attribute| {
        if let RouteAttribute::Destination(to) = attribute { ip(to) } else { None }
    });
    IpNet::new(to?, message.header.destination_prefix_length).ok()
}

/// Each link that a route leaves by, with its router.
fn next_hops(message: &RouteMessage) -> Vec<(LinkId, Option<IpAddr>)> {
    fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
        attributes.iter().find_map(|attribute| {
            if let RouteAttribute::Gateway(gateway) = attribute { ip(gateway) } else { None }
        })
    }
    let mut hops = Vec::new();
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Oif(link) => hops.push((*link, gateway(&message.attributes))),
            RouteAttribute::MultiPath(paths) => hops
                .extend(paths.iter().map(|path| (path.interface_index, gateway(&path.attributes)))),
            _ => {}
        }
    }
    hops
}

/// What a route says about a link. Routes to single hosts and to other nodes' pods say nothing.
pub fn read_route(message: &RouteMessage) -> Vec<(LinkId, Route)> {
    // The routes into the tunnel for egress lead to no router.
    if message.header.kind != RouteType::Unicast || tunnel_table(message).is_some() {
        return Vec::new();
    }
    let hops = next_hops(message);
    let subnet = destination(message);
    let main = message.header.table == RouteHeader::RT_TABLE_MAIN;
    let meaning = |(link, gateway)| match (subnet, gateway) {
        (None, Some(router)) => Some((link, Route::Router(router))),
        (Some(subnet), None) if main && is_subnet(subnet) => Some((link, Route::Subnet(subnet))),
        _ => None,
    };
    hops.into_iter().filter_map(meaning).collect()
}

/// The family and the metric of a default route in the main table.
fn default_route_rank(message: &RouteMessage) -> Option<(Family, u32)> {
    let header = &message.header;
    let family =
        if header.address_family == AddressFamily::Inet { Family::IPv4 } else { Family::IPv6 };
    let metric = |attribute: &RouteAttribute| {
        if let RouteAttribute::Priority(metric) = attribute { Some(*metric) } else { None }
    };
    (header.table == RouteHeader::RT_TABLE_MAIN && header.destination_prefix_length == 0)
        .then(|| (family, message.attributes.iter().find_map(metric).unwrap_or_default()))
}

fn is_subnet(net: IpNet) -> bool {
    net.prefix_len() < net.max_prefix_len()
        && !is_link_local(net.addr())
        && !net.addr().is_multicast()
}

pub async fn read_network(
    handle: &Handle,
    kernel_marks: bool,
) -> Result<Reading, rtnetlink::Error> {
    let mut reading = Reading::default();
    let mut pods = BTreeSet::new();
    let Network {
        links,
        foreign,
        has_cilium,
        has_ipvs,
        tunnels,
        has_overlay,
        wireguard,
        first_on_link,
        ..
    } = &mut reading.network;
    let mut bonds = Bonds::default();
    let mut candidates = Candidates::default();
    let mut messages = handle.link().get().execute();
    while let Some(message) = messages.try_next().await? {
        *has_cilium |= is_ciliums(&message);
        *has_ipvs |= is_kube_proxys(&message);
        tunnels.extend(is_tunnel(&message).then_some(message.header.index));
        *wireguard = wireguard.take().or_else(|| wireguard_for_pods(&message));
        bonds.read(&message);
        candidates.read(&message, carries_arp(&message));
        if let Some((link, for_pods)) = read_link(&message) {
            links.insert(message.header.index, link);
            pods.extend(for_pods.then_some(message.header.index));
        }
    }
    let mut seen_on_link = BTreeSet::new();
    let mut messages = handle.address().get().execute();
    while let Some(message) = messages.try_next().await? {
        let Some(KernelAddress { net, device, ours, form, remaining, usable }) =
            read_address(&message, kernel_marks)
        else {
            continue;
        };
        let is_first =
            !is_link_local(net.addr()) && seen_on_link.insert((device, net.addr().is_ipv6()));
        if ours {
            let address = Address(net.addr());
            reading
                .marked
                .insert(address, Marked { spot: Spot { device, form }, remaining, ahead: false });
            if is_first && device != LOOPBACK {
                first_on_link.insert(address);
            }
        } else if device == LOOPBACK {
            foreign.insert(net.addr());
        } else if let Some(link) =
            links.get_mut(&device).filter(|link| usable && link.addresses.len() < LIMIT)
        {
            if net.addr().is_ipv4() && !link.addresses.iter().any(|own| own.addr().is_ipv4()) {
                for (address, marked) in &mut reading.marked {
                    marked.ahead |= marked.spot.device == device && address.family() == Family::IPv4
                }
            }
            foreign.insert(net.addr());
            link.addresses.push(net);
            link.subnets.extend(Some(net.trunc()).filter(|net| is_subnet(*net)));
        }
    }
    links.retain(|index, link| {
        !pods.contains(index) || link.addresses.iter().any(|own| !is_link_local(own.addr()))
    });

    let mut default_routes = BTreeMap::<Family, (u32, LinkId)>::new();
    let mut messages = handle.route().get(RouteMessage::default()).execute();
    while let Some(message) = messages.try_next().await? {
        if let Some((address, remaining)) =
            read_local_route(&message).filter(|route| !route.1.is_zero())
        {
            let spot = Spot { device: LOOPBACK, form: Form::LocalRoute };
            reading.marked.insert(address, Marked { spot, remaining, ahead: false });
        }
        *has_overlay |= is_through(&message, tunnels);
        for (index, route) in read_route(&message) {
            if let Some((family, metric)) = default_route_rank(&message)
                && links.contains_key(&index)
            {
                let best = default_routes.entry(family).or_insert((metric, index));
                *best = (metric, index).min(*best);
            }
            match (links.get_mut(&index), route) {
                (Some(link), Route::Router(router)) => link.routers.push(router),
                (Some(link), Route::Subnet(subnet)) => link.subnets.push(subnet),
                (None, _) => {}
            }
        }
    }
    for (index, link) in links.iter_mut() {
        link.default_routes = default_routes
            .iter()
            .filter(|(_, best)| best.1 == *index)
            .map(|best| *best.0)
            .collect();
        link.other_macs = bonds
            .port_macs(*index)
            .into_iter()
            .filter(|mac| *mac != link.mac)
            .take(LIMIT)
            .collect();
        link.ipv6_disabled = sysctl::is_ipv6_disabled(&link.name);
        tidy(&mut link.subnets);
        tidy(&mut link.routers);
    }
    foreign.retain(|ip| !is_link_local(*ip));
    reading.network.unusable_links = candidates.finish(&reading.network.links);
    Ok(reading)
}

fn tidy<T: Ord>(list: &mut Vec<T>) {
    list.sort();
    list.dedup();
    list.truncate(LIMIT);
}
