//! Reads the addresses of this node and of its pods.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};

use super::reading::destination;
use super::requests::within_deadline;
use crate::model::flow::LocalNetworks;
use crate::model::network::LinkId;

/// Returns whatever the kernel delivers to the node itself, or routes by a link that is not in
/// `outward`.
pub async fn read(handle: &Handle, outward: &BTreeSet<LinkId>) -> anyhow::Result<LocalNetworks> {
    let is_inward = |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::Oif(link) if !outward.contains(link));
    let add = |mut networks: LocalNetworks, route: RouteMessage| {
        let is_to_pods = route.header.table == RouteHeader::RT_TABLE_MAIN
            && route.header.kind == RouteType::Unicast
            && route.attributes.iter().any(is_inward);
        if let Some(net) = destination(&route)
            && (is_to_pods || route.header.kind == RouteType::Local)
        {
            networks.insert(net);
        }
        std::future::ready(Ok(networks))
    };
    within_deadline(
        handle
            .route()
            .get(RouteMessage::default())
            .execute()
            .try_fold(LocalNetworks::default(), add),
    )
    .await
}
