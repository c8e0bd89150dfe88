//! What the agent asks of the network's own servers: leases by DHCP, and forwarded ports by UPnP.

use holdfast_crds::Address;
use holdfast_crds::dhcp::LeaseRequest;

use super::Agent;
use crate::core::io::{Forwarding, Output};

impl Agent {
    pub(super) fn set_lease_requests(&mut self, requests: Vec<LeaseRequest>) {
        self.leases.set_requests(&requests, self.node.now());
        self.node.dataplane.set_vlans_for_leases(requests.into_iter().filter_map(|request| request.vlan).collect());
        self.report_leases();
    }

    pub(super) fn review_routers(&mut self, address: Address) {
        let spec = self.assignments.get(&address).map(|assignment| &assignment.spec);
        let (standing, env) = (self.node.ownership.standing(address), &self.node.ownership.env);
        self.leases.review(&self.name, address, spec, standing, env.now);

        // After a move the ports stay open, and the new holder renews them.
        let was_ordered = self.forwarded.contains_key(&address);
        let forwarding = spec.filter(|spec| standing.is_holding() || spec.freed).and_then(|spec| {
            let ports = if spec.freed { Vec::new() } else { spec.settings.forwarded_ports.clone() };
            (was_ordered || !ports.is_empty()).then(|| {
                let link = env.network.serving_link(address, spec.settings.interface.as_deref());
                Forwarding { ports, own_address: link.and_then(|link| env.source(link, address.0)) }
            })
        });
        if self.forwarded.get(&address) != forwarding.as_ref() {
            match forwarding.clone() {
                Some(forwarding) => self.forwarded.insert(address, forwarding),
                None => self.forwarded.remove(&address),
            };
            self.node.out.push_back(Output::Forward(address, forwarding));
        }
    }

    pub(super) fn ask_for_leases(&mut self) {
        let env = &self.node.ownership.env;
        let queries = self.leases.handle_timeout(&env.network, env.now);
        self.node.out.extend(queries.into_iter().map(|(link, query)| Output::Dhcp(link, Box::new(query))));
        self.report_leases();
    }

    pub(super) fn report_leases(&mut self) {
        self.leases.tidy(|address| self.assignments.contains_key(&address));
        self.reports.vip_node.wanted.leases = self.leases.answers(self.node.network());
        for (address, status) in self.leases.statuses(self.node.network()) {
            self.reports.update_extras(address, |extras| extras.lease = Some(status));
        }
    }
}
