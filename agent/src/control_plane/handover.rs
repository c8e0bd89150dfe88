//! Which of the static pod and the DaemonSet's agent acts on an address. They share the state directory, and
//! the kernel drops a process's file locks when it dies.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use holdfast_crds::Address;

/// How often each side looks at the other's locks.
pub const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Stands for the whole node, in locks that belong to no one address.
pub const NODE: Address = Address(std::net::IpAddr::V4(std::net::Ipv4Addr::UNSPECIFIED));

#[derive(Clone, Copy, Debug)]
pub enum Lock {
    /// Held by the one process that may act on the address.
    Acting,
    /// Held by the agent while it has the address in its plan.
    Agent,
    /// Held by the static pod while it runs.
    Pod,
    /// Held by the static pod while it has BGP sessions, on [`NODE`].
    Speaker,
    /// Held by an agent that knows its plans, on [`NODE`]. So if it lets go of an address, it means to.
    Informed,
}

impl Lock {
    fn open(self, dir: &Path, address: Address, create: bool) -> io::Result<File> {
        let name = format!("{}.{self:?}.lock", address.name()).to_lowercase();
        File::options().write(true).create(create).truncate(false).open(dir.join(name))
    }

    /// The lock lasts as long as the file that is returned.
    pub fn take(self, dir: &Path, address: Address) -> anyhow::Result<Option<File>> {
        let context = || format!("cannot lock a file in {}: the state directory must be writable", dir.display());
        let file = self.open(dir, address, true).with_context(context)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }

    pub fn is_held(self, dir: &Path, address: Address) -> bool {
        self.open(dir, address, false).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}
