//! Whether this node's Cilium agent runs, by the health check that its own pod's probes use.

use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use holdfast_crds::report::CiliumAgent;
use kube::client::Body;
use kube::{Client, Config};
use tokio::time::{sleep, timeout};

const BETWEEN_CHECKS: Duration = Duration::from_secs(1);
/// Cilium is slow to answer while it compiles its datapath.
const DEADLINE: Duration = Duration::from_secs(5);

/// The result of one check after another. Nothing is checked while the stream is not polled.
pub fn health(endpoint: SocketAddr) -> anyhow::Result<BoxStream<'static, CiliumAgent>> {
    let mut config = Config::new(format!("http://{endpoint}").parse()?);
    // The image has no certificates to load, and none is needed.
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    let client = Client::try_from(config)?;
    let checks = stream::unfold(Duration::ZERO, move |pause| {
        let client = client.clone();
        async move {
            sleep(pause).await;
            let healthy = matches!(timeout(DEADLINE, check(&client)).await, Ok(Ok(true)));
            Some((if healthy { CiliumAgent::Running } else { CiliumAgent::Stopped }, BETWEEN_CHECKS))
        }
    });
    Ok(checks.boxed())
}

async fn check(client: &Client) -> anyhow::Result<bool> {
    // Without the header Cilium fails the check during an API outage and for a while after it, which must move nothing.
    let request = http::Request::get("/healthz").header("require-k8s-connectivity", "false").body(Body::empty())?;
    Ok(client.send(request).await?.status().is_success())
}
