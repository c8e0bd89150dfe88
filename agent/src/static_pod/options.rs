//! The static pod's flags.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use holdfast_crds::{Address, Port, Protocol};

use super::name::Target;
use super::routers;
use crate::core::Settings;
use crate::linux::api_check::Access;

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The control plane's address. Give it twice for IPv4 and IPv6, or give one DNS name
    #[arg(long, required = true, value_delimiter = ',')]
    pub address: Vec<Target>,
    /// The port of this node's API server
    #[arg(long, default_value_t = 6443, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// The link to announce on [default: the one whose subnet contains the address, or else that of
    /// the default route]
    #[arg(long)]
    pub interface: Option<String>,
    /// The cluster's CA, to verify this node's API server [default: not verified]
    #[arg(long, value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// A client certificate, where /readyz refuses anonymous requests
    #[arg(long, value_name = "FILE", requires = "client_key")]
    pub client_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    pub client_key: Option<PathBuf>,
    /// Another TCP port to let through the address, such as 9345 for RKE2
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    pub extra_port: Vec<u16>,
    /// Let every port through the address
    #[arg(long, conflicts_with = "extra_port")]
    pub no_filter: bool,
    #[command(flatten)]
    pub bgp: routers::Options,
}

impl Options {
    pub fn name(&self) -> Option<&str> {
        self.address.iter().find_map(|target| {
            if let Target::Name(name) = target { Some(name.as_str()) } else { None }
        })
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.address
            .iter()
            .filter_map(|target| if let Target::Address(ip) = target { Some(*ip) } else { None })
            .collect()
    }

    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.name().is_none() || self.address.len() == 1,
            "--address takes a DNS name only by itself"
        );
        let addresses = self.addresses();
        for (place, address) in addresses.iter().enumerate() {
            ensure!(
                address.is_usable(),
                "--address {address} is loopback, multicast, link-local or unspecified: give an address of the nodes' network"
            );
            let twin = addresses[..place].iter().find(|other| other.family() == address.family());
            ensure!(
                twin.is_none(),
                "--address {address} is a second {} address: give one per family",
                address.family()
            );
        }
        self.bgp.check()
    }

    pub fn settings(&self, addresses: Vec<Address>) -> anyhow::Result<Settings> {
        let ports = self
            .extra_port
            .iter()
            .chain([&self.port])
            .map(|&port| Port { port, protocol: Protocol::Tcp });
        Ok(Settings {
            addresses,
            port: self.port,
            interface: self.interface.clone(),
            open_ports: (!self.no_filter).then(|| ports.collect()),
            peers: self.bgp.peers()?,
            front_ports: Default::default(),
        })
    }

    pub fn access(&self) -> anyhow::Result<Access> {
        let mut config = kube::Config::new("https://localhost".parse()?);
        let path = |file: &Option<PathBuf>| file.as_ref().map(|file| file.display().to_string());
        for file in [&self.ca, &self.client_cert, &self.client_key].into_iter().flatten() {
            File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        // The server is on this machine's loopback, and is sent no secret.
        config.accept_invalid_certs = self.ca.is_none();
        config.root_cert_file = self.ca.clone();
        // The image has no certificates of its own to fall back on.
        config.root_cert = self.ca.is_none().then(Vec::new);
        config.auth_info.client_certificate = path(&self.client_cert);
        config.auth_info.client_key = path(&self.client_key);
        let when_refused = match self.client_cert {
            None => "anonymous requests are refused, so give --client-cert and --client-key",
            Some(_) => {
                "the certificate in --client-cert is not accepted, so give one that the cluster's CA signed"
            }
        };
        Ok(Access { config: Arc::new(config), when_refused })
    }
}
