//! What one tenant cannot do to another. `make bench ONLY=tenants` has the times.

use std::net::SocketAddrV6;

use holdfast_e2e::lab::gateway::use_routers_dns;
use holdfast_e2e::lab::manual::blocks;
use socket2::{Domain, Protocol, Socket, Type};

use crate::prelude::*;

#[test]
fn a_tenant_cannot_choose_a_link_that_its_pool_does_not_offer_or_pass_its_quota() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::bare() }.start();
        lab.apply_pool("lan", &format!("{POOL}, interface: eth0"));
        lab.api.kubectl("create namespace shop");
        lab.create_service("shop/web", &annotated("kube-vip.io/serviceInterface: eth1"));
        let said = ["False InvalidRequest", "pool lan does not offer that link"];
        lab.await_condition(Kind::Service, "shop/web", "holdfast.dev/Accepted", &said);
        assert_eq!(lab.api.assignment(V4)["status"]["interface"], "eth0");

        lab.api.apply_yaml(&blocks("docs/tenants.md", "yaml").join("---\n"));
        // The controller manager would count.
        let limits = lab.api.kubectl("get -n shop quota/addresses -o jsonpath={.spec.hard}");
        let full = format!(r#"{{"status": {{"hard": {limits}, "used": {limits}}}}}"#);
        lab.api.kubectl(&format!("patch -n shop quota/addresses --subresource=status -p '{full}'"));
        let refusal = |changes: &str, cause: &str| {
            until(&format!("the API says {cause:?}"), || {
                let said = format!("{:?}", lab.api.call(service("shop/more", changes)));
                lab.api.try_kubectl("delete service -n shop more --ignore-not-found", "");
                said.contains(cause)
            });
        };
        refusal("", "exceeded quota");
        refusal(
            "spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null, externalIPs: [192.0.2.9]}",
            "external IPs",
        );
    });
}

#[test]
fn a_tenants_dead_name_server_holds_up_no_other_tenants_name() {
    scenario(|| {
        use_routers_dns();
        let lab = without_proxy();
        // Nothing answers at the server for `dead.test`, so each lookup takes ten seconds.
        lab.start_dnsmasq("server=/dead.test/192.0.2.253");
        lab.set_dns(&format!("{V4} web.lab.test"));
        lab.apply_pool("lan", POOL);
        lab.api.kubectl("create namespace noisy");
        for number in 0..60 {
            let name = format!("holdfast.dev/addresses: s{number}.dead.test");
            lab.api.must(service(&format!("noisy/s{number}"), &annotated(&name)));
        }
        lab.create_service("web", &annotated("holdfast.dev/addresses: web.lab.test"));
        assert_eq!(lab.addresses_of("web"), [V4]);
        lab.set_dns("192.0.2.70 web.lab.test");
        until("it follows its record", || lab.api.published("web") == ["192.0.2.70"]);
    });
}

/// The link is named as the agents name a pool's VLAN, which needs no module for VLANs.
#[test]
fn on_a_pools_vlan_a_node_takes_no_routes_and_its_programs_do_not_answer() {
    scenario(|| {
        let lab = Setup { nodes: 1, ..Setup::bare() }.start();
        lab.apply_pool("lan", POOL);
        lab.create_service("web", "");
        lab.addresses_of("web");
        pods::serve("n1", "sshd", traffic::at("::", 22));
        let run = |link: &str, number: u8| {
            let far = format!("far{number}");
            net::ip("n1", &format!("link add {link} type veth peer name {far} netns {ROUTER}"));
            net::sysctl("n1", &format!("ipv6/conf/{link}/accept_ra"), "2");
            net::ip("n1", &format!("addr add fe80::1/64 dev {link} nodad\nlink set {link} up"));
            net::ip(ROUTER, &format!("addr add fe80::2/64 dev {far} nodad\nlink set {far} up"));
            until("NDP works", || {
                net::try_shell(ROUTER, &format!("ping -c 1 -W 1 fe80::1%{far}")).code == Some(0)
            });
            let index = net::on(ROUTER, || nix::net::if_::if_nametoindex(far.as_str())).unwrap();
            let node = |port| SocketAddrV6::new("fe80::1".parse().unwrap(), port, 0, index);
            net::on(ROUTER, || {
                let icmp = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
                icmp.set_unicast_hops_v6(255).unwrap();
                // A router advertisement with a lifetime of 256 s.
                let advertisement = [134, 0, 0, 0, 64, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0];
                icmp.send_to(&advertisement, &node(0).into()).unwrap();
            });
            let answers = traffic::Connection::open(ROUTER, node(22).into()).is_some();
            (answers, net::shell("n1", &format!("ip -6 route show dev {link}")).contains("default"))
        };
        assert_eq!(run("other30", 1), (true, true));
        assert_eq!(run("holdfast.30", 2), (false, false));
    });
}
