//! Files as people save them, and those that cannot be read.

use super::*;

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let expected = import(KUBE_VIP).1;
    let documents: Vec<Value> = serde_saphyr::from_multiple(KUBE_VIP).unwrap();
    for saved in [
        format!("\u{feff}{}", KUBE_VIP.replace('\n', "\r\n")).into_bytes(),
        format!("\u{feff}{KUBE_VIP}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("# comment\n---\n---\n{KUBE_VIP}---\n").into_bytes(),
        documents.iter().map(Value::to_string).collect::<String>().into_bytes(),
        json!({"apiVersion": "v1", "kind": "List", "items": documents}).to_string().into_bytes(),
        json!({"apiVersion": "v1", "kind": "list", "items": documents}).to_string().into_bytes(),
        json!({"items": documents}).to_string().into_bytes(),
    ] {
        assert_eq!(import(saved).1, expected);
    }
}

#[test]
fn a_file_that_cannot_be_read_is_refused_with_nothing_printed() {
    let bomb: String = (1..12)
        .map(|level| {
            format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(","))
        })
        .collect();
    for (input, cause) in [
        ("{\"a\":1}".repeat(3_000_000), "more than 300000 maps"),
        (String::new(), "none of the 0 objects"),
        ("just some words".into(), "not a Kubernetes object"),
        ("kind: Pod".into(), "it needs apiVersion and kind"),
        ("{apiVersion: v1, kind: List, items: {a: b}}".into(), "its items must be a list"),
        ("[".repeat(100_000), "at most 64 levels"),
        (format!("a0: &a0 [x]\n{bomb}"), "not YAML or JSON"),
        (" ".repeat(33 << 20), "larger than 32 MiB"),
    ] {
        let (code, objects, errors) = import(input);
        assert!(
            code == 1 && objects == json!({}) && errors.contains(cause),
            "{cause}: {errors:.400}"
        );
    }
}

#[test]
fn a_bad_object_is_named_with_its_field_and_the_rest_is_converted() {
    for (input, cause) in [
        (
            METALLB.replace("/27", "/33"),
            "standard input: IPAddressPool office: spec.addresses: \"192.0.2.64/33\"",
        ),
        (
            METALLB.replace("64512\n", "many\n"),
            "BGPPeer tor: spec.peerASN: \"many\" is not a whole number",
        ),
        (
            METALLB.replace("bfdProfile: fast", "bfdProfile: slow"),
            "spec.bfdProfile: there is no BFDProfile slow",
        ),
        (
            KUBE_VIP.replace("value: 6443", "value: 70000"),
            "DaemonSet kube-vip-ds: port: 70000 is not between",
        ),
        (KUBE_VIP.replace("192.0.2.95", "192.0.2.5"), "ConfigMap kubevip: data.range-global"),
        (
            METALLB
                .replace("    interfaces:", "  interfaces:")
                .replace("    nodeSelectors:", "  nodeSelectors:"),
            "L2Advertisement office: interfaces: it is outside spec",
        ),
        (METALLB.replace("[eth0]", "[a-name-that-is-too-long]"), "cannot be a link's name"),
        (METALLB.replace("name: office,", "name: My_Office,"), "metadata.name"),
        (
            METALLB.replace("autoAssign", "autoassign"),
            "public: spec.autoassign: there is no such field",
        ),
        (
            METALLB.replace("namespaces:", "namespace:"),
            "spec.serviceAllocation.namespace: there is no such field",
        ),
        (
            METALLB.replace("nodeSelectors", "nodeSelector"),
            "office: spec.nodeSelector: there is no such field",
        ),
        (METALLB.replace("password:", "pasword:"), "tor: spec.pasword: there is no such field"),
        (METALLB.replace("bfdProfile: fast", "vrf: a/b"), "BGPPeer tor: spec.vrf"),
    ] {
        let (code, objects, errors) = import(input);
        let is_named =
            errors.lines().any(|line| line.starts_with("skipped: ") && line.contains(cause));
        assert!(code == 3 && objects != json!({}) && is_named, "{cause}: {errors:.400}");
        assert!(objects["on-request"].is_null(), "it is not known how to announce {objects}");
    }
}
