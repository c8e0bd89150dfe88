//! Failover timers, and the fixed times that operator and agents agree on.

use std::borrow::Cow;
use std::time::Duration;

use kube::KubeSchema;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// How long the kernel keeps an address that its agent has stopped renewing.
pub const ADDRESS_LIFETIME: Duration = Duration::from_secs(20);
/// How long an agent's Lease lasts. Longer than the lifetime, so a dead agent's addresses are gone
/// first.
pub const AGENT_LEASE: Duration = Duration::from_secs(30);
/// How often an agent renews its Lease.
pub const AGENT_RENEWAL: Duration = Duration::from_secs(7);
/// An agent that has been silent for this long has missed two renewals. If it has died, its
/// addresses are about to lapse.
pub const AGENT_OVERDUE: Duration = Duration::from_secs(16);
/// How long a silent node keeps a freed address reserved.
pub const SILENT_NODE: Duration = Duration::from_secs(120);
/// A node keeps its place for this long without carrier or peering. The wire handles a real failure
/// sooner, and a switch or an agent that restarts should move nothing.
pub const FALTER_GRACE: Duration = Duration::from_secs(10);
/// The most addresses that one node holds, whatever its pools allow. docs/performance.md has the
/// reasons.
pub const MAX_PER_NODE: usize = 2000;

/// How fast a standby notices that the holder is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("duration(self.interval) >= duration('5ms') && duration(self.interval) <= duration('5s')").message("interval must be between 5ms and 5s"))]
#[x_kube(validation = Rule::new("duration(self.timeout) >= duration(self.interval) + duration(self.interval) && duration(self.timeout) <= duration('15s')").message("timeout (250ms unless set) must be at least twice the interval, and at most 15s"))]
pub struct Failover {
    /// Time between a standby's checks of the holder, such as `1s`. The default is `100ms`.
    #[serde(default = "default_interval")]
    pub interval: Span,
    /// Silence after which a standby takes over. The timeout must be at least twice the interval.
    /// The default is `250ms`.
    #[serde(default = "default_timeout")]
    pub timeout: Span,
}

fn default_interval() -> Span {
    Span(Duration::from_millis(100))
}

fn default_timeout() -> Span {
    Span(Duration::from_millis(250))
}

impl Default for Failover {
    fn default() -> Self {
        Self { interval: default_interval(), timeout: default_timeout() }
    }
}

/// A length of time, written in `ms`, `s`, `m` or `h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let micros = [("ms", 1e3), ("s", 1e6), ("m", 6e7), ("h", 3.6e9)].into_iter().find_map(
            |(unit, scale)| {
                let number: f64 = text.strip_suffix(unit)?.parse().ok()?;
                (0.0..1e6).contains(&number).then_some((number * scale).round() as u64)
            },
        );
        micros
            .map(|micros| Self(Duration::from_micros(micros)))
            .ok_or(format!("{text:?} is not a time like 100ms or 2s"))
    }
}

impl From<Span> for String {
    fn from(Span(span): Span) -> Self {
        match span.as_micros() {
            micros if micros % 1_000_000 == 0 => format!("{}s", span.as_secs()),
            micros => format!("{}ms", micros as f64 / 1e3),
        }
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 12, "pattern": r"^[0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_is_written_back_with_the_same_meaning() {
        for (typed, written) in [
            ("100ms", "100ms"),
            ("0.25s", "250ms"),
            ("1000ms", "1s"),
            ("1.5m", "90s"),
            ("7.5ms", "7.5ms"),
            ("1h", "3600s"),
        ] {
            assert_eq!(String::from(Span::try_from(typed.to_owned()).unwrap()), written);
        }
        for bad in ["100", "-1s", "NaNs", "1d"] {
            assert!(Span::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }
}
