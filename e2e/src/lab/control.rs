//! etcd and the API servers.

use std::net::SocketAddr;

use holdfast_cluster::API_NAME;
use serde_json::{Value, json};

use super::{API_SERVER, Lab, Setup};
use crate::lab::api::{Api, text};
use crate::lab::net::{self, LAN, MANAGEMENT, SWITCH};
use crate::lab::processes::Processes;
use crate::lab::sandbox::WORK;
use crate::lab::tools::{self, write};
use crate::lab::{pki, traffic};

pub const API_PORT: u16 = 6443;
/// The control plane's addresses, which the API servers' certificate has.
pub const API_VIPS: [&str; 2] = ["192.0.2.40", "2001:db8::40"];
pub const PROXY_TOKEN: &str = "proxy-token";
const ADMIN_TOKEN: &str = "admin-token";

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
    if setup.control_plane { ["n1", "n2", "n3"].map(String::from).into() } else { vec![SWITCH.into()] }
}

fn managed(host: &str) -> SocketAddr {
    SocketAddr::new(MANAGEMENT.ips(host)[0], API_PORT)
}

fn kubeconfig(name: &str, server: SocketAddr, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": format!("https://{server}"), "certificate-authority": format!("{WORK}/ca.crt")}}],
        "users": [{"name": "user", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
        "current-context": "lab",
    });
    write(&format!("{name}.kubeconfig"), config.to_string())
}

/// Starts etcd, and defines the API servers.
pub fn prepare(setup: &Setup, run: &Processes) -> Api {
    let hosts = hosts(setup);
    let own = hosts.iter().map(|host| MANAGEMENT.ips(host)[0].to_string());
    pki::create(own.chain(API_VIPS.into_iter().chain([API_NAME]).map(String::from)).collect());
    write("tokens.csv", format!("{ADMIN_TOKEN},admin,1,system:masters\n{PROXY_TOKEN},system:kube-proxy,2\n"));
    let rule = json!({"level": "Metadata", "userGroups": ["system:serviceaccounts"]});
    let audit =
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]});
    write("audit.json", audit.to_string());

    let etcd = format!("http://{}:2379", MANAGEMENT.ips(SWITCH)[0]);
    let mut command = tools::command("etcd");
    command.args([
        "--data-dir",
        &format!("{WORK}/etcd"),
        "--listen-client-urls",
        &etcd,
        "--advertise-client-urls",
        &etcd,
    ]);
    run.launch(SWITCH, "etcd", command);
    for host in &hosts {
        let advertised = if host == SWITCH || setup.bound { MANAGEMENT } else { LAN }.ips(host)[0];
        let bound = if setup.bound { advertised.to_string() } else { "::".into() };
        let arguments = format!(
            "--etcd-servers={etcd} --advertise-address={advertised} --bind-address={bound} --secure-port={API_PORT}
             --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt
             --service-account-key-file=server.crt --service-account-signing-key-file=server.key
             --service-account-issuer=https://{API_NAME} --token-auth-file=tokens.csv --authorization-mode=RBAC
             --anonymous-auth={} --service-cluster-ip-range=10.96.0.0/16,fd00:96::/112
             --disable-admission-plugins=TaintNodesByCondition --shutdown-watch-termination-grace-period=1s
             --audit-policy-file=audit.json --audit-log-path={host}-audit.log --audit-log-maxsize=2000",
            setup.anonymous
        );
        let mut command = tools::command(API_SERVER);
        command.current_dir(WORK).args(arguments.split_whitespace());
        run.define(host, API_SERVER, command);
    }
    let mut api = Api::new(
        kubeconfig("admin", managed(&hosts[0]), ADMIN_TOKEN),
        hosts.iter().map(|host| managed(host)).collect(),
    );
    if let Some(namespace) = setup.namespace {
        api.cluster.namespace = namespace.into();
    }
    api
}

impl Lab {
    /// With API servers on the nodes, it names the control plane's address, as kubeadm's do.
    pub fn kubeconfig(&self, name: &str, token: &str) -> String {
        let server = if self.setup.control_plane { traffic::at(API_VIPS[0], API_PORT) } else { managed(SWITCH) };
        kubeconfig(name, server, token)
    }

    /// Asks `/readyz` on a new connection.
    pub fn is_ready_at(&self, from: &str, server: SocketAddr) -> bool {
        let curl = format!(
            "curl --fail --silent --max-time 2 --cacert {WORK}/ca.crt --oauth2-bearer {ADMIN_TOKEN} \
             --connect-to '::{server}' https://{API_NAME}/readyz"
        );
        net::try_shell(from, &curl).code == Some(0)
    }

    pub fn is_api_ready(&self, host: &str) -> bool {
        self.is_ready_at(host, managed(host))
    }

    /// Copies etcd's files as a crash would leave them.
    pub fn back_up_etcd(&self) {
        self.run.freeze(SWITCH, "etcd");
        net::shell(SWITCH, &format!("rm -rf {WORK}/etcd-backup; cp -a --sparse=always {WORK}/etcd {WORK}/etcd-backup"));
        self.run.thaw(SWITCH, "etcd");
    }

    /// Takes the cluster back to the backup, with every version as it was then.
    pub fn restore_etcd(&self) {
        for host in self.api_hosts() {
            self.run.kill(&host, API_SERVER);
        }
        self.run.kill(SWITCH, "etcd");
        net::shell(SWITCH, &format!("rm -rf {WORK}/etcd; mv {WORK}/etcd-backup {WORK}/etcd"));
        self.run.start(SWITCH, "etcd");
        self.start_api_servers();
    }

    /// The requests that Holdfast's programs have made since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        let mut requests = Vec::new();
        for host in self.api_hosts() {
            let path = format!("{WORK}/{host}-audit.log");
            let log = std::fs::read_to_string(&path).unwrap_or_default();
            std::fs::write(path, "").unwrap();
            let events =
                log.lines().filter_map(|line| serde_json::from_str::<Value>(line.trim_start_matches('\0')).ok());
            // A watch is logged when it starts and when it ends.
            requests.extend(
                events.filter(|event| (event["verb"] == "watch") == (event["stage"] == "ResponseStarted")).map(
                    |event| Request {
                        program: text(&event["userAgent"]),
                        verb: text(&event["verb"]),
                        resource: text(&event["objectRef"]["resource"]),
                        code: event["responseStatus"]["code"].as_i64().unwrap_or_default(),
                    },
                ),
            );
        }
        requests
    }
}
