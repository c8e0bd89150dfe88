//! A lab's etcd and API servers.

use std::net::SocketAddr;

use serde_json::Value;

use super::api_server::{self, ADMIN_TOKEN, API_PORT, API_VIPS, ApiServer, CONTROL_PLANE, managed};
use super::{API_SERVER, Lab, Setup, api_connection, traffic};
use crate::lab::api::{Api, text};
use crate::lab::net::{self, API_HOST, LAN, MANAGEMENT, SWITCH};
use crate::lab::processes::Processes;
use crate::lab::sandbox::WORK;

/// A request of one of Holdfast's programs, from the API server's audit log.
#[derive(Debug)]
pub struct Request {
    pub program: String,
    pub verb: String,
    pub resource: String,
    pub code: i64,
}

impl Request {
    pub fn writes(&self) -> bool {
        !["get", "list", "watch"].contains(&self.verb.as_str())
    }
}

pub fn hosts(setup: &Setup) -> Vec<String> {
    if !setup.control_plane {
        return vec![API_HOST.into()];
    }
    CONTROL_PLANE.into_iter().take(setup.nodes.into()).map(String::from).collect()
}

/// Starts the lab's own etcd, and defines its API servers.
pub fn prepare(setup: &Setup, run: &Processes) {
    api_server::write_files();
    net::add_host(API_HOST);
    MANAGEMENT.plug(API_HOST);
    run.launch(API_HOST, "etcd", api_server::etcd(API_HOST));
    for host in hosts(setup) {
        let segment = if host == API_HOST || setup.bound { MANAGEMENT } else { LAN };
        let server = ApiServer {
            advertised: segment.ips(&host)[0],
            bound: setup.bound,
            anonymous: setup.anonymous,
        };
        let mut command = server.command(&host);
        command.args(setup.api_arguments);
        run.define(&host, API_SERVER, command);
    }
}

/// The administrator's access, by the management network.
pub fn connect(setup: &Setup) -> Api {
    let servers: Vec<_> = hosts(setup).iter().map(|host| managed(host)).collect();
    let mut api = Api::new(api_server::kubeconfig("admin", servers[0], ADMIN_TOKEN), servers);
    if let Some(namespace) = setup.namespace {
        api.cluster.namespace = namespace.into();
    }
    api
}

impl Lab {
    /// With API servers on the nodes, it names the control plane's address, as kubeadm's do.
    pub fn kubeconfig(&self, name: &str, token: &str) -> String {
        let server = if self.setup.control_plane {
            traffic::at(API_VIPS[0], API_PORT)
        } else {
            managed(API_HOST)
        };
        api_server::kubeconfig(name, server, token)
    }

    /// Asks `/readyz` on a new connection.
    pub fn is_ready_at(&self, from: &str, server: SocketAddr) -> bool {
        api_connection::is_ready(from, server)
    }

    pub fn is_api_ready(&self, host: &str) -> bool {
        self.is_ready_at(if host == API_HOST { SWITCH } else { host }, managed(host))
    }

    /// The lone API server is gone for good: its machine refuses new connections, and resets the
    /// old ones. A borrowed server cannot be killed, so an empty host with the same addresses takes
    /// its place on the switch.
    pub fn lose_api_server(&self) {
        let empty = format!("{API_HOST}-gone");
        net::add_host(&empty);
        MANAGEMENT.cut(API_HOST);
        MANAGEMENT.plug(&empty);
        assert!(!self.is_api_ready(API_HOST));
    }

    /// Copies etcd's files as a crash would leave them.
    pub fn back_up_etcd(&self) {
        self.run.freeze(API_HOST, "etcd");
        let folder = api_server::etcd_folder(API_HOST);
        net::shell(
            SWITCH,
            &format!("rm -rf {folder}-backup; cp -a --sparse=always {folder} {folder}-backup"),
        );
        self.run.thaw(API_HOST, "etcd");
    }

    /// Takes the cluster back to the backup, with every version as it was then.
    pub fn restore_etcd(&self) {
        for host in self.api_hosts() {
            self.run.kill(&host, API_SERVER);
        }
        self.run.kill(API_HOST, "etcd");
        let folder = api_server::etcd_folder(API_HOST);
        net::shell(SWITCH, &format!("rm -rf {folder}; mv {folder}-backup {folder}"));
        self.run.start(API_HOST, "etcd");
        self.start_api_servers();
    }

    /// The requests that Holdfast's programs have made since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        let mut requests = Vec::new();
        for host in self.api_hosts() {
            let path = format!("{WORK}/{}", api_server::audit_log(&host));
            let log = std::fs::read_to_string(&path).unwrap_or_default();
            std::fs::write(path, "").unwrap();
            let events = log.lines().filter_map(|line| {
                serde_json::from_str::<Value>(line.trim_start_matches('\0')).ok()
            });
            // A watch is logged when it starts and when it ends.
            requests.extend(
                events
                    .filter(|event| {
                        (event["verb"] == "watch") == (event["stage"] == "ResponseStarted")
                    })
                    .map(|event| Request {
                        program: text(&event["userAgent"]),
                        verb: text(&event["verb"]),
                        resource: text(&event["objectRef"]["resource"]),
                        code: event["responseStatus"]["code"].as_i64().unwrap_or_default(),
                    }),
            );
        }
        requests
    }
}
