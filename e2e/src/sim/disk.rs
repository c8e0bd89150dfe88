//! Each node has a state directory. A write takes time, can fail, and is lost if its program dies
//! first.

use holdfast_agent::core::{Heartbeat, Memory, Recalled, Save};
use holdfast_cluster::time::Time;

use super::{Fault, Sim};

#[derive(Default)]
pub struct Disk {
    memory: Option<Memory>,
    /// The heartbeat has the time at which it was made. A crash removes it, as another boot ID
    /// would.
    pub heartbeat: Option<(Heartbeat, Time)>,
}

impl Sim {
    pub(super) fn recall(&self, node: usize) -> Option<Recalled> {
        let Disk { memory, heartbeat } = &self.machines[node].disk;
        let heartbeat =
            heartbeat.map(|(heartbeat, made)| (heartbeat, self.now.saturating_sub(made)));
        Some(Recalled { memory: memory.clone()?, heartbeat })
    }

    /// Returns whether the write has succeeded.
    pub(super) fn write_disk(&mut self, node: usize, save: Save, made: Time) -> bool {
        let works = !self.has(Fault::DiskFails(node));
        if works {
            let disk = &mut self.machines[node].disk;
            disk.memory = save.memory.or(disk.memory.take());
            disk.heartbeat = Some((save.heartbeat, made));
        }
        works
    }
}
