//! Frames pass between the switches, the routers and the nodes' kernels.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use holdfast_agent::control_plane::locks::MemoryLocks;
use holdfast_agent::model::avoidance::AvoidanceRules;
use holdfast_agent::model::connections::ConnectionRules;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_agent::model::network::{LinkId, Network, Placement};
use holdfast_cluster::time::Time;
use holdfast_crds::pool::Attach;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Address, Link, Mac};
use ipnet::IpNet;

use super::disk::Disk;
use super::egress::NodeEgress;
use super::flows::FlowTable;

use super::process::{Message, Program};
use super::{Event, Fault, Lan, Sim};

/// The router has this place among the hosts.
const ROUTER: usize = 1000;

#[derive(Default)]
pub struct Machine {
    /// Each of Holdfast's addresses has the time at which it lapses.
    pub addresses: BTreeMap<Address, (Time, Attach)>,
    /// These addresses have a port filter.
    pub filters: BTreeSet<Address>,
    pub ignores_dhcp_pings: BTreeSet<Address>,
    pub connection_rules: BTreeMap<Address, ConnectionRules>,
    pub flows: FlowTable,
    pub avoidance: Arc<AvoidanceRules>,
    pub egress: NodeEgress,

    pub disk: Disk,
    pub locks: MemoryLocks,
    pub echoes_sent: u64,
    /// The node's Cilium last saw these labels on the Node.
    pub ciliums_view: serde_json::Value,
}

impl Lan {
    pub(super) fn of(ip: IpAddr) -> Self {
        let is_second = match ip {
            IpAddr::V4(ip) => ip.octets()[1] == 19,
            IpAddr::V6(ip) => ip.segments()[2] == 1,
        };
        if is_second { Self::Second } else { Self::First }
    }

    pub(super) fn of_frame(frame: Frame) -> Self {
        if frame.from.0[3] == 1 { Self::Second } else { Self::First }
    }

    pub(super) fn id(self) -> LinkId {
        2 + self as LinkId
    }
}

pub fn mac(host: usize, lan: Lan) -> Mac {
    Mac([2, 0, 0, lan as u8, (host >> 8) as u8, host as u8])
}

pub fn host_of(mac: Mac) -> usize {
    usize::from(mac.0[4]) << 8 | usize::from(mac.0[5])
}

/// Returns a host's addresses, in the order of `Family::ALL`.
pub fn ips(host: usize, lan: Lan) -> [IpAddr; 2] {
    [
        Ipv4Addr::from_bits(0xc612_0001 + ((lan as u32) << 16) + host as u32).into(),
        Ipv6Addr::new(0x2001, 0xdb8, lan as u16, 0, 0, 0, 1, host as u16).into(),
    ]
}

pub fn is_for_router(frame: Frame) -> bool {
    ips(ROUTER, Lan::of_frame(frame)).contains(&subject(frame.body))
}

pub fn router_address() -> IpAddr {
    ips(ROUTER, Lan::First)[0]
}

fn subject(body: Body) -> IpAddr {
    match body {
        Body::Solicit { target, .. }
        | Body::Answer { target, .. }
        | Body::Announce { target }
        | Body::AnnounceByReply { target }
        | Body::AnswerFor { target, .. }
        | Body::Echo { target, .. } => target,
        Body::EchoReply { source, .. } => source,
        Body::Notice(address, _) | Body::Trial(address) => address.0,
    }
}

impl Sim {
    pub(super) fn network(&self, node: usize) -> Network {
        let mut network = Network::default();
        let count = if self.shape.features.two_links { 2 } else { 1 };
        for lan in [Lan::First, Lan::Second].into_iter().take(count) {
            let addresses = ips(node, lan)
                .map(|ip| IpNet::new(ip, if ip.is_ipv4() { 16 } else { 64 }).unwrap());
            let mut link = Link {
                name: format!("eth{}", lan as u8),
                mac: mac(node, lan),
                carrier: self.has_carrier(node, lan),
                subnets: addresses.iter().map(IpNet::trunc).collect(),
                addresses: addresses.into(),
                ..Link::default()
            };
            if self.shape.router {
                link.routers = ips(ROUTER, lan).into();
            }
            if self.shape.router && lan == Lan::First {
                link.default_routes = holdfast_crds::Family::ALL.into();
            }
            network.links.insert(lan.id(), link);
            network.foreign.extend(ips(node, lan));
        }
        network
    }

    pub(super) fn add_address(
        &mut self,
        node: usize,
        Placement { address, attach, .. }: Placement,
    ) {
        let lapses = self.now + ADDRESS_LIFETIME + self.micros(0..400_000);
        self.at(lapses, Event::Lapse(node, address));
        if self.machines[node].addresses.insert(address, (lapses, attach)).is_none() {
            self.check_claim(node, address);
            self.check_filters(node);
        }
    }

    pub(super) fn remove_address(&mut self, node: usize, address: Address) {
        if self.machines[node].addresses.remove(&address).is_some() {
            self.check_release(node, address);
        }
    }

    pub(super) fn lapse(&mut self, node: usize, address: Address) {
        if self.is_awake(node)
            && self.machines[node].addresses.get(&address).is_some_and(|entry| entry.0 <= self.now)
        {
            self.remove_address(node, address);
            self.tell_node(node, || Message::Network);
        }
    }

    /// Returns the longest that the faults add to a round trip.
    pub(super) fn round_trip(&self) -> Time {
        let delays = self.faults.iter().filter_map(|(fault, _)| {
            if let Fault::SlowWire(most) = fault { Some(*most) } else { None }
        });
        2 * Time::from_millis(delays.max().unwrap_or(0).into())
    }

    pub(super) fn send(&mut self, sender: Option<usize>, frame: Frame) {
        if let Some(node) = sender
            && matches!(frame.body, Body::Echo { .. })
        {
            self.machines[node].echoes_sent += 1;
        } else if sender.is_some() && !matches!(frame.body, Body::EchoReply { .. } | Body::Trial(_))
        {
            self.say(format_args!("    n{} -> {}: {:?}", frame.from.0[5], frame.to, frame.body));
        }
        let is_dropped = matches!(frame.body, Body::Notice(..)) && self.has(Fault::NoticesDropped);
        if is_dropped || sender.is_some_and(|node| !self.can_speak(node, Lan::of_frame(frame))) {
            return;
        }
        if let Body::Announce { target } = frame.body
            && sender.is_some()
        {
            self.harm.announced_by_node(Address(target));
        }
        // One cable keeps its frames in order.
        let arrives = self.now + self.micros(50..300 + self.round_trip().as_micros() as u64 / 2);
        let last = self.last_frame.entry(frame.from).or_default();
        *last = arrives.max(*last);
        let arrives = *last;
        self.at(arrives, Event::Frame(sender, frame));
    }

    pub(super) fn deliver(&mut self, sender: Option<usize>, frame: Frame) {
        if let (Some(node), Body::Trial(address)) = (sender, frame.body) {
            return self.bounce_trial(node, host_of(frame.to), address);
        }
        let frame = frame.as_heard();
        let address = Address(subject(frame.body));
        let broadcast = frame.to == Mac::BROADCAST;
        let lan = Lan::of_frame(frame);
        if let Some(node) = sender {
            self.teach_router(node, frame);
        }
        match frame.body {
            Body::Announce { .. } | Body::Answer { .. }
                if self.shape.suppression && sender.is_some() =>
            {
                self.cache.insert(address, frame.from);
            }
            Body::Solicit { target, asker }
                if broadcast
                    && self.cache.get(&address).is_some_and(|known| *known != frame.from) =>
            {
                return self.send(
                    None,
                    Frame {
                        from: self.cache[&address],
                        to: frame.from,
                        body: Body::Answer { target, asker },
                    },
                );
            }
            _ => {}
        }
        if sender.is_some() && self.harm.has_host() {
            self.deliver_to_foreign_host(frame);
        }
        let addressee = host_of(frame.to);
        if self.shape.router
            && (broadcast || addressee == ROUTER)
            && ips(ROUTER, lan).contains(&address.0)
            && !self.has(Fault::RouterDeaf)
        {
            self.answer(None, mac(ROUTER, lan), frame, true, true);
        }
        for node in if broadcast {
            0..self.shape.nodes
        } else {
            addressee..self.shape.nodes.min(addressee + 1)
        } {
            let placed = self.machines[node].addresses.get(&address).map(|entry| entry.1);
            // This test only saves time: a node ignores broadcasts about an address that it has no
            // part in.
            let indifferent = match &self.processes[node].program {
                Some(Program::Agent(agent)) => {
                    agent.spec(address).is_none() && !self.shape.pods_beside
                }
                _ => false,
            };
            if sender == Some(node)
                || (broadcast && indifferent && placed.is_none())
                || !self.can_hear(sender, node, lan)
            {
                continue;
            }
            let own = ips(node, lan).contains(&address.0);
            // As with `arp_ignore=1`, the kernel leaves an address on `lo` to the agent.
            let arp = own || placed == Some(Attach::Link);
            self.answer(
                Some(node),
                mac(node, lan),
                frame,
                arp,
                (own || placed.is_some()) && !self.has(Fault::EchoDropped(node)),
            );
            if !matches!(frame.body, Body::Echo { .. }) {
                for index in self.programs_on(node) {
                    self.receive(index, self.processes[index].incarnation, Message::Frame(frame));
                }
            }
        }
    }

    /// Sends a ping by the kernel's routes, from a process on `node`.
    pub(super) fn ping(&mut self, process: usize, node: usize, to: IpAddr) {
        let lan = Lan::of(to);
        let answers = match (0..self.shape.nodes).find(|other| ips(*other, lan).contains(&to)) {
            Some(other) => {
                self.can_hear(Some(node), other, lan)
                    && self.can_speak(other, lan)
                    && !self.has(Fault::EchoDropped(other))
                    && self.can_hear(Some(other), node, lan)
            }
            None => {
                self.shape.router && !self.has(Fault::RouterDeaf) && self.can_hear(None, node, lan)
            }
        };
        if answers && self.can_speak(node, lan) {
            let arrives = self.now + self.micros(100..600);
            self.at(
                arrives,
                Event::Message(
                    process,
                    self.processes[process].incarnation,
                    Message::PingReply(to),
                ),
            );
        }
    }

    fn answer(&mut self, host: Option<usize>, from: Mac, frame: Frame, arp: bool, echo: bool) {
        let body = match frame.body {
            Body::Solicit { target, asker } if arp => Body::Answer { target, asker },
            Body::Echo { source, target } if echo => {
                Body::EchoReply { source: target, target: source }
            }
            _ => return,
        };
        self.send(host, Frame { from, to: frame.from, body });
    }

    pub(super) fn can_hear(&mut self, sender: Option<usize>, node: usize, lan: Lan) -> bool {
        let lost = self
            .faults
            .iter()
            .any(|pair| matches!(pair.0, Fault::Loss(share) if self.random.u8(..100) < share));
        !lost
            && self.can_listen(node, lan)
            && !sender.is_some_and(|sender| self.is_parted(sender, node, lan))
    }
}
