//! Where workers come in, from this process or over gRPC, and where remote ones fetch weights.

mod store;

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use store::Store;
use tandem_model::Model;
use tandem_proto::cluster::cluster_server::{Cluster, ClusterServer};
use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{Link, Order, PROTOCOL, Report, TensorChunk, TensorHeader, TensorName};
use tandem_transport::{Identity, SILENCE, advertise, control_server};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::members::{Member, News, Orders};

const MAX_NAME_CHARS: usize = 64;

#[derive(Clone)]
pub struct Door {
    store: Arc<Store>,
    news: mpsc::UnboundedSender<News>,
    next_id: Arc<AtomicU64>,
}

impl Door {
    pub(crate) fn new(model: Arc<Model>, news: mpsc::UnboundedSender<News>) -> Self {
        Self { store: Arc::new(Store::new(model)), news, next_id: Arc::default() }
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

    /// Takes in remote workers that hold the token, and lets them find this place.
    pub async fn listen(
        self,
        listener: TcpListener,
        identity: &Identity,
    ) -> Result<(), tonic::transport::Error> {
        let _advert = (listener.local_addr().and_then(|address| advertise(address, identity)))
            .inspect_err(|error| tracing::warn!("workers will need --join, as mDNS failed: {error}"));
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        control_server(identity)?.add_service(ClusterServer::new(self)).serve_with_incoming(incoming).await
    }

    async fn relay(self, member: Member, orders: Orders, mut reports: impl Stream<Item = Report> + Unpin) {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.news.send(News::Joined(id, member, orders)).ok();
        while let Some(report) = reports.next().await {
            if let Some(kind) = report.kind {
                self.news.send(News::Reported(id, kind)).ok();
            }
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
        let reports = request.into_inner().timeout(SILENCE);
        let mut reports = Box::pin(reports.map_while(|report| report.ok()?.ok()));
        let (orders, stream) = mpsc::unbounded_channel();
        // It may only have been slow, and should try again.
        let first =
            reports.next().await.ok_or_else(|| Status::unavailable("it did not say hello in time"))?;
        let member = member(Some(first), Some(host)).map_err(|refusal| {
            tracing::warn!(%host, "a worker was refused: {refusal}");
            Status::failed_precondition(refusal)
        })?;
        let measured = |link: &Link| link.latency.is_normal() && link.latency > 0.0 && link.bandwidth >= 1.0;
        if !member.link.as_ref().is_some_and(measured) {
            return Err(Status::unavailable(
                "it does not answer over UDP; check that no firewall blocks that port",
            ));
        }
        tokio::spawn(self.clone().relay(member, orders, reports));
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(stream).map(Ok))))
    }

    async fn describe(&self, request: Request<TensorName>) -> Result<Response<TensorHeader>, Status> {
        self.store.describe(request.get_ref()).await.map(Response::new)
    }

    async fn fetch(&self, request: Request<TensorName>) -> Result<Response<Self::FetchStream>, Status> {
        Ok(Response::new(Box::pin(self.store.fetch(request.get_ref()).await?.map(Ok))))
    }
}

#[cfg(test)]
mod tests {
    use tandem_proto::cluster::Hello;

    use super::*;

    #[test]
    fn a_refusal_names_both_protocol_versions() {
        let hello = Report { kind: Some(Kind::Hello(Hello { protocol: 999, ..Hello::default() })) };
        let refusal = member(Some(hello), None).err().unwrap();
        assert!(refusal.contains(&format!("protocol 999 and the coordinator {PROTOCOL}")), "{refusal}");
    }
}
