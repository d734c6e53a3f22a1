//! The messages and services in this crate's `.proto` files.

pub mod inference;

/// Control of a cluster.
#[allow(clippy::large_enum_variant, reason = "a hello is sent once")]
pub mod cluster {
    /// Raised whenever a control message, a frame or the model description changes its meaning.
    pub const PROTOCOL: u32 = 5;

    tonic::include_proto!("tandem.cluster");
}
