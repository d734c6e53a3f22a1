//! One process's end of all links and groups: it dials other nodes, and answers them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::group::{Meetings, Pair};
use crate::identity::MEMBER_NAME;
use crate::link::Mailboxes;
use crate::quic::{self, NETWORK, Wire};
use crate::ring::{Offer, Ring};
use crate::{Identity, LinkError, Mailbox, causes, frame, gauge, sharing};

const PORT_RETRIES: usize = 16;

/// The first thing on each connection.
#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    Link(Mailbox, Option<Offer>),
    Pair(Pair, Option<Offer>),
    Gauge,
}

#[derive(Clone, Default)]
pub struct Node {
    pub(crate) mailboxes: Arc<Mailboxes>,
    pub(crate) meetings: Arc<Meetings>,
    endpoint: Option<quinn::Endpoint>,
}

impl Node {
    /// A node that other processes can reach. [`Node::default`] makes one that opens no socket.
    pub fn bind(address: SocketAddr, identity: &Identity) -> io::Result<Self> {
        let endpoint = quic::endpoint(address, identity)?;
        let node = Self { endpoint: Some(endpoint.clone()), ..Self::default() };
        let host = node.clone();
        NETWORK.spawn(async move {
            while let Some(incoming) = endpoint.accept().await {
                let (host, from) = (host.clone(), incoming.remote_address());
                tokio::spawn(async move {
                    if let Err(error) = host.answer(incoming).await {
                        tracing::debug!(%from, "a connection came to nothing: {error}");
                    }
                });
            }
        });
        Ok(node)
    }

    /// A coordinator's two sockets, which share a port number: TCP for control, and UDP for links.
    pub async fn listen(address: &str, identity: &Identity) -> io::Result<(TcpListener, Self)> {
        // A port that the system picks for TCP may be taken for UDP.
        let mut retries = if address.ends_with(":0") { PORT_RETRIES } else { 0 };
        let on = |protocol, error: io::Error| io::Error::new(error.kind(), format!("{protocol}: {error}"));
        loop {
            let listener = TcpListener::bind(address).await.map_err(|error| on("TCP", error))?;
            match Self::bind(listener.local_addr()?, identity) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && retries > 0 => retries -= 1,
                node => return Ok((listener, node.map_err(|error| on("UDP", error))?)),
            }
        }
    }

    fn address(&self) -> Option<SocketAddr> {
        self.endpoint.as_ref()?.local_addr().ok()
    }

    /// Zero if there is no socket.
    pub fn port(&self) -> u16 {
        self.address().map_or(0, |address| address.port())
    }

    /// Closes the socket and every link over it.
    pub fn close(&self) {
        self.endpoint.iter().for_each(|endpoint| endpoint.close(0u8.into(), b""));
    }

    /// `address`, unless it is this node's own.
    pub(crate) fn elsewhere(&self, address: Option<SocketAddr>) -> Option<SocketAddr> {
        address.filter(|_| address != self.address())
    }

    /// To be run on [`NETWORK`].
    pub(crate) async fn dial(&self, address: SocketAddr, purpose: Purpose) -> Result<Wire, LinkError> {
        let connect = async {
            let endpoint = self.endpoint.as_ref().ok_or("this process has no cluster port")?;
            let connection = endpoint.connect(address, MEMBER_NAME)?.await?;
            let (send, receive) = connection.open_bi().await?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Wire { connection, send, receive })
        };
        let mut wire =
            connect.await.map_err(|error| LinkError::Unreachable { address, cause: causes(&*error) })?;
        frame::write_head(&mut wire.send, &purpose).await?;
        Ok(wire)
    }

    /// And gives a ring too, if the other node is on this host.
    pub(crate) async fn dial_near(
        &self,
        address: SocketAddr,
        purpose: impl FnOnce(Option<Offer>) -> Purpose,
    ) -> Result<(Wire, Option<Ring>), LinkError> {
        let (offer, collect) = sharing::offer().ok().unzip();
        #[cfg(test)]
        let offer = offer.filter(|_| address.ip() != FAR);
        let mut wire = self.dial(address, purpose(offer)).await?;
        let taken: bool = frame::read_head(&mut wire.receive).await?;
        let ring = collect.filter(|_| taken).map(|collect| collect()).transpose();
        Ok((wire, ring.map_err(LinkError::broken)?))
    }

    async fn answer(&self, incoming: quinn::Incoming) -> Result<(), LinkError> {
        let connection = incoming.await.map_err(LinkError::broken)?;
        let (send, receive) = connection.accept_bi().await.map_err(LinkError::broken)?;
        let mut wire = Wire { connection, send, receive };
        match frame::read_head(&mut wire.receive).await? {
            Purpose::Link(mailbox, offer) => {
                self.mailboxes.receive(mailbox, take_up(offer, &mut wire).await?, wire).await
            }
            Purpose::Pair(pair, offer) => self.meetings.receive(pair, take_up(offer, &mut wire).await?, wire),
            Purpose::Gauge => gauge::answer(wire).await.or(Ok(())),
        }
    }
}

async fn take_up(offer: Option<Offer>, wire: &mut Wire) -> Result<Option<Ring>, LinkError> {
    let ring = offer.and_then(|offer| sharing::accept(offer).ok());
    frame::write_head(&mut wire.send, &ring.is_some()).await.map(|()| ring)
}

/// In tests, a node at this address counts as being on another host.
#[cfg(test)]
const FAR: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 0, 2);

#[cfg(test)]
pub(crate) fn on_loopback(token: &crate::Token, far: bool) -> (Node, SocketAddr) {
    let node =
        Node::bind((if far { FAR } else { std::net::Ipv4Addr::LOCALHOST }, 0).into(), &Identity::new(token))
            .unwrap();
    let address = node.address().unwrap();
    (node, address)
}
