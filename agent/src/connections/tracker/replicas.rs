//! A standby's copies of the holders' connections.

use std::collections::BTreeMap;

use holdfast_crds::Address;

use crate::model::flow::Flow;

/// The most copies on one node. Each takes about 150 bytes here, and an entry in the kernel's
/// table.
pub const MOST_REPLICAS: usize = 200_000;

#[derive(Default)]
pub struct Replicas {
    by_address: BTreeMap<Address, BTreeMap<Flow, Replica>>,
    count: usize,
}

#[derive(Clone, Copy, Default)]
struct Replica {
    /// A copy stays out of the kernel if its pod is here, because the kernel has an entry of its
    /// own for that connection. The copy can replace the entry only when this node has the address.
    in_kernel: bool,
    /// The holder is sending all of its connections, and has not sent this one yet.
    in_doubt: bool,
}

#[derive(Debug, PartialEq)]
pub enum Insertion {
    New,
    Known,
    Full,
}

impl Replicas {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn contains(&self, flow: &Flow) -> bool {
        self.by_address.get(&flow.address()).is_some_and(|flows| flows.contains_key(flow))
    }

    pub fn insert(&mut self, flow: Flow) -> Insertion {
        let flows = self.by_address.entry(flow.address()).or_default();
        if let Some(known) = flows.get_mut(&flow) {
            known.in_doubt = false;
            return Insertion::Known;
        }
        if self.count >= MOST_REPLICAS {
            return Insertion::Full;
        }
        self.count += 1;
        flows.insert(flow, Replica::default());
        Insertion::New
    }

    pub fn installed(&mut self, flow: &Flow) {
        if let Some(replica) =
            self.by_address.get_mut(&flow.address()).and_then(|flows| flows.get_mut(flow))
        {
            replica.in_kernel = true;
        }
    }

    /// Returns whether the kernel has the copy.
    pub fn remove(&mut self, flow: &Flow) -> bool {
        let removed = self.by_address.get_mut(&flow.address()).and_then(|flows| flows.remove(flow));
        self.count -= usize::from(removed.is_some());
        removed.is_some_and(|replica| replica.in_kernel)
    }

    /// The holder begins to send all of the address's connections.
    pub fn doubt(&mut self, address: Address) {
        for replica in self.by_address.get_mut(&address).into_iter().flat_map(BTreeMap::values_mut)
        {
            replica.in_doubt = true;
        }
    }

    /// Drops the copies that the holder has not sent in the full copy that has just ended. Returns
    /// those that the kernel has.
    pub fn drop_doubted(&mut self, address: Address) -> Vec<Flow> {
        let Some(flows) = self.by_address.get_mut(&address) else { return Vec::new() };
        let dropped =
            flows.extract_if(.., |_, replica| replica.in_doubt).inspect(|_| self.count -= 1);
        dropped.filter(|(_, replica)| replica.in_kernel).map(|(flow, _)| flow).collect()
    }

    /// Drops all of the address's copies. Returns those that have been put into the kernel, and the rest.
    pub fn take(&mut self, address: Address) -> (Vec<Flow>, Vec<Flow>) {
        let flows = self.by_address.remove(&address).unwrap_or_default();
        self.count -= flows.len();
        flows.keys().partition(|flow| flows[flow].in_kernel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::flow::flow;

    fn numbered(number: u32) -> Flow {
        let mut flow = flow("192.0.2.250:1", "192.0.2.64:80", "10.244.2.2:8080", "192.0.2.64:1");
        flow.client.ip = number.to_be_bytes().into();
        flow
    }

    #[test]
    fn a_full_copy_drops_what_the_holder_no_longer_has_and_a_takeover_gets_what_the_kernel_lacks() {
        let mut replicas = Replicas::default();
        let flows @ [kept, ended, deferred, ended_deferred] = [0, 1, 2, 3].map(numbered);
        assert_eq!(flows.map(|flow| replicas.insert(flow)), [const { Insertion::New }; 4]);
        replicas.installed(&kept);
        replicas.installed(&ended);
        replicas.doubt(kept.address());
        assert_eq!(
            [kept, deferred].map(|flow| replicas.insert(flow)),
            [const { Insertion::Known }; 2]
        );
        assert_eq!(replicas.drop_doubted(kept.address()), [ended]);
        assert!(!replicas.contains(&ended_deferred) && replicas.count() == 2);
        assert_eq!(replicas.take(kept.address()), (vec![kept], vec![deferred]));
        assert_eq!(replicas.count(), 0);
    }

    #[test]
    fn a_full_table_refuses_new_copies_and_keeps_the_old() {
        let mut replicas = Replicas::default();
        assert!(
            (0..MOST_REPLICAS as u32)
                .all(|number| replicas.insert(numbered(number)) == Insertion::New)
        );
        assert_eq!(
            [u32::MAX, 0].map(|number| replicas.insert(numbered(number))),
            [Insertion::Full, Insertion::Known]
        );
        assert!(!replicas.remove(&numbered(0)));
        assert_eq!(replicas.insert(numbered(u32::MAX)), Insertion::New);
    }
}
