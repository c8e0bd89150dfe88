//! `make soak-egress`: pods come and go, and faults strike at random. The outside host checks the
//! source of every packet, and a client with random times to live checks that it is served.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use strum::VariantArray;

use super::senders::{Sender, Witness};
use crate::lab::cilium::{OTHER_APP, SELECTED_APP, outside};
use crate::lab::cni::Network;
use crate::lab::egress::{EGRESS, SELECTOR, entries};
use crate::lab::egress_checks::{Flow, holds_back_unknown_pods};
use crate::lab::net::{self, API_HOST, CLIENT, LAN};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, API_SERVER, BOTH, Lab, Setup, traffic};

/// How many pods a node can have. Each new pod gets the addresses of an earlier one.
const PLACES_PER_NODE: usize = 3;
/// A leak that Holdfast cannot prevent must end this long after the agent runs.
const GRACE: Duration = seconds(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
enum Fault {
    Move,
    AgentKilled,
    AgentFrozen,
    ApiKilled,
    RulesDeleted,
    FirewallReloaded,
    PodStartsWithNoAgent,
    Cut,
    Reboot,
}

/// The addresses and the link of a pod, and the pod that has them now.
struct Place {
    node: String,
    host: String,
    ips: [IpAddr; 2],
    /// What the pod sends, and whether it is selected.
    pod: Option<(Sender, bool)>,
}

/// A time in which one node's pods may leave with another source.
struct Excuse {
    node: String,
    from: SystemTime,
    /// From then on the node's agent ran.
    agent_ran: SystemTime,
}

/// What one kind of fault has done, over all of its rounds.
#[derive(Default)]
struct Harm {
    rounds: usize,
    packets: usize,
    leaked: usize,
    /// The longest time from the agent's running to the last packet that leaked.
    longest_leak: Duration,
}

impl Place {
    /// Starts a pod as a kubelet would, which reports its addresses only once it runs.
    fn start_pod(&mut self, lab: &Lab, is_selected: bool, has_agent: bool) {
        lab.schedule_pod(
            &self.node,
            &self.host,
            if is_selected { SELECTED_APP } else { OTHER_APP },
        );
        if is_selected && has_agent {
            // A kubelet takes far longer to start a container than an agent takes to hear of it.
            wait::until("the agent has heard of the pod", || holds_back_unknown_pods(&self.node));
        }
        self.pod = Some((Sender::start(&self.host, &self.node, is_selected), is_selected));
        sleep(millis(100));
        lab.report_pod(&self.node, &self.host, &self.ips);
        if has_agent {
            self.await_source();
        }
    }

    /// Deletes the pod, and waits until its node has heard of that. A kubelet takes longer to give
    /// the addresses to another.
    fn end_pod(&mut self, lab: &Lab) {
        if self.pod.take().is_some() {
            lab.delete_pod(&self.host);
            for own in LAN.ips(&self.node).map(|ip| ip.to_string()) {
                Flow::open(&self.host, &own).await_source(&own);
            }
        }
    }

    /// Waits until the pod, if there is one, reaches the outside with the source that it should.
    fn await_source(&self) {
        let Some((_, is_selected)) = self.pod else { return };
        let own = LAN.ips(&self.node).map(|ip| ip.to_string());
        for (address, own) in EGRESS.into_iter().zip(&own) {
            Flow::open(&self.host, address).await_source(if is_selected { address } else { own });
        }
    }
}

impl Fault {
    /// Whether it takes a node away from the clients of a Service.
    fn harms_clients(self) -> bool {
        matches!(self, Self::Cut | Self::Reboot)
    }

    /// Strikes the node, lasts for `span`, and is mended.
    fn strike(self, lab: &Lab, node: &str, span: Duration, place: &mut Place) -> Option<Excuse> {
        let run = &lab.run;
        let during = |begin: &dyn Fn(), end: &dyn Fn()| {
            begin();
            sleep(span);
            end();
        };
        let mut from = SystemTime::now();
        match self {
            Self::Move => {
                for address in EGRESS {
                    lab.move_to(&[address], node);
                }
            }
            Self::AgentKilled => during(&|| run.kill(node, AGENT), &|| run.start(node, AGENT)),
            Self::AgentFrozen => during(&|| run.freeze(node, AGENT), &|| run.thaw(node, AGENT)),
            Self::ApiKilled => {
                during(&|| run.kill(API_HOST, API_SERVER), &|| lab.start_api_server(API_HOST));
            }
            Self::RulesDeleted => {
                net::shell(node, "ip rule flush protocol 72; ip -6 rule flush protocol 72");
            }
            Self::FirewallReloaded => lab.reload_firewall(node),
            Self::PodStartsWithNoAgent => {
                place.end_pod(lab);
                run.kill(node, AGENT);
                from = SystemTime::now();
                place.start_pod(lab, true, false);
                sleep(span);
                run.start(node, AGENT);
            }
            Self::Cut => during(&|| LAN.cut(node), &|| LAN.mend(node)),
            Self::Reboot => {
                lab.crash(node);
                sleep(span);
                net::shell(node, "conntrack -F");
                from = SystemTime::now();
                lab.reboot(node);
            }
        }
        wait::closely_until("the agent runs", || lab.monitor(node, AGENT, "/healthz").is_some());
        let agent_ran = SystemTime::now();
        let may_leak =
            matches!(self, Self::FirewallReloaded | Self::PodStartsWithNoAgent | Self::Reboot);
        may_leak.then(|| Excuse { node: node.into(), from, agent_ran })
    }
}

/// Asks the Service with random times to live until `stop` is set. Returns how many were tried, and
/// those that got no answer in several tries.
fn ask_with_random_ttls(seed: u64, stop: &AtomicBool) -> (usize, Vec<u32>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut tried = 0;
    let mut unserved = Vec::new();
    while tried < 50 || !stop.load(Ordering::Relaxed) {
        let to = traffic::at(BOTH[tried % 2], traffic::PORT);
        let ttl = random.u32(4..=255);
        let socket = traffic::udp_socket(CLIENT, to.ip());
        traffic::set_ttl(&socket, ttl);
        if !(0..10).any(|_| traffic::ask_on(&socket, to).is_some()) {
            unserved.push(ttl);
        }
        tried += 1;
        sleep(millis(10));
    }
    (tried, unserved)
}

fn start_lab() -> (Lab, Vec<Place>) {
    let lab = Setup { network: Some(Network::FlannelVxlan), ..Setup::default() }.start();
    lab.filter_reverse_paths(1);
    outside::start();
    lab.serve_web("");
    lab.apply_pool("out", &entries(SELECTOR));
    for address in EGRESS {
        lab.settled(&[address]);
    }
    let mut places = Vec::new();
    for node in &lab.nodes {
        for number in 0..PLACES_PER_NODE {
            let host = format!("{node}-{number}");
            let ips = lab.wire_pod(node, &host);
            places.push(Place { node: node.clone(), host, ips, pod: None });
        }
    }
    (lab, places)
}

pub fn run(length: Duration, seed: u64) {
    let (lab, mut places) = start_lab();
    let witness = Witness::start(&lab.nodes);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut harms = BTreeMap::<Fault, Harm>::new();
    let mut deck = Vec::new();
    let mut clients = 0;
    let start = Instant::now();
    for round in (0..).take_while(|_| start.elapsed() < length) {
        if deck.is_empty() {
            deck = Fault::VARIANTS.to_vec();
            random.shuffle(&mut deck);
        }
        let fault = deck.remove(0);
        let struck = random.usize(..places.len());
        let node = places[struck].node.clone();
        let span = millis(random.u64(200..6000));
        let context = format!("{fault:?} on {node} in round {round}");

        for place in &mut places {
            if place.pod.is_none() || random.usize(..3) == 0 {
                place.end_pod(&lab);
                place.start_pod(&lab, random.usize(..3) > 0, true);
            }
        }
        let stop = AtomicBool::new(false);
        let ttl_seed = random.u64(..);
        let ask = || ask_with_random_ttls(ttl_seed, &stop);
        let (excuse, asked) = thread::scope(|scope| {
            let client = (!fault.harms_clients()).then(|| scope.spawn(ask));
            let excuse = fault.strike(&lab, &node, span, &mut places[struck]);
            // Any leak must have the time to outlast its excuse.
            sleep(2 * GRACE);
            for address in EGRESS.iter().chain(&BOTH) {
                lab.settled(&[address]);
            }
            for place in &places {
                place.await_source();
            }
            lab.await_proxies(&BOTH);
            stop.store(true, Ordering::Relaxed);
            (excuse, client.map(|client| client.join().unwrap()))
        });
        let (tried, unserved) = asked.unwrap_or_else(ask);
        assert!(unserved.is_empty(), "{context}: no answer with the times to live {unserved:?}");
        clients += tried;

        let (packets, wrong) = witness.take();
        let mut leak = Duration::ZERO;
        for packet in &wrong {
            let excuse = excuse.as_ref().filter(|excuse| {
                packet.is_selected && packet.node == excuse.node && packet.at >= excuse.from
            });
            let Some(excuse) = excuse else { panic!("{context}: the outside has seen {packet}") };
            leak = leak.max(packet.at.duration_since(excuse.agent_ran).unwrap_or_default());
        }
        println!(
            "{:.0?}: {context}, {} of {packets} packets leaked, {leak:.0?} after the agent ran",
            start.elapsed(),
            wrong.len()
        );
        assert!(leak <= GRACE, "{context}: the leak went on for {leak:.1?} after the agent ran");
        let harm = harms.entry(fault).or_default();
        harm.rounds += 1;
        harm.packets += packets;
        harm.leaked += wrong.len();
        harm.longest_leak = leak.max(harm.longest_leak);
    }
    println!("With seed {seed}, all of {clients} requests with random times to live were served.");
    println!("| Fault | Rounds | Packets that leaked | Longest leak after the agent ran |");
    for (fault, Harm { rounds, packets, leaked, longest_leak }) in harms {
        println!("| {fault:?} | {rounds} | {leaked} of {packets} | {longest_leak:.0?} |");
    }
}
