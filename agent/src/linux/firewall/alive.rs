//! A set that empties itself a moment after the addresses of a dead agent have lapsed. Rules that
//! are right only while the node has an address test it too.

use std::io;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::timing::ADDRESS_LIFETIME;

use super::managed::ManagedTable;
use super::nft::{Part, Table};
use super::rule::Rule;
use super::ruleset::Definition;
use crate::linux::netfilter::{Message, Netfilter};

pub const SET: &str = "alive";
const RENEW_EVERY: Duration = Duration::from_millis(500);
/// Longer than any address can last. It may have been renewed just before this set was due, and the
/// kernel's timers for such a span can be two seconds late.
pub const ALIVE_FOR: Duration = ADDRESS_LIFETIME.saturating_add(Duration::from_secs(3));

#[derive(Default)]
pub struct Alive {
    next_renewal: Time,
}

impl Alive {
    /// An address has just got a new lifetime.
    pub fn renew<L>(
        &mut self,
        managed: &ManagedTable<L>,
        netfilter: &mut Netfilter,
        now: Time,
    ) -> io::Result<()> {
        if managed.installed != Some(true) || now < self.next_renewal {
            return Ok(());
        }
        self.next_renewal = now + RENEW_EVERY;
        netfilter.commit(&renewal(managed.table))
    }
}

pub fn renewal(table: Table) -> Vec<Message> {
    [table.flush(SET)].into_iter().chain(element(table)).collect()
}

fn element(table: Table) -> Vec<Message> {
    table.elements(SET, true, &[vec![0; 4]]).collect()
}

pub fn define(table: Table, all: &mut Definition) {
    all.fixed.push(table.timed_set(SET, u32::MAX, &[Part::Mark], ALIVE_FOR));
    all.fixed.extend(element(table));
}

pub fn test(rule: Rule) -> Rule {
    rule.set_has_zero(SET)
}
