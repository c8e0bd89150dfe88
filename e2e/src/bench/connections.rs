//! Connections across a move and a crash, and what replication costs.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_agent::linux::conntrack::Table;
use holdfast_agent::model::flow::{Endpoint, Flow, Replacing};

use super::failover::{KEEPALIVEDS, start_keepalived};
use super::{IPV4_SERVICE, row, verdict};
use crate::lab::cni::Network;
use crate::lab::judge::ConnectionSet;
use crate::lab::net::{self, CLIENT, LAN};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{AGENT, Lab, POOL, Setup, V4, pods, service, tools, traffic};

const OPEN: usize = 10_000;
const BUSY: usize = 20;
const NODES: [&str; 3] = ["n1", "n2", "n3"];
const STANDBYS: [&str; 2] = ["n2", "n3"];
const ON_FIRST: &str =
    "preferredNodes: [{weight: 1, selector: {matchLabels: {kubernetes.io/hostname: n1}}}]";
/// The pods' port for these connections. Its servers are processes of their own, which have their
/// own limit on open files.
pub const POD_PORT: u16 = 8081;

pub fn start_servers(lab: &Lab, pod_nodes: &[&str]) {
    for node in pod_nodes {
        let mut command = tools::command(&std::env::current_exe().unwrap().to_string_lossy());
        command.args(["serve", node, &format!("{}:{POD_PORT}", pods::own(node)[0])]);
        lab.run.launch(&pods::host(node), "server", command);
    }
}

fn start(pod_nodes: &[&str], service_changes: &str, more: &str) -> Lab {
    let lab = Setup { network: Some(Network::FlannelVxlan), ..Setup::default() }.start();
    start_servers(&lab, pod_nodes);
    lab.apply_pool("lan", &format!("{POOL}, {ON_FIRST}, {more}"));
    lab.set_endpoints("web", pod_nodes, &[]);
    lab.api.kubectl(&format!("patch endpointslice web-ipv4 --type=json -p '[{{\"op\": \"replace\", \"path\": \"/ports/0/port\", \"value\": {POD_PORT}}}]'"));
    lab.api.must(service("web", service_changes));
    lab
}

fn await_translation(address: &str) {
    wait::until("pods see the address as their client", || {
        traffic::ask(CLIENT, address, traffic::PORT).is_some_and(|answer| answer.client == address)
    });
}

/// Opens the connections, and has `fault` happen when the youngest is 100 ms old. The connections
/// to the pod on `dead` cannot survive it.
fn survive(what: &str, address: &str, is_ours: bool, dead: Option<&str>, fault: impl FnOnce()) {
    let open = |count| {
        ConnectionSet::open(CLIENT, &[address], traffic::PORT, count)
            .without(dead.unwrap_or_default())
    };
    let mut idle = open(OPEN - BUSY);
    let busy = open(BUSY);
    let possible = idle.0.len() + busy.0.len();
    let busy = busy.keep_busy();
    sleep(millis(100));
    fault();
    sleep(seconds(2));
    let stalls: Vec<_> = busy.finish().into_iter().flatten().collect();
    let survivors = idle.0.len() - idle.failures().len() + stalls.len();
    let stall = stalls.into_iter().max().unwrap_or_default();
    let figure = format!(
        "{survivors} of {OPEN} survive, and {} were to a pod that died; the longest stall is {} ms",
        OPEN - possible,
        stall.as_millis()
    );
    if is_ours {
        row(
            what,
            format!(
                "{figure} (target all others, and 1000 ms: {})",
                verdict(survivors == possible && stall < seconds(1))
            ),
        );
    } else {
        row(what, figure);
    }
}

pub fn planned_move() {
    let lab = start(&NODES, IPV4_SERVICE, "");
    lab.await_proxies(&[V4]);
    lab.settled(&[V4]);
    survive("A planned move", V4, true, None, || lab.move_to(&[V4], "n2"));
}

pub fn crash() {
    let lab = start(&NODES, IPV4_SERVICE, "connections: {replicate: true}");
    lab.await_proxies(&[V4]);
    await_translation(V4);
    lab.await_copies(&[V4], 0);
    sleep(seconds(3));
    survive("A crash, with replication", V4, true, Some("n1"), || lab.crash("n1"));
}

/// Each node has 2,000 new connections a second to send or to take, and then 100,000 open ones.
pub fn cost() {
    const RATE: u32 = 2000;
    const SPAN: Duration = seconds(10);
    // A connection to the holder's own pod would cost nothing.
    let lab = start(&STANDBYS, IPV4_SERVICE, "connections: {replicate: true}");
    lab.await_proxies(&[V4]);
    await_translation(V4);
    sleep(seconds(3));
    // Once half of its ports are in TIME-WAIT, the client's search for a free one takes
    // milliseconds.
    net::sysctl(CLIENT, "ipv4/ip_local_port_range", "1024 65535");
    let cpu = || lab.nodes.iter().map(|node| lab.run.usage(node, AGENT).cpu).collect::<Vec<_>>();
    let before = cpu();
    let began = Instant::now();
    let failed = net::on(CLIENT, || {
        // Each connection stays open for 100 ms, so that a standby has to add it and to delete it.
        let mut open = std::collections::VecDeque::new();
        let mut failed = 0;
        for number in 0..RATE * SPAN.as_secs() as u32 {
            sleep((seconds(1) / RATE * number).saturating_sub(began.elapsed()));
            let asked = TcpStream::connect(traffic::at(V4, traffic::PORT))
                .and_then(|mut stream| stream.write_all(b"?").map(|()| stream));
            match asked {
                Ok(stream) => open.push_back(stream),
                Err(_) => failed += 1,
            }
            if open.len() > RATE as usize / 10 {
                failed += usize::from(open.pop_front().unwrap().read(&mut [0; 64]).is_err());
            }
        }
        failed
    });
    let elapsed = began.elapsed();
    let shares: Vec<_> = cpu()
        .into_iter()
        .zip(before)
        .map(|(after, before)| (after - before).div_duration_f64(elapsed) * 100.0)
        .collect();
    let holder = shares[0];
    let standby = shares[1].max(shares[2]);
    row(
        &format!(
            "Agents' CPU at {:.0} new connections a second, of which {failed} failed",
            f64::from(RATE) * SPAN.div_duration_f64(elapsed)
        ),
        format!(
            "holder {holder:.1}%, standby {standby:.1}% (target 10%: {})",
            verdict(holder.max(standby) < 10.0 && failed == 0 && elapsed < SPAN.mul_f64(1.05))
        ),
    );

    // No process here may have so many sockets, so the entries are written into the holder's
    // kernel.
    const MANY: u32 = 100_000;
    let end = |ip: &str, port| Endpoint::from(SocketAddr::new(ip.parse().unwrap(), port));
    let flow = |number: u32| Flow {
        client: Endpoint { ip: IpAddr::from((0xc612_0000 + number).to_be_bytes()), port: 40_000 },
        front: end(V4, traffic::PORT),
        backend: end(&pods::own(STANDBYS[number as usize % 2])[0], 9000),
        source: end(V4, 1024 + (number / 2) as u16),
    };
    let flows: Vec<_> = (0..MANY).map(flow).collect();
    net::on("n1", || Table::open().unwrap().install(&flows, Replacing::Nothing).unwrap());
    lab.run.stop("n1", AGENT);
    lab.run.start("n1", AGENT);
    lab.await_copies(&[V4], MANY as usize);
    let peaks: Vec<_> =
        lab.nodes.iter().map(|node| lab.run.usage(node, AGENT).peak_kib as f64 / 1024.0).collect();
    let holder = peaks[0];
    let standby = peaks[1].max(peaks[2]);
    row(
        "Agents' peak memory with 100,000 connections",
        format!(
            "holder {holder:.0} MiB, standby {standby:.0} MiB (target 50 MiB: {})",
            verdict(holder.max(standby) < 50.0)
        ),
    );
    let time = super::time_announcements(1, || lab.crash("n1"));
    row(
        "From a crash with those until the address is announced",
        format!("{} ms", time.as_millis()),
    );
}

/// conntrackd writes each copy straight into the kernel, and a rule gives connections the address
/// as their source.
pub fn beside_conntrackd() {
    let lab = start(
        &NODES,
        &IPV4_SERVICE.replace('}', ", loadBalancerClass: example.org/keepalived}"),
        "",
    );
    super::failover::publish_keepaliveds(&lab, "web");
    for node in &lab.nodes {
        let rule = format!(
            "ct original ip daddr {KEEPALIVEDS} oifname flannel.1 meta mark set 0 snat ip to {KEEPALIVEDS}"
        );
        net::nft(
            node,
            &format!(
                "table inet theirs {{ chain leaving {{ type nat hook postrouting priority 85; {rule}; }}; }}"
            ),
        );
        let config = format!(
            "Sync {{\n Mode FTFW {{\n DisableExternalCache On\n }}\n Multicast {{\n IPv4_address 225.0.0.50\n Group 3780\n \
             IPv4_interface {}\n Interface eth0\n SndSocketBuffer 4000000\n RcvSocketBuffer 4000000\n Checksum On\n }}\n}}\n\
             General {{\n Systemd Off\n HashSize 32768\n HashLimit 262144\n LogFile Off\n Syslog Off\n LockFile /run/{node}-conntrackd.lock\n \
             UNIX {{\n Path /run/{node}-conntrackd.ctl\n }}\n NetlinkBufferSize 8000000\n NetlinkBufferSizeMaxGrowth 16000000\n \
             Filter From Userspace {{\n Protocol Accept {{\n TCP\n }}\n Address Accept {{\n IPv4_address {}\n }}\n }}\n}}\n",
            LAN.ips(node)[0],
            LAN.ips(CLIENT)[0],
        );
        let mut command = tools::command("conntrackd");
        command.arg("-C").arg(tools::write(&format!("{node}/conntrackd.conf"), config));
        lab.run.launch(node, "conntrackd", command);
    }
    start_keepalived(&lab, millis(100));
    // Whichever has started first keeps the address, and it must be n1.
    STANDBYS.iter().for_each(|node| lab.run.stop(node, "keepalived"));
    wait::until("n1 has the address", || lab.holders(KEEPALIVEDS) == ["n1"]);
    STANDBYS.iter().for_each(|node| lab.run.start(node, "keepalived"));
    await_translation(KEEPALIVEDS);
    survive(
        "The same crash with keepalived at 100 ms and conntrackd",
        KEEPALIVEDS,
        false,
        Some("n1"),
        || lab.crash("n1"),
    );
}
