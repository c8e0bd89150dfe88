//! Runs the checks of API servers that `health` defines.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use holdfast_cluster::API_NAME;
use kube::client::Body;
use kube::{Client, Config};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::health::{Check, Judge, NO_CONNECTION, Outcome, Verdict};

/// How to reach any API server, and what to say when it refuses the credentials.
#[derive(Clone)]
pub struct Access {
    pub config: Arc<Config>,
    pub when_refused: &'static str,
}

type Change = (SocketAddr, Check, Verdict);

pub struct Checks {
    access: Access,
    /// Dropping a server's tasks ends them.
    servers: BTreeMap<SocketAddr, JoinSet<()>>,
    sender: mpsc::Sender<Change>,
    changes: mpsc::Receiver<Change>,
}

impl Checks {
    pub fn new(access: Access) -> Self {
        let (sender, changes) = mpsc::channel(64);
        Self { access, servers: BTreeMap::new(), sender, changes }
    }

    /// Checks exactly these servers from now on.
    pub fn keep(&mut self, servers: &[SocketAddr]) {
        self.servers.retain(|server, _| servers.contains(server));
        for &server in servers {
            let start = |check| run(self.access.clone(), server, check, self.sender.clone());
            self.servers
                .entry(server)
                .or_insert_with(|| Check::ALL.into_iter().map(start).collect());
        }
    }

    /// Completes when a verdict has changed.
    pub async fn next(&mut self) -> Option<Change> {
        self.changes.recv().await
    }
}

async fn run(access: Access, server: SocketAddr, check: Check, changes: mpsc::Sender<Change>) {
    let epoch = Instant::now();
    let mut judge = Judge::new(check, access.when_refused);
    let mut client = None;
    loop {
        let started = epoch.elapsed();
        let outcome =
            timeout(check.deadline(), ask(&access, server, check.path(), &mut client)).await;
        let outcome = outcome.unwrap_or(Err("it does not answer"));
        if !matches!(outcome, Ok(200 | 500)) {
            // A new client has a new connection, and reads the credentials again.
            client = None;
        }
        if let Some(verdict) = judge.record(outcome, started, epoch.elapsed())
            && changes.send((server, check, verdict)).await.is_err()
        {
            return;
        }
        sleep(check.pause_after(outcome)).await;
    }
}

async fn ask(
    access: &Access,
    server: SocketAddr,
    path: &str,
    client: &mut Option<Client>,
) -> Outcome {
    let client = match client {
        Some(client) => client,
        None => {
            let mut config = Config::clone(&access.config);
            config.cluster_url =
                format!("https://{server}").parse().map_err(|_| "its address is not valid")?;
            config.tls_server_name = Some(API_NAME.into());
            config.proxy_url = None;
            config.default_retry = false;
            client.insert(
                Client::try_from(config)
                    .map_err(|_| "the CA or the client certificate cannot be read")?,
            )
        }
    };
    let request =
        http::Request::get(path).body(Body::empty()).map_err(|_| "its address is not valid")?;
    match client.send(request).await {
        Ok(response) => {
            let status = response.status().as_u16();
            // Reading the body frees the connection for the next check.
            let _ = response.into_body().collect_bytes().await;
            Ok(status)
        }
        Err(error) if format!("{error:?}").contains("Certificate") => {
            Err("its certificate is not from the given CA")
        }
        Err(_) => Err(NO_CONNECTION),
    }
}
