//! The channel between two agents: frames, over TLS. docs/dev/internals.md has the protocol.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{SinkExt, StreamExt};
use rustls::{ClientConfig, ServerConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::identity;
use crate::connections::tracker::message::{Accepted, encode};

const LONGEST_FRAME: usize = 256 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

pub fn listen(port: u16) -> io::Result<TcpListener> {
    let listen = |socket: TcpSocket, at| {
        socket.set_reuseaddr(true)?;
        socket.bind(at)?;
        socket.listen(64)
    };
    match TcpSocket::new_v6() {
        Ok(socket) => {
            SockRef::from(&socket).set_only_v6(false)?;
            listen(socket, (Ipv6Addr::UNSPECIFIED, port).into())
        }
        Err(_) => listen(TcpSocket::new_v4()?, (Ipv4Addr::UNSPECIFIED, port).into()),
    }
}

pub struct Channel(Framed<TlsStream<TcpStream>, LengthDelimitedCodec>);

/// A dead node is noticed within seconds, even while nothing is sent.
fn tune(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(
        &TcpKeepalive::new()
            .with_time(Duration::from_secs(2))
            .with_interval(Duration::from_secs(1)),
    )?;
    socket.set_tcp_user_timeout(Some(PATIENCE))?;
    stream.set_nodelay(true)
}

impl Channel {
    fn new(stream: TlsStream<TcpStream>) -> Self {
        Self(LengthDelimitedCodec::builder().max_frame_length(LONGEST_FRAME).new_framed(stream))
    }

    pub async fn connect(to: SocketAddr, config: ClientConfig) -> anyhow::Result<Self> {
        let connect = async {
            let stream = TcpStream::connect(to).await?;
            tune(&stream)?;
            let mut channel = Self::new(
                TlsConnector::from(Arc::new(config)).connect(to.ip().into(), stream).await?.into(),
            );
            // In TLS 1.3 a client does not learn from the handshake that its key was refused.
            channel.receive().await?;
            Ok(channel)
        };
        tokio::time::timeout(PATIENCE, connect).await.context("no answer")?
    }

    /// Returns the other side's key too.
    pub async fn accept(
        stream: TcpStream,
        config: Arc<ServerConfig>,
    ) -> anyhow::Result<(Self, String)> {
        tune(&stream)?;
        let stream =
            tokio::time::timeout(PATIENCE, TlsAcceptor::from(config).accept(stream)).await??;
        let key = identity::spell(
            stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("no key")?,
        );
        let mut channel = Self::new(stream.into());
        channel.send(encode(&Accepted::default())).await?;
        Ok((channel, key))
    }

    pub async fn send(&mut self, frame: Vec<u8>) -> anyhow::Result<()> {
        Ok(self.0.send(tokio_util::bytes::Bytes::from(frame)).await?)
    }

    /// This may be cancelled.
    pub async fn receive(&mut self) -> anyhow::Result<Vec<u8>> {
        Ok(self.0.next().await.context("the other agent has closed the channel")??.into())
    }
}
