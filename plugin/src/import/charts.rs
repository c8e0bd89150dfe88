//! The objects that the old tools' charts make of their values, as far as `import` reads them.

use holdfast_cluster::cilium::CONFIG_MAP;
use serde_json::{Value, json};

use super::cilium_policies::{BGP_SWITCH, DEFAULT_ALLOCATOR, L2_SWITCH};
use super::fields::Fields;
use super::metallb::LEGACY;
use super::notes::Fate;
use super::source::{entries, scalar};
use super::values::merge;

const PLACEMENT: [&str; 3] = ["nodeSelector", "affinity", "tolerations"];
/// The values that say how a chart's pods are built, named and monitored.
const PACKAGING: &[&str] = &[
    "annotations",
    "commonAnnotations",
    "commonLabels",
    "controller",
    "crds",
    "excludeInterfaces",
    "extraContainers",
    "extraLabels",
    "frr",
    "frr-k8s",
    "frrMetrics",
    "frrk8s",
    "fullnameOverride",
    "global",
    "hostAliases",
    "image",
    "imagePullSecrets",
    "initContainers",
    "labels",
    "livenessProbe",
    "logLevel",
    "memberlist",
    "nameOverride",
    "namespaceOverride",
    "networkpolicies",
    "podAnnotations",
    "podLabels",
    "podMonitor",
    "podSecurityContext",
    "priorityClassName",
    "prometheus",
    "psp",
    "rbac",
    "readinessProbe",
    "reloader",
    "replicasCount",
    "resources",
    "runtimeClassName",
    "securityContext",
    "serviceAccount",
    "startupProbe",
    "tls",
    "updateStrategy",
    "volumeMounts",
    "volumes",
    "wanConfig",
    "bgpDebounceTimeout",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Chart {
    KubeVip,
    Provider,
    MetalLb,
    Cilium,
}

impl Chart {
    const ALL: [Self; 4] = [Self::KubeVip, Self::Provider, Self::MetalLb, Self::Cilium];

    pub fn name(self) -> &'static str {
        match self {
            Self::KubeVip => "kube-vip",
            Self::Provider => "kube-vip-cloud-provider",
            Self::MetalLb => "metallb",
            Self::Cilium => "cilium",
        }
    }

    /// The chart that a name, a path or a URL ends in, with or without a version.
    pub fn named(text: &str) -> Option<Self> {
        let last = text.trim_end_matches('/').rsplit('/').next()?.trim_start_matches("rke2-");
        Self::ALL.into_iter().find(|chart| {
            last.strip_prefix(chart.name()).is_some_and(|rest| {
                let version = rest.trim_start_matches(['-', 'v']);
                rest.is_empty()
                    || rest.starts_with([':', '@', '.'])
                    || version.starts_with(|first: char| first.is_ascii_digit())
            })
        })
    }

    /// The chart that a file of values is for, by values that only that chart has, or else by the
    /// file's path.
    pub fn of_values(values: &Value, path: &str) -> Option<Self> {
        let has = |paths: &[&str]| paths.iter().any(|path| values.pointer(path).is_some());
        let is_own = |chart: &Self| match chart {
            Self::KubeVip => {
                let starts = ["vip_", "cp_", "svc_", "bgp_", "lb_"];
                let mut variables = entries(&values["env"]).chain(entries(&values["envValueFrom"]));
                variables.any(|(name, _)| starts.iter().any(|start| name.starts_with(start)))
                    || has(&["/config/address", "/extraArgs/services", "/extraArgs/controlplane"])
            }
            Self::Provider => has(&["/cm/data", "/configMapName", "/enableloadbalancerClass"]),
            Self::MetalLb => has(&["/speaker", "/frrk8s", "/configInline", "/loadBalancerClass"]),
            Self::Cilium => has(&[
                "/l2announcements",
                "/kubeProxyReplacement",
                "/bgpControlPlane",
                "/k8sServiceHost",
                "/hubble",
                "/ipam",
                "/routingMode",
            ]),
        };
        let image = values["image"]["repository"].as_str().unwrap_or_default();
        // The provider comes before kube-vip, whose name begins its own.
        let in_path = || Self::ALL.into_iter().rfind(|chart| path.contains(chart.name()));
        Self::ALL.into_iter().find(is_own).or(Self::named(image)).or_else(in_path)
    }

    /// `is_whole` is false if some of the values are not in the input.
    pub fn render(self, values: &mut Fields, is_whole: bool) -> anyhow::Result<Vec<Value>> {
        let objects = match self {
            Self::KubeVip => vec![kube_vip(values)?],
            Self::Provider => provider(values)?,
            Self::MetalLb => vec![metallb(values)?],
            Self::Cilium => vec![cilium(values, is_whole)?],
        };
        dismiss_packaging(values);
        Ok(objects)
    }

    /// The chart's defaults that change the result.
    pub fn with_defaults(self, given: &Value) -> Value {
        let mut values = match self {
            Self::KubeVip => {
                json!({"env": {"vip_arp": "true", "svc_enable": "true", "lb_enable": "true", "lb_port": "6443"}})
            }
            Self::Provider | Self::MetalLb | Self::Cilium => json!({}),
        };
        merge(&mut values, given);
        values
    }
}

fn dismiss_packaging(values: &mut Fields) {
    values.dismiss_all(PACKAGING, Fate::Irrelevant, "it only says how the chart's pods run");
    values.dismiss_rest(
        Fate::Unsupported,
        "the chart is not known to have this value: check its spelling",
    );
}

fn workload(kind: &str, container: Value, mut pod: Value) -> Value {
    pod["containers"] = json!([container]);
    json!({"apiVersion": "apps/v1", "kind": kind, "spec": {"template": {"spec": pod}}})
}

fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

fn placement(values: &mut Fields) -> Value {
    PLACEMENT.into_iter().map(|key| (key, values.pass_on(key))).collect()
}

fn map(values: &mut Fields, key: &str) -> anyhow::Result<Value> {
    match values.pass_on(key) {
        map @ (Value::Null | Value::Object(_)) => Ok(map),
        _ => Err(values.error(key, "it must be a map")),
    }
}

fn variables(values: &mut Fields, key: &str, field: &str) -> anyhow::Result<Vec<Value>> {
    Ok(entries(&map(values, key)?)
        .map(|(name, value)| json!({"name": name, field: value}))
        .collect())
}

fn flags(values: &mut Fields) -> anyhow::Result<Vec<String>> {
    let flag = |(name, value)| format!("--{name}={}", scalar(value).unwrap_or("true".into()));
    Ok(entries(&map(values, "extraArgs")?).map(flag).collect())
}

fn kube_vip(values: &mut Fields) -> anyhow::Result<Value> {
    let address = values.nested("config")?.text("address")?;
    let mut env = vec![json!({"name": "vip_address", "value": address})];
    env.extend(variables(values, "env", "value")?);
    env.extend(variables(values, "envValueFrom", "valueFrom")?);
    let container = json!({"image": Chart::KubeVip.name(), "args": flags(values)?, "env": env, "envFrom": values.list("envFrom")?});
    Ok(workload("DaemonSet", container, placement(values)))
}

fn provider(values: &mut Fields) -> anyhow::Result<Vec<Value>> {
    let own = scalar(values.peek("nameOverride")).unwrap_or(Chart::Provider.name().into());
    let used = values.text("configMapName")?.unwrap_or(own.clone());
    let mut of_map = values.nested("cm")?;
    if used != own {
        of_map.dismiss(
            "data",
            Fate::Unnecessary,
            "the provider reads the ConfigMap that configMapName names",
        );
    }
    let data = map(&mut of_map, "data")?;
    let mut env = vec![
        json!({"name": "KUBEVIP_CONFIG_MAP", "value": used}),
        json!({"name": "KUBEVIP_ENABLE_LOADBALANCERCLASS", "value": values.switch("enableloadbalancerClass")?}),
    ];
    env.extend(variables(values, "extraEnv", "value")?);
    values.dismiss_all(&PLACEMENT, Fate::Irrelevant, "the provider holds no address");
    let container = json!({"image": Chart::Provider.name(), "args": flags(values)?, "env": env});
    let mut objects = vec![workload("Deployment", container, json!({}))];
    objects.extend((!data.is_null()).then(|| config_map("kubevip", data)));
    Ok(objects)
}

fn metallb(values: &mut Fields) -> anyhow::Result<Value> {
    values.dismiss("configInline", Fate::Unsupported, LEGACY);
    let mut args = Vec::from_iter(
        values.text("loadBalancerClass")?.map(|class| format!("--lb-class={class}")),
    );
    let mut speaker = values.nested("speaker")?;
    args.extend(speaker.is_on("ignoreExcludeLB")?.then(|| "--ignore-exclude-lb".into()));
    if speaker.switch("enabled")? == Some(false) {
        let why = "MetalLB announces nothing without it: give the pools mode: None if something else announces them";
        speaker.note("enabled", Fate::ToDo, why);
    }
    if speaker.switch("tolerateMaster")? == Some(false) {
        let why = "a pool does not look at taints: keep addresses off the control plane with its nodeSelector";
        speaker.note("tolerateMaster", Fate::ToDo, why);
    }
    let pod = placement(&mut speaker);
    dismiss_packaging(&mut speaker);
    Ok(workload("DaemonSet", json!({"image": "metallb/speaker", "args": args}), pod))
}

fn cilium(values: &mut Fields, is_whole: bool) -> anyhow::Result<Value> {
    let mut data = json!({});
    for (key, switch) in [("l2announcements", L2_SWITCH), ("bgpControlPlane", BGP_SWITCH)] {
        let mut feature = values.nested(key)?;
        if let Some(is_on) = feature.switch("enabled")?.or(is_whole.then_some(false)) {
            data[switch] = is_on.into();
        }
        feature.dismiss_rest(
            Fate::Unnecessary,
            "it only qualifies a mechanism that Holdfast does not use",
        );
    }
    if let Some(allocator) = values.text("defaultLBServiceIPAM")? {
        data[DEFAULT_ALLOCATOR] = allocator.into();
    }
    if values.switch("enableLBIPAM")? == Some(false) {
        values.note(
            "enableLBIPAM",
            Fate::Changed,
            "Cilium's pools are converted although it does not use them",
        );
    }
    if let Some(more) = values.peek("extraConfig").as_object() {
        merge(&mut data, &more.clone().into());
    }
    let mut old_bgp = values.nested("bgp")?;
    old_bgp.dismiss(
        "enabled",
        Fate::Unsupported,
        "Cilium's first BGP speaker is not converted: write a BgpPeer for each router",
    );
    old_bgp.dismiss_rest(Fate::Unnecessary, "it only qualifies bgp.enabled");
    values.dismiss_rest(Fate::Irrelevant, "it stays with Cilium");
    Ok(config_map(CONFIG_MAP, data))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_is_known_by_its_name_its_path_or_its_url() {
        for (text, expected) in [
            ("kube-vip/kube-vip", Some("kube-vip")),
            ("./charts/kube-vip-cloud-provider/", Some("kube-vip-cloud-provider")),
            ("https://example.org/kube-vip-0.6.1.tgz", Some("kube-vip")),
            ("oci://example.org/charts/metallb:0.15.2", Some("metallb")),
            ("rke2-cilium", Some("cilium")),
            ("cilium-config", None),
            ("kube-vip/other", None),
        ] {
            assert_eq!(Chart::named(text).map(Chart::name), expected, "{text}");
        }
    }
}
