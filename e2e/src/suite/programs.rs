//! Finding the tests in cargo's programs, and running one.

use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use strum::VariantArray;

use crate::lab::api::text;
use crate::lab::cni::{NETWORK_VARIABLE, Network};
use crate::lab::tools;

/// This is far more than any test takes on a slow machine, so that only one that hangs is ended.
const TIME_LIMIT: &str = "25m";
/// The test programs of this package that need no lab.
const WITHOUT_LAB: [&str; 2] = ["simulation", "layering"];
/// The scenarios that wait for most of a minute or longer, longest first. One that started late
/// would run on alone when all others have ended.
const LONG: &str = include_str!("../../tests/long-scenarios.txt");
/// The modules of scenarios that run beside every real network.
const ON_EVERY_NETWORK: [&str; 13] = [
    "services::",
    "clients::when",
    "dead_pods::",
    "spread::",
    "port_filter::",
    "connections::",
    "replication::",
    "egress_pods::",
    "egress_bystanders::",
    "egress_leaks::",
    "egress_moves::",
    "egress_racks::",
    "policies::",
];

#[derive(Clone)]
pub struct Test {
    program: PathBuf,
    /// The folder of the test's package.
    folder: PathBuf,
    /// The name of the test program's source, such as `scenarios`.
    target: String,
    name: String,
    pub is_scenario: bool,
    network: Option<Network>,
}

pub struct Finished {
    pub test: Test,
    pub passed: bool,
    pub output: String,
    pub time: Duration,
}

impl Test {
    pub fn title(&self) -> String {
        match self.network {
            Some(network) => format!("{network} {}", self.name),
            None => format!("{} {}", self.target, self.name),
        }
    }

    pub fn may_borrow(&self) -> bool {
        self.target == "scenarios"
    }

    /// Tests of a lower rank start first.
    pub fn rank(&self) -> usize {
        if self.target == "simulation" {
            return 0;
        }
        LONG.lines().position(|name| name == self.name).unwrap_or(usize::MAX)
    }

    pub fn run(self) -> Finished {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--verbose", TIME_LIMIT]);
        command.args(["nice", "-n", if self.is_scenario { "0" } else { "19" }]).arg(&self.program);
        command.args([&self.name, "--exact", "--nocapture"]).current_dir(&self.folder);
        command.envs(self.network.map(|network| (NETWORK_VARIABLE, network.to_string())));
        let start = Instant::now();
        let outcome = tools::attempt(&mut command, "");
        let passed = outcome.code == Some(0) && outcome.out.contains(" 1 passed");
        Finished {
            test: self,
            passed,
            output: outcome.out + &outcome.errors,
            time: start.elapsed(),
        }
    }
}

/// Every test of the test programs that cargo's messages name.
pub fn list(messages: impl BufRead) -> Result<Vec<Test>, String> {
    let mut tests = Vec::new();
    let mut is_built = false;
    for line in messages.lines() {
        let line = line.map_err(|error| format!("cannot read cargo's messages: {error}"))?;
        let message: Value = serde_json::from_str(&line)
            .map_err(|_| format!("this is no message of cargo's: {line}"))?;
        is_built |= message["reason"] == "build-finished" && message["success"] == true;
        let Some(program) = message["executable"].as_str() else { continue };
        if message["profile"]["test"] != true {
            continue;
        }
        let folder = Path::new(&text(&message["manifest_path"])).parent().unwrap().to_owned();
        let target = text(&message["target"]["name"]);
        let is_scenario = folder.ends_with("e2e")
            && message["target"]["kind"][0] == "test"
            && !WITHOUT_LAB.contains(&target.as_str());
        for line in tools::run(Command::new(program).args(["--list", "--format=terse"])).lines() {
            let name = line.trim_end_matches(": test").to_owned();
            let program = program.into();
            let folder = folder.clone();
            let target = target.clone();
            tests.push(Test { program, folder, target, name, is_scenario, network: None });
        }
    }
    if is_built { Ok(tests) } else { Err("cargo has not built the tests".into()) }
}

/// Each scenario that depends on the pods' network, once for every network that it applies to.
pub fn on_each_network(tests: &[Test]) -> Vec<Test> {
    let mut all = Vec::new();
    for &network in Network::VARIANTS {
        let own = if network.has_felix() { "calico::" } else { "kube_router::" };
        for test in tests.iter().filter(|test| test.is_scenario) {
            if ON_EVERY_NETWORK.iter().chain([&own]).any(|module| test.name.starts_with(module)) {
                all.push(Test { network: Some(network), ..test.clone() });
            }
        }
    }
    all
}
