//! Routes that are chosen by a packet's mark: through a pool's gateway, or to the holder of an
//! egress address.
//!
//! A reply from a pod gets the VIP as its source only after it is routed, so a rule on the source
//! would miss it. The firewall marks packets instead, and each mark has a table with one default
//! route.

use std::net::IpAddr;

use futures::TryStreamExt;
use holdfast_crds::egress::MOST_TAGS;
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
use crate::model::egress::EgressRule;

/// Bits of the packet mark that kube-proxy and Calico leave alone, and that Cilium reads only
/// beside its own.
pub const MASK: u32 = 0xf0;
/// An outlet's marks have one of the low four bits set, which tells them from a gateway's.
pub const EGRESS_MASK: u32 = 0xff;
const FIRST_TABLE: u32 = 0x4846_0000;
const FIRST_RELAY_TABLE: u32 = FIRST_TABLE + 0x100;
/// Just before the main table's 32766.
const PRIORITY: u32 = 32_700;
const RELAY_PRIORITY: u32 = PRIORITY - 1;
const PROTOCOL: RouteProtocol = RouteProtocol::Other(MARK);

/// The packet mark of the gateway at this place in the list.
pub fn mark(place: usize) -> u32 {
    (place as u32 + 1) << MASK.trailing_zeros()
}

/// The mark of a packet for the holder of the outlet with this tag.
pub fn relay_mark(tag: u8) -> u32 {
    let number = u32::from(tag.saturating_sub(1));
    (number / 15) << 4 | (number % 15 + 1)
}

/// The mark of a packet for the node that drains the outlet with this tag. No route depends on it.
pub fn drain_mark(tag: u8) -> u32 {
    relay_mark(tag.saturating_add(MOST_TAGS))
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

pub fn is_relay(route: &RouteMessage) -> bool {
    let is_relays = |attribute: &RouteAttribute| {
        matches!(attribute, RouteAttribute::Table(FIRST_RELAY_TABLE..))
    };
    route.header.protocol == PROTOCOL && route.attributes.iter().any(is_relays)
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
    replace(handle, gateways.iter().enumerate().map(policy_route).collect(), false, |_| false).await
}

/// Makes the kernel have the routes to the holders of exactly these outlets. It refuses a new route
/// through one of its own addresses, which is what `is_local` tells.
pub async fn set_relays(
    handle: &Handle,
    rules: &[EgressRule],
    is_local: impl Fn(IpAddr) -> bool,
) -> anyhow::Result<()> {
    let policy_route = |egress: &EgressRule| {
        let via = egress.relay.map(|relay| Gateway { link: relay.link, router: relay.next_hop })?;
        let table = FIRST_RELAY_TABLE + u32::from(egress.tag);
        let rules = vec![rule(
            via,
            RELAY_PRIORITY,
            (relay_mark(egress.tag), EGRESS_MASK),
            &[RuleAttribute::Table(table)],
        )];
        Some(PolicyRoute { table, via, rules })
    };
    replace(handle, rules.iter().filter_map(policy_route).collect(), true, is_local).await
}

/// Replaces either all relays or all gateways. What is right already is left in place.
async fn replace(
    handle: &Handle,
    mut policy_routes: Vec<PolicyRoute>,
    are_relays: bool,
    is_local: impl Fn(IpAddr) -> bool,
) -> anyhow::Result<()> {
    let covers = |found: &RuleMessage, wanted: &RuleMessage| {
        found.header.family == wanted.header.family
            && wanted.attributes.iter().all(|attribute| found.attributes.contains(attribute))
    };
    let is_of_kind = |rule: &RuleMessage| {
        is_ours(rule)
            && rule.attributes.contains(&RuleAttribute::Priority(RELAY_PRIORITY)) == are_relays
    };
    let mut missing: Vec<_> =
        policy_routes.iter().flat_map(|policy_route| policy_route.rules.clone()).collect();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel with no IPv6 has no such rules.
        let found: Vec<_> = within_deadline(handle.rule().get(version).execute().try_collect())
            .await
            .unwrap_or_default();
        for rule in found.into_iter().filter(is_of_kind) {
            match missing.iter().position(|wanted| covers(&rule, wanted)) {
                Some(place) => drop(missing.remove(place)),
                None => within_deadline(handle.rule().del(rule).execute()).await?,
            }
        }
    }
    let ours = handle.route().get(RouteMessage::default()).execute().try_filter(|route| {
        std::future::ready(
            route.header.protocol == PROTOCOL
                && route.header.kind != RouteType::Local
                && is_relay(route) == are_relays,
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
    for PolicyRoute { table, via, .. } in
        policy_routes.into_iter().filter(|policy_route| !is_local(policy_route.via.router))
    {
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_outlet_has_marks_of_its_own_which_no_gateway_has() {
        let marks: BTreeSet<_> =
            (1..=MOST_TAGS).flat_map(|tag| [relay_mark(tag), drain_mark(tag)]).collect();
        assert_eq!(marks.len(), 2 * usize::from(MOST_TAGS));
        assert!(marks.iter().all(|mark| mark & !EGRESS_MASK == 0 && mark & !MASK != 0));
    }
}
