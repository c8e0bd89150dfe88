//! `uninstall`. Each step can be repeated, so a run that was interrupted is finished by another.

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use anyhow::bail;
use holdfast_cluster::call::{Call, Kind, Verb};
use holdfast_cluster::change::Object;
use holdfast_cluster::view::Policy;
use holdfast_cluster::view::{Plain, Service};
use holdfast_crds::condition::READY;
use holdfast_crds::names::{self, ACCEPTED_CONDITION, NAMESPACE, SERVICE_CONDITION};
use holdfast_crds::{Address, Reason, VipAssignment, VipNode, condition};
use holdfast_operator::cache::policies;
use kube::api::ListParams;
use serde_json::{Map, Value, json};

use crate::Consent;
use crate::access::{Access, OPERATORS_BINDING, path};
use crate::output::{Format, Verdict};
use crate::snapshot;

const PATIENCE: Duration = Duration::from_secs(40);
/// An agent acknowledges before it has rewritten its nftables tables and routes.
const KERNEL_FOLLOWS: Duration = Duration::from_secs(2);

/// Returns what is still left when the wait times out.
async fn wait_for(
    mut left: impl AsyncFnMut() -> anyhow::Result<Vec<String>>,
) -> anyhow::Result<Vec<String>> {
    let start = Instant::now();
    loop {
        let left = left().await?;
        if left.is_empty() || start.elapsed() > PATIENCE {
            return Ok(left);
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

/// The nodes on which a pod of this name runs.
async fn nodes_running(
    access: &Access,
    namespace: &str,
    program: &str,
) -> anyhow::Result<Vec<String>> {
    let selector = ListParams::default().labels(&format!("app.kubernetes.io/name={program}"));
    let pods: Vec<Value> = access
        .try_list(&format!("/api/v1/namespaces/{namespace}/pods"), selector)
        .await?
        .unwrap_or_default();
    Ok(pods.iter().filter_map(|pod| pod["spec"]["nodeName"].as_str().map(String::from)).collect())
}

async fn stop(access: &Access, kind: &str, program: &str) -> anyhow::Result<Vec<String>> {
    eprintln!("stopping {program}");
    access.delete(&format!("/apis/apps/v1/namespaces/{}/{kind}/{program}", access.home)).await?;
    wait_for(async || nodes_running(access, &access.home, program).await).await
}

/// Returns the nodes that have not let go.
async fn release(access: &Access) -> anyhow::Result<Vec<String>> {
    eprintln!("releasing the addresses");
    let list = async || access.list::<VipAssignment>(&path(Kind::Assignment)).await;
    for found in list().await?.iter().filter(|found| !found.spec.freed) {
        let freed = json!({"spec": {"freed": true, "owners": null, "successor": null, "term": found.spec.term.saturating_add(1)}});
        access.call(Kind::Assignment.named(found.name()).patch(freed)).await?;
    }
    let mut silent = wait_for(async || {
        let unreleased = |found: VipAssignment| {
            let released = found.status.unwrap_or_default().released_by;
            found
                .spec
                .planned()
                .filter(|node| !released.contains(node))
                .cloned()
                .collect::<Vec<_>>()
        };
        Ok(list().await?.into_iter().flat_map(unreleased).collect())
    })
    .await?;
    // Routers drop a node's routes at once when its peer is deleted, and only later when its agent
    // stops.
    for kind in [Kind::Assignment, Kind::Peer] {
        access.delete(&path(kind)).await?;
    }
    for policy in access
        .list::<Policy>(&path(Kind::CiliumPolicy))
        .await?
        .iter()
        .filter(|policy| policies::is_own(policy))
    {
        access.delete(&format!("{}/{}", path(Kind::CiliumPolicy), policy.name())).await?;
    }
    // A node has the tunnel for egress even if no plan names it.
    let with_tunnel = wait_for(async || {
        let reports: Vec<VipNode> = access.list(&path(Kind::Report)).await?;
        Ok(nodes_with_tunnel(&reports, &silent))
    })
    .await?;
    silent.extend(with_tunnel);
    tokio::time::sleep(KERNEL_FOLLOWS).await;
    Ok(silent)
}

fn nodes_with_tunnel(reports: &[VipNode], silent: &[String]) -> Vec<String> {
    let reports = reports.iter().filter(|report| report.spec.tunnel.is_some());
    reports.map(|report| report.name().to_owned()).filter(|node| !silent.contains(node)).collect()
}

async fn unmark(access: &Access, keep_status: bool) -> anyhow::Result<()> {
    eprintln!("removing labels and annotations");
    for kind in [Kind::Node, Kind::CiliumNode] {
        for Plain { metadata } in access.list(&path(kind)).await? {
            let ours: Vec<_> =
                metadata.labels.keys().filter_map(|label| names::labelled_address(label)).collect();
            // kube-vip may still be running, and using its label.
            let copy = !keep_status
                && ours.iter().any(|address| {
                    metadata.labels.get(names::KUBE_VIP_HAS_IP)
                        == Some(&address.kube_vip_spelling())
                });
            let labels = ours
                .into_iter()
                .map(names::has_ip)
                .chain(copy.then(|| names::KUBE_VIP_HAS_IP.into()));
            let labels: Map<_, _> = labels.map(|label| (label, Value::Null)).collect();
            let annotations: Map<_, _> = metadata
                .annotations
                .into_keys()
                .filter(|key| key.starts_with("holdfast.dev/"))
                .map(|key| (key, Value::Null))
                .collect();
            if !labels.is_empty() || !annotations.is_empty() {
                let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
                if metadata.finalizers.iter().any(|finalizer| finalizer == names::HANDED_OVER) {
                    let others = metadata
                        .finalizers
                        .into_iter()
                        .filter(|finalizer| finalizer != names::HANDED_OVER);
                    patch["metadata"]["finalizers"] = others.collect();
                }
                access.call(kind.named(metadata.name).patch(patch)).await?;
            }
        }
    }
    Ok(())
}

/// An address that another load balancer still answers for stays in the status, which may be its
/// only record. Each Service keeps the annotation by which a new installation gives it its addresses
/// back.
async fn unpublish(access: &Access, keep_status: bool) -> anyhow::Result<()> {
    eprintln!("clearing Service status");
    let assignments: Vec<VipAssignment> = access.list(&path(Kind::Assignment)).await?;
    let served = assignments.iter().filter(|found| {
        !keep_status && !found.condition(READY).is_some_and(|ready| ready.is(Reason::AddressInUse))
    });
    let served: BTreeSet<_> = served.map(|found| found.spec.address.0).collect();
    for service in
        snapshot::load_balancers::<Service>(access).await?.iter().filter(|service| is_ours(service))
    {
        let theirs: Vec<_> = service
            .status
            .conditions
            .iter()
            .filter(|said| ![SERVICE_CONDITION, ACCEPTED_CONDITION].contains(&said.kind.as_str()))
            .collect();
        let mut patch = json!({"status": {"conditions": theirs}});
        if service.published().any(|ip| served.contains(&ip)) {
            let rest: Vec<_> = service
                .published()
                .filter(|ip| !served.contains(ip))
                .map(|ip| json!({"ip": ip}))
                .collect();
            patch["status"]["loadBalancer"] = json!({"ingress": rest});
            patch["metadata"]["annotations"][names::KUBE_VIP_HOST] = Value::Null;
        }
        let target = Kind::Service.named(service.name()).within(&service.metadata.namespace);
        access.call(Call { target, verb: Verb::PatchStatus(patch) }).await?;
    }
    Ok(())
}

fn is_ours(service: &Service) -> bool {
    condition::find(&service.status.conditions, SERVICE_CONDITION).is_some()
}

async fn delete_the_rest(access: &Access) -> anyhow::Result<()> {
    eprintln!("deleting definitions and permissions");
    let home = &access.home;
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let definitions =
        holdfast_crds::definitions().into_iter().filter_map(|definition| definition.metadata.name);
    let mut paths: Vec<_> =
        definitions.map(|name| format!("{}/{name}", path(Kind::Definition))).collect();
    for name in ["holdfast-view", "holdfast-agent", "holdfast-operator"] {
        paths.extend([
            format!("{rbac}/clusterrolebindings/{name}"),
            format!("{rbac}/clusterroles/{name}"),
            format!("{rbac}/namespaces/{home}/rolebindings/{name}"),
            format!("{rbac}/namespaces/{home}/roles/{name}"),
            format!("/api/v1/namespaces/{home}/serviceaccounts/{name}"),
        ]);
    }
    let policies = ["validatingadmissionpolicybindings", "validatingadmissionpolicies"];
    paths.extend(
        policies.map(|kind| format!("/apis/admissionregistration.k8s.io/v1/{kind}/holdfast-agent")),
    );
    for version in ["v1", "v1beta1"] {
        let policies = ["mutatingadmissionpolicybindings", "mutatingadmissionpolicies"];
        let api = format!("/apis/admissionregistration.k8s.io/{version}");
        paths.extend(policies.map(|kind| format!("{api}/{kind}/holdfast-cilium")));
    }
    paths.push(format!("/apis/policy/v1/namespaces/{home}/poddisruptionbudgets/holdfast-operator"));
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{home}/leases");
    for lease in access.list::<Plain>(&leases).await? {
        if lease.name() == names::LEADER_LEASE || lease.name().starts_with(&names::agent_lease(""))
        {
            paths.push(format!("{leases}/{}", lease.name()));
        }
    }
    // Any other namespace may have other things in it.
    paths.extend((home == NAMESPACE).then(|| format!("/api/v1/namespaces/{NAMESPACE}")));
    // A run that is interrupted finds the namespace by this binding.
    paths.sort_by_key(|path| path == OPERATORS_BINDING);
    for path in paths {
        access.delete(&path).await?;
    }
    Ok(())
}

pub async fn run(
    access: &Access,
    format: Format,
    keep_status: bool,
    consent: Consent,
) -> anyhow::Result<Verdict> {
    let assignments: Vec<VipAssignment> = access.list(&path(Kind::Assignment)).await?;
    let services = snapshot::load_balancers::<Service>(access)
        .await?
        .iter()
        .filter(|service| is_ours(service))
        .count();
    let fronts: Vec<_> = assignments
        .iter()
        .filter(|found| found.spec.purpose.properties().shared_with_static_pods)
        .map(|found| found.spec.address)
        .collect();
    let static_pods = nodes_running(access, "kube-system", "holdfast-bootstrap").await?;
    let reports: Vec<VipNode> = access.list(&path(Kind::Report)).await?;
    let host = access.server.host().unwrap_or_default().trim_matches(['[', ']']);
    if static_pods.is_empty()
        && (host, 0)
            .to_socket_addrs()
            .into_iter()
            .flatten()
            .any(|server| fronts.contains(&Address(server.ip())))
    {
        bail!(
            "{host} is the control plane's address, which would go halfway through: name an API server's own in --server"
        );
    }
    let outcome = if keep_status {
        "are served only if another load balancer answers for them"
    } else {
        "become unreachable and lose their status"
    };
    let mut steps = vec![
        "stop the operator and the agents".to_owned(),
        format!("release {} addresses, so that {services} Services {outcome}", assignments.len()),
        "remove Holdfast's labels and annotations from every Node".into(),
        "delete every VipPool and BgpPeer, the definitions and the permissions".into(),
    ];
    if assignments.iter().any(|found| found.spec.settings.egress.is_some()) {
        steps.push("end egress, so that selected pods leave with their nodes' addresses".into());
    }
    steps.extend((access.home == NAMESPACE).then(|| format!("delete the namespace {NAMESPACE}")));
    steps.extend(fronts.iter().map(|front| match static_pods.is_empty() {
        true if reports.iter().any(|report| report.spec.has_on_link(*front)) => {
            format!("leave the control plane's address {front} to the program that has it too")
        }
        true => format!("END the control plane's address {front}: no static pod takes it over"),
        false => {
            format!(
                "leave {front} to the static pods on {}, until you remove their manifests",
                static_pods.join(", ")
            )
        }
    }));
    if !consent.obtain(format, &steps)? {
        return Ok(Verdict::Well);
    }
    let mut silent = stop(access, "deployments", "holdfast-operator").await?;
    unpublish(access, keep_status).await?;
    silent.extend(release(access).await?);
    silent.extend(stop(access, "daemonsets", "holdfast-agent").await?);
    unmark(access, keep_status).await?;
    delete_the_rest(access).await?;
    silent.sort();
    silent.dedup();
    for node in &silent {
        eprintln!("{node} did not answer: reboot it, or run `holdfast-agent clean` there");
    }
    eprintln!(
        "Holdfast is removed. Each node's state directory, /var/lib/holdfast unless you chose another, can be deleted."
    );
    Ok(Verdict::of(silent.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_waited_for_while_it_has_a_tunnel_unless_it_is_known_to_be_silent() {
        let tunnel = json!({"address": "192.0.2.1", "key": 1});
        for (tunnel, silent, is_awaited) in
            [(&tunnel, "n2", true), (&tunnel, "n1", false), (&Value::Null, "n2", false)]
        {
            let spec = serde_json::from_value(json!({"tunnel": tunnel})).unwrap();
            let awaited = nodes_with_tunnel(&[VipNode::new("n1", spec)], &[silent.into()]);
            assert_eq!(awaited == ["n1"], is_awaited, "{tunnel} {silent}");
        }
    }
}
