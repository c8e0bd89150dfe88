//! Removing what Holdfast has put into this machine's kernel, for a node whose agent will not run
//! again.

use crate::linux::egress;
use crate::linux::firewall::avoidance::AvoidanceTables;
use crate::linux::firewall::{AGENT_TABLE, BOOTSTRAP_TABLE, Firewall};
use crate::linux::kernel::{Kernel, anchor, exports, policy_routes, vlans};

pub async fn run() -> anyhow::Result<()> {
    let kernel = Kernel::open().await?;
    for (address, marked) in &kernel.others {
        kernel.delete(*address, marked.spot).await?;
        tracing::info!(%address, "removed");
    }
    anchor::remove(&kernel.handle).await?;
    policy_routes::set_gateways(&kernel.handle, &[]).await?;
    egress::remove().await?;
    AvoidanceTables::open()?.write(&Default::default())?;
    exports::apply(&kernel.handle, &Default::default()).await?;
    vlans::apply(&kernel.handle, &[], &kernel.network).await?;
    for table in [AGENT_TABLE, BOOTSTRAP_TABLE] {
        let mut firewall = Firewall::new(table);
        for result in firewall.commit() {
            result?;
        }
    }
    Ok(())
}
