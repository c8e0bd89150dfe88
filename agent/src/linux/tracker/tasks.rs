//! The task at each end of a channel.

use std::sync::Arc;

use anyhow::Context;
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

use super::channel::Channel;
use super::identity::Identity;
use crate::connections::tracker::{ChannelEvent, Session};
use crate::model::tracking::Contact;

/// The bytes that may wait for one node. That is enough for as many IPv6 connections as it can
/// take.
const QUEUE: usize = 20 << 20;

/// The channel to a node that gets this node's connections. Dropping it ends the channel.
pub struct Outgoing {
    _task: JoinSet<()>,
    queue: mpsc::UnboundedSender<(Vec<u8>, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    pub events: mpsc::Receiver<ChannelEvent>,
}

impl Outgoing {
    pub fn open(contact: Contact, identity: &Identity) -> Self {
        let (queue, mut queued) = mpsc::unbounded_channel();
        let (tell, events) = mpsc::channel(4);
        let config = identity.client(contact.key);
        let mut task = JoinSet::new();
        task.spawn(async move {
            let carry = async {
                let mut channel = Channel::connect(contact.at, config?).await?;
                tell.send(ChannelEvent::Connected).await?;
                loop {
                    tokio::select! {
                        Some((frame, _room)) = queued.recv() => channel.send(frame).await?,
                        frame = channel.receive() => tell.send(ChannelEvent::Received(frame?)).await?,
                    }
                }
            };
            let Err(error): anyhow::Result<std::convert::Infallible> = carry.await;
            let _ = tell.send(ChannelEvent::Failed(format!("{error:#}"))).await;
        });
        Self { _task: task, queue, room: Arc::new(Semaphore::new(QUEUE)), events }
    }

    /// Returns whether the queue had room. If the task has ended, its last event says why.
    pub fn send(&self, frame: Vec<u8>) -> bool {
        let Ok(room) = self.room.clone().try_acquire_many_owned(frame.len() as u32) else {
            return false;
        };
        let _ = self.queue.send((frame, room));
        true
    }
}

/// A frame from the node with this key. Its channel reads no more until it has the session back,
/// and closes if the delivery is dropped.
pub struct Delivery {
    pub key: String,
    pub session: Session,
    pub frame: Vec<u8>,
    pub done: oneshot::Sender<(Session, Option<Vec<u8>>)>,
}

/// Serves one incoming channel. `handshake` is dropped once the other side has proved its key.
pub async fn serve(
    stream: TcpStream,
    config: ServerConfig,
    handshake: Arc<()>,
    deliveries: mpsc::Sender<Delivery>,
) -> anyhow::Result<()> {
    let (mut channel, key) = Channel::accept(stream, config.into()).await?;
    drop(handshake);
    let mut session = Session::default();
    loop {
        let frame = channel.receive().await?;
        let (done, outcome) = oneshot::channel();
        deliveries
            .send(Delivery { key: key.clone(), session, frame, done })
            .await
            .ok()
            .context("the tracker has ended")?;
        let answer;
        (session, answer) = outcome.await?;
        if let Some(answer) = answer {
            channel.send(answer).await?;
        }
    }
}
