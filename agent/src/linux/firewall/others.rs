//! Reads what other firewalls on the node do to Holdfast's traffic. Rules of iptables-legacy cannot
//! be seen from here.

use std::io;

use holdfast_crds::Family;
use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Expressions, Hook, NfTablesMessage, RuleAttribute,
    TableAttribute, TableMessage,
};
use rtnetlink::packet_core::NLM_F_DUMP;

use super::host_ports::expression;
use super::nft::list_rules;
use super::rule::{FIB_F_IIF, FIB_F_SADDR, FIB_FLAGS, read_number};
use crate::linux::netfilter::{Message, Netfilter, Reply};
use crate::model::settings::ForwardDrop;

/// The chains that drop forwarded packets, in tables that have no rule with this comment.
pub fn forward_drops(netfilter: &mut Netfilter, comment: &str) -> io::Result<Vec<ForwardDrop>> {
    let all_chains = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let mut found = Vec::new();
    netfilter.ask(&Message::new(libc::NFPROTO_UNSPEC, NLM_F_DUMP, all_chains), |reply| {
        found.extend(forward_drop(reply))
    })?;
    let mut drops = Vec::new();
    for (family, drop) in found {
        let mut makes_exception = false;
        netfilter.ask(&list_rules(family, &drop.table), |rule| {
            makes_exception |= rule.mentions(comment)
        })?;
        drops.extend((!makes_exception).then_some(drop));
    }
    Ok(drops)
}

fn forward_drop(reply: Reply) -> Option<(i32, ForwardDrop)> {
    let number = reply.family()?;
    let family = match number {
        libc::NFPROTO_IPV4 => Some(Family::IPv4),
        libc::NFPROTO_IPV6 => Some(Family::IPv6),
        libc::NFPROTO_INET => None,
        _ => return None,
    };
    let NfTables(NfTablesMessage::NewChain(message)) = reply.content()? else { return None };
    let mut table = None;
    let mut chain = None;
    let mut forwards = false;
    let mut drops = false;
    let is_forward = |hook: &Hook| matches!(hook, Hook::Number(hook) if u32::from(*hook) == libc::NF_INET_FORWARD as u32);
    for attribute in message.attributes {
        match attribute {
            ChainAttribute::Table(name) => table = Some(name),
            ChainAttribute::Name(name) => chain = Some(name),
            ChainAttribute::Hook(hook) => forwards = hook.iter().any(is_forward),
            ChainAttribute::Policy(policy) => drops = policy == libc::NF_DROP as u32,
            _ => {}
        }
    }
    (forwards && drops).then_some((number, ForwardDrop { family, table: table?, chain: chain? }))
}

/// kube-vip's tables for egress, which stay when it stops. Their names go on with that of its
/// instance, if it has one.
pub fn kube_vip_tables(netfilter: &mut Netfilter) -> io::Result<Vec<String>> {
    let mut found = Vec::new();
    for (family, word) in [(libc::NFPROTO_IPV4, "ip"), (libc::NFPROTO_IPV6, "ip6")] {
        let all_tables = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
        netfilter.ask(&Message::new(family, NLM_F_DUMP, all_tables), |reply| {
            let name = table_name(reply).filter(|name| name.starts_with("kube_vip_"));
            found.extend(name.map(|name| format!("{word} {name}")))
        })?;
    }
    Ok(found)
}

fn table_name(reply: Reply) -> Option<String> {
    let NfTables(NfTablesMessage::NewTable(table)) = reply.content()? else { return None };
    table.attributes.into_iter().find_map(|attribute| {
        if let TableAttribute::Name(name) = attribute { Some(name) } else { None }
    })
}

/// Whether firewalld has its rule `fib saddr . iif oif missing drop`. Its loose form does not look
/// at the incoming link.
pub fn has_strict_ipv6_paths(netfilter: &mut Netfilter) -> io::Result<bool> {
    let mut is_strict = false;
    netfilter.ask(&list_rules(libc::NFPROTO_INET, "firewalld"), |rule| {
        is_strict |= rule.mentions("fib") && checks_path(rule)
    })?;
    Ok(is_strict)
}

fn checks_path(reply: Reply) -> bool {
    let Some(NfTables(NfTablesMessage::NewRule(rule))) = reply.content() else { return false };
    let lists = rule.attributes.into_iter().filter_map(|attribute| {
        if let RuleAttribute::Expressions(list) = attribute { Some(list) } else { None }
    });
    lists.flatten().filter_map(expression).any(|found| {
        let Expressions::Other { expression_type, attributes } = found else { return false };
        let strict = FIB_F_SADDR | FIB_F_IIF;
        expression_type == "fib"
            && read_number(&attributes, FIB_FLAGS).is_some_and(|flags| flags & strict == strict)
    })
}
