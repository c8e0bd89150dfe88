//! Sums up the nodes' BGP sessions with a router in its BgpPeer's status.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_crds::condition::READY;
use holdfast_crds::{Condition, Reason};

use super::context::Context;
use crate::cache::Cache;
use crate::cache::nodes::NodeInfo;
use holdfast_cluster::selector::Matcher;

const MOST_QUOTED: usize = 5;

pub fn reconcile(cache: &Cache, cx: &Context, name: &str) -> Option<Call> {
    let peer = cache.peers.get(name)?;
    let selector = Matcher::with_any(peer.spec.node_selector.as_ref(), &peer.spec.node_selectors);
    let mut selected = 0;
    let mut failures = Vec::new();
    for (node, info) in cache.nodes.registered().filter(|(_, info)| selector.matches(info.labels()))
    {
        selected += 1;
        if let Some(failure) = session_failure(info, name) {
            failures.push(format!("{node}: {failure}"));
        }
    }
    let mut status = peer.status.clone().unwrap_or_default();
    status.established = format!("{}/{selected}", selected - failures.len());
    let condition = if selected == 0 {
        Condition::fails(
            READY,
            &Reason::NoEligibleNode
                .because("nodeSelector is not valid or matches no Node: correct it"),
        )
    } else if failures.is_empty() {
        Condition::holds(READY, Reason::Serving, "every selected node has a session")
    } else {
        failures.truncate(MOST_QUOTED);
        Condition::fails(READY, &Reason::NoPeering.because(failures.join("; ")))
    };
    Condition { observed_generation: peer.metadata.generation, ..condition }
        .set(&mut status.conditions, || cx.date());
    let status = Some(status);
    (status != peer.status).then(|| {
        Kind::Peer.named(name).patch_status_at(peer.version(), difference(&peer.status, &status))
    })
}

fn session_failure<'a>(info: &'a NodeInfo, peer: &str) -> Option<&'a str> {
    let peering =
        info.report.iter().flat_map(|report| &report.peerings).find(|peering| peering.peer == peer);
    match peering {
        Some(peering) if !info.is_silent() && peering.established => None,
        Some(peering) if !info.is_silent() && !peering.last_error.is_empty() => {
            Some(&peering.last_error)
        }
        _ => Some("its agent has not reported a session"),
    }
}
