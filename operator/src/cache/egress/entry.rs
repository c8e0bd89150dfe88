//! What a pool's egress entry selects.

use holdfast_crds::assignment::WIDENED;
use holdfast_crds::egress::Selection;
use holdfast_crds::pool::Egress;
use holdfast_crds::{Family, Reason};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::reading::{List, Reading, is_widened, network, quoted};

/// The rule is the one that Kubernetes has for its own objects.
fn is_valid(term: &LabelSelectorRequirement) -> bool {
    let has_values = term.values.as_ref().is_some_and(|values| !values.is_empty());
    match term.operator.as_str() {
        "In" | "NotIn" => has_values,
        "Exists" | "DoesNotExist" => !has_values,
        _ => false,
    }
}

fn invalid_term(selector: &Option<LabelSelector>) -> Option<&LabelSelectorRequirement> {
    selector.as_ref()?.match_expressions.iter().flatten().find(|term| !is_valid(term))
}

/// A selector that is not valid gives way to the `earlier` one, or else loses its invalid terms.
fn usable(
    selector: &Option<LabelSelector>,
    earlier: Option<&Option<LabelSelector>>,
) -> Option<LabelSelector> {
    let mut usable = match earlier {
        Some(earlier) if invalid_term(selector).is_some() => earlier.clone()?,
        _ => selector.clone()?,
    };
    if let Some(terms) = &mut usable.match_expressions {
        terms.retain(is_valid);
    }
    usable.match_expressions.take_if(|terms| terms.is_empty());
    Some(usable)
}

/// The entry's own choice of nodes. `earlier` is the one that its address has had.
pub fn node_selector(entry: &Egress, earlier: &Option<LabelSelector>) -> Option<LabelSelector> {
    let earlier = if earlier.is_some() { Some(earlier) } else { None };
    let selector = usable(&entry.node_selector, earlier)?;
    // The pool's choice is a better guess than every node.
    if invalid_term(&entry.node_selector).is_some() && selector == LabelSelector::default() {
        return None;
    }
    Some(selector)
}

/// An entry with no selector has no selection. `position` is the entry's place in the pool's list,
/// and `earlier` is the selection that its address has had.
pub fn of_entry(
    entry: &Egress,
    position: usize,
    family: Family,
    earlier: Option<&Selection>,
) -> Reading {
    let name = &entry.name;
    let mut mistakes = Vec::new();
    for (field, selector) in [
        ("namespaceSelector", &entry.namespace_selector),
        ("podSelector", &entry.pod_selector),
        ("nodeSelector", &entry.node_selector),
    ] {
        if let Some(term) = invalid_term(selector) {
            mistakes.push(Reason::InvalidSelector.because(format!(
                "{name}: {field}: the term with the key {} and the operator {} is not valid: use \
                 In or NotIn with values, or Exists or DoesNotExist without. Meanwhile the last \
                 valid selector applies, or else the other terms do",
                quoted(&term.key),
                quoted(&term.operator),
            )));
        }
    }
    if entry.namespace_selector.is_none() && entry.pod_selector.is_none() {
        return Reading { selection: None, mistakes };
    }

    let mut destinations = List::read(&entry.destinations, network);
    if !destinations.items.is_empty() && destinations.of(family).is_empty() {
        destinations.mistake.get_or_insert(format!(
            "there is no {family} network: add one, or use an address of the other family"
        ));
    }
    let excluded = List::read(&entry.excluded_destinations, network);
    let has_port_zero = entry.ports.iter().any(|port| port.port == 0);
    let of_ports = has_port_zero.then(|| "0 is not a port: use 1 to 65535".to_owned());

    let has_invalid_selector =
        invalid_term(&entry.namespace_selector).or(invalid_term(&entry.pod_selector)).is_some();
    let mut widened = has_invalid_selector && earlier.is_none_or(is_widened);
    for (field, mistake, outcome) in [
        ("destinations", &destinations.mistake, "the entry selects every destination"),
        ("excludedDestinations", &excluded.mistake, "that exclusion is ignored"),
        ("ports", &of_ports, "the entry selects every port"),
    ] {
        if let Some(mistake) = mistake {
            let message = format!("{name}: {field}: {mistake}. Meanwhile {outcome}");
            mistakes.push(Reason::InvalidEntry.because(message));
            widened = true;
        }
    }
    let earlier_namespaces = earlier.map(|earlier| &earlier.namespace_selector);
    let earlier_pods = earlier.map(|earlier| &earlier.pod_selector);
    let selection = Selection {
        namespace_selector: usable(&entry.namespace_selector, earlier_namespaces),
        pod_selector: usable(&entry.pod_selector, earlier_pods),
        destinations: destinations.destinations(family),
        excluded_destinations: excluded.of(family),
        ports: if has_port_zero { Vec::new() } else { entry.ports.clone() },
        position: position as u16 | if widened { WIDENED } else { 0 },
        ..Selection::default()
    };
    Reading { selection: Some(selection), mistakes }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixture::read;

    fn entry(mut fields: Value) -> Egress {
        fields["name"] = "billing".into();
        fields["address"] = "192.0.2.51".into();
        read(fields)
    }

    #[test]
    fn a_mistake_in_a_list_widens_the_selection() {
        let all = json!({"destinations": ["0.0.0.0/0"], "position": WIDENED});
        for (mut fields, mut expected, said) in [
            (json!({}), json!({"destinations": ["0.0.0.0/0"]}), None),
            (
                json!({"destinations": [" 203.0.113.9/24", "198.51.100.7", "::/0"]}),
                json!({"destinations": ["203.0.113.0/24", "198.51.100.7/32"]}),
                None,
            ),
            (json!({"destinations": ["::/0"]}), all.clone(), Some("no IPv4 network")),
            (json!({"destinations": [""]}), all.clone(), Some("\"\" is not a network")),
            (
                json!({"destinations": ["198.51.100.7", "203.0.113.0/33"]}),
                all.clone(),
                Some("billing: destinations: \"203.0.113.0/33\" is not a network"),
            ),
            (json!({"ports": [{"port": 443}, {"port": 0}]}), all, Some("0 is not a port")),
            (
                json!({
                    "destinations": ["10.0.0.0/8"],
                    "excludedDestinations": ["example.org", "10.0.0.1"],
                }),
                json!({
                    "destinations": ["10.0.0.0/8"],
                    "excludedDestinations": ["10.0.0.1/32"],
                    "position": WIDENED,
                }),
                Some("excludedDestinations: \"example.org\" is not a network"),
            ),
        ] {
            fields["podSelector"] = json!({});
            expected["podSelector"] = json!({});
            let reading = of_entry(&entry(fields.clone()), 0, Family::IPv4, None);
            assert_eq!(json!(reading.selection), expected, "{fields}");
            assert_eq!(reading.mistakes.len(), said.iter().len(), "{fields}");
            for (mistake, said) in reading.mistakes.iter().zip(said) {
                assert!(mistake.message.contains(said), "{mistake:?}");
            }
        }
        assert_eq!(of_entry(&entry(json!({})), 0, Family::IPv4, None).selection, None);
    }

    #[test]
    fn an_invalid_selector_gives_way_to_the_last_good_one_or_loses_its_invalid_terms() {
        let good = json!({"key": "tier", "operator": "Exists"});
        let old = json!({"matchLabels": {"app": "old"}});
        for bad in [
            json!({"key": "a", "operator": "in", "values": ["b"]}),
            json!({"key": "a", "operator": "In"}),
            json!({"key": "a", "operator": "In", "values": []}),
            json!({"key": "a", "operator": "DoesNotExist", "values": ["b"]}),
        ] {
            for field in ["podSelector", "namespaceSelector"] {
                let entry = entry(json!({field: {"matchExpressions": [bad, good]}}));
                let rest = json!({"matchExpressions": [good]});
                for (earlier, selector, widened) in
                    [(json!(null), &rest, true), (json!({field: old}), &old, false)]
                {
                    let earlier: Option<Selection> = read(earlier);
                    let reading = of_entry(&entry, 0, Family::IPv4, earlier.as_ref());
                    let selection = reading.selection.unwrap();
                    assert_eq!(json!(selection)[field], *selector, "{bad}");
                    assert_eq!(is_widened(&selection), widened, "{bad}");
                    assert_eq!(reading.mistakes[0].reason, Reason::InvalidSelector);
                    let again = of_entry(&entry, 0, Family::IPv4, Some(&selection));
                    assert_eq!(again.selection, Some(selection));
                }
            }
        }
    }

    #[test]
    fn an_invalid_choice_of_nodes_falls_back_on_the_last_one_its_other_terms_or_the_pools() {
        let bad = json!([{"key": "a", "operator": "Near"}]);
        let edge = json!({"matchLabels": {"edge": ""}});
        for (selector, earlier, expected) in [
            (json!({}), edge.clone(), json!({})),
            (json!(null), edge.clone(), json!(null)),
            (json!({"matchExpressions": bad}), edge.clone(), edge.clone()),
            (json!({"matchExpressions": bad}), json!(null), json!(null)),
            (json!({"matchLabels": {"edge": ""}, "matchExpressions": bad}), json!(null), edge),
        ] {
            let entry = entry(json!({"nodeSelector": selector}));
            assert_eq!(json!(node_selector(&entry, &read(earlier))), expected, "{selector}");
        }
    }
}
