//! The static pod's program serves the control plane's address before there is an API to ask.

mod distribution;
pub mod manifest;
mod name;
mod options;
mod routers;

use std::path::PathBuf;

use futures::future::OptionFuture;
use holdfast_cluster::program::stop_signal;
use holdfast_cluster::safeguard::Safeguards;

pub use self::distribution::Distribution;
use self::name::Name;
pub use self::options::Options;
use crate::core::StaticPod;
use crate::linux::firewall::BOOTSTRAP_TABLE;
use crate::linux::host::Host;
use crate::linux::locks::FileLocks;
use crate::linux::state;
use crate::model::failures::FailureLog;

pub async fn run(options: Options, state_dir: PathBuf) -> anyhow::Result<()> {
    options.check()?;
    state::create_dir(&state_dir)?;
    let access = options.access()?;
    let mut stop = std::pin::pin!(stop_signal()?);
    let mut name = tokio::select! {
        () = &mut stop => return Ok(()),
        name = OptionFuture::from(options.name().map(|name| Name::find(name, &state_dir))) => name,
    };
    let mut settings = options.settings(
        name.as_ref().map_or_else(|| options.addresses(), |name| name.addresses.clone()),
    )?;
    let saved =
        FailureLog::default().note("ignoring the agent's saved plan", state::plans(&state_dir));
    settings.follow(&saved.unwrap_or_default());
    let mut renamed = std::pin::pin!(OptionFuture::from(name.as_mut().map(Name::changed)));
    let mut host = Host::open(BOOTSTRAP_TABLE, access).await?;
    let locks = Box::new(FileLocks::new(&state_dir));
    let mut pod =
        StaticPod::new(settings, host.network().clone(), locks, Safeguards::ALL, fastrand::u64(..));
    loop {
        host.work(&mut pod).await?;
        tokio::select! {
            () = &mut stop => break,
            Some(()) = &mut renamed => {
                // The old address lapses, and kubelet starts the pod again.
                tracing::warn!("the name in --address has another address now: ending, to start again with that");
                break;
            }
            result = host.wait(&mut pod) => result?,
        }
    }
    host.stop().await;
    Ok(())
}
