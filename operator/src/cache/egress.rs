//! The traffic that leaves with an address, from a pool's entry or from kube-vip's annotations on a
//! Service.

use std::net::IpAddr;

use holdfast_cluster::selector;
use holdfast_cluster::view::{Labels, Service};
use holdfast_crds::egress::Selection;
use holdfast_crds::pool::Egress;
use holdfast_crds::{Address, Family, Port, Problem, Protocol, Reason};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

const ENABLED: &str = "kube-vip.io/egress";
const IPV6: &str = "kube-vip.io/egress-ipv6";
const PORTS: &str = "kube-vip.io/egress-destination-ports";
const SOURCE_PORTS: &str = "kube-vip.io/egress-source-ports";
const ALLOWED: &str = "kube-vip.io/egress-allowed-networks";
const DENIED: &str = "kube-vip.io/egress-denied-networks";
pub const ANNOTATIONS: [&str; 6] = [ENABLED, IPV6, PORTS, SOURCE_PORTS, ALLOWED, DENIED];
/// The most entries in one of those annotations.
const LONGEST_LIST: usize = 256;

/// The list's networks of the family. An address stands for itself, and a CIDR with host bits for
/// its whole block.
fn networks<'a>(
    field: &str,
    list: impl IntoIterator<Item = &'a str>,
    family: Family,
) -> Result<Vec<IpNet>, String> {
    let mut networks = Vec::new();
    for text in list.into_iter().map(str::trim) {
        let net =
            text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        let net = net.ok_or_else(|| {
            format!("{field}: {text:?} is not a network: write it like 203.0.113.0/24")
        })?;
        networks.extend((Family::of(net.addr()) == family).then(|| net.trunc()));
    }
    Ok(networks)
}

fn everything(family: Family) -> Vec<IpNet> {
    Vec::from_iter(IpNet::new(Address::from_number(family, 0).0, 0).ok())
}

/// The entry's selection, unless the entry has no selector. `position` is its place in the pool's
/// list.
pub fn of_entry(
    entry: &Egress,
    position: usize,
    family: Family,
) -> Result<Option<Selection>, String> {
    if entry.namespace_selector.is_none() && entry.pod_selector.is_none() {
        return Ok(None);
    }
    let destinations =
        networks("destinations", entry.destinations.iter().map(String::as_str), family)?;
    if destinations.is_empty() && !entry.destinations.is_empty() {
        return Err(format!(
            "destinations has no {family} network, and so selects nothing: add one, or use an address of the other family"
        ));
    }
    Ok(Some(Selection {
        namespace_selector: entry.namespace_selector.clone(),
        pod_selector: entry.pod_selector.clone(),
        destinations: if destinations.is_empty() { everything(family) } else { destinations },
        excluded_destinations: networks(
            "excludedDestinations",
            entry.excluded_destinations.iter().map(String::as_str),
            family,
        )?,
        ports: entry.ports.clone(),
        position: position as u16,
        ..Selection::default()
    }))
}

fn list<'a>(service: &'a Service, key: &str) -> Result<Vec<&'a str>, String> {
    let entries =
        service.metadata.annotations.get(key).into_iter().flat_map(|value| value.split(','));
    let entries: Vec<_> =
        entries.map(str::trim).filter(|entry| !entry.is_empty()).take(LONGEST_LIST + 1).collect();
    if entries.len() > LONGEST_LIST {
        Err(format!("{key} has more than {LONGEST_LIST} entries: shorten it"))
    } else {
        Ok(entries)
    }
}

fn ports(service: &Service, key: &str) -> Result<Vec<Port>, String> {
    let read = |text: &str| {
        let (protocol, port) = text.split_once(':').unwrap_or(("tcp", text));
        let protocol: Protocol =
            serde_json::from_value(protocol.trim().to_uppercase().into()).ok()?;
        Some(Port { port: port.trim().parse().ok()?, protocol })
    };
    list(service, key)?
        .into_iter()
        .map(|text| {
            read(text)
                .ok_or_else(|| format!("{key}: {text:?} is not a port: write it like tcp:443"))
        })
        .collect()
}

fn is_on(service: &Service, key: &str) -> bool {
    service
        .metadata
        .annotations
        .get(key)
        .is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

/// What leaves with the Service's address of this family.
pub fn of_service(service: &Service, family: Family) -> Result<Option<Selection>, Problem> {
    let is_asked_for = family == Family::IPv4
        || is_on(service, IPV6)
        || service.spec.ip_families == [Family::IPv6];
    if !is_on(service, ENABLED) || !is_asked_for {
        return Ok(None);
    }
    if service.spec.selector.is_empty() {
        let message = format!(
            "the annotation {ENABLED} has no effect, because the Service selects no pods: give it a selector"
        );
        return Err(Reason::Unused.because(message));
    }
    let by_labels = |labels: Labels| {
        Some(LabelSelector { match_labels: Some(labels), ..LabelSelector::default() })
    };
    let read = || {
        let allowed = list(service, ALLOWED)?;
        Ok::<_, String>(Selection {
            namespace_selector: by_labels(selector::only_name(&service.metadata.namespace)),
            pod_selector: by_labels(service.spec.selector.clone()),
            destinations: if allowed.is_empty() {
                everything(family)
            } else {
                networks(ALLOWED, allowed, family)?
            },
            excluded_destinations: networks(DENIED, list(service, DENIED)?, family)?,
            ports: ports(service, PORTS)?,
            source_ports: ports(service, SOURCE_PORTS)?,
            ..Selection::default()
        })
    };
    let selection = read().map_err(|cause| Reason::InvalidRequest.because(cause))?;
    Ok(Some(selection).filter(|selection| !selection.destinations.is_empty()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::read;

    #[test]
    fn an_entry_selects_the_destinations_of_its_own_family() {
        for (fields, expected) in [
            (json!({}), Ok(json!(null))),
            (json!({"podSelector": {}}), Ok(json!(["0.0.0.0/0"]))),
            (
                json!({"podSelector": {}, "destinations": [" 203.0.113.9/24", "198.51.100.7", "::/0"]}),
                Ok(json!(["203.0.113.0/24", "198.51.100.7/32"])),
            ),
            (json!({"podSelector": {}, "destinations": ["::/0"]}), Err("no IPv4 network")),
            (
                json!({"podSelector": {}, "excludedDestinations": ["example.org"]}),
                Err("\"example.org\" is not a network"),
            ),
        ] {
            let mut entry = json!({"name": "a", "address": "192.0.2.51"});
            entry.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            match (of_entry(&read(entry), 0, Family::IPv4), expected) {
                (Ok(found), Ok(expected)) => assert_eq!(json!(found)["destinations"], expected),
                (Err(said), Err(part)) => assert!(said.contains(part), "{said}"),
                (found, _) => panic!("{fields}: {found:?}"),
            }
        }
    }

    #[test]
    fn kube_vips_annotations_select_the_services_own_pods() {
        let of = |annotations, family| {
            let metadata = json!({"namespace": "shop", "annotations": annotations});
            let service = read(json!({"metadata": metadata, "spec": {"selector": {"app": "pay"}}}));
            of_service(&service, family)
                .map(|found| json!(found))
                .map_err(|problem| problem.message)
        };
        let all = json!({ENABLED: "true", PORTS: "443, udp:53", ALLOWED: "203.0.113.0/24,", DENIED: "203.0.113.9"});
        let expected = json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}, "podSelector": {"matchLabels": {"app": "pay"}},
            "destinations": ["203.0.113.0/24"], "excludedDestinations": ["203.0.113.9/32"],
            "ports": [{"port": 443, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}],
        });
        assert_eq!(of(all, Family::IPv4), Ok(expected));
        assert_eq!(of(json!({ENABLED: "false"}), Family::IPv4), Ok(json!(null)));
        assert_eq!(of(json!({ENABLED: "true"}), Family::IPv6), Ok(json!(null)));
        assert_eq!(
            of(json!({ENABLED: "true", IPV6: "true"}), Family::IPv6).unwrap()["destinations"],
            json!(["::/0"])
        );
        assert!(
            of(json!({ENABLED: "true", PORTS: "icmp:8"}), Family::IPv4)
                .unwrap_err()
                .contains("\"icmp:8\" is not a port")
        );
    }
}
