//! Holdfast's speaker beside BIRD as the announcer, with BIRD as the router for both.

use std::net::Ipv4Addr;
use std::time::SystemTime;

use serde_json::json;

use super::{IPV4_SERVICE, ROUNDS, Times, pause_at_random, row};
use crate::lab::frames::Tap;
use crate::lab::judge::Traffic;
use crate::lab::net::{API_HOST, FAR, LAN, ROUTER};
use crate::lab::routers::{self, ASN, Make, NODES_ASN, Router, birdc, next_hops};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, API_SERVER, Lab};

const VIP: &str = "198.18.0.64";
const ROUTES: u32 = 10_000;

fn outages(lab: &Lab) -> Times {
    let round = |_| {
        let up = || birdc(ROUTER, "show bfd sessions").matches(" Up ").count();
        wait::until("every node announces", || {
            up() == 3 && birdc(ROUTER, &format!("show route {VIP}/32")).matches("via").count() == 3
        });
        let traffic = Traffic::datagrams(FAR, &[VIP], millis(1));
        pause_at_random(seconds(1));
        let active = next_hops(VIP).remove(0);
        LAN.cut(&active);
        let outage = traffic.finish()[0].outage;
        LAN.mend(&active);
        outage
    };
    let times = (0..ROUNDS).map(round).collect();
    for node in &lab.nodes {
        LAN.mend(node);
    }
    times
}

/// The time from n1's connection until the router has every route.
fn announcing() -> Times {
    let round = |_| {
        birdc(ROUTER, "disable n1");
        std::thread::sleep(seconds(1));
        let tap = Tap::open(ROUTER, LAN.link);
        birdc(ROUTER, "enable n1");
        let is_open = |frame: &[u8]| {
            frame.windows(19).any(|header| header[..16] == [0xff; 16] && header[18] == 1)
        };
        let start = loop {
            if let Some((time, _)) =
                tap.timed_frames().into_iter().find(|(_, frame)| is_open(frame))
            {
                break time;
            }
            std::thread::sleep(millis(1));
        };
        while !birdc(ROUTER, "show protocols all n1").contains(&format!(" {ROUTES} imported")) {}
        SystemTime::UNIX_EPOCH.elapsed().unwrap() - start
    };
    (0..9).map(round).collect()
}

fn bird_announces(lab: &Lab, node: &str, routes: impl Iterator<Item = Ipv4Addr>, med: usize) {
    let routes: String = routes.map(|route| format!("route {route}/32 unreachable;\n")).collect();
    let session = format!(
        "local as {NODES_ASN}; neighbor 192.0.2.254 as {ASN}; bfd; connect delay time 1; connect retry time 1; \
         error wait time 1, 1; ipv4 {{ import none; export filter {{ bgp_med = {med}; accept; }}; }};"
    );
    routers::start_bird(
        &lab.run,
        node,
        &format!("protocol static {{ ipv4; {routes} }}\nprotocol bgp {{ {session} }}"),
    );
}

pub fn beside_bird() {
    let lab = Lab::start();
    Router { bfd: true, ..Router::of(Make::Bird) }.start(&lab.run, &lab.nodes);
    lab.api.apply(
        &Router::of(Make::Bird)
            .peer("tor", "bfd: {transmitInterval: 100ms, receiveInterval: 100ms}"),
    );
    lab.apply_pool(
        "routed",
        &format!("mode: BGP, addresses: [{VIP}], bgp: {{singleActive: true}}"),
    );
    lab.create_service("web", IPV4_SERVICE);
    lab.await_proxies(&[VIP]);
    let our_outage = outages(&lab);

    // The agent gets its 10,000 plans from disk, as after a restart during an API outage.
    lab.run.kill(API_HOST, API_SERVER);
    for node in &lab.nodes {
        lab.run.stop(node, AGENT);
    }
    let many = || (0..ROUTES).map(|number| Ipv4Addr::from_bits(0xc612_4000 + number));
    let path = format!("{}/plan.json", lab.state_dir("n1"));
    let mut state: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let plan = |address| json!({"address": address, "pool": "routed", "purpose": "Service", "holder": "n2", "standbys": ["n1"], "settings": {"bgp": {}}});
    state["plans"] = many().map(plan).collect();
    std::fs::write(path, state.to_string()).unwrap();
    lab.run.start("n1", AGENT);
    let our_time = announcing();
    lab.run.stop("n1", AGENT);

    bird_announces(&lab, "n1", many(), 0);
    let their_time = announcing();
    lab.run.stop("n1", "bird");
    for (place, node) in lab.nodes.iter().enumerate() {
        bird_announces(&lab, node, VIP.parse().into_iter(), place);
    }
    let their_outage = outages(&lab);

    row("A node dies, BFD at 100 ms times 3: BIRD", their_outage);
    row("... Holdfast", our_outage);
    row("... over BIRD's", our_outage.against(their_outage, 1.1));
    row("Announcing 10,000 routes: BIRD", their_time);
    row("... Holdfast", our_time);
    row("... over BIRD's", our_time.against(their_time, 1.5));
}
