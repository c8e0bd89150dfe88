//! `make demo`.

use crate::lab::net::CLIENT;
use crate::lab::traffic::{self, Traffic};
use crate::lab::wait::millis;
use crate::lab::{BOTH, Lab, POOL, pool};

fn step(what: &str) {
    println!("\n== {what}");
}

fn show(lab: &Lab) {
    let labels =
        r"get nodes -o 'custom-columns=NODE:.metadata.name,ADDRESSES:.metadata.annotations.holdfast\.dev/addresses'";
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
        println!("A client asks {address}, and {} answers.", traffic::answerer(address).expect("it answers"));
    }
}

pub fn run(keep: bool) {
    step("Starting etcd, kube-apiserver, three nodes with kube-proxy, and Holdfast");
    let lab = Lab::start();
    step("Applying a pool and a dual-stack LoadBalancer Service");
    print!("{}", pool("lan", POOL));
    let holder = lab.serve_web("");
    lab.api.kubectl("wait --for=jsonpath={.status.used}=2 vippool/lan");
    show(&lab);

    step(&format!("Killing {holder} while a client sends a request every millisecond"));
    let traffic = Traffic::datagrams(CLIENT, &BOTH, millis(1));
    lab.crash(&holder);
    let flows = traffic.finish();
    lab.moved(&BOTH, &[&holder]);
    show(&lab);
    for flow in flows {
        println!("{} moved from {}, and was out for {:.0?}.", flow.address, flow.nodes.join(" to "), flow.outage);
    }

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
