//! The feed of changes that `status --watch` prints.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::output::{self, Format};

/// The state of each thing that is watched, in words.
pub type States = BTreeMap<String, String>;

pub fn print_changes(format: Format, old: &States, new: &States) -> anyhow::Result<()> {
    let time = format!("{:.0}", Timestamp::now());
    for subject in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        let (was, is) = (old.get(subject), new.get(subject));
        let words = match (was, is) {
            (Some(was), Some(is)) if was != is => format!("{is} (was {was})"),
            (None, Some(is)) => is.clone(),
            (Some(_), None) => "ended".into(),
            _ => continue,
        };
        let change = json!({"time": time, "subject": subject, "from": was, "to": is});
        output::print(&match format {
            Format::Text | Format::Wide => format!("{time}   {subject}: {words}\n"),
            Format::Json => format!("{change}\n"),
            Format::Yaml => format!("---\n{}", format.render(&change, String::new)?),
        })?;
    }
    Ok(())
}
