//! An object of the input.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::ByteString;
use serde_json::Value;

/// The origin of the objects that `import` has listed by itself.
pub const CLUSTER: &str = "cluster";

pub struct Source {
    /// The object's file, the object that holds it, or the cluster.
    pub origin: String,
    /// What the user calls it. An object that a chart would make has the title of its release.
    pub title: String,
    pub object: Value,
    /// Whether the report says what became of it.
    pub is_accounted: Cell<bool>,
}

impl Source {
    pub fn new(origin: String, object: Value) -> Self {
        let name = scalar(&object["metadata"]["name"]).unwrap_or_default();
        let title = match (object["kind"].as_str(), object["metadata"]["namespace"].as_str()) {
            (Some("Service"), Some(namespace)) if namespace != "default" => {
                format!("Service {namespace}/{name}")
            }
            (Some(kind), _) => format!("{kind} {name}").trim_end().into(),
            (None, _) => "values".into(),
        };
        Self { origin, title, object, is_accounted: Cell::new(false) }
    }

    /// An object that is reported under this one's name.
    pub fn standing_for(&self, object: Value) -> Self {
        Self { title: self.title.clone(), ..Self::new(self.origin.clone(), object) }
    }

    pub fn group(&self) -> &str {
        let version = self.object["apiVersion"].as_str().unwrap_or_default();
        version.split_once('/').map_or("", |parts| parts.0)
    }

    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.kind() == kind && self.group() == group
    }

    pub fn name(&self) -> String {
        scalar(&self.object["metadata"]["name"]).unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.object["metadata"]["namespace"].as_str().unwrap_or("default")
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        text_map(&self.object["metadata"]["labels"])
    }

    /// Whether the two can be in one namespace. Files often leave that to `kubectl` or Kustomize.
    pub fn is_beside(&self, other: &Self) -> bool {
        let is_open = |source: &Self| source.object["metadata"]["namespace"].is_null();
        is_open(self) || is_open(other) || self.namespace() == other.namespace()
    }

    /// The ConfigMap, Secret or other object that this one refers to.
    pub fn find<'a>(&self, sources: &'a [Self], kind: &str, name: &Value) -> Option<&'a Self> {
        let name = scalar(name)?;
        sources
            .iter()
            .find(|other| other.kind() == kind && other.name() == name && self.is_beside(other))
    }

    /// The entries of a ConfigMap or a Secret that are text.
    pub fn data(&self) -> BTreeMap<String, String> {
        let mut data = text_map(&self.object["data"]);
        if self.kind() == "Secret" {
            data = data
                .into_iter()
                .filter_map(|(key, text)| Some((key, String::from_utf8(base64(&text)?).ok()?)))
                .collect();
            data.extend(text_map(&self.object["stringData"]));
        }
        data
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.title)
    }
}

pub fn all<'a>(
    sources: &'a [Source],
    group: &'a str,
    kind: &'a str,
) -> impl Iterator<Item = &'a Source> {
    sources.iter().filter(move |source| source.is(group, kind))
}

/// A value as text. Numbers and booleans count, because people leave the quotes off them.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

pub fn text_map(map: &Value) -> BTreeMap<String, String> {
    entries(map).map(|(key, value)| (key.clone(), scalar(value).unwrap_or_default())).collect()
}

pub fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

pub fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn base64(text: &str) -> Option<Vec<u8>> {
    let joined: String = text.split_whitespace().collect();
    serde_json::from_value::<ByteString>(joined.into()).ok().map(|bytes| bytes.0)
}
