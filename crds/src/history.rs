//! An address's last moves, as its assignment's status keeps them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::timing::Span;

/// How many moves a status keeps.
pub const MOST_MOVES: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    /// When the address moved.
    pub time: String,
    /// The node that had it.
    pub from: String,
    /// The node that got it. The field is absent if none did.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to: Option<String>,
    /// Why, as one of Holdfast's reasons.
    pub cause: String,
    /// For how long no node answered for the address, as the new holder saw it. The field is absent
    /// if that node could not tell, as with BGP.
    #[serde(default, skip_serializing_if = "is_default")]
    pub outage: Option<Span>,
    /// The term that the move began.
    #[serde(default)]
    pub term: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Takeover {
    /// The node that took the address.
    pub node: String,
    /// When it did.
    pub time: String,
    /// The time since the last holder had answered, or had let go.
    pub outage: Span,
    /// The last holder had fallen silent. With false, it had let go.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after_silence: bool,
}
