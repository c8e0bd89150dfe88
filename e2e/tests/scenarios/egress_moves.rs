//! An egress address moves, and the pods' connections go on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::cilium::{outside, selected_pod};
use holdfast_e2e::lab::egress::EGRESS;
use holdfast_e2e::lab::egress_checks::assert_sources_among;
use holdfast_e2e::lab::judge::Member;

use crate::egress_pods::{NODES, connections, move_both};
use crate::prelude::*;

/// Answers are lost while neither node has the address, which takes some tens of milliseconds. A
/// flow that waits for anything slower stalls for this long or longer.
const STALL: Duration = millis(400);

#[test]
fn no_planned_move_ends_a_connection_and_with_replication_no_crash_does() {
    scenario(|| {
        let lab = Lab::with_pods(Setup::only_pods(Network::FlannelVxlan));
        lab.send_out_by("n1", "");
        outside::forget();
        let mut cases = Cases::of(&lab);
        cases.run(two_moves_in_a_row_lose_no_new_connection_and_stall_no_flow);
        cases.run(the_new_holder_reuses_no_port_of_a_kept_connection);
        cases.run(replicated_connections_survive_a_move_and_then_a_crash);
        assert_sources_among(&EGRESS);
    });
}

/// Opens a connection every 5 ms while `goes_on`, in each family by turns, and uses each again when
/// twenty newer ones are open. It waits for every answer, so a busy machine only slows it down.
fn keep_opening(goes_on: impl Fn() -> bool) -> io::Result<usize> {
    let mut open = VecDeque::new();
    let mut count = 0;
    while goes_on() {
        let address = EGRESS[count % 2];
        let new = Member::open(outside::server(address))?;
        assert_eq!(new.answer.client, address);
        open.push_back(new);
        if open.len() > 20 {
            open.pop_front().unwrap().fetch(1)?;
        }
        count += 1;
        thread::sleep(millis(5));
    }
    Ok(count)
}

fn two_moves_in_a_row_lose_no_new_connection_and_stall_no_flow(lab: &Lab) {
    let mut flows = Vec::new();
    for node in NODES {
        flows.extend(EGRESS.map(|address| outside::stream(node, address, millis(25))));
    }
    let moving = Arc::new(());
    let openers = NODES.map(|node| {
        let moving = Arc::downgrade(&moving);
        let goes_on = move || moving.strong_count() > 0;
        net::on(&selected_pod(node), || thread::spawn(move || keep_opening(goes_on)))
    });
    let mut kept = connections(&NODES);
    move_both(lab, "n2");
    kept.0.extend(connections(&NODES).0);
    move_both(lab, "n3");
    kept.assert_alive();

    // Some kernels have no nft_dup, and would refuse a whole table that used it.
    assert!(!lab.draining(EGRESS[0]).is_empty());
    for node in NODES {
        let tables = "nft list table ip holdfast-egress; nft list table ip6 holdfast-egress";
        assert!(!net::shell(node, tables).contains("dup to"));
    }

    drop(moving);
    let opened = openers.map(|opener| opener.join().unwrap());
    assert!(opened.iter().all(Result::is_ok), "the pods of {NODES:?} have opened {opened:?}");
    for score in flows.into_iter().flat_map(Traffic::finish) {
        println!("{score}");
        assert!(score.misdirected == 0 && score.outage < STALL, "{score:?}");
    }
}

fn the_new_holder_reuses_no_port_of_a_kept_connection(lab: &Lab) {
    let [far4, far6] = EGRESS.map(outside::address);
    move_both(lab, "n3");
    let mut kept = ConnectionSet::open(&selected_pod("n2"), &[&far4, &far6], traffic::PORT, 400);
    move_both(lab, "n1");
    net::on(&selected_pod("n3"), || {
        for address in EGRESS {
            for number in 0..4000 {
                let opened = Member::open(outside::server(address)).map(|new| new.answer.client);
                assert_eq!(opened.as_deref().ok(), Some(address), "connection {number}");
            }
        }
    });
    kept.assert_alive();
}

fn replicated_connections_survive_a_move_and_then_a_crash(lab: &Lab) {
    let await_copies = |count: usize| {
        until(&format!("the standbys have {count} copies"), || {
            let standbys = lab.standbys(EGRESS[0]);
            let copies = |node: &String| lab.metric(node, "holdfast_replicated_connections");
            standbys.len() == 2 && standbys.iter().all(|node| copies(node) >= count as f64)
        });
    };
    move_both(lab, "n1");
    lab.send_out_by("n1", "connections: {replicate: true}");
    let mut older = connections(&["n1", "n3"]);
    let busy = connections(&["n1", "n3"]).keep_busy();
    // The holder's own pods would die with it, so their connections are not copied.
    await_copies(8);
    // The lab's reverse-path filters are strict, which is no obstacle for egress.
    lab.await_green(&EGRESS);

    move_both(lab, "n2");
    older.assert_alive();
    let mut newer = connections(&["n1", "n3"]);
    await_copies(8);
    newer.assert_alive();

    lab.crash("n2");
    older.assert_alive();
    newer.assert_alive();
    busy.assert_alive();
}
