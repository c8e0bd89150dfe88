//! The API server has versions, conflicts, generations, finalizers and the status subresource.

use std::collections::BTreeMap;
use std::rc::Rc;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, Target, Verb};
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct Store {
    objects: BTreeMap<Target, Rc<Value>>,
    version: u64,
}

pub struct Write {
    pub target: Target,
    pub old: Option<Rc<Value>>,
    pub new: Option<Rc<Value>>,
    pub version: String,
}

impl Store {
    pub fn get(&self, target: &Target) -> Option<&Value> {
        self.objects.get(target).map(Rc::as_ref)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Rc<Value>> {
        let from = self.objects.range(Target { kind, namespace: None, name: String::new() }..);
        from.take_while(move |pair| pair.0.kind == kind).map(|pair| pair.1)
    }

    pub fn apply(&mut self, Call { target, verb }: Call) -> (Reply, Option<Write>) {
        if target.kind == Kind::Event {
            return (Ok(Value::Null), None);
        }
        let old = self.objects.get(&target).cloned();
        let new = match self.outcome(&target, old.as_deref(), verb) {
            Err(failure) => return (Err(failure), None),
            Ok(new) if new.as_ref() == old.as_deref() => {
                return (Ok(new.unwrap_or_default()), None);
            }
            Ok(new) => new,
        };
        self.version += 1;
        let version = self.version.to_string();
        let new = new.map(|mut new| {
            new["metadata"]["resourceVersion"] = version.clone().into();
            Rc::new(new)
        });
        match &new {
            Some(new) => self.objects.insert(target.clone(), new.clone()),
            None => self.objects.remove(&target),
        };
        (Ok(new.as_deref().cloned().unwrap_or_default()), Some(Write { target, old, new, version }))
    }

    fn outcome(
        &self,
        target: &Target,
        old: Option<&Value>,
        verb: Verb,
    ) -> Result<Option<Value>, Failure> {
        let (mut object, patch, condition) = match (old, verb) {
            (None, Verb::Create(mut object)) => {
                let metadata = json!({
                    "uid": self.version.to_string(),
                    "generation": 1,
                    "namespace": target.namespace,
                });
                json_patch::merge(&mut object["metadata"], &metadata);
                return Ok(Some(object));
            }
            (Some(_), Verb::Create(_)) => return Err(Failure::Conflict),
            (None, _) => return Err(Failure::NotFound),
            (Some(old), Verb::Get) => return Ok(Some(old.clone())),
            (Some(old), Verb::Delete { version }) => (old.clone(), None, json!(version)),
            (Some(old), Verb::Patch(patch) | Verb::PatchStatus(patch)) => {
                let condition = patch["metadata"]["resourceVersion"].clone();
                (old.clone(), Some(patch), condition)
            }
        };
        if !condition.is_null() && condition != object["metadata"]["resourceVersion"] {
            return Err(Failure::Conflict);
        }
        json_patch::merge(
            &mut object,
            &patch.unwrap_or(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})),
        );
        if object["metadata"]["deletionTimestamp"].is_string()
            && object["metadata"]["finalizers"][0].is_null()
        {
            return Ok(None);
        }
        if old.is_some_and(|old| old["spec"] != object["spec"]) {
            object["metadata"]["generation"] =
                (object["metadata"]["generation"].as_i64().unwrap_or_default() + 1).into();
        }
        Ok(Some(object))
    }
}
