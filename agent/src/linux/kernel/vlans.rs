//! The links of the VLANs that pools name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, bail};
use futures::TryStreamExt;
use holdfast_crds::vlan::{LINK_PREFIX, Vlan};
use ipnet::IpNet;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkVlan, RouteMessageBuilder};

use super::form::MARK;
use super::reading::destination;
use super::requests::within_deadline;
use crate::model::network::{LinkId, Network};

/// Told apart from the gateways' routes, which have [`MARK`].
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(MARK + 1);
/// A route that the node has for the subnet already comes first.
const METRIC: u32 = 4096;

fn own_name(link: &LinkMessage) -> Option<&String> {
    let is_vlan = |attribute: &LinkAttribute| matches!(attribute, LinkAttribute::LinkInfo(infos) if infos.contains(&LinkInfo::Kind(InfoKind::Vlan)));
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::IfName(name)
            if name.starts_with(LINK_PREFIX) && link.attributes.iter().any(is_vlan) =>
        {
            Some(name)
        }
        _ => None,
    })
}

/// Makes the kernel have exactly these. It changes nothing that is right already. Returns the
/// errors by the links' names.
pub async fn apply(
    handle: &Handle,
    wanted: &[Vlan],
    network: &Network,
) -> anyhow::Result<BTreeMap<String, String>> {
    let parent = |vlan: &Vlan| network.id_of(vlan.parent_among(network.links.values())?);
    let mut present = BTreeMap::new();
    for link in within_deadline(handle.link().get().execute().try_collect::<Vec<_>>()).await? {
        let Some(name) = own_name(&link) else { continue };
        // A default route may be gone for a moment.
        let is_right = |vlan: &Vlan| {
            vlan.link_name() == *name
                && parent(vlan).is_none_or(|id| link.attributes.contains(&LinkAttribute::Link(id)))
        };
        if wanted.iter().any(is_right) {
            present.insert(name.clone(), link.header);
        } else {
            within_deadline(handle.link().del(link.header.index).execute()).await?;
        }
    }
    let mut errors = BTreeMap::new();
    for vlan in wanted {
        let name = vlan.link_name();
        let result = async {
            let header = match present.remove(&name) {
                Some(header) => header,
                None => create(handle, vlan, parent(vlan)).await?.header,
            };
            if !header.flags.contains(LinkFlags::Up) {
                let up = LinkUnspec::new_with_index(header.index).up().build();
                within_deadline(handle.link().set(up).execute())
                    .await
                    .context("its parent must be up")?;
            }
            route_subnets(handle, header.index, vlan.read_subnets().flatten().collect()).await
        };
        if let Err(error) = result.await {
            errors.insert(name, format!("{error:#}"));
        }
    }
    Ok(errors)
}

async fn create(
    handle: &Handle,
    vlan: &Vlan,
    parent: Option<LinkId>,
) -> anyhow::Result<LinkMessage> {
    let name = vlan.link_name();
    let parent = parent.context("the node has no such parent: correct the pool's vlan.parent")?;
    match within_deadline(
        handle.link().add(LinkVlan::new(&name, parent, vlan.id).build()).execute(),
    )
    .await
    {
        Ok(()) => {}
        Err(error) => match error.downcast_ref() {
            Some(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -libc::EEXIST => {
                bail!(
                    "the node has a link for that VLAN already: name it in the pool's interface, and leave vlan out"
                )
            }
            _ => bail!("the kernel refuses it ({error}): run `modprobe 8021q`"),
        },
    }
    within_deadline(handle.link().get().match_name(name).execute().try_next())
        .await?
        .context("it has gone again")
}

async fn route_subnets(
    handle: &Handle,
    link: LinkId,
    mut missing: BTreeSet<IpNet>,
) -> anyhow::Result<()> {
    let is_ours = |route: &RouteMessage| {
        std::future::ready(
            route.header.protocol == PROTOCOL
                && route.attributes.contains(&RouteAttribute::Oif(link)),
        )
    };
    let routes = handle.route().get(RouteMessage::default()).execute().try_filter(is_ours);
    for route in within_deadline(routes.try_collect::<Vec<_>>()).await? {
        if !destination(&route).is_some_and(|subnet| missing.remove(&subnet)) {
            within_deadline(handle.route().del(route).execute()).await?;
        }
    }
    for subnet in missing {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(subnet.addr(), subnet.prefix_len())?;
        let route = route
            .output_interface(link)
            .scope(RouteScope::Link)
            .priority(METRIC)
            .protocol(PROTOCOL)
            .build();
        let added = within_deadline(handle.route().add(route).execute()).await;
        added.with_context(|| format!("the kernel refuses the route to {subnet}"))?;
    }
    Ok(())
}
