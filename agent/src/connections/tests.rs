use std::collections::BTreeSet;

use holdfast_crds::connections::Silence;
use serde_json::{Value, json};

use super::*;
use crate::feature::fixture::{Bench, address};
use crate::model::connections::Step;
use crate::model::fixture::link;

fn draining() -> Value {
    json!({"holder": "n2", "draining": [{"node": "n1", "id": 7, "until": ""}]})
}

fn orders(needs: Vec<Need>) -> Vec<Order> {
    let order =
        |need| if let Need::Output(Output::Track(order)) = need { Some(order) } else { None };
    needs.into_iter().filter_map(order).collect()
}

#[test]
fn a_drains_connections_are_ended_with_it_unless_the_address_has_come_back() {
    let spread = json!({"holder": "n2", "standbys": ["n1"], "settings": {"bgp": {}}});
    for (plan, are_ended) in
        [(json!({"holder": "n2", "standbys": ["n1"]}), true), (json!({}), false), (spread, false)]
    {
        let mut bench = Bench::new(Connections::default(), "n1");
        bench.plan(&draining(), false);
        assert!(bench.plan(&draining(), false).is_empty());
        let needs = bench.plan(&plan, false);
        assert_eq!(orders(needs).contains(&Order::EndDrain(address())), are_ended);
        // A node that no client sends to passes packets on for a moment more.
        assert_eq!(bench.feature.entries.is_empty(), !are_ended);
        bench.env.now += Time::from_secs(2);
        bench.poll();
        assert!(bench.feature.entries.is_empty());
    }
}

#[test]
fn the_tracker_hears_that_a_node_serves_again_after_its_drain_though_it_has_no_role() {
    for (plan, holding, is_cancelled) in [
        (json!({"holder": "n2", "standbys": ["n1"]}), false, false),
        (json!({"holder": "n2", "standbys": ["n1"]}), true, true),
        (json!({"holder": "n2", "standbys": ["n1"], "settings": {"bgp": {}}}), false, true),
        (json!({"holder": "n1"}), false, true),
    ] {
        let mut bench = Bench::new(Connections::default(), "n1");
        assert!(bench.plan(&plan, holding).is_empty(), "the tracker is not started for that");
        bench.plan(&draining(), false);
        bench.plan(&json!({"holder": "n2"}), false);
        let expected = Vec::from_iter(is_cancelled.then_some(Order::CancelEndDrain(address())));
        assert_eq!(orders(bench.plan(&plan, holding)), expected, "{plan}");
    }
}

#[test]
fn a_count_is_reported_at_first_at_zero_and_otherwise_every_five_seconds() {
    let mut bench = Bench::new(Connections::default(), "n1");
    bench.plan(&draining(), false);
    for (second, id, flows, reported) in [
        (0, 6, 0, None),
        (1, 7, 9, Some(9)),
        (2, 7, 8, Some(9)),
        (6, 7, 7, Some(7)),
        (7, 7, 0, Some(0)),
    ] {
        bench.env.now = Time::from_secs(second);
        let draining = [(address(), DrainProgress { id, flows })].into();
        bench.input(Input::Tracker(TrackerStatus { draining, ..TrackerStatus::default() }.into()));
        assert_eq!(
            bench.report_address().drain.map(|progress| progress.flows),
            reported,
            "at {second} s"
        );
    }
}

#[test]
fn unknown_connections_are_not_reset_until_the_new_holder_has_every_copy_in_its_kernel() {
    let mut bench = Bench::new(Connections::default(), "n1");
    let plan = json!({"holder": "n2", "standbys": ["n1"], "settings": {"connections": {"replicate": true}}});
    for (holding, is_settled, translates, awaits_copies) in [
        (false, false, false, true),
        (true, false, true, true),
        (true, true, true, false),
        (false, true, false, true),
    ] {
        let settled = BTreeSet::from_iter(is_settled.then_some(address()));
        let mut needs = bench
            .input(Input::Tracker(TrackerStatus { settled, ..TrackerStatus::default() }.into()));
        needs.extend(bench.plan(&plan, holding));
        let wanted = ConnectionRules { passing: None, translates, awaits_copies };
        let is_wanted =
            |need: &Need| matches!(need, Need::ConnectionRules(_, Some(rules)) if *rules == wanted);
        assert!(needs.iter().any(is_wanted), "{wanted:?}");
    }
}

#[test]
fn a_holder_that_was_replaced_with_no_drain_forgets_its_connections() {
    for (plan, are_ended) in [
        (json!({"holder": "n2"}), true),
        (Value::Null, true),
        (draining(), false),
        (json!({"freed": true}), false),
    ] {
        let mut bench = Bench::new(Connections::default(), "n1");
        bench.plan(&json!({}), true);
        assert_eq!(
            orders(bench.plan(&plan, false)).contains(&Order::EndDrain(address())),
            are_ended,
            "{plan}"
        );
    }
}

/// n1 holds the address, and has a share of port 80 as n2 and n3 do.
fn spreading() -> Bench<Connections> {
    let mut bench = Bench::new(Connections::default(), "n1");
    bench.env.now = Time::from_secs(60);
    for number in [2, 3] {
        bench.env.peer_nodes.set(&format!("n{number}"), vec![link(number)]);
    }
    let ports = json!([{"port": 80, "protocol": "TCP"}]);
    let nodes = ["n1", "n2", "n3"].map(|node| json!({"node": node, "weight": 1}));
    bench.plan(&json!({"settings": {"ports": ports, "spread": [{"service": "default/web", "ports": ports, "nodes": nodes}]}}), true);
    bench
}

/// Lets this much time pass, while the nodes with these numbers return their trials. Returns
/// whether each node has a share then.
fn shares_after(bench: &mut Bench<Connections>, millis: u64, returning: &[u8]) -> Vec<bool> {
    for _ in 0..millis / 25 {
        for need in bench.poll() {
            if let Need::Output(Output::Send(link, Frame { from, to, body })) = need
                && returning.contains(&to.0[5])
            {
                bench.input(Input::Frame(link, Frame { from: to, to: from, body }));
            }
        }
        bench.env.now += Time::from_millis(25);
    }
    let passing = bench.feature.entries[&address()].rules.passing.as_ref().unwrap();
    passing.ports.values().flat_map(|rule| &rule.shares).map(|share| share.way.is_some()).collect()
}

#[test]
fn a_node_has_a_share_only_while_its_trials_come_back_and_is_named_when_they_do_not() {
    let mut bench = spreading();
    for (millis, returning, shares, unreached) in [
        (0, &[][..], [true, false, false], &[][..]),
        (25, &[2], [true, true, false], &[]),
        (2000, &[2], [true, true, false], &["n3"]),
        (1100, &[2, 3], [true, true, true], &[]),
        (1000, &[3], [true, true, true], &[]),
        (2000, &[3], [true, false, true], &["n2"]),
    ] {
        assert_eq!(shares_after(&mut bench, millis, returning), shares, "{returning:?}");
        assert_eq!(
            Vec::from_iter(bench.report().unreached_nodes.into_iter().map(|entry| entry.node)),
            unreached
        );
    }
}

#[test]
fn a_node_that_keeps_falling_silent_loses_its_share_and_only_a_silent_one_its_connections() {
    for (silence, is_searched) in [(Silence::Silent, false), (Silence::Unsteady, true)] {
        let mut bench = spreading();
        shares_after(&mut bench, 25, &[2, 3]);
        bench.env.silences.insert(link(2).addresses[0].addr(), silence);
        bench.tell(Event::Silence);
        assert_eq!(shares_after(&mut bench, 0, &[]), [true, false, true]);
        let passing = bench.feature.entries[&address()].rules.passing.as_ref().unwrap();
        let first = link(if is_searched { 2 } else { 3 }).mac;
        assert!(matches!(passing.rest.from_clients, Step::Pass(hop) if hop.mac == first));
    }
}
