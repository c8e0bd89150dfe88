//! Switching from kube-vip and MetalLB under traffic. Neither runs here: each scenario starts from
//! the objects and the kernel state that it leaves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_crds::Mac;
use holdfast_e2e::lab::cilium::{SELECTED_APP, outside, selected_pod};
use holdfast_e2e::lab::frames::Tap;

use crate::prelude::*;

fn publish(lab: &Lab, service: &str, addresses: &[&str]) {
    let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    lab.api.must(
        Kind::Service
            .named(service)
            .within("default")
            .patch_status_at("", json!({"loadBalancer": {"ingress": ingress}})),
    );
}

fn import(lab: &Lab) {
    let outcome = lab.api.try_kubectl("holdfast import", "");
    assert!(matches!(outcome.code, Some(0 | 3)), "{outcome:?}");
    lab.api.apply(&outcome.out);
}

/// kube-vip puts each address on its holder's link, and deprecates it.
fn kube_vip(verb: &str, node: &str, addresses: &[&str]) {
    for address in addresses.iter() {
        let lifetime = if verb == "add" { "preferred_lft 0" } else { "" };
        net::ip(node, &format!("addr {verb} {address} dev eth0 {lifetime}"));
    }
}

#[test]
fn every_service_keeps_its_address_from_kube_vip() {
    scenario(|| {
        let lab = Lab::start();
        let fixed = "192.0.2.130";
        let all = [V4, V6, "192.0.2.130"];
        lab.api.kubectl("create configmap kubevip -n kube-system --from-literal=range-global=192.0.2.64-192.0.2.66,2001:db8::100-2001:db8::102");
        let theirs = |address: &str, spec: &str| {
            let marks = "labels: {implementation: kube-vip}, finalizers: [service.kubernetes.io/load-balancer-cleanup]";
            format!(
                "metadata: {{{marks}, annotations: {{kube-vip.io/loadbalancerIPs: '{address}'}}}}, spec: {{{spec}}}"
            )
        };
        // This Service is the oldest, and must not get an address that another has.
        lab.create_service("a-new", "");
        for (name, addresses, spec) in [
            ("web", &BOTH[..], ""),
            ("fixed", &[fixed], ONLY_V4),
            ("sharer", &[fixed], &format!("{ONLY_V4}, ports: [{{port: 53}}]")),
        ] {
            lab.create_service(name, &theirs(&addresses.join(","), spec));
            publish(&lab, name, addresses);
        }
        kube_vip("add", "n3", &all);
        lab.api
            .kubectl("label node n2 kube-vip.io/has-ip=192.0.2.40 service-provided.kube-vip.io/web.default=192.0.2.64");
        lab.await_proxies(&all);
        let traffic = Traffic::to(&all);
        let mut connections = ConnectionSet::open(CLIENT, &all, traffic::PORT, 3);

        lab.await_holdfast("preflight", 3, &["Holdfast has not adopted it", "explain default/web"]);
        let ingress =
            "containers: [{name: main, image: none, ports: [{containerPort: 443, hostPort: 443}]}]";
        lab.api.apply(&format!(
            "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: ingress}}, spec: {{{ingress}}}}}"
        ));
        import(&lab);
        assert_eq!(lab.addresses_of("a-new"), ["192.0.2.65", "2001:db8::101"]);
        for address in all {
            lab.await_condition(
                Kind::Assignment,
                &name_of(address),
                "Ready",
                &["False AddressInUse", "n3", "another program"],
            );
        }
        lab.await_holdfast("preflight", 0, &["takes it when", "443/TCP", "pod default/ingress"]);
        throughout(seconds(4), "there is no second holder", || lab.only("n3", &all));
        kube_vip("del", "n3", &all);
        assert_eq!(lab.settled(&all), "n3");
        traffic.assert_unbroken(&["n3"]);
        connections.assert_alive();
        assert_eq!(
            ["web", "fixed", "sharer"].map(|name| lab.api.published(name)),
            [&BOTH[..], &[fixed], &[fixed]]
        );
        assert_eq!(items(&lab.api.assignment(fixed)["spec"]["owners"]).len(), 2);

        let left = || lab.api.kubectl("get nodes,services -o json");
        assert_eq!(lab.api.kubectl("holdfast tidy --dry-run").lines().count(), 5);
        assert!(left().contains("load-balancer-cleanup"));
        lab.api.kubectl("holdfast tidy --yes");
        assert!(
            ["load-balancer-cleanup", "kube-vip.io/has-ip", "service-provided"]
                .iter()
                .all(|mark| !left().contains(mark))
        );
    });
}

/// The addresses begin on a node that is excluded from load balancers, as kubeadm's control plane is.
#[test]
fn connections_outlast_a_takeover_on_a_node_that_may_not_keep_the_address() {
    scenario(|| {
        let lab = Lab::start();
        lab.api.kubectl("label node n3 node.kubernetes.io/exclude-from-external-load-balancers=");
        lab.create_service("web", "");
        publish(&lab, "web", &BOTH);
        kube_vip("add", "n3", &BOTH);
        lab.await_proxies(&BOTH);
        await_reported(&lab, "n3", &BOTH);
        let mut connections = ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 3);
        lab.apply_pool("lan", POOL);
        lab.await_holdfast("preflight", 0, &["n3 takes it", "hands it on"]);
        kube_vip("del", "n3", &BOTH);
        lab.moved(&BOTH, &["n3"]);
        connections.assert_alive();
    });
}

/// In a real cluster kube-vip has had the addresses since before the agent started.
fn await_reported(lab: &Lab, node: &str, addresses: &[&str]) {
    until("the node's agent has reported the addresses", || {
        let links = lab.api.get(Kind::Report, node)["spec"]["links"].to_string();
        addresses.iter().all(|address| links.contains(&format!("{address}/")))
    });
}

#[test]
fn egress_goes_on_from_kube_vip_and_back_and_tidy_names_its_tables() {
    scenario(|| {
        let lab = Lab::start();
        let pod = selected_pod("n3");
        outside::start();
        let ips = lab.start_pod("n3", &pod, SELECTED_APP);
        let start_kube_vip = || {
            kube_vip("add", "n3", &BOTH);
            for (place, (family, table)) in [("ip", "v4"), ("ip6", "v6")].into_iter().enumerate() {
                let rule = format!(
                    "{family} saddr {} {family} daddr {} snat to {}",
                    ips[place],
                    outside::address(BOTH[place]),
                    BOTH[place]
                );
                let chain =
                    format!("chain out {{ type nat hook postrouting priority 99; {rule}; }}");
                net::nft("n3", &format!("table {family} kube_vip_{table} {{ {chain}; }}"));
            }
            await_reported(&lab, "n3", &BOTH);
        };
        start_kube_vip();
        let annotations = "kube-vip.io/egress: 'true', kube-vip.io/egress-ipv6: 'true'";
        lab.create_service(
            "web",
            &format!("metadata: {{annotations: {{{annotations}}}}}, spec: {{selector: {{app: {SELECTED_APP}}}}}"),
        );
        publish(&lab, "web", &BOTH);
        let streams = BOTH.map(|source| outside::stream("n3", source, millis(10)));
        let servers = BOTH.map(outside::address);
        let connections =
            ConnectionSet::open(&pod, &[&servers[0], &servers[1]], traffic::PORT, 3).keep_busy();

        lab.apply_pool("lan", POOL);
        lab.await_holdfast("preflight", 0, &["n3 takes it"]);
        until("Holdfast has its own rules", || {
            net::nft("n3", "list tables").matches("holdfast-egress").count() == 2
        });
        streams.iter().for_each(Traffic::await_answers);
        kube_vip("del", "n3", &BOTH);
        assert_eq!(lab.settled(&BOTH), "n3");

        lab.await_holdfast("tidy --yes", 3, &["node n3", "kube_vip_v4", "kube_vip_v6"]);
        for task in lab.api.try_kubectl("holdfast tidy --yes", "").errors.lines() {
            net::shell("n3", manual::cure(task));
        }
        lab.await_holdfast("tidy --yes", 0, &["Nothing is left behind"]);

        start_kube_vip();
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        lab.api.kubectl("holdfast uninstall --keep-status --yes");
        assert_eq!(lab.api.published("web"), BOTH);
        for stream in streams {
            stream.assert_flawless();
        }
        connections.assert_alive();
        assert_eq!(outside::sources_of_selected_pods(), BOTH.map(String::from).into());
    });
}

#[test]
fn holdfast_lets_go_for_as_long_as_the_next_kube_vip_has_the_addresses() {
    scenario(|| {
        let lab = Setup { control_plane: true, ..Setup::bare() }.start();
        let all = [V4, V6, API_VIPS[0], API_VIPS[1]];
        lab.api.must(service("web", ""));
        lab.api.must(endpoints_on_three_nodes("web", holdfast_crds::Family::IPv4));
        lab.api.must(endpoints_on_three_nodes("web", holdfast_crds::Family::IPv6));
        publish(&lab, "web", &BOTH);
        kube_vip("add", "n3", &all);
        await_reported(&lab, "n3", &all);
        lab.apply_pool("lan", &format!("{POOL}, controlPlane: {{addresses: {API_VIPS:?}}}"));
        for (old, new) in [("n3", Some("n2")), ("n2", None)] {
            for address in all {
                let waits = format!("node {old}: another program");
                lab.await_condition(Kind::Assignment, &name_of(address), "Ready", &[&waits]);
            }
            lab.await_holdfast(
                "preflight",
                0,
                &[&format!("control-plane yes <none> {old} takes it")],
            );
            assert!(lab.only(old, &all));
            kube_vip("del", old, &all);
            assert_eq!(lab.settled(&all), old);
            if let Some(new) = new {
                kube_vip("add", new, &all);
                until("Holdfast has let go", || lab.only(new, &all));
            }
        }

        // On the way back, kube-vip has the addresses on the same node.
        let labelled = || lab.api.kubectl("get nodes -l kube-vip.io/has-ip -o name");
        until("the holder has kube-vip's label", || labelled() == "node/n2\n");
        kube_vip("add", "n2", &all);
        await_reported(&lab, "n2", &all);
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        lab.api.kubectl("holdfast uninstall --keep-status --yes");
        assert_eq!(labelled(), "node/n2\n");
    });
}

#[test]
fn tidy_frees_a_deleted_service_and_removes_kube_vips_leases() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        lab.create_service(
            "web",
            "metadata: {finalizers: [service.kubernetes.io/load-balancer-cleanup]}",
        );
        lab.settled(&BOTH);
        lab.api.kubectl("delete service web --wait=false");
        until("Holdfast has let the Service go", || lab.api.published("web").is_empty());
        for (namespace, name) in [("kube-system", "plndr-cp-lock"), ("default", "kubevip-web")] {
            lab.api.must(Kind::Lease.named(name).within(namespace).create(json!({})));
        }
        assert_eq!(lab.api.kubectl("holdfast tidy --yes").lines().count(), 3);
        let left = lab.api.kubectl("get services,leases -A -o name");
        assert!(!left.contains("web") && !left.contains("plndr"), "{left}");
    });
}

/// Answers ARP and NDP from user space, as MetalLB's speaker does on a busy node, while the flag is
/// set.
fn speaker(node: &str, addresses: [&str; 2]) -> Arc<AtomicBool> {
    let tap = Arc::new(Tap::open(node, LAN.link));
    let running = Arc::new(AtomicBool::new(true));
    let from = Mac::try_from(LAN.mac(node)).unwrap();
    let flag = running.clone();
    let ours = addresses.map(|address| address.parse().unwrap());
    std::thread::spawn(move || {
        while flag.load(Ordering::Relaxed) {
            if let Some(frame) = tap.await_frame().and_then(|bytes| codec::decode(&bytes))
                && flag.load(Ordering::Relaxed)
                && let Body::Solicit { target, asker } = frame.body
                && ours.contains(&target)
                && frame.from != from
            {
                let tap = tap.clone();
                let answer = Frame { from, to: frame.from, body: Body::Answer { target, asker } };
                std::thread::spawn(move || {
                    std::thread::sleep(millis(50));
                    tap.send(&codec::encode(answer));
                });
            }
        }
    });
    running
}

#[test]
fn every_service_keeps_its_address_from_metallb() {
    scenario(|| {
        let lab = Setup { nodes: 4, ..Setup::default() }.start();
        let given = ["192.0.2.77", "2001:db8::177"];
        for (kind, plural) in
            [("IPAddressPool", "ipaddresspools"), ("L2Advertisement", "l2advertisements")]
        {
            lab.api.define("metallb.io/v1beta1", kind, plural, "Namespaced", json!({}));
        }
        let object = |kind: &str, spec: &str| {
            format!(
                "---\n{{apiVersion: metallb.io/v1beta1, kind: {kind}, metadata: {{name: lan}}, spec: {{{spec}}}}}\n"
            )
        };
        lab.api.apply(
            &(object("IPAddressPool", POOL) + &object("L2Advertisement", "interfaces: [eth0]")),
        );
        for (name, ports) in [("web", ""), ("dns", "ports: [{port: 53}]")] {
            lab.create_service(
                name,
                &format!("metadata: {{annotations: {{metallb.universe.tf/allow-shared-ip: k, metallb.io/address-pool: renamed}}}}, spec: {{{ports}}}"),
            );
            publish(&lab, name, &given);
        }
        // The speaker's node is in no plan of Holdfast's.
        lab.api.kubectl("annotate node n4 holdfast.dev/drain=true");
        let speaking = speaker("n4", given);
        lab.await_proxies(&given);
        let traffic = Traffic::to(&given);

        import(&lab);
        for address in given {
            lab.await_condition(
                Kind::Assignment,
                &name_of(address),
                "Ready",
                &["False AddressInUse", &LAN.mac("n4")],
            );
            assert!(lab.holders(address).is_empty());
        }
        speaking.store(false, Ordering::Relaxed);
        let holder = lab.settled(&given);
        traffic.assert_unbroken(&["n4", &holder]);
        assert_eq!(["web", "dns"].map(|name| lab.api.published(name)), [given, given]);
    });
}

#[test]
fn an_address_stays_on_the_node_whose_speaker_answers_for_it() {
    scenario(|| {
        let lab = Lab::start();
        lab.create_service("web", "");
        publish(&lab, "web", &BOTH);
        let speaking = speaker("n3", BOTH);
        lab.await_proxies(&BOTH);
        let traffic = Traffic::to(&BOTH);
        let mut connections = ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 3);
        lab.apply_pool("lan", POOL);
        assert_eq!(lab.settled(&BOTH), "n3");
        speaking.store(false, Ordering::Relaxed);
        traffic.assert_unbroken(&["n3"]);
        connections.assert_alive();
    });
}

#[test]
fn another_controller_is_not_fought_over_a_services_status() {
    scenario(|| {
        let lab = without_proxy();
        lab.create_service("theirs", &annotated("kube-vip.io/loadbalancerIPs: 0.0.0.0"));
        publish(&lab, "theirs", &["203.0.113.7"]);
        lab.serve_web("");
        until("an Event says why", || {
            lab.api
                .events("theirs")
                .lines()
                .any(|event| event.contains("203.0.113.7") && event.contains("in no pool"))
        });
        assert_eq!(lab.api.published("theirs"), ["203.0.113.7"]);

        until("the operator gives way", || {
            publish(&lab, "web", &["203.0.113.8"]);
            lab.api.events("web").contains("keeps rewriting")
        });
        throughout(seconds(2), "it leaves the status alone", || {
            lab.api.published("web") == ["203.0.113.8"]
        });

        for node in lab.operators().iter() {
            lab.run.stop(node, OPERATOR);
        }
        // The second replica may have led for a moment, and it had not given way yet.
        publish(&lab, "web", &["203.0.113.8"]);
        lab.api.kubectl("label node n1 kube-vip.io/has-ip=192.0.2.40");
        lab.api.kubectl("holdfast uninstall --yes");
        assert_eq!(
            ["theirs", "web"].map(|name| lab.api.published(name)),
            [["203.0.113.7"], ["203.0.113.8"]]
        );
        assert_eq!(lab.api.kubectl("get nodes -l kube-vip.io/has-ip -o name"), "node/n1\n");
    });
}

#[test]
fn the_control_plane_moves_over_from_kube_vip_node_by_node() {
    scenario(|| {
        let lab = Setup { control_plane: true, ..Setup::bare() }.wire();
        lab.start_api_servers();
        kube_vip("add", "n3", &API_VIPS);
        let api_answers =
            || API_VIPS.iter().all(|vip| lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT)));
        until("the API answers", api_answers);
        for node in ["n1", "n2"] {
            lab.start_static_pod(node, "");
            until("it waits, and says so", || {
                lab.run
                    .log(node, STATIC_POD)
                    .matches(&format!("{} already answers", LAN.mac("n3")))
                    .count()
                    == 2
            });
            assert!(lab.only("n3", &API_VIPS) && api_answers());
        }
        // kube-vip is killed on its holder, and leaves the addresses there.
        lab.start_static_pod("n3", "");
        until("the leftover is named", || {
            lab.run.log("n3", STATIC_POD).matches("remove what it left").count() == 2
        });
        throughout(seconds(2), "there is no second holder", || {
            lab.only("n3", &API_VIPS) && api_answers()
        });
        kube_vip("del", "n3", &API_VIPS);
        until("a static pod has each", || {
            API_VIPS.iter().all(|vip| lab.holders(vip).len() == 1) && api_answers()
        });
    });
}
