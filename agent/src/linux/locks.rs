//! The handover's locks, as locks on files in the state directory. The kernel drops them when their
//! process dies.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use holdfast_crds::Address;

use super::firewall::{AGENT_TABLE, Firewall};
use crate::control_plane::locks::{Lock, Locks};

pub struct FileLocks {
    dir: PathBuf,
    held: BTreeMap<Lock, File>,
    /// The agent's table, which is only read here.
    agents_firewall: Firewall,
}

impl FileLocks {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), held: BTreeMap::new(), agents_firewall: Firewall::new(AGENT_TABLE) }
    }

    fn open(&self, lock: Lock, create: bool) -> io::Result<File> {
        File::options()
            .write(true)
            .create(create)
            .truncate(false)
            .open(self.dir.join(lock.file_name()))
    }
}

impl Locks for FileLocks {
    fn take(&mut self, lock: Lock) -> Result<bool, String> {
        if self.held.contains_key(&lock) {
            return Ok(true);
        }
        let explain = |error| {
            format!(
                "cannot lock a file in {}: the state directory must be writable: {error}",
                self.dir.display()
            )
        };
        let file = self.open(lock, true).map_err(explain)?;
        match file.try_lock() {
            Ok(()) => {
                self.held.insert(lock, file);
                Ok(true)
            }
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(explain(error)),
        }
    }

    fn release(&mut self, lock: Lock) {
        self.held.remove(&lock);
    }

    fn is_held_by_another(&self, lock: Lock) -> bool {
        !self.held.contains_key(&lock)
            && self
                .open(lock, false)
                .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn static_pod_addresses(&self) -> Vec<Address> {
        let mut addresses = Vec::new();
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let name = entry.file_name();
            addresses.extend(
                name.to_str().and_then(|name| Address::from_name(name.strip_suffix(".pod.lock")?)),
            );
        }
        addresses.retain(|address| self.is_held_by_another(Lock::Pod(*address)));
        addresses.sort();
        addresses
    }

    fn agent_filters(&mut self, address: Address) -> bool {
        self.agents_firewall.kernel_filters(address)
    }
}
