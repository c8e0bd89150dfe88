//! A metric as data, so that deciding code can report one.

pub type Labels = Vec<(&'static str, String)>;

/// One metric and its samples.
#[derive(Debug)]
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    /// A counter's name gets `_total` added. Any other metric is a gauge.
    pub is_counter: bool,
    pub samples: Vec<(Labels, f64)>,
}

impl Metric {
    pub fn gauge(name: &'static str, help: &'static str, samples: impl IntoIterator<Item = (Labels, f64)>) -> Self {
        Self { name, help, is_counter: false, samples: samples.into_iter().collect() }
    }

    pub fn counter(name: &'static str, help: &'static str, samples: impl IntoIterator<Item = (Labels, f64)>) -> Self {
        Self { is_counter: true, ..Self::gauge(name, help, samples) }
    }
}
