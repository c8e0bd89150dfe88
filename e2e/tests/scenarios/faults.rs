//! Machines, programs and the API fail, while a client keeps sending.

use holdfast_cluster::change::Change;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use holdfast_crds::label_transfer::LabelTransfer;
use holdfast_crds::names::{HANDED_OVER, HAS_IP_PREFIX, has_ip};

use crate::prelude::*;

/// This many seconds are longer than an address's lifetime and an agent's Lease.
const EVERY_TIMER: u64 = 35;

#[test]
fn a_holder_that_is_cut_off_or_loses_carrier_is_replaced_and_nothing_moves_back() {
    scenario(|| {
        let lab = Lab::start();
        let mut holder = lab.serve_web("");
        for fault in [net::Segment::cut, net::Segment::drop_carrier] {
            let traffic = Traffic::to(&BOTH);
            fault(LAN, &holder);
            let heir = lab.moved(&BOTH, &[&holder]);
            until("the old holder has let go", || lab.only(&heir, &BOTH));
            LAN.mend(&holder);
            until("the old holder stands by", || {
                BOTH.iter().all(|address| lab.standbys(address).contains(&holder))
            });
            throughout(seconds(3), "only the heir has them", || lab.only(&heir, &BOTH));
            traffic.assert_served_by(&[&holder, &heir]);
            holder = heir;
        }
    });
}

#[test]
fn the_holder_dies_together_with_the_operators_leader() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        let leader = lab.leader();
        lab.move_to(&BOTH, &leader);
        let traffic = Traffic::to(&BOTH);
        lab.crash(&leader);
        // Each address fails over by itself. If the kernel holds the first standby up, the second
        // takes one of them, and only the next leader brings the two together.
        let stand_ins = BOTH.map(|address| lab.moved(&[address], &[&leader]));
        assert_eq!(lab.leader(), leader, "the labels did not wait for an election");
        let heir = lab.moved(&BOTH, &[&leader]);
        lab.reboot(&leader);
        until("it stands by", || {
            lab.standbys(V4).contains(&leader) && lab.standbys(V6).contains(&leader)
        });
        throughout(seconds(3), "nothing moves back", || lab.only(&heir, &BOTH));
        for (score, stand_in) in traffic.finish().iter().zip(&stand_ins) {
            let mut nodes = vec![leader.as_str(), stand_in, &heir];
            nodes.dedup();
            assert!(score.nodes == nodes && score.misdirected == 0, "not {nodes:?}: {score:?}");
        }
    });
}

#[test]
fn a_dead_nodes_many_labels_are_transferred_together_and_its_assignments_follow() {
    const MANY: usize = 40;
    scenario(|| {
        let lab = Setup { nodes: 2, ..Setup::bare() }.start();
        let on_n2 =
            "preferredNodes: [{weight: 1, selector: {matchLabels: {kubernetes.io/hostname: n2}}}]";
        lab.apply_pool("lan", &format!("addresses: [192.0.2.64/26], {on_n2}"));
        for number in 0..MANY {
            lab.create_service(&format!("s{number}"), &annotated(""));
        }
        let metadata = |node| lab.api.get(Kind::Node, node)["metadata"].clone();
        let has_all = |node| {
            let is_protected = |found: &Value| items(&found["spec"]["standbys"]).len() == 1;
            metadata(node)["labels"].to_string().matches(HAS_IP_PREFIX).count() == MANY
                && lab
                    .api
                    .list(Kind::Assignment)
                    .iter()
                    .all(|found| found["status"]["holder"] == node)
                && (node == "n1" || lab.api.list(Kind::Assignment).iter().all(is_protected))
        };
        until("n2 has them all", || has_all("n2"));
        let (writer, records) = std::sync::mpsc::channel();
        lab.api.follow(
            lab.api.cluster.watch::<Plain>(Kind::Node, Scope::default()),
            move |change| {
                if let Change::Applied(Plain { metadata }) = change {
                    for transfer in LabelTransfer::all_in(&metadata.annotations) {
                        let is_gone = transfer
                            .addresses
                            .iter()
                            .all(|address| !metadata.labels.contains_key(&has_ip(*address)));
                        let _ = writer.send((transfer.heir, is_gone));
                    }
                }
            },
        );

        lab.crash("n2");
        until("n1 has them all", || has_all("n1"));
        assert_eq!(
            records.recv_timeout(seconds(60)),
            Ok(("n1".into(), true)),
            "a record has replaced the labels"
        );
        until("the record and its finalizer are gone", || {
            !metadata("n2").to_string().contains(HANDED_OVER)
        });
        lab.reboot("n2");
        until("n2 stands by", || {
            lab.api
                .list(Kind::Assignment)
                .iter()
                .all(|found| found["spec"]["standbys"] == json!(["n2"]))
        });
        assert!(has_all("n1") && lab.holders(V4) == ["n1"]);
    });
}

#[test]
fn a_long_freeze_of_the_api_and_its_end_move_nothing() {
    scenario(|| {
        let lab = with_own_api();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        let plan = lab.api.assignment(V4)["spec"].clone();
        lab.run.freeze(API_HOST, API_SERVER);
        until("the dead watch is noticed", || {
            lab.run.log(&holder, AGENT).contains("the API does not answer")
        });
        throughout(seconds(EVERY_TIMER), "the holder keeps them", || lab.only(&holder, &BOTH));
        lab.run.thaw(API_HOST, API_SERVER);
        until("the API answers", || lab.api.get(Kind::Node, &holder).is_object());
        lab.create_service("after", "");
        lab.addresses_of("after");
        throughout(seconds(5), "the plan stands", || lab.api.assignment(V4)["spec"] == plan);
        traffic.assert_unbroken(&[&holder]);
    });
}

#[test]
fn with_the_api_stopped_agents_restart_and_a_dead_holder_is_replaced() {
    scenario(|| {
        let lab = with_own_api();
        let holder = lab.serve_web("");
        for node in &lab.nodes {
            let plan = || {
                std::fs::read_to_string(format!("{}/plan.json", lab.state_dir(node)))
                    .unwrap_or_default()
            };
            until("the plan is on disk", || BOTH.iter().all(|address| plan().contains(address)));
        }
        let traffic = Traffic::to(&BOTH);
        lab.run.kill(API_HOST, API_SERVER);
        for node in &lab.nodes {
            lab.run.kill(node, AGENT);
            lab.run.start(node, AGENT);
        }
        throughout(seconds(EVERY_TIMER), "the holder keeps them", || lab.only(&holder, &BOTH));
        traffic.assert_unbroken(&[&holder]);

        let traffic = Traffic::to(&BOTH);
        lab.crash(&holder);
        traffic.await_answers();
        let heir = found("a living pod answers", || answerer(V4));
        lab.start_api_server(API_HOST);
        assert_eq!(lab.moved(&BOTH, &[&holder]), heir);
        traffic.assert_served_by(&[&holder, &heir]);
    });
}

#[test]
fn a_saved_plan_revives_no_freed_address_and_a_power_cut_loses_no_other() {
    scenario(|| {
        let lab = Setup { own_api: true, ..Setup::bare() }.start();
        lab.serve_web("");
        lab.create_service("kept", "");
        let kept = ["192.0.2.65", "2001:db8::101"];
        lab.settled(&kept);
        lab.move_to(&BOTH, "n3");
        let saved = || {
            std::fs::read_to_string(format!("{}/plan.json", lab.state_dir("n3")))
                .unwrap_or_default()
        };
        until("n3 has saved that it holds them", || {
            let plans = items(&serde_json::from_str::<Value>(&saved()).unwrap()["plans"]);
            BOTH.iter().all(|address| {
                plans.iter().any(|plan| plan["address"] == *address && plan["holder"] == "n3")
            })
        });
        lab.crash("n3");
        lab.api.kubectl("delete service web");
        within(seconds(180), "the reservation has ended", || {
            std::thread::sleep(seconds(1));
            BOTH.iter().all(|address| lab.api.assignment(address).is_null()).then_some(())
        });
        LAN.mend("n3");
        lab.run.start("n3", AGENT);
        throughout(seconds(8), "no node has them", || {
            BOTH.iter().all(|address| lab.holders(address).is_empty())
        });
        assert!(
            saved().contains(V4) && lab.run.log("n3", AGENT).contains("until the API confirms it")
        );

        lab.run.kill(API_HOST, API_SERVER);
        for node in &lab.nodes {
            lab.crash(node);
        }
        for node in &lab.nodes {
            lab.reboot(node);
        }
        lab.start_api_server(API_HOST);
        lab.settled(&kept);
        until("n3 has forgotten the freed ones", || !saved().contains(V4));
        assert!(BOTH.iter().all(|address| lab.holders(address).is_empty()));
    });
}

#[test]
fn a_holder_that_loses_only_the_api_lets_go_in_good_order() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        lab.move_to(&BOTH, "n3");
        until("the drains have ended", || {
            BOTH.iter().all(|address| lab.draining(address).is_empty())
        });
        let traffic = Traffic::to(&BOTH);
        MANAGEMENT.cut("n3");
        let heir = lab.moved(&BOTH, &["n3"]);
        assert!(lab.only(&heir, &BOTH), "the old holder was told on the wire");
        MANAGEMENT.mend("n3");
        until("it stands by", || lab.standbys(V4).contains(&"n3".into()));
        traffic.assert_unbroken(&["n3", &heir]);
    });
}

#[test]
fn restarting_every_program_in_turn_loses_nothing() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        until("the pool has counted", || lab.api.get(Kind::Pool, "lan")["status"]["used"] == 2);
        until("each agent has heard from its routers", || {
            lab.api.list(Kind::Report).iter().all(|report| report["spec"]["reach"].is_array())
        });
        // A request is logged after it is answered.
        until("nothing more is written", || {
            std::thread::sleep(millis(300));
            lab.take_requests()
                .iter()
                .all(|request| !request.writes() || request.resource == "leases")
        });
        for (node, program) in
            lab.run.list().iter().filter(|(_, name)| [AGENT, OPERATOR].contains(&name.as_str()))
        {
            lab.run.stop(node, program);
            lab.run.start(node, program);
            lab.await_ready(node, program);
        }
        lab.run.kill(&holder, AGENT);
        throughout(seconds(8), "the kernel serves alone", || lab.only(&holder, &BOTH));
        lab.run.start(&holder, AGENT);
        throughout(seconds(15), "the new agent renews them", || lab.only(&holder, &BOTH));
        traffic.assert_unbroken(&[&holder]);
        let written = lab
            .take_requests()
            .into_iter()
            .filter(|request| request.writes() && request.resource != "leases");
        assert_eq!(
            written
                .filter(|request| request.resource != "events")
                .map(|request| request.resource)
                .collect::<Vec<_>>(),
            [""; 0]
        );
    });
}

#[test]
fn a_frozen_agents_addresses_lapse_before_another_node_takes_them() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = BOTH.map(|address| Traffic::to(&[address]));
        lab.run.freeze(&holder, AGENT);
        // The kernel drops each family's address at its own time, so two standbys may take one
        // each. The operator then brings them together.
        let takers = std::thread::scope(|scope| {
            let nodes = &lab.nodes;
            let holder = &holder;
            let taker = move |address| {
                let other = || nodes.iter().find(|node| *node != holder && net::has(node, address));
                let taker = closely(PATIENCE, "another node has it", other);
                assert!(!net::has(holder, address));
                taker
            };
            BOTH.map(|address| scope.spawn(move || taker(address)))
                .map(|thread| thread.join().unwrap())
        });
        let heir = lab.moved(&BOTH, &[&holder]);
        lab.run.thaw(&holder, AGENT);
        throughout(seconds(3), "the agent that woke takes nothing back", || lab.only(&heir, &BOTH));
        assert!(takers.contains(&&heir), "{takers:?} took the addresses, and {heir} has them");
        for (traffic, taker) in traffic.into_iter().zip(takers) {
            let mut nodes = vec![holder.as_str(), taker, &heir];
            nodes.dedup();
            traffic.assert_served_by(&nodes);
        }
    });
}

#[test]
fn a_planned_move_refuses_no_new_connection() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        lab.move_to(&BOTH, "n1");
        let traffic = [CLIENT, FAR].map(|from| Traffic::connections(from, &BOTH));
        for node in ["n2", "n3", "n1"] {
            lab.move_to(&BOTH, node);
            traffic.iter().for_each(Traffic::await_answers);
        }
        for traffic in traffic {
            traffic.assert_accepted_by(&["n1", "n2", "n3", "n1"]);
        }
    });
}

#[test]
fn the_holders_node_object_is_deleted() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        lab.api.kubectl(&format!("delete node {holder}"));
        let heir = lab.moved(&BOTH, &[&holder]);
        until("only the heir has them", || lab.only(&heir, &BOTH));
        lab.register(&holder);
        until("it stands by", || lab.standbys(V6).contains(&holder));
        traffic.assert_served_by(&[&holder, &heir]);
    });
}

#[test]
fn labels_addresses_and_assignments_that_someone_edits_are_put_right() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        let other = lab.other_than(&[&holder]);
        for address in BOTH {
            let label = label_of(address);
            let name = name_of(address);
            lab.api.kubectl(&format!("label node {holder} {label}-"));
            assert_eq!(lab.settled(&BOTH), holder);
            lab.api.kubectl(&format!("delete vip {name}"));
            assert_eq!(lab.settled(&BOTH), holder);
            lab.api.kubectl(&format!(
                "patch vip {name} --subresource=status --type=merge -p '{}'",
                json!({"status": {"holder": other}})
            ));
            assert_eq!(lab.settled(&BOTH), holder);
            let edit = format!(
                "patch vip {name} --type=merge -p '{}'",
                json!({"spec": {"holder": other}})
            );
            assert!(lab.api.try_kubectl(&edit, "").errors.contains("set spec.successor"));
        }
        assert!(lab.api.take_doubled_labels().is_empty());
        traffic.assert_unbroken(&[&holder]);

        lab.api.kubectl(&format!(
            "label node {other} {}=true {}=true",
            label_of(V6),
            label_of("192.0.2.77")
        ));
        until("the false labels are gone", || {
            lab.api.labelled(V6) == [holder.clone()] && lab.api.labelled("192.0.2.77").is_empty()
        });
        let doubled = found("the watch has seen it", || {
            Some(lab.api.take_doubled_labels()).filter(|all| !all.is_empty())
        });
        assert!(
            doubled.iter().all(|seen| seen.starts_with(&format!("{} on ", label_of(V6)))),
            "{doubled:?}"
        );
        net::ip(&holder, &format!("addr del {V4}/32 dev lo\naddr del {V6}/128 dev lo"));
        assert_eq!(lab.settled(&BOTH), holder);
        assert_eq!(lab.api.published("web"), BOTH);
    });
}

/// The whole lab runs on one core, which has four busy programs besides. The other scenarios keep
/// the other cores.
#[test]
fn saturated_cores_move_nothing() {
    scenario(|| {
        sandbox::keep_to_one_core();
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        for number in 0..4 * std::thread::available_parallelism().unwrap().get() {
            let mut spin = holdfast_e2e::lab::tools::command("sh");
            spin.args(["-c", "while :; do :; done"]);
            lab.run.launch(SWITCH, &format!("spin{number}"), spin);
        }
        throughout(seconds(60), "the holder keeps them", || lab.only(&holder, &BOTH));
        traffic.assert_unbroken(&[&holder]);
    });
}
