//! `explain pod/NAME`: the addresses that a pod leaves with, and why.

use anyhow::Context;
use holdfast_cluster::selector::{self, PodMatcher};
use holdfast_cluster::view::{Labels, Plain, Pod};
use holdfast_crds::condition::{ENFORCED, READY};
use holdfast_crds::egress::Selection;
use holdfast_crds::{Address, Family, Reason, VipAssignment};
use serde::Serialize;
use serde_json::json;

use crate::access::{Access, Forbidden, if_allowed};
use crate::output::{Format, Verdict, table};
use crate::snapshot;

#[derive(Serialize)]
struct Row {
    address: Address,
    pool: String,
    owners: Vec<String>,
    selected: bool,
    /// The traffic that it takes, or why it takes none.
    why: String,
    /// What is wrong with an address that selects the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    /// The address is not served, so the traffic that it selects is dropped.
    dropped: bool,
    /// Some of that traffic may leave with the address of a node.
    #[serde(skip)]
    leaks: bool,
}

fn list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn traffic(selection: &Selection) -> String {
    let is_everything = selection.destinations.iter().any(|net| net.prefix_len() == 0);
    let mut text = format!(
        "to {}",
        if is_everything {
            "everything outside the cluster".into()
        } else {
            list(&selection.destinations)
        }
    );
    for (what, items) in [
        ("except", list(&selection.excluded_destinations)),
        ("on", list(&selection.ports)),
        ("from", list(&selection.source_ports)),
    ] {
        if !items.is_empty() {
            text += &format!(" {what} {items}");
        }
    }
    if is_everything && !selection.by_cilium {
        text += ", also through a Service that leads there";
    }
    text
}

fn objection(
    pod: &Pod,
    namespace: &Labels,
    address: Address,
    selection: &Selection,
) -> Option<String> {
    let matcher = PodMatcher::new(selection);
    let has_family =
        pod.ips().next().is_none() || pod.ips().any(|ip| Family::of(ip) == address.family());
    if let Some(exemption) = selector::exemption(pod) {
        Some(exemption.into())
    } else if !matcher.matches_namespace(namespace) {
        Some("its namespaceSelector does not match the pod's namespace".into())
    } else if !matcher.matches_pod(&pod.metadata.labels) {
        Some("its podSelector does not match the pod's labels".into())
    } else {
        (!has_family).then(|| format!("the pod has no {} address", address.family()))
    }
}

/// The addresses that select pods, in the order in which they win.
fn rows(pod: &Pod, namespace: &Labels, mut assignments: Vec<VipAssignment>) -> Vec<Row> {
    assignments.sort_by_cached_key(|found| found.spec.egress_rank());
    let mut rows = Vec::new();
    let mut earlier = Vec::<(Address, &Selection)>::new();
    for found in assignments.iter().filter(|found| !found.spec.freed) {
        let (Some(selection), address) =
            (found.spec.settings.egress.as_deref(), found.spec.address)
        else {
            continue;
        };
        let objection = objection(pod, namespace, address, selection);
        let selected = objection.is_none();
        let mut why = objection.unwrap_or_else(|| traffic(selection));
        if let Some((first, _)) =
            earlier.iter().find(|(_, first)| selected && first.overlaps(selection))
        {
            why += &format!(", unless {first} takes it first");
        }
        earlier.extend(selected.then_some((address, selection)));
        let failing = [READY, ENFORCED]
            .into_iter()
            .filter_map(|kind| found.condition(kind))
            .find(|said| selected && !said.is_true());
        let problem = failing.map(|said| format!("{} ({})", said.message, said.reason));
        rows.push(Row {
            address,
            pool: found.spec.pool.clone(),
            owners: found.spec.owners.clone(),
            selected,
            why,
            problem,
            dropped: failing.is_some_and(|said| said.kind == READY),
            leaks: failing.is_some_and(|said| said.kind != READY && !said.is(Reason::Overlap)),
        });
    }
    rows
}

/// What happens to the pod's traffic now, the worst first.
fn headline(pod: &str, rows: &[Row]) -> String {
    let sources = |test: fn(&Row) -> bool| {
        list(&Vec::from_iter(
            rows.iter().filter(|row| row.selected && test(row)).map(|row| row.address),
        ))
    };
    let sentences = [
        (
            sources(|row| row.dropped),
            format!(
                "Traffic of pod {pod} is dropped, because it must leave with an address that is not served:"
            ),
        ),
        (
            sources(|row| row.leaks),
            format!("Traffic of pod {pod} may leave with another source than"),
        ),
        (sources(|row| !row.dropped && !row.leaks), format!("Pod {pod} leaves with")),
    ];
    let said = sentences.iter().filter(|(addresses, _)| !addresses.is_empty());
    let text: String = said.map(|(addresses, start)| format!("{start} {addresses}.\n")).collect();
    if text.is_empty() {
        format!(
            "No egress entry selects pod {pod}, so its CNI decides which address it leaves with.\n"
        )
    } else {
        text
    }
}

pub async fn run(
    access: &Access,
    format: Format,
    namespace: &str,
    name: &str,
) -> anyhow::Result<Verdict> {
    let pod = access.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}")).await?;
    let pod: Pod = serde_json::from_value(
        pod.with_context(|| format!("there is no pod {name} in namespace {namespace}"))?,
    )?;
    let labels = match if_allowed(access.get(&format!("/api/v1/namespaces/{namespace}")).await)? {
        Some(found) => serde_json::from_value::<Plain>(found)?.metadata.labels,
        None => {
            eprintln!(
                "warning: namespace {namespace} cannot be read, so only its name is matched against selectors"
            );
            selector::only_name(namespace)
        }
    };
    let assignments =
        snapshot::assignments(access).await.map_err(|error| match error.is::<Forbidden>() {
            true => {
                error.context("ask an administrator to add you to `viewers` in Holdfast's chart")
            }
            false => error,
        })?;
    let rows = rows(&pod, &labels, assignments);
    let text = || {
        let mut text = headline(&format!("{namespace}/{name}"), &rows);
        let line = |row: &Row| {
            [
                row.address.to_string(),
                row.pool.clone(),
                row.owners.join(","),
                format!("{}: {}", if row.selected { "yes" } else { "no" }, row.why),
            ]
        };
        if !rows.is_empty() {
            text += &table(["ADDRESS", "POOL", "OWNER", "SELECTED"], rows.iter().map(line));
        }
        for row in &rows {
            text.extend(
                row.problem.as_ref().map(|problem| format!("{}: {problem}\n", row.address)),
            );
        }
        text
    };
    format.show(
        &json!({"pod": format!("{namespace}/{name}"), "node": pod.spec.node_name, "egress": rows}),
        text,
    )?;
    Ok(Verdict::of(rows.iter().all(|row| row.problem.is_none())))
}
