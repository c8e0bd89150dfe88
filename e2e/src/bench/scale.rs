//! Time, memory, CPU and API requests as addresses multiply.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_cluster::change::Change;
use holdfast_cluster::view::{Plain, Service};
use holdfast_cluster::watch::Scope;
use holdfast_crds::Family;
use holdfast_crds::names::HAS_IP_PREFIX;
use serde_json::json;

use super::{IPV4_SERVICE, ROUNDS, Times, WIDE_POOL, pause_at_random, ratio, row, time_announcements};
use crate::lab::net::{self, CLIENT, LAN, MANAGEMENT, SWITCH};
use crate::lab::processes::Usage;
use crate::lab::traffic;
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, API_SERVER, Lab, OPERATOR, POOL, Setup, endpoint_everywhere, service};
use crate::sim;

/// A whole number of the agents' and the operator's renewals.
const AT_REST: Duration = seconds(42);
const LONG: Duration = seconds(1200);

/// Makes the calls 32 at a time.
fn all_at_once(lab: &Lab, calls: impl Iterator<Item = Call>) -> Duration {
    let start = Instant::now();
    lab.api.runtime.block_on(futures::stream::iter(calls).for_each_concurrent(32, |call| async move {
        while let Err(Failure::Unknown(_) | Failure::Throttled) = lab.api.cluster.call(call.clone()).await {}
    }));
    start.elapsed()
}

fn services(numbers: Range<usize>, changes: &str) -> impl Iterator<Item = Call> {
    numbers.map(move |number| service(&format!("s{number}"), changes))
}

/// Gives the Services pods before they are created, so that they are Ready at once.
fn prepare_endpoints(lab: &Lab, numbers: Range<usize>, changes: &str) {
    let family = if changes.contains("IPv6") { Family::IPv6 } else { Family::IPv4 };
    all_at_once(lab, numbers.map(|number| endpoint_everywhere(&format!("s{number}"), family)));
}

/// The Services whose status has an address, which it gets once a node serves that.
struct Served(Arc<Mutex<BTreeSet<String>>>);

impl Served {
    fn watch(lab: &Lab) -> Self {
        let served = Self(Arc::default());
        let names = served.0.clone();
        lab.api.follow(lab.api.cluster.watch::<Service>(Kind::Service, Scope::default()), move |change| {
            let services = match change {
                Change::Listed(all) => all,
                Change::Applied(one) => vec![one],
                Change::Deleted(_) => Vec::new(),
            };
            names
                .lock()
                .unwrap()
                .extend(services.iter().filter(|service| service.published().count() > 0).map(Service::key));
        });
        served
    }

    /// Creates Services, and returns the time until all are served.
    fn grow(&self, lab: &Lab, numbers: Range<usize>, changes: &str) -> Duration {
        prepare_endpoints(lab, numbers.clone(), changes);
        let (start, total) = (Instant::now(), self.count() + numbers.len());
        all_at_once(lab, services(numbers, changes));
        self.await_count(total, start)
    }

    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn await_count(&self, total: usize, start: Instant) -> Duration {
        wait::within(LONG, "all are served", || (self.count() >= total).then(|| start.elapsed()))
    }
}

fn usage(lab: &Lab, program: &str) -> Vec<Usage> {
    let nodes = if program == AGENT { &lab.nodes } else { lab.operators() };
    nodes.iter().map(|node| lab.run.usage(node, program)).collect()
}

/// The CPU time and the own MiB of all of Holdfast's programs together.
fn totals(lab: &Lab) -> (f64, f64) {
    let all = [AGENT, OPERATOR].into_iter().flat_map(|program| usage(lab, program));
    all.fold((0.0, 0.0), |sum, usage| (sum.0 + usage.cpu.as_secs_f64(), sum.1 + usage.own_kib as f64 / 1024.0))
}

/// Waits until nothing but Leases is written. Returns the other writes since requests were last taken, Events aside.
fn come_to_rest(lab: &Lab) -> Vec<String> {
    let mut writes = Vec::new();
    wait::within(LONG, "the cluster is at rest", || {
        sleep(seconds(2));
        let new = lab.take_requests().into_iter().filter(|request| request.writes() && request.resource != "leases");
        let new: Vec<_> = new.map(|request| request.resource).collect();
        writes.extend(new.iter().filter(|resource| *resource != "events").cloned());
        new.is_empty().then_some(())
    });
    writes
}

/// kube-proxy syncs once for the new Service, and then pauses before it syncs again for its status.
pub fn first_reply(proxy_pause: &'static str) {
    let lab = Setup { proxy_pause, ..Setup::default() }.start();
    lab.apply_pool("lan", POOL);
    let (served, mut writes, mut statuses) = (Served::watch(&lab), Vec::new(), Vec::new());
    let round = |number: usize| {
        let (name, to) = (format!("s{number}"), traffic::at(&format!("192.0.2.{}", 64 + number), traffic::PORT));
        lab.serve_everywhere(&name);
        sleep(millis(1500));
        let (start, mut status) = (Instant::now(), None);
        lab.api.must(service(&name, IPV4_SERVICE));
        writes.push(start.elapsed());
        net::on(CLIENT, || {
            // A request that comes before kube-proxy's rule leaves a tracked connection, so each has its own port.
            while {
                let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
                socket.set_read_timeout(Some(millis(2))).unwrap();
                let answered = socket.send_to(b"0", to).is_ok() && socket.recv(&mut [0; 64]).is_ok();
                status = status.or((served.count() > number).then(|| start.elapsed()));
                !answered && start.elapsed() < seconds(10)
            } {}
        });
        statuses.push(status.unwrap_or(start.elapsed()));
        start.elapsed()
    };
    let replies: Times = (0..ROUNDS).map(round).collect();
    let writes: Times = writes.into_iter().collect();
    row("One API write, creating a Service", writes);
    row("Service created to address in its status", statuses.into_iter().collect::<Times>());
    row(&format!("Service created to first reply, minSyncPeriod {proxy_pause} (target 100 ms)"), replies);
    row("... over one write", replies.against(writes, 10.0));
}

fn requests_at_rest(lab: &Lab, services: usize) {
    let before = [AGENT, OPERATOR].map(|program| usage(lab, program));
    sleep(AT_REST);
    let requests = lab.take_requests();
    let rate = |program: &str| {
        requests.iter().filter(|request| request.program.ends_with(program)).count() as f64 / AT_REST.as_secs_f64()
    };
    row(
        &format!("Requests a second at rest, {services} Services (target 0.2 per node)"),
        format!("{:.2} per node, {:.2} by the operators", rate(AGENT) / lab.nodes.len() as f64, rate(OPERATOR)),
    );
    for (program, before) in [AGENT, OPERATOR].into_iter().zip(before) {
        let after = usage(lab, program);
        let cpu = after.iter().zip(before).map(|(after, before)| after.cpu - before.cpu).max().unwrap();
        let memory = after.iter().map(|usage| usage.resident_kib).max().unwrap() as f64 / 1024.0;
        row(
            &format!("... the largest {program}"),
            format!("{memory:.1} MiB, {:.2}% of a core", 100.0 * cpu.div_duration_f64(AT_REST)),
        );
    }
}

pub fn thousand() {
    let lab = Setup { proxy: None, holdfast: false, ..Setup::default() }.start();
    let foreign = IPV4_SERVICE.replace('}', ", loadBalancerClass: example.org/other}");
    let alone = all_at_once(&lab, services(5000..6000, &foreign));
    lab.api.kubectl("delete --raw '/api/v1/namespaces/default/services?fieldSelector=spec.type=LoadBalancer'");
    lab.start_holdfast();
    lab.apply_pool("wide", WIDE_POOL);
    let served = Served::watch(&lab);
    served.grow(&lab, 0..10, IPV4_SERVICE);
    come_to_rest(&lab);
    requests_at_rest(&lab, 10);

    let cpu = || {
        [totals(&lab).0, [API_SERVER, "etcd"].map(|name| lab.run.usage(SWITCH, name).cpu.as_secs_f64()).iter().sum()]
    };
    let (before, time, after) = (cpu(), served.grow(&lab, 10..1010, IPV4_SERVICE), cpu());
    let writes = come_to_rest(&lab);
    row("Creating 1,000 Services with Holdfast stopped", format!("{alone:.1?}"));
    row("... until Holdfast serves all", format!("{time:.1?}, ratio {}", ratio(time.div_duration_f64(alone), 3.0)));
    row(
        "... CPU meanwhile",
        format!("{:.1} s by Holdfast, {:.1} s by the API server and etcd", after[0] - before[0], after[1] - before[1]),
    );
    let to_nodes = writes.iter().filter(|resource| *resource == "nodes").count();
    row(
        "API writes per address",
        format!("{}, with {to_nodes} writes to Nodes in all", ratio(writes.len() as f64 / 1e3, 4.0)),
    );
    requests_at_rest(&lab, 1010);

    for node in lab.operators().iter() {
        lab.run.stop(node, OPERATOR);
    }
    lab.start_holdfast();
    row("Writes after restarting both operators (target 0)", come_to_rest(&lab).len());

    let before = totals(&lab);
    all_at_once(&lab, services(2000..5000, "spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null}"));
    let slice = |number: usize| Kind::EndpointSlice.named(format!("s{number}")).within("default");
    let labels = |number: usize| json!({"kubernetes.io/service-name": format!("s{number}")});
    all_at_once(
        &lab,
        (2000..5000)
            .map(|number| slice(number).create(json!({"metadata": {"labels": labels(number)}, "addressType": "IPv4"}))),
    );
    let start = Instant::now();
    all_at_once(
        &lab,
        (2000..5000).map(|number| slice(number).patch(json!({"endpoints": [{"addresses": ["10.244.0.2"]}]}))),
    );
    let (after, churned) = (totals(&lab), start.elapsed());
    row(
        "3,000 ClusterIP Services and 6,000 writes to their endpoints",
        format!(
            "{:.0} ms of CPU and {:.1} MiB, all programs together; the last 3,000 took {churned:.1?}",
            1e3 * (after.0 - before.0),
            after.1 - before.1
        ),
    );
}

pub fn ten_thousand() {
    let lab = Setup { nodes: 30, proxy: None, ..Setup::default() }.start();
    lab.apply_pool("wide", WIDE_POOL);
    let (served, empty, mut time, mut cpu) = (Served::watch(&lab), totals(&lab).1, Duration::ZERO, 0.0);
    let [small, large] = [0..1000, 1000..10_000].map(|numbers| {
        let count = numbers.end as f64;
        // The API server's own time to create a Service grows with their number, so that is left out.
        for node in lab.operators().iter() {
            lab.run.stop(node, OPERATOR);
        }
        prepare_endpoints(&lab, numbers.clone(), IPV4_SERVICE);
        all_at_once(&lab, services(numbers.clone(), IPV4_SERVICE));
        cpu -= usage(&lab, AGENT).iter().map(|usage| usage.cpu.as_secs_f64()).sum::<f64>();
        for node in lab.operators().iter() {
            lab.run.start(node, OPERATOR);
        }
        time += served.await_count(numbers.end, Instant::now());
        cpu += totals(&lab).0;
        come_to_rest(&lab);
        let each = [1e3 * time.as_secs_f64(), 1024.0 * (totals(&lab).1 - empty), 1e3 * cpu].map(|total| total / count);
        row(
            &format!("Per address, {count} on 30 agents"),
            format!("{:.1} ms, {:.1} KiB, {:.1} ms of CPU", each[0], each[1], each[2]),
        );
        each
    });
    for (place, what) in ["time", "memory", "CPU"].into_iter().enumerate() {
        row(&format!("... {what} at 10,000 over that at 1,000"), ratio(large[place] / small[place], 1.5));
    }
    // The last labels wait for their batch.
    sleep(seconds(10));
    come_to_rest(&lab);
    requests_at_rest(&lab, 10_000);
    node_dies(&lab, "n30", &served, 0..0);
    node_dies(&lab, "n15", &served, 10_000..10_500);
}

/// A label shows that the assignment's spec and status both name the new holder.
fn node_dies(lab: &Lab, node: &'static str, served: &Served, meanwhile: Range<usize>) {
    prepare_endpoints(lab, meanwhile.clone(), IPV4_SERVICE);
    come_to_rest(lab);
    let labels = lab.api.get(Kind::Node, node)["metadata"]["labels"].as_object().cloned().unwrap();
    let mut left: BTreeSet<_> =
        labels.into_iter().map(|pair| pair.0).filter(|key| key.starts_with(HAS_IP_PREFIX)).collect();
    let (count, before, names) = (left.len(), served.count(), served.0.clone());
    let (done, labelled) = std::sync::mpsc::channel();
    lab.api.follow(lab.api.cluster.watch::<Plain>(Kind::Node, Scope::default()), move |change| {
        if let Change::Applied(Plain { metadata }) = change
            && metadata.name != node
            && !left.is_empty()
        {
            left.retain(|label| !metadata.labels.contains_key(label));
            if left.is_empty() {
                done.send((Instant::now(), names.lock().unwrap().len())).unwrap();
            }
        }
    });
    let mut died = Instant::now();
    pause_at_random(seconds(2));
    let announced = time_announcements(count, || {
        for segment in [MANAGEMENT, LAN] {
            segment.cut(node);
        }
        died = Instant::now();
    });
    lab.crash(node);
    all_at_once(lab, services(meanwhile.clone(), IPV4_SERVICE));
    let (at, then_served) = labelled.recv_timeout(LONG).expect("the labels follow");
    row(
        &format!("A node with {count} addresses dies: all are announced (target 1 s)"),
        format!("{} ms", announced.as_millis()),
    );
    row(
        &format!("... all have their labels, with {} Services created meanwhile", meanwhile.len()),
        format!("{:.1?}, when {} of those are served", at - died, then_served - before),
    );
}

pub fn full_node() {
    let lab = Setup { nodes: 1, proxy: None, ..Setup::default() }.start();
    let (most, six) = (holdfast_crds::timing::MAX_PER_NODE, IPV4_SERVICE.replace("IPv4", "IPv6"));
    // The longest addresses make the largest labels and annotation.
    lab.apply_pool("long", "addresses: ['2001:db8:aaaa:bbbb:cccc:dddd:eeee:1000/116'], interface: eth0");
    Served::watch(&lab).grow(&lab, 0..most, &six);
    lab.create_service("extra", &six);
    lab.await_refusal("extra", &["NodesFull"]);
    come_to_rest(&lab);
    let node = lab.api.get(Kind::Node, "n1");
    let kib = |part: &serde_json::Value| part.to_string().len() / 1024;
    row(
        &format!("A Node with {most} IPv6 addresses"),
        format!("{} KiB, {} KiB of it annotations", kib(&node), kib(&node["metadata"]["annotations"])),
    );
    requests_at_rest(&lab, most);
}

pub fn many_pools() {
    let lab = Setup { proxy: None, ..Setup::default() }.start();
    lab.serve_web("");
    let pool = |number: usize| json!({"spec": {"addresses": [format!("198.18.{}.{}/30", number / 64, number % 64 * 4)], "interface": "eth0"}});
    all_at_once(&lab, (0..1000).map(|number| Kind::Pool.named(format!("p{number}")).create(pool(number))));
    come_to_rest(&lab);
    let (before, start) = (totals(&lab).0, Instant::now());
    lab.api.kubectl("delete --raw '/apis/holdfast.dev/v1alpha1/vippools?fieldSelector=metadata.name!=lan'");
    let deleted = start.elapsed();
    lab.create_service("new", IPV4_SERVICE);
    lab.addresses_of("new");
    row("Deleting 1,000 pools", format!("{deleted:.1?}, and {:.1} s of Holdfast's CPU", totals(&lab).0 - before));
    row("... until a Service that is created next is served", format!("{:.1?}", start.elapsed() - deleted));
}

pub fn simulated() {
    let figures = sim::scale::measure(500, 10_000).unwrap();
    row("500 simulated nodes, 10,000 addresses: most checks a second (target 200)", figures.checks_per_second);
    row("... the fullest node over the mean", ratio(figures.imbalance, 1.2));
    row("... moved when a node died", format!("{}, of its {}", figures.moved, figures.dead_nodes_addresses));
}
