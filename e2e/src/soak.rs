//! `make soak`: Services come and go, and faults strike at random, while the promises are checked.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;

use crate::lab::api::text;
use crate::lab::net::{self, LAN, MANAGEMENT, SWITCH};
use crate::lab::traffic::Traffic;
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, API_SERVER, BOTH, Lab, OPERATOR};

const MOST_SERVICES: usize = 24;
/// The programs on this node are never restarted, so that a leak would show.
const WATCHED: &str = "n1";

/// Strikes and mends. Returns whether the fault is one that must move nothing.
fn strike(lab: &Lab, random: &mut fastrand::Rng) -> (&'static str, bool) {
    let (node, victim) = (&lab.nodes[random.usize(..3)], &lab.nodes[random.usize(1..3)]);
    let (span, kind) = (millis(random.u64(200..6000)), random.u8(..9));
    let during = |begin: &dyn Fn(), end: &dyn Fn()| {
        begin();
        sleep(span);
        end();
    };
    let run = &lab.run;
    match kind {
        0 => during(&|| LAN.cut(node), &|| LAN.mend(node)),
        1 => during(&|| LAN.drop_carrier(node), &|| LAN.mend(node)),
        2 => during(&|| lab.crash(victim), &|| lab.reboot(victim)),
        3 => during(&|| MANAGEMENT.cut(node), &|| MANAGEMENT.mend(node)),
        4 => during(&|| run.kill(victim, AGENT), &|| run.start(victim, AGENT)),
        5 => during(&|| run.freeze(node, AGENT), &|| run.thaw(node, AGENT)),
        6 => during(&|| run.kill("n2", OPERATOR), &|| run.start("n2", OPERATOR)),
        7 => during(&|| run.freeze(SWITCH, API_SERVER), &|| run.thaw(SWITCH, API_SERVER)),
        _ => during(&|| run.kill(SWITCH, API_SERVER), &|| run.start(SWITCH, API_SERVER)),
    }
    wait::until("the API is ready", || lab.is_api_ready(SWITCH));
    let names = [
        "cut",
        "carrier",
        "crash",
        "no API",
        "agent killed",
        "agent frozen",
        "operator killed",
        "API frozen",
        "API killed",
    ];
    (names[usize::from(kind)], kind >= 3)
}

/// Every address is on exactly the node that its assignment and its label name, and no other address is anywhere.
fn is_in_order(lab: &Lab, services: &BTreeMap<String, Vec<String>>) -> bool {
    let kernels = lab
        .nodes
        .iter()
        .flat_map(|node| net::addresses(node))
        .filter(|(ip, device)| device == "lo" && !ip.is_loopback());
    let all = || services.values().flatten();
    kernels.count() == all().count() && all().all(|address| lab.agreed(address).is_some())
}

pub fn run(length: Duration, seed: u64) {
    let (lab, mut random, start) = (Lab::start(), fastrand::Rng::with_seed(seed), Instant::now());
    lab.serve_web("");
    let mut services = BTreeMap::from([("web".to_owned(), BOTH.map(String::from).to_vec())]);
    let (mut samples, mut worst) = (Vec::new(), Duration::ZERO);
    for round in (0..).take_while(|_| start.elapsed() < length) {
        let new: Vec<_> = (0..random.usize(..5)).map(|number| format!("s{round}-{number}")).collect();
        while services.len() + new.len() > MOST_SERVICES {
            let name =
                random.choice(services.keys().filter(|name| *name != "web").collect::<Vec<_>>()).unwrap().clone();
            let version = text(&lab.api.get(Kind::Service, &name)["metadata"]["resourceVersion"]);
            if lab.api.call(Kind::Service.named(&name).within("default").delete_at(&version)).is_ok() {
                services.remove(&name);
            }
        }
        for name in new.iter() {
            lab.api.must(crate::lab::service(name, ""));
        }
        let (traffic, holder) = (Traffic::to(&BOTH), lab.settled(&BOTH));
        let (fault, harmless) = strike(&lab, &mut random);
        for name in new {
            services.insert(
                name.clone(),
                wait::found("it has both addresses", || Some(lab.api.published(&name)).filter(|all| all.len() == 2)),
            );
        }
        wait::until(&format!("all is in order after round {round}: {fault}"), || is_in_order(&lab, &services));
        assert!(
            services.iter().all(|(name, addresses)| lab.api.published(name) == *addresses),
            "renumbered by {fault}"
        );
        assert!(lab.api.take_doubled_labels().is_empty(), "{fault} left a label on two Nodes");
        // A node that has rebooted loses nothing once its kube-proxy has caught up.
        lab.await_proxies(&BOTH);
        for flow in traffic.finish() {
            assert!(
                !harmless || (flow.lost == 0 && flow.nodes == [holder.clone()]),
                "{fault} in round {round}: {flow:?}"
            );
            worst = worst.max(flow.outage);
        }
        samples.push([AGENT, OPERATOR].map(|program| lab.run.usage(WATCHED, program)));
        if round % 20 == 0 {
            println!("{:.0?}: {round} rounds, the longest outage {worst:.0?}", start.elapsed());
        }
        sleep(seconds(1));
    }
    println!("{} rounds with seed {seed}. The longest outage was {worst:.0?}.", samples.len());
    for (place, program) in [AGENT, OPERATOR].into_iter().enumerate() {
        let third = |number: usize| {
            samples.iter().skip(number * samples.len() / 3).take(samples.len() / 3).map(|sample| &sample[place])
        };
        let [middle, last] =
            [1, 2].map(|number| third(number).map(|usage| (usage.resident_kib, usage.open_files)).min().unwrap());
        println!(
            "{program}: {} KiB and {} files in the second third, {} KiB and {} in the last",
            middle.0, middle.1, last.0, last.1
        );
        assert!(last.0 <= middle.0 + middle.0 / 10 && last.1 <= middle.1 + 2, "the {program} grows");
    }
}
