//! Keeps the operator's own Deployment at the number that [`replicas`] decides. Every replica does
//! so, and they agree.

use std::time::Duration;

use holdfast_cluster::client::Cluster;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams, Patch, PatchParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::replicas::{self, MOST};

/// A lone replica gets company soon after a second node has joined. Shrinking to one node is rare.
const WHILE_ALONE: Duration = Duration::from_secs(10);
/// The Deployment's status changes just as a replica starts, so the first write often conflicts.
const AFTER_FAILURE: Duration = Duration::from_millis(250);
const OTHERWISE: Duration = Duration::from_secs(60);
const DEADLINE: Duration = Duration::from_secs(30);
/// A cluster with more nodes than this is taken to have room for every replica.
const MOST_NODES_READ: u32 = 20;

pub async fn run(cluster: Cluster, deployment: String) {
    let mut retry = AFTER_FAILURE;
    loop {
        let pause = match timeout(DEADLINE, scale(&cluster, &deployment)).await {
            Ok(Ok(pause)) => {
                retry = AFTER_FAILURE;
                pause
            }
            Ok(Err(error)) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403) =>
            {
                tracing::warn!(%error, "cannot scale the operator: apply Holdfast's RBAC again");
                OTHERWISE
            }
            // An outage of the API is logged elsewhere.
            _ => {
                let next = (retry * 2).min(WHILE_ALONE);
                std::mem::replace(&mut retry, next)
            }
        };
        sleep(pause).await;
    }
}

/// Returns the pause before the next look.
async fn scale(
    Cluster { client, namespace, .. }: &Cluster,
    name: &str,
) -> anyhow::Result<Duration> {
    let deployments = Api::<Deployment>::namespaced(client.clone(), namespace);
    let deployment = deployments.get(name).await?;
    let page = Api::<Node>::all(client.clone())
        .list(&ListParams::default().limit(MOST_NODES_READ))
        .await?;
    let is_large = page.metadata.continue_.is_some_and(|token| !token.is_empty());
    let Some(wanted) = replicas::wanted(&deployment, &page.items)
        .map(|wanted| if is_large { MOST } else { wanted })
    else {
        return Ok(OTHERWISE);
    };
    if deployment.spec.and_then(|spec| spec.replicas) != Some(wanted as i32) {
        let version = deployment.metadata.resource_version;
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": version}, "spec": {"replicas": wanted}}),
        );
        deployments.patch_scale(name, &PatchParams::default(), &patch).await?;
        tracing::info!(replicas = wanted, "scaled the operator to the nodes that can run it");
    }
    Ok(if wanted < MOST { WHILE_ALONE } else { OTHERWISE })
}
