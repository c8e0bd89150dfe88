//! The routes into the tunnel, and the routing rules that lead marked packets to them.
//!
//! Each way has a table with one default route. Its next hop is a made-up neighbour, which gives
//! the frames their destination MAC. One more table has the routes for replies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use futures::TryStreamExt;
use holdfast_crds::egress::TUNNEL_LINK;
use holdfast_crds::{Address, Family, Mac};
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::NeighbourState;
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteHeader, RouteIp6Tunnel, RouteIp6TunnelFlags, RouteIpTunnel,
    RouteIpTunnelFlags, RouteLwEnCapType, RouteLwTunnelEncap, RouteMessage,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use rtnetlink::{Handle, IpVersion, RouteMessageBuilder};

use super::policy_routes::{
    FIRST_TUNNEL_TABLE, LAST_TUNNEL_PRIORITY, PROTOCOL, is_ours, tunnel_table,
};
use super::reading::destination;
use super::requests::within_deadline;
use crate::model::egress::{
    EgressRules, MARK_BIT, MARK_MASK, REPLY_MAC, Remote, mac_of, reply_hop,
};

// The priorities come before those of every CNI and VPN. The first rule skips to the last.
const UNMARKED: u32 = 5;
const FROM_TUNNEL: u32 = 6;
const MARKED: u32 = 7;
const END: u32 = LAST_TUNNEL_PRIORITY;

fn family_of(family: AddressFamily) -> Family {
    if family == AddressFamily::Inet { Family::IPv4 } else { Family::IPv6 }
}

fn everything(family: Family) -> IpNet {
    IpNet::new_assert(Address::from_number(family, 0).0, 0)
}

/// One routing rule. They are in the order in which they can be added.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Selector {
    End,
    /// Other packets then need not meet the rules of all ways.
    Unmarked,
    /// With `src_valid_mark`, the reverse path of a marked packet is looked up as if it came from
    /// the tunnel, and must be the ordinary one. A VPN's rules might take the mark for theirs.
    FromTunnel,
    Table(u32),
}

impl Selector {
    fn of(rule: &RuleMessage) -> Option<Self> {
        let has = |priority| rule.attributes.contains(&RuleAttribute::Priority(priority));
        let fixed = [(END, Self::End), (UNMARKED, Self::Unmarked), (FROM_TUNNEL, Self::FromTunnel)];
        let table = rule.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::Table(table @ FIRST_TUNNEL_TABLE..) => Some(Self::Table(*table)),
            _ => None,
        });
        table.or(fixed.into_iter().find(|(priority, _)| has(*priority)).map(|(_, rule)| rule))
    }

    fn message(self, family: Family) -> RuleMessage {
        use RuleAttribute::{FwMark, FwMask, Goto, Iifname, Priority, Protocol, Table};
        let mut rule = RuleMessage::default();
        rule.header.family =
            if family == Family::IPv4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        (rule.header.action, rule.attributes) = match self {
            Self::End => (RuleAction::Nop, vec![Priority(END)]),
            Self::Unmarked => {
                rule.header.flags = RuleFlags::Invert;
                (
                    RuleAction::Goto,
                    vec![Priority(UNMARKED), FwMark(MARK_BIT), FwMask(MARK_BIT), Goto(END)],
                )
            }
            Self::FromTunnel => {
                let main = Table(RouteHeader::RT_TABLE_MAIN.into());
                (
                    RuleAction::ToTable,
                    vec![Priority(FROM_TUNNEL), Iifname(TUNNEL_LINK.into()), main],
                )
            }
            Self::Table(table) => {
                let mark = MARK_BIT | (table - FIRST_TUNNEL_TABLE);
                (
                    RuleAction::ToTable,
                    vec![Priority(MARKED), FwMark(mark), FwMask(MARK_MASK), Table(table)],
                )
            }
        };
        rule.attributes.push(Protocol(PROTOCOL));
        rule
    }
}

/// A route's table and destination.
type Place = (u32, IpNet);

#[derive(Clone, Copy, PartialEq)]
struct Target {
    hop: IpAddr,
    mac: Mac,
    /// Absent for a route that only a reverse-path check uses.
    remote: Option<Remote>,
    /// This node's end of the tunnel.
    local: IpAddr,
}

fn wanted_routes(rules: &EgressRules) -> BTreeMap<Place, Target> {
    let cluster = &rules.layout.cluster;
    let mut routes = BTreeMap::new();
    let Some(local) = cluster.tunnel.as_ref().map(|tunnel| tunnel.address.0) else { return routes };
    for (way, remote) in &rules.remotes {
        let target =
            Target { hop: way.next_hop(), mac: mac_of(way.address), remote: Some(*remote), local };
        routes.insert((FIRST_TUNNEL_TABLE + way.number, everything(way.address.family())), target);
    }
    for family in Family::ALL.into_iter().filter(|family| rules.uses(*family)) {
        let reply = |remote| Target { hop: reply_hop(family), mac: REPLY_MAC, remote, local };
        for (source, remote) in
            cluster.senders.iter().filter(|(source, _)| Family::of(**source) == family)
        {
            routes.insert((FIRST_TUNNEL_TABLE, IpNet::from(*source)), reply(Some(*remote)));
        }
        if family == Family::IPv6 {
            routes.insert((FIRST_TUNNEL_TABLE, everything(family)), reply(None));
        }
    }
    routes
}

fn wanted_rules<'a>(places: impl Iterator<Item = &'a Place>) -> BTreeSet<(Family, Selector)> {
    let of_place = |(table, to): &Place| {
        [Selector::End, Selector::Unmarked, Selector::FromTunnel, Selector::Table(*table)]
            .map(|selector| (Family::of(to.addr()), selector))
    };
    places.flat_map(of_place).collect()
}

fn encapsulation(Remote { address, key }: Remote, local: IpAddr) -> [RouteAttribute; 2] {
    let (kind, fields) = match address {
        IpAddr::V4(address) => {
            use RouteIpTunnel::{Destination, Flags, Id, Source};
            let flags = RouteIpTunnelFlags::Key | RouteIpTunnelFlags::Checksum;
            let mut fields = vec![Id(key.into()), Destination(address), Flags(flags)];
            if let IpAddr::V4(local) = local {
                fields.push(Source(local));
            }
            (RouteLwEnCapType::Ip, fields.into_iter().map(RouteLwTunnelEncap::Ip).collect())
        }
        IpAddr::V6(address) => {
            use RouteIp6Tunnel::{Destination, Flags, Id, Source};
            let flags = RouteIp6TunnelFlags::Key | RouteIp6TunnelFlags::Checksum;
            let mut fields = vec![Id(key.into()), Destination(address), Flags(flags)];
            if let IpAddr::V6(local) = local {
                fields.push(Source(local));
            }
            (RouteLwEnCapType::Ip6, fields.into_iter().map(RouteLwTunnelEncap::Ip6).collect())
        }
    };
    [RouteAttribute::EncapType(kind), RouteAttribute::Encap(fields)]
}

fn route_at((table, to): Place) -> anyhow::Result<RouteMessageBuilder<IpAddr>> {
    let route =
        RouteMessageBuilder::<IpAddr>::new().destination_prefix(to.addr(), to.prefix_len())?;
    Ok(route.table_id(table).protocol(PROTOCOL))
}

/// What the kernel has.
#[derive(Default)]
pub struct Routes {
    is_read: bool,
    /// A route that was found, and not written, has no known target.
    routes: BTreeMap<Place, Option<Target>>,
    rules: BTreeSet<(Family, Selector)>,
    /// The neighbours that this process has made, and their link.
    hops: BTreeMap<IpAddr, (u32, Mac)>,
}

impl Routes {
    /// Someone may have removed a route or a rule.
    pub fn read_again(&mut self) {
        self.is_read = false;
    }

    async fn read(&mut self, handle: &Handle) -> anyhow::Result<()> {
        if self.is_read {
            return Ok(());
        }
        let routes = handle.route().get(RouteMessage::default()).execute();
        let ours = routes.try_filter(|route| std::future::ready(tunnel_table(route).is_some()));
        let mut found = BTreeMap::new();
        for route in within_deadline(ours.try_collect::<Vec<_>>()).await? {
            let to =
                destination(&route).unwrap_or(everything(family_of(route.header.address_family)));
            if let Some(table) = tunnel_table(&route) {
                found.insert((table, to), self.routes.remove(&(table, to)).flatten());
            }
        }
        // A link that goes down loses its neighbours together with its routes.
        for lost in std::mem::replace(&mut self.routes, found).into_values().flatten() {
            self.hops.remove(&lost.hop);
        }
        self.rules.clear();
        for version in [IpVersion::V4, IpVersion::V6] {
            // A kernel with no IPv6 has no such rules.
            let rules =
                within_deadline(handle.rule().get(version).execute().try_collect::<Vec<_>>());
            for rule in rules.await.unwrap_or_default().into_iter().filter(is_ours) {
                self.rules
                    .extend(Selector::of(&rule).map(|it| (family_of(rule.header.family), it)));
            }
        }
        self.is_read = true;
        Ok(())
    }

    /// One route that fails does not hold up the others.
    pub async fn add(
        &mut self,
        handle: &Handle,
        link: u32,
        rules: &EgressRules,
    ) -> anyhow::Result<()> {
        self.read(handle).await?;
        let wanted = wanted_routes(rules);
        let mut result = Ok(());
        for (&place, &target) in &wanted {
            if self.routes.get(&place) != Some(&Some(target)) {
                result = result.and(self.add_route(handle, link, place, target).await);
            }
        }
        for (family, selector) in &wanted_rules(wanted.keys()) - &self.rules {
            let mut request = handle.rule().add();
            *request.message_mut() = selector.message(family);
            within_deadline(request.execute()).await?;
            self.rules.insert((family, selector));
        }
        result
    }

    async fn add_route(
        &mut self,
        handle: &Handle,
        link: u32,
        place: Place,
        target: Target,
    ) -> anyhow::Result<()> {
        if self.hops.get(&target.hop) != Some(&(link, target.mac)) {
            let neighbour =
                handle.neighbours().add(link, target.hop).link_layer_address(&target.mac.0);
            within_deadline(neighbour.state(NeighbourState::Permanent).replace().execute()).await?;
            self.hops.insert(target.hop, (link, target.mac));
        }
        let mut route =
            route_at(place)?.gateway(target.hop)?.output_interface(link).onlink().build();
        route
            .attributes
            .extend(target.remote.into_iter().flat_map(|it| encapsulation(it, target.local)));
        within_deadline(handle.route().add(route).replace().execute()).await?;
        self.routes.insert(place, Some(target));
        Ok(())
    }

    pub async fn remove_unused(
        &mut self,
        handle: &Handle,
        rules: &EgressRules,
    ) -> anyhow::Result<()> {
        self.read(handle).await?;
        let wanted = if rules.is_in_use() { wanted_routes(rules) } else { BTreeMap::new() };
        for (family, selector) in (&self.rules - &wanted_rules(wanted.keys())).into_iter().rev() {
            within_deadline(handle.rule().del(selector.message(family)).execute()).await?;
            self.rules.remove(&(family, selector));
        }
        let unused: Vec<_> =
            self.routes.extract_if(.., |place, _| !wanted.contains_key(place)).collect();
        for (place, _) in unused {
            within_deadline(handle.route().del(route_at(place)?.build()).execute()).await?;
        }
        let used: BTreeSet<_> = wanted.values().map(|target| target.hop).collect();
        let unused: Vec<_> = self.hops.extract_if(.., |hop, _| !used.contains(hop)).collect();
        for (hop, (link, _)) in unused {
            let neighbour = handle.neighbours().add(link, hop).message_mut().clone();
            within_deadline(handle.neighbours().del(neighbour).execute()).await?;
        }
        Ok(())
    }
}
