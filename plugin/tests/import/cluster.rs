//! Reading a cluster. A support bundle answers the same requests as an API server.

use super::*;

#[test]
fn ciliums_objects_and_all_that_kube_vip_refers_to_are_read() {
    let named = |name: &str, spec: Value| json!({"metadata": {"name": name, "namespace": "net"}, "spec": spec});
    let mut settings = named("settings", Value::Null);
    settings["data"] = json!({"cp_enable": "true", "address": "192.0.2.40"});
    let container =
        json!({"image": "kube-vip", "envFrom": [{"configMapRef": {"name": "settings"}}]});
    let installer = json!({"containers": [{"image": "helm", "args": ["kube-vip/kube-vip"]}]});
    let summary = json!({"date": "2026-01-01T00:00:00Z", "namespace": "net", "operatorRunning": true, "versions": {}, "missing": {}});
    let files = json!({
        "summary": summary,
        "objects/configmaps": [settings],
        "objects/daemonsets": [named("lb", json!({"template": {"spec": {"containers": [container]}}}))],
        "objects/deployments": [named("installer", json!({"template": {"spec": installer}}))],
        "objects/services": [named("inner", json!({"type": "ClusterIP", "externalIPs": ["192.0.2.7"]}))],
        "objects/ciliumloadbalancerippools": [{"metadata": {"name": "lan"}, "spec": {"blocks": [{"cidr": "192.0.2.64/28"}]}}],
        "objects/ciliuml2announcementpolicies": [{"metadata": {"name": "all"}, "spec": {"loadBalancerIPs": true, "externalIPs": true}}],
    });
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    for (name, content) in files.as_object().unwrap() {
        let text = content.to_string();
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        tar.append_data(&mut header, format!("{name}.json"), text.as_bytes()).unwrap();
    }
    let bundle = concat!(env!("CARGO_TARGET_TMPDIR"), "/import-bundle.tar.gz");
    std::fs::write(bundle, tar.into_inner().unwrap().finish().unwrap()).unwrap();

    let (_, objects, notes) = import_with(&["--bundle", bundle], "");
    let lan = json!({"addresses": ["192.0.2.64/28"], "shareAcrossNamespaces": true});
    assert_eq!(objects["lan"], lan, "{notes}");
    assert_eq!(objects["control-plane"]["controlPlane"]["addresses"], json!(["192.0.2.40"]));
    assert_noted(&notes, "to do", "cluster: Service net/inner: spec.externalIPs");
    assert!(!notes.contains("installer"), "{notes}");
}
