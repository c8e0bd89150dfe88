//! Cilium's mode, as its running agent reports it and as its ConfigMap sets it.

use holdfast_crds::cilium::CiliumMode;
use serde_json::Value;

use crate::view::ConfigMap;

pub const CONFIG_MAP: &str = "cilium-config";
pub const CONFIG_NAMESPACE: &str = "kube-system";

fn keeps_connections(forwarding: &str, algorithm: &str) -> bool {
    // The hybrid mode is DSR for TCP.
    ["dsr", "hybrid"].iter().any(|mode| forwarding.eq_ignore_ascii_case(mode))
        && algorithm.eq_ignore_ascii_case("maglev")
}

/// Reads the answers of Cilium's agent to `/v1/healthz` and `/v1/config`. An agent that is starting
/// may not report its routing yet.
pub fn reported_mode(status: &Value, config: &Value) -> Option<CiliumMode> {
    let routing = status["routing"]["intra-host-routing-mode"].as_str()?;
    let node_port = &status["kube-proxy-replacement"]["features"]["nodePort"];
    let of_node_port = |field: &str| node_port[field].as_str().unwrap_or_default();
    let settings = config["status"]["daemonConfigurationMap"].as_object()?;
    let is_on = |name: &str| settings.get(name) == Some(&Value::Bool(true));
    Some(CiliumMode {
        bpf_host_routing: routing == "BPF",
        bpf_masquerade: is_on("EnableBPFMasquerade"),
        // The setting was renamed in Cilium 1.18.
        egress_gateway: is_on("EnableEgressGateway") || is_on("EnableIPv4EgressGateway"),
        load_balancer: node_port["enabled"] == true,
        keeps_connections: keeps_connections(of_node_port("mode"), of_node_port("algorithm")),
    })
}

/// The mode in which Cilium's agents start, unless a CiliumNodeConfig or a flag overrules it.
pub fn configured_mode(config: &ConfigMap) -> CiliumMode {
    let is = |key, value: &str| config.value(key).eq_ignore_ascii_case(value);
    let load_balancer = is("kube-proxy-replacement", "true");
    let bpf_masquerade = is("enable-bpf-masquerade", "true");
    let masquerades = |family, masquerade| !is(family, "false") && !is(masquerade, "false");
    let needs_iptables = !bpf_masquerade
        && (masquerades("enable-ipv4", "enable-ipv4-masquerade")
            || masquerades("enable-ipv6", "enable-ipv6-masquerade"));
    CiliumMode {
        bpf_host_routing: load_balancer
            && !needs_iptables
            && !is("enable-host-legacy-routing", "true"),
        bpf_masquerade,
        egress_gateway: is("enable-egress-gateway", "true")
            || is("enable-ipv4-egress-gateway", "true"),
        load_balancer,
        keeps_connections: load_balancer
            && keeps_connections(config.value("bpf-lb-mode"), config.value("bpf-lb-algorithm")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_the_kube_proxy_replacement_without_iptables_masquerading_bypasses_nftables() {
        let bypasses = json!({"bpfHostRouting": true, "bpfMasquerade": true, "loadBalancer": true});
        let (replace, masquerade) = ("kube-proxy-replacement", "enable-bpf-masquerade");
        for (data, mode) in [
            (json!({replace: "false"}), json!({})),
            (json!({masquerade: "true"}), json!({"bpfMasquerade": true})),
            (json!({replace: "true"}), json!({"loadBalancer": true})),
            (json!({replace: "true", masquerade: " True\n"}), bypasses),
            (
                json!({replace: "true", masquerade: "true", "enable-host-legacy-routing": "true"}),
                json!({"bpfMasquerade": true, "loadBalancer": true}),
            ),
            (
                json!({replace: "true", "enable-ipv4-masquerade": "false", "enable-ipv6": "false"}),
                json!({"bpfHostRouting": true, "loadBalancer": true}),
            ),
            (
                json!({replace: "true", "bpf-lb-mode": "dsr", "bpf-lb-algorithm": "maglev"}),
                json!({"loadBalancer": true, "keepsConnections": true}),
            ),
            (json!({replace: "true", "bpf-lb-mode": "dsr"}), json!({"loadBalancer": true})),
            (json!({"enable-ipv4-egress-gateway": "true"}), json!({"egressGateway": true})),
        ] {
            let config = from_value(json!({"data": data})).unwrap();
            assert_eq!(json!(configured_mode(&config)), mode, "{data}");
        }
    }

    #[test]
    fn an_agent_reports_its_mode_once_it_knows_its_routing() {
        let node_port = json!({"enabled": true, "mode": "Hybrid", "algorithm": "Maglev"});
        let mut status = json!({"kube-proxy-replacement": {"features": {"nodePort": node_port}}});
        let config = json!({"status": {"daemonConfigurationMap": {"EnableEgressGateway": true}}});
        assert_eq!(reported_mode(&status, &config), None);
        status["routing"] = json!({"intra-host-routing-mode": "Legacy"});
        assert_eq!(
            json!(reported_mode(&status, &config)),
            json!({"egressGateway": true, "loadBalancer": true, "keepsConnections": true})
        );
        status["routing"] = json!({"intra-host-routing-mode": "BPF"});
        assert!(reported_mode(&status, &config).unwrap().bpf_host_routing);
        assert_eq!(reported_mode(&status, &json!({})), None);
    }
}
