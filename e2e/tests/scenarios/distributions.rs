//! The recipes of docs/distributions.md, against API servers that refuse anonymous requests. The
//! distributions themselves do not run here, so each node gets the files that they would have
//! written.

use holdfast_e2e::lab::sandbox::WORK;

use crate::prelude::*;

const PAGE: &str = "docs/distributions.md";
const VIP: &str = API_VIPS[0];

/// The text, with the node's `/etc` and `/var/lib` in the lab's folder.
fn on_disk(node: &str, text: &str) -> String {
    text.replace("/var/lib/", &format!("{WORK}/{node}/var/lib/"))
        .replace(" /etc/", &format!(" {WORK}/{node}/etc/"))
        .replace(">/etc/", &format!(">{WORK}/{node}/etc/"))
}

fn read(node: &str, path: &str) -> Value {
    serde_saphyr::from_str(&std::fs::read_to_string(format!("{WORK}/{node}/{path}")).unwrap())
        .unwrap()
}

/// Runs the section's commands on the node, and returns the static pod that they have written.
fn follow(heading: &str, node: &str) -> Value {
    let commands = on_disk(node, &manual::blocks_under(PAGE, heading, "sh")[0]);
    net::shell(
        node,
        &format!("cd {WORK}/{node}\ntalosctl() {{ :; }}\nkubectl() {{ :; }}\n{commands}"),
    );
    match heading {
        "RKE2" | "k3s" => {
            let name = heading.to_lowercase();
            assert_eq!(
                read(node, &format!("etc/rancher/{name}/config.yaml.d/50-holdfast.yaml"))["tls-san+"],
                json!([VIP])
            );
            read(node, &format!("var/lib/rancher/{name}/agent/pod-manifests/holdfast.yaml"))
        }
        "Talos" => {
            let patch = read(node, "holdfast.yaml");
            let pod = patch["machine"]["pods"][0].clone();
            // Talos 1.14 refuses a patch that has `machine.kubelet`.
            assert_eq!(patch, json!({"machine": {"pods": [pod]}}));
            pod
        }
        _ => serde_saphyr::from_str(&text(
            &read(node, "holdfast.yaml")["spec"]["kubeadmConfigSpec"]["files"][0]["content"],
        ))
        .unwrap(),
    }
}

fn write_credentials(node: &str) {
    let mut commands = format!("cd {WORK}; mkdir -p /var/lib/kubelet/pki\n");
    commands += "cat client.crt client.key >/var/lib/kubelet/pki/kubelet-client-2026.pem\n";
    commands += "ln -s kubelet-client-2026.pem /var/lib/kubelet/pki/kubelet-client-current.pem\n";
    for agent in ["/var/lib/rancher/rke2/agent", "/var/lib/rancher/k3s/agent"] {
        commands += &format!("mkdir -p {agent}; cp ca.crt {agent}/server-ca.crt\n");
        commands += &format!(
            "cp client.crt {agent}/client-kube-proxy.crt; cp client.key {agent}/client-kube-proxy.key\n"
        );
    }
    net::shell(node, &on_disk(node, &commands));
}

fn start(lab: &Lab, node: &str, pod: &Value) {
    let container = &pod["spec"]["containers"][0];
    let arguments: Vec<_> = items(&container["args"]).iter().map(text).collect();
    for (_, path) in arguments.iter().filter_map(|argument| argument.split_once("=/")) {
        let is_mounted = |mount: &Value| format!("/{path}").starts_with(&text(&mount["mountPath"]));
        assert!(
            items(&container["volumeMounts"]).iter().any(is_mounted),
            "/{path} is not mounted: {pod}"
        );
    }
    let mut command = lab.confined(node, STATIC_POD);
    command.args(arguments.iter().map(|argument| on_disk(node, argument)));
    lab.run.launch(node, STATIC_POD, command);
}

#[test]
fn each_recipes_static_pods_alone_serve_the_api_and_the_ports_that_nodes_need() {
    scenario(|| {
        let lab = Setup {
            nodes: 2,
            control_plane: true,
            anonymous: false,
            holdfast: false,
            ..Setup::bare()
        }
        .start();
        lab.api.kubectl("create serviceaccount default -n kube-system");
        for node in &lab.nodes {
            write_credentials(node);
            for port in [22, 9345, 50001] {
                pods::serve(node, node, traffic::at("::", port));
            }
        }
        for (heading, extra_ports) in [("RKE2", &[9345][..]), ("k3s", &[]), ("Talos", &[50001])] {
            for node in &lab.nodes {
                let pod = follow(heading, node);
                assert_eq!(
                    lab.api.try_kubectl("create --dry-run=server -f -", &pod.to_string()).code,
                    Some(0),
                    "{pod}"
                );
                start(&lab, node, &pod);
            }
            until(&format!("{heading}'s static pods serve the API"), || {
                lab.is_ready_at(CLIENT, traffic::at(VIP, API_PORT))
            });
            let open: Vec<_> = [22, 9345, 50001]
                .into_iter()
                .filter(|port| traffic::ask(CLIENT, VIP, *port).is_some())
                .collect();
            assert_eq!(open, extra_ports, "{heading}");

            // The pool keeps the same ports open once the agents have the address.
            lab.api.apply(&manual::blocks_under(PAGE, heading, "yaml")[0]);
            let control_plane = &lab.api.get(Kind::Pool, "control-plane")["spec"]["controlPlane"];
            assert_eq!(
                (&control_plane["addresses"], json!(items(&control_plane["extraPorts"]))),
                (&json!([VIP]), json!(extra_ports))
            );
            for node in &lab.nodes {
                lab.run.kill(node, STATIC_POD);
                net::shell(node, "holdfast-agent clean");
            }
        }
        // `make test-kubeadm` runs this pod on real clusters.
        let kubeadms = net::shell("n1", &format!("holdfast-agent manifest --address {VIP}"));
        assert_eq!(
            follow("Cluster API", "n1"),
            serde_saphyr::from_str::<Value>(&kubeadms).unwrap()
        );
    });
}

#[test]
fn a_service_that_servicelb_has_left_gets_an_address_and_can_be_deleted() {
    scenario(|| {
        let lab = Setup { holdfast: false, ..Setup::bare() }.start();
        let finalizers =
            "[service.kubernetes.io/load-balancer-cleanup, svccontroller.k3s.cattle.io/daemonset]";
        lab.create_service(
            "traefik",
            &format!("metadata: {{finalizers: {finalizers}}}, spec: {{{ONLY_V4}}}"),
        );
        let status =
            json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}]}});
        lab.api.must(Kind::Service.named("traefik").within("default").patch_status_at("", status));
        lab.apply_pool("lan", POOL);
        lab.start_holdfast();
        until("it is left to the other load balancer", || {
            lab.api.events("traefik").contains("OtherController")
        });

        lab.api.shell(&manual::blocks_under(PAGE, "k3s", "sh")[1].replace("tidy", "tidy --yes"));
        until("it has an address of the pool", || lab.api.published("traefik") == [V4]);
        lab.api.kubectl("delete service traefik --timeout=20s");
    });
}
