//! Describes the node's network for a support bundle, at `/node/TOKEN`.
//!
//! Anyone can reach the agent's port. So it answers only for the token in its Node's annotation, which
//! takes permission to write, and only for a minute.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use futures::{StreamExt, TryStreamExt};
use holdfast_cluster::change::Change;
use holdfast_cluster::view::Plain;
use holdfast_crds::names;
use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{ChainAttribute, ChainMessage, NfTablesMessage};
use rtnetlink::packet_core::NLM_F_DUMP;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use rtnetlink::{Handle, IpVersion};
use tokio::sync::watch;

use super::netfilter::{Message, Netfilter};

const TOKEN_LASTS: Duration = Duration::from_secs(60);
/// The request may overtake the annotation.
const TOKEN_ARRIVES: Duration = Duration::from_secs(2);
/// A node may have a full routing table, or a chain for every pod.
const MOST_LINES: usize = 10_000;
const SYSCTLS: [&str; 5] = [
    "ipv4/ip_forward",
    "ipv4/icmp_echo_ignore_all",
    "netfilter/nf_conntrack_count",
    "netfilter/nf_conntrack_max",
    "bridge/bridge-nf-call-iptables",
];
const LINK_SYSCTLS: [(&str, &[&str]); 2] = [
    ("ipv4", &["rp_filter", "arp_ignore", "arp_announce", "arp_filter", "proxy_arp"]),
    ("ipv6", &["disable_ipv6", "forwarding", "accept_ra"]),
];

/// The token, and when it was first seen.
type Token = Option<(String, Instant)>;

#[derive(Clone, Default)]
pub struct Gate(watch::Sender<Token>);

impl Gate {
    pub fn observe(&self, change: &Change<Plain>) {
        let node = match change {
            Change::Listed(nodes) => nodes.first(),
            Change::Applied(node) => Some(node),
            Change::Deleted(_) => None,
        };
        let token = node.and_then(|node| node.metadata.annotations.get(names::BUNDLE));
        if self.0.borrow().as_ref().map(|(known, _)| known) != token {
            self.0.send_replace(token.map(|token| (token.clone(), Instant::now())));
        }
    }

    pub fn routes(&self) -> axum::Router {
        axum::Router::new().route("/node/{token}", get(answer)).with_state(self.clone())
    }
}

async fn answer(State(gate): State<Gate>, Path(given): Path<String>) -> (StatusCode, String) {
    let opens = |token: &Token| {
        token.as_ref().is_some_and(|(token, seen)| *token == given && seen.elapsed() < TOKEN_LASTS)
    };
    let mut tokens = gate.0.subscribe();
    if !tokio::time::timeout(TOKEN_ARRIVES, tokens.wait_for(opens))
        .await
        .is_ok_and(|token| token.is_ok())
    {
        return (StatusCode::FORBIDDEN, "the Node does not have this token\n".into());
    }
    // Failover must not wait for this, so it has a thread of its own.
    let text = tokio::task::spawn_blocking(|| {
        tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(describe())
    });
    match text.await.map_err(anyhow::Error::from).flatten() {
        Ok(text) => (StatusCode::OK, text),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
    }
}

type Names = BTreeMap<u32, String>;

async fn describe() -> anyhow::Result<String> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    let (names, links) = links(&handle).await?;
    let sections = [
        ("kernel", vec![nix::sys::utsname::uname()?.release().to_string_lossy().into()]),
        ("links", links),
        ("addresses", addresses(&handle, &names).await?),
        ("routes", routes(&handle, &names).await?),
        ("rules", rules(&handle).await?),
        ("nftables base chains", chains().unwrap_or_else(|error| vec![error.to_string()])),
        ("sysctls", sysctls(&names)),
    ];
    let mut text = String::new();
    for (heading, lines) in sections {
        writeln!(text, "# {heading}\n{}\n", lines.join("\n"))?;
    }
    Ok(text)
}

async fn links(handle: &Handle) -> anyhow::Result<(Names, Vec<String>)> {
    let mut names = Names::new();
    let mut lines = Vec::new();
    let mut links = std::pin::pin!(handle.link().get().execute());
    while let Some(link) = links.try_next().await? {
        let mut line = format!("{}:", link.header.index);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => {
                    write!(line, " {name}")?;
                    names.insert(link.header.index, name);
                }
                LinkAttribute::Mtu(mtu) => write!(line, " mtu {mtu}")?,
                LinkAttribute::Controller(index) => write!(line, " master {index}")?,
                LinkAttribute::Address(octets) if let Ok(mac) = octets[..].try_into() => {
                    write!(line, " {}", holdfast_crds::Mac(mac))?
                }
                _ => {}
            }
        }
        lines.push(format!("{line} <{}>", link.header.flags));
    }
    Ok((names, lines))
}

fn name(names: &Names, index: u32) -> String {
    names.get(&index).cloned().unwrap_or(index.to_string())
}

async fn addresses(handle: &Handle, names: &Names) -> anyhow::Result<Vec<String>> {
    let lines = handle.address().get().execute().take(MOST_LINES).map_ok(|address| {
        let header = &address.header;
        // The local address comes after that of a peer.
        let ip = address.attributes.iter().rev().find_map(|attribute| match attribute {
            AddressAttribute::Local(ip) | AddressAttribute::Address(ip) => Some(ip.to_string()),
            _ => None,
        });
        format!(
            "{}/{} dev {} scope {:?}",
            ip.unwrap_or_default(),
            header.prefix_len,
            name(names, header.index),
            header.scope
        )
    });
    Ok(lines.try_collect().await?)
}

async fn routes(handle: &Handle, names: &Names) -> anyhow::Result<Vec<String>> {
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => ip.to_string(),
        RouteAddress::Inet6(ip) => ip.to_string(),
        other => format!("{other:?}"),
    };
    let lines =
        handle.route().get(RouteMessage::default()).execute().take(MOST_LINES).map_ok(|route| {
            let header = &route.header;
            let mut destination = format!("default ({:?})", header.address_family);
            let mut words = Vec::new();
            for attribute in &route.attributes {
                match attribute {
                    RouteAttribute::Destination(to) => {
                        destination = format!("{}/{}", ip(to), header.destination_prefix_length)
                    }
                    RouteAttribute::Gateway(router) => words.push(format!("via {}", ip(router))),
                    RouteAttribute::PrefSource(source) => words.push(format!("src {}", ip(source))),
                    RouteAttribute::Oif(index) => {
                        words.push(format!("dev {}", name(names, *index)))
                    }
                    RouteAttribute::Table(table) => words.push(format!("table {table}")),
                    RouteAttribute::Priority(metric) => words.push(format!("metric {metric}")),
                    RouteAttribute::MultiPath(_) | RouteAttribute::Via(_) => {
                        words.push(format!("{attribute:?}"))
                    }
                    _ => {}
                }
            }
            format!(
                "{destination} {} type {:?} proto {}",
                words.join(" "),
                header.kind,
                u8::from(header.protocol)
            )
        });
    Ok(lines.try_collect().await?)
}

async fn rules(handle: &Handle) -> anyhow::Result<Vec<String>> {
    let mut lines = Vec::new();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel may lack IPv6.
        let rules: Vec<_> =
            handle.rule().get(version).execute().try_collect().await.unwrap_or_default();
        lines.extend(rules.iter().map(|rule| {
            format!("{:?} {:?} {:?}", rule.header.family, rule.header.action, rule.attributes)
        }));
    }
    Ok(lines)
}

fn chains() -> anyhow::Result<Vec<String>> {
    let all = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let mut lines = Vec::new();
    Netfilter::open()?.ask(&Message::new(libc::NFPROTO_UNSPEC, NLM_F_DUMP, all), |reply| {
        let Some(NfTables(NfTablesMessage::NewChain(chain))) = reply.content() else { return };
        let words = chain.attributes.iter().filter_map(|attribute| match attribute {
            ChainAttribute::Table(name) => Some(format!("table {name}")),
            ChainAttribute::Name(name) => Some(format!("chain {name}")),
            ChainAttribute::Hook(hook) => Some(format!("hook {hook:?}")),
            ChainAttribute::Policy(policy) => Some(format!(
                "policy {}",
                if *policy == libc::NF_DROP as u32 { "drop" } else { "accept" }
            )),
            _ => None,
        });
        if chain.attributes.iter().any(|attribute| matches!(attribute, ChainAttribute::Hook(_))) {
            lines.push(format!(
                "family {} {}",
                reply.family().unwrap_or_default(),
                Vec::from_iter(words).join(" ")
            ));
        }
    })?;
    Ok(lines)
}

fn sysctls(names: &Names) -> Vec<String> {
    let mut paths = Vec::from(SYSCTLS.map(String::from));
    for link in ["all"].into_iter().chain(names.values().map(String::as_str)) {
        for (family, settings) in LINK_SYSCTLS {
            paths.extend(settings.iter().map(|setting| format!("{family}/conf/{link}/{setting}")));
        }
    }
    let line =
        |path: &String| Some(format!("net/{path} = {}", super::sysctl::read::<String>(path)?));
    paths.iter().filter_map(line).take(MOST_LINES).collect()
}
