//! Asks whether another host has an address that is to be announced by BGP, but that lies in the
//! subnet of a link.
//!
//! The holder's kernel would answer ARP for it there, and the route would draw that host's traffic
//! away.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::Address;

use super::probe::{Evidence, Probe, Progress, Question};
use super::sender::{Neighbour, Sender};
use crate::model::action::{Action, Standing};
use crate::model::env::Env;
use crate::model::frame::Body;
use crate::model::network::LinkId;

/// Every node of the plan asks for itself, so each does that rarely.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct RoutedProbes {
    checks: BTreeMap<Address, Check>,
    pub timers: Timers<Address>,
}

struct Check {
    link: LinkId,
    probe: Option<Probe>,
    standing: Standing,
}

impl RoutedProbes {
    /// Goes on until [`Action::ProbedFree`] says that no other host has the address.
    pub fn begin(&mut self, address: Address, link: LinkId, now: Time) {
        if self.checks.get(&address).is_none_or(|check| check.link != link) {
            self.checks.insert(address, Check { link, probe: None, standing: Standing::Claiming });
            self.timers.set(address, now);
        }
    }

    pub fn cancel(&mut self, address: Address) {
        self.checks.remove(&address);
        self.timers.cancel(&address);
    }

    pub fn standing(&self, address: Address) -> Option<&Standing> {
        self.checks.get(&address).map(|check| &check.standing)
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.checks.values().map(|check| check.link)
    }

    /// Another node's answer does not count, because any number of nodes may have a routed address.
    pub fn handle_frame(&mut self, address: Address, from: Neighbour, body: Body, env: &Env) {
        let Some(Check { link, probe: Some(probe), .. }) = self.checks.get_mut(&address) else {
            return;
        };
        if *link == from.link
            && env.peer_nodes.name(from.mac).is_none()
            && matches!(body, Body::Answer { .. } | Body::Announce { .. })
        {
            probe.note(from.mac, Evidence::Advertised);
        }
    }

    pub fn handle_timeout(&mut self, address: Address, net: &mut Sender) {
        let Some(check) = self.checks.get_mut(&address) else { return };
        let now = net.env.now;
        let probe = check
            .probe
            .get_or_insert_with(|| Probe::new(Question::to_hosts(check.link, address), now));
        let next = match probe.step(net) {
            Progress::WaitUntil(at) => return self.timers.set(address, at),
            Progress::Stale => now,
            Progress::InUse(problem) => {
                let standing = Standing::Failing(problem);
                if check.standing != standing {
                    check.standing = standing;
                    net.out.push_back(Action::Changed(address));
                }
                now + RETRY
            }
            Progress::Free { .. } | Progress::HeldByPeerNode(_) => {
                self.checks.remove(&address);
                return net.out.push_back(Action::ProbedFree(address));
            }
        };
        check.probe = None;
        self.timers.set(address, next);
    }
}
