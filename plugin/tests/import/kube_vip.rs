//! kube-vip's settings, and its cloud provider's.

use super::*;

#[test]
fn kube_vip_and_its_provider_become_pools_that_cover_every_service() {
    let (code, objects, notes) = import(KUBE_VIP);
    let front = json!({"addresses": ["192.0.2.40"], "port": 8443, "loadBalance": true});
    assert_eq!(objects["control-plane"], json!({"controlPlane": front, "interface": "eth0"}));
    assert_eq!(objects["kube-vip-team"]["addresses"], json!(["192.0.2.217-192.0.2.222"]));
    let global = &objects["kube-vip-global"];
    assert_eq!(global["addresses"], json!(["192.0.2.64-192.0.2.69", "192.0.2.71-192.0.2.95"]));
    assert_eq!([&global["order"], &global["skipZeroAnd255"]], [&json!("Descending"), &json!(true)]);
    assert_eq!(global["namespaceSelector"]["matchExpressions"][0]["operator"], "NotIn");
    assert_eq!(objects["kube-vip-global-on-request"]["addresses"], json!(["192.0.2.70"]));
    let fixed = &objects["on-request"];
    assert_eq!(
        [&fixed["addresses"], &fixed["autoAssign"]],
        [&json!(["192.0.2.130"]), &json!(false)]
    );
    for (fate, setting) in [
        ("unnecessary", "vip_leaseduration"),
        ("unnecessary", "range-team"),
        ("unsupported", "vip_wireguard"),
    ] {
        assert!(
            notes.lines().any(|line| line.starts_with(fate) && line.contains(setting)),
            "{setting}: {notes}"
        );
    }
    assert_eq!(code, 3);
}

#[test]
fn kube_vips_list_of_peers_is_read_and_its_passwords_are_in_no_message() {
    let with_peers =
        |peers| pod(&[("bgp_enable", "true"), ("bgp_as", "65001"), ("bgp_peers", peers)]);
    let (code, objects, _) =
        import(with_peers("192.0.2.254:64512:sesame:true, [2001:db8::fe]:64513,192.0.2.253"));
    let first = json!({"address": "192.0.2.254", "asn": 64512, "localAsn": 65001, "holdTime": "30s", "multihop": true, "passwordSecret": "bgp-router-192-0-2-254"});
    assert_eq!((code, &objects["router-192-0-2-254"]), (0, &first));
    assert_eq!(
        [&objects["router-2001-db8-fe"]["asn"], &objects["router-192-0-2-253"]["asn"]],
        [64513, 65000]
    );
    for bad in [
        with_peers("192.0.2.254:sesame"),
        METALLB.replace("open-sesame", "[open-sesame]"),
        METALLB.replace("open-sesame", "!sesame"),
        METALLB.replace("open-sesame", "*sesame"),
        METALLB.replace("open-sesame", "&sesame"),
        METALLB.replace("open-sesame", "0x1f"),
        pod(&[("bgp_enable", "true"), ("bgp_peeraddress", "192.0.2.254:1:sesame")]),
        METALLB.replace("open-sesame", "\"open-sesame"),
    ] {
        let (code, objects, errors) = import(bad);
        assert!(objects["tor"].is_null() && objects["bgp-tor"].is_null(), "{objects}");
        assert!(code != 0 && !errors.contains("sesame"), "{errors}");
    }
}

#[test]
fn kube_vips_other_settings_for_bgp_are_converted() {
    let list = "192.0.2.253:2::false:1790::true;100;200;4,unnumbered:eth1";
    let single = [
        ("bgp_peeraddress", "192.0.2.254"),
        ("bgp_multihop", "true"),
        ("bgp_sourceip", "192.0.2.1"),
    ];
    let objects = import(pod(&[
        &single[..],
        &[("bgp_enable", "true"), ("bgp_hold_time", "15"), ("bgp_peers", list)],
    ]
    .concat()))
    .1;
    let first = &objects["router-192-0-2-254"];
    let second = &objects["router-192-0-2-253"];
    assert_eq!(
        json!([first["multihop"], first["holdTime"], first["sourceAddress"]]),
        json!([true, "15s", "192.0.2.1"])
    );
    let bfd = json!({"receiveInterval": "100ms", "transmitInterval": "200ms", "multiplier": 4});
    assert_eq!(json!([second["port"], second["bfd"]]), json!([1790, bfd]));
    assert_eq!(
        json!([objects["router-eth1"]["interface"], objects["router-eth1"]["anyExternalAsn"]]),
        json!(["eth1", true])
    );
}

#[test]
fn kube_vips_users_are_told_about_the_port_filter_and_addresses_outside_the_pools() {
    let (_, _, notes) = import(KUBE_VIP.replace("vip_wireguard", "enable_service_security"));
    for (fate, said) in [
        ("unnecessary", "enable_service_security: Holdfast lets only a Service's ports through"),
        ("changed", "a Service can ask only for an address that a pool lists"),
    ] {
        assert!(
            notes.lines().any(|line| line.starts_with(fate) && line.contains(said)),
            "{said}: {notes}"
        );
    }
}

#[test]
fn a_mirrored_image_rke2_dhcp_and_a_class_of_the_users_own_are_noticed() {
    let mirrored = pod(&[("cp_enable", "true"), ("address", "192.0.2.40")])
        .replace("ghcr.io/kube-vip/kube-vip", "mirror/rke2/kubevip");
    let dhcp = "{apiVersion: v1, kind: ConfigMap, metadata: {name: kubevip}, data: {cidr-global: 0.0.0.0/32}}";
    let classy = "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: LoadBalancer, loadBalancerClass: example.org/lb}}";
    let (_, objects, notes) = import([&mirrored, dhcp, classy].join("\n---\n"));
    let front = json!({"addresses": ["192.0.2.40"], "extraPorts": [9345]});
    let leased = json!({"dhcp": {}, "shareAcrossNamespaces": true, "skipZeroAnd255": true});
    assert_eq!(
        objects,
        json!({"control-plane": {"controlPlane": front}, "kube-vip-global": leased})
    );
    assert!(
        ["--extra-class=example.org/lb", "preflight"].iter().all(|part| notes.contains(part)),
        "{notes}"
    );
}

#[test]
fn kube_vips_names_routing_tables_upnp_and_vlans_are_converted() {
    let asking = |annotations: &str| {
        let metadata = format!(
            "{{name: web, annotations: {{kube-vip.io/loadbalancerIPs: 192.0.2.70, {annotations}}}}}"
        );
        format!(
            "---\n{{apiVersion: v1, kind: Service, metadata: {metadata}, spec: {{type: LoadBalancer}}}}\n"
        )
    };
    let serving =
        |name, value| format!("{}\n{}", pod(&[("svc_enable", "true"), (name, value)]), asking(""));
    let named = pod(&[("cp_enable", "true"), ("address", "API.example.org")]);
    let in_vrf = METALLB.replace("bfdProfile: fast", "vrf: red");
    for (input, place, expected) in [
        (named, "/control-plane/controlPlane/addresses", json!(["api.example.org"])),
        (serving("vip_routingtable", "true"), "/on-request/mode", json!("RoutingTable")),
        (serving("enable_upnp", "true"), "/on-request/upnp", json!(true)),
        (serving("enableUPNP", "true"), "/on-request/upnp", json!(true)),
        (
            asking("kube-vip.io/serviceVLAN: eth1.40"),
            "/vlan-40/vlan",
            json!({"id": 40, "parent": "eth1"}),
        ),
        (in_vrf, "/tor/vrf", json!("red")),
    ] {
        let (_, objects, notes) = import(input);
        assert_eq!(objects.pointer(place), Some(&expected), "{objects} {notes}");
    }
    let (_, _, notes) = import(pod(&[("cp_enable", "true"), ("address", "0.0.0.0")]));
    assert!(notes.contains("the control plane cannot lease its address"), "{notes}");
}
