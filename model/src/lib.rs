//! Reads a GGUF file or a Hugging Face folder into one [`ModelSpec`] and its named tensors.
//!
//! Tensors go by their GGUF names and keep the checkpoint's row order, whichever file they came from.

mod arrange;
mod checkpoint;
mod cut;
mod division;
mod drafter;
mod error;
mod family;
mod footprint;
mod format;
pub mod gguf;
mod limits;
mod model;
mod recipe;
mod rope;
mod shard;
mod spec;
mod tensor;

pub use cut::{Cut, Piece, Runs};
pub use division::Division;
pub use drafter::DrafterSpec;
pub use error::{Error, Result};
pub use footprint::{BlockSize, Footprint, Scratch, Sizes};
pub use format::{Format, lookup};
pub use model::{Model, Source};
pub use rope::Rope;
pub use shard::{Portion, Shard};
pub use spec::{Attention, Delta, Experts, FeedForward, Layer, Mixer, ModelSpec, Weight};
pub use tensor::Tensor;
