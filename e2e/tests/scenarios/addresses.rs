//! Which address a Service gets when it returns, swaps, or comes from another load balancer.

use holdfast_e2e::lab::gateway::leases;

use crate::prelude::*;

const SECOND: [&str; 2] = ["192.0.2.65", "2001:db8::101"];

fn asking_for(addresses: &[&str]) -> String {
    format!("metadata: {{annotations: {{holdfast.dev/addresses: '{}'}}}}", addresses.join(","))
}

#[test]
fn a_service_that_is_created_again_gets_its_address_back_even_while_a_standby_is_off() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        lab.api.kubectl("delete service web");
        until("the pool has a record of the name", || {
            items(&lab.api.get(Kind::Pool, "lan")["status"]["formerOwners"]).len() == 2
                && lab.api.list(Kind::Assignment).is_empty()
        });
        let next = lab.operators().iter().find(|node| **node != lab.leader()).unwrap();
        lab.lead_from(next);
        lab.create_service("other", "");
        assert_eq!(lab.addresses_of("other"), SECOND);
        lab.create_service("web", "");
        assert_eq!(lab.addresses_of("web"), BOTH);

        lab.move_to(&BOTH, &lab.leader());
        let off = lab.other_than(&[&lab.leader()]);
        lab.crash(&off);
        lab.give_up_pod("web", &off);
        for changes in [String::new(), asking_for(&BOTH)] {
            lab.api.kubectl("delete service web");
            until("the addresses are reserved", || {
                BOTH.iter().all(|address| lab.api.assignment(address)["spec"]["freed"] == true)
            });
            lab.api.must(service("web", &changes));
            // The reservation would last two minutes.
            assert_eq!(lab.addresses_of("web"), BOTH);
            until("clients are served", || BOTH.iter().all(|address| answerer(address).is_some()));
        }
        let holder = lab.moved(&BOTH, &[&off]);
        lab.reboot(&off);
        throughout(seconds(3), "the old plan revives nothing", || lab.only(&holder, &BOTH));
    });
}

#[test]
fn a_leased_address_returns_too_and_a_mac_that_is_not_used_is_named() {
    scenario(|| {
        let lab = without_proxy();
        lab.start_dnsmasq("dhcp-range=192.0.2.150,192.0.2.199,1h");
        lab.apply_pool("leased", "dhcp: {}");
        lab.create_service("web", &annotated(""));
        let before = lab.addresses_of("web");
        lab.api.kubectl("delete service web");
        until("the lease is released", || leases().is_empty());
        lab.create_service("web", &annotated("kube-vip.io/hwaddr: '52:54:00:00:00:01'"));
        assert_eq!(lab.addresses_of("web"), before);
        let said = ["False InvalidRequest", "kube-vip.io/hwaddr", "for 02:48:"];
        lab.await_condition(Kind::Service, "web", "holdfast.dev/Accepted", &said);
    });
}

#[test]
fn two_services_swap_their_addresses_and_swap_back() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", POOL);
        for (name, pod, addresses) in [("blue", "n1", BOTH), ("green", "n2", SECOND)] {
            lab.set_endpoints(name, &[pod], &[]);
            lab.api.must(service(name, &asking_for(&addresses)));
            assert_eq!(lab.addresses_of(name), addresses);
        }
        let reach = |addresses: [&str; 2], pod: &str| {
            let ask = |address| traffic::ask(CLIENT, address, 80);
            addresses.into_iter().all(|address| ask(address).is_some_and(|said| said.node == pod))
        };
        for (blue, green) in [(SECOND, BOTH), (BOTH, SECOND)] {
            lab.edit(Kind::Service, "blue", &asking_for(&blue));
            lab.await_refusal("blue", &["AddressTaken", "default/green"]);
            lab.edit(Kind::Service, "green", &asking_for(&green));
            until("each has the other's", || {
                lab.api.published("blue") == blue && lab.api.published("green") == green
            });
            until("clients reach the other pod", || reach(blue, "n1") && reach(green, "n2"));
        }
    });
}

#[test]
fn a_service_that_asks_for_ours_gets_it_in_place_of_the_nodes_addresses_from_servicelb() {
    scenario(|| {
        let lab = without_proxy();
        lab.create_service("web", "");
        let ingress = ["n1", "n2"].map(|node| json!({"ip": LAN.ips(node)[0]}));
        let status = json!({"loadBalancer": {"ingress": ingress}});
        lab.api.must(Kind::Service.named("web").within("default").patch_status_at("", status));
        until("the operator has seen it", || lab.api.events("web").contains("OtherController"));
        lab.apply_pool("lan", POOL);
        lab.edit(Kind::Service, "web", &asking_for(&["192.0.2.70"]));
        until("it has the pool's", || lab.api.published("web") == ["192.0.2.70", V6]);
    });
}

#[test]
fn a_local_service_gets_an_address_on_the_subnet_of_its_first_pod() {
    scenario(|| {
        let lab = Setup { second_rack: &["n3"], ..Setup::default() }.start();
        let near = |last: u8| format!("198.19.4.{last}");
        lab.apply_pool("both", &format!("addresses: [192.0.2.64/30, {}/30]", near(64)));
        let local = format!("spec: {{externalTrafficPolicy: Local, {ONLY_V4}}}");
        let is_served = |name: &str, address: String| {
            lab.api.published(name) == [address.clone()] && answerer(&address).is_some()
        };
        until("both subnets are known", || lab.api.list(Kind::Report).len() == 3);
        lab.set_endpoints("early", &["n3"], &[]);
        lab.api.must(service("early", &local));
        until("a Service whose pod is there already is served", || is_served("early", near(64)));

        lab.api.must(service("late", &local));
        assert!(lab.addresses_of("late")[0].starts_with("192.0.2."));
        lab.set_endpoints("late", &["n3"], &[]);
        until("one whose pod comes later is served", || is_served("late", near(65)));

        lab.set_endpoints("late", &["n1"], &[]);
        lab.await_refusal("late", &["NoEndpoint"]);
        assert_eq!(lab.api.published("late"), [near(65)], "an address that was used has changed");
    });
}
