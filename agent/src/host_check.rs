//! Which of the node's settings are in Holdfast's way, and the command that cures each.

use holdfast_crds::egress::TUNNEL_LINK;
use holdfast_crds::finding::{Affected, HostFinding};
use holdfast_crds::report::LIMIT;
use holdfast_crds::{Family, Link};

use crate::model::network::Network;
use crate::model::settings::{
    EGRESS_COMMENT, FORWARD_COMMENT, ForwardDrop, HostSettings, KernelErrors, LinkSettings,
};

const NOT_BALANCED: &str = "so the API's connections stay on that node";

/// Whether the node can pass a connection to the control plane's address on to another node.
pub fn can_balance(settings: &HostSettings, errors: &KernelErrors, family: Family) -> bool {
    balancing(settings, errors)
        .iter()
        .all(|finding| finding.family.is_some_and(|affected| affected != family))
}

pub fn findings(
    settings: &HostSettings,
    errors: &KernelErrors,
    network: &Network,
) -> Vec<HostFinding> {
    let mut findings = balancing(settings, errors);
    for (id, link) in network.links.iter().filter(|(_, link)| link.carrier) {
        let of_link = settings.links.get(id).copied().unwrap_or_default();
        findings.extend(reverse_path_v4(link, of_link));
        if settings.strict_ipv6_paths {
            findings.extend(reverse_path_v6(link));
        }
    }
    if settings.links.values().any(|link| link.answers_all_arp) {
        findings.extend(stray_arp(errors, network));
    }
    findings.extend(keeping_connections(settings, errors, network));
    if let Some(error) = &errors.exports {
        let message = format!(
            "the kernel refuses the routes for the routing daemon ({error}): run `modprobe veth`, and enable the family"
        );
        findings.push(HostFinding {
            blocks_traffic: true,
            ..finding(Affected::RoutingTable, None, message)
        });
    }
    for (link, error) in &errors.vlans {
        let message = format!("the link {link} cannot be made: {error}");
        findings.push(HostFinding {
            link: Some(link.clone()),
            blocks_traffic: true,
            ..finding(Affected::Vlan, None, message)
        });
    }
    findings.truncate(LIMIT);
    findings
}

fn finding(affects: Affected, family: Option<Family>, message: String) -> HostFinding {
    HostFinding { affects, link: None, family, blocks_traffic: false, message }
}

fn balancing(settings: &HostSettings, errors: &KernelErrors) -> Vec<HostFinding> {
    let mut findings = Vec::new();
    let mut add = |family, message| findings.push(finding(Affected::LoadBalance, family, message));
    if !errors.missing_modules.is_empty() {
        let modules = errors.missing_modules.join(" ");
        add(
            None,
            format!("the kernel lacks {modules}, {NOT_BALANCED}: run `modprobe -a {modules}`"),
        );
    }
    for &family in &settings.not_forwarded {
        let sysctl = if family == Family::IPv4 {
            "net.ipv4.ip_forward"
        } else {
            "net.ipv6.conf.all.forwarding"
        };
        add(
            Some(family),
            format!("{family} forwarding is off, {NOT_BALANCED}: run `sysctl -w {sysctl}=1`"),
        );
    }
    for drop @ ForwardDrop { family, table, chain } in &settings.forward_drops {
        let cure = accept(drop, ("-m conntrack --ctstate DNAT", "ct status dnat"), FORWARD_COMMENT);
        add(
            *family,
            format!(
                "the firewall's chain {chain} in table {table} drops forwarded packets, {NOT_BALANCED}: run `{cure}`"
            ),
        );
    }
    findings
}

fn keeping_connections(
    settings: &HostSettings,
    errors: &KernelErrors,
    network: &Network,
) -> Vec<HostFinding> {
    let mut findings = Vec::new();
    for &family in &errors.cannot_pass {
        let name = family.to_string().to_lowercase();
        let message = format!(
            "the kernel cannot pass packets to another node: run `modprobe -a nft_dup_{name} nft_reject_{name} nft_fib_{name} nft_hash`. Talos's kernel has no nft_dup_{name}, so use connections.replicate there"
        );
        findings.push(finding(Affected::Draining, Some(family), message));
    }
    if let Some(error) = &errors.connections {
        let modules = "nft_fib_ipv4 nft_fib_ipv6 nft_nat nft_chain_nat";
        let message = format!(
            "the kernel refuses the rules that keep connections ({error}): run `modprobe -a {modules}`"
        );
        findings.push(finding(Affected::Draining, None, message));
    }
    let mut add = |family, message: &str| {
        findings.push(finding(Affected::Replication, family, message.into()))
    };
    if network.has_ipvs {
        add(
            None,
            "kube-proxy is in IPVS mode, where every node takes replies to the address for itself: use its nftables or iptables mode",
        );
    }
    if let Some(link) = &network.wireguard {
        add(
            None,
            &format!(
                "the CNI's WireGuard link {link} drops packets that have the address as their source: remove replicate"
            ),
        );
    }
    // A request reaches a pod by the overlay, and the reply leaves by the link.
    if network.has_overlay {
        let strict = network
            .links
            .iter()
            .filter(|(id, _)| settings.links.get(id).is_some_and(|link| link.rp_filter == 1));
        if let Some(name) = strict.map(|(_, link)| &link.name).next() {
            let cure = "run `sysctl -w net.ipv4.conf.all.rp_filter=2`";
            add(
                Some(Family::IPv4),
                &format!("rp_filter=1 on {name} would drop them beside the pods' overlay: {cure}"),
            );
        }
        if settings.strict_ipv6_paths {
            add(
                Some(Family::IPv6),
                "firewalld would drop them beside the pods' overlay: set IPv6_rpfilter=no in firewalld.conf",
            );
        }
    }
    findings
}

/// The finding for a firewall that has dropped every trial packet of the family.
pub fn dropped_egress(settings: &HostSettings, family: Family) -> HostFinding {
    let mut drops = settings.egress_drops.iter();
    let message = match drops.find(|drop| drop.family.is_none_or(|only| only == family)) {
        Some(drop @ ForwardDrop { table, chain, .. }) => {
            let cure = [("-i", "iifname"), ("-o", "oifname")].map(|(flag, word)| {
                let matches =
                    (&*format!("{flag} {TUNNEL_LINK}"), &*format!("{word} {TUNNEL_LINK}"));
                accept(drop, matches, EGRESS_COMMENT)
            });
            let cure = cure.join(" && ");
            format!(
                "the firewall's chain {chain} in table {table} drops other nodes' egress traffic: run `{cure}`"
            )
        }
        None => format!(
            "the firewall drops other nodes' egress traffic: let the node forward what comes from and goes to the link {TUNNEL_LINK}. A Calico host policy must allow the sources in the VipNodes' spec.tunnel"
        ),
    };
    HostFinding { blocks_traffic: true, ..finding(Affected::Egress, Some(family), message) }
}

/// The command that lets connections through the chain. `matches` describes them for iptables and
/// for nft. The rule goes last, so that it overrides no NetworkPolicy.
fn accept(
    ForwardDrop { family, table, chain }: &ForwardDrop,
    matches: (&str, &str),
    comment: &str,
) -> String {
    let (program, nft_family) = match family {
        Some(Family::IPv4) => ("iptables", "ip"),
        Some(Family::IPv6) => ("ip6tables", "ip6"),
        None => ("", "inet"),
    };
    // iptables cannot read its own table any more once nft has added a rule to it.
    if family.is_some() && chain == "FORWARD" {
        format!(
            "{program} -t {table} -A FORWARD {} -m comment --comment {comment} -j ACCEPT",
            matches.0
        )
    } else {
        format!("nft add rule {nft_family} {table} {chain} {} accept comment {comment}", matches.1)
    }
}

/// A strict filter drops whatever comes from beyond the link's own subnets, unless the default
/// route leaves by the link. Hosts on those subnets are still served, so if there are any, only a
/// pool with `gateways` expects more.
fn dropped_by_path(link: &Link, family: Family, message: String) -> Option<HostFinding> {
    let has_subnet = link.subnets.iter().any(|subnet| Family::of(subnet.addr()) == family);
    (!link.default_routes.contains(&family)).then(|| HostFinding {
        link: Some(link.name.clone()),
        blocks_traffic: true,
        ..finding(
            if has_subnet { Affected::Gateway } else { Affected::Layer2 },
            Some(family),
            message,
        )
    })
}

/// The sysctls are written with slashes, because a VLAN's name has a dot. The higher of a link's
/// value and `all` counts.
fn reverse_path_v4(link: &Link, settings: LinkSettings) -> Option<HostFinding> {
    let name = &link.name;
    let has_address = link.addresses.iter().any(|own| own.addr().is_ipv4());
    let message = match settings.rp_filter {
        1 if has_address => format!(
            "rp_filter=1 drops what arrives on {name} from behind a router: run `sysctl -w net/ipv4/conf/{name}/rp_filter=2`"
        ),
        // On a link with no IPv4 address, the loose filter is as strict as the other.
        1.. if !has_address => format!(
            "rp_filter drops what arrives on {name}, because the node has no IPv4 address there: give it one, or run `sysctl -w net/ipv4/conf/all/rp_filter=0 net/ipv4/conf/{name}/rp_filter=0`"
        ),
        _ => return None,
    };
    dropped_by_path(link, Family::IPv4, message)
}

fn reverse_path_v6(link: &Link) -> Option<HostFinding> {
    let message = format!(
        "firewalld's IPv6_rpfilter drops what arrives on {}: run `sed -i s/^IPv6_rpfilter=.*/IPv6_rpfilter=no/ /etc/firewalld/firewalld.conf && firewall-cmd --reload`",
        link.name
    );
    dropped_by_path(link, Family::IPv6, message)
}

/// With `arp_ignore=1` the agent answers ARP in the kernel's place, and only on the address's own
/// link.
fn stray_arp(errors: &KernelErrors, network: &Network) -> Option<HostFinding> {
    let cure = "`sysctl -w net.ipv4.conf.all.arp_ignore=1`";
    let (affects, message) = if network.has_ipvs {
        let cause = "kube-proxy is in IPVS mode, and the node answers ARP for every Service whoever holds it";
        (
            Affected::Services,
            format!("{cause}: set kube-proxy's ipvs.strictARP: true, or run {cure}"),
        )
    } else {
        let error = errors.arp_filter.as_ref()?;
        let cause = format!(
            "the kernel refuses the ARP filter ({error}), which needs CONFIG_NF_TABLES_ARP"
        );
        (
            Affected::Layer2,
            format!("{cause}, so the node's other links answer for the address too: run {cure}"),
        )
    };
    Some(finding(affects, Some(Family::IPv4), message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::{LINK, network};

    type Edit = fn(&mut HostSettings, &mut Link, &mut bool, &mut KernelErrors);

    fn rp_filter(settings: &mut HostSettings, rp_filter: u8) {
        settings.links.insert(LINK, LinkSettings { rp_filter, answers_all_arp: false });
    }

    fn answer_arp(settings: &mut HostSettings) {
        settings.links.insert(LINK, LinkSettings { rp_filter: 0, answers_all_arp: true });
    }

    fn strip(link: &mut Link) {
        link.addresses.clear();
        link.subnets.clear();
    }

    fn drop_in(family: Option<Family>, chain: &str) -> Vec<ForwardDrop> {
        vec![ForwardDrop { family, table: "filter".into(), chain: chain.into() }]
    }

    #[test]
    fn each_setting_that_is_in_the_way_is_found_with_its_cure() {
        use Affected::*;
        // The finding is given as what it affects, whether it blocks traffic, and a part of its
        // cure.
        type Case = (Edit, Option<(Affected, bool, &'static str)>);
        let cases: [Case; 17] = [
            (|_, _, _, _| {}, None),
            (|settings, _, _, _| rp_filter(settings, 2), None),
            (
                |settings, _, _, _| rp_filter(settings, 1),
                Some((Gateway, true, "conf/eth0/rp_filter=2")),
            ),
            (
                |settings, link, _, _| {
                    rp_filter(settings, 1);
                    link.default_routes = vec![Family::IPv4];
                },
                None,
            ),
            (|_, link, _, _| strip(link), None),
            (
                |settings, link, _, _| {
                    rp_filter(settings, 2);
                    strip(link);
                },
                Some((Layer2, true, "all/rp_filter=0 net/ipv4/conf/eth0/rp_filter=0")),
            ),
            (
                |settings, _, _, _| settings.strict_ipv6_paths = true,
                Some((Layer2, true, "IPv6_rpfilter=no")),
            ),
            (|settings, _, _, _| answer_arp(settings), None),
            (|_, _, has_ipvs, _| *has_ipvs = true, None),
            (
                |settings, _, has_ipvs, _| {
                    answer_arp(settings);
                    *has_ipvs = true;
                },
                Some((Services, false, "strictARP")),
            ),
            (|_, _, _, errors| errors.arp_filter = Some("no".into()), None),
            (
                |settings, _, _, errors| {
                    answer_arp(settings);
                    errors.arp_filter = Some("no".into());
                },
                Some((Layer2, false, "CONFIG_NF_TABLES_ARP")),
            ),
            (
                |_, _, _, errors| errors.missing_modules = vec!["nft_fib_inet"],
                Some((LoadBalance, false, "modprobe -a nft_fib_inet")),
            ),
            (
                |settings, _, _, _| settings.not_forwarded = vec![Family::IPv4],
                Some((LoadBalance, false, "ip_forward=1")),
            ),
            (
                |settings, _, _, _| settings.forward_drops = drop_in(Some(Family::IPv6), "FORWARD"),
                Some((LoadBalance, false, "`ip6tables -t filter -A FORWARD")),
            ),
            (
                |settings, _, _, _| settings.forward_drops = drop_in(Some(Family::IPv4), "forward"),
                Some((LoadBalance, false, "`nft add rule ip filter forward")),
            ),
            (
                |settings, _, _, _| settings.forward_drops = drop_in(None, "FORWARD"),
                Some((LoadBalance, false, "`nft add rule inet filter FORWARD")),
            ),
        ];
        for (edit, expected) in cases {
            let mut settings = HostSettings::default();
            let mut network = network();
            let mut errors = KernelErrors::default();
            edit(
                &mut settings,
                network.links.get_mut(&LINK).unwrap(),
                &mut network.has_ipvs,
                &mut errors,
            );
            let mut found = findings(&settings, &errors, &network);
            let of_replication: Vec<_> =
                found.extract_if(.., |found| found.affects == Replication).collect();
            assert_eq!(
                of_replication.iter().any(|found| found.message.contains("IPVS")),
                network.has_ipvs
            );
            match (found.as_slice(), expected) {
                ([], None) => {}
                ([found], Some((affects, blocks_traffic, cure))) => {
                    assert_eq!(
                        (found.affects, found.blocks_traffic),
                        (affects, blocks_traffic),
                        "{found:?}"
                    );
                    assert!(found.message.contains(cure), "{found:?}");
                }
                (found, _) => panic!("{found:?} instead of {expected:?}, for {settings:?}"),
            }
        }
    }

    #[test]
    fn only_the_family_that_is_not_forwarded_loses_its_load_balancer() {
        let for_each_family = |settings| {
            Family::ALL.map(|family| can_balance(&settings, &KernelErrors::default(), family))
        };
        assert_eq!(for_each_family(HostSettings::default()), [true, true]);
        assert_eq!(
            for_each_family(HostSettings {
                not_forwarded: vec![Family::IPv6],
                ..HostSettings::default()
            }),
            [true, false]
        );
        assert_eq!(
            for_each_family(HostSettings {
                forward_drops: drop_in(None, "x"),
                ..HostSettings::default()
            }),
            [false, false]
        );
    }
}
