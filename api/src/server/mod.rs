//! The server: OpenAI's and Anthropic's protocols, gRPC and the page, all on one port.

mod access;
mod anthropic;
mod drain;
mod failure;
mod fields;
mod grpc;
mod listener;
mod metrics;
mod openai;
mod page;

use std::io;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};
use tandem_coordinator::{Coordinator, Incident, RequestError, Status};
use tokio::net::TcpListener;

use self::access::Access;
use self::drain::{Drain, Updates};
use self::failure::{Failure, Protocol};
pub use self::listener::Tls;
pub use self::metrics::install_metrics;
use crate::generate::Prepared;
use crate::{Error, Text};

/// The largest request body. It leaves 128 bytes for each token of a 262,144-token prompt.
pub const MAX_BODY_BYTES: usize = 32 << 20;
/// How long a shutdown waits for clients to take their last bytes.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const HEALTH: &str = "/health";

#[derive(Default)]
pub struct Settings {
    /// Without one, the listener must be on loopback.
    pub api_key: Option<String>,
    pub tls: Option<Tls>,
    /// How long the answers that are under way at a shutdown may still take.
    pub drain: Duration,
}

#[derive(Clone)]
struct Server {
    coordinator: Coordinator,
    text: Text,
    started: jiff::Timestamp,
    drain: Drain,
}

/// Answers on `listener` until a `signal` completes, and then drains. A second signal cuts that short.
pub async fn serve<F: Future<Output = ()>>(
    listener: TcpListener,
    coordinator: Coordinator,
    text: Text,
    settings: Settings,
    signal: impl Fn() -> F,
) -> io::Result<()> {
    let access = Access::new(settings.api_key.as_deref(), listener.local_addr()?)?;
    install_metrics()?;
    let server = Server { coordinator, text, started: jiff::Timestamp::now(), drain: Drain::default() };
    let (grpc, keep_health) = grpc::routes(&server)?;
    let router = router(server.clone(), grpc, access);
    let serving = listener::listen(listener, settings.tls, router, server.drain.stopped());
    let shutdown = async {
        signal().await;
        server.drain.run(settings.drain, signal()).await;
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        () = serving => Ok(()),
        () = shutdown => Ok(()),
        never = keep_health => match never {},
        never = metrics::keep_up() => match never {},
    }
}

fn router(server: Server, grpc: Router<Server>, access: Access) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(openai::answer::<openai::Chat>))
        .route("/v1/completions", post(openai::answer::<openai::Completions>))
        .route(anthropic::MESSAGES, post(anthropic::answer))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route(HEALTH, get(health))
        .route("/status", get(status))
        .route("/metrics", get(metrics::render))
        .merge(page::routes())
        .merge(grpc)
        .fallback(async |request: Request| {
            let message = format!("there is no {}", request.uri().path());
            Failure::new(StatusCode::NOT_FOUND, "not_found", message).respond(Protocol::of(&request))
        })
        .method_not_allowed_fallback(async |request: Request| {
            let message = format!("{} does not take {}", request.uri().path(), request.method());
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
                .respond(Protocol::of(&request))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(access, access::check))
        .layer(middleware::from_fn(metrics::measure))
        .with_state(server)
}

async fn health(State(server): State<Server>) -> Result<Json<Value>, Failure> {
    server.check_health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn status(State(server): State<Server>) -> Json<Status> {
    Json(server.coordinator.status())
}

async fn models(server: State<Server>) -> Json<Value> {
    let Json(model) = model(server).await;
    Json(
        json!({"object": "list", "data": [model], "has_more": false, "first_id": model["id"], "last_id": model["id"]}),
    )
}

/// Every name is a name of the one model. It has OpenAI's fields, and then Anthropic's.
async fn model(State(server): State<Server>) -> Json<Value> {
    let status = server.coordinator.status();
    Json(json!({
        "id": status.model,
        "object": "model",
        "created": server.started.as_second(),
        "owned_by": "tandem",
        "max_model_len": status.context,
        "type": "model",
        "display_name": status.model,
        "created_at": format!("{:.0}", server.started),
    }))
}

/// Comments keep the connection open while a long prompt is read or a fault is repaired.
fn event_stream(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, !>)).keep_alive(KeepAlive::default()).into_response()
}

impl Server {
    fn check_health(&self) -> Result<(), Error> {
        self.drain.check()?;
        match self.coordinator.status() {
            Status { state: tandem_coordinator::State::Ready, .. } => Ok(()),
            Status { detail, .. } => Err(RequestError::Unavailable(detail).into()),
        }
    }

    async fn queue(&self, prepared: &Prepared, index: u64) -> Result<Updates, Error> {
        self.drain.admit(prepared.queue(&self.coordinator, &self.text, index)).await
    }

    /// The verdict that a finished response carries over HTTP.
    fn integrity(&self, repairs: &[Incident]) -> Value {
        json!({"verify": self.coordinator.status().verify, "repairs": repairs})
    }
}
