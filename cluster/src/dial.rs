//! One HTTP/2 connection to whichever API server answers.
//!
//! The configured server may be a VIP that only Holdfast can bring up, so the API servers' own
//! addresses come first. Requests and watches share the connection, and its pings find a dead watch
//! in seconds.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::{Body, ConfigExt};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// The one name that every API server's certificate has.
pub const API_NAME: &str = "kubernetes.default.svc";
const HANDSHAKE: Duration = Duration::from_secs(2);
/// The head start that each candidate has on the next.
const STAGGER: Duration = Duration::from_millis(150);
/// How long sent data may go unacknowledged. A live kernel acknowledges however busy the server is,
/// so this can be short.
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED: Duration = Duration::from_millis(900);
/// A frozen server acknowledges a ping and never answers it.
const PING_TIMEOUT: Duration = Duration::from_secs(4);
/// For this long after dialling has failed, requests get the same error without dialling again.
const FAILURE_HOLDS: Duration = Duration::from_millis(100);
/// A connection is kept for at least this long, because changing servers does not help when all are
/// slow.
const KEEP_AT_LEAST: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq)]
struct Candidate {
    host: String,
    port: u16,
    name: ServerName<'static>,
}

struct Connection {
    sender: SendRequest<Body>,
    to: Candidate,
    socket: socket2::Socket,
    since: Instant,
}

impl Connection {
    fn is_to(&self, server: SocketAddr) -> bool {
        self.socket.peer_addr().is_ok_and(|peer| peer.as_socket() == Some(server))
    }
}

/// Whether this machine has the address. Its own API server comes first, because the death of
/// another node then never interrupts a program that has to report it.
fn is_own(ip: IpAddr) -> bool {
    // The kernel sends to its own address from that same address.
    let any =
        if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source = UdpSocket::bind(SocketAddr::new(any, 0))
        .and_then(|socket| socket.connect((ip, 1)).and_then(|()| socket.local_addr()));
    source.is_ok_and(|source| source.ip() == ip)
}

#[derive(Default)]
struct State {
    learned: Vec<SocketAddr>,
    current: Option<Connection>,
    failed: Option<(Instant, String)>,
}

pub struct Dialer {
    tls: TlsConnector,
    configured: Candidate,
    ping_every: Duration,
    state: Mutex<State>,
    dialling: tokio::sync::Mutex<()>,
}

impl Dialer {
    pub fn new(config: &kube::Config, ping_every: Duration) -> anyhow::Result<Self> {
        let url = &config.cluster_url;
        ensure!(
            url.scheme_str() == Some("https"),
            "the API server's URL {url} must start with https://"
        );
        let host = url
            .host()
            .with_context(|| format!("the API server's URL {url} has no host"))?
            .trim_matches(['[', ']']);
        let name =
            ServerName::try_from(config.tls_server_name.as_deref().unwrap_or(host).to_owned())?;
        let mut tls = config.rustls_client_config()?;
        tls.alpn_protocols = vec![b"h2".into()];
        Ok(Self {
            tls: Arc::new(tls).into(),
            configured: Candidate { host: host.into(), port: url.port_u16().unwrap_or(443), name },
            ping_every,
            state: Mutex::default(),
            dialling: tokio::sync::Mutex::default(),
        })
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A program changes to its own node's API server when it first hears of that one.
    pub fn learn(&self, servers: Vec<SocketAddr>) {
        let mut state = self.state();
        let is_new_and_own =
            |server: &SocketAddr| !state.learned.contains(server) && is_own(server.ip());
        if let Some(current) = &state.current
            && servers.iter().any(is_new_and_own)
            && !servers.iter().any(|server| current.is_to(*server) && is_own(server.ip()))
        {
            tracing::info!("reconnecting, to use this node's own API server");
            let _ = current.socket.shutdown(std::net::Shutdown::Both);
        }
        state.learned = servers;
    }

    /// Leaves a server that is reachable and does not work, as when it is cut off from etcd.
    pub fn distrust(&self) {
        let state = self.state();
        if let Some(current) = &state.current
            && state.learned.len() > 1
            && current.since.elapsed() > KEEP_AT_LEAST
        {
            // This also ends the watches, which would otherwise stay silent for ever.
            let _ = current.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    pub async fn send(
        &self,
        request: http::Request<Body>,
    ) -> anyhow::Result<http::Response<Incoming>> {
        Ok(self.sender().await?.send_request(request).await?)
    }

    async fn sender(&self) -> anyhow::Result<SendRequest<Body>> {
        let _turn = self.dialling.lock().await;
        let candidates = {
            let state = self.state();
            match (&state.current, &state.failed) {
                (Some(current), _) if !current.sender.is_closed() => {
                    return Ok(current.sender.clone());
                }
                (_, Some((at, why))) if at.elapsed() < FAILURE_HOLDS => {
                    return Err(anyhow!("{why}"));
                }
                _ => self.candidates(&state),
            }
        };
        let connection = self.race(candidates).await.inspect_err(|error| {
            self.state().failed = Some((Instant::now(), format!("{error:#}")))
        })?;
        tracing::debug!(
            server = connection.to.host,
            port = connection.to.port,
            "connected to the API"
        );
        Ok(self.state().current.insert(connection).sender.clone())
    }

    fn candidates(&self, state: &State) -> Vec<Candidate> {
        let own = |server: &SocketAddr| {
            Some(Candidate {
                host: server.ip().to_string(),
                port: server.port(),
                name: API_NAME.try_into().ok()?,
            })
        };
        let mut servers = state.learned.clone();
        fastrand::shuffle(&mut servers);
        servers.sort_by_cached_key(|server| !is_own(server.ip()));
        let mut candidates: Vec<_> = servers.iter().filter_map(own).collect();
        candidates.push(self.configured.clone());
        // A control-plane node that has learned nothing yet still has its own server. The cluster's
        // CA vouches for whatever answers there, before any credential is sent.
        let port = if self.configured.port == 443 { 6443 } else { self.configured.port };
        candidates.extend(
            [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
                .iter()
                .filter_map(own),
        );
        if let Some(lost) = &state.current {
            let local = |candidate: &Candidate| {
                candidate.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
            };
            candidates.sort_by_key(|candidate| (*candidate == lost.to, local(candidate)));
        }
        candidates
    }

    async fn race(&self, candidates: Vec<Candidate>) -> anyhow::Result<Connection> {
        let mut waiting = candidates.into_iter();
        let mut attempts = FuturesUnordered::new();
        let mut error = anyhow!("no API server answers");
        loop {
            attempts.extend(waiting.next().map(|to| async {
                let stream = timeout(HANDSHAKE, self.handshake(&to))
                    .await
                    .unwrap_or_else(|_| Err(anyhow!("timed out")));
                (to, stream)
            }));
            match timeout(STAGGER, attempts.next()).await {
                Ok(Some((to, Ok(stream)))) => {
                    return speak_http2(to, stream, self.ping_every).await;
                }
                Ok(Some((to, Err(cause)))) if to == self.configured => {
                    error = cause
                        .context(format!("no API server answers; {} port {}", to.host, to.port));
                }
                Ok(None) => return Err(error),
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }

    async fn handshake(&self, to: &Candidate) -> anyhow::Result<TlsStream<TcpStream>> {
        let tcp = TcpStream::connect((to.host.as_str(), to.port)).await?;
        tcp.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&tcp).set_tcp_user_timeout(Some(UNACKNOWLEDGED))?;
        let stream = self.tls.connect(to.name.clone(), tcp).await?;
        ensure!(
            stream.get_ref().1.alpn_protocol() == Some(b"h2"),
            "it does not speak HTTP/2: name the API server itself, not a proxy"
        );
        Ok(stream)
    }
}

async fn speak_http2(
    to: Candidate,
    stream: TlsStream<TcpStream>,
    ping_every: Duration,
) -> anyhow::Result<Connection> {
    let socket = socket2::SockRef::from(stream.get_ref().0).try_clone()?;
    let (sender, connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(ping_every)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(stream))
        .await?;
    // When this task ends, the sender reports itself closed and the next request dials again.
    tokio::spawn(connection);
    Ok(Connection { sender, to, socket, since: Instant::now() })
}
