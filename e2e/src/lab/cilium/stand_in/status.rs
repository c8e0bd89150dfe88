//! What Cilium says of itself: its health endpoint, its socket and its ConfigMap.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use super::Options;
use crate::lab::cilium::{Mode, Settings, socket};

pub fn config(settings: Settings) -> Value {
    let Settings { mode, dsr, trigger, ignores_our_labels, .. } = settings;
    json!({
        "kube-proxy-replacement": mode.replaces_kube_proxy().to_string(),
        "enable-bpf-masquerade": mode.replaces_kube_proxy().to_string(),
        "enable-host-legacy-routing": (mode == Mode::LegacyRouting).to_string(),
        "enable-egress-gateway": mode.has_gateway().to_string(),
        "egress-gateway-reconciliation-trigger-interval": format!("{trigger:?}"),
        "bpf-lb-mode": if dsr { "dsr" } else { "snat" },
        "bpf-lb-algorithm": if dsr { "maglev" } else { "random" },
        "labels": if ignores_our_labels { r"!has-ip\.holdfast\.dev" } else { "" },
    })
}

/// One body answers every path, because `/v1/healthz` and `/v1/config` share no field.
fn body(Options { mode, dsr, .. }: &Options) -> String {
    let routing =
        if matches!(mode, Mode::Defaults | Mode::LegacyRouting) { "Legacy" } else { "BPF" };
    let (forwarding, algorithm) = if *dsr { ("DSR", "Maglev") } else { ("SNAT", "Random") };
    let replaces = mode.replaces_kube_proxy();
    let node_port = json!({"enabled": replaces, "mode": forwarding, "algorithm": algorithm});
    let settings =
        json!({"EnableBPFMasquerade": replaces, "EnableEgressGateway": mode.has_gateway()});
    json!({
        "routing": {"intra-host-routing-mode": routing},
        "kube-proxy-replacement": {"features": {"nodePort": node_port}},
        "status": {"daemonConfigurationMap": settings},
    })
    .to_string()
}

fn answer_all(streams: impl Iterator<Item = impl Read + Write>, body: &str) {
    let length = body.len();
    let answer =
        format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}");
    for mut stream in streams {
        // A client that has given up needs no answer.
        if stream.read(&mut [0; 1024]).is_ok() {
            let _ = stream.write_all(answer.as_bytes());
        }
    }
}

pub fn serve(options: &Options) {
    let path = socket(&options.node);
    // The last agent's socket is in the way, if there was one.
    let _ = std::fs::remove_file(&path);
    let (api, body) = (UnixListener::bind(path).unwrap(), body(options));
    std::thread::spawn(move || answer_all(api.incoming().flatten(), &body));
    let health = TcpListener::bind("127.0.0.1:9879").unwrap();
    std::thread::spawn(move || answer_all(health.incoming().flatten(), ""));
}
