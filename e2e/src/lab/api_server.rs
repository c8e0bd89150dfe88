//! The files and command lines of etcd and kube-apiserver.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use holdfast_cluster::API_NAME;
use serde_json::json;

use crate::lab::net::{API_HOST, MANAGEMENT, SWITCH};
use crate::lab::pki;
use crate::lab::sandbox::WORK;
use crate::lab::tools::{self, write};

/// An API server needs seconds of CPU to start, which on a starved machine takes longer than a wait
/// for Holdfast may.
pub const API_START: Duration = Duration::from_secs(180);
pub const API_PORT: u16 = 6443;
pub const ETCD_PORT: u16 = 2379;
/// The control plane's addresses, which the API servers' certificate has.
pub const API_VIPS: [&str; 2] = ["192.0.2.40", "2001:db8::40"];
/// The nodes that have an API server in a lab with `control_plane`.
pub const CONTROL_PLANE: [&str; 3] = ["n1", "n2", "n3"];
pub const PROXY_TOKEN: &str = "proxy-token";
pub const ADMIN_TOKEN: &str = "admin-token";

/// The host's API server on the management network.
pub fn managed(host: &str) -> SocketAddr {
    SocketAddr::new(MANAGEMENT.ips(host)[0], API_PORT)
}

pub fn kubeconfig(name: &str, server: SocketAddr, token: &str) -> String {
    let cluster = json!({"server": format!("https://{server}"), "certificate-authority": format!("{WORK}/ca.crt")});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "user", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
        "current-context": "lab",
    });
    write(&format!("{name}.kubeconfig"), config.to_string())
}

/// Writes the certificates, the tokens and the audit policy. The webhook on the switch uses the
/// servers' certificate too.
pub fn write_files() {
    let mut names: Vec<String> = API_VIPS.into_iter().chain([API_NAME]).map(String::from).collect();
    for host in CONTROL_PLANE.into_iter().chain([API_HOST, SWITCH]) {
        names.push(MANAGEMENT.ips(host)[0].to_string());
    }
    pki::create(names);
    write(
        "tokens.csv",
        format!("{ADMIN_TOKEN},admin,1,system:masters\n{PROXY_TOKEN},system:kube-proxy,2\n"),
    );
    let rule = json!({"level": "Metadata", "userGroups": ["system:serviceaccounts"]});
    let audit = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]});
    write("audit.json", audit.to_string());
}

pub fn etcd_folder(host: &str) -> String {
    format!("{WORK}/{host}-etcd")
}

pub fn audit_log(host: &str) -> String {
    format!("{host}-audit.log")
}

pub fn etcd_address() -> SocketAddr {
    SocketAddr::new(MANAGEMENT.ips(API_HOST)[0], ETCD_PORT)
}

pub fn etcd(host: &str) -> Command {
    let url = format!("http://{}", etcd_address());
    let mut command = tools::command("etcd");
    command.args([
        "--data-dir",
        &etcd_folder(host),
        "--listen-client-urls",
        &url,
        "--advertise-client-urls",
        &url,
    ]);
    command
}

pub struct ApiServer {
    pub advertised: IpAddr,
    /// Whether the server listens only on the advertised address.
    pub bound: bool,
    pub anonymous: bool,
}

impl ApiServer {
    pub fn command(&self, host: &str) -> Command {
        let Self { advertised, anonymous, .. } = self;
        let bound = if self.bound { advertised.to_string() } else { "::".into() };
        // No controller manager runs, so nothing would take the taint off a new Node.
        let arguments = format!(
            "--etcd-servers=http://{} --advertise-address={advertised} --bind-address={bound} --secure-port={API_PORT}
             --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt
             --service-account-key-file=server.crt --service-account-signing-key-file=server.key
             --service-account-issuer=https://{API_NAME} --token-auth-file=tokens.csv --authorization-mode=RBAC
             --anonymous-auth={anonymous} --service-cluster-ip-range=10.96.0.0/16,fd00:96::/112
             --disable-admission-plugins=TaintNodesByCondition --shutdown-watch-termination-grace-period=1s
             --audit-policy-file=audit.json --audit-log-path={} --audit-log-maxsize=2000",
            etcd_address(),
            audit_log(host),
        );
        let mut command = tools::command(super::API_SERVER);
        command.current_dir(WORK).args(arguments.split_whitespace());
        command
    }
}
