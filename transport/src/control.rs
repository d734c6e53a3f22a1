//! The TCP connections that carry gRPC between workers and their coordinator.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint, Server};

use crate::{Identity, causes};

/// How often each side of a worker's orders shows that it lives. Neither waits for its device to do so.
pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A peer that is silent for this long is gone. TCP resends a lost segment three times within it.
pub const SILENCE: Duration = Duration::from_millis(2250);
/// For where a ping may have to queue behind a window of weights.
const LONG_SILENCE: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Ten gigabits at 6 ms.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 1 << 18;

/// Each has a connection of its own, so that orders never queue behind weights.
#[derive(Clone, Copy)]
pub enum Traffic {
    Orders,
    Weights,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(
        "the coordinator at {0} has a different join token; give both the same TANDEM_TOKEN or --token-file"
    )]
    WrongToken(SocketAddr),
    #[error("cannot reach a coordinator at {0}: {1}")]
    Unreachable(SocketAddr, String),
    #[error("found no coordinator on the local network: {0}")]
    NotFound(String),
}

/// A server that only holders of the token can talk to.
pub fn control_server(identity: &Identity) -> Result<Server, tonic::transport::Error> {
    Server::builder()
        .http2_keepalive_interval(Some(LONG_SILENCE))
        .http2_keepalive_timeout(Some(LONG_SILENCE))
        .tls_config(identity.grpc_server().timeout(CONNECT_TIMEOUT))
}

pub async fn dial(address: SocketAddr, identity: &Identity, traffic: Traffic) -> Result<Channel, DialError> {
    let silence = match traffic {
        Traffic::Orders => SILENCE,
        Traffic::Weights => LONG_SILENCE,
    };
    let connect = async {
        Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(identity.grpc_client().timeout(CONNECT_TIMEOUT))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(HEARTBEAT)
            .keep_alive_timeout(silence)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .connect()
            .await
    };
    connect.await.map_err(|error| {
        if is_foreign_certificate(&error) {
            DialError::WrongToken(address)
        } else {
            DialError::Unreachable(address, causes(&error))
        }
    })
}

fn is_foreign_certificate(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&error| error.source()).any(|error| {
        let tls = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        matches!(tls, Some(rustls::Error::InvalidCertificate(_)))
    })
}
