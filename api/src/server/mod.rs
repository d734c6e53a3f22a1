//! The HTTP server.

mod access;
mod failure;
mod fields;
mod metrics;
mod openai;

use std::io;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tandem_coordinator::{Coordinator, RequestError, Status};
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::access::Access;
use self::failure::Failure;
pub use self::metrics::install_metrics;
use crate::{Answer, Error, Piece, Text};

/// The largest request body. It leaves 128 bytes for each token of a 262,144-token prompt.
pub const MAX_BODY_BYTES: usize = 32 << 20;
/// How long a shutdown waits for clients to take their last bytes.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const HEALTH: &str = "/health";

#[derive(Clone)]
struct Server {
    coordinator: Coordinator,
    text: Text,
    /// Seconds since 1970.
    started: i64,
    stopping: watch::Receiver<bool>,
}

/// Answers HTTP on `listener` until `shutdown` completes; answers under way then end with an error.
///
/// Without an `api_key`, the listener must be on loopback.
pub async fn serve(
    listener: TcpListener,
    coordinator: Coordinator,
    text: Text,
    api_key: Option<String>,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    let access = Access::new(api_key.as_deref(), listener.local_addr()?)?;
    install_metrics()?;
    let (stop, mut stopping) = watch::channel(false);
    let started = jiff::Timestamp::now().as_second();
    let router = router(Server { coordinator, text, started, stopping: stopping.clone() }, access);
    // It fails only on a connection that has already closed.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let serving = axum::serve(listener, router).with_graceful_shutdown(async move {
        stopping.changed().await.ok();
    });
    let deadline = async {
        shutdown.await;
        stop.send_replace(true);
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        result = serving => result,
        () = deadline => Ok(()),
        never = metrics::keep_up() => match never {},
    }
}

fn router(server: Server, access: Access) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(openai::answer::<openai::Chat>))
        .route("/v1/completions", post(openai::answer::<openai::Completions>))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route(HEALTH, get(health))
        .route("/status", get(status))
        .route("/metrics", get(metrics::render))
        .fallback(async |uri: Uri| {
            Failure::new(StatusCode::NOT_FOUND, "not_found", format!("there is no {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(access, access::check))
        .layer(middleware::from_fn(metrics::measure))
        .with_state(server)
}

async fn health(State(server): State<Server>) -> Result<Json<Value>, Failure> {
    let status = server.coordinator.status();
    if status.state == tandem_coordinator::State::Ready {
        Ok(Json(json!({"status": "ok"})))
    } else {
        Err(Error::from(RequestError::Unavailable(status.detail)).into())
    }
}

async fn status(State(server): State<Server>) -> Json<Status> {
    Json(server.coordinator.status())
}

impl Server {
    /// The answer's next piece, or an error if the server is shutting down.
    async fn next_piece(&mut self, answer: &mut Answer) -> Option<Result<Piece, Failure>> {
        tokio::select! {
            biased;
            piece = answer.next() => Some(piece?.map_err(Failure::from)),
            _ = self.stopping.wait_for(|&stopping| stopping) => {
                let message = "the server is shutting down";
                Some(Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)))
            }
        }
    }
}
