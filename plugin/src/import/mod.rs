//! `import`: Holdfast's manifests from kube-vip's, MetalLB's and Cilium's.
//!
//! Every setting is read through [`fields`], which reports those that nothing asked for, and
//! [`leftovers`] reports the objects that nothing has read. So none vanishes silently.

mod announce;
mod charts;
mod cilium;
mod cilium_bgp;
mod cilium_policies;
mod classes;
mod cluster;
mod existing;
mod fields;
mod input;
mod kube_vip;
mod kube_vip_peers;
mod kube_vip_services;
mod kube_vip_settings;
mod leftovers;
mod manifests;
mod metallb;
mod metallb_input;
mod metallb_peers;
mod metallb_pods;
mod notes;
mod provider;
mod releases;
mod selectors;
mod service;
mod source;
mod unpack;
mod values;
mod workload;

use serde_json::json;

use self::classes::Served;
pub use self::cluster::from_cluster;
pub use self::input::from_files;
use self::manifests::Manifests;
use self::notes::Notes;
use self::source::Source;
use crate::output::{Format, Verdict};

fn convert(sources: &[Source], unread: &[Source], notes: &Notes) -> Manifests {
    let mut manifests = Manifests::default();
    let mut served = Served::default();
    // MetalLB's advertisements name its peers, so those get their names first.
    let metallb = metallb::convert(sources, notes, &mut served, &mut manifests);
    let named_peers = manifests.peers.clone();
    let kube_vip = kube_vip::convert(sources, unread, notes, &mut served, &mut manifests);
    provider::convert(sources, notes, &kube_vip, &mut manifests);
    let cilium = cilium::convert(sources, notes, &kube_vip, &mut served, &mut manifests);
    served.note_classless(notes);
    let tools = existing::Tools { served, kube_vip, cilium, metallb };
    existing::cover(sources, notes, &tools, &mut manifests);
    manifests.drop_lists_of_all_peers(|name| named_peers.contains_key(name));
    manifests
}

/// `home` is the namespace that Holdfast is installed in. Agents read Secrets only there.
pub fn run(mut sources: Vec<Source>, home: &str, format: Format) -> anyhow::Result<Verdict> {
    let notes = Notes::default();
    let count = sources.len();
    let unread = unpack::all(&mut sources, &notes);
    let manifests = convert(&sources, &unread, &notes);
    leftovers::report(&sources, &manifests, &notes);
    let objects = manifests.objects(home);
    for line in &notes.lines() {
        eprintln!("{line}");
    }
    anyhow::ensure!(
        !objects.is_empty(),
        "none of the {count} objects gives a pool or a peer: pass the old tool's pools and its Services too, and correct what is reported above"
    );
    let documents =
        objects.iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?)));
    let documents: String = documents.collect::<anyhow::Result<_>>()?;
    let format = if format == Format::Yaml { Format::Text } else { format };
    format.show(&json!({"apiVersion": "v1", "kind": "List", "items": objects}), || documents)?;
    Ok(Verdict::of(!notes.has_lost()))
}
