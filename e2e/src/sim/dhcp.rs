//! The first link has a DHCPv4 server, which behaves as dnsmasq does when it is not authoritative.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use holdfast_agent::io::Input;
use holdfast_agent::model::dhcp::{Answer, Query, Verb, Verdict};
use holdfast_agent::model::network::LinkId;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::{Fault, Lan, Sim};
use crate::lab::wait::{millis, seconds};

/// A lease is short, so that it can run out within a fault.
const LEASE: Time = seconds(30);
/// The server waits this long for an answer to its ping.
const PING_WAIT: Time = seconds(3);
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 64, 0);

#[derive(Default)]
pub struct Server {
    /// Each address is leased to this client until this time.
    leases: BTreeMap<Address, (Mac, Time)>,
    /// Each client was last offered this address.
    offers: BTreeMap<Mac, Address>,
    /// The server has offered this many addresses for the first time.
    fresh: u32,
}

impl Server {
    pub fn lose_leases(&mut self) {
        self.leases.clear();
        self.offers.clear();
    }

    fn lease_of(&self, client: Mac) -> Option<Address> {
        self.leases.iter().find(|(_, lease)| lease.0 == client).map(|(address, _)| *address)
    }

    fn grant(&mut self, client: Mac, address: Address, now: Time) -> Verdict {
        self.leases.retain(|_, lease| lease.0 != client);
        self.leases.insert(address, (client, now + LEASE));
        Verdict::Lease(address, LEASE)
    }
}

impl Sim {
    pub(super) fn ask_dhcp(&mut self, node: usize, link: LinkId, query: &Query) {
        if self.has(Fault::DhcpDown) || !self.reaches_router(node, Lan::First) {
            return;
        }
        self.dhcp.leases.retain(|_, lease| self.now < lease.1);
        let client = query.client.mac;
        let leased = self.dhcp.lease_of(client);
        let offered = self.dhcp.offers.get(&client).copied();
        let mut delay = millis(2);
        let verdict = match (query.verb, query.address) {
            (Verb::Discover, wanted) => {
                let address = leased.unwrap_or_else(|| self.choose_offer(client, wanted));
                // The server remembers the result of a ping, and so answers a repeated query at
                // once.
                if self.shape.features.ping_check && leased.or(offered) != Some(address) {
                    delay = PING_WAIT;
                }
                self.dhcp.offers.insert(client, address);
                Verdict::Offer(address)
            }
            (Verb::Request, Some(address)) if offered == Some(address) => {
                self.dhcp.grant(client, address, self.now)
            }
            (Verb::Renew, Some(address)) if leased == Some(address) => {
                self.dhcp.grant(client, address, self.now)
            }
            (Verb::Request | Verb::Renew, _) => Verdict::Refusal,
            (Verb::Release | Verb::Decline, ended) => {
                self.dhcp
                    .leases
                    .retain(|address, lease| (Some(*address), lease.0) != (ended, client));
                return;
            }
        };
        self.say(format_args!("n{node} DHCP {:?} {:?}: {verdict:?}", query.verb, query.address));
        let answer = Answer { transaction: query.transaction, server: vec![1], verdict };
        self.give(node, delay, Input::Dhcp(link, answer));
    }

    fn choose_offer(&mut self, client: Mac, wanted: Option<Address>) -> Address {
        let earlier = self.dhcp.offers.get(&client).copied();
        for address in wanted.into_iter().chain(earlier) {
            let answers = |node: &usize| {
                self.reaches_router(*node, Lan::First)
                    && !self.machines[*node].ignores_dhcp_pings.contains(&address)
            };
            let is_answered =
                self.shape.features.ping_check && self.checks.holders(address).iter().any(answers);
            if !is_answered && !self.dhcp.leases.contains_key(&address) {
                return address;
            }
        }
        self.dhcp.fresh += 1;
        Address(Ipv4Addr::from_bits(FIRST.to_bits() + self.dhcp.fresh).into())
    }

    /// At rest the server has a lease for every Service's address.
    pub(super) fn missing_lease(&self) -> Option<String> {
        if !self.shape.features.dhcp {
            return None;
        }
        let is_leased =
            |address| self.dhcp.leases.get(&address).is_some_and(|lease| self.now < lease.1);
        let (address, _) = self.published().find(|(address, _)| !is_leased(*address))?;
        Some(format!("the DHCP server has no lease for {address}"))
    }
}
