//! Leasing Services' addresses from a DHCP server.
//!
//! An address has no assignment until it is known. So the operator first asks one agent for a
//! lease, in the status of that agent's VipNode. From then on the lease belongs to the assignment,
//! and its holder renews it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::vlan::Vlan;
use crate::{Address, Family, Mac, is_default};

/// The most requests that one agent has at a time.
pub const MOST_REQUESTS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dhcp {
    /// Send DHCP frames from the Service's own MAC, for switches whose DHCP snooping compares it
    /// with the one inside the message. Default: false, so every frame has the node's MAC.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_mac: Option<bool>,
}

/// Who a Service is to the DHCP server. The identity is the same on every node, and so the lease
/// follows the holder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DhcpClient {
    /// The hardware address inside the messages. With IPv6 it is the DUID's.
    pub mac: Mac,
    /// The IPv4 client identifier, if the lease was taken with one.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253))]
    pub id: Option<String>,
    /// The name for dynamic DNS.
    #[schemars(length(max = 253))]
    pub hostname: String,
    /// Frames come from `mac` too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_mac: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeaseRequest {
    /// The number by which the agent answers.
    pub serial: i64,
    /// Who asks.
    pub client: DhcpClient,
    /// The family of the address.
    pub family: Family,
    /// The link to ask on.
    pub interface: String,
    /// The VLAN that this link is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vlan: Option<Vlan>,
    /// The address that the Service had before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub preferred: Option<Address>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeaseAnswer {
    /// The request's number.
    pub serial: i64,
    /// The address that has been leased.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address: Option<Address>,
    /// Why there is none yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeaseStatus {
    /// Why the holder cannot renew the lease.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<String>,
    /// The address that the server has leased in place of this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replacement: Option<Address>,
}
