//! To which node the pods' connections go.

use std::time::Duration;

use self::Step::*;
use super::super::message::{Body, Claim, Message};
use super::*;
use crate::model::egress::{Exit, Way};

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Node N serves this range of ports, and has had the address for so many milliseconds.
    Says(u8, u8, Option<u64>),
    /// Node N has just begun to advertise the address, with this term.
    Advertises(u8, i64),
    /// Node N says that it has the address, in a message with another node's key.
    Forges(u8),
    /// The plan names node N as the holder, with this range. The other may drain range 0.
    Plan(u8, u8, Option<u8>),
    Wait(u64),
}

fn hear(egress: &mut Egress, now: Time, key: u32, node: u8, claim: Claim) {
    let message = Message { key, from: format!("n{node}"), body: Body::Claims(vec![claim]) };
    on_node(egress, now, |bench| bench.input(Input::Tunnel(message.encode())));
}

/// Returns the feature and its last rules.
fn after(steps: &[Step]) -> (Egress, EgressRules, Time) {
    let mut egress = with_selected_pod(paying());
    let mut rules = poll(&mut egress).unwrap();
    let mut now = Time::ZERO;
    assert_eq!(poll(&mut egress), None, "the first round of questions changes nothing");
    for step in steps {
        let claim = |port_range, held_for| Claim {
            address: ip(FIRST),
            port_range,
            held_for,
            route_term: None,
        };
        match *step {
            Says(node, range, held_for) => hear(&mut egress, now, 1, node, claim(range, held_for)),
            Advertises(node, term) => hear(
                &mut egress,
                now,
                1,
                node,
                Claim { route_term: Some(term), ..claim(0, Some(0)) },
            ),
            Forges(node) => hear(&mut egress, now, 2, node, claim(0, Some(0))),
            Plan(holder, range, draining) => {
                let mut selection = paying();
                selection["portRange"] = range.into();
                let mut plan = assignment(FIRST, selection);
                plan.spec.holder = Some(format!("n{holder}"));
                plan.spec.term += 1;
                let drain = |node| json!({"node": format!("n{node}"), "id": 1, "until": "2030-01-01T00:00:00Z"});
                plan.spec.draining.extend(draining.map(|node| from_value(drain(node)).unwrap()));
                egress.observe_plans(Change::Applied(plan), now);
            }
            Wait(millis) => now += Duration::from_millis(millis),
        }
        rules = poll_at(&mut egress, now).unwrap_or(rules);
    }
    (egress, rules, now)
}

#[test]
fn new_connections_go_to_the_node_that_last_took_the_address_and_old_ones_stay() {
    let holds = Says(2, 0, Some(60_000));
    // Each way is its node and its range of ports. The one for new connections comes first.
    type Case<'a> = (&'a str, &'a [Step], &'a [(u32, u8)]);
    let cases: &[Case] = &[
        ("the plan counts while no node speaks", &[], &[(2, 0)]),
        ("a takeover needs no plan", &[holds, Says(3, 0, Some(0))], &[(3, 0)]),
        (
            "a holder that is cut off from its link is older",
            &[Says(3, 0, Some(0)), holds],
            &[(3, 0)],
        ),
        ("a plan that is behind moves nothing back", &[Says(3, 0, Some(0)), Wait(9000)], &[(3, 0)]),
        (
            "the node that routers prefer wins, although another came later",
            &[Advertises(3, 201), Wait(400), Advertises(2, 101)],
            &[(3, 0)],
        ),
        ("a message with a wrong key is ignored", &[Forges(3)], &[(2, 0)]),
        ("so is a range that does not exist", &[Says(3, 200, Some(0))], &[(2, 0)]),
        (
            "the old holder serves until the new one has the address",
            &[holds, Plan(3, 1, Some(2)), Says(2, 0, None)],
            &[(2, 0)],
        ),
        (
            "then it keeps its range",
            &[holds, Plan(3, 1, Some(2)), Says(3, 1, Some(0))],
            &[(3, 1), (2, 0)],
        ),
        (
            "also before the plan has arrived",
            &[holds, Says(2, 0, None), Says(3, 1, Some(0))],
            &[(3, 1), (2, 0)],
        ),
        (
            "a new plan counts once the holder has fallen silent",
            &[holds, Plan(3, 0, None), Wait(3000)],
            &[(3, 0)],
        ),
    ];
    for (name, steps, expected) in cases {
        let (_, rules, _) = after(steps);
        let rule = &rules.layout.rules[0];
        let Exit::Tunnel(first) = rule.exit else { panic!("{name}: {:?}", rule.exit) };
        let describe = |way: &Way| (rules.remotes[way].key, way.port_range);
        assert_eq!(
            Vec::from_iter([&first].into_iter().chain(&rule.draining).map(describe)),
            *expected,
            "{name}"
        );
    }
}

#[test]
fn the_first_former_holder_also_gets_the_ranges_that_no_node_has() {
    let (_, rules, _) = after(&[Plan(3, 1, Some(2)), Says(3, 1, Some(0))]);
    let drained = rules.layout.rules[0].drained_ports().map(|(ports, _)| *ports.start());
    assert_eq!(Vec::from_iter(drained), [37_304, 9216, 5120, 3072, 2048, 1536, 1280, 1024]);
}

#[test]
fn a_holder_that_does_not_answer_is_reported_and_a_restart_of_its_agent_is_not() {
    let holds = Says(2, 0, Some(0));
    for (steps, is_reported) in [
        (&[Wait(2000)][..], false),
        (&[Wait(3000)], true),
        (&[holds, Wait(14_000)], false),
        (&[holds, Wait(15_000)], true),
        (&[Wait(3000), holds], false),
    ] {
        let (mut egress, _, now) = after(steps);
        let error = on_node(&mut egress, now, Bench::report).egress.remove(0).error;
        assert_eq!(
            error.is_some_and(|error| error.contains("UDP port 9644")),
            is_reported,
            "{steps:?}"
        );
    }
}

#[test]
fn pods_leave_by_the_node_on_which_another_load_balancer_has_the_address() {
    for (is_inherited, is_here, is_direct) in
        [(true, true, true), (true, false, false), (false, true, false)]
    {
        let mut plan = assignment(FIRST, paying());
        plan.spec.inherited = is_inherited;
        let mut egress = started(vec![plan], vec![pod("a", "pay", Some(POD))]);
        let mut rules = poll(&mut egress).unwrap();
        let needs = on_node(&mut egress, Time::ZERO, |bench| {
            bench.env.network.foreign.extend(is_here.then_some(ip(FIRST)));
            bench.tell(Event::Network);
            bench.poll()
        });
        for need in needs {
            if let Need::Egress(new) = need {
                rules = Arc::unwrap_or_clone(new);
            }
        }
        let exit = rules.layout.rules[0].exit;
        assert_eq!(matches!(exit, Exit::Direct { .. }), is_direct, "{is_inherited} {is_here}");
    }
}

#[test]
fn kube_vips_rules_carry_an_inherited_address_until_a_node_can_hold_it() {
    for case @ (is_inherited, holder, has_table, has_rule) in [
        (true, None, true, false),
        (true, Some("n2"), true, true),
        (true, None, false, true),
        (false, None, true, true),
    ] {
        let mut plan = assignment(FIRST, paying());
        plan.spec.inherited = is_inherited;
        plan.spec.holder = holder.map(String::from);
        let mut egress = started(vec![plan], vec![pod("a", "pay", Some(POD))]);
        on_node(&mut egress, Time::ZERO, |bench| {
            bench.settings.kube_vip_tables.extend(has_table.then(|| "ip kube_vip_v4".into()));
            bench.poll()
        });
        assert_eq!(egress.rules.unwrap().layout.rules.len(), usize::from(has_rule), "{case:?}");
    }
}

#[test]
fn an_inherited_address_gets_no_rules_until_its_pods_are_known() {
    let mut egress = Egress::default();
    egress.observe_plans(Change::Listed(Vec::new()), Time::ZERO);
    poll(&mut egress);
    let mut plan = assignment(FIRST, paying());
    plan.spec.inherited = true;
    egress.observe_plans(Change::Applied(plan), Time::ZERO);
    list_networks(&mut egress);
    poll(&mut egress);
    assert_eq!(egress.rules.as_ref().map(|rules| rules.layout.rules.len()), Some(0));
    egress.observe_pods(Change::Listed(vec![pod("a", "pay", Some(POD))]));
    assert_eq!(members(&poll(&mut egress).unwrap()), [POD]);
}
