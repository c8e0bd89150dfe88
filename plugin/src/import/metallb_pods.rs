//! MetalLB's speaker and controller, which say which nodes announce and which Services are served.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::classes::{self, Scope, Served};
use super::metallb_input::GROUP;
use super::notes::{Fate, Notes};
use super::selectors::either;
use super::source::{self, Source};
use super::workload::{self, Flags, Workload};

/// The beginnings of the flags and variables that only say how MetalLB's own programs run.
const INTERNAL: [&str; 21] = [
    "METALLB_",
    "FRR",
    "GO",
    "KUBERNETES_SERVICE_",
    "MEMBER_LIST_",
    "--port",
    "--host",
    "--log-level",
    "--namespace",
    "--node-name",
    "--pod-name",
    "--deployment",
    "--ml-",
    "--tls-",
    "--cert-",
    "--disable-",
    "--webhook-",
    "--frrk8s-",
    "--metrics-",
    "--health-",
    "--bgp-debounce-",
];

fn is_speaker(container: &Value) -> bool {
    let image = workload::image(container);
    (image.contains("metallb") && image.contains("speaker"))
        || workload::variables(container).any(|name| name == "METALLB_NODE_NAME")
}

fn is_container(container: &Value) -> bool {
    let image = workload::image(container);
    is_speaker(container)
        || (image.contains("metallb") && image.contains("controller"))
        || workload::variables(container).any(|name| name == "METALLB_DEPLOYMENT")
}

fn scope(workload: &Workload, sources: &[Source], notes: &Notes) -> anyhow::Result<Scope> {
    let mut settings = workload.settings(sources, &Flags::default(), notes);
    let why = "it only says how MetalLB runs";
    settings.dismiss_prefixed(&INTERNAL, Fate::Unnecessary, why);
    settings.dismiss_all(
        &["--config", "--enable-pprof", "--pprof-bind-address"],
        Fate::Unnecessary,
        why,
    );
    if settings.is_on("--ignore-exclude-lb")? {
        let why = "a node with the label exclude-from-external-load-balancers holds an address only if no other can";
        settings.note("--ignore-exclude-lb", Fate::Changed, why);
    }
    let class = settings.text("--lb-class")?;
    if let Some(class) = &class {
        settings.note("--lb-class", Fate::ToDo, classes::ask_for(class));
    }
    Ok(Scope { classless: class.is_none(), class })
}

/// Returns the nodes that have a speaker, or nothing if a speaker was skipped.
pub fn read<'a>(
    sources: &'a [Source],
    notes: &Notes,
    served: &mut Served<'a>,
) -> Option<Vec<LabelSelector>> {
    let workloads = Workload::all(sources, "MetalLB", is_container, notes);
    match (workloads.first(), source::all(sources, GROUP, "IPAddressPool").next()) {
        (None, Some(pool)) => served.add(pool, Scope { class: None, classless: true }),
        (Some(Workload { source, .. }), None) if source.origin != source::CLUSTER => {
            let why = "its addresses are in IPAddressPools, and the input has none: pass those too";
            notes.add(Fate::ToDo, source, why);
        }
        _ => {}
    }
    let mut speakers = Vec::new();
    for workload in &workloads {
        let source = workload.source;
        if let Some(scope) = notes.attempt(source, || scope(workload, sources, notes)) {
            served.add(source, scope);
        }
        if Workload::of(source, is_speaker).is_some() {
            speakers.push(notes.attempt(source, || workload.nodes(notes)));
        }
    }
    speakers.into_iter().collect::<Option<Vec<_>>>().map(either)
}
