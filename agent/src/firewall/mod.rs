//! Holdfast's own nftables tables: the port filter, the load balancer, reply marks and the ARP filter.

pub mod conntrack;
mod netlink;
mod nft;
mod ruleset;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use holdfast_crds::Address;

use self::netlink::{Attributes, Message, Netfilter, attributes, find};
use self::nft::Table;
pub use self::ruleset::{Balancer, Door, Layout};
use self::ruleset::{Definition, Element};

pub const AGENT_TABLE: &str = "holdfast";
pub const BOOTSTRAP_TABLE: &str = "holdfast-bootstrap";

/// One table, and what the kernel is believed to have of it.
struct Kept {
    table: Table,
    define: fn(Table, &Layout) -> Definition,
    elements_of: fn(Address, &Door) -> Vec<Element>,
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
    doors: BTreeMap<Address, Door>,
    layout: Layout,
    ip: Kept,
    arp: Kept,
    /// The ruleset's generation when our tables were last known to be whole.
    generation: Option<Vec<u8>>,
}

impl Firewall {
    pub fn new(name: &'static str) -> Self {
        let kept = |family, define, elements_of| Kept {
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
            doors: BTreeMap::new(),
            layout: Layout::default(),
            ip: kept(libc::NFPROTO_INET, ruleset::ip_table, ruleset::ip_elements),
            arp: kept(libc::NFPROTO_ARP, ruleset::arp_table, ruleset::arp_elements),
            generation: None,
        }
    }

    pub fn set_door(&mut self, address: Address, door: Option<Door>) {
        let old = match door.clone() {
            Some(door) => self.doors.insert(address, door),
            None => self.doors.remove(&address),
        };
        for kept in [&mut self.ip, &mut self.arp].into_iter().filter(|_| old != door) {
            let [old, new] = [&old, &door]
                .map(|door| door.iter().flat_map(|door| (kept.elements_of)(address, door)).collect::<BTreeSet<_>>());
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
            (self.layout, self.ip.installed) = (layout, None);
        }
    }

    pub fn guards(&self, address: Address) -> bool {
        self.doors.get(&address).is_some_and(|door| door.ports.is_some())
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
        let mut generation = None;
        let _ = netfilter.ask(&nft::request(libc::NFT_MSG_GETGEN, 0, 0, Attributes::default()), |reply| {
            generation = find(reply, &[1]).map(<[u8]>::to_vec)
        });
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
                (kept.installed, whole) = (None, false);
            }
        }
        whole
    }

    /// Whether the table of this name filters the address, whoever keeps it.
    pub fn has_guard(&mut self, name: &'static str, address: Address) -> bool {
        let guard = ruleset::ip_elements(address, &Door { ports: Some(Vec::new()), ..Door::default() });
        guard.iter().all(|(set, key)| {
            let request = Table { family: libc::NFPROTO_INET, name }.lookup(set, key);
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

impl Kept {
    fn is_dirty(&self) -> bool {
        self.installed.is_none() || !self.changed.is_empty()
    }

    fn commit(&mut self, netfilter: &mut Netfilter, layout: &Layout, needed: bool) -> io::Result<()> {
        let changed = std::mem::take(&mut self.changed);
        // If only elements have changed and that fails, someone has meddled, and the table is rebuilt.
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
        netfilter.ask(&self.table.message(libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP, |table| table), |_| rules += 1)?;
        for (set, _) in &definition.sets {
            let request = self.table.message(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, |table| table.text(2, set));
            netfilter
                .ask(&request, |reply| elements += find(reply, &[3]).map_or(0, |list| attributes(list).count()))?;
        }
        Ok((rules, elements) == (definition.rules.len(), self.wanted.len()))
    }
}
