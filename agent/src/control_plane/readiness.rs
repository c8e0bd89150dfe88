//! Whether an API server is ready.
//!
//! A quick check leaves etcd out and reacts within two seconds. A patient one includes it, because a healthy
//! server may take two seconds over etcd, and a slow etcd is no reason to prefer one server to another.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::API_NAME;
use kube::client::Body;
use kube::{Client, Config};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

const QUICK: Check = Check {
    path: "/readyz?exclude=etcd&exclude=etcd-readiness",
    pause: millis(300),
    deadline: millis(1400),
    patience: millis(250),
};
const PATIENT: Check = Check { path: "/readyz", pause: millis(1000), deadline: millis(5000), patience: millis(6000) };
/// A starting server refuses everyone for a moment.
const LASTING_REFUSAL: Duration = Duration::from_secs(10);

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

struct Check {
    path: &'static str,
    pause: Duration,
    deadline: Duration,
    /// How long it must have been failing before a ready server counts as unready.
    patience: Duration,
}

/// Ready, or why not.
pub type Health = Result<(), String>;

/// How to reach any API server, and what to say when it refuses the credentials.
#[derive(Clone)]
pub struct Access {
    pub config: Arc<Config>,
    pub when_refused: &'static str,
}

struct Server {
    tasks: [AbortHandle; 2],
    verdicts: [Option<Health>; 2],
    /// The last check failed, though perhaps not for long enough to count.
    wavering: [bool; 2],
}

impl Drop for Server {
    fn drop(&mut self) {
        self.tasks.iter().for_each(AbortHandle::abort);
    }
}

type Verdict = (SocketAddr, usize, Option<Health>, bool);

pub struct Checks {
    access: Access,
    servers: BTreeMap<SocketAddr, Server>,
    sender: mpsc::Sender<Verdict>,
    verdicts: mpsc::Receiver<Verdict>,
}

impl Checks {
    pub fn new(access: Access) -> Self {
        let (sender, verdicts) = mpsc::channel(64);
        Self { access, servers: BTreeMap::new(), sender, verdicts }
    }

    /// Checks exactly these servers from now on.
    pub fn keep(&mut self, servers: &[SocketAddr]) {
        self.servers.retain(|server, _| servers.contains(server));
        for &server in servers {
            let start = |(place, check)| {
                tokio::spawn(run(self.access.clone(), server, place, check, self.sender.clone())).abort_handle()
            };
            self.servers.entry(server).or_insert_with(|| Server {
                tasks: [(0, QUICK), (1, PATIENT)].map(start),
                verdicts: [None, None],
                wavering: [false; 2],
            });
        }
    }

    /// Absent until the server has been checked.
    pub fn health(&self, server: SocketAddr) -> Option<Health> {
        match &self.servers.get(&server)?.verdicts {
            [Some(Err(why)), _] | [_, Some(Err(why))] => Some(Err(why.clone())),
            [Some(Ok(())), Some(Ok(()))] => Some(Ok(())),
            _ => None,
        }
    }

    /// A holder gets the benefit of the doubt and a candidate does not, so that the address stays put when every
    /// server fails at once.
    pub fn is_fit(&self, server: SocketAddr, holding: bool) -> Option<bool> {
        Some(self.health(server)?.is_ok() && (holding || self.servers[&server].wavering == [false; 2]))
    }

    /// Completes when a verdict has changed.
    pub async fn changed(&mut self) {
        let Some((address, place, health, wavering)) = self.verdicts.recv().await else { return };
        let before = self.health(address);
        if let Some(server) = self.servers.get_mut(&address) {
            (server.verdicts[place], server.wavering[place]) = (health, wavering);
        }
        match self.health(address) {
            after if after == before => {}
            Some(Ok(())) => tracing::info!(server = %address, "the API server is ready"),
            Some(Err(why)) => tracing::warn!(server = %address, "waiting for the API server: {why}"),
            None => {}
        }
    }
}

async fn run(access: Access, server: SocketAddr, place: usize, check: Check, verdicts: mpsc::Sender<Verdict>) {
    let (mut client, mut told, mut failing_since) = (None, None::<Health>, None);
    let (mut refused_since, mut wavering) = (None, false);
    loop {
        let started = Instant::now();
        let status = timeout(check.deadline, ask(&access, server, check.path, &mut client))
            .await
            .unwrap_or(Err("it does not answer"));
        let failing = match status {
            Ok(200) => {
                failing_since = None;
                Duration::ZERO
            }
            _ => failing_since.get_or_insert(started).elapsed(),
        };
        refused_since = matches!(status, Ok(401 | 403)).then(|| refused_since.unwrap_or(started));
        // A deadline that passed while this process was paused says nothing about the server.
        let was_paused = started.elapsed() > check.deadline + millis(300);
        let was_ready = told == Some(Ok(()));
        let health = match status {
            Ok(200) => Some(Ok(())),
            // These say nothing about health.
            Ok(code @ (401 | 403)) => (!was_ready
                && refused_since.is_some_and(|since| since.elapsed() > LASTING_REFUSAL))
            .then(|| Err(format!("/readyz answers {code}: {}", access.when_refused))),
            _ if was_paused || (was_ready && failing < check.patience) => None,
            Ok(code) => Some(Err(format!("/readyz answers {code}"))),
            Err(why) => Some(Err(why.into())),
        };
        if !matches!(status, Ok(200 | 500)) {
            // A new client has a new connection, and reads the credentials again.
            client = None;
        }
        let news = (health.or(told.clone()), status != Ok(200) && !was_paused);
        if news != (told.clone(), wavering) {
            (told, wavering) = news;
            if verdicts.send((server, place, told.clone(), wavering)).await.is_err() {
                return;
            }
        }
        sleep(if status == Ok(200) { check.pause } else { QUICK.pause }).await;
    }
}

async fn ask(
    access: &Access,
    server: SocketAddr,
    path: &str,
    client: &mut Option<Client>,
) -> Result<u16, &'static str> {
    let client = match client {
        Some(client) => client,
        None => {
            let mut config = Config::clone(&access.config);
            config.cluster_url = format!("https://{server}").parse().map_err(|_| "its address is not valid")?;
            (config.tls_server_name, config.proxy_url, config.default_retry) = (Some(API_NAME.into()), None, false);
            client.insert(Client::try_from(config).map_err(|_| "the CA or the client certificate cannot be read")?)
        }
    };
    let request = http::Request::get(path).body(Body::empty()).map_err(|_| "its address is not valid")?;
    match client.send(request).await {
        Ok(response) => {
            let status = response.status().as_u16();
            // Reading the body frees the connection for the next check.
            let _ = response.into_body().collect_bytes().await;
            Ok(status)
        }
        Err(error) if format!("{error:?}").contains("Certificate") => Err("its certificate is not from the given CA"),
        Err(_) => Err("it accepts no connection"),
    }
}
