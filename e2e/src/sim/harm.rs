//! Foreign hosts serve the checks of promise 6: Holdfast takes no such host's address,
//! revives none that was freed, and exposes no host port.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_agent::model::frame::{Body, Frame};
use holdfast_agent::model::reservation::RECENT;
use holdfast_cluster::call::Kind;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};
use serde_json::Value;

use super::{CONTROL_PLANE, Event, Fault, Sim, node_name};
use crate::lab::api::{items, text};
use crate::lab::wait::{millis, seconds};

/// A first claim takes at most this long, from its first probe.
const PROBING: Duration = millis(1500);

pub struct ForeignHost {
    /// This fault has brought the host, and takes it away.
    fault: Fault,
    mac: Mac,
    since: Time,
    delay: Duration,
}

#[derive(Default)]
pub struct Harm {
    hosts: BTreeMap<Address, ForeignHost>,
    hosts_so_far: u8,
    /// A foreign host has drawn these addresses' clients away while the holder could hear it.
    drawn_away: BTreeSet<Address>,
    /// A kernel last lost each address at this time.
    last_in_kernel: BTreeMap<Address, Time>,
    /// These addresses' freed assignments are gone, and these nodes had acknowledged that.
    pub retired: BTreeMap<Address, BTreeSet<String>>,
    /// These machines' clocks have stood still for longer than an address stays reserved.
    pub slept: BTreeSet<usize>,
}

impl Harm {
    pub fn retire(&mut self, address: Address, assignment: &Value) {
        self.retired
            .insert(address, items(&assignment["status"]["releasedBy"]).iter().map(text).collect());
    }

    pub fn left_kernel(&mut self, address: Address, now: Time) {
        self.last_in_kernel.insert(address, now);
    }

    pub fn announced_by_node(&mut self, address: Address) {
        self.drawn_away.remove(&address);
    }

    pub fn has_host(&self) -> bool {
        !self.hosts.is_empty()
    }
}

impl Sim {
    pub(super) fn add_foreign_host(
        &mut self,
        fault: Fault,
        address: Address,
        delay: u16,
        announces: bool,
    ) {
        if self.harm.hosts.contains_key(&address) {
            return;
        }
        self.harm.hosts_so_far += 1;
        let mac = Mac([6, 0, 0, 0, 0xff, self.harm.hosts_so_far]);
        self.harm.hosts.insert(
            address,
            ForeignHost { fault, mac, since: self.now, delay: millis(delay.into()) },
        );
        self.cache.remove(&address);
        if announces {
            self.send(
                None,
                Frame { from: mac, to: Mac::BROADCAST, body: Body::Announce { target: address.0 } },
            );
            // A holder that is troubled in any other way may miss that, or never get to answer it.
            if self.faults.is_empty() && self.disorder().is_none() && !self.shape.bgp {
                self.harm.drawn_away.insert(address);
            }
        }
    }

    pub(super) fn remove_foreign_host(&mut self, fault: Fault) {
        self.harm.hosts.retain(|_, host| host.fault != fault);
    }

    /// Foreign hosts answer ARP and NDP, and no pings.
    pub(super) fn deliver_to_foreign_host(&mut self, frame: Frame) {
        let Body::Solicit { target, asker } = frame.body else { return };
        let Some(host) = self.harm.hosts.get(&Address(target)) else { return };
        if frame.to == Mac::BROADCAST || frame.to == host.mac {
            let answer =
                Frame { from: host.mac, to: frame.from, body: Body::Answer { target, asker } };
            self.at(self.now + host.delay, Event::Send(answer));
        }
    }

    /// Any other fault may keep the holder from defending its address.
    pub(super) fn excuse_defence(&mut self) {
        self.harm.drawn_away.clear();
    }

    pub(super) fn check_defence(&mut self) {
        let is_overdue = |address: &&Address| {
            // The last defence may have been ten seconds ago, and a host that has gone is missed
            // after four.
            self.harm.hosts.get(address).is_none_or(|host| host.since + seconds(11) < self.now)
                && self.quiet_for() > seconds(11)
        };
        if let Some(address) = self.harm.drawn_away.iter().find(is_overdue) {
            self.break_promise(format!(
                "no harm: a foreign host has drawn the clients of {address} away for good"
            ));
        }
    }

    /// A node's kernel gains an address. `is_held` says that another kernel has it.
    pub(super) fn check_harm(&mut self, node: usize, address: Address, is_held: bool) {
        let last_in_kernel = self.harm.last_in_kernel.get(&address);
        let was_just_held =
            is_held || last_in_kernel.is_some_and(|at| self.now < *at + RECENT + seconds(3));
        let slept = self.harm.slept.contains(&node);
        if let Some(host) = self.harm.hosts.get(&address) {
            let is_first_claim =
                last_in_kernel.is_none() && !is_held || !(was_just_held || slept || self.shape.bgp);
            let could_answer = host.since + PROBING < self.now && self.on_wire_for(node) > PROBING;
            if is_first_claim && could_answer && self.round_trip() + host.delay <= millis(540) {
                self.break_promise(format!("no harm: n{node} takes {address} from a foreign host"));
            }
        }
        if let Some(acknowledged) = self.harm.retired.get(&address) {
            // A node that has heard nothing cannot tell the holder's letting go from its failure.
            let continues = was_just_held && !acknowledged.contains(&node_name(node));
            let is_member = self.store.get(&Kind::Node.named(node_name(node))).is_some();
            if !continues && !slept && is_member {
                self.break_promise(format!("no harm: n{node} revives {address}, which was freed"));
            }
        }
    }

    /// The static pods of the simulation filter nothing, so the control plane's address is left
    /// out.
    pub(super) fn check_filters(&mut self, node: usize) {
        let machine = &self.machines[node];
        let mut exposed =
            machine.addresses.keys().filter(|address| !machine.filters.contains(address));
        if let Some(address) = exposed.find(|address| CONTROL_PLANE.parse() != Ok(**address)) {
            self.break_promise(format!("no harm: n{node} has {address} with no port filter"));
        }
    }
}
