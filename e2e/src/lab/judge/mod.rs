//! The one judge of scenarios, the soak and the benchmarks: real clients, whose every request
//! counts.
//!
//! [`Traffic`] sends requests at a steady rate, whatever becomes of the earlier ones. [`Score`]
//! counts those that failed, were slow or were answered by the wrong server. A [`ConnectionSet`]
//! keeps TCP connections open, and counts those that end.

mod clients;
mod connection_set;
mod score;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use self::clients::{Ledger, Protocol};
pub use self::connection_set::{BusyConnections, ConnectionSet, Member};
pub use self::score::Score;
use super::net::{self, CLIENT};
use super::traffic::{Answer, PORT, at};
use super::wait::{self, millis};

const EVERY: Duration = millis(10);

struct Client {
    address: String,
    ledger: Arc<Ledger>,
}

/// Requests at a steady rate to several addresses, until it is finished or dropped.
pub struct Traffic {
    clients: Vec<Client>,
    protocol: Protocol,
    thread: Option<JoinHandle<()>>,
    is_right: Box<dyn Fn(&Answer) -> bool + Send + Sync>,
}

impl Traffic {
    /// A UDP request from the client every 10 ms.
    #[track_caller]
    pub fn to(addresses: &[&str]) -> Self {
        Self::datagrams(CLIENT, addresses, EVERY)
    }

    /// UDP requests. Every other one belongs to one of a few lasting flows, and each of the rest
    /// begins a new flow.
    #[track_caller]
    pub fn datagrams(from: &str, addresses: &[&str], every: Duration) -> Self {
        Self::once_served(from, addresses, Protocol::Udp, every)
    }

    /// A request on a new TCP connection every 10 ms.
    #[track_caller]
    pub fn connections(from: &str, addresses: &[&str]) -> Self {
        Self::connections_every(from, addresses, EVERY)
    }

    #[track_caller]
    pub fn connections_every(from: &str, addresses: &[&str], every: Duration) -> Self {
        Self::once_served(from, addresses, Protocol::Tcp, every)
    }

    /// UDP requests to an address that need not answer yet.
    pub fn awaiting(from: &str, address: &str, every: Duration) -> Self {
        Self::start(from, &[address], Protocol::Udp, every)
    }

    /// The count begins once every address has answered, and has every request from then on.
    #[track_caller]
    fn once_served(from: &str, addresses: &[&str], protocol: Protocol, every: Duration) -> Self {
        Self::start(from, addresses, protocol, EVERY).await_answers();
        let traffic = Self::start(from, addresses, protocol, every);
        traffic.await_answers();
        traffic
    }

    fn start(from: &str, addresses: &[&str], protocol: Protocol, every: Duration) -> Self {
        let mut clients = Vec::new();
        let mut targets = Vec::new();
        for address in addresses {
            let ledger = Arc::<Ledger>::default();
            targets.push((at(address, PORT), ledger.clone()));
            clients.push(Client { address: address.to_string(), ledger });
        }
        // A thread stays in the network namespace of the one that has started it.
        let thread =
            net::on(from, || thread::spawn(move || clients::run(targets, protocol, every)));
        Self {
            clients,
            protocol,
            thread: Some(thread),
            is_right: Box::new(|answer| net::is_node(&answer.node)),
        }
    }

    /// Says which answers are right. By default the right answers are those of a Service's pods,
    /// which carry their node's name.
    pub fn expecting(mut self, is_right: impl Fn(&Answer) -> bool + Send + Sync + 'static) -> Self {
        self.is_right = Box::new(is_right);
        self
    }

    /// Waits until every address has answered a request that was sent from now on. With UDP, a new
    /// flow and a lasting one must.
    #[track_caller]
    pub fn await_answers(&self) {
        let now = Instant::now();
        for client in &self.clients {
            let answers = |is_lasting| client.ledger.first_answer_since(now, is_lasting).is_some();
            wait::closely_until(&format!("{} answers", client.address), || {
                answers(false) && (self.protocol == Protocol::Tcp || answers(true))
            });
        }
    }

    /// When the last of the addresses first answered a new flow that began after `since`.
    pub fn first_answer_since(&self, since: Instant) -> Option<Instant> {
        let answers: Option<Vec<_>> = self
            .clients
            .iter()
            .map(|client| client.ledger.first_answer_since(since, false))
            .collect();
        answers?.into_iter().max()
    }

    /// Waits for every address to answer once more, stops sending, and scores each address's
    /// requests when all have ended.
    #[track_caller]
    pub fn finish(mut self) -> Vec<Score> {
        self.await_answers();
        self.stop();
        self.thread.take().unwrap().join().unwrap();
        let owners = net::owners();
        let mut scores = Vec::new();
        for Client { address, ledger } in std::mem::take(&mut self.clients) {
            scores.push(Score::of(address, &ledger.take(), &self.is_right, &owners));
        }
        scores
    }

    fn stop(&self) {
        for client in &self.clients {
            client.ledger.close();
        }
    }

    #[track_caller]
    fn assert(self, nodes: &[&str], is_good: impl Fn(&Score) -> bool) {
        for score in self.finish() {
            println!("{score}");
            assert!(
                score.nodes == nodes && score.misdirected == 0 && is_good(&score),
                "not {nodes:?}: {score:?}"
            );
        }
    }

    /// Every request was answered in time and rightly, through whichever node.
    #[track_caller]
    pub fn assert_flawless(self) -> Vec<Score> {
        let scores = self.finish();
        assert!(scores.iter().all(|score| score.bad() == 0), "{scores:?}");
        scores
    }

    /// Every request was answered in time and rightly, and they entered at exactly these nodes, in
    /// this order. If the address has not moved, each lasting flow has kept its pod.
    #[track_caller]
    pub fn assert_unbroken(self, nodes: &[&str]) {
        self.assert(nodes, |score| score.bad() == 0 && (nodes.len() > 1 || score.pod_changes == 0));
    }

    /// Every new connection was accepted in time, by exactly these nodes. Each move may end one
    /// that was open at that moment.
    #[track_caller]
    pub fn assert_accepted_by(self, nodes: &[&str]) {
        self.assert(nodes, |score| score.bad() == score.broken && score.broken < nodes.len());
    }

    /// The requests that were answered entered at exactly these nodes, in this order, and reached
    /// the right servers.
    #[track_caller]
    pub fn assert_served_by(self, nodes: &[&str]) {
        self.assert(nodes, |_| true);
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop();
    }
}
