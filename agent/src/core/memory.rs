//! What lets an agent carry on after a restart while the API is down, and when it is saved.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Link, VipAssignmentSpec};
use serde::{Deserialize, Serialize};

use crate::model::router::Peer;

/// All of it is written each time, so changes are gathered, and for longer when there are many addresses.
const GATHER: Duration = Duration::from_millis(100);
const GATHER_PER_ADDRESS: Duration = Duration::from_micros(500);

/// The content of `plan.json`. Its keys are a released format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// The API servers' own addresses.
    pub servers: Vec<SocketAddr>,
    /// The BGP peers with their passwords, so only root may read the file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Peer>,
    pub plans: Vec<VipAssignmentSpec>,
    /// The other nodes' links.
    #[serde(rename = "fellows")]
    pub peer_nodes: BTreeMap<String, Vec<Link>>,
}

#[derive(Default)]
pub struct SaveSchedule {
    due: Option<Time>,
    /// A save is on its way to the disk.
    pub in_flight: bool,
}

impl SaveSchedule {
    pub fn touch(&mut self, now: Time, addresses: usize) {
        self.due.get_or_insert(now + GATHER + GATHER_PER_ADDRESS * addresses as u32);
    }

    pub fn is_dirty(&self) -> bool {
        self.due.is_some()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.due.filter(|_| !self.in_flight)
    }

    /// Returns whether a save starts now.
    pub fn start(&mut self, now: Time) -> bool {
        let starts = self.poll_timeout().is_some_and(|due| due <= now);
        if starts {
            self.due = None;
            self.in_flight = true;
        }
        starts
    }
}
