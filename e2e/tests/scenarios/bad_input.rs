//! Pools as people type them, and requests that cannot be met.

use crate::prelude::*;

#[test]
fn a_pool_is_read_as_typed_and_never_gives_out_what_the_network_uses() {
    scenario(|| {
        let lab = without_proxy();
        let typed = r#"" 192.0.2.0 - 192.0.2.4 ", 192.0.2.255/31, "2001:0DB8:0000:0000:0000:0000:0000:0000/64""#;
        lab.apply_pool("lan", &format!("addresses: [{typed}]"));
        lab.create_service("web", "");
        // The Service gets neither the network's address, nor the three nodes', the router's or the
        // broadcast address.
        assert_eq!(lab.addresses_of("web"), ["192.0.2.4", "2001:db8::1"]);
        lab.create_service("second", &annotated(""));
        lab.await_refusal(
            "second",
            &["PoolExhausted", "pool lan has no free IPv4 address", "add addresses"],
        );
        lab.create_service(
            "node",
            &format!("spec: {{{ONLY_V6}, loadBalancerIP: '{}'}}", LAN.ips("n2")[1]),
        );
        lab.await_refusal("node", &["AddressReserved", "node's own address"]);

        lab.api.kubectl("delete service web");
        assert_eq!(lab.addresses_of("second"), ["192.0.2.4"]);
    });
}

#[test]
fn a_bad_entry_is_refused_or_quoted_and_disturbs_nothing() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        for (entry, cause) in [
            ("192.0.2.9-192.0.2.5", "ends before it starts"),
            ("192.0.2.9-2001:db8::9", "mixes IPv4 and IPv6"),
            ("office", "is not an address"),
            ("192.0.2.0/33", "0 to 32"),
            ("127.0.0.5", "loopback"),
            ("ff02::5", "multicast"),
        ] {
            lab.apply_pool(
                "lan",
                &format!(r#"addresses: [192.0.2.64/27, "2001:db8::100/120", "{entry}"]"#),
            );
            lab.await_condition(Kind::Pool, "lan", "Ready", &["False", entry, cause]);
        }
        lab.apply_pool("lan", r#"addresses: [192.0.2.64/27, "2001:db8::100/120", 198.18.5.5]"#);
        lab.await_condition(
            Kind::Pool,
            "lan",
            "Ready",
            &["True", "198.18.5.5 is on no node's subnet"],
        );
        let many = vec!["192.0.2.9"; 2000].join(",");
        for (fields, cause) in [
            (format!("addresses: [{many}]").as_str(), "must have at most"),
            ("addresses: [192.0.2.9], failover: {interval: 1s}", "twice the interval"),
            ("addresses: [192.0.2.9], failover: {interval: soon}", "should match"),
            ("adresses: [192.0.2.9]", "unknown field"),
        ] {
            let refusal = lab.api.try_kubectl("create -f -", &pool("bad", fields)).errors;
            assert!(refusal.contains(cause), "{refusal:.300}");
        }
        lab.apply_pool("later", "addresses: [192.0.2.90-192.0.2.100]");
        lab.await_condition(
            Kind::Pool,
            "later",
            "Ready",
            &["False Overlap", "192.0.2.90-192.0.2.95", "pool lan"],
        );
        traffic.assert_unbroken(&[&holder]);
    });
}

#[test]
fn a_request_that_cannot_be_met_says_why() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        for (name, annotation, said) in [
            (
                "outside",
                "holdfast.dev/addresses: 192.0.2.222",
                ["OutsidePools", "add it to a VipPool"],
            ),
            ("taken", "holdfast.dev/addresses: 192.0.2.64", ["AddressTaken", "default/web"]),
            ("no-pool", "holdfast.dev/pool: dmz", ["NoPool", "no pool named \"dmz\""]),
            (
                "garbled",
                "holdfast.dev/addresses: 192.0.2.300",
                ["InvalidRequest", "\"192.0.2.300\""],
            ),
            ("dhcp", "kube-vip.io/loadbalancerIPs: 0.0.0.0", ["NoPool", "DHCP"]),
            (
                "dns",
                "kube-vip.io/loadbalancerIPs: web.example.org",
                ["LookupFailed", "web.example.org"],
            ),
        ] {
            lab.create_service(name, &annotated(annotation));
            lab.await_refusal(name, &said);
            assert!(lab.api.published(name).is_empty());
        }

        lab.apply_pool(
            "edge",
            "addresses: [192.0.2.200], nodeSelector: {matchLabels: {edge: 'true'}}",
        );
        lab.create_service("homeless", &annotated("holdfast.dev/pool: edge"));
        lab.await_refusal("homeless", &["NoEligibleNode", "nodeSelector"]);
        lab.api.kubectl("label node n3 edge=true");
        assert_eq!(lab.addresses_of("homeless"), ["192.0.2.200"]);
        assert_eq!(lab.settled(&["192.0.2.200"]), "n3");
        lab.await_condition(Kind::Assignment, "192.0.2.200", "Protected", &["False NoStandby"]);
        assert_eq!(lab.settled(&BOTH), holder);
    });
}
