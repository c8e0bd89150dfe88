//! What a Service's annotations select, in Holdfast's words or in kube-vip's.

use holdfast_cluster::selector;
use holdfast_cluster::view::{Labels, Service};
use holdfast_crds::assignment::WIDENED;
use holdfast_crds::egress::Selection;
use holdfast_crds::names::{
    EGRESS, EGRESS_DESTINATIONS, EGRESS_EXCLUDED_DESTINATIONS, EGRESS_PORTS,
};
use holdfast_crds::{Family, Port, Reason};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::reading::{List, Reading, is_widened, network, quoted};

const ENABLED: &str = "kube-vip.io/egress";
const IPV6: &str = "kube-vip.io/egress-ipv6";
const PORTS: &str = "kube-vip.io/egress-destination-ports";
const SOURCE_PORTS: &str = "kube-vip.io/egress-source-ports";
const ALLOWED: &str = "kube-vip.io/egress-allowed-networks";
const DENIED: &str = "kube-vip.io/egress-denied-networks";
pub const KUBE_VIP_ANNOTATIONS: [&str; 6] = [ENABLED, IPV6, PORTS, SOURCE_PORTS, ALLOWED, DENIED];
pub const OWN_ANNOTATIONS: [&str; 4] =
    [EGRESS, EGRESS_DESTINATIONS, EGRESS_EXCLUDED_DESTINATIONS, EGRESS_PORTS];
/// The most entries in one of those annotations.
const LONGEST_LIST: usize = 256;

fn value<'a>(service: &'a Service, key: &str) -> Option<&'a str> {
    let value = service.metadata.annotations.get(key)?.trim();
    if value.is_empty() { None } else { Some(value) }
}

/// The entries of a list. People part them by commas, spaces or lines, and some write JSON.
fn words(value: &str) -> Vec<String> {
    let mut text = value.split_whitespace().collect::<Vec<_>>().join(" ");
    for (spaced, joined) in [(" /", "/"), ("/ ", "/")] {
        text = text.replace(spaced, joined);
    }
    let mut words = Vec::<String>::new();
    for word in text.split([',', ';', ' ', '[', ']', '"', '\'']).filter(|word| !word.is_empty()) {
        match words.last_mut() {
            // A space may follow the colon of `tcp:443`. An IPv6 address can end only in two.
            Some(last) if last.ends_with(':') && !last.ends_with("::") => last.push_str(word),
            _ => words.push(word.into()),
        }
    }
    words
}

/// Reads the first of the annotations that is present.
fn list<T>(service: &Service, keys: &[&str], parse: fn(&str) -> Result<T, String>) -> List<T> {
    let given = keys.iter().find_map(|key| Some((*key, value(service, key)?)));
    let (key, text) = given.unwrap_or_default();
    let mut words = words(text);
    let is_too_long = words.len() > LONGEST_LIST;
    words.truncate(LONGEST_LIST);
    let mut list = List::read(&words, parse);
    if is_too_long {
        list.mistake =
            Some(format!("there are more than {LONGEST_LIST} entries: shorten the list"));
    }
    list.mistake = list.mistake.map(|mistake| format!("{key}: {mistake}"));
    list
}

/// The protocol may stand before or after the number.
fn port(text: &str) -> Result<Port, String> {
    let (first, second) = text.split_once(['/', ':']).unwrap_or((text, "TCP"));
    let read = |number: &str, protocol: &str| {
        let port = number.parse::<std::num::NonZeroU16>().ok()?.get();
        let protocol = serde_json::from_value(protocol.to_uppercase().into()).ok()?;
        Some(Port { port, protocol })
    };
    read(first, second)
        .or_else(|| read(second, first))
        .ok_or_else(|| format!("{} is not a port: list single ports like 443,53/UDP", quoted(text)))
}

/// The list stands for every port if it has a mistake.
fn ports(list: &List<Port>) -> Vec<Port> {
    let mut ports = Vec::new();
    if list.mistake.is_none() {
        for port in &list.items {
            if !ports.contains(port) {
                ports.push(*port);
            }
        }
    }
    ports
}

fn switch(text: &str) -> Result<bool, String> {
    match text.trim_matches(['"', '\'']).to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{EGRESS}: {} is neither true nor false: give one of them", quoted(text))),
    }
}

fn kube_vip_asks_for(service: &Service, family: Family) -> bool {
    let is_on = |key| value(service, key).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    is_on(ENABLED)
        && (family == Family::IPv4 || is_on(IPV6) || service.spec.ip_families == [Family::IPv6])
}

fn idle(reason: Reason, key: &str, cause: &str) -> Reading {
    let message = format!("the annotation {key} has no effect, because {cause}");
    Reading { selection: None, mistakes: vec![reason.because(message)] }
}

/// What leaves with the Service's address of this family. `earlier` is the selection that the
/// address has had.
pub fn of_service(service: &Service, family: Family, earlier: Option<&Selection>) -> Reading {
    let own_switch = value(service, EGRESS).map(switch);
    let key = match own_switch {
        Some(Ok(false)) => return Reading::default(),
        Some(_) => EGRESS,
        None if kube_vip_asks_for(service, family) => ENABLED,
        None if kube_vip_asks_for(service, Family::IPv4) => return Reading::default(),
        None => {
            let stray = OWN_ANNOTATIONS.into_iter().find(|key| value(service, key).is_some());
            let Some(stray) = stray else { return Reading::default() };
            let cause = format!("egress is off: add {EGRESS}: \"true\"");
            return idle(Reason::InvalidRequest, stray, &cause);
        }
    };
    if service.spec.selector.is_empty() {
        return idle(Reason::Unused, key, "the Service selects no pods: give it a selector");
    }

    let mut destinations = list(service, &[EGRESS_DESTINATIONS, ALLOWED], network);
    let families = &service.spec.ip_families;
    let is_of_use = |family: &Family| !destinations.of(*family).is_empty();
    if value(service, EGRESS_DESTINATIONS).is_some()
        && !destinations.items.is_empty()
        && !families.iter().chain([&family]).any(is_of_use)
    {
        destinations.mistake.get_or_insert(format!(
            "{EGRESS_DESTINATIONS}: there is no {family} network: add one, or change ipFamilies"
        ));
    }
    let excluded = list(service, &[EGRESS_EXCLUDED_DESTINATIONS, DENIED], network);
    let destination_ports = list(service, &[EGRESS_PORTS, PORTS], port);
    let source_ports = list(service, &[SOURCE_PORTS], port);
    let by_labels = |labels: Labels| {
        Some(LabelSelector { match_labels: Some(labels), ..LabelSelector::default() })
    };
    let mut selection = Selection {
        namespace_selector: by_labels(selector::only_name(&service.metadata.namespace)),
        pod_selector: by_labels(service.spec.selector.clone()),
        destinations: destinations.destinations(family),
        excluded_destinations: excluded.of(family),
        ports: ports(&destination_ports),
        source_ports: ports(&source_ports),
        ..Selection::default()
    };

    let mut mistakes = Vec::new();
    let of_switch = own_switch.and_then(Result::err);
    let of_networks = [destinations.mistake, excluded.mistake];
    let of_ports = [destination_ports.mistake, source_ports.mistake];
    for mistake in [of_switch].into_iter().chain(of_networks).chain(of_ports).flatten() {
        mistakes.push(Reason::InvalidRequest.because(format!(
            "{mistake}. Meanwhile the Service's pods leave as they did before, or else with its \
             address wherever that may have been meant"
        )));
    }
    if !mistakes.is_empty() {
        let last_good = earlier.filter(|earlier| {
            !is_widened(earlier)
                && earlier.namespace_selector == selection.namespace_selector
                && earlier.pod_selector == selection.pod_selector
        });
        match last_good {
            Some(last_good) => selection = last_good.clone(),
            None => selection.position = WIDENED,
        }
    }
    // The destinations may all be of the Service's other family.
    let selection = if selection.destinations.is_empty() { None } else { Some(selection) };
    Reading { selection, mistakes }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixture::read;

    fn service(annotations: &Value) -> Service {
        let metadata = json!({"namespace": "shop", "annotations": annotations});
        read(json!({"metadata": metadata, "spec": {"selector": {"app": "pay"}}}))
    }

    /// The selection without its selectors, and the messages.
    fn outcome(reading: Reading) -> (Value, String) {
        let rest = |found| Selection { namespace_selector: None, pod_selector: None, ..found };
        let messages = reading.mistakes.into_iter().map(|mistake| mistake.message);
        (json!(reading.selection.map(rest)), messages.collect())
    }

    #[test]
    fn the_annotations_select_the_services_own_pods() {
        let expected = json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}},
            "podSelector": {"matchLabels": {"app": "pay"}},
            "destinations": ["203.0.113.0/24"],
            "excludedDestinations": ["203.0.113.9/32"],
            "ports": [{"port": 443, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}],
        });
        for [on, destinations, excluded, ports] in
            [OWN_ANNOTATIONS, [ENABLED, ALLOWED, DENIED, PORTS]]
        {
            for typed in [
                "443,53/UDP",
                "443, udp:53",
                "tcp: 443\nudp/53\n",
                " 443/tcp; 53 / udp, 443,",
                r#"["443", "53/UDP"]"#,
            ] {
                let annotations = json!({
                    on: " True", destinations: "2001:db8:: 203.0.113.7/24,",
                    excluded: "203.0.113.9", ports: typed,
                });
                let reading = of_service(&service(&annotations), Family::IPv4, None);
                assert_eq!(json!(reading.selection), expected, "{annotations}");
                assert_eq!(reading.mistakes, [], "{annotations}");
            }
        }
    }

    #[test]
    fn our_annotations_cover_both_families_and_win_over_kube_vips() {
        const V4: &str = "0.0.0.0/0";
        const V6: &str = "::/0";
        for (annotations, expected) in [
            (json!({}), [None, None]),
            (json!({EGRESS: "true"}), [Some(V4), Some(V6)]),
            (json!({EGRESS: "yes", IPV6: "false"}), [Some(V4), Some(V6)]),
            (json!({EGRESS: "false", ENABLED: "true", EGRESS_PORTS: "80"}), [None, None]),
            (json!({EGRESS: "true", ENABLED: "false"}), [Some(V4), Some(V6)]),
            (json!({ENABLED: "false"}), [None, None]),
            (json!({ENABLED: "true", EGRESS_PORTS: "80"}), [Some(V4), None]),
            (json!({ENABLED: "true", IPV6: "true"}), [Some(V4), Some(V6)]),
            (json!({EGRESS: "true", ALLOWED: "10.0.0.0/8"}), [Some("10.0.0.0/8"), None]),
            (
                json!({EGRESS: "true", EGRESS_DESTINATIONS: "fd00::/8", ALLOWED: "x"}),
                [None, Some("fd00::/8")],
            ),
        ] {
            let mut service = service(&annotations);
            service.spec.ip_families = Family::ALL.into();
            for (family, expected) in Family::ALL.into_iter().zip(expected) {
                let (selection, said) = outcome(of_service(&service, family, None));
                assert_eq!(selection["destinations"][0], json!(expected), "{annotations}");
                assert_eq!(said, "", "{annotations}");
            }
        }
    }

    #[test]
    fn a_mistake_keeps_the_last_good_selection_or_else_widens_it() {
        let all = json!({"destinations": ["0.0.0.0/0"], "position": WIDENED});
        let good = service(&json!({EGRESS: "true", EGRESS_DESTINATIONS: "10.0.0.0/8"}));
        let good = of_service(&good, Family::IPv4, None).selection;
        let too_many = vec!["10.0.0.1"; LONGEST_LIST + 1].join(",");
        for (key, value, part) in [
            (EGRESS, "ture", "\"ture\" is neither true nor false"),
            (EGRESS_DESTINATIONS, "10.0.0.0/8, example.org", "\"example.org\" is not a network"),
            (EGRESS_DESTINATIONS, "10.0.0.0 255.0.0.0", "\"255.0.0.0\" is not a network"),
            (EGRESS_DESTINATIONS, "fd00::/8", "there is no IPv4 network"),
            (EGRESS_DESTINATIONS, &too_many, "there are more than 256"),
            (EGRESS_EXCLUDED_DESTINATIONS, "10.0.0/8", "\"10.0.0/8\" is not a network"),
            (EGRESS_PORTS, "443,8000-8010", "\"8000-8010\" is not a port"),
            (EGRESS_PORTS, "0", "\"0\" is not a port"),
            (EGRESS_PORTS, "65536", "\"65536\" is not a port"),
            (ALLOWED, "any", "\"any\" is not a network"),
            (PORTS, "icmp:8", "\"icmp:8\" is not a port"),
            (SOURCE_PORTS, "http", "\"http\" is not a port"),
        ] {
            let mut annotations = json!({EGRESS: "true"});
            annotations[key] = value.into();
            let service = service(&annotations);
            let (selection, said) = outcome(of_service(&service, Family::IPv4, None));
            assert_eq!(selection, all, "{annotations}");
            assert!(said.starts_with(&format!("{key}: {part}")), "{said}");
            assert_eq!(of_service(&service, Family::IPv4, good.as_ref()).selection, good);
            let of_other_pods = Selection { pod_selector: None, ..good.clone().unwrap() };
            let (selection, _) = outcome(of_service(&service, Family::IPv4, Some(&of_other_pods)));
            assert_eq!(selection, all, "{annotations}");
        }
    }

    #[test]
    fn an_annotation_that_selects_nothing_says_why() {
        for (annotations, has_selector, cure) in [
            (json!({EGRESS_PORTS: "443"}), true, "add holdfast.dev/egress: \"true\""),
            (json!({EGRESS: "true"}), false, "give it a selector"),
            (json!({ENABLED: "true"}), false, "give it a selector"),
        ] {
            let mut service = service(&annotations);
            if !has_selector {
                service.spec.selector.clear();
            }
            let (selection, said) = outcome(of_service(&service, Family::IPv4, None));
            assert!(selection.is_null() && said.ends_with(cure), "{said}");
        }
    }
}
