//! What a router sends on a BGP session. The first byte of an input chooses the kind of session.

use std::net::IpAddr;
use std::time::Duration;

use holdfast_agent::bgp::session::Session;
use holdfast_agent::bgp::table::Table;
use holdfast_agent::model::router::{Announcement, Peer};
use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::{Address, BgpPeerSpec};

use crate::{step, steps};

/// The node's address, its AS, and the router's AS.
const KINDS: [(&str, u32, u32); 4] = [
    ("192.0.2.1", 64_512, 64_513),
    ("192.0.2.1", 70_000, 64_513),
    ("2001:db8::1", 64_512, 70_000),
    ("2001:db8::1", 70_000, 70_000),
];

fn session(local: &str, own_asn: u32, other_asn: u32) -> Session {
    let local: IpAddr = local.parse().unwrap();
    let spec = BgpPeerSpec::new(Address(local), other_asn, own_asn);
    let peer = Peer { name: "router".into(), spec, password: None };
    Session::new(peer, local, &Table::default(), true, Time::ZERO)
}

fn table() -> Table {
    let communities = vec!["64512:1".into(), "1:2:3".into()];
    let advertisement = Advertisement { communities, ..Advertisement::default() };
    let announcements = ["192.0.2.64", "2001:db8::64"].map(|address| Announcement {
        address: address.parse().unwrap(),
        advertisement: &advertisement,
        rank: Some(1),
        term: 1,
    });
    Table::new(announcements.into_iter(), Vec::new())
}

/// Each step waits for some seconds, and then delivers its bytes. Returns whether the session has
/// been established.
pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else { return false };
    let (local, own_asn, other_asn) = KINDS[usize::from(*kind) % KINDS.len()];
    let mut session = session(local, own_asn, other_asn);
    let table = table();
    let mut now = Time::ZERO;
    for (seconds, bytes) in steps(input) {
        now += Duration::from_secs(seconds.into());
        if session.handle_timeout(now).is_err() || session.receive(bytes, now).is_err() {
            break;
        }
        session.outbox.clear();
        session.announce(&table);
    }
    session.established
}

/// Another session plays the router. It sends an OPEN, a KEEPALIVE, UPDATEs and a NOTIFICATION.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (kind, (local, own_asn, other_asn)) in (0..).zip(KINDS) {
        let mut ours = session(local, own_asn, other_asn);
        let mut router = session(local, other_asn, own_asn);
        ours.receive(&router.outbox, Time::ZERO).unwrap();
        router.receive(&ours.outbox, Time::ZERO).unwrap();
        let greeting = std::mem::take(&mut router.outbox);
        router.announce(&table());
        let updates = std::mem::take(&mut router.outbox);
        router.cease();
        let mut seed = [vec![kind], step(0, &greeting)].concat();
        for piece in updates.chunks(100) {
            seed.extend(step(30, piece));
        }
        seed.extend(step(1, &router.outbox));
        seeds.push(seed);
    }
    seeds
}
