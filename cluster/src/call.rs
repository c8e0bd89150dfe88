//! An API request as data. Deciding code makes them; the client or the simulation carries them out.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pool,
    Assignment,
    Report,
    Peer,
    Secret,
    ConfigMap,
    Node,
    Namespace,
    Pod,
    Service,
    ServiceCidr,
    EndpointSlice,
    NetworkPolicy,
    Lease,
    Event,
    Definition,
    CiliumNode,
    CiliumPolicy,
    CalicoPool,
}

impl Kind {
    /// The API version, the kind and the plural.
    pub fn names(self) -> (&'static str, &'static str, &'static str) {
        const OURS: &str = "holdfast.dev/v1alpha1";
        match self {
            Self::Pool => (OURS, "VipPool", "vippools"),
            Self::Assignment => (OURS, "VipAssignment", "vipassignments"),
            Self::Report => (OURS, "VipNode", "vipnodes"),
            Self::Peer => (OURS, "BgpPeer", "bgppeers"),
            Self::Secret => ("v1", "Secret", "secrets"),
            Self::ConfigMap => ("v1", "ConfigMap", "configmaps"),
            Self::Node => ("v1", "Node", "nodes"),
            Self::Namespace => ("v1", "Namespace", "namespaces"),
            Self::Pod => ("v1", "Pod", "pods"),
            Self::Service => ("v1", "Service", "services"),
            Self::ServiceCidr => ("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs"),
            Self::EndpointSlice => ("discovery.k8s.io/v1", "EndpointSlice", "endpointslices"),
            Self::NetworkPolicy => ("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"),
            Self::Lease => ("coordination.k8s.io/v1", "Lease", "leases"),
            Self::Event => ("v1", "Event", "events"),
            Self::Definition => {
                ("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
            }
            Self::CalicoPool => ("crd.projectcalico.org/v1", "IPPool", "ippools"),
            Self::CiliumNode => ("cilium.io/v2", "CiliumNode", "ciliumnodes"),
            Self::CiliumPolicy => {
                ("cilium.io/v2", "CiliumEgressGatewayPolicy", "ciliumegressgatewaypolicies")
            }
        }
    }

    pub fn named(self, name: impl Into<String>) -> Target {
        Target { kind: self, namespace: None, name: name.into() }
    }

    /// Whether Holdfast's objects of this kind are in the namespace that it is installed in.
    pub fn is_in_own_namespace(self) -> bool {
        matches!(self, Self::Lease | Self::Secret)
    }
}

/// One object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verb {
    /// An uncached read.
    Get,
    Create(Value),
    /// A JSON merge patch. The patch is conditional if it names a `resourceVersion`.
    Patch(Value),
    PatchStatus(Value),
    Delete {
        version: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub target: Target,
    pub verb: Verb,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("not found")]
    NotFound,
    /// The object has changed, or exists already.
    #[error("conflict")]
    Conflict,
    /// The call did not happen, and will not until someone changes something.
    #[error("refused: {0}")]
    Refused(String),
    /// The call did not happen, because the API server is busy or starting.
    #[error("throttled")]
    Throttled,
    /// The call may have happened, or may yet.
    #[error("no answer: {0}")]
    Unknown(String),
}

impl Failure {
    /// How long to wait before deciding again. After a conflict, the watch usually prompts that
    /// sooner.
    pub fn backoff(&self) -> Duration {
        match self {
            Self::NotFound | Self::Conflict => Duration::from_millis(100),
            Self::Unknown(_) => Duration::from_millis(300),
            Self::Throttled => Duration::from_secs(1),
            Self::Refused(_) => Duration::from_secs(3),
        }
    }
}

pub type Reply = Result<Value, Failure>;

pub fn parse<T: DeserializeOwned>(reply: Reply) -> Result<T, Failure> {
    crate::read::read(reply?)
        .map_err(|error| Failure::Refused(format!("the object cannot be read: {error}")))
}

impl Target {
    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    pub fn get(self) -> Call {
        Call { target: self, verb: Verb::Get }
    }

    pub fn create(self, mut object: Value) -> Call {
        let (api_version, kind, _) = self.kind.names();
        object["apiVersion"] = api_version.into();
        object["kind"] = kind.into();
        object["metadata"]["name"] = self.name.as_str().into();
        Call { target: self, verb: Verb::Create(object) }
    }

    pub fn patch(self, patch: Value) -> Call {
        Call { target: self, verb: Verb::Patch(patch) }
    }

    /// A patch that applies only to the given version.
    pub fn patch_at(self, version: &str, mut patch: Value) -> Call {
        patch["metadata"]["resourceVersion"] = version.into();
        self.patch(patch)
    }

    /// An empty version makes it unconditional.
    pub fn patch_status_at(self, version: &str, status: Value) -> Call {
        let metadata =
            if version.is_empty() { json!({}) } else { json!({"resourceVersion": version}) };
        Call {
            target: self,
            verb: Verb::PatchStatus(json!({"metadata": metadata, "status": status})),
        }
    }

    pub fn delete_at(self, version: &str) -> Call {
        Call { target: self, verb: Verb::Delete { version: version.into() } }
    }
}

/// The merge patch from `old` to `new`. The patch leaves alone the fields that this release does
/// not know.
pub fn difference<T: Serialize>(old: &T, new: &T) -> Value {
    fn between(old: &Value, new: Value) -> Value {
        let (Value::Object(old), Value::Object(fields)) = (old, &new) else { return new };
        let removed = old
            .keys()
            .filter(|key| !fields.contains_key(*key))
            .map(|key| (key.clone(), Value::Null));
        let changed = fields.iter().filter(|(key, value)| old.get(*key) != Some(value));
        let changed = changed.map(|(key, value)| {
            (key.clone(), between(old.get(key).unwrap_or(&Value::Null), value.clone()))
        });
        Value::Object(removed.chain(changed).collect::<Map<_, _>>())
    }
    between(&json!(old), json!(new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_names_only_what_changed() {
        let old = json!({"same": 1, "gone": 2, "list": [1, 2], "inner": {"same": 1, "changed": 1}});
        let new =
            json!({"same": 1, "new": {"a": 1}, "list": [1], "inner": {"same": 1, "changed": 2}});
        assert_eq!(
            difference(&old, &new),
            json!({"gone": null, "new": {"a": 1}, "list": [1], "inner": {"changed": 2}})
        );
    }
}
