//! The addresses, port filters, load balancers, routes and VLANs that this node's kernel should have.
//!
//! This module is their only owner. Announcers and the control plane tell it what they need, and it issues the
//! [`Command`]s in an order that never leaves an address without its filter.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use holdfast_crds::pool::RoutingTable;
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, Family, Port, VipAssignmentSpec};

use crate::model::connections::ConnectionRules;
use crate::model::egress::EgressRules;
use crate::model::network::{LinkId, Network, Placement};

/// Each gateway needs one of the packet marks that four bits can hold.
pub const MOST_GATEWAYS: usize = 15;
/// This long after a removal has failed the network is read again, which prompts another try.
pub const REMOVE_AGAIN: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Add an address or renew it, and report the result.
    Add(Placement, Audience),
    /// Remove an address, and report the result.
    Remove(Placement),
    /// Leave an address in the kernel, for another Holdfast process.
    Disown(Address),
    SetFilter(Address, Option<PortFilter>),
    SetLayout(Layout),
    SetConnectionRules(Address, Option<ConnectionRules>),
    /// Until the first of these, the last process's rules and routes for egress stay as they are.
    SetEgress(Box<EgressRules>),
    /// Replace the nftables rules of the last process. Until this command they stay as they are.
    TakeOverRules,
    SetRoutes(Vec<Gateway>),
    /// Have exactly these routes for a routing daemon, and renew them.
    SetExports(BTreeMap<Address, RoutingTable>),
    /// Have exactly these VLANs' links.
    SetVlans(Vec<Vlan>),
    /// End the tracked connections from each front to each backend, once the new rules are in place.
    EndConnections(Vec<(SocketAddr, SocketAddr)>),
}

/// Who answers at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// The node's own programs, such as the API server. Cilium must know the address, or it would drop pods' packets
    /// to it and leave it outside the host firewall.
    Host,
    /// Only pods, through a Service or an egress policy.
    Pods,
}

/// What the firewall does with one address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortFilter {
    /// The only ports that are open. Absent: all are.
    pub ports: Option<Vec<Port>>,
    /// The place in [`Layout::gateways`] of the gateway for replies.
    pub gateway: Option<usize>,
    /// The only link that answers ARP for the address.
    pub link: Option<LinkId>,
    /// The kernel has the address from kube-proxy too, so other nodes' pings must be answered only while this one holds it.
    pub gates_pings: bool,
}

/// The part of the firewall that needs rules of its own. A change to it rebuilds the table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub balancers: Vec<Balancer>,
    pub gateways: Vec<Family>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Balancer {
    pub front: SocketAddr,
    pub backends: Vec<SocketAddr>,
}

/// The router through which a pool's replies leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gateway {
    pub link: LinkId,
    pub router: IpAddr,
}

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
    routes: Routes,
    exports: BTreeMap<Address, RoutingTable>,
    /// The kernel has been given `exports` since they last changed or were renewed.
    has_exports: bool,
    vlans: Vlans,
    layout: Layout,
    commands: VecDeque<Command>,
}

#[derive(Default)]
struct Vlans {
    by_address: BTreeMap<Address, Vlan>,
    /// Those on which a first DHCP lease is asked for.
    for_leases: Vec<Vlan>,
    /// What the kernel was last given, and whether that is still all that is wanted.
    applied: Option<Vec<Vlan>>,
    is_current: bool,
}

impl Vlans {
    fn set(&mut self, address: Address, vlan: Option<&Vlan>) {
        let old = match vlan {
            Some(vlan) => self.by_address.insert(address, vlan.clone()),
            None => self.by_address.remove(&address),
        };
        self.is_current &= old.as_ref() == vlan;
    }

    /// Pools may share a VLAN, and each may name subnets of it.
    fn wanted(&self) -> Vec<Vlan> {
        let mut by_id = BTreeMap::<u16, Vlan>::new();
        for vlan in self.by_address.values().chain(&self.for_leases) {
            let subnets = &mut by_id.entry(vlan.id).or_insert_with(|| vlan.clone()).subnets;
            let more: Vec<_> = vlan.subnets.iter().filter(|subnet| !subnets.contains(subnet)).cloned().collect();
            subnets.extend(more);
        }
        by_id.into_values().collect()
    }
}

#[derive(Default)]
struct Routes {
    /// Only the DaemonSet's agent keeps the routes, and only once it knows its plans.
    is_ours: bool,
    by_address: BTreeMap<Address, Gateway>,
    /// A gateway's place decides its packet mark, so places are kept for as long as any address has a gateway.
    gateways: Vec<Gateway>,
    /// What the kernel has, if that is known.
    applied: Option<Vec<Gateway>>,
}

impl Routes {
    /// Returns the gateway's place, unless all places are taken.
    fn add(&mut self, address: Address, gateway: Gateway) -> Option<usize> {
        self.by_address.insert(address, gateway);
        if !self.gateways.contains(&gateway) {
            let is_free = |old: &Gateway| {
                old.router.is_ipv4() == gateway.router.is_ipv4() && !self.by_address.values().any(|used| used == old)
            };
            match self.gateways.iter().position(is_free) {
                Some(place) => self.gateways[place] = gateway,
                None if self.gateways.len() < MOST_GATEWAYS => self.gateways.push(gateway),
                None => {}
            }
        }
        self.gateways.iter().position(|known| *known == gateway)
    }
}

impl Dataplane {
    pub fn take_over_rules(&mut self) {
        if !std::mem::replace(&mut self.has_rules, true) {
            self.commands.push_back(Command::TakeOverRules);
        }
    }

    pub fn take_over_routes(&mut self) {
        self.routes.is_ours = true;
    }

    pub fn network_was_read(&mut self, network: &Network) {
        self.others = network.found.keys().copied().collect();
        let gone: Vec<_> =
            self.stuck.keys().chain(&self.adopted).filter(|address| !self.others.contains(address)).copied().collect();
        for address in gone {
            self.release_filter(address);
        }
        self.commands.extend(self.stuck.values().copied().map(Command::Remove));
        // The kernel drops a link's routes when the link goes down.
        self.routes.applied.take_if(|applied| !applied.is_empty());
    }

    /// Whether the kernel has the address although this process does not serve it. It must then not deny having it.
    pub fn is_anothers(&self, address: Address) -> bool {
        self.others.contains(&address) || self.stuck.contains_key(&address)
    }

    /// The last agent has left the address in the kernel. Its ports stay closed unless a plan for it is found.
    pub fn adopt(&mut self, address: Address) {
        self.adopted.insert(address);
        self.unplanned.insert(address);
        let closed = PortFilter { ports: Some(Vec::new()), ..PortFilter::default() };
        self.commands.push_back(Command::SetFilter(address, Some(closed)));
    }

    /// Prepares for an address that this node has or may get. Standbys are prepared too, so that a takeover does not
    /// wait for nftables. The rules leave packets for the address alone while another host has it.
    pub fn prepare(&mut self, spec: &VipAssignmentSpec, network: &Network) {
        let (address, settings) = (spec.address, &spec.settings);
        self.unplanned.remove(&address);
        self.vlans.set(address, settings.vlan.as_deref());
        if spec.purpose.properties().served_by_host || settings.unfiltered {
            self.host_addresses.insert(address);
        } else {
            self.host_addresses.remove(&address);
        }
        let link = network.serving_link(address, settings.interface.as_deref());
        self.routes.by_address.remove(&address);
        let gateway = link
            .zip(settings.gateway)
            .and_then(|(link, router)| self.routes.add(address, Gateway { link, router: router.0 }));
        // Filtering an address that turns out to be the node's own would cut the node off.
        let is_filtered = !settings.unfiltered && !network.foreign.contains(&address.0);
        let filter = PortFilter {
            ports: is_filtered.then(|| settings.ports.clone()),
            gateway,
            link: link.filter(|_| network.links.len() > 1),
            gates_pings: network.has_ipvs && spec.purpose.properties().owned_by_services,
        };
        self.commands.push_back(Command::SetFilter(address, Some(filter)));
        self.set_layout(self.layout.balancers.clone());
    }

    /// The same for a static pod's address. `ports` is absent if it needs no filter.
    pub fn prepare_for_host(&mut self, address: Address, ports: Option<Vec<Port>>) {
        self.host_addresses.insert(address);
        let filter = ports.map(|ports| PortFilter { ports: Some(ports), ..PortFilter::default() });
        self.commands.push_back(Command::SetFilter(address, filter));
    }

    /// This node will not get the address again. If it still has it, the filter stays until it is removed.
    pub fn abandon(&mut self, address: Address) {
        self.routes.by_address.remove(&address);
        if self.placed.contains_key(&address) || self.stuck.contains_key(&address) || self.adopted.contains(&address) {
            self.unplanned.insert(address);
        } else {
            self.unplanned.remove(&address);
            self.host_addresses.remove(&address);
            self.vlans.set(address, None);
            self.commands.push_back(Command::SetFilter(address, None));
        }
    }

    pub fn set_vlans_for_leases(&mut self, vlans: Vec<Vlan>) {
        self.vlans.is_current &= self.vlans.for_leases == vlans;
        self.vlans.for_leases = vlans;
    }

    pub fn export(&mut self, address: Address, table: Option<RoutingTable>) {
        match table {
            Some(table) => self.exports.insert(address, table),
            None => self.exports.remove(&address),
        };
        self.has_exports = false;
    }

    /// Makes the VLANs' links that are needed. `may_remove`: nothing is left to send on the others. Returns whether there is
    /// a new command.
    pub fn update_vlans(&mut self, may_remove: bool) -> bool {
        if !self.routes.is_ours || self.vlans.is_current {
            return false;
        }
        let wanted = self.vlans.wanted();
        let removes = self.vlans.applied.iter().flatten().any(|old| wanted.iter().all(|new| new.id != old.id));
        if removes && !may_remove {
            return false;
        }
        self.vlans.is_current = true;
        let is_new = self.vlans.applied.as_ref() != Some(&wanted);
        if is_new {
            self.vlans.applied = Some(wanted.clone());
            self.commands.push_back(Command::SetVlans(wanted));
        }
        is_new
    }

    pub fn set_connection_rules(&mut self, address: Address, care: Option<ConnectionRules>) {
        self.commands.push_back(Command::SetConnectionRules(address, care));
    }

    pub fn set_egress(&mut self, outlets: EgressRules) {
        self.commands.push_back(Command::SetEgress(outlets.into()));
    }

    /// The place in [`Layout::gateways`] of the gateway of the address's pool.
    pub fn gateway_of(&self, address: Address) -> Option<usize> {
        let gateway = self.routes.by_address.get(&address)?;
        self.routes.gateways.iter().position(|known| known == gateway)
    }

    pub fn add(&mut self, placement: Placement) {
        let audience = if self.host_addresses.contains(&placement.address) { Audience::Host } else { Audience::Pods };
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

    fn set_layout(&mut self, balancers: Vec<Balancer>) {
        let layout = Layout {
            balancers,
            gateways: self.routes.gateways.iter().map(|gateway| Family::of(gateway.router)).collect(),
        };
        if layout != self.layout {
            self.layout = layout.clone();
            self.commands.push_back(Command::SetLayout(layout));
        }
    }

    /// Brings the routes up to date. That is slow, so it is called only when nothing else is left to do.
    pub fn update_routes(&mut self) {
        if !self.routes.is_ours {
            return;
        }
        if !std::mem::replace(&mut self.has_exports, true) {
            self.commands.push_back(Command::SetExports(self.exports.clone()));
        }
        if self.routes.by_address.is_empty() && !self.routes.gateways.is_empty() {
            self.routes.gateways.clear();
            self.set_layout(self.layout.balancers.clone());
        }
        if self.routes.applied.as_ref() != Some(&self.routes.gateways) {
            self.routes.applied = Some(self.routes.gateways.clone());
            self.commands.push_back(Command::SetRoutes(self.routes.gateways.clone()));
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
            (json!({"purpose": "ControlPlane", "settings": {"ports": ports}}), Some(1), Audience::Host),
            (json!({"settings": {"ports": ports, "unfiltered": true}}), None, Audience::Host),
            (json!({"address": "192.0.2.1", "settings": {"ports": ports}}), None, Audience::Pods),
        ];
        for (fields, open_ports, audience) in cases {
            let (mut dataplane, spec) = (Dataplane::default(), spec(fields.clone()));
            dataplane.prepare(&spec, &network());
            dataplane.add(placement(spec.address));
            let commands = commands(&mut dataplane);
            let [Command::SetFilter(_, Some(filter)), Command::Add(_, actual)] = &commands[..] else {
                panic!("{commands:?}")
            };
            assert_eq!((filter.ports.as_ref().map(Vec::len), *actual), (open_ports, audience), "{fields}");
        }
    }

    #[test]
    fn an_address_keeps_its_filter_until_the_kernel_has_lost_it() {
        let (mut dataplane, spec) = (Dataplane::default(), spec(json!({})));
        let (old, new) = (Placement { attach: Attach::Link, ..placement(spec.address) }, placement(spec.address));
        dataplane.prepare(&spec, &network());
        dataplane.added(new);
        commands(&mut dataplane);
        dataplane.abandon(spec.address);
        dataplane.removed(old, true);
        assert_eq!(commands(&mut dataplane), []);
        dataplane.removed(new, true);
        assert_eq!(commands(&mut dataplane), [Command::SetFilter(spec.address, None)]);
    }

    #[test]
    fn an_address_that_is_left_over_or_cannot_be_removed_stays_filtered_and_undenied_until_it_lapses() {
        for is_left_over in [true, false] {
            let (mut dataplane, spec) = (Dataplane::default(), spec(json!({})));
            let mut with_address = network();
            with_address
                .found
                .insert(spec.address, Found { placement: placement(spec.address), remaining: Default::default() });
            if is_left_over {
                dataplane.network_was_read(&with_address);
                dataplane.adopt(spec.address);
            } else {
                dataplane.prepare(&spec, &network());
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
        // The address, its gateway, and the gateways that the kernel has afterwards. All are in 192.0.2.0/24.
        for (address, gateway, expected) in [
            (64, Some(250), vec![250]),
            (65, Some(251), vec![250, 251]),
            (64, Some(252), vec![252, 251]),
            (64, None, vec![252, 251]),
            (65, None, vec![]),
        ] {
            let ip = |last: u8| IpAddr::from([192, 0, 2, last]);
            dataplane
                .prepare(&spec(json!({"address": ip(address), "settings": {"gateway": gateway.map(ip)}})), &network());
            dataplane.network_was_read(&network());
            dataplane.update_routes();
            let expected = expected.into_iter().map(|last| Gateway { link: LINK, router: ip(last) }).collect();
            assert_eq!(commands(&mut dataplane).last(), Some(&Command::SetRoutes(expected)));
        }
    }

    #[test]
    fn only_fifteen_gateways_get_a_place_and_a_place_keeps_its_family() {
        let mut routes = Routes::default();
        let mut add = |address: u8, router: IpAddr| {
            routes.add(Address([192, 0, 2, address].into()), Gateway { link: LINK, router })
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
            let (mut dataplane, mut network) = (Dataplane::default(), network());
            network.links.extend(second_link.then(|| (LINK + 1, Default::default())));
            dataplane.prepare(&spec(json!({})), &network);
            assert!(matches!(dataplane.poll(), Some(Command::SetFilter(_, Some(filter))) if filter.link == expected));
        }
    }

    #[test]
    fn rules_are_taken_over_once_and_connections_end_only_after_the_new_backends_are_in_place() {
        let (mut dataplane, address) = (Dataplane::default(), spec(json!({})).address);
        let (front, backend) = (SocketAddr::new(address.0, 6443), "192.0.2.2:6443".parse().unwrap());
        let balancers = vec![Balancer { front, backends: vec![backend] }];
        dataplane.prepare_for_host(address, Some(Vec::new()));
        for dropped in [vec![(front, front)], Vec::new()] {
            dataplane.take_over_rules();
            dataplane.balance(balancers.clone(), dropped);
        }
        let expected = [
            Command::SetFilter(address, Some(PortFilter { ports: Some(Vec::new()), ..PortFilter::default() })),
            Command::TakeOverRules,
            Command::SetLayout(Layout { balancers, gateways: Vec::new() }),
            Command::EndConnections(vec![(front, front)]),
        ];
        assert_eq!(commands(&mut dataplane), expected);
    }

    #[test]
    fn a_process_leaves_the_routes_alone_until_it_takes_them_over() {
        let mut dataplane = Dataplane::default();
        dataplane.update_routes();
        assert_eq!(commands(&mut dataplane), []);
    }
}
