//! Single connections to an API server, which are never replaced by another.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::api_server::ADMIN_TOKEN;
use super::sandbox::WORK;
use super::wait::seconds;
use super::{net, pki};

pub struct ApiConnection {
    stream: StreamOwned<ClientConnection, TcpStream>,
    /// The client's port.
    pub port: u16,
}

fn connect(
    from: &str,
    to: SocketAddr,
    patience: Duration,
) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(format!("{WORK}/ca.crt")).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(pki::provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let tls = ClientConnection::new(config.into(), holdfast_cluster::API_NAME.try_into().unwrap())
        .unwrap();
    let tcp = net::on(from, || TcpStream::connect_timeout(&to, patience))?;
    tcp.set_read_timeout(Some(patience))?;
    Ok(StreamOwned::new(tls, tcp))
}

pub fn is_ready(from: &str, server: SocketAddr) -> bool {
    answers(from, server, "/readyz")
}

/// Whether a request for the path succeeds on a new connection, within two seconds.
pub fn answers(from: &str, server: SocketAddr, path: &str) -> bool {
    let patience = seconds(2);
    let start = std::time::Instant::now();
    let ask = || {
        let mut stream = connect(from, server, patience)?;
        stream.write_all(
            format!("GET {path} HTTP/1.0\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n\r\n")
                .as_bytes(),
        )?;
        let mut status = [0; 12];
        stream.read_exact(&mut status).map(|()| status)
    };
    ask().is_ok_and(|status| status.ends_with(b" 200")) && start.elapsed() < patience
}

impl ApiConnection {
    pub fn open(from: &str, to: SocketAddr) -> Self {
        let stream = connect(from, to, seconds(5)).unwrap();
        stream.sock.set_read_timeout(Some(seconds(20))).unwrap();
        let mut connection = Self { port: stream.sock.local_addr().unwrap().port(), stream };
        connection.ask().unwrap();
        connection
    }

    /// Whether the kernel has ended the connection. This sends nothing, like an idle watch.
    pub fn has_ended(&self) -> bool {
        self.stream.sock.peer_addr().is_err()
    }

    pub fn ask(&mut self) -> io::Result<()> {
        self.stream.write_all(b"GET /livez?exclude=etcd HTTP/1.1\r\nHost: lab\r\n\r\n")?;
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\nok") {
            let mut byte = [0];
            self.stream.read_exact(&mut byte)?;
            answer.push(byte[0]);
        }
        Ok(())
    }
}
