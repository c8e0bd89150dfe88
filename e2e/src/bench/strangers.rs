//! What other programs on the link cost: a flood, and the wait for an address that one still has.

use std::time::Instant;

use holdfast_cluster::call::Kind;

use super::{IPV4_SERVICE, ROUNDS, Times, pause_at_random, row, time_announcements};
use crate::lab::frames::{self, Tap};
use crate::lab::net::{self, LAN, ROUTER};
use crate::lab::wait::seconds;
use crate::lab::{AGENT, BOTH, Setup};

pub fn flood_and_takeover() {
    let lab = Setup::bare().start();
    let holder = lab.serve_web("");
    let tap = Tap::open(ROUTER, LAN.link);
    let before = lab.run.usage(&holder, AGENT);
    let start = Instant::now();
    let flood = frames::flood(&holder, &BOTH).take_while(|_| start.elapsed() < seconds(10));
    let rate =
        flood.inspect(|frame| tap.send(frame)).count() as f64 / start.elapsed().as_secs_f64();
    let cpu = (lab.run.usage(&holder, AGENT).cpu - before.cpu).div_duration_f64(start.elapsed());
    assert_eq!(lab.settled(&BOTH), holder);
    row(
        &format!("The holder's agent under a flood of {rate:.0} frames a second"),
        format!("{:.0}% of a core", 1e2 * cpu),
    );

    let round = |number: usize| {
        // kube-vip has the address on a node's link.
        let address = format!("192.0.2.{}", 65 + number);
        net::ip("n3", &format!("addr add {address} dev eth0"));
        lab.create_service(
            &format!("s{number}"),
            &IPV4_SERVICE.replace('}', &format!(", loadBalancerIP: {address}}}")),
        );
        lab.await_condition(Kind::Assignment, &address, "Ready", &["AddressInUse"]);
        pause_at_random(seconds(1));
        time_announcements(1, || drop(net::ip("n3", &format!("addr del {address} dev eth0"))))
    };
    row(
        "Another program lets go, until Holdfast announces",
        (0..ROUNDS).map(round).collect::<Times>().all_within(1000.0),
    );
}
