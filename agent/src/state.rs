//! The state directory: the last plan, for a restart while the API is down.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::bgp::Peer;
use crate::member::Memory;

const FILE: &str = "plan.json";
const FORMAT: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    format: u32,
    /// A disk image that was cloned to another node must not bring this node's addresses with it.
    node: String,
    /// The API servers' own addresses.
    pub servers: Vec<SocketAddr>,
    /// With their passwords, so only root may read the file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Peer>,
    #[serde(flatten)]
    pub memory: Memory,
}

pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}: give a writable --state-dir", dir.display()))
}

impl State {
    pub fn new(node: &str, servers: Vec<SocketAddr>, peers: Vec<Peer>, memory: Memory) -> Self {
        Self { format: FORMAT, node: node.into(), servers, peers, memory }
    }

    pub fn load(dir: &Path, node: &str) -> anyhow::Result<Option<Self>> {
        let path = dir.join(FILE);
        let read = || {
            let state: Self = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                bytes => serde_json::from_slice(&bytes?)?,
            };
            ensure!(state.format == FORMAT, "it has format {}, from a later release", state.format);
            ensure!(state.node == node, "it belongs to node {}", state.node);
            Ok(Some(state))
        };
        read().with_context(|| path.display().to_string())
    }

    /// Replaces the file whole. It waits for the disk, so it belongs on a thread of its own.
    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        let (path, draft) = (dir.join(FILE), dir.join("plan.json.new"));
        let write = || {
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| path.display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, as released. It must open in every later release.
    const STORED: &str = r#"{"format":1,"node":"n1","servers":["192.0.2.1:6443"],
        "plans":[{"address":"192.0.2.64","pool":"lan","purpose":"Service","holder":"n1","standbys":["n2"],"term":7,
            "settings":{"ports":[{"port":80,"protocol":"TCP"}]}}],
        "fellows":{"n2":[{"name":"eth0","mac":"02:00:00:00:00:02","carrier":true,"addresses":["192.0.2.2/24"]}]}}"#;

    #[test]
    fn the_released_format_opens_whole_and_survives_a_rewrite() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE), STORED).unwrap();
        let state = State::load(dir.path(), "n1").unwrap().unwrap();
        assert_eq!(serde_json::to_value(&state).unwrap(), serde_json::from_str::<serde_json::Value>(STORED).unwrap());
        state.save(dir.path()).unwrap();
        assert_eq!(State::load(dir.path(), "n1").unwrap(), Some(state));
    }

    #[test]
    fn a_file_that_is_cut_short_or_another_nodes_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        for (content, node, cause) in [(&STORED[..40], "n1", "EOF"), (STORED, "n2", "belongs to node n1")] {
            fs::write(dir.path().join(FILE), content).unwrap();
            let error = format!("{:#}", State::load(dir.path(), node).unwrap_err());
            assert!(error.contains(FILE) && error.contains(cause), "{error}");
        }
    }
}
