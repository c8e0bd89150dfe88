//! Reading objects from files as people have them.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use super::source::Source;

const MOST_MIB: usize = 32;
const DEEPEST: usize = 64;
/// These limits bound the memory that a file takes once it is parsed. A map takes far more than its
/// text.
const MOST_VALUES: usize = 1_500_000;
const MOST_BRACES: usize = 300_000;

pub fn from_files(files: &[PathBuf]) -> anyhow::Result<Vec<Source>> {
    let mut sources = Vec::new();
    for file in files {
        let origin = if file == Path::new("-") {
            "standard input".into()
        } else {
            file.display().to_string()
        };
        let objects = read(file).with_context(|| origin.clone())?;
        sources.extend(objects.into_iter().map(|object| Source::new(origin.clone(), object)));
    }
    Ok(sources)
}

fn read(file: &Path) -> anyhow::Result<Vec<Value>> {
    let text = if file == Path::new("-") {
        text(std::io::stdin())
    } else {
        text(std::fs::File::open(file)?)
    };
    objects(documents(&text?)?)
}

pub fn text(reader: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    reader.take((MOST_MIB << 20) as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MOST_MIB << 20,
        "it is larger than {MOST_MIB} MiB: split it, and give -f for each part"
    );
    decode(&bytes)
}

/// PowerShell's `>` writes UTF-16.
fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.into()).ok(),
    };
    // Files that were joined with `cat` have a byte-order mark each.
    Ok(text
        .filter(|text| !text.contains('\0'))
        .context("it is not text in UTF-8 or UTF-16")?
        .replace('\u{feff}', ""))
}

pub fn documents(text: &str) -> anyhow::Result<Vec<Value>> {
    ensure!(
        text.matches('{').count() <= MOST_BRACES && text.matches([',', '[']).count() <= MOST_VALUES,
        "it has more than {MOST_BRACES} maps or {MOST_VALUES} values: leave out the objects that are not the load balancer's"
    );
    serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>().or_else(|_| {
        let budget = serde_saphyr::budget! { max_depth: DEEPEST, max_documents: 50_000, max_nodes: MOST_VALUES, max_events: 2 * MOST_VALUES };
        // The error must not quote the file, because that could show a password.
        let options = serde_saphyr::options! { budget: budget, with_snippet: false, reject_unsupported_tags: true, strict_booleans: true, leading_zero_numbers_as_strings: true };
        serde_saphyr::from_multiple_with_options(text, options).map_err(yaml_error)
        })
}

/// The objects in the documents and their lists. A map with neither `kind` nor `apiVersion` counts
/// too, because it may be a chart's values.
pub fn objects(documents: Vec<Value>) -> anyhow::Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (place, document) in documents.into_iter().enumerate() {
        flatten(document, &mut objects).with_context(|| format!("document {}", place + 1))?;
    }
    Ok(objects)
}

/// YAML reads an unquoted password that starts with `!` or `*` as a tag or an alias, so errors must
/// not name those.
fn yaml_error(error: serde_saphyr::Error) -> anyhow::Error {
    let cause = match error.location() {
        Some(at)
            if ["tag", "alias", "anchor"].iter().any(|word| error.to_string().contains(word)) =>
        {
            format!(
                "line {} has a tag or an alias that cannot be used: put such a value in quotes",
                at.line()
            )
        }
        _ => error.to_string(),
    };
    anyhow!("it is not YAML or JSON of at most {DEEPEST} levels: {cause}")
}

fn flatten(mut document: Value, objects: &mut Vec<Value>) -> anyhow::Result<()> {
    let kind = document["kind"].as_str().unwrap_or_default().to_owned();
    let version = document["apiVersion"].clone();
    let is_list = (kind.is_empty() || kind.to_lowercase().ends_with("list"))
        && document.get("items").is_some();
    match &mut document {
        Value::Null => {}
        Value::Array(all) => all.drain(..).try_for_each(|object| flatten(object, objects))?,
        list if is_list => {
            let items: Option<Vec<Value>> = serde_json::from_value(list["items"].take())
                .ok()
                .context("its items must be a list")?;
            for mut item in items.unwrap_or_default() {
                // The API leaves these out of a list's items.
                if let Some(fields) = item.as_object_mut()
                    && let Some(kind) = kind.strip_suffix("List").filter(|kind| !kind.is_empty())
                {
                    fields.entry("kind").or_insert(kind.into());
                    fields.entry("apiVersion").or_insert(version.clone());
                }
                flatten(item, objects)?;
            }
        }
        Value::Object(_) if kind.is_empty() != version.is_string() => objects.push(document),
        _ => bail!("it is not a Kubernetes object: it needs apiVersion and kind"),
    }
    Ok(())
}
