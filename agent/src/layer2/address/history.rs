//! What has lately happened to an address, as far as it decides how carefully the next claim
//! probes.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;

use crate::layer2::probe::Pace;
use crate::layer2::probe_ahead::Clearance;
use crate::model::env::Env;
use crate::model::network::LinkId;

#[derive(Default)]
pub struct ClaimHistory {
    /// An agent has been seen with the address, and no other host has since.
    pub is_clusters_own: bool,
    /// The long wait of a first claim has been done ahead of need.
    pub clearance: Option<Clearance>,
    /// The holder has lost many addresses together with this one.
    pub among_many: bool,
    /// When another node than the last holder last wanted the address, or had it.
    pub rival_heard: Option<Time>,
}

/// The circumstances in which a probe begins.
#[derive(Clone, Copy, Default)]
pub struct Claim {
    pub link: LinkId,
    /// The plan names this node as the holder.
    pub is_named: bool,
    /// One of the cluster's nodes had the address a moment ago.
    pub was_just_held: bool,
    /// The holder is silent, and no other standby comes before this one.
    pub is_next: bool,
    /// The witness was slow to answer.
    pub is_slow: bool,
    /// The link has had false alarms.
    pub is_damped: bool,
    /// For how long after a rival was heard that rival may still claim.
    pub contested_for: Duration,
}

impl ClaimHistory {
    pub fn choose_pace(&mut self, claim: Claim, env: &Env) -> Pace {
        if !(self.is_clusters_own && claim.was_just_held)
            && env.safeguards.has(Safeguard::SlowFirstClaim)
        {
            let is_clear = self
                .clearance
                .take()
                .is_some_and(|clear| clear.link == claim.link && env.now < clear.until);
            let may_skip_wait =
                is_clear && claim.is_named && !claim.is_slow && self.rival_heard.is_none();
            return if may_skip_wait { Pace::Cleared } else { Pace::FirstClaim };
        }
        let is_contested = self.rival_heard.is_some_and(|at| env.now < at + claim.contested_for);
        let is_ours_to_take = claim.is_next && !is_contested && !claim.is_slow && !claim.is_damped;
        if is_ours_to_take || !env.safeguards.has(Safeguard::AwaitRivals) {
            Pace::Quick
        } else {
            Pace::Careful
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_standby_of_a_silent_holder_is_quick_and_only_a_cleared_first_claim_skips_its_wait()
     {
        let second = Duration::from_secs;
        let env = Env { now: second(10), ..Env::default() };
        let takeover = Claim {
            was_just_held: true,
            is_next: true,
            contested_for: second(1),
            ..Claim::default()
        };
        let first = Claim { is_named: true, ..Claim::default() };
        // The columns are whether an agent was seen with the address, the end of a clearance, when
        // a rival was heard, the claim, and its pace.
        for (case, (is_clusters_own, cleared_until, rival_heard, claim, pace)) in [
            (true, None, None, takeover, Pace::Quick),
            (true, None, Some(9), takeover, Pace::Quick),
            (true, None, Some(10), takeover, Pace::Careful),
            (true, None, None, Claim { is_next: false, ..takeover }, Pace::Careful),
            (true, None, None, Claim { is_slow: true, ..takeover }, Pace::Careful),
            (true, None, None, Claim { is_damped: true, ..takeover }, Pace::Careful),
            (true, None, None, Claim { was_just_held: false, ..takeover }, Pace::FirstClaim),
            (false, None, None, takeover, Pace::FirstClaim),
            (false, None, None, first, Pace::FirstClaim),
            (false, Some(11), None, first, Pace::Cleared),
            (false, Some(10), None, first, Pace::FirstClaim),
            (false, Some(11), Some(0), first, Pace::FirstClaim),
            (false, Some(11), None, Claim { link: 7, ..first }, Pace::FirstClaim),
            (false, Some(11), None, Claim { is_slow: true, ..first }, Pace::FirstClaim),
            (false, Some(11), None, Claim { is_named: false, ..first }, Pace::FirstClaim),
        ]
        .into_iter()
        .enumerate()
        {
            let clearance = cleared_until.map(|until| Clearance { link: 0, until: second(until) });
            let mut history = ClaimHistory {
                is_clusters_own,
                clearance,
                among_many: false,
                rival_heard: rival_heard.map(second),
            };
            assert_eq!(history.choose_pace(claim, &env), pace, "case {case}");
            assert_eq!(history.clearance, None, "a clearance is used only once");
        }
    }
}
