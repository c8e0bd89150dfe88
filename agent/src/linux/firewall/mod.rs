//! Holdfast's own nftables tables: the port filter, the load balancer, reply marks, the ARP filter,
//! the ping gate, and the rules that keep connections. Those for [`egress`] and for
//! [`avoidance`] have their own threads.

mod alive;
pub mod avoidance;
pub mod connections;
mod contents;
pub mod egress;
mod host_ports;
mod kept;
mod managed;
mod modules;
mod nft;
mod others;
mod ping_gate;
mod rule;
mod ruleset;
#[cfg(test)]
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{GenAttribute, GenMessage, NfTablesMessage};

use self::connections::ConnectionTables;
use self::managed::ManagedTable;
use self::nft::Table;
use self::ping_gate::PingGate;
pub use self::ruleset::BOOTSTRAP_TABLE;
use self::ruleset::Element;
use crate::dataplane::{Layout, PortFilter};
use crate::linux::netfilter::{Message, Netfilter, open};
use crate::model::settings::{
    EGRESS_COMMENT, FORWARD_COMMENT, HostPorts, HostSettings, KernelErrors,
};

pub const AGENT_TABLE: &str = "holdfast";

pub struct Firewall {
    /// Leave the kernel's tables as they are for now.
    pub paused: bool,
    netfilter: Option<Netfilter>,
    filters: BTreeMap<Address, PortFilter>,
    layout: Layout,
    ip: ManagedTable<Layout>,
    arp: ManagedTable<()>,
    gate: PingGate,
    pub connections: ConnectionTables,
    /// An address selects pods, so the chains that would drop their traffic are looked for.
    carries_egress: bool,
    /// While any is missing, the load balancer is left out of the table.
    missing_modules: Vec<&'static str>,
    /// While it is present, only [`Self::retry_lost_features`] tries the ARP table.
    arp_error: Option<String>,
    /// The ruleset's generation when our tables were last known to be whole.
    generation: Option<u32>,
    /// The generations when the host ports, and other programs' filters, were last read.
    host_ports_read: Option<u32>,
    others_read: Option<u32>,
}

impl Firewall {
    pub fn new(name: &'static str) -> Self {
        let mut gate = PingGate::new();
        // That table is the agent's alone.
        gate.table.installed = (name != AGENT_TABLE).then_some(false);
        Self {
            paused: false,
            netfilter: None,
            filters: BTreeMap::new(),
            layout: Layout::default(),
            ip: ManagedTable::new(Table { family: libc::NFPROTO_INET, name }, ruleset::ip_table),
            arp: ManagedTable::new(Table { family: libc::NFPROTO_ARP, name }, ruleset::arp_table),
            gate,
            connections: ConnectionTables::new(name == AGENT_TABLE),
            carries_egress: false,
            missing_modules: Vec::new(),
            arp_error: None,
            generation: None,
            host_ports_read: None,
            others_read: None,
        }
    }

    pub fn set_filter(&mut self, address: Address, filter: Option<PortFilter>) {
        let old = match filter.clone() {
            Some(filter) => self.filters.insert(address, filter),
            None => self.filters.remove(&address),
        };
        if old == filter {
            return;
        }
        let of = |elements: fn(Address, &PortFilter) -> Vec<Element>,
                  filter: &Option<PortFilter>| {
            filter.as_ref().map(|filter| elements(address, filter))
        };
        self.ip.replace(of(ruleset::ip_elements, &old), of(ruleset::ip_elements, &filter));
        self.arp.replace(of(ruleset::arp_elements, &old), of(ruleset::arp_elements, &filter));
        self.gate.table.replace(of(ping_gate::elements, &old), of(ping_gate::elements, &filter));
    }

    pub fn ignore_dhcp_pings(&mut self, address: Address, ignores: bool) {
        self.ip.set_element((ruleset::UNLEASED.into(), address.octets()), ignores);
    }

    /// Returns whether the layout has a load balancer for the first time.
    pub fn set_layout(&mut self, layout: Layout) -> bool {
        let begins_to_balance = self.layout.balancers.is_empty() && !layout.balancers.is_empty();
        if self.layout != layout {
            self.layout = layout;
            self.ip.installed = None;
        }
        if begins_to_balance {
            self.others_read = None;
        }
        begins_to_balance
    }

    pub fn set_carries_egress(&mut self, carries_egress: bool) {
        if std::mem::replace(&mut self.carries_egress, carries_egress) != carries_egress {
            self.others_read = None;
        }
    }

    pub fn filters(&self, address: Address) -> bool {
        self.filters.get(&address).is_some_and(|filter| filter.ports.is_some())
    }

    /// The kernel has Holdfast's copy of exactly these addresses.
    pub fn set_held(&mut self, addresses: BTreeSet<Address>) {
        if self.ip.table.name == AGENT_TABLE {
            self.gate.set_all_held(addresses);
        }
    }

    /// An address has been added or renewed.
    pub fn hold(&mut self, address: Address, now: Time) -> io::Result<()> {
        if !self.filters.get(&address).is_some_and(|filter| filter.gates_pings) {
            return Ok(());
        }
        self.gate.set_held(address, true);
        self.gate.keep_open(open(&mut self.netfilter)?, now)
    }

    pub fn release(&mut self, address: Address) {
        self.gate.set_held(address, false);
    }

    /// Whether an address must wait for a commit before it is added.
    pub fn filters_are_dirty(&self) -> bool {
        !self.paused
            && (self.ip.is_dirty()
                || (self.arp.is_dirty() && self.arp_error.is_none())
                || self.connections.is_urgent())
    }

    pub fn is_dirty(&self) -> bool {
        self.filters_are_dirty()
            || (!self.paused && (self.gate.table.is_dirty() || self.connections.is_dirty()))
    }

    /// Brings the kernel up to date. The results are for the IP table and for the ping gate.
    pub fn commit(&mut self) -> [io::Result<()>; 2] {
        let mut ip = self.commit_ip();
        if ip.is_err() && !self.layout.balancers.is_empty() && self.look_for_modules() {
            ip = self.commit_ip();
        }
        if self.arp_error.is_none() {
            self.commit_arp();
        }
        if self.connections.is_dirty() {
            self.connections.commit(&mut self.netfilter);
        }
        [ip, self.gate.table.commit(open(&mut self.netfilter), false)]
    }

    /// The layout, less what the kernel cannot do.
    fn possible_layout(&self) -> Layout {
        let balancers = if self.missing_modules.is_empty() {
            self.layout.balancers.clone()
        } else {
            Vec::new()
        };
        Layout { balancers, ..self.layout.clone() }
    }

    fn commit_ip(&mut self) -> io::Result<()> {
        let layout = self.possible_layout();
        let is_needed = !layout.balancers.is_empty() || !layout.patient_fronts.is_empty();
        self.ip.set_layout(layout);
        self.ip.commit(open(&mut self.netfilter), is_needed)
    }

    fn commit_arp(&mut self) {
        let result = self.arp.commit(open(&mut self.netfilter), false);
        self.arp_error = result.err().map(|error| error.to_string());
    }

    /// Returns whether the list of missing ones has changed.
    fn look_for_modules(&mut self) -> bool {
        let missing = open(&mut self.netfilter).map(modules::missing).unwrap_or_default();
        std::mem::replace(&mut self.missing_modules, missing) != self.missing_modules
    }

    /// Only the agent passes packets to other nodes.
    pub fn try_passing(&mut self) {
        if self.ip.table.name == AGENT_TABLE
            && let Ok(netfilter) = open(&mut self.netfilter)
        {
            self.connections.try_kernel(netfilter);
        }
    }

    /// Each try may have the kernel run modprobe, so this is done rarely and never during a claim.
    pub fn retry_lost_features(&mut self) {
        if !self.missing_modules.is_empty() && self.look_for_modules() {
            self.ip.installed = None;
        }
        if self.arp_error.is_some() {
            self.commit_arp();
        }
        if !self.connections.cannot_pass().is_empty() {
            self.try_passing();
        }
        if self.connections.error.is_some() {
            self.connections.commit(&mut self.netfilter);
        }
    }

    /// Looks whether someone has flushed or edited the tables, and if so has the next commit
    /// rebuild them.
    pub fn verify(&mut self) -> bool {
        let Some(netfilter) = self.netfilter.as_mut() else { return true };
        let generation = read_generation(netfilter);
        if generation == self.generation || self.ip.is_dirty() {
            return true;
        }
        self.generation = generation;
        self.ip.verify(netfilter)
            & self.arp.verify(netfilter)
            & self.gate.table.verify(netfilter)
            & self.connections.verify(netfilter)
    }

    /// Fills in what nftables has refused.
    pub fn read_errors(&self, errors: &mut KernelErrors) {
        errors.missing_modules.clone_from(&self.missing_modules);
        errors.arp_filter.clone_from(&self.arp_error);
        errors.connections.clone_from(&self.connections.error);
        errors.cannot_pass = self.connections.cannot_pass();
    }

    /// Brings the parts of `settings` up to date that nftables decides.
    pub fn inspect(&mut self, settings: &mut HostSettings) -> io::Result<()> {
        let Some(netfilter) = self.netfilter.as_mut() else { return Ok(()) };
        let generation = read_generation(netfilter);
        if std::mem::replace(&mut self.others_read, generation) != generation {
            settings.strict_ipv6_paths = others::has_strict_ipv6_paths(netfilter)?;
            settings.kube_vip_tables = others::kube_vip_tables(netfilter)?;
            // kube-proxy has several chains for each Service, and they would all be listed.
            let balances = !self.layout.balancers.is_empty();
            settings.forward_drops = if balances {
                others::forward_drops(netfilter, FORWARD_COMMENT)?
            } else {
                Vec::new()
            };
            settings.egress_drops = if self.carries_egress {
                others::forward_drops(netfilter, EGRESS_COMMENT)?
            } else {
                Vec::new()
            };
        }
        Ok(())
    }

    /// The `hostPort`s that can take a Service's connections. Absent if no rule has changed since
    /// the last call.
    pub fn host_ports(&mut self) -> io::Result<Option<HostPorts>> {
        let (Some(netfilter), AGENT_TABLE) = (self.netfilter.as_mut(), self.ip.table.name) else {
            return Ok(None);
        };
        let generation = read_generation(netfilter);
        if std::mem::replace(&mut self.host_ports_read, generation) == generation {
            return Ok(None);
        }
        host_ports::read(netfilter).map(Some)
    }

    /// Whether the kernel's table filters the address, whichever process has written it.
    pub fn kernel_filters(&mut self, address: Address) -> bool {
        let guard = ruleset::ip_elements(
            address,
            &PortFilter { ports: Some(Vec::new()), ..PortFilter::default() },
        );
        guard.iter().all(|(set, key)| {
            let request = self.ip.table.lookup(set, key);
            open(&mut self.netfilter).and_then(|netfilter| netfilter.ask(&request, |_| {})).is_ok()
        })
    }
}

/// A number that rises with every change to any table.
fn read_generation(netfilter: &mut Netfilter) -> Option<u32> {
    let request = Message::new(
        libc::NFPROTO_UNSPEC,
        0,
        NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }),
    );
    let mut content = None;
    netfilter.ask(&request, |reply| content = reply.content()).ok()?;
    let NfTables(NfTablesMessage::NewGen(message)) = content? else { return None };
    message
        .attributes
        .into_iter()
        .find_map(|attribute| if let GenAttribute::Id(id) = attribute { Some(id) } else { None })
}
