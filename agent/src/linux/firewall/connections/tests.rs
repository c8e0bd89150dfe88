use holdfast_crds::{Mac, Protocol};
use insta::assert_snapshot;

use super::*;
use crate::linux::firewall::text::render_contents;
use crate::model::connections::{Affinity, Choice, Hop, Passing, PortRule, Share, Step, Way};

/// The start of the addresses of each family.
const NETWORKS: [&str; 2] = ["192.0.2.", "2001:db8::"];

fn text(network: &str, rules: ConnectionRules, abilities: Abilities) -> Option<String> {
    let address: Address = format!("{network}64").parse().unwrap();
    let mut tables = ConnectionTables { abilities: [abilities; 2], ..ConnectionTables::new(true) };
    tables.set_outward([2].into());
    tables.set(address, Some(rules));
    Some(render_contents(&tables.contents(address.family())?, table(address.family())))
}

/// This node and n2 share port 80, and n3 would if it could be used.
fn spread(network: &str) -> ConnectionRules {
    let hop =
        Hop { link: 2, ip: format!("{network}2").parse().unwrap(), mac: Mac([2, 0, 0, 0, 0, 2]) };
    let onwards =
        |from_peers| Choice { from_clients: Step::Pass(hop), from_peers, ..Choice::default() };
    let share = |seed, first: Option<Choice>| Share {
        seed,
        weight: 2,
        way: first.map(|first| Way { first, later: onwards(Step::Wait) }),
    };
    let shares = vec![
        share(1, Some(Choice::default())),
        share(2, Some(onwards(Step::Stay))),
        share(3, None),
    ];
    let rule = PortRule {
        affinity: Some(Affinity { seconds: 60, keeps_clients: true }),
        shares,
        ends_laps: true,
    };
    let passing = Passing {
        links: [2].into(),
        peers: [(hop.mac, hop)].into(),
        ports: [(Port { port: 80, protocol: Protocol::Tcp }, rule)].into(),
        rest: onwards(Step::Reset),
    };
    ConnectionRules { passing: Some(passing), ..ConnectionRules::default() }
}

#[test]
fn packets_of_unknown_flows_are_passed_on_where_the_kernel_can() {
    let [v4, v6] = NETWORKS;
    let able = |disguises| Abilities { passes: true, disguises };
    let tables = [text(v4, spread(v4), able(true)), text(v6, spread(v6), able(false))];
    assert_snapshot!("passing", tables.map(Option::unwrap).concat());
    assert_eq!(text(v4, spread(v4), Abilities { passes: false, disguises: false }), None);
}

#[test]
fn replicated_connections_get_the_address_as_their_source() {
    let rules = ConnectionRules { passing: None, translates: true, awaits_copies: true };
    let abilities = Abilities { passes: false, disguises: false };
    assert_snapshot!(
        "replication",
        NETWORKS.map(|network| text(network, rules.clone(), abilities).unwrap()).concat()
    );
}
