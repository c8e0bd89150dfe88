//! The static pod's program: it serves the control plane's address before there is an API to ask.

mod distribution;
pub mod manifest;
mod options;
mod routers;

use std::path::PathBuf;

use holdfast_cluster::program::stop_signal;
use holdfast_cluster::safeguard::Safeguards;

pub use self::distribution::Distribution;
pub use self::options::Options;
use crate::core::StaticPod;
use crate::linux::firewall::BOOTSTRAP_TABLE;
use crate::linux::host::Host;
use crate::linux::locks::FileLocks;
use crate::linux::state;

pub async fn run(options: Options, state_dir: PathBuf) -> anyhow::Result<()> {
    options.check()?;
    state::create_dir(&state_dir)?;
    let access = options.access()?;
    let mut stop = std::pin::pin!(stop_signal()?);
    let mut host = Host::open(BOOTSTRAP_TABLE, access).await?;
    let locks = Box::new(FileLocks::new(&state_dir));
    let mut pod =
        StaticPod::new(options.settings()?, host.network().clone(), locks, Safeguards::ALL, fastrand::u64(..));
    loop {
        host.work(&mut pod).await?;
        tokio::select! {
            () = &mut stop => break,
            result = host.wait(&mut pod) => result?,
        }
    }
    host.stop().await;
    Ok(())
}
