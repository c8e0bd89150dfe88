//! How a Holdfast daemon starts, logs and stops.

use std::io::IsTerminal;
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args, Clone, Debug)]
pub struct Logging {
    /// How log lines are written
    #[arg(long, env = "HOLDFAST_LOG_FORMAT", value_enum, default_value = "text", global = true)]
    pub log_format: Format,
    /// The least severe lines to write: error, warn, info or debug
    #[arg(long, env = "HOLDFAST_LOG_LEVEL", default_value = "info", global = true)]
    pub log_level: LevelFilter,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
pub enum Format {
    Text,
    Json,
}

/// Runs a daemon on this thread, and turns its end into an exit code.
pub fn run(logging: &Logging, daemon: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match logging.log_format {
        Format::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Libraries log what Holdfast already reports in its own words.
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("holdfast", logging.log_level))
        .init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(daemon);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Completes on SIGTERM or SIGINT.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Reads `IP:PORT`. Brackets are optional, because a manifest cannot know the family of the node's
/// IP.
pub fn listen_address(text: &str) -> Result<std::net::SocketAddr, String> {
    let parts = text.rsplit_once(':').and_then(|(ip, port)| {
        Some((ip.trim_matches(['[', ']']).parse::<std::net::IpAddr>().ok()?, port.parse().ok()?))
    });
    parts.map(Into::into).ok_or("write an IP address and a port, such as 127.0.0.1:9641".into())
}
