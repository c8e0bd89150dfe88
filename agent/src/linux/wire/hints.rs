//! Hints, which travel as the data of a ping.

use std::io;
use std::net::IpAddr;
use std::task::Poll;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Family};

use super::icmp::Icmp;
use super::port::Port;
use super::{build, ping, socket};
use crate::model::hint::Hint;

const ID: [u8; 2] = *b"HH";
const ECHO_HEADER: usize = 8;
const MOVED: u8 = 1;
const SILENT: u8 = 2;

pub fn encode(family: Family, hint: Hint) -> Vec<u8> {
    let (kind, address) = match hint {
        Hint::Moved(address) => (MOVED, address),
        Hint::Silent(ip) => (SILENT, Address(ip)),
    };
    build::echo(Icmp::of(family).echo_request, ID, &[vec![kind], address.octets()].concat())
}

/// `packet` is what a raw socket of the family delivers.
pub fn decode(family: Family, packet: &[u8]) -> Option<Hint> {
    let (&kind, octets) = ping::message(family, packet).get(ECHO_HEADER..)?.split_first()?;
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()?;
    match kind {
        MOVED => Some(Hint::Moved(Address(ip))),
        SILENT => Some(Hint::Silent(ip)),
        _ => None,
    }
}

/// A socket for each family, while hints are heeded.
#[derive(Default)]
pub struct Hints(Vec<(Family, Port)>);

impl Hints {
    /// A family that the kernel lacks is left out.
    pub fn listen(&mut self, is_needed: bool) -> io::Result<()> {
        if !is_needed {
            self.0.clear();
        } else if self.0.is_empty() {
            let [v4, v6] = Family::ALL.map(|family| socket::open_echo_requests(family, ID));
            self.0.push((Family::IPv4, Port::new(v4?)));
            self.0.extend(v6.map(|socket| (Family::IPv6, Port::new(socket))));
        }
        Ok(())
    }

    /// Completes when there may be hints to receive.
    pub async fn readable(&self) {
        std::future::poll_fn(|cx| {
            match self.0.iter().filter(|(_, port)| port.is_readable(cx)).count() {
                0 => Poll::Pending,
                _ => Poll::Ready(()),
            }
        })
        .await;
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.0.iter().filter_map(|(_, port)| port.poll_timeout()).min()
    }

    pub fn receive(&mut self, now: Time, mut handle: impl FnMut(Hint)) {
        for (family, port) in &mut self.0 {
            port.receive(now, |packet| decode(*family, packet).into_iter().for_each(&mut handle));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_names_an_address_of_either_family_and_a_cut_one_is_ignored() {
        for address in ["192.0.2.40", "2001:db8::40"] {
            let hint = Hint::Moved(address.parse().unwrap());
            let message = encode(Family::IPv6, hint);
            assert_eq!(decode(Family::IPv6, &message), Some(hint));
            assert_eq!(decode(Family::IPv6, &message[..message.len() - 1]), None);
        }
    }
}
