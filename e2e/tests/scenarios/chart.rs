//! The chart, with both major releases of Helm. No controller runs here, so `make test-kubeadm` has
//! the rollouts.

use crate::prelude::*;

const VALUES: &str = r#"
image: {digest: "sha256:0000000000000000000000000000000000000000000000000000000000000000"}
commonLabels: {team: network}
pools: {lan: {addresses: [192.0.2.64/27]}}
bgpPeers: {tor: {address: 192.0.2.254, asn: 64512, localAsn: 64513}}
monitoring: {podMonitor: true, rules: true, labels: {release: prometheus}}
agent:
  tolerations: [{key: edge, operator: Exists}]
  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: edge, operator: Exists}]}]}}}
  podAnnotations: {note: "true"}
  securityContext: {seLinuxOptions: {type: our_t}, readOnlyRootFilesystem: false}
operator:
  replicas: 3
  tolerations: [{key: infra, operator: Exists}]
  annotations: {note: workload}
  podLabels: {tier: infra}
  podSecurityContext: {fsGroup: 7}
"#;

fn workload(lab: &Lab, namespace: &str, name: &str) -> Value {
    serde_json::from_str(&lab.api.kubectl(&format!("get -n {namespace} {name} -o json"))).unwrap()
}

#[test]
fn it_installs_into_any_namespace_with_the_usual_values_and_as_a_subchart() {
    scenario(|| {
        let lab = Setup { nodes: 0, ..Setup::default() }.wire();
        lab.start_api_servers();
        for (kind, plural) in [("PodMonitor", "podmonitors"), ("PrometheusRule", "prometheusrules")]
        {
            lab.api.define("monitoring.coreos.com/v1", kind, plural, "Namespaced", json!({}));
        }
        let values = tools::write("values.yaml", VALUES);
        let parent = "{apiVersion: v2, name: platform, version: 1.0.0, dependencies: [{name: holdfast, version: '*', condition: holdfast.enabled}]}";
        let parent = tools::write("parent/Chart.yaml", parent).replace("/Chart.yaml", "");
        lab.api
            .shell(&format!("mkdir {parent}/charts; cp -r config/chart {parent}/charts/holdfast"));
        lab.api.kubectl("create namespace holdfast-system");

        for helm in ["helm3", "helm4"] {
            lab.api.shell(&format!(
                "{helm} install vips config/chart -n network-{helm} --create-namespace -f {values}"
            ));
            let namespace = format!("network-{helm}");
            let agent = &workload(&lab, &namespace, "daemonset/holdfast-agent")["spec"]["template"];
            let container = &agent["spec"]["containers"][0];
            assert!(
                text(&container["image"])
                    .contains(concat!(env!("CARGO_PKG_VERSION"), "@sha256:00")),
                "{agent}"
            );
            assert_eq!(
                agent["spec"]["tolerations"],
                json!([{"key": "edge", "operator": "Exists"}])
            );
            assert!(
                agent["spec"]["affinity"]["nodeAffinity"].is_object()
                    && agent["metadata"]["annotations"]["note"] == "true"
            );
            let context = &container["securityContext"];
            assert_eq!(
                [&context["seLinuxOptions"], &context["readOnlyRootFilesystem"]],
                [&json!({"type": "our_t"}), &json!(false)]
            );
            assert_eq!(context["capabilities"]["add"], json!(["NET_ADMIN", "NET_RAW"]));
            let operator = workload(&lab, &namespace, "deployment/holdfast-operator");
            let pod = &operator["spec"]["template"];
            assert!(
                operator["spec"]["replicas"] == 3
                    && operator["metadata"]["annotations"]["note"] == "workload",
                "{operator}"
            );
            assert!(
                pod["metadata"]["labels"]["tier"] == "infra"
                    && pod["spec"]["securityContext"]["fsGroup"] == 7,
                "{pod}"
            );
            let tolerated: Vec<_> = items(&pod["spec"]["tolerations"])
                .iter()
                .map(|entry| text(&entry["key"]))
                .collect();
            assert!(
                ["infra", "node-role.kubernetes.io/etcd"]
                    .iter()
                    .all(|key| tolerated.iter().any(|found| found == key))
            );
            let selector =
                "-l team=network,app.kubernetes.io/instance=vips,app.kubernetes.io/managed-by=Helm";
            let kinds = "vippools,bgppeers,podmonitors,prometheusrules";
            assert_eq!(
                lab.api
                    .kubectl(&format!("get {kinds} -n {namespace} {selector} -o name"))
                    .lines()
                    .count(),
                4
            );
            let rules = workload(&lab, &namespace, "prometheusrule/holdfast")["spec"].to_string();
            lab.api.shell(&format!("promtool check rules {}", tools::write("rules.json", rules)));
            lab.api.shell(&format!("{helm} uninstall vips -n {namespace}"));

            for (mistake, cause) in [
                ("agent.securityContext.capabilities.drop={ALL}", "NET_ADMIN"),
                ("agent.securityContext.runAsNonRoot=true", "root"),
                ("image.repository=example.org:5000/holdfast:1", "repository"),
                ("apiServer.host=https://192.0.2.40", "host"),
                (
                    "pools.a.egress[0].name=a,pools.a.egress[0].address=192.0.2.9,pools.a.egress[0].podSelector.app=x",
                    "podSelector",
                ),
                ("pools.a.adresses={192.0.2.9}", "adresses"),
                ("pools.a.mode=bgp", "mode"),
                ("bgpPeers.a.asn=1", "localAsn"),
            ] {
                let said = lab
                    .api
                    .shell(&format!("! {helm} install vips config/chart --set '{mistake}' 2>&1"));
                assert!(said.contains(cause), "{mistake}: {said}");
            }

            // The arguments, where the pods are, and whether agents may read Secrets there.
            for (arguments, namespace, reads_secrets) in [
                ("config/chart -n holdfast-system".to_owned(), "holdfast-system", "yes"),
                ("config/chart -n default".to_owned(), "holdfast-system", "yes"),
                (
                    format!("{parent} -n kube-system --set holdfast.enabled=true,global.site=a"),
                    "kube-system",
                    "no",
                ),
            ] {
                lab.api.shell(&format!(
                    "{helm} install vips {arguments}; {helm} upgrade vips {arguments}"
                ));
                let agent = workload(&lab, namespace, "daemonset/holdfast-agent");
                assert_eq!(
                    agent["spec"]["template"]["spec"]["containers"][0]["securityContext"]["seLinuxOptions"]
                        ["type"],
                    "spc_t"
                );
                let question = format!(
                    "auth can-i list secrets -n {namespace} --as system:serviceaccount:{namespace}:holdfast-agent"
                );
                until("the permissions are in force", || {
                    lab.api.try_kubectl(&question, "").out.trim() == reads_secrets
                });
                lab.api.shell(&format!(
                    "{helm} uninstall vips -n {}",
                    arguments.split(' ').nth(2).unwrap()
                ));
            }
            lab.api.shell(&format!("mkdir -p {0}/{helm}; ln -sf $(command -v {helm}) {0}/{helm}/helm; PATH={0}/{helm}:$PATH scripts/render.sh --check", sandbox::WORK));
        }
    });
}

#[test]
fn in_another_namespace_it_serves_scales_itself_and_explains_to_tenants_and_to_argo_cd() {
    scenario(|| {
        let arguments = &["--scale", "holdfast-operator"];
        let lab = Setup {
            nodes: 1,
            namespace: Some("network"),
            operator_arguments: arguments,
            ..Setup::bare()
        }
        .start();
        let replicas = || {
            workload(&lab, "network", "deployment/holdfast-operator")["spec"]["replicas"].clone()
        };
        lab.api.kubectl("label node n1 kubernetes.io/os=linux");
        lab.serve_web("");
        lab.await_holdfast("doctor", 3, &["NoStandby"]);
        lab.await_holdfast("explain web", 0, &["n1 serves it", "ELIGIBLE"]);
        assert_eq!(replicas(), 1);
        lab.register("n2");
        lab.api.kubectl("label node n2 kubernetes.io/os=linux");
        until("a second node gets a second replica", || replicas() == 2);
        lab.api.shell("helm upgrade holdfast config/chart -n network --set-json 'viewers=[{\"kind\": \"User\", \"name\": \"ann\"}]'");
        assert_eq!(replicas(), 2);

        lab.api.kubectl("create role services --verb=list --resource=services");
        lab.api.kubectl("create rolebinding services --role=services --user=ann --user=bob");
        lab.await_holdfast("explain web --as ann", 0, &["served at 192.0.2.64", "n1 serves it"]);
        lab.await_holdfast("explain web --as bob", 0, &["served at 192.0.2.64"]);
        lab.await_holdfast("explain kube-system/web --as ann", 1, &["forbidden"]);
        assert_eq!(lab.api.try_kubectl("auth can-i patch vippools --as ann", "").out, "no\n");

        let settings: Value =
            serde_saphyr::from_str(&manual::blocks_under("docs/gitops.md", "Argo CD", "yaml")[1])
                .unwrap();
        let check = text(&settings["data"]["resource.customizations.health.holdfast.dev_VipPool"]);
        let health = |pool: &Value| {
            let script = format!("obj = {}\nprint((function() {check} end)().status)", lua(pool));
            lab.api
                .shell(&format!("lua5.4 {}", tools::write("health.lua", script)))
                .trim()
                .to_owned()
        };
        lab.apply_pool("bad", "addresses: [192.0.2.70]");
        lab.await_condition(Kind::Pool, "bad", "Ready", &["False"]);
        let mut edited = lab.api.get(Kind::Pool, "lan");
        edited["metadata"]["generation"] = 99.into();
        let pools = [
            lab.api.get(Kind::Pool, "lan"),
            lab.api.get(Kind::Pool, "bad"),
            edited,
            json!({"metadata": {}}),
        ];
        assert_eq!(
            pools.each_ref().map(health),
            ["Healthy", "Degraded", "Progressing", "Progressing"]
        );
    });
}

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(", "));
    match value {
        Value::Array(list) => table(list.iter().map(lua).collect()),
        Value::Object(fields) => {
            table(fields.iter().map(|(key, value)| format!("[{key:?}] = {}", lua(value))).collect())
        }
        Value::Null => "nil".into(),
        scalar => scalar.to_string(),
    }
}
