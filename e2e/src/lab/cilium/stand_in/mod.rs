//! A stand-in for Cilium's agent, which runs on each node as `holdfast-lab cilium-stand-in`. The
//! stand-in has every behaviour of Cilium 1.20 that is known to matter to a floating address:
//!
//! | Behaviour | Where |
//! |---|---|
//! | It writes its CiliumNode at start, and when the Node differs from its own last view. It never repairs it | [`node_sync`] |
//! | That write replaces all labels and annotations, and has only the annotations of `cilium.io` | [`node_sync`] |
//! | It exits after ten conflicting writes in a row | [`node_sync`] |
//! | The gateway is the first matching CiliumNode by name, dead or alive. With none, traffic is dropped | [`datapath`] |
//! | It looks for `egressIP` on every link, and only when a policy or a CiliumNode changes | [`datapath`] |
//! | With no `egressIP`, it takes the first address of `interface` or of the default route's link | [`datapath`] |
//! | It acts on the first such change at once, and then at most once in each trigger interval | [`run`] |
//! | Other pods leave with a link's public address, else the node's IP, else the lowest | [`addresses`] |
//! | An address on `lo` gets node ports ahead of nftables, and changing one reloads the datapath | [`addresses`] |
//! | It marks pods' packets, its host firewall drops unknown EtherTypes, and its rules outlive it | [`datapath`] |
//! | It notices a dead connection to the API only after 30 s of silence | [`run`] |
//! | Its definition refuses an IPv6 `egressIP` | [`define`] |

mod addresses;
mod datapath;
mod node_sync;

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::Kind;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv6Ifaddr};
use serde_json::json;

use self::datapath::Datapath;
use super::{CILIUM, Cni, Settings};
use crate::lab::Lab;
use crate::lab::api::Api;
use crate::lab::net::{self, LAN};
use crate::lab::{tools, wait};

const RELOADED: &str = "reloaded the datapath";
/// The default of client-go, which Cilium keeps.
const PING_EVERY: Duration = wait::seconds(30);

#[derive(clap::Args)]
pub struct Options {
    node: String,
    kubeconfig: String,
    server: SocketAddr,
    trigger_millis: u64,
    #[arg(long)]
    host_firewall: bool,
}

pub(super) struct StandIn;

/// The names, the required fields and the address format of Cilium's definitions.
pub fn define(api: &Api) {
    let gateway = json!({
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"egressIP": {"type": "string", "format": "ipv4"}},
    });
    let policy = json!({"required": ["selectors", "destinationCIDRs", "egressGateway"], "properties": {"egressGateway": gateway}});
    for (kind, spec) in [(Kind::CiliumNode, json!({})), (Kind::CiliumPolicy, policy)] {
        let (version, kind, plural) = kind.names();
        api.define(version, kind, plural, "Cluster", spec);
    }
}

/// The node's own IPv4 address in its pods' subnet, on the link `cilium_host`.
fn router_ip(node: &str) -> String {
    format!("10.245.{}.1", net::number(node))
}

impl Cni for StandIn {
    fn install(&self, lab: &Lab, settings: Settings) {
        define(&lab.api);
        for node in &lab.nodes {
            for link in ["all", LAN.link] {
                net::sysctl(node, &format!("ipv4/conf/{link}/send_redirects"), "0");
            }
            let mut commands =
                String::from("link add cilium_host arp off type veth peer name cilium_net\n");
            commands +=
                &format!("addr add {} dev cilium_host\nlink set cilium_host up\n", router_ip(node));
            for other in lab.nodes.iter().filter(|other| *other != node) {
                for (subnet, via) in super::pod_subnets(other).iter().zip(LAN.ips(other)) {
                    commands += &format!("route add {subnet} via {via}\n");
                }
            }
            net::ip(node, &commands);
            let mut agent = tools::command("holdfast-lab");
            agent.args([
                "cilium-stand-in",
                node,
                &super::kubeconfig(lab, settings),
                &super::api_server(lab, settings).to_string(),
            ]);
            agent
                .arg(settings.trigger.as_millis().to_string())
                .args(settings.host_firewall.then_some("--host-firewall"));
            lab.run.define(node, CILIUM, agent);
        }
    }

    fn start_agent(&self, lab: &Lab, node: &str) {
        lab.run.start(node, CILIUM);
    }

    fn wire_pod(&self, _: &Lab, node: &str, pod: &str) -> [IpAddr; 2] {
        let number = net::number(node);
        let router = router_ip(node);
        let place = if pod == super::selected_pod(node) { 2 } else { 3 };
        let v4 = format!("10.245.{number}.{place}");
        let v6 = format!("fd00:245:{number}::{place}");
        let link = format!("lxc{place}");
        net::ip(
            node,
            &format!("link add {link} type veth peer name eth0 netns {pod}\nlink set {link} up"),
        );
        net::ip(
            pod,
            &format!("link set eth0 up\naddr add {v4} dev eth0\naddr add {v6} dev eth0 nodad"),
        );
        net::ip(
            pod,
            &format!(
                "route add default via {router} dev eth0 onlink\nroute add ::/0 via fe80::1 dev eth0"
            ),
        );
        net::ip(
            node,
            &format!(
                "addr add fe80::1/64 dev {link}\nroute add {v4} dev {link}\nroute add {v6} dev {link}"
            ),
        );
        [v4, v6].map(|ip| ip.parse().unwrap())
    }

    fn datapath(&self, lab: &Lab, node: &str) -> String {
        format!("{} reloads", lab.run.log(node, CILIUM).matches(RELOADED).count())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Event {
    /// A policy or a CiliumNode has changed.
    Gateways,
    Services,
    Addresses,
}

/// Sends `event` on every change to objects of a kind.
fn forward<T: Clone + Send + 'static>(
    api: &Api,
    kind: Kind,
    scope: Scope,
    events: &Sender<T>,
    event: T,
) {
    let events = events.clone();
    api.follow(api.cluster.watch::<Plain>(kind, scope), move |_| {
        events.send(event.clone()).unwrap()
    });
}

fn serve_health() {
    let listener = TcpListener::bind("127.0.0.1:9879").unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            // A client that has given up needs no answer.
            if stream.read(&mut [0; 1024]).is_ok() {
                let _ = stream.write_all(
                    b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                );
            }
        }
    });
}

/// Runs the stand-in until it is killed.
pub fn run(options: Options) {
    crate::lab::sandbox::require_descendant();
    let api = Api::pinging(options.kubeconfig, vec![options.server], PING_EVERY);
    node_sync::start(api.another(), options.node.clone());
    let (sender, events) = mpsc::channel();
    forward(&api, Kind::CiliumNode, Scope::default(), &sender, Event::Gateways);
    forward(&api, Kind::CiliumPolicy, Scope::default(), &sender, Event::Gateways);
    forward(&api, Kind::Service, Scope::default(), &sender, Event::Services);
    let (connection, _, messages) = api
        .runtime
        .block_on(async { rtnetlink::new_multicast_connection(&[Ipv4Ifaddr, Ipv6Ifaddr]) })
        .unwrap();
    api.runtime.spawn(connection);
    api.follow(messages.boxed(), move |_| sender.send(Event::Addresses).unwrap());

    let mut datapath = Datapath::new(&options.node, options.host_firewall);
    datapath.read_addresses();
    serve_health();
    let trigger = Duration::from_millis(options.trigger_millis);
    let mut next_reconcile = Instant::now();
    let mut pending = Vec::new();
    loop {
        let patience = if pending.is_empty() { wait::seconds(3600) } else { wait::millis(10) };
        match events.recv_timeout(patience) {
            Ok(event) => pending.extend([event].into_iter().chain(events.try_iter())),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let mut done = vec![Event::Addresses];
        if pending.contains(&Event::Addresses) && datapath.read_addresses() {
            println!("{RELOADED}");
        }
        if pending.contains(&Event::Services) && datapath.read_services(&api).is_some() {
            done.push(Event::Services);
        }
        if pending.contains(&Event::Gateways) && next_reconcile <= Instant::now() {
            next_reconcile = Instant::now() + trigger;
            done.extend(datapath.read_gateways(&api).map(|()| Event::Gateways));
        }
        pending.retain(|event| !done.contains(event));
        datapath.apply();
    }
}
