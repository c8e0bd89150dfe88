use std::net::IpAddr;
use std::sync::Arc;

use holdfast_crds::egress::Tunnel;
use holdfast_crds::{Port, Protocol};
use insta::assert_snapshot;

use super::*;
use crate::linux::firewall::ruleset::Definition;
use crate::linux::firewall::text::render;
use crate::model::egress::{Cluster, EgressRule, Exit, Remote, Traffic, Way};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// This node holds the first address, which takes one port. It sends the rest of the same pod's
/// traffic to the holder of the second, which another node still drains.
fn rules() -> EgressRules {
    let [first, second] = ["192.0.2.50", "192.0.2.51"].map(|text| Address(ip(text)));
    let remote = Remote { address: ip("192.0.2.2"), key: 2 };
    let [way, drained] = [1, 0].map(|range| Way {
        number: 7 + u32::from(range),
        address: second,
        port_range: range,
    });
    let anywhere =
        Traffic { destinations: vec!["0.0.0.0/0".parse().unwrap()], ..Traffic::default() };
    let mail =
        Traffic { ports: vec![Port { port: 25, protocol: Protocol::Tcp }], ..anywhere.clone() };
    let direct = EgressRule {
        address: first,
        traffic: mail.into(),
        is_served: true,
        has_connections: true,
        gateway: Some(0),
        awaits_copies: false,
        exit: Exit::Direct { port_range: 0 },
        draining: Vec::new(),
    };
    let relayed = EgressRule {
        address: second,
        traffic: anywhere.into(),
        is_served: false,
        has_connections: false,
        gateway: None,
        exit: Exit::Tunnel(way),
        draining: vec![drained],
        ..direct.clone()
    };
    let pod_networks = vec!["10.244.0.0/16".parse().unwrap()];
    let sources = vec![Address(ip("10.244.1.1"))];
    let mut rules = EgressRules {
        members: Arc::new(
            [first, second].map(|address| (address, [ip("10.244.1.2")].into())).into(),
        ),
        known: Arc::new([ip("10.244.1.2")].into()),
        pending: [second].into(),
        remotes: [(way, remote), (drained, remote)].into(),
        ..EgressRules::default()
    };
    rules.layout.rules = vec![direct, relayed];
    rules.layout.cluster = Arc::new(Cluster {
        inside: pod_networks.clone(),
        pod_networks,
        own_ips: [ip("192.0.2.1")].into(),
        node_ips: [remote.address].into(),
        without_tunnel: BTreeSet::new(),
        tunnel: Some(Tunnel {
            address: Address(ip("192.0.2.1")),
            key: 1,
            sources,
            pod_networks: Vec::new(),
        }),
        mtu: 1450,
        senders: [(ip("10.244.2.1"), remote)].into(),
    });
    rules
}

fn changes(old: &Contents, new: &EgressRules) -> Definition {
    let fixed = contents(new, Family::IPv4).changes_from(old, table(Family::IPv4));
    Definition { fixed, ..Definition::default() }
}

#[test]
fn a_pods_traffic_leaves_directly_or_through_the_tunnel() {
    assert_snapshot!("egress", render(&changes(&Contents::default(), &rules())));
}

#[test]
fn only_what_has_changed_is_written() {
    let old = contents(&rules(), Family::IPv4);
    type Case = (&'static str, fn(&mut EgressRules), usize);
    let cases: [Case; 4] = [
        ("nothing", |_| {}, 0),
        (
            "a takeover changes only a route",
            |rules| rules.remotes.values_mut().for_each(|it| it.key = 3),
            0,
        ),
        (
            "a new pod is an element of two maps",
            |rules| {
                for pods in Arc::make_mut(&mut rules.members).values_mut() {
                    pods.insert(ip("10.244.1.3"));
                }
            },
            2,
        ),
        (
            "the end of a drain flushes one chain and writes its four rules",
            |rules| rules.layout.rules[1].draining.clear(),
            5,
        ),
    ];
    for (name, change, messages) in cases {
        let mut new = rules();
        change(&mut new);
        assert_eq!(changes(&old, &new).fixed.len(), messages, "{name}");
    }
}
