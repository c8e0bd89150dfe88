//! `tidy`: what kube-vip leaves behind. MetalLB leaves nothing on Nodes or Services that does harm.

use anyhow::bail;
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_cluster::view::{Plain, Service};
use holdfast_crds::names::{KUBE_VIP_HAS_IP, SERVICE_CONDITION};
use holdfast_crds::{Address, condition};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::access::{Access, path};
use crate::output::{Format, Verdict};
use crate::{Consent, doctor, snapshot};

const SERVICE_LABEL_PREFIX: &str = "service-provided.kube-vip.io/";
/// Once kube-vip's cloud provider is gone, nothing removes this finalizer, and a Service's deletion hangs.
const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

pub async fn run(access: &Access, format: Format, consent: Consent) -> anyhow::Result<Verdict> {
    if let Some(pod) = doctor::other_balancers(access).await?.into_iter().find(|pod| pod.contains("kube-vip")) {
        bail!("{pod} still runs, and needs its labels and finalizers: remove it first");
    }
    let (assignments, mut steps, mut calls) = (snapshot::assignments(access).await?, Vec::new(), Vec::new());
    for kind in [Kind::Node, Kind::CiliumNode] {
        for node in access.list::<Plain>(&path(kind)).await? {
            let holds = |address| {
                assignments.iter().any(|found| found.spec.address == address && found.spec.is_holder(node.name()))
            };
            let is_stale = |(label, value): &(&String, &String)| {
                label.starts_with(SERVICE_LABEL_PREFIX)
                    || (*label == KUBE_VIP_HAS_IP && !Address::from_kube_vip_spelling(value).is_some_and(holds))
            };
            let stale: Map<_, _> =
                node.metadata.labels.iter().filter(is_stale).map(|(label, _)| (label.clone(), Value::Null)).collect();
            steps.extend(
                stale.keys().map(|label| format!("remove the label {label} from {} {}", kind.names().1, node.name())),
            );
            calls.extend(
                (!stale.is_empty()).then(|| kind.named(node.name()).patch(json!({"metadata": {"labels": stale}}))),
            );
        }
    }
    for object in snapshot::load_balancers::<Value>(access).await? {
        let (service, finalizers) =
            (Service::deserialize(&object)?, object["metadata"]["finalizers"].as_array().cloned().unwrap_or_default());
        // Any cloud's controller uses the same finalizer.
        let was_kube_vips = service.metadata.labels.get("implementation").is_some_and(|name| name == "kube-vip");
        if finalizers.contains(&FINALIZER.into())
            && (was_kube_vips || condition::find(&service.status.conditions, SERVICE_CONDITION).is_some())
        {
            steps.push(format!("remove the finalizer {FINALIZER} from Service {}", service.key()));
            let rest: Vec<_> = finalizers.into_iter().filter(|name| name != FINALIZER).collect();
            let target = Kind::Service.named(service.name()).within(&service.metadata.namespace);
            calls.push(target.patch_at(service.version(), json!({"metadata": {"finalizers": rest}})));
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
