//! What clients get from Holdfast and from MetalLB in one lab, with a pod on each of three nodes.

use std::sync::OnceLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;

use super::connections::{POD_PORT, start_servers};
use super::services::AT_REST;
use super::{IPV4_SERVICE, pause_at_random, ratio, row, verdict};
use crate::lab::cni::Network;
use crate::lab::judge::{ConnectionSet, Member, Score, Traffic};
use crate::lab::metallb::{self, object};
use crate::lab::net::{self, CLIENT, FAR, LAN};
use crate::lab::traffic::{self, PORT};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, Lab, POOL, Setup, V4, service};

const OURS: &str = "spec: {loadBalancerClass: holdfast.dev/vip";
const THEIRS: &str =
    "metadata: {annotations: {kube-vip.io/ignore: 'true'}}, spec: {type: LoadBalancer";
const CLUSTER: &str = "Cluster";
const LOCAL: &str = "Local";
const TURNS: usize = 7;

/// Creates a Service of one of the two, and returns its address once that is served.
fn serve(lab: &Lab, name: &str, whose: &str, policy: &str) -> String {
    let pods = format!("selector: {{app: backend}}, ports: [{{port: 80, targetPort: {POD_PORT}}}]");
    let family = "ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]";
    lab.api.must(service(
        name,
        &format!("{whose}, {pods}, {family}, externalTrafficPolicy: {policy}}}"),
    ));
    let address = lab.addresses_of(name).remove(0);
    wait::until("it is served", || (0..30).all(|_| traffic::answerer(&address).is_some()));
    sleep(seconds(2));
    address
}

/// The Mbit/s that so many connections download together.
fn download(address: &str, connections: usize, span: Duration) -> f64 {
    let members = ConnectionSet::open(CLIENT, &[address], PORT, connections).0;
    let start = Instant::now();
    let fetch = move |mut member: Member| {
        std::iter::from_fn(|| (start.elapsed() < span).then(|| member.download(4096).unwrap()))
            .sum::<u64>()
    };
    let threads =
        Vec::from_iter(members.into_iter().map(|member| std::thread::spawn(move || fetch(member))));
    let bytes: u64 = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
    bytes as f64 * 8e-6 / start.elapsed().as_secs_f64()
}

fn at_least(found: f64, target: f64) -> String {
    format!("{found:.2} (target {target}: {})", verdict(found >= target))
}

/// Compares a sound `Cluster` Service of each. For MetalLB's turns, Holdfast's agents are stopped and
/// their rules removed.
fn compare_speeds(lab: &Lab, ours: &str, theirs: &str) {
    lab.move_to(&[ours], &traffic::answerer(theirs).unwrap());
    wait::until("the drain is over", || lab.draining(ours).is_empty());
    let measure = |address: &str| {
        for node in &lab.nodes {
            net::shell(node, "conntrack -F");
        }
        // The programs that read the nodes' rules after each change have done so by then.
        sleep(seconds(3));
        let start = Instant::now();
        drop(ConnectionSet::open(CLIENT, &[address], PORT, 3000));
        [3000.0 / start.elapsed().as_secs_f64(), download(address, 6, seconds(2))]
    };
    let mut turns = Vec::new();
    for _ in 0..TURNS {
        let with_ours = measure(ours);
        for node in &lab.nodes {
            lab.run.stop(node, AGENT);
        }
        for node in &lab.nodes {
            net::shell(
                node,
                "nft delete table inet holdfast; nft delete table ip holdfast-connections || true",
            );
        }
        turns.push([with_ours, measure(theirs)]);
        lab.start_holdfast();
    }
    for (place, what) in ["connections a second", "Mbit/s"].into_iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|whose| {
            let mut figures = Vec::from_iter(turns.iter().map(|turn| turn[whose][place]));
            figures.sort_by(f64::total_cmp);
            figures[TURNS / 2]
        });
        row(
            &format!("A sound Service's {what}: {ours:.0}, over MetalLB's {theirs:.0}"),
            at_least(ours / theirs, 0.97),
        );
    }
}

fn compare_downloads(lab: &Lab, ours: &str, theirs: &str) {
    let shape = |line: &str| lab.nodes.iter().for_each(|node| drop(net::shell(node, line)));
    shape(&format!("tc qdisc add dev {} root tbf rate 100mbit burst 128kb latency 20ms", LAN.link));
    let [ours, theirs] = [ours, theirs].map(|address| download(address, 30, seconds(8)));
    shape(&format!("tc qdisc del dev {} root", LAN.link));
    row(
        &format!(
            "Download with 100 Mbit/s a node: {ours:.0} spread, over MetalLB's {theirs:.0} with Local"
        ),
        at_least(ours / theirs, 2.5),
    );
}

fn count_shares(lab: &Lab, address: &str) {
    let connections = ConnectionSet::open(FAR, &[address], PORT, 3000);
    let count =
        |node: &String| connections.0.iter().filter(|member| member.answer.node == *node).count();
    let shares = Vec::from_iter(lab.nodes.iter().map(|node| count(node) as f64 / 30.0));
    let is_even = shares.iter().all(|share| (share - 33.0).abs() <= 5.0);
    row(
        "Each pod's percentage of 3,000 connections",
        format!("{shares:.1?} (target 33 ± 5: {})", verdict(is_even)),
    );
}

fn print_death(what: &str, ours: &Score, theirs: &Score, died: Instant) {
    let last = ours.last_bad.map_or(Duration::ZERO, |last| last.saturating_duration_since(died));
    row(&format!("... Holdfast, {what}"), ours);
    row(
        "...... failed or slow, over MetalLB's",
        ratio(ours.bad() as f64 / theirs.bad() as f64, 0.033),
    );
    row("...... the last of them began after", super::within(last, millis(350)));
}

fn compare_deaths(lab: &Lab, theirs: &str, dead: &OnceLock<String>) {
    let victim = traffic::answerer(theirs).unwrap();
    let other = lab.other_than(&[&victim]);
    let mut more = (0..).map(|number| serve(lab, &format!("theirs-{number}"), THEIRS, CLUSTER));
    let theirs_elsewhere =
        more.find(|address| traffic::answerer(address).unwrap() != victim).unwrap();
    let kinds = [(CLUSTER, &victim), (CLUSTER, &other), (LOCAL, &victim), (LOCAL, &other)];
    let ours = kinds.map(|(policy, holder)| {
        let address = serve(lab, &format!("{policy}-{holder}").to_lowercase(), OURS, policy);
        lab.move_to(&[&address], holder);
        address
    });
    let mut kept = ConnectionSet::default();
    while kept.0.len() < 10_000 {
        kept.0.extend(ConnectionSet::open(FAR, &[&ours[2]], PORT, 1000).without(&victim).0);
    }
    kept.0.truncate(10_000);
    let addresses = Vec::from_iter(
        [theirs, &theirs_elsewhere].into_iter().chain(ours.iter().map(String::as_str)),
    );
    let traffic = Traffic::connections_every(FAR, &addresses, millis(50));
    pause_at_random(seconds(2));
    dead.set(victim.clone()).unwrap();
    LAN.cut(&victim);
    let died = Instant::now();
    lab.crash(&victim);
    wait::within(seconds(120), "Kubernetes has given the node up", || {
        let slices = lab.api.list(Kind::EndpointSlice);
        let endpoints =
            slices.iter().flat_map(|slice| slice["endpoints"].as_array().into_iter().flatten());
        endpoints
            .filter(|pod| pod["nodeName"] == victim)
            .all(|pod| pod["conditions"]["ready"] == false)
            .then_some(())
    });
    row(
        "A node dies under 20 new connections a second. Kubernetes gives it up after",
        format!("{:.0?}", died.elapsed()),
    );
    sleep(seconds(20));
    let scores = traffic.finish();
    for (place, role) in ["the holder dies", "another node dies"].into_iter().enumerate() {
        row(&format!("... MetalLB, Cluster, {role}"), &scores[place]);
        print_death(&format!("Cluster, {role}"), &scores[2 + place], &scores[place], died);
        print_death(&format!("spread, {role}"), &scores[4 + place], &scores[place], died);
    }
    let survivors = 10_000 - kept.failures().len();
    row(
        "... of 10,000 spread connections to living pods, those that survive",
        format!("{survivors} ({})", verdict(survivors == 10_000)),
    );
}

pub fn beside_metallb() {
    if let Err(missing) = metallb::folder() {
        return row("The clients' figures are left out", missing);
    }
    let lab =
        Setup { network: Some(Network::FlannelVxlan), proxy: Some("iptables"), ..Setup::default() }
            .start();
    lab.start_metallb(
        &(object("IPAddressPool", "lan", "addresses: [192.0.2.128/27]")
            + &object("L2Advertisement", "all", "")),
    );
    lab.apply_pool("lan", &format!("{POOL}, connections: {{spread: true}}"));
    start_servers(&lab, &["n1", "n2", "n3"]);
    lab.start_node_controller();
    let dead = OnceLock::new();
    lab.with_kubelets(
        |node| dead.get().is_none_or(|dead| dead != node),
        || {
            let [ours, theirs] = [("ours", OURS), ("theirs", THEIRS)].map(|(name, whose)| {
                [CLUSTER, LOCAL].map(|policy| {
                    serve(&lab, &format!("{name}-{policy}").to_lowercase(), whose, policy)
                })
            });
            count_shares(&lab, &ours[1]);
            compare_downloads(&lab, &ours[1], &theirs[1]);
            compare_speeds(&lab, &ours[0], &theirs[0]);
            compare_deaths(&lab, &theirs[0], &dead);
        },
    );
}

pub fn thirty_nodes_at_rest() {
    let lab = Setup { nodes: 30, ..Setup::bare() }.start();
    lab.apply_pool("lan", POOL);
    lab.create_service("web", IPV4_SERVICE);
    lab.settled(&[V4]);
    sleep(seconds(20));
    let usage = || Vec::from_iter(lab.nodes.iter().map(|node| lab.run.usage(node, AGENT)));
    let before = usage();
    sleep(AT_REST);
    let after = usage();
    let cpu = after.iter().zip(before).map(|(after, before)| after.cpu - before.cpu).max().unwrap();
    let mib = after.iter().map(|usage| usage.resident_kib).max().unwrap() as f64 / 1024.0;
    row(
        "On 30 nodes with pods everywhere, the busiest agent's percentage of a core",
        ratio(100.0 * cpu.div_duration_f64(AT_REST), 1.0),
    );
    row("... the largest agent's MiB", ratio(mib, 25.0));
}
