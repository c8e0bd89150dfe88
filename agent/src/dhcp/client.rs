//! The life of one DHCP lease (RFC 2131 and 8415).
//!
//! Nothing is passed from one holder to the next. A node that gets the address asks for it as the
//! same client, and so learns the server and the lease's length. The address is not given up for
//! want of an answer, because a server that is down leases it to nobody else. But once another host is
//! seen with it, the address is defended only while the lease is known to stand.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::dhcp::DhcpClient;
use holdfast_crds::{Address, Family};

use crate::model::dhcp::{Answer, Query, ServerId, Tenure, Verb, Verdict};

/// A server may ping an address for three seconds before it offers it.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(32);
/// After this many queries with no answer a step is given up, or is reported as failing.
const TRIES: u32 = 3;
const SHORTEST_RENEWAL: Duration = Duration::from_secs(5);
/// Even a lease that never ends is renewed, in case the server has lost it.
const LONGEST_RENEWAL: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, Debug, PartialEq)]
enum State {
    Selecting,
    Requesting(Address, ServerId),
    Bound,
    Renewing,
    Ended,
}

pub struct Client {
    pub identity: DhcpClient,
    family: Family,
    /// The address that is leased, or that is asked for.
    address: Option<Address>,
    /// Clients know the address, so another is taken only if this one cannot be had.
    is_in_use: bool,
    /// The server that last gave the lease.
    server: Option<ServerId>,
    /// `Release` or `Decline`, if the lease is to end.
    final_message: Option<Verb>,
    state: State,
    transaction: u32,
    /// The queries in this state, and those since the last lease.
    sent: u32,
    unanswered: u32,
    /// The discoveries since a server first offered another address.
    since_other_offer: Option<u32>,
    /// When the last lease ends.
    expires: Option<Time>,
    /// Since the last lease, another host has been seen with the address.
    is_doubted: bool,
    /// Since the last lease, the server has refused the address or offered another.
    is_refused: bool,
    pub due: Option<Time>,
}

impl Client {
    pub fn new(
        identity: DhcpClient,
        family: Family,
        address: Option<Address>,
        is_in_use: bool,
        now: Time,
    ) -> Self {
        Self {
            identity,
            family,
            address,
            is_in_use,
            server: None,
            final_message: None,
            state: State::Selecting,
            transaction: 0,
            sent: 0,
            unanswered: 0,
            since_other_offer: None,
            expires: None,
            is_doubted: false,
            is_refused: false,
            due: Some(now),
        }
    }

    pub fn family(&self) -> Family {
        self.family
    }

    /// The address of the last lease that a server has given this client.
    pub fn leased(&self) -> Option<Address> {
        if self.server.is_some() { self.address } else { None }
    }

    /// Whether a server may be about to ping the address, before it offers that to this client.
    pub fn is_discovering(&self) -> bool {
        self.state == State::Selecting && self.family == Family::IPv4 && self.is_in_use
    }

    /// Another host has the address too. The server may have lost its leases and given the address
    /// away, so it is asked now.
    pub fn doubt(&mut self, now: Time) {
        self.is_doubted = true;
        if self.state == State::Bound {
            self.enter(State::Renewing, now);
        }
    }

    pub fn tenure(&self, address: Address, now: Time) -> Tenure {
        let has_expired = self.expires.is_some_and(|end| end <= now);
        if self.is_refused || has_expired || self.address != Some(address) {
            Tenure::Lost
        } else if self.expires.is_some() && (!self.is_doubted || self.is_failing()) {
            Tenure::Ours
        } else {
            Tenure::Unknown
        }
    }

    pub fn is_failing(&self) -> bool {
        self.unanswered >= TRIES
    }

    pub fn is_ending(&self) -> bool {
        self.final_message.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.state == State::Ended
    }

    pub fn awaits(&self, transaction: u32) -> bool {
        self.transaction == transaction && self.sent > 0
    }

    /// Ends the lease on `address`. A lease that has replaced it is another assignment's, and
    /// stays.
    pub fn end(&mut self, final_message: Verb, address: Address, now: Time) {
        if self.final_message.replace(final_message).is_none() {
            self.unanswered = 0;
            self.enter(
                if self.address == Some(address) { State::Selecting } else { State::Ended },
                now,
            );
        }
    }

    /// Tells the server of a changed name without waiting for the next renewal.
    pub fn set_identity(&mut self, identity: &DhcpClient, now: Time) {
        if self.identity != *identity {
            self.identity = identity.clone();
            self.due = self.due.map(|_| now);
        }
    }

    fn enter(&mut self, state: State, now: Time) {
        self.due = (state != State::Ended).then_some(now);
        self.state = state;
        self.sent = 0;
    }

    /// The query to send now that the timer has fired.
    pub fn handle_timeout(&mut self, now: Time, random: &mut fastrand::Rng) -> Option<Query> {
        match self.state {
            State::Bound => self.enter(State::Renewing, now),
            // A server that does not know the client keeps silent, and only its offer can tell.
            State::Renewing if self.is_doubted && self.sent > 0 => {
                self.enter(State::Selecting, now)
            }
            State::Requesting(..) | State::Renewing if self.sent >= TRIES => {
                self.enter(State::Selecting, now)
            }
            State::Selecting if self.final_message.is_some() && self.sent >= TRIES => {
                self.enter(State::Ended, now)
            }
            _ => {}
        }
        // A DHCPv4 request belongs to the transaction of its offer.
        if self.sent == 0
            && !(matches!(self.state, State::Requesting(..)) && self.family == Family::IPv4)
        {
            self.transaction = random.u32(..1 << 24);
        }
        let (verb, address, server) = match (&self.state, self.final_message) {
            (State::Ended | State::Bound, _) => return None,
            (_, Some(final_message)) if self.server.is_some() => {
                (final_message, self.address, self.server.clone())
            }
            (State::Selecting, _) => (Verb::Discover, self.address, None),
            (State::Requesting(address, server), _) => {
                (Verb::Request, Some(*address), Some(server.clone()))
            }
            (State::Renewing, _) => (Verb::Renew, self.address, self.server.clone()),
        };
        let wait = LONGEST_WAIT.min(FIRST_WAIT * (1 << self.sent.min(8)));
        self.due = Some(now + wait.mul_f32(0.9 + random.f32() / 5.0));
        self.sent += 1;
        self.unanswered =
            self.unanswered.saturating_add((self.sent > 1 || self.unanswered > 0).into());
        self.since_other_offer = self.since_other_offer.map(|count| count.saturating_add(1));
        if Some(verb) == self.final_message {
            self.enter(State::Ended, now);
        }
        Some(Query {
            verb,
            transaction: self.transaction,
            client: self.identity.clone(),
            family: self.family,
            address,
            server,
        })
    }

    pub fn handle_answer(&mut self, Answer { server, verdict, .. }: Answer, now: Time) {
        let is_ours = self.server.as_ref() == Some(&server);
        let is_asked = match &self.state {
            State::Requesting(_, asked) => *asked == server,
            state => *state == State::Renewing && is_ours,
        };
        match verdict {
            Verdict::Offer(_) if self.state != State::Selecting => {}
            Verdict::Offer(address) if address.family() != self.family => {}
            Verdict::Offer(address) if self.final_message.is_some() => {
                if Some(address) == self.address {
                    self.server = Some(server);
                    self.due = Some(now);
                }
            }
            Verdict::Offer(address) => {
                // If the server is not known, the right one gets two more discoveries in which to
                // offer the address.
                if self.server.is_none() && self.since_other_offer.is_none() {
                    self.since_other_offer = Some(0);
                    self.sent = 1;
                    self.due = Some(now + FIRST_WAIT);
                }
                let is_lost = is_ours || self.since_other_offer.is_some_and(|count| count >= 2);
                self.is_refused = is_lost && Some(address) != self.address;
                if Some(address) == self.address || !self.is_in_use || is_lost {
                    self.enter(State::Requesting(address, server), now);
                }
            }
            Verdict::Lease(address, time) if is_asked && address.family() == self.family => {
                self.enter(State::Bound, now + (time / 2).clamp(SHORTEST_RENEWAL, LONGEST_RENEWAL));
                self.address = Some(address);
                self.server = Some(server);
                self.unanswered = 0;
                self.since_other_offer = None;
                self.expires = Some(now + time);
                self.is_doubted = false;
                self.is_refused = false;
            }
            Verdict::Refusal if is_asked => {
                self.is_refused = true;
                // The pause keeps a server that offers and refuses in turn from being flooded.
                self.unanswered = self.unanswered.saturating_add(1);
                self.enter(State::Selecting, now + FIRST_WAIT);
            }
            Verdict::Lease(..) | Verdict::Refusal => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a script on a client that uses 192.0.2.1. A verb is the next query, which must be that
    /// one. `a+2` is an offer of 192.0.2.2 by the server `a`, `a=2` is its lease, and `a!` is its
    /// refusal.
    fn play(script: &str) -> Client {
        let at = |last: &str| format!("192.0.2.{last}").parse::<Address>().unwrap();
        let mut client =
            Client::new(DhcpClient::default(), Family::IPv4, Some(at("1")), true, Time::ZERO);
        let mut now = Time::ZERO;
        let mut random = fastrand::Rng::with_seed(1);
        for step in script.split(' ') {
            let verdict = match &step[1..2] {
                "+" => Verdict::Offer(at(&step[2..])),
                "=" => Verdict::Lease(at(&step[2..]), Duration::from_secs(120)),
                "!" => Verdict::Refusal,
                _ if step == "end" => {
                    client.end(Verb::Release, at("1"), now);
                    continue;
                }
                _ => {
                    now = client.due.unwrap_or(now);
                    let query = client.handle_timeout(now, &mut random);
                    assert_eq!(
                        query.map_or("nothing".into(), |query| format!("{:?}", query.verb)),
                        step,
                        "{script}"
                    );
                    continue;
                }
            };
            client.handle_answer(
                Answer { transaction: client.transaction, server: step[..1].into(), verdict },
                now,
            );
        }
        client
    }

    #[test]
    fn the_address_changes_only_if_its_own_server_or_every_server_offers_another() {
        let bound = "Discover a+1 Request a=1";
        for (script, leased, is_failing) in [
            (format!("{bound} Renew a=1 Renew"), "192.0.2.1", false),
            (
                format!(
                    "{bound} Renew Renew Renew Discover b+2 Discover b+2 Discover b+2 Discover"
                ),
                "192.0.2.1",
                true,
            ),
            (format!("{bound} Renew b! Renew"), "192.0.2.1", false),
            (format!("{bound} Renew a! Discover a+2 Request a=2"), "192.0.2.2", false),
            ("Discover b+2 Discover b+2 a+1 Request b=2 a=1".into(), "192.0.2.1", false),
            ("Discover b+2 Discover b+2 Discover b+2 Request b=2".into(), "192.0.2.2", false),
        ] {
            let client = play(&script);
            assert_eq!(
                (client.leased().unwrap().to_string(), client.is_failing()),
                (leased.into(), is_failing),
                "{script}"
            );
        }
    }

    #[test]
    fn a_lease_is_released_with_its_own_server_which_is_looked_for_if_need_be() {
        for script in [
            "Discover a+1 Request a=1 end Release nothing",
            "end Discover b+2 a+1 Release nothing",
            "end Discover Discover Discover nothing",
            "Discover a+1 Request a=1 Renew a! Discover a+2 Request a=2 end nothing",
        ] {
            assert!(play(script).has_ended(), "{script}");
        }
    }
}
