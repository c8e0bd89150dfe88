//! Time, memory, CPU and API requests as addresses multiply.

use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;
use serde_json::json;

use super::death::node_dies;
use super::services::{
    AT_REST, Served, all_at_once, come_to_rest, first_answer, prepare_endpoints, services,
};
use super::{IPV4_SERVICE, ROUNDS, Times, WIDE_POOL, ratio, row, verdict};
use crate::lab::net::API_HOST;
use crate::lab::processes::Usage;
use crate::lab::wait::{self, seconds};
use crate::lab::{AGENT, API_SERVER, Lab, OPERATOR, POOL, Setup, service};
use crate::sim;

fn usage(lab: &Lab, program: &str) -> Vec<Usage> {
    let nodes = if program == AGENT { &lab.nodes } else { lab.operators() };
    nodes.iter().map(|node| lab.run.usage(node, program)).collect()
}

/// The CPU time and the own MiB of all of Holdfast's programs together.
fn totals(lab: &Lab) -> (f64, f64) {
    let all = [AGENT, OPERATOR].into_iter().flat_map(|program| usage(lab, program));
    all.fold((0.0, 0.0), |sum, usage| {
        (sum.0 + usage.cpu.as_secs_f64(), sum.1 + usage.own_kib as f64 / 1024.0)
    })
}

/// kube-proxy syncs once for the new Service, and then pauses before it syncs again for its status.
pub fn first_reply(proxy_pause: &'static str) {
    let lab = Setup { proxy_pause, ..Setup::default() }.start();
    lab.apply_pool("lan", &format!("{POOL}, probeAhead: true"));
    let served = Served::watch(&lab);
    let mut writes = Vec::new();
    let mut statuses = Vec::new();
    let round = |number: usize| {
        let name = format!("s{number}");
        let address = format!("192.0.2.{}", 64 + number);
        lab.serve_everywhere(&name);
        sleep(seconds(3));
        let start = Instant::now();
        let mut status = None;
        lab.api.must(service(&name, IPV4_SERVICE));
        writes.push(start.elapsed());
        let answered = first_answer(&address, || {
            status = status.or((served.count() > number).then(|| start.elapsed()))
        });
        statuses.push(status.unwrap_or(answered - start));
        answered - start
    };
    let replies: Times = (0..ROUNDS).map(round).collect();
    let writes: Times = writes.into_iter().collect();
    row("One API write, creating a Service", writes);
    row("Service created to address in its status", statuses.into_iter().collect::<Times>());
    row(
        &format!("Service created to first reply, minSyncPeriod {proxy_pause}"),
        replies.median_within(100.0),
    );
    row("... over one write", replies.against(writes, 10.0));
}

fn requests_at_rest(lab: &Lab, services: usize) {
    let before = [AGENT, OPERATOR].map(|program| usage(lab, program));
    sleep(AT_REST);
    let requests = lab.take_requests();
    let rate = |program: &str| {
        requests.iter().filter(|request| request.program.ends_with(program)).count() as f64
            / AT_REST.as_secs_f64()
    };
    row(
        &format!("Requests a second at rest, {services} Services"),
        format!(
            "{} per node, {:.2} by the operators",
            ratio(rate(AGENT) / lab.nodes.len() as f64, 0.2),
            rate(OPERATOR)
        ),
    );
    for (program, before) in [AGENT, OPERATOR].into_iter().zip(before) {
        let after = usage(lab, program);
        let cpu =
            after.iter().zip(before).map(|(after, before)| after.cpu - before.cpu).max().unwrap();
        let memory = after.iter().map(|usage| usage.resident_kib).max().unwrap() as f64 / 1024.0;
        row(
            &format!("... the largest {program}"),
            format!("{memory:.1} MiB, {:.2}% of a core", 100.0 * cpu.div_duration_f64(AT_REST)),
        );
    }
}

pub fn thousand() {
    let lab = Setup { holdfast: false, ..Setup::bare() }.start();
    let foreign = IPV4_SERVICE.replace('}', ", loadBalancerClass: example.org/other}");
    let alone = all_at_once(&lab, services(5000..6000, &foreign));
    lab.api.kubectl(
        "delete --raw '/api/v1/namespaces/default/services?fieldSelector=spec.type=LoadBalancer'",
    );
    lab.start_holdfast();
    lab.apply_pool("wide", WIDE_POOL);
    let served = Served::watch(&lab);
    served.grow(&lab, 0..10, IPV4_SERVICE);
    come_to_rest(&lab);
    requests_at_rest(&lab, 10);

    let cpu = || {
        [
            totals(&lab).0,
            [API_SERVER, "etcd"]
                .map(|name| lab.run.usage(API_HOST, name).cpu.as_secs_f64())
                .iter()
                .sum(),
        ]
    };
    let before = cpu();
    let time = served.grow(&lab, 10..1010, IPV4_SERVICE);
    let after = cpu();
    let writes = come_to_rest(&lab);
    row("Creating 1,000 Services with Holdfast stopped", format!("{alone:.1?}"));
    row(
        "... until Holdfast serves all",
        format!("{time:.1?}, ratio {}", ratio(time.div_duration_f64(alone), 3.0)),
    );
    row(
        "... CPU meanwhile",
        format!(
            "{:.1} s by Holdfast, {:.1} s by the API server and etcd",
            after[0] - before[0],
            after[1] - before[1]
        ),
    );
    let to_nodes = writes.iter().filter(|resource| *resource == "nodes").count();
    row(
        "API writes per address",
        format!(
            "{}, with {to_nodes} writes to Nodes in all",
            ratio(writes.len() as f64 / 1e3, 4.0)
        ),
    );
    requests_at_rest(&lab, 1010);

    for node in lab.operators().iter() {
        lab.run.stop(node, OPERATOR);
    }
    lab.start_holdfast();
    let writes = come_to_rest(&lab).len();
    row(
        "Writes after restarting both operators",
        format!("{writes} (target 0: {})", verdict(writes == 0)),
    );

    let before = totals(&lab);
    all_at_once(
        &lab,
        services(2000..5000, "spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null}"),
    );
    let slice = |number: usize| Kind::EndpointSlice.named(format!("s{number}")).within("default");
    let labels = |number: usize| json!({"kubernetes.io/service-name": format!("s{number}")});
    all_at_once(
        &lab,
        (2000..5000).map(|number| {
            slice(number)
                .create(json!({"metadata": {"labels": labels(number)}, "addressType": "IPv4"}))
        }),
    );
    let start = Instant::now();
    all_at_once(
        &lab,
        (2000..5000).map(|number| {
            slice(number).patch(json!({"endpoints": [{"addresses": ["10.244.0.2"]}]}))
        }),
    );
    let after = totals(&lab);
    let churned = start.elapsed();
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
    let lab = Setup { nodes: 30, ..Setup::bare() }.start();
    lab.apply_pool("wide", WIDE_POOL);
    let served = Served::watch(&lab);
    let empty = totals(&lab).1;
    let mut time = Duration::ZERO;
    let mut cpu = 0.0;
    let [small, large] = [0..1000, 1000..10_000].map(|numbers| {
        let count = numbers.end as f64;
        // The API server's own time to create a Service grows with their number, so that is left
        // out.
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
        let each = [1e3 * time.as_secs_f64(), 1024.0 * (totals(&lab).1 - empty), 1e3 * cpu]
            .map(|total| total / count);
        row(
            &format!("Per address, {count} on 30 agents"),
            format!("{:.1} ms, {:.1} KiB, {:.1} ms of CPU", each[0], each[1], each[2]),
        );
        each
    });
    for (place, what) in ["time", "memory", "CPU"].into_iter().enumerate() {
        row(
            &format!("... {what} at 10,000 over that at 1,000"),
            ratio(large[place] / small[place], 1.2),
        );
    }
    // The last labels wait for their batch.
    sleep(seconds(10));
    come_to_rest(&lab);
    requests_at_rest(&lab, 10_000);
    node_dies(&lab, "n30", &served, 0..0);
    node_dies(&lab, "n15", &served, 10_000..10_500);
}

pub fn full_node() {
    let lab = Setup { nodes: 1, ..Setup::bare() }.start();
    let most = holdfast_crds::timing::MAX_PER_NODE;
    let six = IPV4_SERVICE.replace("IPv4", "IPv6");
    // The longest addresses make the largest labels and annotation.
    lab.apply_pool(
        "long",
        "addresses: ['2001:db8:aaaa:bbbb:cccc:dddd:eeee:1000/116'], interface: eth0",
    );
    Served::watch(&lab).grow(&lab, 0..most, &six);
    lab.create_service("extra", &six);
    lab.await_refusal("extra", &["NodesFull"]);
    come_to_rest(&lab);
    let node = lab.api.get(Kind::Node, "n1");
    let kib = |part: &serde_json::Value| part.to_string().len() / 1024;
    row(
        &format!("A Node with {most} IPv6 addresses"),
        format!(
            "{} KiB, {} KiB of it annotations",
            kib(&node),
            kib(&node["metadata"]["annotations"])
        ),
    );
    requests_at_rest(&lab, most);
}

pub fn many_pools() {
    let lab = Setup::bare().start();
    lab.serve_web("");
    let pool = |number: usize| json!({"spec": {"addresses": [format!("198.18.{}.{}/30", number / 64, number % 64 * 4)], "interface": "eth0"}});
    all_at_once(
        &lab,
        (0..1000).map(|number| Kind::Pool.named(format!("p{number}")).create(pool(number))),
    );
    come_to_rest(&lab);
    let before = totals(&lab).0;
    let start = Instant::now();
    lab.api.kubectl(
        "delete --raw '/apis/holdfast.dev/v1alpha1/vippools?fieldSelector=metadata.name!=lan'",
    );
    let deleted = start.elapsed();
    lab.create_service("new", IPV4_SERVICE);
    wait::closely_until("it has an address", || !lab.api.published("new").is_empty());
    row(
        "Deleting 1,000 pools",
        format!("{deleted:.1?}, and {:.1} s of Holdfast's CPU", totals(&lab).0 - before),
    );
    row(
        "... until a Service that is created next is served",
        format!("{:.1?}", start.elapsed() - deleted),
    );
}

pub fn simulated() {
    let figures = sim::scale::measure(500, 10_000).unwrap();
    row(
        "500 simulated nodes, 10,000 addresses: most checks a second",
        ratio(figures.checks_per_second, 200.0),
    );
    row("... the fullest node over the mean", ratio(figures.imbalance, 1.2));
    row(
        "... moved when a node died",
        format!("{}, of its {}", figures.moved, figures.dead_nodes_addresses),
    );
}
