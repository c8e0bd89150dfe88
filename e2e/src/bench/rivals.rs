//! Holdfast and MetalLB take turns in one lab, with one static DNAT rule in place of kube-proxy.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::services::{AT_REST, Served, first_answer};
use super::{IPV4_SERVICE, ROUNDS, Times, WIDE_POOL, pause_at_random, ratio, row, verdict};
use crate::lab::judge::Traffic;
use crate::lab::metallb::{self, CONTROLLER, SPEAKER, object};
use crate::lab::net::{self, CLIENT, LAN, SWITCH};
use crate::lab::traffic;
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, Lab, POOL, Setup, V4, pods, service};

const CUTS: usize = 5;
/// MetalLB's speakers find each other again within this time.
const AFTER_CUT: Duration = seconds(8);
/// Holdfast probes ahead for the next address within this time.
const BETWEEN_SERVICES: Duration = seconds(3);

struct Figures {
    first_reply: Times,
    outage: Times,
    thousand: Duration,
    /// The CPU and the memory of the node's program, on the node where each is highest.
    percent_of_core: f64,
    mib: f64,
}

impl Figures {
    fn print(&self, name: &str) {
        row(&format!("{name}: a new Service's first reply"), self.first_reply);
        row("... outage after a silent cut", self.outage);
        row("... 1,000 Services are created and served in", format!("{:.1?}", self.thousand));
        row(
            "... per node at rest with those",
            format!("{:.1} MiB, {:.2}% of a core", self.mib, self.percent_of_core),
        );
    }
}

/// Sends each flow to the pod of a node chosen at random, as kube-proxy would.
fn forward_statically(lab: &Lab, node: &str) {
    let choices = lab
        .nodes
        .iter()
        .enumerate()
        .map(|(place, node)| format!("{place} : {}", pods::own(node)[0]));
    let pod = format!(
        "numgen random mod {} map {{ {} }}",
        lab.nodes.len(),
        Vec::from_iter(choices).join(", ")
    );
    let to_pod = format!(
        "meta l4proto {{ tcp, udp }} th dport {} dnat to {pod} : {}",
        traffic::PORT,
        pods::PORT
    );
    let arriving =
        format!("chain arriving {{ type nat hook prerouting priority dstnat; {to_pod}; }}");
    let leaving =
        "chain leaving { type nat hook postrouting priority srcnat; ct status dnat masquerade; }";
    net::nft(node, &format!("table ip lab {{ {arriving}; {leaving}; }}"));
}

fn first_reply(lab: &Lab, number: usize) -> Duration {
    let name = format!("s{number}");
    lab.serve_everywhere(&name);
    pause_at_random(BETWEEN_SERVICES);
    let start = Instant::now();
    lab.api.must(service(&name, IPV4_SERVICE));
    first_answer(&format!("192.0.2.{}", 64 + number), || {}) - start
}

fn outage() -> Duration {
    let holder = wait::found("a node answers", || traffic::answerer(V4));
    let traffic = Traffic::datagrams(CLIENT, &[V4], millis(1));
    pause_at_random(Duration::ZERO);
    LAN.cut(&holder);
    let flow = traffic.finish().remove(0);
    assert!(flow.nodes.len() > 1, "another node has taken over: {flow:?}");
    sleep(super::failover::REAL_FAILURE);
    LAN.mend(&holder);
    sleep(AFTER_CUT);
    // The static rule answers on a node that has lost the address, so the client may still be
    // sending there.
    net::ip(CLIENT, "neigh flush dev eth0");
    flow.outage
}

fn measure(lab: &Lab, program: &str, add_wide_pool: impl FnOnce()) -> Figures {
    let served = Served::watch(lab);
    let first_reply = (0..ROUNDS).map(|number| first_reply(lab, number)).collect();
    let outage = (0..CUTS).map(|_| outage()).collect();
    add_wide_pool();
    let thousand = served.grow(lab, ROUNDS..ROUNDS + 1000, IPV4_SERVICE);
    // The last labels, statuses and announcements are over by then.
    sleep(seconds(20));
    let usage = || lab.nodes.iter().map(|node| lab.run.usage(node, program)).collect::<Vec<_>>();
    let before = usage();
    sleep(AT_REST);
    let after = usage();
    let cpu = after.iter().zip(before).map(|(after, before)| after.cpu - before.cpu).max().unwrap();
    let mib = after.iter().map(|usage| usage.resident_kib).max().unwrap() as f64 / 1024.0;
    Figures {
        first_reply,
        outage,
        thousand,
        percent_of_core: 100.0 * cpu.div_duration_f64(AT_REST),
        mib,
    }
}

fn measure_metallb(lab: &Lab) -> Figures {
    lab.start_metallb(
        &(object("IPAddressPool", "lan", POOL) + &object("L2Advertisement", "all", "")),
    );
    let wide = object("IPAddressPool", "wide", "addresses: [198.18.0.0/16]");
    let figures = measure(lab, SPEAKER, || lab.api.apply(&wide));
    lab.run.stop(SWITCH, CONTROLLER);
    // A speaker that is asked to stop can take half a minute.
    for node in &lab.nodes {
        lab.run.kill(node, SPEAKER);
    }
    lab.api.kubectl(
        "delete --raw '/api/v1/namespaces/default/services?fieldSelector=spec.type=LoadBalancer'",
    );
    net::ip(CLIENT, "neigh flush dev eth0");
    figures
}

pub fn beside_metallb() {
    let lab = Setup { proxy: None, holdfast: false, ..Setup::default() }.start();
    for node in &lab.nodes {
        forward_statically(&lab, node);
    }
    let theirs = metallb::folder().map(|_| measure_metallb(&lab));
    lab.start_holdfast();
    lab.apply_pool("lan", POOL);
    let ours = measure(&lab, AGENT, || lab.apply_pool("wide", WIDE_POOL));
    ours.print("Holdfast");
    row("... memory against its target of 22 MiB", verdict(ours.mib <= 22.0));
    match theirs {
        Ok(theirs) => {
            theirs.print("MetalLB");
            row(
                "Holdfast's first reply over MetalLB's",
                ours.first_reply.against(theirs.first_reply, 1.0),
            );
            row(
                "Holdfast's CPU at rest over MetalLB's",
                ratio(ours.percent_of_core / theirs.percent_of_core, 0.8),
            );
        }
        Err(missing) => row("MetalLB is left out", missing),
    }
}
