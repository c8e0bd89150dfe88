//! From kube-vip and back. Its cloud provider does not run: the Services have what that writes.

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::api_connection::ApiConnection;
use holdfast_e2e::lab::cilium::{SELECTED_APP, outside, selected_pod};
use holdfast_e2e::lab::kube_vip::{self, KubeVip};
use holdfast_e2e::lab::net::{self, CLIENT, LAN, MANAGEMENT};
use holdfast_e2e::lab::sandbox::scenario;
use holdfast_e2e::lab::wait::{millis, seconds, throughout, until, within};
use holdfast_e2e::lab::{
    API_PORT, API_VIPS, Lab, STATIC_POD, Setup, V4, V6, manual, service, traffic,
};
use serde_json::json;

use crate::witness::{Answers, Clients};
use crate::{apply_pools, block, run, run_block, uninstall};

const API: &str = API_VIPS[0];
const FLAGS: &str =
    "--interface eth0 --address 192.0.2.40 --controlplane --services --arp --leaderElection";
/// The addresses of two Services whose pod leaves with them.
const EGRESS: [&str; 2] = ["192.0.2.66", "2001:db8::102"];
const SERVICES: [&str; 3] = ["web", "out4", "out6"];
/// The node of that pod. Holdfast would not choose it for every address by itself.
const LEADER: &str = "n2";

fn start_lab() -> Lab {
    kube_vip::program().unwrap_or_else(|missing| panic!("{missing}"));
    let api_arguments = kube_vip::API_ARGUMENTS;
    Setup { control_plane: true, holdfast: false, api_arguments, ..Setup::default() }.start()
}

fn create_services(lab: &Lab) {
    lab.api.kubectl("create configmap kubevip -n kube-system --from-literal=range-global=192.0.2.64-192.0.2.70,2001:db8::100-2001:db8::106");
    let metadata = |addresses: &str, more: &str| {
        format!(
            "metadata: {{finalizers: [service.kubernetes.io/load-balancer-cleanup], annotations: {{kube-vip.io/loadbalancerIPs: '{addresses}', {more}}}}}"
        )
    };
    lab.create_service("web", &metadata(&format!("{V4},{V6}"), ""));
    outside::start();
    let ips = lab.start_pod(LEADER, &selected_pod(LEADER), SELECTED_APP);
    for (place, family, more) in [(0, "IPv4", ""), (1, "IPv6", "kube-vip.io/egress-ipv6: 'true'")] {
        let name = SERVICES[1 + place];
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": name}},
            "addressType": family,
            "endpoints": [{"addresses": [ips[place]], "nodeName": LEADER, "conditions": {"ready": true, "serving": true}}],
        });
        lab.api.must(Kind::EndpointSlice.named(name).within("default").create(slice));
        let spec = format!(
            "spec: {{ipFamilyPolicy: SingleStack, ipFamilies: [{family}], externalTrafficPolicy: Local, selector: {{app: {SELECTED_APP}}}}}"
        );
        let metadata = metadata(EGRESS[place], &format!("kube-vip.io/egress: 'true', {more}"));
        lab.api.must(service(name, &format!("{metadata}, {spec}")));
    }
}

/// Has kube-vip serve everything, with the Service `web` on `web_node`. Returns each address's node.
fn serve(lab: &Lab, kube_vip: &KubeVip, web_lease: &str, web_node: &'static str) -> Holders {
    create_services(lab);
    kube_vip.elect("kube-system/plndr-cp-lock", "n3");
    kube_vip.elect(web_lease, web_node);
    for node in &lab.nodes {
        kube_vip.start(node);
    }
    let holders =
        [(API, "n3"), (V4, web_node), (V6, web_node), (EGRESS[0], LEADER), (EGRESS[1], LEADER)];
    await_on(LAN.link, &holders);
    lab.await_proxies(&[V4, V6]);
    for address in EGRESS {
        outside::await_source(&[LEADER], address);
    }
    outside::forget();
    holders
}

type Holders = [(&'static str, &'static str); 5];

/// Waits until each node has its address on this link. kube-vip uses the LAN's, and Holdfast `lo`.
fn await_on(link: &str, holders: &Holders) {
    for (address, node) in holders {
        until(&format!("{node} has {address} on {link}"), || {
            net::addresses(node).contains(&(address.parse().unwrap(), link.into()))
        });
    }
}

/// Steps 1 to 5.
fn adopt(lab: &Lab) {
    lab.start_holdfast();
    run_block(lab, "Steps", 0);
    apply_pools(lab);
    lab.await_holdfast("preflight", 0, &["control-plane yes"]);
}

fn start_static_pod(lab: &Lab, node: &str) {
    let mut pod = lab.confined(node, STATIC_POD);
    pod.args(["bootstrap", "--address", API, "--state-dir", &lab.state_dir(node)]);
    lab.run.launch(node, STATIC_POD, pod);
}

fn tables(node: &str) -> String {
    net::nft(node, "list tables")
}

/// Step 8, with the commands that `tidy` gives.
fn tidy(lab: &Lab) {
    lab.api.kubectl("holdfast tidy --yes || [ $? = 3 ]");
    for task in lab.api.try_kubectl("holdfast tidy --yes", "").errors.lines() {
        assert!(task.contains(&format!("On node {LEADER}")), "{task}");
        net::shell(LEADER, manual::cure(task));
    }
    lab.await_holdfast("tidy --yes", 0, &["Nothing is left behind"]);
    assert!(lab.nodes.iter().all(|node| !tables(node).contains("kube_vip")));
    let left = lab.api.kubectl("get leases,services -A -o json");
    assert!(["plndr", "kubevip-", "load-balancer-cleanup"].iter().all(|mark| !left.contains(mark)));
}

fn there_and_back(arguments: &str, web_lease: &str, web_node: &'static str) {
    let lab = start_lab();
    let has_static_pods = arguments.starts_with("pod");
    let kube_vip = KubeVip::install(&lab, &format!("{arguments} {FLAGS}"));
    let holders = serve(&lab, &kube_vip, web_lease, web_node);
    let published = || SERVICES.map(|name| lab.api.published(name));
    let before = published();
    // With an election for each Service, kube-vip's labels make it drop a dual-stack Service.
    let has_labels = arguments.contains("--enableNodeLabeling");
    let is_labelled = || {
        lab.api.kubectl(&format!("get nodes -l kube-vip.io/has-ip={API} -o name")) == "node/n3\n"
    };
    let answers = Answers::record(&holders.map(|(address, _)| address));
    let mut clients = vec![Clients::start(CLIENT, &[V4, V6], None)];
    for source in EGRESS {
        let server = outside::address(source);
        clients.push(Clients::start(&selected_pod(LEADER), &[&server], Some(source)));
    }
    let mut api_connection = ApiConnection::open(CLIENT, traffic::at(API, API_PORT));

    adopt(&lab);
    throughout(seconds(5), "kube-vip keeps its label", || !has_labels || is_labelled());
    run_block(&lab, "Steps", 1);
    await_on("lo", &holders);
    // The leaders come first, which is the worst order.
    for node in [LEADER, "n3", "n1"] {
        kube_vip.stop(node);
        if has_static_pods {
            start_static_pod(&lab, node);
        }
    }
    tidy(&lab);
    for (address, node) in holders {
        assert_eq!(lab.settled(&[address]), node);
    }
    until("Holdfast has the label there", is_labelled);
    assert_eq!(published(), before);
    api_connection.ask().unwrap();

    let annotation = "annotation=kube-vip.io/loadbalancerIPs";
    run(
        &lab,
        &block("The way back", 0).replace("annotation=metallb.io/loadBalancerIPs", annotation),
    );
    run_block(&lab, "Back to kube-vip", 0);
    for node in &lab.nodes {
        if has_static_pods {
            lab.run.stop(node, STATIC_POD);
        }
        kube_vip.start(node);
    }
    await_on(LAN.link, &holders);
    let server = format!("SERVER=https://{}:{API_PORT}\n", MANAGEMENT.ips("n1")[0]);
    uninstall(&lab, &(server + &block("Back to kube-vip", 1)));
    throughout(seconds(3), "kube-vip has its label again", || !has_labels || is_labelled());
    for (address, node) in holders {
        assert!(!net::addresses(node).contains(&(address.parse().unwrap(), "lo".into())));
    }
    assert_eq!(published(), before);
    for node in &lab.nodes {
        assert!(!tables(node).contains("holdfast"), "{node} has {}", tables(node));
    }
    api_connection.ask().unwrap();
    clients.into_iter().for_each(Clients::assert_undisturbed);
    assert_eq!(outside::sources_of_selected_pods(), EGRESS.map(String::from).into());
    answers.assert_only(&holders);
}

#[test]
fn from_a_daemon_set_and_back_every_address_keeps_its_node_and_its_connections() {
    scenario(|| {
        there_and_back(
            "daemonset --inCluster --taint --enableNodeLabeling",
            "kube-system/plndr-svcs-lock",
            LEADER,
        )
    });
}

#[test]
fn from_static_pods_with_an_election_for_each_service_and_back_they_do_too() {
    scenario(|| there_and_back("pod --servicesElection", "default/kubevip-web", "n1"));
}

/// Each pod that stops then leaves its addresses to the next.
#[test]
fn static_pods_that_are_replaced_with_their_leases_untaken_leave_one_holder() {
    scenario(|| {
        let lab = start_lab();
        let kube_vip = KubeVip::install(&lab, &format!("pod {FLAGS}"));
        let holders = serve(&lab, &kube_vip, "kube-system/plndr-svcs-lock", LEADER);
        let addresses = holders.map(|(address, _)| address);
        adopt(&lab);
        for node in [LEADER, "n3"] {
            kube_vip.stop(node);
            start_static_pod(&lab, node);
            // No other node has the pod of the Services for egress.
            for address in [API, V4, V6] {
                until(&format!("another kube-vip has {address}"), || {
                    let on_link = (address.parse().unwrap(), LAN.link.into());
                    lab.nodes.iter().any(|node| net::addresses(node).contains(&on_link))
                });
            }
            let has_one_holder = || addresses.iter().all(|it| lab.holders(it).len() == 1);
            within(millis(1000), "Holdfast has let go", || has_one_holder().then_some(()));
            throughout(seconds(4), "each address has one holder", has_one_holder);
        }
        kube_vip.stop("n1");
        for address in addresses {
            lab.settled(&[address]);
        }
        for address in EGRESS {
            outside::await_source(&[LEADER], address);
        }
    });
}
