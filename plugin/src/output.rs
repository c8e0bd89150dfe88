//! Results go to standard output, and progress and questions to standard error.

use std::io::Write;

use serde::Serialize;

use crate::Consent;

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    /// Text, with more columns
    Wide,
    Json,
    Yaml,
}

pub enum Verdict {
    Well,
    Attention,
}

impl Verdict {
    pub fn of(well: bool) -> Self {
        if well { Self::Well } else { Self::Attention }
    }
}

/// The reader of standard output has had enough, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct Closed;

pub fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => Ok(result?),
    }
}

impl Format {
    pub fn render(
        self,
        data: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> anyhow::Result<String> {
        Ok(match self {
            Self::Text | Self::Wide => text(),
            Self::Json => serde_json::to_string_pretty(data)? + "\n",
            Self::Yaml => serde_saphyr::to_string(data)?,
        })
    }

    pub fn show(self, data: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        print(&self.render(data, text)?)
    }
}

/// Columns as kubectl prints them.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let filled = rows
        .into_iter()
        .map(|row| row.map(|cell| if cell.is_empty() { "<none>".into() } else { cell }));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(filled).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].len() + 3).max().unwrap_or_default()
    });
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

impl Consent {
    /// Shows the steps, and returns whether to take them.
    pub fn obtain(&self, format: Format, steps: &[String]) -> anyhow::Result<bool> {
        format.show(&serde_json::json!({"steps": steps}), || {
            steps.iter().map(|step| format!("- {step}\n")).collect()
        })?;
        if self.yes || self.dry_run.is_set() {
            return Ok(!self.dry_run.is_set());
        }
        eprint!("Go ahead? [y/N] ");
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        anyhow::ensure!(
            ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
            "nothing was changed: answer y, or give --yes"
        );
        Ok(true)
    }
}
