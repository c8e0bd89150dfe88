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

/// A length of time, written in `ms`, `s`, `m` and `h`, such as `250ms` or `1m30s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

/// Each number in a span is below this.
const NUMBERS_END: u128 = 1_000_000;

/// Reads the first number of a span with its unit. Returns that in microseconds, and the rest.
fn first_part(text: &str) -> Option<(u64, &str)> {
    let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
    let number = number.parse().ok().filter(|number| (0.0..NUMBERS_END as f64).contains(number))?;
    [("ms", 1e3), ("s", 1e6), ("m", 6e7), ("h", 3.6e9)].into_iter().find_map(|(unit, scale)| {
        Some((f64::round(number * scale) as u64, rest.strip_prefix(unit)?))
    })
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut span = Duration::ZERO;
        let mut rest = text.as_str();
        loop {
            let (micros, after) = first_part(rest)
                .ok_or(format!("{text:?} is not a time like 100ms, 2s or 1m30s"))?;
            span += Duration::from_micros(micros);
            rest = after;
            if rest.is_empty() {
                return Ok(Self(span));
            }
        }
    }
}

/// The text is exact, and has one unit wherever that fits the schema.
impl From<Span> for String {
    fn from(Span(span): Span) -> Self {
        let micros = span.as_micros();
        let seconds = span.as_secs();
        if u128::from(seconds) >= NUMBERS_END {
            let rest = Span(span - Duration::from_secs(seconds / 3600 * 3600));
            format!("{}h{}", seconds / 3600, String::from(rest))
        } else if micros % 1_000_000 == 0 {
            format!("{seconds}s")
        } else if micros < 1000 * NUMBERS_END {
            format!("{}ms", micros as f64 / 1e3)
        } else if micros % 1000 == 0 {
            format!("{}s", micros as f64 / 1e6)
        } else {
            format!("{seconds}s{}ms", f64::from(span.subsec_micros()) / 1e3)
        }
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 24, "pattern": r"^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_span_is_written_exactly_and_in_numbers_that_the_schema_accepts() {
        for (text, written) in [
            ("0.333h", "1198.8s"),
            ("1m30s", "90s"),
            ("168h", "604800s"),
            ("1h0.001ms", "3600s0.001ms"),
            ("999999h59m1.5s", "999999h3541.5s"),
        ] {
            let span = Span::try_from(text.to_owned()).unwrap();
            assert_eq!(String::from(span), written);
            assert_eq!(Span::try_from(written.to_owned()), Ok(span));
        }
    }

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
