//! `kubectl holdfast import -f -`, as a user runs it.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const KUBE_VIP: &str = include_str!("samples/kube-vip.yaml");
const METALLB: &str = include_str!("samples/metallb.yaml");

/// The exit code, each object's spec or data by its name, and standard error.
fn import(input: impl AsRef<[u8]>) -> (i32, Value, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-holdfast"));
    command
        .args(["import", "-f", "-"])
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
fn what_would_cost_a_service_its_address_is_converted_with_care_or_reported() {
    let (_, objects, notes) = import(KUBE_VIP.replace("192.0.2.130", "192.0.2.40"));
    let shares = &objects["control-plane"]["controlPlane"]["shareWithServices"];
    assert!(shares == true && objects["on-request"].is_null(), "{objects} {notes}");

    let nested = import(KUBE_VIP.replace(
        "range-team: 192.0.2.150-192.0.2.151",
        "cidr-dev: 192.0.2.192/26\n  interface-global: auto",
    ))
    .1;
    assert_eq!(nested["kube-vip-team"]["addresses"], json!(["192.0.2.217-192.0.2.222"]));
    assert_eq!(nested["kube-vip-dev"]["interface"], "eth0");

    assert!(
        import(KUBE_VIP.replace("kind: DaemonSet", "kind: daemonset"))
            .2
            .contains("it runs kube-vip, but")
    );
    let guest = KUBE_VIP.split("---").nth(3).unwrap().replace("192.0.2.70", "198.18.0.7");
    let picky = METALLB.replace("autoAssign: false", "serviceAllocation: {namespaces: [shop]}");
    assert_eq!(import(format!("{picky}---{guest}")).1["public-on-request"]["mode"], "BGP");
    assert!(
        import(METALLB.replace("kind: L2Advertisement", "kind: L2Advertisment"))
            .2
            .contains("L2Advertisment office: this kind is not known")
    );
}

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

#[test]
fn no_service_of_kube_vips_is_served_more_widely_or_left_out_in_silence() {
    let kube_vip = |variables: &[(&str, &str)]| {
        let all = [&[("svc_enable", "true")], variables].concat();
        pod(&all).replace(r#""containers""#, r#""nodeSelector":{"edge":"true"},"containers""#)
    };
    let service = |name: &str, asked: &str, vlan: &str| {
        let mut annotations = json!({"kube-vip.io/loadbalancerIPs": asked});
        if !vlan.is_empty() {
            annotations["kube-vip.io/serviceVLAN"] = vlan.into();
        }
        let status =
            json!({"loadBalancer": {"ingress": [{"ip": asked.replace("api.test", "192.0.2.40")}]}});
        let metadata = json!({"name": name, "annotations": annotations});
        let object = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"type": "LoadBalancer"}, "status": status});
        format!("\n---\n{object}")
    };
    let routed = ("vip_routingtable", "true");
    let provider = "\n---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: kubevip}, data: {cidr-global: 198.18.0.0/24}}";
    let on_vlan = kube_vip(&[]) + &service("a", "192.0.2.70", "eth0.40");
    let front = [("cp_enable", "true"), ("address", "api.test")];
    for (input, place, expected, said) in [
        (
            on_vlan.clone(),
            "/vlan-40/nodeSelector/matchLabels/edge",
            json!("true"),
            "once kube-vip is stopped",
        ),
        (
            on_vlan.clone() + &service("b", "192.0.2.71", "eth1.40"),
            "/vlan-40/addresses",
            json!(["192.0.2.70"]),
            "another link has VLAN 40",
        ),
        (
            on_vlan.clone() + &service("b", "192.0.2.71", "eth0.5000"),
            "/on-request",
            Value::Null,
            "like eth0.100",
        ),
        (
            on_vlan + &service("b", "0.0.0.0", "eth0.40"),
            "/on-request",
            Value::Null,
            "leases its address on a VLAN",
        ),
        (
            kube_vip(&[routed, ("vip_routingtableid", "254")]) + provider,
            "/kube-vip-global/mode",
            json!("None"),
            "mode: None",
        ),
        (
            kube_vip(&[routed]) + provider + &service("a", "0.0.0.0", ""),
            "/on-request",
            Value::Null,
            "needs layer 2",
        ),
        (
            kube_vip(&[routed, front[0], front[1]]),
            "/control-plane/mode",
            json!("RoutingTable"),
            "static pod has no routing-table",
        ),
        (
            kube_vip(&front) + &service("a", "api.test", ""),
            "/control-plane/controlPlane/shareWithServices",
            json!(true),
            "does not follow",
        ),
    ] {
        let (_, objects, notes) = import(input);
        assert_eq!(objects.pointer(place).unwrap_or(&Value::Null), &expected, "{objects} {notes}");
        assert!(notes.contains(said), "{said}: {notes}");
    }
}
