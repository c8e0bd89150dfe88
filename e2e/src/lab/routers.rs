//! BIRD and FRR as the lab's router, with a session for each node.

use std::collections::BTreeSet;

use crate::lab::net::{self, LAN, ROUTER, SWITCH};
use crate::lab::processes::Processes;
use crate::lab::sandbox::WORK;
use crate::lab::{tools, wait};

pub const ASN: u32 = 64512;
/// The nodes' AS number takes four octets.
pub const NODES_ASN: u32 = 4_200_000_001;
const FAST_BFD: &str = r#"interface "*" { interval 100 ms; multiplier 3; };"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Make {
    Bird,
    Frr,
}

#[derive(Clone, Copy)]
pub struct Router {
    pub make: Make,
    pub nodes_asn: u32,
    /// The family of the sessions. Each carries both families' routes.
    pub over_ipv6: bool,
    pub password: Option<&'static str>,
    pub bfd: bool,
    /// The router keeps its own defaults. A tuned router only listens, takes a session again a
    /// second after an error, and offers BFD at 100 ms times 3, which suits scenarios that end many
    /// sessions.
    pub untuned: bool,
    /// More of BIRD's configuration, or of FRR's `router bgp`.
    pub extra: &'static str,
}

impl Router {
    pub fn of(make: Make) -> Self {
        Self {
            make,
            nodes_asn: NODES_ASN,
            over_ipv6: false,
            password: None,
            bfd: false,
            untuned: false,
            extra: "",
        }
    }

    /// The BgpPeer that matches it. `more` is in YAML's flow style.
    pub fn peer(self, name: &str, more: &str) -> String {
        let address = LAN.ips(ROUTER)[usize::from(self.over_ipv6)];
        let bfd = if self.bfd { "bfd: {}," } else { "" };
        let spec =
            format!("address: '{address}', asn: {ASN}, localAsn: {}, {bfd} {more}", self.nodes_asn);
        format!(
            "---\n{{apiVersion: holdfast.dev/v1alpha1, kind: BgpPeer, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
        )
    }

    pub fn start(self, run: &Processes, nodes: &[String]) -> Self {
        for family in ["ipv4", "ipv6"] {
            // Spread connections by their ports too.
            net::sysctl(ROUTER, &format!("{family}/fib_multipath_hash_policy"), "1");
        }
        let neighbours =
            nodes.iter().map(|node| (node, LAN.ips(node)[usize::from(self.over_ipv6)]));
        match self.make {
            Make::Bird => {
                let password = self
                    .password
                    .map(|password| format!("password \"{password}\";"))
                    .unwrap_or_default();
                let tuning = if self.untuned { "" } else { "passive; error wait time 1, 1;" };
                let session = |(node, address)| {
                    format!(
                        "protocol bgp {node} {{ local as {ASN}; neighbor {address} as {}; direct; {tuning} {password} bfd {}; \
                         ipv4 {{ import all; export where source = RTS_STATIC; extended next hop; }}; \
                         ipv6 {{ import all; export none; }}; }}\n",
                        self.nodes_asn,
                        if self.bfd { "on" } else { "off" }
                    )
                };
                let kernel = ["ipv4", "ipv6"].map(|family| {
                    format!("protocol kernel {{ merge paths; {family} {{ export where source = RTS_BGP; }}; }}\n")
                });
                let protocols =
                    kernel.concat() + &neighbours.map(session).collect::<String>() + self.extra;
                launch_bird(run, ROUTER, if self.untuned { "" } else { FAST_BFD }, &protocols);
            }
            Make::Frr => self.start_frr(
                run,
                neighbours
                    .map(|(_, address)| format!("neighbor {address} peer-group nodes\n"))
                    .collect::<String>()
                    + self.extra,
            ),
        }
        self
    }

    fn start_frr(self, run: &Processes, neighbours: String) {
        let password = self
            .password
            .map(|password| format!("neighbor nodes password {password}\n"))
            .unwrap_or_default();
        let passive = if self.untuned { "" } else { "neighbor nodes passive\n" };
        let bfd = match (self.bfd, self.untuned) {
            (false, _) => "",
            (true, false) => "neighbor nodes bfd profile fast\n",
            (true, true) => "neighbor nodes bfd\n",
        };
        let bgp = format!(
            "router bgp {ASN}\nbgp router-id 192.0.2.254\nno bgp ebgp-requires-policy\nneighbor nodes peer-group\n\
             neighbor nodes remote-as {}\n{passive}{password}{bfd}{neighbours}\
             address-family ipv6 unicast\nneighbor nodes activate\n",
            self.nodes_asn,
        );
        let bfd = "bfd\nprofile fast\ntransmit-interval 100\nreceive-interval 100\n";
        start_frr(run, ROUTER, &[("zebra", ""), ("bfdd", bfd), ("bgpd", &bgp)]);
    }

    /// What the router says of its routes to a prefix.
    pub fn describe(self, prefix: &str) -> String {
        match self.make {
            Make::Bird => birdc(ROUTER, &format!("show route {prefix} all")),
            Make::Frr => {
                let family = if prefix.contains(':') { "ipv6" } else { "ipv4" };
                net::try_shell(ROUTER, &format!("vtysh -c 'show bgp {family} unicast {prefix}'"))
                    .out
            }
        }
    }
}

/// Starts FRR's daemons, each with its configuration. Only one host of a lab can have them.
pub fn start_frr(run: &Processes, host: &str, daemons: &[(&str, &str)]) {
    // FRR insists on a user in its group, and writes outside its own folder.
    let groups = tools::write("group", "root:x:0:\nfrrvty:x:0:root\n");
    net::shell(
        SWITCH,
        &format!(
            "mount --bind {groups} /etc/group; mount -t tmpfs lab /var/tmp; mkdir -p /run/frr"
        ),
    );
    for (daemon, config) in daemons {
        let mut command = tools::command(daemon);
        command.args([
            "--user=root",
            "--group=root",
            "--vty_port=0",
            "--log=stdout",
            "--config_file",
        ]);
        command.arg(tools::write(&format!("{daemon}.conf"), config));
        run.launch(host, daemon, command);
        wait::until(&format!("{daemon} is up"), || {
            std::path::Path::new(&format!("/run/frr/{daemon}.vty")).exists()
        });
    }
}

pub fn start_bird(run: &Processes, host: &str, protocols: &str) {
    launch_bird(run, host, FAST_BFD, protocols);
}

fn launch_bird(run: &Processes, host: &str, bfd: &str, protocols: &str) {
    let config = format!(
        "log stderr all; router id {}; protocol device {{}}\nprotocol bfd {{ {bfd} }}\n{protocols}",
        LAN.ips(host)[0]
    );
    let mut command = tools::command("bird");
    command.args([
        "-f",
        "-s",
        &format!("{WORK}/{host}.bird"),
        "-c",
        &tools::write(&format!("{host}/bird.conf"), config),
    ]);
    run.launch(host, "bird", command);
    wait::until("BIRD is up", || birdc(host, "show status").contains("up and running"));
}

pub fn birdc(host: &str, command: &str) -> String {
    net::try_shell(host, &format!("birdc -s {WORK}/{host}.bird {command}")).out
}

/// The nodes to which the router's kernel sends an address.
pub fn next_hops(address: &str) -> Vec<String> {
    let route = net::try_shell(ROUTER, &format!("ip route get fibmatch {address}")).out;
    let hops = route.split("via ").skip(1).filter_map(|rest| {
        rest.trim_start_matches("inet6 ").split(' ').next()?.rsplit(['.', ':']).next()
    });
    hops.map(|number| format!("n{number}")).collect::<BTreeSet<_>>().into_iter().collect()
}
