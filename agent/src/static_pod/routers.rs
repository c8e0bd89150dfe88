//! The static pod's BGP peers, from its flags.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_crds::bgp::Bfd;
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, BgpPeerSpec};

use crate::model::router::Peer;

/// The routers keep the routes for this long. That is enough for the DaemonSet's agent to take a
/// session over, and shorter than an address's lifetime.
const HANDOVER: Duration = Duration::from_secs(10);
/// Until BFD or the DaemonSet is there, this is how long a router sends to a dead node.
const HOLD_TIME: Duration = Duration::from_secs(9);

#[derive(clap::Args, Clone, Debug)]
#[group(id = "bgp")]
#[command(next_help_heading = "BGP, instead of ARP and NDP")]
pub struct Options {
    /// A router and its AS number, as 192.0.2.254=64512. It may be repeated
    #[arg(long, value_name = "ADDRESS=ASN", requires = "bgp_local_asn", value_delimiter = ',')]
    pub bgp_peer: Vec<Router>,
    /// The nodes' AS number
    #[arg(long, value_name = "ASN", requires = "bgp_peer", value_parser = clap::value_parser!(u32).range(1..))]
    pub bgp_local_asn: Option<u32>,
    /// A file with the TCP MD5 password
    #[arg(long, value_name = "FILE", requires = "bgp_peer")]
    pub bgp_password_file: Option<PathBuf>,
    /// The routers are not on this node's links
    #[arg(long, requires = "bgp_peer")]
    pub bgp_multihop: bool,
    /// Run BFD with the routers, at 300 ms times 3
    #[arg(long, requires = "bgp_peer")]
    pub bgp_bfd: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Router(Address, u32);

impl FromStr for Router {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('=')
            .and_then(|(address, asn)| Some(Self(address.parse().ok()?, asn.trim().parse().ok()?)));
        parts
            .filter(|router| router.1 > 0)
            .ok_or("write an address and an AS number, such as 192.0.2.254=64512")
    }
}

impl Options {
    pub fn check(&self) -> anyhow::Result<()> {
        for (place, Router(address, _)) in self.bgp_peer.iter().enumerate() {
            ensure!(
                self.bgp_peer[..place].iter().all(|other| other.0 != *address),
                "--bgp-peer {address} is given twice"
            );
        }
        Ok(())
    }

    /// These options as flags, the password's file aside.
    pub fn arguments(&self) -> impl Iterator<Item = String> {
        let peers =
            self.bgp_peer.iter().map(|Router(address, asn)| format!("--bgp-peer={address}={asn}"));
        let switches = [("--bgp-multihop", self.bgp_multihop), ("--bgp-bfd", self.bgp_bfd)]
            .into_iter()
            .filter(|pair| pair.1);
        peers
            .chain(self.bgp_local_asn.map(|asn| format!("--bgp-local-asn={asn}")))
            .chain(switches.map(|pair| pair.0.into()))
    }

    pub fn peers(&self) -> anyhow::Result<Vec<Peer>> {
        let read = |file: &PathBuf| {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
        };
        let password = self
            .bgp_password_file
            .as_ref()
            .map(read)
            .transpose()?
            .map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
        let peer = |&Router(address, asn): &Router| {
            let spec = BgpPeerSpec {
                hold_time: Some(Span(HOLD_TIME)),
                multihop: Some(self.bgp_multihop),
                bfd: self.bgp_bfd.then(Bfd::default),
                graceful_restart: Some(Span(HANDOVER)),
                ..BgpPeerSpec::new(address, asn, self.bgp_local_asn.unwrap_or(asn))
            };
            Peer { name: address.to_string(), spec, password: password.clone() }
        };
        Ok(self.bgp_peer.iter().map(peer).collect())
    }
}
