//! The health checks of this node's Cilium agent and service proxy. The agent asks the same
//! endpoints as those pods' own probes do.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use holdfast_cluster::clock::Clock;
use holdfast_cluster::program::listen_address;
use holdfast_cluster::time::{Time, next_beat};
use holdfast_crds::cilium::{CiliumAgent, CiliumMode};
use kube::client::Body;
use kube::{Client, Config};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::cilium::read_mode;
use crate::model::failures::FailureLog;
use crate::proxy_health::ProxyCheck;

const BETWEEN_CHECKS: Duration = Duration::from_secs(1);
/// Cilium is slow to answer while it compiles its datapath.
const CILIUM_DEADLINE: Duration = Duration::from_secs(5);
const PROXY_DEADLINE: Duration = Duration::from_millis(1500);
const KUBE_PROXY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10256);

/// Where the service proxy is checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyEndpoint {
    Auto,
    Off,
    At(SocketAddr),
}

impl FromStr for ProxyEndpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => listen_address(text)
                .map(Self::At)
                .map_err(|_| "write auto, off, or an IP address and a port".into()),
        }
    }
}

fn client(endpoint: SocketAddr) -> anyhow::Result<Client> {
    let mut config = Config::new(format!("http://{endpoint}").parse()?);
    // The image has no certificates to load, and none is needed.
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

async fn get(client: &Client, path: &str) -> anyhow::Result<http::StatusCode> {
    // Without the header Cilium fails the check during an API outage and for a while after it,
    // which must move nothing.
    let request =
        http::Request::get(path).header("require-k8s-connectivity", "false").body(Body::empty())?;
    let response = client.send(request).await?;
    let status = response.status();
    // Reading the body frees the connection for the next check.
    response.into_body().collect_bytes().await?;
    Ok(status)
}

/// One check after another.
pub struct Repeated<T> {
    results: BoxStream<'static, T>,
    due: Time,
}

impl<T> Repeated<T> {
    fn new(results: impl Stream<Item = T> + Send + 'static) -> Self {
        Self { results: results.boxed(), due: Time::ZERO }
    }

    /// Waits for a check's result, or returns nothing if none is due. This may be cancelled. The
    /// wait has no timer, because the agent wakes on every whole second anyway, and at rest waking
    /// is the main cost.
    pub async fn next(&mut self, clock: &Clock) -> Option<T> {
        if clock.now() < self.due {
            return None;
        }
        let result = self.results.next().await;
        self.due = next_beat(clock.now(), BETWEEN_CHECKS);
        result
    }
}

/// Where Cilium's agent is asked.
pub struct CiliumEndpoints {
    pub health: SocketAddr,
    pub socket: PathBuf,
}

pub fn cilium(
    endpoints: CiliumEndpoints,
) -> anyhow::Result<Repeated<(CiliumAgent, Option<CiliumMode>)>> {
    let checker = CiliumChecker {
        client: client(endpoints.health)?,
        socket: endpoints.socket,
        mode: None,
        failures: FailureLog::default(),
    };
    Ok(Repeated::new(stream::unfold(checker, async |mut checker| {
        Some((checker.check().await, checker))
    })))
}

struct CiliumChecker {
    client: Client,
    socket: PathBuf,
    /// Cilium changes its mode only by restarting, so the mode is read once after each stop.
    mode: Option<CiliumMode>,
    failures: FailureLog,
}

impl CiliumChecker {
    async fn check(&mut self) -> (CiliumAgent, Option<CiliumMode>) {
        let answer = timeout(CILIUM_DEADLINE, get(&self.client, "/healthz")).await;
        if !matches!(answer, Ok(Ok(status)) if status.is_success()) {
            self.mode = None;
            return (CiliumAgent::Stopped, None);
        }
        if self.mode.is_none() {
            let read = timeout(CILIUM_DEADLINE, read_mode(&self.socket)).await;
            self.mode = self.failures.note(
                "cannot read Cilium's mode from its socket: set the chart's agent.ciliumRunPath",
                read.unwrap_or_else(|late| Err(late.into())),
            );
        }
        (CiliumAgent::Running, self.mode)
    }
}

pub fn service_proxy(endpoint: ProxyEndpoint) -> anyhow::Result<Repeated<ProxyCheck>> {
    let client = match endpoint {
        ProxyEndpoint::Off => return Ok(Repeated::new(stream::pending())),
        ProxyEndpoint::Auto => client(KUBE_PROXY)?,
        ProxyEndpoint::At(address) => client(address)?,
    };
    let checker =
        ProxyChecker { client, is_named: endpoint != ProxyEndpoint::Auto, cluster_ip_works: false };
    Ok(Repeated::new(stream::unfold(checker, async |mut checker| {
        Some((checker.check().await, checker))
    })))
}

struct ProxyChecker {
    client: Client,
    is_named: bool,
    cluster_ip_works: bool,
}

impl ProxyChecker {
    async fn check(&mut self) -> ProxyCheck {
        // kube-proxy's /healthz also fails on a node that an autoscaler is about to remove, where
        // it still forwards.
        let ask = async {
            match get(&self.client, "/livez").await? {
                http::StatusCode::NOT_FOUND => get(&self.client, "/healthz").await,
                status => Ok(status),
            }
        };
        match timeout(PROXY_DEADLINE, ask).await {
            Ok(Ok(status)) if status.is_success() => ProxyCheck::Passed,
            Ok(Err(_)) if !self.is_named => ProxyCheck::NoEndpoint(self.try_cluster_ip().await),
            _ => ProxyCheck::Failed,
        }
    }

    /// Connects to the Service `kubernetes`, until that has worked once. Later failures would be
    /// the API servers'.
    async fn try_cluster_ip(&mut self) -> Option<bool> {
        let variable = |name| std::env::var(name).ok();
        let ip = variable("KUBERNETES_PORT_443_TCP_ADDR")?;
        let port = variable("KUBERNETES_PORT_443_TCP_PORT")?;
        if !self.cluster_ip_works {
            let connect = TcpStream::connect(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?));
            self.cluster_ip_works = matches!(timeout(PROXY_DEADLINE, connect).await, Ok(Ok(_)));
        }
        Some(self.cluster_ip_works)
    }
}
