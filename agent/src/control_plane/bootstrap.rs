//! The static pod: it serves the control plane's address before there is an API to ask.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_cluster::program::stop_signal;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_crds::timing::Failover;
use holdfast_crds::{Address, Port, Protocol};

use super::handover::{LOOK_EVERY, Lock, NODE};
use super::local_server;
use super::readiness::{Access, Checks};
use crate::bgp::{Peer, Speaker};
use crate::firewall::{AGENT_TABLE, BOOTSTRAP_TABLE, Balancer, Door, Layout};
use crate::host::Host;
use crate::ownership::{Ownership, Plan, Standing};

/// The static pod's session would replace a restarting agent's, and with it the routes of every Service.
const AGENT_RESTART: Duration = Duration::from_secs(10);
/// A session that began with one of two addresses would withdraw the other.
const HAND_BACK: Duration = Duration::from_secs(2);

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The control plane's address. Give it twice for IPv4 and IPv6
    #[arg(long, required = true, value_delimiter = ',')]
    pub address: Vec<Address>,
    /// The port of this node's API server
    #[arg(long, default_value_t = 6443, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// The link to announce on [default: the one whose subnet contains the address]
    #[arg(long)]
    pub interface: Option<String>,
    /// The cluster's CA, to verify this node's API server [default: not verified]
    #[arg(long, value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// A client certificate, where /readyz refuses anonymous requests
    #[arg(long, value_name = "FILE", requires = "client_key")]
    pub client_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    pub client_key: Option<PathBuf>,
    /// Another TCP port to let through the address, such as 9345 for RKE2
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    pub extra_port: Vec<u16>,
    /// Let every port through the address
    #[arg(long, conflicts_with = "extra_port")]
    pub no_filter: bool,
    #[command(flatten)]
    pub bgp: super::routers::Options,
}

impl Options {
    pub fn check(&self) -> anyhow::Result<()> {
        for (place, address) in self.address.iter().enumerate() {
            ensure!(
                address.is_usable(),
                "--address {address} is loopback, multicast, link-local or unspecified: give an address of the nodes' network"
            );
            let twin = self.address[..place].iter().find(|other| other.family() == address.family());
            ensure!(
                twin.is_none(),
                "--address {address} is a second {} address: give one per family",
                address.family()
            );
        }
        self.bgp.check()
    }

    fn access(&self) -> anyhow::Result<Access> {
        let mut config = kube::Config::new("https://localhost".parse()?);
        let path = |file: &Option<PathBuf>| file.as_ref().map(|file| file.display().to_string());
        for file in [&self.ca, &self.client_cert, &self.client_key].into_iter().flatten() {
            File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        // The server is on this machine's loopback, and is sent no secret.
        (config.accept_invalid_certs, config.root_cert_file) = (self.ca.is_none(), self.ca.clone());
        // The image has no certificates of its own to fall back on.
        config.root_cert = self.ca.is_none().then(Vec::new);
        (config.auth_info.client_certificate, config.auth_info.client_key) =
            (path(&self.client_cert), path(&self.client_key));
        let when_refused = match self.client_cert {
            None => "anonymous requests are refused, so give --client-cert and --client-key",
            Some(_) => "the certificate in --client-cert is not accepted, so give one that the cluster's CA signed",
        };
        Ok(Access { config: Arc::new(config), when_refused })
    }
}

struct StaticPod<'a> {
    options: &'a Options,
    state_dir: &'a Path,
    host: Host,
    ownership: Ownership,
    present: BTreeMap<Address, File>,
    acting: BTreeMap<Address, File>,
    speaker: Speaker,
    speaking: Option<File>,
    peers: Vec<Peer>,
    /// Until when an agent that has gone may only be restarting.
    awaits_agent: Time,
    /// Until when the agent may still be handing back the other address.
    awaits_rest: Time,
}

pub async fn run(options: Options, state_dir: PathBuf) -> anyhow::Result<()> {
    options.check()?;
    crate::state::create_dir(&state_dir)?;
    let (mut checks, stop) = (Checks::new(options.access()?), stop_signal()?);
    checks.keep(&options.address.iter().map(|address| local_server(*address, options.port)).collect::<Vec<_>>());
    let (host, ownership) = (Host::open(BOOTSTRAP_TABLE).await?, Ownership::new(Safeguards::ALL, fastrand::u64(..)));
    let mut pod = StaticPod {
        speaker: Speaker::new(host.clock),
        speaking: None,
        peers: options.bgp.peers()?,
        awaits_agent: Time::ZERO,
        awaits_rest: Time::ZERO,
        options: &options,
        state_dir: &state_dir,
        host,
        ownership,
        present: BTreeMap::new(),
        acting: BTreeMap::new(),
    };
    pod.host.host_addresses.extend(&options.address);
    pod.ownership.set_network(pod.host.kernel.network.clone());
    let mut look = Time::ZERO;
    tokio::pin!(stop);
    loop {
        if look <= pod.host.clock.now() {
            pod.take_turns().await?;
            look = pod.host.clock.now() + LOOK_EVERY;
        }
        for address in pod.acting.keys() {
            let holding = matches!(pod.ownership.standing(*address), Standing::Holding { .. });
            if let Some(fit) = checks.is_fit(local_server(*address, options.port), holding) {
                pod.ownership.at(pod.host.clock.now()).set_fit(*address, fit);
            }
        }
        pod.work().await;
        pod.speaker.work(&mut pod.ownership, &pod.host.kernel.network.links)?;
        tokio::select! {
            () = &mut stop => break,
            () = pod.speaker.changed() => {}
            () = checks.changed() => {}
            result = pod.host.wait(pod.ownership.deadline().unwrap_or(look).min(look)) => result?,
        }
    }
    pod.speaker.stop().await;
    Ok(())
}

impl StaticPod<'_> {
    /// Idles while the DaemonSet's agent has an address in its plan, and resumes when it does not.
    async fn take_turns(&mut self) -> anyhow::Result<()> {
        let (now, state_dir) = (self.host.clock.now(), self.state_dir);
        let is_agents = |address: &Address| Lock::Agent.is_held(state_dir, *address);
        // The sessions go with the addresses, so with BGP the agent gets all or none.
        let all = self.options.address.iter().all(is_agents);
        if all {
            self.awaits_agent = now + AGENT_RESTART;
        } else if Lock::Informed.is_held(state_dir, NODE) {
            self.awaits_agent = now;
        }
        let mut balancers = Vec::new();
        for &address in &self.options.address {
            if !self.present.contains_key(&address) {
                self.present.extend(Lock::Pod.take(self.state_dir, address)?.map(|lock| (address, lock)));
            }
            let agent = if self.peers.is_empty() { is_agents(&address) } else { now < self.awaits_agent };
            if agent && self.acting.remove(&address).is_some() {
                self.ownership.forget(address);
                self.host.kernel.disown(address);
                self.host.journal.hand_over(address);
                tracing::info!(%address, "the DaemonSet's agent serves the address now");
            } else if !agent
                && !self.acting.contains_key(&address)
                && let Some(lock) = Lock::Acting.take(self.state_dir, address)?
            {
                tracing::info!(%address, "serving the address whenever this node's API server is ready and no other node has it");
                self.acting.insert(address, lock);
                self.host.refresh(&mut self.ownership).await;
                self.ownership.at(self.host.clock.now()).set_network(self.host.kernel.network.clone());
                self.host.offer(address, &mut self.ownership);
                let plan = Plan::bootstrap(address, self.options.interface.clone(), Failover::default());
                self.ownership.set_plan(if self.peers.is_empty() {
                    plan
                } else {
                    Plan { bgp: Some(Box::default()), ..plan }
                });
            }
            // An agent that is restarting has left its own filter, which may know of more ports.
            let left = self.acting.contains_key(&address) && self.host.firewall.has_guard(AGENT_TABLE, address);
            let filters = self.acting.contains_key(&address) && !self.options.no_filter && !left;
            // Nobody checks the backends that it left, so new connections stay on this node.
            let front = SocketAddr::new(address.0, self.options.port);
            balancers.extend(left.then(|| Balancer { front, backends: vec![front] }));
            let ports = self
                .options
                .extra_port
                .iter()
                .chain([&self.options.port])
                .map(|&port| Port { port, protocol: Protocol::Tcp });
            self.host
                .firewall
                .set_door(address, filters.then(|| Door { ports: Some(ports.collect()), ..Door::default() }));
        }
        self.host.firewall.set_layout(Layout { balancers, gateways: Vec::new() });
        if self.acting.is_empty() && self.speaking.is_some() {
            self.speaker.stop().await;
            self.speaking = None;
        } else if self.acting.is_empty() {
            self.awaits_rest = now + HAND_BACK;
        } else if !self.peers.is_empty()
            && self.speaking.is_none()
            && (self.acting.len() == self.options.address.len() || self.awaits_rest <= now)
        {
            self.speaking = Lock::Speaker.take(state_dir, NODE)?;
            self.speaker.set_peers(self.peers.clone());
        }
        self.host.only = Some(self.acting.keys().copied().collect());
        Ok(())
    }

    async fn work(&mut self) {
        let Self { host, ownership, .. } = self;
        if host.maintain(ownership).await {
            ownership.at(host.clock.now()).set_network(host.kernel.network.clone());
        }
        loop {
            let heard = host.listen(ownership);
            while let Some(action) = ownership.poll() {
                host.act(action, ownership).await;
            }
            if !ownership.is_due(heard) || !ownership.at(host.clock.now()).tick(heard) {
                return;
            }
        }
    }
}
