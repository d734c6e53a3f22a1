//! How the parts of a cluster prove who they are and pass steps to each other.

mod bell;
mod congestion;
mod control;
mod discovery;
mod frame;
mod gauge;
mod group;
mod identity;
mod link;
mod node;
mod pipe;
mod quic;
mod ring;
#[cfg(target_os = "linux")]
mod sharing;
mod watch;

/// Elsewhere, processes on one host talk over QUIC.
#[cfg(not(target_os = "linux"))]
mod sharing {
    use std::io::{ErrorKind::Unsupported, Result};

    use crate::ring::{Offer, Ring};

    pub fn offer() -> Result<(Offer, fn() -> Result<Ring>)> {
        Err(Unsupported.into())
    }

    pub fn accept(_: Offer) -> Result<Ring> {
        Err(Unsupported.into())
    }
}

pub use control::{DialError, HEARTBEAT, SILENCE, Traffic, control_server, dial};
pub use discovery::{Responder, advertise, discover, facing};
pub use frame::{Cargo, Frame};
pub use gauge::LinkSpeed;
pub use group::{Closer, Group, GroupId};
pub use identity::{Identity, Token, TokenError};
pub use link::{Inbox, Mailbox, Outlet};
pub use node::Node;
pub use watch::URGENCY;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("a frame was refused: {0}")]
    BadFrame(String),
    #[error("the link broke: {0}")]
    Broken(String),
    #[error("cannot reach {address} over UDP: {cause}; check that no firewall blocks that port")]
    Unreachable { address: std::net::SocketAddr, cause: String },
    #[error("the link was closed")]
    Closed,
    #[error("the exchange with rank {rank} failed: {cause}")]
    Rank { rank: usize, cause: String },
}

impl LinkError {
    fn broken(error: impl std::error::Error + 'static) -> Self {
        Self::Broken(causes(&error))
    }

    fn mismatch() -> Self {
        Self::BadFrame("it does not match its checksum".into())
    }
}

/// An error and its sources, on one line. Network libraries keep the useful part at the bottom.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    parts.dedup();
    parts.join(": ")
}
