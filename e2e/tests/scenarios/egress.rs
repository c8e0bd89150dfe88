//! Egress addresses, as far as no Cilium agent is needed. The scenarios with one are in
//! `cilium.rs`.

use holdfast_e2e::lab::cilium::{self, OUTSIDE};

use crate::prelude::*;

const EGRESS: &str = "192.0.2.51";

#[test]
fn an_entry_has_its_own_selector_and_a_wrong_policy_is_told_what_is_right() {
    scenario(|| {
        let lab = without_proxy();
        cilium::stand_in::define(&lab.api);
        let selector =
            |node| format!("nodeSelector: {{matchLabels: {{kubernetes.io/hostname: {node}}}}}");
        let entries = format!(
            "{{name: a, address: {EGRESS}, {}}}, {{name: b, address: 192.0.2.52}}",
            selector("n3")
        );
        lab.apply_pool("out", &format!("{}, egress: [{entries}]", selector("n2")));
        assert_eq!([lab.settled(&[EGRESS]), lab.settled(&["192.0.2.52"])], ["n3", "n2"]);

        let pinned = json!({"matchLabels": {"kubernetes.io/hostname": "n1"}});
        let following = json!({"matchLabels": {label_of(EGRESS): "true"}});
        let selector_cure = r#"{matchLabels: {has-ip.holdfast.dev/192.0.2.51: "true"}}"#;
        for (gateway, said) in [
            (
                json!({"nodeSelector": pinned, "egressIP": EGRESS}),
                ["False WrongSelector", "mine", selector_cure],
            ),
            (
                json!({"nodeSelector": following}),
                ["False WrongSource", "mine", "egressIP: 192.0.2.51"],
            ),
            (
                json!({"nodeSelector": following, "egressIP": EGRESS}),
                ["False CiliumNotRunning", "n3", "its pod"],
            ),
        ] {
            lab.api.apply_yaml(&cilium::policy("mine", &OUTSIDE[..1], gateway));
            lab.await_condition(Kind::Assignment, EGRESS, "PoliciesMatch", &said);
        }
    });
}

#[test]
fn an_address_whose_pool_is_deleted_is_kept_and_says_how_to_free_it() {
    scenario(|| {
        let lab = without_proxy();
        let entry = format!("egress: [{{name: a, address: {EGRESS}}}]");
        lab.apply_pool("out", &entry);
        let holder = lab.settled(&[EGRESS]);
        let cure = format!("delete vipassignment {EGRESS}");
        let delete_pool = || {
            lab.api.kubectl("delete vippool out");
            lab.await_condition(
                Kind::Assignment,
                EGRESS,
                "InPool",
                &["False NoPool", "pool out", &cure],
            );
        };

        delete_pool();
        assert_eq!(lab.settled(&[EGRESS]), holder);
        until("there is an Event", || lab.api.events(EGRESS).contains("NoPool"));
        let doctor = lab.api.try_kubectl("holdfast doctor", "");
        assert!(doctor.code == Some(3) && doctor.out.contains(&cure), "{doctor:?}");
        lab.apply_pool("out", &entry);
        until("doctor finds only that no policy uses it", || {
            let findings = lab.api.try_kubectl("holdfast doctor", "").out;
            findings.lines().count() == 1 && findings.contains("(Unused)")
        });

        delete_pool();
        lab.api.kubectl(&cure);
        until("the address and its label are gone", || {
            lab.holders(EGRESS).is_empty() && lab.api.labelled(EGRESS).is_empty()
        });
        assert!(lab.api.assignment(EGRESS).is_null());
    });
}

#[test]
fn no_address_becomes_the_source_on_a_link_that_has_none() {
    scenario(|| {
        let lab = Setup { nodes: 1, control_plane: true, ..Setup::bare() }.start();
        let egress = [EGRESS, "2001:db8::51"];
        let api = API_VIPS;
        let entries =
            format!("{{name: a, address: {}}}, {{name: b, address: \"{}\"}}", egress[0], egress[1]);
        lab.apply_pool(
            "all",
            &format!("{POOL}, egress: [{entries}], controlPlane: {{addresses: {api:?}}}"),
        );
        lab.create_service("web", "");
        for address in [BOTH, egress, api].concat() {
            lab.settled(&[address]);
            lab.move_to(&[address], "n1");
        }

        // Calico and Canal reach a pod like this.
        let pod = ["10.246.0.2", "fd00:246::2"];
        net::add_host("calico");
        net::ip("n1", "link add cali0 type veth peer name eth0 netns calico\nlink set cali0 up");
        net::ip("n1", "addr add fe80::1/64 dev cali0");
        net::ip(
            "calico",
            "link set eth0 up\nroute add default dev eth0\nroute add ::/0 via fe80::1 dev eth0",
        );
        net::ip(
            "calico",
            &format!("addr add {} dev eth0\naddr add {} dev eth0 nodad", pod[0], pod[1]),
        );
        let own = [LAN.ips("n1"), MANAGEMENT.ips("n1")].concat();
        for ip in pod {
            net::ip("n1", &format!("route add {ip} dev cali0"));
            holdfast_e2e::lab::pods::serve("calico", "calico", traffic::at(ip, 80));
            let source = found("the pod answers", || traffic::ask("n1", ip, 80)).client;
            assert!(own.contains(&source.parse().unwrap()), "n1 reaches its pod from {source}");
        }
    });
}
