//! A standby answers ARP and NDP for a holder that has the address and does not answer itself.
//!
//! The kernel answers neither for an address on `lo` (ARP only with `strictARP`), so clients would
//! not find a holder whose agent is dead or restarting. The standby passes a request on to the
//! holder, with a ping for the address. If only the ping is answered, it gives the holder's MAC.

use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::sender::{Neighbour, Sender};
use crate::model::frame::Body;

/// The holder has this long to answer. An asker repeats its request only after a second.
const HOLDERS_TURN: Duration = Duration::from_millis(40);
const MOST_ASKERS: usize = 16;

/// The requests for one address that wait for the holder's turn to end.
pub struct Cover {
    holder: Neighbour,
    askers: Vec<(Mac, IpAddr)>,
    pub due: Time,
    has_address: bool,
    answers_itself: bool,
}

impl Cover {
    pub fn begin(holder: Neighbour, address: Address, net: &mut Sender) -> Option<Self> {
        let asker = net.env.source(holder.link, address.0);
        net.send_spare(holder, Body::Solicit { target: address.0, asker }).ok()?;
        net.ping(holder, address.0);
        let due = net.env.now + HOLDERS_TURN;
        Some(Self { holder, askers: Vec::new(), due, has_address: false, answers_itself: false })
    }

    pub fn add_asker(&mut self, mac: Mac, ip: IpAddr) {
        if self.askers.len() < MOST_ASKERS && !self.askers.contains(&(mac, ip)) {
            self.askers.push((mac, ip));
        }
    }

    /// Takes a frame about the address.
    pub fn note(&mut self, from: Mac, body: Body) {
        if from == self.holder.mac {
            self.has_address |= matches!(body, Body::EchoReply { .. });
            self.answers_itself |= matches!(body, Body::Answer { .. });
        }
    }

    /// Answers, if that is needed and the address is still with the same `holder`.
    pub fn finish(self, holder: Mac, Address(target): Address, net: &mut Sender) {
        if self.has_address && !self.answers_itself && holder == self.holder.mac {
            for (mac, asker) in self.askers {
                net.send(
                    Neighbour { mac, ..self.holder },
                    Body::AnswerFor { holder, target, asker },
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK, PEER_NODE};

    #[test]
    fn a_standby_answers_only_for_a_holder_that_has_the_address_and_is_mute() {
        let [target, own, asker] =
            ["192.0.2.100", "192.0.2.1", "192.0.2.9"].map(|ip| ip.parse().unwrap());
        let pinged = (PEER_NODE, Body::EchoReply { source: target, target: own });
        let answered = (PEER_NODE, Body::Answer { target, asker: Some(own) });
        for (heard, holder, answers) in [
            (vec![pinged], PEER_NODE, true),
            (vec![], PEER_NODE, false),
            (vec![pinged, answered], PEER_NODE, false),
            (vec![(FOREIGN_HOST, pinged.1)], PEER_NODE, false),
            (vec![pinged], FOREIGN_HOST, false),
        ] {
            let mut bench = Bench::new();
            let asked = Neighbour { link: LINK, mac: PEER_NODE };
            let mut cover = Cover::begin(asked, Address(target), &mut bench.sender()).unwrap();
            bench.take_actions();
            cover.add_asker(FOREIGN_HOST, asker);
            cover.add_asker(FOREIGN_HOST, asker);
            for (from, body) in &heard {
                cover.note(*from, *body);
            }
            cover.finish(holder, Address(target), &mut bench.sender());
            let answer = answers.then_some(Body::AnswerFor { holder: PEER_NODE, target, asker });
            assert_eq!(Vec::from_iter(bench.sent()), Vec::from_iter(answer), "{heard:?}");
        }
    }
}
