//! MetalLB's resources and pods.

use super::*;

#[test]
fn metallb_becomes_pools_peers_and_secrets() {
    let (_, objects, notes) = import(METALLB);
    let office = &objects["office"];
    assert_eq!([&office["interface"], &office["priority"]], [&json!("eth0"), &json!(50)]);
    assert_eq!(
        office["nodeSelectors"],
        json!(["n1", "n2"].map(|node| json!({"matchLabels": {"kubernetes.io/hostname": node}})))
    );
    assert_eq!(
        office["namespaceSelector"]["matchExpressions"][0]["values"],
        json!(["default", "team"])
    );
    let bgp = json!({"aggregationLength": 24, "localPref": 200, "communities": ["1234:1", "64512:1:2"], "peers": ["tor"]});
    assert_eq!(
        [&objects["public"]["mode"], &objects["public"]["advertisements"]],
        [&json!("BGP"), &json!([bgp])]
    );
    let peer = json!({
        "address": "192.0.2.254", "asn": 64512, "localAsn": 4_200_000_001_u32, "holdTime": "90s", "passwordSecret": "bgp-tor",
        "gracefulRestart": "120s", "bfd": {"receiveInterval": "100ms", "transmitInterval": "150ms", "multiplier": 4},
    });
    assert_eq!(objects["tor"], peer);
    assert_eq!(objects["bgp-tor"], json!({"password": "b3Blbi1zZXNhbWU="}));
    assert!(
        notes.contains("unnecessary: standard input: BGPPeer tor: spec.keepaliveTime"),
        "{notes}"
    );
}

fn metallb(objects: &[(&str, &str, &str)]) -> (i32, Value, String) {
    let object = |(kind, name, spec): &(&str, &str, &str)| {
        format!(
            "---\n{{apiVersion: metallb.io/v1beta1, kind: {kind}, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
        )
    };
    import(objects.iter().map(object).collect::<String>())
}

#[test]
fn a_pools_advertisements_keep_their_meaning_and_are_never_widened() {
    let [a, b] = ["a", "b"].map(|key| json!({"matchLabels": {key: "1"}}));
    let on_a = format!("nodeSelectors: [{a}]");
    let on_b = format!("nodeSelectors: [{b}]");
    let link = "L2Advertisement";
    let routers = "BGPAdvertisement";
    for (advertisements, expected) in [
        (vec![], json!({"mode": "None"})),
        (vec![(link, &*on_a), (link, &on_b)], json!({"nodeSelectors": [a, b]})),
        (vec![(link, &on_a), (link, "")], json!({})),
        (vec![(routers, &on_a)], json!({"mode": "BGP", "nodeSelector": a})),
        (vec![(routers, &on_a), (link, "")], json!({"advertisements": [{"nodeSelectors": [a]}]})),
        (
            vec![(routers, "aggregationLength: 24"), (routers, "communities: ['65535:65282']")],
            json!({"mode": "BGP", "advertisements": [{"aggregationLength": 24}, {"communities": ["65535:65282"]}]}),
        ),
        (vec![(link, &format!("serviceSelectors: [{a}]"))], json!({"mode": "None"})),
    ] {
        let mut objects = vec![("IPAddressPool", "pool", "addresses: [198.18.0.0/24]")];
        objects.extend(
            advertisements
                .iter()
                .zip(["one", "two"])
                .map(|((kind, spec), name)| (*kind, name, *spec)),
        );
        let mut pool = metallb(&objects).1["pool"].take();
        pool.as_object_mut()
            .unwrap()
            .retain(|field, _| !["addresses", "shareAcrossNamespaces"].contains(&field.as_str()));
        assert_eq!(pool, expected, "{advertisements:?}");
    }
}

#[test]
fn a_tenants_pool_comes_before_a_general_one_and_keeps_every_selector() {
    let tenant = "addresses: [198.18.1.0/24], serviceAllocation: {namespaces: [shop], namespaceSelectors: [{matchLabels: {a: b}}]}";
    let objects = metallb(&[
        ("IPAddressPool", "general", "addresses: [198.18.0.0/24]"),
        ("IPAddressPool", "tenant", tenant),
    ])
    .1;
    assert!(
        objects["general"]["priority"].is_null()
            && objects["tenant"]["priority"].as_i64().unwrap() < i32::MAX.into()
    );
    assert_eq!(objects["tenant"]["namespaceSelectors"].as_array().unwrap().len(), 2);
}

#[test]
fn peers_with_no_address_or_no_as_number_are_converted() {
    let (code, objects, _) = metallb(&[
        ("BGPPeer", "bare", "myASN: 1, peerASN: 0, dynamicASN: external, interface: eth1"),
        ("BGPPeer", "inner", "myASN: 1, dynamicASN: internal, peerAddress: 192.0.2.254"),
    ]);
    let bare = json!({"address": "fe80::", "interface": "eth1", "asn": 0, "anyExternalAsn": true, "localAsn": 1});
    assert_eq!((code, &objects["bare"], &objects["inner"]["asn"]), (0, &bare, &json!(1)));
}

#[test]
fn what_may_leave_a_pool_unannounced_needs_attention() {
    let pool = ("IPAddressPool", "pool", "addresses: [198.18.0.0/24]");
    let peer = ("BGPPeer", "r1", "myASN: 1, peerASN: 2, peerAddress: 192.0.2.254");
    let on_link = ("L2Advertisement", "link", "nodeSelectors: [{matchLabels: {rack: c}}]");
    for (advertisement, note) in [
        (("BGPAdvertisment", "one", ""), "this kind is not known"),
        (("BGPAdvertisement", "one", "peers: [r11]"), "there is no BGPPeer r11"),
        (
            ("BGPAdvertisement", "one", "nodeSelectors: [{matchLabels: {rack: a}}]"),
            "match the selectors of both",
        ),
        (("L2Advertisement", "one", "interfaces: [eth1, eth2]"), "announced on one link"),
    ] {
        let (code, _, notes) = metallb(&[pool, peer, on_link, advertisement]);
        assert!(code == 3 && notes.contains(note), "{note}: {notes}");
    }
}
