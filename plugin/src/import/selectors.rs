//! Reasoning about label selectors. A list of them matches what any of them does, and an empty list
//! matches everything.

use std::collections::BTreeMap;

use holdfast_cluster::selector::{Matcher, NAMESPACE_NAME};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

pub fn requirement(key: &str, operator: &str, values: Vec<String>) -> LabelSelectorRequirement {
    LabelSelectorRequirement { key: key.into(), operator: operator.into(), values: Some(values) }
}

pub fn all_of(requirements: Vec<LabelSelectorRequirement>) -> LabelSelector {
    LabelSelector { match_expressions: Some(requirements), ..LabelSelector::default() }
}

pub fn namespaces(operator: &str, names: Vec<String>) -> LabelSelector {
    all_of(vec![requirement(NAMESPACE_NAME, operator, names)])
}

/// One selector alone goes into the field that every release of Holdfast reads.
pub fn one_or_list(
    mut selectors: Vec<LabelSelector>,
) -> (Option<LabelSelector>, Vec<LabelSelector>) {
    if selectors.len() == 1 { (selectors.pop(), Vec::new()) } else { (None, selectors) }
}

/// The inverse of [`one_or_list`].
pub fn list(one: &Option<LabelSelector>, list: &[LabelSelector]) -> Vec<LabelSelector> {
    one.iter().chain(list).cloned().collect()
}

pub fn requirements(selector: &LabelSelector) -> Vec<LabelSelectorRequirement> {
    let labels = selector.match_labels.iter().flatten();
    labels
        .map(|(key, value)| requirement(key, "In", vec![value.clone()]))
        .chain(selector.match_expressions.iter().flatten().cloned())
        .collect()
}

/// The part of a selector about the keys that `rename` keeps, if there is such a part.
pub fn part(
    selector: &LabelSelector,
    rename: impl Fn(&str) -> Option<&str>,
) -> Option<LabelSelector> {
    let mut labels = BTreeMap::new();
    for (key, value) in selector.match_labels.iter().flatten() {
        labels.extend(rename(key).map(|key| (key.to_owned(), value.clone())));
    }
    let mut expressions = Vec::new();
    for expression in selector.match_expressions.iter().flatten() {
        let renamed =
            |key: &str| LabelSelectorRequirement { key: key.into(), ..expression.clone() };
        expressions.extend(rename(&expression.key).map(renamed));
    }
    let part = LabelSelector {
        match_labels: (!labels.is_empty()).then_some(labels),
        match_expressions: (!expressions.is_empty()).then_some(expressions),
    };
    (part != LabelSelector::default()).then_some(part)
}

/// A selector of nodes without its demand for Linux, which Holdfast's agent makes too.
pub fn of_nodes(selector: &LabelSelector) -> Vec<LabelSelector> {
    Vec::from_iter(part(selector, |key| (!key.ends_with("kubernetes.io/os")).then_some(key)))
}

/// What any of the lists matches.
pub fn either(lists: impl IntoIterator<Item = Vec<LabelSelector>>) -> Vec<LabelSelector> {
    let mut union = Vec::new();
    for list in lists {
        if list.is_empty() {
            return list;
        }
        for selector in list {
            if !union.contains(&selector) {
                union.push(selector);
            }
        }
    }
    union
}

/// What both lists match.
pub fn both(ones: &[LabelSelector], others: &[LabelSelector]) -> Vec<LabelSelector> {
    if ones.is_empty() || others.is_empty() {
        return [ones, others].concat();
    }
    let mut product = Vec::new();
    for one in ones {
        for other in others {
            let mut joined = one.clone();
            for (key, value) in other.match_labels.iter().flatten() {
                let labels = joined.match_labels.get_or_insert_default();
                if labels.entry(key.clone()).or_insert(value.clone()) != value {
                    let clash = requirement(key, "In", vec![value.clone()]);
                    joined.match_expressions.get_or_insert_default().push(clash);
                }
            }
            for expression in other.match_expressions.iter().flatten() {
                joined.match_expressions.get_or_insert_default().push(expression.clone());
            }
            product.push(joined);
        }
    }
    product
}

/// For each key, and each value of it that `one` accepts, whether `other` accepts it too. Only the
/// values that they name, one that they do not, and no value at all can differ.
fn verdicts(one: &LabelSelector, other: &LabelSelector) -> Vec<Vec<bool>> {
    let named = [requirements(one), requirements(other)].concat();
    let for_key = |key: &String| {
        let [one, other] = [one, other].map(|selector| {
            Matcher::new(part(selector, |found| (found == key).then_some(found)).as_ref())
        });
        let values = named.iter().flat_map(|requirement| requirement.values.clone()).flatten();
        values
            .chain(["not a label's value".into()])
            .map(|value| BTreeMap::from([(key.clone(), value)]))
            .chain([BTreeMap::new()])
            .filter(|labels| one.matches(labels))
            .map(|labels| other.matches(&labels))
            .collect()
    };
    named.iter().map(|requirement| for_key(&requirement.key)).collect()
}

/// Whether `other` matches all that `one` does.
pub fn implies(one: &LabelSelector, other: &LabelSelector) -> bool {
    verdicts(one, other).iter().all(|verdicts| !verdicts.contains(&false))
}

/// Whether anything can match both.
pub fn overlap(one: &LabelSelector, other: &LabelSelector) -> bool {
    verdicts(one, other).iter().all(|verdicts| verdicts.contains(&true))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn selectors_are_compared_by_what_they_match() {
        let has = |key: &str, value: &str| json!({"matchLabels": {key: value}});
        let is = |operator: &str, values: &[&str]| json!({"matchExpressions": [{"key": "a", "operator": operator, "values": values}]});
        let exists = json!({"matchExpressions": [{"key": "a", "operator": "Exists"}]});
        for (one, other, expected) in [
            (has("a", "1"), json!({}), (true, true)),
            (json!({}), has("a", "1"), (false, true)),
            (has("a", "1"), has("a", "2"), (false, false)),
            (has("a", "1"), has("b", "1"), (false, true)),
            (has("a", "1"), is("In", &["1", "2"]), (true, true)),
            (is("In", &["1", "2"]), has("a", "1"), (false, true)),
            (has("a", "1"), is("NotIn", &["1"]), (false, false)),
            (has("a", "1"), exists.clone(), (true, true)),
            (is("NotIn", &["1"]), exists, (false, true)),
        ] {
            let (a, b) = from_value(json!([one, other])).unwrap();
            assert_eq!((implies(&a, &b), overlap(&a, &b)), expected, "{one} {other}");
        }
    }
}
