//! What a namespace that churns a thousand costly Services costs its neighbour.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::{Call, Kind, Verb};
use holdfast_crds::Family;
use serde_json::json;

use super::services::{LONG, all_at_once};
use super::{IPV4_SERVICE, Times, pause_at_random, row};
use crate::lab::api::text;
use crate::lab::gateway::use_routers_dns;
use crate::lab::judge::Traffic;
use crate::lab::net::{CLIENT, LAN};
use crate::lab::wait::{self, PATIENCE, millis, seconds};
use crate::lab::{Lab, POOL, V4, endpoints_on_three_nodes, service};

const ROUNDS: usize = 9;
const NOISY_SERVICES: usize = 1000;
/// The pause between two of the noisy namespace's changes. A controller's client makes no more at
/// its default of 20 a second.
const PAUSE: Duration = millis(50);

/// Of the noisy Services, one in four asks for egress, a dead name, a taken address or affinity.
fn noisy(number: usize) -> Call {
    let (annotation, more) = match number % 4 {
        0 => ("holdfast.dev/egress: 'true'".into(), format!("selector: {{app: a{number}}}")),
        1 => (format!("holdfast.dev/addresses: s{number}.dead.test"), String::new()),
        2 => (format!("holdfast.dev/addresses: {V4}"), String::new()),
        _ => (String::new(), "externalTrafficPolicy: Local, sessionAffinity: ClientIP".into()),
    };
    let spec = IPV4_SERVICE.replace('}', &format!(", {more}}}"));
    let changes = format!("metadata: {{annotations: {{{annotation}}}}}, {spec}");
    service(&format!("noisy/s{number}"), &changes)
}

/// Deletes, creates and edits the noisy Services in turn, and counts those changes.
fn churn(lab: &Lab, changes: &AtomicUsize, stop: &AtomicBool) {
    let calls = (0..).flat_map(|round: usize| {
        let named = |number: usize| {
            Kind::Service.named(format!("s{}", number % NOISY_SERVICES)).within("noisy")
        };
        let ports = json!({"holdfast.dev/egress-ports": (1000 + round % 1000).to_string()});
        let edit = named(4 * round).patch(json!({"metadata": {"annotations": ports}}));
        [named(round).get(), edit, noisy((round + NOISY_SERVICES - 5) % NOISY_SERVICES)]
    });
    let calls = calls.take_while(|_| !stop.load(Ordering::Relaxed));
    let paced = futures::stream::iter(calls).then(|call| async {
        tokio::time::sleep(PAUSE).await;
        call
    });
    lab.api.runtime.block_on(paced.for_each_concurrent(32, |call| async move {
        let mut reply = lab.api.cluster.call(call.clone()).await;
        // A deletion needs the version that the read has shown.
        if let (Verb::Get, Ok(service)) = (&call.verb, &reply) {
            let version = text(&service["metadata"]["resourceVersion"]);
            reply = lab.api.cluster.call(call.target.delete_at(&version)).await;
        }
        changes.fetch_add(reply.is_ok().into(), Ordering::Relaxed);
    }));
}

fn time_until_published(lab: &Lab, name: &str, is_right: impl Fn(&str) -> bool) -> Duration {
    let start = Instant::now();
    wait::closely(LONG, "the status has the address", || {
        sleep(millis(10));
        lab.api.published(name).iter().any(|address| is_right(address)).then(|| start.elapsed())
    })
}

/// The quiet namespace's times for a failover, a new address and a new DNS name.
fn measure(lab: &Lab, first: usize) -> [Times; 3] {
    let failover = |_| {
        let holder = lab.settled(&[V4]);
        wait::within(LONG, "it has standbys", || (lab.standbys(V4).len() == 2).then_some(()));
        pause_at_random(seconds(2));
        let traffic = Traffic::awaiting(CLIENT, V4, millis(2));
        LAN.cut(&holder);
        let cut = Instant::now() + millis(5);
        let answered = wait::closely(PATIENCE, "it answers", || traffic.first_answer_since(cut));
        lab.moved(&[V4], &[&holder]);
        // Shorter silences would make the link count as unstable, and the standbys wait longer.
        sleep(seconds(3));
        LAN.mend(&holder);
        answered - cut
    };
    let create = |name: String, annotations: String| {
        lab.api.must(endpoints_on_three_nodes(&name, Family::IPv4));
        pause_at_random(millis(300));
        let start = Instant::now();
        let changes = format!("metadata: {{annotations: {{{annotations}}}}}, {IPV4_SERVICE}");
        lab.api.must(service(&name, &changes));
        start.elapsed() + time_until_published(lab, &name, |_| true)
    };
    let rounds = || first..first + ROUNDS;
    let allocation = rounds().map(|round| create(format!("plain{round}"), String::new())).collect();
    let by_name = |round| {
        lab.set_dns(&format!("192.0.2.{} n{round}.lab.test", 200 + round));
        create(format!("named{round}"), format!("holdfast.dev/addresses: n{round}.lab.test"))
    };
    let names = rounds().map(by_name).collect();
    [rounds().map(failover).collect(), allocation, names]
}

pub fn beside_a_noisy_namespace() {
    use_routers_dns();
    let lab = Lab::start();
    lab.start_dnsmasq("server=/dead.test/192.0.2.253");
    lab.api.kubectl("create namespace noisy");
    let only_noisy = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: noisy}}";
    lab.apply_pool("noisy", &format!("{}, {only_noisy}, priority: 1", super::WIDE_POOL));
    lab.apply_pool("lan", &POOL.replace(']', ", 192.0.2.200-192.0.2.230]"));
    lab.create_service("web", IPV4_SERVICE);
    lab.await_proxies(&[V4]);
    let usual = measure(&lab, 0);

    all_at_once(&lab, (0..NOISY_SERVICES).map(noisy));
    wait::within(LONG, "half of them have addresses", || {
        sleep(seconds(2));
        (lab.api.list(Kind::Assignment).len() >= NOISY_SERVICES / 2).then_some(())
    });
    let (changes, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    let start = Instant::now();
    let beside = std::thread::scope(|scope| {
        scope.spawn(|| churn(&lab, &changes, &stop));
        let times =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| measure(&lab, ROUNDS)));
        stop.store(true, Ordering::Relaxed);
        times.unwrap()
    });
    let rate = changes.into_inner() as f64 / start.elapsed().as_secs_f64();
    row("Changes a second to a namespace's 1,000 Services", format!("{rate:.0}"));
    let subjects = ["failover", "new Service, until its status", "new Service with a DNS name"];
    for ((subject, usual), beside) in subjects.into_iter().zip(usual).zip(beside) {
        row(&format!("Another namespace's {subject}, alone"), usual);
        row("... beside it", format!("{beside}, ratio {}", beside.against(usual, 1.5)));
    }
}
