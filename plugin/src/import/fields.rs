//! Reading an object's settings, and accounting for each.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Map, Value, json};

use super::notes::{Fate, Notes};
use super::source::{Source, entries, scalar, text_map};

pub const ASN: std::ops::RangeInclusive<i64> = 1..=4_294_967_294;

/// A name that an object can have.
pub fn object_name(text: &str) -> String {
    let name: String = text
        .to_lowercase()
        .chars()
        .map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' })
        .collect();
    name.split('-').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-")
}

/// Settings that are taken out as they are read. Settings that are left at the end are reported.
pub struct Fields<'a> {
    source: &'a Source,
    /// The path to these fields, with its last dot.
    path: String,
    values: Map<String, Value>,
    /// What the user wrote, for the settings that are read under another name.
    spellings: BTreeMap<String, String>,
    notes: &'a Notes,
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        self.dismiss_rest(Fate::Unsupported, "Holdfast has no such setting");
    }
}

impl<'a> Fields<'a> {
    pub fn of_map(
        source: &'a Source,
        mut values: Map<String, Value>,
        spellings: BTreeMap<String, String>,
        notes: &'a Notes,
    ) -> Self {
        values.retain(|_, value| ![json!(null), json!(""), json!([]), json!({})].contains(value));
        Self { source, path: String::new(), values, spellings, notes }
    }

    pub fn new(
        source: &'a Source,
        path: &str,
        values: &Value,
        notes: &'a Notes,
    ) -> anyhow::Result<Self> {
        let values = match values {
            Value::Null => Map::new(),
            Value::Object(values) => values.clone(),
            _ => bail!("{source}: {path}: it must be a map"),
        };
        let mut fields = Self::of_map(source, values, BTreeMap::new(), notes);
        if !path.is_empty() {
            fields.path = format!("{path}.");
        }
        Ok(fields)
    }

    /// The spec of a resource whose name a pool or a peer may get.
    pub fn spec(source: &'a Source, notes: &'a Notes) -> anyhow::Result<Self> {
        let name = source.name();
        let is_label =
            |part: &str| !part.is_empty() && object_name(part) == part.replace("--", "-");
        ensure!(
            (1..=240).contains(&name.len()) && name.split('.').all(is_label),
            "{source}: metadata.name: it must be lower-case letters, digits, dots and dashes"
        );
        let known = ["apiVersion", "kind", "metadata", "spec", "status"];
        if let Some((key, _)) =
            entries(&source.object).find(|(key, _)| !known.contains(&key.as_str()))
        {
            bail!("{source}: {key}: it is outside spec, so check its indentation");
        }
        notes.converted(source, "");
        Self::new(source, "spec", &source.object["spec"], notes)
    }

    pub fn keys(&self) -> Vec<String> {
        self.values.keys().cloned().collect()
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.values.get(key).unwrap_or(&Value::Null)
    }

    fn setting(&self, key: &str) -> String {
        format!("{}{}", self.path, self.spellings.get(key).map_or(key, String::as_str))
    }

    pub fn error(&self, key: &str, why: impl Display) -> anyhow::Error {
        anyhow!("{}: {}: {why:.300}", self.source, self.setting(key))
    }

    pub fn note(&self, key: &str, fate: Fate, why: impl Display) {
        self.notes.add_for(fate, self.source, &self.setting(key), why);
    }

    /// Reports a setting if it is there. The value is never shown, because it may be a password.
    pub fn dismiss(&mut self, key: &str, fate: Fate, why: &str) {
        match self.values.remove(key).map(|value| scalar(&value)) {
            Some(value) if fate == Fate::Unsupported && value.as_deref() == Some("false") => {
                self.note(key, Fate::Unnecessary, "it is switched off")
            }
            Some(_) => self.note(key, fate, why),
            None => {}
        }
    }

    pub fn dismiss_all(&mut self, keys: &[&str], fate: Fate, why: &str) {
        for key in keys {
            self.dismiss(key, fate, why);
        }
    }

    pub fn dismiss_prefixed(&mut self, prefixes: &[&str], fate: Fate, why: &str) {
        for key in self.keys() {
            if prefixes.iter().any(|prefix| key.starts_with(prefix)) {
                self.dismiss(&key, fate, why);
            }
        }
    }

    pub fn dismiss_rest(&mut self, fate: Fate, why: &str) {
        self.dismiss_prefixed(&[""], fate, why);
    }

    /// Fails if a setting is left that is not among `unsupported`. Without a misspelt selector, an
    /// object would be wider.
    pub fn refuse_unknown(&self, unsupported: &[&str]) -> anyhow::Result<()> {
        match self.values.keys().find(|key| !unsupported.contains(&key.as_str())) {
            Some(key) => Err(self.error(key, "there is no such field: check its spelling")),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, key: &str) -> Value {
        let value = self.pass_on(key);
        if !value.is_null() {
            self.notes.converted(self.source, &self.setting(key));
        }
        value
    }

    /// Takes a setting whose parts something else will account for.
    pub fn pass_on(&mut self, key: &str) -> Value {
        self.values.remove(key).unwrap_or_default()
    }

    pub fn nested(&mut self, key: &str) -> anyhow::Result<Self> {
        let values = self.pass_on(key);
        Self::new(self.source, &self.setting(key), &values, self.notes)
    }

    /// The maps in a list.
    pub fn each(&mut self, key: &str) -> anyhow::Result<Vec<Self>> {
        let path = self.setting(key);
        match self.values.remove(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(list)) => (0..)
                .zip(&list)
                .map(|(place, item)| {
                    Self::new(self.source, &format!("{path}[{place}]"), item, self.notes)
                })
                .collect(),
            Some(_) => Err(self.error(key, "it must be a list")),
        }
    }

    /// Flux, clusterctl, Helm and kubelet each replace variables, and `import` cannot.
    pub fn text(&mut self, key: &str) -> anyhow::Result<Option<String>> {
        let text = self.verbatim(key)?;
        let has_variable = |text: &str| ["${", "$(", "{{"].iter().any(|mark| text.contains(mark));
        if text.as_deref().is_some_and(has_variable) {
            return Err(self.error(key, "it has a template's variable: put the value in its place"));
        }
        Ok(text)
    }

    fn verbatim(&mut self, key: &str) -> anyhow::Result<Option<String>> {
        match self.take(key) {
            Value::Null => Ok(None),
            value => scalar(&value)
                .map(Some)
                .ok_or_else(|| self.error(key, "it must be one value, not a list or a map")),
        }
    }

    /// YAML would change `0x1f` or `True`, so a password must be text.
    pub fn password(&mut self, key: &str) -> anyhow::Result<Option<String>> {
        match self.values.get(key).map(Value::as_str) {
            Some(None) => Err(self.error(key, "put the password in quotes")),
            Some(Some(text)) if text.starts_with("${") && text.ends_with('}') => self.text(key),
            _ => self.verbatim(key),
        }
    }

    /// The password in the Secret that a setting names.
    pub fn stored_password(&self, key: &str, sources: &[Source], name: &str) -> Option<String> {
        let secret = self.source.find(sources, "Secret", &name.into());
        if let Some(secret) = secret
            && let Some(password) = secret.data().remove("password")
        {
            self.notes.converted(secret, "password");
            return Some(password);
        }
        let why = format!("Secret {name} is not in the input: copy it to holdfast-system");
        self.note(key, Fate::ToDo, why);
        None
    }

    /// A link's name. The name is absent for `auto` and `lo`, which name no link to announce on.
    pub fn link(&self, key: &str, name: Option<String>) -> anyhow::Result<Option<String>> {
        match name {
            Some(name) if name.len() > 15 || name.contains(['/', ' ', ',']) => {
                Err(self.error(key, format!("{name:?} cannot be a link's name")))
            }
            name => Ok(name.filter(|name| !["auto", "lo"].contains(&name.as_str()))),
        }
    }

    pub fn link_in(&mut self, key: &str) -> anyhow::Result<Option<String>> {
        let name = self.text(key)?;
        self.link(key, name)
    }

    pub fn parse<T: FromStr>(&self, key: &str, text: &str, what: &str) -> anyhow::Result<T> {
        text.trim().parse().map_err(|_| self.error(key, format!("{text:?} is not {what}")))
    }

    pub fn value<T: FromStr>(&mut self, key: &str, what: &str) -> anyhow::Result<Option<T>> {
        self.text(key)?.map(|text| self.parse(key, &text, what)).transpose()
    }

    pub fn number(
        &mut self,
        key: &str,
        range: std::ops::RangeInclusive<i64>,
    ) -> anyhow::Result<Option<i64>> {
        match self.value(key, "a whole number")? {
            Some(number) if !range.contains(&number) => Err(self.error(
                key,
                format!("{number} is not between {} and {}", range.start(), range.end()),
            )),
            number => Ok(number),
        }
    }

    /// The length of a prefix around an address, unless it is just the address.
    pub fn prefix_length(&mut self, key: &str, bits: i64) -> anyhow::Result<Option<i32>> {
        Ok(self.number(key, 1..=bits)?.filter(|length| *length < bits).map(|length| length as i32))
    }

    /// Whatever Go or YAML 1.1 takes for a boolean.
    pub fn switch(&mut self, key: &str) -> anyhow::Result<Option<bool>> {
        let read = |text: String| match text.trim().to_lowercase().as_str() {
            "true" | "t" | "1" | "yes" | "on" => Ok(true),
            "false" | "f" | "0" | "no" | "off" => Ok(false),
            _ => Err(text),
        };
        self.text(key)?
            .map(read)
            .transpose()
            .map_err(|text| self.error(key, format!("{text:?} is not true or false")))
    }

    pub fn required<T>(&self, key: &str, value: Option<T>) -> anyhow::Result<T> {
        value.ok_or_else(|| self.error(key, "it is missing"))
    }

    pub fn is_on(&mut self, key: &str) -> anyhow::Result<bool> {
        Ok(self.switch(key)? == Some(true))
    }

    pub fn list(&mut self, key: &str) -> anyhow::Result<Vec<Value>> {
        serde_json::from_value::<Option<_>>(self.take(key))
            .map(Option::unwrap_or_default)
            .map_err(|_| self.error(key, "it must be a list"))
    }

    pub fn texts(&mut self, key: &str) -> anyhow::Result<Vec<String>> {
        self.list(key)?
            .iter()
            .map(|item| {
                scalar(item).ok_or_else(|| self.error(key, "it must be a list of plain values"))
            })
            .collect()
    }

    pub fn selector(&self, key: &str, mut selector: Value) -> anyhow::Result<LabelSelector> {
        let known = selector.as_object().is_some_and(|parts| {
            parts.keys().all(|part| ["matchLabels", "matchExpressions"].contains(&part.as_str()))
        });
        if known && selector["matchLabels"].is_object() {
            selector["matchLabels"] = json!(text_map(&selector["matchLabels"]));
        }
        let selector = serde_json::from_value::<LabelSelector>(selector)
            .ok()
            .filter(|selector| known && kube::core::Selector::try_from(selector.clone()).is_ok());
        selector.ok_or_else(|| self.error(key, "it is not a label selector"))
    }

    /// A selector, if there is one. An empty one is like none.
    pub fn selector_in(&mut self, key: &str) -> anyhow::Result<Option<LabelSelector>> {
        match self.take(key) {
            Value::Null => Ok(None),
            value => self.selector(key, value).map(Some),
        }
    }

    pub fn selectors(&mut self, key: &str) -> anyhow::Result<Vec<LabelSelector>> {
        self.list(key)?.into_iter().map(|selector| self.selector(key, selector)).collect()
    }
}
