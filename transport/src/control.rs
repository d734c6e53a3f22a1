//! The TCP connections that carry gRPC between workers and their coordinator.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint, Server};

use crate::{Identity, causes};

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A peer that is silent for this long is gone. A ping may have to queue behind a window of weights.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const WINDOW_BYTES: u32 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(
        "the coordinator at {0} has a different join token; give both the same TANDEM_TOKEN or --token-file"
    )]
    WrongToken(SocketAddr),
    #[error("cannot reach a coordinator at {0}: {1}")]
    Unreachable(SocketAddr, String),
}

/// A server that only holders of the token can talk to.
pub fn control_server(identity: &Identity) -> Result<Server, tonic::transport::Error> {
    Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .tls_config(identity.grpc_server().timeout(PING_TIMEOUT))
}

pub async fn dial(address: SocketAddr, identity: &Identity) -> Result<Channel, DialError> {
    let connect = async {
        Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(identity.grpc_client().timeout(PING_TIMEOUT))?
            .connect_timeout(PING_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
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
