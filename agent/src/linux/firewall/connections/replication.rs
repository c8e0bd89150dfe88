//! The rules by which another node can carry a connection on.

use std::collections::BTreeSet;

use holdfast_crds::{Address, Family};
use libc::{
    IPPROTO_TCP, NF_INET_LOCAL_IN, NF_INET_POST_ROUTING, NFT_CT_DIRECTION, NFT_CT_STATUS,
    NFT_META_IIF, NFT_META_OIF,
};

use crate::linux::firewall::contents::Contents;
use crate::linux::firewall::nft::Part;
use crate::linux::firewall::rule::{Rule, rule};
use crate::linux::firewall::ruleset::{EARLY, KUBE_PROXY_MARK, REPLY, WAS_DNATTED};
use crate::model::connections::ConnectionRules;
use crate::model::network::LinkId;

const TRANSLATED: &str = "translated";
const AWAITING: &str = "awaiting-copies";
/// This priority comes before the load balancer's masquerade (90), and those of kube-proxy and the
/// CNI (100).
const BEFORE_MASQUERADE: i32 = 85;

/// Returns the rules for arriving packets.
pub fn define(
    contents: &mut Contents,
    family: Family,
    addresses: &[(&Address, &ConnectionRules)],
    outward: &BTreeSet<LinkId>,
) -> Vec<Rule> {
    let with = |test: fn(&ConnectionRules) -> bool| {
        Vec::from_iter(
            addresses.iter().filter(|(_, rules)| test(rules)).map(|(address, _)| address.octets()),
        )
    };
    let translated = with(|rules| rules.translates);
    let awaiting = with(|rules| rules.awaits_copies);
    if translated.is_empty() && awaiting.is_empty() {
        return Vec::new();
    }
    contents.set(TRANSLATED, &[Part::Address(family)], translated);
    contents.set(AWAITING, &[Part::Address(family)], awaiting);

    let awaited = || rule().destination(family).found_in(AWAITING);
    // A pod on this node answers the address, and the entry for that has not been replaced by the
    // copy yet.
    let from_own_pod = awaited()
        .conntrack(NFT_CT_DIRECTION)
        .equals(&REPLY)
        .conntrack(NFT_CT_STATUS)
        .lacks_bits(WAS_DNATTED);
    contents.hook(
        "local",
        ("filter", NF_INET_LOCAL_IN, EARLY),
        vec![from_own_pod.protocol(IPPROTO_TCP).discard()],
    );

    let to_address = rule().protocol(IPPROTO_TCP).conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED);
    let to_address = to_address.original_destination(family).found_in(TRANSLATED);
    let links = || outward.iter().map(|link| link.to_ne_bytes());
    let from_outside = links()
        .map(|link| to_address.clone().meta(NFT_META_IIF).equals(&link).jump("from-outside"));
    contents.hook(
        "leaving",
        ("nat", NF_INET_POST_ROUTING, BEFORE_MASQUERADE),
        from_outside.collect(),
    );
    let to_other_node =
        links().map(|link| rule().meta(NFT_META_OIF).equals(&link).set_mark(KUBE_PROXY_MARK, 0));
    contents.chain(
        "from-outside",
        to_other_node.map(|rule| rule.original_destination(family).snat(family, None)),
    );

    vec![awaited().of_unknown_connection().continues_tcp().for_local_address().discard()]
}
