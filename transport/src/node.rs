//! One process's end of all links. A frame goes through a channel within a process, and over one QUIC stream
//! between processes; sender and receiver cannot tell which.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::identity::MEMBER_NAME;
use crate::{Frame, Identity, LinkError, causes, frame};

/// A prefill step's activations should fit in flight.
const WINDOW_BYTES: u32 = 32 << 20;
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const PORT_RETRIES: usize = 16;

/// Where frames for one stage of one plan go. The coordinator is the stage after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mailbox {
    pub plan: u64,
    pub stage: u32,
}

type Delivery = Result<Frame, LinkError>;

#[derive(Clone, Default)]
pub struct Node {
    mailboxes: Arc<Mutex<HashMap<Mailbox, mpsc::UnboundedSender<Delivery>>>>,
    endpoint: Option<quinn::Endpoint>,
}

impl Node {
    /// A node that other processes can reach. [`Node::default`] makes one that opens no socket.
    pub fn bind(address: SocketAddr, identity: &Identity) -> io::Result<Self> {
        let mut transport = quinn::TransportConfig::default();
        transport
            .stream_receive_window(WINDOW_BYTES.into())
            .send_window(WINDOW_BYTES.into())
            .initial_rtt(Duration::from_millis(10))
            .keep_alive_interval(Some(Duration::from_secs(1)))
            .max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
        let transport = Arc::new(transport);
        let (server, client) = identity.quic().map_err(io::Error::other)?;
        let mut server = quinn::ServerConfig::with_crypto(Arc::new(server));
        let mut client = quinn::ClientConfig::new(Arc::new(client));
        server.transport_config(transport.clone());
        client.transport_config(transport);

        let socket = UdpSocket::bind(address)?;
        // A wish: Linux grants less in silence, and other systems refuse.
        socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES).ok();
        let mut endpoint =
            quinn::Endpoint::new(Default::default(), Some(server), socket, Arc::new(quinn::TokioRuntime))?;
        endpoint.set_default_client_config(client);
        let node = Self { mailboxes: Arc::default(), endpoint: Some(endpoint.clone()) };
        let receiver = node.clone();
        tokio::spawn(async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(receiver.clone().receive(incoming));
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

    /// Zero if there is no socket.
    pub fn port(&self) -> u16 {
        self.endpoint
            .as_ref()
            .and_then(|endpoint| endpoint.local_addr().ok())
            .map_or(0, |address| address.port())
    }

    /// Closes the socket and every link over it.
    pub fn close(&self) {
        self.endpoint.iter().for_each(|endpoint| endpoint.close(0u8.into(), b""));
    }

    pub fn inbox(&self, mailbox: Mailbox) -> Inbox {
        let (sender, frames) = mpsc::unbounded_channel();
        self.mailboxes.lock().unwrap().insert(mailbox, sender);
        Inbox { frames, next: 0, mailbox, node: self.clone() }
    }

    /// Makes the mailbox's reader see [`LinkError::Closed`] after the frames that it has.
    pub fn close_inbox(&self, mailbox: Mailbox) {
        self.deliver(mailbox, Err(LinkError::Closed));
    }

    /// A frame for a mailbox that is gone belongs to an old plan, and is dropped.
    fn deliver(&self, mailbox: Mailbox, delivery: Delivery) -> bool {
        self.mailboxes.lock().unwrap().get(&mailbox).is_some_and(|sender| sender.send(delivery).is_ok())
    }

    /// A link to a mailbox at `address`, or in this process. The future carries the frames, and ends only
    /// if the link fails.
    pub fn link(
        &self,
        address: Option<SocketAddr>,
        mailbox: Mailbox,
    ) -> (Outlet, impl Future<Output = LinkError> + use<>) {
        let (sender, frames) = mpsc::unbounded_channel();
        let node = self.clone();
        let route = if address.is_some() { Route::Quic(sender) } else { Route::Local(node.clone(), mailbox) };
        let carry = async move {
            if let Some(address) = address
                && let Err(error) = node.send(address, mailbox, frames).await
            {
                return error;
            }
            std::future::pending().await
        };
        (Outlet(route), carry)
    }

    async fn send(
        &self,
        address: SocketAddr,
        mailbox: Mailbox,
        mut frames: mpsc::UnboundedReceiver<Frame>,
    ) -> Result<(), LinkError> {
        let connect = async {
            let endpoint = self.endpoint.as_ref().ok_or("this process has no cluster port")?;
            let connection = endpoint.connect(address, MEMBER_NAME)?.await?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((connection.open_uni().await?, connection))
        };
        let (mut stream, connection) =
            connect.await.map_err(|error| LinkError::Unreachable { address, cause: causes(&*error) })?;
        frame::write(&mut stream, &mailbox, &[]).await?;
        loop {
            tokio::select! {
                frame = frames.recv() => match frame {
                    Some(frame) => frame::write(&mut stream, &frame, &frame.rows).await?,
                    None => return Ok(()),
                },
                error = connection.closed() => return Err(LinkError::Broken(causes(&error))),
            }
        }
    }

    async fn receive(self, incoming: quinn::Incoming) {
        let from = incoming.remote_address();
        let open = async {
            let mut stream = incoming.await?.accept_uni().await?;
            let (mailbox, _) = frame::read::<Mailbox>(&mut stream).await?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((stream, mailbox))
        };
        let (mut stream, mailbox) = match open.await {
            Ok(opened) => opened,
            Err(error) => return tracing::debug!(%from, "no link was made: {}", causes(&*error)),
        };
        loop {
            let delivery =
                frame::read::<Frame>(&mut stream).await.map(|(frame, rows)| Frame { rows, ..frame });
            let failed = delivery.is_err();
            if !self.deliver(mailbox, delivery) || failed {
                return;
            }
        }
    }
}

enum Route {
    Local(Node, Mailbox),
    Quic(mpsc::UnboundedSender<Frame>),
}

/// The sending end of a link. The scheduler bounds the steps in flight, so sending never waits.
pub struct Outlet(Route);

impl Outlet {
    /// A failure is reported by the link's future, not here.
    pub fn send(&self, frame: Frame) {
        match &self.0 {
            Route::Local(node, mailbox) => drop(node.deliver(*mailbox, Ok(frame))),
            Route::Quic(sender) => drop(sender.send(frame)),
        }
    }
}

/// The receiving end of a link. It refuses a frame that is not the next in order.
pub struct Inbox {
    frames: mpsc::UnboundedReceiver<Delivery>,
    next: u64,
    mailbox: Mailbox,
    node: Node,
}

impl Inbox {
    pub async fn receive(&mut self) -> Delivery {
        let delivery = self.frames.recv().await;
        self.in_order(delivery)
    }

    pub fn blocking_receive(&mut self) -> Delivery {
        let delivery = self.frames.blocking_recv();
        self.in_order(delivery)
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    fn in_order(&mut self, delivery: Option<Delivery>) -> Delivery {
        let frame = delivery.ok_or(LinkError::Closed)??;
        if frame.number != self.next {
            return Err(LinkError::BadFrame(format!(
                "step {} came where step {} was due",
                frame.number, self.next
            )));
        }
        self.next += 1;
        Ok(frame)
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.node.mailboxes.lock().unwrap().remove(&self.mailbox);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cargo, Token};

    const MAILBOX: Mailbox = Mailbox { plan: 1, stage: 0 };

    fn node(token: &Token) -> (Node, SocketAddr) {
        let node = Node::bind(([127, 0, 0, 1], 0).into(), &Identity::new(token)).unwrap();
        let address = ([127, 0, 0, 1], node.port()).into();
        (node, address)
    }

    fn frame(number: u64) -> Frame {
        Frame {
            number,
            cargo: Cargo::Sampled(Vec::new()),
            rows: (0..300_000).map(|value| value as f32).collect(),
            rows_sum: 0,
        }
    }

    #[tokio::test]
    async fn frames_arrive_whole_and_only_in_order() {
        let token = Token::generate().unwrap();
        let ((sender, _), (receiver, address)) = (node(&token), node(&token));
        let mut inbox = receiver.inbox(MAILBOX);
        let (outlet, carry) = sender.link(Some(address), MAILBOX);
        tokio::spawn(carry);
        [0, 1, 1].into_iter().for_each(|number| outlet.send(frame(number)));
        assert!(inbox.receive().await.unwrap() == frame(0) && inbox.receive().await.unwrap() == frame(1));
        assert!(inbox.receive().await.unwrap_err().to_string().contains("step 1 came where step 2 was due"));
    }

    #[tokio::test]
    async fn another_token_cannot_send() {
        let ((sender, _), (receiver, address)) =
            (node(&Token::generate().unwrap()), node(&Token::generate().unwrap()));
        let inbox = receiver.inbox(MAILBOX);
        let (outlet, carry) = sender.link(Some(address), MAILBOX);
        outlet.send(frame(0));
        assert!(carry.await.to_string().contains("certificate"));
        assert!(inbox.is_empty());
    }
}
