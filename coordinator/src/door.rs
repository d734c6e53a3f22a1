//! Where workers come in, from this process or over gRPC, and where remote ones fetch weights.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tandem_model::Model;
use tandem_proto::cluster::cluster_server::{Cluster, ClusterServer};
use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{Order, PROTOCOL, Report, TensorChunk, TensorHeader, TensorName};
use tandem_transport::{Identity, control_server};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::members::{Member, News, Orders};

const CHUNK_BYTES: usize = 1 << 20;
const MAX_NAME_CHARS: usize = 64;

#[derive(Clone)]
pub struct Door {
    model: Arc<Model>,
    news: mpsc::UnboundedSender<News>,
    next_id: Arc<AtomicU64>,
}

impl Door {
    pub(crate) fn new(model: Arc<Model>, news: mpsc::UnboundedSender<News>) -> Self {
        Self { model, news, next_id: Arc::default() }
    }

    /// Takes in a worker of this process, and returns its orders.
    pub fn admit(
        &self,
        mut reports: impl Stream<Item = Report> + Send + Unpin + 'static,
    ) -> UnboundedReceiverStream<Order> {
        let (door, (orders, stream)) = (self.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            match member(reports.next().await, None) {
                Ok(member) => door.relay(member, orders, reports).await,
                Err(refusal) => tracing::error!("a local worker was refused: {refusal}"),
            }
        });
        stream.into()
    }

    /// Takes in remote workers that hold the token.
    pub async fn listen(
        self,
        listener: TcpListener,
        identity: &Identity,
    ) -> Result<(), tonic::transport::Error> {
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        control_server(identity)?.add_service(ClusterServer::new(self)).serve_with_incoming(incoming).await
    }

    async fn relay(self, member: Member, orders: Orders, mut reports: impl Stream<Item = Report> + Unpin) {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.news.send(News::Joined(id, member, orders)).ok();
        while let Some(Report { kind: Some(kind) }) = reports.next().await {
            self.news.send(News::Reported(id, kind)).ok();
        }
        self.news.send(News::Left(id)).ok();
    }
}

fn member(first: Option<Report>, host: Option<IpAddr>) -> Result<Member, String> {
    let Some(Report { kind: Some(Kind::Hello(hello)) }) = first else {
        return Err("it did not say hello".into());
    };
    if hello.protocol != PROTOCOL {
        let theirs = hello.protocol;
        return Err(format!(
            "it speaks protocol {theirs} and the coordinator {PROTOCOL}; run one version of Tandem on both"
        ));
    }
    if !(1..=MAX_NAME_CHARS).contains(&hello.name.chars().count()) || hello.name.contains(char::is_control) {
        return Err(format!("a worker's name is 1 to {MAX_NAME_CHARS} printable characters"));
    }
    let device = hello.device.filter(|device| device.bandwidth > 0.0).ok_or("it described no device")?;
    let port = u16::try_from(hello.link_port).map_err(|_| "its link port is out of range")?;
    Ok(Member {
        name: hello.name,
        device,
        address: host.map(|host| (host.to_canonical(), port).into()),
        link: hello.link,
    })
}

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[tonic::async_trait]
impl Cluster for Door {
    type JoinStream = Replies<Order>;
    type FetchStream = Replies<TensorChunk>;

    async fn join(&self, request: Request<Streaming<Report>>) -> Result<Response<Self::JoinStream>, Status> {
        let host = request.remote_addr().ok_or_else(|| Status::internal("the peer has no address"))?.ip();
        let mut reports = request.into_inner().map_while(Result::ok);
        let (orders, stream) = mpsc::unbounded_channel();
        let member = member(reports.next().await, Some(host)).map_err(|refusal| {
            tracing::warn!(%host, "a worker was refused: {refusal}");
            Status::failed_precondition(refusal)
        })?;
        tokio::spawn(self.clone().relay(member, orders, reports));
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(stream).map(Ok))))
    }

    async fn fetch(&self, request: Request<TensorName>) -> Result<Response<Self::FetchStream>, Status> {
        let model = self.model.clone();
        let read = tokio::task::spawn_blocking(move || {
            let piece = postcard::from_bytes(&request.get_ref().piece)
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
            let tensor = model.piece(&piece).map_err(|error| Status::not_found(error.to_string()))?;
            let header = TensorHeader {
                format: postcard::to_stdvec(&tensor.format()).expect("a format is one number").into(),
                rows: tensor.rows() as u64,
                columns: tensor.columns() as u64,
                hash: xxhash_rust::xxh3::xxh3_64(tensor.bytes()),
            };
            Ok::<_, Status>((Some(header), tensor.bytes().clone()))
        });
        let (mut header, bytes) = read.await.map_err(|error| Status::internal(error.to_string()))??;
        let chunks = (0..bytes.len()).step_by(CHUNK_BYTES).map(move |start| {
            Ok(TensorChunk {
                header: header.take(),
                data: bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)),
            })
        });
        Ok(Response::new(Box::pin(tokio_stream::iter(chunks))))
    }
}
