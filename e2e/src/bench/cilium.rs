//! How long egress traffic is lost beside the real Cilium agent, in the users' layout. The node that
//! is cut off has the egress address, the control plane's, an API server and the operator's leader.

use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;

use super::{IPV4_SERVICE, Times, pause_at_random, row};
use crate::lab::api::items;
use crate::lab::cilium::{CiliumLab, Flavour, Mode, OUTSIDE, Settings, outside, real};
use crate::lab::egress::{EGRESS, SELECTOR};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{API_SERVER, API_VIPS};

const VIP: &str = API_VIPS[0];
const ROUNDS: usize = 5;

fn start(settings: Settings) -> Option<CiliumLab> {
    if let Err(missing) = real::folder() {
        row("Egress beside Cilium", format!("not measured: {}", missing.replace('\n', "; ")));
        return None;
    }
    Some(CiliumLab::start(Flavour::Real, settings))
}

/// Puts all `count` addresses on n1, with two standbys each.
fn gather(cluster: &CiliumLab, count: usize, source: &str) {
    let api = &cluster.lab.api;
    let await_all = |what, is: &dyn Fn(&serde_json::Value) -> bool| {
        wait::within(seconds(300), what, || {
            (api.list(Kind::Assignment).iter().filter(|found| is(found)).count() == count)
                .then_some(())
        })
    };
    let drain = |value: &str| {
        for node in ["n2", "n3"] {
            let change = format!("metadata: {{annotations: {{holdfast.dev/drain: {value}}}}}");
            cluster.lab.edit(Kind::Node, node, &change);
        }
    };
    wait::until("n1's API server is ready", || cluster.lab.is_api_ready("n1"));
    drain("'true'");
    await_all("n1 has them all", &|found| {
        found["spec"]["holder"] == "n1" && found["status"]["holder"] == "n1"
    });
    drain("null");
    await_all("all have standbys", &|found| items(&found["spec"]["standbys"]).len() == 2);
    cluster.lab.lead_from("n1");
    outside::await_source(&cluster.lab.nodes, source);
}

/// Waits until the Cilium agents have loaded their datapaths, which they do after every move of the
/// control plane's address. Here all nodes share two cores.
fn await_rest(cluster: &CiliumLab) {
    let used = || -> Duration {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        let ticks =
            stat.split_whitespace().skip(1).take(3).map(|field| field.parse::<u64>().unwrap());
        millis(10 * ticks.sum::<u64>())
    };
    wait::within(seconds(300), "the machine is at rest", || {
        let (before, start) = (used(), Instant::now());
        pause_at_random(seconds(3));
        assert_eq!(cluster.lab.run.crashed(), []);
        (used() - before < start.elapsed() * 2 / 3).then_some(())
    });
}

/// The longest outage that the pods of n2 and n3 see, in each round.
fn outages(cluster: &CiliumLab, count: usize, source: &str, has_api: bool) -> Times {
    let lab = &cluster.lab;
    let round = |_| {
        gather(cluster, count, source);
        await_rest(cluster);
        let streams = ["n2", "n3"].map(|node| outside::stream(node, source, millis(5)));
        let stopped = if has_api { &[] } else { &lab.nodes[..] };
        stopped.iter().for_each(|node| lab.run.freeze(node, API_SERVER));
        cluster.cut("n1");
        // Packets can be lost after the first answer, and nothing here may load the API.
        std::thread::sleep(seconds(3));
        let scores = streams.map(|stream| stream.finish().remove(0));
        assert!(scores.iter().all(|score| score.misdirected == 0), "{scores:?}");
        stopped.iter().for_each(|node| lab.run.thaw(node, API_SERVER));
        wait::within(seconds(300), "every move is confirmed", || {
            let all = lab.api.list(Kind::Assignment);
            all.iter().all(|found| found["spec"]["holder"] != "n1").then_some(())
        });
        cluster.heal("n1");
        scores.iter().map(|score| score.outage).max().unwrap()
    };
    (0..ROUNDS).map(round).collect()
}

fn apply_entry(cluster: &CiliumLab) {
    let entry =
        format!("name: a, address: {}, {SELECTOR}, destinations: [{}]", EGRESS[0], OUTSIDE[0]);
    cluster.lab.apply_pool("out", &format!("egress: [{{{entry}}}]"));
}

pub fn at_defaults() {
    let Some(cluster) = start(Settings::of_users(Mode::BpfRouting)) else { return };
    cluster.follow_control_plane();
    let times = outages(&cluster, 1, VIP, true);
    row("A user's policy on kube-vip's label, at Cilium's defaults", times.median_within(1500.0));
    cluster.lab.api.kubectl("delete ciliumegressgatewaypolicy out");
    apply_entry(&cluster);
    let times = outages(&cluster, 2, EGRESS[0], true);
    row("An entry with selectors, through Cilium's gateway", times.median_within(500.0));
}

pub fn with_both_settings() {
    let fast = Settings {
        trigger: millis(100),
        ignores_our_labels: true,
        ..Settings::of_users(Mode::BpfRouting)
    };
    let Some(cluster) = start(fast) else { return };
    cluster.follow_control_plane();
    cluster.lab.apply_pool("all", "addresses: [100.64.0.0/16], interface: eth0");
    for number in 0..300 {
        cluster.lab.create_service(&format!("s{number}"), IPV4_SERVICE);
    }
    let times = outages(&cluster, 301, VIP, true);
    row("A user's policy with the two settings, and 300 Services", times.median_within(600.0));
}

pub fn with_legacy_routing() {
    let Some(cluster) = start(Settings::of_users(Mode::LegacyRouting)) else { return };
    apply_entry(&cluster);
    let times = outages(&cluster, 2, EGRESS[0], false);
    row("An entry with selectors, legacy host routing and no API", times.median_within(300.0));
}
