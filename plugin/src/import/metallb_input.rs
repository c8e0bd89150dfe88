//! What MetalLB's resources are read with.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::notes::Notes;
use super::source::{self, Source};

pub const GROUP: &str = "metallb.io";

pub struct Input<'a> {
    pub sources: &'a [Source],
    pub notes: &'a Notes,
    /// The nodes that have a speaker. No other node announces or peers.
    pub speakers: Vec<LabelSelector>,
}

impl<'a> Input<'a> {
    pub fn all(&self, kind: &'a str) -> impl Iterator<Item = &'a Source> + use<'a> {
        source::all(self.sources, GROUP, kind)
    }
}
