//! The ways of wanting an address that depend on other objects, or on the past.

use holdfast_crds::Family;

use super::*;
use crate::ipam::{external, former, swap};

fn external(mut service: Service, ips: &[&str]) -> Service {
    service.spec.external_ips = read(json!(ips));
    service
}

fn of_gateway(ips: &[&str]) -> Service {
    let mut service = external(web(json!({})), ips);
    service.metadata.labels.insert("gateway.networking.k8s.io/gateway-name".into(), "gw".into());
    service
}

#[test]
fn an_external_ip_in_a_pool_is_a_request_that_renumbers_only_a_gateway() {
    let plain = |ips| external(web(json!({})), ips);
    let taken = || lan().with_service(service("other", 443, json!({})), &["192.0.2.66"]);
    let has = &["192.0.2.64"][..];
    // The last column is the reason for which the external IP is said not to be announced.
    for (case, cluster, service, owns, expected, said) in [
        ("a new Gateway", lan(), of_gateway(&["192.0.2.66"]), &[][..], "192.0.2.66", ""),
        ("an edited Gateway", lan(), of_gateway(&["192.0.2.66"]), has, "192.0.2.66", ""),
        ("a new Service", lan(), plain(&["192.0.2.99", "192.0.2.66"]), &[], "192.0.2.66", ""),
        ("a Service in use", lan(), plain(&["192.0.2.66"]), has, "192.0.2.64", "InvalidRequest"),
        ("routed by hand", lan(), plain(&["192.0.2.99"]), &[], "192.0.2.64", ""),
        ("in no pool", lan(), of_gateway(&["192.0.2.99"]), &[], "192.0.2.64", "OutsidePools"),
        ("another's", taken(), of_gateway(&["192.0.2.66"]), &[], "AddressTaken", "AddressTaken"),
        ("borrowed", taken(), plain(&["192.0.2.66"]), &[], "192.0.2.64", "AddressTaken"),
        (
            "two of a family",
            lan(),
            of_gateway(&["192.0.2.66", "192.0.2.65"]),
            &[],
            "192.0.2.66",
            "InvalidRequest",
        ),
        (
            "another family",
            lan(),
            of_gateway(&["2001:db8::9"]),
            &[],
            "192.0.2.64",
            "InvalidRequest",
        ),
        (
            "beside a request",
            lan(),
            external(web(asking_for("192.0.2.65")), &["192.0.2.66"]),
            &[],
            "192.0.2.65",
            "InvalidRequest",
        ),
    ] {
        let cluster = cluster.with_service(service.clone(), owns);
        let served = allocate(cluster.facts(), "default/web", &service, NOW).addresses;
        let problem = external::unserved(cluster.facts(), "default/web", &service, &served);
        assert_eq!(problem.map(|said| said.reason.to_string()).unwrap_or_default(), said, "{case}");
        assert_eq!(outcome(cluster, service, &[]), expected, "{case}");
    }
}

#[test]
fn a_request_for_a_pools_address_ends_another_load_balancers_claim() {
    for (annotations, expected) in [
        (asking_for("192.0.2.66"), "192.0.2.66"),
        (json!({"io.cilium/lb-ipam-ips": "192.0.2.66"}), "192.0.2.66"),
        (json!({"holdfast.dev/pool": "lan"}), "192.0.2.64"),
        (json!({"holdfast.dev/pool": "dmz"}), "OtherController"),
        (asking_for("192.0.2.99"), "OtherController"),
    ] {
        let service = publishing(web(annotations.clone()), "192.0.2.1");
        assert_eq!(outcome(lan(), service, &[]), expected, "{annotations}");
    }
}

#[test]
fn ciliums_sharing_key_crosses_namespaces_only_where_both_services_say_so() {
    let sharer = |key, port, namespaces: &str| {
        let annotations = json!({
            "lbipam.cilium.io/sharing-key": "k",
            "lbipam.cilium.io/sharing-cross-namespace": namespaces,
        });
        service(key, port, annotations)
    };
    for case @ (key, of_first, of_second, expected) in [
        ("a/web", "", "", "192.0.2.65"),
        ("b/web", "", "", "192.0.2.64"),
        ("b/web", "", "*", "192.0.2.64"),
        ("b/web", "c, b", "", "192.0.2.64"),
        ("b/web", "c, b", "*", "192.0.2.65"),
    ] {
        let cluster = pool(json!({"shareAcrossNamespaces": true}))
            .with_service(sharer("a/first", 443, of_first), &["192.0.2.65"]);
        assert_eq!(outcome(cluster, sharer(key, 80, of_second), &[]), expected, "{case:?}");
    }
}

#[test]
fn a_name_gets_its_address_back_unless_it_wants_another_or_another_wants_that() {
    let old = "192.0.2.66".parse().unwrap();
    let after_deletion = |mut cluster: Cluster| {
        let history = cluster.cx.histories.of_mut(cluster.cache.pools.get("lan").unwrap());
        history.remember_owner("default/web", old);
        cluster
    };
    let other = |annotations| service("other", 80, annotations);
    let spare =
        || pool(json!({"autoAssign": false})).with_pool("z", json!({"addresses": ["192.0.2.99"]}));
    for (case, cluster, service, expected) in [
        ("free", lan(), web(json!({})), "192.0.2.66"),
        ("another namespace", lan(), service("shop/web", 80, json!({})), "192.0.2.64"),
        ("it asks for another", lan(), web(asking_for("192.0.2.65")), "192.0.2.65"),
        (
            "taken",
            lan().with_service(other(json!({})), &["192.0.2.66"]),
            web(json!({})),
            "192.0.2.64",
        ),
        (
            "asked for",
            lan().with_service(other(asking_for("192.0.2.66")), &[]),
            web(json!({})),
            "192.0.2.64",
        ),
        ("only on request", spare(), web(json!({})), "192.0.2.99"),
    ] {
        assert_eq!(outcome(after_deletion(cluster), service, &[]), expected, "{case}");
    }
    for (service, is_wanted_back) in [
        (web(json!({})), true),
        (web(asking_for("192.0.2.66")), true),
        (web(asking_for("192.0.2.65")), false),
        (other(asking_for("192.0.2.66")), false),
    ] {
        let mut cluster = after_deletion(lan()).with_service(service.clone(), &[]);
        let spec = fixture::spec("192.0.2.66", Purpose::Service, "n1", &[]);
        cluster.cx.plans.intend(VipAssignmentSpec { freed: true, ..spec });
        assert_eq!(former::is_wanted_back(cluster.facts(), old), is_wanted_back, "{service:?}");
    }
}

#[test]
fn services_swap_only_in_a_closed_ring_in_which_each_may_have_what_it_asks_for() {
    // Service `s0` has .64, and so on.
    let ring = |fields: Value, wishes: &[u8]| {
        let mut cluster = pool(fields);
        for (number, wish) in wishes.iter().enumerate() {
            let key = if number == 0 { "default/s0".into() } else { format!("shop/s{number}") };
            let service = service(&key, 80, asking_for(&format!("192.0.2.{wish}")));
            cluster = cluster.with_service(service, &[&format!("192.0.2.{}", 64 + number)]);
        }
        swap::ring(cluster.facts(), "default/s0", Family::IPv4).map(|ring| ring.len())
    };
    assert_eq!(ring(json!({}), &[65, 64]), Some(2));
    assert_eq!(ring(json!({}), &[65, 66, 64]), Some(3));
    assert_eq!(ring(json!({}), &[65, 65]), None);
    assert_eq!(ring(json!({}), &[65, 66]), None);
    assert_eq!(ring(json!({}), &[65, 66, 65]), None);
    let only_default = json!({"matchLabels": {"kubernetes.io/metadata.name": "default"}});
    assert_eq!(ring(json!({"namespaceSelector": only_default}), &[65, 64]), None);
}

#[test]
fn a_local_service_gets_an_address_on_its_pods_subnet_unless_its_own_has_been_used() {
    let one_pool = [("lan", json!(["192.0.2.64", "198.18.0.64"]))];
    let two_pools = [("lan", json!(["192.0.2.64"])), ("z", json!(["198.18.0.64"]))];
    for case @ (pools, policy, pod_on, owned, expected) in [
        (&one_pool[..], "Local", "n4", None, "198.18.0.64"),
        (&two_pools, "Local", "n4", None, "198.18.0.64"),
        (&two_pools[..1], "Local", "n4", None, "192.0.2.64"),
        (&one_pool, "Local", "n1", None, "192.0.2.64"),
        (&one_pool, "Cluster", "n4", None, "192.0.2.64"),
        (&one_pool, "Local", "n4", Some("unused"), "198.18.0.64"),
        (&one_pool, "Local", "n4", Some("used"), "192.0.2.64"),
    ] {
        let mut cluster = Cluster::new();
        cluster.report("n4").links[0].subnets = read(json!(["198.18.0.0/24"]));
        for (name, addresses) in pools {
            cluster = cluster.with_pool(name, json!({"addresses": addresses}));
        }
        let labels = json!({"kubernetes.io/service-name": "web"});
        let slice = read(json!({
            "metadata": {"namespace": "default", "name": "web", "labels": labels},
            "addressType": "IPv4", "endpoints": [{"nodeName": pod_on}],
        }));
        cluster.cache.endpoints.set(&slice, true, NOW);
        if owned == Some("unused") {
            cluster.cx.plans.unused.insert("192.0.2.64".parse().unwrap());
        }
        let mut service = web(json!({}));
        service.spec.external_traffic_policy = Some(policy.into());
        let owns = Vec::from_iter(owned.map(|_| "192.0.2.64"));
        assert_eq!(outcome(cluster, service, &owns), expected, "{case:?}");
    }
}

#[test]
fn after_a_reinstall_a_service_keeps_its_address_whatever_else_it_lists_or_waits_for() {
    let taken = || lan().with_service(service("other", 80, json!({})), &["192.0.2.66"]);
    for (cluster, service, expected) in [
        (taken(), web(asking_for("192.0.2.66")), "192.0.2.65 AddressTaken"),
        (taken(), of_gateway(&["192.0.2.66"]), "192.0.2.65 AddressTaken"),
        (lan(), of_gateway(&["192.0.2.66", "192.0.2.65"]), "192.0.2.65"),
    ] {
        assert_eq!(outcome(cluster, publishing(service, "192.0.2.65"), &[]), expected);
    }
}

#[test]
fn the_last_free_address_is_left_to_the_service_that_has_come_back_for_it() {
    for (is_back, expected) in [(true, "PoolExhausted"), (false, "192.0.2.64")] {
        let mut cluster = pool(json!({"addresses": ["192.0.2.64"]}));
        let history = cluster.cx.histories.of_mut(cluster.cache.pools.get("lan").unwrap());
        history.remember_owner("shop/web", "192.0.2.64".parse().unwrap());
        history.release("192.0.2.64".parse().unwrap());
        if is_back {
            cluster = cluster.with_service(service("shop/web", 80, json!({})), &[]);
        }
        assert_eq!(outcome(cluster, web(json!({})), &[]), expected);
    }
}
