//! The charts and values in Flux's, Argo CD's, k3s's and Cluster API's objects.

use serde_json::{Value, json};

use super::charts::Chart;
use super::input;
use super::leftovers::names_a_tool;
use super::notes::{Fate, Notes};
use super::source::{self, Source, entries, items, scalar};
use super::values;

const K3S: &str = "helm.cattle.io";

/// The paths at which values are read, without the indices of lists.
const PLACES: &[&str] = &[
    "spec.values",
    "spec.valuesFrom",
    "spec.valuesContent",
    "spec.valuesSecrets",
    "spec.set",
    "spec.chart.spec.valuesFile",
    "spec.chart.spec.valuesFiles",
    "helm.values",
    "helm.valuesObject",
    "helm.valueFiles",
    "helm.parameters",
];

pub struct Release {
    /// The chart's name, path or URL.
    pub chart: String,
    pub values: Value,
    /// The settings that could not be followed, each with its cure.
    pub gaps: Vec<(String, String)>,
}

impl Release {
    pub fn new(chart: String) -> Self {
        Self { chart, values: json!({}), gaps: Vec::new() }
    }

    fn lack(&mut self, setting: &str, why: impl Into<String>) {
        self.gaps.push((setting.into(), why.into()));
    }

    /// Lays a map, or YAML text, over the values so far.
    fn lay(&mut self, setting: &str, layer: &Value) {
        match layer {
            Value::Null => {}
            Value::Object(_) => values::merge(&mut self.values, layer),
            Value::String(text) => match input::documents(text) {
                Ok(all) if all.iter().any(Value::is_string) => {
                    self.lack(setting, "it must be a map")
                }
                Ok(all) => all.iter().for_each(|document| self.lay(setting, document)),
                Err(error) => self.lack(setting, format!("{error:#}")),
            },
            _ => self.lack(setting, "it must be a map"),
        }
    }

    fn set(&mut self, setting: &str, path: &str, value: Value) {
        if values::set(&mut self.values, path, value).is_none() {
            self.lack(setting, format!("{path:.100} is not the path of a value"));
        }
    }

    fn lack_files(&mut self, holder: &Value, fields: &[&str]) {
        for field in fields {
            let files = &holder[field];
            if files.is_string() || items(files).next().is_some() {
                self.lack(field, "its files are not read: pass the rendered manifests, or what `helm get values` prints, in this object's place");
            }
        }
    }

    /// Finds values that are misspelt or wrongly indented, without which the chart's defaults would
    /// be converted. `path` ends with a dot.
    fn lack_strays(&mut self, path: &str, value: &Value) {
        let why = "values are not read here: check the spelling and the indentation";
        if Chart::of_values(value, "").is_some() {
            self.lack(path.trim_end_matches('.'), why);
        }
        for (key, inner) in entries(value) {
            let path = format!("{path}{key}");
            if PLACES.contains(&path.as_str()) || ["metadata", "status"].contains(&key.as_str()) {
                continue;
            }
            if key.to_lowercase().starts_with("value") || key == "parameters" {
                self.lack(&path, why);
            } else {
                self.lack_strays(&format!("{path}."), inner);
            }
        }
    }

    /// The text under one key of a ConfigMap or a Secret.
    fn follow(&mut self, setting: &str, reference: Reference, notes: &Notes) -> Option<Value> {
        let Reference { holder, name, key, is_optional } = reference;
        let text = holder.and_then(|holder| holder.data().remove(key));
        match holder {
            Some(holder) if text.is_some() => notes.converted(holder, key),
            _ if is_optional => {}
            _ => self.lack(setting, format!("{key} of {name} is not in the input: pass that too")),
        }
        text.map(Value::from)
    }
}

struct Reference<'a> {
    holder: Option<&'a Source>,
    name: String,
    key: &'a str,
    is_optional: bool,
}

impl<'a> Reference<'a> {
    fn new(
        source: &Source,
        sources: &'a [Source],
        kind: &str,
        entry: &Value,
        key: &'a str,
    ) -> Self {
        Self {
            holder: source.find(sources, kind, &entry["name"]),
            name: format!("{kind} {}", scalar(&entry["name"]).unwrap_or_default()),
            key,
            is_optional: entry["optional"] == true,
        }
    }
}

fn flux(source: &Source, sources: &[Source], notes: &Notes) -> Release {
    let spec = &source.object["spec"];
    let chart_ref = &spec["chartRef"];
    let referred = sources.iter().find(|other| {
        other.object["kind"] == chart_ref["kind"] && chart_ref["name"] == other.name()
    });
    let referred = referred.map_or(&Value::Null, |other| &other.object["spec"]);
    let names =
        [&spec["chart"]["spec"]["chart"], &referred["url"], &referred["chart"], &chart_ref["name"]];
    let mut release = Release::new(names.into_iter().find_map(scalar).unwrap_or(source.name()));
    let mut single = Vec::new();
    for entry in items(&spec["valuesFrom"]) {
        let kind = entry["kind"].as_str().unwrap_or_default();
        let key = entry["valuesKey"].as_str().unwrap_or("values.yaml");
        let reference = Reference::new(source, sources, kind, entry, key);
        match (release.follow("valuesFrom", reference, notes), entry["targetPath"].as_str()) {
            (Some(value), Some(path)) => single.push((path, value)),
            (Some(text), None) => release.lay("valuesFrom", &text),
            (None, _) => {}
        }
    }
    release.lay("values", &spec["values"]);
    release.lack_strays("", &source.object);
    for (path, value) in single {
        release.set("valuesFrom", path, value);
    }
    release.lack_files(&spec["chart"]["spec"], &["valuesFile", "valuesFiles"]);
    if items(&spec["postRenderers"]).next().is_some() {
        release.lack("postRenderers", "its patches are not applied: import from the cluster");
    }
    release
}

/// A HelmChartConfig adds values to the HelmChart of its name. RKE2 makes some of those by itself.
fn k3s(source: &Source, sources: &[Source], notes: &Notes) -> Option<Release> {
    let named = |kind| {
        source::all(sources, K3S, kind)
            .find(|other| other.name() == source.name() && other.is_beside(source))
    };
    let mut holders = vec![source];
    if source.kind() == "HelmChart" {
        holders.extend(named("HelmChartConfig"));
    } else if let Some(chart) = named("HelmChart") {
        notes.add(Fate::Converted, source, format!("its values are read with {}", chart.title));
        return None;
    }
    let spec = &source.object["spec"];
    let mut release = Release::new(scalar(&spec["chart"]).unwrap_or(source.name()));
    for holder in holders {
        let spec = &holder.object["spec"];
        release.lack_strays("", &holder.object);
        release.lay("valuesContent", &spec["valuesContent"]);
        release.lay("values", &spec["values"]);
        for entry in items(&spec["valuesSecrets"]) {
            for key in items(&entry["keys"]).filter_map(Value::as_str) {
                let reference = Reference::new(holder, sources, "Secret", entry, key);
                let text = release.follow("valuesSecrets", reference, notes);
                release.lay("valuesSecrets", &text.unwrap_or_default());
            }
        }
    }
    for (path, value) in entries(&spec["set"]) {
        release.set("set", path, value.clone());
    }
    Some(release)
}

fn argo(source: &Source, spec: &Value, notes: &Notes) -> Vec<Release> {
    // Argo CD ignores `source` beside `sources`.
    let mut parts: Vec<_> = items(&spec["sources"]).collect();
    if parts.is_empty() {
        parts.push(&spec["source"]);
    }
    let mut releases = Vec::new();
    for part in parts {
        let repository = part["repoURL"].as_str().unwrap_or_default();
        let mut release = match (scalar(&part["chart"]), scalar(&part["path"])) {
            (Some(chart), _) => Release::new(chart),
            (None, _) if repository.starts_with("oci://") => Release::new(repository.into()),
            (None, Some(path)) => {
                let mut release = Release::new(path);
                release.lack("path", "the files in Git are not in the input: pass what `argocd app manifests` prints");
                release
            }
            // It only lends its files to the other sources.
            (None, None) => continue,
        };
        let helm = &part["helm"];
        let field = if helm["valuesObject"].is_null() { "values" } else { "valuesObject" };
        release.lay(field, &helm[field]);
        if field != "values" && !helm["values"].is_null() && names_a_tool(&release.chart) {
            notes.add_for(
                Fate::Unnecessary,
                source,
                "values",
                "Argo CD ignores it beside valuesObject",
            );
        }
        for parameter in items(&helm["parameters"]) {
            let path = scalar(&parameter["name"]).unwrap_or_default();
            release.set("parameters", &path, parameter["value"].clone());
        }
        release.lack_files(helm, &["valueFiles", "fileParameters"]);
        release.lack_strays("", part);
        releases.push(release);
    }
    // A chart's pools are often in a folder beside it.
    if releases.iter().any(|release| names_a_tool(&release.chart)) {
        let gaps = releases.iter().flat_map(|release| &release.gaps);
        for (setting, why) in gaps.filter(|gap| gap.0 == "path") {
            notes.add_for(Fate::ToDo, source, setting, why);
        }
    }
    releases
}

fn with_values(holder: &Value, chart: &str, values: &str) -> Release {
    let mut release = Release::new(scalar(&holder[chart]).unwrap_or_default());
    release.lay(values, &holder[values]);
    release.lack_files(holder, &["valuesFile", "additionalValuesFiles"]);
    release
}

/// The releases that an object installs.
pub fn read(source: &Source, sources: &[Source], notes: &Notes) -> Vec<Release> {
    let spec = &source.object["spec"];
    match (source.group(), source.kind()) {
        ("helm.toolkit.fluxcd.io", "HelmRelease") => vec![flux(source, sources, notes)],
        (K3S, "HelmChart" | "HelmChartConfig") => Vec::from_iter(k3s(source, sources, notes)),
        ("argoproj.io", "Application") => argo(source, spec, notes),
        ("argoproj.io", "ApplicationSet") => argo(source, &spec["template"]["spec"], notes),
        ("addons.cluster.x-k8s.io", "HelmChartProxy") => {
            vec![with_values(spec, "chartName", "valuesTemplate")]
        }
        ("kustomize.config.k8s.io", "Kustomization") => items(&source.object["helmCharts"])
            .map(|chart| {
                let mut release = with_values(chart, "name", "valuesInline");
                release.lack_files(
                    &source.object,
                    &["patches", "patchesStrategicMerge", "components"],
                );
                release
            })
            .collect(),
        _ => Vec::new(),
    }
}
