//! Routes that send a pool's replies through its gateway.
//!
//! A reply from a pod gets the VIP as its source only after it is routed, so a rule on the source would miss it.
//! The firewall marks replies instead, and each mark has a table with one default route.

use std::net::IpAddr;

use futures::TryStreamExt;
use holdfast_crds::{Address, Family};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, IpVersion, RouteMessageBuilder};

use super::form::MARK;
use super::requests::within_deadline;
use crate::dataplane::Gateway;

/// Bits of the packet mark that kube-proxy and Calico leave alone, and that Cilium reads only beside its own.
pub const MASK: u32 = 0xf0;
const FIRST_TABLE: u32 = 0x4846_0000;
/// Just before the main table's 32766.
const PRIORITY: u32 = 32_700;
const PROTOCOL: RouteProtocol = RouteProtocol::Other(MARK);

/// The packet mark of the gateway at this place in the list.
pub fn mark(place: usize) -> u32 {
    (place as u32 + 1) << MASK.trailing_zeros()
}

fn rules(place: usize, gateway: Gateway) -> [RuleMessage; 2] {
    // Routes to pods and to neighbours still come first. Only the default route is replaced.
    let specific = vec![
        RuleAttribute::Table(RouteHeader::RT_TABLE_MAIN.into()),
        RuleAttribute::SuppressPrefixLen(0),
        RuleAttribute::Priority(PRIORITY),
    ];
    let default = vec![RuleAttribute::Table(FIRST_TABLE + place as u32), RuleAttribute::Priority(PRIORITY + 1)];
    [specific, default].map(|attributes| {
        let mut rule = RuleMessage::default();
        rule.header.family = if gateway.router.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        rule.header.action = RuleAction::ToTable;
        rule.attributes = attributes;
        rule.attributes.extend([
            RuleAttribute::FwMark(mark(place)),
            RuleAttribute::FwMask(MASK),
            RuleAttribute::Protocol(PROTOCOL),
        ]);
        rule
    })
}

pub fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
}

/// Makes the kernel have exactly these gateways. What is right already is left in place.
pub async fn apply(handle: &Handle, gateways: &[Gateway]) -> anyhow::Result<()> {
    let covers = |found: &RuleMessage, wanted: &RuleMessage| {
        found.header.family == wanted.header.family
            && wanted.attributes.iter().all(|attribute| found.attributes.contains(attribute))
    };
    let mut missing: Vec<_> = gateways.iter().enumerate().flat_map(|(place, gateway)| rules(place, *gateway)).collect();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel with no IPv6 has no such rules.
        let found: Vec<_> =
            within_deadline(handle.rule().get(version).execute().try_collect()).await.unwrap_or_default();
        for rule in found.into_iter().filter(is_ours) {
            match missing.iter().position(|wanted| covers(&rule, wanted)) {
                Some(place) => drop(missing.remove(place)),
                None => within_deadline(handle.rule().del(rule).execute()).await?,
            }
        }
    }
    let ours = handle.route().get(RouteMessage::default()).execute().try_filter(|route| {
        std::future::ready(route.header.protocol == PROTOCOL && route.header.kind != RouteType::Local)
    });
    let mut present = Vec::new();
    for route in within_deadline(ours.try_collect::<Vec<_>>()).await? {
        let is_for = |(place, gateway): &(usize, &Gateway)| {
            route.attributes.contains(&RouteAttribute::Table(FIRST_TABLE + *place as u32))
                && gateway.router.is_ipv4() == (route.header.address_family == AddressFamily::Inet)
        };
        match gateways.iter().enumerate().find(is_for) {
            None => within_deadline(handle.route().del(route).execute()).await?,
            Some((place, gateway)) => {
                let hop = [RouteAttribute::Gateway(gateway.router.into()), RouteAttribute::Oif(gateway.link)];
                if hop.iter().all(|attribute| route.attributes.contains(attribute)) {
                    present.push(place);
                }
            }
        }
    }
    // A gateway whose link is down or gone must not hold up the others.
    let mut result = Ok(());
    // Replacing an IPv6 route with its equal is an event too, which would lead here again.
    for (place, gateway) in gateways.iter().enumerate().filter(|(place, _)| !present.contains(place)) {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(Address::from_number(Family::of(gateway.router), 0).0, 0)?
            .gateway(gateway.router)?
            .output_interface(gateway.link)
            .onlink();
        let request = handle.route().add(route.table_id(FIRST_TABLE + place as u32).protocol(PROTOCOL).build());
        result = result.and(within_deadline(request.replace().execute()).await);
    }
    for rule in missing {
        let mut request = handle.rule().add();
        *request.message_mut() = rule;
        within_deadline(request.execute()).await?;
    }
    result
}
