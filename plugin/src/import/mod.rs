//! `import`: Holdfast's manifests from kube-vip's and MetalLB's.
//!
//! Every setting is read through [`fields`], which reports those that nothing asked for. So none
//! vanishes silently.

mod existing;
mod fields;
mod input;
mod kube_vip;
mod kube_vip_peers;
mod metallb;
mod metallb_input;
mod metallb_peers;
mod provider;

use std::collections::BTreeMap;

use holdfast_crds::{BgpPeerSpec, VipPoolSpec};
use serde::Serialize;
use serde_json::{Value, json};

use self::fields::Notes;
pub use self::input::{from_cluster, from_files};
use crate::output::{Format, Verdict};

/// An object of the input.
pub struct Source {
    /// The object's file, or the cluster.
    origin: String,
    object: Value,
}

impl Source {
    fn is(&self, group: &str, kind: &str) -> bool {
        let version = self.object["apiVersion"].as_str().unwrap_or_default();
        self.object["kind"] == kind && version.split_once('/').map_or("", |parts| parts.0) == group
    }

    fn name(&self) -> String {
        fields::scalar(&self.object["metadata"]["name"]).unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.object["metadata"]["namespace"].as_str().unwrap_or("default")
    }

    fn labels(&self) -> BTreeMap<String, String> {
        fields::text_map(&self.object["metadata"]["labels"])
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}: {} {}",
            self.origin,
            self.object["kind"].as_str().unwrap_or_default(),
            self.name()
        )
    }
}

#[derive(Clone, Default)]
struct Manifests {
    pools: BTreeMap<String, VipPoolSpec>,
    peers: BTreeMap<String, BgpPeerSpec>,
    passwords: BTreeMap<String, String>,
    /// A source of addresses was skipped, so it is not known how those outside the other pools are
    /// to be announced.
    lacks_pools: bool,
}

impl Manifests {
    /// Converts a source of addresses, wholly or not at all.
    fn attempt<T>(
        &mut self,
        notes: &Notes,
        convert: impl FnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> Option<T> {
        let before = self.clone();
        let converted = notes.attempt(|| convert(self));
        if converted.is_none() {
            *self = Self { lacks_pools: true, ..before };
        }
        converted
    }

    /// Returns the Secret's name.
    fn keep_password(&mut self, peer: &str, password: String) -> String {
        self.passwords.insert(format!("bgp-{peer}"), password);
        format!("bgp-{peer}")
    }

    fn forget_password(&mut self, peer: &str) {
        self.passwords.remove(&format!("bgp-{peer}"));
    }

    fn objects(&self, home: &str) -> Vec<Value> {
        fn ours<'a>(
            kind: &'a str,
            all: &'a BTreeMap<String, impl Serialize>,
        ) -> impl Iterator<Item = Value> + 'a {
            all.iter().map(move |(name, spec)| json!({"apiVersion": "holdfast.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}))
        }
        let secret = |(name, password): (&String, &String)| {
            let data = json!({"password": k8s_openapi::ByteString(password.clone().into())});
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": home}, "data": data})
        };
        self.passwords
            .iter()
            .map(secret)
            .chain(ours("BgpPeer", &self.peers))
            .chain(ours("VipPool", &self.pools))
            .collect()
    }
}

fn convert(sources: &[Source], notes: &Notes) -> Manifests {
    let mut manifests = Manifests::default();
    let services = kube_vip::convert(sources, notes, &mut manifests);
    provider::convert(sources, notes, services.as_ref(), &mut manifests);
    metallb::convert(sources, notes, &mut manifests);
    existing::cover(sources, notes, services, &mut manifests);
    manifests
}

/// `home` is the namespace that Holdfast is installed in. Agents read Secrets only there.
pub fn run(sources: Vec<Source>, home: &str, format: Format) -> anyhow::Result<Verdict> {
    let notes = Notes::default();
    let objects = convert(&sources, &notes).objects(home);
    for line in &notes.lines() {
        eprintln!("{line}");
    }
    anyhow::ensure!(
        !objects.is_empty(),
        "none of the {} objects gives an address or a peer to kube-vip or MetalLB",
        sources.len()
    );
    let documents =
        objects.iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?)));
    let documents: String = documents.collect::<anyhow::Result<_>>()?;
    let format = if format == Format::Yaml { Format::Text } else { format };
    format.show(&json!({"apiVersion": "v1", "kind": "List", "items": objects}), || documents)?;
    Ok(Verdict::of(!notes.need_attention()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_goes_into_the_namespace_that_holdfast_is_installed_in() {
        let mut manifests = Manifests::default();
        let name = manifests.keep_password("router", "secret".into());
        assert_eq!(
            manifests.objects("network")[0]["metadata"],
            json!({"name": name, "namespace": "network"})
        );
    }
}
