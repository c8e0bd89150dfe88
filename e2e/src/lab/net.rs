//! The lab's network. Each host is a network namespace, and the sandbox's own is the switch.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::IpAddr;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::lab::tools::{self, Outcome};

/// The sandbox's own namespace, which has the bridges.
pub const SWITCH: &str = "switch";
/// The host of etcd and of the lone API server. The host is only on the management network.
pub const API_HOST: &str = "api";
pub const CLIENT: &str = "client";
pub const ROUTER: &str = "router";
/// A host behind the router.
pub const FAR: &str = "far";

/// A bridge, and the link that hosts have on it.
#[derive(Clone, Copy, PartialEq)]
pub struct Segment {
    pub bridge: &'static str,
    pub link: &'static str,
    number: u8,
    prefixes: (&'static str, &'static str),
}

pub const LAN: Segment =
    Segment { bridge: "lan", link: "eth0", number: 0, prefixes: ("192.0.2.", "2001:db8::") };
/// The nodes' path to the API, so that it can fail apart from the LAN.
pub const MANAGEMENT: Segment =
    Segment { bridge: "mgmt", link: "mgmt0", number: 1, prefixes: ("198.51.100.", "2001:db8:1::") };
pub const DMZ: Segment =
    Segment { bridge: "dmz", link: "eth1", number: 2, prefixes: ("198.19.0.", "2001:db8:2::") };
pub const BEYOND: Segment =
    Segment { bridge: "out", link: "out0", number: 3, prefixes: ("203.0.113.", "2001:db8:3::") };
/// The subnet of the nodes in the second rack.
pub const RACK: Segment =
    Segment { bridge: "rack", link: "eth2", number: 4, prefixes: ("198.19.4.", "2001:db8:4::") };

/// The last part of a host's addresses. Nodes are `n1`, `n2` and so on.
pub fn number(host: &str) -> u8 {
    match host {
        ROUTER => 254,
        SWITCH => 253,
        CLIENT => 250,
        FAR => 249,
        api if api.starts_with(API_HOST) => 252,
        node => node[1..].parse().unwrap_or_else(|_| panic!("{node:?} is no host of the lab")),
    }
}

pub fn is_node(host: &str) -> bool {
    host.strip_prefix('n').is_some_and(|number| number.parse::<u8>().is_ok())
}

impl Segment {
    /// The host's IPv4 and IPv6 address.
    pub fn ips(self, host: &str) -> [IpAddr; 2] {
        let (v4, v6) = self.prefixes;
        let number = number(host);
        [format!("{v4}{number}"), format!("{v6}1:{number}")].map(|text| text.parse().unwrap())
    }

    pub fn mac(self, host: &str) -> String {
        format!("02:00:00:00:{:02x}:{:02x}", self.number, number(host))
    }

    /// The switch's end of the host's cable.
    pub fn port(self, host: &str) -> String {
        format!("{}-{host}", self.bridge)
    }

    pub fn create(self) {
        ip(SWITCH, &format!("link add {0} type bridge\nlink set {0} up", self.bridge));
    }

    pub fn plug(self, host: &str) {
        let port = self.port(host);
        let mac = self.mac(host);
        let Self { bridge, link, .. } = self;
        ip(
            SWITCH,
            &format!(
                "link add {port} master {bridge} up type veth peer name {link} address {mac} netns {host}"
            ),
        );
        self.configure(host, link);
    }

    pub fn configure(self, host: &str, link: &str) {
        let [v4, v6] = self.ips(host);
        ip(
            host,
            &format!(
                "addr add {v4}/24 dev {link}\naddr add {v6}/64 dev {link} nodad\nlink set {link} up"
            ),
        );
    }

    /// Gives the host default routes through the router.
    pub fn route(self, host: &str) {
        let [v4, v6] = self.ips(ROUTER);
        ip(host, &format!("route replace default via {v4}\nroute replace ::/0 via {v6}"));
    }

    /// The cable carries nothing, and both ends keep their carrier.
    pub fn cut(self, host: &str) {
        ip(SWITCH, &format!("link set {} nomaster", self.port(host)));
    }

    pub fn drop_carrier(self, host: &str) {
        ip(SWITCH, &format!("link set {} down", self.port(host)));
    }

    pub fn mend(self, host: &str) {
        ip(SWITCH, &format!("link set {} master {} up", self.port(host), self.bridge));
    }
}

/// The switch drops every frame to and from the host on these segments. Unlike [`Segment::cut`],
/// the switch remembers the host's port. A switch that forgot the port would flood the host's
/// frames to the other nodes, whose Cilium would answer them.
pub fn drop_frames(host: &str, segments: &[Segment]) {
    let ports: Vec<_> =
        segments.iter().map(|segment| format!("{:?}", segment.port(host))).collect();
    let ports = ports.join(", ");
    let arriving = format!(
        "chain arriving {{ type filter hook prerouting priority 0; iifname {{ {ports} }} drop; }}"
    );
    let leaving = format!(
        "chain leaving {{ type filter hook postrouting priority 0; oifname {{ {ports} }} drop; }}"
    );
    nft(SWITCH, &format!("table bridge cut-{host} {{\n{arriving}\n{leaving}\n}}"));
}

pub fn pass_frames(host: &str) {
    nft(SWITCH, &format!("delete table bridge cut-{host}"));
}

/// The switch drops the frames of the LAN that match any of these nftables expressions, until
/// [`forward_all`].
pub fn drop_between_ports(matches: &[String]) {
    let rules: String = matches.iter().map(|rule| format!("{rule} drop\n")).collect();
    let chain = format!("chain passing {{ type filter hook forward priority 0\n{rules}}}");
    nft(SWITCH, &format!("table bridge partial {{\n{chain}\n}}"));
}

/// No frame passes from the first host of each pair to the second.
pub fn part(pairs: &[(&str, &str)]) {
    let between = |(from, to): &(&str, &str)| {
        format!("iifname {:?} oifname {:?}", LAN.port(from), LAN.port(to))
    };
    drop_between_ports(&Vec::from_iter(pairs.iter().map(between)));
}

pub fn forward_all() {
    nft(SWITCH, "delete table bridge partial");
}

/// The LAN with its router and a client, and a host beyond the router.
pub fn build() {
    crate::lab::sandbox::require();
    prepare(SWITCH);
    [LAN, MANAGEMENT, BEYOND].into_iter().for_each(Segment::create);
    MANAGEMENT.configure(SWITCH, MANAGEMENT.bridge);
    [ROUTER, CLIENT, FAR].into_iter().for_each(add_host);
    forward(ROUTER);
    for (segment, host) in [(LAN, CLIENT), (BEYOND, FAR)] {
        segment.plug(ROUTER);
        segment.plug(host);
        segment.route(host);
    }
}

pub fn add_host(host: &str) {
    ip(SWITCH, &format!("netns add {host}"));
    prepare(host);
}

fn prepare(host: &str) {
    on(host, || {
        for scope in ["all", "default"] {
            write_sysctl(&format!("ipv6/conf/{scope}/accept_dad"), "0");
            // A new namespace inherits these from the machine.
            for setting in ["rp_filter", "arp_ignore", "arp_announce"] {
                write_sysctl(&format!("ipv4/conf/{scope}/{setting}"), "0");
            }
        }
    });
    ip(host, "link set lo up");
}

pub fn forward(host: &str) {
    sysctl(host, "ipv4/ip_forward", "1");
    sysctl(host, "ipv6/conf/all/forwarding", "1");
}

/// Runs `work` on a thread in the host's namespace. Sockets and processes that it makes stay there.
pub fn on<T: Send>(host: &str, work: impl FnOnce() -> T + Send) -> T {
    crate::lab::sandbox::require();
    let thread = || {
        if host != SWITCH {
            let namespace = File::open(format!("/run/netns/{host}"))
                .unwrap_or_else(|_| panic!("no host {host:?}"));
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        }
        work()
    };
    std::thread::scope(|scope| {
        scope.spawn(thread).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub fn sysctl(host: &str, name: &str, value: &str) {
    on(host, || write_sysctl(name, value));
}

fn write_sysctl(name: &str, value: &str) {
    std::fs::write(format!("/proc/sys/net/{name}"), value)
        .unwrap_or_else(|error| panic!("cannot set {name}: {error}"));
}

/// Runs `ip` commands, one to a line.
pub fn ip(host: &str, commands: &str) -> String {
    on(host, || tools::feed(tools::command("ip").args(["-batch", "-"]), commands))
}

pub fn nft(host: &str, commands: &str) -> String {
    on(host, || tools::feed(tools::command("nft").args(["-f", "-"]), commands))
}

pub fn try_shell(host: &str, line: &str) -> Outcome {
    on(host, || tools::attempt(tools::command("sh").args(["-ec", line]), ""))
}

pub fn shell(host: &str, line: &str) -> String {
    on(host, || tools::run(tools::command("sh").args(["-ec", line])))
}

/// Every address that the host's kernel has, with its device. Beside Cilium, Holdfast adds IPv6
/// ones as local routes.
pub fn addresses(host: &str) -> BTreeSet<(IpAddr, String)> {
    let mut found = BTreeSet::new();
    let mut has_cilium = false;
    for entry in on(host, || Vec::from_iter(nix::ifaddrs::getifaddrs().unwrap())) {
        has_cilium |= entry.interface_name == "cilium_host";
        let Some(address) = entry.address else { continue };
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        let v6 = address.as_sockaddr_in6().map(|v6| IpAddr::from(v6.ip()));
        found.extend(v4.or(v6).map(|ip| (ip, entry.interface_name)));
    }
    if has_cilium {
        let routes: Vec<Value> =
            serde_json::from_str(&shell(host, "ip -6 -json route show table local proto 72"))
                .unwrap();
        // The kernel lists a route for a while after it has expired.
        for route in routes.iter().filter(|route| route["expires"].as_i64() > Some(0)) {
            found.insert((route["dst"].as_str().unwrap().parse().unwrap(), "lo".into()));
        }
    }
    found
}

/// The node that has each address.
pub type Owners = BTreeMap<String, String>;

pub fn owners() -> Owners {
    let mut owners = Owners::new();
    for entry in std::fs::read_dir("/run/netns").unwrap() {
        let host = entry.unwrap().file_name().into_string().unwrap();
        if is_node(&host) {
            owners
                .extend(addresses(&host).into_iter().map(|(ip, _)| (ip.to_string(), host.clone())));
        }
    }
    owners
}

/// The device on which the host has an address.
pub fn device_of(host: &str, address: &str) -> Option<String> {
    addresses(host).into_iter().find(|found| Ok(found.0) == address.parse()).map(|found| found.1)
}

pub fn has(host: &str, address: &str) -> bool {
    device_of(host, address).is_some()
}
