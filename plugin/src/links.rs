//! What `doctor` makes of the agents' reports on their links.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::change::Object;
use holdfast_crds::timing::Span;
use holdfast_crds::{Link, VipAssignment, VipAssignmentSpec, VipNode};

/// Each node that has a smaller MTU than another on the address's link, with the cause and the cure.
pub fn smaller_mtus<'a>(
    spec: &VipAssignmentSpec,
    reports: impl IntoIterator<Item = &'a VipNode>,
) -> Vec<(&'a str, String)> {
    let link = |report: &'a VipNode| {
        let link =
            Link::serving(&report.spec.links, spec.address, spec.settings.interface.as_deref())?;
        Some((link.mtu?, report.name(), &link.name))
    };
    let links: Vec<_> = reports
        .into_iter()
        .filter(|_| spec.settings.announce().is_layer2())
        .filter_map(link)
        .collect();
    let Some(&(largest, other, _)) = links.iter().max() else { return Vec::new() };
    let smaller = links.into_iter().filter(|(mtu, ..)| *mtu < largest);
    smaller
        .map(|(mtu, node, link)| (node, format!("{link} has the MTU {mtu} on {node} and {largest} on {other}, so large packets are lost: give every node, the switch and the router the same MTU")))
        .collect()
}

/// The routers that answer none of the nodes that use them.
pub fn dead_routers(reports: &[&VipNode]) -> Vec<(String, String)> {
    let reach =
        || reports.iter().flat_map(|report| &report.spec.reach).filter(|reach| !reach.isolated);
    let answering: BTreeSet<_> = reach().flat_map(|reach| &reach.answering_routers).collect();
    let silent: BTreeSet<_> = reach().flat_map(|reach| &reach.silent_routers).collect();
    let message = "it answers no node, so clients behind it are not served: bring it back, or correct the nodes' routes and the pools' gateways";
    silent.difference(&answering).map(|router| (router.to_string(), message.into())).collect()
}

/// For each pool, the longest silence on its link beside its timeout.
pub fn silences(assignments: &[VipAssignment], reports: &[&VipNode]) -> Vec<String> {
    let mut by_pool = BTreeMap::new();
    let noted: Vec<_> =
        reports.iter().filter(|report| !report.spec.longest_silences.is_empty()).collect();
    for VipAssignment { spec, .. } in
        assignments.iter().filter(|found| found.spec.settings.announce().is_layer2())
    {
        for report in &noted {
            let link =
                Link::serving(&report.spec.links, spec.address, spec.settings.interface.as_deref());
            for silence in report
                .spec
                .longest_silences
                .iter()
                .filter(|silence| link.is_some_and(|link| link.name == silence.link))
            {
                let found = (
                    silence.length.0,
                    &silence.node,
                    report.name(),
                    spec.settings.failover.timeout.0,
                );
                let longest = by_pool.entry(&spec.pool).or_insert(found);
                *longest = found.max(*longest);
            }
        }
    }
    let time = |time| String::from(Span(time));
    let sentence = |(pool, (length, node, witness, timeout))| {
        let verdict = if length < timeout {
            "That is enough.".into()
        } else {
            format!(
                "Unless {node} really failed, addresses have moved for nothing: mend the link, or set failover.timeout to {}.",
                time(length + length)
            )
        };
        format!(
            "The longest silence of the last day was {}, when {witness} did not hear {node}. Pool {pool} has the timeout {}. {verdict}",
            time(length),
            time(timeout)
        )
    };
    by_pool.into_iter().map(sentence).collect()
}
