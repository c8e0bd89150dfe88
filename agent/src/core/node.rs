//! What the agent and the static pod have in common: announcers, the dataplane, health checks and
//! the journal.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use holdfast_cluster::metric::{Labels, Metric};
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Peering;
use holdfast_crds::{Address, VipAssignmentSpec};

use crate::dataplane::Dataplane;
use crate::feature::View;
use crate::health::Servers;
use crate::io::{BgpOrder, Input, Output};
use crate::model::action::{Action, Standing};
use crate::model::env::Env;
use crate::model::frame::{Body, Frame, Notice};
use crate::model::hint::Hint;
use crate::model::network::{LinkId, Network};
use crate::model::router::{Announcement, Peer};
use crate::model::settings::HostSettings;
use crate::ownership::Ownership;
use crate::plans::Plans;
use crate::reconnect::Reconnect;
use crate::report::journal::Journal;
use crate::routed::Session;

pub struct LocalNode {
    ownership: Ownership,
    dataplane: Dataplane,
    servers: Servers,
    reconnect: Reconnect,
    settings: HostSettings,
    peers: Vec<Peer>,
    out: VecDeque<Output>,
    journal: Journal,
}

/// The next thing that a [`LocalNode`] has for its program.
pub(super) enum Step {
    Output(Output),
    /// An announcer's report or request, which may concern the program.
    Action(Action),
}

impl LocalNode {
    pub(super) fn new(safeguards: Safeguards, seed: u64) -> Self {
        Self {
            ownership: Ownership::new(safeguards, seed),
            dataplane: Dataplane::default(),
            servers: Servers::default(),
            reconnect: Reconnect::default(),
            settings: HostSettings::default(),
            peers: Vec::new(),
            out: VecDeque::new(),
            journal: Journal::default(),
        }
    }

    pub(super) fn env(&self) -> &Env {
        self.ownership.env()
    }

    pub(super) fn now(&self) -> Time {
        self.env().now
    }

    pub(super) fn ownership(&self) -> &Ownership {
        &self.ownership
    }

    pub(super) fn ownership_mut(&mut self) -> &mut Ownership {
        &mut self.ownership
    }

    pub(super) fn dataplane(&self) -> &Dataplane {
        &self.dataplane
    }

    pub(super) fn dataplane_mut(&mut self) -> &mut Dataplane {
        &mut self.dataplane
    }

    pub(super) fn servers(&self) -> &Servers {
        &self.servers
    }

    pub(super) fn settings(&self) -> &HostSettings {
        &self.settings
    }

    pub(super) fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub(super) fn view<'a>(&'a self, plans: &'a Plans) -> View<'a> {
        View {
            plans,
            env: self.env(),
            ownership: &self.ownership,
            dataplane: &self.dataplane,
            settings: &self.settings,
        }
    }

    pub(super) fn emit(&mut self, output: Output) {
        self.out.push_back(output);
    }

    /// Has the kernel made ready for the address if the plan names this node, and else forget it.
    pub(super) fn prepare(&mut self, spec: &VipAssignmentSpec, name: &str) {
        if !spec.freed && spec.named().any(|named| named == name) {
            self.dataplane.prepare(spec, name, &self.ownership.env().network);
        } else {
            self.dataplane.abandon(spec.address);
        }
    }

    pub fn network(&self) -> &Network {
        &self.env().network
    }

    pub fn standing(&self, address: Address) -> &Standing {
        self.ownership.standing(address)
    }

    /// The links on which frames matter.
    pub fn links_in_use(&self) -> impl Iterator<Item = LinkId> {
        let of_control_plane = self.env().control_plane_addresses();
        let of_control_plane =
            of_control_plane.filter_map(|address| self.network().serving_link(address, None));
        self.ownership
            .layer2()
            .links_in_use()
            .chain(of_control_plane)
            .chain(self.dataplane.passing_links())
    }

    /// Whether other agents' hints matter.
    pub fn heeds_hints(&self) -> bool {
        !self.env().peer_nodes.is_empty()
    }

    pub(super) fn poll_timeout(&self) -> Time {
        self.reconnect.poll_timeout().into_iter().fold(self.ownership.poll_timeout(), Time::min)
    }

    /// If this node has the address, connections that other nodes served may have died.
    pub(super) fn doubt_connections(&mut self, address: Address) {
        self.reconnect.doubt(address, self.ownership.routed().is_planned_here(address));
    }

    /// Whether [`Self::announcements`] has changed since the last call.
    pub fn take_announcements_changed(&mut self) -> bool {
        self.ownership.take_announcements_changed()
    }

    /// What to advertise by BGP.
    pub fn announcements(&self) -> impl Iterator<Item = Announcement<'_>> {
        self.ownership.routed().announcements()
    }

    /// A timer may take silence for an answer. So it fires only if it was due at `heard`, the time
    /// up to which every frame has been handled.
    pub fn is_due(&self, heard: Time) -> bool {
        self.ownership.poll_timeout() <= heard
    }

    /// Handles one timer that was due at `heard`.
    pub fn handle_timeout(&mut self, now: Time, heard: Time) {
        self.ownership.set_time(now);
        self.ownership.handle_timeout(heard);
    }

    /// Gives every address its full lifetime.
    pub fn renew_all(&mut self, now: Time) {
        self.ownership.set_time(now);
        self.ownership.renew_all();
    }

    pub(super) fn metrics(&self, owner: impl Fn(Address) -> Labels) -> Vec<Metric> {
        self.journal.metrics(owner)
    }

    pub(super) fn handle(&mut self, input: Input) {
        match input {
            Input::Network(network) => {
                self.dataplane.network_was_read(&network);
                self.ownership.set_network(network);
            }
            Input::Vanished(address) => {
                self.dataplane.vanished(address);
                self.ownership.vanished(address);
            }
            Input::Added(placement, result) => {
                if result.is_ok() {
                    self.dataplane.added(placement);
                }
                self.ownership.added(placement.address, result);
            }
            Input::Removed(placement, succeeded) => self.dataplane.removed(placement, succeeded),
            // The agent and the static pod hear the same frames. Neither may deny having what the
            // other has.
            Input::Frame(_, Frame { body: Body::Notice(address, _), .. })
                if self.dataplane.is_anothers(address) => {}
            Input::Frame(_, Frame { body: Body::Trial(_), .. }) => {}
            Input::Frame(link, frame) => {
                self.reconnect.handle_frame(frame, self.ownership.env());
                self.ownership.handle_frame(link, frame);
            }
            Input::Hint(Hint::Moved(address)) => {
                self.reconnect.handle_hint(address, self.ownership.env())
            }
            Input::HostPorts(_)
            | Input::Listeners(_)
            | Input::Hint(Hint::Silent(_))
            | Input::Avoidance(_)
            | Input::Tracker(_)
            | Input::Dhcp(..)
            | Input::Upnp(..)
            | Input::Drill(_)
            | Input::Tunnel(_)
            | Input::Egress(_) => {}
            Input::Errors(errors) => self.dataplane.set_errors(errors, self.now()),
            Input::Settings(settings) => self.settings = settings,
            Input::PingReply(from) => self.ownership.handle_ping_reply(from),
            Input::Checked(server, check, verdict) => self.servers.record(server, check, verdict),
            Input::Sessions(peerings) => self.ownership.set_sessions(self.established(&peerings)),
        }
    }

    fn established(&self, peerings: &[Peering]) -> BTreeMap<String, Session> {
        let session = |peering: &Peering| {
            let peer = self.peers.iter().find(|peer| peer.name == peering.peer)?;
            Some((
                peer.name.clone(),
                Session { router: peer.spec.address.0, families: peering.families.clone() },
            ))
        };
        peerings.iter().filter(|peering| peering.established).filter_map(session).collect()
    }

    pub(super) fn set_peers(&mut self, peers: Vec<Peer>) {
        self.out.push_back(Output::Bgp(BgpOrder::SetPeers(peers.clone())));
        self.peers = peers;
    }

    /// Ends every session as a restart would.
    pub(super) fn stop_sessions(&mut self) {
        self.peers.clear();
        self.emit(Output::Bgp(BgpOrder::Stop));
    }

    pub(super) fn check_servers(&mut self, servers: Vec<SocketAddr>) {
        if self.servers.keep(&servers) {
            self.out.push_back(Output::CheckServers(servers));
        }
    }

    /// The other Holdfast process on this node has the address now.
    pub(super) fn hand_over(&mut self, address: Address) {
        self.dataplane.disown(address);
        self.journal.hand_over(address);
    }

    pub(super) fn next_step(&mut self) -> Option<Step> {
        loop {
            if let Some(output) =
                self.dataplane.poll().map(Output::Kernel).or_else(|| self.out.pop_front())
            {
                return Some(Step::Output(output));
            }
            let Some(action) = self.ownership.poll() else {
                self.dataplane.catch_up(self.now());
                self.reconnect.poll(self.ownership.env(), &mut self.out);
                let command = self.dataplane.poll().map(Output::Kernel);
                return command.or_else(|| self.out.pop_front()).map(Step::Output);
            };
            match action {
                Action::Send(_, Frame { body: Body::Notice(address, Notice::Gone { .. }), .. })
                    if self.dataplane.is_anothers(address) => {}
                Action::Send(link, frame) => return Some(Step::Output(Output::Send(link, frame))),
                Action::Ping(to) => return Some(Step::Output(Output::Ping(to))),
                Action::Add(placement) => self.dataplane.add(placement),
                Action::Remove(placement) => self.dataplane.remove(placement),
                Action::Export(address, table) => self.dataplane.export(address, table),
                Action::Changed(address) => {
                    let standing = self.ownership.standing(address);
                    self.journal.standing(address, standing);
                    if self.reconnect.set_held(address, standing.is_holding(), self.ownership.env())
                    {
                        self.doubt_connections(address);
                    }
                    return Some(Step::Action(action));
                }
                Action::Reached(address, milestone) => {
                    self.journal.milestone(address, milestone, self.now());
                    return Some(Step::Action(action));
                }
                Action::ReadPlan(_) | Action::ExpectPlan(_) | Action::ProbedFree(_) => {
                    return Some(Step::Action(action));
                }
            }
        }
    }
}
