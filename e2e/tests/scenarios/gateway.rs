//! Addresses and ports from the site's own servers: DHCP, DNS and UPnP.

use holdfast_e2e::lab::frames::Tap;
use holdfast_e2e::lab::gateway::{self, DNSMASQ, DhcpLease, MINIUPNPD, OUTSIDE_ADDRESS, leases};
use holdfast_e2e::lab::net::BEYOND;

use crate::prelude::*;

/// Two minutes is dnsmasq's shortest lease.
const RANGES: &str =
    "dhcp-range=192.0.2.100,192.0.2.145,2m\ndhcp-range=2001:db8::d:0,2001:db8::d:ff,64,2m";
const KUBE_VIPS_MAC: &str = "00:00:6c:01:02:03";

fn lease_of(address: &str) -> Option<DhcpLease> {
    leases().into_iter().find(|lease| lease.address == address)
}

#[track_caller]
fn await_addresses(lab: &Lab, service: &str, addresses: &[&str]) {
    until(&format!("{service} has {addresses:?}"), || lab.api.published(service) == addresses);
}

#[test]
fn a_lease_follows_the_holder_is_renewed_with_no_api_and_ends_with_its_service() {
    scenario(|| {
        let lab = with_own_api();
        let tap = Tap::open(ROUTER, LAN.link);
        lab.start_dnsmasq(RANGES);
        lab.apply_pool("leased", "dhcp: {}");
        lab.create_service("web", "metadata: {annotations: {holdfast.dev/hostname: shop}}");
        let addresses = lab.addresses_of("web");
        let both = [addresses[0].as_str(), &addresses[1]];
        assert!(
            both.iter()
                .all(|address| lease_of(address).is_some_and(|lease| lease.hostname == "shop")),
            "{:?}",
            leases()
        );
        lab.await_proxies(&both);
        let holder = lab.settled(&both);
        assert!(both.iter().all(|address| answerer(address) == Some(holder.clone())));
        let mac = text(
            &lab.api.get(Kind::Service, "web")["metadata"]["annotations"]["holdfast.dev/dhcp-mac"],
        );
        assert!(mac.starts_with("02:48:") && lab.run.log(ROUTER, DNSMASQ).contains(&mac));
        assert!(
            tap.frames().iter().all(|frame| frame[6..8] != [0x02, 0x48]),
            "no frame comes from an extra MAC"
        );

        lab.run.kill(API_HOST, API_SERVER);
        lab.crash(&holder);
        let ends = || both.map(|address| lease_of(address).map_or(0, |lease| lease.ends));
        until("a standby serves both", || both.iter().all(|address| answerer(address).is_some()));
        let taken_over = ends();
        within(seconds(100), "it renews both leases at half their time", || {
            ends().iter().zip(taken_over).all(|(new, old)| *new > old + 30).then_some(())
        });

        lab.start_api_servers();
        lab.moved(&both, &[&holder]);
        assert_eq!(lab.api.published("web"), both);
        lab.api.kubectl("delete service web");
        until("both leases are released", || leases().is_empty());
        assert_eq!(lab.run.log(ROUTER, DNSMASQ).matches("DHCPRELEASE").count(), 2);
    });
}

#[test]
fn a_silent_dhcp_server_changes_nothing_and_a_changed_lease_is_followed() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("leased", "dhcp: {}");
        lab.create_service("first", &annotated(""));
        lab.await_refusal("first", &["NoLease", "no DHCP server on eth0"]);

        // kube-vip has leased an address that its client would not get by itself. The server first
        // offers the address of a host that does not answer its ping.
        let kept = "192.0.2.139";
        tools::write("leases", format!("4000000000 {KUBE_VIPS_MAC} {kept} * *\n"));
        net::ip(CLIENT, "addr add 192.0.2.140/24 dev eth0");
        net::sysctl(CLIENT, "ipv4/icmp_echo_ignore_all", "1");
        lab.start_dnsmasq(&format!("{RANGES}\ndhcp-sequential-ip"));
        let theirs =
            format!("kube-vip.io/loadbalancerIPs: 0.0.0.0, kube-vip.io/hwaddr: '{KUBE_VIPS_MAC}'");
        lab.create_service("old", &annotated(&theirs));
        await_addresses(&lab, "old", &[kept]);
        assert_ne!(lab.addresses_of("first"), ["192.0.2.140"]);
        assert!(lab.run.log(ROUTER, DNSMASQ).contains("DHCPDECLINE(eth0) 192.0.2.140"));

        lab.run.stop(ROUTER, DNSMASQ);
        let next = lab.other_than(&[&lab.settled(&[kept])]);
        lab.move_to(&[kept], &next);
        lab.await_condition(Kind::Assignment, kept, "Leased", &["False NoLease", KUBE_VIPS_MAC]);
        assert_eq!((lab.settled(&[kept]), lab.api.published("old")), (next, vec![kept.into()]));

        lab.start_dnsmasq(&format!("{RANGES}\ndhcp-host={KUBE_VIPS_MAC},192.0.2.150"));
        await_addresses(&lab, "old", &["192.0.2.150"]);
        until("the old address is gone", || {
            lab.holders(kept).is_empty() && lab.api.assignment(kept).is_null()
        });
        assert!(lease_of("192.0.2.150").is_some());
    });
}

#[test]
fn a_dns_name_gives_the_address_and_a_failed_lookup_changes_nothing() {
    scenario(|| {
        let lab = Setup { nodes: 2, control_plane: true, ..Setup::bare() }.wire();
        gateway::use_routers_dns();
        lab.start_dnsmasq("");
        let api = format!("{} api.lab.test\n{} api.lab.test\n", API_VIPS[0], API_VIPS[1]);
        lab.set_dns(&format!("{api}192.0.2.70 web.lab.test\n2001:db8::170 web.lab.test\n"));
        lab.start_api_servers();
        let mut pod = lab.confined("n1", STATIC_POD);
        pod.args(["bootstrap", "--address", "api.lab.test", "--state-dir", &lab.state_dir("n1")]);
        lab.run.launch("n1", STATIC_POD, pod);
        until("the static pod serves both", || lab.only("n1", &API_VIPS));
        lab.install();
        lab.apply_pool("lan", &format!("{POOL}, controlPlane: {{addresses: [api.lab.test]}}"));
        lab.create_service(
            "web",
            "metadata: {annotations: {kube-vip.io/loadbalancerIPs: Web.lab.test}}",
        );
        lab.create_service("typo", &annotated("holdfast.dev/addresses: wbe.lab.test"));
        await_addresses(&lab, "web", &["192.0.2.70", "2001:db8::170"]);
        assert_eq!(lab.settled(&API_VIPS), "n1");
        lab.await_refusal("typo", &["LookupFailed", "wbe.lab.test"]);

        // What a program has looked up does not outlive it.
        lab.run.stop(ROUTER, DNSMASQ);
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        lab.run.stop("n1", STATIC_POD);
        lab.run.start("n1", STATIC_POD);
        lab.start_holdfast();
        lab.await_condition(Kind::Pool, "lan", "Ready", &["False LookupFailed", "api.lab.test"]);
        lab.await_condition(Kind::Service, "web", "holdfast.dev/Accepted", &["False LookupFailed"]);
        lab.await_condition(Kind::Service, "web", "holdfast.dev/Ready", &["True"]);
        assert_eq!(lab.api.published("web"), ["192.0.2.70", "2001:db8::170"]);
        assert_eq!(lab.settled(&API_VIPS), "n1");
        until("the static pod has its addresses from the disk", || {
            items(&lab.api.get(Kind::Report, "n1")["spec"]["staticPodAddresses"]).len() == 2
        });

        lab.start_dnsmasq("");
        lab.set_dns(&format!("{api}192.0.2.71 web.lab.test\n2001:db8::170 web.lab.test\n"));
        await_addresses(&lab, "web", &["192.0.2.71", "2001:db8::170"]);
        until("the old address is gone", || lab.holders("192.0.2.70").is_empty());
        lab.await_condition(Kind::Pool, "lan", "Ready", &["True"]);
    });
}

#[test]
fn a_router_in_secure_mode_forwards_the_ports_of_a_service_that_asks() {
    scenario(|| {
        let lab = Lab::start();
        let reached = || {
            traffic::ask(FAR, &BEYOND.ips(ROUTER)[0].to_string(), 80).map(|answer| answer.entry())
        };
        let holder = lab.serve_web("");
        lab.api.kubectl("annotate service web kube-vip.io/forwardUPNP=true");
        lab.await_condition(
            Kind::Service,
            "web",
            "holdfast.dev/Accepted",
            &["False NotForwarded", "set upnp: true"],
        );
        lab.apply_pool("lan", &format!("{POOL}, upnp: true"));
        lab.await_condition(
            Kind::Assignment,
            V4,
            "Forwarded",
            &["False NotForwarded", "no router answers"],
        );

        lab.start_miniupnpd();
        until("a client outside is served", || reached() == Some(holder.clone()));
        await_addresses(&lab, "web", &[V4, V6, OUTSIDE_ADDRESS]);
        until("nothing is wrong", || lab.holdfast("doctor").0 == 0);

        // The router forgets its mappings when it restarts, so only the new holder can have made
        // the next.
        lab.run.kill(ROUTER, MINIUPNPD);
        net::nft(
            ROUTER,
            "flush chain inet filter prerouting_miniupnpd; flush chain inet filter miniupnpd",
        );
        lab.crash(&holder);
        let next = lab.moved(&BOTH, &[&holder]);
        lab.give_up_pod("web", &holder);
        lab.run.start(ROUTER, MINIUPNPD);
        until("the new holder has the port forwarded", || reached() == Some(next.clone()));

        lab.edit(
            Kind::Service,
            "web",
            "spec: {ports: [{name: tcp, port: 80}, {name: high, port: 8443}]}",
        );
        lab.await_condition(
            Kind::Assignment,
            V4,
            "Forwarded",
            &["False NotForwarded", "refuses to forward 8443/TCP"],
        );
        lab.api.kubectl("annotate service web kube-vip.io/forwardUPNP-");
        until("the router has no mapping", || !net::shell(ROUTER, "nft list ruleset").contains(V4));
        await_addresses(&lab, "web", &BOTH);
        assert_eq!(reached(), None);

        // In secure mode, only the address itself can remove its mapping.
        let has_mapping = || net::shell(ROUTER, "nft list ruleset").contains(V4);
        lab.api.kubectl("annotate service web kube-vip.io/forwardUPNP=true");
        until("the router has the mapping again", has_mapping);
        lab.api.kubectl("delete service web");
        until("the address is gone", || !net::has(&next, V4));
        assert!(!has_mapping());
    });
}
