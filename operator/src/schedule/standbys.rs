//! The choice of an address's standbys.

use std::cmp::Reverse;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_crds::assignment::MOST_STANDBYS;
use holdfast_crds::names;

use super::constraints::Constraints;
use super::unschedulable::Unschedulable;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const STANDBYS: usize = 2;
/// The nodes stand on a ring, by the hash of their names. A holder's first standbys are among this
/// many nodes after it. That spreads a dead node's addresses, and limits how many nodes each node
/// has to monitor.
const RING: usize = 7;

/// Keeps the standbys that still qualify, in their order, and adds more if there are too few. A
/// standby that only looks unhealthy stays until a better one replaces it.
pub fn choose(constraints: &Constraints, holder: Option<&str>) -> Vec<String> {
    let Constraints { spec, cache, purpose, .. } = constraints;
    if holder.is_none() && !purpose.shared_with_static_pods {
        return Vec::new();
    }
    let every_node = purpose.on_control_plane_nodes || spec.is_multipath();
    let wanted = if every_node { MOST_STANDBYS } else { STANDBYS };

    let mut present: Vec<&String> = spec.standbys.iter().collect();
    if every_node {
        present.extend(&spec.holder);
    }
    for (other, _) in &constraints.group {
        if other.address != spec.address && other.holder.as_deref() == holder {
            present.extend(&other.standbys);
        }
    }
    let is_apart = |node: &str| holder.is_some_and(|holder| constraints.are_apart(holder, node));
    let mut chosen = Vec::<&str>::new();
    for node in present.into_iter().map(String::as_str) {
        if Some(node) != holder
            && !is_apart(node)
            && !chosen.contains(&node)
            && constraints.check(node, constraints.is_in_plan(node)).is_none()
        {
            chosen.push(node);
        }
    }
    if chosen
        .iter()
        .filter(|node| !constraints.lacks_cilium(node) && !constraints.is_cordoned(node))
        .count()
        < wanted
    {
        let more = next_on_ring(constraints, holder.unwrap_or_default(), &chosen);
        chosen.extend(more);
    }
    // Where every node of the plan gets traffic from the routers, an unhealthy one does harm.
    if constraints.safeguards.has(Safeguard::KeepStandbys)
        && (!every_node || spec.settings.announce().is_layer2())
    {
        let is_doubted =
            |node: &&String| constraints.check_planned(node).is_some_and(Unschedulable::is_doubt);
        chosen.extend(
            spec.standbys
                .iter()
                .filter(|node| Some(node.as_str()) != holder && !is_apart(node))
                .filter(is_doubted)
                .map(String::as_str),
        );
    }
    // Later standbys wait for the first to try. That wait is wasted on a node with no agent or no
    // Cilium.
    chosen.sort_by_key(|node| {
        let no_agent =
            cache.nodes.get(node).is_none_or(|info| info.is_silent() || info.report.is_none());
        let is_doubted = constraints.is_in_plan(node) && constraints.check_planned(node).is_some();
        (
            is_doubted,
            no_agent && !constraints.holds_place_of(node),
            constraints.lacks_cilium(node),
            constraints.is_cordoned(node),
        )
    });
    chosen.into_iter().take(wanted).map(String::from).collect()
}

/// The other nodes that qualify, the best first.
fn next_on_ring<'a>(constraints: &Constraints<'a>, holder: &str, chosen: &[&str]) -> Vec<&'a str> {
    let Constraints { spec, cache, purpose, .. } = constraints;
    let holders_zone = cache.nodes.get(holder).and_then(|info| info.labels().get(ZONE_LABEL));
    let start = names::stable_hash(holder);
    // A holder that has just fallen silent stays as the last standby, to be of use when it returns.
    let is_leaving = |name| {
        spec.is_holder(name) && constraints.check_new(name) == Some(Unschedulable::LinkSilent)
    };
    let mut ring = Vec::new();
    for (name, info) in cache.nodes.registered() {
        // A node with a static pod needs no agent to stand by.
        let rules_out = |obstacle| obstacle != Unschedulable::Cordoned || spec.is_multipath();
        if name == holder
            || chosen.contains(&name)
            || constraints.are_apart(holder, name)
            || constraints
                .check(name, purpose.shared_with_static_pods || is_leaving(name))
                .is_some_and(rules_out)
        {
            continue;
        }
        let doubtful =
            constraints.is_doubtful(name) || spec.is_holder(name) || constraints.is_cordoned(name);
        let same_zone = holders_zone.is_some() && info.labels().get(ZONE_LABEL) == holders_zone;
        let class = (
            doubtful,
            constraints.splits_group(name),
            same_zone,
            Reverse(constraints.weight(name)),
        );
        ring.push((class, names::stable_hash(name).wrapping_sub(start), name));
    }
    ring.sort_unstable();

    // Among equally good nodes, the first standby is the one that would inherit the fewest of the
    // holder's addresses.
    let best_class = ring.iter().take_while(|next| next.0 == ring[0].0).count();
    let inherited = |name: &str| {
        constraints.plans.load(holder).by_first_standby.get(name).copied().unwrap_or_default()
    };
    if chosen.is_empty()
        && let Some(first) = (0..best_class.min(RING)).min_by_key(|place| inherited(ring[*place].2))
    {
        ring[..best_class].rotate_left(first);
    }
    ring.into_iter().map(|(_, _, name)| name).collect()
}
