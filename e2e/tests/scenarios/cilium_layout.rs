//! Cilium reaches the API at the control plane's address, and the node that dies has that address,
//! the egress address and the operator's leader. `make test` runs this with the stand-in, and `make
//! test-cilium` with the real agent.

use std::sync::{Arc, Mutex};

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Change;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use holdfast_e2e::lab::cilium::{CiliumLab, Mode, OUTSIDE, Settings, outside};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR};
use holdfast_e2e::lab::wait::{found, millis, seconds, throughout, until};
use holdfast_e2e::lab::{API_SERVER, API_VIPS, traffic};

use crate::{FLAVOUR, cilium_scenario as scenario};

const VIP: &str = API_VIPS[0];

/// Cuts the node that has everything, and heals it. Its Cilium would hang for half a minute on its
/// dead connection, as would the others.
fn assert_egress_follows(cluster: &CiliumLab, holder: &str, source: &str, addresses: &[&str]) {
    cluster.gather_on(holder, addresses);
    outside::await_source(&cluster.lab.nodes, source);
    let stream = outside::stream("n3", source, millis(50));
    // A Cilium that is still at work would write to its connection, and so learn that it is dead.
    throughout(seconds(3), "the addresses stay", || cluster.lab.only(holder, addresses));
    cluster.cut(holder);
    let score = stream.finish().remove(0);
    println!("{score}");
    assert!(score.failed > 0 && score.misdirected == 0 && score.outage < seconds(5), "{score:?}");
    cluster.lab.moved(&[source], &[holder]);
    cluster.heal(holder);
    outside::await_source(&cluster.lab.nodes, source);
}

/// Kills every API server, cuts the holder, starts a server 20 s later, and heals the node.
pub fn lose_the_api_and_the_holder(cluster: &CiliumLab) {
    let lab = &cluster.lab;
    lab.nodes.iter().for_each(|node| lab.run.kill(node, API_SERVER));
    // The address may move while the servers die one after another.
    throughout(seconds(2), "every Cilium lives", || lab.run.crashed().is_empty());
    let holder = &found("a node has the address", || lab.holders(VIP).pop());
    cluster.cut(holder);
    throughout(seconds(18), "every Cilium lives", || lab.run.crashed().is_empty());
    let other = lab.other_than(&[holder]);
    lab.start_api_server(&other);
    until("the address serves", || lab.is_ready_at(&other, traffic::at(VIP, 6443)));
    lab.moved(&[VIP], &[holder]);
    cluster.heal(holder);
}

#[test]
fn egress_follows_the_control_planes_address_by_which_cilium_itself_reaches_the_api() {
    scenario(|| {
        let cluster = CiliumLab::start(FLAVOUR, Settings::of_users(Mode::BpfRouting));
        let lab = &cluster.lab;
        cluster.follow_control_plane();
        assert_egress_follows(&cluster, "n1", VIP, &[VIP]);

        lab.api.kubectl("delete ciliumegressgatewaypolicy out");
        let source = EGRESS[0];
        let entry =
            format!("name: a, address: {source}, {SELECTOR}, destinations: [{}]", OUTSIDE[0]);
        lab.apply_pool("out", &format!("egress: [{{{entry}}}]"));
        lab.settled(&[source]);
        cluster.gather_on("n2", &[VIP, source]);
        outside::await_source(&lab.nodes, source);
        throughout(seconds(3), "the addresses stay", || lab.only("n2", &[VIP, source]));
        // Versions of all kinds come from one counter in etcd.
        let writes = Arc::new(Mutex::new(Vec::new()));
        for kind in [Kind::Node, Kind::CiliumNode, Kind::CiliumPolicy] {
            let writes = writes.clone();
            lab.api.follow(lab.api.cluster.watch::<Plain>(kind, Scope::default()), move |change| {
                let objects = match change {
                    Change::Listed(all) => all,
                    Change::Applied(one) | Change::Deleted(one) => vec![one],
                };
                let version =
                    |found: &Plain| found.metadata.resource_version.parse::<u64>().unwrap();
                writes.lock().unwrap().extend(objects.iter().map(|found| (version(found), kind)));
            });
        }
        until("the objects are listed", || writes.lock().unwrap().len() >= 7);
        let before = writes.lock().unwrap().iter().max().unwrap().0;
        assert_egress_follows(&cluster, "n2", source, &[VIP, source]);
        let first = writes.lock().unwrap().iter().filter(|write| write.0 > before).min().copied();
        assert_eq!(first.unwrap().1, Kind::CiliumPolicy);

        cluster.gather_on("n1", &[VIP, source]);
        outside::await_source(&lab.nodes, source);
        outside::forget();
        lose_the_api_and_the_holder(&cluster);
        let back = std::time::Instant::now();
        outside::await_source(&lab.nodes, source);
        println!("every node's pods have egress {:.1?} after the heal", back.elapsed());
        assert_eq!(outside::sources_of_selected_pods(), [source.to_owned()].into());
        throughout(seconds(6), "every Cilium lives", || lab.run.crashed().is_empty());
    });
}
