//! Which API servers the load balancer of a control-plane address sends connections to.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use holdfast_crds::assignment::Backend;

use crate::health::Servers;

#[derive(Default)]
pub struct Backends {
    /// The servers in the kernel's rules.
    pub serving: Vec<SocketAddr>,
    /// The servers for the assignment's status. Only the holder checks the servers, so a standby
    /// reports none.
    pub reported: Vec<Backend>,
}

impl Backends {
    /// Chooses among the `known` servers. Returns those whose connections must end.
    pub fn choose(
        &mut self,
        known: &[SocketAddr],
        holding: bool,
        checks: &Servers,
        own: &BTreeSet<IpAddr>,
    ) -> Vec<SocketAddr> {
        let checked = if holding { known } else { &[] };
        let report = |server: &SocketAddr| {
            let health = checks.health(*server).unwrap_or(Err("not checked yet".into()));
            Backend {
                address: server.to_string(),
                healthy: health.is_ok(),
                message: health.err().unwrap_or_default(),
            }
        };
        self.reported = checked.iter().map(report).collect();
        if self.any_is_healthy() {
            let old = std::mem::take(&mut self.serving);
            // A server that has not been checked yet keeps its place.
            let serves = |server: &SocketAddr| {
                checks.health(*server).map_or(old.contains(server), |health| health.is_ok())
            };
            self.serving = known.iter().copied().filter(serves).collect();
            return old.into_iter().filter(|server| !self.serving.contains(server)).collect();
        }
        // When every server fails, the last ones that worked are the best guess.
        if !holding || !self.serving.iter().any(|server| known.contains(server)) {
            // A standby claims the address only while its own server is ready, so that is the one
            // to start with.
            self.serving =
                known.iter().copied().filter(|server| own.contains(&server.ip())).collect();
        }
        Vec::new()
    }

    pub fn any_is_healthy(&self) -> bool {
        self.reported.iter().any(|backend| backend.healthy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::{Check, Verdict};

    fn servers(numbers: &[u8]) -> Vec<SocketAddr> {
        numbers.iter().map(|number| SocketAddr::from(([192, 0, 2, *number], 6443))).collect()
    }

    #[test]
    fn the_backends_are_the_healthy_servers_and_never_none() {
        // Servers 1 to 3 are known, and 1 is this node's. The columns are holding, serving before,
        // ready, failed, serving after, dropped.
        type Case =
            (bool, &'static [u8], &'static [u8], &'static [u8], &'static [u8], &'static [u8]);
        let cases: [Case; 7] = [
            (false, &[2, 3], &[1, 2, 3], &[], &[1], &[]),
            (true, &[1], &[1, 2, 3], &[], &[1, 2, 3], &[]),
            (true, &[1], &[2], &[], &[1, 2], &[]),
            (true, &[1, 2, 3], &[1, 3], &[2], &[1, 3], &[2]),
            (true, &[1, 4], &[1], &[2, 3], &[1], &[4]),
            (true, &[2, 3], &[], &[1, 2, 3], &[2, 3], &[]),
            (true, &[4], &[], &[1, 2, 3], &[1], &[]),
        ];
        for case @ (holding, before, ready, failed, after, dropped) in cases {
            let known = servers(&[1, 2, 3]);
            let mut checks = Servers::default();
            checks.keep(&known);
            for (numbers, health) in [(ready, Ok(())), (failed, Err("down".to_owned()))] {
                for (server, check) in servers(numbers)
                    .into_iter()
                    .flat_map(|server| Check::ALL.map(|check| (server, check)))
                {
                    checks.record(
                        server,
                        check,
                        Verdict { health: Some(health.clone()), wavering: false },
                    );
                }
            }
            let mut backends = Backends { serving: servers(before), reported: Vec::new() };
            let ended = backends.choose(&known, holding, &checks, &[known[0].ip()].into());
            assert_eq!((backends.serving, ended), (servers(after), servers(dropped)), "{case:?}");
        }
    }
}
