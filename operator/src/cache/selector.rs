//! Label selectors.

use holdfast_cluster::view::Labels;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};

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
