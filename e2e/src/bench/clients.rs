//! What a node's death costs clients, from the crash until Kubernetes has given up the node's pod.

use std::thread::sleep;
use std::time::Duration;

use super::{IPV4_SERVICE, pause_at_random, row};
use crate::lab::cni::Network;
use crate::lab::judge::Traffic;
use crate::lab::net::FAR;
use crate::lab::wait::{millis, seconds};
use crate::lab::{POOL, Setup, V4};

/// The controller manager's default `--node-monitor-grace-period`.
const GRACE_PERIOD: Duration = seconds(50);

pub fn holder_dies() {
    let lab =
        Setup { network: Some(Network::FlannelVxlan), proxy: Some("iptables"), ..Setup::default() }
            .start();
    lab.apply_pool("lan", POOL);
    lab.create_service("web", IPV4_SERVICE);
    lab.await_proxies(&[V4]);
    let holder = lab.settled(&[V4]);
    let traffic = Traffic::connections_every(FAR, &[V4], millis(50));
    pause_at_random(seconds(2));
    lab.crash(&holder);
    sleep(GRACE_PERIOD);
    lab.give_up_pod("web", &holder);
    sleep(seconds(2));
    row(
        "The holder dies, with a pod on each of three nodes and 20 new connections a second",
        traffic.finish().remove(0),
    );
}
