//! Each mistake gets a message, and doing what that says mends it.

use crate::prelude::*;

struct Case {
    reason: &'static str,
    /// The part of the message that gives the cure.
    advice: &'static str,
    mistake: fn(&Lab),
    cure: fn(&Lab),
}

const SMALL: &str = "addresses: [192.0.2.64]";

fn pool(lab: &Lab, more: &str) {
    lab.apply_pool("lan", &format!("addresses: [192.0.2.64/27], {more}"));
}

fn create(lab: &Lab, name: &str, annotations: &str) {
    lab.create_service(name, &annotated(annotations));
}

fn served(lab: &Lab, name: &str, annotations: &str) {
    create(lab, name, annotations);
    lab.addresses_of(name);
}

fn annotate(lab: &Lab, annotations: &str) {
    lab.api.kubectl(&format!("annotate --overwrite service web {annotations}"));
}

/// Each case begins with the pool `lan` and no Service.
fn try_all(cases: &[Case]) {
    let lab = without_proxy();
    lab.api.kubectl("create namespace other");
    for Case { reason, advice, mistake, cure } in cases {
        eprintln!("=== {reason}: {advice}");
        pool(&lab, "");
        mistake(&lab);
        lab.await_holdfast("doctor", 3, &[&format!("({reason})"), advice]);
        cure(&lab);
        lab.await_holdfast("doctor", 0, &[]);
        until("every Service is served", || {
            let services = lab
                .api
                .list(Kind::Service)
                .into_iter()
                .filter(|service| service["spec"]["type"] == "LoadBalancer");
            services
                .into_iter()
                .all(|service| condition(&service, "holdfast.dev/Ready").starts_with("True"))
        });
        lab.api.kubectl("delete service --all-namespaces --field-selector spec.type=LoadBalancer");
        lab.api.kubectl("delete vippools --all");
        until("nothing is left", || lab.api.list(Kind::Assignment).is_empty());
    }
}

#[test]
fn the_cure_for_each_mistake_in_a_service_works() {
    scenario(|| {
        try_all(&[
            Case {
                reason: "NoPool",
                advice: "create it, or correct",
                mistake: |lab| create(lab, "web", "holdfast.dev/pool: dmz"),
                cure: |lab| lab.apply_pool("dmz", "addresses: [192.0.2.128/28]"),
            },
            Case {
                reason: "OutsidePools",
                advice: "add it to a VipPool",
                mistake: |lab| create(lab, "web", "holdfast.dev/addresses: 192.0.2.130"),
                cure: |lab| lab.apply_pool("more", "addresses: [192.0.2.130]"),
            },
            Case {
                reason: "OutsidePools",
                advice: "remove the annotation holdfast.dev/last-addresses",
                mistake: |lab| {
                    create(lab, "web", "holdfast.dev/last-addresses: default/web=198.18.0.1")
                },
                cure: |lab| annotate(lab, "holdfast.dev/last-addresses-"),
            },
            Case {
                reason: "InvalidRequest",
                advice: "give one address per family",
                mistake: |lab| create(lab, "web", "holdfast.dev/addresses: 192.0.2.70/32"),
                cure: |lab| annotate(lab, "holdfast.dev/addresses=192.0.2.70"),
            },
            Case {
                reason: "NoPool",
                advice: "or remove the request",
                mistake: |lab| create(lab, "web", "kube-vip.io/loadbalancerIPs: 0.0.0.0"),
                cure: |lab| annotate(lab, "kube-vip.io/loadbalancerIPs-"),
            },
            Case {
                reason: "AddressTaken",
                advice: "give both the same holdfast.dev/sharing-key",
                mistake: |lab| {
                    lab.create_service(
                        "first",
                        &format!("spec: {{{ONLY_V4}, ports: [{{port: 81}}]}}"),
                    );
                    lab.addresses_of("first");
                    create(lab, "web", "holdfast.dev/addresses: 192.0.2.64");
                },
                cure: |lab| {
                    drop(
                        lab.api.kubectl("annotate service first web holdfast.dev/sharing-key=both"),
                    )
                },
            },
            Case {
                reason: "PortClash",
                advice: "change the port",
                mistake: |lab| {
                    served(lab, "first", "holdfast.dev/sharing-key: both");
                    create(lab, "web", "holdfast.dev/sharing-key: both");
                },
                cure: |lab| lab.edit(Kind::Service, "web", "spec: {ports: [{port: 81}]}"),
            },
            Case {
                reason: "UnknownAnnotation",
                advice: "use one of holdfast.dev/addresses",
                mistake: |lab| served(lab, "web", "holdfast.dev/address: 192.0.2.70"),
                cure: |lab| {
                    annotate(lab, "holdfast.dev/address- holdfast.dev/addresses=192.0.2.70");
                    until("it has that address", || lab.api.published("web") == ["192.0.2.70"]);
                },
            },
            Case {
                reason: "Unused",
                advice: "give it a selector",
                mistake: |lab| served(lab, "web", "kube-vip.io/egress: 'true'"),
                cure: |lab| lab.edit(Kind::Service, "web", "spec: {selector: {app: web}}"),
            },
            Case {
                reason: "NotShared",
                advice: "set shareAcrossNamespaces on the pool and ask for that Service's address",
                mistake: |lab| {
                    served(lab, "web", "holdfast.dev/sharing-key: both");
                    let metadata = "metadata: {annotations: {holdfast.dev/sharing-key: both}}";
                    lab.create_service(
                        "other/web",
                        &format!("{metadata}, spec: {{{ONLY_V4}, ports: [{{port: 81}}]}}"),
                    );
                },
                cure: |lab| {
                    pool(lab, "shareAcrossNamespaces: true");
                    annotate(lab, "--namespace other holdfast.dev/addresses=192.0.2.64");
                    until("they share it", || lab.api.published("other/web") == [V4]);
                },
            },
        ]);
    });
}

#[test]
fn the_cure_for_each_mistake_in_a_pool_or_on_a_node_works() {
    scenario(|| {
        try_all(&[
            Case {
                reason: "PoolExhausted",
                advice: "or delete a Service",
                mistake: |lab| {
                    lab.apply_pool("lan", SMALL);
                    served(lab, "first", "");
                    create(lab, "web", "");
                },
                cure: |lab| drop(lab.api.kubectl("delete service first")),
            },
            Case {
                reason: "InvalidEntry",
                advice: "(192.0.2.1 is a node's own address): list other addresses",
                mistake: |lab| {
                    lab.apply_pool("lan", "addresses: [192.0.2.1]");
                    create(lab, "web", "");
                },
                cure: |lab| lab.apply_pool("lan", SMALL),
            },
            Case {
                reason: "NotAdmitted",
                advice: "serviceSelector",
                mistake: |lab| {
                    pool(lab, "serviceSelector: {matchLabels: {edge: 'true'}}");
                    create(lab, "web", "");
                },
                cure: |lab| drop(lab.api.kubectl("label service web edge=true")),
            },
            Case {
                reason: "InvalidSelector",
                advice: "Exists or DoesNotExist without",
                mistake: |lab| {
                    pool(
                        lab,
                        "nodeSelector: {matchExpressions: [{key: kubernetes.io/hostname, operator: In}]}",
                    )
                },
                cure: |lab| {
                    pool(
                        lab,
                        "nodeSelector: {matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}",
                    )
                },
            },
            Case {
                reason: "Overlap",
                advice: "remove it from one of them",
                mistake: |lab| lab.apply_pool("more", "addresses: [192.0.2.70, 192.0.2.130]"),
                cure: |lab| lab.apply_pool("more", "addresses: [192.0.2.130]"),
            },
            Case {
                reason: "NotOnAnyLink",
                advice: "set interface",
                mistake: |lab| {
                    for node in &lab.nodes {
                        net::ip(node, "route del default");
                        until("the route is reported gone", || {
                            lab.api.get(Kind::Report, node)["spec"]["links"][0]["defaultRoutes"]
                                == json!(["IPv6"])
                        });
                    }
                    lab.apply_pool("lan", "addresses: [198.18.7.0/28]");
                    create(lab, "web", "");
                },
                cure: |lab| lab.apply_pool("lan", "addresses: [198.18.7.0/28], interface: eth0"),
            },
            Case {
                reason: "NoLink",
                advice: "no node has a link named eth9: use one of eth0",
                mistake: |lab| pool(lab, "interface: eth9"),
                cure: |lab| pool(lab, "interface: eth0"),
            },
            Case {
                reason: "NoPool",
                advice: "no pool lists 192.0.2.64 any more, and its Service keeps it: list it in a pool again, or ask",
                mistake: |lab| {
                    served(lab, "web", "");
                    lab.apply_pool("lan", "addresses: [192.0.2.128/28]");
                },
                cure: |lab| annotate(lab, "holdfast.dev/addresses=192.0.2.130"),
            },
            Case {
                reason: "NodesFull",
                advice: "raise the pool's maxPerNode",
                mistake: |lab| {
                    pool(lab, "maxPerNode: 1");
                    for name in ["a", "b", "c", "d"] {
                        create(lab, name, "");
                    }
                },
                cure: |lab| pool(lab, "maxPerNode: 2"),
            },
            Case {
                reason: "Drained",
                advice: "kubectl holdfast undrain n1",
                mistake: |lab| {
                    lab.api.kubectl("annotate nodes --all holdfast.dev/drain=true");
                    create(lab, "web", "");
                },
                cure: |lab| drop(lab.api.kubectl("annotate nodes --all holdfast.dev/drain-")),
            },
            Case {
                reason: "InvalidEntry",
                advice: "run `kubectl delete vipassignment 192.0.2.64`",
                mistake: |lab| {
                    let spec =
                        json!({"address": "192.0.2.200", "pool": "lan", "purpose": "Service"});
                    lab.api.must(Kind::Assignment.named(V4).create(json!({"spec": spec})));
                    served(lab, "other", "");
                    create(lab, "web", "holdfast.dev/addresses: 192.0.2.64");
                },
                cure: |lab| drop(lab.api.kubectl("delete vipassignment 192.0.2.64")),
            },
        ]);
    });
}
