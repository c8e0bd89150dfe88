//! Egress addresses, with a stand-in for Cilium that applies real source NAT.

use std::sync::{Arc, Mutex};

use holdfast_cluster::{change::Change, view::Plain, watch::Scope};
use holdfast_e2e::cilium::{self, Cilium};
use holdfast_e2e::pods;

use crate::prelude::*;

const EGRESS: [&str; 2] = ["192.0.2.51", "2001:db8::51"];
const ENTRIES: &str = r#"egress: [{name: four, address: 192.0.2.51}, {name: six, address: "2001:db8::51"}]"#;

/// Waits until a server beyond the router sees n3's pod at the addresses.
#[track_caller]
fn seen_outside(addresses: &[&str]) {
    for address in addresses {
        let far = net::BEYOND.ips(FAR)[usize::from(address.contains(':'))].to_string();
        let seen = || traffic::ask(&pods::host("n3"), &far, 443).map(|answer| answer.client);
        until(&format!("the far host sees {address}"), || seen().as_deref() == Some(address));
    }
}

#[test]
fn the_outside_sees_the_egress_address_before_and_after_the_gateway_dies() {
    scenario(|| {
        let lab = Lab::start();
        pods::serve(FAR, FAR, traffic::at("::", 443));
        lab.apply_pool("out", &format!("{ENTRIES}, failover: {{timeout: 1s}}"));
        // The dead node's name must sort first, and Cilium is installed after us.
        for address in EGRESS {
            lab.settled(&[address]);
            lab.move_to(&[address], "n1");
        }
        assert_eq!(EGRESS.map(|address| net::device_of("n1", address).unwrap()), ["eth0", "lo"]);
        let cilium = Cilium::install(&lab);
        for (name, address) in ["four", "six"].into_iter().zip(EGRESS) {
            lab.api.apply(&cilium::policy(name, &label_of(address), "true", address));
            lab.await_condition(Kind::Assignment, &name_of(address), "PoliciesMatch", &["True"]);
            assert_eq!(lab.api.assignment(address)["status"]["policies"], json!([name]));
        }
        seen_outside(&EGRESS);

        // Versions of all kinds come from one counter in etcd, so they give the order of the writes.
        let history = Arc::new(Mutex::new(Vec::new()));
        for kind in [Kind::Node, Kind::CiliumNode] {
            let history = history.clone();
            lab.api.follow(lab.api.cluster.watch::<Plain>(kind, Scope::default()), move |change| {
                if let Change::Applied(Plain { metadata }) = change {
                    let (version, labelled) = (
                        metadata.resource_version.parse::<u64>().unwrap(),
                        metadata.labels.contains_key(&label_of(EGRESS[0])),
                    );
                    assert!(!labelled || net::has(&metadata.name, EGRESS[0]));
                    history.lock().unwrap().push((version, kind, metadata.name == "n1", labelled));
                }
            });
        }
        seen_outside(&EGRESS);
        cilium.stop("n1");
        lab.crash("n1");
        let heirs = EGRESS.map(|address| lab.moved(&[address], &["n1"]));
        seen_outside(&EGRESS);
        let first = |wanted| history.lock().unwrap().iter().find(|step| (step.1, step.2, step.3) == wanted).unwrap().0;
        assert!(
            first((Kind::Node, true, false)).max(first((Kind::CiliumNode, true, false)))
                < first((Kind::Node, false, true))
        );

        net::ip(&heirs[0], &format!("addr del {}/32 dev eth0", EGRESS[0]));
        until("Cilium is prompted", || {
            lab.api.get(Kind::CiliumNode, &heirs[0])["metadata"]["annotations"]["holdfast.dev/restored"].is_string()
        });
        seen_outside(&EGRESS);
    });
}

#[test]
fn an_entry_has_its_own_selector_and_a_wrong_policy_is_told_the_right_one() {
    scenario(|| {
        let lab = without_proxy();
        cilium::define(&lab.api);
        let selector = |node| format!("nodeSelector: {{matchLabels: {{kubernetes.io/hostname: {node}}}}}");
        lab.apply_pool(
            "out",
            &format!(
                "{}, egress: [{{name: a, address: 192.0.2.51, {}}}, {{name: b, address: 192.0.2.52}}]",
                selector("n2"),
                selector("n3")
            ),
        );
        assert_eq!([lab.settled(&["192.0.2.51"]), lab.settled(&["192.0.2.52"])], ["n3", "n2"]);
        lab.api.apply(&cilium::policy("pinned", "kubernetes.io/hostname", "n1", EGRESS[0]));
        let cure = r#"{matchLabels: {has-ip.holdfast.dev/192.0.2.51: "true"}}"#;
        lab.await_condition(Kind::Assignment, EGRESS[0], "PoliciesMatch", &["False WrongSelector", "pinned", cure]);
    });
}

#[test]
fn a_policy_written_for_kube_vip_works_and_stale_copies_of_its_label_go() {
    scenario(|| {
        let lab = Setup { control_plane: true, proxy: None, ..Setup::default() }.start();
        let vip = API_VIPS[0];
        pods::create("n3");
        pods::serve(FAR, FAR, traffic::at("::", 443));
        lab.api.kubectl(&format!("label node n1 n2 n3 kube-vip.io/has-ip={vip}"));
        let _cilium = Cilium::install(&lab);
        lab.api.apply(&cilium::policy("old", "kube-vip.io/has-ip", vip, vip));
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{vip}]}}"));
        lab.settled(&[vip]);
        for node in ["n3", "n2"] {
            lab.move_to(&[vip], node);
            until("only the holder has the label", || {
                lab.api.kubectl("get nodes -l kube-vip.io/has-ip -o name") == format!("node/{node}\n")
            });
            seen_outside(&[vip]);
        }
        lab.await_condition(Kind::Assignment, vip, "PoliciesMatch", &["True"]);
    });
}
