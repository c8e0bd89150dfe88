//! The result of a drill for one pool and family.

use holdfast_crds::Address;
use serde::Serialize;

use super::diagnosis::Finding;
use crate::output::table;

#[derive(Serialize)]
pub struct Outcome {
    pub pool: String,
    pub address: Address,
    pub nodes: Vec<NodeRow>,
    pub findings: Vec<Finding>,
    /// Whether draining and `spread` can work. There is no answer if that could not be tried.
    pub draining: Option<Support>,
    pub spread: Option<Support>,
    /// What the drill has not tested, and why.
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRow {
    pub node: String,
    /// The node has answered at the address.
    pub served: bool,
    /// The outage in a planned move to the node. The first holder gets the address with no move.
    pub move_millis: Option<u128>,
    /// The outage after the node has fallen silent.
    pub failure_millis: Option<u128>,
    pub taken_over_by: Option<String>,
    /// The size of the largest IP packet that the node has answered.
    pub largest_packet: Option<usize>,
}

#[derive(Serialize)]
pub struct Support {
    pub works: bool,
    pub cause: Option<String>,
}

impl Support {
    pub fn unless(cause: Option<String>) -> Option<Self> {
        Some(Self { works: cause.is_none(), cause })
    }
}

impl Outcome {
    pub fn add(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            eprintln!("found {:?}", finding.reason);
            self.findings.push(finding);
        }
    }

    pub fn text(&self) -> String {
        let millis = |time: Option<u128>| time.map_or("-".into(), |time| format!("{time}ms"));
        let line = |row: &NodeRow| {
            [
                row.node.clone(),
                if row.served { "yes" } else { "no" }.into(),
                millis(row.move_millis),
                millis(row.failure_millis),
                row.taken_over_by.clone().unwrap_or("-".into()),
            ]
        };
        let mut text = format!("Pool {}, with {}\n", self.pool, self.address);
        if !self.nodes.is_empty() {
            text += &table(
                ["NODE", "SERVES", "MOVE OUTAGE", "FAILURE OUTAGE", "TAKEN OVER BY"],
                self.nodes.iter().map(line),
            );
        }
        text.extend(
            self.findings.iter().map(|found| format!("{:?}: {}\n", found.reason, found.message)),
        );
        if self.findings.is_empty() && !self.nodes.is_empty() {
            text += "No problem found.\n";
        }
        for (feature, support) in [("Draining", &self.draining), ("Spread", &self.spread)] {
            text.extend(support.as_ref().map(|support| match &support.cause {
                None => format!("{feature} can work here.\n"),
                Some(cause) => format!("{feature} cannot work here, because {cause}.\n"),
            }));
        }
        text.extend(self.notes.iter().map(|note| format!("{note}\n")));
        text
    }
}
