//! `/healthz`, `/readyz` and `/metrics`. Every answer comes from the program's main loop, so a
//! stuck loop shows.

use std::net::SocketAddr;
use std::time::Duration;

pub use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, oneshot};

use crate::metric::{Histogram, Metric, Values};

const ANSWER_WITHIN: Duration = Duration::from_secs(3);
const BIND_AGAIN: Duration = Duration::from_secs(5);

impl Collector for Metric {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let kind = match self.values {
            Values::Gauge(_) => MetricType::Gauge,
            Values::Counter(_) => MetricType::Counter,
            Values::Histogram(_) => MetricType::Histogram,
        };
        let mut family = encoder.encode_descriptor(self.name, self.help, None, kind)?;
        match &self.values {
            Values::Gauge(samples) => {
                for (labels, value) in samples {
                    ConstGauge::new(*value).encode(family.encode_family(labels)?)?;
                }
            }
            Values::Counter(samples) => {
                for (labels, value) in samples {
                    ConstCounter::new(*value).encode(family.encode_family(labels)?)?;
                }
            }
            Values::Histogram(samples) => {
                for (labels, Histogram { sum, buckets }) in samples {
                    let count = buckets.iter().map(|(_, count)| count).sum();
                    family
                        .encode_family(labels)?
                        .encode_histogram::<NoLabelSet>(*sum, count, buckets, None)?;
                }
            }
        }
        Ok(())
    }
}

pub enum Question {
    /// Answered with what the program still waits for, if anything.
    Ready(oneshot::Sender<Option<&'static str>>),
    Metrics(oneshot::Sender<Vec<Metric>>),
}

impl Question {
    pub fn answer(self, waits_for: Option<&'static str>, metrics: impl FnOnce() -> Vec<Metric>) {
        // The HTTP client may have disconnected.
        match self {
            Self::Ready(asker) => {
                let _ = asker.send(waits_for);
            }
            Self::Metrics(asker) => {
                let _ = asker.send(metrics());
            }
        }
    }
}

/// Serves until the program ends. A port that is taken is tried again: addresses matter more than
/// metrics.
pub fn serve(address: SocketAddr, more: Router) -> mpsc::Receiver<Question> {
    let (main_loop, questions) = mpsc::channel(8);
    let routes = Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics));
    tokio::spawn(async move {
        let mut warned = false;
        let listener = loop {
            match tokio::net::TcpListener::bind(address).await {
                Ok(listener) => break listener,
                Err(error) if !std::mem::replace(&mut warned, true) => {
                    tracing::warn!(%address, %error, "cannot serve health and metrics yet: free the port, or change --listen");
                }
                Err(_) => {}
            }
            tokio::time::sleep(BIND_AGAIN).await;
        };
        axum::serve(listener, routes.with_state(main_loop).merge(more)).await
    });
    questions
}

type MainLoop = State<mpsc::Sender<Question>>;
type Refusal = (StatusCode, String);

async fn ask<T>(
    State(main_loop): MainLoop,
    question: fn(oneshot::Sender<T>) -> Question,
) -> Result<T, Refusal> {
    let (asker, answer) = oneshot::channel();
    let answer = tokio::time::timeout(ANSWER_WITHIN, async {
        main_loop.send(question(asker)).await.ok()?;
        answer.await.ok()
    });
    answer
        .await
        .ok()
        .flatten()
        .ok_or((StatusCode::SERVICE_UNAVAILABLE, "the main loop does not answer\n".into()))
}

async fn healthz(main_loop: MainLoop) -> Result<&'static str, Refusal> {
    ask(main_loop, Question::Ready).await.map(|_| "ok\n")
}

async fn readyz(main_loop: MainLoop) -> Result<&'static str, Refusal> {
    match ask(main_loop, Question::Ready).await? {
        None => Ok("ok\n"),
        Some(what) => Err((StatusCode::SERVICE_UNAVAILABLE, format!("waiting for {what}\n"))),
    }
}

async fn metrics(main_loop: MainLoop) -> Result<impl IntoResponse, Refusal> {
    let mut registry = Registry::default();
    let mut text = String::new();
    for metric in ask(main_loop, Question::Metrics).await? {
        registry.register_collector(Box::new(metric));
    }
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    ))
}
