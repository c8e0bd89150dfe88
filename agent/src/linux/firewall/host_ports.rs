//! Finds the `hostPort`s that can take a Service's connections, in the rules of the CNI plugin
//! `portmap`.
//!
//! That plugin translates a port on every address that the node has, virtual ones included. In
//! iptables mode kube-proxy's rules come before it. In nftables mode the two have the same
//! priority, and the one that was installed later wins.

use std::collections::BTreeSet;
use std::io;

use holdfast_crds::{Port, Protocol};
use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{
    Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Meta, MetaKey,
    NfTablesMessage, Operator, Payload, RuleAttribute, VerdictAttribute,
};

use super::nft::Table;
use crate::linux::netfilter::{Netfilter, Reply};
use crate::model::settings::HostPorts;

pub fn read(netfilter: &mut Netfilter) -> io::Result<HostPorts> {
    let mut all = HostPorts::default();
    for family in [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6] {
        let ports = match netfilter.ask(&Table { family, name: "kube-proxy" }.look_up(), |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => &mut all.fallback,
            result => result.map(|()| &mut all.ahead)?,
        };
        // kube-proxy may have thousands of rules in this table, so only the plugin's chains are read.
        let nat = Table { family, name: "nat" };
        let mut chains = BTreeSet::new();
        netfilter.ask(&nat.list_chain("CNI-HOSTPORT-DNAT"), |reply| {
            chains.extend(expressions(reply, "").iter().find_map(jump_target))
        })?;
        for chain in chains {
            netfilter.ask(&nat.list_chain(&chain), |reply| {
                ports.extend(mapped_port(&expressions(reply, "CNI-DN-")))
            })?;
        }
        // The plugin has a table of its own when it uses nftables.
        netfilter.ask(&Table { family, name: "cni_hostport" }.list_rules(), |reply| {
            ports.extend(mapped_port(&expressions(reply, "host")))
        })?;
    }
    Ok(all)
}

/// A rule's expressions, if the name of its chain begins with `chains`.
fn expressions(reply: Reply, chains: &str) -> Vec<Expressions> {
    let Some(NfTables(NfTablesMessage::NewRule(rule))) = reply.content() else { return Vec::new() };
    let mut expressions = Vec::new();
    for attribute in rule.attributes {
        match attribute {
            RuleAttribute::Chain(name) if !name.starts_with(chains) => return Vec::new(),
            RuleAttribute::Expressions(list) => {
                expressions.extend(list.into_iter().filter_map(expression))
            }
            _ => {}
        }
    }
    expressions
}

fn jump_target(expression: &Expressions) -> Option<String> {
    let Expressions::Immediate(attributes) = expression else { return None };
    let verdict = attributes.iter().find_map(|attribute| match attribute {
        Immediate::Data(DataAttribute::Verdict(verdict)) => Some(verdict),
        _ => None,
    })?;
    verdict.iter().find_map(|attribute| match attribute {
        VerdictAttribute::Chain(name) => Some(name.clone()),
        _ => None,
    })
}

pub fn expression(element: ListAttribute<ExpressionAttribute>) -> Option<Expressions> {
    let ListAttribute::Element(attributes) = element else { return None };
    attributes.into_iter().find_map(|attribute| {
        if let ExpressionAttribute::Data(data) = attribute { Some(data) } else { None }
    })
}

/// The port that a rule compares packets with. Returns `None` if the rule also tests an address, as
/// one with a `hostIP` does.
fn mapped_port(expressions: &[Expressions]) -> Option<Port> {
    let mut protocol = None;
    let mut port = None;
    for pair in expressions.windows(2) {
        let [loaded, Expressions::Cmp(comparison)] = pair else { continue };
        if !comparison.contains(&Cmp::Op(Operator::Equal)) {
            continue;
        }
        let value = comparison.iter().find_map(|attribute| match attribute {
            Cmp::Data(DataAttribute::Value(value)) => Some(value.as_slice()),
            _ => None,
        })?;
        let is_in = |payload: &[Payload], base: i32| payload.contains(&Payload::Base(base as u32));
        match (loaded, value) {
            (Expressions::Meta(meta), &[number])
                if meta.contains(&Meta::Key(MetaKey::from(libc::NFT_META_L4PROTO as u32))) =>
            {
                protocol = Some(number)
            }
            (Expressions::Payload(payload), &[number])
                if is_in(payload, libc::NFT_PAYLOAD_NETWORK_HEADER) =>
            {
                protocol = Some(number)
            }
            (Expressions::Payload(payload), _)
                if is_in(payload, libc::NFT_PAYLOAD_NETWORK_HEADER) =>
            {
                return None;
            }
            (Expressions::Payload(payload), &[high, low])
                if payload.contains(&Payload::Offset(2)) =>
            {
                port = Some(u16::from_be_bytes([high, low]))
            }
            _ => {}
        }
    }
    let protocol = match i32::from(protocol?) {
        libc::IPPROTO_TCP => Protocol::Tcp,
        libc::IPPROTO_UDP => Protocol::Udp,
        libc::IPPROTO_SCTP => Protocol::Sctp,
        _ => return None,
    };
    Some(Port { port: port?, protocol })
}
