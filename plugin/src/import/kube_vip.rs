//! kube-vip's static pod and DaemonSet.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_crds::address::dns_name;
use holdfast_crds::pool::{ControlPlane, Mode, RoutingTable};
use holdfast_crds::{Address, VipPoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::fields::{Fate, Fields, Notes, scalar, text_map};
use super::{Manifests, Source, kube_vip_peers};

const RKE2_SUPERVISOR: i32 = 9345;
const UNNECESSARY: [(&[&str], &str); 10] = [
    (
        &["enable_service_security"],
        "Holdfast lets only a Service's ports through, unless its pool has filter: false",
    ),
    (
        &["egress_podcidr", "egress_servicecidr"],
        "Holdfast reads the pods' networks from the API, and follows a Service to its endpoint",
    ),
    (
        &["egress_withnftables", "egress_clean", "EGRESS_CLEAN"],
        "Holdfast always uses nftables, and clears its own rules",
    ),
    (
        &[
            "vip_leaderelection",
            "vip_leasename",
            "vip_leaseduration",
            "vip_renewdeadline",
            "vip_retryperiod",
            "svc_election",
            "svc_leasename",
            "cp_namespace",
        ],
        "Holdfast holds no election per address",
    ),
    (&["vip_subnet", "vip_cidr"], "Holdfast adds each address with the longest prefix"),
    (&["enable_node_labeling"], "Holdfast labels the holder unless a pool says otherwise"),
    (&["vip_nodename", "bgp_routerid", "bgp_routerinterface"], "each agent finds its own"),
    (&["prometheus_server", "vip_loglevel"], "Holdfast's are set in its own manifests"),
    (
        &["dns_mode", "dhcp_mode"],
        "a Service's ipFamilies, or a name's records, say which families are used",
    ),
    (&["lb_fwdmethod"], "it only qualifies a mechanism that Holdfast does not use"),
];

fn container(pod: &Value) -> Option<&Value> {
    // A mirror may have renamed the image.
    let is_kube_vip = |container: &&Value| {
        let image = container["image"].as_str().unwrap_or_default().replace(['-', '_'], "");
        let mut variables = container["env"].as_array().into_iter().flatten();
        (image.contains("kubevip") && !image.contains("cloudprovider"))
            || variables
                .any(|variable| variable["name"] == "cp_enable" || variable["name"] == "svc_enable")
    };
    pod["spec"]["containers"].as_array()?.iter().find(is_kube_vip)
}

/// Each setting that the containers give. If a name is repeated the last value wins, as it does for
/// kubelet.
fn settings(source: &Source) -> Option<BTreeMap<String, Value>> {
    let object = &source.object;
    let pod = if source.is("apps", "DaemonSet") {
        &object["spec"]["template"]
    } else if source.is("", "Pod") {
        object
    } else {
        return None;
    };
    let container = container(pod)?;
    let list = |part: &str| container[part].as_array().into_iter().flatten();
    let variable = |variable: &Value| {
        Some((
            scalar(&variable["name"])?,
            variable.get("valueFrom").unwrap_or(&variable["value"]).clone(),
        ))
    };
    let flags = list("command")
        .chain(list("args"))
        .filter_map(|argument| argument.as_str()?.split('=').next())
        .filter(|flag| flag.starts_with('-'));
    let others = flags
        .chain(list("envFrom").map(|_| "envFrom"))
        .map(|name| (name.to_owned(), "given".into()));
    let placement =
        ["nodeSelector", "affinity"].map(|part| (part.to_owned(), pod["spec"][part].clone()));
    Some(list("env").filter_map(variable).chain(others).chain(placement).collect())
}

/// Returns how Services' addresses are announced, if kube-vip serves Services.
pub fn convert(
    sources: &[Source],
    notes: &Notes,
    manifests: &mut Manifests,
) -> Option<VipPoolSpec> {
    let mut services = None;
    let mut skipped = None;
    let mut seen = BTreeSet::new();
    for source in sources.iter().filter(|source| settings(source).is_none()) {
        let pod = source.object.pointer("/spec/template").unwrap_or(&source.object);
        if container(pod).is_some() {
            notes.add(
                Fate::Unsupported,
                source,
                "it runs kube-vip, but only a v1 Pod or an apps/v1 DaemonSet is read",
            );
        }
    }
    // RKE2's own pods and the paths that kube-vip mounts have its name.
    let workloads =
        sources.iter().filter(|source| source.is("", "Pod") || source.is("apps", "DaemonSet"));
    let is_rke2 = workloads.into_iter().any(|source| source.object.to_string().contains("rke2"));
    for (source, settings) in sources.iter().filter_map(|source| Some((source, settings(source)?)))
    {
        let settings = Value::from_iter(settings);
        if !seen.insert(settings.to_string()) {
            continue;
        }
        let converted = manifests.attempt(notes, |manifests| {
            let mut env = Fields::new(format!("{source}: "), &settings, notes)?;
            convert_one(&mut env, &settings, is_rke2, &mut services, manifests)
        });
        if converted.is_none() && settings.get("svc_enable").is_some() {
            skipped = Some(source);
        }
    }
    services.or_else(|| {
        notes.add(
            Fate::ToDo,
            skipped?,
            "how it announces Services is not known, so their pools have mode: None",
        );
        Some(VipPoolSpec { mode: Some(Mode::None), ..VipPoolSpec::default() })
    })
}

fn convert_one(
    env: &mut Fields,
    settings: &Value,
    is_rke2: bool,
    services: &mut Option<VipPoolSpec>,
    manifests: &mut Manifests,
) -> anyhow::Result<()> {
    for (keys, why) in UNNECESSARY {
        for key in keys {
            env.dismiss(key, Fate::Unnecessary, why);
        }
    }
    let nodes = Some(text_map(&env.take("nodeSelector"))).filter(|labels| !labels.is_empty());
    env.dismiss(
        "affinity",
        Fate::ToDo,
        "it is not converted: give the Services' pools nodeSelectors that say the same",
    );
    for key in env.keys() {
        if settings[&key].is_object() || key == "envFrom" || key.starts_with('-') {
            env.dismiss(
                &key,
                Fate::Unsupported,
                "only plain environment variables are read: give it as one",
            );
        }
    }
    let arp = env.is_on("vip_arp")?;
    let bgp = env.is_on("bgp_enable")?;
    if arp && bgp {
        env.note("vip_arp", Fate::Changed, "a pool has one mode, and BGP was chosen");
    }
    let routing_table = routing_table(env, arp || bgp)?;
    let mode = bgp.then_some(Mode::Bgp).or(routing_table.map(|_| Mode::RoutingTable));
    let link = env.link_in("vip_interface")?;
    let base = VipPoolSpec {
        mode,
        routing_table: routing_table.filter(|table| *table != RoutingTable::default()),
        interface: if mode.is_none() { link } else { None },
        ..VipPoolSpec::default()
    };
    control_plane(env, base.clone(), is_rke2, manifests)?;
    if env.is_on("svc_enable")? {
        let link = env.link_in("vip_servicesinterface")?;
        let link = if mode.is_none() { link.or(base.interface.clone()) } else { None };
        let upnp = (mode.is_none() && (env.is_on("enable_upnp")? | env.is_on("enableUPNP")?))
            .then_some(true);
        let node_selector = nodes
            .map(|labels| LabelSelector { match_labels: Some(labels), ..LabelSelector::default() });
        let pool = VipPoolSpec { interface: link, node_selector, upnp, ..base };
        let known = services.get_or_insert(pool.clone());
        if *known != pool {
            known.interface = None;
            known.node_selector = None;
            env.note(
                "svc_enable",
                Fate::Changed,
                "another kube-vip has other links or nodes, so every node uses the link whose subnet has the address",
            );
        }
        env.note(
            "svc_enable",
            Fate::Changed,
            "a Service can ask only for an address that a pool lists: add the ranges that your users choose from",
        );
        classes(env)?;
    }
    if bgp {
        kube_vip_peers::convert(env, manifests)?;
    }
    let idle = ["bgp_", "lb_", "vip_servicesinterface", "port", "address", "vip_address"];
    for key in env.keys().iter().filter(|key| {
        idle.iter().any(|prefix| key.starts_with(prefix) && !(bgp && *prefix == "bgp_"))
    }) {
        env.dismiss(key, Fate::Unnecessary, "the feature that it belongs to is switched off");
    }
    Ok(())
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
    if !env.is_on("cp_enable")? {
        return Ok(());
    }
    let (key, text) = match env.text("address")? {
        Some(text) => ("address", text),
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
    } else if known.interface != pool.interface {
        known.interface = None;
        env.note(
            "vip_interface",
            Fate::Changed,
            "it differs between nodes, so each uses the link whose subnet has the address",
        );
    }
    Ok(())
}

fn classes(env: &mut Fields) -> anyhow::Result<()> {
    let only = env.is_on("lb_class_only")?;
    let name = env.text("lb_class_name")?;
    if only {
        env.note(
            "lb_class_only",
            Fate::ToDo,
            "give the operator --classless=false (chart: operator.classless)",
        );
    }
    if let Some(class) = name.or(only.then(|| "kube-vip.io/kube-vip-class".into())) {
        env.note(
            "lb_class_name",
            Fate::ToDo,
            format!("give the operator --extra-class={class} (chart: operator.extraClasses)"),
        );
    }
    Ok(())
}
