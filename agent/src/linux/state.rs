//! The state directory: the last plan, for a restart while the API is down.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::core::Memory;

const FILE: &str = "plan.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// A disk image that was cloned to another node must not bring this node's addresses with it.
    node: String,
    #[serde(flatten)]
    memory: Memory,
}

pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}: give a writable --state-dir", dir.display()))
}

pub fn load(dir: &Path, node: &str) -> anyhow::Result<Option<Memory>> {
    let path = dir.join(FILE);
    let read = || {
        let stored: Stored = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        ensure!(stored.format == FORMAT, "it has format {}, from a later release", stored.format);
        ensure!(stored.node == node, "it belongs to node {}", stored.node);
        Ok(Some(stored.memory))
    };
    read().with_context(|| path.display().to_string())
}

/// Replaces the file whole. It waits for the disk, so it belongs on a thread of its own.
pub fn save(dir: &Path, node: String, memory: Memory) -> anyhow::Result<()> {
    let (path, draft) = (dir.join(FILE), dir.join("plan.json.new"));
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Stored { format: FORMAT, node, memory })?)?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    write().with_context(|| path.display().to_string())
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
        let memory = load(dir.path(), "n1").unwrap().unwrap();
        save(dir.path(), "n1".into(), memory).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&fs::read_to_string(dir.path().join(FILE)).unwrap()), json(STORED));
    }

    #[test]
    fn a_file_that_is_cut_short_or_another_nodes_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        for (content, node, cause) in [(&STORED[..40], "n1", "EOF"), (STORED, "n2", "belongs to node n1")] {
            fs::write(dir.path().join(FILE), content).unwrap();
            let error = format!("{:#}", load(dir.path(), node).unwrap_err());
            assert!(error.contains(FILE) && error.contains(cause), "{error}");
        }
    }
}
