//! The objects inside other objects: what a chart would make, and manifests that are kept as text.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::charts::Chart;
use super::fields::Fields;
use super::input;
use super::leftovers::{names_a_tool, telltale};
use super::notes::{Fate, Notes};
use super::releases::{self, Release};
use super::source::{self, Source, entries, items, scalar};

/// A cluster's object can hold a HelmChart, whose values hold a pool. What lies deeper is reported
/// as not read.
const DEEPEST: usize = 3;

/// Adds to the sources all that they hold. Returns the releases of kube-vip that could not be read.
pub fn all(sources: &mut Vec<Source>, notes: &Notes) -> Vec<Source> {
    let mut unread = Vec::new();
    let mut done = 0;
    for _ in 0..DEEPEST {
        let new = || sources[done..].iter().filter(|source| source.origin != source::CLUSTER);
        let mut found = Vec::new();
        let mut of_files = Vec::new();
        for source in new() {
            let mut releases = releases::read(source, sources, notes);
            if source.kind().is_empty() && done == 0 {
                releases.extend(notes.attempt(source, || of_values(source, &mut of_files, notes)));
            }
            for release in releases {
                let is_kube_vip = Chart::named(&release.chart) == Some(Chart::KubeVip);
                let is_whole = release.gaps.is_empty();
                match notes.attempt(source, || install(source, release, notes)) {
                    Some(made) if is_whole || !made.is_empty() => found.extend(made),
                    _ if is_kube_vip => unread.push(source.standing_for(Value::Null)),
                    _ => {}
                }
            }
        }
        // A ConfigMap that a release has taken its values from is accounted for by now.
        for source in new().filter(|source| !source.is_accounted.get()) {
            if source.group().ends_with("cluster.x-k8s.io") {
                found.extend(of_machines(source, sources, notes));
            } else if source.is("", "ConfigMap") || source.is("", "Secret") {
                for (key, text) in
                    source.data().iter().filter(|(_, text)| text.contains("apiVersion"))
                {
                    found.extend(manifests_in(source, key, Ok(text), notes));
                }
            }
        }
        done = sources.len();
        sources.extend(found);
    }
    unread
}

/// A document that is not an object must be a chart's values. `earlier` has the charts of those
/// before it.
fn of_values(source: &Source, earlier: &mut Vec<Chart>, notes: &Notes) -> anyhow::Result<Release> {
    let values = source.object.clone();
    if entries(&values).any(|(key, _)| Chart::named(key).is_some()) {
        return Ok(Release { values, ..Release::new(String::new()) });
    }
    let chart = Chart::of_values(&values, &source.origin).with_context(|| {
        format!("{source}: it is not a Kubernetes object, with apiVersion and kind, nor known as values of kube-vip, its cloud provider, MetalLB or Cilium: if it is, put the chart's name in the file's")
    })?;
    if earlier.contains(&chart) {
        notes.add(Fate::ToDo, source, format!("it is read as a second release of {}: if it overrides other values, pass what `helm get values` prints in the place of both", chart.name()));
    }
    earlier.push(chart);
    Ok(Release { values, ..Release::new(chart.name().into()) })
}

/// A chart of the user's own has the values of each chart that it depends on under that one's name.
/// Other charts use the same keys for switches of their own, so the values must fit too, unless the
/// release `is_named` after a tool.
fn take_dependencies(values: &mut Value, is_named: bool) -> Vec<(Chart, Value)> {
    let mut charts = Vec::new();
    if let Value::Object(values) = values {
        values.retain(|key, inner| {
            let fits = |chart: &Chart| is_named || Chart::of_values(inner, "") == Some(*chart);
            let chart = Chart::named(key).filter(|chart| inner.is_object() && fits(chart));
            charts.extend(chart.map(|chart| (chart, inner.take())));
            chart.is_none()
        });
    }
    charts
}

fn install(source: &Source, release: Release, notes: &Notes) -> anyhow::Result<Vec<Source>> {
    let Release { chart: name, mut values, gaps } = release;
    let mut found = take_objects(source, &mut values, notes)?;
    let is_named = names_a_tool(&name) || names_a_tool(&source.name()) || source.kind().is_empty();
    let mut charts = take_dependencies(&mut values, is_named);
    let is_tools = is_named || !charts.is_empty();
    let has_values = entries(&values).any(|(_, value)| !value.is_null());
    match Chart::named(&name) {
        // The defaults alone would be a guess at values that are somewhere else.
        Some(_) if !has_values && !gaps.is_empty() => {}
        Some(chart) if charts.is_empty() => charts.push((chart, values)),
        _ if is_tools
            && (has_values || (charts.is_empty() && found.is_empty() && gaps.is_empty())) =>
        {
            let keys = Vec::from_iter(entries(&values).map(|(key, _)| key.as_str())).join(", ");
            let why = "its chart is not one that import knows: pass what `helm template` prints";
            notes.add_for(Fate::Unsupported, source, &keys, why);
        }
        _ => found.push(source.standing_for(json!({"values": values}))),
    }
    if is_tools {
        for (setting, why) in &gaps {
            notes.add_for(Fate::ToDo, source, setting, why);
        }
    }
    for (chart, mut values) in charts {
        found.extend(take_objects(source, &mut values, notes)?);
        let mut fields = Fields::new(source, "", &chart.with_defaults(&values), notes)?;
        if fields.switch("enabled")? == Some(false) {
            fields.dismiss_rest(Fate::Irrelevant, "the chart is switched off");
            continue;
        }
        notes.converted(source, "");
        let objects = chart.render(&mut fields, gaps.is_empty())?;
        found.extend(objects.into_iter().map(|object| source.standing_for(object)));
        if chart == Chart::Cilium {
            // Its Ingress controller can ask for an address.
            found.push(source.standing_for(json!({"values": values["ingressController"]})));
        }
    }
    Ok(found)
}

/// Many charts install any objects that are listed in a value, such as `extraObjects`.
fn take_objects(source: &Source, values: &mut Value, notes: &Notes) -> anyhow::Result<Vec<Source>> {
    let is_object = |item: &Value| item["apiVersion"].is_string() && item["kind"].is_string();
    let mut found = Vec::new();
    for (key, list) in values.as_object_mut().into_iter().flatten() {
        if items(list).next().is_some() && items(list).all(is_object) {
            notes.converted(source, key);
            let origin = format!("{source}: {key}");
            let objects = input::objects(vec![list.take()]).context(origin.clone())?;
            found.extend(objects.into_iter().map(|object| Source::new(origin.clone(), object)));
        }
    }
    Ok(found)
}

/// Cluster API's kinds have `files` at different depths. What else they have, such as commands, is
/// still to be accounted for.
fn of_machines(source: &Source, sources: &[Source], notes: &Notes) -> Vec<Source> {
    fn take_files(value: &mut Value, files: &mut Vec<Value>) {
        for (key, inner) in value.as_object_mut().into_iter().flatten() {
            match inner {
                Value::Array(list) if key == "files" => files.append(list),
                _ => take_files(inner, files),
            }
        }
    }
    let mut spec = source.object["spec"].clone();
    let mut files = Vec::new();
    take_files(&mut spec, &mut files);
    if files.is_empty() {
        return Vec::new();
    }
    let mut found = vec![source.standing_for(json!({"spec": spec}))];
    for file in files {
        let path = scalar(&file["path"]).unwrap_or("files".into());
        let text = content(source, sources, &file, notes);
        let other = "it has no manifest of a load balancer";
        notes.add_for(Fate::Irrelevant, source, &path, other);
        found.extend(manifests_in(source, &path, text.as_ref(), notes));
    }
    found
}

fn content(
    source: &Source,
    sources: &[Source],
    file: &Value,
    notes: &Notes,
) -> anyhow::Result<String> {
    let mut text = scalar(&file["content"]).unwrap_or_default();
    for (field, kind) in [("secret", "Secret"), ("configMap", "ConfigMap")] {
        let Some(reference) = file["contentFrom"].get(field) else { continue };
        let key = scalar(&reference["key"]).unwrap_or_default();
        let holder = source.find(sources, kind, &reference["name"]);
        let mut data = holder.map_or(BTreeMap::new(), Source::data);
        let (Some(holder), Some(found)) = (holder, data.remove(&key)) else {
            bail!("{key} of {kind} {} is not in the input: pass that too", reference["name"]);
        };
        notes.converted(holder, &key);
        text = found;
    }
    let encoding = scalar(&file["encoding"]).unwrap_or_default();
    if encoding.is_empty() {
        return Ok(text);
    }
    ensure!(encoding.ends_with("base64"), "of the encodings, only base64 and gzip+base64 are read");
    let bytes = source::base64(&text).context("its content is not base64")?;
    if encoding.starts_with("gzip") {
        input::text(flate2::read::GzDecoder::new(&bytes[..]))
    } else {
        input::text(&bytes[..])
    }
}

/// The objects in a file or a ConfigMap's entry, if it concerns a load balancer.
fn manifests_in(
    source: &Source,
    name: &str,
    text: Result<&String, &anyhow::Error>,
    notes: &Notes,
) -> Vec<Source> {
    let is_script = text.is_ok_and(|text| text.starts_with("#!")) || name.ends_with(".sh");
    let has_settings = text.is_ok_and(|text| telltale(text).is_some());
    let objects = match text {
        Ok(_) if is_script && has_settings => {
            Err("a script is not read: pass the manifest that it makes".into())
        }
        _ if is_script => return Vec::new(),
        Ok(text) if has_settings || (names_a_tool(text) && text.contains("apiVersion")) => {
            input::documents(text).and_then(input::objects).map_err(|error| format!("{error:#}"))
        }
        Err(error) if names_a_tool(name) || name.contains("manifests") => Err(format!("{error:#}")),
        _ => return Vec::new(),
    };
    match &objects {
        Ok(_) => notes.converted(source, name),
        Err(error) => notes.add_for(Fate::Skipped, source, name, error),
    }
    let origin = format!("{source}: {name}");
    objects.into_iter().flatten().map(|object| Source::new(origin.clone(), object)).collect()
}
