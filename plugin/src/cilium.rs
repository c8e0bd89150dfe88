//! `doctor`'s advice on Cilium's settings.

use std::time::Duration;

use holdfast_cluster::cilium::{CONFIG_MAP, CONFIG_NAMESPACE};
use holdfast_cluster::view::ConfigMap;
use holdfast_crds::VipAssignment;
use holdfast_operator::cache::policies::own_name;
use k8s_openapi::jiff::SignedDuration;

use crate::access::{Access, if_allowed};

const FAST_TRIGGER: Duration = Duration::from_millis(100);

fn missing_settings(config: &ConfigMap) -> Vec<&'static str> {
    let trigger = config.value("egress-gateway-reconciliation-trigger-interval");
    let is_fast =
        trigger.parse::<SignedDuration>().is_ok_and(|found| found.unsigned_abs() <= FAST_TRIGGER);
    // With any label listed to be kept, Cilium leaves all others out.
    let mut patterns = config.value("labels").split_whitespace();
    let leaves_ours_out =
        patterns.any(|pattern| !pattern.contains('!') || pattern.contains("has-ip"));
    let mut missing = Vec::new();
    missing.extend((!is_fast).then_some("egressGateway.reconciliationTriggerInterval: 100ms"));
    missing.extend((!leaves_ours_out).then_some(r"labels: '!has-ip\.holdfast\.dev'"));
    missing
}

/// The values of Cilium's chart that would make a user's own policy follow its address sooner.
pub async fn advice(
    access: &Access,
    assignments: &[VipAssignment],
) -> anyhow::Result<Option<String>> {
    let has_users_policy = |found: &VipAssignment| {
        let mut policies = found.status.iter().flat_map(|status| &status.policies);
        policies.any(|policy| *policy != own_name(found.spec.address))
    };
    if !assignments.iter().any(has_users_policy) {
        return Ok(None);
    }
    let path = format!("/api/v1/namespaces/{CONFIG_NAMESPACE}/configmaps/{CONFIG_MAP}");
    let Some(config) = if_allowed(access.get(&path).await)? else { return Ok(None) };
    let missing = missing_settings(&serde_json::from_value(config)?);
    Ok((!missing.is_empty()).then(|| {
        format!(
            "Your egress policies would follow a move up to a second sooner with these values in Cilium's chart. Restart its agents afterwards.\n  {}",
            missing.join("\n  ")
        )
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_the_settings_that_are_missing_are_named() {
        for case @ (trigger, labels, missing) in [
            ("1s", "", 2),
            ("", "!job-name", 2),
            ("100ms", "", 1),
            ("50ms", r"!job-name !has-ip\.holdfast\.dev", 0),
            ("1m30s", "app team", 1),
        ] {
            let key = "egress-gateway-reconciliation-trigger-interval";
            let config = from_value(json!({"data": {key: trigger, "labels": labels}})).unwrap();
            assert_eq!(missing_settings(&config).len(), missing, "{case:?}");
        }
    }
}
