//! What a Service can ask for, and what it cannot have.

use crate::prelude::*;

#[test]
fn pools_choose_their_users() {
    scenario(|| {
        let lab = without_proxy();
        lab.api.kubectl("create namespace team");
        let team = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: team}}";
        lab.api.apply(
            &[
                pool("a-last", "addresses: [198.18.0.255-198.18.1.5], interface: eth0, skipZeroAnd255: true"),
                pool("first", "addresses: [192.0.2.100], priority: 10"),
                pool("team", &format!("addresses: [192.0.2.110-192.0.2.119], priority: 1, order: Descending, {team}")),
                pool("gold", "addresses: [192.0.2.120/30], priority: 0, serviceSelector: {matchLabels: {tier: gold}}"),
                pool("manual", "addresses: [192.0.2.130], priority: 0, autoAssign: false"),
            ]
            .concat(),
        );
        lab.api.kubectl("wait --for=condition=Ready vippool --all");
        for (name, changes, expected) in [
            ("one", annotated(""), "192.0.2.100"),
            ("two", annotated(""), "198.18.1.1"),
            ("team/own", annotated(""), "192.0.2.119"),
            (
                "gold",
                format!("metadata: {{labels: {{tier: gold}}}}, spec: {{{ONLY_V4}}}"),
                "192.0.2.120",
            ),
            ("manual", annotated("holdfast.dev/pool: manual"), "192.0.2.130"),
        ] {
            lab.create_service(name, &changes);
            assert_eq!(lab.addresses_of(name), [expected], "{name}");
        }
    });
}

#[test]
fn no_annotation_or_status_obtains_an_address_that_is_not_the_services_to_have() {
    scenario(|| {
        let lab = without_proxy();
        lab.serve_web(
            "egress: [{name: out, address: 192.0.2.70}], controlPlane: {addresses: [192.0.2.71]}",
        );
        lab.apply_pool(
            "private",
            "addresses: [192.0.2.200], serviceSelector: {matchLabels: {tier: gold}}",
        );
        for (number, (address, reason)) in [
            ("192.0.2.70", "AddressTaken"),
            ("192.0.2.71", "AddressTaken"),
            (V4, "AddressTaken"),
            ("192.0.2.200", "NotAdmitted"),
        ]
        .into_iter()
        .enumerate()
        {
            let name = format!("thief{number}");
            lab.create_service(
                &name,
                &annotated(&format!(
                    "holdfast.dev/addresses: {address}, holdfast.dev/sharing-key: any"
                )),
            );
            lab.await_refusal(&name, &[reason]);
            let forged = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
            lab.api.kubectl(&format!(
                "patch service {name} --subresource=status --type=merge -p '{forged}'"
            ));
            until("the forged status is cleared", || lab.api.published(&name).is_empty());
            assert!(!lab.api.assignment(address).to_string().contains("thief"));
        }
        assert_eq!(lab.api.published("web"), BOTH);
    });
}

#[test]
fn the_annotations_of_kube_vip_and_metallb_are_honoured() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::bare() }.start();
        lab.apply_pool("lan", POOL);
        lab.apply_pool("spare", "addresses: [192.0.2.200/30], autoAssign: false");
        lab.create_service("ignored", &annotated("kube-vip.io/ignore: 'true'"));
        let on_port = |port: u16, annotations: &str| {
            annotated(annotations)
                .replace(ONLY_V4, &format!("{ONLY_V4}, ports: [{{port: {port}}}]"))
        };
        for (name, changes, expected) in [
            ("a", on_port(1, "kube-vip.io/loadbalancerIPs: 192.0.2.80"), "192.0.2.80"),
            ("b", on_port(2, "kube-vip.io/loadbalancerIPs: 192.0.2.80"), "192.0.2.80"),
            (
                "c",
                annotated(
                    "metallb.io/loadBalancerIPs: 192.0.2.81, metallb.universe.tf/loadBalancerIPs: 192.0.2.82",
                ),
                "192.0.2.81",
            ),
            (
                "d",
                on_port(
                    1,
                    "metallb.universe.tf/address-pool: spare, metallb.universe.tf/allow-shared-ip: k",
                ),
                "192.0.2.200",
            ),
            (
                "e",
                on_port(2, "metallb.io/address-pool: spare, metallb.io/allow-shared-ip: k"),
                "192.0.2.200",
            ),
            ("f", annotated("kube-vip.io/serviceInterface: eth1"), V4),
        ] {
            lab.create_service(name, &changes);
            assert_eq!(lab.addresses_of(name), [expected], "{name}");
        }
        assert_eq!(lab.api.assignment(V4)["status"]["interface"], "eth1");
        assert!(lab.api.published("ignored").is_empty());
        for node in ["n2", "n3"] {
            lab.move_to(&["192.0.2.80"], node);
            until("vipHost names the holder", || {
                lab.api.get(Kind::Service, "a")["metadata"]["annotations"]["kube-vip.io/vipHost"]
                    == node
            });
        }
    });
}
