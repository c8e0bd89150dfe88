//! kube-vip's static pod and DaemonSet.

use holdfast_crds::address::dns_name;
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::pool::{ControlPlane, Mode, RoutingTable};
use holdfast_crds::{Address, VipPoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::classes::{self, Scope, Served};
use super::fields::Fields;
use super::kube_vip_services::{Announcer, Announcers, add_peers};
use super::kube_vip_settings::{FLAGS, UNNECESSARY};
use super::manifests::Manifests;
use super::notes::{Fate, Notes};
use super::selectors::{one_or_list, requirements};
use super::source::Source;
use super::workload::{self, Workload};
use super::{announce, kube_vip_peers};

pub const DEFAULT_CLASS: &str = "kube-vip.io/kube-vip-class";
const RKE2_SUPERVISOR: i32 = 9345;

pub fn is_container(container: &Value) -> bool {
    // A mirror may have renamed the image.
    let image = workload::image(container);
    (image.contains("kubevip") && !image.contains("cloudprovider"))
        || workload::variables(container).any(|name| ["cp_enable", "svc_enable"].contains(&name))
}

/// RKE2's own pods, the paths that kube-vip mounts and the objects that hold its manifest have its
/// name.
fn is_rke2(sources: &[Source]) -> bool {
    sources.iter().any(|source| {
        let is_workload = source.is("", "Pod") || source.is("apps", "DaemonSet");
        source.kind().starts_with("RKE2")
            || (is_workload && source.object.to_string().contains("rke2"))
    })
}

/// Returns the installations that serve Services. The `unread` releases are taken to.
pub fn convert<'a>(
    sources: &'a [Source],
    unread: &'a [Source],
    notes: &'a Notes,
    served: &mut Served<'a>,
    manifests: &mut Manifests,
) -> Announcers<'a> {
    let is_rke2 = is_rke2(sources);
    let mut announcers = Vec::new();
    let mut unknown = Vec::from_iter(unread);
    for workload in Workload::all(sources, "kube-vip", is_container, notes) {
        let source = workload.source;
        let mut serves_services = false;
        let converted = manifests.attempt(source, notes, |manifests| {
            let mut env = workload.settings(sources, &FLAGS, notes);
            let switch = env.peek("svc_enable");
            serves_services = !switch.is_null() && switch != "false" && switch != false;
            let nodes = workload.nodes(notes)?;
            convert_one(&workload, &mut env, nodes, is_rke2, manifests)
        });
        if converted.is_none() && serves_services {
            unknown.push(source);
        }
        announcers.extend(converted.flatten());
    }
    for source in unknown {
        let why = "how it announces Services is not known, so their pools have mode: None unless another kube-vip serves them";
        notes.add(Fate::ToDo, source, why);
        let scope = Scope { class: None, classless: true };
        announcers.push(Announcer { source, scope, namespace: None, way: announce::unannounced() });
    }
    for announcer in &announcers {
        served.add(announcer.source, announcer.scope.clone());
    }
    Announcers::new(announcers, notes)
}

fn convert_one<'a>(
    workload: &Workload<'a>,
    env: &mut Fields,
    nodes: Vec<LabelSelector>,
    is_rke2: bool,
    manifests: &mut Manifests,
) -> anyhow::Result<Option<Announcer<'a>>> {
    for (keys, why) in UNNECESSARY {
        env.dismiss_all(keys, Fate::Unnecessary, why);
    }
    for key in env.keys() {
        if env.peek(&key).is_object() {
            let why = "its value is not in the input: pass its ConfigMap or Secret too, or write the value";
            env.dismiss(&key, Fate::Unsupported, why);
        }
    }
    let arp = env.is_on("vip_arp")?;
    let bgp = env.is_on("bgp_enable")?;
    if arp && bgp {
        env.note("vip_arp", Fate::Changed, "a pool has one mode, and BGP was chosen");
    }
    let routing_table = routing_table(env, arp || bgp)?;
    let mode = bgp.then_some(Mode::Bgp).or(routing_table.map(|_| Mode::RoutingTable));
    let mut base = VipPoolSpec {
        mode,
        routing_table: routing_table.filter(|table| *table != RoutingTable::default()),
        ..VipPoolSpec::default()
    };
    if mode.is_some() {
        let links = ["vip_interface", "vip_servicesinterface"];
        env.dismiss_all(&links, Fate::Unnecessary, "only layer 2 announces on a link");
    }
    base.interface = env.link_in("vip_interface")?;
    let idle = "the feature that it belongs to is switched off";
    if bgp {
        let peers = kube_vip_peers::convert(env, &nodes, &workload.own_node(), manifests)?;
        base.bgp = Some(Advertisement { peers, ..Advertisement::default() });
    } else {
        env.dismiss_prefixed(&["bgp_", "mpbgp_"], Fate::Unnecessary, idle);
    }
    // The command `start` is from before kube-vip served Services, and needs no switch.
    if env.is_on("cp_enable")? || workload.has_argument("start") {
        control_plane(env, base.clone(), is_rke2, manifests)?;
        let mut keys = nodes.iter().flat_map(requirements).map(|requirement| requirement.key);
        if keys.any(|key| !key.starts_with("node-role.kubernetes.io/")) {
            let why = "any node with an API server may hold the control plane's address, whatever labels this kube-vip asks for";
            env.note("cp_enable", Fate::Changed, why);
        }
    }
    let mut announcer = None;
    if env.is_on("svc_enable")? {
        (base.node_selector, base.node_selectors) = one_or_list(nodes);
        announcer = Some(services(workload.source, env, base)?);
    }
    let of_features = ["lb_", "svc_", "vip_servicesinterface", "port", "address", "vip_address"];
    env.dismiss_prefixed(&of_features, Fate::Unnecessary, idle);
    Ok(announcer)
}

fn services<'a>(
    source: &'a Source,
    env: &mut Fields,
    mut way: VipPoolSpec,
) -> anyhow::Result<Announcer<'a>> {
    if way.mode.is_none() {
        way.interface = env.link_in("vip_servicesinterface")?.or(way.interface);
        way.upnp = (env.is_on("enable_upnp")? | env.is_on("enableUPNP")?).then_some(true);
    }
    env.note(
        "svc_enable",
        Fate::Changed,
        "a Service can ask only for an address that a pool lists: add the ranges that your users choose from",
    );
    if source.is("", "Pod") && way.node_selector.is_none() && way.node_selectors.is_empty() {
        let why = "any node may hold a Service's address, and not only those with this pod: a pool's nodeSelector limits them";
        env.note("svc_enable", Fate::Changed, why);
    }
    let is_strict = env.switch("lb_class_legacy_handling")? == Some(false);
    let classless = !env.is_on("lb_class_only")? && !is_strict;
    let named = env.text("lb_class_name")?;
    let class = named.clone().unwrap_or(DEFAULT_CLASS.into());
    if named.is_some() || !classless {
        env.note("lb_class_name", Fate::ToDo, classes::ask_for(&class));
    }
    let namespace = env.text("svc_namespace")?;
    Ok(Announcer { source, scope: Scope { class: Some(class), classless }, namespace, way })
}

fn routing_table(env: &mut Fields, has_other_mode: bool) -> anyhow::Result<Option<RoutingTable>> {
    if !env.is_on("vip_routingtable")? {
        return Ok(None);
    }
    if has_other_mode {
        env.note(
            "vip_routingtable",
            Fate::Unsupported,
            "a pool has one mode, and ARP or BGP was chosen",
        );
        return Ok(None);
    }
    let table = env.number("vip_routingtableid", 1..=1_000_000_000)?;
    if table.is_some_and(|table| (253..=255).contains(&table)) {
        return Err(env.error(
            "vip_routingtableid",
            "Holdfast needs a table that is not one of the kernel's own",
        ));
    }
    let protocol = env.number("vip_routingprotocol", 5..=255)?;
    env.dismiss(
        "vip_cleanroutingtable",
        Fate::Unnecessary,
        "Holdfast always removes its own routes",
    );
    env.note(
        "vip_routingtable",
        Fate::Changed,
        "the routes lead to the link veth-holdfast: check that your daemon's filters pass them",
    );
    Ok(Some(RoutingTable {
        table: table.map(|table| table as i32),
        protocol: protocol.map(|protocol| protocol as i32),
    }))
}

fn control_plane(
    env: &mut Fields,
    base: VipPoolSpec,
    is_rke2: bool,
    manifests: &mut Manifests,
) -> anyhow::Result<()> {
    let (key, text) = match env.text("address")? {
        Some(text) => {
            env.dismiss("vip_address", Fate::Unnecessary, "address overrides it");
            ("address", text)
        }
        None => (
            "vip_address",
            env.text("vip_address")?
                .ok_or_else(|| env.error("address", "cp_enable is on, and no address is given"))?,
        ),
    };
    if ["0.0.0.0", "::"].contains(&text.trim()) || env.is_on("vip_ddns")? {
        let cure = "the control plane cannot lease its address: reserve it on the DHCP server, and put it in a pool's controlPlane";
        env.note(key, Fate::Unsupported, cure);
        return Ok(());
    }
    let mut addresses = Vec::new();
    for entry in text.split(',') {
        addresses.push(match dns_name(entry) {
            Some(name) => name,
            None => env.parse::<Address>(key, entry, "an IP address or a DNS name")?.to_string(),
        });
    }
    let port = env.number("port", 1..=65535)?;
    let balanced = env.is_on("lb_enable")?;
    let front = if balanced { env.number("lb_port", 1..=65535)?.or(port) } else { port };
    let control_plane = ControlPlane {
        addresses,
        share_with_services: None,
        port: front.map(|port| port as i32),
        load_balance: balanced.then_some(true),
        extra_ports: Vec::from_iter(is_rke2.then_some(RKE2_SUPERVISOR)),
    };
    env.note("cp_enable", Fate::Changed, "other ports of the address close, such as an ingress controller's host ports or RKE2's 9345, unless controlPlane.extraPorts lists them: `kubectl holdfast preflight` names them");
    if base.mode == Some(Mode::RoutingTable) {
        env.note(
            "cp_enable",
            Fate::ToDo,
            "Holdfast's static pod has no routing-table mode: keep kube-vip's, or give it BGP peers",
        );
    }
    let pool = VipPoolSpec { control_plane: Some(control_plane), ..base };
    let known = manifests.pools.entry("control-plane".into()).or_insert(pool.clone());
    if known.control_plane != pool.control_plane || known.mode != pool.mode {
        env.note(
            key,
            Fate::Unsupported,
            "another kube-vip has other control-plane settings, and those were converted",
        );
        return Ok(());
    }
    add_peers(known, &pool);
    if known.interface != pool.interface {
        known.interface = None;
        env.note(
            "vip_interface",
            Fate::Changed,
            "it differs between nodes, so each uses the link whose subnet has the address",
        );
    }
    Ok(())
}
