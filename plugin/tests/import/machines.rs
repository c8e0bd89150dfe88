//! Manifests inside Cluster API's objects.

use super::*;

const PATH: &str = "/etc/kubernetes/manifests/kube-vip.yaml";

fn static_pod() -> String {
    pod(&[("cp_enable", "true"), ("address", "192.0.2.40")])
}

fn control_plane(config: Value) -> String {
    let spec = format!("spec: {{kubeadmConfigSpec: {config}}}");
    object("controlplane.cluster.x-k8s.io/v1beta1", "KubeadmControlPlane", "main", &spec)
}

#[test]
fn a_static_pod_is_found_in_every_kind_and_encoding() {
    let plain = json!([{"path": PATH, "content": static_pod()}, {"path": "/etc/kube-vip.hosts", "content": "127.0.0.1 kubernetes"}, {"path": "/prepare", "content": "#!/bin/sh\ngrep apiVersion: kube-vip.yaml"}]);
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(static_pod().as_bytes()).unwrap();
    let encoded = |encoding, bytes| {
        control_plane(
            json!({"files": [{"path": PATH, "encoding": encoding, "content": base64(bytes)}]}),
        )
    };
    let of_kind = |group: &str, kind, spec: Value| {
        object(&format!("{group}.cluster.x-k8s.io/v1beta2"), kind, "main", &format!("spec: {spec}"))
    };
    let holder = |kind| {
        object("v1", kind, "files", &format!("stringData: {{pod: {}}}", json!(static_pod())))
    };
    for (input, extra_ports) in [
        (control_plane(json!({"files": plain})), json!(null)),
        (
            of_kind(
                "controlplane",
                "KubeadmControlPlaneTemplate",
                json!({"template": {"spec": {"kubeadmConfigSpec": {"files": plain}}}}),
            ),
            json!(null),
        ),
        (of_kind("bootstrap", "KubeadmConfig", json!({"files": plain})), json!(null)),
        (
            of_kind(
                "bootstrap",
                "KubeadmConfigTemplate",
                json!({"template": {"spec": {"files": plain}}}),
            ),
            json!(null),
        ),
        (of_kind("controlplane", "RKE2ControlPlane", json!({"files": plain})), json!([9345])),
        (encoded("base64", static_pod().into_bytes()), json!(null)),
        (encoded("gzip+base64", zipped.finish().unwrap()), json!(null)),
        (
            control_plane(
                json!({"files": [{"path": PATH, "contentFrom": {"secret": {"name": "files", "key": "pod"}}}]}),
            ) + &holder("Secret"),
            json!(null),
        ),
        (holder("ConfigMap").replace("stringData", "data"), json!(null)),
    ] {
        let (code, objects, notes) = import(&input);
        let front = &objects["control-plane"]["controlPlane"];
        let found = json!([code, front["addresses"], front["extraPorts"]]);
        assert_eq!(found, json!([0, ["192.0.2.40"], extra_ports]), "{input}\n{notes}");
    }
}

#[test]
fn a_static_pod_that_cannot_be_read_is_named_with_its_cause() {
    let file = |mut file: Value| {
        file["path"] = PATH.into();
        json!({"files": [file]})
    };
    for (config, fate, words) in [
        (
            file(json!({"content": static_pod().replace("192.0.2.40", "${ENDPOINT}")})),
            "skipped",
            "Pod kube-vip: address: it has a template's variable",
        ),
        (
            file(json!({"content": static_pod().replace(']', "")})),
            "skipped",
            "kube-vip.yaml: it is not YAML",
        ),
        (
            file(json!({"content": "#!/bin/sh\nkube-vip manifest pod"})),
            "skipped",
            "a script is not read",
        ),
        (file(json!({"content": "?", "encoding": "base64"})), "skipped", "not base64"),
        (
            file(json!({"contentFrom": {"secret": {"name": "files", "key": "pod"}}})),
            "skipped",
            "is not in the input",
        ),
        (
            json!({"files": [{"path": "/etc/motd"}], "preKubeadmCommands": ["kube-vip manifest pod --arp"]}),
            "unsupported",
            "in a place that is not read",
        ),
    ] {
        let (code, _, notes) = import(control_plane(config));
        assert_noted(&notes, fate, "KubeadmControlPlane main");
        assert_noted(&notes, fate, words);
        assert_eq!(code, 1);
    }
}
