//! One connection to an API server, which is never replaced by another.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::sandbox::WORK;
use super::wait::seconds;
use super::{net, pki};

pub struct ApiConnection {
    stream: StreamOwned<ClientConnection, TcpStream>,
    /// The client's port.
    pub port: u16,
}

impl ApiConnection {
    pub fn open(from: &str, to: SocketAddr) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(format!("{WORK}/ca.crt")).unwrap()).unwrap();
        let config =
            ClientConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let tls = ClientConnection::new(config.into(), "kubernetes.default.svc".try_into().unwrap()).unwrap();
        let tcp = net::on(from, || TcpStream::connect_timeout(&to, seconds(5))).unwrap();
        tcp.set_read_timeout(Some(seconds(20))).unwrap();
        let mut connection = Self { port: tcp.local_addr().unwrap().port(), stream: StreamOwned::new(tls, tcp) };
        connection.ask().unwrap();
        connection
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
