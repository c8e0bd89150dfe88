//! `make demo`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::lab::cni::Network;
use crate::lab::judge::Member;
use crate::lab::judge::Traffic;
use crate::lab::net::{self, CLIENT, FAR};
use crate::lab::traffic;
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{BOTH, Lab, POOL, Setup, pool};

fn step(what: &str) {
    println!("\n== {what}");
}

fn show(lab: &Lab) {
    let labels = r"get nodes -o 'custom-columns=NODE:.metadata.name,ADDRESSES:.metadata.annotations.holdfast\.dev/addresses'";
    for arguments in [
        "get vippools",
        "get service web",
        "get vipassignments",
        labels,
        "get nodes -l has-ip.holdfast.dev/192.0.2.64 -o name",
    ] {
        println!("$ kubectl {arguments}\n{}", lab.api.kubectl(arguments));
    }
    for address in BOTH {
        let answer = traffic::ask(CLIENT, address, traffic::PORT).expect("it answers");
        println!("A client asks {address}, and the pod on {} answers.", answer.node);
    }
}

/// Reads from a pod for as long as the demo lasts, on one connection.
fn download(pod: &str) -> Arc<AtomicU64> {
    let mut stream = wait::found("that pod answers", || {
        let member = net::on(CLIENT, || Member::open(traffic::at(BOTH[0], traffic::PORT))).ok()?;
        (member.answer.node == pod && member.answer.client == BOTH[0]).then_some(member)
    });
    let received = Arc::<AtomicU64>::default();
    let counter = received.clone();
    std::thread::spawn(move || {
        while let Ok(bytes) = stream.fetch(1000) {
            counter.fetch_add(bytes, Ordering::Relaxed);
            std::thread::sleep(millis(20));
        }
    });
    received
}

fn show_progress(received: &AtomicU64) {
    let before = received.load(Ordering::Relaxed);
    wait::until("the download goes on", || received.load(Ordering::Relaxed) > before + (256 << 10));
    println!(
        "The download goes on, on the same connection: {} KiB so far.",
        received.load(Ordering::Relaxed) >> 10
    );
}

pub fn run(keep: bool) {
    step("Starting etcd, kube-apiserver, three nodes with kube-proxy, and Holdfast");
    let lab = Setup { network: Some(Network::FlannelVxlan), ..Setup::default() }.start();
    step("Applying a pool and a dual-stack LoadBalancer Service");
    let more = "connections: {replicate: true}";
    print!("{}", pool("lan", &format!("{POOL}, {more}")));
    let first = lab.serve_web_from(&["n1", "n2", "n3"], more, "");
    lab.api.kubectl("wait --for=jsonpath={.status.used}=2 vippool/lan");
    show(&lab);

    let holder = lab.other_than(&[&first]);
    let pod = lab.other_than(&[&first, &holder]);
    step(&format!("Starting a download from the pod on {pod}, and draining {first}"));
    let received = download(&pod);
    lab.api.kubectl(&format!("cordon {pod}"));
    println!(
        "$ kubectl drain {first}\n{}",
        lab.api.kubectl(&format!("drain {first} --pod-selector=app=web"))
    );
    assert_eq!(lab.moved(&BOTH, &[&first]), holder);
    println!("{holder} has the addresses now.");
    show_progress(&received);
    lab.api.kubectl(&format!("uncordon {first} {pod}"));
    lab.await_copies(&BOTH[..1], 1);

    step(&format!(
        "Killing {holder}, which has the addresses and a pod, while a client opens 20 connections a second"
    ));
    let traffic = Traffic::connections_every(FAR, &BOTH, millis(50));
    lab.crash(&holder);
    lab.moved(&BOTH, &[&holder]);
    wait::throughout(seconds(5), "the addresses are served", || lab.agreed(BOTH[0]).is_some());
    println!("$ kubectl holdfast status\n{}", lab.api.try_kubectl("holdfast status", "").out);
    println!("Kubernetes still lists the dead pod as ready, and would for 45 s more.");
    for score in traffic.finish() {
        println!("{score}");
    }
    show_progress(&received);

    if keep {
        lab.reboot(&holder);
        step("This shell is in the lab, and leaving it removes the lab. Try:");
        println!(
            "kubectl holdfast status\nip netns exec client ping {}\nip link set lan-n1 nomaster   # cuts n1 off",
            BOTH[0]
        );
        lab.api.command("exec bash --norc -i").status().unwrap();
    }
    step("Removing the lab");
}
