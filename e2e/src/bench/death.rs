//! A node dies with hundreds of addresses.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::Body;
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Change;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use holdfast_crds::Address;
use holdfast_crds::names::{self, HAS_IP_PREFIX};

use super::services::{LONG, Served, all_at_once, come_to_rest, prepare_endpoints, services};
use super::{IPV4_SERVICE, WIDE_POOL, pause_at_random, ratio, row, time_announcements, within};
use crate::lab::frames::Tap;
use crate::lab::net::{CLIENT, LAN, MANAGEMENT};
use crate::lab::wait::{millis, seconds};
use crate::lab::{Lab, Setup};

/// A new holder has stopped repeating its announcements by then.
const LAST_ANNOUNCEMENT: Duration = seconds(15);

/// Cuts a node off and kills its programs. The Services of `meanwhile` are created at that moment.
pub fn node_dies(lab: &Lab, node: &'static str, served: &Served, meanwhile: Range<usize>) {
    prepare_endpoints(lab, meanwhile.clone(), IPV4_SERVICE);
    come_to_rest(lab);
    let labels = lab.api.get(Kind::Node, node)["metadata"]["labels"].as_object().cloned().unwrap();
    let mut left: BTreeSet<_> = labels
        .into_iter()
        .map(|pair| pair.0)
        .filter(|key| key.starts_with(HAS_IP_PREFIX))
        .collect();
    let held = left.clone();
    let count = left.len();
    let before = served.count();
    let names = served.0.clone();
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
    let tap = Tap::open(CLIENT, LAN.link);
    let announced = time_announcements(count, || {
        for segment in [MANAGEMENT, LAN] {
            segment.cut(node);
        }
        died = Instant::now();
    });
    lab.crash(node);
    all_at_once(lab, services(meanwhile.clone(), IPV4_SERVICE));
    let (at, then_served) = labelled.recv_timeout(LONG).expect("the labels follow");
    let nodes = lab.nodes.len();
    row(
        &format!("One of {nodes} nodes dies with {count} addresses: all are announced"),
        within(announced, millis(600)),
    );
    row(
        &format!("... all have their labels, with {} Services created meanwhile", meanwhile.len()),
        format!(
            "{}, when {} of those are served",
            within(at - died, seconds(2)),
            then_served - before
        ),
    );
    sleep(LAST_ANNOUNCEMENT);
    let about_them = |frame: &Vec<u8>| {
        let subject = match codec::decode(frame).map(|frame| frame.body) {
            Some(Body::Solicit { target, .. } | Body::Announce { target }) => Address(target),
            Some(Body::Notice(address, _)) => address,
            _ => return false,
        };
        frame[0] & 1 == 1 && held.contains(&names::has_ip(subject))
    };
    let broadcasts = tap.frames().into_iter().filter(about_them).count();
    row("... broadcasts for each of them", ratio(broadcasts as f64 / count as f64, 4.0));
}

pub fn among_three() {
    let lab = Setup::bare().start();
    lab.apply_pool("wide", WIDE_POOL);
    let served = Served::watch(&lab);
    served.grow(&lab, 0..999, IPV4_SERVICE);
    // The last labels wait for their batch.
    sleep(seconds(10));
    node_dies(&lab, "n3", &served, 0..0);
}
