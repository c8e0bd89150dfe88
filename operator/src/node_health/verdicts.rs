//! One verdict for each node and link, from all agents' reports of who answers them.
//!
//! A silence between two nodes does not say which is at fault. The routers do: a node is to blame if
//! it has lost a router that another node still reaches, or if nothing answers it at all. Two nodes
//! that both reach the rest are both sound, and only cannot stand by for each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Link;
use holdfast_crds::reach::Reach;

use crate::cache::nodes::{NodeCache, NodeInfo};

/// Every agent has noticed and reported a router's failure or return within this time.
const REPORTED_WITHIN: Duration = Duration::from_secs(3);
const MOST_NAMES: usize = 8;

/// A node's name, and the name of one of its links.
pub type Port = (String, String);

/// A node with no verdict is sound, as far as anyone knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    pub cut_off: Option<CutOff>,
    /// The nodes that get no answer from it. If their own links work, it may be dead.
    pub unanswered_by: BTreeSet<String>,
    /// Some of those are known to reach other hosts.
    pub may_be_dead: bool,
    /// The living nodes that it cannot reach, although both reach other hosts.
    pub apart_from: BTreeSet<String>,
    /// The routers that do not answer it, whoever is to blame.
    pub silent_routers: Vec<IpAddr>,
    /// Nothing answers it, whoever is to blame.
    pub isolated: bool,
}

/// The node's own link is at fault.
#[derive(Clone, Debug, PartialEq)]
pub struct CutOff {
    /// The node whose link works.
    pub unlike: String,
    /// The router that only that node reaches, unless the two have none.
    pub router: Option<IpAddr>,
    since: Time,
    /// The other node has been heard from since, so its report is not merely out of date.
    pub is_confirmed: bool,
}

#[derive(Default)]
pub struct Verdicts {
    all: BTreeMap<Port, Verdict>,
    /// The silences, by the observer's name and the silent node's link.
    silences: BTreeMap<(String, Port), Silence>,
}

struct Silence {
    began: Time,
    /// Since when the silent node is known to be alive, and to reach other hosts.
    sound_since: Option<Time>,
}

impl Silence {
    /// Whether the two nodes are both sound, and still cannot reach each other. A node that has died
    /// leaves a sound report behind, and one that has just returned may not have been noticed yet.
    fn parts(&mut self, silent: &Account, observer: &Account, now: Time) -> bool {
        if silent.reach.isolated || silent.info.last_heard <= self.began {
            self.sound_since = None;
        } else {
            self.sound_since.get_or_insert(now);
        }
        let is_current =
            |since| silent.info.last_heard.min(observer.info.last_heard) > since + REPORTED_WITHIN;
        let is_mutual =
            !silent.reach.isolated && silent.reach.silent_macs.contains(&observer.link.mac);
        is_mutual || self.sound_since.is_some_and(is_current)
    }
}

/// What a living agent says of one of its links.
struct Account<'a> {
    node: &'a str,
    info: &'a NodeInfo,
    link: &'a Link,
    reach: &'a Reach,
}

impl Account<'_> {
    fn port(&self) -> Port {
        (self.node.into(), self.link.name.clone())
    }

    /// A router that does not answer this node, and answers the other.
    fn router_lost_to(&self, other: &Account) -> Option<IpAddr> {
        let mut silent = self.reach.silent_routers.iter().copied();
        silent.find(|ip| {
            other.reach.answering_routers.contains(ip) && self.link.is_beside(other.link)
        })
    }

    fn is_worse_than(&self, other: &Account) -> bool {
        let is_alone = self.reach.isolated && other.reach.silent_macs.contains(&self.link.mac);
        let lacks_router =
            self.router_lost_to(other).is_some() && other.router_lost_to(self).is_none();
        !other.reach.isolated && (is_alone || lacks_router)
    }
}

fn accounts(nodes: &NodeCache) -> Vec<Account<'_>> {
    let mut accounts = Vec::new();
    for (node, info) in nodes.registered().filter(|(_, info)| !info.is_overdue()) {
        let Some(report) = &info.report else { continue };
        for reach in &report.reach {
            let link = report.links.iter().find(|link| link.name == reach.link && link.carrier);
            accounts.extend(link.map(|link| Account { node, info, link, reach }));
        }
    }
    accounts
}

/// Each observer and the link that it finds silent, with whether anything else answers the observer.
fn silences(nodes: &NodeCache, accounts: &[Account]) -> BTreeMap<(String, Port), bool> {
    let mut by_mac = BTreeMap::<_, Vec<_>>::new();
    for account in accounts {
        for mac in &account.reach.silent_macs {
            by_mac.entry(*mac).or_default().push((account.node, !account.reach.isolated));
        }
    }
    // A holder with no standby is pinged by its own address, and only a witnessed silence is told.
    let mut by_ip = BTreeMap::<_, Vec<_>>::new();
    for (node, info) in nodes.registered().filter(|(_, info)| !info.is_overdue()) {
        for address in info.report.iter().flat_map(|report| &report.unreachable_addresses) {
            by_ip.entry(address.0).or_default().push((node, true));
        }
    }
    let mut silences = BTreeMap::new();
    for (node, info) in nodes.registered() {
        for link in info.report.iter().flat_map(|report| &report.links) {
            let of_ips = link.addresses.iter().filter_map(|own| by_ip.get(&own.addr()));
            for &(observer, is_witnessed) in of_ips.chain(by_mac.get(&link.mac)).flatten() {
                let key = (observer.to_owned(), (node.to_owned(), link.name.clone()));
                *silences.entry(key).or_default() |= is_witnessed;
            }
        }
    }
    silences
}

impl Verdicts {
    pub fn get(&self, node: &str, link: &str) -> Option<&Verdict> {
        self.of_node(node).find_map(|(name, verdict)| (name == link).then_some(verdict))
    }

    /// The verdicts on the node's links, by the links' names.
    pub fn of_node<'a, 'b>(
        &'a self,
        node: &'b str,
    ) -> impl Iterator<Item = (&'a str, &'a Verdict)> + use<'a, 'b> {
        let from = self.all.range((node.to_owned(), String::new())..);
        from.take_while(move |((name, _), _)| name == node)
            .map(|((_, link), verdict)| (link.as_str(), verdict))
    }

    /// Whether an agent's next sign of life could change a verdict.
    pub fn awaits_renewals(&self) -> bool {
        self.all.values().any(|verdict| {
            verdict.may_be_dead || verdict.cut_off.as_ref().is_some_and(|cut| !cut.is_confirmed)
        })
    }

    /// Returns the nodes that are now judged differently.
    pub fn update(&mut self, nodes: &NodeCache, now: Time) -> BTreeSet<String> {
        let accounts = accounts(nodes);
        let mut all = BTreeMap::<Port, Verdict>::new();
        for account in &accounts {
            if account.reach.isolated || !account.reach.silent_routers.is_empty() {
                all.insert(account.port(), self.judge_own_link(account, &accounts, now));
            }
        }
        let silences = silences(nodes, &accounts);
        self.silences.retain(|key, _| silences.contains_key(key));
        let is_sound = |all: &BTreeMap<Port, Verdict>, account: &Account| {
            all.get(&account.port())
                .is_none_or(|verdict| !verdict.isolated && verdict.cut_off.is_none())
        };
        for (key @ (observer, port), is_witnessed) in &silences {
            let silence = self
                .silences
                .entry(key.clone())
                .or_insert(Silence { began: now, sound_since: None });
            let own = accounts
                .iter()
                .find(|account| account.node == port.0 && account.link.name == port.1);
            let theirs = own.and_then(|own| {
                accounts
                    .iter()
                    .find(|other| other.node == observer && other.link.is_beside(own.link))
            });
            if theirs.is_some_and(|theirs| {
                all.get(&theirs.port())
                    .is_some_and(|found| found.cut_off.is_some() && found.isolated)
            }) {
                continue;
            }
            let pair = own
                .zip(theirs)
                .filter(|(own, theirs)| silence.parts(own, theirs, now) && *is_witnessed);
            match pair {
                Some((own, theirs)) => {
                    all.entry(own.port()).or_default().apart_from.insert(observer.clone());
                    all.entry(theirs.port()).or_default().apart_from.insert(port.0.clone());
                }
                None => {
                    let is_believed =
                        *is_witnessed && theirs.is_none_or(|theirs| is_sound(&all, theirs));
                    let verdict = all.entry(port.clone()).or_default();
                    verdict.unanswered_by.insert(observer.clone());
                    verdict.may_be_dead |= is_believed;
                }
            }
        }
        let old = std::mem::replace(&mut self.all, all);
        let ports = old.keys().chain(self.all.keys());
        ports
            .filter(|port| old.get(*port) != self.all.get(*port))
            .map(|(node, _)| node.clone())
            .collect()
    }

    fn judge_own_link(&self, account: &Account, accounts: &[Account], now: Time) -> Verdict {
        let earlier = self.all.get(&account.port()).and_then(|verdict| verdict.cut_off.as_ref());
        let since = earlier.map_or(now, |cut| cut.since);
        let is_current = |other: &Account| other.info.last_heard > since + REPORTED_WITHIN;
        let better = accounts.iter().filter(|other| account.is_worse_than(other));
        let cut_off = better.min_by_key(|other| !is_current(other)).map(|other| CutOff {
            unlike: other.node.into(),
            router: account.router_lost_to(other),
            since,
            is_confirmed: is_current(other),
        });
        Verdict {
            cut_off,
            silent_routers: account.reach.silent_routers.clone(),
            isolated: account.reach.isolated,
            ..Verdict::default()
        }
    }
}

impl Verdict {
    /// Whether the node should get no address on the link.
    pub fn is_bad(&self) -> bool {
        self.cut_off.is_some() || self.may_be_dead
    }

    pub fn is_silent_to(&self, observer: &str) -> bool {
        self.unanswered_by.contains(observer) || self.apart_from.contains(observer)
    }

    /// What is wrong with the node's link, and the cure.
    pub fn describe(&self, node: &str, link: &str) -> Option<String> {
        let cure = "check its cable, its switch port and that port's VLAN";
        Some(match &self.cut_off {
            Some(CutOff { unlike, router: Some(router), .. }) => {
                format!("the router {router} answers {unlike}, but not {node} on {link}: {cure}")
            }
            Some(CutOff { unlike, .. }) => {
                format!(
                    "nothing answers {node} on {link}, although other hosts answer {unlike}: {cure}"
                )
            }
            None if !self.unanswered_by.is_empty() => format!(
                "{node} does not answer {} on {link}: check that machine, its cable and its switch port",
                list(&self.unanswered_by)
            ),
            None if self.isolated && !self.silent_routers.is_empty() => {
                format!(
                    "no router and no node answers {node} on {link}: check the router, then {node}'s cable and switch port"
                )
            }
            None => return self.describe_pair(node, link),
        })
    }

    pub fn describe_pair(&self, node: &str, link: &str) -> Option<String> {
        (!self.apart_from.is_empty()).then(|| format!(
            "{node} and {} cannot reach each other on {link}, although both reach other hosts, so neither stands by for the other: check the switches between them, port isolation and the nodes' firewalls",
            list(&self.apart_from)
        ))
    }
}

fn list(nodes: &BTreeSet<String>) -> String {
    Vec::from_iter(nodes.iter().take(MOST_NAMES).map(String::as_str)).join(" and ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{Cluster, NOW};

    /// The verdicts on n1 to n3, as letters: cut off, confirmed so, maybe dead, apart, or nothing.
    fn letters(verdicts: &Verdicts) -> String {
        let letter = |node| match verdicts.get(node, "eth0") {
            Some(Verdict { cut_off: Some(cut), .. }) if cut.is_confirmed => 'C',
            Some(Verdict { cut_off: Some(_), .. }) => 'c',
            Some(verdict) if verdict.may_be_dead => 'd',
            Some(verdict) if !verdict.apart_from.is_empty() => 'a',
            _ => '-',
        };
        ["n1", "n2", "n3"].map(letter).iter().collect()
    }

    #[test]
    fn blame_goes_to_the_node_that_has_lost_the_router_or_everything() {
        type Report = (Option<bool>, &'static [&'static str], bool);
        const SOUND: Report = (Some(true), &[], false);
        const NO_ROUTER: Report = (Some(false), &[], false);
        // For n1 to n3: whether the router answers, the silent nodes, and whether nothing answers.
        // Then the verdicts at once, and after every agent but n3's has renewed its Lease twice.
        let cases: [([Report; 3], &str, &str); 11] = [
            ([SOUND; 3], "---", "---"),
            ([NO_ROUTER; 3], "---", "---"),
            ([NO_ROUTER, SOUND, SOUND], "c--", "C--"),
            ([NO_ROUTER, NO_ROUTER, SOUND], "cc-", "cc-"),
            ([(Some(true), &["n2"], false), (Some(true), &["n1"], false), SOUND], "aa-", "aa-"),
            ([(Some(true), &["n2"], false), SOUND, SOUND], "-d-", "aa-"),
            ([(Some(true), &["n3"], false), SOUND, SOUND], "--d", "--d"),
            (
                [(Some(true), &["n2"], false), (Some(false), &["n1", "n3"], true), SOUND],
                "-c-",
                "-C-",
            ),
            (
                [(None, &["n2"], false), (None, &["n1", "n3"], true), (None, &[], false)],
                "-c-",
                "-C-",
            ),
            ([(None, &["n2"], true), (None, &["n1"], true), (None, &[], true)], "---", "---"),
            ([(None, &["n2"], false), (None, &["n1"], false), (None, &[], false)], "aa-", "aa-"),
        ];
        for (reports, at_once, later) in cases {
            let mut cluster = Cluster::new();
            for (node, (router, silent, isolated)) in ["n1", "n2", "n3"].into_iter().zip(reports) {
                cluster.reach(node, router, silent).isolated = isolated;
            }
            let mut verdicts = Verdicts::default();
            verdicts.update(&cluster.cache.nodes, NOW);
            assert_eq!(letters(&verdicts), at_once, "{reports:?}");
            for renewal in [NOW + 2 * REPORTED_WITHIN, NOW + 4 * REPORTED_WITHIN] {
                for node in ["n1", "n2"] {
                    cluster.node(node).last_heard = renewal;
                }
                verdicts.update(&cluster.cache.nodes, renewal);
            }
            assert_eq!(letters(&verdicts), later, "{reports:?}");
        }
    }

    #[test]
    fn a_verdict_is_about_one_link_and_needs_a_living_witness_on_the_same_network() {
        let judge = |change: fn(&mut Cluster)| {
            let mut cluster = Cluster::new();
            cluster.reach("n1", Some(false), &[]);
            cluster.reach("n2", Some(true), &[]);
            change(&mut cluster);
            let mut verdicts = Verdicts::default();
            verdicts.update(&cluster.cache.nodes, NOW);
            assert_eq!(verdicts.get("n1", "eth1"), None);
            letters(&verdicts)
        };
        assert_eq!(judge(|_| {}), "c--");
        assert_eq!(judge(|cluster| cluster.node("n2").overdue = true), "---");
        let elsewhere = |cluster: &mut Cluster| {
            cluster.report("n2").links[0].subnets = vec!["198.51.100.0/24".parse().unwrap()]
        };
        assert_eq!(judge(elsewhere), "---");
    }
}
