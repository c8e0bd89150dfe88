//! Helm's rules for combining values.

use serde_json::{Value, json};

const DEEPEST: usize = 32;
const LONGEST_LIST: usize = 256;

/// Maps are joined, and anything else is replaced. A null stays, unlike in a JSON merge patch,
/// because it must still remove the chart's default.
pub fn merge(values: &mut Value, layer: &Value) {
    match (values, layer) {
        (Value::Object(values), Value::Object(layer)) => {
            for (key, value) in layer {
                merge(values.entry(key).or_insert(Value::Null), value);
            }
        }
        (values, _) => *values = layer.clone(),
    }
}

/// Does what `--set` does with a path such as `nodeSelector.example\.org/edge` or `envFrom[0].prefix`.
/// Returns nothing if the path is malformed.
pub fn set(mut values: &mut Value, path: &str, value: Value) -> Option<()> {
    if path.matches(['.', '[']).count() > DEEPEST {
        return None;
    }
    for step in path.replace(r"\.", "\0").split('.') {
        let mut parts = step.split('[');
        let key = parts.next().filter(|key| !key.is_empty())?.replace('\0', ".");
        if !values.is_object() {
            *values = json!({});
        }
        values = &mut values[key];
        for index in parts {
            let index = index
                .strip_suffix(']')?
                .parse::<usize>()
                .ok()
                .filter(|index| *index < LONGEST_LIST)?;
            if !values.is_array() {
                *values = json!([]);
            }
            let list = values.as_array_mut()?;
            list.resize(list.len().max(index + 1), Value::Null);
            values = &mut list[index];
        }
    }
    *values = match value.as_str() {
        Some("null") => Value::Null,
        Some(text) if text.starts_with('{') && text.ends_with('}') && !text.starts_with("{{") => {
            text[1..text.len() - 1].split(',').collect()
        }
        Some(text) => text.replace(r"\,", ",").into(),
        None => value,
    };
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_read_as_helm_reads_it() {
        for (path, value, expected) in [
            ("a.c", "x", Some(json!({"a": {"b": 1, "c": "x"}}))),
            ("a.b", "null", Some(json!({"a": {"b": null}}))),
            (r"a.b.x\.y/z", r"1\,2", Some(json!({"a": {"b": {"x.y/z": "1,2"}}}))),
            ("a[1].c", "{x,y}", Some(json!({"a": [null, {"c": ["x", "y"]}]}))),
            ("a..b", "x", None),
            ("a[x]", "x", None),
            ("a[999999999]", "x", None),
        ] {
            let mut values = json!({"a": {"b": 1}});
            assert_eq!(set(&mut values, path, value.into()).map(|()| values), expected, "{path}");
        }
    }
}
