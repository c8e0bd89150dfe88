//! Whatever pool, peer or Service the API accepts gives plans that the API accepts, messages that a
//! router accepts, and no second write. A bad part of an object stops only that part.

use fastrand::Rng;
use holdfast_e2e::lab::routers::{ASN, Make, NODES_ASN, Router, birdc, next_hops};

use crate::prelude::*;

const POOLS: usize = 24;
const BYSTANDER: &str = "198.18.255.1";

fn pick<T>(
    random: &mut Rng,
    choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
) -> T {
    random.choice(choices).unwrap()
}

/// An object with about half of these fields.
fn some_of(random: &mut Rng, fields: Value) -> Value {
    let Value::Object(fields) = fields else { unreachable!() };
    fields.into_iter().filter(|_| random.bool()).collect()
}

fn span(random: &mut Rng, typical: &[&'static str]) -> String {
    if random.bool() {
        return pick(random, typical).to_string();
    }
    format!(
        "{}.{:03}{}",
        random.u8(..3),
        random.u16(..1000),
        pick(random, ["s", "s", "m", "h", "m0.001ms"])
    )
}

fn advertisement(random: &mut Rng, serial: usize) -> Value {
    let count = pick(random, [0, 1, 16, 32, 64]);
    let mut communities =
        Vec::from_iter((0..count).map(|number| format!("64512:{serial}:{number}")));
    if count == 1 {
        communities = vec![pick(random, ["no-export", "65535:65535", "65536:1", " 1:2 "]).into()];
    }
    let fields = json!({
        "localPref": pick(random, [0_u32, u32::MAX]),
        "aggregationLength": pick(random, [24, 31, 32]),
        "aggregationLengthV6": pick(random, [64, 128]),
    });
    let mut advertisement = some_of(random, fields);
    advertisement["communities"] = json!(communities);
    advertisement
}

/// The pool's first entry is sound, and its second may not be.
fn pool_spec(random: &mut Rng, number: usize) -> Value {
    let second = pick(
        random,
        [format!("2001:db8:100:{number:x}::/64"), "nonsense".into(), "224.0.0.1".into()],
    );
    let fields = json!({
        "connections": {"drainTimeout": span(random, &["0.333h", "1m30s", "168h", "167h59m59.999s", "0s"])},
        "failover": {"interval": pick(random, ["100ms", "0.2s", "0.003m"]), "timeout": pick(random, ["0.004h", "1s500ms", "15s"])},
        "maxPerNode": pick(random, [2, 2000]),
        "attach": pick(random, ["Loopback", "Link"]),
        "filter": random.bool(),
        "nodeLabels": random.bool(),
        "probeAhead": random.bool(),
        "priority": pick(random, [0, i32::MAX]),
        "order": pick(random, ["Ascending", "Descending"]),
        "arpRateLimit": pick(random, [1000, 10_000]),
    });
    let mut spec = some_of(random, fields);
    spec["addresses"] = json!([format!("198.18.{number}.8/29"), second]);
    spec["autoAssign"] = false.into();
    spec["mode"] = pick(random, ["BGP", "BGP", "Layer2", "RoutingTable", "None"]).into();
    if spec["mode"] == "BGP" {
        spec["bgp"] = advertisement(random, 0);
    }
    if spec["mode"] == "BGP" || spec["mode"] == "Layer2" {
        let count = pick(random, [0, 1, 4, 16]);
        spec["advertisements"] = (0..count).map(|serial| advertisement(random, serial)).collect();
    }
    spec
}

fn service_changes(random: &mut Rng, pool: &str) -> String {
    let ports = (1..=pick(random, [1, 3, 100])).map(|port| json!({"name": format!("p{port}"), "port": port * 655, "protocol": pick(random, ["TCP", "UDP", "SCTP"])}));
    let ports: Value = ports.collect();
    let fields = json!({"externalTrafficPolicy": "Local", "loadBalancerSourceRanges": [" 10.0.0.0/8", "::/0"], "sessionAffinity": "ClientIP"});
    let mut spec = some_of(random, fields);
    spec["ports"] = ports;
    spec["ipFamilyPolicy"] = "PreferDualStack".into();
    let odd = pick(random, ["", "é".repeat(400).as_str(), "a\nb", "true"]).to_owned();
    let fields = json!({"holdfast.dev/hostname": odd, "holdfast.dev/upnp": odd, "holdfast.dev/nothing": odd});
    let mut annotations = some_of(random, fields);
    annotations["holdfast.dev/pool"] = pool.into();
    format!("metadata: {}, spec: {spec}", json!({"annotations": annotations}))
}

#[test]
fn whatever_the_api_accepts_is_planned_announced_and_written_once() {
    scenario(|| {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        let random = &mut Rng::with_seed(seed);
        let lab = Setup { nodes: 2, ..Setup::bare() }.start();
        Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        let fields = json!({"holdTime": span(random, &["0.025h", "1m30s"]), "gracefulRestart": pick(random, ["0s", "1.1h", "1m"]), "routerId": "255.0.0.0"});
        let mut peer = some_of(random, fields);
        json_patch::merge(
            &mut peer,
            &json!({"address": LAN.ips(ROUTER)[0], "asn": ASN, "localAsn": NODES_ASN}),
        );
        if lab.api.call(Kind::Peer.named("tor").create(json!({"spec": peer}))).is_err() {
            lab.api.apply_yaml(&Router::of(Make::Bird).peer("tor", ""));
        }
        lab.apply_pool("bystander", &format!("mode: BGP, addresses: [{BYSTANDER}]"));
        lab.create_service("bystander", &annotated(""));
        until("the bystander is routed", || next_hops(BYSTANDER).len() == 2);
        lab.take_requests();

        let mut accepted = Vec::new();
        for number in 0..POOLS {
            let name = format!("p{number}");
            let spec = pool_spec(random, number);
            if lab.api.call(Kind::Pool.named(&name).create(json!({"spec": spec}))).is_ok() {
                lab.create_service(&name, &service_changes(random, &name));
                accepted.push(name);
            }
        }
        assert!(accepted.len() > POOLS / 2, "{accepted:?}");
        let mut served = 0;
        for name in &accepted {
            let said = found(&format!("pool {name} is judged"), || {
                Some(condition(&lab.api.get(Kind::Pool, name), "Ready"))
                    .filter(|said| !said.is_empty())
            });
            // Only communities that cannot be used stop a whole pool.
            if said.contains("communit") {
                lab.await_refusal(name, &[]);
            } else {
                lab.await_condition(Kind::Service, name, "holdfast.dev/Ready", &["True"]);
                served += 1;
            }
        }
        assert!(served > POOLS / 3 && served < accepted.len(), "{served} are served");

        let is_work = |request: &Request| request.writes() && request.resource != "leases";
        let mut requests = Vec::new();
        until("nothing more is written", || {
            std::thread::sleep(seconds(4));
            let new = lab.take_requests();
            let is_quiet = !new.iter().any(is_work);
            requests.extend(new);
            is_quiet
        });
        assert_eq!(
            requests
                .iter()
                .find(|request| [400, 422].contains(&request.code))
                .map(|request| format!("{request:?}")),
            None
        );
        for node in &lab.nodes {
            let log = lab.run.log(node, AGENT);
            assert_eq!(
                log.matches("the BGP session is up").count(),
                1,
                "{}",
                birdc(ROUTER, "show protocols")
            );
            assert!(!log.contains("undoing a write") && !log.contains("do not fit"));
        }
        assert!(
            lab.operators()
                .iter()
                .all(|node| !lab.run.log(node, OPERATOR).contains("undoing a write"))
        );
        assert_eq!(next_hops(BYSTANDER).len(), 2);
    });
}
