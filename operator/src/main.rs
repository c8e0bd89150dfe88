#![allow(clippy::disallowed_methods, clippy::disallowed_types)]

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use holdfast_cluster::client::{Caller, Cluster};
use holdfast_cluster::program::{self, Logging};
use holdfast_crds::names::NAMESPACE;
use holdfast_operator::cache::request::Classes;
use holdfast_operator::{daemon, scaler};

/// Labels follow a failover only once the operator's watches have left an API server that died with
/// the holder.
const CALLER: Caller = Caller { name: "holdfast-operator", ping_every: Duration::from_millis(500) };

/// Gives addresses to Services, the control plane and egress, and chooses the nodes that hold them.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Serve LoadBalancer Services that name no loadBalancerClass
    #[arg(long, env = "HOLDFAST_CLASSLESS", default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    classless: bool,
    /// Another loadBalancerClass to serve beside holdfast.dev/vip, such as
    /// kube-vip.io/kube-vip-class
    #[arg(long, env = "HOLDFAST_EXTRA_CLASSES", value_delimiter = ',', value_name = "CLASS")]
    extra_class: Vec<String>,
    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, env = "HOLDFAST_LISTEN", default_value = "127.0.0.1:9642", value_parser = program::listen_address)]
    listen: SocketAddr,
    /// The namespace that Holdfast is installed in
    #[arg(long, env = "HOLDFAST_NAMESPACE", default_value = NAMESPACE)]
    namespace: String,
    /// Keep this Deployment at two replicas, or at one while only one node can run it
    #[arg(long, env = "HOLDFAST_SCALE", value_name = "DEPLOYMENT")]
    scale: Option<String>,
    #[command(flatten)]
    logging: Logging,
}

fn main() -> ExitCode {
    let Arguments { classless, extra_class, listen, namespace, scale, logging } =
        Arguments::parse();
    program::run(&logging, async {
        let cluster = Cluster::new(CALLER, namespace).await?;
        if let Some(deployment) = scale {
            tokio::spawn(scaler::run(cluster.clone(), deployment));
        }
        daemon::run(cluster, Classes { classless, others: extra_class }, listen).await
    })
}
