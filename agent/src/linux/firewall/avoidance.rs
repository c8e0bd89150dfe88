//! The tables that choose a living pod before kube-proxy can choose a dead one.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_crds::{Address, Family};
use libc::{
    NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NF_IP_PRI_RAW, NFT_CT_STATE,
    NFT_CT_STATUS, NFT_META_IIF, NFT_META_L4PROTO, NFT_META_PRIORITY,
};

use super::alive;
use super::contents::{Contents, SetKind, name_by_content};
use super::kept::KeptTable;
use super::modules;
use super::nft::{Part, Table};
use super::rule::{NEW, Rule, jump_to, rule};
use super::ruleset::{EARLY, KUBE_PROXY_MARK, WAS_DNATTED, front_key, front_parts};
use crate::linux::challenge::UNTRACKED_PRIORITY;
use crate::linux::netfilter::{Netfilter, protocol_family};
use crate::model::avoidance::{AvoidanceRules, Front, Steering};

const FRONTS: &str = "fronts";
const NOTED: &str = "noted";
const OUTSIDE: &str = "outside";
/// kube-proxy's chains are at -100.
const BEFORE_PROXY: i32 = -110;

pub struct AvoidanceTables {
    netfilter: Netfilter,
    tables: [KeptTable; 2],
}

impl AvoidanceTables {
    pub fn open() -> io::Result<Self> {
        let table = |family| {
            KeptTable::new(Table { family: protocol_family(family), name: "holdfast-avoidance" })
        };
        Ok(Self { netfilter: Netfilter::open()?, tables: Family::ALL.map(table) })
    }

    /// The kernel modules that these rules need and cannot have.
    pub fn missing_modules(&mut self) -> Vec<&'static str> {
        let mut missing = modules::missing(&mut self.netfilter);
        missing.retain(|module| ["nft_chain_nat", "nft_nat", "nft_numgen"].contains(module));
        missing
    }

    pub fn write(&mut self, rules: &AvoidanceRules) -> io::Result<()> {
        let mut result = Ok(());
        for (table, family) in self.tables.iter_mut().zip(Family::ALL) {
            let contents = contents(rules, family);
            let is_needed = contents.is_some();
            let written = table.write(&mut self.netfilter, contents);
            // A kernel may lack a family that the cluster does not use.
            if is_needed {
                result = result.and(written);
            }
        }
        result
    }

    /// The rules steer only for a while after this, because a dead agent's pods go out of date.
    pub fn renew(&mut self) -> io::Result<()> {
        let batch: Vec<_> = self.tables.iter().flat_map(KeptTable::renewal).collect();
        if batch.is_empty() { Ok(()) } else { self.netfilter.commit(&batch) }
    }

    /// If not, the next write rebuilds them.
    pub fn are_whole(&mut self) -> bool {
        self.tables.iter_mut().fold(true, |all, table| table.is_whole(&mut self.netfilter) & all)
    }
}

fn contents(rules: &AvoidanceRules, family: Family) -> Option<Contents> {
    let mut contents = Contents::default();
    let mut fronts = Vec::new();
    let mut noted = Vec::new();
    for (front, steering) in
        rules.fronts.iter().filter(|((address, _), _)| address.family() == family)
    {
        let key = front_key(front.0, &front.1);
        let name = format!("{}-{}", front.0.name(), front.1).replace('/', "-");
        let mut rules = admit(&mut contents, family, steering);
        if let Some(seconds) = steering.affinity {
            let [seen, steered] =
                keep_clients(&mut contents, *front, seconds, steering, &mut rules);
            let note = rule().destination(family).original_source(family).noted_in(&seen);
            // A client has one pod, so its record of any other is out of date.
            let forget = steering.backends.iter().map(|pod| {
                let pod = Address(pod.ip());
                let elsewhere = rule().destination(family).differs_from(&pod.octets());
                elsewhere.address(pod).original_source(family).removed_from(&seen)
            });
            contents.chain(&format!("note-{name}"), Vec::from_iter(forget.chain([note])));
            noted.push((key.clone(), jump_to(&format!("note-{name}"))));
            choose(&mut contents, &mut rules, steering, Some(&steered));
        } else {
            choose(&mut contents, &mut rules, steering, None);
        }
        contents.chain(&format!("steer-{name}"), rules);
        fronts.push((key, jump_to(&format!("steer-{name}"))));
    }
    if fronts.is_empty() {
        return None;
    }
    contents.empty_set(alive::SET, SetKind::Timed(alive::ALIVE_FOR), &[Part::Mark]);
    contents.set(
        OUTSIDE,
        &[Part::Link],
        rules.outside.iter().map(|link| link.to_ne_bytes().into()),
    );
    contents.map(FRONTS, (&front_parts(family), None), fronts);
    let steer =
        alive::test(rule()).destination(family).meta(NFT_META_L4PROTO).port().decided_by(FRONTS);
    contents.hook("arriving", ("nat", NF_INET_PRE_ROUTING, BEFORE_PROXY), vec![steer.clone()]);
    contents.hook("leaving", ("nat", NF_INET_LOCAL_OUT, BEFORE_PROXY), vec![steer]);
    let is_challenge = rule().meta(NFT_META_PRIORITY).equals(&UNTRACKED_PRIORITY.to_ne_bytes());
    contents.hook(
        "challenges",
        ("filter", NF_INET_LOCAL_OUT, NF_IP_PRI_RAW),
        vec![is_challenge.untrack()],
    );
    if !noted.is_empty() {
        contents.map(NOTED, (&front_parts(family), None), noted);
        let translated = rule()
            .conntrack(NFT_CT_STATE)
            .has_bits(NEW)
            .conntrack(NFT_CT_STATUS)
            .has_bits(WAS_DNATTED);
        let note = translated
            .original_destination(family)
            .meta(NFT_META_L4PROTO)
            .original_port()
            .decided_by(NOTED);
        contents.hook("translated", ("filter", NF_INET_POST_ROUTING, EARLY), vec![note]);
    }
    Some(contents)
}

/// The rules that leave a client to kube-proxy.
fn admit(contents: &mut Contents, family: Family, steering: &Steering) -> Vec<Rule> {
    let mut rules = Vec::new();
    if let Some(sources) = &steering.sources {
        let set = contents.networks("sources", family, sources, &[]);
        rules.push(rule().source(family).missing_from(&set).go_back());
    }
    if steering.is_local {
        rules.push(rule().meta(NFT_META_IIF).found_in(OUTSIDE).go_back());
    }
    rules
}

/// kube-proxy's record of each client's pod cannot be read in all of its modes, so these rules keep
/// their own. Returns the set of the clients that each pod has had, and that of those which these
/// rules have sent there.
fn keep_clients(
    contents: &mut Contents,
    front: Front,
    seconds: u32,
    steering: &Steering,
    rules: &mut Vec<Rule>,
) -> [String; 2] {
    let family = front.0.family();
    let sets = ["seen", "steered"].map(|kind| name_by_content(kind, &(front, seconds)));
    for set in &sets {
        contents.empty_set(
            set,
            SetKind::Filled(Duration::from_secs(seconds.into())),
            &[Part::Address(family); 2],
        );
        let left = steering.former.iter().filter(|pod| !steering.dead.contains(pod));
        rules.extend(
            steering.dead.iter().chain(left).map(|pod| pair(rule(), *pod).removed_from(set)),
        );
    }
    let [seen, steered] = &sets;
    for set in [Some(steered), steering.steers_all.then_some(seen)].into_iter().flatten() {
        for pod in &steering.backends {
            rules.push(send(
                contents,
                pair(rule(), *pod).found_in(set),
                *pod,
                steering,
                Some(steered),
            ));
        }
    }
    sets
}

/// Loads the key of the packet's client with this pod.
fn pair(rule: Rule, pod: SocketAddr) -> Rule {
    rule.address(Address(pod.ip())).source(Family::of(pod.ip()))
}

fn choose(
    contents: &mut Contents,
    rules: &mut Vec<Rule>,
    steering: &Steering,
    steered: Option<&str>,
) {
    for (place, pod) in steering.backends.iter().enumerate().filter(|_| steering.steers_all) {
        rules.push(send(
            contents,
            rule().one_in(steering.backends.len() - place),
            *pod,
            steering,
            steered,
        ));
    }
}

/// Sends the flows that pass `test` to the pod, and has kube-proxy masquerade those that it would.
fn send(
    contents: &mut Contents,
    test: Rule,
    pod: SocketAddr,
    steering: &Steering,
    steered: Option<&str>,
) -> Rule {
    let masquerade = |rule: Rule| rule.set_mark(KUBE_PROXY_MARK, KUBE_PROXY_MARK);
    if !steering.is_local && steered.is_none() {
        return masquerade(test).dnat(pod);
    }
    let mut rules = Vec::from_iter(steered.map(|set| pair(rule(), pod).noted_in(set)));
    if steering.is_local {
        let from_itself = rule().source(Family::of(pod.ip())).equals(&Address(pod.ip()).octets());
        let from_node = rule().meta(NFT_META_IIF).equals(&[0; 4]);
        rules.extend([masquerade(from_itself), masquerade(from_node)]);
    } else {
        rules.push(masquerade(rule()));
    }
    rules.push(rule().dnat(pod));
    let name = name_by_content("pod", &(pod, steering.is_local, steered));
    contents.chain(&name, rules);
    test.go_to(&name)
}

#[cfg(test)]
mod tests {
    use holdfast_crds::{Port, Protocol};

    use super::*;
    use crate::linux::firewall::text::render_contents;

    #[test]
    fn flows_go_to_living_pods_and_keep_their_sources_and_their_affinity() {
        let mut rules = AvoidanceRules { outside: [2].into(), ..AvoidanceRules::default() };
        let pods = |nodes: &[u8]| {
            nodes.iter().map(|node| SocketAddr::from(([10, 244, *node, 2], 8080))).collect()
        };
        let plain = Steering {
            backends: pods(&[1, 2]),
            dead: pods(&[3]),
            steers_all: true,
            ..Steering::default()
        };
        let sources = Some(vec!["203.0.113.0/24".parse().unwrap()]);
        let choosy = Steering { sources, affinity: Some(60), is_local: true, ..plain.clone() };
        for (port, steering) in [(80, plain), (443, choosy)] {
            rules.fronts.insert(
                ("192.0.2.64".parse().unwrap(), Port { port, protocol: Protocol::Tcp }),
                steering.into(),
            );
        }
        assert!(contents(&rules, Family::IPv6).is_none());
        let table = Table { family: libc::NFPROTO_IPV4, name: "holdfast-avoidance" };
        insta::assert_snapshot!(
            "avoidance",
            render_contents(&contents(&rules, Family::IPv4).unwrap(), table)
        );
    }
}
