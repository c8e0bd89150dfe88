//! Keeps those parts of the VipNode up to date whose changes nothing signals.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_crds::report::{LIMIT, UnstableLink};
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, VipAssignment, VipNodeSpec};

use super::ownership::Ownership;

pub const BETWEEN_SURVEYS: Duration = Duration::from_secs(1);

/// `unprotected` has the addresses that this node is planned to hold with no standby.
pub fn fill(
    report: &mut VipNodeSpec,
    ownership: &Ownership,
    unprotected: &BTreeSet<Address>,
    assignments: &BTreeMap<Address, VipAssignment>,
) {
    let Ownership { env, layer2, .. } = ownership;
    let names = |nodes: BTreeSet<&str>| nodes.into_iter().take(LIMIT).map(String::from).collect();
    report.static_pod_addresses = env.static_pod_addresses.iter().take(LIMIT).copied().collect();
    report.echo_blocked = names(layer2.ping_blocked(env));
    report.silent_nodes = names(layer2.silent_nodes(env));

    report.unstable_links.clear();
    for (link, silence) in layer2.unstable_links(env.now).take(LIMIT) {
        // Rounding keeps small changes from being written.
        let rounded = Duration::from_millis((silence.as_millis() as u64).next_multiple_of(100));
        report.unstable_links.push(UnstableLink { name: env.link_name(link).into(), longest_silence: Span(rounded) });
    }

    // Nobody could ping a node that is alone.
    let specs =
        unprotected.iter().filter(|_| !env.peer_nodes.is_empty()).filter_map(|address| assignments.get(address));
    let own: BTreeSet<_> = specs.filter_map(|assignment| assignment.spec.watched_address(&report.links)).collect();
    report.unwatched_addresses = own.into_iter().take(LIMIT).collect();
}
