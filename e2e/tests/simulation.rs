//! These tests check the promises in virtual time. `make simulate` runs many more random schedules.

use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_e2e::sim::{self, Schedule, Shape, known, sequences};

fn seeded(schedule: &Schedule, seed: u64) -> Schedule {
    // The models of DHCP and UPnP have only IPv4.
    let features = schedule.shape.features;
    let ipv6 = schedule.shape.ipv6 || (seed % 2 == 1 && !features.dhcp && !features.upnp);
    Schedule { shape: Shape { seed, ipv6, ..schedule.shape }, ..schedule.clone() }
}

fn assert_promises_kept(sequences: Vec<(&str, Schedule)>, seeds: u64) {
    let mut failures = String::new();
    for (name, schedule) in sequences {
        for schedule in (0..seeds).map(|seed| seeded(&schedule, seed)) {
            if let Err(broken) = sim::run(&schedule, Safeguards::ALL, false) {
                failures += &format!("{name}: {broken}\n  make replay SCHEDULE='{schedule}'\n");
                break;
            }
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn every_known_sequence_keeps_the_promises() {
    assert_promises_kept(sequences::all(), 4);
}

/// These sequences are long, so each runs only once for each family.
#[test]
fn every_sequence_with_features_keeps_the_promises() {
    assert_promises_kept(sequences::features::all(), 2);
}

/// Whoever mends a known fault must remove its row, and add its sequence to the others.
#[test]
fn every_known_fault_still_shows_in_its_sequence() {
    let mut failures = String::new();
    for fault in known::FAULTS {
        let schedule = (fault.sequence)();
        let outcome = sim::outcome(&schedule, Safeguards::ALL, false);
        let gone = (!outcome.known.contains(fault.name)).then(|| "it is gone".into());
        if let Some(what) = outcome.broken.or(gone) {
            failures += &format!("{}: {what}\n  make replay SCHEDULE='{schedule}'\n", fault.name);
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn the_manual_lists_every_known_fault() {
    let manual = include_str!("../../docs/tested.md");
    for fault in known::FAULTS {
        assert!(manual.contains(fault.name), "docs/tested.md lacks: {}", fault.name);
    }
}

#[test]
fn random_schedules_keep_the_promises() {
    if let Some((schedule, broken)) = sim::explore(0..1000, Safeguards::ALL, 1).failures.first() {
        panic!("{broken}\n  make replay SCHEDULE='{schedule}'");
    }
}

/// These schedules depend on the exact delays that their seeds give.
#[test]
fn schedules_that_once_failed_keep_the_promises() {
    for schedule in include_str!("schedules.jsonl").lines() {
        assert_eq!(
            sim::run(&serde_json::from_str(schedule).unwrap(), Safeguards::ALL, false),
            Ok(()),
            "{schedule}"
        );
    }
}

#[test]
fn without_any_one_safety_rule_some_sequence_fails() {
    let mut toothless = Safeguard::EACH.to_vec();
    let mut all = sequences::all();
    all.sort_by_key(|(_, schedule)| schedule.steps.iter().map(|step| step.lasts).max());
    toothless.retain(|rule| {
        (0..6).all(|seed| {
            all.iter().all(|(_, schedule)| {
                sim::run(&seeded(schedule, seed), Safeguards::without(*rule), false).is_ok()
            })
        })
    });
    assert_eq!(toothless, []);
}

#[test]
fn a_failure_shrinks_and_replays() {
    let careless = Safeguards::without(Safeguard::ResolveConflicts);
    let (schedule, broken) = sim::explore(0..100, careless, 1).failures.remove(0);
    assert!(schedule.steps.len() <= 2, "{schedule}");
    assert_eq!(
        sim::run(&serde_json::from_str(&schedule.to_string()).unwrap(), careless, false),
        Err(broken)
    );
}

#[test]
fn in_a_larger_cluster_addresses_are_even_and_only_a_dead_nodes_move() {
    let figures = sim::scale::measure(20, 200).unwrap();
    assert!(figures.imbalance <= 1.2 && figures.checks_per_second <= 200.0, "{figures:?}");
    assert_eq!(figures.moved, figures.dead_nodes_addresses);
}

#[test]
fn an_egress_address_is_confirmed_and_labelled_before_any_services() {
    for fault in [sim::Fault::Crashed, sim::Fault::Drained] {
        for seed in 0..3 {
            assert_eq!(
                sim::precedence::services_confirmed_before_egress(seed, fault),
                Ok(0),
                "{:?}",
                fault(0)
            );
        }
    }
}
