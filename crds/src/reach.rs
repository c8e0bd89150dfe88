//! Who answers a node on each of its links, and why a link cannot carry addresses.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::{Mac, is_default};

#[apply(
    Vec => #[serde(default, skip_serializing_if = "is_default")],
    bool => #[serde(default, skip_serializing_if = "is_default")],
)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reach {
    /// The link's name.
    pub link: String,
    /// The routers that answer the node's pings, ARP or NDP.
    #[schemars(with = "Vec<String>", length(max = 256))]
    pub answering_routers: Vec<IpAddr>,
    /// The routers that do not.
    #[schemars(with = "Vec<String>", length(max = 256))]
    pub silent_routers: Vec<IpAddr>,
    /// The hardware addresses of the nodes that have stopped answering. A node stays here until it
    /// answers again, even if the two no longer share a plan.
    #[schemars(length(max = 256))]
    pub silent_macs: Vec<Mac>,
    /// No router and no node answers at all.
    pub isolated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnusableLink {
    /// The link's name.
    pub name: String,
    /// The bridge or bond whose port it is. A link that is no port carries no ARP or NDP.
    #[serde(default, skip_serializing_if = "is_default")]
    pub port_of: Option<String>,
}
