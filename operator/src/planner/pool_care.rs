//! Looking after a pool: its control-plane and egress addresses, its status, and rebalancing.

use std::time::Duration;

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_crds::condition::READY;
use holdfast_crds::{Address, Condition, Problem, Purpose, Reason, VipAssignmentSpec, VipPoolStatus};

use super::Planner;
use super::pools::Pool;
use super::queue::{Key, Priority};

/// The pause between two moves, and after a node has returned.
pub const REBALANCE_PAUSE: Duration = Duration::from_secs(3);
const MOST_PROBLEMS: usize = 5;

impl Planner {
    pub(super) fn review_pool(&mut self, name: &str) -> Option<Call> {
        let mut problems = self.pools.get(name)?.problems.clone();
        problems.extend(self.plan_fixed(name));
        let pool = self.pools.get(name)?;
        let removed = self.removed_fixed(pool);
        if !removed.is_empty() {
            // The watch may be behind, and freeing cannot be undone.
            if self.pool_read.take_if(|(read, version)| read == name && version == pool.object.version()).is_none() {
                return Some(Kind::Pool.named(name).get());
            }
            for address in removed {
                let spec = self.book.get(address)?.spec.clone();
                self.book.plan(VipAssignmentSpec { owners: Vec::new(), ..spec });
                self.queue.push(Key::Address(address), Priority::Normal);
            }
        }
        let old = pool.object.status.clone();
        let (used, free) = self.usage(pool);
        let mut new = VipPoolStatus { used: used as i64, free: free.to_string(), ..old.clone().unwrap_or_default() };
        let condition = match problems.first() {
            None => Condition::holds(READY, Reason::Usable, "every entry can be used"),
            Some(first) => {
                let mut messages: Vec<_> =
                    problems.iter().take(MOST_PROBLEMS).map(|problem| problem.message.clone()).collect();
                messages.extend(
                    (problems.len() > MOST_PROBLEMS).then(|| format!("and {} more", problems.len() - MOST_PROBLEMS)),
                );
                Condition::fails(READY, &first.reason.because(messages.join("; ")))
            }
        };
        Condition { observed_generation: pool.object.metadata.generation, ..condition }
            .set(&mut new.conditions, || self.calendar.seconds(self.now));
        let new = Some(new);
        (new != old).then(|| Kind::Pool.named(name).patch_status_at(pool.object.version(), difference(&old, &new)))
    }

    /// How many addresses are used, and how many Services can still get.
    pub(super) fn usage(&self, pool: &Pool) -> (usize, u128) {
        let mut free = pool.usable.clone();
        free.subtract(&self.book.taken);
        (self.book.by_pool.get(pool.name()).len(), free.count(pool.spec().skip_zero_and_255 == Some(true)))
    }

    fn plan_fixed(&mut self, name: &str) -> Vec<Problem> {
        let mut problems = Vec::new();
        let frozen = self.pools.get(name).is_some_and(|pool| pool.frozen);
        for (&address, fixed) in self.pools.fixed.iter().filter(|(_, fixed)| fixed.pool == name && !frozen) {
            let old = self.book.get(address).map(|entry| &entry.spec);
            match old {
                Some(old) if old.purpose == Purpose::Service && !old.freed => problems.push(Reason::AddressTaken.because(format!(
                    "{}: {address} belongs to Service {}, which keeps it: choose another address, or give that Service another",
                    fixed.owner,
                    old.owners.join(", ")
                ))),
                // It is made anew when the old one is gone.
                Some(old) if old.freed || old.purpose != fixed.purpose || old.owners == [fixed.owner.as_str()] => {}
                _ => {
                    let spec = old.cloned().unwrap_or_else(|| VipAssignmentSpec::unplaced(address, name, fixed.purpose));
                    self.book.plan(VipAssignmentSpec { owners: vec![fixed.owner.clone()], ..spec });
                    self.queue.push(Key::Address(address), Priority::Urgent);
                }
            }
        }
        problems
    }

    /// The control-plane and egress addresses that the pool had and no pool lists any more.
    fn removed_fixed(&self, pool: &Pool) -> Vec<Address> {
        let specs = self.book.by_pool.get(pool.name()).filter_map(|address| Some(&self.book.get(*address)?.spec));
        let removed =
            specs.filter(|spec| spec.purpose != Purpose::Service && !spec.owners.is_empty() && !pool.fixed_in_doubt);
        removed
            .filter(|spec| self.pools.fixed.get(&spec.address).is_none_or(|fixed| fixed.purpose != spec.purpose))
            .map(|spec| spec.address)
            .collect()
    }

    /// Begins at most one move, and only when every address of the pool has come to rest.
    pub(super) fn rebalance(&mut self) {
        let mut again = false;
        let mut best = None;
        for pool in self.pools.all.iter().filter(|pool| pool.spec().rebalance == Some(true)) {
            let entries = || {
                self.book
                    .by_pool
                    .get(pool.name())
                    .filter_map(|address| self.book.get(*address))
                    .filter(|entry| entry.spec.holder.is_some())
            };
            let stirring = entries().any(|entry| {
                entry.notes.moving.is_some()
                    || entry.notes.apart.is_some()
                    || entry.stored.as_ref().is_some_and(|stored| stored.is_ready() && stored.agreed_holder().is_none())
            });
            again |= stirring;
            for entry in
                entries().filter(|entry| !stirring && entry.spec.purpose != Purpose::ControlPlane && !entry.spec.freed)
            {
                let (Some(needs), Some(holder)) = (self.needs(&entry.spec), &entry.spec.holder) else { continue };
                let Some(other) =
                    needs.best_holder().filter(|node| self.fleet.get(node).is_some_and(|member| !member.suspect))
                else {
                    continue;
                };
                let gain = (
                    needs.weight(other) - needs.weight(holder),
                    self.book.load(holder).held - self.book.load(other).held - needs.group_size(),
                );
                if gain > (0, 0) && best.as_ref().is_none_or(|(most, _, _)| gain > *most) {
                    best = Some((gain, entry.spec.address, other.to_owned()));
                }
            }
        }
        if again || best.is_some() {
            self.queue.push_at(Key::Rebalance, self.now + REBALANCE_PAUSE);
        }
        if let Some((_, address, node)) = best
            && let Some(notes) = self.book.notes(address)
        {
            notes.moving = Some((node, Reason::Rebalanced));
            self.queue.push(Key::Address(address), Priority::Normal);
        }
    }

    /// Sums up the nodes' sessions with a router.
    pub(super) fn review_peer(&mut self, name: &str) -> Option<Call> {
        let peer = self.peers.get(name)?;
        let selector = super::pools::Matcher::new(peer.spec.node_selector.as_ref());
        let selected =
            self.fleet.members.iter().filter(|(_, member)| member.node.is_some() && selector.matches(member.labels()));
        let failure = |(node, member): (&String, &super::fleet::Member)| {
            let peering = member.report.iter().flat_map(|report| &report.peerings).find(|peering| peering.peer == name);
            match peering.filter(|_| member.liveness < super::fleet::Liveness::Silent) {
                Some(peering) if peering.established => None,
                Some(peering) if !peering.last_error.is_empty() => Some(format!("{node}: {}", peering.last_error)),
                _ => Some(format!("{node}: its agent has not reported a session")),
            }
        };
        let (count, failures) = (selected.clone().count(), selected.filter_map(failure).collect::<Vec<_>>());
        let mut new = peer.status.clone().unwrap_or_default();
        new.established = format!("{}/{count}", count - failures.len());
        let condition = match failures.len() {
            _ if count == 0 => Condition::fails(
                READY,
                &Reason::NoEligibleNode.because("nodeSelector is not valid or matches no Node: correct it"),
            ),
            0 => Condition::holds(READY, Reason::Serving, "every selected node has a session"),
            failed => {
                Condition::fails(READY, &Reason::NoPeering.because(failures[..failed.min(MOST_PROBLEMS)].join("; ")))
            }
        };
        Condition { observed_generation: peer.metadata.generation, ..condition }
            .set(&mut new.conditions, || self.calendar.seconds(self.now));
        let new = Some(new);
        (new != peer.status)
            .then(|| Kind::Peer.named(name).patch_status_at(peer.version(), difference(&peer.status, &new)))
    }
}
