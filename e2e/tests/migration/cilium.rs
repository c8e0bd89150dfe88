//! From Cilium's LB-IPAM and L2 announcements, and back.

use holdfast_e2e::lab::cilium::{CiliumLab, Flavour, Settings, real};
use holdfast_e2e::lab::net::{self, CLIENT};
use holdfast_e2e::lab::sandbox::scenario_with_cgroups;
use holdfast_e2e::lab::wait::{found, seconds, throughout, until};
use holdfast_e2e::lab::{Lab, traffic};

use crate::witness::{Answers, Clients};
use crate::{apply_pools, block, run_block, uninstall};

const POOL: &str = r#"---
{apiVersion: cilium.io/v2, kind: CiliumLoadBalancerIPPool, metadata: {name: lan}, spec: {blocks: [{cidr: 192.0.2.64/27}, {cidr: "2001:db8::100/120"}]}}
"#;
const POLICY: &str = r#"---
{apiVersion: cilium.io/v2alpha1, kind: CiliumL2AnnouncementPolicy, metadata: {name: lan}, spec: {loadBalancerIPs: true, interfaces: ["^eth0$"]}}
"#;
/// Each Service, and the node of its pod.
const SERVICES: [(&str, &str); 3] = [("web", "n1"), ("shop", "n2"), ("mail", "n3")];

fn lease(lab: &Lab, service: &str, field: &str) -> String {
    let name = format!("cilium-l2announce-default-{service}");
    let arguments = format!("get lease -n kube-system {name} -o jsonpath='{{.spec.{field}}}'");
    lab.api.try_kubectl(&arguments, "").out
}

#[test]
fn from_l2_announcements_and_back_every_address_keeps_its_node_and_its_connections() {
    real::operator().unwrap_or_else(|missing| panic!("{missing}"));
    scenario_with_cgroups(|| {
        let settings = Settings { l2_announcements: true, ..Settings::default() };
        let cluster = CiliumLab::start(Flavour::Real, settings);
        let lab = &cluster.lab;
        real::restart_operator(lab, true);
        lab.api.apply(POOL);
        for (name, pod_node) in SERVICES {
            cluster.create_service(name, "", pod_node);
            until("Cilium gives it two addresses", || {
                assert_eq!(lab.run.crashed(), [], "a program has ended");
                lab.api.published(name).len() == 2
            });
        }
        lab.api.apply(POLICY);
        let mut holders = Vec::new();
        for (name, _) in SERVICES {
            let node = found("a node announces them", || {
                Some(lease(lab, name, "holderIdentity")).filter(|node| !node.is_empty())
            });
            holders.extend(lab.api.published(name).into_iter().map(|ip| (ip, node.clone())));
        }
        let holders = Vec::from_iter(holders.iter().map(|(ip, node)| (&**ip, &**node)));
        let addresses = Vec::from_iter(holders.iter().map(|(address, _)| *address));
        for address in &addresses {
            until(&format!("{address} answers"), || traffic::answerer(address).is_some());
        }
        let published = || SERVICES.map(|(name, _)| lab.api.published(name));
        let before = published();
        let answers = Answers::record(&addresses);
        let clients = Clients::start(CLIENT, &addresses, None);

        run_block(lab, "Steps", 0);
        real::restart_operator(lab, false);
        apply_pools(lab);
        lab.await_holdfast("preflight", 0, &[]);
        for (address, node) in &holders {
            until(&format!("{address} is on {node}"), || lab.settled(&[address]) == *node);
        }
        run_block(lab, "Steps", 1);
        throughout(seconds(15), "every Service keeps its addresses", || published() == before);
        run_block(lab, "Steps", 2);
        lab.api.kubectl("holdfast tidy --yes");
        assert!(!lab.api.kubectl("get leases -A").contains("l2announce"));
        throughout(seconds(10), "every Service keeps its addresses", || published() == before);

        run_block(lab, "Back to Cilium", 0);
        for (name, _) in SERVICES {
            until("Cilium renews its Lease", || !lease(lab, name, "renewTime").is_empty());
        }
        uninstall(lab, &block("Back to Cilium", 1));
        real::restart_operator(lab, true);
        cluster.create_service("new", "", "n1");
        assert!(lab.addresses_of("new").iter().all(|new| !addresses.contains(&new.as_str())));
        assert_eq!(published(), before);
        assert!(addresses.iter().all(|address| lab.holders(address).is_empty()));
        answers.assert_only(&holders);
        net::ip(CLIENT, "neigh flush all");
        clients.assert_undisturbed();
    });
}
