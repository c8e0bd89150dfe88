//! Brings the CRDs up to the operator's release, because `helm upgrade` leaves them as they are.

use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_cluster::client::Cluster;
use holdfast_crds::names::VERSION;
use semver::Version;
use serde_json::{Value, json};

/// A definition of a later release stays, so that a rollback loses no field.
fn upgrade(stored: &Value, ours: &Value) -> Option<Call> {
    let release = |definition: &Value| {
        Version::parse(definition["metadata"]["annotations"][VERSION].as_str()?).ok()
    };
    let patch =
        json!({"metadata": {"annotations": ours["metadata"]["annotations"]}, "spec": ours["spec"]});
    let target = Kind::Definition.named(ours["metadata"]["name"].as_str()?);
    let version = stored["metadata"]["resourceVersion"].as_str()?;
    (release(stored) < release(ours)).then(|| target.patch_at(version, patch))
}

/// Tries until the API server has taken or refused each definition.
pub async fn upgrade_all(cluster: Cluster) {
    for definition in holdfast_crds::definitions() {
        let name = definition.metadata.name.clone().unwrap_or_default();
        loop {
            let reply = match cluster.call(Kind::Definition.named(&name).get()).await {
                Ok(stored) => match upgrade(&stored, &json!(definition)) {
                    Some(call) => cluster.call(call).await,
                    None => break,
                },
                failure => failure,
            };
            match reply {
                Ok(_) => tracing::info!("upgraded the definition {name}"),
                Err(Failure::Refused(cause)) => {
                    tracing::warn!(
                        "cannot upgrade the definition {name} ({cause}): apply config/crds"
                    );
                    break;
                }
                Err(_) => {}
            }
            tokio::time::sleep(Failure::Throttled.backoff() / 4).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_definition_of_an_earlier_release_is_replaced() {
        let definition = |release: Option<&str>| json!({"metadata": {"name": "a", "resourceVersion": "1", "annotations": {VERSION: release}}});
        for (stored, is_replaced) in
            [(None, true), (Some("0.9.0"), true), (Some("0.10.0"), false), (Some("1.0.0"), false)]
        {
            let call = upgrade(&definition(stored), &definition(Some("0.10.0")));
            assert_eq!(call.is_some(), is_replaced, "{stored:?}");
        }
    }
}
