//! Switching from kube-vip and MetalLB under traffic. Neither runs here: each scenario starts from
//! the objects and the kernel state that it leaves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_crds::Mac;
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

/// kube-vip puts each address on its holder's link.
fn kube_vip(verb: &str, node: &str, addresses: &[&str]) {
    for address in addresses.iter() {
        net::ip(node, &format!("addr {verb} {address} dev eth0"));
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
        lab.settled(&BOTH);
        lab.settled(&[fixed]);
        traffic.assert_flawless();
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
