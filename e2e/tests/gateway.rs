//! The real Traefik as a Gateway API controller, by `make test-gateway`.

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::net::{self, CLIENT};
use holdfast_e2e::lab::sandbox::scenario;
use holdfast_e2e::lab::wait::until;
use holdfast_e2e::lab::{ADMIN_TOKEN, Lab, POOL, pods, service, tools, traffic};
use serde_json::json;

const ADDRESSES: [&str; 2] = ["192.0.2.70", "2001:db8::170"];
const PORT: u16 = 8000;
const OBJECTS: &str = "---
{apiVersion: gateway.networking.k8s.io/v1, kind: GatewayClass, metadata: {name: traefik},
 spec: {controllerName: traefik.io/gateway-controller}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: public},
 spec: {gatewayClassName: traefik, listeners: [{name: web, protocol: HTTP, port: 8000}]}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: moved},
 spec: {parentRefs: [{name: public}],
        rules: [{filters: [{type: RequestRedirect, requestRedirect: {hostname: moved.test}}]}]}}
";

fn is_routed(address: &str) -> bool {
    let url = format!("http://{}/", traffic::at(address, traffic::PORT));
    let said = net::try_shell(CLIENT, &format!("curl --noproxy '*' -sig --max-time 1 '{url}'"));
    said.out.contains("moved.test")
}

#[test]
fn traefiks_gateway_has_the_address_and_fails_over() {
    let contents = [
        ("traefik", "Traefik's program"),
        ("crds", "the folder config/crd/standard of the Gateway API's source"),
    ];
    let folder = tools::folder_of("GATEWAY_DIR", "Traefik and the Gateway API", &contents)
        .unwrap_or_else(|missing| panic!("{missing}"));
    scenario(|| {
        let lab = Lab::start();
        lab.api.kubectl(&format!("apply --server-side -f '{}'", folder.join("crds").display()));
        lab.api.kubectl("wait --for=condition=Established crd --all");
        lab.api.apply(OBJECTS);
        lab.apply_pool("lan", POOL);
        // Traefik's chart makes this Service, and gives Traefik these arguments.
        lab.serve_everywhere("traefik");
        for family in ["ipv4", "ipv6"] {
            let slice = Kind::EndpointSlice.named(format!("traefik-{family}")).within("default");
            lab.api.must(slice.patch(json!({"ports": [{"name": "tcp", "port": PORT}]})));
        }
        let request = format!("holdfast.dev/addresses: '{}'", ADDRESSES.join(","));
        lab.api.must(service("traefik", &format!("metadata: {{annotations: {{{request}}}}}")));
        let kubeconfig = lab.kubeconfig("traefik", ADMIN_TOKEN);
        for node in &lab.nodes {
            let mut command = std::process::Command::new(folder.join("traefik"));
            command.env_clear().env("KUBECONFIG", &kubeconfig).args([
                &format!("--entryPoints.web.address=:{PORT}"),
                "--providers.kubernetesGateway",
                "--providers.kubernetesGateway.statusAddress.service.name=traefik",
                "--providers.kubernetesGateway.statusAddress.service.namespace=default",
            ]);
            lab.run.launch(&pods::host(node), "traefik", command);
        }
        until("the Gateway's status has the addresses", || {
            lab.api.kubectl("get gateway public -o 'jsonpath={.status.addresses[*].value}'")
                == ADDRESSES.join(" ")
        });
        until("the route works", || (0..9).all(|_| ADDRESSES.into_iter().all(is_routed)));

        let holder = lab.settled(&ADDRESSES);
        lab.crash(&holder);
        lab.moved(&ADDRESSES, &[&holder]);
        // The dead node's Traefik is still an endpoint.
        assert!((0..20).all(|_| ADDRESSES.into_iter().all(is_routed)));
    });
}
