//! Finds out for a drill which kinds of frames pass between this node, its routers and other nodes.
//!
//! A switch with ARP inspection shuts a port that sends too much ARP. So a round has at most one
//! such request, and a node that answers anything else is not asked by ARP from this node's address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::drill::{self, Answers, Question};
use holdfast_crds::{Address, Mac};

use super::sender::{Neighbour, Sender};
use crate::model::env::Env;
use crate::model::frame::{Body, Frame, Notice, dummy_source};
use crate::model::network::LinkId;
use crate::model::plan::Plan;

const BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
const TRIES: u8 = 4;
/// The other nodes may get the plan later, so a frame that nobody answers is sent for this long.
const PASSING_ROUNDS: u32 = 8;
const MOST_NODES: usize = 3;
const MOST_ROUTERS: usize = 2;

pub struct Survey {
    pub id: String,
    pub address: Address,
    link: LinkId,
    /// The nodes, and then the routers.
    hosts: Vec<Host>,
    passed_from: BTreeSet<String>,
    rounds: u32,
    /// Every question from this node's own address has had its answer or all its tries.
    is_complete: bool,
    pub due: Time,
}

#[derive(Default)]
struct Host {
    /// A router has no name.
    node: Option<String>,
    ip: Option<IpAddr>,
    mac: Option<Mac>,
    answered: BTreeSet<Question>,
    /// One more than [`TRIES`] means that the last try has had its time too.
    tries: BTreeMap<Question, u8>,
}

impl Host {
    fn is_open(&self, question: Question) -> bool {
        !self.answered.contains(&question)
            && self.tries.get(&question).is_none_or(|tries| *tries <= TRIES)
    }

    /// `has_address` says that this host is the one to ask from the drill's address.
    fn open_questions(&self, has_address: bool) -> Vec<Question> {
        use Question::{Arp, ArpFromAddress, Echo, EchoFromAddress, Notice};
        let is_node = self.node.is_some();
        let has_ip = self.ip.is_some();
        let seems_silent = self.answered.is_empty() && self.tries.get(&Notice) > Some(&1);
        let questions = [
            (Echo, has_ip && self.mac.is_some()),
            (Notice, is_node),
            (Arp, has_ip && (!is_node || seems_silent)),
            (ArpFromAddress, has_address),
            (EchoFromAddress, has_address && self.answered.contains(&ArpFromAddress)),
        ];
        let asked = questions
            .into_iter()
            .filter(|(question, is_asked)| *is_asked && self.is_open(*question));
        asked.map(|(question, _)| question).collect()
    }

    fn report(&self) -> Answers {
        let has_failed =
            |question: &&Question| !self.is_open(**question) && !self.answered.contains(question);
        Answers {
            host: self.node.clone().or(self.ip.map(|ip| ip.to_string())).unwrap_or_default(),
            answered: self.answered.iter().copied().collect(),
            unanswered: self.tries.keys().filter(has_failed).copied().collect(),
        }
    }
}

impl Survey {
    /// Begins afresh for a new drill, and when there are more hosts to ask.
    pub fn update(survey: &mut Option<Self>, plan: &Plan, env: &Env) {
        let is_news = |new: &Self| {
            survey.as_ref().is_none_or(|old| old.id != new.id || old.hosts.len() < new.hosts.len())
        };
        if let Some(new) = Self::new(plan, env).filter(is_news) {
            *survey = Some(new);
        }
    }

    /// There is none unless this node takes part in the plan's drill.
    fn new(plan: &Plan, env: &Env) -> Option<Self> {
        let drill = plan.drill.as_ref()?;
        let address = plan.address;
        let link = env.network.serving_link(address, plan.interface.as_deref())?;
        let has_source = env.source(link, address.0).is_some();
        let nodes = drill.others.as_ref()?.iter().filter_map(|node| {
            let mac = env.peer_nodes.mac(node, plan)?;
            let ip = env.peer_nodes.own_address(mac, address.0).filter(|_| has_source);
            Some(Host { node: Some(node.clone()), ip, mac: Some(mac), ..Host::default() })
        });
        let routers = env.network.links[&link]
            .routers
            .iter()
            .filter(|ip| ip.is_ipv4() == address.0.is_ipv4());
        let routers = routers.map(|ip| Host { ip: Some(*ip), ..Host::default() });
        Some(Self {
            id: drill.id.clone(),
            address,
            link,
            hosts: nodes.take(MOST_NODES).chain(routers.take(MOST_ROUTERS)).collect(),
            passed_from: BTreeSet::new(),
            rounds: 0,
            is_complete: false,
            due: env.now,
        })
    }

    pub fn ask(&mut self, is_holding: bool, net: &mut Sender) {
        let Self { address, link, .. } = *self;
        self.due = net.env.now + BETWEEN_ROUNDS;
        self.rounds += 1;
        // A router is the last choice, because it would learn the holder from the question.
        let witness =
            self.hosts.iter().position(|host| host.ip.is_some() && !host.answered.is_empty());
        let mut has_sent_arp = false;
        for (place, host) in self.hosts.iter_mut().enumerate() {
            let to = Neighbour { link, mac: host.mac.unwrap_or(Mac::BROADCAST) };
            let target = host.ip.unwrap_or(address.0);
            if self.rounds <= PASSING_ROUNDS && host.node.is_some() && host.ip.is_some() {
                net.send(to, Body::EchoReply { source: dummy_source(target), target });
            }
            for question in host.open_questions(is_holding && witness == Some(place)) {
                let tries = host.tries.entry(question).or_default();
                let own = net.env.source(link, target);
                let body = match question {
                    Question::Notice => Body::Notice(address, Notice::Ask),
                    Question::Echo => Body::Echo { source: own.unwrap_or(address.0), target },
                    Question::EchoFromAddress => Body::Echo { source: address.0, target },
                    Question::Arp => Body::Solicit { target, asker: own },
                    Question::ArpFromAddress => Body::Solicit { target, asker: Some(address.0) },
                };
                let is_held_up = body.is_arp() && has_sent_arp;
                if *tries == TRIES {
                    *tries += 1;
                } else if !is_held_up && net.send_spare(to, body).is_ok() {
                    *tries += 1;
                    has_sent_arp |= body.is_arp();
                }
            }
        }
        self.is_complete |= self.hosts.iter().all(|host| host.open_questions(false).is_empty());
    }

    pub fn hear(&mut self, link: LinkId, Frame { from, to, body }: Frame, env: &Env) {
        let address = self.address;
        if link != self.link || to == Mac::BROADCAST {
            return;
        }
        let (ip, question) = match body {
            Body::EchoReply { source, .. } if source == dummy_source(address.0) => {
                return self.passed_from.extend(env.peer_nodes.name(from).map(String::from));
            }
            Body::EchoReply { source, target } if target == address.0 => {
                (Some(source), Question::EchoFromAddress)
            }
            Body::EchoReply { source, .. } => (Some(source), Question::Echo),
            Body::Answer { target, asker } if asker == Some(address.0) => {
                (Some(target), Question::ArpFromAddress)
            }
            Body::Answer { target, .. } => (Some(target), Question::Arp),
            Body::Notice(about, Notice::NotMine | Notice::Have(_) | Notice::Leftover)
                if about == address =>
            {
                (None, Question::Notice)
            }
            _ => return,
        };
        // A router may answer from another MAC than the one that it gives out.
        let is_sender = |host: &&mut Host| {
            (ip.is_none() || ip == host.ip)
                && if host.node.is_some() { host.mac == Some(from) } else { ip.is_some() }
        };
        if let Some(host) = self.hosts.iter_mut().find(is_sender) {
            host.answered.insert(question);
            if question == Question::Arp {
                host.mac = Some(from);
            }
        }
    }

    pub fn report(&self) -> Option<drill::Survey> {
        let hosts = |are_nodes| {
            self.hosts.iter().filter(move |host| host.node.is_some() == are_nodes).map(Host::report)
        };
        self.is_complete.then(|| drill::Survey {
            routers: hosts(false).collect(),
            nodes: hosts(true).collect(),
            passed_from: self.passed_from.iter().cloned().collect(),
        })
    }
}
