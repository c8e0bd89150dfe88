//! `doctor`.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_crds::cilium::CiliumAgent;
use holdfast_crds::condition::{self, KEEPS_CONNECTIONS, REACHABLE, READY};
use holdfast_crds::names::{self, ACCEPTED_CONDITION, SERVICE_CONDITION};
use holdfast_crds::{Address, BgpPeer, Condition, VipAssignment, VipNode};
use serde::Serialize;
use serde_json::{Value, json};

use crate::access::Access;
use crate::links;
use crate::output::{Format, Verdict};
use crate::snapshot::{self, Snapshot};

/// Parts of their images' names.
const OTHER_BALANCERS: [&str; 6] =
    ["kube-vip", "metallb", "klipper-lb", "purelb", "openelb", "loxilb"];

#[derive(Serialize)]
struct Finding {
    reason: String,
    subject: String,
    /// Cause and cure.
    message: String,
}

fn finding(reason: &str, subject: String, message: impl Into<String>) -> Finding {
    Finding { reason: reason.into(), subject, message: message.into() }
}

fn failing<'a>(
    subject: String,
    conditions: impl IntoIterator<Item = &'a Condition>,
) -> impl Iterator<Item = Finding> {
    conditions
        .into_iter()
        .filter(|said| !said.is_true())
        .map(move |said| finding(&said.reason, subject.clone(), &said.message))
}

/// The pods of other load balancers that have not ended, as `namespace/name`.
pub async fn other_balancers(access: &Access) -> anyhow::Result<Vec<String>> {
    let pods: Vec<Value> = access.list("/api/v1/pods").await?;
    let is_one = |pod: &&Value| {
        let mut images = pod["spec"]["containers"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|container| container["image"].as_str());
        !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
            && images.any(|image| OTHER_BALANCERS.iter().any(|name| image.contains(name)))
    };
    let name = |pod: &Value| {
        Some(format!(
            "{}/{}",
            pod["metadata"]["namespace"].as_str()?,
            pod["metadata"]["name"].as_str()?
        ))
    };
    Ok(pods.iter().filter(is_one).filter_map(name).collect())
}

async fn kube_proxy(access: &Access) -> anyhow::Result<Option<Finding>> {
    let map = access
        .get("/api/v1/namespaces/kube-system/configmaps/kube-proxy")
        .await?
        .unwrap_or_default();
    let config: Value = serde_saphyr::from_str(map["data"]["config.conf"].as_str().unwrap_or("{}"))
        .unwrap_or_default();
    let message = "in IPVS mode without strictARP every node answers ARP for every address: set ipvs.strictARP: true and restart kube-proxy";
    Ok((config["mode"] == "ipvs" && config["ipvs"]["strictARP"] != true)
        .then(|| finding("IpvsWithoutStrictArp", "kube-proxy".into(), message)))
}

fn nodes(snapshot: &Snapshot, reports: &[VipNode], home: &str) -> Vec<Finding> {
    let mut findings = Vec::new();
    let control_plane = snapshot
        .pools
        .iter()
        .flat_map(|pool| &pool.spec.control_plane)
        .flat_map(|front| &front.addresses);
    let vips: Vec<Address> = control_plane
        .filter_map(|text| text.parse().ok())
        .chain(snapshot.assignments.iter().map(|found| found.spec.address))
        .collect();
    for node in &snapshot.nodes {
        let subject = format!("node {}", node.name());
        if let Some(ip) = node.ips().find(|ip| vips.contains(&Address(*ip))) {
            let message = format!(
                "kubelet has taken the VIP {ip} for the node's own IP: give kubelet --node-ip, and restart it and its host-network pods"
            );
            findings.push(finding("VipIsNodeIp", subject.clone(), message));
        }
        let runs_linux =
            node.metadata.labels.get("kubernetes.io/os").is_none_or(|os| os == "linux");
        let report =
            reports.iter().find(|report| report.name() == node.name()).map(|report| &report.spec);
        if let Some(error) = report.and_then(|report| report.state_dir_error.as_ref()) {
            let message = format!(
                "its agent cannot write to its state directory ({error}): make that writable"
            );
            findings.push(finding("StateDirUnwritable", subject.clone(), message));
        }
        if report.is_some_and(|report| report.cilium == Some(CiliumAgent::Stopped)) {
            let message = "Cilium's agent fails its health check, so new pods have no network and egress policies are not followed: see its pod";
            findings.push(finding("CiliumNotRunning", subject.clone(), message));
        }
        if let Some(error) = report.and_then(|report| report.lease_error.as_ref()) {
            let message = format!(
                "its agent may not renew its Lease ({error}): let its ServiceAccount through"
            );
            findings.push(finding("AgentSilent", subject, message));
        } else if runs_linux && !snapshot.leases.has_agent(node.name()) {
            let message =
                format!("no agent renews its Lease, so it gets no address: see its pod in {home}");
            findings.push(finding("AgentSilent", subject, message));
        }
    }
    findings
}

fn address(assignment: &VipAssignment) -> Vec<Finding> {
    let subject = format!("address {}", assignment.spec.address);
    let spec = &assignment.spec;
    if assignment.name() != spec.address.name() {
        let message = format!(
            "it is for {}, and so is ignored: run `kubectl delete vipassignment {}`",
            spec.address,
            assignment.name()
        );
        return vec![finding("InvalidEntry", format!("assignment {}", assignment.name()), message)];
    }
    let conditions = assignment.status.iter().flat_map(|status| &status.conditions);
    // A sound cluster with Cilium or BGP has `KeepsConnections` on every address.
    let others = conditions
        .filter(|said| ![READY, REACHABLE, KEEPS_CONNECTIONS].contains(&said.kind.as_str()));
    failing(subject, assignment.condition(READY).into_iter().chain(others)).collect()
}

pub async fn run(access: &Access, format: Format) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    let reports: Vec<VipNode> = access.ours(Kind::Report).await?;
    let mut findings = nodes(&snapshot, &reports, &access.home);
    let scheduling = snapshot.scheduling(access).await?;
    for node in
        snapshot.nodes.iter().map(|node| node.name()).filter(|node| snapshot.leases.has_agent(node))
    {
        for message in scheduling.link_faults(node) {
            findings.push(finding("LinkSilent", format!("node {node}"), message));
        }
    }
    let living: Vec<_> =
        reports.iter().filter(|report| snapshot.leases.has_agent(report.name())).collect();
    for (router, message) in links::dead_routers(&living) {
        findings.push(finding("GatewaySilent", format!("router {router}"), message));
    }
    let samples: BTreeMap<_, _> = snapshot
        .assignments
        .iter()
        .map(|found| ((&found.spec.pool, found.spec.address.family()), &found.spec))
        .collect();
    let smaller: BTreeSet<_> = samples
        .values()
        .flat_map(|spec| links::smaller_mtus(spec, living.iter().copied()))
        .collect();
    findings.extend(
        smaller
            .into_iter()
            .map(|(node, message)| finding("SmallerMtu", format!("node {node}"), message)),
    );
    for node in snapshot::drained(&snapshot.nodes) {
        findings.push(finding("Drained", format!("node {node}"), snapshot::describe_drain(node)));
    }
    if !snapshot.leases.has_operator {
        findings.push(finding(
            "NoOperator",
            "operator".into(),
            format!("no replica leads, so nothing is allocated: see its pods in {}", access.home),
        ));
    }
    findings.extend(kube_proxy(access).await?);
    if let [first, more @ ..] = &other_balancers(access).await?[..] {
        let message = format!(
            "another load balancer runs here and in {} more pods, and may serve the same Services: remove it, or give each its own loadBalancerClass",
            more.len()
        );
        findings.push(finding("OtherController", format!("pod {first}"), message));
    }
    for pool in &snapshot.pools {
        findings.extend(failing(
            format!("pool {}", pool.name()),
            pool.status.iter().flat_map(|status| &status.conditions),
        ));
    }
    for peer in access.ours::<BgpPeer>(Kind::Peer).await? {
        findings.extend(failing(
            format!("peer {}", peer.name()),
            peer.status.iter().filter_map(|status| condition::find(&status.conditions, READY)),
        ));
    }
    for found in snapshot
        .assignments
        .iter()
        .filter(|found| !found.spec.freed && !found.spec.purpose.properties().is_borrowed)
    {
        findings.extend(address(found));
    }
    for service in &snapshot.services {
        let subject = format!("service {}", service.key());
        let ours = condition::find(&service.status.conditions, SERVICE_CONDITION);
        let claimed =
            ours.is_some() || service.spec.load_balancer_class.as_deref() == Some(names::CLASS);
        if let Some(ip) = service.published().find(|ip| {
            claimed
                && ours.is_none_or(Condition::is_true)
                && snapshot.assignment(Address(*ip)).is_none()
        }) {
            findings.push(finding(
                "OtherController",
                subject.clone(),
                format!(
                    "another controller has written {ip} into its status: stop that controller"
                ),
            ));
        }
        findings.extend(failing(
            subject,
            ours.into_iter().chain(condition::find(&service.status.conditions, ACCEPTED_CONDITION)),
        ));
    }
    // Advice is no problem, and does not change the exit code.
    let mut advice = Vec::from_iter(crate::cilium::advice(access, &snapshot.assignments).await?);
    advice.extend(crate::traffic::limits(&reports));
    advice.extend(links::silences(&snapshot.assignments, &living));
    let verdict = match findings.as_slice() {
        [] => format!(
            "No problem found in {} pools, {} addresses and {} nodes.\n",
            snapshot.pools.len(),
            snapshot.assignments.len(),
            snapshot.nodes.len()
        ),
        all => all
            .iter()
            .map(|found| format!("{} ({}): {}\n", found.subject, found.reason, found.message))
            .collect(),
    };
    let text = || advice.iter().fold(verdict, |text, advice| text + "\n" + advice + "\n");
    format.show(&json!({"findings": findings, "advice": advice}), text)?;
    Ok(Verdict::of(findings.is_empty()))
}
