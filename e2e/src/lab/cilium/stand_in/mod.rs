//! A stand-in for Cilium's agent, which runs on each node as `holdfast-lab cilium-stand-in`. The
//! stand-in has every behaviour of Cilium 1.20 that is known to matter to a floating address:
//!
//! | Behaviour | Where |
//! |---|---|
//! | It writes its CiliumNode at start, and when the Node differs from its own last view. It never repairs it | [`node_sync`] |
//! | That write replaces all labels and annotations, and has only the annotations of `cilium.io` | [`node_sync`] |
//! | It starts each write from its watch's copy, and exits after ten conflicts in a row or any other failure | [`node_sync`] |
//! | After a failure, each of its watches waits for a random time that doubles up to a minute | [`informer`] |
//! | Its socket reports its mode, and it follows policies only with the egress gateway on | [`status`], [`run`] |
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
pub mod informer;
mod node_sync;
mod status;

use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use futures::StreamExt;
use holdfast_cluster::call::Kind;
use kube::config::{KubeConfigOptions, Kubeconfig};
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv6Ifaddr};
use serde_json::json;

use self::datapath::Datapath;
use self::informer::Informer;
use super::{CILIUM, Cni, Mode, Settings};
use crate::lab::Lab;
use crate::lab::api::Api;
use crate::lab::net::{self, LAN};
use crate::lab::{tools, wait};

const RELOADED: &str = "reloaded the datapath";
/// client-go pings a connection that has been idle for this long.
const PING_EVERY: Duration = wait::seconds(30);

#[derive(clap::Args)]
pub struct Options {
    node: String,
    kubeconfig: String,
    mode: Mode,
    trigger_millis: u64,
    #[arg(long)]
    host_firewall: bool,
    #[arg(long)]
    dsr: bool,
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
        super::publish_config(lab, &status::config(settings));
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
                settings.mode.to_possible_value().unwrap().get_name(),
            ]);
            agent
                .arg(settings.trigger.as_millis().to_string())
                .args(settings.host_firewall.then_some("--host-firewall"))
                .args(settings.dsr.then_some("--dsr"));
            lab.run.define(node, CILIUM, agent);
        }
    }

    fn start_agent(&self, lab: &Lab, node: &str) {
        lab.run.start(node, CILIUM);
    }

    fn wire_pod(&self, _: &Lab, node: &str, pod: &str) -> [IpAddr; 2] {
        let number = net::number(node);
        let router = router_ip(node);
        let place = [super::selected_pod(node), super::other_pod(node)]
            .iter()
            .position(|known| known == pod)
            .unwrap_or(2)
            + 2;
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

async fn connect(kubeconfig: &str) -> kube::Client {
    let file = Kubeconfig::read_from(kubeconfig).unwrap();
    let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    let mut config = config.unwrap();
    config.read_timeout = Some(PING_EVERY);
    config.connect_timeout = Some(PING_EVERY);
    config.default_retry = false;
    config.try_into().unwrap()
}

/// Runs the stand-in until it is killed.
pub fn run(options: Options) {
    crate::lab::sandbox::require_descendant();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let client = runtime.block_on(connect(&options.kubeconfig));
    let _inside = runtime.enter();
    let (sender, events) = mpsc::channel();
    let watch = |kind, event| Informer::start(&client, &options.node, kind, &sender, event);
    let gateways = [Kind::CiliumPolicy, Kind::CiliumNode].map(|kind| watch(kind, Event::Gateways));
    let pods = watch(Kind::Pod, Event::Gateways);
    let services = watch(Kind::Service, Event::Services);
    node_sync::start(&client, &options.node, gateways[1].clone());
    let (connection, _, messages) =
        rtnetlink::new_multicast_connection(&[Ipv4Ifaddr, Ipv6Ifaddr]).unwrap();
    runtime.spawn(connection);
    runtime.spawn(messages.for_each(move |_| {
        sender.send(Event::Addresses).unwrap();
        std::future::ready(())
    }));

    let mut datapath = Datapath::new(&options.node, options.host_firewall);
    datapath.read_addresses();
    status::serve(&options);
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
        let mut done = vec![Event::Addresses, Event::Services];
        if pending.contains(&Event::Addresses) && datapath.read_addresses() {
            println!("{RELOADED}");
        }
        if pending.contains(&Event::Services) && options.mode.replaces_kube_proxy() {
            datapath.set_services(&services.all().unwrap_or_default());
        }
        if pending.contains(&Event::Gateways)
            && next_reconcile <= Instant::now()
            && let [Some(policies), Some(nodes), Some(pods)] =
                [&gateways[0], &gateways[1], &pods].map(Informer::all)
        {
            next_reconcile = Instant::now() + trigger;
            let followed = if options.mode.has_gateway() { &policies[..] } else { &[] };
            datapath.set_gateways(followed, &nodes, &pods);
            done.push(Event::Gateways);
        }
        pending.retain(|event| !done.contains(event));
        datapath.apply();
    }
}
