//! The Prometheus recorder, and the server's own measurements.

use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{MatchedPath, Request};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
const SECONDS_BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, 600.0];
/// Recorded for a client that left before the response began.
const CLIENT_LEFT: u16 = 499;

static RECORDER: LazyLock<Result<PrometheusHandle, BuildError>> = LazyLock::new(|| {
    PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS_BUCKETS)?
        .install_recorder()
});

/// Starts keeping this process's metrics for `/metrics`. Call it before anything records one.
///
/// Further calls do nothing.
pub fn install_metrics() -> io::Result<()> {
    RECORDER.as_ref().map(drop).map_err(io::Error::other)
}

/// Folds samples into their histograms, where they would otherwise pile up between scrapes.
pub async fn keep_up() -> ! {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        RECORDER.iter().for_each(PrometheusHandle::run_upkeep);
    }
}

pub async fn render() -> impl IntoResponse {
    let page = RECORDER.as_ref().map(PrometheusHandle::render).unwrap_or_default();
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}

/// A request, which is recorded when this is dropped.
struct Visit {
    route: String,
    status: u16,
    start: Instant,
}

impl Drop for Visit {
    fn drop(&mut self) {
        let (route, status, seconds) = (self.route.clone(), self.status, self.start.elapsed().as_secs_f64());
        tracing::debug!(route, status, seconds, "request");
        metrics::counter!("tandem_http_requests_total", "route" => route.clone(), "status" => status.to_string())
            .increment(1);
        metrics::histogram!("tandem_http_request_duration_seconds", "route" => route).record(seconds);
    }
}

pub async fn measure(request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).into();
    let mut visit = Visit { route, status: CLIENT_LEFT, start: Instant::now() };
    let response = next.run(request).await;
    visit.status = response.status().as_u16();
    // The body owns the visit, so that a stream is timed to its end.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _owned = &visit;
            error
        }))
    })
}
