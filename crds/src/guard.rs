//! Keeping a pod's `hostPort` from getting the clients that a Service turns away.

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Port, is_default};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Guard {
    /// The Service's port.
    pub port: Port,
    /// Only these networks may connect. Default: all.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Vec<String>>")]
    pub sources: Option<Vec<IpNet>>,
    /// Nobody may connect through these nodes, because the Service has no endpoint for them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub closed_on: Vec<String>,
}
