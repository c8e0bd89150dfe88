//! The Services that Gateway API controllers make, each with the shape that its controller's source
//! gives it. `make test-gateway` runs the real Traefik.

use crate::prelude::*;

const FOR_GATEWAY: &str = "labels: {gateway.networking.k8s.io/gateway-name: gw}";

#[test]
fn each_controllers_service_gets_its_gateways_address_and_fails_over() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", POOL);
        let local = "externalTrafficPolicy: Local";
        let dual = "ipFamilyPolicy: PreferDualStack";
        let gateways = [
            (
                "envoy",
                vec!["192.0.2.70"],
                format!(
                    "metadata: {{labels: {{gateway.envoyproxy.io/owning-gateway-name: gw}}}}, \
                     spec: {{{local}, {ONLY_V4}, externalIPs: [192.0.2.70]}}"
                ),
            ),
            (
                "nginx",
                vec!["192.0.2.71", "2001:db8::171"],
                format!(
                    "metadata: {{{FOR_GATEWAY}}}, \
                     spec: {{{local}, {dual}, externalIPs: [192.0.2.71, '2001:db8::171']}}"
                ),
            ),
            (
                "istio",
                vec!["192.0.2.72"],
                format!(
                    "metadata: {{{FOR_GATEWAY}}}, spec: {{{ONLY_V4}, loadBalancerIP: 192.0.2.72}}"
                ),
            ),
        ];
        for (name, addresses, changes) in &gateways {
            lab.create_service(name, changes);
            assert_eq!(lab.addresses_of(name), *addresses, "{name}");
        }
        // Only Cilium's own Envoy answers at this one.
        let of_cilium = ["192.0.2.73", "2001:db8::173"];
        let placeholder =
            json!([{"addresses": ["192.192.192.192"], "conditions": {"ready": true}}]);
        lab.write_slices("cilium", [placeholder, json!([])]);
        let annotation = format!("io.cilium/lb-ipam-ips: '{}'", of_cilium.join(","));
        let changes = format!(
            "metadata: {{{FOR_GATEWAY}, annotations: {{{annotation}}}}}, spec: {{{local}, {dual}}}"
        );
        lab.api.must(service("cilium", &changes));
        assert_eq!(lab.addresses_of("cilium"), of_cilium);
        lab.await_condition(Kind::Service, "cilium", "holdfast.dev/Ready", &["True"]);

        let served: Vec<_> =
            gateways.iter().flat_map(|(_, addresses, _)| addresses.clone()).collect();
        let all = [&served[..], &of_cilium].concat();
        lab.await_proxies(&served);
        for addresses in gateways.iter().map(|(_, all, _)| &all[..]).chain([&of_cilium[..]]) {
            lab.move_to(addresses, "n3");
        }
        until("each has standbys", || all.iter().all(|address| lab.standbys(address).len() == 2));
        lab.crash("n3");
        for address in &all {
            lab.moved(&[address], &["n3"]);
        }
        until("clients are served", || served.iter().all(|address| answerer(address).is_some()));

        lab.edit(Kind::Service, "envoy", "spec: {externalIPs: [192.0.2.80]}");
        until("it follows an edit of its Gateway", || {
            lab.api.published("envoy") == ["192.0.2.80"] && answerer("192.0.2.80").is_some()
        });
        lab.edit(Kind::Service, "envoy", "spec: {externalIPs: [192.0.2.200]}");
        let said = ["False OutsidePools", "192.0.2.200 is not announced"];
        lab.await_condition(Kind::Service, "envoy", "holdfast.dev/Accepted", &said);
        lab.apply_pool("more", "addresses: [192.0.2.200]");
        until("a new pool cures that", || lab.api.published("envoy") == ["192.0.2.200"]);
    });
}

#[test]
fn source_ranges_hold_for_an_address_that_is_an_external_ip_too() {
    scenario(|| {
        let lab = on(Network::FlannelHostGw, "iptables").start();
        let ranges = LAN.ips(CLIENT).map(|ip| ipnet::IpNet::from(ip).to_string());
        let changes =
            format!("spec: {{externalIPs: {BOTH:?}, loadBalancerSourceRanges: {ranges:?}}}");
        lab.apply_pool("lan", POOL);
        lab.create_service("web", &changes);
        until("the listed client is served", || BOTH.iter().all(|ip| answerer(ip).is_some()));
        assert_eq!(BOTH.map(|address| traffic::ask(FAR, address, 80).is_some()), [false; 2]);
    });
}
