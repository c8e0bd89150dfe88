//! Cilium's pools, policies and BGP resources.

use super::*;

const BLOCK: &str = "blocks: [{cidr: 192.0.2.64/28}]";
const NAMESPACE: &str = "io.kubernetes.service.namespace";

fn pool(spec: &str) -> String {
    object("cilium.io/v2", "CiliumLoadBalancerIPPool", "lan", &format!("spec: {{{spec}}}"))
}

fn policy(name: &str, spec: &str) -> String {
    let spec = format!("spec: {{loadBalancerIPs: true, {spec}}}");
    object("cilium.io/v2alpha1", "CiliumL2AnnouncementPolicy", name, &spec)
}

fn selecting(key: &str, value: &str) -> String {
    format!("serviceSelector: {{matchLabels: {{{key}: {value}}}}}")
}

#[test]
fn a_pool_has_the_addresses_that_cilium_gives_out() {
    for (spec, expected) in [
        (BLOCK, json!(["192.0.2.64/28"])),
        ("cidrs: [{cidr: 192.0.2.64/28}]", json!(["192.0.2.65-192.0.2.78"])),
        ("allowFirstLastIPs: 'Yes', cidrs: [{cidr: 192.0.2.64/28}]", json!(["192.0.2.64/28"])),
        (
            "allowFirstLastIPs: No, blocks: [{cidr: '2001:db8::/126'}, {cidr: 192.0.2.8/31}, {start: 192.0.2.20, stop: 192.0.2.29}, {start: 192.0.2.99}]",
            json!([
                "2001:db8::1-2001:db8::2",
                "192.0.2.8/31",
                "192.0.2.20-192.0.2.29",
                "192.0.2.99"
            ]),
        ),
    ] {
        let (code, objects, notes) = import(pool(spec) + &policy("all", ""));
        let pool = json!({"addresses": expected, "shareAcrossNamespaces": true});
        assert_eq!((code, &objects["lan"]), (0, &pool), "{notes}");
    }
}

#[test]
fn a_bad_pool_or_policy_is_named_and_announces_nothing() {
    for (spec, of_policy, cause) in [
        ("blocks: [{cidr: 192.0.2.0/33}]", "", "lan: spec.blocks[0].cidr"),
        ("blocks: [{start: 192.0.2.9, stop: 192.0.2.1}]", "", "spec.blocks[0].start"),
        ("blocks: [{start: 192.0.2.1, end: 192.0.2.9}]", "", "end: there is no such field"),
        ("block: [{cidr: 192.0.2.0/24}]", "", "spec.block: there is no such field"),
        ("blocks: [192.0.2.0/24]", "", "it must be a map"),
        ("blocks: [{cidr: '${LB_CIDR}'}]", "", "template's variable"),
        (BLOCK, "nodeSelectors: [{}]", "all: spec.nodeSelectors: there is no such field"),
        (BLOCK, "serviceSelector: {a: b}", "it is not a label selector"),
    ] {
        let (code, objects, notes) = import(pool(spec) + &policy("all", of_policy));
        assert_noted(&notes, "skipped", cause);
        assert!(code != 0 && (objects["lan"].is_null() || objects["lan"]["mode"] == "None"));
    }
}

#[test]
fn a_pools_selector_and_its_policys_nodes_and_link_are_kept() {
    let selector = format!("serviceSelector: {{matchLabels: {{{NAMESPACE}: shop, tier: web}}}}");
    let workers = json!({"matchExpressions": [{"key": "role", "operator": "DoesNotExist"}]});
    let input = pool(&format!("{BLOCK}, disabled: true, {selector}"))
        + &policy(
            "shop",
            &format!(
                "nodeSelector: {workers}, interfaces: ['^eth1$'], {}",
                selecting(NAMESPACE, "shop")
            ),
        )
        + &policy("other", &selecting(NAMESPACE, "bank"));
    let expected = json!({
        "addresses": ["192.0.2.64/28"], "autoAssign": false, "interface": "eth1", "nodeSelector": workers, "shareAcrossNamespaces": true,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}, "serviceSelector": {"matchLabels": {"tier": "web"}},
    });
    let (code, objects, notes) = import(input);
    assert_eq!((code, &objects["lan"]), (0, &expected), "{notes}");
}

#[test]
fn a_pool_for_one_named_service_is_given_to_no_other() {
    let input = pool(&format!("{BLOCK}, {}", selecting("io.kubernetes.service.name", "web")))
        + &policy("all", "")
        + &balancer("web", "192.0.2.65", "");
    let (code, objects, notes) = import(input);
    let lan =
        json!({"addresses": ["192.0.2.64/28"], "autoAssign": false, "shareAcrossNamespaces": true});
    assert_eq!((code, objects), (3, json!({"lan": lan})));
    assert_noted(&notes, "to do", "holdfast.dev/pool: lan");
}

#[test]
fn a_service_that_no_policy_selects_keeps_its_address_and_is_not_announced() {
    let input = pool(BLOCK)
        + &policy("blue", &selecting("color", "blue"))
        + &policy("red", &selecting("color", "red"))
        + &balancer("seen, labels: {color: red}", "192.0.2.65", "")
        + &balancer("hidden", "192.0.2.64", "");
    let (code, objects, notes) = import(input);
    let colors = ["blue", "red"].map(|color| json!({"matchLabels": {"color": color}}));
    assert_eq!((code, &objects["lan"]["serviceSelectors"]), (0, &json!(colors)), "{notes}");
    assert_eq!(objects["lan"]["addresses"], json!(["192.0.2.65-192.0.2.79"]));
    let hidden = &objects["lan-unannounced"];
    assert_eq!(json!([hidden["addresses"], hidden["mode"]]), json!([["192.0.2.64"], "None"]));
}

#[test]
fn a_policy_does_not_announce_a_service_of_the_other_class() {
    let service = balancer("far", "192.0.2.64", "loadBalancerClass: io.cilium/bgp-control-plane");
    let objects = import(pool(BLOCK) + &policy("all", "") + &service).1;
    assert_eq!(objects["lan-unannounced"]["addresses"], json!(["192.0.2.64"]));
}

#[test]
fn two_policies_with_different_links_each_keep_their_services() {
    let input = pool(BLOCK)
        + &policy("blue", &format!("interfaces: [eth1], {}", selecting("color", "blue")))
        + &policy("red", &format!("interfaces: [eth2], {}", selecting("color", "red")))
        + &balancer("web, labels: {color: red}", "192.0.2.65", "");
    let (code, objects, notes) = import(input);
    let red = &objects["lan-layer2"];
    assert_eq!(
        json!([code, objects["lan"]["interface"], red["interface"], red["addresses"]]),
        json!([3, "eth1", "eth2", ["192.0.2.65"]])
    );
    assert_noted(&notes, "unsupported", "Policy red: it selects only some Services of pool lan");
}

#[test]
fn a_pool_with_no_policy_is_announced_only_if_kube_vip_does_that() {
    let idle = policy("idle", "").replace("loadBalancerIPs: true", "externalIPs: false");
    assert_eq!(import(pool(BLOCK) + &idle).1["lan"]["mode"], "None");
    let kube_vip = pod(&[("svc_enable", "true"), ("vip_interface", "eth3")]);
    let lan = &import(kube_vip + &pool(BLOCK)).1["lan"];
    assert_eq!(json!([lan["mode"], lan["interface"]]), json!([null, "eth3"]));
}

#[test]
fn external_ips_and_ciliums_class_are_served() {
    let asking = |name, kind, address| {
        let spec = format!("spec: {{type: {kind}, externalIPs: [{address}]}}");
        object("v1", "Service", name, &spec)
    };
    let input = policy("all", "externalIPs: true, interfaces: [eth1]")
        + &asking("gateway", "LoadBalancer", "192.0.2.7")
        + &asking("inner", "ClusterIP", "192.0.2.8")
        + &balancer("classy", "192.0.2.9", "loadBalancerClass: io.cilium/l2-announcer")
        + &balancer("two", "192.0.2.10", "externalIPs: [192.0.2.11]");
    let (_, objects, notes) = import(input);
    let pool = &objects["on-request-layer2"];
    assert_eq!(
        json!([pool["addresses"], pool["interface"]]),
        json!([["192.0.2.7-192.0.2.10"], "eth1"])
    );
    assert_noted(&notes, "to do", "Service inner: spec.externalIPs");
    assert_noted(&notes, "to do", "--extra-class=io.cilium/l2-announcer");
    assert_noted(&notes, "unsupported", "make a second Service for 192.0.2.11");
}

fn bgp(advertisements: &str) -> String {
    let of_cilium =
        |kind, name, spec: &str| object("cilium.io/v2", kind, name, &format!("spec: {{{spec}}}"));
    let peers = "[{name: ToR, peerASN: 64512, peerAddress: 192.0.2.254, peerConfigRef: {name: usual}}, {name: mute, peerASN: 1, peerAddress: 192.0.2.253}]";
    of_cilium(
        "CiliumBGPClusterConfig",
        "racks",
        &format!(
            "nodeSelector: {{matchLabels: {{rack: a}}}}, bgpInstances: [{{name: main, localASN: 65001, peers: {peers}}}]"
        ),
    ) + &of_cilium(
        "CiliumBGPPeerConfig",
        "usual",
        "timers: {holdTimeSeconds: 9}, ebgpMultihop: 4, authSecretRef: word, gracefulRestart: {enabled: true}, families: [{afi: ipv4, safi: unicast, advertisements: {matchLabels: {tell: 'yes'}}}]",
    ) + &of_cilium(
        "CiliumBGPAdvertisement",
        "out, labels: {tell: 'yes'}",
        &format!("advertisements: [{advertisements}]"),
    ) + &object("v1", "Secret", "word", "stringData: {password: sesame}")
        + &pool(BLOCK)
}

#[test]
fn bgp_peers_and_advertisements_of_services_are_converted() {
    let services = "advertisementType: Service, service: {addresses: [LoadBalancerIP]}";
    let attributes = "attributes: {localPreference: 50, communities: {standard: ['1:2'], wellKnown: [no-export]}}";
    let (code, objects, notes) =
        import(bgp(&format!("{{{services}, selector: {{}}, {attributes}}}")));
    let rack = json!({"matchLabels": {"rack": "a"}});
    let peer = json!({"address": "192.0.2.254", "asn": 64512, "localAsn": 65001, "nodeSelector": rack, "holdTime": "9s", "multihop": true, "gracefulRestart": "120s", "passwordSecret": "bgp-tor"});
    assert_eq!((code, &objects["tor"]), (0, &peer), "{notes}");
    let lan = &objects["lan"];
    let told = json!({"peers": ["tor"], "communities": ["1:2", "no-export"], "localPref": 50});
    assert_eq!(json!([lan["mode"], lan["bgp"], lan["nodeSelector"]]), json!(["BGP", told, rack]));

    let (code, objects, notes) =
        import(bgp(&format!("{{{services}}}, {{advertisementType: PodCIDR}}")));
    assert_eq!((code, &objects["lan"]["mode"]), (3, &json!("None")));
    assert_noted(&notes, "unsupported", "advertisements[1].advertisementType");
}

#[test]
fn a_policy_counts_only_if_the_charts_values_switch_it_on() {
    for (values, code, mode) in [
        (
            "l2announcements: {enabled: true, leaseDuration: 3s}\nhubble: {enabled: true}",
            0,
            json!(null),
        ),
        ("kubeProxyReplacement: true", 3, json!("None")),
    ] {
        let (found, objects, notes) = import(values.to_owned() + &pool(BLOCK) + &policy("all", ""));
        assert_eq!((found, &objects["lan"]["mode"]), (code, &mode), "{notes}");
        assert_noted(&notes, "irrelevant", "it stays with Cilium");
    }
}
