//! Charts' values, alone and inside the objects that install them.

use super::*;

const VALUES: &str = "config: {address: 192.0.2.40}\nenv: {cp_enable: true, vip_interface: eth1}\n";
const INLINE: &str = "{config: {address: 192.0.2.40}, env: {cp_enable: true, vip_interface: eth1}}";

fn flux(chart: &str, spec: &str) -> String {
    let spec = format!("spec: {{interval: 1h, chart: {{spec: {{chart: {chart}}}}}, {spec}}}");
    object("helm.toolkit.fluxcd.io/v2", "HelmRelease", "lb", &spec)
}

fn argo(spec: &str) -> String {
    object("argoproj.io/v1alpha1", "Application", "lb", &format!("spec: {{{spec}}}"))
}

fn k3s(kind: &str, spec: &str) -> String {
    object("helm.cattle.io/v1", kind, "lb", &format!("spec: {{{spec}}}"))
}

#[test]
fn kube_vips_values_mean_the_same_wherever_they_are_kept() {
    let text = json!(VALUES);
    let wrong = json!(VALUES.replace("eth1", "eth9"));
    let link = "[{name: env.vip_interface, value: eth1}]";
    for input in [
        VALUES.to_owned(),
        format!("USER-SUPPLIED VALUES:\n{VALUES}resources: {{limits: {{cpu: 1}}}}"),
        format!("kube-vip: {INLINE}"),
        "extraArgs: {controlplane: null, address: 192.0.2.40, interface: eth1}".into(),
        flux("kube-vip", &format!("values: {INLINE}")),
        flux(
            "kube-vip",
            "valuesFrom: [{kind: ConfigMap, name: old}], values: {env: {vip_interface: eth1}}",
        ) + &object("v1", "ConfigMap", "old", &format!("data: {{values.yaml: {wrong}}}")),
        flux(
            "kube-vip",
            &format!(
                "values: {}, valuesFrom: [{{kind: Secret, name: one, valuesKey: link, targetPath: env.vip_interface}}]",
                INLINE.replace("eth1", "eth9")
            ),
        ) + &object("v1", "Secret", "one", &format!("data: {{link: {}}}", base64("eth1"))),
        object(
            "helm.toolkit.fluxcd.io/v2",
            "HelmRelease",
            "lb",
            &format!("spec: {{chartRef: {{kind: OCIRepository, name: repo}}, values: {INLINE}}}"),
        ) + &object(
            "source.toolkit.fluxcd.io/v1",
            "OCIRepository",
            "repo",
            "spec: {url: 'oci://example.org/kube-vip'}",
        ),
        k3s("HelmChart", &format!("chart: kube-vip/kube-vip, valuesContent: {text}")),
        k3s(
            "HelmChart",
            &format!("chart: kube-vip, valuesContent: {wrong}, set: {{env.vip_interface: eth1}}"),
        ),
        k3s("HelmChartConfig", &format!("valuesContent: {text}"))
            + &k3s("HelmChart", &format!("chart: kube-vip, valuesContent: {wrong}")),
        argo(&format!("source: {{chart: kube-vip, helm: {{values: {text}}}}}")),
        argo(&format!(
            "source: {{chart: kube-vip, helm: {{values: {wrong}, valuesObject: {INLINE}}}}}"
        )),
        argo(&format!(
            "sources: [{{ref: files}}, {{chart: other}}, {{chart: kube-vip, helm: {{values: {wrong}, parameters: {link}}}}}]"
        )),
    ] {
        let (code, objects, notes) = import(input.clone() + &balancer("web", "192.0.2.70", ""));
        // The chart balances the control plane and serves Services unless it is told not to.
        let front = json!({"addresses": ["192.0.2.40"], "port": 6443, "loadBalance": true});
        let expected = json!([0, {"controlPlane": front, "interface": "eth1"}, "eth1"]);
        let found = json!([code, objects["control-plane"], objects["on-request"]["interface"]]);
        assert_eq!(found, expected, "{input}\n{notes}");
    }
}

#[test]
fn the_providers_values_are_announced_as_kube_vips_say() {
    let kube_vip = "values: {env: {vip_arp: false, bgp_enable: true, bgp_peers: '192.0.2.254:1'}, nodeSelector: {edge: true}}";
    let provider = "values: {cm: {data: {range-global: 192.0.2.64-192.0.2.69}}, replicasCount: 2}";
    let (code, objects, notes) =
        import(flux("kube-vip", kube_vip) + &flux("kube-vip-cloud-provider", provider));
    let pool = &objects["kube-vip-global"];
    let edge = json!({"matchLabels": {"edge": "true"}});
    assert_eq!(
        json!([
            code,
            pool["addresses"],
            pool["mode"],
            pool["nodeSelector"],
            objects["router-192-0-2-254"]["nodeSelector"]
        ]),
        json!([0, ["192.0.2.64-192.0.2.69"], "BGP", edge, edge]),
        "{notes}"
    );
}

#[test]
fn metallbs_values_limit_its_pools_and_may_hold_them() {
    let resources = "[{apiVersion: metallb.io/v1beta1, kind: IPAddressPool, metadata: {name: lan}, spec: {addresses: [192.0.2.64/28]}}, {apiVersion: metallb.io/v1beta1, kind: L2Advertisement, metadata: {name: lan}}]";
    let values = format!(
        "loadBalancerClass: example.org/lb\nspeaker: {{nodeSelector: {{edge: a}}, frr: {{enabled: false}}}}\nextraDeploy: {resources}"
    );
    let (_, objects, notes) = import(values);
    assert_eq!(objects["lan"]["nodeSelector"], json!({"matchLabels": {"edge": "a"}}), "{notes}");
    assert_noted(&notes, "to do", "--extra-class=example.org/lb");
    assert!(!notes.contains("unsupported"), "{notes}");
}

#[test]
fn values_that_cannot_be_followed_are_lost() {
    for (input, fate, words) in [
        (
            flux("kube-vip", "valuesFrom: [{kind: Secret, name: rest}]"),
            "to do",
            "values.yaml of Secret rest is not in the input",
        ),
        (
            flux("kube-vip", "postRenderers: [{kustomize: {}}]"),
            "to do",
            "HelmRelease lb: postRenderers",
        ),
        (flux("kube-vip", "values: {nodeselector: {a: b}}"), "unsupported", "nodeselector"),
        (flux("kube-vip", "values: {env: {vip_wireguard: true}}"), "unsupported", "vip_wireguard"),
        (flux("kube-vip", "values: {env: [a]}"), "skipped", "env: it must be a map"),
        (
            flux("kube-vip", "values: {env: {vip_interface: '${LINK}'}}"),
            "skipped",
            "template's variable",
        ),
        (
            flux("metallb", "values: {configInline: {address-pools: []}}"),
            "unsupported",
            "before MetalLB 0.13",
        ),
        (flux("metallb", ""), "to do", "IPAddressPools"),
        (
            flux("cilium-pools", "values: {first: 192.0.2.1}"),
            "unsupported",
            "first: its chart is not one",
        ),
        (
            flux("app-template", "values: {main: {env: {cp_enable: true}}}"),
            "unsupported",
            "it has cp_enable",
        ),
        (
            flux("ingress", "values: {service: {loadBalancerIP: 198.18.0.1}}"),
            "unsupported",
            "198.18.0.1, which is in no pool",
        ),
        (
            k3s("HelmChart", "chart: kube-vip, valuesContent: 'a: [b'"),
            "to do",
            "valuesContent: it is not YAML",
        ),
        (
            argo("source: {chart: kube-vip, helm: {valueFiles: [$files/a.yaml]}}"),
            "to do",
            "valueFiles",
        ),
        (argo("source: {path: infra/metallb}"), "to do", "the files in Git"),
        (
            argo("source: {path: .}").replace("name: lb", "name: kube-vip"),
            "to do",
            "the files in Git",
        ),
        (argo("sources: [{chart: cilium}, {path: net/pools}]"), "to do", "the files in Git"),
        (
            argo(&format!("source: {{chart: kube-vip, helm: {{valueObject: {INLINE}}}}}")),
            "to do",
            "helm.valueObject: values are not read here",
        ),
        (
            flux("kube-vip", "values: null, env: {bgp_enable: true}"),
            "to do",
            "spec: values are not read here",
        ),
        (
            flux(&format!("kube-vip, values: {INLINE}"), ""),
            "to do",
            "spec.chart.spec.values: values are not",
        ),
        (
            object(
                "kustomize.config.k8s.io/v1beta1",
                "Kustomization",
                "lb",
                "helmCharts: [{name: kube-vip}], patches: [{path: a.yaml}]",
            ),
            "to do",
            "patches",
        ),
        (
            object("helm.fluxcd.io/v1", "HelmRelease", "metallb", "spec: {}"),
            "unsupported",
            "this kind of release is not read",
        ),
        ("colour: blue".into(), "skipped", "nor known as values"),
        (format!("{VALUES}---\n{VALUES}"), "to do", "second release of kube-vip"),
    ] {
        let (code, _, notes) = import(input + &ranges("cidr-global: 192.0.2.64/28"));
        assert_noted(&notes, fate, words);
        assert_eq!(code, 3, "{notes}");
    }
}

#[test]
fn a_pool_is_not_announced_if_kube_vips_values_are_unknown() {
    for spec in ["valuesFrom: [{kind: Secret, name: all}]", "values: {env: [a]}"] {
        let objects = import(flux("kube-vip", spec) + &ranges("cidr-global: 192.0.2.64/28")).1;
        assert_eq!(objects["kube-vip-global"]["mode"], "None", "{spec}");
    }
}

#[test]
fn another_charts_release_is_irrelevant() {
    let release = flux(
        "ingress",
        "valuesFrom: [{kind: Secret, name: rest}], values: {cilium: {enabled: true}, service: {loadBalancerIP: 192.0.2.65}}",
    );
    let (code, _, notes) = import(release + &ranges("cidr-global: 192.0.2.64/28"));
    assert_noted(&notes, "irrelevant", "HelmRelease lb");
    assert_eq!(code, 0, "{notes}");
}
