//! Reading objects that others have written. The API server accepts more than Holdfast's types can
//! hold, such as a number that is too large or a value from a later release. Such a field is left
//! out, and the rest is read.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

/// Each field that is left out costs another pass over the object.
const MOST_LEFT_OUT: usize = 2000;

/// Fails if the object lacks something that it cannot do without.
pub fn read<T: DeserializeOwned>(mut object: Value) -> Result<T, String> {
    let first_error = match T::deserialize(&object) {
        Ok(read) => return Ok(read),
        Err(error) => error,
    };
    for _ in 0..MOST_LEFT_OUT {
        match serde_path_to_error::deserialize(&object) {
            Ok(read) => {
                let name = object["metadata"]["name"].as_str();
                tracing::debug!(name, error = %first_error, "left out the fields that cannot be read");
                return Ok(read);
            }
            Err(error) if remove(&mut object, &Vec::from_iter(error.path())).is_some() => {}
            Err(_) => break,
        }
    }
    Err(format!("{:.300}", first_error.to_string()))
}

/// Removes what the path leads to. A path into the variant of an enum ends early.
fn remove(parent: &mut Value, path: &[&Segment]) -> Option<Value> {
    let (first, rest) = path.split_first()?;
    match (first, parent) {
        (Segment::Map { key }, Value::Object(fields)) => {
            remove(fields.get_mut(key)?, rest).or_else(|| fields.remove(key))
        }
        (Segment::Seq { index }, Value::Array(items)) => {
            remove(items.get_mut(*index)?, rest).or_else(|| Some(items.remove(*index)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::{VipAssignment, VipNode, VipPool};
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_smallest_part_that_cannot_be_read_is_left_out() {
        let spec =
            json!({"addresses": ["192.0.2.64/27"], "priority": 3_000_000_000_u32, "mode": "Later"});
        let pool: VipPool = read(json!({"metadata": {}, "spec": spec})).unwrap();
        assert_eq!(json!(pool.spec), json!({"addresses": ["192.0.2.64/27"]}));

        let link = json!({"name": "eth0", "mac": "02:00:00:00:00:01", "carrier": true, "routers": ["x", "192.0.2.254"]});
        let node: VipNode =
            read(json!({"metadata": {}, "spec": {"links": [{"name": "no MAC"}, link]}})).unwrap();
        assert_eq!(
            (node.spec.links.len(), json!(node.spec.links[0].routers)),
            (1, json!(["192.0.2.254"]))
        );
    }

    #[test]
    fn an_object_without_its_essentials_is_refused_with_the_first_cause() {
        let spec = json!({"address": "nowhere", "pool": "lan", "purpose": "Service"});
        let error = read::<VipAssignment>(json!({"metadata": {}, "spec": spec})).unwrap_err();
        assert!(error.contains("invalid IP address"), "{error}");
    }
}
