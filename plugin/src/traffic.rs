//! Which nodes get an address's traffic, and which are avoided.

use std::collections::BTreeMap;

use holdfast_cluster::change::Object;
use holdfast_crds::connections::Silence;
use holdfast_crds::{Address, VipAssignmentSpec, VipNode};
use serde::Serialize;

use crate::leases::Leases;

/// A node whose pods get no new connections.
#[derive(Serialize)]
pub struct AvoidedRow {
    pub node: String,
    pub cause: Silence,
    /// The nodes that avoid it.
    pub by: Vec<String>,
}

/// How the holder shares a spread Service's new connections.
#[derive(Serialize)]
pub struct SpreadRow {
    pub address: Address,
    pub service: String,
    pub nodes: Vec<ShareRow>,
}

#[derive(Serialize)]
pub struct ShareRow {
    node: String,
    percent: u32,
    /// Why it has no share.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'static str>,
}

/// A dead agent's last report is left out.
pub fn avoided(reports: &[VipNode], leases: Option<&Leases>) -> Vec<AvoidedRow> {
    let mut rows = BTreeMap::new();
    for report in
        reports.iter().filter(|report| leases.is_none_or(|leases| leases.has_agent(report.name())))
    {
        for entry in &report.spec.avoided_nodes {
            let row =
                || AvoidedRow { node: entry.node.clone(), cause: entry.cause, by: Vec::new() };
            rows.entry(&entry.node).or_insert_with(row).by.push(report.name().into());
        }
    }
    rows.into_values().collect()
}

pub fn spread(spec: &VipAssignmentSpec, reports: &[VipNode]) -> Vec<SpreadRow> {
    let holder =
        reports.iter().find(|report| spec.is_holder(report.name())).map(|report| &report.spec);
    let obstacle = |node: &str| {
        let holder = holder?;
        let is_unreached = holder
            .unreached_nodes
            .iter()
            .any(|entry| entry.address == spec.address && entry.node == node);
        let avoided = holder.avoided_nodes.iter().find(|entry| entry.node == node);
        avoided
            .map(|entry| entry.cause.describe())
            .or(is_unreached.then_some("passed packets do not reach it"))
    };
    let mut rows = Vec::new();
    for shares in &spec.settings.spread {
        let usable = shares.nodes.iter().filter(|share| obstacle(&share.node).is_none());
        let total: f64 = usable.map(|share| f64::from(share.weight)).sum();
        let mut nodes = Vec::new();
        for share in &shares.nodes {
            let cause = obstacle(&share.node)
                .or((share.weight == 0).then_some("no ready pod, or no working kube-proxy"));
            let percent =
                if cause.is_some() { 0.0 } else { 100.0 * f64::from(share.weight) / total };
            nodes.push(ShareRow {
                node: share.node.clone(),
                percent: percent.round() as u32,
                cause,
            });
        }
        rows.push(SpreadRow { address: spec.address, service: shares.service.clone(), nodes });
    }
    rows
}

/// Each cause for which nodes cannot avoid a dead node's pods, in one sentence with those nodes.
pub fn limits(reports: &[VipNode]) -> Vec<String> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for report in reports {
        if let Some(cause) = &report.spec.avoidance_error {
            nodes.entry(cause).or_default().push(report.name());
        }
    }
    let sentence = |(cause, nodes): (_, Vec<_>)| {
        format!(
            "On {}, a dead node's pods get connections until Kubernetes gives it up, because {cause}.",
            nodes.join(", ")
        )
    };
    nodes.into_iter().map(sentence).collect()
}

impl SpreadRow {
    pub fn describe(&self) -> String {
        let share = |ShareRow { node, percent, cause }: &ShareRow| match cause {
            Some(cause) => format!("{node} 0% ({cause})"),
            None => format!("{node} {percent}%"),
        };
        Vec::from_iter(self.nodes.iter().map(share)).join(", ")
    }
}
