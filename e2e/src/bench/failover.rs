//! The outage that a client sees when the holder is cut off silently.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use serde_json::json;

use super::{
    IPV4_SERVICE, ROUNDS, Times, WIDE_POOL, pause_at_random, row, time_announcements, verdict,
};
use crate::lab::api::{items, text};
use crate::lab::judge::Traffic;
use crate::lab::net::{self, API_HOST, CLIENT, LAN};
use crate::lab::tools;
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{API_SERVER, Lab, POOL, Setup, V4};

pub const KEEPALIVEDS: &str = "192.0.2.200";
/// Cuts that are mended sooner are those of a flapping link, on which failover is damped.
pub const REAL_FAILURE: Duration = millis(1200);

/// `after` gets the node that was cut off and when, before its cable is mended.
fn outages(
    lab: &Lab,
    address: &str,
    rest: Duration,
    mut after: impl FnMut(&str, Instant),
) -> Times {
    let round = |_| {
        sleep(rest);
        let [holder] =
            wait::found("one node has it", || <[String; 1]>::try_from(lab.holders(address)).ok());
        // kube-proxy forwards on a node that has lost the address, so the client may still be
        // sending there.
        net::ip(CLIENT, "neigh flush dev eth0");
        let traffic = Traffic::datagrams(CLIENT, &[address], millis(1));
        pause_at_random(Duration::ZERO);
        LAN.cut(&holder);
        let cut = Instant::now();
        let flow = traffic.finish().remove(0);
        assert_eq!(flow.nodes[0], holder);
        after(&holder, cut);
        sleep(REAL_FAILURE.saturating_sub(cut.elapsed()));
        LAN.mend(&holder);
        flow.outage
    };
    (0..ROUNDS).map(round).collect()
}

pub fn start_keepalived(lab: &Lab, advert: Duration) {
    // keepalived's default priority is 100.
    for (node, priority) in lab.nodes.iter().zip([120, 110, 100]) {
        let config = format!(
            "global_defs {{\n vrrp_version 3\n}}\nvrrp_instance lan {{\n state BACKUP\n nopreempt\n interface eth0\n \
             virtual_router_id 7\n priority {priority}\n advert_int {}\n virtual_ipaddress {{\n  {KEEPALIVEDS}/32\n }}\n}}\n",
            advert.as_secs_f64()
        );
        let mut command = tools::command("keepalived");
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file"]);
        command.arg(tools::write(&format!("{node}/keepalived.conf"), config));
        command
            .args([format!("--pid=/run/{node}.pid"), format!("--vrrp_pid=/run/{node}-vrrp.pid")]);
        lab.run.launch(node, "keepalived", command);
    }
}

/// Has kube-proxy forward keepalived's address to the Service.
pub fn publish_keepaliveds(lab: &Lab, service: &str) {
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": KEEPALIVEDS}]}}});
    lab.api.kubectl(&format!(
        "patch service {service} --subresource=status --type=merge -p '{status}'"
    ));
    lab.await_proxies(&[KEEPALIVEDS]);
}

fn keepalived(lab: &Lab, advert: Duration) -> Times {
    start_keepalived(lab, advert);
    let times = outages(lab, KEEPALIVEDS, millis(500) + 2 * advert, |_, _| {});
    for node in &lab.nodes {
        lab.run.stop(node, "keepalived");
    }
    times
}

pub fn beside_keepalived() {
    let lab = Lab::start();
    lab.apply_pool("lan", POOL);
    lab.create_service("web", IPV4_SERVICE);
    // keepalived's address takes the same path through kube-proxy.
    lab.create_service(
        "theirs",
        &IPV4_SERVICE.replace('}', ", loadBalancerClass: example.org/keepalived}"),
    );
    publish_keepaliveds(&lab, "theirs");
    lab.await_proxies(&[V4]);
    let last_change = Arc::new(Mutex::new(Instant::now()));
    let writer = last_change.clone();
    lab.api.follow(lab.api.cluster.watch::<Plain>(Kind::Node, Scope::default()), move |_| {
        *writer.lock().unwrap() = Instant::now()
    });

    let mut labels = Vec::new();
    let usual = outages(&lab, V4, seconds(2), |old, cut| {
        lab.moved(&[V4], &[old]);
        labels.push(*last_change.lock().unwrap() - cut);
    });
    sleep(seconds(2));
    lab.run.kill(API_HOST, API_SERVER);
    let without_api = outages(&lab, V4, seconds(2), |_, _| {});
    lab.run.start(API_HOST, API_SERVER);
    wait::until("the API is back", || lab.is_api_ready(API_HOST));

    lab.settled(&[V4]);
    let traffic = Traffic::connections(CLIENT, &[V4]);
    for node in lab.nodes.iter().cycle().take(ROUNDS) {
        lab.move_to(&[V4], node);
    }
    let moves = traffic.finish().remove(0);

    lab.apply_pool("lan", &format!("{POOL}, failover: {{interval: 10ms, timeout: 30ms}}"));
    let fast = outages(&lab, V4, seconds(2), |_, _| {});
    lab.apply_pool("lan", POOL);
    let [slow, medium, quick] = [1000, 100, 10].map(|advert| keepalived(&lab, millis(advert)));

    row("keepalived, default 1 s adverts", slow);
    row("keepalived, 100 ms adverts", medium);
    row("keepalived, 10 ms adverts", quick);
    row("Holdfast, defaults", usual.median_within(208.0));
    row("... over keepalived's default", usual.against(slow, 0.1));
    row("... over keepalived at 100 ms", usual.against(medium, 0.9));
    row("Holdfast, 10 ms and 30 ms", fast);
    row("... over keepalived at 10 ms", fast.against(quick, 1.0));
    row("Holdfast, API server down", without_api);
    row("... over API server up", without_api.against(usual, 1.1));
    row("Labels right after the cut", labels.into_iter().collect::<Times>().all_within(1000.0));
    row(
        "New connections that failed or were slow in planned moves",
        format!(
            "{} of {} in {} moves, {} of them after being accepted (target 0: {})",
            moves.bad(),
            moves.sent,
            moves.nodes.len() - 1,
            moves.broken,
            verdict(moves.bad() == 0)
        ),
    );
}

pub fn many_addresses() {
    let lab = Setup::bare().start();
    lab.apply_pool("wide", WIDE_POOL);
    let mut created = 0;
    let [one, many] = [1, 250].map(|count| {
        for number in created..count {
            lab.create_service(&format!("s{number}"), IPV4_SERVICE);
        }
        created = count;
        let all = |is: &dyn Fn(&serde_json::Value) -> bool| {
            lab.api.list(Kind::Assignment).iter().filter(|found| is(found)).count() == count
        };
        let round = |_| {
            lab.api.kubectl("annotate node n2 n3 holdfast.dev/drain=true");
            wait::until("n1 has them all", || {
                all(&|found| found["spec"]["holder"] == "n1" && found["status"]["holder"] == "n1")
            });
            lab.api.kubectl("annotate node n2 n3 holdfast.dev/drain-");
            wait::until("all have standbys", || {
                all(&|found| items(&found["spec"]["standbys"]).len() == 2)
            });
            pause_at_random(seconds(3));
            let time = time_announcements(count, || LAN.cut("n1"));
            wait::until("the moves are confirmed", || {
                all(&|found| text(&found["spec"]["holder"]) != "n1")
            });
            sleep(REAL_FAILURE);
            LAN.mend("n1");
            time
        };
        (0..ROUNDS).map(round).collect::<Times>()
    });
    row("From the cut until one address is announced", one);
    row("... until the last of 250 is", many);
    row("... over the time for one", many.against(one, 1.5));
}
