//! The files that are generated from the types. `make generate` rewrites them; otherwise they are
//! compared.

use std::fmt::Write;
use std::path::Path;

use serde_json::{Value, json};

fn check(path: &str, wanted: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if std::env::var_os("HOLDFAST_GENERATE").is_some() {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, wanted).unwrap();
    }
    let found = std::fs::read_to_string(&file).unwrap_or_default();
    assert!(found == wanted, "{path} has drifted from the types in crds/src: run `make generate`");
}

#[test]
fn the_definitions_match_the_types() {
    for definition in holdfast_crds::definitions() {
        let yaml = serde_saphyr::to_string(&definition).unwrap();
        for folder in ["config/crds", "config/chart/crds"] {
            let path = format!("{folder}/{}.yaml", definition.spec.names.plural);
            check(&path, &format!("# Generated from crds/src by `make generate`.\n{yaml}"));
        }
    }
}

/// Helm checks values by JSON Schema, which has no CEL, and allows unknown fields unless told.
fn for_helm(schema: &Value) -> Value {
    let mut strict = serde_json::Map::new();
    for (key, value) in schema.as_object().into_iter().flatten() {
        let value = match key.as_str() {
            "description" | "default" | "format" | "nullable" => continue,
            key if key.starts_with("x-kubernetes-") => continue,
            "properties" => value
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, field)| (name.clone(), for_helm(field)))
                .collect(),
            "items" | "additionalProperties" => for_helm(value),
            _ => value.clone(),
        };
        strict.insert(key.clone(), value);
    }
    if strict.contains_key("properties") {
        strict.insert("additionalProperties".into(), false.into());
    }
    strict.into()
}

/// The rest of the chart's schema is written by hand.
#[test]
fn the_charts_schema_checks_pools_and_peers_as_the_api_does() {
    let mut chart: Value =
        serde_json::from_str(include_str!("../../config/chart/values.schema.json")).unwrap();
    for definition in holdfast_crds::definitions() {
        let value = match definition.spec.names.kind.as_str() {
            "VipPool" => "pools",
            "BgpPeer" => "bgpPeers",
            _ => continue,
        };
        let spec =
            &json!(definition.spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"];
        chart["properties"][value]["additionalProperties"] = for_helm(spec);
    }
    check("config/chart/values.schema.json", &format!("{chart:#}\n"));
}

/// The fields of a pool's `spec`, by subject.
const POOL_SUBJECTS: [(&str, &str); 7] = [
    ("Addresses for Services", "addresses dhcp autoAssign priority order skipZeroAnd255"),
    (
        "Who may use the pool",
        "namespaceSelector namespaceSelectors serviceSelector serviceSelectors \
         shareAcrossNamespaces",
    ),
    ("The control plane and egress", "controlPlane egress"),
    (
        "Placement",
        "nodeSelector nodeSelectors preferredNodes maxPerNode rebalance ignoreCordon nodeLabels",
    ),
    ("Failover and connections", "failover connections"),
    ("The link", "interface vlan gateways attach arpRateLimit probeAhead filter upnp"),
    ("Routing", "mode bgp advertisements routingTable"),
];

/// The kinds in the order of the reference, and who writes those that users do not.
const KINDS: [(&str, Option<&str>); 4] = [
    ("VipPool", None),
    ("BgpPeer", None),
    ("VipAssignment", Some("The operator and the agents write it")),
    ("VipNode", Some("The node's agent writes it")),
];

fn table(heading: &str, part: &str, schema: &Value, page: &mut String) {
    if schema["properties"].is_object() {
        write!(page, "\n### {heading}\n\n| Field | Type | Meaning |\n|---|---|---|\n").unwrap();
        rows(part, schema, page);
    }
}

fn pool_tables(spec: &Value, page: &mut String) {
    let mut left = spec["properties"].as_object().unwrap().clone();
    for (subject, names) in POOL_SUBJECTS {
        let fields: Value = names
            .split(' ')
            .map(|name| (name, left.remove(name).unwrap_or_else(|| panic!("no field {name}"))))
            .collect();
        table(subject, "spec", &json!({"properties": fields}), page);
    }
    let left = Vec::from_iter(left.keys());
    assert!(left.is_empty(), "give these fields a place in POOL_SUBJECTS: {left:?}");
}

#[test]
fn the_reference_matches_the_types() {
    let mut page =
        String::from("# API reference\n\nGenerated from `crds/src` by `make generate`. ");
    page += "Every kind is in `holdfast.dev/v1alpha1` and is cluster-scoped.\n";
    let definitions = holdfast_crds::definitions();
    assert_eq!(definitions.len(), KINDS.len(), "give the new kind a place in KINDS");
    for (kind, writer) in KINDS {
        let definition = definitions.iter().find(|each| each.spec.names.kind == kind).unwrap();
        let schema = &json!(definition.spec.versions[0].schema)["openAPIV3Schema"];
        let short = definition.spec.names.short_names.clone().unwrap_or_default().join("`, `");
        write!(page, "\n## {kind}\n\n{} Short names: `{short}`.\n", description(schema)).unwrap();
        if let Some(writer) = writer {
            write!(page, "\n**You do not write this kind.** {writer}.\n").unwrap();
        }
        let parts = &schema["properties"];
        if kind == "VipPool" {
            pool_tables(&parts["spec"], &mut page);
        } else {
            table(&format!("{kind}'s spec"), "spec", &parts["spec"], &mut page);
        }
        table(&format!("{kind}'s status"), "status", &parts["status"], &mut page);
    }
    check("docs/api.md", &page);
}

#[test]
fn the_list_of_reasons_matches_the_type() {
    let mut page = String::from(
        "# Reasons\n\nEvery reason that a condition or an Event can give, with what to do about it. ",
    );
    page += "The message beside a reason names the node, pool or entry.\nGenerated from `crds/src/reason.rs` by `make generate`.\n\n";
    page += "| Reason | Meaning | What to do |\n|---|---|---|\n";
    let mut reasons =
        json!(schemars::schema_for!(holdfast_crds::Reason))["oneOf"].as_array().unwrap().clone();
    reasons.sort_by_key(|reason| reason["const"].to_string());
    for reason in reasons {
        let (Some(name), Some(text)) = (reason["const"].as_str(), reason["description"].as_str())
        else {
            panic!("give these reasons a doc comment: {reason}")
        };
        let (meaning, cure) = text.split_once("\n\n").unwrap_or((text, "Nothing."));
        writeln!(
            page,
            "| `{name}` | {} | {} |",
            meaning.replace('\n', " "),
            cure.replace('\n', " ")
        )
        .unwrap();
    }
    check("docs/reasons.md", &page);
}

fn description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}

fn rows(path: &str, schema: &Value, page: &mut String) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let (path, item, list) = match field.get("items") {
            Some(item) => (format!("{path}.{name}[]"), item, "list of "),
            None => (format!("{path}.{name}"), field, ""),
        };
        let selector = item["properties"].get("matchLabels").is_some();
        let kind = match item["enum"].as_array() {
            Some(values) => values.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", "),
            None if selector => "label selector".into(),
            None => item["type"].as_str().unwrap_or_default().into(),
        };
        writeln!(
            page,
            "| `{}` | {list}{kind} | {} |",
            path.trim_end_matches("[]"),
            description(field)
        )
        .unwrap();
        if !selector && name != "conditions" {
            rows(&path, item, page);
        }
    }
}
