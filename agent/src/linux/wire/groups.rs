//! Solicited-node groups. The kernel joins them only for addresses on the link, and switches prune
//! the rest.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv6Addr;

use socket2::{Domain, Socket, Type};

use super::codec::solicited_node;
use crate::model::maps::SetOrRemove;
use crate::model::network::LinkId;

/// A socket's memberships must fit `net.core.optmem_max`, which was 20 KiB until Linux 6.9.
const PER_SOCKET: usize = 200;

#[derive(Default)]
pub struct Groups {
    sockets: Vec<(Socket, usize)>,
    /// Each group's socket, and the addresses that need the group.
    joined: BTreeMap<(LinkId, Ipv6Addr), (usize, Vec<Ipv6Addr>)>,
}

/// The groups of the addresses that this node may have to answer for as a standby.
#[derive(Default)]
pub struct StandbyGroups {
    groups: Groups,
    links: BTreeMap<Ipv6Addr, LinkId>,
}

impl StandbyGroups {
    pub fn set(&mut self, address: Ipv6Addr, link: Option<LinkId>) -> io::Result<()> {
        if let Some(old) = self.links.set(address, link).filter(|old| Some(*old) != link) {
            self.groups.leave(old, address);
        }
        link.map_or(Ok(()), |link| self.groups.join(link, address))
    }
}

impl Groups {
    pub fn join(&mut self, link: LinkId, address: Ipv6Addr) -> io::Result<()> {
        let group = solicited_node(address);
        if let Some((_, addresses)) = self.joined.get_mut(&(link, group)) {
            addresses.extend(Some(address).filter(|address| !addresses.contains(address)));
            return Ok(());
        }
        let place = self
            .sockets
            .iter()
            .position(|(_, count)| *count < PER_SOCKET)
            .unwrap_or(self.sockets.len());
        if place == self.sockets.len() {
            self.sockets.push((Socket::new(Domain::IPV6, Type::DGRAM, None)?, 0));
        }
        self.sockets[place].0.join_multicast_v6(&group, link)?;
        self.sockets[place].1 += 1;
        self.joined.insert((link, group), (place, vec![address]));
        Ok(())
    }

    pub fn leave(&mut self, link: LinkId, address: Ipv6Addr) {
        let group = solicited_node(address);
        let Some((place, addresses)) = self.joined.get_mut(&(link, group)) else { return };
        addresses.retain(|other| *other != address);
        if addresses.is_empty() {
            let (socket, count) = &mut self.sockets[*place];
            // Leaving fails only if the link is gone, and the membership with it.
            let _ = socket.leave_multicast_v6(&group, link);
            *count -= 1;
            self.joined.remove(&(link, group));
        }
    }
}
