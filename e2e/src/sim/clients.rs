//! Clients keep TCP connections and UDP flows to the first address, and judge promise 8 by what
//! becomes of them.

use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use super::Fault::{self, *};
use super::bgp::OUTLASTED_BY_HOLD_TIME;
use super::checks::spares_the_wire;
use super::flows::{FIRST_UDP_PORT, Fate};
use super::known::Ended;
use super::{Lan, Sim, Who};
use crate::lab::wait::seconds;

/// The clients keep this many connections. Every second one is short, and the rest never close.
const CONNECTIONS: usize = 12;
/// Those from this place on are UDP flows.
const FIRST_UDP: usize = 8;
/// A client gives a connection up after this long with no answer.
const PATIENCE: Time = seconds(20);
/// A failure may still move the address this long after it has ended.
const AFTERMATH: Time = seconds(5);
/// No machine is back sooner than this. One that was would return to clients that it has forgotten.
const REBOOT: Time = seconds(5);
/// Promise 3 allows an agent this long to restart.
const RESTART: Time = seconds(10);

struct Connection {
    port: u16,
    pod_node: usize,
    opened: Time,
    answered: Time,
    /// This node forwarded the last packet that was answered.
    served_by: usize,
    closes: Option<Time>,
    /// A failure has struck that the connection need not survive.
    is_exposed: bool,
}

#[derive(Default)]
pub struct Clients {
    open: [Option<Connection>; CONNECTIONS],
    last_port: u16,
    /// The connections that open before this time meet a failure or its aftermath.
    exposed_until: Time,
}

/// Returns whether every move that the fault can cause is a planned one.
fn is_no_failure(fault: Fault, lasts: Time, has_sessions: bool) -> bool {
    match fault {
        AnnouncementsIgnored => true,
        // The simulation's hold time is a tenth of the default.
        Frozen(Who::Agent(_)) if has_sessions => lasts < OUTLASTED_BY_HOLD_TIME,
        Move(_) | Drained(_) | Cordoned(_) | NotReady(_) | PodsGone(_) => true,
        Stopped(Who::Agent(_)) | Frozen(Who::Agent(_)) => lasts < RESTART,
        _ => spares_the_wire(fault),
    }
}

impl Sim {
    /// A fault is about to begin.
    pub(super) fn expose_connections(&mut self, fault: Fault, lasts: Time) {
        if !self.shape.features.connections
            || is_no_failure(fault, lasts, self.shape.features.sessions)
        {
            return;
        }
        // In a cluster that is otherwise sound, replication covers the holder's death, and `spread`
        // that of any node.
        let is_sound = self.faults.iter().all(|pair| {
            matches!(pair.0, ApiDown | Move(_) | Stopped(Who::Operator(_)))
                || (self.shape.features.spread && matches!(pair.0, PodsGone(_) | LatePlans(_)))
        }) && self
            .history
            .iter()
            .all(|pair| pair.1 > self.now || pair.1 + AFTERMATH < self.now)
            && self.disorder().is_none();
        let holder = self.checks.first.and_then(|address| self.spec(address)?.holder);
        let covered = match fault {
            Crashed(node) if self.shape.features.spread && lasts > REBOOT && is_sound => Some(node),
            Crashed(node)
                if self.shape.features.replicate
                    && lasts > REBOOT
                    && is_sound
                    && holder == Some(super::node_name(node)) =>
            {
                Some(node)
            }
            _ => None,
        };
        for connection in self.clients.open.iter_mut().flatten() {
            // A young connection may not have been copied yet.
            let is_copied = connection.opened + seconds(1) < self.now
                && (connection.port < FIRST_UDP_PORT || self.shape.features.spread);
            connection.is_exposed |=
                !is_copied || covered.is_none_or(|dead| dead == connection.pod_node);
        }
        self.clients.exposed_until = self.clients.exposed_until.max(self.now + lasts + AFTERMATH);
    }

    pub(super) fn run_clients(&mut self) {
        let Some(address) = self.checks.first else { return };
        for place in 0..CONNECTIONS {
            self.clients.open[place] = match self.clients.open[place].take() {
                Some(connection) => self.use_connection(address, connection),
                None => self.connect(address, place),
            };
        }
    }

    fn connect(&mut self, address: Address, place: usize) -> Option<Connection> {
        self.clients.last_port += 1;
        let port =
            self.clients.last_port % 15_000 + if place < FIRST_UDP { 0 } else { FIRST_UDP_PORT };
        let Fate::Begins(node) = self.follow(address, port, true) else { return None };
        let pods = self.pods_used_by(node, address);
        let pod_node =
            if self.shape.local { node } else { *pods.get(place / 2 % pods.len().max(1))? };
        if !pods.contains(&pod_node) || !self.can_talk(node, pod_node, Lan::First) {
            return None;
        }
        self.open_flow(node, address, port, pod_node);
        let length = self.micros(500_000..8_000_000);
        Some(Connection {
            port,
            pod_node,
            opened: self.now,
            answered: self.now,
            served_by: node,
            closes: (place % 2 == 1).then_some(self.now + length),
            is_exposed: self.now < self.clients.exposed_until || self.router.has_missed(address),
        })
    }

    /// Sends one packet, and returns the connection if it is still open.
    fn use_connection(
        &mut self,
        address: Address,
        mut connection: Connection,
    ) -> Option<Connection> {
        let Connection { port, pod_node, .. } = connection;
        if self.has(Crashed(pod_node)) && connection.is_exposed {
            return None;
        }
        let reset_by = match self.follow(address, port, port >= FIRST_UDP_PORT) {
            Fate::Forwarded(node) if self.can_talk(node, pod_node, Lan::First) => {
                if connection.closes.is_some_and(|closes| closes <= self.now) {
                    self.machines[node].flows.close(port);
                    return None;
                }
                connection.answered = self.now;
                connection.served_by = node;
                return Some(connection);
            }
            Fate::Reset(node) => Some(node),
            // A UDP flow begins again, unless the node has no pod to give it.
            Fate::Begins(node) if !(self.shape.local && self.has(PodsGone(node))) => Some(node),
            _ if self.now < connection.answered + PATIENCE => return Some(connection),
            _ => None,
        };
        if !connection.is_exposed {
            let how = reset_by.map_or("nobody answers".into(), |node| format!("n{node} resets"));
            let what = format!("connections last: {how} connection {port} to a pod on n{pod_node}");
            self.breach(
                Ended { reset_by, served_by: connection.served_by, is_udp: port >= FIRST_UDP_PORT },
                what,
            );
        }
        if port >= FIRST_UDP_PORT {
            self.machines[connection.served_by].flows.close(port);
        }
        None
    }

    /// Runs on until each connection that hangs has been answered or given up.
    pub(super) fn await_clients(&mut self) {
        let hangs = |sim: &Sim| {
            let mut open = sim.clients.open.iter().flatten();
            open.any(|connection| {
                !connection.is_exposed && connection.answered + seconds(1) < sim.now
            })
        };
        while self.checks.broken.is_none() && (hangs(self) || self.lasting.is_dark()) {
            self.run_until(self.now + seconds(1));
        }
    }
}
