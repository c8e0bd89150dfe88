//! The addresses of this node and of its pods.

use std::collections::BTreeSet;
use std::net::IpAddr;

use futures::TryStreamExt;
use rangemap::RangeInclusiveSet;
use rtnetlink::Handle;
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};

use super::reading::destination;
use super::requests::within_deadline;
use crate::model::network::LinkId;

#[derive(Default)]
pub struct LocalNetworks(RangeInclusiveSet<u128>);

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().into(),
        IpAddr::V6(ip) => ip.into(),
    }
}

impl LocalNetworks {
    /// Whatever the kernel delivers to the node itself, or routes by a link that is not in `outward`.
    pub async fn read(handle: &Handle, outward: &BTreeSet<LinkId>) -> anyhow::Result<Self> {
        let is_inward =
            |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::Oif(link) if !outward.contains(link));
        let add = |mut networks: Self, route: RouteMessage| {
            let is_to_pods = route.header.table == RouteHeader::RT_TABLE_MAIN
                && route.header.kind == RouteType::Unicast
                && route.attributes.iter().any(is_inward);
            if let Some(net) = destination(&route).filter(|_| is_to_pods || route.header.kind == RouteType::Local) {
                networks.0.insert(number(net.network())..=number(net.broadcast()));
            }
            std::future::ready(Ok(networks))
        };
        within_deadline(handle.route().get(RouteMessage::default()).execute().try_fold(Self::default(), add)).await
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.contains(&number(ip))
    }
}
