//! How soon the control plane's address stops leading to an API server that has failed.

use std::time::Instant;

use nix::sys::signal::Signal;

use super::{Times, pause_at_random, row};
use crate::lab::net::{self, CLIENT, LAN, ROUTER};
use crate::lab::routers::{ASN, Make, NODES_ASN, Router, next_hops};
use crate::lab::traffic;
use crate::lab::wait::{self, seconds};
use crate::lab::{API_PORT, API_SERVER, API_VIPS, Lab, Setup};

/// This many good requests in a row have been through every backend twice.
const IN_A_ROW: usize = 6;

pub fn server_dies() {
    let lab = Setup { control_plane: true, ..Setup::bare() }.start();
    let vip = API_VIPS[0];
    let front = traffic::at(API_VIPS[0], API_PORT);
    for (balance, what) in
        [(false, "the address moves"), (true, "load balancing takes the server out")]
    {
        lab.apply_pool(
            "api",
            &format!("controlPlane: {{addresses: [{vip}], loadBalance: {balance}}}"),
        );
        let mut returns = Vec::new();
        let round = |_| {
            // A standby takes over only when its own server has been ready for five seconds.
            pause_at_random(seconds(6));
            let holder = lab.settled(&[vip]);
            let killed = Instant::now();
            lab.run.kill(&holder, API_SERVER);
            let good_since = wait::closely(wait::PATIENCE, "requests succeed", || {
                let start = Instant::now();
                (0..IN_A_ROW).all(|_| lab.is_ready_at(CLIENT, front)).then_some(start)
            });
            lab.run.start(&holder, API_SERVER);
            wait::closely_until("the server is ready", || lab.is_api_ready(&holder));
            let ready = Instant::now();
            wait::closely_until("it is a backend again", || {
                !lab.api.assignment(vip)["status"]["backends"].to_string().contains("false")
            });
            returns.push(ready.elapsed());
            good_since - killed
        };
        row(
            &format!("The holder's API server dies and {what}"),
            (0..7).map(round).collect::<Times>(),
        );
        if balance {
            row(
                "A server that is ready again is a backend",
                returns.into_iter().collect::<Times>(),
            );
        }
    }

    let holder = lab.settled(&[vip]);
    let other = lab.other_than(&[&holder]);
    let rule = format!("dnat ip to {}:", LAN.ips(&other)[0]);
    let is_backend = || net::shell(&holder, "nft list table inet holdfast").contains(&rule);
    row(
        "A frozen server is no backend any more",
        time_to_notice(&lab, &other, Signal::SIGSTOP, is_backend).all_within(2000.0),
    );
}

/// The time from a signal to the node's API server until it is no longer in use.
fn time_to_notice(lab: &Lab, node: &str, signal: Signal, in_use: impl Fn() -> bool) -> Times {
    let round = |_| {
        wait::until("the server is in use", &in_use);
        pause_at_random(seconds(2));
        let start = Instant::now();
        lab.run.signal(node, API_SERVER, signal);
        wait::closely_until("it is not", || !in_use());
        let time = start.elapsed();
        lab.run.kill(node, API_SERVER);
        lab.run.start(node, API_SERVER);
        time
    };
    (0..7).map(round).collect()
}

/// The withdrawal of a BGP route, as the router's kernel sees it.
pub fn withdrawal() {
    let lab = Setup { control_plane: true, ..Setup::bare() }.wire();
    Router::of(Make::Bird).start(&lab.run, &lab.nodes);
    let options = format!("--bgp-peer {}={ASN} --bgp-local-asn {NODES_ASN}", LAN.ips(ROUTER)[0]);
    for node in &lab.nodes {
        lab.start_static_pod(node, &options);
    }
    lab.start_api_servers();
    let announces = || next_hops(API_VIPS[0]).contains(&"n2".into());
    for (signal, what) in [(Signal::SIGKILL, "killed"), (Signal::SIGSTOP, "frozen")] {
        row(
            &format!("The route to a {what} API server is gone"),
            time_to_notice(&lab, "n2", signal, announces).all_within(2000.0),
        );
    }
}
