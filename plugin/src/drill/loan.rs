//! Borrowing an address from the operator, and giving it back.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use holdfast_cluster::call::{Kind, Target};
use holdfast_crds::VipAssignment;
use holdfast_crds::drill::{self, Request};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::access::Access;
use crate::snapshot;

const BETWEEN_RENEWALS: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
const OPERATOR_ANSWERS: Duration = Duration::from_secs(10);

/// The operator lends no address, or has taken it back.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

pub struct Loan<'a> {
    access: &'a Access,
    pub id: String,
}

fn lease(access: &Access) -> Target {
    Kind::Lease.named(drill::LEASE).within(&access.home)
}

impl<'a> Loan<'a> {
    pub async fn ask(access: &'a Access, request: &Request) -> anyhow::Result<Self> {
        ensure!(
            access.call(lease(access).get()).await?.is_none(),
            "another drill is running: wait until it has ended, or for {:?} if it was killed",
            drill::LIFETIME
        );
        let object = json!({"metadata": {"annotations": {drill::REQUEST: json!(request).to_string()}}, "spec": {}});
        let created = access
            .call(lease(access).create(object))
            .await?
            .context("Holdfast's namespace does not exist")?;
        Ok(Self { access, id: created["metadata"]["uid"].as_str().unwrap_or_default().into() })
    }

    /// Renews the Lease. It completes only with the cause for which the drill is over.
    pub async fn keep(&self) -> anyhow::Error {
        loop {
            let renewal = json!({"metadata": {"uid": self.id}, "spec": {"renewTime": format!("{:.6}", Timestamp::now())}});
            match self.access.call(lease(self.access).patch(renewal)).await {
                Ok(Some(lease)) => {
                    if let Value::String(refusal) =
                        &lease["metadata"]["annotations"][drill::REFUSAL]
                    {
                        return Refused(refusal.clone()).into();
                    }
                }
                Ok(None) => return anyhow::anyhow!("the drill's Lease has been deleted"),
                Err(error) => return error,
            }
            sleep(BETWEEN_RENEWALS).await;
        }
    }

    async fn find(&self) -> anyhow::Result<Option<VipAssignment>> {
        let is_ours = |found: &VipAssignment| {
            found.spec.settings.drill.as_ref().is_some_and(|drill| drill.id == self.id)
        };
        Ok(snapshot::assignments(self.access).await?.into_iter().find(is_ours))
    }

    pub async fn assignment(&self) -> anyhow::Result<VipAssignment> {
        let start = Instant::now();
        while start.elapsed() < OPERATOR_ANSWERS {
            sleep(BETWEEN_LOOKS).await;
            if let Some(found) = self.find().await? {
                return Ok(found);
            }
        }
        bail!("the operator lends no address: upgrade it and its CRDs to this plugin's release")
    }

    /// Returns when the nodes have let go. If one has not, the operator finishes that later.
    pub async fn end(self) -> anyhow::Result<()> {
        let found = self.find().await?;
        if let Some(stored) = self
            .access
            .call(lease(self.access).get())
            .await?
            .filter(|stored| stored["metadata"]["uid"] == self.id)
        {
            self.access
                .call(
                    lease(self.access).delete_at(
                        stored["metadata"]["resourceVersion"].as_str().unwrap_or_default(),
                    ),
                )
                .await?;
        }
        let Some(VipAssignment { spec, .. }) = found else { return Ok(()) };
        let start = Instant::now();
        while start.elapsed() < OPERATOR_ANSWERS / 2
            && self.access.call(Kind::Assignment.named(spec.address.name()).get()).await?.is_some()
        {
            sleep(BETWEEN_LOOKS).await;
        }
        Ok(())
    }
}
