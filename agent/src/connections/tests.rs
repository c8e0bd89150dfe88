use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;
use crate::feature::fixture::{Bench, address};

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
        assert!(
            matches!(needs[0], Need::ConnectionRules(_, None)) && bench.feature.entries.is_empty()
        );
        assert_eq!(orders(needs).contains(&Order::EndDrain(address())), are_ended);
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
        let wanted = ConnectionRules { chain: None, translates, awaits_copies };
        let is_wanted =
            |need: &Need| matches!(need, Need::ConnectionRules(_, Some(rules)) if *rules == wanted);
        assert!(needs.iter().any(is_wanted), "{wanted:?}");
    }
}
