//! Reading MetalLB's resources.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::Source;
use super::fields::{Fields, Notes, object_name};

pub const GROUP: &str = "metallb.io";

pub struct Input<'a> {
    pub sources: &'a [Source],
    pub notes: &'a Notes,
}

impl<'a> Input<'a> {
    pub fn all(&self, kind: &'a str) -> impl Iterator<Item = &'a Source> + use<'a> {
        self.sources.iter().filter(move |source| source.is(GROUP, kind))
    }

    pub fn spec(&self, source: &Source) -> anyhow::Result<Fields<'a>> {
        let name = source.name();
        let valid = (1..=240).contains(&name.len())
            && name
                .split('.')
                .all(|part| !part.is_empty() && object_name(part) == part.replace("--", "-"));
        anyhow::ensure!(
            valid,
            "{source}: metadata.name: it must be lower-case letters, digits, dots and dashes"
        );
        let keys = source.object.as_object().into_iter().flat_map(|object| object.keys());
        if let Some(key) = keys.into_iter().find(|key| {
            !["apiVersion", "kind", "metadata", "spec", "status"].contains(&key.as_str())
        }) {
            anyhow::bail!("{source}: {key}: it is outside spec, so check its indentation");
        }
        Fields::new(format!("{source}: spec."), &source.object["spec"], self.notes)
    }
}

/// MetalLB takes any of its selectors. One alone goes into the field that every release of Holdfast
/// reads.
pub fn one_or_list(
    mut selectors: Vec<LabelSelector>,
) -> (Option<LabelSelector>, Vec<LabelSelector>) {
    if selectors.len() == 1 { (selectors.pop(), Vec::new()) } else { (None, selectors) }
}
