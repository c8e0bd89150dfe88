//! A metric as data, so that deciding code can report one.

pub type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub values: Values,
}

#[derive(Debug)]
pub enum Values {
    Gauge(Vec<(Labels, f64)>),
    /// The name gets `_total` added.
    Counter(Vec<(Labels, f64)>),
    Histogram(Vec<(Labels, Histogram)>),
}

impl Metric {
    pub fn gauge(
        name: &'static str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) -> Self {
        Self { name, help, values: Values::Gauge(samples.into_iter().collect()) }
    }

    pub fn counter(
        name: &'static str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) -> Self {
        Self { name, help, values: Values::Counter(samples.into_iter().collect()) }
    }
}

#[derive(Clone, Debug)]
pub struct Histogram {
    pub sum: f64,
    /// Each bucket's upper bound, and how many values lie between that and the one before.
    pub buckets: Vec<(f64, u64)>,
}

impl Histogram {
    pub fn new(bounds: &[f64]) -> Self {
        Self {
            sum: 0.0,
            buckets: bounds.iter().chain([&f64::INFINITY]).map(|bound| (*bound, 0)).collect(),
        }
    }

    pub fn observe(&mut self, value: f64) {
        self.sum += value;
        if let Some((_, count)) = self.buckets.iter_mut().find(|(bound, _)| value <= *bound) {
            *count += 1;
        }
    }
}

/// The labels that name the first of an address's Services, which are given as `namespace/name`.
pub fn service_labels(services: &[String]) -> Labels {
    let (namespace, name) =
        services.first().and_then(|key| key.split_once('/')).unwrap_or_default();
    vec![("service_namespace", namespace.into()), ("service_name", name.into())]
}
