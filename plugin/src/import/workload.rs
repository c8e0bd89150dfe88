//! The pods of an old tool: their settings, and the nodes that they run on.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::notes::{Fate, Notes};
use super::selectors::{self, both};
use super::source::{Source, items, scalar};

const HOSTNAME: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub struct Workload<'a> {
    pub source: &'a Source,
    pod: &'a Value,
    container: &'a Value,
}

/// A tool's flags, each with the environment variable that means the same.
#[derive(Default)]
pub struct Flags {
    pub switches: &'static [(&'static str, &'static str)],
    pub with_value: &'static [(&'static str, &'static str)],
}

pub fn image(container: &Value) -> String {
    container["image"].as_str().unwrap_or_default().replace(['-', '_'], "")
}

pub fn variables(container: &Value) -> impl Iterator<Item = &str> {
    items(&container["env"]).filter_map(|variable| variable["name"].as_str())
}

impl<'a> Workload<'a> {
    /// Finds the tool's containers in an object of any kind.
    fn each(source: &'a Source, is_tool: fn(&Value) -> bool) -> impl Iterator<Item = Self> {
        let pod = &source.object.pointer("/spec/template").unwrap_or(&source.object)["spec"];
        let containers = items(&pod["containers"]).filter(move |container| is_tool(container));
        containers.map(move |container| Self { source, pod, container })
    }

    pub fn of(source: &'a Source, is_tool: fn(&Value) -> bool) -> Option<Self> {
        Self::each(source, is_tool).next()
    }

    /// Finds the tool's installations. A pod or a ReplicaSet only repeats its owner.
    pub fn all(
        sources: &'a [Source],
        tool: &str,
        is_tool: fn(&Value) -> bool,
        notes: &Notes,
    ) -> Vec<Self> {
        let mut all = Vec::new();
        for workload in sources.iter().flat_map(|source| Self::each(source, is_tool)) {
            let source = workload.source;
            let owner = &source.object["metadata"]["ownerReferences"][0];
            let kind = owner["kind"].as_str().unwrap_or_default();
            let kinds = ["DaemonSet", "Deployment"];
            if let Some(owner) = source.find(sources, kind, &owner["name"])
                && Self::of(owner, is_tool).is_some()
            {
                notes.add(Fate::Unnecessary, source, format!("it repeats {}", owner.title));
            } else if source.is("", "Pod") || kinds.iter().any(|kind| source.is("apps", kind)) {
                notes.converted(source, "");
                all.push(workload);
            } else {
                let why = format!(
                    "it runs {tool}, but only a v1 Pod or an apps/v1 DaemonSet or Deployment is read"
                );
                notes.add(Fate::Unsupported, source, why);
            }
        }
        all
    }

    /// The kind and name of each ConfigMap and Secret that the environment refers to.
    pub fn references(&self) -> Vec<(&'static str, &'a str)> {
        let single = items(&self.container["env"]).map(|variable| &variable["valueFrom"]);
        let all = single.chain(items(&self.container["envFrom"])).filter_map(reference);
        all.filter_map(|(kind, target)| Some((kind, target["name"].as_str()?))).collect()
    }

    /// The flags and the environment, which overrides them. A flag is read under its variable's
    /// name. What cannot be read is reported at once.
    pub fn settings(&self, sources: &[Source], flags: &Flags, notes: &'a Notes) -> Fields<'a> {
        for part in ["command", "args", "env", "envFrom"] {
            if !self.container[part].is_array() && !self.container[part].is_null() {
                notes.add_for(Fate::Unsupported, self.source, part, "it must be a list");
            }
        }
        let mut values = self.environment(sources, notes);
        values.retain(|_, value| !value.is_null() && value != "");
        let mut spellings = BTreeMap::new();
        for (flag, value) in self.flags(flags, notes) {
            let known = flags.switches.iter().chain(flags.with_value).find(|known| known.0 == flag);
            match known {
                Some((_, variable)) if values.contains_key(*variable) => {
                    let why = format!("the variable {variable} overrides it");
                    notes.add_for(Fate::Unnecessary, self.source, &flag, why);
                }
                Some((_, variable)) => {
                    values.insert(variable.to_string(), value.into());
                    spellings.insert(variable.to_string(), flag);
                }
                None => {
                    values.insert(flag, value.into());
                }
            }
        }
        Fields::of_map(self.source, values, spellings, notes)
    }

    /// If a name is repeated the last value wins, as it does for kubelet. A reference that cannot be
    /// followed stays a map.
    fn environment(&self, sources: &[Source], notes: &Notes) -> Map<String, Value> {
        let data = |holder: &Value| {
            let (kind, target) = reference(holder)?;
            let found = self.source.find(sources, kind, &target["name"])?;
            notes.converted(found, "");
            Some((found.data(), scalar(&target["key"])))
        };
        let mut values = Map::new();
        for entry in items(&self.container["envFrom"]) {
            let prefix = entry["prefix"].as_str().unwrap_or_default();
            if let Some((data, _)) = data(entry) {
                values.extend(
                    data.into_iter().map(|(key, text)| (format!("{prefix}{key}"), text.into())),
                );
            } else {
                let name = reference(entry).and_then(|(_, target)| scalar(&target["name"]));
                let why = format!("pass its ConfigMap or Secret {} too", name.unwrap_or_default());
                notes.add_for(Fate::Unsupported, self.source, "envFrom", why);
            }
        }
        for variable in items(&self.container["env"]) {
            let value = match variable.get("valueFrom").filter(|from| !from.is_null()) {
                Some(from) => data(from)
                    .and_then(|(mut data, key)| data.remove(&key?))
                    .map_or(from.clone(), Value::from),
                None => variable["value"].clone(),
            };
            values.insert(scalar(&variable["name"]).unwrap_or("env".into()), value);
        }
        values
    }

    fn flags(&self, flags: &Flags, notes: &Notes) -> BTreeMap<String, String> {
        let mut words = self.words().peekable();
        let mut found = BTreeMap::<String, String>::new();
        if words.peek().is_some_and(|program| program.ends_with("sh")) {
            let why = "a shell's script is not read: give its settings as variables";
            notes.add_for(Fate::Unsupported, self.source, "command", why);
            return found;
        }
        while let Some(word) = words.next() {
            if !word.starts_with('-') {
                continue;
            }
            // A flag and its value in one word would put the value, perhaps a password, in a note.
            let (flag, value) = match word.split_once(['=', ' ']) {
                Some((flag, value)) => (flag, Some(value.to_owned())),
                None if flags.switches.iter().any(|known| known.0 == word) => (&*word, None),
                None => (&*word, words.next_if(|next| !next.starts_with('-'))),
            };
            let mut value = value.unwrap_or("true".into());
            // Go's own parser takes one dash or two.
            let flag = format!("--{}", flag.trim_start_matches('-'));
            if let Some(earlier) = found.get(&flag).filter(|_| flag == "--bgppeers") {
                value = format!("{earlier},{value}");
            }
            found.insert(flag, value);
        }
        found
    }

    pub fn has_argument(&self, word: &str) -> bool {
        self.words().any(|found| found == word)
    }

    fn words(&self) -> impl Iterator<Item = String> {
        items(&self.container["command"]).chain(items(&self.container["args"])).filter_map(scalar)
    }

    /// The node of a pod that has been scheduled.
    pub fn own_node(&self) -> Vec<LabelSelector> {
        let named = |name| LabelSelector {
            match_labels: Some([(HOSTNAME.into(), name)].into()),
            ..LabelSelector::default()
        };
        scalar(&self.pod["nodeName"]).map(named).into_iter().collect()
    }

    /// The nodes that the pods may run on.
    pub fn nodes(&self, notes: &Notes) -> anyhow::Result<Vec<LabelSelector>> {
        let parts = ["nodeSelector", "affinity", "tolerations"];
        let placement = parts.map(|part| (part.to_owned(), self.pod[part].clone()));
        let mut pod =
            Fields::of_map(self.source, Map::from_iter(placement), BTreeMap::new(), notes);
        pod.dismiss(
            "tolerations",
            Fate::Changed,
            "a pool does not look at taints: keep addresses off a tainted node with its nodeSelector",
        );
        let labels = json!({"matchLabels": pod.take("nodeSelector")});
        let labels = pod.selector("nodeSelector", labels)?;
        let mut affinity = pod.nested("affinity")?;
        let mut of_nodes = affinity.nested("nodeAffinity")?;
        let why = "it does not limit the nodes that may hold an address";
        affinity.dismiss_all(&["podAffinity", "podAntiAffinity"], Fate::Unnecessary, why);
        of_nodes.dismiss("preferredDuringSchedulingIgnoredDuringExecution", Fate::Unnecessary, why);
        let mut required = of_nodes.nested(REQUIRED)?;
        let mut terms = Vec::new();
        if self.source.object["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet" {
            let why = "a DaemonSet replaces its pods' affinity: pass the DaemonSet, if it has one";
            required.dismiss("nodeSelectorTerms", Fate::Changed, why);
        }
        for mut term in required.each("nodeSelectorTerms")? {
            let mut expressions = term.list("matchExpressions")?;
            for mut field in term.list("matchFields")?.into_iter().filter(Value::is_object) {
                let why = format!("a node is chosen by its label {HOSTNAME}, and not by its name");
                term.note("matchFields", Fate::Changed, why);
                field["key"] = HOSTNAME.into();
                expressions.push(field);
            }
            terms
                .push(term.selector("matchExpressions", json!({"matchExpressions": expressions}))?);
        }
        Ok(both(&selectors::of_nodes(&labels), &terms))
    }
}

fn reference(holder: &Value) -> Option<(&'static str, &Value)> {
    let kinds = [
        ("configMapKeyRef", "ConfigMap"),
        ("configMapRef", "ConfigMap"),
        ("secretKeyRef", "Secret"),
        ("secretRef", "Secret"),
    ];
    kinds.into_iter().find_map(|(field, kind)| Some((kind, holder.get(field)?)))
}
