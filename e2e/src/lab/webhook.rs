//! An admission webhook that makes the real API server throttle, refuse or delay Holdfast's writes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use holdfast_crds::names::NAMESPACE;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::lab::net::{MANAGEMENT, SWITCH};
use crate::lab::sandbox::WORK;
use crate::lab::{Lab, wait};

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// The webhook answers 429, with this many seconds in `Retry-After`.
    Throttle(u32),
    Refuse,
    /// The webhook never answers, and the API server goes on without it after this many seconds.
    Hang(u32),
}

/// A webhook is in force until it is dropped.
pub struct Webhook<'a>(&'a Lab);

impl Lab {
    /// The verdict falls on every write to `resource` by these programs. The lab must have a single
    /// API server.
    pub fn admit(&self, programs: &[&str], resource: &str, verdict: Verdict) -> Webhook<'_> {
        let listener = TcpListener::bind((MANAGEMENT.ips(SWITCH)[0], 0)).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        thread::spawn(move || serve(&listener, verdict));
        let users: Vec<_> = programs
            .iter()
            .map(|program| format!("system:serviceaccount:{NAMESPACE}:holdfast-{program}"))
            .collect();
        let ca = k8s_openapi::ByteString(std::fs::read(format!("{WORK}/ca.crt")).unwrap());
        let webhook = json!({
            "name": "lab.example.org",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": if let Verdict::Hang(seconds) = verdict { seconds } else { 10 },
            "clientConfig": {"url": url, "caBundle": ca},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": [resource]}],
            "matchConditions": [{"name": "holdfast", "expression": format!("request.userInfo.username in {users:?}")}],
        });
        let kind = "ValidatingWebhookConfiguration";
        let configuration = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "lab"}, "webhooks": [webhook]});
        self.api.apply(&configuration.to_string());
        // The API server takes the webhook up through a watch of its own, and nothing shows when.
        thread::sleep(wait::seconds(1));
        Webhook(self)
    }
}

impl Drop for Webhook<'_> {
    fn drop(&mut self) {
        self.0.api.try_kubectl("delete validatingwebhookconfiguration lab", "");
    }
}

fn serve(listener: &TcpListener, verdict: Verdict) {
    let certificate = CertificateDer::from_pem_file(format!("{WORK}/server.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(format!("{WORK}/server.key")).unwrap();
    let builder = ServerConfig::builder_with_provider(super::pki::provider());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(builder.with_single_cert(vec![certificate], key).unwrap());
    for stream in listener.incoming().flatten() {
        let connection = ServerConnection::new(config.clone()).unwrap();
        // The thread ends with an error when the API server closes the connection.
        thread::spawn(move || {
            answer(BufReader::new(StreamOwned::new(connection, stream)), verdict)
        });
    }
}

fn answer(
    mut stream: BufReader<StreamOwned<ServerConnection, TcpStream>>,
    verdict: Verdict,
) -> io::Result<()> {
    loop {
        let mut length = 0;
        for line in stream.by_ref().lines() {
            match line?.split_once(": ") {
                Some(("Content-Length", value)) => {
                    length = value.parse().map_err(io::Error::other)?
                }
                None if length > 0 => break,
                _ => {}
            }
        }
        let mut body = vec![0; length];
        stream.read_exact(&mut body)?;
        let mut review: Value = serde_json::from_slice(&body)?;
        let status = match verdict {
            Verdict::Throttle(seconds) => {
                json!({"code": 429, "message": "busy", "details": {"retryAfterSeconds": seconds}})
            }
            Verdict::Refuse => json!({"code": 403, "message": "not today"}),
            Verdict::Hang(_) => continue,
        };
        review["response"] =
            json!({"uid": review["request"].take()["uid"], "allowed": false, "status": status});
        let body = review.to_string();
        write!(
            stream.get_mut(),
            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        stream.get_mut().flush()?;
    }
}
