//! Measures a cluster that is too large for the lab.

use holdfast_cluster::safeguard::Safeguards;

use super::{Fault, Shape, Sim, Step};
use crate::lab::wait::seconds;

#[derive(Debug)]
pub struct Figures {
    /// The busiest node sends this many echoes in a second at rest.
    pub checks_per_second: f64,
    /// The fullest node has this many times the mean number of addresses.
    pub imbalance: f64,
    pub dead_nodes_addresses: usize,
    /// This many addresses moved when the node died.
    pub moved: usize,
}

pub fn measure(nodes: usize, services: usize) -> Result<Figures, String> {
    let mut sim = Sim::new(Shape { nodes, services, ..Shape::default() }, Safeguards::ALL, false);
    sim.settle(seconds(120), seconds(3));
    for machine in sim.machines.iter_mut() {
        machine.echoes_sent = 0;
    }
    sim.run_until(sim.now + seconds(2));
    let busiest = sim.machines.iter().map(|machine| machine.echoes_sent).max().unwrap_or_default();
    let fullest =
        sim.machines.iter().map(|machine| machine.addresses.len()).max().unwrap_or_default();

    let dead_nodes_addresses = sim.machines[0].addresses.len();
    let before = sim.checks.moves;
    sim.begin(Step { at: 0, lasts: 600_000, fault: Fault::Crashed(0) });
    sim.settle(seconds(10), seconds(2));
    let figures = Figures {
        checks_per_second: busiest as f64 / 2.0,
        imbalance: (fullest * nodes) as f64 / services as f64,
        dead_nodes_addresses,
        moved: sim.checks.moves - before,
    };
    sim.checks.broken.map_or(Ok(figures), Err)
}
