//! Services whose pods come and go, and Services that share an address.

use crate::prelude::*;

#[test]
fn a_local_service_follows_its_pods_and_refuses_no_connection() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        lab.set_endpoints("web", &["n1"], &[]);
        lab.edit(Kind::Service, "web", "spec: {externalTrafficPolicy: Local}");
        until("the pod sees the client's own address", || {
            let seen =
                BOTH.map(|address| traffic::ask(CLIENT, address, 80).map(|answer| answer.client));
            lab.settled(&BOTH) == "n1" && seen == LAN.ips(CLIENT).map(|ip| Some(ip.to_string()))
        });
        until("no other node stands by", || {
            BOTH.iter().all(|address| lab.standbys(address).is_empty())
        });

        let traffic = Traffic::connections(CLIENT, &BOTH);
        for (old, new) in [("n1", "n2"), ("n2", "n3")] {
            lab.set_endpoints("web", &[old, new], &[]);
            lab.set_endpoints("web", &[new], &[old]);
            assert_eq!(lab.moved(&BOTH, &[old]), new);
            traffic.await_answers();
            lab.set_endpoints("web", &[new], &[]);
        }
        traffic.assert_accepted_by(&["n1", "n2", "n3"]);

        lab.set_endpoints("web", &["n2", "n3"], &[]);
        until("the node with a pod stands by", || lab.standbys(V6) == ["n2"]);
        lab.edit(
            Kind::Service,
            "web",
            "spec: {externalTrafficPolicy: Cluster, ipFamilyPolicy: SingleStack}",
        );
        until("the edit has taken effect", || {
            lab.standbys(V4).len() == 2
                && lab.api.published("web") == [V4]
                && lab.holders(V6).is_empty()
        });
        lab.serve_everywhere("web");
        lab.edit(
            Kind::Service,
            "web",
            "metadata: {annotations: {holdfast.dev/addresses: 192.0.2.80}}",
        );
        until("it has the new address only", || {
            answerer("192.0.2.80").is_some() && lab.holders(V4).is_empty()
        });
    });
}

#[test]
fn services_share_an_address_by_key_unless_ports_or_namespaces_forbid_it() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", POOL);
        lab.api.kubectl("create namespace other");
        let sharer = |protocol: &str, port: u16| {
            let ports = format!(
                "[{{name: {}, protocol: {protocol}, port: {port}}}]",
                protocol.to_lowercase()
            );
            format!(
                "metadata: {{annotations: {{holdfast.dev/sharing-key: dns}}}}, spec: {{ports: {ports}}}"
            )
        };
        for (name, protocol) in [("tcp", "TCP"), ("udp", "UDP"), ("sctp", "SCTP")] {
            lab.create_service(name, &sharer(protocol, 80));
            assert_eq!(lab.addresses_of(name), BOTH);
        }
        let holder = lab.settled(&BOTH);
        Traffic::to(&BOTH).assert_served_by(&[&holder]);
        Traffic::connections(CLIENT, &BOTH).assert_served_by(&[&holder]);
        until("SCTP is let through", || {
            net::shell(&holder, "nft list set inet holdfast open4").contains("sctp . 80")
        });

        lab.create_service("clash", &sharer("TCP", 80));
        lab.await_refusal("clash", &["PortClash", "80/TCP", "default/tcp"]);
        lab.api.kubectl("delete service clash");
        lab.create_service(
            "other/guest",
            &sharer("TCP", 81).replace("dns", "dns, holdfast.dev/addresses: 192.0.2.64"),
        );
        lab.await_refusal("other/guest", &["AddressTaken", "shareAcrossNamespaces"]);
        lab.apply_pool("lan", &format!("{POOL}, shareAcrossNamespaces: true"));
        assert_eq!(lab.addresses_of("other/guest"), BOTH);

        for name in ["tcp", "udp", "sctp", "other/guest"] {
            lab.edit(
                Kind::Service,
                name,
                "metadata: {annotations: {holdfast.dev/sharing-key: renamed}}",
            );
            throughout(millis(500), "renaming the key renumbers nothing", || {
                lab.api.published("udp") == BOTH
            });
        }
        lab.edit(
            Kind::Service,
            "sctp",
            "metadata: {annotations: {holdfast.dev/sharing-key: null}}",
        );
        until("one that stops sharing gets its own", || {
            lab.api.published("sctp") == ["192.0.2.65", "2001:db8::101"]
        });

        lab.api.kubectl("delete service tcp");
        until("the others keep it", || {
            traffic::ask(CLIENT, V6, 81).is_some() && answerer(V6).is_none()
        });
        assert_eq!(lab.settled(&BOTH), holder);
    });
}
