//! A selected pod's packets leave with its address or do not leave. Where that cannot be helped for
//! a moment, no flow keeps the wrong source.

use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::cilium::{OTHER_APP, SELECTED_APP, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, entries};
use holdfast_e2e::lab::egress_checks::{Flow, assert_sources_among};
use holdfast_e2e::lab::traffic::Connection;

use crate::prelude::*;

/// This node holds no address and has no operator.
const SENDER: &str = "n3";

#[test]
fn no_flow_keeps_a_wrong_source_after_a_reload_a_reboot_a_restart_or_a_new_label() {
    scenario(|| {
        let lab = Lab::with_pods(Setup::only_pods(Network::FlannelVxlan));
        lab.send_out_by("n1", "");
        let mut cases = Cases::of(&lab);
        cases.run(a_holder_without_rules_drops_other_nodes_packets);
        cases.run(flows_that_began_without_rules_do_not_keep_their_source);
        cases.run(a_pod_that_starts_while_the_agent_is_dead_does_not_keep_its_source);
        cases.run(after_a_reboot_pods_are_held_back_until_they_are_listed);
        cases.run(a_stale_saved_plan_does_not_replace_the_right_rules);
        cases.run(a_pod_that_changes_its_entry_keeps_no_old_source);
        cases.run(an_entry_for_every_pod_holds_new_pods_back_while_the_agent_is_dead);
    });
}

/// The sender cannot reach the API until this is dropped, even by a case that fails.
struct NoApi;

impl NoApi {
    fn begin() -> Self {
        MANAGEMENT.cut(SENDER);
        Self
    }
}

impl Drop for NoApi {
    fn drop(&mut self) {
        MANAGEMENT.mend(SENDER);
    }
}

fn flows(pod: &str) -> [Flow; 2] {
    EGRESS.map(|like| Flow::open(pod, like))
}

#[track_caller]
fn await_sources(flows: &[Flow; 2], sources: [&str; 2]) {
    for (flow, source) in flows.iter().zip(sources) {
        flow.await_source(source);
    }
}

/// Waits until the flows are seen at the node's own addresses.
#[track_caller]
fn await_leak(flows: &[Flow; 2], node: &str) {
    let [v4, v6] = LAN.ips(node).map(|ip| ip.to_string());
    await_sources(flows, [&v4, &v6]);
}

/// Sends on the flows, and on new ones of the pod, for a second.
fn keep_sending(pod: &str, running: &[Flow; 2]) {
    throughout(seconds(1), "the pod sends", || {
        for flow in running.iter().chain(&flows(pod)) {
            flow.send();
        }
        true
    });
}

fn a_holder_without_rules_drops_other_nodes_packets(lab: &Lab) {
    let pod = selected_pod(SENDER);
    let running = flows(&pod);
    await_sources(&running, EGRESS);
    outside::forget();
    lab.run.freeze("n1", AGENT);
    lab.reload_firewall("n1");
    keep_sending(&pod, &running);
    lab.run.thaw("n1", AGENT);
    await_sources(&running, EGRESS);
    assert_sources_among(&EGRESS);
}

fn flows_that_began_without_rules_do_not_keep_their_source(lab: &Lab) {
    for node in ["n1", SENDER] {
        let pod = selected_pod(node);
        lab.run.freeze(node, AGENT);
        lab.reload_firewall(node);
        let begun = flows(&pod);
        await_leak(&begun, node);
        let connections = EGRESS.map(|like| Connection::open(&pod, outside::server(like)));
        lab.run.thaw(node, AGENT);
        await_sources(&begun, EGRESS);

        // The server knows these connections by their wrong source, so they can only end.
        outside::forget();
        for mut connection in connections.into_iter().flatten() {
            assert_eq!(connection.ask(), None, "from {node}");
        }
        assert_sources_among(&EGRESS);
    }
}

fn a_pod_that_starts_while_the_agent_is_dead_does_not_keep_its_source(lab: &Lab) {
    lab.run.kill(SENDER, AGENT);
    lab.start_pod(SENDER, "early", SELECTED_APP);
    lab.await_network("early");
    let begun = flows("early");
    keep_sending("early", &begun);
    lab.run.start(SENDER, AGENT);
    await_sources(&begun, EGRESS);
}

fn after_a_reboot_pods_are_held_back_until_they_are_listed(lab: &Lab) {
    let state = lab.state_dir(SENDER);
    lab.run.kill(SENDER, AGENT);
    net::shell(SENDER, &format!("holdfast-agent clean; rm -f {state}/heartbeat.json"));
    // A pod gets another address after a reboot, so the saved plan cannot know it.
    lab.start_pod(SENDER, "reborn", SELECTED_APP);
    lab.await_network("reborn");
    let begun = flows("reborn");
    await_leak(&begun, SENDER);

    let no_api = NoApi::begin();
    lab.run.start(SENDER, AGENT);
    until("new flows are held back", || flows("reborn").iter().all(|new| new.source().is_none()));
    within(seconds(20), "the flows that began before the agent have stopped too", || {
        outside::forget();
        keep_sending("reborn", &begun);
        outside::sources_of_selected_pods().is_empty().then_some(())
    });
    drop(no_api);
    await_sources(&begun, EGRESS);
    assert_sources_among(&EGRESS);
}

fn a_stale_saved_plan_does_not_replace_the_right_rules(lab: &Lab) {
    let state = lab.state_dir(SENDER);
    lab.start_pod(SENDER, "late", OTHER_APP);
    lab.await_network("late");
    lab.run.stop(SENDER, AGENT);
    net::shell(
        SWITCH,
        &format!(
            "cp -a {state} {state}-copy
             mount -t tmpfs -o size=1m small {state}
             cp -a {state}-copy/. {state}"
        ),
    );
    lab.run.start(SENDER, AGENT);
    lab.await_ready(SENDER, AGENT);
    net::shell(SWITCH, &format!("! cat /dev/zero >{state}/filler"));
    lab.relabel_pod("late", SELECTED_APP);
    let running = flows("late");
    await_sources(&running, EGRESS);

    outside::forget();
    lab.run.kill(SENDER, AGENT);
    let no_api = NoApi::begin();
    lab.run.start(SENDER, AGENT);
    until("the agent runs", || {
        keep_sending("late", &running);
        lab.monitor(SENDER, AGENT, "/healthz").is_some()
    });
    keep_sending("late", &running);
    drop(no_api);
    std::fs::remove_file(format!("{state}/filler")).unwrap();
    await_sources(&running, EGRESS);
    assert_sources_among(&EGRESS);
}

fn a_pod_that_changes_its_entry_keeps_no_old_source(lab: &Lab) {
    const NEXT: [&str; 2] = ["192.0.2.52", "2001:db8::52"];
    let next = entries("podSelector: {matchLabels: {app: refunds}}").replace("51", "52");
    let on_n1 = "nodeSelector: {matchLabels: {kubernetes.io/hostname: n1}}";
    lab.apply_pool("refunds", &format!("{next}, {on_n1}"));
    lab.settled(&NEXT);
    for node in ["n1", SENDER] {
        let pod = selected_pod(node);
        let running = flows(&pod);
        await_sources(&running, EGRESS);
        let connections = EGRESS.map(|like| Connection::open(&pod, outside::server(like)));
        outside::forget();
        lab.relabel_pod(&pod, "refunds");
        await_sources(&running, NEXT);
        assert_sources_among(&[EGRESS, NEXT].concat());

        outside::forget();
        for mut connection in connections.into_iter().flatten() {
            assert_eq!(connection.ask(), None, "from {node}");
        }
        assert_sources_among(&NEXT);
        lab.relabel_pod(&pod, SELECTED_APP);
        await_sources(&running, EGRESS);
    }
}

fn an_entry_for_every_pod_holds_new_pods_back_while_the_agent_is_dead(lab: &Lab) {
    lab.start_pod(SENDER, "witness", OTHER_APP);
    lab.apply_pool("out", &entries("namespaceSelector: {}"));
    await_sources(&flows("witness"), EGRESS);

    outside::forget();
    lab.run.kill(SENDER, AGENT);
    lab.start_pod(SENDER, "unheard-of", OTHER_APP);
    lab.await_network("unheard-of");
    let begun = flows("unheard-of");
    keep_sending("unheard-of", &begun);
    lab.run.start(SENDER, AGENT);
    await_sources(&begun, EGRESS);
    assert_sources_among(&EGRESS);
}
