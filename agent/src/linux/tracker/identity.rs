//! This node's key, and TLS that trusts exactly the keys in other nodes' VipNodes (RFC 7250).

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::signature::Ed25519KeyPair;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::sign;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use crate::linux::state;

const FILE: &str = "replication.key";
/// A change to the messages needs a new name here.
const PROTOCOL: &[u8] = b"holdfast-flows/1";

pub struct Identity(Arc<CertifiedKey>);

#[expect(
    deprecated,
    reason = "ring has no post-quantum algorithms, but it is what the API client uses already"
)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// A public key as a VipNode has it.
pub fn spell(key: &CertificateDer) -> String {
    BASE64_STANDARD.encode(key)
}

impl Identity {
    /// The key outlives the process, so that other nodes still know it after a restart with no API.
    pub fn load_or_create(dir: &Path) -> anyhow::Result<Self> {
        let path = dir.join(FILE);
        let load = || {
            let secret = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => create(&path)?,
                secret => secret?,
            };
            let key = sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(secret))
                .context("it is damaged: delete it")?;
            let public = key.public_key().context("it has no public key")?.to_vec();
            anyhow::Ok(Self(Arc::new(CertifiedKey::new(vec![public.into()], key))))
        };
        load().with_context(|| format!("cannot use the key {}", path.display()))
    }

    pub fn public_key(&self) -> String {
        spell(&self.0.cert[0])
    }

    pub fn client(&self, trusted: String) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Trusted(vec![trusted])))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.0.clone(),
            )));
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(config)
    }

    pub fn server(&self, trusted: Vec<String>) -> Result<ServerConfig, Error> {
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(Trusted(trusted)))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.0.clone())));
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

fn create(path: &Path) -> anyhow::Result<Vec<u8>> {
    let secret = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new())
        .map_err(|_| anyhow!("the kernel gives no random numbers"))?;
    state::replace_private_file(path, secret.as_ref())?;
    Ok(secret.as_ref().into())
}

#[derive(Debug)]
struct Trusted(Vec<String>);

impl Trusted {
    fn check(&self, key: &CertificateDer) -> Result<(), Error> {
        if self.0.contains(&spell(key)) {
            Ok(())
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }
}

/// The methods that the verifiers of both sides have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Trusted {
    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Trusted {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    #[test]
    fn both_sides_must_have_the_key_that_the_other_expects() {
        let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let [holder, standby, stranger] =
            dirs.each_ref().map(|dir| Identity::load_or_create(dir.path()).unwrap());
        assert_eq!(
            Identity::load_or_create(dirs[0].path()).unwrap().public_key(),
            holder.public_key()
        );
        assert_eq!(
            fs::metadata(dirs[0].path().join(FILE)).unwrap().permissions().mode() & 0o777,
            0o600
        );
        // The impostor shows the holder's public key, without having the private one.
        let impostor =
            Identity(Arc::new(CertifiedKey::new(holder.0.cert.clone(), stranger.0.key.clone())));
        for (client, server, succeeds) in [
            (&holder, &standby, true),
            (&stranger, &standby, false),
            (&impostor, &standby, false),
            (&holder, &stranger, false),
        ] {
            let (near, far) = tokio::io::duplex(1 << 16);
            let connector =
                TlsConnector::from(Arc::new(client.client(standby.public_key()).unwrap()));
            let acceptor =
                TlsAcceptor::from(Arc::new(server.server(vec![holder.public_key()]).unwrap()));
            let both = futures::future::join(
                connector.connect("standby".try_into().unwrap(), near),
                acceptor.accept(far),
            );
            assert_eq!(futures::executor::block_on(both).1.is_ok(), succeeds);
        }
    }
}
