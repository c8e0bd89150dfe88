//! `tidy`: what kube-vip and k3s's ServiceLB leave behind. MetalLB leaves nothing on Nodes or
//! Services that does harm.

use std::net::IpAddr;

use anyhow::bail;
use holdfast_cluster::call::{Call, Kind, Verb};
use holdfast_cluster::change::Object;
use holdfast_cluster::view::{Node, Plain, Service};
use holdfast_crds::names::{KUBE_VIP_HAS_IP, SERVICE_CONDITION};
use holdfast_crds::{Address, VipNode, condition};
use holdfast_operator::cache::request;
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
/// kube-vip's Leases for the control plane and for all Services, and the beginning of the name of a
/// Service's own.
const LEASES: [&str; 2] = ["plndr-cp-lock", "plndr-svcs-lock"];
const SERVICE_LEASE_PREFIX: &str = "kubevip-";
/// Cilium clears the holder of such a Lease when its policy is deleted.
const CILIUM_LEASE_PREFIX: &str = "cilium-l2announce-";
/// The holder that docs/migrating.md gives kube-vip's Leases, whatever their names are.
const LEASE_TAKER: &str = "holdfast";

#[derive(Default)]
struct Work {
    steps: Vec<String>,
    calls: Vec<Call>,
    /// What only the user can remove, each with its command.
    left: Vec<String>,
}

/// Which load balancer has put its finalizer on a Service. Any cloud's controller uses the same one.
#[derive(Debug, PartialEq)]
enum Origin {
    /// kube-vip's cloud provider, or whatever Holdfast has replaced.
    Replaced,
    ServiceLb,
    Unknown,
}

fn origin(service: &Service, node_ips: &[IpAddr]) -> Origin {
    let has_no_class = service.spec.load_balancer_class.is_none();
    // ServiceLB publishes the nodes' own addresses, and serves only Services with no class.
    if has_no_class
        && service.published().next().is_some()
        && service.published().all(|ip| node_ips.contains(&ip))
    {
        return Origin::ServiceLb;
    }
    let was_kube_vips = request::comes_from_kube_vip(service)
        || service.metadata.labels.get("implementation").is_some_and(|name| name == "kube-vip");
    let is_ours = condition::find(&service.status.conditions, SERVICE_CONDITION).is_some();
    // Holdfast takes its condition and its addresses out of a Service that has ended. A cloud's
    // controller leaves the status as it is until it has deleted its load balancer.
    let has_ended =
        service.metadata.deletion_timestamp.is_some() || service.spec.kind != "LoadBalancer";
    let is_dismissed = has_ended && has_no_class && service.status.load_balancer.ingress.is_empty();
    if was_kube_vips || is_ours || is_dismissed { Origin::Replaced } else { Origin::Unknown }
}

impl Work {
    fn add_service(&mut self, service: &Service, node_ips: &[IpAddr]) {
        let key = service.key();
        let (name, namespace) = (service.name(), &service.metadata.namespace);
        let (stale, rest): (Vec<_>, Vec<_>) = service
            .metadata
            .finalizers
            .iter()
            .partition(|name| [FINALIZER, SERVICE_LB_FINALIZER].contains(&name.as_str()));
        let removal = json!({"metadata": {"finalizers": rest}});
        let origin = origin(service, node_ips);
        if origin == Origin::Unknown {
            if service.metadata.deletion_timestamp.is_some() && !stale.is_empty() {
                self.left.push(format!(
                    "the deletion of Service {key} waits for another load balancer. If that is gone, run `kubectl patch service -n {namespace} {name} --type merge -p '{removal}'`"
                ));
            }
            return;
        }
        let target = || Kind::Service.named(name).within(namespace);
        for finalizer in &stale {
            self.steps.push(format!("remove the finalizer {finalizer} from Service {key}"));
        }
        if !stale.is_empty() {
            self.calls.push(target().patch_at(service.version(), removal));
        }
        if origin == Origin::ServiceLb {
            self.steps.push(format!(
                "remove the nodes' addresses from the status of Service {key}, so that it gets a new one"
            ));
            self.calls.push(Call {
                target: target(),
                verb: Verb::PatchStatus(json!({"status": {"loadBalancer": {"ingress": null}}})),
            });
        }
    }

    fn add_lease(&mut self, lease: &Value) {
        let [namespace, name, version] = ["namespace", "name", "resourceVersion"]
            .map(|field| lease["metadata"][field].as_str().unwrap_or_default());
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        if LEASES.contains(&name)
            || name.starts_with(SERVICE_LEASE_PREFIX)
            || (name.starts_with(CILIUM_LEASE_PREFIX) && holder.is_empty())
            || holder == LEASE_TAKER
        {
            self.steps.push(format!("delete the Lease {namespace}/{name}"));
            self.calls.push(Kind::Lease.named(name).within(namespace).delete_at(version));
        }
    }

    /// An agent changes no table but its own.
    fn add_tables(&mut self, report: &VipNode) {
        for table in &report.spec.kube_vip_tables {
            self.left.push(format!(
                "kube-vip's rules go on giving pods their old egress addresses. On node {}, run `nft delete table {table}`",
                report.name()
            ));
        }
    }

    async fn add_labels(&mut self, access: &Access) -> anyhow::Result<()> {
        let Self { steps, calls, .. } = self;
        let assignments = snapshot::assignments(access).await?;
        for kind in [Kind::Node, Kind::CiliumNode] {
            for node in access.list::<Plain>(&path(kind)).await? {
                let holds = |address| {
                    assignments.iter().any(|found| {
                        found.spec.address == address && found.spec.is_holder(node.name())
                    })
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
                calls.extend((!stale.is_empty()).then(|| {
                    kind.named(node.name()).patch(json!({"metadata": {"labels": stale}}))
                }));
            }
        }
        Ok(())
    }
}

pub async fn run(access: &Access, format: Format, consent: Consent) -> anyhow::Result<Verdict> {
    if let Some(pod) = doctor::other_balancers(access)
        .await?
        .into_iter()
        .find(|pod| pod.contains("kube-vip") || pod.contains("/svclb-"))
    {
        bail!("{pod} still runs, and needs its labels and finalizers: remove it first");
    }
    let mut work = Work::default();
    work.add_labels(access).await?;
    let nodes: Vec<Node> = access.list(&path(Kind::Node)).await?;
    let node_ips: Vec<_> = nodes.iter().flat_map(Node::ips).collect();
    // A Service keeps the finalizer when its type changes.
    for service in access.list::<Service>(&path(Kind::Service)).await? {
        work.add_service(&service, &node_ips);
    }
    for lease in access.list::<Value>(&path(Kind::Lease)).await? {
        work.add_lease(&lease);
    }
    for report in access.ours::<VipNode>(Kind::Report).await? {
        work.add_tables(&report);
    }
    let Work { steps, calls, left } = work;
    if steps.is_empty() {
        let text = if left.is_empty() { "Nothing is left behind.\n" } else { "" };
        format.show(&json!({"steps": steps}), || text.into())?;
    } else if consent.obtain(format, &steps)? {
        for call in calls {
            access.call(call).await?;
        }
        eprintln!("done");
    }
    for task in &left {
        eprintln!("to do: {task}");
    }
    Ok(Verdict::of(left.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finalizer_is_removed_unless_another_load_balancer_may_need_it() {
        let deleted = "2027-01-01T00:00:00Z";
        let cloud = json!([{"hostname": "lb.example.com"}]);
        let marked = json!({"annotations": {"kube-vip.io/vipHost": "n1"}});
        let balancer = json!({"type": "LoadBalancer"});
        let of_class = json!({"type": "LoadBalancer", "loadBalancerClass": "example.com/cloud"});
        let going = json!({"deletionTimestamp": deleted});
        // The last columns count the steps that are taken, and those that are left to the user.
        for (case, mut metadata, spec, ingress, steps, left) in [
            ("kube-vip has served it", marked, &balancer, json!([{"ip": "192.0.2.64"}]), 1, 0),
            ("ServiceLB has", json!({}), &balancer, json!([{"ip": "192.0.2.1"}]), 2, 0),
            ("a cloud does", json!({}), &balancer, cloud.clone(), 0, 0),
            ("a cloud is about to", json!({}), &balancer, json!([]), 0, 0),
            ("it is deleted", going.clone(), &balancer, json!([]), 1, 0),
            ("its type has changed", json!({}), &json!({"type": "ClusterIP"}), json!([]), 1, 0),
            ("a cloud's is deleted", going.clone(), &balancer, cloud, 0, 1),
            ("one of another class is", going, &of_class, json!([]), 0, 1),
        ] {
            metadata["finalizers"] = json!([FINALIZER]);
            let status = json!({"loadBalancer": {"ingress": ingress}});
            let service = json!({"metadata": metadata, "spec": spec, "status": status});
            let mut work = Work::default();
            work.add_service(&serde_json::from_value(service).unwrap(), &[[192, 0, 2, 1].into()]);
            assert_eq!((work.calls.len(), work.left.len()), (steps, left), "{case}");
        }
    }

    #[test]
    fn only_the_old_load_balancers_leases_are_deleted() {
        for (name, holder, is_deleted) in [
            ("plndr-cp-lock", "n1", true),
            ("plndr-svcs-lock", "", true),
            ("kubevip-web", "n1", true),
            ("a-name-of-the-users", LEASE_TAKER, true),
            ("cilium-l2announce-default-web", "", true),
            ("cilium-l2announce-default-web", "n1", false),
            ("kube-scheduler", "", false),
            ("kube-scheduler", "n1", false),
        ] {
            let mut work = Work::default();
            work.add_lease(
                &json!({"metadata": {"name": name}, "spec": {"holderIdentity": holder}}),
            );
            assert_eq!(work.calls.len(), usize::from(is_deleted), "{name}");
        }
    }
}
