//! Builds this node's VipNode from what the machine and the features report.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Protocol;
use holdfast_crds::cilium::{CiliumAgent, CiliumMode};
use holdfast_crds::report::Listener;
use holdfast_crds::report::{LIMIT, LongestSilence, UnstableLink};
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, VipNodeSpec};

use super::node::LocalNode;
use crate::feature::{Feature, View};
use crate::host_check;
use crate::io::Input;
use crate::model::network::Network;
use crate::model::settings::HostPorts;
use crate::proxy_health::{ProxyCheck, ProxyHealth};

/// By then a new agent knows who answers on its links. Until then the last agent's report stands.
const FIRST_REACH: Time = Duration::from_secs(10);

const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct VipNodeBuilder {
    /// The fields that inputs and samples have set.
    observed: VipNodeSpec,
    proxy: ProxyHealth,
    /// The service proxy is not checked, so what the last agent reported of it must not stand.
    ignores_proxy: bool,
    /// The last reading of the node's open ports.
    listeners: BTreeSet<Listener>,
    is_stale: bool,
}

impl VipNodeBuilder {
    pub fn mark_dirty(&mut self) {
        self.is_stale = true;
    }

    fn edit(&mut self) -> &mut VipNodeSpec {
        self.is_stale = true;
        &mut self.observed
    }

    pub fn ignore_service_proxy(&mut self) {
        self.ignores_proxy = true;
    }

    pub fn handle(&mut self, input: &Input) {
        match input {
            Input::Network(network) => self.set_network(network),
            Input::HostPorts(HostPorts { ahead, fallback }) => {
                let report = self.edit();
                report.host_ports = ahead.iter().take(LIMIT).copied().collect();
                report.fallback_host_ports = fallback.iter().take(LIMIT).copied().collect();
            }
            Input::Listeners(listeners) => self.set_listeners(listeners),
            Input::Settings(settings) => {
                let tables = settings.kube_vip_tables.iter().take(LIMIT);
                self.edit().kube_vip_tables = tables.cloned().collect();
            }
            Input::Sessions(peerings) => self.edit().peerings = peerings.clone(),
            _ => {}
        }
    }

    /// A client's UDP socket looks like a server's, but has a high port and is soon closed.
    fn set_listeners(&mut self, listeners: &BTreeSet<Listener>) {
        let before = std::mem::replace(&mut self.listeners, listeners.clone());
        let is_servers = |listener: &&Listener| {
            listener.port.protocol != Protocol::Udp
                || listener.port.port < FIRST_EPHEMERAL_PORT
                || before.contains(listener)
        };
        self.edit().listeners = listeners.iter().filter(is_servers).take(LIMIT).copied().collect();
    }

    fn set_network(&mut self, network: &Network) {
        let report = self.edit();
        report.ipvs = network.has_ipvs;
        report.unusable_links = network.unusable_links.iter().take(LIMIT).cloned().collect();
        report.links = network.links.values().take(LIMIT).cloned().collect();
        let is_on_link = |ip: &IpAddr| {
            network.links.values().flat_map(|link| &link.addresses).any(|own| own.addr() == *ip)
        };
        let on_loopback = network.foreign.iter().filter(|ip| !ip.is_loopback() && !is_on_link(ip));
        report.loopback_addresses = on_loopback.take(LIMIT).copied().map(Address).collect();
        report.first_on_link = network.first_on_link.iter().take(LIMIT).copied().collect();
        if network.has_cilium {
            report.cilium.take_if(|state| *state == CiliumAgent::Absent);
        } else {
            report.cilium = Some(CiliumAgent::Absent);
            report.cilium_mode = None;
        }
    }

    /// A Cilium that has stopped leaves its datapath in place, so its last mode stands.
    pub fn set_cilium(&mut self, state: CiliumAgent, mode: Option<CiliumMode>) {
        let report = self.edit();
        report.cilium = Some(state);
        report.cilium_mode = mode.or(report.cilium_mode);
    }

    pub fn record_proxy_check(&mut self, check: ProxyCheck, now: Time) {
        let leaves_services = self.observed.cilium_mode.is_some_and(|mode| !mode.load_balancer);
        let cilium = if leaves_services { Some(CiliumAgent::Absent) } else { self.observed.cilium };
        if let Some(verdict) = self.proxy.record(check, cilium, now) {
            self.edit().service_proxy = Some(verdict);
        }
    }

    pub fn set_state_dir_error(&mut self, error: Option<String>) {
        self.edit().state_dir_error = error;
    }

    /// Reads those parts whose changes nothing signals.
    pub fn sample(&mut self, node: &LocalNode) {
        let env = node.env();
        let layer2 = node.ownership().layer2();
        let names =
            |nodes: BTreeSet<&str>| nodes.into_iter().take(LIMIT).map(String::from).collect();
        let report = self.edit();
        report.static_pod_addresses =
            env.static_pod_addresses.iter().take(LIMIT).copied().collect();
        report.echo_blocked = names(layer2.ping_blocked(env));
        report.silent_nodes = names(layer2.silent_nodes(env));
        report.reach = layer2.reach(env);
        report.findings =
            host_check::findings(node.settings(), node.dataplane().errors(), &env.network);
        report.longest_silences.clear();
        for (link, mac, length) in layer2.longest_silences(env.now).take(LIMIT) {
            report.longest_silences.push(LongestSilence {
                link: env.link_name(link).into(),
                node: env.peer_nodes.name(mac).map_or(mac.to_string(), String::from),
                length: Span(Duration::from_millis(
                    (length.as_millis() as u64).next_multiple_of(10),
                )),
            });
        }
        report.unstable_links.clear();
        for (link, silence) in layer2.unstable_links(env.now).take(LIMIT) {
            // Rounding keeps small changes from being written.
            let rounded = Duration::from_millis((silence.as_millis() as u64).next_multiple_of(100));
            report.unstable_links.push(UnstableLink {
                name: env.link_name(link).into(),
                longest_silence: Span(rounded),
            });
        }
    }

    /// Returns the VipNode's spec, if anything may have changed since the last call.
    pub fn build<'a>(
        &mut self,
        features: impl IntoIterator<Item = &'a mut dyn Feature>,
        view: &View,
        stored: Option<&VipNodeSpec>,
    ) -> Option<VipNodeSpec> {
        if !std::mem::take(&mut self.is_stale) {
            return None;
        }
        // Until the first health checks, what the last agent reported is kept.
        if let Some(stored) = stored {
            self.observed.cilium = self.observed.cilium.or(stored.cilium);
            if self.observed.cilium != Some(CiliumAgent::Absent) {
                self.observed.cilium_mode = self.observed.cilium_mode.or(stored.cilium_mode);
            }
            if !self.ignores_proxy {
                self.observed.service_proxy = self.observed.service_proxy.or(stored.service_proxy);
            }
        }
        if !view.env.peer_nodes.is_empty() {
            self.observed.listeners.clear();
        }
        let mut report = VipNodeSpec { heeds_handovers: true, ..self.observed.clone() };
        if let Some(stored) = stored.filter(|_| view.env.now < FIRST_REACH) {
            let is_known =
                |link: &String| self.observed.reach.iter().any(|reach| reach.link == *link);
            report
                .reach
                .extend(stored.reach.iter().filter(|reach| !is_known(&reach.link)).cloned());
        }
        report.reach.sort_by(|one, other| one.link.cmp(&other.link));
        let own = view.env.control_plane.get(view.node()).into_iter().flatten();
        report.control_plane_addresses = own.take(LIMIT).copied().collect();
        for feature in features {
            feature.report(view, stored, &mut report);
        }
        Some(report)
    }
}
