//! The UDP socket of a node, and the thread that drives it.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use crate::Identity;
use crate::congestion::Windows;

/// A prefill step's activations should fit in flight.
const WINDOW_BYTES: u32 = 32 << 20;
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
const KEEP_ALIVE: Duration = Duration::from_millis(250);
/// A little longer than control allows, so that a dead worker is known as such before its links break.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// All of QUIC runs on one thread of its own. A frame then passes from the socket to its stage with no handover
/// in between, and nothing else that the process does can delay it, or the signs of life.
pub(crate) static NETWORK: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("links").enable_all().build();
    runtime.expect("a process can start a thread")
});

pub(crate) fn endpoint(address: SocketAddr, identity: &Identity) -> io::Result<quinn::Endpoint> {
    // The last packet of a step, if lost, is sent again only after this delay. By default it is 25 ms.
    let mut acknowledgements = quinn::AckFrequencyConfig::default();
    acknowledgements.max_ack_delay(Some(Duration::from_millis(2))).ack_eliciting_threshold(16u8.into());
    let mut transport = quinn::TransportConfig::default();
    transport
        .stream_receive_window(WINDOW_BYTES.into())
        .send_window(WINDOW_BYTES.into())
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .congestion_controller_factory(Arc::new(Windows))
        .ack_frequency_config(Some(acknowledgements))
        .initial_rtt(Duration::from_millis(10))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
    let transport = Arc::new(transport);
    let (server, client) = identity.quic().map_err(io::Error::other)?;
    let mut server = quinn::ServerConfig::with_crypto(Arc::new(server));
    let mut client = quinn::ClientConfig::new(Arc::new(client));
    server.transport_config(transport.clone());
    client.transport_config(transport);

    let socket = UdpSocket::bind(address)?;
    // Wishes: Linux grants less in silence, and other systems refuse.
    socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES).ok();
    socket2::SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER_BYTES).ok();
    let _thread = NETWORK.enter();
    let mut endpoint =
        quinn::Endpoint::new(Default::default(), Some(server), socket, Arc::new(quinn::TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

/// A connection and its one stream. Dropping it tells the other end.
pub(crate) struct Wire {
    pub connection: quinn::Connection,
    pub send: quinn::SendStream,
    pub receive: quinn::RecvStream,
}
