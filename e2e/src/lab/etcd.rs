//! A snapshot of etcd's keys. The snapshot can be put back under a running API server, whose caches
//! follow as with any write, or be the start of another etcd.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{items, text};
use super::{api_server, http, wait};

/// The API server renews these keys itself, to say that it runs.
const HEARTBEATS: [&str; 2] =
    ["/registry/masterleases/", "/registry/leases/kube-system/apiserver-"];
/// The endpoints of the Service `kubernetes`, which name the API servers of one cluster.
const SERVERS: [&str; 2] = ["/registry/endpointslices/", "/registry/services/endpoints/"];
/// etcd's limit on the operations of one transaction.
const MOST_OPERATIONS: usize = 128;

#[derive(Deserialize, Serialize)]
struct Entry {
    revision: String,
    /// The value, in base64.
    value: String,
}

type Keys = BTreeMap<String, Entry>;

pub struct Snapshot {
    host: String,
    keys: Keys,
}

fn call(host: &str, path: &str, request: &Value) -> Value {
    let answer = http::post(host, api_server::etcd_address(), path, &request.to_string());
    serde_json::from_str(
        &answer.unwrap_or_else(|error| panic!("etcd on {host} refuses {path}: {error}")),
    )
    .unwrap()
}

fn read(host: &str, keys_only: bool) -> Keys {
    // `0` follows `/`, so the range has every key with the prefix.
    let [first, end] = ["/registry/", "/registry0"].map(|key| BASE64_STANDARD.encode(key));
    let found = call(
        host,
        "/v3/kv/range",
        &json!({"key": first, "range_end": end, "keys_only": keys_only}),
    );
    let mut keys = Keys::new();
    for entry in items(&found["kvs"]) {
        let key = String::from_utf8(BASE64_STANDARD.decode(text(&entry["key"])).unwrap()).unwrap();
        if !HEARTBEATS.iter().any(|prefix| key.starts_with(prefix)) {
            keys.insert(
                key,
                Entry { revision: text(&entry["mod_revision"]), value: text(&entry["value"]) },
            );
        }
    }
    keys
}

/// The keys that were added, written or deleted.
fn changes(before: &Keys, now: &Keys) -> Vec<String> {
    let mut changed = Vec::new();
    for (key, entry) in now {
        if before.get(key).is_none_or(|old| old.revision != entry.revision) {
            changed.push(key.clone());
        }
    }
    changed.extend(before.keys().filter(|key| !now.contains_key(*key)).cloned());
    changed
}

impl Snapshot {
    pub fn take(host: &str) -> Self {
        Self { host: host.into(), keys: read(host, false) }
    }

    pub fn save(&self, path: &str) {
        // Nobody must see half of the file.
        let draft = format!("{path}.{}", self.host);
        std::fs::write(&draft, serde_json::to_vec(&self.keys).unwrap()).unwrap();
        std::fs::rename(draft, path).unwrap();
    }

    /// Fills the host's new etcd from a saved snapshot. Returns false if there is no such file.
    pub fn fill(host: &str, path: &str) -> bool {
        let Ok(saved) = std::fs::read(path) else { return false };
        let mut snapshot =
            Self { host: host.into(), keys: serde_json::from_slice(&saved).unwrap() };
        let mut keys = Vec::from_iter(snapshot.keys.keys().cloned());
        keys.retain(|key| !SERVERS.iter().any(|prefix| key.starts_with(prefix)));
        wait::until("etcd is up", || {
            http::get(host, api_server::etcd_address(), "/health").is_some()
        });
        snapshot.restore(&keys);
        true
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn changed_keys(&self) -> Vec<String> {
        changes(&self.keys, &read(&self.host, true))
    }

    /// Gives each key the value that it had, or deletes it if it had none.
    pub fn restore(&mut self, keys: &[String]) {
        for batch in keys.chunks(MOST_OPERATIONS) {
            let mut operations = Vec::new();
            for key in batch {
                let encoded = BASE64_STANDARD.encode(key);
                operations.push(match self.keys.get(key) {
                    Some(entry) => json!({"request_put": {"key": encoded, "value": entry.value}}),
                    None => json!({"request_delete_range": {"key": encoded}}),
                });
            }
            let done = call(&self.host, "/v3/kv/txn", &json!({"success": operations}));
            for key in batch {
                if let Some(entry) = self.keys.get_mut(key) {
                    entry.revision = text(&done["header"]["revision"]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn added_written_and_deleted_keys_are_changes() {
        let keys = |entries: &[(&str, &str)]| -> Keys {
            let entry = |revision: &str| Entry { revision: revision.into(), value: String::new() };
            entries.iter().map(|(key, revision)| (key.to_string(), entry(revision))).collect()
        };
        let before = keys(&[("deleted", "1"), ("kept", "2"), ("written", "3")]);
        let now = keys(&[("added", "4"), ("kept", "2"), ("written", "5")]);
        assert_eq!(changes(&before, &now), ["added", "written", "deleted"]);
    }
}
