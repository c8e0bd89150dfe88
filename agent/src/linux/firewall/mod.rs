//! Holdfast's own nftables tables: the port filter, the load balancer, reply marks and the ARP filter.

pub mod conntrack;
mod host_ports;
mod netlink;
mod nft;
mod ruleset;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use holdfast_crds::{Address, Port};
use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{GenAttribute, GenMessage, NfTablesMessage, SetElementList};

use self::netlink::{Message, Netfilter, Reply};
use self::nft::Table;
pub use self::ruleset::BOOTSTRAP_TABLE;
use self::ruleset::{Definition, Element};
use crate::dataplane::{Layout, PortFilter};

pub const AGENT_TABLE: &str = "holdfast";

/// One table, and what the kernel is believed to have of it.
struct ManagedTable {
    table: Table,
    define: fn(Table, &Layout) -> Definition,
    elements_of: fn(Address, &PortFilter) -> Vec<Element>,
    /// The elements that are wanted, and those that have changed since the last commit.
    wanted: BTreeSet<Element>,
    changed: BTreeSet<Element>,
    /// Absent when the kernel's table is not known. Otherwise whether it exists.
    installed: Option<bool>,
}

pub struct Firewall {
    /// Leave the kernel's tables as they are for now.
    pub paused: bool,
    netfilter: Option<Netfilter>,
    filters: BTreeMap<Address, PortFilter>,
    layout: Layout,
    ip: ManagedTable,
    arp: ManagedTable,
    /// The ruleset's generation when our tables were last known to be whole.
    generation: Option<u32>,
    /// The generation when the host ports were last read.
    host_ports_read: Option<u32>,
}

impl Firewall {
    pub fn new(name: &'static str) -> Self {
        let kept = |family, define, elements_of| ManagedTable {
            table: Table { family, name },
            define,
            elements_of,
            wanted: BTreeSet::new(),
            changed: BTreeSet::new(),
            installed: None,
        };
        Self {
            paused: false,
            netfilter: None,
            filters: BTreeMap::new(),
            layout: Layout::default(),
            ip: kept(libc::NFPROTO_INET, ruleset::ip_table, ruleset::ip_elements),
            arp: kept(libc::NFPROTO_ARP, ruleset::arp_table, ruleset::arp_elements),
            generation: None,
            host_ports_read: None,
        }
    }

    pub fn set_filter(&mut self, address: Address, filter: Option<PortFilter>) {
        let old = match filter.clone() {
            Some(filter) => self.filters.insert(address, filter),
            None => self.filters.remove(&address),
        };
        for kept in [&mut self.ip, &mut self.arp].into_iter().filter(|_| old != filter) {
            let [old, new] = [&old, &filter].map(|filter| {
                filter.iter().flat_map(|filter| (kept.elements_of)(address, filter)).collect::<BTreeSet<_>>()
            });
            for element in old.symmetric_difference(&new) {
                for set in [&mut kept.wanted, &mut kept.changed] {
                    if !set.remove(element) {
                        set.insert(element.clone());
                    }
                }
            }
        }
    }

    pub fn set_layout(&mut self, layout: Layout) {
        if self.layout != layout {
            self.layout = layout;
            self.ip.installed = None;
        }
    }

    pub fn filters(&self, address: Address) -> bool {
        self.filters.get(&address).is_some_and(|filter| filter.ports.is_some())
    }

    pub fn is_dirty(&self) -> bool {
        !self.paused && (self.ip.is_dirty() || self.arp.is_dirty())
    }

    /// Brings the kernel up to date. The results are for the IP table and for the ARP table.
    pub fn commit(&mut self) -> [io::Result<()>; 2] {
        let balances = !self.layout.balancers.is_empty();
        [(&mut self.ip, balances), (&mut self.arp, false)].map(|(kept, needed)| {
            let needed = needed || !kept.wanted.is_empty();
            let result = open(&mut self.netfilter).and_then(|netfilter| kept.commit(netfilter, &self.layout, needed));
            if result.is_err() && !needed {
                // A kernel without nftables has nothing to remove.
                kept.installed = Some(false);
                return Ok(());
            }
            result
        })
    }

    /// Looks whether someone has flushed or edited the tables, and if so has the next commit rebuild them.
    pub fn verify(&mut self) -> bool {
        let Some(netfilter) =
            self.netfilter.as_mut().filter(|_| self.ip.installed == Some(true) || self.arp.installed == Some(true))
        else {
            return true;
        };
        let generation = read_generation(netfilter);
        if generation == self.generation || self.ip.is_dirty() {
            return true;
        }
        self.generation = generation;
        let mut whole = true;
        for kept in [&mut self.ip, &mut self.arp] {
            if kept.installed == Some(true)
                && !kept.is_dirty()
                && !kept.is_whole(netfilter, &self.layout).unwrap_or(false)
            {
                kept.installed = None;
                whole = false;
            }
        }
        whole
    }

    /// The `hostPort`s that can take a Service's connections. Absent if no rule has changed since the last call.
    pub fn host_ports(&mut self) -> io::Result<Option<Vec<Port>>> {
        let Some(netfilter) = self.netfilter.as_mut().filter(|_| self.ip.table.name == AGENT_TABLE) else {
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
        let guard = ruleset::ip_elements(address, &PortFilter { ports: Some(Vec::new()), ..PortFilter::default() });
        guard.iter().all(|(set, key)| {
            let request = self.ip.table.lookup(set, key);
            open(&mut self.netfilter).and_then(|netfilter| netfilter.ask(&request, |_| {})).is_ok()
        })
    }
}

fn open(netfilter: &mut Option<Netfilter>) -> io::Result<&mut Netfilter> {
    match netfilter {
        Some(netfilter) => Ok(netfilter),
        None => Ok(netfilter.insert(Netfilter::open()?)),
    }
}

/// A number that rises with every change to any table.
fn read_generation(netfilter: &mut Netfilter) -> Option<u32> {
    let request = Message::new(libc::NFPROTO_UNSPEC, 0, NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }));
    let mut content = None;
    netfilter.ask(&request, |reply| content = reply.content()).ok()?;
    let NfTables(NfTablesMessage::NewGen(message)) = content? else { return None };
    message
        .attributes
        .into_iter()
        .find_map(|attribute| if let GenAttribute::Id(id) = attribute { Some(id) } else { None })
}

fn count_elements(reply: Reply) -> usize {
    let Some(NfTables(NfTablesMessage::NewSetElement(message))) = reply.content() else { return 0 };
    message
        .attributes
        .iter()
        .map(|attribute| if let SetElementList::Elements(list) = attribute { list.len() } else { 0 })
        .sum()
}

impl ManagedTable {
    fn is_dirty(&self) -> bool {
        self.installed.is_none() || !self.changed.is_empty()
    }

    fn commit(&mut self, netfilter: &mut Netfilter, layout: &Layout, needed: bool) -> io::Result<()> {
        let changed = std::mem::take(&mut self.changed);
        // If only elements have changed and that fails, another program has changed the table, and the table is rebuilt.
        if self.installed == Some(needed)
            && (changed.is_empty() || !needed || netfilter.commit(&self.element_messages(&changed)).is_ok())
        {
            return Ok(());
        }
        self.installed = None;
        let mut batch = Vec::from(self.table.remove());
        if needed {
            let Definition { sets, chains, rules } = (self.define)(self.table, layout);
            batch.push(self.table.create());
            batch.extend(sets.iter().zip(1..).map(|((name, key), id)| self.table.set(name, id, key)));
            batch.extend(chains.into_iter().chain(rules).chain(self.element_messages(&self.wanted)));
        }
        netfilter.commit(&batch)?;
        self.installed = Some(needed);
        Ok(())
    }

    fn element_messages(&self, elements: &BTreeSet<Element>) -> Vec<Message> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for element in elements {
            groups.entry((element.0.as_str(), self.wanted.contains(element))).or_default().push(element.1.clone());
        }
        groups.iter().flat_map(|((set, add), keys)| self.table.elements(set, *add, keys)).collect()
    }

    fn is_whole(&self, netfilter: &mut Netfilter, layout: &Layout) -> io::Result<bool> {
        let (definition, mut rules, mut elements) = ((self.define)(self.table, layout), 0, 0);
        netfilter.ask(&self.table.list_rules(), |_| rules += 1)?;
        for (set, _) in &definition.sets {
            netfilter.ask(&self.table.list_elements(set), |reply| elements += count_elements(reply))?;
        }
        Ok((rules, elements) == (definition.rules.len(), self.wanted.len()))
    }
}
