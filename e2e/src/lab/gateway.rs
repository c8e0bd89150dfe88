//! The servers of a small site's router: dnsmasq for DNS and DHCP, and miniupnpd.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::Lab;
use crate::lab::net::{self, BEYOND, LAN, ROUTER, SWITCH};
use crate::lab::sandbox::WORK;
use crate::lab::{tools, wait};

pub const DNSMASQ: &str = "dnsmasq";
pub const DHCPD: &str = "dhcpd";
pub const KEA: &str = "kea-dhcp4";
pub const MINIUPNPD: &str = "miniupnpd";
/// What the router says is its outside address. No host has it, and nothing is sent to it.
/// miniupnpd refuses to work with the addresses that are set aside for tests.
pub const OUTSIDE_ADDRESS: &str = "192.0.3.1";

/// Makes the router every host's name server. Call it before the programs start that look names up.
pub fn use_routers_dns() {
    let settings = tools::write("resolv.conf", format!("nameserver {}\n", LAN.ips(ROUTER)[0]));
    net::shell(SWITCH, &format!("mount --bind {settings} /etc/resolv.conf"));
}

/// A line of dnsmasq's file of leases.
#[derive(Clone, Debug)]
pub struct DhcpLease {
    pub ends: u64,
    pub address: String,
    pub hostname: String,
}

pub fn leases() -> Vec<DhcpLease> {
    let lease = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [ends, _, address, hostname, _] => Some(DhcpLease {
            ends: ends.parse().ok()?,
            address: address.into(),
            hostname: hostname.into(),
        }),
        _ => None,
    };
    fs::read_to_string(format!("{WORK}/leases"))
        .unwrap_or_default()
        .lines()
        .filter_map(lease)
        .collect()
}

impl Lab {
    /// Starts dnsmasq afresh, with the leases that it had. `more` has lines of its configuration.
    pub fn start_dnsmasq(&self, more: &str) {
        if self.run.names_on(ROUTER).iter().any(|name| name == DNSMASQ) {
            self.run.stop(ROUTER, DNSMASQ);
        }
        let hosts = format!("{WORK}/hosts");
        fs::OpenOptions::new().create(true).append(true).open(&hosts).unwrap();
        let config = format!(
            "interface={}\nbind-interfaces\nno-resolv\nno-hosts\naddn-hosts={hosts}\ndomain=lab.test\nlocal=/lab.test/\n\
             dhcp-leasefile={WORK}/leases\n{more}\n",
            LAN.link
        );
        let starts = || self.run.log(ROUTER, DNSMASQ).matches(&format!("read {hosts}")).count();
        let mut command = tools::command(DNSMASQ);
        let before = starts();
        command
            .arg("--no-daemon")
            .arg(format!("--conf-file={}", tools::write("dnsmasq.conf", config)));
        self.run.launch(ROUTER, DNSMASQ, command);
        wait::until("dnsmasq is up", || starts() > before);
    }

    /// Starts ISC's server with no leases, and at its defaults apart from the range and the lease time.
    pub fn start_dhcpd(&self, range: [&str; 2], lease_seconds: u32) {
        let [first, last] = range;
        let config = format!(
            "default-lease-time {lease_seconds}; max-lease-time {lease_seconds}; min-lease-time {lease_seconds};\n\
             subnet 192.0.2.0 netmask 255.255.255.0 {{ range {first} {last}; }}\n"
        );
        let mut command = tools::command(DHCPD);
        command.args(["-4", "-d", "--no-pid", "-cf", &tools::write("dhcpd.conf", config)]);
        command.args(["-lf", &tools::write("dhcpd.leases", ""), LAN.link]);
        self.run.launch(ROUTER, DHCPD, command);
    }

    /// The same for Kea.
    pub fn start_kea(&self, range: [&str; 2], lease_seconds: u32) {
        let config = json!({"Dhcp4": {
            "interfaces-config": {"interfaces": [LAN.link]},
            "lease-database": {"type": "memfile", "persist": false},
            "valid-lifetime": lease_seconds,
            "subnet4": [{"id": 1, "subnet": "192.0.2.0/24", "pools": [{"pool": range.join(" - ")}]}],
        }});
        let mut command = tools::command(KEA);
        command.args(["-c", &tools::write("kea.json", config.to_string())]);
        command.envs([("KEA_PIDFILE_DIR", WORK), ("KEA_LOCKFILE_DIR", WORK)]);
        self.run.launch(ROUTER, KEA, command);
    }

    /// Gives dnsmasq these names, in the format of `/etc/hosts`.
    pub fn set_dns(&self, hosts: &str) {
        tools::write("hosts", hosts);
        self.run.signal(ROUTER, DNSMASQ, Signal::SIGHUP);
    }

    /// Starts miniupnpd in secure mode, refusing ports above 1000.
    pub fn start_miniupnpd(&self) {
        let chains =
            "chain miniupnpd {}\nchain prerouting_miniupnpd {}\nchain postrouting_miniupnpd {}";
        let hook = "chain prerouting { type nat hook prerouting priority -100; jump prerouting_miniupnpd; }";
        net::nft(ROUTER, &format!("table inet filter {{\n{chains}\n{hook}\n}}"));
        let config = format!(
            "ext_ifname={}\next_ip={OUTSIDE_ADDRESS}\nlistening_ip={}\nipv6_disable=yes\nenable_natpmp=no\nenable_upnp=yes\n\
             secure_mode=yes\nupnp_table_name=filter\nupnp_nat_table_name=filter\nuuid=00000000-0000-4000-8000-000000000001\n\
             allow 1-1000 192.0.2.0/24 1-1000\ndeny 0-65535 0.0.0.0/0 0-65535\n",
            BEYOND.link, LAN.link
        );
        let mut command = tools::command(MINIUPNPD);
        command.args([
            "-d",
            "-P",
            &format!("{WORK}/miniupnpd.pid"),
            "-f",
            &tools::write("miniupnpd.conf", config),
        ]);
        self.run.launch(ROUTER, MINIUPNPD, command);
    }
}
