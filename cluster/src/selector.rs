//! Label selectors.

use holdfast_crds::egress::Selection;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};

use crate::view::Labels;

/// The label that every namespace has, with its name.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// An absent selector matches everything, and one that is not valid matches nothing.
#[derive(Clone)]
pub struct Matcher(Option<Selector>);

impl Matcher {
    pub fn new(selector: Option<&LabelSelector>) -> Self {
        Self(Selector::try_from(selector.cloned().unwrap_or_default()).ok())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

/// The labels of a namespace that has no others.
pub fn only_name(namespace: &str) -> Labels {
    [(NAMESPACE_NAME.into(), namespace.into())].into()
}

/// The pods that an address selects for egress.
pub struct PodMatcher {
    namespaces: Matcher,
    pods: Matcher,
    /// Otherwise a namespace's name is enough.
    pub needs_namespace_labels: bool,
}

impl PodMatcher {
    pub fn new(selection: &Selection) -> Self {
        let namespaces = selection.namespace_selector.as_ref();
        let labels = namespaces.iter().flat_map(|selector| selector.match_labels.iter().flatten()).map(|(key, _)| key);
        let expressions = namespaces.iter().flat_map(|selector| selector.match_expressions.iter().flatten());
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
