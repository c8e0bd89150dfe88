//! `tidy`: what kube-vip and k3s's ServiceLB leave behind. MetalLB leaves nothing on Nodes or
//! Services that does harm.

use anyhow::bail;
use holdfast_cluster::call::{Call, Kind, Verb};
use holdfast_cluster::change::Object;
use holdfast_cluster::view::{Node, Plain, Service};
use holdfast_crds::names::{KUBE_VIP_HAS_IP, SERVICE_CONDITION};
use holdfast_crds::{Address, condition};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::access::{Access, path};
use crate::output::{Format, Verdict};
use crate::{Consent, doctor, snapshot};

const SERVICE_LABEL_PREFIX: &str = "service-provided.kube-vip.io/";
/// Once kube-vip's cloud provider is gone, nothing removes this finalizer, and a Service's deletion
/// hangs.
const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// Older releases of ServiceLB have a finalizer of their own.
const SERVICE_LB_FINALIZER: &str = "svccontroller.k3s.cattle.io/daemonset";

pub async fn run(access: &Access, format: Format, consent: Consent) -> anyhow::Result<Verdict> {
    if let Some(pod) = doctor::other_balancers(access)
        .await?
        .into_iter()
        .find(|pod| pod.contains("kube-vip") || pod.contains("/svclb-"))
    {
        bail!("{pod} still runs, and needs its labels and finalizers: remove it first");
    }
    let assignments = snapshot::assignments(access).await?;
    let mut steps = Vec::new();
    let mut calls = Vec::new();
    for kind in [Kind::Node, Kind::CiliumNode] {
        for node in access.list::<Plain>(&path(kind)).await? {
            let holds = |address| {
                assignments
                    .iter()
                    .any(|found| found.spec.address == address && found.spec.is_holder(node.name()))
            };
            let is_stale = |(label, value): &(&String, &String)| {
                label.starts_with(SERVICE_LABEL_PREFIX)
                    || (*label == KUBE_VIP_HAS_IP
                        && !Address::from_kube_vip_spelling(value).is_some_and(holds))
            };
            let stale: Map<_, _> = node
                .metadata
                .labels
                .iter()
                .filter(is_stale)
                .map(|(label, _)| (label.clone(), Value::Null))
                .collect();
            steps.extend(stale.keys().map(|label| {
                format!("remove the label {label} from {} {}", kind.names().1, node.name())
            }));
            calls
                .extend((!stale.is_empty()).then(|| {
                    kind.named(node.name()).patch(json!({"metadata": {"labels": stale}}))
                }));
        }
    }
    let nodes: Vec<Node> = access.list(&path(Kind::Node)).await?;
    for object in snapshot::load_balancers::<Value>(access).await? {
        let service = Service::deserialize(&object)?;
        let finalizers = object["metadata"]["finalizers"].as_array().cloned().unwrap_or_default();
        // Any cloud's controller uses the same finalizer.
        let was_kube_vips =
            service.metadata.labels.get("implementation").is_some_and(|name| name == "kube-vip");
        // ServiceLB publishes the nodes' own addresses, and serves only Services with no class.
        let is_nodes = |ip| nodes.iter().flat_map(Node::ips).any(|own| own == ip);
        let was_service_lbs = service.spec.load_balancer_class.is_none()
            && service.published().next().is_some()
            && service.published().all(is_nodes);
        if !was_kube_vips
            && !was_service_lbs
            && condition::find(&service.status.conditions, SERVICE_CONDITION).is_none()
        {
            continue;
        }
        let target = || Kind::Service.named(service.name()).within(&service.metadata.namespace);
        let (stale, rest): (Vec<_>, Vec<_>) = finalizers
            .iter()
            .filter_map(Value::as_str)
            .partition(|name| [FINALIZER, SERVICE_LB_FINALIZER].contains(name));
        steps.extend(
            stale
                .iter()
                .map(|name| format!("remove the finalizer {name} from Service {}", service.key())),
        );
        if !stale.is_empty() {
            calls.push(
                target().patch_at(service.version(), json!({"metadata": {"finalizers": rest}})),
            );
        }
        if was_service_lbs {
            steps.push(format!(
                "remove the nodes' addresses from the status of Service {}, so that it gets a new one",
                service.key()
            ));
            calls.push(Call {
                target: target(),
                verb: Verb::PatchStatus(json!({"status": {"loadBalancer": {"ingress": null}}})),
            });
        }
    }
    if steps.is_empty() {
        format.show(&json!({"steps": steps}), || "Nothing is left behind.\n".into())?;
    } else if consent.obtain(format, &steps)? {
        for call in calls {
            access.call(call).await?;
        }
        eprintln!("done");
    }
    Ok(Verdict::Well)
}
