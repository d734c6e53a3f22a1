//! How the parts of a cluster prove who they are and pass steps to each other.

mod control;
mod frame;
mod identity;
mod node;

pub use control::{DialError, control_server, dial};
pub use frame::{Cargo, Frame};
pub use identity::{Identity, Token, TokenError};
pub use node::{Inbox, Mailbox, Node, Outlet};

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
}

/// An error and its sources, on one line. Network libraries keep the useful part at the bottom.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    parts.dedup();
    parts.join(": ")
}
