//! What the programs' ServiceAccounts may do, on a real API server.

use holdfast_e2e::lab::routers::{Make, Router};

use crate::prelude::*;

/// kubectl reads an object before it patches it, which an agent may not do.
fn patch(token: &str, path: &str, change: &Value) -> String {
    let server = MANAGEMENT.ips(API_HOST)[0];
    let work = holdfast_e2e::lab::sandbox::WORK;
    let curl = format!(
        "curl --silent --cacert {work}/ca.crt --oauth2-bearer {token} -H 'content-type: application/merge-patch+json'"
    );
    net::shell(
        SWITCH,
        &format!(
            "{curl} -X PATCH --data '{change}' 'https://{server}:{API_PORT}{path}?dryRun=All'"
        ),
    )
}

#[test]
fn an_agent_can_write_only_what_is_its_own() {
    scenario(|| {
        let lab = without_proxy();
        lab.serve_web("");
        lab.apply_pool(
            "pinned",
            "egress: [{name: out, address: 192.0.2.51}], nodeSelector: {matchLabels: {kubernetes.io/hostname: n2}}",
        );
        lab.settled(&["192.0.2.51"]);
        let bound = lab.token(AGENT, "n1");
        let ours = json!({"metadata": {"labels": {"has-ip.holdfast.dev/192.0.2.9": "true"}}});
        let own = "/api/v1/nodes/n1";
        let group = "/apis/holdfast.dev/v1alpha1";
        let status = |address| format!("{group}/vipassignments/{address}/status");
        let lease =
            |name| format!("/apis/coordination.k8s.io/v1/namespaces/holdfast-system/leases/{name}");
        for (path, change, answer) in [
            (own, ours.clone(), "has-ip.holdfast.dev/192.0.2.9"),
            ("/api/v1/nodes/n2", ours.clone(), "only its own Node"),
            (own, json!({"metadata": {"labels": {"role": "x"}}}), "only Holdfast's labels"),
            (
                own,
                json!({"metadata": {"labels": {"kubernetes.io/hostname": null}}}),
                "only Holdfast's labels",
            ),
            (
                own,
                json!({"metadata": {"annotations": {"holdfast.dev/drain": "true"}}}),
                "only its own annotations",
            ),
            (
                own,
                json!({"metadata": {"annotations": {"holdfast.dev/fence": "1"}}}),
                "only its own annotations",
            ),
            (own, json!({"spec": {"unschedulable": true}}), "spec, owners or finalizers"),
            (
                own,
                json!({"metadata": {"finalizers": ["example.org/x"]}}),
                "spec, owners or finalizers",
            ),
            (
                &status("192.0.2.51"),
                json!({"status": {"holder": "n1"}}),
                "assignments that name its node",
            ),
            (
                &status(V4),
                json!({"status": {"standIn": {"node": "n3", "generation": 1, "witnessed": true}}}),
                "for another node",
            ),
            (&status(V4), json!({"status": {"announcedBy": {"n2": "tor"}}}), "for another node"),
            (&status(V4), json!({"status": {"releasedBy": ["n2"]}}), "for another node"),
            (
                &format!("{group}/vipassignments/{V4}"),
                json!({"spec": {"successor": "n1"}}),
                "cannot patch",
            ),
            (&format!("{group}/vipnodes/n2"), json!({"spec": {"links": []}}), "its own VipNode"),
            (&lease("node.n2"), json!({"spec": {"holderIdentity": "n1"}}), "only its own Lease"),
            (
                &lease("holdfast-operator"),
                json!({"spec": {"holderIdentity": "n1"}}),
                "only its own Lease",
            ),
        ] {
            let said = patch(&bound, path, &change);
            assert!(said.contains(answer), "{path} {change}: {said}");
        }
        let standby = lab.token(AGENT, &lab.standbys(V4)[0]);
        let holder = lab.token(AGENT, &lab.settled(&[V4]));
        for news in [
            json!({"lease": {"replacement": "192.0.2.9"}}),
            json!({"upnp": {"outsideAddress": "192.0.2.9"}}),
        ] {
            let change = json!({"status": news});
            assert!(patch(&standby, &status(V4), &change).contains("only the planned holder"));
            assert!(patch(&holder, &status(V4), &change).contains("192.0.2.9"));
        }
        let unbound = lab.api.kubectl("create token holdfast-agent -n holdfast-system");
        assert!(patch(unbound.trim(), own, &ours).contains("needs the token of a pod"));

        for account in ["agent", "operator"] {
            let account = format!("--as=system:serviceaccount:holdfast-system:holdfast-{account}");
            assert_eq!(
                lab.api
                    .try_kubectl(&format!("auth can-i list secrets -n default {account}"), "")
                    .out,
                "no\n"
            );
        }
        assert!(
            !lab.api
                .kubectl(
                    "get clusterrole,role holdfast-agent holdfast-operator -n holdfast-system -o jsonpath={..rules}"
                )
                .contains('*')
        );
    });
}

#[test]
fn in_a_shared_namespace_agents_read_only_the_secrets_with_bgp_passwords() {
    scenario(|| {
        let lab = Setup { namespace: Some("network"), nodes: 1, ..Setup::bare() }.start();
        let router = Router { password: Some("sesame"), ..Router::of(Make::Bird) };
        router.start(&lab.run, &lab.nodes);
        lab.api.kubectl("create secret generic -n network tor --from-literal password=sesame");
        lab.api.apply_yaml(&router.peer("tor", "passwordSecret: tor"));
        lab.await_condition(Kind::Peer, "tor", "Ready", &["False", "agent.passwordSecrets"]);

        let values = "--set agent.passwordSecrets={tor} --show-only templates/rbac.yaml";
        let rules = lab.api.shell(&format!(
            "helm template holdfast config/chart -n network --kube-version 1.34.0 '{}'",
            values.replace(' ', "' '")
        ));
        lab.api.try_kubectl("apply -f -", &rules);
        lab.await_condition(Kind::Peer, "tor", "Ready", &["True"]);
        for (secrets, answer) in
            [("secret/tor", "yes\n"), ("secret/db", "no\n"), ("secrets", "no\n")]
        {
            let account = "--as=system:serviceaccount:network:holdfast-agent";
            let question = format!("auth can-i list {secrets} -n network {account}");
            assert_eq!(lab.api.try_kubectl(&question, "").out, answer, "{secrets}");
        }
    });
}
