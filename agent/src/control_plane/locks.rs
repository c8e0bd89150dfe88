//! The locks by which the static pod and the agent on one node take turns. A process loses its
//! locks when it dies.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use holdfast_crds::Address;

/// How often each side looks at the other's locks.
pub const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lock {
    /// The one process that may act on the address holds this lock.
    Acting(Address),
    /// The agent holds this lock while it has the address in its plan.
    Agent(Address),
    /// The static pod holds this lock while it runs.
    Pod(Address),
    /// The static pod holds this lock while it has BGP sessions.
    Speaker,
    /// An agent that knows its plans holds this lock. If such an agent lets go of an address, it is
    /// not merely restarting.
    Informed,
}

impl Lock {
    /// Static pods and agents of every release read these names, so they never change.
    pub fn file_name(self) -> String {
        let whole_node = Address(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        let (address, kind) = match self {
            Self::Acting(address) => (address, "acting"),
            Self::Agent(address) => (address, "agent"),
            Self::Pod(address) => (address, "pod"),
            Self::Speaker => (whole_node, "speaker"),
            Self::Informed => (whole_node, "informed"),
        };
        format!("{}.{kind}.lock", address.name())
    }
}

/// One process's access to the locks. These are the only questions that deciding code asks and has
/// answered at once.
pub trait Locks {
    /// Returns whether this process holds the lock now.
    fn take(&mut self, lock: Lock) -> Result<bool, String>;
    fn release(&mut self, lock: Lock);
    fn is_held_by_another(&self, lock: Lock) -> bool;
    /// The addresses for which another process holds [`Lock::Pod`], in order.
    fn static_pod_addresses(&self) -> Vec<Address>;
    /// Whether the agent's nftables table filters the address. The table outlives the agent.
    fn agent_filters(&mut self, address: Address) -> bool;
}

/// Locks for tests and for the simulation.
#[derive(Default)]
pub struct MemoryLocks {
    all: Rc<RefCell<BTreeSet<Lock>>>,
    ours: BTreeSet<Lock>,
}

impl MemoryLocks {
    /// The access of another process on the same node.
    pub fn for_another_process(&self) -> Self {
        Self { all: self.all.clone(), ours: BTreeSet::new() }
    }
}

impl Locks for MemoryLocks {
    fn take(&mut self, lock: Lock) -> Result<bool, String> {
        if self.all.borrow_mut().insert(lock) {
            self.ours.insert(lock);
        }
        Ok(self.ours.contains(&lock))
    }

    fn release(&mut self, lock: Lock) {
        if self.ours.remove(&lock) {
            self.all.borrow_mut().remove(&lock);
        }
    }

    fn is_held_by_another(&self, lock: Lock) -> bool {
        self.all.borrow().contains(&lock) && !self.ours.contains(&lock)
    }

    fn static_pod_addresses(&self) -> Vec<Address> {
        let all = self.all.borrow();
        all.difference(&self.ours)
            .filter_map(|lock| if let Lock::Pod(address) = lock { Some(*address) } else { None })
            .collect()
    }

    fn agent_filters(&mut self, _: Address) -> bool {
        false
    }
}

impl Drop for MemoryLocks {
    fn drop(&mut self) {
        self.all.borrow_mut().retain(|lock| !self.ours.contains(lock));
    }
}
