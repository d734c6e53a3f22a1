//! The gRPC API of `proto/inference.proto`, with the standard health and reflection services.

mod reply;
mod request;

use std::io;
use std::time::Duration;

use axum::Router;
use futures_util::stream::{self, BoxStream, StreamExt};
use tandem_proto::inference as proto;
use tandem_proto::inference::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::{Failure, MAX_BODY_BYTES, Server};
use crate::Error;
use crate::error::aside;
use crate::generate::Prepared;

/// What the paths of the health service start with.
pub const HEALTH: &str = "/grpc.health.v1.Health/";
/// OpenAI's names of parameters, and those of the `.proto` file.
const NAMES: [(&str, &str); 3] = [
    ("reasoning_effort", "reasoning"),
    ("response_format", "json_schema"),
    ("chat_template_kwargs", "template_variables"),
];

type Stream<T> = BoxStream<'static, tonic::Result<T>>;

/// And a task that keeps the health service's answers true.
pub fn routes(server: &Server) -> io::Result<(Router<Server>, impl Future<Output = !>)> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let inference = InferenceServer::new(server.clone()).max_decoding_message_size(MAX_BODY_BYTES);
    let (reporter, health) = tonic_health::server::health_reporter();
    let routes = Router::new()
        .route_service(&format!("/{SERVICE_NAME}/{{method}}"), inference)
        .route_service(&format!("{HEALTH}{{method}}"), health)
        .route_service(
            "/grpc.reflection.v1.ServerReflection/{method}",
            reflection().build_v1().map_err(io::Error::other)?,
        )
        .route_service(
            "/grpc.reflection.v1alpha.ServerReflection/{method}",
            reflection().build_v1alpha().map_err(io::Error::other)?,
        );
    Ok((routes, keep_health(server, reporter)))
}

async fn keep_health(server: &Server, reporter: HealthReporter) -> ! {
    let (mut status, mut phase, mut reported) = (server.coordinator.watch(), server.drain.watch(), None);
    loop {
        let health =
            if server.check_health().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        if reported.replace(health) != Some(health) {
            reporter.set_service_status("", health).await;
            reporter.set_service_status(SERVICE_NAME, health).await;
        }
        tokio::select! {
            Ok(()) = status.changed() => (),
            _ = phase.changed() => (),
        }
    }
}

#[tonic::async_trait]
impl Inference for Server {
    type GenerateStream = Stream<proto::Update>;
    type ChatStream = Stream<proto::Update>;
    type WatchIncidentsStream = Stream<proto::Incident>;

    async fn generate(
        &self,
        call: Request<proto::GenerateRequest>,
    ) -> tonic::Result<Response<Self::GenerateStream>> {
        self.answer(call, request::generate).await
    }

    async fn chat(&self, call: Request<proto::ChatRequest>) -> tonic::Result<Response<Self::ChatStream>> {
        self.answer(call, request::chat).await
    }

    async fn tokenize(
        &self,
        call: Request<proto::TokenizeRequest>,
    ) -> tonic::Result<Response<proto::TokenIds>> {
        let text = self.text.clone();
        let ids =
            aside(move || text.tokenize(&request::tokenize(call.into_inner())?)).await.map_err(refuse)?;
        Ok(Response::new(proto::TokenIds { ids }))
    }

    async fn get_status(&self, _: Request<proto::StatusRequest>) -> tonic::Result<Response<proto::Status>> {
        Ok(Response::new(reply::status(self.coordinator.status())))
    }

    async fn watch_incidents(
        &self,
        call: Request<proto::IncidentsRequest>,
    ) -> tonic::Result<Response<Self::WatchIncidentsStream>> {
        let start = (self.coordinator.watch(), call.get_ref().after);
        let incidents = stream::unfold(start, |(mut changes, after)| async move {
            let next = |status: &tandem_coordinator::Status| {
                status.incidents.iter().find(|incident| incident.number > after).cloned()
            };
            let incident = next(&*changes.wait_for(|status| next(status).is_some()).await.ok()?)?;
            let number = incident.number;
            Some((Ok(reply::incident(incident)), (changes, number)))
        });
        Ok(Response::new(until(deadline(&call), incidents.take_until(self.drain.stopped()).boxed())))
    }
}

impl Server {
    async fn answer<T: Send + 'static>(
        &self,
        call: Request<T>,
        read: fn(T) -> Result<crate::Request, Error>,
    ) -> tonic::Result<Response<Stream<proto::Update>>> {
        let (deadline, text) = (deadline(&call), self.text.clone());
        let prepared = aside(move || Prepared::new(&text, read(call.into_inner())?)).await.map_err(refuse)?;
        let updates = self.queue(&prepared, 0).await.map_err(refuse)?;
        let (verify, mut digest) = (self.coordinator.status().verify, proto::Digest::default());
        let updates =
            updates.map(move |update| Ok(reply::update(update.map_err(refuse)?, &mut digest, verify)));
        Ok(Response::new(until(deadline, updates.boxed())))
    }
}

fn refuse(error: Error) -> Status {
    Failure::from(error.renamed(&NAMES)).grpc()
}

/// From `grpc-timeout`, which is at most eight digits and a unit.
fn deadline<T>(call: &Request<T>) -> Option<Instant> {
    let timeout = call.metadata().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = timeout.split_at(timeout.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit * count.parse().ok()?)
}

/// Ends the stream, and so its work, even if the client is no longer there to cancel it.
fn until<T: Send + 'static>(deadline: Option<Instant>, items: Stream<T>) -> Stream<T> {
    let Some(deadline) = deadline else { return items };
    let bounded = stream::unfold(Some(items), move |items| async move {
        let mut items = items?;
        match timeout_at(deadline, items.next()).await {
            Ok(item) => Some((item?, Some(items))),
            Err(_) => Some((Err(Status::deadline_exceeded("the deadline has passed")), None)),
        }
    });
    bounded.boxed()
}
