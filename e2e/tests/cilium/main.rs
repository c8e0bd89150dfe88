//! Holdfast beside the real Cilium agent: the scenarios that CI runs with the stand-in, and those
//! that only the real one can show.

#[path = "../scenarios/cilium_layout.rs"]
mod layout;
#[path = "../scenarios/cilium_modes.rs"]
mod modes;
mod rounds;
#[path = "../scenarios/cilium.rs"]
mod shared;

use holdfast_e2e::lab::cilium::{CILIUM, Flavour, Settings, outside};
use holdfast_e2e::lab::judge::Traffic;
use holdfast_e2e::lab::sandbox::scenario_with_cgroups as cilium_scenario;
use holdfast_e2e::lab::traffic::{self, Connection};
use holdfast_e2e::lab::wait::{seconds, throughout, until};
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
