//! The release relays egress in another way than this build does. Relayed traffic may pause while
//! both run, but it never has another source.

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::api::name_of;
use holdfast_e2e::lab::cilium::{outside, selected_pod};
use holdfast_e2e::lab::cni::Network;
use holdfast_e2e::lab::egress::EGRESS;
use holdfast_e2e::lab::egress_checks::assert_sources_among;
use holdfast_e2e::lab::judge::{ConnectionSet, Traffic};
use holdfast_e2e::lab::sandbox::scenario;
use holdfast_e2e::lab::wait::{millis, seconds, throughout, until};
use holdfast_e2e::lab::{AGENT, Lab, Setup, traffic};

use crate::upgrade_operators;

#[derive(Clone, Copy, Debug)]
enum Step {
    Definitions,
    Operators,
    Agent(&'static str),
    MoveTo(&'static str),
}

/// Takes the steps while the selected pod of every node sends. n1 holds the addresses at first.
fn roll_out(steps: &[Step]) {
    let lab = Lab::with_pods(Setup { released: true, ..Setup::only_pods(Network::FlannelVxlan) });
    lab.send_out_by("n1", "");
    // The old holder sends replies to the address of the pod's node. Once that node has ended their
    // connection, its kernel resets them as it would any stray segment.
    outside::tell_nodes_own_resets_apart();
    outside::forget();
    let [far4, far6] = EGRESS.map(outside::address);
    let mut traffic = Vec::new();
    let mut lasting = Vec::new();
    let mut idle = Vec::new();
    for pod in lab.nodes.iter().map(|node| selected_pod(node)) {
        traffic.push(Traffic::datagrams(&pod, &[&far4, &far6], millis(20)));
        traffic.push(Traffic::connections_every(&pod, &[&far4, &far6], millis(100)));
        lasting.push(ConnectionSet::open(&pod, &[&far4, &far6], traffic::PORT, 1).keep_busy());
        idle.push(ConnectionSet::open(&pod, &[&far4, &far6], traffic::PORT, 1));
    }
    for &step in steps {
        eprintln!("=== {step:?}");
        match step {
            Step::Definitions => drop(lab.api.kubectl("apply -k config")),
            Step::Operators => upgrade_operators(&lab),
            Step::Agent(node) => lab.upgrade(node, AGENT),
            Step::MoveTo(node) => {
                for address in EGRESS {
                    let successor = format!("spec: {{successor: {node}}}");
                    lab.edit(Kind::Assignment, &name_of(address), &successor);
                    until("it has moved", || lab.only(node, &[address]));
                }
                // The new holder's kernel tracks no connection for a first packet that ends one.
                idle.clear();
            }
        }
        throughout(seconds(3), "nothing leaks", || {
            assert_sources_among(&EGRESS);
            true
        });
    }
    for traffic in &traffic {
        traffic.await_answers();
    }
    for address in EGRESS {
        outside::await_source(&lab.nodes, address);
    }
    lab.await_green(&EGRESS);
    assert_sources_among(&EGRESS);
}

#[test]
fn nothing_leaks_with_the_operators_first_and_the_holder_last() {
    use Step::*;
    scenario(|| roll_out(&[Definitions, Operators, Agent("n2"), Agent("n3"), Agent("n1")]));
}

#[test]
fn nothing_leaks_with_the_holder_first_and_the_definitions_last() {
    use Step::*;
    scenario(|| roll_out(&[Agent("n1"), Agent("n2"), Agent("n3"), Operators, Definitions]));
}

#[test]
fn nothing_leaks_when_the_addresses_move_between_old_and_new_agents() {
    use Step::*;
    scenario(|| {
        roll_out(&[
            Definitions,
            Agent("n2"),
            MoveTo("n2"),
            Operators,
            MoveTo("n3"),
            Agent("n1"),
            Agent("n3"),
        ]);
    });
}
