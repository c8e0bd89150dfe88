//! The part of a pool's spec that says how its addresses are announced.

use holdfast_crds::VipPoolSpec;
use holdfast_crds::bgp::{Advertisement, Routes};
use holdfast_crds::pool::{Mode, PreferredNodes};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::notes::{Fate, Notes};
use super::selectors::{either, one_or_list};
use super::source::Source;

/// One of MetalLB's advertisements, or one of Cilium's policies.
pub struct Advert<'a> {
    pub source: &'a Source,
    pub way: Way,
}

#[derive(Clone, PartialEq)]
pub enum Way {
    Layer2 { nodes: Vec<LabelSelector>, interface: Option<String>, preferred: Vec<PreferredNodes> },
    Bgp(Routes),
}

pub fn unannounced() -> VipPoolSpec {
    VipPoolSpec { mode: Some(Mode::None), ..VipPoolSpec::default() }
}

pub fn combine(pool: &Source, adverts: &[&Advert], notes: &Notes) -> VipPoolSpec {
    let mut spec = VipPoolSpec::default();
    let mut on_link = Vec::<(&Source, &Vec<LabelSelector>)>::new();
    for advert in adverts {
        match &advert.way {
            Way::Bgp(routes) if spec.advertisements.contains(routes) => {}
            Way::Bgp(routes) => spec.advertisements.push(routes.clone()),
            Way::Layer2 { interface, .. }
                if !on_link.is_empty() && *interface != spec.interface =>
            {
                let why = format!(
                    "pool {} is announced on one link, that of {}",
                    pool.name(),
                    on_link[0].0
                );
                notes.add(Fate::Unsupported, advert.source, why);
            }
            Way::Layer2 { nodes, interface, preferred } => {
                spec.interface.clone_from(interface);
                spec.preferred_nodes.extend_from_slice(preferred);
                on_link.push((advert.source, nodes));
            }
        }
    }
    let mut nodes = either(on_link.iter().map(|(_, nodes)| nodes.to_vec()));
    match (on_link.is_empty(), &spec.advertisements[..]) {
        (true, []) => {
            spec = unannounced();
            notes.add(
                Fate::Changed,
                pool,
                "no advertisement or policy is for it, so with mode: None nothing announces its addresses",
            );
        }
        (true, [only]) if only.aggregation_length.or(only.aggregation_length_v6).is_none() => {
            nodes.clone_from(&only.node_selectors);
            spec.bgp = Some(only.advertisement()).filter(|bgp| *bgp != Advertisement::default());
            spec.mode = Some(Mode::Bgp);
            spec.advertisements.clear();
        }
        (true, _) => spec.mode = Some(Mode::Bgp),
        (false, []) => {}
        (false, all) => note_both_ways(pool, &nodes, all, notes),
    }
    (spec.node_selector, spec.node_selectors) = one_or_list(nodes);
    spec
}

/// Says what differs when an address is announced on the link by `nodes`, and by BGP too.
pub fn note_both_ways(source: &Source, nodes: &[LabelSelector], routes: &[Routes], notes: &Notes) {
    if routes
        .iter()
        .all(|routes| !routes.node_selectors.is_empty() && routes.node_selectors != nodes)
    {
        notes.add(Fate::ToDo, source, "one node announces an address on the link and by BGP: make sure that some nodes match the selectors of both");
    } else {
        let why = "only the node that answers for an address on the link advertises it by BGP";
        notes.add(Fate::Changed, source, why);
    }
}
