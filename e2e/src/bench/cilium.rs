//! How long egress traffic is lost beside the real Cilium agent.

use std::time::Duration;

use holdfast_cluster::call::Kind;

use super::{IPV4_SERVICE, Times, pause_at_random, row};
use crate::lab::api::items;
use crate::lab::cilium::{CiliumLab, Flavour, Settings, outside, real};
use crate::lab::wait::{self, millis, seconds};

const EGRESS: &str = "192.0.2.51";
const ROUNDS: usize = 7;

/// Puts all `count` addresses on n1, with two standbys each.
fn gather(cluster: &CiliumLab, count: usize) {
    let api = &cluster.lab.api;
    let all = |is: &dyn Fn(&serde_json::Value) -> bool| {
        api.list(Kind::Assignment).iter().filter(|found| is(found)).count() == count
    };
    api.kubectl("annotate node n2 n3 holdfast.dev/drain=true");
    wait::until("n1 has them all", || {
        all(&|found| found["spec"]["holder"] == "n1" && found["status"]["holder"] == "n1")
    });
    api.kubectl("annotate node n2 n3 holdfast.dev/drain-");
    wait::until("all have standbys", || all(&|found| items(&found["spec"]["standbys"]).len() == 2));
    outside::await_source(&cluster.lab.nodes, EGRESS);
}

/// The longest outage that the pods of n2 and n3 see, in each round.
fn outages(cluster: &CiliumLab, count: usize, fault: impl Fn(), mend: impl Fn()) -> Times {
    let round = |_| {
        gather(cluster, count);
        pause_at_random(seconds(4));
        let streams = ["n2", "n3"].map(|node| outside::stream(node, EGRESS, millis(2)));
        fault();
        // A planned move can lose packets after the first answer from the new gateway, and nothing
        // here may load the API.
        std::thread::sleep(seconds(3));
        let outage = streams.into_iter().map(|stream| stream.finish()[0].outage).max().unwrap();
        wait::until("every move is confirmed", || {
            cluster
                .lab
                .api
                .list(Kind::Assignment)
                .iter()
                .all(|found| found["spec"]["holder"] != "n1")
        });
        mend();
        outage
    };
    (0..ROUNDS).map(round).collect()
}

pub fn egress(trigger: Duration) {
    if let Err(missing) = real::folder() {
        return row(
            "Egress beside Cilium",
            format!("not measured: {}", missing.replace('\n', "; ")),
        );
    }
    let cluster = CiliumLab::start(Flavour::Real, Settings { trigger, ..Settings::default() });
    let lab = &cluster.lab;
    // The Services' addresses sort before the egress address, so that no order favours it by
    // chance.
    lab.apply_pool(
        "all",
        &format!(
            "addresses: [100.64.0.0/16], interface: eth0, egress: [{{name: a, address: {EGRESS}}}]"
        ),
    );
    cluster.follow(EGRESS);
    gather(&cluster, 1);
    outside::forget();

    let cut = |count| outages(&cluster, count, || cluster.cut("n1"), || cluster.heal("n1"));
    row(&format!("Cilium's trigger at {trigger:?}: the gateway is cut off"), cut(1));
    let planned =
        outages(&cluster, 1, || lab.edit(Kind::Assignment, EGRESS, "spec: {successor: n2}"), || {});
    row("... a planned move", planned);
    for number in 0..300 {
        lab.create_service(&format!("s{number}"), IPV4_SERVICE);
    }
    row("... it is cut off, and also held 300 Services' addresses", cut(301));
    row(
        "... the sources that the outside saw",
        format!("{:?}", outside::sources_of_selected_pods()),
    );
}
