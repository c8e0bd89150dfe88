//! What `import` prints.

use std::collections::BTreeMap;

use holdfast_crds::bgp::Advertisement;
use holdfast_crds::{BgpPeerSpec, Range, VipPoolSpec};
use holdfast_operator::cache::space::Space;
use serde::Serialize;
use serde_json::{Value, json};

use super::notes::{Fate, Notes};
use super::selectors;
use super::source::Source;

#[derive(Clone, Default)]
pub struct Manifests {
    pub pools: BTreeMap<String, VipPoolSpec>,
    pub peers: BTreeMap<String, BgpPeerSpec>,
    passwords: BTreeMap<String, String>,
    /// The addresses of the old tools' pools.
    taken: Space,
    /// The pools of tools that announce each Service in a way of its own, with the way that the
    /// pool was given.
    pub ways: BTreeMap<String, VipPoolSpec>,
    /// A source of addresses was skipped, so it is not known how those outside the other pools are
    /// to be announced.
    pub lacks_pools: bool,
}

pub fn space_of(pool: &VipPoolSpec) -> Space {
    pool.addresses.iter().filter_map(|entry| entry.parse::<Range>().ok()).collect()
}

/// A range without its first and last address, unless that would leave none.
pub fn without_ends(range: Range) -> Range {
    let (first, last) = range.numbers().into_inner();
    if last - first > 1 {
        Range::from_numbers(range.family(), &(first + 1..=last - 1))
    } else {
        range
    }
}

/// The first of `name`, `name-2` and so on that fits.
pub fn numbered(name: &str, fits: impl Fn(&str) -> bool) -> String {
    let mut candidate = name.to_owned();
    let mut number = 1;
    while !fits(&candidate) {
        number += 1;
        candidate = format!("{name}-{number}");
    }
    candidate
}

impl Manifests {
    /// Converts a source of addresses, wholly or not at all.
    pub fn attempt<T>(
        &mut self,
        source: &Source,
        notes: &Notes,
        convert: impl FnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> Option<T> {
        let before = self.clone();
        let converted = notes.attempt(source, || convert(self));
        if converted.is_none() {
            *self = Self { lacks_pools: true, ..before };
        }
        converted
    }

    pub fn add_pool(
        &mut self,
        source: &Source,
        name: String,
        pool: VipPoolSpec,
        notes: &Notes,
    ) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.pools.get(&name).is_none_or(|other| *other == pool),
            "{source}: metadata.name: another pool in the input has the name {name}"
        );
        let space = space_of(&pool);
        if let Some(range) = space.common(&self.taken).ranges().next()
            && !self.pools.contains_key(&name)
        {
            let why = format!("another pool has {range} too: leave it in one of them");
            notes.add(Fate::ToDo, source, why);
        }
        for range in space.ranges() {
            self.taken.insert(range);
        }
        self.pools.insert(name, pool);
        Ok(())
    }

    /// Adds a peer, or adds its nodes to one that is otherwise the same. Returns its name, which is
    /// numbered if a different peer has the one that was asked for.
    pub fn add_peer(&mut self, name: &str, peer: BgpPeerSpec, password: Option<String>) -> String {
        let session = |peer: &BgpPeerSpec| BgpPeerSpec {
            node_selector: None,
            node_selectors: Vec::new(),
            password_secret: None,
            ..peer.clone()
        };
        let name = numbered(name, |name| {
            self.peers.get(name).is_none_or(|other| {
                session(other) == session(&peer)
                    && self.passwords.get(&format!("bgp-{name}")) == password.as_ref()
            })
        });
        let known = self.peers.entry(name.clone()).or_insert(peer.clone());
        let nodes =
            [&*known, &peer].map(|peer| selectors::list(&peer.node_selector, &peer.node_selectors));
        (known.node_selector, known.node_selectors) =
            selectors::one_or_list(selectors::either(nodes));
        if let Some(password) = password {
            let secret = format!("bgp-{name}");
            known.password_secret = Some(secret.clone());
            self.passwords.insert(secret, password);
        }
        name
    }

    /// Pools of kube-vip and Cilium name their peers, so that they are not advertised to another
    /// tool's. A list of all the peers says nothing, and would hide those that the user adds later.
    pub fn drop_lists_of_all_peers(&mut self, is_named_by_user: impl Fn(&str) -> bool) {
        let shorten = |names: &mut Vec<String>| {
            if self.peers.keys().all(|peer| names.contains(peer) && !is_named_by_user(peer))
                && !self.peers.is_empty()
            {
                names.clear();
            }
        };
        for pool in self.pools.values_mut() {
            pool.advertisements.iter_mut().for_each(|routes| shorten(&mut routes.peers));
            pool.bgp.iter_mut().for_each(|bgp| shorten(&mut bgp.peers));
            pool.bgp.take_if(|bgp| *bgp == Advertisement::default());
        }
    }

    pub fn objects(&self, home: &str) -> Vec<Value> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_goes_into_the_namespace_that_holdfast_is_installed_in() {
        let mut manifests = Manifests::default();
        let peer = BgpPeerSpec::new(BgpPeerSpec::UNNUMBERED, 1, 2);
        manifests.add_peer("router", peer, Some("secret".into()));
        assert_eq!(
            manifests.objects("network")[0]["metadata"],
            json!({"name": "bgp-router", "namespace": "network"})
        );
    }
}
