//! What is known of one address of another node. Silence is counted in pings that were really sent,
//! so a pause of this process is not taken for one.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::connections::Silence;

const PINGS_UNTIL_OVERDUE: u8 = 2;
const ROUNDS: u8 = 4;
/// A witness's first reply may predate the failure of this node's own link, and its last may be the
/// first after that.
const WITNESSED_ROUNDS: u8 = 3;
const MOST_ROUNDS: u8 = 20;
/// A host that has just fallen silent is pinged this often, and later like one that never answered.
const SOON: Duration = Duration::from_millis(200);
const SELDOM: Duration = Duration::from_secs(1);
const RECENT: Duration = Duration::from_secs(60);
/// After this many recent silences, a host must answer for a while before it gets new flows again.
const SILENCES_UNTIL_UNSTEADY: usize = 3;
const PROBATION: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// A firewall may drop every ping, so this is no silence.
    #[default]
    NeverHeard,
    Answering {
        unanswered: u8,
    },
    Suspect {
        rounds: u8,
        witnessed: u8,
    },
    Silent {
        since: Time,
    },
}

const ANSWERING: State = State::Answering { unanswered: 0 };

#[derive(Default)]
pub struct Host {
    state: State,
    next_ping: Time,
    /// Its agent has answered on the link during this check.
    has_spoken: bool,
    /// When each recent silence ended.
    returns: Vec<Time>,
}

impl Host {
    pub fn recalled(is_silent: bool, now: Time) -> Self {
        Self {
            state: if is_silent { State::Silent { since: now } } else { ANSWERING },
            ..Self::default()
        }
    }

    pub fn has_answered(&self) -> bool {
        self.state != State::NeverHeard
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.state, State::Silent { .. })
    }

    pub fn is_alive(&self) -> bool {
        self.has_answered() && !self.is_silent()
    }

    pub fn is_suspect(&self) -> bool {
        matches!(self.state, State::Suspect { .. })
    }

    pub fn is_overdue(&self) -> bool {
        matches!(self.state, State::Answering { unanswered: PINGS_UNTIL_OVERDUE.. })
    }

    pub fn verdict(&self, now: Time) -> Option<Silence> {
        if self.is_silent() {
            return Some(Silence::Silent);
        }
        let is_on_probation = self.returns.last().is_some_and(|last| now < *last + PROBATION);
        (is_on_probation && self.returns.len() >= SILENCES_UNTIL_UNSTEADY)
            .then_some(Silence::Unsteady)
    }

    /// Returns whether to ping the host now, and counts that ping.
    pub fn takes_ping(&mut self, is_its_turn: bool, now: Time) -> bool {
        let pause = match &mut self.state {
            State::Answering { unanswered } if is_its_turn || *unanswered > 0 => {
                *unanswered += 1;
                return true;
            }
            State::Answering { .. } | State::Suspect { .. } => return false,
            _ if now < self.next_ping => return false,
            State::Silent { since } if now < *since + RECENT => SOON,
            State::Silent { .. } | State::NeverHeard => SELDOM,
        };
        self.next_ping = now + pause;
        true
    }

    /// Returns whether it is news that the host lives.
    pub fn answered(&mut self, now: Time) -> bool {
        let is_news = !self.is_alive();
        if self.is_silent() {
            self.note_return(now);
        }
        self.state = ANSWERING;
        is_news
    }

    fn note_return(&mut self, now: Time) {
        self.returns.retain(|at| now < *at + RECENT);
        self.returns.push(now);
    }

    /// The host's agent has answered, so its firewall may have begun to drop pings.
    pub fn agent_answered(&mut self, now: Time) {
        self.has_spoken = true;
        if self.is_silent() {
            self.note_return(now);
            self.state = State::NeverHeard;
            self.next_ping = now;
        }
    }

    /// Returns whether the host was not suspected before.
    pub fn begin_check(&mut self) -> bool {
        let begins = matches!(self.state, State::Answering { .. });
        if begins {
            self.has_spoken = false;
            self.state = State::Suspect { rounds: 0, witnessed: 0 };
        }
        begins
    }

    pub fn end_round(&mut self, is_witnessed: bool, now: Time) {
        let State::Suspect { rounds, witnessed } = &mut self.state else { return };
        *rounds += 1;
        *witnessed = if is_witnessed { *witnessed + 1 } else { witnessed.saturating_sub(1) };
        if *rounds >= ROUNDS && *witnessed >= WITNESSED_ROUNDS {
            self.state =
                if self.has_spoken { State::NeverHeard } else { State::Silent { since: now } };
        } else if *rounds >= MOST_ROUNDS {
            self.state = ANSWERING;
        }
    }

    /// Only that the host can answer pings still holds when it is watched again.
    pub fn stop_watching(&mut self) {
        if self.has_answered() {
            *self = Self::recalled(false, Time::ZERO);
        }
    }
}
