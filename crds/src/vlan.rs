//! A VLAN whose link the agents make.

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Link, is_default};

/// The name of such a link is this, followed by the VLAN's id.
pub const LINK_PREFIX: &str = "holdfast.";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Vlan {
    /// The VLAN's id.
    #[schemars(range(min = 1, max = 4094))]
    pub id: u16,
    /// The link that carries it. Default: the link of the default route.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 127))]
    pub parent: Option<String>,
    /// The VLAN's subnets. The node gets a route to each, so that it replies to their hosts
    /// directly. At most 8.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 8), inner(length(max = 64)))]
    pub subnets: Vec<String>,
}

impl Vlan {
    pub fn link_name(&self) -> String {
        format!("{LINK_PREFIX}{}", self.id)
    }

    pub fn parent_among<'a>(&self, links: impl IntoIterator<Item = &'a Link>) -> Option<&'a Link> {
        let mut links = links.into_iter().filter(|link| !link.name.starts_with(LINK_PREFIX));
        match &self.parent {
            Some(parent) => links.find(|link| link.names().any(|name| name == parent)),
            None => Link::of_default_route(links),
        }
    }

    /// Each subnet, or its text if that cannot be read.
    pub fn read_subnets(&self) -> impl Iterator<Item = Result<IpNet, &String>> {
        self.subnets.iter().map(|text| {
            let subnet = text.trim().parse::<IpNet>().ok().filter(|subnet| subnet.prefix_len() > 0);
            subnet.map(|subnet| subnet.trunc()).ok_or(text)
        })
    }
}
