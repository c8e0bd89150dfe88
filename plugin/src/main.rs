//! `kubectl holdfast`.

mod access;
mod bundle;
mod cilium;
mod complete;
mod doctor;
mod drill;
mod explain;
mod explain_pod;
mod explain_pool;
mod feed;
mod import;
mod leases;
mod links;
mod moves;
mod output;
mod preflight;
mod snapshot;
mod status;
mod subject;
mod tidy;
mod traffic;
mod uninstall;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use holdfast_crds::names::NAMESPACE;
use holdfast_crds::timing::Span;

use self::output::{Format, Verdict};

const EXIT_CODES: &str = "Exit codes: 0 all is well, 1 an error, 2 wrong usage, 3 something is not ready or needs attention.";

/// Shows, explains and moves Holdfast's virtual IPs.
#[derive(Parser)]
#[command(name = "kubectl-holdfast", bin_name = "kubectl holdfast", version, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The format of the output
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    access: access::Options,
}

#[derive(clap::Args)]
struct Patience {
    /// How long to wait for the result
    #[arg(long, default_value = "60s", value_parser = duration)]
    timeout: Duration,
}

#[derive(clap::Args)]
struct Consent {
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    dry_run: DryRun,
}

#[derive(clap::Args)]
struct DryRun {
    /// Only show what would be done
    #[arg(long, value_name = "HOW", num_args = 0..=1, require_equals = true, default_value = "none", default_missing_value = "client", value_parser = ["none", "client", "server"])]
    dry_run: String,
}

impl DryRun {
    fn is_set(&self) -> bool {
        self.dry_run != "none"
    }
}

#[derive(Subcommand)]
enum Command {
    /// Show pools, addresses, holders and standbys
    Status {
        /// Then print each change, with its time
        #[arg(short, long)]
        watch: bool,
        /// Show the addresses of all namespaces, as is the default without --namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
    },
    /// Say why an address is where it is or why a Service waits, and show the last moves. For a
    /// pod, say which address it leaves with
    Explain {
        /// An address, a Service as NAME or NAMESPACE/NAME, or KIND/NAME with the kind service, pod,
        /// node or pool
        subject: String,
        /// The name, if SUBJECT is only a kind
        name: Option<String>,
    },
    /// Move an address to a node, with any that must stay beside it
    Move {
        /// An address, or a Service as NAME, service/NAME or NAMESPACE/NAME
        subject: String,
        #[arg(value_parser = subject::node)]
        node: String,
        #[command(flatten)]
        patience: Patience,
        #[command(flatten)]
        dry_run: DryRun,
    },
    /// Hand a node's addresses over to other nodes, and give it no more
    Drain {
        #[arg(value_parser = subject::node)]
        node: String,
        #[command(flatten)]
        patience: Patience,
        #[command(flatten)]
        dry_run: DryRun,
        /// Then wait until the connections through the node have ended, for at most this long
        #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "168h", value_parser = duration)]
        wait_for_connections: Option<Duration>,
    },
    /// Let a drained node have addresses again. None moves back by itself
    Undrain {
        #[arg(value_parser = subject::node)]
        node: String,
    },
    /// Look for known traps, and name their cures
    Doctor,
    /// Test failover on this network with a borrowed address. No Service is disturbed
    Drill(drill::Options),
    /// Write a support bundle, which has no secrets
    Bundle {
        /// The gzipped tar to create
        file: PathBuf,
    },
    /// Print Holdfast's manifests for what kube-vip, MetalLB or Cilium is set to do. It changes nothing
    Import {
        /// A YAML or JSON file, or - for standard input. It may be repeated [default: read the
        /// cluster]
        #[arg(short, long, value_name = "FILE")]
        filename: Vec<PathBuf>,
    },
    /// Say for each address whether Holdfast is ready to take it over from another load balancer,
    /// and which ports would close
    Preflight,
    /// Remove the labels, Leases, finalizers and Service status that kube-vip or k3s's ServiceLB
    /// has left behind, and name what is left on nodes
    Tidy(Consent),
    /// Remove Holdfast and everything that it has made
    Uninstall {
        /// Leave the addresses in Services' status, for another load balancer that serves them
        /// already
        #[arg(long)]
        keep_status: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Print a shell's completions
    Completion { shell: clap_complete::Shell },
}

fn duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    Span::try_from(text.to_owned()).map(|span| span.0)
}

/// The flag's value is optional, so the next word is taken for it only if that is a time.
fn join_optional_time(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut joined = Vec::<OsString>::new();
    for word in words {
        match (joined.last_mut(), word.to_str()) {
            (Some(flag), Some(time))
                if flag == "--wait-for-connections" && duration(time).is_ok() =>
            {
                flag.push(format!("={time}"))
            }
            _ => joined.push(word),
        }
    }
    joined
}

async fn run(Arguments { command, output, access }: Arguments) -> anyhow::Result<Verdict> {
    let connect = || access.connect();
    match command {
        Command::Status { watch, all_namespaces } => {
            let namespace = access.namespace.as_deref().filter(|_| !all_namespaces);
            status::run(&connect().await?, output, namespace, watch).await
        }
        Command::Explain { subject, name } => {
            explain::run(&connect().await?, output, &subject, name.as_deref()).await
        }
        Command::Move { subject, node, patience, dry_run } => {
            moves::move_to(
                &connect().await?,
                output,
                &subject,
                &node,
                patience.timeout,
                dry_run.is_set(),
            )
            .await
        }
        Command::Drain { node, dry_run, .. } if dry_run.is_set() => {
            moves::preview_drain(&connect().await?, output, &node).await
        }
        Command::Drain { node, patience, wait_for_connections, .. } => {
            moves::drain(&connect().await?, output, &node, patience.timeout, wait_for_connections)
                .await
        }
        Command::Drill(options) => drill::run(&connect().await?, output, options).await,
        Command::Bundle { file } => bundle::run(&connect().await?, output, &file).await,
        Command::Undrain { node } => moves::undrain(&connect().await?, output, &node).await,
        Command::Doctor => doctor::run(&connect().await?, output).await,
        Command::Import { filename } if filename.is_empty() => {
            let access = connect().await?;
            import::run(import::from_cluster(&access).await?, &access.home, output)
        }
        Command::Import { filename } => {
            import::run(import::from_files(&filename)?, NAMESPACE, output)
        }
        Command::Preflight => preflight::run(&connect().await?, output).await,
        Command::Tidy(consent) => tidy::run(&connect().await?, output, consent).await,
        Command::Uninstall { keep_status, consent } => {
            uninstall::run(&connect().await?, output, keep_status, consent).await
        }
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut Arguments::command(),
                "kubectl-holdfast",
                &mut script,
            );
            output::print(&String::from_utf8_lossy(&script)).map(|()| Verdict::Well)
        }
    }
}

fn main() -> ExitCode {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    if words
        .next()
        .is_some_and(|program| program.trim_end_matches(".exe").ends_with(complete::PROGRAM))
    {
        let printed = output::print(&complete::offer(Arguments::command(), words.collect()));
        return ExitCode::from(u8::from(printed.is_err()));
    }
    let arguments = Arguments::parse_from(join_optional_time(std::env::args_os()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(run(arguments)))
    {
        Ok(Verdict::Well) => ExitCode::SUCCESS,
        Ok(Verdict::Attention) => ExitCode::from(3),
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
