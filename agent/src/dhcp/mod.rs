//! This node's DHCP clients: one for each first lease that the operator asks for, and one for each leased address that it holds.

mod client;

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::time::Time;
use holdfast_crds::dhcp::{LeaseAnswer, LeaseRequest, LeaseStatus};
use holdfast_crds::{Address, Family, Reason, VipAssignmentSpec};

use self::client::Client;
use crate::model::action::Standing;
use crate::model::dhcp::{Answer, Query, Verb};
use crate::model::network::{LinkId, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Request(i64),
    Assignment(Address),
}

struct Lease {
    client: Client,
    interface: Option<String>,
}

pub struct DhcpClients {
    leases: BTreeMap<Subject, Lease>,
    /// The addresses that this node was the first to try for, and that another host has.
    declined: BTreeSet<Address>,
    random: fastrand::Rng,
}

impl Lease {
    fn link(&self, subject: Subject, network: &Network) -> Option<LinkId> {
        let address = match subject {
            Subject::Assignment(address) => address,
            Subject::Request(_) => Address::from_number(self.client.family(), 0),
        };
        network.serving_link(address, self.interface.as_deref())
    }

    fn error(&self, subject: Subject, network: &Network) -> Option<String> {
        let server = if self.client.family() == Family::IPv4 { "DHCP" } else { "DHCPv6" };
        self.client.is_failing().then(|| match self.link(subject, network).and_then(|link| network.links.get(&link)) {
            Some(link) => format!(
                "no {server} server on {} gives {} a lease: check the server and its range, and with DHCP snooping set dhcp.ownMac",
                link.name, self.client.identity.mac
            ),
            None => format!("the node has no link for {server}: correct the pool's interface or vlan"),
        })
    }
}

impl DhcpClients {
    pub fn new(seed: u64) -> Self {
        Self { leases: BTreeMap::new(), declined: BTreeSet::new(), random: fastrand::Rng::with_seed(seed) }
    }

    /// A lease whose request is gone is not released, because it has usually become an assignment's.
    pub fn set_requests(&mut self, requests: &[LeaseRequest], now: Time) {
        self.leases.retain(|subject, _| match subject {
            Subject::Request(serial) => requests.iter().any(|request| request.serial == *serial),
            Subject::Assignment(_) => true,
        });
        for request in requests {
            self.leases.entry(Subject::Request(request.serial)).or_insert_with(|| Lease {
                client: Client::new(request.client.clone(), request.family, request.preferred, false, now),
                interface: Some(request.interface.clone()),
            });
        }
    }

    /// Starts, stops or ends the address's client. `spec` is absent if the assignment is gone.
    pub fn review(
        &mut self,
        node: &str,
        address: Address,
        spec: Option<&VipAssignmentSpec>,
        standing: &Standing,
        now: Time,
    ) {
        let subject = Subject::Assignment(address);
        let Some((spec, identity)) = spec.and_then(|spec| Some((spec, spec.settings.dhcp.as_deref()?))) else {
            self.declined.remove(&address);
            // The assignment may go before its server has been found.
            if self.leases.get(&subject).is_some_and(|lease| !lease.client.is_ending()) {
                self.leases.remove(&subject);
            }
            return;
        };
        if matches!(standing, Standing::Failing(problem) if problem.reason == Reason::AddressInUse) && !spec.inherited {
            self.declined.insert(address);
        } else if standing.is_holding() {
            self.declined.remove(&address);
        }
        let is_ours = if spec.freed { spec.is_holder(node) } else { standing.is_holding() };
        if !is_ours || self.leases.get(&subject).is_some_and(|lease| lease.client.is_ending() && !spec.freed) {
            self.leases.remove(&subject);
        }
        if !is_ours {
            return;
        }
        let lease = self.leases.entry(subject).or_insert_with(|| Lease {
            client: Client::new(identity.clone(), address.family(), Some(address), true, now),
            interface: None,
        });
        lease.interface.clone_from(&spec.settings.interface);
        lease.client.set_identity(identity, now);
        if spec.freed {
            lease.client.end(
                if self.declined.contains(&address) { Verb::Decline } else { Verb::Release },
                address,
                now,
            );
        }
    }

    /// Drops the clients that have ended, unless their assignments are still there and would start them again.
    pub fn tidy(&mut self, is_assigned: impl Fn(Address) -> bool) {
        self.leases.retain(|subject, lease| match subject {
            Subject::Assignment(address) => !lease.client.has_ended() || is_assigned(*address),
            Subject::Request(_) => true,
        });
    }

    /// Whether a lease is about to be released.
    pub fn is_ending(&self) -> bool {
        self.leases.values().any(|lease| lease.client.is_ending() && !lease.client.has_ended())
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.leases.values().filter_map(|lease| lease.client.due).min()
    }

    /// Returns the queries to send.
    pub fn handle_timeout(&mut self, network: &Network, now: Time) -> Vec<(LinkId, Query)> {
        let mut queries = Vec::new();
        for (subject, lease) in
            self.leases.iter_mut().filter(|(_, lease)| lease.client.due.is_some_and(|due| due <= now))
        {
            let query = lease.client.handle_timeout(now, &mut self.random);
            queries.extend(lease.link(*subject, network).zip(query));
        }
        queries
    }

    pub fn handle_answer(&mut self, link: LinkId, answer: Answer, network: &Network, now: Time) {
        let is_for = |(subject, lease): &(&Subject, &mut Lease)| {
            lease.client.awaits(answer.transaction) && lease.link(**subject, network) == Some(link)
        };
        if let Some((_, lease)) = self.leases.iter_mut().find(is_for) {
            lease.client.handle_answer(answer, now);
        }
    }

    pub fn answers(&self, network: &Network) -> Vec<LeaseAnswer> {
        let answer = |(subject, lease): (&Subject, &Lease)| {
            let Subject::Request(serial) = *subject else { return None };
            let (address, error) = (lease.client.leased(), lease.error(*subject, network));
            (address.is_some() || error.is_some()).then_some(LeaseAnswer { serial, address, error })
        };
        self.leases.iter().filter_map(answer).collect()
    }

    /// The status of each held address whose server has answered, or has failed to. An empty one says that all is well.
    pub fn statuses(&self, network: &Network) -> impl Iterator<Item = (Address, LeaseStatus)> {
        self.leases.iter().filter_map(|(subject, lease)| {
            let Subject::Assignment(address) = *subject else { return None };
            let (leased, error) = (lease.client.leased(), lease.error(*subject, network));
            let is_known = leased.is_some() || error.is_some();
            is_known.then(|| (address, LeaseStatus { error, replacement: leased.filter(|leased| *leased != address) }))
        })
    }
}
