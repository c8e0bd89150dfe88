//! The standby's side of replication: it takes copies from the nodes of the plan, and puts them into the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use holdfast_crds::Address;
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::channel::{self, Accepted, Channel, Message};
use crate::connections::replicas::{Insertion, Replicas};
use crate::linux::conntrack::{Replacing, Table};
use crate::linux::kernel::local_networks::LocalNetworks;
use crate::model::flow::Flow;
use crate::model::tracking::ConnectionRole;

/// What one channel has begun to send.
#[derive(Default)]
pub struct Session {
    /// The key of the other side.
    pub key: String,
    /// The addresses of the full copy that is under way, as far as they were accepted.
    addresses: BTreeSet<Address>,
    is_transfer: bool,
}

/// A message, with the state of its channel. The channel reads no more until it has that back.
pub struct Delivery {
    pub session: Session,
    pub message: Message,
    pub done: oneshot::Sender<(Session, Option<Accepted>)>,
}

/// Serves one channel. `handshake` limits how many strangers can be connected at a time.
pub async fn serve(
    stream: TcpStream,
    config: Arc<ServerConfig>,
    handshake: OwnedSemaphorePermit,
    deliveries: mpsc::Sender<Delivery>,
) -> anyhow::Result<()> {
    let (mut channel, key) = Channel::accept(stream, config).await?;
    drop(handshake);
    let mut session = Session { key, ..Session::default() };
    loop {
        let (message, (done, outcome)) = (channel.receive().await?, oneshot::channel());
        deliveries
            .send(Delivery { session, message, done })
            .await
            .map_err(|_| io::Error::other("the tracker has ended"))?;
        let answer;
        (session, answer) = outcome.await?;
        if let Some(accepted) = answer {
            channel.send(channel::encode(&accepted)?).await?;
        }
    }
}

pub struct Receiving {
    pub replicas: Replicas,
    pub table: Table,
    /// Copies have been refused since this was last cleared.
    pub is_full: bool,
}

/// A full copy that has ended.
pub struct Received {
    pub addresses: Vec<Address>,
    pub is_transfer: bool,
}

impl Receiving {
    pub fn handle(
        &mut self,
        sender: &str,
        session: &mut Session,
        message: Message,
        roles: &BTreeMap<Address, ConnectionRole>,
        nearby: &LocalNetworks,
    ) -> io::Result<Option<Received>> {
        let takes = |address: &Address, is_transfer| {
            roles.get(address).is_some_and(|role| role.takes_from(sender, is_transfer))
        };
        match message {
            Message::Begin { addresses, is_transfer } => {
                session.addresses = addresses.into_iter().filter(|address| takes(address, is_transfer)).collect();
                session.is_transfer = is_transfer;
                for address in session.addresses.iter().filter(|_| !is_transfer) {
                    self.replicas.doubt(*address);
                }
            }
            Message::Open(mut flows) => {
                let is_handed_over = |address| session.is_transfer && session.addresses.contains(&address);
                flows.retain(|flow| flow.is_of_one_family() && takes(&flow.address(), is_handed_over(flow.address())));
                let (held, others): (Vec<_>, _) = flows.into_iter().partition(|flow| roles[&flow.address()].holding);
                self.adopt(held, nearby)?;
                self.copy(others, nearby)?;
            }
            Message::Closed(mut flows) => {
                flows.retain(|flow| takes(&flow.address(), false) && self.replicas.remove(flow));
                self.table.forget(&flows)?;
            }
            Message::End => {
                let is_transfer = std::mem::take(&mut session.is_transfer);
                let addresses: Vec<_> = std::mem::take(&mut session.addresses)
                    .into_iter()
                    .filter(|address| takes(address, is_transfer))
                    .collect();
                for address in addresses.iter().filter(|_| !is_transfer) {
                    self.table.forget(&self.replicas.drop_doubted(*address))?;
                }
                return Ok(Some(Received { addresses, is_transfer }));
            }
        }
        Ok(None)
    }

    fn copy(&mut self, flows: Vec<Flow>, nearby: &LocalNetworks) -> io::Result<()> {
        let mut new = Vec::new();
        for flow in flows {
            match self.replicas.insert(flow) {
                Insertion::New if !nearby.contains(flow.backend.ip) && !nearby.contains(flow.client.ip) => {
                    new.push(flow)
                }
                Insertion::New | Insertion::Known => {}
                Insertion::Full => self.is_full = true,
            }
        }
        for replacing in [Replacing::Nothing, Replacing::OldEntry] {
            let mut results = self.table.install(&new, replacing)?.into_iter();
            for flow in new.extract_if(.., |_| results.next() == Some(true)) {
                self.replicas.installed(&flow);
            }
        }
        Ok(())
    }

    /// This node has got the address, so the copies of its own pods' connections can go into the kernel too.
    pub fn take_over(&mut self, address: Address, nearby: &LocalNetworks) -> io::Result<()> {
        let deferred = self.replicas.take(address, false);
        self.adopt(deferred, nearby)
    }

    /// Puts connections into the kernel of the node that has their address.
    fn adopt(&mut self, flows: Vec<Flow>, nearby: &LocalNetworks) -> io::Result<()> {
        let (relayed, others): (Vec<_>, _) = flows.into_iter().partition(|flow| nearby.contains(flow.client.ip));
        self.table.install(&others, Replacing::Transit)?;
        // This node has sent one of its pods' egress connections to the last holder. Its two translations become one.
        for flow in relayed {
            if let Some(ours) = self.table.find(flow.front, flow.client)? {
                self.table.install(&[Flow { client: ours.client, ..flow }], Replacing::OldEntry)?;
            }
        }
        Ok(())
    }

    /// This node no longer stands by for the address.
    pub fn abandon(&mut self, address: Address) -> io::Result<()> {
        self.table.forget(&self.replicas.take(address, true))
    }
}
