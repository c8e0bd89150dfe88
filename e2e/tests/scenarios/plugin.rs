//! `kubectl holdfast`, run through kubectl.

use holdfast_e2e::lab::sandbox::WORK;
use holdfast_e2e::lab::{cilium, tools};

use crate::prelude::*;

#[track_caller]
fn says(lab: &Lab, arguments: &str, code: i32, parts: &[&str]) {
    let said = lab.holdfast(arguments);
    assert!(said.0 == code && parts.iter().all(|part| said.1.contains(part)), "{said:?}");
}

#[test]
fn status_and_explain_show_where_an_address_is_and_why() {
    scenario(|| {
        let lab = without_proxy();
        lab.api.kubectl("annotate node n3 holdfast.dev/drain=true");
        assert_eq!(lab.serve_web(""), "n1");
        until("the pool has counted", || lab.holdfast("status").1.contains("lan 2 286 Usable"));
        says(&lab, "status", 0, &["192.0.2.64 lan Service default/web n1 n2 Serving"]);
        let status: Value =
            serde_json::from_str(&lab.api.kubectl("holdfast status -o json")).unwrap();
        assert_eq!(
            [&status["addresses"][1]["address"], &status["addresses"][1]["holder"]],
            [V6, "n1"]
        );

        for subject in ["web", "svc/web", "default/web", V6, &name_of(V6)] {
            says(
                &lab,
                &format!("explain {subject}"),
                0,
                &[
                    "n1 holder yes",
                    "n2 standby 1 yes",
                    "n3 <none> no: drained",
                    "is given to default/web",
                ],
            );
        }
        lab.create_service("picky", &annotated("holdfast.dev/pool: none"));
        lab.await_refusal("picky", &["NoPool"]);
        says(&lab, "explain picky", 3, &["no pool named"]);
        says(&lab, "explain web -n other", 1, &["other/web is neither"]);
        says(&lab, "status --context absent", 1, &["absent"]);
        says(&lab, "explain", 2, &["Usage"]);
        says(&lab, "completion bash", 0, &["undrain"]);
        std::os::unix::fs::symlink(
            tools::find("kubectl-holdfast"),
            format!("{WORK}/kubectl_complete-holdfast"),
        )
        .unwrap();
        for (typed, offered) in [
            ("un", "undrain uninstall :4"),
            ("drain n1 --ti", "--timeout :4"),
            ("status -o j", "json :4"),
            ("import -f ''", ":0"),
        ] {
            let said = tools::run(
                &mut lab
                    .api
                    .command(&format!("PATH={WORK}:$PATH kubectl __complete holdfast {typed}")),
            );
            assert_eq!(said.split_whitespace().collect::<Vec<_>>().join(" "), offered);
        }

        lab.run.launch(SWITCH, "watch", lab.api.command("exec kubectl holdfast status --watch"));
        until("it shows the start", || lab.run.log(SWITCH, "watch").contains(V4));
        lab.move_to(&BOTH, "n2");
        until("it shows the move", || {
            lab.run
                .log(SWITCH, "watch")
                .contains("Z   address 192.0.2.64: default/web on n2: Serving")
        });
    });
}

#[test]
fn move_and_drain_wait_for_the_result() {
    scenario(|| {
        let lab = Lab::start();
        assert_eq!(lab.serve_web(""), "n1");
        let traffic = Traffic::to(&BOTH);
        says(&lab, &format!("move {V4} n3"), 0, &["192.0.2.64 is on n3", "2 of 2"]);
        assert!(lab.only("n3", &BOTH));
        says(&lab, "drain n1", 0, &["0 of 0"]);
        says(&lab, &format!("move {V4} n1"), 1, &["cannot move to n1: drained"]);
        says(&lab, &format!("move {V4} n9"), 1, &["no Node named n9"]);
        says(&lab, "drain n3", 0, &["2001:db8::100 is on n2"]);
        says(&lab, "drain n2 --timeout 2s", 3, &["192.0.2.64 of default/web stays", "n1: drained"]);
        says(&lab, "undrain n1", 0, &["n1 can have addresses again"]);
        assert_eq!(lab.moved(&BOTH, &["n2"]), "n1");
        traffic.assert_unbroken(&["n1", "n3", "n2", "n1"]);
    });
}

#[test]
fn commands_are_written_as_in_kubectl_and_a_drained_node_is_a_last_resort() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("egress: [{name: out, address: 192.0.2.51, podSelector: {matchLabels: {run: x}}, nodeSelector: {matchLabels: {edge: none}}}]");
        lab.api.kubectl("create namespace shop");
        lab.set_endpoints("shop/db", &["n2"], &[]);
        lab.api.must(service(
            "shop/db",
            &format!("spec: {{{ONLY_V4}, externalTrafficPolicy: Local}}"),
        ));
        let db = lab.addresses_of("shop/db").remove(0);
        assert_eq!(lab.settled(&[&db]), "n2");
        lab.await_holdfast(
            "status -n shop -o wide",
            0,
            &["LINK MOVED MESSAGE", "shop/db n2 <none> Serving eth0"],
        );
        assert!(!lab.holdfast("status -n shop").1.contains("default/web"));
        says(&lab, "status -n shop -A", 3, &["default/web"]);
        says(&lab, "explain pool/lan", 3, &["every entry can be used", "shop/db"]);
        says(&lab, "explain service db -n shop", 0, &["Service shop/db"]);
        says(&lab, "move shop/db n1", 1, &["no usable endpoint"]);
        says(&lab, "move service/web node/n2 --timeout 1m30s", 0, &["2 of 2"]);
        says(&lab, "drain n2 --dry-run=client", 3, &["2 of 3 addresses would move"]);
        assert!(!lab.api.kubectl("get node n2 -o json").contains("holdfast.dev/drain"));
        says(
            &lab,
            "drain --wait-for-connections 5m n2",
            3,
            &["of shop/db stays", "no more connections", "2 of 3"],
        );

        says(&lab, "drain --wait-for-connections n3", 0, &[]);
        lab.set_endpoints("shop/db", &["n3"], &[]);
        assert_eq!(lab.moved(&[&db], &["n2"]), "n3");
        for command in ["doctor", "status", "explain node n3"] {
            assert!(lab.holdfast(command).1.contains("kubectl holdfast undrain n3"), "{command}");
        }

        lab.api.kubectl("create serviceaccount default -n shop");
        lab.api.kubectl("run x -n shop --image=none");
        lab.api.kubectl("create role pods -n shop --verb=get --resource=pods");
        lab.api.kubectl("create rolebinding pods -n shop --role=pods --user=ann");
        lab.await_holdfast("explain pod/x -n shop --as ann", 1, &["`viewers`"]);
        lab.api.kubectl("create clusterrolebinding ann --clusterrole=holdfast-view --user=ann");
        lab.await_holdfast(
            "explain pod/x -n shop --as ann",
            3,
            &["Traffic of pod shop/x is dropped"],
        );
    });
}

#[test]
fn the_doctor_compares_the_longest_silence_with_the_timeout() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("failover: {timeout: 10s}");
        until("a standby has heard the holder again after a silence", || {
            net::drop_frames(&holder, &[LAN]);
            std::thread::sleep(millis(500));
            net::pass_frames(&holder);
            std::thread::sleep(millis(500));
            let said = lab.holdfast("doctor").1;
            said.contains(&format!(
                "did not hear {holder}. Pool lan has the timeout 10s. That is enough."
            ))
        });
        lab.edit(Kind::Pool, "lan", "spec: {failover: {timeout: 250ms}}");
        until("it advises a longer one", || {
            lab.holdfast("doctor").1.contains("set failover.timeout to")
        });
    });
}

#[test]
fn the_doctor_finds_each_known_trap() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        says(&lab, "doctor", 0, &["No problem found"]);

        let ip = json!({"status": {"addresses": [{"type": "InternalIP", "address": V6}]}});
        lab.api.kubectl(&format!("patch node n3 --subresource=status --type=merge -p '{ip}'"));
        lab.api.kubectl(
            "create configmap kube-proxy -n kube-system --from-literal='config.conf=mode: ipvs'",
        );
        lab.api.kubectl("run speaker --image=quay.io/metallb/speaker");
        lab.apply_pool("astray", "addresses: [198.18.7.0/28], interface: eth9");
        lab.apply_pool(
            "pinned",
            "egress: [{name: out, address: 192.0.2.51}], nodeSelector: {matchLabels: {kubernetes.io/hostname: n2}}",
        );
        net::nft(
            &holder,
            "table inet wall { chain in { type filter hook input priority 0; icmp type echo-request drop; icmpv6 type echo-request drop; }; }",
        );
        cilium::stand_in::define(&lab.api);
        let pinned = json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n2"}}, "egressIP": "192.0.2.51"});
        lab.api.apply(&cilium::policy("out", &cilium::OUTSIDE[..1], pinned));
        for (reason, cure) in [
            ("VipIsNodeIp", "--node-ip"),
            ("IpvsWithoutStrictArp", "strictARP: true"),
            ("OtherController", "loadBalancerClass"),
            ("NoLink", "use one of eth0"),
            ("EchoBlocked", "allow ICMP echo"),
            ("NoStandby", "explain"),
            ("WrongSelector", "has-ip.holdfast.dev/192.0.2.51"),
        ] {
            until(&format!("it finds {reason}"), || {
                let outcome = lab.api.try_kubectl("holdfast doctor -o json", "");
                let findings =
                    items(&serde_json::from_str::<Value>(&outcome.out).unwrap()["findings"]);
                outcome.code == Some(3)
                    && findings.iter().any(|found| {
                        found["reason"] == reason && text(&found["message"]).contains(cure)
                    })
            });
        }
    });
}

/// The kubeadm cluster shows the same with real pods.
#[test]
fn uninstall_asks_first_and_leaves_nothing_in_a_kernel_or_on_an_object() {
    scenario(|| {
        let lab = without_proxy();
        let kernels = || {
            lab.nodes
                .iter()
                .map(|node| {
                    net::shell(node, "ip -br addr; ip rule; ip -6 rule; ip route show table all; nft list ruleset")
                })
                .collect::<Vec<_>>()
        };
        let before = kernels();
        let holder =
            lab.serve_web("gateways: [192.0.2.254], egress: [{name: out, address: 192.0.2.51}]");
        lab.move_to(&BOTH, &lab.other_than(&[&holder]));
        says(&lab, "uninstall", 1, &["release 3 addresses", "Go ahead?", "nothing was changed"]);
        says(&lab, "uninstall --dry-run", 0, &["1 Services"]);
        assert_ne!(kernels(), before);

        // With no kubelet, the operators' pods end by hand.
        for node in lab.operators().iter() {
            lab.run.stop(node, OPERATOR);
        }
        assert_eq!(lab.api.try_kubectl("holdfast uninstall", "y\n").code, Some(0));
        assert_eq!(kernels(), before);
        let left = lab.api.kubectl("get nodes,services -o json");
        assert_eq!(left.matches("holdfast.dev").count(), 1);
        assert!(
            left.contains(&format!(r#""holdfast.dev/last-addresses": "default/web={V4},{V6}""#)),
            "{left}"
        );
        assert!(lab.api.published("web").is_empty());
    });
}
