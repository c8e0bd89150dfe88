//! Servers that stand for pods. Each answers with its node's name and the address that it sees the
//! client at.

use std::net::{SocketAddr, TcpListener, UdpSocket};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::lab::net;

pub const PORT: u16 = 8080;

/// The addresses of the node's pod for Services, which is its first.
pub fn own(node: &str) -> [String; 2] {
    super::cni::addresses_on(node, 2)
}

pub fn host(node: &str) -> String {
    format!("pod-{node}")
}

/// Answers on TCP and UDP for as long as the lab lasts.
pub fn serve(host: &str, name: &str, at: SocketAddr) {
    net::on(host, || serve_here(name, at));
}

/// Answers as [`serve`] does, in the network namespace of the calling thread.
pub fn serve_here(name: &str, at: SocketAddr) {
    let tcp = TcpListener::bind(at).unwrap();
    let udp = UdpSocket::bind(at).unwrap();
    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    let name = name.to_owned();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        runtime.block_on(futures::future::join(
            answer_connections(tcp, &name),
            answer_datagrams(udp, &name),
        ));
    });
}

fn answer(name: &str, peer: SocketAddr) -> String {
    format!("{name} {}\n", peer.ip().to_canonical())
}

/// Answers each byte with a line.
async fn answer_connections(listener: TcpListener, name: &str) {
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    while let Ok((mut stream, peer)) = listener.accept().await {
        let line = answer(name, peer);
        tokio::spawn(async move {
            let mut requests = [0; 256];
            while let Ok(count @ 1..) = stream.read(&mut requests).await
                && stream.write_all(line.repeat(count).as_bytes()).await.is_ok()
            {}
        });
    }
}

/// Repeats each request before its answer.
async fn answer_datagrams(socket: UdpSocket, name: &str) {
    let socket = tokio::net::UdpSocket::from_std(socket).unwrap();
    let mut request = vec![0; 1 << 16];
    while let Ok((length, peer)) = socket.recv_from(&mut request).await {
        let _ = socket
            .send_to(&[&request[..length], b" ", answer(name, peer).as_bytes()].concat(), peer)
            .await;
    }
}
