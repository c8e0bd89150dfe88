//! This node's DHCP clients: one for each first lease that the operator asks for, and one for each
//! leased address that it holds.

mod client;

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::time::Time;
use holdfast_crds::dhcp::{LeaseAnswer, LeaseRequest, LeaseStatus};
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, Family, Reason, VipNodeSpec};

use self::client::Client;
use crate::feature::{Event, Feature, Need, View};
use crate::io::{Input, Output};
use crate::model::action::{AddressReport, Standing};
use crate::model::dhcp::{Answer, Tenure, Verb};
use crate::model::network::{LinkId, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Request(i64),
    Assignment(Address),
}

struct DhcpLease {
    client: Client,
    /// Another host has been seen with the address.
    is_contested: bool,
    interface: Option<String>,
}

pub struct DhcpClients {
    leases: BTreeMap<Subject, DhcpLease>,
    /// The addresses that this node was the first to try for, and that another host has.
    declined: BTreeSet<Address>,
    /// The VLANs on which a first lease is asked for.
    vlans: Vec<Vlan>,
    /// What the rest of the agent has been told: whose each contested address is, and the addresses
    /// for which servers' pings are ignored.
    tenures: BTreeMap<Address, Tenure>,
    discovering: BTreeSet<Address>,
    random: fastrand::Rng,
}

impl DhcpLease {
    fn link(&self, subject: Subject, network: &Network) -> Option<LinkId> {
        let address = match subject {
            Subject::Assignment(address) => address,
            Subject::Request(_) => Address::from_number(self.client.family(), 0),
        };
        network.serving_link(address, self.interface.as_deref())
    }

    /// The leased address and the error, once a server has answered or has failed to.
    fn outcome(
        &self,
        subject: Subject,
        network: &Network,
    ) -> Option<(Option<Address>, Option<String>)> {
        let error = self.error(subject, network);
        (self.client.leased().is_some() || error.is_some()).then(|| (self.client.leased(), error))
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
        Self {
            leases: BTreeMap::new(),
            declined: BTreeSet::new(),
            vlans: Vec::new(),
            tenures: BTreeMap::new(),
            discovering: BTreeSet::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// A lease whose request is gone is not released, because it has usually become an
    /// assignment's.
    fn set_requests(&mut self, requests: &[LeaseRequest], now: Time) {
        self.vlans = requests.iter().filter_map(|request| request.vlan.clone()).collect();
        self.leases.retain(|subject, _| match subject {
            Subject::Request(serial) => requests.iter().any(|request| request.serial == *serial),
            Subject::Assignment(_) => true,
        });
        for request in requests {
            self.leases.entry(Subject::Request(request.serial)).or_insert_with(|| DhcpLease {
                client: Client::new(
                    request.client.clone(),
                    request.family,
                    request.preferred,
                    false,
                    now,
                ),
                interface: Some(request.interface.clone()),
                is_contested: false,
            });
        }
    }

    /// Starts, stops or ends the address's client.
    fn update_address(&mut self, address: Address, view: &View) {
        let spec = view.plans.spec(address);
        let standing = view.standing(address);
        let now = view.env.now;
        let subject = Subject::Assignment(address);
        let Some((spec, identity)) =
            spec.and_then(|spec| Some((spec, spec.settings.dhcp.as_deref()?)))
        else {
            self.declined.remove(&address);
            // The assignment may go before its server has been found.
            if self.leases.get(&subject).is_some_and(|lease| !lease.client.is_ending()) {
                self.leases.remove(&subject);
            }
            return;
        };
        let is_taken = matches!(standing, Standing::Failing(problem) if problem.reason == Reason::AddressInUse);
        if is_taken && !spec.inherited {
            self.declined.insert(address);
        } else if standing.is_holding() {
            self.declined.remove(&address);
        }
        // A node that has yielded to another host goes on asking, for a lease in place of this one.
        let has_yielded =
            is_taken && spec.is_holder(view.node()) && self.leases.contains_key(&subject);
        let is_ours = if spec.freed {
            spec.is_holder(view.node())
        } else {
            standing.is_holding() || has_yielded
        };
        if !is_ours
            || self
                .leases
                .get(&subject)
                .is_some_and(|lease| lease.client.is_ending() && !spec.freed)
        {
            self.leases.remove(&subject);
        }
        if !is_ours {
            return;
        }
        let lease = self.leases.entry(subject).or_insert_with(|| DhcpLease {
            client: Client::new(identity.clone(), address.family(), Some(address), true, now),
            interface: None,
            is_contested: false,
        });
        lease.interface.clone_from(&spec.settings.interface);
        lease.client.set_identity(identity, now);
        let is_contested = matches!(
            standing,
            Standing::Holding { problem: Some(problem), .. } if problem.reason == Reason::DuplicateAddress
        );
        if !std::mem::replace(&mut lease.is_contested, is_contested) && is_contested {
            lease.client.doubt(now);
        }
        if spec.freed {
            lease.client.end(
                if self.declined.contains(&address) { Verb::Decline } else { Verb::Release },
                address,
                now,
            );
        }
    }

    /// Tells the rest of the agent what has changed in the clients.
    fn publish(&mut self, now: Time, needs: &mut Vec<Need>) {
        let mut tenures = BTreeMap::new();
        let mut discovering = BTreeSet::new();
        for (subject, lease) in &self.leases {
            let Subject::Assignment(address) = *subject else { continue };
            tenures
                .extend(lease.is_contested.then(|| (address, lease.client.tenure(address, now))));
            discovering.extend(lease.client.is_discovering().then_some(address));
        }
        for &address in BTreeSet::from_iter(tenures.keys().chain(self.tenures.keys())) {
            let tenure = tenures.get(&address);
            if tenure != self.tenures.get(&address) {
                needs.push(Need::Tenure(address, tenure.copied().unwrap_or_default()));
            }
        }
        for &address in discovering.symmetric_difference(&self.discovering) {
            needs.push(Need::IgnoreDhcpPings(address, discovering.contains(&address)));
        }
        self.tenures = tenures;
        self.discovering = discovering;
    }

    pub fn vlans(&self) -> &[Vlan] {
        &self.vlans
    }

    /// Whether a lease is about to be released.
    pub fn is_ending(&self) -> bool {
        self.leases.values().any(|lease| lease.client.is_ending() && !lease.client.has_ended())
    }

    fn handle_answer(&mut self, link: LinkId, answer: &Answer, view: &View) -> Option<Subject> {
        let is_for = |(subject, lease): &(&Subject, &mut DhcpLease)| {
            lease.client.awaits(answer.transaction)
                && lease.link(**subject, &view.env.network) == Some(link)
        };
        let (subject, lease) = self.leases.iter_mut().find(is_for)?;
        lease.client.handle_answer(answer.clone(), view.env.now);
        Some(*subject)
    }
}

impl Subject {
    fn report(self) -> Need {
        match self {
            Self::Request(_) => Need::Report,
            Self::Assignment(address) => Need::ReportAddress(address),
        }
    }
}

impl Feature for DhcpClients {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        match event {
            Event::Address(address) => self.update_address(address, view),
            Event::VipNode(node, object) if node == view.node() => {
                let status = object.and_then(|object| object.status.as_ref());
                self.set_requests(
                    status.map_or(&[], |status| &status.lease_requests),
                    view.env.now,
                );
            }
            Event::Input(Input::Dhcp(link, answer)) => {
                needs.extend(self.handle_answer(*link, answer, view).map(Subject::report))
            }
            _ => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        self.leases.retain(|subject, lease| {
            if lease.client.due.is_some_and(|due| due <= view.env.now) {
                if let Some(query) = lease.client.handle_timeout(view.env.now, &mut self.random)
                    && let Some(link) = lease.link(*subject, &view.env.network)
                {
                    needs.push(Need::Output(Output::Dhcp(link, query.into())));
                }
                needs.push(subject.report());
            }
            // A client that has ended stays for as long as its assignment, which would start it
            // again.
            !matches!(subject, Subject::Assignment(address) if lease.client.has_ended() && view.plans.get(*address).is_none()) });
        self.publish(view.env.now, needs);
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.leases.values().filter_map(|lease| lease.client.due).min()
    }

    fn report(&mut self, view: &View, _: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        for (&subject, lease) in &self.leases {
            if let Subject::Request(serial) = subject
                && let Some((address, error)) = lease.outcome(subject, &view.env.network)
            {
                report.leases.push(LeaseAnswer { serial, address, error });
            }
        }
    }

    /// An empty status says that all is well.
    fn report_address(&self, address: Address, view: &View, report: &mut AddressReport) {
        let subject = Subject::Assignment(address);
        let outcome =
            self.leases.get(&subject).and_then(|lease| lease.outcome(subject, &view.env.network));
        report.lease = outcome.map(|(leased, error)| LeaseStatus {
            error,
            replacement: leased.filter(|leased| *leased != address),
        });
    }
}
