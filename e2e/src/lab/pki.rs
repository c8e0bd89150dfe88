//! The cluster's certificates.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::lab::tools::write;

/// Writes `ca.crt`, and the certificate and key of `server` and of a `client` with no rights.
pub fn create(server_names: Vec<String>) {
    let named = |name: &str, names: Vec<String>| {
        let mut params = CertificateParams::new(names).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let mut params = named("lab", Vec::new());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    write("ca.crt", ca.pem());
    for (name, names) in [("server", server_names), ("client", Vec::new())] {
        let key = KeyPair::generate().unwrap();
        write(&format!("{name}.crt"), named(name, names).signed_by(&key, &ca).unwrap().pem());
        write(&format!("{name}.key"), key.serialize_pem());
    }
}

#[expect(deprecated, reason = "ring has no post-quantum algorithms, and the lab needs none")]
pub fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
