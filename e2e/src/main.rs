use std::process::ExitCode;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_e2e::lab::{cilium, metallb, pods, sandbox, wait};
use holdfast_e2e::{bench, demo, sim, soak, suite};

/// Runs Holdfast's tests, demo, benchmark, soak test and simulation. The Makefile has a target for
/// each.
#[derive(Parser)]
enum Command {
    /// Run the tests that `cargo test --no-run --message-format=json` names on standard input
    Suite(suite::Options),
    /// Serve a Service, kill its holder, and show what happens
    Demo {
        /// Afterwards, open a shell in the lab
        #[arg(long)]
        keep: bool,
    },
    /// Measure failover, speed and memory
    Bench {
        /// The parts to run [default: all]
        #[arg(value_parser = PossibleValuesParser::new(bench::PARTS.map(|part| part.0)))]
        parts: Vec<String>,
    },
    /// Check the promises under churn and random faults
    Soak {
        #[arg(long, default_value_t = 30)]
        minutes: u64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// Check the source of pods' egress, and not Services
        #[arg(long)]
        egress: bool,
    },
    /// Run random schedules in virtual time, and shrink those that fail
    Simulate {
        #[arg(long, default_value_t = 0)]
        first: u64,
        #[arg(long, default_value_t = 100_000)]
        count: u64,
    },
    /// Print every step of a schedule
    Replay {
        #[arg(value_parser = |text: &str| serde_json::from_str::<sim::Schedule>(text))]
        schedule: sim::Schedule,
    },
    /// Say what CILIUM_DIR lacks for the tests with the real Cilium
    CheckCilium,
    /// Say what METALLB_DIR lacks for the tests with the real MetalLB
    CheckMetallb,
    /// Answer as a pod of the lab does
    #[command(hide = true)]
    Serve { name: String, at: std::net::SocketAddr },
    /// Stand in for Cilium's agent on one of the lab's nodes
    #[command(hide = true)]
    CiliumStandIn(cilium::stand_in::Options),
}

fn main() -> ExitCode {
    let arguments = std::env::args().skip(1);
    let succeeded = match Command::parse() {
        Command::Suite(options) => sandbox::program(arguments, || {
            if let Err(error) = suite::run(&options) {
                eprintln!("{error}");
                std::process::exit(1);
            }
        }),
        Command::Demo { keep } => sandbox::program(arguments, || demo::run(keep)),
        Command::Soak { minutes, seed, egress } => {
            let run = if egress { soak::egress::run } else { soak::run };
            sandbox::program(arguments, || run(wait::seconds(60 * minutes), seed))
        }
        Command::Bench { parts } => {
            let chosen = bench::PARTS
                .into_iter()
                .filter(|(name, _)| parts.is_empty() || parts.iter().any(|part| part == name));
            chosen
                .filter(|(name, part)| {
                    !sandbox::program(["bench", name].map(String::from), || bench::run(*part))
                })
                .count()
                == 0
        }
        Command::Simulate { first, count } => {
            let sim::Exploration { failures, known } =
                sim::explore(first..first + count, Safeguards::ALL, 12);
            for (name, met) in &known {
                println!("known fault, in {met} schedules: {name}");
            }
            for (schedule, broken) in failures.iter() {
                println!("{broken}\n  make replay SCHEDULE='{schedule}'");
            }
            if failures.is_empty() {
                let but = if known.is_empty() { "" } else { ", but for those known faults" };
                println!("{count} schedules kept the promises{but}.");
            }
            failures.is_empty()
        }
        Command::Replay { schedule } => sim::run(&schedule, Safeguards::ALL, true).is_ok(),
        Command::CheckCilium => {
            cilium::real::folder().inspect_err(|missing| eprintln!("{missing}")).is_ok()
        }
        Command::CheckMetallb => {
            metallb::folder().inspect_err(|missing| eprintln!("{missing}")).is_ok()
        }
        Command::Serve { name, at } => {
            sandbox::require_descendant();
            pods::serve_here(&name, at);
            loop {
                std::thread::park();
            }
        }
        Command::CiliumStandIn(options) => {
            cilium::stand_in::run(options);
            false
        }
    };
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
