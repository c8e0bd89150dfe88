//! Whether this node can forward Services' traffic, from the health checks of kube-proxy and
//! Cilium.
//!
//! Clusters have other proxies too, so a node where neither has ever answered is not called
//! unhealthy for that alone. The operator compares it with the other nodes.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::cilium::CiliumAgent;
use holdfast_crds::report::ServiceProxy;

/// One failed check may be a busy CPU.
const FAILURES_THAT_COUNT: u32 = 2;
/// Cilium's datapath goes on forwarding while its agent restarts.
const CILIUM_RESTART: Duration = Duration::from_secs(30);

/// The result of one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyCheck {
    Passed,
    /// The health endpoint reports a failure, or was named by the administrator and does not
    /// answer.
    Failed,
    /// Nothing listens at kube-proxy's usual port. The field says whether a connection to a cluster
    /// IP has ever succeeded, if the agent knows one.
    NoEndpoint(Option<bool>),
}

#[derive(Default)]
pub struct ProxyHealth {
    failures: u32,
    has_passed: bool,
    cilium_last_ran: Option<Time>,
}

impl ProxyHealth {
    /// Returns the verdict, unless the last one still stands.
    pub fn record(
        &mut self,
        check: ProxyCheck,
        cilium: Option<CiliumAgent>,
        now: Time,
    ) -> Option<ServiceProxy> {
        if cilium == Some(CiliumAgent::Running) {
            self.cilium_last_ran = Some(now);
        }
        let cilium_forwards = self.cilium_last_ran.is_some_and(|at| now < at + CILIUM_RESTART);
        let verdict = match (check, cilium) {
            (ProxyCheck::Passed, _) => {
                self.has_passed = true;
                ServiceProxy::KubeProxy
            }
            (ProxyCheck::Failed, _) => ServiceProxy::Failing,
            (ProxyCheck::NoEndpoint(_), None) => return None,
            // Cilium may have replaced kube-proxy.
            _ if cilium_forwards => ServiceProxy::Cilium,
            _ if self.has_passed || cilium == Some(CiliumAgent::Stopped) => ServiceProxy::Failing,
            (ProxyCheck::NoEndpoint(Some(false)), _) => ServiceProxy::Absent,
            (ProxyCheck::NoEndpoint(_), _) => ServiceProxy::Other,
        };
        self.failures =
            if check == ProxyCheck::Passed { 0 } else { self.failures.saturating_add(1) };
        let is_doubtful =
            matches!(verdict, ServiceProxy::Failing | ServiceProxy::Absent) || self.has_passed;
        (check == ProxyCheck::Passed || !is_doubtful || self.failures >= FAILURES_THAT_COUNT)
            .then_some(verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::ProxyCheck::*;
    use super::*;

    #[test]
    fn a_node_is_unhealthy_only_on_repeated_evidence() {
        use CiliumAgent::{Absent as NoCilium, Running, Stopped};
        let nothing = NoEndpoint(None);
        // The checks come 10 s apart.
        type Case<'a> = (&'a str, &'a [(ProxyCheck, CiliumAgent)], ServiceProxy);
        let cases: [Case; 10] = [
            ("kube-proxy", &[(Passed, NoCilium)], ServiceProxy::KubeProxy),
            ("it fails once", &[(Passed, NoCilium), (Failed, NoCilium)], ServiceProxy::KubeProxy),
            (
                "it fails twice",
                &[(Passed, Running), (Failed, Running), (Failed, Running)],
                ServiceProxy::Failing,
            ),
            (
                "it has died",
                &[(Passed, NoCilium), (nothing, NoCilium), (nothing, NoCilium)],
                ServiceProxy::Failing,
            ),
            (
                "Cilium replaces it",
                &[(Passed, Running), (nothing, Running), (nothing, Running)],
                ServiceProxy::Cilium,
            ),
            (
                "Cilium restarts",
                &[(nothing, Running), (nothing, Stopped), (nothing, Stopped)],
                ServiceProxy::Cilium,
            ),
            (
                "Cilium does not start",
                &[(nothing, Stopped), (nothing, Stopped)],
                ServiceProxy::Failing,
            ),
            ("another proxy", &[(NoEndpoint(Some(true)), NoCilium)], ServiceProxy::Other),
            ("no cluster IP to try", &[(nothing, NoCilium)], ServiceProxy::Other),
            ("no proxy", &[(NoEndpoint(Some(false)), NoCilium); 2], ServiceProxy::Absent),
        ];
        for (case, checks, expected) in cases {
            let mut health = ProxyHealth::default();
            let mut last = None;
            for (number, &(check, cilium)) in checks.iter().enumerate() {
                last = health
                    .record(check, Some(cilium), Time::from_secs(10 * number as u64))
                    .or(last);
            }
            assert_eq!(last, Some(expected), "{case}");
        }
    }
}
