//! Reading the kernel's network settings. Holdfast writes none of them.

use std::str::FromStr;

use holdfast_crds::Family;

use crate::model::settings::LinkSettings;

pub fn read<T: FromStr>(path: &str) -> Option<T> {
    std::fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}

/// The higher of the link's value and that of `all`, which is the one that the kernel goes by.
fn in_effect(link: &str, setting: &str) -> Option<u8> {
    Some(
        read::<u8>(&format!("ipv4/conf/all/{setting}"))?
            .max(read(&format!("ipv4/conf/{link}/{setting}"))?),
    )
}

/// Whether the kernel answers ARP on a link for an address on `lo`. kube-proxy's `strictARP` stops
/// it.
pub fn answers_arp_for_loopback(link: &str) -> bool {
    ["arp_ignore", "arp_filter"].into_iter().all(|setting| in_effect(link, setting) == Some(0))
}

/// The `rp_filter` in effect on a link: 0 is off, 1 is strict and 2 is loose.
pub fn rp_filter(link: &str) -> u8 {
    in_effect(link, "rp_filter").unwrap_or_default()
}

pub fn has_link(link: &str) -> bool {
    in_effect(link, "rp_filter").is_some()
}

pub fn of_link(link: &str) -> LinkSettings {
    LinkSettings { rp_filter: rp_filter(link), answers_all_arp: answers_arp_for_loopback(link) }
}

/// A kernel that was started with `ipv6.disable=1` has no IPv6 settings at all.
pub fn is_ipv6_disabled(link: &str) -> bool {
    read(&format!("ipv6/conf/{link}/disable_ipv6")) != Some(0)
}

pub fn forwards(family: Family) -> bool {
    read(if family == Family::IPv4 { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" })
        != Some(0)
}

/// For how many seconds the kernel tracks a TCP connection that is idle.
pub fn idle_connection_lifetime() -> u32 {
    read("netfilter/nf_conntrack_tcp_timeout_established").unwrap_or(86_400)
}

pub fn reports_connections() -> bool {
    read("netfilter/nf_conntrack_events") != Some(0)
}
