//! From MetalLB and back.

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::judge::Traffic;
use holdfast_e2e::lab::metallb::{self, CONTROLLER, SPEAKER, object};
use holdfast_e2e::lab::net::{self, CLIENT, FAR, LAN, ROUTER, SWITCH};
use holdfast_e2e::lab::routers::{ASN, Make, NODES_ASN, Router, next_hops};
use holdfast_e2e::lab::sandbox::scenario;
use holdfast_e2e::lab::traffic;
use holdfast_e2e::lab::wait::{millis, until};
use holdfast_e2e::lab::{Lab, POOL};
use serde_json::{Value, json};

use crate::{apply_pools, run_block, uninstall};

const SERVICES: [&str; 3] = ["web", "fixed", "sharer"];

/// Has MetalLB serve three Services, and returns their addresses.
fn serve_by_metallb(lab: &Lab, objects: &str, fixed: &str, web: &str) -> [Vec<String>; 3] {
    lab.start_metallb(objects);
    lab.create_service("web", web);
    for (name, ports) in [("fixed", ""), ("sharer", "ports: [{port: 53}]")] {
        let spec = format!(
            "ipFamilyPolicy: SingleStack, ipFamilies: [IPv4], loadBalancerIP: {fixed}, {ports}"
        );
        lab.create_service(
            name,
            &format!(
                "metadata: {{annotations: {{metallb.io/allow-shared-ip: k}}}}, spec: {{{spec}}}"
            ),
        );
    }
    SERVICES.map(|name| lab.addresses_of(name))
}

/// Steps 2 to 4.
fn adopt(lab: &Lab) {
    run_block(lab, "Steps", 0);
    lab.run.stop(SWITCH, CONTROLLER);
    apply_pools(lab);
}

fn go_back(lab: &Lab, from: &str, before: &[Vec<String>; 3], addresses: &[&str]) {
    run_block(lab, "The way back", 0);
    uninstall(lab, "kubectl holdfast uninstall");
    lab.resume_metallb();
    until("MetalLB gives each Service its address again", || {
        SERVICES.map(|name| lab.api.published(name)) == *before
    });
    until("it serves them", || {
        addresses.iter().all(|address| traffic::ask(from, address, 80).is_some())
    });
    assert!(addresses.iter().all(|address| lab.holders(address).is_empty()));
}

#[test]
fn on_layer_2_every_service_keeps_its_address_and_its_traffic_and_can_go_back() {
    scenario(|| {
        let lab = Lab::start();
        let objects = object("IPAddressPool", "lan", POOL) + &object("L2Advertisement", "all", "");
        let before = serve_by_metallb(&lab, &objects, "192.0.2.90", "");
        let addresses = [before[0][0].as_str(), &before[0][1], &before[1][0]];
        lab.await_proxies(&addresses);
        let traffic = Traffic::to(&addresses);
        let speakers = addresses.map(|address| net::ip(CLIENT, &format!("neigh show {address}")));
        lab.await_holdfast("preflight", 3, &["has not adopted it"]);
        adopt(&lab);
        lab.await_holdfast("preflight", 0, &[]);
        // An agent cannot hear a speaker on its own node, and both then answer with the same MAC.
        for (address, mac) in addresses.iter().zip(speakers) {
            assert!(
                lab.holders(address).iter().all(|node| mac.contains(&LAN.mac(node))),
                "{address} is on two nodes"
            );
        }
        for node in &lab.nodes {
            lab.run.stop(node, SPEAKER);
        }
        for address in addresses {
            lab.settled(&[address]);
        }
        lab.api.kubectl("holdfast tidy --yes");
        traffic.assert_flawless();
        assert_eq!(SERVICES.map(|name| lab.api.published(name)), before);
        go_back(&lab, CLIENT, &before, &addresses);
    });
}

/// MetalLB's own speaker has only IPv4.
#[test]
fn with_bgp_the_nodes_move_over_one_by_one_with_no_loss_and_can_go_back() {
    scenario(|| {
        let lab = Lab::start();
        Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        let peer =
            format!("myASN: {NODES_ASN}, peerASN: {ASN}, peerAddress: {}", LAN.ips(ROUTER)[0]);
        let objects = object("IPAddressPool", "routed", "addresses: [198.18.0.64/27]")
            + &object("BGPAdvertisement", "all", "communities: ['64512:7']")
            + &object("BGPPeer", "tor", &peer);
        let before = serve_by_metallb(
            &lab,
            &objects,
            "198.18.0.90",
            "spec: {ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]}",
        );
        let addresses = [before[0][0].as_str(), &before[1][0]];
        let is_spread = || addresses.iter().all(|address| next_hops(address) == lab.nodes);
        lab.await_proxies(&addresses);
        until("every speaker advertises them", is_spread);
        let traffic = Traffic::datagrams(FAR, &addresses, millis(10));
        adopt(&lab);
        lab.await_holdfast("preflight", 3, &["BGP session"]);
        for node in &lab.nodes {
            lab.run.stop(node, SPEAKER);
            until(&format!("the agent on {node} has taken its place"), || {
                let is_told =
                    |address| lab.api.assignment(address)["status"]["announcedBy"][node] == "tor";
                addresses.into_iter().all(is_told) && is_spread()
            });
            lab.await_holdfast("preflight", 0, &["announces it already"]);
        }
        traffic.assert_flawless();
        assert!(
            Router::of(Make::Bird).describe(&format!("{}/32", addresses[0])).contains("(64512,7)")
        );
        assert_eq!(SERVICES.map(|name| lab.api.published(name)), before);
        go_back(&lab, FAR, &before, &addresses);
    });
}

#[test]
fn each_of_metallbs_samples_converts_and_is_accepted() {
    scenario(|| {
        let lab = holdfast_e2e::lab::Setup {
            nodes: 1,
            proxy: None,
            holdfast: false,
            ..Default::default()
        }
        .start();
        let samples = metallb::folder().unwrap().join("configsamples");
        let mut files: Vec<_> =
            std::fs::read_dir(samples).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        assert!(!files.is_empty());
        for file in files {
            // Some samples are only an advertisement or a peer, and name objects that they leave to
            // the reader.
            let text = std::fs::read_to_string(&file).unwrap();
            let mut input = text.clone();
            if !text.contains("kind: IPAddressPool") && text.contains("Advertisement") {
                let pool = |name| json!({"apiVersion": "metallb.io/v1beta1", "kind": "IPAddressPool", "metadata": {"name": name}, "spec": {"addresses": ["198.18.0.0/24"]}});
                let listed = text
                    .split("ipAddressPools:")
                    .nth(1)
                    .and_then(|rest| rest.split_whitespace().nth(1));
                input += &format!("\n---\n{}\n", pool(listed.unwrap_or("any")));
            }
            let outcome = lab.api.try_kubectl("holdfast import -o json -f -", &input);
            eprintln!("=== {}\n{}", file.display(), outcome.errors);
            let needs_only_its_secret =
                outcome.code == Some(3) && outcome.errors.contains("is not in the input: copy it");
            assert!(outcome.code == Some(0) || needs_only_its_secret, "{outcome:?}");
            let list: Value = serde_json::from_str(&outcome.out).unwrap();
            for (theirs, ours) in [("IPAddressPool", Kind::Pool), ("BGPPeer", Kind::Peer)] {
                let converted = list["items"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|item| item["kind"] == ours.names().1);
                assert_eq!(
                    converted.count(),
                    input.matches(&format!("kind: {theirs}\n")).count()
                        + input.matches(&format!("\"kind\":\"{theirs}\"")).count()
                );
            }
            assert_eq!(
                lab.api.try_kubectl("apply --dry-run=server -f -", &outcome.out).code,
                Some(0)
            );
        }
    });
}
