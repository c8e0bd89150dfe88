//! Faults between some hosts only, which last. None moves an address more than twice.

use crate::prelude::*;

/// Five moves would fit into this time, at the pace at which an address once went back and forth.
const LASTING: std::time::Duration = seconds(12);

/// Whether the node has saved the holder and the standbys that the API has, or needs no plan.
fn knows_plan(lab: &Lab, node: &str, address: &str) -> bool {
    let saved = std::fs::read(format!("{}/plan.json", lab.state_dir(node))).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let spec = &lab.api.assignment(address)["spec"];
    let plans = items(&saved["plans"]);
    let plan = plans.iter().find(|plan| plan["address"] == address);
    plan.is_none_or(|plan| ["holder", "standbys"].iter().all(|field| plan[field] == spec[field]))
}

fn a_pair_comes_to_rest_and_is_named(nodes: u8, both_ways: bool) {
    let lab = Setup { nodes, ..Setup::default() }.start();
    lab.apply_pool("lan", POOL);
    // Each node serves its own clients, so that only the address's path is judged.
    lab.create_service("web", "spec: {externalTrafficPolicy: Local}");
    lab.await_proxies(&BOTH);
    let first = lab.settled(&BOTH);
    until("all other nodes stand by", || lab.standbys(V4).len() == usize::from(nodes) - 1);
    let second = lab.standbys(V4).remove(0);
    let before = lab.claims();
    let is_calm = || lab.claims() <= before + 2 * BOTH.len();
    let pairs = [(first.as_str(), second.as_str()), (&second, &first)];
    net::part(&pairs[..1 + usize::from(both_ways)]);

    for address in BOTH {
        let parts = ["False LinkSilent", &first, &second, "cannot reach each other on eth0"];
        lab.await_condition(Kind::Assignment, &name_of(address), "Stable", &parts);
    }
    lab.await_holdfast("doctor", 3, &["cannot reach each other"]);
    // Until a node hears that it no longer stands by, it may make the second of the two moves.
    until("both nodes know the plan", || {
        BOTH.iter()
            .all(|address| [&first, &second].iter().all(|node| knows_plan(&lab, node, address)))
    });
    let holder = lab.settled(&BOTH);
    for address in BOTH {
        until("the router sends to the holder", || {
            traffic::ask(FAR, address, traffic::PORT).is_some_and(|answer| answer.entry() == holder)
        });
    }
    let traffic = Traffic::connections(FAR, &BOTH);
    throughout(LASTING, "each address has moved at most twice", is_calm);
    // An agent that restarts forgets which nodes it cannot reach.
    let other = if holder == first { &second } else { &first };
    lab.run.stop(other, AGENT);
    lab.run.start(other, AGENT);
    throughout(seconds(5), "each address has moved at most twice", is_calm);
    traffic.assert_unbroken(&[&holder]);

    net::forward_all();
    until("the other stands by again", || {
        BOTH.iter().all(|address| lab.standbys(address).contains(other))
    });
    lab.await_holdfast("doctor", 0, &[]);
    assert_eq!(lab.settled(&BOTH), holder);
}

#[test]
fn two_of_three_nodes_cannot_reach_each_other() {
    scenario(|| a_pair_comes_to_rest_and_is_named(3, true));
}

#[test]
fn the_only_two_nodes_reach_each_other_one_way() {
    scenario(|| a_pair_comes_to_rest_and_is_named(2, false));
}

#[test]
fn a_standby_in_the_wrong_vlan_gets_nothing_on_that_link_and_stays_eligible_on_others() {
    scenario(|| {
        let lab = Setup { nodes: 2, dmz: true, ..Setup::bare() }.start();
        let edge = "198.19.0.64";
        lab.apply_pool("lan", POOL);
        lab.apply_pool(
            "dmz",
            &format!("addresses: [{edge}], gateways: [{}], autoAssign: false", DMZ.ips(ROUTER)[0]),
        );
        lab.create_service("edge", &annotated("holdfast.dev/pool: dmz"));
        lab.create_service("web", &annotated(""));
        let holder = lab.settled(&[edge]);
        let standby = lab.other_than(&[&holder]);
        lab.move_to(&[V4], &holder);
        DMZ.cut(&standby);
        let blame = format!("answers {holder}, but not {standby} on eth1");
        lab.await_condition(Kind::Assignment, edge, "Protected", &["False NoStandby", &blame]);

        lab.api.kubectl(&format!("cordon {holder}"));
        assert_eq!(lab.moved(&[V4], &[&holder]), standby);
        throughout(LASTING, "the address stays and is Ready", || {
            lab.agreed(edge).as_ref() == Some(&holder)
        });
        assert_eq!(lab.api.assignment(edge)["status"]["moves"], Value::Null);
        lab.await_holdfast("doctor", 3, &[&format!("node {standby} (LinkSilent)")]);
        assert!(!lab.holdfast("doctor").1.contains(&format!("node {holder} (")));

        DMZ.mend(&standby);
        assert_eq!(lab.moved(&[edge], &[&holder]), standby);
    });
}

#[test]
fn an_address_leaves_a_holder_that_has_lost_only_the_router_but_not_when_the_router_is_down() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        LAN.cut(ROUTER);
        throughout(LASTING, "the address stays", || lab.only(&holder, &BOTH));
        LAN.mend(ROUTER);
        throughout(seconds(8), "the address stays", || lab.only(&holder, &BOTH));

        net::part(&[(&holder, ROUTER)]);
        let next = lab.moved(&BOTH, &[&holder]);
        for address in BOTH {
            until("a client behind the router is served", || {
                traffic::ask(FAR, address, traffic::PORT)
                    .is_some_and(|answer| answer.entry() == next)
            });
        }
    });
}
