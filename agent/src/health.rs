//! Whether an API server is ready, from the results of its checks.
//!
//! Each server has two checks. The quick one leaves etcd out and reacts within two seconds. The
//! patient one includes etcd. A healthy server may take two seconds over etcd, and a slow etcd is
//! no reason to prefer one server to another.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, Family};

use crate::model::network::Network;
use crate::model::peer_nodes::own_addresses;

/// A server that is starting refuses every client for a moment.
const LASTING_REFUSAL: Duration = Duration::from_secs(10);
/// A check that overruns its deadline by more than this was held up by a pause of this process, not
/// by the server.
const OVERRUN: Duration = Duration::from_millis(300);

/// The outcome of a check when nothing listens.
pub const NO_CONNECTION: &str = "it accepts no connection";
/// How many of the node's addresses are tried for an API server that does not listen on loopback.
const MOST_OWN_ADDRESSES: usize = 4;

/// Ready, or why not.
pub type Health = Result<(), String>;

/// The HTTP status of a check, or why there is none.
pub type Outcome = Result<u16, &'static str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Quick,
    Patient,
}

impl Check {
    pub const ALL: [Self; 2] = [Self::Quick, Self::Patient];

    pub fn path(self) -> &'static str {
        match self {
            Self::Quick => "/readyz?exclude=etcd&exclude=etcd-readiness",
            Self::Patient => "/readyz",
        }
    }

    pub fn deadline(self) -> Duration {
        Duration::from_millis(if self == Self::Quick { 1400 } else { 5000 })
    }

    pub fn pause_after(self, outcome: Outcome) -> Duration {
        Duration::from_millis(if self == Self::Patient && outcome == Ok(200) { 1000 } else { 300 })
    }

    /// How long the check must have been failing before a ready server counts as unready.
    fn patience(self) -> Duration {
        Duration::from_millis(if self == Self::Quick { 250 } else { 6000 })
    }
}

/// What one check says of one server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    /// This is `None` until there has been a conclusive result.
    pub health: Option<Health>,
    /// The last attempt failed, though perhaps not for long enough to count.
    pub wavering: bool,
}

/// Turns the outcomes of one check of one server into verdicts.
pub struct Judge {
    check: Check,
    /// The advice to give when the server refuses the credentials.
    when_refused: &'static str,
    verdict: Verdict,
    failing_since: Option<Time>,
    refused_since: Option<Time>,
}

impl Judge {
    pub fn new(check: Check, when_refused: &'static str) -> Self {
        Self {
            check,
            when_refused,
            verdict: Verdict::default(),
            failing_since: None,
            refused_since: None,
        }
    }

    /// Returns the verdict if it has changed.
    pub fn record(&mut self, outcome: Outcome, started: Time, now: Time) -> Option<Verdict> {
        self.failing_since = (outcome != Ok(200)).then(|| self.failing_since.unwrap_or(started));
        self.refused_since =
            matches!(outcome, Ok(401 | 403)).then(|| self.refused_since.unwrap_or(started));
        let lasted = |since: Option<Time>| since.map_or(Duration::ZERO, |since| now - since);
        let was_paused = now - started > self.check.deadline() + OVERRUN;
        let was_ready = self.verdict.health == Some(Ok(()));
        let health = match outcome {
            Ok(200) => Some(Ok(())),
            // Refused credentials say nothing about the server's health.
            Ok(401 | 403) if was_ready || lasted(self.refused_since) <= LASTING_REFUSAL => None,
            Ok(code @ (401 | 403)) => {
                Some(Err(format!("/readyz answers {code}: {}", self.when_refused)))
            }
            _ if was_paused
                || (was_ready && lasted(self.failing_since) < self.check.patience()) =>
            {
                None
            }
            Ok(code) => Some(Err(format!("/readyz answers {code}"))),
            Err(why) => Some(Err(why.into())),
        };
        let verdict = Verdict {
            health: health.or(self.verdict.health.clone()),
            wavering: outcome != Ok(200) && !was_paused,
        };
        if verdict == self.verdict {
            return None;
        }
        self.verdict = verdict.clone();
        Some(verdict)
    }
}

/// The servers that are being checked, each with the verdicts of both checks.
#[derive(Default)]
pub struct Servers(BTreeMap<SocketAddr, [Verdict; 2]>);

impl Servers {
    /// From now on, exactly these servers are checked. Returns whether that is a change.
    pub fn keep(&mut self, servers: &[SocketAddr]) -> bool {
        let dropped = self.0.extract_if(.., |server, _| !servers.contains(server)).count();
        let kept = self.0.len();
        for server in servers {
            self.0.entry(*server).or_default();
        }
        dropped > 0 || self.0.len() > kept
    }

    pub fn record(&mut self, server: SocketAddr, check: Check, verdict: Verdict) {
        let before = self.health(server);
        if let Some(verdicts) = self.0.get_mut(&server) {
            verdicts[check as usize] = verdict;
        }
        match self.health(server) {
            after if after == before => {}
            Some(Ok(())) => tracing::info!(%server, "the API server is ready"),
            Some(Err(why)) => tracing::warn!(%server, "waiting for the API server: {why}"),
            None => {}
        }
    }

    /// Returns `None` until the server has been checked.
    pub fn health(&self, server: SocketAddr) -> Option<Health> {
        let [quick, patient] = self.0.get(&server)?;
        match (&quick.health, &patient.health) {
            (Some(Err(why)), _) | (_, Some(Err(why))) => Some(Err(why.clone())),
            (Some(Ok(())), Some(Ok(()))) => Some(Ok(())),
            _ => None,
        }
    }

    /// Whether a node may serve the address with this server. One failed attempt stops a node from
    /// claiming the address, but does not make the holder give it up. So the address stays where it
    /// is when all servers fail at once.
    pub fn can_serve(&self, server: SocketAddr, holding: bool) -> Option<bool> {
        let is_ready = self.health(server)?.is_ok();
        Some(is_ready && (holding || self.0[&server].iter().all(|verdict| !verdict.wavering)))
    }

    /// Where this node's own API server is checked: on loopback, and on the node's addresses while
    /// nothing listens there.
    pub fn own_candidates(
        &self,
        address: Address,
        port: u16,
        network: &Network,
    ) -> Vec<SocketAddr> {
        let loopback = on_loopback(address, port);
        if !matches!(self.health(loopback), Some(Err(why)) if why == NO_CONNECTION) {
            return vec![loopback];
        }
        let own = network.links.values().flat_map(own_addresses);
        let own = own.filter(|ip| Family::of(*ip) == address.family() && !is_link_local(*ip));
        [loopback]
            .into_iter()
            .chain(own.take(MOST_OWN_ADDRESSES).map(|ip| SocketAddr::new(ip, port)))
            .collect()
    }

    /// The candidate that is ready, or else one that has not been checked yet, or else loopback. A
    /// server that is not on loopback is bound to that one address, so the VIP reaches it only
    /// through the load balancer.
    pub fn own_server(&self, address: Address, port: u16, network: &Network) -> SocketAddr {
        let rank = |server: &SocketAddr| match self.health(*server) {
            Some(Ok(())) => 0,
            None => 1,
            Some(Err(_)) => 2,
        };
        self.own_candidates(address, port, network)
            .into_iter()
            .min_by_key(rank)
            .unwrap_or(on_loopback(address, port))
    }

    /// This node's API server, if it is ready and bound to one of the node's addresses.
    pub fn bound_server(
        &self,
        address: Address,
        port: u16,
        network: &Network,
    ) -> Option<SocketAddr> {
        Some(self.own_server(address, port, network))
            .filter(|server| !server.ip().is_loopback() && self.health(*server) == Some(Ok(())))
    }
}

fn on_loopback(address: Address, port: u16) -> SocketAddr {
    let ip: IpAddr = if address.family() == Family::IPv4 {
        Ipv4Addr::LOCALHOST.into()
    } else {
        Ipv6Addr::LOCALHOST.into()
    };
    SocketAddr::new(ip, port)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOWN: Outcome = Err("it accepts no connection");

    #[test]
    fn a_verdict_follows_from_the_outcomes_and_their_times() {
        // Each attempt is an outcome with its start and end in milliseconds.
        type Attempts = &'static [(Outcome, u64, u64)];
        let cases: [(&str, Check, Attempts, Option<bool>, bool); 10] = [
            ("ready", Check::Quick, &[(Ok(200), 0, 5)], Some(true), false),
            ("never ready", Check::Quick, &[(Ok(500), 0, 5)], Some(false), true),
            ("one failure", Check::Quick, &[(Ok(200), 0, 5), (DOWN, 300, 305)], Some(true), true),
            (
                "two failures",
                Check::Quick,
                &[(Ok(200), 0, 5), (DOWN, 300, 305), (DOWN, 600, 605)],
                Some(false),
                true,
            ),
            (
                "failures apart",
                Check::Quick,
                &[(DOWN, 0, 5), (Ok(200), 300, 305), (DOWN, 600, 605)],
                Some(true),
                true,
            ),
            (
                "slow etcd",
                Check::Patient,
                &[(Ok(200), 0, 5), (Ok(500), 1000, 6000)],
                Some(true),
                true,
            ),
            (
                "this process was paused",
                Check::Quick,
                &[(Ok(200), 0, 5), (DOWN, 300, 9000)],
                Some(true),
                false,
            ),
            (
                "refused while starting",
                Check::Quick,
                &[(Ok(403), 0, 5), (Ok(403), 9000, 9005)],
                None,
                true,
            ),
            (
                "refused for good",
                Check::Quick,
                &[(Ok(401), 0, 5), (Ok(401), 10_000, 10_005)],
                Some(false),
                true,
            ),
            (
                "refused once ready",
                Check::Quick,
                &[(Ok(200), 0, 5), (Ok(401), 9, 10), (Ok(401), 20_000, 20_005)],
                Some(true),
                true,
            ),
        ];
        for (case, check, attempts, ready, wavering) in cases {
            let mut judge = Judge::new(check, "");
            let verdicts = attempts.iter().filter_map(|(outcome, start, end)| {
                judge.record(*outcome, Time::from_millis(*start), Time::from_millis(*end))
            });
            let last = verdicts.last().unwrap();
            assert_eq!(
                (last.health.map(|health| health.is_ok()), last.wavering),
                (ready, wavering),
                "{case}"
            );
        }
    }

    #[test]
    fn only_the_patient_check_includes_etcd_and_rests_while_all_is_well() {
        assert_eq!(Check::ALL.map(|check| check.path().contains("exclude=etcd")), [true, false]);
        let pauses = |outcome| Check::ALL.map(|check| check.pause_after(outcome).as_millis());
        assert_eq!([pauses(Ok(200)), pauses(Ok(500))], [[300, 1000], [300, 300]]);
    }

    #[test]
    fn the_nodes_own_server_is_checked_in_the_family_of_the_address() {
        let checked = ["192.0.2.40", "2001:db8::40"]
            .map(|text| on_loopback(text.parse().unwrap(), 6443).to_string());
        assert_eq!(checked, ["127.0.0.1:6443", "[::1]:6443"]);
    }

    #[test]
    fn a_wavering_server_keeps_the_address_but_does_not_claim_it() {
        let server = "127.0.0.1:6443".parse().unwrap();
        let verdict = |health, wavering| Verdict { health, wavering };
        for (patient, as_holder, as_standby) in [
            (verdict(None, false), None, None),
            (verdict(Some(Ok(())), false), Some(true), Some(true)),
            (verdict(Some(Ok(())), true), Some(true), Some(false)),
            (verdict(Some(Err("etcd".into())), true), Some(false), Some(false)),
        ] {
            let mut servers = Servers::default();
            assert_eq!([servers.keep(&[server]), servers.keep(&[server])], [true, false]);
            servers.record(server, Check::Quick, verdict(Some(Ok(())), false));
            servers.record(server, Check::Patient, patient.clone());
            assert_eq!(
                [true, false].map(|holding| servers.can_serve(server, holding)),
                [as_holder, as_standby],
                "{patient:?}"
            );
        }
    }

    #[test]
    fn the_nodes_own_address_is_tried_only_while_nothing_listens_on_loopback() {
        let vip = "192.0.2.40".parse().unwrap();
        let network = crate::model::fixture::network();
        let [loopback, own] =
            ["127.0.0.1:6443", "192.0.2.1:6443"].map(|text| text.parse::<SocketAddr>().unwrap());
        let refused = Some(Err(NO_CONNECTION));
        let unready = Some(Err("/readyz answers 500"));
        // The health on loopback and on the own address, which of them counts, and whether it needs
        // the load balancer.
        for case @ (on_loopback, on_own, counts, is_bound) in [
            (None, None, loopback, false),
            (Some(Ok(())), Some(Ok(())), loopback, false),
            (unready, Some(Ok(())), loopback, false),
            (refused, None, own, false),
            (refused, refused, loopback, false),
            (refused, Some(Ok(())), own, true),
        ] {
            let mut servers = Servers::default();
            servers.keep(&[loopback, own]);
            for (server, health) in [(loopback, on_loopback), (own, on_own)] {
                for check in Check::ALL {
                    let health = health.map(|health| health.map_err(String::from));
                    servers.record(server, check, Verdict { health, wavering: false });
                }
            }
            assert_eq!(servers.own_server(vip, 6443, &network), counts, "{case:?}");
            assert_eq!(servers.bound_server(vip, 6443, &network).is_some(), is_bound, "{case:?}");
        }
    }
}
