//! The standby's side of replication: it takes copies from the nodes of the plan, and has them put
//! into the kernel.

use std::collections::BTreeSet;

use holdfast_crds::Address;

use super::io::{Command, Commands, Roles};
use super::message::Message;
use super::replicas::{Insertion, Replicas};
use crate::model::flow::{Flow, LocalNetworks, Replacing};

/// What the other side of one incoming channel has begun to send.
#[derive(Default)]
pub struct Session {
    /// The addresses of the full copy that is under way, as far as they were accepted.
    pub(super) addresses: BTreeSet<Address>,
    pub(super) is_transfer: bool,
}

#[derive(Default)]
pub struct Receiver {
    pub replicas: Replicas,
    /// Copies have been refused since this was last cleared.
    pub is_full: bool,
}

impl Receiver {
    /// Returns the session that has ended, if the message ends a full copy.
    pub fn handle(
        &mut self,
        sender: &str,
        session: &mut Session,
        message: Message,
        roles: &Roles,
        local: &LocalNetworks,
        out: &mut Commands,
    ) -> Option<Session> {
        let takes = |address: &Address, is_transfer| {
            roles.get(address).is_some_and(|role| role.takes_from(sender, is_transfer))
        };
        match message {
            Message::Begin { addresses, is_transfer } => {
                let addresses =
                    addresses.into_iter().filter(|address| takes(address, is_transfer)).collect();
                *session = Session { addresses, is_transfer };
                if !is_transfer {
                    for address in &session.addresses {
                        self.replicas.doubt(*address);
                    }
                }
            }
            Message::Open(mut flows) => {
                let is_transferred =
                    |address| session.is_transfer && session.addresses.contains(&address);
                flows.retain(|flow| {
                    flow.is_of_one_family()
                        && takes(&flow.address(), is_transferred(flow.address()))
                });
                let (held, others) =
                    flows.into_iter().partition(|flow| roles[&flow.address()].holding);
                adopt(held, local, out);
                self.copy(others, local, out);
            }
            Message::Closed(mut flows) => {
                flows.retain(|flow| takes(&flow.address(), false) && self.replicas.remove(flow));
                out.push_back(Command::Forget(flows));
            }
            Message::End => {
                let mut ended = std::mem::take(session);
                ended.addresses.retain(|address| takes(address, ended.is_transfer));
                if !ended.is_transfer {
                    out.extend(
                        ended
                            .addresses
                            .iter()
                            .map(|address| Command::Forget(self.replicas.drop_doubted(*address))),
                    );
                }
                return Some(ended);
            }
        }
        None
    }

    fn copy(&mut self, flows: Vec<Flow>, local: &LocalNetworks, out: &mut Commands) {
        let mut new = Vec::new();
        for flow in flows {
            match self.replicas.insert(flow) {
                Insertion::New if !flow.has_local_end(local) => new.push(flow),
                Insertion::New | Insertion::Known => {}
                Insertion::Full => self.is_full = true,
            }
        }
        out.push_back(Command::Install(new, Replacing::Nothing));
    }

    /// A copy that the kernel has refused meets an entry from when this node last had the address,
    /// and replaces that.
    pub fn installed(
        &mut self,
        replacing: Replacing,
        taken: &[Flow],
        refused: Vec<Flow>,
        out: &mut Commands,
    ) {
        for flow in taken {
            self.replicas.installed(flow);
        }
        if replacing == Replacing::Nothing && !refused.is_empty() {
            out.push_front(Command::Install(refused, Replacing::OldEntry));
        }
    }

    /// This node has got the address, so the copies of its own pods' connections can go into the
    /// kernel too.
    pub fn take_over(&mut self, address: Address, local: &LocalNetworks, out: &mut Commands) {
        let (installed, waiting) = self.replicas.take(address);
        adopt(waiting, local, out);
        // No packet has refreshed these, so the kernel may have let them expire. Or someone has flushed its table.
        out.push_back(Command::Install(installed, Replacing::LostCopy));
    }

    /// This node no longer stands by for the address.
    pub fn abandon(&mut self, address: Address, out: &mut Commands) {
        out.push_back(Command::Forget(self.replicas.take(address).0));
    }
}

/// Puts connections into the kernel of the node that has their address.
fn adopt(flows: Vec<Flow>, local: &LocalNetworks, out: &mut Commands) {
    let (relayed, others): (Vec<_>, _) =
        flows.into_iter().partition(|flow| local.contains(flow.client.ip));
    out.push_back(Command::Install(others, Replacing::Transit));
    out.extend(relayed.into_iter().map(Command::Find));
}
