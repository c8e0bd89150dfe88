//! The file of a support bundle, which can answer reads as the API server would.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Context;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FOLDER: &str = "holdfast-bundle";
const SUMMARY: &str = "summary.json";
/// The most that is unpacked.
const LARGEST: u64 = 2 << 30;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// The date in the cluster.
    pub date: String,
    /// Holdfast's namespace.
    pub namespace: String,
    pub operator_running: bool,
    pub versions: BTreeMap<String, String>,
    /// Each file that could not be had, with the cause.
    pub missing: BTreeMap<String, String>,
}

pub struct Archive {
    pub summary: Summary,
    /// The objects, by the plural of their kind.
    objects: BTreeMap<String, Vec<Value>>,
}

pub fn objects_file(plural: &str) -> String {
    format!("objects/{plural}.json")
}

pub fn write(
    file: File,
    summary: &Summary,
    mut files: BTreeMap<String, String>,
) -> anyhow::Result<()> {
    files.insert(SUMMARY.into(), serde_json::to_string_pretty(summary)?);
    let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::fast()));
    let date: k8s_openapi::jiff::Timestamp = summary.date.parse()?;
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(date.as_second().unsigned_abs());
        tar.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?;
    }
    tar.into_inner()?.finish()?;
    Ok(())
}

impl Archive {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut summary = None;
        let mut objects = BTreeMap::new();
        for entry in tar::Archive::new(GzDecoder::new(File::open(path)?).take(LARGEST)).entries()? {
            let entry = entry?;
            let path = entry.path()?.into_owned();
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let content = std::io::BufReader::new(entry);
            if path.ends_with(SUMMARY) {
                summary = Some(serde_json::from_reader(content)?);
            } else if path.ends_with(objects_file(&name)) {
                objects.insert(name.into(), serde_json::from_reader(content)?);
            }
        }
        Ok(Self { summary: summary.context(format!("it has no {SUMMARY}"))?, objects })
    }

    /// Answers a request for one object or for a list, with its field selector.
    pub fn read(&self, uri: &http::Uri) -> Option<Value> {
        let parts: Vec<_> = uri.path().split('/').filter(|part| !part.is_empty()).collect();
        let after_version = parts.get(if parts.first() == Some(&"api") { 2 } else { 3 }..)?;
        let (namespace, rest) = match after_version {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some(*namespace), rest),
            rest => (None, rest),
        };
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let selector: String =
            query.filter(|(key, _)| key == "fieldSelector").map(|(_, value)| value).collect();
        let mut tests: Vec<_> =
            selector.split(',').filter_map(|test| test.split_once('=')).collect();
        tests.extend(namespace.map(|namespace| ("metadata.namespace", namespace)));
        tests.extend(rest.get(1).map(|name| ("metadata.name", *name)));
        let passes = |object: &&Value| {
            tests.iter().all(|(field, value)| {
                field.split('.').fold(*object, |object, key| &object[key]) == value
            })
        };
        let mut found = self.objects.get(*rest.first()?)?.iter().filter(passes);
        if rest.len() > 1 {
            found.next().cloned()
        } else {
            Some(json!({"items": Vec::from_iter(found)}))
        }
    }
}
