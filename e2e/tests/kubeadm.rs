//! Real kubeadm clusters, by `make test-kubeadm`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_cluster::call::Kind;
use holdfast_e2e::kubeadm::{IMAGE, Kubeadm};
use holdfast_e2e::lab::api;
use holdfast_e2e::lab::cilium::outside;
use holdfast_e2e::lab::judge::{ConnectionSet, Traffic};
use holdfast_e2e::lab::net::{self, CLIENT, FAR, LAN, SWITCH};
use holdfast_e2e::lab::routers::{ASN, Make, NODES_ASN, Router, next_hops};
use holdfast_e2e::lab::sandbox::WORK;
use holdfast_e2e::lab::sandbox::scenario_with_cgroups as scenario;
use holdfast_e2e::lab::wait::{found, millis, seconds, throughout, until, within};
use holdfast_e2e::lab::{API_VIPS, Lab, V4, manual, service, traffic};

const WORKLOADS: &str = "-n holdfast-system daemonset/holdfast-agent deployment/holdfast-operator";

fn install(lab: &Lab) {
    lab.api.kubectl("apply -k config");
    lab.api.kubectl("wait --for=condition=Established crds --all");
}

fn await_workloads(lab: &Lab) {
    lab.api.kubectl(&format!("rollout status --timeout=240s {WORKLOADS}"));
}

/// Runs `work`, and checks something all the while.
fn meanwhile(work: impl FnOnce(), what: &str, holds: impl Fn() -> bool + Sync) {
    let (done, finished) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let holds = &holds;
        scope.spawn(move || {
            while finished.recv_timeout(millis(100))
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                assert!(holds(), "it is no longer so that {what}");
            }
        });
        let _done = done;
        work();
    });
}

fn kubectl_works(lab: &Lab) {
    let write = "--request-timeout=3s annotate --overwrite namespace default touched=$(date +%N)";
    within(seconds(240), "kubectl works", || {
        (lab.api.try_kubectl(write, "").code == Some(0)).then_some(())
    });
}

#[test]
fn three_nodes_from_init_through_upgrade_and_power_cut_to_uninstall() {
    scenario(|| {
        let vip = API_VIPS[0];
        let cluster = Kubeadm::boot(3, vip, "");
        let lab = cluster.init("nftables");
        let stays = || ["n1", "n2", "n3"].map(|node| net::has(node, vip)) == [true, false, false];
        meanwhile(
            || ["n2", "n3"].into_iter().for_each(|node| cluster.join_control_plane(node)),
            "only the first node has the address",
            stays,
        );
        assert!(["n2", "n3"].iter().all(|node| !cluster.logs(node, 100).contains("holding")));

        let take_over = || {
            install(lab);
            lab.apply_pool(
                "lan",
                &format!(
                    "addresses: [{V4}], controlPlane: {{addresses: [{vip}], loadBalance: true}}"
                ),
            );
            await_workloads(lab);
            assert_eq!(lab.settled(&[vip]), "n1");
        };
        meanwhile(take_over, "the address stays through the install", stays);
        assert!(
            lab.api.kubectl("get nodes").matches("NotReady").count() == 3,
            "Holdfast runs before any CNI"
        );

        cluster.install_cni();
        cluster.deploy_web();
        let ports = "[{name: tcp, port: 80, targetPort: 8080}, {name: udp, protocol: UDP, port: 80, targetPort: 8080}]";
        lab.api.must(service(
            "web",
            &format!(
                "spec: {{ipFamilyPolicy: SingleStack, selector: {{app: web}}, ports: {ports}}}"
            ),
        ));
        lab.await_proxies(&[V4]);
        let holder = lab.settled(&[V4]);
        let traffic = Traffic::to(&[V4]);
        let upgrade = || {
            lab.api.kubectl(&format!("rollout restart {WORKLOADS}"));
            await_workloads(lab);
        };
        meanwhile(upgrade, "the address stays through an upgrade", stays);
        traffic.assert_unbroken(&[&holder]);

        // The node that dies may run one of them.
        let both = "--for=jsonpath='{.status.readyReplicas}'=2 --timeout=60s";
        lab.api.kubectl(&format!("wait -n holdfast-system deployment/holdfast-operator {both}"));
        let leader = cluster.nodes.iter().find(|node| cluster.is_etcd_leader(node)).unwrap();
        lab.move_to(&[vip], leader);
        cluster.power_off(leader);
        kubectl_works(lab);
        let heir = lab.moved(&[vip], &[leader]);
        assert_eq!(
            lab.api.kubectl(&format!("get nodes -o name -l kube-vip.io/has-ip={vip}")),
            format!("node/{heir}\n")
        );

        for node in &cluster.nodes {
            cluster.power_off(node);
        }
        for node in &cluster.nodes {
            cluster.power_on(node);
        }
        kubectl_works(lab);
        // What was stored before the cut still looks healthy.
        let renewals = || {
            let leases = lab
                .api
                .list(Kind::Lease)
                .into_iter()
                .filter(|lease| lease["metadata"]["namespace"] == "holdfast-system");
            leases.map(|lease| api::text(&lease["spec"]["renewTime"])).collect::<Vec<_>>()
        };
        let stored = renewals();
        within(seconds(240), "every Lease is renewed", || {
            renewals().iter().all(|time| !stored.contains(time)).then_some(())
        });
        await_workloads(lab);
        within(seconds(240), "the doctor is content", || {
            (lab.api.try_kubectl("holdfast doctor", "").code == Some(0)).then_some(())
        });
        let holder = lab.settled(&[vip]);
        let server = lab.settled(&[V4]);
        Traffic::to(&[V4]).assert_served_by(&[&server]);

        meanwhile(
            || drop(lab.api.kubectl("holdfast uninstall --yes")),
            "the static pod keeps the address",
            || net::has(&holder, vip),
        );
        for node in &cluster.nodes {
            let kernel = net::shell(
                node,
                "ip -brief address; ip rule; ip route show table all; nft list tables",
            );
            assert!(
                !kernel.contains(V4)
                    && !kernel.contains("fwmark")
                    && !kernel.contains("holdfast\n"),
                "{kernel}"
            );
        }
        assert!(
            !lab.api
                .kubectl("get nodes,services -o json")
                .replace("localhost/holdfast", "")
                .replace("holdfast.dev/last-addresses", "")
                .contains("holdfast")
        );
        assert!(lab.api.published("web").is_empty());
        until("nothing of ours is left", || {
            !lab.api
                .kubectl("get namespaces,crds,clusterroles,validatingadmissionpolicies -o name")
                .contains("holdfast")
        });

        lab.api.shell("helm install holdfast config/chart");
        await_workloads(lab);
        let operators = "get -n holdfast-system deployment/holdfast-operator -o jsonpath={.status.readyReplicas}";
        until("the operator has given itself a second replica", || {
            lab.api.kubectl(operators) == "2"
        });
    });
}

/// Each pod of `web` is seen outside at this source, and at no other.
fn assert_pods_leave_with(cluster: &Kubeadm, source: &str) {
    let pods = cluster.web_pods();
    assert_eq!(pods.len(), 3);
    for pod in pods.iter().map(|pod| cluster.enter(pod)) {
        let answer = found("the pod reaches the outside", || {
            traffic::ask(&pod, &outside::address(source), traffic::PORT)
        });
        assert_eq!(answer.client, source, "{pod}");
    }
}

#[test]
fn the_readme_leads_from_the_install_to_a_service_egress_a_rolling_update_and_a_drain() {
    scenario(|| {
        let cluster = Kubeadm::boot_plain(3, &LAN.ips("n1")[0].to_string());
        let lab = cluster.init("iptables");
        cluster.join_as_worker("n2");
        cluster.join_as_worker("n3");
        cluster.install_cni();
        cluster.deploy_web();
        assert_eq!(
            BTreeSet::from_iter(
                cluster.web_pods().iter().map(|pod| api::text(&pod["spec"]["nodeName"]))
            )
            .len(),
            3
        );
        outside::start();

        // `make test-kubeadm` has built the image and the plugin.
        for line in manual::blocks_under("README.md", "Install", "sh")[0].lines() {
            match line.split(' ').next().unwrap() {
                "make" => assert!(line.contains(IMAGE)),
                "cargo" => assert!(line.contains("--path plugin")),
                "ctr" => {
                    for node in &cluster.nodes {
                        cluster.on(node, &format!("cd {WORK}; {line}"));
                    }
                }
                _ => print!("{}", lab.api.shell(line)),
            }
        }
        await_workloads(lab);
        let [pool_and_service, egress] =
            <[String; 2]>::try_from(manual::blocks_under("README.md", "Use", "yaml")).unwrap();
        lab.api.apply(&pool_and_service);
        assert_eq!(lab.addresses_of("web"), [V4]);
        lab.await_proxies(&[V4]);
        let holder = lab.settled(&[V4]);
        lab.await_holdfast("status", 0, &[&format!("default/web {holder}"), "Serving"]);
        let clients = [CLIENT, FAR].map(|from| Traffic::connections_every(from, &[V4], millis(20)));

        let address = "192.0.2.51";
        assert!(egress.contains(address));
        lab.api.apply(&egress);
        lab.settled(&[address]);
        until("every agent has its pod", || {
            lab.api.assignment(address)["status"]["selectedPods"] == 3
        });
        assert_pods_leave_with(&cluster, address);

        let bundle = format!("{WORK}/bundle.tar.gz");
        lab.api.kubectl(&format!("holdfast bundle {bundle}"));
        let of_n3 = lab
            .api
            .shell(&format!("tar -xzOf {bundle} --wildcards '*/logs/n3/*' '*/nodes/n3.txt'"));
        assert!(of_n3.contains("started") && of_n3.contains("cni0"), "{of_n3}");

        let commands = manual::blocks_under("README.md", "Use", "sh").concat();
        let (update, drain) = commands.split_at(commands.find("kubectl drain").unwrap());
        let old = cluster.web_pods();
        lab.api.shell(update);
        assert!(
            cluster
                .web_pods()
                .iter()
                .all(|pod| old.iter().all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]))
        );
        assert_pods_leave_with(&cluster, address);
        for traffic in clients {
            traffic.assert_unbroken(&[&holder]);
        }

        until("the old pods have gone", || {
            lab.api.kubectl("get pods -l app=web -o name").lines().count() == 3
        });
        assert!(drain.contains("n2"));
        lab.move_to(&[V4], "n2");
        lab.move_to(&[address], "n2");
        let mut connections = ConnectionSet::open(CLIENT, &[V4], traffic::PORT, 30).without("n2");
        let clients = [CLIENT, FAR].map(|from| Traffic::connections_every(from, &[V4], millis(20)));
        lab.api.shell(drain);
        lab.api.kubectl("rollout status --timeout=120s deployment/web");
        let heir = lab.moved(&[V4], &["n2"]);
        lab.moved(&[address], &["n2"]);
        connections.assert_alive();
        for traffic in clients {
            traffic.assert_unbroken(&["n2", &heir]);
        }
        assert_pods_leave_with(&cluster, address);
        assert_eq!(outside::sources_of_selected_pods(), [address.to_owned()].into());
    });
}

#[test]
fn one_node_on_ipv6_keeps_its_own_address_and_the_chart_installs_upgrades_and_drains() {
    scenario(|| {
        let vip = API_VIPS[1];
        let cluster = Kubeadm::boot(1, vip, "");
        let lab = cluster.init("nftables");
        let release = format!(
            "holdfast config/chart -n network --wait --timeout 4m --set 'pools.api.controlPlane.addresses={{{vip}}}'"
        );
        lab.api.shell(&format!("helm install {release} --create-namespace"));
        assert_eq!(lab.settled(&[vip]), "n1");

        let starts = || lab.api.events("n1").matches("Starting kubelet").count();
        let before = starts();
        cluster.on("n1", "systemctl restart kubelet");
        until("kubelet has started again", || starts() > before);
        let ips = || {
            lab.api.kubectl(
                "get nodes,pods -A -o jsonpath='{..addresses[0].address} {..podIP} {..hostIP}'",
            )
        };
        let own = net::LAN.ips("n1")[1].to_string();
        throughout(seconds(20), "the Node and its pods have the node's own address", || {
            ips().split_whitespace().all(|ip| ip == own)
        });
        assert_eq!(
            api::text(&lab.api.get(Kind::Node, "n1")["status"]["addresses"][0]["address"]),
            own
        );

        lab.api.shell(&format!("helm upgrade {release} --set log.level=debug"));
        lab.api.kubectl("rollout status --timeout=120s -n network deployment/holdfast-operator");
        lab.api.kubectl("drain n1 --ignore-daemonsets --timeout=120s");
        assert!(net::has("n1", vip));
        lab.api.kubectl("uncordon n1");
        lab.api.kubectl("rollout status --timeout=120s -n network deployment/holdfast-operator");
        lab.api.kubectl("holdfast uninstall --yes");
        until("only the namespace is left", || {
            let left = lab.api.kubectl(
                "get -n network all,leases,roles,serviceaccounts,pdb,clusterrolebindings -o name",
            );
            !left.contains("holdfast") && !left.contains("node.n1")
        });
        assert_eq!(lab.api.kubectl("get namespace network -o jsonpath={.status.phase}"), "Active");
    });
}

#[test]
fn with_bgp_a_joining_node_announces_nothing_until_it_serves_the_api() {
    scenario(|| {
        let vip = "198.18.0.40";
        let cluster = Kubeadm::boot(
            2,
            vip,
            &format!("--bgp-peer 192.0.2.254={ASN} --bgp-local-asn {NODES_ASN}"),
        );
        Router::of(Make::Bird).start(&cluster.machines, &cluster.nodes);
        let lab = cluster.init("nftables");
        assert_eq!(next_hops(vip), ["n1"]);
        // A server that has been ready is excused one slow answer from etcd.
        let has_served = AtomicBool::new(false);
        let serves = || {
            let ready = net::try_shell(
                SWITCH,
                "curl --fail --silent --insecure https://192.0.2.2:6443/readyz",
            )
            .code
                == Some(0);
            has_served.fetch_or(ready, Ordering::Relaxed) || ready
        };
        meanwhile(
            || cluster.join_control_plane("n2"),
            "n2 announces only what it serves",
            || (!net::has("n2", vip) && !next_hops(vip).contains(&"n2".into())) || serves(),
        );
        until("both announce", || next_hops(vip) == ["n1", "n2"]);
        kubectl_works(lab);
    });
}
