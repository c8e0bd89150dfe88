//! What the agent's and the operator's modules may import, by docs/dev/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

struct Crate {
    name: &'static str,
    /// Each module may use only those before it. These come first, and have no I/O and no clock.
    deciding: &'static [&'static str],
    acting: &'static [&'static str],
}

const CRATES: [Crate; 2] = [
    Crate {
        name: "agent",
        deciding: &[
            "model",
            "damping",
            "ping",
            "layer2",
            "routed",
            "bgp",
            "ownership",
            "plans",
            "health",
            "proxy_health",
            "host_check",
            "dataplane",
            "io",
            "reconnect",
            "feature",
            "unprotected",
            "liveness",
            "avoidance",
            "connections",
            "egress",
            "dhcp",
            "upnp",
            "drill",
            "control_plane",
            "report",
            "core",
        ],
        acting: &["linux", "daemon", "static_pod", "clean"],
    },
    Crate {
        name: "operator",
        deciding: &[
            "dns",
            "cache",
            "plans",
            "node_health",
            "cilium",
            "dhcp",
            "ipam",
            "settings",
            "schedule",
            "probe_ahead",
            "reconcile",
            "controller",
            "replicas",
        ],
        acting: &["definitions", "daemon", "scaler"],
    },
];

/// The whole crates and modules that are for I/O. Clippy can ban only single types and functions,
/// and agent/clippy.toml has those of the standard library.
const FOR_IO: &str = "async futures libc nix rtnetlink socket2 tokio holdfast_cluster::client \
    holdfast_cluster::clock holdfast_cluster::monitor holdfast_cluster::program \
    holdfast_cluster::resolve holdfast_cluster::watch";

/// Each module's code by its path, without comments and unit tests.
fn modules(name: &str) -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
    let mut modules = BTreeMap::new();
    let mut folders = vec![root.clone()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if !["lib.rs", "main.rs", "tests.rs", "fixture.rs"]
                .iter()
                .any(|file| path.ends_with(file))
            {
                let text = fs::read_to_string(&path).unwrap();
                let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
                let code: Vec<_> =
                    lines.filter(|line| !line.trim_start().starts_with("//")).collect();
                let module =
                    path.strip_prefix(&root).unwrap().with_extension("").display().to_string();
                modules.insert(module.trim_end_matches("/mod").replace('/', "::"), code.join("\n"));
            }
        }
    }
    modules
}

/// The paths in some code. A group such as `a::{b, c}` gives `a::b` and `a::c`.
fn paths(code: &str) -> Vec<String> {
    let mut paths = Vec::new();
    let mut groups = Vec::new();
    let is_separator = |letter: char| !(letter.is_alphanumeric() || letter == '_' || letter == ':');
    for piece in code.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        let path = format!("{}{word}", groups.last().map_or("", String::as_str));
        if word.ends_with("::") && piece.ends_with('{') {
            groups.push(path);
        } else if !word.is_empty() {
            paths.push(path);
        }
        if piece.ends_with('}') {
            groups.pop();
        }
    }
    paths
}

/// The other modules of the crate that a module names.
fn imports(module: &str, modules: &BTreeMap<String, String>) -> BTreeSet<String> {
    let resolve = |path: String| {
        let mut parts: Vec<_> = module.split("::").collect();
        for (place, part) in path.split("::").enumerate() {
            match part {
                "crate" => parts.clear(),
                "super" => {
                    parts.pop();
                }
                "self" => {}
                _ if place == 0 => return None,
                _ => parts.push(part),
            }
        }
        (1..=parts.len())
            .rev()
            .map(|length| parts[..length].join("::"))
            .find(|name| modules.contains_key(name))
    };
    let qualified = paths(&modules[module]).into_iter().filter(|path| path.contains("::"));
    qualified.filter_map(resolve).filter(|other| other != module).collect()
}

fn top(module: &str) -> &str {
    module.split("::").next().unwrap()
}

#[test]
fn deciding_code_names_no_crate_that_is_for_io() {
    for Crate { name, deciding, .. } in CRATES {
        for (module, code) in modules(name) {
            if deciding.contains(&top(&module)) {
                for path in paths(&code) {
                    let is_io = FOR_IO
                        .split_whitespace()
                        .any(|io| format!("::{path}::").contains(&format!("::{io}::")));
                    assert!(!is_io, "{name}::{module} decides, so it must not use {path}");
                }
            }
        }
    }
}

#[test]
fn a_module_uses_only_the_layers_before_it() {
    for Crate { name, deciding, acting } in CRATES {
        let layer = |module: &str| {
            let place = deciding.iter().chain(acting).position(|layer| *layer == top(module));
            place.unwrap_or_else(|| {
                panic!("give {name}::{module} a place in this test and in docs/dev/architecture.md")
            })
        };
        let modules = modules(name);
        for module in modules.keys() {
            let own_layer = layer(module);
            for other in imports(module, &modules) {
                assert!(layer(&other) <= own_layer, "{name}::{module} must not use {other}");
            }
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_cycle() {
    for Crate { name, .. } in CRATES {
        let modules = modules(name);
        let mut left: BTreeMap<_, _> =
            modules.keys().map(|module| (module.clone(), imports(module, &modules))).collect();
        assert!(left.values().any(|imports| !imports.is_empty()));
        // A module that imports none of the others, or that none of them imports, is in no cycle.
        while let Some(outside) = left.keys().find(|module| {
            left[*module].iter().all(|other| !left.contains_key(other))
                || left.values().all(|imports| !imports.contains(*module))
        }) {
            left.remove(&outside.clone());
        }
        assert!(left.is_empty(), "these modules of {name} import each other: {:?}", left.keys());
    }
}
