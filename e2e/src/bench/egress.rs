//! Egress with no help from the CNI: failover, throughput, many pods, and a pod's start.

use std::io::{self, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Change;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use serde_json::json;

use super::failover::REAL_FAILURE;
use super::{ROUNDS, Times, pause_at_random, row, verdict};
use crate::lab::cilium::{SELECTED_APP, other_pod, outside, selected_pod};
use crate::lab::cni::{self, Network};
use crate::lab::egress::EGRESS;
use crate::lab::net::{self, API_HOST, FAR, LAN, ROUTER};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, API_SERVER, Lab, Setup, traffic};

const SINK: u16 = 82;
const MANY: usize = 5000;
/// Those pods belong to this many entries.
const GROUPS: usize = 500;

/// The throughput of one TCP connection, in Gbit/s.
fn throughput(pod: &str) -> f64 {
    let mut stream =
        net::on(pod, || TcpStream::connect(traffic::at(&outside::address(EGRESS[0]), SINK)))
            .unwrap();
    let block = vec![0; 1 << 17];
    let began = Instant::now();
    let mut sent = 0;
    while began.elapsed() < seconds(1) {
        sent += stream.write(&block).unwrap();
    }
    sent as f64 * 8.0 / began.elapsed().as_secs_f64() / 1e9
}

/// The medians of seven turns each: by Holdfast, and by hand-written rules on the same nodes.
fn compare_throughput() -> [f64; 2] {
    let turns: Vec<_> =
        (0..7).map(|_| [selected_pod("n2"), other_pod("n2")].map(|pod| throughput(&pod))).collect();
    [0, 1].map(|which| {
        let mut figures: Vec<_> = turns.iter().map(|turn| turn[which]).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    })
}

/// Sends the pod of n2 that no entry selects through n1 as Holdfast would: by a VXLAN tunnel, with
/// a translation of its source at each end.
fn tunnel_by_hand() {
    // That pod is its node's third.
    let [pod, _] = cni::addresses_on("n2", 4);
    let holder = LAN.ips("n1")[0].to_string();
    for (node, peer, own, from, to) in [
        ("n1", "n2", "100.64.0.1", "100.64.0.2", holder.as_str()),
        ("n2", "n1", "100.64.0.2", pod.as_str(), "100.64.0.2"),
    ] {
        let remote = LAN.ips(peer)[0];
        let vxlan = format!("vxlan id 7 remote {remote} dev {} dstport 4790", LAN.link);
        net::ip(node, &format!("link add hand up type {vxlan}\naddr add {own}/30 dev hand"));
        let rule = format!("type nat hook postrouting priority 90; ip saddr {from} snat to {to}");
        net::nft(node, &format!("table ip hand {{ chain leaving {{ {rule}; }}; }}"));
    }
    net::ip(
        "n2",
        &format!(
            "rule add from {pod} priority 100 table 7\nroute add default via 100.64.0.1 table 7"
        ),
    );
}

/// The address of the entry that selects a group of pods.
fn group_address(group: usize) -> String {
    format!("198.18.{}.{}", group / 250, 1 + group % 250)
}

/// Applies a pool with an entry for each group. The first leaves `excluded` alone.
fn apply_groups(lab: &Lab, excluded: &str) {
    let mut entries = Vec::new();
    for group in 0..GROUPS {
        let address = group_address(group);
        let pods = format!("podSelector: {{matchLabels: {{app: group-{group}}}}}");
        let excluded = if group == 0 { excluded } else { "" };
        entries.push(format!(
            "{{name: e{group}, address: {address}, {pods}, excludedDestinations: [{excluded}]}}"
        ));
    }
    lab.apply_pool("groups", &format!("interface: eth0, egress: [{}]", entries.join(", ")));
}

fn create_many(lab: &Lab) {
    cni::imitate_pools(&lab.api, &["10.250.0.0/16"]);
    net::ip(ROUTER, "route add 198.18.0.0/16 dev eth0");
    apply_groups(lab, "");
    let create = |number: usize| async move {
        let containers = json!([{"name": "main", "image": "none"}]);
        let spec = json!({"nodeName": lab.nodes[number % 3], "containers": containers});
        let labels = json!({"app": format!("group-{}", number % GROUPS)});
        let pod = Kind::Pod.named(format!("many-{number}")).within("default");
        let ip = IpAddr::from([10, 250, (number / 250) as u8, (number % 250) as u8]);
        let status = json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]});
        let object = json!({"metadata": {"labels": labels}, "spec": spec});
        lab.api.cluster.call(pod.clone().create(object)).await.unwrap();
        lab.api.cluster.call(pod.patch_status_at("", status)).await.unwrap();
    };
    lab.api.runtime.block_on(futures::stream::iter(0..MANY).for_each_concurrent(16, create));
    wait::within(seconds(300), "all are counted", || {
        let assignments = lab.api.list(Kind::Assignment);
        let counts =
            assignments.iter().filter_map(|found| found["status"]["selectedPods"].as_u64());
        (counts.sum::<u64>() >= MANY as u64).then_some(())
    });
}

/// When the outside first sees a new flow of the pod at `source`.
fn first_seen_at(pod: &str, source: &str) -> Instant {
    let start = Instant::now();
    net::on(pod, || {
        loop {
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            let mut answer = [0; 64];
            socket.set_read_timeout(Some(millis(2))).unwrap();
            let _ = socket.send_to(b"?", outside::server(source));
            let length = socket.recv(&mut answer).unwrap_or_default();
            if answer[..length].ends_with(format!(" {source}\n").as_bytes()) {
                return Instant::now();
            }
            assert!(start.elapsed() < wait::PATIENCE, "{pod} is not seen at {source}");
            sleep(millis(1));
        }
    })
}

fn time_edits(lab: &Lab) {
    let pod = "edited";
    lab.start_pod("n2", pod, "group-0");
    first_seen_at(pod, &group_address(0));
    let relabel = |round: usize| {
        let group = (round + 1) % ROUNDS;
        sleep(millis(500));
        lab.relabel_pod(pod, &format!("group-{group}"));
        let written = Instant::now();
        first_seen_at(pod, &group_address(group)) - written
    };
    let times: Times = (0..ROUNDS).map(relabel).collect();
    row("From a pod's new label until it has another address", times.median_within(50.0));

    // The operator passes an edit of the pool on to the agents in the entry's assignment.
    let (changed, changes) = mpsc::channel();
    let assignments = lab.api.cluster.watch::<Plain>(Kind::Assignment, Scope::default());
    lab.api.follow(assignments, move |change| {
        if matches!(change, Change::Applied(found) if found.metadata.name == group_address(0)) {
            let _ = changed.send(Instant::now());
        }
    });
    let far = outside::address(EGRESS[0]);
    let edit = |round: usize| {
        let (excluded, source) = match round % 2 {
            0 => (far.as_str(), LAN.ips("n2")[0].to_string()),
            _ => ("", group_address(0)),
        };
        sleep(seconds(2));
        while changes.try_recv().is_ok() {}
        let seen = std::thread::scope(|scope| {
            scope.spawn(|| apply_groups(lab, excluded));
            first_seen_at(pod, &source)
        });
        seen.saturating_duration_since(changes.recv_timeout(wait::PATIENCE).unwrap())
    };
    let times: Times = (0..ROUNDS).map(edit).collect();
    row("From an entry's edit in its assignment until it applies", times.median_within(50.0));
}

pub fn at_scale() {
    let lab = Lab::with_pods(Setup::default());
    lab.send_out_by("n1", "");
    let listener = net::on(FAR, || TcpListener::bind(traffic::at("0.0.0.0", SINK))).unwrap();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| {
            drop(io::copy(&mut io::BufReader::with_capacity(1 << 17, stream), &mut io::sink()))
        })
    });
    tunnel_by_hand();
    let report_throughput = |what: &str| {
        let [ours, by_hand] = compare_throughput();
        let share = ours / by_hand;
        row(
            what,
            format!(
                "{ours:.1} Gbit/s, and {by_hand:.1} by hand: {share:.2} (target at least 0.9: {})",
                verdict(share >= 0.9)
            ),
        );
    };
    report_throughput("Throughput from another node");

    let start = |number: u8| {
        let name = format!("new-{number}");
        let ips = lab.wire_pod("n2", &name);
        let socket = traffic::udp_socket(&name, ips[0]);
        socket.set_read_timeout(Some(millis(1))).unwrap();
        let is_answered = || {
            socket.send_to(b"?", outside::server(EGRESS[0])).is_ok()
                && socket.recv(&mut [0; 64]).is_ok()
        };
        let bound = Instant::now();
        lab.schedule_pod("n2", &name, SELECTED_APP);
        // Each request is a new flow, which leaves with the node's address until the agent has
        // heard of the pod.
        let leaks = || {
            let socket = traffic::udp_socket(&name, ips[0]);
            socket.set_read_timeout(Some(millis(100))).unwrap();
            socket.send_to(b"?", outside::server(EGRESS[0])).is_ok()
                && socket.recv(&mut [0; 64]).is_ok()
        };
        let mut held = bound.elapsed();
        while leaks() {
            held = bound.elapsed();
        }
        let reported = Instant::now();
        lab.report_pod("n2", &name, &ips);
        while !is_answered() {}
        (held, reported.elapsed())
    };
    let starts: Vec<_> = (0..21).map(start).collect();
    row(
        "From sending a pod's binding until its traffic is held back",
        starts.iter().map(|start| start.0).collect::<Times>(),
    );
    row(
        "From sending its IP until it leaves with the address",
        starts.iter().map(|start| start.1).collect::<Times>(),
    );

    create_many(&lab);
    sleep(seconds(3));
    time_edits(&lab);
    let most = lab.nodes.iter().map(|node| lab.run.usage(node, AGENT).resident_kib).max().unwrap()
        as f64
        / 1024.0;
    row(
        "The largest agent with 5,000 selected pods and 500 entries",
        format!("{most:.0} MiB (target 40 MiB: {})", verdict(most < 40.0)),
    );
    report_throughput("Throughput with those");
}

pub fn failover() {
    time_cuts("Egress after a cut, with the API server down", &[]);
}

pub fn failover_from_another_rack() {
    time_cuts("Egress from another subnet after a cut, with the API server down", &["n4"]);
}

/// Three nodes on the LAN can hold the address. The pods of `second_rack` send, or else those of
/// the two standbys.
fn time_cuts(what: &str, second_rack: &'static [&'static str]) {
    let nodes = 3 + second_rack.len() as u8;
    let network = Some(Network::FlannelVxlan);
    let lab = Lab::with_pods(Setup { nodes, second_rack, network, ..Setup::default() });
    lab.send_out_by("n1", "");
    sleep(seconds(2));
    lab.run.kill(API_HOST, API_SERVER);
    let round = |_| {
        sleep(seconds(2));
        let [holder] =
            wait::found("one node has it", || <[String; 1]>::try_from(lab.holders(EGRESS[0])).ok());
        let sends = |node: &str| second_rack.is_empty() || second_rack.contains(&node);
        let others = lab.nodes.iter().filter(|node| **node != holder && sends(node));
        let streams: Vec<_> =
            others.map(|node| outside::stream(node, EGRESS[0], millis(2))).collect();
        outside::forget();
        pause_at_random(Duration::ZERO);
        LAN.cut(&holder);
        let outage = streams.into_iter().map(|stream| stream.finish()[0].outage).max().unwrap();
        assert_eq!(outside::sources_of_selected_pods(), [EGRESS[0].to_owned()].into());
        sleep(REAL_FAILURE);
        LAN.mend(&holder);
        outage
    };
    let times: Times = (0..11).map(round).collect();
    row(what, times.all_within(300.0));
}
