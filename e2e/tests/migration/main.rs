//! docs/migrating.md against the real kube-vip, MetalLB and Cilium, under traffic, by
//! `make test-migration`.

mod cilium;
mod kube_vip;
mod metallb;
mod witness;

use holdfast_e2e::lab::sandbox::WORK;
use holdfast_e2e::lab::{AGENT, Lab, OPERATOR, manual, tools};

fn block(heading: &str, place: usize) -> String {
    manual::blocks_under("docs/migrating.md", heading, "sh").swap_remove(place)
}

/// Runs a block of the page's commands. Exit code 3 only asks the reader to look at the notes.
fn run(lab: &Lab, block: &str) {
    let outcome = tools::attempt(lab.api.command(block).current_dir(WORK), "");
    eprintln!("{block}{}{}", outcome.out, outcome.errors);
    assert!(matches!(outcome.code, Some(0 | 3)), "{block}: {outcome:?}");
}

fn run_block(lab: &Lab, heading: &str, place: usize) {
    run(lab, &block(heading, place));
}

fn apply_pools(lab: &Lab) {
    lab.api.kubectl(&format!("apply -f {WORK}/holdfast.yaml"));
}

/// Runs a command that uninstalls Holdfast. No kubelet stops the pods that it deletes.
fn uninstall(lab: &Lab, command: &str) {
    for node in lab.operators() {
        lab.run.stop(node, OPERATOR);
    }
    lab.api.shell(&command.replace("uninstall", "uninstall --yes"));
    for node in &lab.nodes {
        lab.run.stop(node, AGENT);
    }
}
