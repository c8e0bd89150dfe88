//! The state directory: the last plan, for a restart while the API is down, and the heartbeat that
//! says how old it is.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_cluster::clock::since_boot;
use holdfast_crds::VipAssignmentSpec;
use serde::{Deserialize, Serialize};

use crate::core::{Heartbeat, Memory, Recalled, Save};

const FILE: &str = "plan.json";
const FORMAT: u32 = 1;
const HEARTBEAT_FILE: &str = "heartbeat.json";

/// A heartbeat has no date, because a machine's calendar can be wrong after it boots.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredHeartbeat {
    boot_id: String,
    millis_since_boot: u64,
    reserved_for_millis: u64,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// A disk image that was cloned to another node must not bring this node's addresses with it.
    node: String,
    #[serde(flatten)]
    memory: Memory,
}

pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(dir)
        .with_context(|| format!("cannot create {}: give a writable --state-dir", dir.display()))
}

fn boot_id() -> std::io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

pub fn recall(dir: &Path, node: &str) -> anyhow::Result<Option<Recalled>> {
    Ok(load(dir, Some(node))?.map(|memory| Recalled { memory, heartbeat: load_heartbeat(dir) }))
}

/// A heartbeat that cannot be read is as good as none: the plans then wait for the API.
fn load_heartbeat(dir: &Path) -> Option<(Heartbeat, Duration)> {
    let stored: StoredHeartbeat =
        serde_json::from_slice(&fs::read(dir.join(HEARTBEAT_FILE)).ok()?).ok()?;
    if stored.boot_id != boot_id().ok()? {
        return None;
    }
    let age = since_boot().checked_sub(Duration::from_millis(stored.millis_since_boot))?;
    Some((Heartbeat { reserved_for: Duration::from_millis(stored.reserved_for_millis) }, age))
}

/// `decided` is the time since the boot at which the agent asked for the save. This waits for the
/// disk, so it belongs on a thread of its own.
pub fn write(
    dir: &Path,
    node: String,
    Save { memory, heartbeat }: Save,
    decided: Duration,
) -> anyhow::Result<()> {
    if let Some(memory) = memory {
        save(dir, node, memory)?;
    }
    // A heartbeat counts only until the machine stops, so it need not reach the disk.
    let path = dir.join(HEARTBEAT_FILE);
    let draft = dir.join("heartbeat.json.new");
    let write = || {
        let stored = StoredHeartbeat {
            boot_id: boot_id()?,
            millis_since_boot: decided.as_millis() as u64,
            reserved_for_millis: heartbeat.reserved_for.as_millis() as u64,
        };
        fs::write(&draft, serde_json::to_vec(&stored)?)?;
        fs::rename(&draft, &path)
    };
    write().with_context(|| path.display().to_string())
}

/// The saved plans, for a static pod, which does not know its node's name.
pub fn plans(dir: &Path) -> anyhow::Result<Vec<VipAssignmentSpec>> {
    Ok(load(dir, None)?.unwrap_or_default().plans)
}

fn load(dir: &Path, node: Option<&str>) -> anyhow::Result<Option<Memory>> {
    let path = dir.join(FILE);
    let read = || {
        let stored: Stored = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        ensure!(stored.format == FORMAT, "it has format {}, from a later release", stored.format);
        ensure!(node.is_none_or(|node| stored.node == node), "it belongs to node {}", stored.node);
        Ok(Some(stored.memory))
    };
    read().with_context(|| path.display().to_string())
}

/// Replaces `plan.json` whole.
pub fn save(dir: &Path, node: String, memory: Memory) -> anyhow::Result<()> {
    let path = dir.join(FILE);
    let content = serde_json::to_vec(&Stored { format: FORMAT, node, memory })?;
    replace_private_file(&path, &content).with_context(|| path.display().to_string())
}

/// Writes a file that only its owner may read. A crash leaves either the old content or the new.
pub fn replace_private_file(path: &Path, content: &[u8]) -> std::io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(&draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, as released. This file must open in every later release.
    const STORED: &str = r#"{"format":1,"node":"n1","servers":["192.0.2.1:6443"],
        "plans":[{"address":"192.0.2.64","pool":"lan","purpose":"Service","holder":"n1","standbys":["n2"],"term":7,
            "settings":{"ports":[{"port":80,"protocol":"TCP"}]}}],
        "fellows":{"n2":[{"name":"eth0","mac":"02:00:00:00:00:02","carrier":true,"addresses":["192.0.2.2/24"]}]}}"#;

    #[test]
    fn the_released_format_opens_whole_and_survives_a_rewrite() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE), STORED).unwrap();
        let memory = load(dir.path(), Some("n1")).unwrap().unwrap();
        save(dir.path(), "n1".into(), memory).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&fs::read_to_string(dir.path().join(FILE)).unwrap()), json(STORED));
    }

    #[test]
    fn a_heartbeat_counts_only_in_the_boot_that_wrote_it() {
        let dir = tempfile::tempdir().unwrap();
        let heartbeat = Heartbeat { reserved_for: Duration::from_secs(90) };
        write(
            dir.path(),
            "n1".into(),
            Save { memory: Some(Memory::default()), heartbeat },
            since_boot(),
        )
        .unwrap();
        let found =
            || recall(dir.path(), "n1").unwrap().unwrap().heartbeat.map(|(heartbeat, _)| heartbeat);
        assert_eq!(found(), Some(heartbeat));
        let text = fs::read_to_string(dir.path().join(HEARTBEAT_FILE)).unwrap();
        for other in [text.replace(&boot_id().unwrap(), "another"), text[..20].into()] {
            fs::write(dir.path().join(HEARTBEAT_FILE), other).unwrap();
            assert_eq!(found(), None);
        }
    }

    #[test]
    fn a_file_that_is_cut_short_or_another_nodes_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        for (content, node, cause) in
            [(&STORED[..40], "n1", "EOF"), (STORED, "n2", "belongs to node n1")]
        {
            fs::write(dir.path().join(FILE), content).unwrap();
            let error = format!("{:#}", load(dir.path(), Some(node)).unwrap_err());
            assert!(error.contains(FILE) && error.contains(cause), "{error}");
        }
    }
}
