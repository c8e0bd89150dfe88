//! Reading an object's settings, and accounting for each.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{anyhow, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Map, Value, json};

pub const ASN: std::ops::RangeInclusive<i64> = 1..=4_294_967_294;

/// What became of the settings that were not converted.
#[derive(Default)]
pub struct Notes {
    lines: RefCell<Vec<String>>,
    attention: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Unnecessary,
    Unsupported,
    /// The user has to do something that a manifest cannot.
    ToDo,
    /// The setting was converted, but behaves a little differently.
    Changed,
}

impl Notes {
    pub fn add(&self, fate: Fate, place: impl Display, why: impl Display) {
        let word = ["unnecessary", "unsupported", "to do", "changed"][fate as usize];
        self.attention.set(self.attention.get() || matches!(fate, Fate::Unsupported | Fate::ToDo));
        self.lines.borrow_mut().push(format!("{word}: {place}: {why}"));
    }

    /// Converts one object. If that fails, the error replaces the object's notes, and the rest goes
    /// on.
    pub fn attempt<T>(&self, convert: impl FnOnce() -> anyhow::Result<T>) -> Option<T> {
        let before = self.lines.borrow().len();
        convert()
            .inspect_err(|error| {
                let mut lines = self.lines.borrow_mut();
                lines.truncate(before);
                lines.push(format!("skipped: {error:#}"));
                self.attention.set(true);
            })
            .ok()
    }

    pub fn lines(&self) -> Vec<String> {
        self.lines.borrow().clone()
    }

    pub fn need_attention(&self) -> bool {
        self.attention.get()
    }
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
    map.as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.clone(), scalar(value).unwrap_or_default()))
        .collect()
}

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
    /// File and object, and the path to these fields.
    place: String,
    values: Map<String, Value>,
    notes: &'a Notes,
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        for key in self.keys() {
            self.dismiss(&key, Fate::Unsupported, "Holdfast has no such setting");
        }
    }
}

impl<'a> Fields<'a> {
    pub fn new(place: String, values: &Value, notes: &'a Notes) -> anyhow::Result<Self> {
        let mut values = match values {
            Value::Null => Map::new(),
            Value::Object(values) => values.clone(),
            _ => bail!("{}: it must be a map", place.trim_end_matches(['.', ' '])),
        };
        values.retain(|_, value| ![json!(null), json!(""), json!([]), json!({})].contains(value));
        Ok(Self { place, values, notes })
    }

    pub fn keys(&self) -> Vec<String> {
        self.values.keys().cloned().collect()
    }

    pub fn error(&self, key: &str, why: impl Display) -> anyhow::Error {
        anyhow!("{}{key}: {why:.300}", self.place)
    }

    pub fn note(&self, key: &str, fate: Fate, why: impl Display) {
        self.notes.add(fate, format_args!("{}{key}", self.place), why);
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

    /// Fails if a setting is left that is not among `unsupported`. Without a misspelt selector, an
    /// object would be wider.
    pub fn refuse_unknown(&self, unsupported: &[&str]) -> anyhow::Result<()> {
        match self.values.keys().find(|key| !unsupported.contains(&key.as_str())) {
            Some(key) => Err(self.error(key, "there is no such field: check its spelling")),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, key: &str) -> Value {
        self.values.remove(key).unwrap_or_default()
    }

    pub fn nested(&mut self, key: &str) -> anyhow::Result<Self> {
        Self::new(format!("{}{key}.", self.place), &self.take(key), self.notes)
    }

    pub fn text(&mut self, key: &str) -> anyhow::Result<Option<String>> {
        let value = self.values.remove(key);
        value
            .map(|value| {
                scalar(&value)
                    .ok_or_else(|| self.error(key, "it must be one value, not a list or a map"))
            })
            .transpose()
    }

    /// YAML would change `0x1f` or `True`, so a password must be text.
    pub fn password(&mut self, key: &str) -> anyhow::Result<Option<String>> {
        if self.values.get(key).is_some_and(|value| !value.is_string()) {
            return Err(self.error(key, "put the password in quotes"));
        }
        self.text(key)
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

    pub fn selectors(&mut self, key: &str) -> anyhow::Result<Vec<LabelSelector>> {
        self.list(key)?.into_iter().map(|selector| self.selector(key, selector)).collect()
    }
}
