//! What the first release stored opens whole. Its programs wrote the objects and the state
//! directories in `047c8c1/`, in the cluster of [`super::released_cluster`], with `web` on n3 and
//! every other address on n2.

use holdfast_cluster::read::read;
use holdfast_crds::{BgpPeer, VipAssignment, VipNode, VipPool};
use holdfast_e2e::lab::api::text;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

fn objects() -> Vec<(Kind, Value)> {
    let kinds = [Kind::Pool, Kind::Peer, Kind::Assignment, Kind::Report, Kind::Node, Kind::Service];
    let mut objects = Vec::new();
    for line in include_str!("047c8c1/objects.jsonl").lines() {
        let object: Value = serde_json::from_str(line).unwrap();
        objects.push((
            kinds.into_iter().find(|kind| object["kind"] == kind.names().1).unwrap(),
            object,
        ));
    }
    objects
}

fn store(lab: &Lab, kind: Kind, object: &Value) {
    let mut target = kind.named(text(&object["metadata"]["name"]));
    if kind == Kind::Service {
        target = target.within("default");
    }
    lab.api.must(target.clone().create(object.clone()));
    if object["status"].is_object() {
        lab.api.must(target.patch_status_at("", object["status"].clone()));
    }
}

/// The object as today's programs would write it back.
fn reread<T: DeserializeOwned + Serialize>(object: Value) -> Value {
    json!(read::<T>(object).unwrap())
}

fn assert_opens_whole(lab: &Lab, kind: Kind, stored: &Value) {
    let found = lab.api.get(kind, &text(&stored["metadata"]["name"]));
    let opened = match kind {
        Kind::Pool => reread::<VipPool>(found),
        Kind::Peer => reread::<BgpPeer>(found),
        Kind::Assignment => reread::<VipAssignment>(found),
        Kind::Report => reread::<VipNode>(found),
        _ => found,
    };
    // Merging changes nothing only if every stored field is there already, with the same value.
    let mut merged = opened.clone();
    json_patch::merge(&mut merged, stored);
    assert_eq!(merged, opened);
}

/// With no API server, an agent has only its state directory to go by. The first release wrote no
/// heartbeat, so the agent claims nothing yet.
fn assert_state_opens(lab: &Lab, node: &str) {
    let mut agent = lab.confined(node, AGENT);
    agent.env("KUBECONFIG", lab.kubeconfig("nobody", "none")).args([
        "--node-name",
        node,
        "--state-dir",
        &lab.state_dir(node),
    ]);
    lab.run.launch(node, AGENT, agent);
    until("the agent has its plans from the disk", || {
        let log = lab.run.log(node, AGENT);
        log.contains(&format!("planned={}", all_addresses().len()))
            && log.contains("until the API confirms it")
    });
    lab.run.stop(node, AGENT);
}

/// An API server makes the first reader of a kind wait for its cache. A holder that is kept waiting
/// for seconds rightly loses its address to a standby.
fn await_watch_caches(lab: &Lab) {
    for host in lab.api_hosts() {
        let server = std::net::SocketAddr::new(net::MANAGEMENT.ips(&host)[0], API_PORT);
        until(&format!("the API server on {host} has its caches"), || {
            let list = format!("get holdfast --server https://{server} --chunk-size 0");
            lab.api.try_kubectl(&list, "").code == Some(0)
        });
    }
}

#[test]
fn what_the_first_release_stored_opens_whole_and_every_address_returns_to_its_node() {
    scenario(|| {
        let lab = Setup { control_plane: true, holdfast: false, ..Setup::default() }.wire();
        Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        for node in &lab.nodes {
            let folder = lab.state_dir(node);
            lab.api.shell(&format!(
                "mkdir -p {folder}; cp e2e/tests/upgrade/047c8c1/{node}/* {folder}"
            ));
            assert_state_opens(&lab, node);
        }

        lab.start_static_pod("n2", "");
        lab.start_api_servers();
        lab.api.kubectl("apply -k $HOLDFAST_RELEASED/first/config");
        lab.api.complete_installation();
        let (nodes, others): (Vec<_>, Vec<_>) =
            objects().into_iter().partition(|(kind, _)| *kind == Kind::Node);
        for (kind, object) in &others {
            store(&lab, *kind, object);
        }
        lab.install();
        for (kind, node) in &nodes {
            lab.api.must(kind.named(text(&node["metadata"]["name"])).patch(node.clone()));
        }
        for (kind, object) in &others {
            assert_opens_whole(&lab, *kind, object);
        }

        lab.serve_everywhere("web");
        lab.serve_everywhere("routed");
        lab.await_proxies(&[BOTH, ROUTED].concat());
        for node in &lab.nodes {
            lab.await_healthy_proxy(node);
        }
        await_watch_caches(&lab);
        lab.start_holdfast();
        for (_, stored) in others.iter().filter(|(kind, _)| *kind == Kind::Assignment) {
            let address = text(&stored["spec"]["address"]);
            assert_eq!(lab.settled(&[&address]), stored["spec"]["holder"], "{address}");
        }
        assert_eq!([lab.api.published("web"), lab.api.published("routed")], [BOTH, ROUTED]);
        Traffic::to(&BOTH).assert_unbroken(&["n3"]);
        until("the router has followed", || {
            ROUTED.iter().all(|address| next_hops(address) == ["n2"])
        });
        Traffic::datagrams(FAR, &ROUTED, millis(10)).assert_unbroken(&["n2"]);
        fails_over_from(&lab, "n2");
    });
}
