//! Many egress addresses, on nodes where other programs use marks and routing rules too.

use std::time::Duration;

use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::cilium::{other_pod, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR};
use holdfast_e2e::lab::egress_checks::{Flow, leftovers};

use crate::egress_pods::NODES;
use crate::prelude::*;

/// The addresses of each family.
const COUNT: u16 = 122;
/// A busy API server takes its time over so many.
const LONG_PATIENCE: Duration = seconds(240);
const FIRST_PORT: u16 = 1000;

/// The addresses of the entries that select the port `FIRST_PORT + number`.
fn addresses(number: u16) -> [String; 2] {
    [format!("192.0.2.{}", 100 + number), format!("2001:db8::5:{number:x}")]
}

#[test]
fn over_120_addresses_work_beside_other_programs_rules_and_leave_nothing_behind() {
    scenario(|| {
        let lab = Lab::with_pods(Setup::only_pods(Network::Calico));
        // A fabric with unnumbered BGP gives its nodes such a route.
        for node in NODES {
            net::ip(node, &format!("route replace 0.0.0.0/0 via inet6 {}", LAN.ips(ROUTER)[1]));
        }
        let ports = format!("udp dport {FIRST_PORT}-{}", FIRST_PORT + COUNT);
        let rule = format!("type nat hook prerouting priority 0; {ports} redirect to :80");
        net::nft(FAR, &format!("table inet ports {{ chain arriving {{ {rule}; }}; }}"));
        let mut entries = Vec::new();
        for number in 0..COUNT {
            let ports = format!("ports: [{{port: {}, protocol: UDP}}]", FIRST_PORT + number);
            for (family, address) in addresses(number).iter().enumerate() {
                let name = format!("e{number}-{family}");
                entries
                    .push(format!("{{name: {name}, address: '{address}', {SELECTOR}, {ports}}}"));
            }
        }
        lab.apply_pool("many", &format!("nodeLabels: false, egress: [{}]", entries.join(", ")));

        within(LONG_PATIENCE, "the nodes have all addresses", || {
            let owners = net::owners();
            (0..COUNT).flat_map(addresses).all(|ip| owners.contains_key(&ip)).then_some(())
        });
        let mut cases = Cases::of(&lab);
        cases.run(every_address_carries_its_traffic);
        cases.run(kubespans_rule_takes_none_of_it);
        cases.run(tailscales_settings_drop_none_of_it);
        cases.run(firewallds_reverse_path_rule_drops_none_of_it);
        cases.run(a_mistyped_entry_affects_only_itself_and_fails_closed);
        cases.run(nothing_is_left_after_the_last_entry_or_after_clean);
    });
}

fn every_address_carries_its_traffic(_: &Lab) {
    // Each address is held by at most one of these nodes, so the other one uses the tunnel.
    for pod in ["n2", "n3"].map(selected_pod) {
        for number in 0..COUNT {
            for address in addresses(number) {
                let to = traffic::at(&outside::address(&address), FIRST_PORT + number);
                let socket = traffic::udp_socket(&pod, to.ip());
                until(&format!("{pod} is seen at {address}"), || {
                    traffic::ask_on(&socket, to).is_some_and(|answer| answer.client == address)
                });
            }
        }
    }
}

/// Runs `ip` commands for both families on every node.
fn in_both_families(commands: &str) {
    for node in NODES {
        net::shell(node, &format!("for ip in 'ip -4' 'ip -6'; do\n{commands}\ndone"));
    }
}

fn kubespans_rule_takes_none_of_it(lab: &Lab) {
    in_both_families(
        "$ip route add blackhole default table 180
         $ip rule add priority 32500 fwmark 0x40/0x60 lookup 180",
    );
    every_address_carries_its_traffic(lab);
}

fn tailscales_settings_drop_none_of_it(lab: &Lab) {
    in_both_families(
        "$ip rule add priority 5210 fwmark 0x80000/0xff0000 lookup main
         $ip rule add priority 5230 fwmark 0x80000/0xff0000 lookup default
         $ip rule add priority 5250 fwmark 0x80000/0xff0000 unreachable
         $ip rule add priority 5270 lookup 52",
    );
    for node in NODES {
        net::sysctl(node, "ipv4/conf/all/src_valid_mark", "1");
    }
    every_address_carries_its_traffic(lab);
}

fn firewallds_reverse_path_rule_drops_none_of_it(lab: &Lab) {
    for node in NODES {
        net::nft(
            node,
            "table inet firewalld {
                chain filter_PREROUTING {
                    type filter hook prerouting priority 10
                    icmpv6 type { nd-router-advert, nd-neighbor-solicit } accept
                    meta nfproto ipv6 fib saddr . mark . iif oif missing drop
                }
            }",
        );
    }
    every_address_carries_its_traffic(lab);
}

fn a_mistyped_entry_affects_only_itself_and_fails_closed(lab: &Lab) {
    let [v4, v6] = EGRESS;
    let others = "podSelector: {matchLabels: {app: other}}";
    let wrong = format!("address: 192.0.2.52, {others}, destinations: [203.0.113.0/42]");
    let entries = [
        format!("{{name: wrong, {wrong}}}"),
        format!("{{name: v4, address: {v4}, {SELECTOR}}}"),
        format!("{{name: v6, address: '{v6}', {SELECTOR}}}"),
    ];
    lab.apply_pool("out", &format!("egress: [{}]", entries.join(", ")));
    lab.await_condition(Kind::Pool, "out", "Ready", &["False InvalidEntry", "203.0.113.0/42"]);
    for address in EGRESS {
        outside::await_source(&NODES, address);
    }
    // Nobody knows which destinations were meant, so all are selected.
    Flow::open(&other_pod("n2"), v4).await_source("192.0.2.52");
}

fn nothing_is_left_after_the_last_entry_or_after_clean(lab: &Lab) {
    lab.run.stop("n3", AGENT);
    assert!(!leftovers("n3").is_empty());
    net::shell("n3", "holdfast-agent clean");
    assert_eq!(leftovers("n3"), [""; 0]);
    lab.run.start("n3", AGENT);

    for pool in lab.api.list(Kind::Pool) {
        lab.edit(Kind::Pool, &text(&pool["metadata"]["name"]), "spec: {egress: []}");
    }
    for node in NODES {
        within(LONG_PATIENCE, &format!("nothing is left on {node}"), || {
            leftovers(node).is_empty().then_some(())
        });
        for own in LAN.ips(node).map(|ip| ip.to_string()) {
            Flow::open(&selected_pod(node), &own).await_source(&own);
        }
    }
}
