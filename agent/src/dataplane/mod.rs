//! The addresses, port filters, load balancers, routes and VLANs that this node's kernel should
//! have.
//!
//! This module is their only owner. Announcers and the control plane tell it what they need, and it
//! issues the [`Command`]s in an order that never leaves an address without its filter.

mod command;
mod routes;
mod vlans;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::guard::Guard;
use holdfast_crds::pool::RoutingTable;
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, Port, VipAssignmentSpec};
use ipnet::IpNet;

pub use self::command::{Audience, Balancer, Command, Gateway, Layout, PortFilter};
pub use self::routes::MOST_GATEWAYS;
use self::routes::Routes;
use self::vlans::Vlans;
use crate::model::connections::ConnectionRules;
use crate::model::egress::EgressRules;
use crate::model::failures::FailureLog;
use crate::model::maps::SetOrRemove;
use crate::model::network::{LinkId, Network, Placement};
use crate::model::settings::KernelErrors;

/// This long after a removal has failed the network is read again, which prompts another try.
pub const REMOVE_AGAIN: Duration = Duration::from_millis(250);

/// How often the kernel is given again what it has refused. Each try may have it run modprobe.
const RETRY_EVERY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Dataplane {
    /// What this process has added.
    placed: BTreeMap<Address, Placement>,
    /// What another Holdfast process has added.
    others: BTreeSet<Address>,
    /// What the kernel has refused to remove. If it goes on refusing, the address lapses by itself.
    stuck: BTreeMap<Address, Placement>,
    /// Addresses that have outlived their plans, and keep their filters until they are removed.
    unplanned: BTreeSet<Address>,
    /// What the last agent has left in the kernel, and this one has not added or removed yet.
    adopted: BTreeSet<Address>,
    host_addresses: BTreeSet<Address>,
    /// The nftables rules have been taken over from the last process.
    has_rules: bool,
    /// Only the DaemonSet's agent keeps the routes and the VLANs, and only once it knows its plans.
    has_routes: bool,
    routes: Routes,
    connections: BTreeMap<Address, ConnectionRules>,
    /// How many addresses pass packets by each link.
    passing_links: BTreeMap<LinkId, usize>,
    errors: KernelErrors,
    failures: FailureLog,
    next_retry: Time,
    vlans: Vlans,
    patient_fronts: Vec<SocketAddr>,
    guards: BTreeMap<Address, Vec<(Port, Vec<IpNet>)>>,
    layout: Layout,
    commands: VecDeque<Command>,
}

impl Dataplane {
    pub fn take_over_rules(&mut self) {
        if !std::mem::replace(&mut self.has_rules, true) {
            self.commands.push_back(Command::TakeOverRules);
        }
    }

    pub fn take_over_routes(&mut self) {
        self.has_routes = true;
    }

    pub fn network_was_read(&mut self, network: &Network) {
        self.others = network.found.keys().copied().collect();
        let gone: Vec<_> = self
            .stuck
            .keys()
            .chain(&self.adopted)
            .filter(|address| !self.others.contains(address))
            .copied()
            .collect();
        for address in gone {
            self.release_filter(address);
        }
        self.commands.extend(self.stuck.values().copied().map(Command::Remove));
        self.routes.network_was_read();
        self.vlans.repair();
    }

    /// Whether the kernel has the address although this process does not serve it. It must then not
    /// deny having it.
    pub fn is_anothers(&self, address: Address) -> bool {
        self.others.contains(&address) || self.stuck.contains_key(&address)
    }

    /// The last agent has left the address in the kernel. Its ports stay closed unless a plan for
    /// it is found.
    pub fn adopt(&mut self, address: Address) {
        self.adopted.insert(address);
        self.unplanned.insert(address);
        let closed = PortFilter { ports: Some(Vec::new()), ..PortFilter::default() };
        self.commands.push_back(Command::SetFilter(address, Some(closed)));
    }

    /// Prepares for an address that this node has or may get. Standbys are prepared too, so that a
    /// takeover does not wait for nftables. The rules leave packets for the address alone while
    /// another host has it.
    pub fn prepare(&mut self, spec: &VipAssignmentSpec, node: &str, network: &Network) {
        let address = spec.address;
        let settings = &spec.settings;
        self.unplanned.remove(&address);
        self.vlans.set(address, settings.vlan.as_deref());
        self.host_addresses
            .set(address, spec.purpose.properties().served_by_host || settings.unfiltered);
        let link = network.serving_link(address, settings.interface.as_deref());
        let gateway =
            link.zip(settings.gateway).map(|(link, router)| Gateway { link, router: router.0 });
        let gateway = self.routes.set_gateway(address, gateway);
        // Filtering an address that turns out to be the node's own would cut the node off.
        let is_filtered = !settings.unfiltered && !network.foreign.contains(&address.0);
        let filter = PortFilter {
            ports: is_filtered.then(|| settings.ports.clone()),
            gateway,
            link: if network.links.len() > 1 { link } else { None },
            gates_pings: network.has_ipvs && spec.purpose.properties().owned_by_services,
        };
        self.commands.push_back(Command::SetFilter(address, Some(filter)));
        self.listen(address, link.filter(|_| settings.announce().is_layer2()));
        let guard = |guard: &Guard| {
            let is_closed = guard.closed_on.iter().any(|closed| closed == node);
            Some((guard.port, if is_closed { Vec::new() } else { guard.sources.clone()? }))
        };
        let guards: Vec<_> = settings.guards.iter().filter_map(guard).collect();
        self.guards.set(address, (!guards.is_empty()).then_some(guards));
        self.set_layout(self.layout.balancers.clone());
    }

    fn listen(&mut self, address: Address, link: Option<LinkId>) {
        if let IpAddr::V6(ip) = address.0 {
            self.commands.push_back(Command::Listen(ip, link));
        }
    }

    pub fn ignore_dhcp_pings(&mut self, address: Address, ignores: bool) {
        self.commands.push_back(Command::IgnoreDhcpPings(address, ignores));
    }

    /// The same for a static pod's address. `ports` is absent if it needs no filter.
    pub fn prepare_for_host(&mut self, address: Address, ports: Option<Vec<Port>>) {
        self.host_addresses.insert(address);
        let filter = ports.map(|ports| PortFilter { ports: Some(ports), ..PortFilter::default() });
        self.commands.push_back(Command::SetFilter(address, filter));
    }

    /// This node will not get the address again. If it still has it, the filter stays until it is
    /// removed.
    pub fn abandon(&mut self, address: Address) {
        self.routes.set_gateway(address, None);
        if self.placed.contains_key(&address)
            || self.stuck.contains_key(&address)
            || self.adopted.contains(&address)
        {
            self.unplanned.insert(address);
        } else {
            self.unplanned.remove(&address);
            self.host_addresses.remove(&address);
            self.vlans.set(address, None);
            self.commands.push_back(Command::SetFilter(address, None));
            self.listen(address, None);
            if self.guards.remove(&address).is_some() {
                self.set_layout(self.layout.balancers.clone());
            }
        }
    }

    pub fn read_network(&mut self) {
        self.commands.push_back(Command::ReadNetwork);
    }

    pub fn set_outward(&mut self, links: BTreeSet<LinkId>) {
        self.commands.push_back(Command::SetOutward(links));
    }

    pub fn export(&mut self, address: Address, table: Option<RoutingTable>) {
        self.routes.export(address, table);
    }

    /// Makes the VLANs' links that addresses and first DHCP leases need, and returns whether that
    /// takes a command. `may_remove` is false while a DHCPRELEASE must still leave by a VLAN link.
    pub fn update_vlans(&mut self, for_leases: &[Vlan], may_remove: bool) -> bool {
        if self.has_routes {
            self.vlans.update(for_leases, may_remove, &mut self.commands);
        }
        !self.commands.is_empty()
    }

    pub fn set_connection_rules(&mut self, address: Address, rules: Option<ConnectionRules>) {
        let links = |rules: Option<ConnectionRules>| {
            rules.and_then(|rules| rules.passing).map(|passing| passing.links).unwrap_or_default()
        };
        for link in links(self.connections.set(address, rules.clone())) {
            self.passing_links.entry(link).and_modify(|count| *count -= 1);
        }
        for link in links(rules.clone()) {
            *self.passing_links.entry(link).or_default() += 1;
        }
        self.passing_links.retain(|_, count| *count > 0);
        self.commands.push_back(Command::SetConnectionRules(address, rules));
    }

    pub fn passing_links(&self) -> impl Iterator<Item = LinkId> {
        self.passing_links.keys().copied()
    }

    pub fn connection_rules(&self, address: Address) -> Option<&ConnectionRules> {
        self.connections.get(&address)
    }

    pub fn set_egress(&mut self, rules: Arc<EgressRules>) {
        self.commands.push_back(Command::SetEgress(rules));
    }

    /// The place in [`Layout::gateways`] of the gateway of the address's pool.
    pub fn gateway_of(&self, address: Address) -> Option<usize> {
        self.routes.place_of(address)
    }

    pub fn errors(&self) -> &KernelErrors {
        &self.errors
    }

    pub fn set_errors(&mut self, errors: KernelErrors, now: Time) {
        let modules =
            (!errors.missing_modules.is_empty()).then(|| errors.missing_modules.join(" "));
        for (what, error) in [
            ("the API's load balancer is off, because the kernel lacks these modules", &modules),
            (
                "cannot filter ARP, so other links of this node may answer for its addresses",
                &errors.arp_filter,
            ),
            ("cannot program the rules that keep connections across a move", &errors.connections),
            ("cannot write the routes for the routing daemon", &errors.exports),
        ] {
            self.failures.note(what, error.as_ref().map_or(Ok(()), Err));
        }
        self.errors = errors;
        self.next_retry = now + RETRY_EVERY;
    }

    pub fn add(&mut self, placement: Placement) {
        let audience = if self.host_addresses.contains(&placement.address) {
            Audience::Host
        } else {
            Audience::Pods
        };
        self.stuck.remove(&placement.address);
        self.commands.push_back(Command::Add(placement, audience));
    }

    /// The kernel has accepted an address.
    pub fn added(&mut self, placement: Placement) {
        self.others.remove(&placement.address);
        self.adopted.remove(&placement.address);
        self.placed.insert(placement.address, placement);
    }

    pub fn remove(&mut self, placement: Placement) {
        self.commands.push_back(Command::Remove(placement));
    }

    pub fn removed(&mut self, placement: Placement, succeeded: bool) {
        let address = placement.address;
        // An address that moves to another device is added there first, and stays.
        if self.placed.get(&address).is_some_and(|placed| placed.device() != placement.device()) {
            return;
        }
        self.placed.remove(&address);
        self.others.remove(&address);
        if succeeded {
            self.release_filter(address);
        } else {
            self.stuck.insert(address, placement);
        }
    }

    /// The kernel no longer has the address.
    fn release_filter(&mut self, address: Address) {
        self.stuck.remove(&address);
        self.adopted.remove(&address);
        if self.unplanned.contains(&address) {
            self.abandon(address);
        }
    }

    pub fn vanished(&mut self, address: Address) {
        self.placed.remove(&address);
    }

    pub fn disown(&mut self, address: Address) {
        if self.placed.remove(&address).is_some() {
            self.others.insert(address);
        }
        self.adopted.remove(&address);
        self.stuck.remove(&address);
        self.commands.push_back(Command::Disown(address));
    }

    /// `dropped` lists the fronts and backends whose connections must end.
    pub fn balance(&mut self, balancers: Vec<Balancer>, dropped: Vec<(SocketAddr, SocketAddr)>) {
        self.set_layout(balancers);
        if !dropped.is_empty() {
            self.commands.push_back(Command::EndConnections(dropped));
        }
    }

    /// See [`Layout::patient_fronts`].
    pub fn set_patient_fronts(&mut self, fronts: Vec<SocketAddr>) {
        self.patient_fronts = fronts;
        self.set_layout(self.layout.balancers.clone());
    }

    fn set_layout(&mut self, balancers: Vec<Balancer>) {
        let patient_fronts = self.patient_fronts.clone();
        let guards = self.guards.clone();
        let layout = Layout { balancers, gateways: self.routes.families(), guards, patient_fronts };
        if layout != self.layout {
            self.layout = layout.clone();
            self.commands.push_back(Command::SetLayout(layout));
        }
    }

    /// Brings the routes up to date, and tries again what the kernel has refused. That is slow, so
    /// it is called only when nothing else is left to do.
    pub fn catch_up(&mut self, now: Time) {
        if self.errors != KernelErrors::default() && self.next_retry <= now {
            self.next_retry = now + RETRY_EVERY;
            self.commands.push_back(Command::RetryRules);
            self.vlans.repair();
        }
        if self.has_routes && self.routes.update(&mut self.commands) {
            self.set_layout(self.layout.balancers.clone());
        }
    }

    pub fn poll(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::pool::Attach;
    use serde_json::{Value, json};

    use std::net::IpAddr;

    use super::*;
    use crate::model::fixture::{LINK, network, spec};
    use crate::model::network::Found;

    fn commands(dataplane: &mut Dataplane) -> Vec<Command> {
        std::iter::from_fn(|| dataplane.poll()).collect()
    }

    fn placement(address: Address) -> Placement {
        Placement { address, link: LINK, attach: Attach::Loopback }
    }

    #[test]
    fn the_filter_and_the_audience_follow_from_the_plan() {
        let ports = json!([{"port": 80, "protocol": "TCP"}]);
        let cases: [(Value, Option<usize>, Audience); 5] = [
            (json!({"settings": {"ports": ports}}), Some(1), Audience::Pods),
            (json!({"purpose": "Egress"}), Some(0), Audience::Pods),
            (
                json!({"purpose": "ControlPlane", "settings": {"ports": ports}}),
                Some(1),
                Audience::Host,
            ),
            (json!({"settings": {"ports": ports, "unfiltered": true}}), None, Audience::Host),
            (json!({"address": "192.0.2.1", "settings": {"ports": ports}}), None, Audience::Pods),
        ];
        for (fields, open_ports, audience) in cases {
            let mut dataplane = Dataplane::default();
            let spec = spec(fields.clone());
            dataplane.prepare(&spec, "n1", &network());
            dataplane.add(placement(spec.address));
            let commands = commands(&mut dataplane);
            let [Command::SetFilter(_, Some(filter)), Command::Add(_, actual)] = &commands[..]
            else {
                panic!("{commands:?}")
            };
            assert_eq!(
                (filter.ports.as_ref().map(Vec::len), *actual),
                (open_ports, audience),
                "{fields}"
            );
        }
    }

    #[test]
    fn an_address_keeps_its_filter_until_the_kernel_has_lost_it() {
        let mut dataplane = Dataplane::default();
        let spec = spec(json!({}));
        let old = Placement { attach: Attach::Link, ..placement(spec.address) };
        let new = placement(spec.address);
        dataplane.prepare(&spec, "n1", &network());
        dataplane.added(new);
        commands(&mut dataplane);
        dataplane.abandon(spec.address);
        dataplane.removed(old, true);
        assert_eq!(commands(&mut dataplane), []);
        dataplane.removed(new, true);
        assert_eq!(commands(&mut dataplane), [Command::SetFilter(spec.address, None)]);
    }

    #[test]
    fn an_address_that_is_left_over_or_cannot_be_removed_stays_filtered_and_undenied_until_it_lapses()
     {
        for is_left_over in [true, false] {
            let mut dataplane = Dataplane::default();
            let spec = spec(json!({}));
            let mut with_address = network();
            with_address.found.insert(
                spec.address,
                Found { placement: placement(spec.address), remaining: Default::default() },
            );
            if is_left_over {
                dataplane.network_was_read(&with_address);
                dataplane.adopt(spec.address);
            } else {
                dataplane.prepare(&spec, "n1", &network());
                dataplane.added(placement(spec.address));
                assert!(!dataplane.is_anothers(spec.address));
                dataplane.removed(placement(spec.address), false);
            }
            dataplane.abandon(spec.address);
            assert!(dataplane.is_anothers(spec.address));
            dataplane.network_was_read(&with_address);
            let closed = PortFilter { ports: Some(Vec::new()), ..PortFilter::default() };
            let mut expected = vec![Command::SetFilter(spec.address, Some(closed))];
            expected.extend((!is_left_over).then_some(Command::Remove(placement(spec.address))));
            assert_eq!(commands(&mut dataplane), expected);
            dataplane.network_was_read(&network());
            assert_eq!(commands(&mut dataplane), [Command::SetFilter(spec.address, None)]);
            assert!(!dataplane.is_anothers(spec.address));
        }
    }

    #[test]
    fn a_gateway_keeps_its_place_and_a_free_place_is_used_again() {
        let mut dataplane = Dataplane::default();
        dataplane.take_over_routes();
        // The address, its gateway, and the gateways that the kernel has afterwards. All are in
        // 192.0.2.0/24.
        for (address, gateway, expected) in [
            (64, Some(250), vec![250]),
            (65, Some(251), vec![250, 251]),
            (64, Some(252), vec![252, 251]),
            (64, None, vec![252, 251]),
            (65, None, vec![]),
        ] {
            let ip = |last: u8| IpAddr::from([192, 0, 2, last]);
            dataplane.prepare(
                &spec(json!({"address": ip(address), "settings": {"gateway": gateway.map(ip)}})),
                "n1",
                &network(),
            );
            dataplane.network_was_read(&network());
            dataplane.catch_up(Time::ZERO);
            let expected =
                expected.into_iter().map(|last| Gateway { link: LINK, router: ip(last) }).collect();
            let mut routes = commands(&mut dataplane);
            routes.retain(|command| matches!(command, Command::SetRoutes(_)));
            assert_eq!(routes, [Command::SetRoutes(expected)]);
        }
    }

    #[test]
    fn only_fifteen_gateways_get_a_place_and_a_place_keeps_its_family() {
        let mut routes = Routes::default();
        let mut add = |address: u8, router: IpAddr| {
            routes.set_gateway(
                Address([192, 0, 2, address].into()),
                Some(Gateway { link: LINK, router }),
            )
        };
        assert_eq!(add(0, "2001:db8::fe".parse().unwrap()), Some(0));
        for number in 0..16 {
            let expected = Some(usize::from(number) + 1).filter(|place| *place < MOST_GATEWAYS);
            assert_eq!(add(number, [192, 0, 2, 200 + number].into()), expected);
        }
    }

    #[test]
    fn arp_is_filtered_only_on_a_node_with_several_links() {
        for (second_link, expected) in [(false, None), (true, Some(LINK))] {
            let mut dataplane = Dataplane::default();
            let mut network = network();
            network.links.extend(second_link.then(|| (LINK + 1, Default::default())));
            dataplane.prepare(&spec(json!({})), "n1", &network);
            assert!(
                matches!(dataplane.poll(), Some(Command::SetFilter(_, Some(filter))) if filter.link == expected)
            );
        }
    }

    #[test]
    fn rules_are_taken_over_once_and_connections_end_only_after_the_new_backends_are_in_place() {
        let mut dataplane = Dataplane::default();
        let address = spec(json!({})).address;
        let front = SocketAddr::new(address.0, 6443);
        let backend = "192.0.2.2:6443".parse().unwrap();
        let balancers = vec![Balancer { front, backends: vec![backend] }];
        dataplane.prepare_for_host(address, Some(Vec::new()));
        for dropped in [vec![(front, front)], Vec::new()] {
            dataplane.take_over_rules();
            dataplane.balance(balancers.clone(), dropped);
        }
        let expected = [
            Command::SetFilter(
                address,
                Some(PortFilter { ports: Some(Vec::new()), ..PortFilter::default() }),
            ),
            Command::TakeOverRules,
            Command::SetLayout(Layout { balancers, ..Layout::default() }),
            Command::EndConnections(vec![(front, front)]),
        ];
        assert_eq!(commands(&mut dataplane), expected);
    }

    #[test]
    fn a_process_leaves_the_routes_alone_until_it_takes_them_over() {
        let mut dataplane = Dataplane::default();
        dataplane.catch_up(Time::ZERO);
        assert_eq!(commands(&mut dataplane), []);
    }
}
