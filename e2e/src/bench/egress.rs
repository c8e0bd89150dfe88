//! Egress with no help from the CNI: failover, throughput, many pods, and a pod's start.

use std::io::{self, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::Kind;
use serde_json::json;

use super::failover::REAL_FAILURE;
use super::{Times, pause_at_random, row, verdict};
use crate::lab::cilium::{SELECTED_APP, other_pod, outside, selected_pod};
use crate::lab::cni::{self, Network};
use crate::lab::egress::EGRESS;
use crate::lab::net::{self, API_HOST, FAR, LAN};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, API_SERVER, Lab, Setup, traffic};

const SINK: u16 = 82;
const MANY: usize = 5000;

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

fn route_by_hand() {
    // The third pod of n2 is the one that no entry selects.
    let [pod, _] = cni::addresses_on("n2", 4);
    net::ip(
        "n2",
        &format!(
            "rule add from {pod} priority 100 table 7\nroute add default via {} table 7",
            LAN.ips("n1")[0]
        ),
    );
    for (node, source) in [("n2", pod.as_str()), ("n1", EGRESS[0])] {
        net::nft(
            node,
            &format!(
                "table ip hand {{ chain leaving {{ type nat hook postrouting priority 90; ip saddr {pod} snat to {source}; }}; }}"
            ),
        );
    }
}

fn create_many(lab: &Lab) {
    let create = |number: usize| async move {
        let spec = json!({"nodeName": lab.nodes[number % 3], "containers": [{"name": "main", "image": "none"}]});
        let pod = Kind::Pod.named(format!("many-{number}")).within("default");
        let ip = IpAddr::from([10, 250, (number / 250) as u8, (number % 250) as u8]);
        let cluster = &lab.api.cluster;
        cluster
            .call(
                pod.clone()
                    .create(json!({"metadata": {"labels": {"app": SELECTED_APP}}, "spec": spec})),
            )
            .await
            .unwrap();
        cluster
            .call(pod.patch_status_at(
                "",
                json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}),
            ))
            .await
            .unwrap();
    };
    lab.api.runtime.block_on(futures::stream::iter(0..MANY).for_each_concurrent(16, create));
    wait::until("all are counted", || {
        lab.api.assignment(EGRESS[0])["status"]["selectedPods"].as_u64() >= Some(MANY as u64)
    });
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
    route_by_hand();
    let report_throughput = |what: &str| {
        let [ours, by_hand] = compare_throughput();
        let share = ours / by_hand;
        row(
            what,
            format!(
                "{ours:.1} Gbit/s, and {by_hand:.1} by hand: {share:.2} (target at least 0.8: {})",
                verdict(share >= 0.8)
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
    let most = lab.nodes.iter().map(|node| lab.run.usage(node, AGENT).resident_kib).max().unwrap()
        as f64
        / 1024.0;
    row(
        "The largest agent with 5,000 selected pods",
        format!("{most:.0} MiB (target 30 MiB: {})", verdict(most < 30.0)),
    );
    report_throughput("Throughput with those");
}

pub fn failover() {
    let lab = Lab::with_pods(Setup { network: Some(Network::FlannelVxlan), ..Setup::default() });
    lab.send_out_by("n1", "");
    sleep(seconds(2));
    lab.run.kill(API_HOST, API_SERVER);
    let round = |_| {
        sleep(seconds(2));
        let [holder] =
            wait::found("one node has it", || <[String; 1]>::try_from(lab.holders(EGRESS[0])).ok());
        let others = lab.nodes.iter().filter(|node| **node != holder);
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
    row(
        "Egress after a cut, with the API server down",
        format!("{times} (target 350 ms: {})", verdict(times.worst <= 350.0)),
    );
}
