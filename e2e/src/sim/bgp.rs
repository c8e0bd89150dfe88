//! Each agent's real [`PeerState`] has a session with the router, which a second one plays.

use std::collections::BTreeMap;

use holdfast_agent::bgp::peer::{Command, PeerState};
use holdfast_agent::bgp::table::{Path, Table};
use holdfast_agent::io::Input;
use holdfast_agent::model::router::Peer;
use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Peering;
use holdfast_crds::{Address, BgpPeerSpec};

use super::process::Program;
use super::wire::{ips, router_address};
use super::{Fault, Lan, Sim};
use crate::lab::wait::seconds;

/// The default of 90 s would outlast nearly every fault.
pub const HOLD_TIME: &str = "9s";
/// A keepalive is sent in each third of the hold time.
pub const OUTLASTED_BY_HOLD_TIME: Time = seconds(5);
const DIAL_TIMEOUT: Time = seconds(4);

pub struct Speaker {
    peer: Peer,
    state: PeerState,
    table: Option<Table>,
    dialling_since: Option<Time>,
    reported: Option<Peering>,
}

/// The router has one of these for each node's session.
pub struct Neighbour {
    state: PeerState,
    /// This incarnation of the agent has the other end, until it closes that.
    other_end: Option<u32>,
    /// The agent has asked that its routes be kept for this long after the connection has closed.
    restart_time: Option<Time>,
    pub routes: BTreeMap<Address, Path>,
}

fn take_bytes(state: &mut PeerState) -> Vec<u8> {
    state.session().map(|session| std::mem::take(&mut session.outbox)).unwrap_or_default()
}

impl Sim {
    /// The simulation has at most one BgpPeer, and never edits it.
    pub(super) fn set_peers(&mut self, node: usize, mut peers: Vec<Peer>) {
        let peer = peers.pop();
        if self.processes[node].speaker.as_ref().map(|speaker| &speaker.peer) == peer.as_ref() {
            return;
        }
        self.close_session(node);
        let seed = self.random.u64(..);
        if peer.is_none() {
            self.give(node, Time::ZERO, Input::Sessions(Vec::new()));
        }
        self.processes[node].speaker = peer.map(|peer| Speaker {
            state: PeerState::new(peer.clone(), seed),
            peer,
            table: None,
            dialling_since: None,
            reported: None,
        });
    }

    fn close_session(&mut self, node: usize) {
        if let Some(neighbour) = self.router.sessions.get_mut(&node) {
            neighbour.other_end = None;
        }
    }

    pub(super) fn run_session(&mut self, node: usize) {
        let passes = self.reaches_router(node, Lan::First) && !self.has(Fault::SessionSilent(node));
        let refuses = self.has(Fault::BgpDown) || self.has(Fault::SessionRefused(node));
        if let Some(neighbour) = self.router.sessions.get_mut(&node) {
            let process = &self.processes[node];
            let is_closed =
                process.program.is_none() || neighbour.other_end != Some(process.incarnation);
            let neighbour_keeps = neighbour.restart_time;
            let has_expired = neighbour.state.poll(&Table::default(), self.now).is_some();
            if refuses || has_expired || (is_closed && passes) {
                self.say(format_args!("the router ENDS the session of n{node}"));
                let keeps_for = neighbour_keeps.filter(|_| !refuses && !has_expired);
                let ended = self.router.sessions.remove(&node);
                match ended.zip(keeps_for) {
                    Some((ended, _)) if ended.routes.is_empty() => {}
                    Some((ended, time)) => {
                        drop(self.router.stale.insert(node, (ended.routes, self.now + time)))
                    }
                    None => self.router.drop_session(node),
                }
            }
        }
        if self.is_running(node)
            && let Some(mut speaker) = self.processes[node].speaker.take()
        {
            self.run_speaker(node, &mut speaker, passes, refuses);
            self.processes[node].speaker = Some(speaker);
        }
    }

    fn run_speaker(&mut self, node: usize, speaker: &mut Speaker, passes: bool, refuses: bool) {
        let now = self.clock(node);
        let Some(core) = self.processes[node].program.as_mut().and_then(Program::core) else {
            return;
        };
        let local = core.node();
        if local.take_announcements_changed() || speaker.table.is_none() {
            let links = local.network().links.values().cloned().collect();
            speaker.table = Some(Table::new(local.announcements(), links));
            if let Some(session) = speaker.state.session() {
                session.outdated = true;
            }
        }
        let Some(table) = &speaker.table else { return };
        if passes {
            self.exchange(node, &mut speaker.state, now);
        }
        while let Some(command) = speaker.state.poll(table, now) {
            match command {
                Command::Dial => speaker.dialling_since = Some(now),
                Command::Close(_) => {
                    speaker.dialling_since = None;
                    self.close_session(node);
                }
                Command::OpenBfd(_) | Command::SendBfd(_) => {}
            }
        }
        if speaker.dialling_since.take_if(|since| passes || *since + DIAL_TIMEOUT < now).is_some() {
            if passes && !refuses {
                speaker.state.connected(ips(node, Lan::First)[0], router_address(), table, now);
                self.accept_session(node, &speaker.peer);
            } else {
                speaker.state.fail("the router takes no connection".into(), now);
            }
        }
        if passes {
            self.exchange(node, &mut speaker.state, now);
        }
        let status = speaker.state.status();
        if speaker.reported.as_ref() != Some(&status) {
            speaker.reported = Some(status.clone());
            self.give(node, Time::ZERO, Input::Sessions(vec![status]));
        }
    }

    fn accept_session(&mut self, node: usize, peer: &Peer) {
        let address = Address(ips(node, Lan::First)[0]);
        let spec = BgpPeerSpec {
            address,
            asn: peer.spec.local_asn,
            local_asn: peer.spec.asn,
            ..peer.spec.clone()
        };
        let mut state = PeerState::new(Peer { spec, ..peer.clone() }, 0);
        state.connected(router_address(), address.0, &Table::default(), self.now);
        let other_end = Some(self.processes[node].incarnation);
        self.router.sessions.insert(
            node,
            Neighbour {
                state,
                other_end,
                restart_time: peer.restart_time(),
                routes: BTreeMap::new(),
            },
        );
    }

    /// Passes the bytes that are waiting at either end.
    fn exchange(&mut self, node: usize, state: &mut PeerState, now: Time) {
        let Some(neighbour) = self.router.sessions.get_mut(&node) else {
            return state.receive(&[], now);
        };
        let sent = take_bytes(state);
        if !sent.is_empty()
            && let Some(session) = state.session()
        {
            neighbour.state.receive(&sent, self.now);
            // A `PeerState` parses no UPDATE, so the routes are read from the sender's record.
            let route =
                |address: &Address| Some((*address, session.sent_path(address.0.into())?.clone()));
            neighbour.routes = self.checks.ever_assigned.iter().filter_map(route).collect();
            if session.established && !session.outdated {
                self.router.stale.remove(&node);
            }
        }
        let answer = take_bytes(&mut neighbour.state);
        if !answer.is_empty() {
            state.receive(&answer, now);
        }
    }
}
