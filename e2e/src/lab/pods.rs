//! Servers that stand for pods. Each answers with its node's name and the address that it sees the client at.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use crate::lab::net;

pub const PORT: u16 = 8080;
/// Every node has a pod at these addresses, so the answer names the node at which a request arrived.
pub const EVERYWHERE: [&str; 2] = ["10.244.0.2", "fd00:244::2"];

/// The addresses that only this node's pod has.
pub fn own(node: &str) -> [String; 2] {
    let number = net::number(node);
    [format!("10.244.{number}.2"), format!("fd00:244:{number}::2")]
}

pub fn host(node: &str) -> String {
    format!("pod-{node}")
}

pub fn create(node: &str) {
    let (pod, number) = (host(node), net::number(node));
    let (gateway4, gateway6) = (format!("10.244.{number}.1"), format!("fd00:244:{number}::1"));
    let ([own4, own6], [shared4, shared6]) = (own(node), EVERYWHERE);
    net::add_host(&pod);
    net::ip(node, &format!("link add pod0 type veth peer name eth0 netns {pod}\nlink set pod0 up"));
    net::ip(&pod, &format!("link set eth0 up\naddr add {own4}/24 dev eth0\naddr add {own6}/64 dev eth0 nodad"));
    // Without `nodad` nothing can bind to an IPv6 address until a kernel worker has seen it, even where DAD is off.
    net::ip(&pod, &format!("addr add {shared4} dev lo\naddr add {shared6} dev lo nodad"));
    net::ip(&pod, &format!("route add default via {gateway4}\nroute add ::/0 via {gateway6}"));
    net::ip(node, &format!("addr add {gateway4}/24 dev pod0\naddr add {gateway6}/64 dev pod0 nodad"));
    net::ip(node, &format!("route add {shared4} via {own4}\nroute add {shared6} via {own6}"));
    for ip in [&own4, &own6, shared4, shared6] {
        serve(&pod, node, SocketAddr::new(ip.parse().unwrap(), PORT));
    }
}

/// Answers on TCP and UDP for as long as the lab lasts.
pub fn serve(host: &str, name: &str, at: SocketAddr) {
    net::on(host, || serve_here(name, at));
}

/// The same, in the network namespace of the calling thread.
pub fn serve_here(name: &str, at: SocketAddr) {
    let (tcp, udp) = (TcpListener::bind(at).unwrap(), UdpSocket::bind(at).unwrap());
    let name = name.to_owned();
    let answer = move |peer: IpAddr| format!("{name} {}\n", peer.to_canonical());
    let answer_datagram = answer.clone();
    std::thread::spawn(move || {
        let mut request = [0; 64];
        while let Ok((length, peer)) = udp.recv_from(&mut request) {
            let _ = udp.send_to(&[&request[..length], b" ", answer_datagram(peer.ip()).as_bytes()].concat(), peer);
        }
    });
    std::thread::spawn(move || {
        while let Ok((mut stream, peer)) = tcp.accept() {
            let line = answer(peer.ip());
            std::thread::spawn(move || {
                while matches!(stream.read(&mut [0]), Ok(1)) && stream.write_all(line.as_bytes()).is_ok() {}
            });
        }
    });
}

/// The same for TCP, with no thread for each connection.
pub fn serve_many(name: &str, at: SocketAddr) -> ! {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let listener = tokio::net::TcpListener::bind(at).await.unwrap();
        loop {
            let (mut stream, peer) = listener.accept().await.unwrap();
            let line = format!("{name} {}\n", peer.ip());
            tokio::spawn(async move {
                while stream.read_u8().await.is_ok() && stream.write_all(line.as_bytes()).await.is_ok() {}
            });
        }
    })
}
