//! API servers that scenarios borrow in turn, because starting one takes more CPU than most
//! scenarios do.
//!
//! The suite's sandbox has the servers, each with its own etcd in its own network namespace, and
//! with Holdfast's manifests applied. A scenario's sandbox lies inside the suite's. The scenario
//! connects to a Unix socket, and gets a cable to a server that nobody else uses. When the socket
//! closes, the server's etcd is put back as it was.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sys::socket::{getsockopt, sockopt};

use super::api::Api;
use super::api_server::{self, ADMIN_TOKEN, ApiServer};
use super::etcd::Snapshot;
use super::net::{self, API_HOST, MANAGEMENT, SWITCH};
use super::processes::Processes;
use super::sandbox::{SUITE, WORK};
use super::{API_SERVER, api_connection, cni, tools, wait};

const SOCKET: &str = "api-servers.socket";
/// The content of etcd with Holdfast's manifests applied.
const INSTALLED: &str = "installed.json";
/// The server's end of the cable to a scenario.
const CABLE: &str = "cable";
const DEFINITIONS: &str = "/registry/apiextensions.k8s.io/customresourcedefinitions/";
/// Parts of the names of the kinds that configure the API server itself.
const CONFIGURATION: [&str; 3] = ["webhookconfigurations", "admissionpolic", "role"];

struct Server {
    host: String,
    run: Processes,
    fresh: Snapshot,
}

impl Server {
    fn start(number: usize) -> Self {
        let host = format!("{API_HOST}-{number}");
        net::add_host(&host);
        net::ip(
            &host,
            &format!("link add {} address {} type bridge", MANAGEMENT.link, MANAGEMENT.mac(&host)),
        );
        MANAGEMENT.configure(&host, MANAGEMENT.link);
        let address = api_server::managed(&host);
        let run = Processes::default();
        run.launch(&host, "etcd", api_server::etcd(&host));
        let installed = format!("{WORK}/{INSTALLED}");
        let is_installed = Snapshot::fill(&host, &installed);
        let server = ApiServer { advertised: address.ip(), bound: false, anonymous: true };
        run.launch(&host, API_SERVER, server.command(&host));
        wait::within(api_server::API_START, "the shared API server is ready", || {
            let own_slice =
                "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
            (api_connection::is_ready(&host, address)
                && api_connection::answers(&host, address, own_slice))
            .then_some(())
        });
        if !is_installed {
            net::on(&host, || {
                let api =
                    Api::new(api_server::kubeconfig(&host, address, ADMIN_TOKEN), vec![address]);
                api.install_manifests(tools::repository());
                cni::define_kinds(&api);
            });
        }
        let fresh = Snapshot::take(&host);
        if !is_installed {
            fresh.save(&installed);
        }
        Self { host, run, fresh }
    }

    /// Returns when the scenario has ended.
    fn lend(&self, mut scenario: UnixStream) -> io::Result<()> {
        let process = getsockopt(&scenario, sockopt::PeerCredentials)?.pid();
        let port = MANAGEMENT.port(API_HOST);
        let cable = format!(
            "link add {CABLE} master {} up type veth peer name {port} netns {process}",
            MANAGEMENT.link
        );
        net::ip(&self.host, &cable);
        tools::write(&api_server::audit_log(&self.host), "");
        writeln!(scenario, "{}", self.host)?;
        io::copy(&mut scenario, &mut io::sink()).map(drop)
    }

    /// Removes every trace of the last scenario. Returns whether the server can be lent again.
    fn reset(&mut self) -> bool {
        // The cable may have gone with the scenario's namespace already. The next scenario's hosts
        // have the same addresses.
        let own = MANAGEMENT.ips(&self.host)[0];
        let unplug = format!(
            "ip link delete {CABLE} || true; ip neigh flush all; ss --kill --tcp not dst {own} and not dst ::1"
        );
        net::try_shell(&self.host, &unplug);
        loop {
            let changed = self.fresh.changed_keys();
            // While a kind is not defined, the server's cache of its objects is gone too, and comes
            // back in its own time.
            let has_lost_a_kind =
                changed.iter().any(|key| key.starts_with(DEFINITIONS) && self.fresh.has(key));
            if has_lost_a_kind || !self.run.crashed().is_empty() {
                return false;
            }
            if changed.is_empty() {
                return true;
            }
            self.fresh.restore(&changed);
            for (plural, group) in
                changed.iter().filter_map(|key| key.strip_prefix(DEFINITIONS)?.split_once('.'))
            {
                wait::until(&format!("{plural}.{group} are not served any more"), || {
                    !api_connection::answers(
                        &self.host,
                        api_server::managed(&self.host),
                        &format!("/apis/{group}"),
                    )
                });
            }
            if changed.iter().any(|key| is_configuration(key)) {
                // The server takes these up through watches of its own, and nothing shows when.
                thread::sleep(wait::seconds(2));
            }
        }
    }

    fn stop(self) {
        for (host, program) in self.run.crashed() {
            self.run.print_log(&host, &program, 25);
        }
        for program in [API_SERVER, "etcd"] {
            self.run.kill(&self.host, program);
        }
        std::fs::remove_dir_all(api_server::etcd_folder(&self.host)).unwrap();
    }
}

/// A key is `/registry/RESOURCE/...` or `/registry/GROUP/RESOURCE/...`.
fn is_configuration(key: &str) -> bool {
    let mut parts = key.split('/').skip(2);
    let resource = parts.find(|part| !part.contains('.')).unwrap_or_default();
    CONFIGURATION.iter().any(|kind| resource.contains(kind))
}

/// Lends servers for as long as this sandbox lasts, and starts one whenever none is free. With
/// `ahead`, the first starts before this returns, so that all others can copy its installation.
pub fn serve(ahead: bool) {
    api_server::write_files();
    let listener = UnixListener::bind(format!("{WORK}/{SOCKET}")).unwrap();
    let free = Arc::new(Mutex::new(Vec::from_iter(ahead.then(|| Server::start(0)))));
    let started = Arc::new(AtomicUsize::new(1));
    thread::spawn(move || {
        for scenario in listener.incoming().flatten() {
            let free = free.clone();
            let started = started.clone();
            thread::spawn(move || {
                let waiting = free.lock().unwrap().pop();
                let mut server = waiting
                    .unwrap_or_else(|| Server::start(started.fetch_add(1, Ordering::Relaxed)));
                if server.lend(scenario).is_ok() && server.reset() {
                    free.lock().unwrap().push(server);
                } else {
                    server.stop();
                }
            });
        }
    });
}

/// Fills a lab's own etcd with the suite's installation. Returns false if there is none.
pub fn copy_installation() -> bool {
    Snapshot::fill(API_HOST, &format!("{SUITE}/{INSTALLED}"))
}

/// Connects this sandbox's management network to one of the suite's servers, as the host
/// [`API_HOST`], until the sandbox ends. Returns false if the scenario does not run in the suite.
pub fn borrow() -> bool {
    let Ok(suite) = UnixStream::connect(format!("{SUITE}/{SOCKET}")) else { return false };
    let mut host = String::new();
    BufReader::new(&suite).read_line(&mut host).unwrap();
    assert!(!host.is_empty(), "the suite could not start an API server: see its output");
    // Holdfast's programs write until the sandbox ends, so the socket must stay open until then.
    std::mem::forget(suite);
    net::ip(
        SWITCH,
        &format!("link set {} master {} up", MANAGEMENT.port(API_HOST), MANAGEMENT.bridge),
    );
    let link = |theirs: &str, ours: &str| {
        std::os::unix::fs::symlink(format!("{SUITE}/{theirs}"), format!("{WORK}/{ours}")).unwrap();
    };
    for file in ["ca.crt", "server.crt", "server.key", "client.crt", "client.key"] {
        link(file, file);
    }
    link(&api_server::audit_log(host.trim()), &api_server::audit_log(API_HOST));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keys_kind_and_not_its_name_says_whether_it_configures_the_server() {
        for (key, expected) in [
            ("/registry/validatingwebhookconfigurations/lab", true),
            ("/registry/validatingadmissionpolicybindings/holdfast-agent", true),
            ("/registry/clusterroles/holdfast-agent", true),
            ("/registry/holdfast.dev/vippools/role", false),
            ("/registry/services/specs/default/role", false),
            ("/registry/minions/n1", false),
        ] {
            assert_eq!(is_configuration(key), expected, "{key}");
        }
    }
}
