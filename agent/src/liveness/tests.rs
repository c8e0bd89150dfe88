use super::*;
use crate::feature::fixture::Bench;
use crate::model::fixture::{LINK, link};

const ROUTER: u8 = 254;

fn ip(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

/// What the node n1 has sent, by the last byte of each address.
#[derive(Default)]
struct Sent {
    pings: Vec<u8>,
    hints: Vec<u8>,
}

/// The node n1 among so many, with a router.
fn cluster(nodes: u8) -> Bench<Liveness> {
    let mut bench = Bench::new(Liveness::default(), "n01");
    bench.env.network.links.get_mut(&LINK).unwrap().routers.push(ip(ROUTER));
    for number in 2..=nodes {
        bench.env.peer_nodes.set(&format!("n{number:02}"), vec![link(number)]);
    }
    bench.feature.watch_nodes(true);
    bench
}

/// Lets time pass, while the hosts answer unless they are `silent`.
fn run(bench: &mut Bench<Liveness>, millis: u64, silent: &[u8]) -> Sent {
    let mut sent = Sent::default();
    let last = |ip: IpAddr| holdfast_crds::Address(ip).octets()[3];
    for _ in 0..millis / 5 {
        for need in bench.poll() {
            match need {
                Need::Output(Output::Ping(to)) if silent.contains(&last(to)) => {
                    sent.pings.push(last(to))
                }
                Need::Output(Output::Ping(to)) => {
                    sent.pings.push(last(to));
                    bench.input(Input::PingReply(to));
                }
                Need::Output(Output::Hint(to, _)) => sent.hints.push(last(to)),
                _ => {}
            }
        }
        bench.env.now += Duration::from_millis(5);
    }
    sent
}

fn avoided(bench: &mut Bench<Liveness>) -> String {
    bench.report().avoided_nodes.iter().map(|it| format!("{} {:?}", it.node, it.cause)).collect()
}

#[test]
fn a_node_is_avoided_within_the_timeout_and_used_again_when_it_answers() {
    let mut bench = cluster(4);
    run(&mut bench, 1000, &[]);
    assert_eq!(run(&mut bench, 190, &[4]).hints, [2, 3]);
    assert_eq!(avoided(&mut bench), "");
    run(&mut bench, 60, &[4]);
    assert_eq!(avoided(&mut bench), "n04 Silent");
    run(&mut bench, 250, &[]);
    assert_eq!(avoided(&mut bench), "");
}

#[test]
fn the_pings_at_rest_do_not_grow_with_the_cluster_and_a_hint_is_checked_and_never_believed() {
    let mut bench = cluster(60);
    run(&mut bench, 1000, &[]);
    assert!(run(&mut bench, 1000, &[]).pings.len() <= 60);
    for (silent, expected) in [(&[][..], ""), (&[5], "n05 Silent")] {
        for need in bench.input(Input::Hint(Hint::Silent(ip(5)))) {
            if let Need::Output(Output::Ping(to)) = need
                && !silent.iter().any(|it| ip(*it) == to)
            {
                bench.input(Input::PingReply(to));
            }
        }
        run(&mut bench, 110, silent);
        assert_eq!(avoided(&mut bench), expected);
    }
}

#[test]
fn silence_counts_only_after_an_answer_and_only_while_someone_else_answers() {
    for (before, after, expected) in [
        (&[3][..], &[3][..], ""),
        (&[], &[2, 3, ROUTER], ""),
        (&[], &[2, 3], "n02 Silentn03 Silent"),
        (&[ROUTER], &[3, ROUTER], "n03 Silent"),
    ] {
        let mut bench = cluster(3);
        run(&mut bench, 1000, before);
        run(&mut bench, 3000, after);
        assert_eq!(avoided(&mut bench), expected, "{before:?} {after:?}");
    }
}

#[test]
fn a_node_that_keeps_falling_silent_must_answer_for_a_while() {
    let mut bench = cluster(3);
    for expected in ["", "", "n03 Unsteady"] {
        run(&mut bench, 2000, &[]);
        run(&mut bench, 300, &[3]);
        run(&mut bench, 1000, &[]);
        assert_eq!(avoided(&mut bench), expected);
    }
    run(&mut bench, 10_000, &[]);
    assert_eq!(avoided(&mut bench), "");
}

#[test]
fn a_restart_goes_on_avoiding_a_node_and_notices_one_that_has_died_meanwhile() {
    let mut old = cluster(4);
    run(&mut old, 1000, &[]);
    run(&mut old, 1000, &[3]);
    let mut new = cluster(4);
    new.feature.recall(old.feature.remembered(), Time::ZERO);
    run(&mut new, 5, &[3, 4]);
    assert_eq!(avoided(&mut new), "n03 Silent");
    run(&mut new, 250, &[3, 4]);
    assert_eq!(avoided(&mut new), "n03 Silentn04 Silent");
}

#[test]
fn a_node_whose_agent_answers_is_not_avoided_when_its_firewall_begins_to_drop_pings() {
    for (millis, before) in [(190, ""), (1000, "n03 Silent")] {
        let mut bench = cluster(3);
        run(&mut bench, 1000, &[]);
        run(&mut bench, millis, &[3]);
        assert_eq!(avoided(&mut bench), before);
        let body = Body::Notice(Address(ip(3)), Notice::Leftover);
        bench.input(Input::Frame(LINK, Frame { from: link(3).mac, to: link(1).mac, body }));
        run(&mut bench, 2000, &[3]);
        assert_eq!(avoided(&mut bench), "");
    }
}
