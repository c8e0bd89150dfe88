//! Says when an address's moves are damped, and which timers would suit its link.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::timing::{Failover, Span};
use holdfast_crds::{Link, Problem, Reason, VipAssignmentSpec};

use crate::cache::Cache;
use crate::node_health::NodeHealth;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(15);

pub fn judge(
    cache: &Cache,
    health: &NodeHealth,
    spec: &VipAssignmentSpec,
    now: Time,
) -> Option<Problem> {
    parted_pair(cache, health, spec)
        .or_else(|| false_alarms(cache, spec))
        .or_else(|| flapping_node(cache, health, spec, now))
}

fn parted_pair(cache: &Cache, health: &NodeHealth, spec: &VipAssignmentSpec) -> Option<Problem> {
    let holder = spec.holder.as_ref().filter(|_| spec.settings.announce().is_layer2())?;
    let verdict = health.verdict(&cache.nodes, holder, spec)?;
    Some(
        Reason::LinkSilent
            .because(verdict.describe_pair(holder, cache.nodes.link_name(holder, spec))?),
    )
}

pub fn held_moves() -> Problem {
    Reason::MovesHeld.because(
        "its holder is not Ready or its agent is silent, but that has happened to many nodes at once, so it stays for two minutes: check the API server and the kubelets",
    )
}

/// The pool's timers with a longer `timeout`, as they are written in a manifest.
fn timers(spec: &VipAssignmentSpec, timeout: Duration) -> String {
    let interval = spec.settings.failover.interval;
    let timeout = Span(timeout.min(LONGEST_TIMEOUT));
    format!(
        "failover: {{interval: {}, timeout: {}}}",
        String::from(interval),
        String::from(timeout)
    )
}

fn false_alarms(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let longest_silence = |node: &String| {
        let report = cache.nodes.get(node).filter(|info| !info.is_silent())?.report.as_ref()?;
        let link = Link::serving(&report.links, spec.address, spec.settings.interface.as_deref())?;
        let unstable = report.unstable_links.iter().find(|unstable| unstable.name == link.name)?;
        Some((unstable.longest_silence.0, node.clone(), &link.name))
    };
    let (silence, node, link) = spec.planned().filter_map(longest_silence).max()?;
    let Failover { timeout, .. } = spec.settings.failover;
    // Timers that outlast the silences need no advice, even if another pool on the link has shorter
    // ones.
    (spec.settings.announce().is_layer2() && timeout.0 <= silence).then(|| {
        Reason::UnstableLink.because(format!(
            "on {link} of {node}, holders keep falling silent for up to {} and then answering again, so takeovers wait longer: mend the link, or give pool {} {}",
            String::from(Span(silence)),
            spec.pool,
            timers(spec, 2 * silence)
        ))
    })
}

fn flapping_node(
    cache: &Cache,
    health: &NodeHealth,
    spec: &VipAssignmentSpec,
    now: Time,
) -> Option<Problem> {
    cache.pools.get(&spec.pool).filter(|pool| pool.spec().rebalance == Some(true))?;
    let (node, flaps) = spec.named().find_map(|node| {
        Some((node, health.flaps(node, cache.nodes.link_name(node, spec))))
            .filter(|(_, flaps)| flaps.wait_ends(now).is_some())
    })?;
    Some(Reason::UnstableLink.because(format!(
        "{node} has failed {} times in a row, so addresses wait before they return to it: mend its link, or if it only fails for a moment give pool {} {}",
        flaps.failures,
        spec.pool,
        timers(spec, 4 * spec.settings.failover.timeout.0)
    )))
}
