//! What a scenario can ask of its lab, and how that lab is put together.

use super::cni::{Cni, Network};
use super::net::{self, DMZ, MANAGEMENT, ROUTER};
use super::processes::Processes;
use super::{Lab, control, shared_api};

pub struct Setup {
    pub nodes: u8,
    /// The pods' network, or none to do without pods.
    pub network: Option<Network>,
    /// kube-proxy's mode, or none to do without it.
    pub proxy: Option<&'static str>,
    /// The least time between two of kube-proxy's syncs.
    pub proxy_pause: &'static str,
    /// kube-proxy is told the pods' subnets, as kubeadm and k3s tell it.
    pub proxy_knows_pods: bool,
    /// The scenario restarts, freezes or restores the lone API server or its etcd, so it cannot
    /// borrow one from the suite.
    pub own_api: bool,
    /// Each of the first three nodes has an API server, and no other host does.
    pub control_plane: bool,
    pub anonymous: bool,
    /// The API servers listen only on their hosts' IPv4 addresses on the management network.
    pub bound: bool,
    /// The namespace in which the chart installs Holdfast. With `None`, the plain manifests are
    /// applied.
    pub namespace: Option<&'static str>,
    /// Nodes and router are on a second subnet too.
    pub dmz: bool,
    /// These nodes are not on the LAN, but in a subnet behind the router.
    pub second_rack: &'static [&'static str],
    /// Holdfast's programs are started.
    pub holdfast: bool,
    /// Holdfast's programs are those of the latest release, with its manifests, until
    /// [`Lab::upgrade`].
    pub released: bool,
    pub operator_arguments: &'static [&'static str],
    /// More arguments for the API servers, which the lab then cannot borrow.
    pub api_arguments: &'static [&'static str],
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            nodes: 3,
            network: Some(Network::FlannelHostGw),
            proxy: Some("nftables"),
            proxy_pause: "1s",
            proxy_knows_pods: false,
            own_api: false,
            control_plane: false,
            anonymous: true,
            bound: false,
            namespace: None,
            dmz: false,
            second_rack: &[],
            holdfast: true,
            released: false,
            operator_arguments: &[],
            api_arguments: &[],
        }
    }
}

impl Setup {
    /// A lab with no pods and no kube-proxy, for a scenario that sends nothing through a Service.
    pub fn bare() -> Self {
        Self { network: None, proxy: None, ..Self::default() }
    }

    pub fn start(self) -> Lab {
        net::build();
        let has_plain_manifests = self.namespace.is_none() && !self.released;
        let has_usual_server =
            !self.own_api && !self.control_plane && self.anonymous && self.api_arguments.is_empty();
        if has_plain_manifests && has_usual_server && shared_api::borrow() {
            let lab = self.add_nodes();
            lab.start_nodes();
            return lab;
        }
        let lab = self.add_nodes_and_etcd();
        let is_installed = has_plain_manifests && shared_api::copy_installation();
        lab.start_api_servers();
        if is_installed {
            lab.await_api_servers();
            lab.start_nodes();
        } else {
            lab.install();
        }
        lab
    }

    /// The network and etcd, with no API server yet.
    pub fn wire(self) -> Lab {
        net::build();
        self.add_nodes_and_etcd()
    }

    fn add_nodes_and_etcd(self) -> Lab {
        let run = Processes::default();
        control::prepare(&self, &run);
        let mut lab = self.add_nodes();
        lab.run = run;
        lab
    }

    fn add_nodes(self) -> Lab {
        if self.dmz {
            DMZ.create();
            DMZ.plug(ROUTER);
        }
        let nodes: Vec<_> = (1..=self.nodes).map(|number| format!("n{number}")).collect();
        if !self.second_rack.is_empty() {
            self.build_second_rack(&nodes);
        }
        for node in &nodes {
            let uplink = self.uplink(node);
            net::add_host(node);
            net::forward(node);
            for segment in [uplink, MANAGEMENT].into_iter().chain(self.dmz.then_some(DMZ)) {
                segment.plug(node);
            }
            uplink.route(node);
        }
        Lab {
            api: control::connect(&self),
            nodes,
            run: Processes::default(),
            cni: self.network.map(Cni::new),
            setup: self,
        }
    }
}
