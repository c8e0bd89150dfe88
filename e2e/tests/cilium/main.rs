//! Holdfast beside the real Cilium agent: the scenarios that CI runs with the stand-in, and those
//! that only the real one can show.

#[path = "../scenarios/cilium.rs"]
mod shared;

use holdfast_e2e::lab::cilium::{CILIUM, CiliumLab, Flavour, Settings, outside};
use holdfast_e2e::lab::judge::Traffic;
use holdfast_e2e::lab::sandbox::scenario_with_cgroups as cilium_scenario;
use holdfast_e2e::lab::traffic::{self, Connection};
use holdfast_e2e::lab::wait::{millis, seconds, throughout, until};
use holdfast_e2e::lab::{AGENT, BOTH, POOL};

use self::shared::{EGRESS, NODES, assert_only_source, with_egress};

const FLAVOUR: Flavour = Flavour::Real;

#[test]
fn egress_and_services_fail_over_with_native_routing() {
    cilium_scenario(|| {
        let cluster = with_egress(Settings { native_routing: true, ..Settings::default() });
        let lab = &cluster.lab;
        lab.apply_pool("lan", POOL);
        cluster.create_service("web", "", "n3");
        lab.settled(&BOTH);
        lab.move_to(&BOTH, "n1");
        let traffic = Traffic::to(&BOTH);

        cluster.cut("n1");
        lab.moved(&[EGRESS], &["n1"]);
        outside::await_source(&["n2", "n3"], EGRESS);
        for score in traffic.finish() {
            assert_eq!(score.pods, ["n3".to_owned()].into(), "{score:?}");
        }
        for address in BOTH {
            until(&format!("{address} answers on TCP"), || traffic::answerer(address).is_some());
        }
        assert_only_source(EGRESS);
    });
}

#[test]
fn a_connection_through_the_gateway_outlasts_restarts_of_both_agents() {
    cilium_scenario(|| {
        let cluster = with_egress(Settings::default());
        let open = |node| {
            Connection::open(
                &holdfast_e2e::lab::cilium::selected_pod(node),
                outside::server(EGRESS),
            )
            .unwrap()
        };
        let mut connections = NODES.map(open);
        let mut all_answer = || {
            connections
                .iter_mut()
                .all(|connection| connection.ask().is_some_and(|answer| answer.client == EGRESS))
        };
        cluster.lab.run.stop("n1", AGENT);
        assert!(all_answer());
        cluster.lab.run.start("n1", AGENT);
        cluster.stop_cilium("n1");
        assert!(all_answer());
        cluster.start_cilium("n1");
        throughout(seconds(10), "every connection is answered", all_answer);
        assert_eq!(cluster.lab.settled(&[EGRESS]), "n1");
        assert_only_source(EGRESS);
    });
}

#[test]
fn with_our_labels_left_out_of_identities_a_service_attaches_no_program() {
    cilium_scenario(|| {
        let cluster = with_egress(Settings { ignores_our_labels: true, ..Settings::default() });
        let lab = &cluster.lab;
        let attachments =
            || NODES.map(|node| lab.run.log(node, CILIUM).matches("link for program").count());
        let before = attachments();
        assert!(
            before.iter().all(|count| *count > 0),
            "this Cilium logs an attachment in other words"
        );
        lab.apply_pool("lan", POOL);
        cluster.create_service("web", "", "n3");
        lab.settled(&BOTH);
        lab.move_to(&BOTH, "n2");
        lab.move_to(&[EGRESS], "n2");
        outside::await_source(&NODES, EGRESS);
        throughout(seconds(10), "no program is attached", || attachments() == before);
    });
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The holder is cut off for this many seconds, heals, and may get the address back.
    Cut {
        length: u64,
        move_back: bool,
    },
    Move,
    RestartAgent {
        length: u64,
    },
    RestartCilium,
}

impl Fault {
    fn random(random: &mut fastrand::Rng) -> Self {
        match random.u8(..10) {
            0..4 => Self::Cut {
                length: [1, 3, 8, 30][random.usize(..4)],
                move_back: random.u8(..3) > 0,
            },
            4..6 => Self::Move,
            // After 20 s the address lapses.
            6..8 => Self::RestartAgent { length: [0, 5, 25][random.usize(..3)] },
            _ => Self::RestartCilium,
        }
    }

    fn strike(self, cluster: &CiliumLab, holder: &str, node: &str) {
        let lab = &cluster.lab;
        match self {
            Self::Cut { length, move_back } => {
                cluster.cut(holder);
                std::thread::sleep(seconds(length));
                cluster.heal(holder);
                if move_back {
                    move_when_eligible(cluster, holder);
                }
            }
            Self::Move => move_when_eligible(cluster, &lab.other_than(&[holder, node])),
            Self::RestartAgent { length } => {
                lab.run.kill(node, AGENT);
                std::thread::sleep(seconds(length));
                lab.run.start(node, AGENT);
                lab.await_ready(node, AGENT);
            }
            Self::RestartCilium => {
                cluster.stop_cilium(node);
                cluster.start_cilium(node);
            }
        }
    }
}

/// A node that has just returned is refused until its agent has reported again.
fn move_when_eligible(cluster: &CiliumLab, node: &str) {
    until(&format!("the address has moved to {node}"), || {
        cluster.lab.api.try_kubectl(&format!("holdfast move {EGRESS} {node} --timeout 5s"), "").code
            == Some(0)
    });
}

#[test]
fn fifty_random_faults_each_end_with_traffic_flowing_from_the_egress_address() {
    cilium_scenario(|| {
        let cluster = with_egress(Settings::default());
        let streams = NODES.map(|node| outside::stream(node, EGRESS, millis(10)));
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 1..=50 {
            let fault = Fault::random(&mut random);
            let holder = cluster.lab.settled(&[EGRESS]);
            let node = if random.bool() { &holder } else { NODES[random.usize(..3)] };
            println!("round {round}: {fault:?} with the address on {holder}, and {node} drawn");
            fault.strike(&cluster, &holder, node);
            cluster.lab.settled(&[EGRESS]);
            streams.iter().for_each(Traffic::await_answers);
            outside::await_source(&NODES, EGRESS);
            assert_only_source(EGRESS);
            for node in NODES {
                until(&format!("the other pod of {node} is answered"), || {
                    outside::source_of_other_pod(node, EGRESS).is_some()
                });
            }
            let own = NODES.map(|node| holdfast_e2e::lab::net::LAN.ips(node)[0].to_string());
            assert_eq!(outside::sources_of_other_pods(), own.into());
        }
    });
}
