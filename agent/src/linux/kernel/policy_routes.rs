//! Routes that are chosen by a packet's mark, and lead through a pool's gateway.
//!
//! A reply from a pod gets the VIP as its source only after it is routed, so a rule on the source
//! would miss it. The firewall marks packets instead, and each mark has a table with one default
//! route.

use std::net::IpAddr;

use futures::TryStreamExt;
use holdfast_crds::{Address, Family};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, IpVersion, RouteMessageBuilder};

use super::form::MARK;
use super::requests::within_deadline;
use crate::dataplane::Gateway;

/// Bits of the packet mark that kube-proxy and Calico leave alone, and that Cilium reads only
/// beside its own.
pub const MASK: u32 = 0xf0;
const FIRST_TABLE: u32 = 0x4846_0000;
/// The table for replies through the tunnel for egress. That of a way is this plus its number.
pub const FIRST_TUNNEL_TABLE: u32 = FIRST_TABLE + 0x1000;
pub const LAST_TUNNEL_PRIORITY: u32 = 8;
/// Just before the main table's 32766.
const PRIORITY: u32 = 32_700;
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(MARK);

/// The packet mark of the gateway at this place in the list.
pub fn mark(place: usize) -> u32 {
    (place as u32 + 1) << MASK.trailing_zeros()
}

/// One table, and the rules that lead to it.
struct PolicyRoute {
    table: u32,
    via: Gateway,
    rules: Vec<RuleMessage>,
}

fn rule(
    via: Gateway,
    priority: u32,
    (mark, mask): (u32, u32),
    attributes: &[RuleAttribute],
) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family =
        if via.router.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    rule.header.action = RuleAction::ToTable;
    rule.attributes = attributes.into();
    rule.attributes.extend([
        RuleAttribute::Priority(priority),
        RuleAttribute::FwMark(mark),
        RuleAttribute::FwMask(mask),
        RuleAttribute::Protocol(PROTOCOL),
    ]);
    rule
}

pub fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
}

/// The route's table, if it is one of those that lead into the tunnel for egress.
pub fn tunnel_table(route: &RouteMessage) -> Option<u32> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Table(table @ FIRST_TUNNEL_TABLE..)
            if route.header.protocol == PROTOCOL =>
        {
            Some(*table)
        }
        _ => None,
    })
}

/// Makes the kernel have exactly these gateways.
pub async fn set_gateways(handle: &Handle, gateways: &[Gateway]) -> anyhow::Result<()> {
    let policy_route = |(place, &via): (usize, &Gateway)| {
        let table = FIRST_TABLE + place as u32;
        let mark = (mark(place), MASK);
        // Routes to pods and to neighbours still come first. Only the default route is replaced.
        let specific = [
            RuleAttribute::Table(RouteHeader::RT_TABLE_MAIN.into()),
            RuleAttribute::SuppressPrefixLen(0),
        ];
        let rules = vec![
            rule(via, PRIORITY, mark, &specific),
            rule(via, PRIORITY + 1, mark, &[RuleAttribute::Table(table)]),
        ];
        PolicyRoute { table, via, rules }
    };
    replace(handle, gateways.iter().enumerate().map(policy_route).collect()).await
}

/// What is right already is left in place.
async fn replace(handle: &Handle, mut policy_routes: Vec<PolicyRoute>) -> anyhow::Result<()> {
    let covers = |found: &RuleMessage, wanted: &RuleMessage| {
        found.header.family == wanted.header.family
            && wanted.attributes.iter().all(|attribute| found.attributes.contains(attribute))
    };
    let is_for_tunnel = |attribute: &RuleAttribute| {
        matches!(attribute, RuleAttribute::Priority(..=LAST_TUNNEL_PRIORITY))
    };
    let is_of_kind =
        |rule: &RuleMessage| is_ours(rule) && !rule.attributes.iter().any(is_for_tunnel);
    let mut missing: Vec<_> =
        policy_routes.iter().flat_map(|policy_route| policy_route.rules.clone()).collect();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel with no IPv6 has no such rules.
        let found: Vec<_> = within_deadline(handle.rule().get(version).execute().try_collect())
            .await
            .unwrap_or_default();
        for rule in found.into_iter().filter(is_of_kind) {
            match missing.iter().position(|wanted| covers(&rule, wanted)) {
                Some(place) => {
                    missing.remove(place);
                }
                None => within_deadline(handle.rule().del(rule).execute()).await?,
            }
        }
    }
    let ours = handle.route().get(RouteMessage::default()).execute().try_filter(|route| {
        std::future::ready(
            route.header.protocol == PROTOCOL
                && route.header.kind != RouteType::Local
                && tunnel_table(route).is_none(),
        )
    });
    for route in within_deadline(ours.try_collect::<Vec<_>>()).await? {
        let is_for = |policy_route: &PolicyRoute| {
            route.attributes.contains(&RouteAttribute::Table(policy_route.table))
                && policy_route.via.router.is_ipv4()
                    == (route.header.address_family == AddressFamily::Inet)
        };
        let Some(place) = policy_routes.iter().position(is_for) else {
            within_deadline(handle.route().del(route).execute()).await?;
            continue;
        };
        // Replacing an IPv6 route with its equal is an event too, which would lead here again.
        let via = policy_routes[place].via;
        if [RouteAttribute::Gateway(via.router.into()), RouteAttribute::Oif(via.link)]
            .iter()
            .all(|hop| route.attributes.contains(hop))
        {
            policy_routes.swap_remove(place);
        }
    }
    // A gateway whose link is down or gone must not hold up the others.
    let mut result = Ok(());
    for PolicyRoute { table, via, .. } in policy_routes {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(Address::from_number(Family::of(via.router), 0).0, 0)?
            .gateway(via.router)?
            .output_interface(via.link)
            .onlink();
        let request = handle.route().add(route.table_id(table).protocol(PROTOCOL).build());
        result = result.and(within_deadline(request.replace().execute()).await);
    }
    for rule in missing {
        let mut request = handle.rule().add();
        *request.message_mut() = rule;
        within_deadline(request.execute()).await?;
    }
    result
}
