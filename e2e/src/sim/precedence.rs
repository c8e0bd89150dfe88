//! A dead node's egress address is confirmed and labelled before its other addresses.

use holdfast_cluster::safeguard::Safeguards;
use holdfast_crds::Address;

use super::{EGRESS, Fault, RECOVERY, Shape, Sim, Step, node_name};
use crate::lab::wait::{millis, seconds};

/// Strikes the holder of an egress address and a third of 90 Services' addresses. Returns how many
/// of those had a new holder before the egress address had its label.
pub fn services_confirmed_before_egress(
    seed: u64,
    fault: fn(usize) -> Fault,
) -> Result<usize, String> {
    let mut sim = Sim::new(
        Shape { seed, services: 90, egress: true, ..Shape::default() },
        Safeguards::ALL,
        false,
    );
    sim.settle(RECOVERY, seconds(3));
    let egress: Address = EGRESS.parse().unwrap();
    let holder = sim.checks.holders(egress)[0];
    let start = sim.now;
    sim.checks.moves = 0;
    sim.begin(Step { at: 0, lasts: 60_000, fault: fault(holder) });
    while sim.checks.carriers(egress).iter().all(|node| *node == node_name(holder)) {
        if sim.now > start + seconds(2) {
            return Err("the egress address has no new label after two seconds".into());
        }
        sim.run_until(sim.now + millis(1));
    }
    let confirmed = sim.checks.moves - 1;
    sim.run_until(start + seconds(2));
    match sim.checks.broken.take().or_else(|| sim.disorder()) {
        Some(disorder) => Err(format!("after two seconds: {disorder}")),
        None => Ok(confirmed),
    }
}
