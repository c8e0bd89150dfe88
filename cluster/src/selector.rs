//! Label selectors.

use holdfast_crds::egress::Selection;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};

use crate::view::{Labels, Pod};

/// The label that every namespace has, with its name.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// An absent selector matches everything, and one that is not valid matches nothing.
#[derive(Clone)]
pub struct Matcher {
    required: Option<Selector>,
    /// If there are any, one of them must match too.
    alternatives: Vec<Option<Selector>>,
}

impl Matcher {
    pub fn new(selector: Option<&LabelSelector>) -> Self {
        Self::with_any(selector, &[])
    }

    pub fn with_any(selector: Option<&LabelSelector>, alternatives: &[LabelSelector]) -> Self {
        Self {
            required: Selector::try_from(selector.cloned().unwrap_or_default()).ok(),
            alternatives: alternatives
                .iter()
                .map(|selector| Selector::try_from(selector.clone()).ok())
                .collect(),
        }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        let fits = |selector: &Option<Selector>| {
            selector.as_ref().is_some_and(|selector| selector.matches(labels))
        };
        fits(&self.required) && (self.alternatives.is_empty() || self.alternatives.iter().any(fits))
    }
}

/// The labels of a namespace that has no others.
pub fn only_name(namespace: &str) -> Labels {
    [(NAMESPACE_NAME.into(), namespace.into())].into()
}

/// Why no address selects the pod, whatever its labels are.
pub fn exemption(pod: &Pod) -> Option<&'static str> {
    if pod.spec.host_network {
        Some("the pod uses its node's network")
    } else {
        pod.has_ended().then_some("the pod has ended")
    }
}

/// The pods that an address selects for egress.
pub struct PodMatcher {
    namespaces: Matcher,
    pods: Matcher,
    /// Whether the selector reads more of a namespace than its name.
    pub needs_namespace_labels: bool,
}

impl PodMatcher {
    pub fn new(selection: &Selection) -> Self {
        let namespaces = selection.namespace_selector.as_ref();
        let labels = namespaces
            .iter()
            .flat_map(|selector| selector.match_labels.iter().flatten())
            .map(|(key, _)| key);
        let expressions =
            namespaces.iter().flat_map(|selector| selector.match_expressions.iter().flatten());
        Self {
            needs_namespace_labels: labels
                .chain(expressions.map(|expression| &expression.key))
                .any(|key| key != NAMESPACE_NAME),
            namespaces: Matcher::new(namespaces),
            pods: Matcher::new(selection.pod_selector.as_ref()),
        }
    }

    pub fn matches_pod(&self, labels: &Labels) -> bool {
        self.pods.matches(labels)
    }

    pub fn matches_namespace(&self, labels: &Labels) -> bool {
        self.namespaces.matches(labels)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_one_selector_and_any_of_the_list_must_match() {
        let has = |key: &str| json!({"matchLabels": {key: ""}});
        let broken = json!({"matchExpressions": [{"key": "a", "operator": "Near"}]});
        for (one, list, expected) in [
            (json!(null), json!([]), true),
            (json!(null), json!([has("x"), has("a")]), true),
            (json!(null), json!([has("x"), has("y")]), false),
            (json!(null), json!([broken]), false),
            (has("x"), json!([has("a")]), false),
            (has("a"), json!([broken, has("a")]), true),
        ] {
            let (selector, alternatives): (Option<_>, Vec<_>) =
                from_value(json!([one, list])).unwrap();
            let matcher = Matcher::with_any(selector.as_ref(), &alternatives);
            assert_eq!(
                matcher.matches(&[("a".into(), String::new())].into()),
                expected,
                "{one} {list}"
            );
        }
    }
}
