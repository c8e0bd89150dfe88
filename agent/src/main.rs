#![allow(clippy::disallowed_methods, clippy::disallowed_types)]

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use holdfast_agent::linux::local_checks::{CiliumEndpoints, ProxyEndpoint};
use holdfast_agent::static_pod::{self, Distribution, manifest};
use holdfast_agent::{clean, daemon};
use holdfast_cluster::program::{self, Logging};
use holdfast_crds::names::NAMESPACE;

/// Holds and announces the virtual IPs that are assigned to this node.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The name of this machine's Node. The host name is never used
    #[arg(long, env = "NODE_NAME")]
    node_name: Option<String>,
    /// The namespace that Holdfast is installed in
    #[arg(long, env = "HOLDFAST_NAMESPACE", default_value = NAMESPACE)]
    namespace: String,
    /// Where the last plan is kept. The agent and the static pod must share it
    #[arg(long, env = "HOLDFAST_STATE_DIR", default_value = "/var/lib/holdfast", global = true)]
    state_dir: PathBuf,
    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, env = "HOLDFAST_LISTEN", default_value = "127.0.0.1:9641", value_parser = program::listen_address)]
    listen: SocketAddr,
    /// Where Cilium's agent serves /healthz. It is asked only on a node that has Cilium
    #[arg(long, env = "HOLDFAST_CILIUM_HEALTH", default_value = "127.0.0.1:9879", value_parser = program::listen_address)]
    cilium_health: SocketAddr,
    /// The socket of Cilium's agent, from which its mode is read
    #[arg(long, env = "HOLDFAST_CILIUM_SOCKET", default_value = "/var/run/cilium/cilium.sock")]
    cilium_socket: PathBuf,
    /// Where the service proxy serves /livez or /healthz: auto for kube-proxy and Cilium, off, or
    /// IP:PORT
    #[arg(long, env = "HOLDFAST_PROXY_HEALTH", default_value = "auto")]
    proxy_health: ProxyEndpoint,
    /// The TCP port on which other agents send connections. It is open only while a pool has
    /// connections.replicate
    #[arg(long, env = "HOLDFAST_REPLICATION_PORT", default_value_t = 9643, value_parser = clap::value_parser!(u16).range(1..))]
    replication_port: u16,
    #[command(flatten)]
    logging: Logging,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the control plane's address with no API, as a static pod
    Bootstrap(static_pod::Options),
    /// Print the static pod that runs `bootstrap`
    Manifest {
        /// The kind of cluster, which decides the credentials, the open ports and the form of the
        /// output
        #[arg(long, value_enum, default_value = "kubeadm")]
        distribution: Distribution,
        /// The image to run
        #[arg(long, default_value = manifest::IMAGE)]
        image: String,
        #[command(flatten)]
        options: static_pod::Options,
    },
    /// Remove Holdfast's addresses, routes, links and nftables tables from this machine. Stop its
    /// agent first
    Clean,
}

fn main() -> ExitCode {
    let Arguments {
        node_name,
        namespace,
        state_dir,
        listen,
        cilium_health,
        cilium_socket,
        proxy_health,
        replication_port,
        logging,
        command,
    } = Arguments::parse();
    program::run(&logging, async {
        match command {
            Some(Command::Bootstrap(options)) => static_pod::run(options, state_dir).await,
            Some(Command::Manifest { options, distribution, image }) => Ok(std::io::stdout()
                .write_all(
                    manifest::render(options, distribution, &image, &state_dir)?.as_bytes(),
                )?),
            Some(Command::Clean) => clean::run().await,
            None => {
                let node = node_name
                    .filter(|name| !name.is_empty())
                    .context("give the Node's name in --node-name or NODE_NAME")?;
                let valid = node.len() <= 253
                    && node
                        .bytes()
                        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
                anyhow::ensure!(
                    valid,
                    "--node-name {node:?} cannot be a Node's name: use the one that `kubectl get nodes` shows"
                );
                daemon::run(
                    node,
                    namespace,
                    state_dir,
                    listen,
                    CiliumEndpoints { health: cilium_health, socket: cilium_socket },
                    proxy_health,
                    replication_port,
                )
                .await
            }
        }
    })
}
