//! The routes that a node announces.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use holdfast_crds::bgp::{Advertisement, Community};
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Family, Link, names};
use ipnet::IpNet;

use crate::model::peer_nodes::own_addresses;
use crate::model::router::{Announcement, TERMS_PER_MED};

const DEFAULT_LOCAL_PREF: u32 = 100;
/// Holders' MEDs are below this and standbys' above.
const STANDBY_MED: u32 = 1 << 31;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub communities: Vec<Community>,
    pub local_pref: u32,
    /// How many extra copies of our AS number the path has, for eBGP.
    pub prepend: u32,
    pub med: Option<u32>,
}

impl Path {
    /// The path of a prefix that two advertisements give one peer. No community may be lost,
    /// because it can be `no-export`.
    pub fn joined_with(&self, other: &Self) -> Self {
        let communities: BTreeSet<_> =
            self.communities.iter().chain(&other.communities).copied().collect();
        Self {
            communities: communities.into_iter().collect(),
            local_pref: self.local_pref.max(other.local_pref),
            prepend: self.prepend.min(other.prepend),
            ..*self
        }
    }
}

/// The MED and the rank, if the address has a single active node.
type Preference = Option<(u32, u32)>;

#[derive(Default)]
pub struct Table {
    groups: BTreeMap<Advertisement, BTreeMap<Preference, Vec<IpNet>>>,
    pub links: Vec<Link>,
}

impl Table {
    pub fn new<'a>(
        announcements: impl Iterator<Item = Announcement<'a>>,
        links: Vec<Link>,
    ) -> Self {
        let mut table = Self { groups: BTreeMap::new(), links };
        for Announcement { address, advertisement, rank, term } in announcements {
            let length = if address.0.is_ipv4() {
                advertisement.aggregation_length
            } else {
                advertisement.aggregation_length_v6
            };
            let prefix = length
                .and_then(|length| IpNet::new(address.0, length as u8).ok())
                .map_or(address.0.into(), |net| net.trunc());
            // A later term gives a lower MED. So a new holder's route beats that of a dead one,
            // which the router may still have.
            let newest_first =
                STANDBY_MED - 1 - (term / TERMS_PER_MED).rem_euclid(STANDBY_MED.into()) as u32;
            let preference =
                rank.map(|rank| (if rank == 0 { newest_first } else { STANDBY_MED + rank }, rank));
            if !table.groups.contains_key(advertisement) {
                table.groups.insert(advertisement.clone(), BTreeMap::new());
            }
            if let Some(group) = table.groups.get_mut(advertisement) {
                group.entry(preference).or_default().push(prefix);
            }
        }
        table
    }

    pub fn routes_for(&self, peer: &str) -> impl Iterator<Item = (Path, &[IpNet])> {
        self.groups.iter().filter(move |(bgp, _)| bgp.is_for(peer)).flat_map(|(bgp, group)| {
            group.iter().map(move |(preference, prefixes)| {
                let rank = preference.map_or(0, |pair| pair.1);
                let path = Path {
                    communities: bgp
                        .communities
                        .iter()
                        .filter_map(|text| text.parse().ok())
                        .collect(),
                    local_pref: bgp
                        .local_pref
                        .map_or(DEFAULT_LOCAL_PREF, |pref| pref as u32)
                        .saturating_sub(rank),
                    prepend: bgp.as_path_prepend.map_or(0, |times| times.clamp(0, 32) as u32)
                        + rank.min(2),
                    med: preference.map(|pair| pair.0),
                };
                (path, prefixes.as_slice())
            })
        })
    }

    /// This node's address of a family on the link of a session's own address.
    pub fn address_beside(&self, local: IpAddr, family: Family) -> Option<IpAddr> {
        let link =
            self.links.iter().find(|link| link.addresses.iter().any(|own| own.addr() == local));
        let mut own = [local].into_iter().chain(link.into_iter().flat_map(own_addresses));
        own.find(|ip| Family::of(*ip) == family && !is_link_local(*ip))
    }

    pub fn router_id(&self, local: IpAddr) -> Ipv4Addr {
        match self.address_beside(local, Family::IPv4) {
            Some(IpAddr::V4(ip)) => ip,
            _ => Ipv4Addr::from_bits((names::stable_hash(&local.to_string()) >> 32) as u32 | 1),
        }
    }
}
