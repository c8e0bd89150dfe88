//! One HTTP request from a host of the lab. Scenarios ask many times a second, which would cost too
//! much with `curl`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::net;
use super::wait::seconds;

/// The body of the answer, if its status is 200.
pub fn get(from: &str, server: SocketAddr, path: &str) -> Option<String> {
    exchange(from, server, &format!("GET {path} HTTP/1.0\r\n\r\n")).ok()
}

pub fn post(from: &str, server: SocketAddr, path: &str, body: &str) -> io::Result<String> {
    exchange(
        from,
        server,
        &format!("POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()),
    )
}

/// A port of the host's own loopback address.
pub fn local(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}

/// With HTTP 1.0 the body is not chunked, and ends with the connection.
fn exchange(from: &str, server: SocketAddr, request: &str) -> io::Result<String> {
    let mut stream = net::on(from, || TcpStream::connect_timeout(&server, seconds(5)))?;
    stream.set_read_timeout(Some(seconds(30)))?;
    stream.write_all(request.as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.into()),
        _ => Err(io::Error::other(answer)),
    }
}
