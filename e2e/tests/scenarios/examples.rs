//! The examples in the docs and in `config/examples` work as written.

use holdfast_e2e::lab::cilium::{self, CiliumLab, Flavour, Settings};
use holdfast_e2e::lab::manual::blocks;
use holdfast_e2e::lab::tools;

use crate::prelude::*;

#[test]
fn every_example_applies_and_its_services_and_egress_are_served() {
    scenario(|| {
        let cluster =
            CiliumLab::start(Flavour::StandIn, Settings { dmz: true, ..Settings::default() });
        let lab = &cluster.lab;
        lab.api.kubectl("label node n1 edge=true");
        let pages = [
            "README.md",
            "docs/services.md",
            "docs/connections.md",
            "docs/egress.md",
            "docs/cilium.md",
            "docs/failover.md",
            "docs/bgp.md",
            "docs/control-plane.md",
        ];
        let example =
            std::fs::read_to_string(tools::repository().join("config/examples/first-service.yaml"))
                .unwrap();
        for manifests in
            pages.map(|page| blocks(page, "yaml").join("---\n")).into_iter().chain([example])
        {
            let file = tools::write("example.yaml", manifests);
            for object in lab.api.kubectl(&format!("apply -f {file} -o name")).lines() {
                match object.split_once('/').unwrap() {
                    ("service", name) => {
                        lab.addresses_of(name);
                    }
                    ("vippool.holdfast.dev", name) => {
                        lab.await_condition(Kind::Pool, name, "Ready", &["True"])
                    }
                    ("ciliumegressgatewaypolicy.cilium.io", name) => {
                        let address =
                            if name.ends_with("v6") { "2001:db8::51" } else { "192.0.2.51" };
                        cilium::outside::await_source(&lab.nodes, address);
                        lab.await_condition(
                            Kind::Assignment,
                            &name_of(address),
                            "PoliciesMatch",
                            &["True"],
                        );
                    }
                    _ => {}
                }
            }
            lab.api.kubectl(&format!("delete -f {file}"));
        }
    });
}

#[test]
fn the_routers_accept_their_examples() {
    scenario(|| {
        let [bird, frr] = ["bird", "frr"]
            .map(|router| tools::write(router, blocks("docs/bgp.md", router).concat()));
        net::shell(SWITCH, &format!("bird -p -c {bird}; vtysh --dryrun --inputfile {frr}"));
    });
}
