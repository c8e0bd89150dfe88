//! Forgetting the connections to a backend, so that their clients are reset instead of waiting.

use std::io;
use std::net::SocketAddr;

use holdfast_crds::{Address, Family};

use super::netlink::{Attributes, Message, Netfilter, find};
use super::nft::protocol_family;

// From `linux/netfilter/nfnetlink_conntrack.h`.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;

/// It reads the whole table, so it belongs on a thread of its own.
pub fn forget(front: SocketAddr, backend: SocketAddr) -> io::Result<()> {
    let family = Family::of(front.ip());
    let (source, destination) = if family == Family::IPv4 { ((1, 2), (2, 3)) } else { ((3, 2), (4, 3)) };
    let has = |entry: &[u8], tuple: u16, (ip, port): (u16, u16), end: SocketAddr| {
        find(entry, &[tuple, 1, ip]) == Some(&Address(end.ip()).octets())
            && find(entry, &[tuple, 2, port]) == Some(&end.port().to_be_bytes())
    };
    let message = |kind, flags, attributes| Message { kind, flags, family: protocol_family(family), attributes };
    let (mut netfilter, mut doomed) = (Netfilter::open()?, Vec::new());
    netfilter.ask(&message(GET, libc::NLM_F_DUMP, Attributes::default()), |entry| {
        if has(entry, ORIGINAL, destination, front) && has(entry, REPLY, source, backend) {
            doomed.extend(find(entry, &[ORIGINAL]).map(<[u8]>::to_vec));
        }
    })?;
    for tuple in doomed {
        match netfilter.ask(&message(DELETE, 0, Attributes::default().nest_bytes(ORIGINAL, &tuple)), |_| {}) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
