//! What a Service of an old tool asks for.

use anyhow::Context;
use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Family};
use holdfast_operator::cache::egress;
use holdfast_operator::cache::request::{self, Request};
use serde_json::json;

use super::notes::{Fate, Notes};
use super::source::{Source, text_map};

pub const KUBE_VIP_VLAN: &str = "kube-vip.io/serviceVLAN";
/// What kube-vip notes for itself, and its choices among mechanisms that Holdfast does not have.
const BOOKKEEPING: [&str; 6] = [
    "kube-vip.io/active-endpoint",
    "kube-vip.io/active-endpoint-ipv6",
    "kube-vip.io/egress-internal",
    "kube-vip.io/egress-nftables-table",
    "kube-vip.io/forcePerServiceElection",
    "kube-vip.io/allow-reconcile-without-endpoints",
];

pub fn read(source: &Source) -> anyhow::Result<Service> {
    let object = &source.object;
    let annotations = text_map(&source.object["metadata"]["annotations"]);
    let metadata = json!({"name": source.name(), "namespace": source.namespace(), "labels": source.labels(), "annotations": annotations});
    let mut spec = object["spec"].clone();
    let status = json!({"loadBalancer": object["status"]["loadBalancer"].as_object().cloned().unwrap_or_default()});
    anyhow::ensure!(spec.is_object(), "{source}: spec: it must be a map");
    if spec["ipFamilies"].is_null() {
        spec["ipFamilies"] = json!(["IPv4", "IPv6"]);
    }
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
        .with_context(|| format!("{source}: spec or status"))
}

/// Notes what Holdfast does differently for the Service's annotations, and returns what they ask
/// for.
pub fn check_request(source: &Source, service: &Service, notes: &Notes) -> Request {
    for key in service.metadata.annotations.keys().filter(|key| {
        key.starts_with("kube-vip.io/") && !request::is_honoured(key) && *key != KUBE_VIP_VLAN
    }) {
        let fate =
            if BOOKKEEPING.contains(&key.as_str()) { Fate::Unnecessary } else { Fate::Unsupported };
        notes.add_for(fate, source, key, "Holdfast ignores this annotation");
    }
    let reading = egress::of_service(service, Family::IPv4, None);
    if reading.selection.is_some() && request::comes_from_kube_vip(service) {
        notes.add(
            Fate::Changed,
            source,
            "every pod that it selects leaves with its address, where kube-vip chose one",
        );
    }
    for mistake in reading.mistakes {
        notes.add(Fate::Unsupported, source, mistake.message);
    }
    let request = request::read(service).unwrap_or_else(|problem| {
        notes.add(Fate::Unsupported, source, problem.message);
        Default::default()
    });
    if let Some(name) = &request.name
        && service.published().next().is_none()
    {
        notes.add(
            Fate::ToDo,
            source,
            format!("it has no address yet: make sure that a pool lists that of {name}"),
        );
    }
    request
}

/// The `externalIPs` that Holdfast takes as a request. A Service has one address of each family, and
/// those that it is `known` to have come first.
pub fn external_addresses(
    source: &Source,
    service: &Service,
    known: &[Address],
    are_announced: bool,
    notes: &Notes,
) -> Vec<Address> {
    let note = |fate, why: String| notes.add_for(fate, source, "spec.externalIPs", why);
    let mut taken = Vec::<Address>::new();
    for text in &service.spec.external_ips {
        let Ok(address) = text.parse::<Address>() else {
            note(Fate::Unsupported, format!("{text:.100} is not an IP address"));
            continue;
        };
        match known.iter().chain(&taken).find(|other| other.family() == address.family()) {
            Some(other) if *other == address => {}
            Some(other) if are_announced => note(
                Fate::Unsupported,
                format!(
                    "it has {other}, and one address of each family: make a second Service for {address}"
                ),
            ),
            Some(_) => note(Fate::Unnecessary, format!("the old tool does not announce {address}")),
            None => {
                if !are_announced {
                    note(
                        Fate::Changed,
                        format!(
                            "Holdfast serves {address}, which the old tool did not: take it out of its pool if it is a node's own"
                        ),
                    );
                }
                taken.push(address);
            }
        }
    }
    taken
}
