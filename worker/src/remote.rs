//! A worker whose coordinator is another process.

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use tandem_model::{Format, Piece, Tensor};
use tandem_proto::cluster::TensorName;
use tandem_proto::cluster::cluster_client::ClusterClient;
use tandem_transport::{DialError, Identity, Node, dial};
use tokio_stream::StreamExt;
use tonic::transport::Channel;

use crate::{Error, Fetch, Result, Weights, Worker};

const RETRY: Duration = Duration::from_millis(500);

/// Serves the coordinator at `address` (HOST:PORT), and joins again whenever it goes away. Returns only if
/// trying again cannot help.
pub async fn join(worker: Worker, address: &str, identity: &Identity) -> Result<Infallible> {
    let mut last_problem = String::new();
    loop {
        let problem = match attend(&worker, address, identity).await {
            Ok(()) => "the coordinator has gone".into(),
            Err(error @ (Error::Dial(DialError::WrongToken(_)) | Error::Refused(_))) => return Err(error),
            Err(error) => error.to_string(),
        };
        if problem != last_problem {
            tracing::warn!(worker = worker.name(), "{problem}; trying again until it is there");
            last_problem = problem;
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn connect(name: &str, identity: &Identity) -> Result<(SocketAddr, Channel)> {
    let addresses = tokio::net::lookup_host(name).await;
    let mut failure = Error::Other(format!("{name} has no address"));
    for address in addresses.map_err(|error| Error::Other(format!("cannot look up {name}: {error}")))? {
        match dial(address, identity).await {
            Ok(channel) => return Ok((address, channel)),
            Err(error @ DialError::WrongToken(_)) => return Err(error.into()),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

/// A free port on the one interface that faces the coordinator.
fn facing(coordinator: SocketAddr) -> std::io::Result<SocketAddr> {
    let any = if coordinator.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe = UdpSocket::bind(SocketAddr::new(any, 0))?;
    probe.connect(coordinator)?;
    Ok(SocketAddr::new(probe.local_addr()?.ip(), 0))
}

async fn attend(worker: &Worker, name: &str, identity: &Identity) -> Result<()> {
    let (address, channel) = connect(name, identity).await?;
    let node = facing(address).and_then(|local| Node::bind(local, identity));
    let node = node.map_err(|error| Error::Other(format!("cannot open a UDP port: {error}")))?;
    let client = ClusterClient::new(channel);
    let (session, reports) = worker.open(node.clone(), node.port());
    let result = match client.clone().join(reports).await {
        Ok(orders) => {
            tracing::info!(worker = worker.name(), "joined {address}");
            let weights = Arc::new(Remote(client, tokio::runtime::Handle::current()));
            session.follow(orders.into_inner().map_while(Result::ok), weights, Some(address)).await;
            Ok(())
        }
        Err(status) if status.code() == tonic::Code::FailedPrecondition => {
            Err(Error::Refused(status.message().into()))
        }
        Err(status) => Err(Error::Other(format!("cannot join {address}: {}", status.message()))),
    };
    node.close();
    result
}

struct Remote(ClusterClient<Channel>, tokio::runtime::Handle);

impl Weights for Remote {
    fn open(&self, _: Vec<Piece>) -> Fetch {
        let (client, runtime) = (self.0.clone(), self.1.clone());
        Box::new(move |piece| {
            let tensor = runtime.block_on(fetch(client.clone(), piece));
            tensor.map_err(|cause| Error::Fetch { name: piece.to_string(), cause: cause.to_string() })
        })
    }
}

async fn fetch(
    mut client: ClusterClient<Channel>,
    piece: &Piece,
) -> Result<Tensor, Box<dyn std::error::Error>> {
    let mut chunks =
        client.fetch(TensorName { piece: postcard::to_stdvec(piece)?.into() }).await?.into_inner();
    let first = chunks.message().await?.ok_or("nothing came")?;
    let header = first.header.ok_or("it has no header")?;
    let format: Format = postcard::from_bytes(&header.format)?;
    let (rows, columns) = (header.rows.try_into()?, header.columns.try_into()?);
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(format.size(rows, columns)?)?;
    bytes.extend_from_slice(&first.data);
    while let Some(chunk) = chunks.message().await? {
        bytes.extend_from_slice(&chunk.data);
    }
    if xxhash_rust::xxh3::xxh3_64(&bytes) != header.hash {
        return Err("it does not match its hash".into());
    }
    Ok(Tensor::new(format, rows, columns, bytes)?)
}
