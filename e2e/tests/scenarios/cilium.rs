//! Holdfast beside Cilium. `make test` runs these with the stand-in, and `make test-cilium` with
//! the real agent.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Change;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use holdfast_e2e::lab::api::{label_of, name_of};
use holdfast_e2e::lab::cilium::{CiliumLab, OUTSIDE, Settings, outside, policy};
use holdfast_e2e::lab::egress::SELECTOR;
use holdfast_e2e::lab::judge::Traffic;
use holdfast_e2e::lab::net::{self, CLIENT, DMZ, LAN, ROUTER};
use holdfast_e2e::lab::traffic;
use holdfast_e2e::lab::wait::{self, millis, seconds, throughout, until};
use holdfast_e2e::lab::{AGENT, API_VIPS, BOTH, OPERATOR, POOL};
use serde_json::json;

use crate::{FLAVOUR, cilium_scenario as scenario};

pub const EGRESS: &str = "192.0.2.51";
const EGRESS_V6: &str = "2001:db8::51";
pub const NODES: [&str; 3] = ["n1", "n2", "n3"];

/// A cluster whose selected pods leave through n1 with [`EGRESS`]. Of several matching nodes,
/// Cilium would take n1.
pub fn with_egress(settings: Settings) -> CiliumLab {
    let cluster = CiliumLab::start(FLAVOUR, settings);
    cluster.lab.apply_pool("out", &format!("egress: [{{name: payments, address: {EGRESS}}}]"));
    cluster.lab.settled(&[EGRESS]);
    cluster.lab.move_to(&[EGRESS], "n1");
    cluster.follow(EGRESS);
    outside::await_source(&NODES, EGRESS);
    await_policies(&cluster, EGRESS, &["True"]);
    outside::forget();
    cluster
}

#[track_caller]
pub fn assert_only_source(address: &str) {
    assert_eq!(outside::sources_of_selected_pods(), BTreeSet::from([address.to_owned()]));
}

#[track_caller]
pub fn await_policies(cluster: &CiliumLab, address: &str, parts: &[&str]) {
    cluster.lab.await_condition(Kind::Assignment, &name_of(address), "PoliciesMatch", parts);
}

#[track_caller]
fn assert_other_pods_leave_as(node: &str, own: std::net::IpAddr) {
    let own = own.to_string();
    let mut source = None;
    until(&format!("the other pod of {node} is answered"), || {
        source = outside::source_of_other_pod(node, &own);
        source.is_some()
    });
    assert_eq!(source, Some(own));
}

#[test]
fn egress_follows_the_address_when_its_gateway_is_cut_off() {
    scenario(|| {
        let cluster = with_egress(Settings::default());
        let lab = &cluster.lab;
        assert_eq!(lab.api.assignment(EGRESS)["status"]["policies"], json!(["out"]));
        let settings =
            ["reconciliationTriggerInterval: 100ms", r"labels: '!has-ip\.holdfast\.dev'"];
        lab.await_holdfast("doctor", 0, &settings);
        // Versions of all kinds come from one counter in etcd, so they give the order of the
        // writes.
        let history = Arc::new(Mutex::new(Vec::new()));
        for kind in [Kind::Node, Kind::CiliumNode] {
            let history = history.clone();
            lab.api.follow(lab.api.cluster.watch::<Plain>(kind, Scope::default()), move |change| {
                if let Change::Applied(Plain { metadata }) = change {
                    let version: u64 = metadata.resource_version.parse().unwrap();
                    let labelled = metadata.labels.contains_key(&label_of(EGRESS));
                    assert!(!labelled || net::has(&metadata.name, EGRESS));
                    history.lock().unwrap().push((version, kind, metadata.name == "n1", labelled));
                }
            });
        }
        let streams = ["n2", "n3"].map(|node| outside::stream(node, EGRESS, millis(10)));

        cluster.cut("n1");
        lab.moved(&[EGRESS], &["n1"]);
        outside::await_source(&["n2", "n3"], EGRESS);
        streams.iter().for_each(Traffic::await_answers);
        assert_only_source(EGRESS);
        let first = |wanted| {
            history
                .lock()
                .unwrap()
                .iter()
                .find(|step| (step.1, step.2, step.3) == wanted)
                .unwrap()
                .0
        };
        let unlabelled =
            first((Kind::Node, true, false)).max(first((Kind::CiliumNode, true, false)));
        assert!(unlabelled < first((Kind::Node, false, true)));
    });
}

#[test]
fn the_cilium_node_follows_the_node_though_cilium_misses_the_changes() {
    scenario(|| {
        let cluster = with_egress(Settings::default());
        let lab = &cluster.lab;
        cluster.stall("n1");
        lab.move_to(&[EGRESS], "n2");
        outside::await_source(&["n2", "n3"], EGRESS);
        lab.move_to(&[EGRESS], "n1");
        until("n1's CiliumNode has the label", || cluster.labelled(EGRESS) == ["n1"]);
        outside::await_source(&NODES, EGRESS);

        cluster.unstall("n1");
        lab.api.kubectl("label node n1 caught=up");
        until("n1's Cilium has caught up", || {
            lab.api.get(Kind::CiliumNode, "n1")["metadata"]["labels"]["caught"] == "up"
        });
        lab.api.kubectl(&format!("label ciliumnode n1 {}-", label_of(EGRESS)));
        lab.api.kubectl(&format!("label ciliumnode n2 {}=true", label_of(EGRESS)));
        until("only n1's CiliumNode has the label", || cluster.labelled(EGRESS) == ["n1"]);
        outside::await_source(&NODES, EGRESS);
        assert_only_source(EGRESS);

        let versions = || {
            NODES.map(|node| {
                lab.api.get(Kind::CiliumNode, node)["metadata"]["resourceVersion"].clone()
            })
        };
        let at_rest = versions();
        throughout(seconds(5), "nobody writes a CiliumNode", || versions() == at_rest);
    });
}

#[test]
fn cilium_finds_an_address_that_was_missing_when_it_last_looked() {
    scenario(|| {
        let cluster = with_egress(Settings::default());
        let lab = &cluster.lab;
        // With no standby, nothing but the address's return can prompt Cilium.
        let entry = format!("{{name: payments, address: {EGRESS}}}");
        lab.apply_pool(
            "out",
            &format!(
                "egress: [{entry}], nodeSelector: {{matchLabels: {{kubernetes.io/hostname: n1}}}}"
            ),
        );
        until("n1 has no standby", || lab.standbys(EGRESS).is_empty());
        let make_cilium_look = |round: &str| {
            lab.api.kubectl(&format!("label --overwrite node n2 round={round}"));
            let pod = holdfast_e2e::lab::cilium::selected_pod("n3");
            until("Cilium drops the traffic", || {
                traffic::Connection::open(&pod, outside::server(EGRESS)).is_none()
            });
        };

        lab.run.kill("n1", AGENT);
        until("the address has lapsed", || !net::has("n1", EGRESS));
        make_cilium_look("lapsed");
        lab.run.start("n1", AGENT);
        outside::await_source(&NODES, EGRESS);

        lab.run.freeze("n1", AGENT);
        net::ip(
            "n1",
            &format!("addr del {EGRESS}/32 dev {}", net::device_of("n1", EGRESS).unwrap()),
        );
        make_cilium_look("removed");
        lab.run.thaw("n1", AGENT);
        outside::await_source(&NODES, EGRESS);
        assert_only_source(EGRESS);
    });
}

#[test]
fn pods_that_no_policy_selects_never_leave_with_a_vip() {
    scenario(|| {
        // Cilium counts the documentation ranges as private. This range is retired, and the lab has
        // no route out.
        let public = "192.88.99.51";
        let low = "198.19.0.51";
        let cluster = CiliumLab::start(FLAVOUR, Settings { dmz: true, ..Settings::default() });
        let lab = &cluster.lab;
        let on_n1 = "nodeSelector: {matchLabels: {kubernetes.io/hostname: n1}}";
        net::ip(ROUTER, &format!("route add {public} dev eth0"));
        lab.apply_pool(
            "public",
            &format!("egress: [{{name: a, address: {public}}}], interface: eth0, {on_n1}"),
        );
        lab.settled(&[public]);
        cluster.follow(public);
        outside::await_source(&NODES, public);
        // Cilium takes a while to build a new masquerade address into its datapath.
        let own = LAN.ips("n1")[0];
        assert_other_pods_leave_as("n1", own);
        throughout(seconds(15), "the other pod leaves as its node", || {
            outside::source_of_other_pod("n1", public)
                .is_none_or(|source| source == own.to_string())
        });

        let own = "198.19.0.101";
        net::ip(
            "n1",
            &format!("addr del {}/24 dev eth1\naddr add {own}/24 dev eth1", DMZ.ips("n1")[0]),
        );
        net::ip("n1", &format!("route add {} via {}", OUTSIDE[0], DMZ.ips(ROUTER)[0]));
        until("the other pod leaves by the second link", || {
            outside::source_of_other_pod("n1", low).is_some_and(|source| source == own)
        });
        lab.apply_pool("low", &format!("egress: [{{name: b, address: {low}}}], {on_n1}"));
        lab.settled(&[low]);
        cluster.follow(low);
        outside::await_source(&NODES, low);
        outside::forget();
        throughout(seconds(15), "the other pod leaves as its node", || {
            outside::source_of_other_pod("n1", low).is_none_or(|source| source == own)
        });
        assert_eq!(outside::sources_of_other_pods(), BTreeSet::from([own.to_owned()]));
    });
}

#[test]
fn a_node_whose_cilium_is_stopped_is_passed_over() {
    scenario(|| {
        let cluster = with_egress(Settings::default());
        let lab = &cluster.lab;
        let [first, second] = <[String; 2]>::try_from(lab.standbys(EGRESS)).unwrap();
        cluster.stop_cilium(&first);
        lab.await_holdfast("doctor", 3, &[&format!("node {first} (CiliumNotRunning)")]);
        await_policies(&cluster, EGRESS, &["False CiliumNotRunning", &first]);
        until("it is the last standby", || lab.standbys(EGRESS) == [second.as_str(), &first]);
        let refusal = lab.api.try_kubectl(&format!("holdfast move {EGRESS} {first}"), "");
        assert!(
            refusal.code == Some(1) && refusal.errors.contains("Cilium agent is not running"),
            "{refusal:?}"
        );
        lab.edit(Kind::Assignment, EGRESS, &format!("spec: {{successor: {first}}}"));
        until("the operator refuses too", || lab.api.events(EGRESS).contains("CiliumNotRunning"));
        assert_eq!(lab.settled(&[EGRESS]), "n1");

        cluster.cut("n1");
        assert_eq!(lab.moved(&[EGRESS], &["n1"]), second);
        outside::await_source(&[&second], EGRESS);
        cluster.heal("n1");
        cluster.start_cilium(&first);
        outside::await_source(&NODES, EGRESS);

        // The holder's Cilium may only be restarting, and its last rules go on working.
        let stream = outside::stream(&first, EGRESS, millis(10));
        throughout(seconds(3), "the address stays", || lab.holders(EGRESS) == [second.as_str()]);
        cluster.stop_cilium(&second);
        await_policies(&cluster, EGRESS, &["False CiliumNotRunning", &second]);
        assert_eq!(lab.api.try_kubectl("holdfast doctor", "").code, Some(3));
        throughout(seconds(10), "the address stays", || lab.holders(EGRESS) == [second.as_str()]);
        stream.assert_flawless();
        wait::within(seconds(120), "the address has left", || {
            lab.agreed(EGRESS).filter(|holder| *holder != second)
        });
        outside::await_source(&["n1", &first], EGRESS);
        cluster.start_cilium(&second);
        await_policies(&cluster, EGRESS, &["True"]);
        assert_only_source(EGRESS);
    });
}

#[test]
fn the_address_goes_on_from_a_standby_whose_cilium_has_just_stopped() {
    scenario(|| {
        let cluster = with_egress(Settings::default());
        let lab = &cluster.lab;
        let [first, second] = <[String; 2]>::try_from(lab.standbys(EGRESS)).unwrap();
        // Without an operator, the plan cannot pass the standby over.
        lab.operators().iter().for_each(|node| lab.run.freeze(node, OPERATOR));
        cluster.stop_cilium(&first);
        cluster.cut("n1");
        wait::closely_until("the standby has taken over", || net::has(&first, EGRESS));
        lab.operators().iter().for_each(|node| lab.run.thaw(node, OPERATOR));
        wait::within(seconds(30), "it has gone on", || {
            lab.agreed(EGRESS).filter(|node| *node == second)
        });
        outside::await_source(&[&second], EGRESS);
        assert_only_source(EGRESS);
    });
}

#[test]
fn ipv6_egress_works_once_the_conditions_cures_are_followed() {
    scenario(|| {
        let cluster = CiliumLab::start(FLAVOUR, Settings::default());
        let lab = &cluster.lab;
        let entry = format!("egress: [{{name: six, address: \"{EGRESS_V6}\"}}]");
        lab.apply_pool("out", &entry);
        let holder = lab.settled(&[EGRESS_V6]);
        let selector = json!({"matchLabels": {label_of(EGRESS_V6): "true"}});
        let named =
            policy("six", &OUTSIDE[1..], json!({"nodeSelector": selector, "egressIP": EGRESS_V6}));
        assert!(lab.api.try_kubectl("apply -f -", &named).errors.contains("ipv4"));

        lab.api.apply_yaml(&policy("six", &OUTSIDE[1..], json!({"nodeSelector": selector})));
        outside::await_source(&NODES, &LAN.ips(&holder)[1].to_string());
        await_policies(&cluster, EGRESS_V6, &["False WrongSource", "attach: Link"]);
        lab.apply_pool("out", &format!("{entry}, attach: Link"));
        outside::await_source(&NODES, EGRESS_V6);
        await_policies(&cluster, EGRESS_V6, &["True"]);

        lab.api.apply_yaml(&policy(
            "six",
            &OUTSIDE[1..],
            json!({"nodeSelector": selector, "interface": "mgmt0"}),
        ));
        await_policies(&cluster, EGRESS_V6, &["False WrongSource", "interface: eth0"]);
        lab.api.apply_yaml(&policy(
            "six",
            &OUTSIDE[1..],
            json!({"nodeSelector": selector, "interface": "eth0"}),
        ));
        await_policies(&cluster, EGRESS_V6, &["True"]);
        outside::await_source(&NODES, EGRESS_V6);
        // Cilium acts on the last edit up to a second later. If it did so during the move, the old
        // holder would have lost the address and still have its label, and Cilium would take the
        // node's own address. docs/tested.md lists that fault.
        throughout(seconds(2), "the address stays", || lab.only(&holder, &[EGRESS_V6]));

        outside::forget();
        let rest: Vec<_> = NODES.into_iter().filter(|node| *node != holder).collect();
        let stream = outside::stream(rest[0], EGRESS_V6, millis(10));
        lab.move_to(&[EGRESS_V6], rest[1]);
        outside::await_source(&NODES, EGRESS_V6);
        cluster.cut(rest[1]);
        let heir = lab.moved(&[EGRESS_V6], &[rest[1]]);
        outside::await_source(&[&holder, rest[0]], EGRESS_V6);
        stream.finish();
        assert_only_source(EGRESS_V6);
        assert_other_pods_leave_as(&heir, LAN.ips(&heir)[1]);

        net::ip(&heir, "addr add 2001:db8::999/64 dev eth0 nodad");
        await_policies(&cluster, EGRESS_V6, &["False WrongSource", "newer"]);
    });
}

#[test]
fn a_services_address_has_no_node_ports_and_reloads_nothing() {
    scenario(|| {
        let cluster = CiliumLab::start(FLAVOUR, Settings::default());
        let lab = &cluster.lab;
        let ports = "ports: [{name: tcp, port: 80, nodePort: 30080}]";
        cluster.create_service(
            "other",
            &format!("spec: {{type: NodePort, allocateLoadBalancerNodePorts: null, {ports}}}"),
            "n3",
        );
        for ip in LAN.ips("n1") {
            until("the node port answers", || {
                traffic::ask(CLIENT, &ip.to_string(), 30080).is_some()
            });
        }
        let datapaths = || NODES.map(|node| cluster.datapath(node));
        let before = datapaths();

        lab.apply_pool("lan", POOL);
        cluster.create_service("web", "", "n3");
        lab.settled(&BOTH);
        for node in ["n1", "n2"] {
            lab.move_to(&BOTH, node);
            for address in BOTH {
                until(&format!("{address} answers"), || traffic::answerer(address).is_some());
                assert_eq!(traffic::ask(CLIENT, address, 30080), None, "{address} has a node port");
            }
        }
        // The traffic runs for longer than an address lasts unless it is renewed.
        let traffic = Traffic::to(&BOTH);
        throughout(seconds(22), "no datapath is reloaded", || datapaths() == before);
        lab.run.stop("n2", AGENT);
        lab.run.start("n2", AGENT);
        lab.await_ready("n2", AGENT);
        for score in traffic.assert_flawless() {
            assert_eq!(score.pods, ["n3".to_owned()].into());
        }

        lab.run.kill("n2", AGENT);
        until("the addresses have lapsed on n2", || {
            BOTH.iter().all(|address| !net::has("n2", address))
        });
        let heir = lab.settled(&BOTH);
        lab.run.stop(&heir, AGENT);
        net::shell(&heir, "holdfast-agent clean");
        assert!(BOTH.iter().all(|address| !net::has(&heir, address)));
    });
}

#[test]
fn addresses_move_and_fail_over_behind_the_host_firewall() {
    scenario(|| {
        let cluster = with_egress(Settings { host_firewall: true, ..Settings::default() });
        let lab = &cluster.lab;
        lab.apply_pool("lan", POOL);
        cluster.create_service("web", "", "n3");
        lab.settled(&BOTH);
        let all = [EGRESS, BOTH[0], BOTH[1]];
        let await_traffic = |nodes: &[&str]| {
            outside::await_source(nodes, EGRESS);
            for address in BOTH {
                until(&format!("{address} answers"), || traffic::answerer(address).is_some());
            }
        };
        lab.move_to(&[EGRESS], "n2");
        lab.move_to(&BOTH, "n2");
        await_traffic(&NODES);

        cluster.cut("n2");
        for address in all {
            lab.moved(&[address], &["n2"]);
        }
        await_traffic(&["n1", "n3"]);
        cluster.heal("n2");
        until("n2 has let go", || all.iter().all(|address| !net::has("n2", address)));
        await_traffic(&NODES);
        assert_only_source(EGRESS);
    });
}

#[test]
fn a_policy_written_for_kube_vip_works_and_stale_copies_of_its_label_go() {
    scenario(|| {
        let cluster =
            CiliumLab::start(FLAVOUR, Settings { control_plane: true, ..Settings::default() });
        let lab = &cluster.lab;
        let vip = API_VIPS[0];
        lab.api.kubectl(&format!("label node n1 n2 n3 kube-vip.io/has-ip={vip}"));
        cluster.follow_control_plane();
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{vip}]}}"));
        lab.settled(&[vip]);
        for node in ["n3", "n2"] {
            lab.move_to(&[vip], node);
            until("only the holder has the label", || {
                let carriers =
                    lab.api.kubectl("get nodes,ciliumnodes -l kube-vip.io/has-ip -o name");
                carriers == format!("node/{node}\nciliumnode.cilium.io/{node}\n")
            });
            outside::await_source(&NODES, vip);
            // Cilium delivers a pod's packets to its own node only at addresses that it knows.
            for pod in NODES.map(holdfast_e2e::lab::cilium::other_pod) {
                until(&format!("{pod} reaches the API at {vip}"), || {
                    lab.is_ready_at(&pod, traffic::at(vip, 6443))
                });
            }
        }
        await_policies(&cluster, vip, &["True"]);
    });
}

#[test]
fn for_an_entry_with_a_selector_the_operator_writes_repairs_and_deletes_the_policy() {
    scenario(|| {
        let cluster = CiliumLab::start(FLAVOUR, Settings::default());
        let lab = &cluster.lab;
        let name = format!("holdfast-{EGRESS}");
        let entry =
            |fields: &str| format!("egress: [{{name: payments, address: {EGRESS}, {fields}}}]");
        let namespace = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}";
        lab.apply_pool(
            "out",
            &entry(&format!("{SELECTOR}, {namespace}, destinations: [{}]", OUTSIDE[0])),
        );
        outside::await_source(&NODES, EGRESS);
        await_policies(&cluster, EGRESS, &["True"]);
        until("the status counts the pods", || {
            lab.api.assignment(EGRESS)["status"]["selectedPods"] == 3
        });
        for node in NODES {
            until("Cilium alone carries it", || {
                !net::shell(node, "nft list tables").contains("holdfast-egress")
            });
            assert_other_pods_leave_as(node, LAN.ips(node)[0]);
        }
        // The stand-in does not pass nftables by, so Holdfast's rules may have carried it so far.
        outside::await_source(&NODES, EGRESS);

        outside::forget();
        let holder = lab.settled(&[EGRESS]);
        cluster.cut(&holder);
        outside::await_source(
            &NODES.into_iter().filter(|node| *node != holder).collect::<Vec<_>>(),
            EGRESS,
        );
        assert_only_source(EGRESS);
        cluster.heal(&holder);

        // This comes after the check of the sources. Cilium may apply the wrong policy even after
        // it has been repaired, and pods then leave with their node's address for one trigger
        // interval.
        let written = lab.api.get(Kind::CiliumPolicy, &name)["spec"].clone();
        let heir = lab.settled(&[EGRESS]);
        assert_eq!(
            written["egressGateway"]["nodeSelector"],
            json!({"matchLabels": {"kubernetes.io/hostname": heir}})
        );
        lab.edit(
            Kind::CiliumPolicy,
            &name,
            "spec: {destinationCIDRs: [198.18.0.0/24], egressGateway: {nodeSelector: {matchLabels: {a: b}}}}",
        );
        until("it is repaired", || lab.api.get(Kind::CiliumPolicy, &name)["spec"] == written);
        outside::await_source(&NODES, EGRESS);

        lab.apply_pool("out", &entry(""));
        until("it is deleted", || lab.api.get(Kind::CiliumPolicy, &name).is_null());
    });
}
