//! Answering the plugin in a drill.

use holdfast_crds::Address;

#[derive(Clone, Debug, PartialEq)]
pub struct Responder {
    pub address: Address,
    /// The drill's `id`.
    pub drill: String,
    /// This node's name.
    pub node: String,
}

/// How far one of the plugin's packets has come.
#[derive(Clone, Debug, PartialEq)]
pub enum Sighting {
    /// It has reached one of the node's links.
    Arrived,
    /// The kernel has accepted it, and it has been answered.
    Delivered,
    Error(String),
}
