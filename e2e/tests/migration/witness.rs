//! What hosts outside see of a migration, from its beginning to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_crds::Mac;
use holdfast_e2e::lab::frames::Tap;
use holdfast_e2e::lab::judge::{BusyConnections, ConnectionSet, Traffic};
use holdfast_e2e::lab::net::{CLIENT, LAN};
use holdfast_e2e::lab::traffic::PORT;
use holdfast_e2e::lab::wait::millis;

/// The MACs that have answered for each address, or announced it.
type Answerers = BTreeMap<IpAddr, BTreeSet<String>>;

/// The client asks all hosts for each address every 20 ms.
pub struct Answers {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Answerers>,
}

impl Answers {
    pub fn record(addresses: &[&str]) -> Self {
        let tap = Tap::open(CLIENT, LAN.link);
        let from = Mac::try_from(LAN.mac(CLIENT)).unwrap();
        let mut answerers: Answerers =
            addresses.iter().map(|address| (address.parse().unwrap(), BTreeSet::new())).collect();
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                for &target in answerers.keys() {
                    let asker = Some(LAN.ips(CLIENT)[usize::from(target.is_ipv6())]);
                    let body = Body::Solicit { target, asker };
                    tap.send(&codec::encode(Frame { from, to: Mac::BROADCAST, body }));
                }
                thread::sleep(millis(20));
                for frame in tap.frames().iter().filter_map(|bytes| codec::decode(bytes)) {
                    if let Body::Answer { target, .. } | Body::Announce { target } = frame.body
                        && let Some(macs) = answerers.get_mut(&target)
                    {
                        macs.insert(frame.from.to_string());
                    }
                }
            }
            answerers
        });
        Self { stop, thread }
    }

    /// Each address has been answered for by its node, and by no other.
    #[track_caller]
    pub fn assert_only(self, holders: &[(&str, &str)]) {
        self.stop.store(true, Ordering::Relaxed);
        let expected: Answerers = holders
            .iter()
            .map(|(address, node)| (address.parse().unwrap(), [LAN.mac(node)].into()))
            .collect();
        assert_eq!(self.thread.join().unwrap(), expected);
    }
}

/// UDP flows, new TCP connections and lasting ones from one host.
pub struct Clients {
    traffic: [Traffic; 2],
    connections: BusyConnections,
}

impl Clients {
    /// With a `source`, the server must see every request come from there.
    pub fn start(from: &str, addresses: &[&str], source: Option<&'static str>) -> Self {
        let traffic = [
            Traffic::datagrams(from, addresses, millis(10)),
            Traffic::connections_every(from, addresses, millis(50)),
        ];
        let traffic = traffic.map(|traffic| match source {
            Some(source) => traffic.expecting(move |answer| answer.client == source),
            None => traffic,
        });
        Self { traffic, connections: ConnectionSet::open(from, addresses, PORT, 3).keep_busy() }
    }

    #[track_caller]
    pub fn assert_undisturbed(self) {
        for traffic in self.traffic {
            for score in traffic.assert_flawless() {
                println!("{score}");
            }
        }
        self.connections.assert_alive();
    }
}
