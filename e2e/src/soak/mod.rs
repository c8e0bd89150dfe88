//! `make soak`: Services come and go, and faults strike at random, while the promises are checked.

pub mod egress;
mod faults;
mod readiness;
mod senders;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;
use strum::VariantArray;

use self::faults::{Fault, LONE};
use self::readiness::{LONGEST_GREEN_OUTAGE, Readiness};
use crate::lab::api::text;
use crate::lab::judge::Traffic;
use crate::lab::net;
use crate::lab::wait::{self, seconds};
use crate::lab::{AGENT, BOTH, Lab, OPERATOR, service};

const MOST_SERVICES: usize = 24;
/// The programs on this node are never restarted, so that a leak would show.
const WATCHED: &str = "n1";

/// What one kind of fault has done to clients, over all of its rounds.
#[derive(Default)]
struct Harm {
    rounds: usize,
    requests: usize,
    failed_or_slow: usize,
    longest_trouble: Duration,
    longest_outage: Duration,
    longest_green_outage: Duration,
}

/// Every address is on exactly the node that its assignment and its label name, and no other
/// address is anywhere.
fn is_in_order(lab: &Lab, services: &BTreeMap<String, Vec<String>>) -> bool {
    let kernels = lab
        .nodes
        .iter()
        .flat_map(|node| net::addresses(node))
        .filter(|(ip, device)| device == "lo" && !ip.is_loopback());
    let all = || services.values().flatten();
    kernels.count() == all().count() && all().all(|address| lab.agreed(address).is_some())
}

/// Deletes Services at random, to make room for a few new ones. Returns the names of those.
fn churn(
    lab: &Lab,
    services: &mut BTreeMap<String, Vec<String>>,
    round: usize,
    random: &mut fastrand::Rng,
) -> Vec<String> {
    let new: Vec<_> = (0..random.usize(..5)).map(|number| format!("s{round}-{number}")).collect();
    while services.len() + new.len() > MOST_SERVICES {
        let name = random
            .choice(Vec::from_iter(services.keys().filter(|name| name.starts_with('s'))))
            .unwrap()
            .clone();
        let delete = |kind: Kind, name: &str| {
            let version = text(&lab.api.get(kind, name)["metadata"]["resourceVersion"]);
            lab.api.call(kind.named(name).within("default").delete_at(&version)).is_ok()
        };
        if delete(Kind::Service, &name) {
            services.remove(&name);
            for family in ["ipv4", "ipv6"] {
                delete(Kind::EndpointSlice, &format!("{name}-{family}"));
            }
        }
    }
    for name in &new {
        lab.create_service(name, "");
    }
    new
}

pub fn run(length: Duration, seed: u64) {
    let lab = Lab::start();
    let mut random = fastrand::Rng::with_seed(seed);
    let start = Instant::now();
    let both_addresses = |name: &str| {
        wait::found("it has both addresses", || {
            Some(lab.api.published(name)).filter(|all| all.len() == 2)
        })
    };
    lab.serve_web("");
    lab.set_endpoints(LONE, &["n3"], &[]);
    lab.api.must(service(LONE, "spec: {externalTrafficPolicy: Local}"));
    let mut services = BTreeMap::new();
    let readiness = Readiness::default();
    for name in ["web", LONE] {
        services.insert(name.to_owned(), both_addresses(name));
        for address in &services[name] {
            readiness.watch(&lab, name, address.clone());
        }
    }
    let mut samples = Vec::new();
    let mut worst = BTreeMap::<Fault, Harm>::new();
    let mut deck = Vec::new();
    for round in (0..).take_while(|_| start.elapsed() < length) {
        if deck.is_empty() {
            deck = Fault::VARIANTS.to_vec();
            random.shuffle(&mut deck);
        }
        let fault = deck.remove(0);
        let new = churn(&lab, &mut services, round, &mut random);
        let traffic = Traffic::to(&BOTH);
        let holder = lab.settled(&BOTH);
        fault.strike(&lab, &readiness, &mut random);
        for name in new {
            services.insert(name.clone(), both_addresses(&name));
        }
        let context = format!("{fault:?} in round {round}");
        wait::until(&format!("all is in order after {context}"), || is_in_order(&lab, &services));
        assert!(
            services.iter().all(|(name, addresses)| lab.api.published(name) == *addresses),
            "renumbered by {context}"
        );
        assert!(lab.api.take_doubled_labels().is_empty(), "{context} left a label on two Nodes");
        // A node that has rebooted loses nothing once its kube-proxy has caught up.
        lab.await_proxies(&BOTH);
        let harm = worst.entry(fault).or_default();
        let mut outage = Duration::ZERO;
        for score in traffic.finish() {
            let is_unharmed = score.bad() == 0 && score.nodes == [holder.clone()];
            assert!(
                score.misdirected == 0 && (is_unharmed || !fault.is_harmless()),
                "{context}: {score:?}"
            );
            outage = outage.max(score.outage);
            harm.longest_trouble = score.trouble.max(harm.longest_trouble);
            harm.requests += score.sent;
            harm.failed_or_slow += score.bad();
        }
        samples.push([AGENT, OPERATOR].map(|program| lab.run.usage(WATCHED, program)));
        sleep(seconds(1));
        let (address, green) = readiness.take_worst();
        println!(
            "{:.0?}: {context}, outage {outage:.1?}, green outage {green:.1?}",
            start.elapsed()
        );
        assert!(
            green <= LONGEST_GREEN_OUTAGE,
            "{context}: {address} was green for {green:.1?} while its clients failed"
        );
        harm.rounds += 1;
        harm.longest_outage = outage.max(harm.longest_outage);
        harm.longest_green_outage = green.max(harm.longest_green_outage);
    }
    println!("{} rounds with seed {seed}.", samples.len());
    println!(
        "| Fault | Rounds | Requests that failed or were slow | Longest time that went on | Longest outage | Longest green outage |"
    );
    for (
        fault,
        Harm {
            rounds,
            requests,
            failed_or_slow,
            longest_trouble,
            longest_outage,
            longest_green_outage,
        },
    ) in worst
    {
        println!(
            "| {fault:?} | {rounds} | {failed_or_slow} of {requests} | {longest_trouble:.1?} | {longest_outage:.1?} | {longest_green_outage:.1?} |"
        );
    }
    for (place, program) in [AGENT, OPERATOR].into_iter().enumerate() {
        let third = |number: usize| {
            samples
                .iter()
                .skip(number * samples.len() / 3)
                .take(samples.len() / 3)
                .map(|sample| &sample[place])
        };
        // Pages of code are left out: the kernel drops and reads them again, which would fake a
        // leak or hide one.
        let [middle, last] = [1, 2].map(|number| {
            let memory = third(number).map(|usage| usage.own_kib).min().unwrap();
            (memory, third(number).map(|usage| usage.open_files).min().unwrap())
        });
        println!(
            "{program}: {} KiB and {} files in the second third, {} KiB and {} in the last",
            middle.0, middle.1, last.0, last.1
        );
        assert!(
            last.0 <= middle.0 + middle.0 / 10 && last.1 <= middle.1 + 2,
            "the {program} grows"
        );
    }
}
