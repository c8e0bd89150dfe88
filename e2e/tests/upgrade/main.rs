//! A cluster of the latest release is upgraded one program at a time, under traffic.
//! `make test-upgrade` builds that release from git history.

mod egress;
mod stored;

use std::collections::BTreeMap;

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::judge::Traffic;
use holdfast_e2e::lab::net::{self, CLIENT, FAR, LAN};
use holdfast_e2e::lab::routers::{Make, Router, next_hops};
use holdfast_e2e::lab::sandbox::scenario;
use holdfast_e2e::lab::tools;
use holdfast_e2e::lab::traffic;
use holdfast_e2e::lab::wait::{millis, seconds, throughout, until};
use holdfast_e2e::lab::*;

const EGRESS: [&str; 2] = ["192.0.2.51", "2001:db8::51"];
const ROUTED: [&str; 2] = ["198.18.0.64", "2001:db8:100::40"];

fn layer2_addresses() -> Vec<&'static str> {
    [BOTH, EGRESS, API_VIPS].concat()
}

fn all_addresses() -> Vec<&'static str> {
    [layer2_addresses(), ROUTED.into()].concat()
}

fn apply_lan_pool(lab: &Lab, more: &str) {
    let egress = format!(
        "[{{name: four, address: {}}}, {{name: six, address: \"{}\"}}]",
        EGRESS[0], EGRESS[1]
    );
    lab.apply_pool(
        "lan",
        &format!("{POOL}, egress: {egress}, controlPlane: {{addresses: {API_VIPS:?}}}, {more}"),
    );
}

/// Static pods, Services by ARP and by BGP, egress and the control plane, all on the released
/// programs.
fn released_cluster() -> Lab {
    let lab = Setup { control_plane: true, released: true, ..Setup::default() }.wire();
    for node in &lab.nodes {
        lab.start_static_pod(node, "");
    }
    lab.start_api_servers();
    lab.install();
    lab.api.apply(
        &Router::of(Make::Bird).start(&lab.run, &lab.nodes).peer("tor", "gracefulRestart: 30s"),
    );
    lab.api.kubectl("wait --for=condition=Ready bgppeers --all");
    apply_lan_pool(&lab, "");
    lab.apply_pool(
        "routed",
        &format!(
            "mode: BGP, addresses: {ROUTED:?}, bgp: {{singleActive: true}}, autoAssign: false"
        ),
    );
    lab.create_service("web", "");
    lab.create_service("routed", "metadata: {annotations: {holdfast.dev/pool: routed}}");
    lab.await_proxies(&[BOTH, ROUTED].concat());
    lab
}

fn gather(lab: &Lab, node: &str) {
    for addresses in
        [&BOTH[..], &ROUTED, &EGRESS[..1], &EGRESS[1..], &API_VIPS[..1], &API_VIPS[1..]]
    {
        lab.settled(addresses);
        lab.move_to(addresses, node);
    }
    until("the router has followed", || ROUTED.iter().all(|address| next_hops(address) == [node]));
}

/// Replays what `ip monitor` saw, and fails if the kernel was ever without one of the addresses,
/// however briefly.
fn assert_never_absent(changes: &str, node: &str, mut copies: BTreeMap<String, Vec<String>>) {
    for line in changes.lines() {
        let mut words =
            line.split_whitespace().skip_while(|word| !word.starts_with("inet")).skip(1);
        let address = words.next().and_then(|word| word.split('/').next()).unwrap_or_default();
        let Some(present) = copies.get_mut(address) else { continue };
        let device = line.trim_start_matches("Deleted ").split_whitespace().nth(1).unwrap();
        let peer = line.split_whitespace().skip_while(|word| *word != "peer").nth(1);
        let copy = format!("{device}{}", peer.unwrap_or_default());
        present.retain(|other| *other != copy);
        if !line.starts_with("Deleted") {
            present.push(copy);
        }
        assert!(!present.is_empty(), "{node} was without {address} after: {line}");
    }
}

/// With every address on `node`, runs `upgrade`. No packet is lost, and nothing moves or changes
/// its address.
fn without_a_gap(lab: &Lab, node: &str, upgrade: impl FnOnce()) {
    gather(lab, node);
    let terms = || {
        all_addresses()
            .iter()
            .map(|address| lab.api.assignment(address)["spec"]["term"].clone())
            .collect::<Vec<_>>()
    };
    let before = terms();
    let copies = all_addresses()
        .into_iter()
        .map(|address| (address.into(), vec![net::device_of(node, address).unwrap()]))
        .collect();
    let mut monitor = tools::command("ip");
    monitor.args(["-oneline", "monitor", "address"]);
    lab.run.launch(node, "monitor", monitor);
    let traffic = [Traffic::to(&BOTH), Traffic::datagrams(FAR, &ROUTED, millis(10))];

    upgrade();
    // The wait is longer than it takes the new programs to renew every address.
    throughout(seconds(9), "nothing moves", || lab.only(node, &all_addresses()));

    for traffic in traffic {
        traffic.assert_unbroken(&[node]);
    }
    lab.run.stop(node, "monitor");
    assert_never_absent(&lab.run.log(node, "monitor"), node, copies);
    assert_eq!(terms(), before);
    assert_eq!(lab.settled(&all_addresses()), node);
    assert_eq!([lab.api.published("web"), lab.api.published("routed")], [BOTH, ROUTED]);
    for vip in API_VIPS {
        assert!(lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT)));
    }
}

fn fails_over_from(lab: &Lab, node: &str) {
    gather(lab, node);
    let traffic = Traffic::to(&BOTH);
    LAN.cut(node);
    for address in all_addresses() {
        lab.moved(&[address], &[node]);
    }
    assert!(traffic.finish().iter().all(|flow| flow.nodes.last().is_some_and(|last| last != node)));
    LAN.mend(node);
    until("it has let go", || all_addresses().iter().all(|address| !net::has(node, address)));
    until("its session is up", || {
        lab.api.get(Kind::Report, node)["spec"]["peerings"][0]["established"] == true
    });
}

fn upgrade_operators(lab: &Lab) {
    for node in lab.operators() {
        lab.upgrade(node, OPERATOR);
    }
}

fn upgrade_node(lab: &Lab, node: &str) {
    lab.upgrade(node, AGENT);
    lab.upgrade(node, STATIC_POD);
}

/// No IPv4 address is left on the link or with global scope, where it could become a source.
fn assert_out_of_sight(node: &str) {
    let global = net::shell(node, "ip -4 -oneline address show scope global");
    assert!(
        all_addresses().iter().all(|address| !global.contains(&format!(" {address}/"))),
        "{global}"
    );
}

#[test]
fn with_the_operators_first_nothing_is_lost_and_mixed_agents_fail_over() {
    scenario(|| {
        let lab = released_cluster();
        without_a_gap(&lab, "n2", || {
            lab.api.kubectl("apply -k config");
            upgrade_operators(&lab);
            upgrade_node(&lab, "n2");
        });
        assert_out_of_sight("n2");
        fails_over_from(&lab, "n2");
        upgrade_node(&lab, "n1");
        fails_over_from(&lab, "n3");
        without_a_gap(&lab, "n3", || upgrade_node(&lab, "n3"));
        assert_out_of_sight("n3");
    });
}

#[test]
fn with_the_agents_first_and_the_definitions_last_nothing_is_lost() {
    scenario(|| {
        let lab = released_cluster();
        without_a_gap(&lab, "n3", || {
            for node in &lab.nodes {
                lab.upgrade(node, STATIC_POD);
                lab.upgrade(node, AGENT);
            }
        });
        lab.take_requests();
        // Each agent tries the fields that the old definition drops again every ten seconds.
        let mut writes = 0;
        throughout(seconds(2), "no agent keeps writing those fields", || {
            let requests = lab.take_requests().into_iter();
            writes += requests.filter(|it| it.resource == "vipnodes" && it.writes()).count();
            writes <= lab.nodes.len()
        });
        fails_over_from(&lab, "n3");
        without_a_gap(&lab, "n2", || {
            upgrade_operators(&lab);
            lab.api.kubectl("apply -k config");
        });
        assert_out_of_sight("n2");

        // The first release had its addresses on the link. Addresses go from there to `lo` without
        // a gap.
        apply_lan_pool(&lab, "attach: Link");
        until("they are on the link", || {
            layer2_addresses().iter().all(|address| {
                let copies =
                    net::addresses("n2").into_iter().filter(|(ip, _)| ip.to_string() == *address);
                copies.map(|(_, device)| device).eq([LAN.link])
            })
        });
        without_a_gap(&lab, "n2", || apply_lan_pool(&lab, ""));
        assert_out_of_sight("n2");
    });
}

/// Installs a chart in `tools`, which puts Holdfast's pods in `namespace`, and upgrades it in each
/// of the usual ways.
fn a_helm_release_is_upgraded_where_it_is(chart: &str, namespace: &str) {
    let lab = Setup { nodes: 0, ..Setup::default() }.wire();
    lab.start_api_servers();
    lab.api.shell(&format!(
        "helm3 install holdfast {chart} -n tools --create-namespace --set operator.port=9700"
    ));
    let ours =
        format!("namespace/{namespace} daemonset/holdfast-agent deployment/holdfast-operator");
    let objects = || {
        lab.api.kubectl(&format!(
            "get -n {namespace} {ours} -o jsonpath='{{..metadata.uid}} {{..deletionTimestamp}}'"
        ))
    };
    let before = objects();
    for (helm, values) in [
        ("helm3", "--reuse-values"),
        ("helm3", "--reset-then-reuse-values"),
        ("helm4", "--reset-then-reuse-values"),
    ] {
        lab.api.shell(&format!("{helm} upgrade holdfast config/chart -n tools {values}"));
        assert_eq!(objects(), before, "after {helm} {values}");
        let operator =
            lab.api.kubectl(&format!("get -n {namespace} deployment/holdfast-operator -o yaml"));
        assert!(operator.contains("9700") && operator.contains("HOLDFAST_NAMESPACE"), "{operator}");
        assert!(operator.contains(concat!("holdfast:", env!("CARGO_PKG_VERSION"))), "{operator}");
    }
}

#[test]
fn after_helm_upgrade_the_operator_brings_the_definitions_and_no_new_field_is_dropped_before() {
    scenario(|| {
        let lab = Setup { nodes: 1, holdfast: false, ..Setup::bare() }.wire();
        lab.start_api_servers();
        lab.api.shell("helm3 install holdfast $HOLDFAST_RELEASED/config/chart");
        let upgrade =
            "helm3 upgrade holdfast config/chart --set 'pools.lan.addresses={192.0.2.64}'";
        let with_new_field = format!("{upgrade} --set pools.lan.connections.spread=true");
        let said = lab.api.shell(&format!("! {with_new_field} 2>&1"));
        assert!(
            said.contains("spec.connections.spread is newer than the cluster's CRDs"),
            "{said}"
        );
        lab.api.shell(upgrade);
        lab.api.complete_installation();
        lab.start_nodes();
        lab.start_holdfast();
        until("the API serves the new field", || {
            lab.api.try_kubectl("explain vippools.spec.connections.spread", "").code == Some(0)
        });
        lab.api.shell(&with_new_field);
        assert_eq!(lab.api.get(Kind::Pool, "lan")["spec"]["connections"]["spread"], true);
    });
}

#[test]
fn a_helm_release_of_the_latest_release_is_upgraded_where_it_is() {
    scenario(|| a_helm_release_is_upgraded_where_it_is("$HOLDFAST_RELEASED/config/chart", "tools"));
}

#[test]
fn a_helm_release_of_the_first_release_is_upgraded_where_it_is() {
    scenario(|| {
        a_helm_release_is_upgraded_where_it_is(
            "$HOLDFAST_RELEASED/first/config/chart",
            "holdfast-system",
        )
    });
}
