//! Every object that the API server accepts can be read, whoever has written it.

use holdfast_cluster::call::{Call, Verb};
use holdfast_cluster::read::read;
use holdfast_cluster::view::{EndpointSlice, Node, Service};
use holdfast_crds::{BgpPeer, VipAssignment, VipNode, VipPool};
use serde::de::DeserializeOwned;

use crate::prelude::*;

const ACCEPTED_PER_KIND: usize = 40;
/// The addresses among them are outside the pool of `web`.
const TEXTS: [&str; 24] = [
    "",
    " ",
    "x",
    "é😀",
    "n1",
    "n2",
    "eth0",
    "Ready",
    "True",
    "Exists",
    "In",
    "IPv4",
    "BGP",
    "Layer2",
    "default/web",
    "198.18.9.1",
    "198.18.9.0/24",
    "2001:db8:9::1",
    "::",
    "198.18.9.1:6443",
    "02:00:00:00:00:09",
    "1s",
    "999999m",
    "64512:1",
];
const NUMBERS: [i64; 10] =
    [0, 1, 2, 80, -1, 65_536, 3_000_000_000, 4_294_967_296, i64::MAX, i64::MIN];

/// A value with the schema's shape. Where the schema has rules of its own, the value mostly keeps
/// them.
fn arbitrary(schema: &Value, random: &mut fastrand::Rng) -> Value {
    let fits = |text: &&&str| match schema["pattern"].as_str() {
        Some(pattern) if pattern.contains("ms|s|m") => {
            text.starts_with(['1', '9']) && text.ends_with(['s', 'm'])
        }
        Some(pattern) if pattern.contains("a-f") => text.starts_with("02:"),
        Some(_) => **text == "x",
        None => {
            !schema["x-kubernetes-validations"].is_array()
                || text.parse::<std::net::IpAddr>().is_ok()
        }
    };
    let in_range = |number: &&i64| {
        schema["minimum"].as_f64().is_none_or(|least| **number as f64 >= least)
            && schema["maximum"].as_f64().is_none_or(|most| **number as f64 <= most)
    };
    match schema["type"].as_str().unwrap_or_default() {
        _ if schema["enum"].is_array() => random.choice(items(&schema["enum"])).unwrap(),
        "string" => json!(random.choice(Vec::from_iter(TEXTS.iter().filter(fits)))),
        "integer" => json!(random.choice(Vec::from_iter(NUMBERS.iter().filter(in_range)))),
        "boolean" => random.bool().into(),
        "array" => (0..random.usize(1..3)).map(|_| arbitrary(&schema["items"], random)).collect(),
        _ => {
            let mut object = json!({});
            for (name, field) in schema["properties"].as_object().into_iter().flatten() {
                if items(&schema["required"]).contains(&name.as_str().into()) || random.u8(..3) == 0
                {
                    object[name] = arbitrary(field, random);
                }
            }
            if schema["additionalProperties"].is_object() {
                object[TEXTS[random.usize(..TEXTS.len())]] =
                    arbitrary(&schema["additionalProperties"], random);
            }
            object
        }
    }
}

/// Stores arbitrary objects of one of Holdfast's kinds, each with an arbitrary status.
fn store_arbitrary<T: DeserializeOwned>(lab: &Lab, kind: Kind, random: &mut fastrand::Rng) {
    let definition = holdfast_crds::definitions()
        .into_iter()
        .find(|found| found.spec.names.kind == kind.names().1);
    let schema =
        json!(definition.unwrap().spec.versions[0].schema)["openAPIV3Schema"]["properties"].take();
    let mut accepted = 0;
    for number in 0..1000 {
        let mut spec = arbitrary(&schema["spec"], random);
        let name = if kind == Kind::Assignment {
            format!("198.18.{}.{}", 10 + number / 250, number % 250)
        } else {
            format!("x{number}")
        };
        if kind == Kind::Assignment && number % 8 != 0 {
            spec["address"] = name.as_str().into();
        }
        let Ok(created) = lab.api.call(kind.named(&name).create(json!({"spec": spec}))) else {
            continue;
        };
        let status = lab
            .api
            .call(kind.named(&name).patch_status_at("", arbitrary(&schema["status"], random)));
        for object in [Ok(created), status].into_iter().flatten() {
            assert!(read::<T>(object.clone()).is_ok(), "{object}");
        }
        accepted += 1;
        if accepted == ACCEPTED_PER_KIND {
            return;
        }
    }
    panic!("the API server has accepted only {accepted} of kind {kind:?}");
}

/// Changes one field after another of Kubernetes' own kinds, as another controller could.
fn vary<T: DeserializeOwned>(lab: &Lab, call: &Call, fields: &[(&str, &[Value])]) {
    let Verb::Create(object) = &call.verb else { return };
    lab.api.must(call.clone());
    for (pointer, values) in fields {
        for value in *values {
            let mut changed = object.clone();
            *changed.pointer_mut(pointer).unwrap() = value.clone();
            let verb = if pointer.starts_with("/status") {
                Verb::PatchStatus(changed)
            } else {
                Verb::Patch(changed)
            };
            if let Ok(stored) = lab.api.call(Call { target: call.target.clone(), verb }) {
                assert!(read::<T>(stored.clone()).is_ok(), "{stored}");
            }
        }
    }
}

#[test]
fn whatever_the_api_server_accepts_is_read_and_stops_nothing() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        // The released definition has no upper limit.
        let limit =
            "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/priority/maximum";
        lab.api.kubectl(&format!(
            "patch crd vippools.holdfast.dev --type=json -p '{}'",
            json!([{"op": "remove", "path": limit}])
        ));
        let huge = pool("huge", "addresses: [192.0.2.128/28], priority: 3000000000");
        until("the API server takes it", || {
            lab.api.try_kubectl("apply -f -", &huge).code == Some(0)
        });
        lab.await_holdfast("status", 0, &["huge 0 16 Usable"]);

        lab.create_service(
            "long",
            &annotated(&format!("holdfast.dev/pool: {}", "x".repeat(200_000))),
        );
        lab.await_refusal("long", &["NoPool", "[...]", "correct the Service's annotation"]);
        let said = condition(&lab.api.get(Kind::Service, "long"), "holdfast.dev/Ready")
            + &lab.api.events("long");
        assert!(said.len() < 5000 && lab.run.log(&lab.leader(), OPERATOR).len() < 20_000);

        let mut random = fastrand::Rng::with_seed(1);
        store_arbitrary::<VipPool>(&lab, Kind::Pool, &mut random);
        store_arbitrary::<VipAssignment>(&lab, Kind::Assignment, &mut random);
        store_arbitrary::<VipNode>(&lab, Kind::Report, &mut random);
        store_arbitrary::<BgpPeer>(&lab, Kind::Peer, &mut random);

        let texts = &[TEXTS.map(Value::from).as_slice(), &[Value::Null]].concat();
        let numbers = &[NUMBERS.map(Value::from).as_slice(), &[Value::Null]].concat();
        let status = json!({"addresses": [{"type": "InternalIP", "address": "x"}], "conditions": [{"type": "Other", "status": "x"}]});
        let fields = [
            "/status/addresses/0/type",
            "/status/addresses/0/address",
            "/status/conditions/0/status",
        ];
        vary::<Node>(
            &lab,
            &Kind::Node.named("odd").create(json!({"status": status})),
            &fields.map(|field| (field, &texts[..])),
        );

        let endpoints = json!([{"addresses": ["10.244.0.2"], "nodeName": "n1"}]);
        let slice = json!({"metadata": {"labels": {"kubernetes.io/service-name": "odd"}}, "addressType": "IPv4", "ports": [{"port": 1}], "endpoints": endpoints});
        let fields = [
            ("/ports/0/port", &numbers[..]),
            ("/endpoints/0/nodeName", texts),
            ("/endpoints", &[Value::Null]),
        ];
        vary::<EndpointSlice>(
            &lab,
            &Kind::EndpointSlice.named("odd").within("default").create(slice),
            &fields,
        );

        let theirs = json!({"type": "Other", "status": "Unknown", "reason": "X", "message": "", "observedGeneration": 1, "lastTransitionTime": "2020-01-01T00:00:00Z"});
        let status = json!({"conditions": [theirs], "loadBalancer": {"ingress": [{"ip": null, "hostname": "x"}]}});
        let odd = json!({"spec": {"type": "LoadBalancer", "loadBalancerIP": "x", "ports": [{"port": 80}]}, "status": status});
        let fields = [
            ("/status/conditions/0/observedGeneration", &numbers[..]),
            ("/status/conditions/0/lastTransitionTime", texts),
            ("/status/conditions/0/message", texts),
            ("/status/loadBalancer/ingress/0/ip", texts),
            ("/spec/loadBalancerIP", texts),
        ];
        vary::<Service>(&lab, &Kind::Service.named("odd").within("default").create(odd), &fields);

        lab.create_service("new", &annotated("holdfast.dev/pool: lan"));
        assert_eq!(lab.addresses_of("new"), ["192.0.2.65"]);
        assert_eq!(lab.settled(&BOTH), holder);
        for command in ["status", "doctor", "explain web", "explain node/n1"] {
            let said = lab.holdfast(command);
            assert!(
                [0, 3].contains(&said.0) && !said.1.contains("cannot be read"),
                "{command}: {said:?}"
            );
        }
    });
}
