//! A host that is slow to answer, and a cable that is slow to carry frames. The kernel here may
//! have no `netem`.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_crds::Mac;

use crate::lab::frames::Tap;
use crate::lab::net::{self, CLIENT, LAN, ROUTER, SWITCH};
use crate::lab::wait::millis;

/// A neighbour's threads run until it is dropped.
#[derive(Default)]
pub struct Running(Arc<AtomicBool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Running {
    /// Sends on `to` whatever `react` makes of each frame on `from`, in order and after the delay
    /// that it gives.
    fn relay(
        &self,
        from: Arc<Tap>,
        to: Arc<Tap>,
        mut react: impl FnMut(Vec<u8>) -> Option<(Duration, Vec<u8>)> + Send + 'static,
    ) {
        let stop = self.0.clone();
        thread::spawn(move || {
            let mut waiting = VecDeque::new();
            while !stop.load(Ordering::Relaxed) {
                for (delay, frame) in from.frames().into_iter().filter_map(&mut react) {
                    waiting.push_back((Instant::now() + delay, frame));
                }
                while let Some((_, frame)) = waiting.pop_front_if(|(due, _)| *due <= Instant::now())
                {
                    to.send(&frame);
                }
                thread::sleep(millis(2));
            }
        });
    }
}

/// The client answers ARP and NDP for each address after its delay, and answers nothing else for
/// it.
pub fn slow_host(addresses: &[(&str, Duration)]) -> Running {
    let delays: Vec<(IpAddr, _)> =
        addresses.iter().map(|(address, delay)| (address.parse().unwrap(), *delay)).collect();
    let running = Running::default();
    let tap = Arc::new(Tap::open(CLIENT, LAN.link));
    let mac = Mac::try_from(LAN.mac(CLIENT)).unwrap();
    running.relay(tap.clone(), tap, move |bytes| {
        let Frame { from, body: Body::Solicit { target, asker }, .. } = codec::decode(&bytes)?
        else {
            return None;
        };
        let (_, delay) = delays.iter().find(|(address, _)| *address == target)?;
        Some((
            *delay,
            codec::encode(Frame { from: mac, to: from, body: Body::Answer { target, asker } }),
        ))
    });
    running
}

/// The router answers every ARP request and neighbour solicitation on the LAN, as with local proxy
/// ARP. Linux's own proxy would leave probes unanswered.
pub fn proxying_router() -> Running {
    let running = Running::default();
    let tap = Arc::new(Tap::open(ROUTER, LAN.link));
    let mac = Mac::try_from(LAN.mac(ROUTER)).unwrap();
    running.relay(tap.clone(), tap, move |bytes| {
        let Frame { from, body: Body::Solicit { target, asker }, .. } = codec::decode(&bytes)?
        else {
            return None;
        };
        let answer = Frame { from: mac, to: from, body: Body::Answer { target, asker } };
        // Any host that really has the address answers first.
        (from != mac).then(|| (millis(5), codec::encode(answer)))
    });
    running
}

/// Delays each frame from a node to the LAN by a random time of up to `most`. TCP and UDP do not
/// pass, because their checksums are left to a network card that is not there.
pub fn slow_cable(node: &str, most: Duration) -> Running {
    let inner = format!("slow-{node}");
    let outer = format!("slowed-{node}");
    net::ip(SWITCH, &format!("link add {inner} type veth peer name {outer}\nlink set {inner} up"));
    let ends = [LAN.port(node), inner].map(|link| Arc::new(Tap::open(SWITCH, &link)));
    let running = Running::default();
    let mut random = fastrand::Rng::with_seed(net::number(node).into());
    running.relay(ends[0].clone(), ends[1].clone(), move |frame| {
        Some((most.mul_f64(random.f64()), frame))
    });
    running.relay(ends[1].clone(), ends[0].clone(), |frame| Some((Duration::ZERO, frame)));
    net::ip(
        SWITCH,
        &format!("link set {outer} master {} up\nlink set {} nomaster", LAN.bridge, LAN.port(node)),
    );
    running
}
