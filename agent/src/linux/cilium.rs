//! Asks this node's Cilium agent for its mode.

use std::path::Path;

use anyhow::Context;
use holdfast_cluster::cilium::reported_mode;
use holdfast_crds::cilium::CiliumMode;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use kube::client::Body;
use serde_json::Value;
use tokio::net::UnixStream;

async fn get(socket: &Path, path: &str) -> anyhow::Result<Value> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    // This task ends when the sender is dropped.
    tokio::spawn(connection);
    let request = http::Request::get(path).header("host", "localhost").body(Body::empty())?;
    let body = sender.send_request(request).await?.into_body().collect().await?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

pub async fn read_mode(socket: &Path) -> anyhow::Result<CiliumMode> {
    let status = get(socket, "/v1/healthz").await?;
    let config = get(socket, "/v1/config").await?;
    reported_mode(&status, &config).context("its status does not name its routing")
}
