//! `bundle`.

mod archive;
mod contents;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::future::{join, join_all};
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_crds::names;
use kube::api::ListParams;
use serde_json::{Value, json};

pub use self::archive::Archive;
use self::archive::Summary;
use crate::access::{Access, path};
use crate::explain;
use crate::output::{Format, Verdict};
use crate::snapshot::Snapshot;

/// All nodes are asked at once, so this is also the longest that all dead ones cost together.
const NODE_ANSWERS: Duration = Duration::from_secs(4);
const LOG_LINES: u32 = 5000;
const AGENT: &str = "holdfast-agent";
const PROGRAMS: [&str; 3] = [AGENT, "holdfast-operator", "holdfast-bootstrap"];

/// A file's name, with its text or with the cause for which there is none.
type Piece = (String, anyhow::Result<String>);

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn program(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"]["app.kubernetes.io/name"])
}

fn pod_path(pod: &Value) -> String {
    format!(
        "/api/v1/namespaces/{}/pods/{}",
        text(&pod["metadata"]["namespace"]),
        text(&pod["metadata"]["name"])
    )
}

async fn fetch(access: &Access, path: String) -> anyhow::Result<String> {
    let answer = tokio::time::timeout(NODE_ANSWERS, access.text(&path)).await;
    answer.map_err(|_| anyhow!("no answer in {NODE_ANSWERS:?}"))?
}

async fn logs(access: &Access, pods: &[&Value]) -> Vec<Piece> {
    let mut wanted = Vec::new();
    for pod in pods {
        let name =
            format!("logs/{}/{}", text(&pod["spec"]["nodeName"]), text(&pod["metadata"]["name"]));
        let path = format!("{}/log?tailLines={LOG_LINES}", pod_path(pod));
        if pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0) {
            wanted.push((format!("{name}.previous.log"), format!("{path}&previous=true")));
        }
        wanted.push((format!("{name}.log"), path));
    }
    join_all(wanted.into_iter().map(async |(name, path)| (name, fetch(access, path).await))).await
}

/// The agent answers only for a token that it sees on its Node.
async fn describe_node(access: &Access, node: &str, pods: &[&Value]) -> anyhow::Result<String> {
    let agents = pods.iter().filter(|pod| program(pod) == AGENT && pod["spec"]["nodeName"] == node);
    let pod =
        agents.max_by_key(|pod| pod["status"]["phase"] == "Running").context("it has no agent")?;
    let port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        .as_u64()
        .context("its agent's pod has no port")?;
    let token = format!("{:032x}", fastrand::u128(..));
    let annotate = |token: Option<&str>| {
        access.call(
            Kind::Node
                .named(node)
                .patch(json!({"metadata": {"annotations": {names::BUNDLE: token}}})),
        )
    };
    annotate(Some(&token)).await?;
    let answer = tokio::select! {
        answer = fetch(access, format!("{}:{port}/proxy/node/{token}", pod_path(pod))) => answer,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    annotate(None).await?;
    answer
}

/// The objects by the plurals of their kinds, and the kinds that could not be listed.
async fn objects(access: &Access) -> (BTreeMap<&'static str, Vec<Value>>, Vec<Piece>) {
    let lists = contents::PARTS.iter().map(async |part| {
        let selector = ListParams::default().fields(&part.selector.replace("HOME", &access.home));
        (part, access.try_list::<Value>(&path(part.kind), selector).await)
    });
    let mut objects = BTreeMap::<_, Vec<_>>::new();
    let mut failures = Vec::new();
    for (part, list) in join_all(lists).await {
        let plural = part.kind.names().2;
        match list {
            Ok(list) => objects
                .entry(plural)
                .or_default()
                .extend(list.iter().flatten().map(|object| part.redact(object))),
            Err(error) => failures.push((archive::objects_file(plural), Err(error))),
        }
    }
    (objects, failures)
}

async fn versions(access: &Access, pods: &[&Value]) -> BTreeMap<String, String> {
    let server = access.get("/version").await.ok().flatten().unwrap_or_default();
    let images = pods
        .iter()
        .map(|pod| (text(&pod["metadata"]["name"]), text(&pod["spec"]["containers"][0]["image"])));
    let own = [
        ("kubectl-holdfast", env!("CARGO_PKG_VERSION")),
        ("kube-apiserver", text(&server["gitVersion"])),
    ];
    images.chain(own).map(|(name, version)| (name.into(), version.into())).collect()
}

pub async fn run(access: &Access, format: Format, file: &Path) -> anyhow::Result<Verdict> {
    ensure!(access.archive().is_none(), "a bundle is made from a cluster: leave --bundle out");
    ensure!(!file.exists(), "{} exists already: name another file", file.display());
    let (snapshot, (objects, mut pieces)) = join(Snapshot::take(access), objects(access)).await;
    let snapshot = snapshot?;
    let is_ours = |pod: &&Value| {
        PROGRAMS.contains(&program(pod))
            && [&access.home, "kube-system"].contains(&text(&pod["metadata"]["namespace"]))
    };
    let pods: Vec<_> = objects.get("pods").into_iter().flatten().filter(is_ours).collect();
    let nodes = snapshot.nodes.iter().map(async |node| {
        (format!("nodes/{}.txt", node.name()), describe_node(access, node.name(), &pods).await)
    });
    let (nodes, logs) = join(join_all(nodes), logs(access, &pods)).await;
    pieces.extend(nodes.into_iter().chain(logs));

    let mut summary = Summary {
        date: snapshot.leases.calendar.seconds(Duration::ZERO),
        namespace: access.home.clone(),
        operator_running: snapshot.leases.has_operator,
        versions: versions(access, &pods).await,
        missing: BTreeMap::new(),
    };
    let mut files = BTreeMap::from([("moves.txt".to_owned(), explain::all_moves(&snapshot))]);
    for (plural, list) in &objects {
        files.insert(archive::objects_file(plural), serde_json::to_string_pretty(list)?);
    }
    for (name, piece) in pieces {
        match piece {
            Ok(text) => files.insert(name, text),
            Err(error) => summary.missing.insert(name, format!("{error:#}")),
        };
    }
    let output =
        File::create_new(file).with_context(|| format!("cannot create {}", file.display()))?;
    archive::write(output, &summary, files)?;
    format.show(&json!({"file": file, "missing": summary.missing}), || {
        let missing =
            summary.missing.iter().map(|(name, cause)| format!("{name} is missing: {cause}\n"));
        missing.collect::<String>() + &format!("Wrote {}.\n", file.display())
    })?;
    Ok(Verdict::of(summary.missing.is_empty()))
}
