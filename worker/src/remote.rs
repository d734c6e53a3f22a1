//! The workers of a process whose coordinator is another.

mod cache;
mod supply;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use cache::Cache;
use futures_util::{StreamExt, future, stream};
use supply::Supply;
use tandem_proto::cluster::cluster_client::ClusterClient;
use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{Link, Report};
use tandem_transport::{DialError, HEARTBEAT, Identity, LinkSpeed, Node, Traffic, dial, discover, facing};
use tokio::sync::watch;
use tokio_stream::wrappers::IntervalStream;
use tonic::transport::Channel;

use crate::{Error, Result, Worker};

const RETRY: Duration = Duration::from_millis(500);

/// Serves the coordinator at `address` (HOST:PORT), or else the one on the local network, and joins again whenever
/// it goes away. Returns only if trying again cannot help.
pub async fn join(
    workers: &[Worker],
    address: Option<&str>,
    identity: Arc<Identity>,
    cache: Option<Cache>,
) -> Result<!> {
    let mut last_problem = String::new();
    loop {
        let attend = async { Visit::begin(address, &identity).await?.attend(workers, cache.as_ref()).await };
        let problem = match attend.await {
            Ok(()) => {
                last_problem.clear();
                "the coordinator has gone".into()
            }
            // Anyone on the network can answer a search, and must not be able to stop a worker by it.
            Err(error @ Error::Dial(DialError::WrongToken(_))) if address.is_some() => return Err(error),
            Err(error @ Error::Refused(_)) => return Err(error),
            Err(error) => error.to_string(),
        };
        if problem != last_problem {
            tracing::warn!("{problem}; trying again until it is there");
            last_problem = problem;
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn find(name: Option<&str>, identity: &Arc<Identity>) -> Result<Vec<SocketAddr>> {
    let Some(name) = name else {
        let identity = identity.clone();
        let found = tokio::task::spawn_blocking(move || discover(&identity)).await;
        return Ok(found.map_err(|error| Error::Other(error.to_string()))??);
    };
    let addresses = tokio::net::lookup_host(name).await;
    Ok(addresses.map_err(|error| Error::Other(format!("cannot look up {name}: {error}")))?.collect())
}

/// One time that this process is connected to a coordinator.
struct Visit {
    address: SocketAddr,
    orders: ClusterClient<Channel>,
    weights: ClusterClient<Channel>,
    node: Node,
    /// Absent if UDP does not get through. The coordinator then refuses, but first compares versions.
    link: Option<Link>,
    /// Set when any worker's membership ends, as all then join again together.
    over: watch::Sender<bool>,
}

impl Visit {
    async fn begin(name: Option<&str>, identity: &Arc<Identity>) -> Result<Self> {
        let calls = find(name, identity).await?.into_iter().map(|address| async move {
            let [orders, weights] =
                [Traffic::Orders, Traffic::Weights].map(|kind| dial(address, identity, kind));
            future::try_join(orders, weights).await.map(|channels| (address, channels))
        });
        let mut failure = Error::Other("the coordinator has no address".into());
        for call in calls {
            match call.await {
                Ok((address, channels)) => return Self::over(address, channels, identity).await,
                Err(_) if matches!(failure, Error::Dial(DialError::WrongToken(_))) => (),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }

    async fn over(address: SocketAddr, channels: (Channel, Channel), identity: &Identity) -> Result<Self> {
        let node = facing(address).and_then(|host| Node::bind((host, 0).into(), identity));
        let node = node.map_err(|error| Error::Other(format!("cannot open a UDP port: {error}")))?;
        let speed = node.measure(address).await.inspect_err(|error| tracing::debug!("{error}")).ok();
        let link =
            speed.map(|LinkSpeed { latency, bandwidth }| Link { latency: latency.as_secs_f64(), bandwidth });
        let (orders, weights) = (ClusterClient::new(channels.0), ClusterClient::new(channels.1));
        Ok(Self { address, orders, weights, node, link, over: watch::Sender::new(false) })
    }

    /// Returns once every device is free.
    async fn attend(self, workers: &[Worker], cache: Option<&Cache>) -> Result<()> {
        let memberships = workers.iter().map(|worker| async {
            let result = self.serve(worker, cache).await;
            self.over.send_replace(true);
            result
        });
        future::join_all(memberships).await.into_iter().collect()
    }

    async fn serve(&self, worker: &Worker, cache: Option<&Cache>) -> Result<()> {
        let (address, link, name) = (self.address, self.link, worker.name());
        let ended = || {
            let mut over = self.over.subscribe();
            Box::pin(async move { drop(over.wait_for(|&over| over).await) })
        };
        let (session, reports) = worker.open(self.node.clone(), self.node.port());
        let reports = reports.map(move |mut report| {
            if let Some(Kind::Hello(hello)) = &mut report.kind {
                hello.link = link;
            }
            report
        });
        let beats = tokio::time::interval_at(tokio::time::Instant::now() + HEARTBEAT, HEARTBEAT);
        let beats = IntervalStream::new(beats).map(|_| Report::default());
        let reports = stream::select(reports, beats).take_until(ended());
        let orders = self.orders.clone().join(reports).await.map_err(|status| match status.code() {
            tonic::Code::FailedPrecondition => Error::Refused(status.message().into()),
            _ => Error::Other(format!("cannot join {address}: {}", status.message())),
        })?;
        let Link { latency, bandwidth } = link.unwrap_or_default();
        let (latency, bandwidth) = (latency * 1e3, bandwidth * 8e-6);
        tracing::info!(worker = name, "joined {address}, {latency:.2} ms away at {bandwidth:.0} Mbit/s");

        let supply = Arc::new(Supply::new(name, self.weights.clone(), cache.cloned()));
        let mut orders = orders.into_inner().take_until(ended());
        let orders = stream::poll_fn(|context| {
            orders.poll_next_unpin(context).map(|order| {
                // Any order replaces the last, as does their end.
                supply.interrupt();
                order?.ok()
            })
        });
        session.follow(orders, supply.clone(), Some(address)).await;
        Ok(())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.node.close();
    }
}
