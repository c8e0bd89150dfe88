//! The faults of the soak. Each strikes, lasts for a random time, and is mended.

use std::thread::sleep;
use std::time::Duration;

use super::readiness::Readiness;
use crate::lab::net::{self, API_HOST, LAN, MANAGEMENT, ROUTER};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::webhook::Verdict;
use crate::lab::{AGENT, API_SERVER, BOTH, Lab, OPERATOR, PROXY};

/// A Service with `externalTrafficPolicy: Local` and one pod, so that its addresses have no
/// standby.
pub const LONE: &str = "lone";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Fault {
    Cut,
    NoCarrier,
    Crash,
    Apart,
    OneWay,
    NoRouter,
    CordonBesideDeadEnd,
    PodsGone,
    ProxyDead,
    EtcdRestored,
    EverythingFrozen,
    NoApi,
    AgentKilled,
    AgentFrozen,
    OperatorKilled,
    ApiFrozen,
    ApiKilled,
    Throttled,
    LeasesRefused,
    NodeWritesRefused,
    SlowWrites,
    NotReadyWave,
}

impl Fault {
    /// Whether it must move nothing and drop nothing.
    pub fn is_harmless(self) -> bool {
        self >= Self::NoApi
    }

    /// Strikes between the holder and one other host, and checks that no address moves three times.
    fn strike_part(self, lab: &Lab, lasts: Duration) {
        let holder = lab.settled(&BOTH);
        let standby = wait::found("it has a standby", || lab.standbys(BOTH[0]).into_iter().next());
        let claims = || lab.nodes.iter().map(|node| lab.run.log(node, AGENT)).collect::<String>();
        let claims = |address| {
            claims()
                .lines()
                .filter(|line| line.contains("holding") && line.contains(&format!("={address} ")))
                .count()
        };
        let before = BOTH.map(claims);
        match self {
            Self::Apart => net::part(&[(&holder, &standby), (&standby, &holder)]),
            Self::OneWay => net::part(&[(&holder, &standby)]),
            Self::NoRouter => net::part(&[(&holder, ROUTER)]),
            _ => {
                net::drop_between_ports(
                    &["iifname", "oifname"].map(|end| format!("{end} {:?}", LAN.port(&standby))),
                );
                lab.api.kubectl(&format!("cordon {holder}"));
            }
        }
        sleep(lasts);
        for (address, before) in BOTH.into_iter().zip(before) {
            let moves = claims(address) - before;
            assert!(before > 0 && moves <= 2, "{self:?} has moved {address} {moves} times");
        }
        lab.api.kubectl(&format!("uncordon {holder}"));
        net::forward_all();
    }

    pub fn strike(self, lab: &Lab, readiness: &Readiness, random: &mut fastrand::Rng) {
        // The programs of the first node are never restarted.
        let node = &lab.nodes[random.usize(..3)];
        let victim = &lab.nodes[random.usize(1..3)];
        // A short fault is shorter than a restart may take. A long one outlasts the longest green
        // outage that is allowed.
        let short = millis(random.u64(200..6000));
        let long = millis(random.u64(7000..14_000));
        let past_leases = seconds(random.u64(20..45));
        let during = |span, begin: &dyn Fn(), end: &dyn Fn()| {
            begin();
            sleep(span);
            end();
        };
        let admit = |span, programs: &[&str], resource, verdict| {
            let _webhook = lab.admit(programs, resource, verdict);
            sleep(span);
        };
        let run = &lab.run;
        match self {
            Self::Cut => {
                during(random.choice([short, long]).unwrap(), &|| LAN.cut(node), &|| LAN.mend(node))
            }
            Self::NoCarrier => during(long, &|| LAN.drop_carrier(node), &|| LAN.mend(node)),
            Self::Crash => during(long, &|| lab.crash(victim), &|| lab.reboot(victim)),
            Self::Apart | Self::OneWay | Self::NoRouter | Self::CordonBesideDeadEnd => {
                self.strike_part(lab, past_leases)
            }
            Self::PodsGone => {
                let stop = || {
                    for name in ["web", LONE] {
                        lab.set_endpoints(name, &[], &[]);
                    }
                };
                during(long, &stop, &|| lab.serve_everywhere("web"));
                lab.set_endpoints(LONE, &[node], &[]);
            }
            Self::ProxyDead => during(long, &|| lab.break_proxy(node), &|| run.start(node, PROXY)),
            Self::EtcdRestored => during(
                short,
                &|| {
                    lab.back_up_etcd();
                    lab.move_to(&BOTH, node);
                },
                &|| lab.restore_etcd(),
            ),
            Self::EverythingFrozen => {
                let programs: Vec<_> = run
                    .list()
                    .into_iter()
                    .filter(|key| [AGENT, OPERATOR].contains(&key.1.as_str()))
                    .collect();
                readiness.set_programs_running(false);
                for (host, program) in &programs {
                    run.freeze(host, program);
                }
                sleep(past_leases);
                for (host, program) in &programs {
                    run.thaw(host, program);
                }
                readiness.set_programs_running(true);
            }
            Self::NoApi => during(short, &|| MANAGEMENT.cut(node), &|| MANAGEMENT.mend(node)),
            Self::AgentKilled => {
                during(short, &|| run.kill(victim, AGENT), &|| run.start(victim, AGENT))
            }
            Self::AgentFrozen => {
                during(short, &|| run.freeze(node, AGENT), &|| run.thaw(node, AGENT))
            }
            Self::OperatorKilled => {
                during(short, &|| run.kill("n2", OPERATOR), &|| run.start("n2", OPERATOR))
            }
            Self::ApiFrozen => during(short, &|| run.freeze(API_HOST, API_SERVER), &|| {
                run.thaw(API_HOST, API_SERVER)
            }),
            Self::ApiKilled => during(short, &|| run.kill(API_HOST, API_SERVER), &|| {
                run.start(API_HOST, API_SERVER)
            }),
            Self::Throttled => admit(past_leases, &[AGENT], "*/*", Verdict::Throttle(2)),
            Self::LeasesRefused => admit(past_leases, &[AGENT], "leases", Verdict::Refuse),
            Self::NodeWritesRefused => admit(short, &[AGENT, OPERATOR], "nodes", Verdict::Refuse),
            Self::SlowWrites => {
                admit(past_leases, &[AGENT, OPERATOR], "*/*", Verdict::Hang(random.u32(5..=10)))
            }
            Self::NotReadyWave => {
                for node in &lab.nodes {
                    lab.set_ready(node, false);
                }
                sleep(long);
                for node in &lab.nodes {
                    lab.set_ready(node, true);
                    sleep(millis(1500));
                }
            }
        }
        wait::until("the API is ready", || lab.is_api_ready(API_HOST));
    }
}
