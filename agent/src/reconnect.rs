//! Says when this node's connections to the control plane's address may have died.
//!
//! A watch is idle, so its client would wait for half a minute to find that its server has gone.
//! Each such connection is made to send a packet instead, and the address's new holder resets the
//! dead ones. A check cannot harm a connection that lives, so any doubt is a reason for one.
//!
//! A node checks when it gains or loses the address, when it hears another MAC announce it, and when
//! the holder sends a [`Hint`]. The hint reaches the nodes that hear no announcement.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use crate::io::Output;
use crate::model::env::Env;
use crate::model::frame::{Body, Frame};
use crate::model::hint::Hint;

/// A socket answers only one check in half a second (`tcp_invalid_ratelimit`).
const SHORTEST_PAUSE: Duration = Duration::from_millis(550);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Checks are repeated, because the first packets may still go to the old holder.
const CHECKS: u32 = 4;
/// A router may keep a dead node's route until its hold timer runs out, after 90 s by default.
const ROUTED_CHECKS: u32 = 14;

#[derive(Default)]
pub struct Reconnect(BTreeMap<Address, Front>);

#[derive(Default)]
struct Front {
    announcer: Option<Mac>,
    is_held: bool,
    checks_left: u32,
    last_check: Option<Time>,
    /// The time from the last check to the next.
    pause: Duration,
}

impl Front {
    fn begin(&mut self, checks: u32) {
        self.checks_left = self.checks_left.max(checks);
        self.pause = SHORTEST_PAUSE;
    }

    fn due(&self) -> Option<Time> {
        (self.checks_left > 0).then(|| self.last_check.map_or(Time::ZERO, |last| last + self.pause))
    }
}

impl Reconnect {
    fn front(&mut self, address: Address, env: &Env) -> Option<&mut Front> {
        let is_known = env.control_plane_addresses().any(|known| known == address);
        is_known.then(|| self.0.entry(address).or_default())
    }

    /// Takes this node's part in any address. Returns whether it has gained or lost one of the
    /// control plane's.
    pub fn set_held(&mut self, address: Address, is_held: bool, env: &Env) -> bool {
        let Some(front) = self.front(address, env) else { return false };
        let is_change = std::mem::replace(&mut front.is_held, is_held) != is_held;
        if is_change {
            front.announcer = None;
            front.begin(CHECKS);
        }
        is_change
    }

    /// If this node has the address, connections that other nodes served may have died.
    pub fn doubt(&mut self, address: Address, is_routed: bool) {
        if let Some(front) = self.0.get_mut(&address).filter(|front| front.is_held) {
            front.begin(if is_routed { ROUTED_CHECKS } else { CHECKS });
        }
    }

    pub fn handle_frame(&mut self, frame: Frame, env: &Env) {
        if let Body::Announce { target } = frame.body
            && let Some(front) = self.front(Address(target), env)
            && front.announcer.replace(frame.from) != Some(frame.from)
        {
            front.begin(CHECKS);
        }
    }

    pub fn handle_hint(&mut self, address: Address, env: &Env) {
        // The holder repeats its hint.
        if let Some(front) = self.front(address, env) {
            front.begin(1);
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.0.values().filter_map(Front::due).min()
    }

    pub fn poll(&mut self, env: &Env, out: &mut impl Extend<Output>) {
        for (&address, front) in &mut self.0 {
            let Some(due) = front.due().filter(|due| *due <= env.now) else { continue };
            if !due.is_zero() && env.now < due + SHORTEST_PAUSE {
                front.pause = LONGEST_PAUSE.min(2 * front.pause);
            }
            front.checks_left -= 1;
            front.last_check = Some(env.now);
            if front.is_held {
                let nodes = env.peer_nodes.by_name().keys();
                let ips = nodes.filter_map(|node| env.peer_nodes.routed_address(node));
                out.extend(ips.map(|ip| Output::Hint(ip, Hint::Moved(address))));
            }
            out.extend([Output::CheckConnections(address)]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::link;

    const VIP: &str = "192.0.2.40";

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Gains,
        Loses,
        StandsInByBgp,
        Announced(u8),
        Hinted(&'static str),
    }

    /// The times of the checks in milliseconds, and the number of hints to the one other node.
    fn run(steps: &[(u64, Step)]) -> (Vec<u64>, usize) {
        let address: Address = VIP.parse().unwrap();
        let mut env =
            Env { control_plane: [("n2".into(), vec![address])].into(), ..Env::default() };
        env.peer_nodes.set("n2", vec![link(2)]);
        let mut reconnect = Reconnect::default();
        let (mut checks, mut hints) = (Vec::new(), 0);
        for millis in (0..200_000).step_by(50) {
            env.now = Time::from_secs(100) + Duration::from_millis(millis);
            for (_, step) in steps.iter().filter(|(at, _)| *at == millis) {
                match *step {
                    Step::Gains => drop(reconnect.set_held(address, true, &env)),
                    Step::Loses => drop(reconnect.set_held(address, false, &env)),
                    Step::StandsInByBgp => {
                        reconnect.set_held(address, true, &env);
                        reconnect.doubt(address, true);
                    }
                    Step::Announced(node) => {
                        let body = Body::Announce { target: address.0 };
                        let frame = Frame { from: link(node).mac, to: Mac::BROADCAST, body };
                        reconnect.handle_frame(frame, &env);
                    }
                    Step::Hinted(about) => reconnect.handle_hint(about.parse().unwrap(), &env),
                }
            }
            let mut out = Vec::new();
            reconnect.poll(&env, &mut out);
            assert!(reconnect.poll_timeout().is_none_or(|due| due > env.now));
            for output in out {
                match output {
                    Output::CheckConnections(_) => checks.push(millis),
                    _ => hints += 1,
                }
            }
        }
        (checks, hints)
    }

    #[test]
    fn connections_are_checked_at_once_and_again_whenever_the_address_may_have_moved() {
        use Step::*;
        let series = [0, 550, 1650, 3850];
        let twice = [series, series.map(|at| at + 20_000)].concat();
        type Case<'a> = (&'a [(u64, Step)], &'a [u64], usize);
        let cases: [Case; 8] = [
            (&[(0, Gains)], &series, 4),
            (&[(0, Loses)], &[], 0),
            (&[(0, Gains), (20_000, Loses)], &twice, 4),
            (&[(0, Announced(2)), (20_000, Announced(2))], &series, 0),
            (&[(0, Announced(2)), (20_000, Announced(3))], &twice, 0),
            (&[(0, Hinted(VIP))], &[0], 0),
            // A flood of hints causes at most two checks a second.
            (&[(0, Hinted(VIP)), (50, Hinted(VIP)), (100, Hinted(VIP))], &[0, 550], 0),
            (&[(0, Hinted("192.0.2.41"))], &[], 0),
        ];
        for (steps, checks, hints) in cases {
            assert_eq!(run(steps), (checks.to_vec(), hints), "{steps:?}");
        }
    }

    #[test]
    fn with_bgp_the_checks_outlast_the_routers_hold_timer() {
        let (checks, _) = run(&[(0, Step::StandsInByBgp)]);
        assert!(checks.last() > Some(&90_000), "{checks:?}");
    }
}
