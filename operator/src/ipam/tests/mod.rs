mod requests;

use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::pool::ForeignUse;
use holdfast_crds::{Purpose, VipAssignmentSpec};
use serde_json::{Value, json};

use super::history::AddressConflict;
use super::{BETWEEN_TRIES, allocate};
use crate::fixture::{self, Cluster, NOW, read};

/// An IPv4 Service on one port. `key` is `name` or `namespace/name`.
fn service(key: &str, port: u16, annotations: Value) -> Service {
    let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
    read(json!({
        "metadata": {"namespace": namespace, "name": name, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": port}]},
    }))
}

fn web(annotations: Value) -> Service {
    service("web", 80, annotations)
}

fn asking_for(address: &str) -> Value {
    json!({"holdfast.dev/addresses": address})
}

fn publishing(mut service: Service, address: &str) -> Service {
    service.status = read(json!({"loadBalancer": {"ingress": [{"ip": address}]}}));
    service
}

fn dual_stack(policy: &str) -> Service {
    let mut service = web(json!({}));
    service.spec.ip_families = read(json!(["IPv4", "IPv6"]));
    service.spec.ip_family_policy = Some(policy.into());
    service
}

fn pool(mut fields: Value) -> Cluster {
    if fields["addresses"].is_null() {
        fields["addresses"] = json!(["192.0.2.64-192.0.2.66"]);
    }
    Cluster::new().with_pool("lan", fields)
}

fn lan() -> Cluster {
    pool(json!({}))
}

/// The addresses that the Service gets and the reason of its problem, as one line.
fn outcome(cluster: Cluster, service: Service, owns: &[&str]) -> String {
    let cluster = cluster.with_service(service.clone(), owns);
    let allocation = allocate(cluster.facts(), &service.key(), &service, NOW);
    let addresses = allocation.addresses.iter().map(ToString::to_string);
    addresses
        .chain(allocation.problem.map(|problem| problem.reason.to_string()))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_service_that_names_nothing_gets_the_first_address_that_nobody_wants() {
    let other = |annotations| service("other", 80, annotations);
    let only = |address: &str| pool(json!({"addresses": [address]}));
    let elsewhere = json!({"matchLabels": {"kubernetes.io/metadata.name": "shop"}});
    for (case, cluster, expected) in [
        ("the lowest", lan(), "192.0.2.64"),
        ("descending", pool(json!({"order": "Descending"})), "192.0.2.66"),
        ("one is taken", lan().with_service(other(json!({})), &["192.0.2.64"]), "192.0.2.65"),
        (
            "one is asked for",
            lan().with_service(other(asking_for("192.0.2.64")), &[]),
            "192.0.2.65",
        ),
        (
            "only that one is left",
            only("192.0.2.64").with_service(other(asking_for("192.0.2.64")), &[]),
            "192.0.2.64",
        ),
        (
            "one is in a status",
            lan().with_service(publishing(other(json!({})), "192.0.2.64"), &[]),
            "192.0.2.65",
        ),
        ("network and nodes' addresses", only("192.0.2.0/29"), "192.0.2.5"),
        ("router and broadcast address", only("192.0.2.254/31"), "PoolExhausted"),
        (
            "an egress address",
            pool(json!({"egress": [{"name": "a", "address": "192.0.2.64"}]})),
            "192.0.2.65",
        ),
        (
            "the lower priority number",
            lan().with_pool("z", json!({"addresses": ["192.0.2.99"], "priority": 1})),
            "192.0.2.99",
        ),
        (
            "skipped ends",
            pool(
                json!({"addresses": ["198.18.0.255-198.18.1.1"], "interface": "eth0", "skipZeroAnd255": true}),
            ),
            "198.18.1.1",
        ),
        ("no pool", Cluster::new(), "NoPool"),
        ("autoAssign is off", pool(json!({"autoAssign": false})), "NoPool"),
        ("another namespace's pool", pool(json!({"namespaceSelector": elsewhere})), "NotAdmitted"),
        ("on no node's subnet", only("198.18.0.0/24"), "NotOnAnyLink"),
        ("a pool with a bad setting", pool(json!({"gateways": ["x"]})), "InvalidSelector"),
    ] {
        assert_eq!(outcome(cluster, web(json!({})), &[]), expected, "{case}");
    }
}

#[test]
fn a_request_is_met_or_refused_and_never_costs_the_address_that_the_service_has() {
    let other = || service("other", 80, json!({}));
    let two_pools =
        || lan().with_pool("dmz", json!({"addresses": ["192.0.2.99"], "autoAssign": false}));
    let in_dmz = || json!({"holdfast.dev/pool": "dmz"});
    let has = &["192.0.2.64"][..];
    let mut freed = lan();
    let spec = fixture::spec("192.0.2.65", Purpose::Service, "n1", &[]);
    freed.cx.plans.intend(VipAssignmentSpec { freed: true, ..spec });
    for (case, cluster, annotations, owns, expected) in [
        ("a free address", lan(), asking_for("192.0.2.66"), &[][..], "192.0.2.66"),
        ("in place of its own", lan(), asking_for("192.0.2.66"), has, "192.0.2.66"),
        (
            "its own, with the pool gone",
            Cluster::new(),
            asking_for("192.0.2.64"),
            has,
            "192.0.2.64",
        ),
        ("outside every pool", lan(), asking_for("192.0.2.99"), has, "192.0.2.64 OutsidePools"),
        (
            "another Service's",
            lan().with_service(other(), &["192.0.2.65"]),
            asking_for("192.0.2.65"),
            has,
            "192.0.2.64 AddressTaken",
        ),
        (
            "in another's status",
            lan().with_service(publishing(other(), "192.0.2.65"), &[]),
            asking_for("192.0.2.65"),
            &[],
            "AddressTaken",
        ),
        ("just freed", freed, asking_for("192.0.2.65"), &[], "AddressReserved"),
        (
            "a node's own",
            pool(json!({"addresses": ["192.0.2.0/29"]})),
            asking_for("192.0.2.2"),
            &[],
            "AddressReserved",
        ),
        (
            "on no node's subnet",
            pool(json!({"addresses": ["198.18.0.0/24"]})),
            asking_for("198.18.0.2"),
            &[],
            "NotOnAnyLink",
        ),
        (
            "the control plane's",
            pool(json!({"controlPlane": {"addresses": ["192.0.2.65"]}})),
            asking_for("192.0.2.65"),
            &[],
            "AddressTaken",
        ),
        ("not an address", lan(), asking_for("192.0.2.300"), has, "192.0.2.64 InvalidRequest"),
        ("of the other family", lan(), asking_for("2001:db8::1"), &[], "InvalidRequest"),
        ("DHCP", lan(), asking_for("0.0.0.0"), &[], "NoPool"),
        ("a pool by name", two_pools(), in_dmz(), &[], "192.0.2.99"),
        ("another pool than its address's", two_pools(), in_dmz(), has, "192.0.2.99"),
        (
            "its address's pool, now gone",
            Cluster::new(),
            json!({"holdfast.dev/pool": "lan"}),
            has,
            "192.0.2.64",
        ),
        ("a pool that does not exist", lan(), in_dmz(), has, "192.0.2.64 NoPool"),
        (
            "a pool and an address outside it",
            two_pools(),
            json!({"holdfast.dev/pool": "dmz", "holdfast.dev/addresses": "192.0.2.65"}),
            &[],
            "InvalidRequest",
        ),
    ] {
        assert_eq!(outcome(cluster, web(annotations), owns), expected, "{case}");
    }
}

#[test]
fn an_address_in_the_status_is_adopted_or_waited_for() {
    let owner = || service("other", 80, json!({}));
    for (case, cluster, published, expected) in [
        ("in a pool", lan(), "192.0.2.66", "192.0.2.66"),
        ("in no pool", lan(), "192.0.2.99", "OtherController"),
        (
            "in a pool that is not on a link yet",
            lan().with_pool("z", json!({"addresses": ["198.18.0.1"]})),
            "198.18.0.1",
            "NotOnAnyLink",
        ),
        (
            "another Service's",
            lan().with_service(owner(), &["192.0.2.66"]),
            "192.0.2.66",
            "192.0.2.64",
        ),
    ] {
        assert_eq!(
            outcome(cluster, publishing(web(json!({})), published), &[]),
            expected,
            "{case}"
        );
    }
}

#[test]
fn services_share_an_address_only_by_agreement_and_on_different_ports() {
    let key = |value: &str| json!({"holdfast.dev/sharing-key": value});
    let beside =
        |fields: Value| pool(fields).with_service(service("first", 443, key("a")), &["192.0.2.65"]);
    let shared = &["192.0.2.65"][..];
    for (case, cluster, service, owns, expected) in [
        ("equal keys", beside(json!({})), web(key("a")), &[][..], "192.0.2.65"),
        ("different keys", beside(json!({})), web(key("b")), &[], "192.0.2.64"),
        ("the same port", beside(json!({})), service("web", 443, key("a")), &[], "PortClash"),
        (
            "a port that clashes later",
            beside(json!({})),
            service("web", 443, key("a")),
            shared,
            "192.0.2.65 PortClash",
        ),
        ("a renamed key", beside(json!({})), web(key("b")), shared, "192.0.2.65"),
        ("a removed key", beside(json!({})), web(json!({})), shared, "192.0.2.64"),
        (
            "another namespace",
            beside(json!({})),
            service("shop/web", 80, key("a")),
            &[],
            "192.0.2.64",
        ),
        (
            "where the pool allows it",
            beside(json!({"shareAcrossNamespaces": true})),
            service("shop/web", 80, key("a")),
            &[],
            "192.0.2.65",
        ),
        (
            "where it no longer does",
            beside(json!({})),
            service("shop/web", 80, key("a")),
            shared,
            "192.0.2.65",
        ),
    ] {
        assert_eq!(outcome(cluster, service, owns), expected, "{case}");
    }
}

#[test]
fn a_missing_family_is_a_problem_only_where_both_are_required() {
    let both = || pool(json!({"addresses": ["192.0.2.64", "2001:db8::100"]}));
    for (cluster, policy, owns, expected) in [
        (both(), "RequireDualStack", &[][..], "192.0.2.64 2001:db8::100"),
        (lan(), "PreferDualStack", &[], "192.0.2.64"),
        (lan(), "RequireDualStack", &[], "NoPool"),
        (lan(), "RequireDualStack", &["192.0.2.65"], "192.0.2.65 NoPool"),
        (
            both().with_service(service("other", 80, json!({})), &["2001:db8::100"]),
            "PreferDualStack",
            &[],
            "192.0.2.64 PoolExhausted",
        ),
    ] {
        assert_eq!(outcome(cluster, dual_stack(policy), owns), expected, "{policy} {owns:?}");
    }
}

#[test]
fn an_address_that_the_cluster_uses_is_skipped_and_refused() {
    const FIRST: &str = "192.0.2.64";
    type Edit = fn(&mut Cluster);
    let cases: [(&str, Edit, &str); 7] = [
        (
            "an API server's",
            |cluster| cluster.cache.api_servers = read(json!(["192.0.2.64:6443"])),
            "AddressReserved",
        ),
        (
            "a static pod's",
            |cluster| cluster.report("n2").static_pod_addresses = read(json!([FIRST])),
            "AddressReserved",
        ),
        (
            "a pod's",
            |cluster| {
                cluster.node("n1").node = read(json!({"spec": {"podCIDRs": ["192.0.2.64/32"]}}))
            },
            "AddressReserved",
        ),
        (
            "a cluster IP's",
            |cluster| cluster.cache.service_cidrs = read(json!({"kubernetes": ["192.0.2.64/32"]})),
            "AddressReserved",
        ),
        (
            "an external IP",
            |cluster| {
                let mut other = service("other", 80, json!({}));
                other.spec.external_ips = vec![FIRST.into()];
                cluster.cache.services.set("default/other", Some(other));
            },
            "AddressTaken",
        ),
        (
            "another program's",
            |cluster| cluster.report("n3").loopback_addresses = read(json!([FIRST])),
            FIRST,
        ),
        (
            "a policy's egressIP",
            |cluster| {
                cluster.cache.policies.set(
                    "out".into(),
                    read(json!({"spec": {"egressGateway": {"egressIP": FIRST}}})),
                );
            },
            FIRST,
        ),
    ];
    for (case, edit, when_asked_for) in cases {
        for (annotations, expected) in
            [(json!({}), "192.0.2.65"), (asking_for(FIRST), when_asked_for)]
        {
            let mut cluster = Cluster::new();
            edit(&mut cluster);
            let cluster = cluster.with_pool("lan", json!({"addresses": ["192.0.2.64-192.0.2.66"]}));
            assert_eq!(outcome(cluster, web(annotations), &[]), expected, "{case}");
        }
    }
}

#[test]
fn freed_addresses_are_used_last_and_in_the_order_of_their_release() {
    for (freed, expected) in
        [(&[64][..], 65), (&[65, 64], 66), (&[66, 64, 65], 66), (&[64, 65, 66, 64], 65)]
    {
        let mut cluster = lan();
        for last in freed {
            cluster
                .cx
                .histories
                .of_mut(cluster.cache.pools.get("lan").unwrap())
                .release(format!("192.0.2.{last}").parse().unwrap());
        }
        assert_eq!(
            outcome(cluster, web(json!({})), &[]),
            format!("192.0.2.{expected}"),
            "{freed:?}"
        );
    }
}

#[test]
fn an_address_that_another_host_has_is_given_up_unless_it_was_asked_for_or_published() {
    // The Service has .64, for which a host answered at `since`. Hosts answered for the others in
    // `seen` long ago.
    let blocked = |service: Service, seen: &[u8], since: Time| {
        let mut cluster = lan().with_service(service.clone(), &["192.0.2.64"]);
        let spec = cluster.cx.plans.get("192.0.2.64".parse().unwrap()).unwrap().clone();
        let status =
            json!({"conditions": [{"type": "Ready", "status": "False", "reason": "AddressInUse"}]});
        cluster = cluster.with_stored(spec, status);
        for (order, last) in seen.iter().chain(&[64]).enumerate() {
            let address = format!("192.0.2.{last}").parse().unwrap();
            let entry = ForeignUse { address, mac: None, last_seen: order.to_string() };
            cluster
                .cx
                .histories
                .of_mut(cluster.cache.pools.get("lan").unwrap())
                .note_conflict(AddressConflict { entry, assignment: None, since });
        }
        outcome(cluster, service, &[])
    };
    let plain = || web(json!({}));
    assert_eq!(blocked(plain(), &[], NOW), "192.0.2.65");
    assert_eq!(blocked(plain(), &[65], NOW), "192.0.2.66");
    assert_eq!(blocked(plain(), &[66, 65], NOW), "192.0.2.64 AddressInUse");
    assert_eq!(blocked(plain(), &[66, 65], NOW - BETWEEN_TRIES), "192.0.2.66");
    assert_eq!(blocked(web(asking_for("192.0.2.64")), &[], NOW), "192.0.2.64");
    assert_eq!(blocked(publishing(plain(), "192.0.2.64"), &[], NOW), "192.0.2.64");
}

#[test]
fn of_two_addresses_a_service_keeps_the_one_that_it_asks_for_and_then_the_published_one() {
    let both = &["192.0.2.64", "192.0.2.65"];
    assert_eq!(outcome(lan(), publishing(web(json!({})), "192.0.2.65"), both), "192.0.2.65");
    assert_eq!(
        outcome(Cluster::new(), publishing(web(asking_for("192.0.2.65")), "192.0.2.64"), both),
        "192.0.2.65"
    );
}

#[test]
fn an_owner_that_is_gone_keeps_newcomers_out_but_not_its_fellow_owners() {
    for (owns, expected) in [(&["192.0.2.65"][..], "192.0.2.65"), (&[], "AddressTaken")] {
        let mut cluster = lan().with_service(service("first", 443, json!({})), &["192.0.2.65"]);
        cluster.cache.services.set("default/first", None);
        assert_eq!(outcome(cluster, web(asking_for("192.0.2.65")), owns), expected);
    }
}

#[test]
fn a_refusal_names_its_true_cause() {
    let named = |name: &str| web(json!({"holdfast.dev/pool": name}));
    for (cluster, service, said) in [
        (lan(), named("dmz"), "there is no pool named"),
        (pool(json!({"addresses": ["2001:db8::100"]})), named("lan"), "has no IPv4 address"),
        (
            pool(json!({"addresses": ["192.0.2.1"]})),
            web(json!({})),
            "192.0.2.1 is a node's own address",
        ),
    ] {
        let problem = allocate(cluster.facts(), "default/web", &service, NOW).problem.unwrap();
        assert!(problem.message.contains(said), "{problem:?}");
    }
}

#[test]
fn the_control_planes_address_is_shared_only_on_free_ports_and_never_under_ipvs() {
    const API: &str = "192.0.2.40";
    let front = |shares: bool| {
        let mut cluster = pool(
            json!({"controlPlane": {"addresses": [API], "port": 6443, "shareWithServices": shares}}),
        );
        cluster.cx.plans.intend(fixture::spec(API, Purpose::ControlPlane, "n1", &[]));
        cluster
    };
    let mut ipvs = front(true);
    ipvs.report("n2").ipvs = true;
    let with_other =
        || front(true).with_service(publishing(service("first", 443, asking_for(API)), API), &[]);
    for (case, cluster, port, expected) in [
        ("not shared", front(false), 80, "AddressTaken"),
        ("a free port", front(true), 80, API),
        ("the API's port", front(true), 6443, "PortClash"),
        ("beside another Service", with_other(), 80, API),
        ("that one's port", with_other(), 443, "PortClash"),
        ("IPVS", ipvs, 80, "Unsupported"),
    ] {
        assert_eq!(
            outcome(cluster, service("web", port, asking_for(API)), &[]),
            expected,
            "{case}"
        );
    }
}

#[test]
fn a_dns_name_is_a_request_for_its_last_address() {
    let has = &["192.0.2.64"][..];
    for (answer, owns, expected) in [
        (Ok("192.0.2.66"), &[][..], "192.0.2.66"),
        (Ok("192.0.2.66"), has, "192.0.2.66"),
        (Ok("192.0.2.99"), has, "192.0.2.64 OutsidePools"),
        (Err("no answer"), &[], "LookupFailed"),
    ] {
        let mut cluster = lan();
        let result = answer.map(|text| [text.parse().unwrap()].into()).map_err(String::from);
        cluster.cx.lookups.record("web.test", result, |_| false, NOW);
        assert_eq!(outcome(cluster, web(asking_for("web.test")), owns), expected, "{answer:?}");
    }
}

#[test]
fn a_service_cannot_lease_with_a_hosts_mac() {
    let cluster = pool(json!({"addresses": [], "dhcp": {}}));
    for (annotation, mac, is_used) in [
        ("holdfast.dev/dhcp-mac", "02:48:00:00:00:01", true),
        ("holdfast.dev/dhcp-mac", "02:00:00:00:00:01", false),
        ("kube-vip.io/hwaddr", "00:00:6c:00:00:01", true),
        ("kube-vip.io/hwaddr", "02:48:00:00:00:01", true),
        ("kube-vip.io/hwaddr", "02:00:00:00:00:01", false),
    ] {
        let pool = cluster.cache.pools.get("lan").unwrap();
        let service = web(json!({annotation: mac}));
        let (lease, _) =
            super::lease::take(cluster.facts(), pool, &service, holdfast_crds::Family::IPv4);
        assert_eq!(lease.client.mac.to_string() == mac, is_used, "{annotation}: {mac}");
    }
}
