//! `kubectl holdfast import`, as a user runs it.

mod cilium;
mod cluster;
mod files;
mod helm;
mod kube_vip;
mod machines;
mod metallb;
mod report;
mod services;
mod workloads;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const KUBE_VIP: &str = include_str!("../samples/kube-vip.yaml");
const METALLB: &str = include_str!("../samples/metallb.yaml");

/// The exit code, each object's spec or data by its name, and standard error.
fn import(input: impl AsRef<[u8]>) -> (i32, Value, String) {
    import_with(&["-f", "-"], input)
}

fn import_with(arguments: &[&str], input: impl AsRef<[u8]>) -> (i32, Value, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-holdfast"));
    command
        .arg("import")
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // It stops reading input that is too large.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(std::str::from_utf8(&output.stdout).unwrap()).unwrap();
    let named = objects.iter().map(|object| {
        (
            object["metadata"]["name"].as_str().unwrap(),
            object.get("spec").unwrap_or(&object["data"]).clone(),
        )
    });
    (output.status.code().unwrap(), named.collect(), String::from_utf8(output.stderr).unwrap())
}

fn pod(variables: &[(&str, &str)]) -> String {
    let env: Vec<_> =
        variables.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    let containers = json!([{"image": "ghcr.io/kube-vip/kube-vip", "env": env}]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kube-vip"}, "spec": {"containers": containers}})
        .to_string()
}

/// One YAML document. `rest` has its other fields.
fn object(version: &str, kind: &str, name: &str, rest: &str) -> String {
    format!("\n---\n{{apiVersion: {version}, kind: {kind}, metadata: {{name: {name}}}, {rest}}}\n")
}

/// A LoadBalancer Service that has the address. `name` may be followed by other metadata.
fn balancer(name: &str, address: &str, spec: &str) -> String {
    let status = format!("status: {{loadBalancer: {{ingress: [{{ip: {address}}}]}}}}");
    object("v1", "Service", name, &format!("spec: {{type: LoadBalancer, {spec}}}, {status}"))
}

#[track_caller]
fn assert_noted(notes: &str, fate: &str, words: &str) {
    let is_noted = notes.lines().any(|line| line.starts_with(fate) && line.contains(words));
    assert!(is_noted, "no {fate:?} line has {words:?}:\n{notes}");
}

/// A DaemonSet of kube-vip with these variables, and these other fields in its pods' spec.
fn daemon_set(name: &str, variables: &[(&str, &str)], mut spec: Value) -> String {
    let pod: Value = serde_json::from_str(&pod(variables)).unwrap();
    spec["containers"] = pod["spec"]["containers"].clone();
    object("apps/v1", "DaemonSet", name, &format!("spec: {{template: {{spec: {spec}}}}}"))
}

fn ranges(data: &str) -> String {
    object("v1", "ConfigMap", "kubevip", &format!("data: {{{data}}}"))
}

fn base64(bytes: impl Into<Vec<u8>>) -> Value {
    json!(k8s_openapi::ByteString(bytes.into()))
}
