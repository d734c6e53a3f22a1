//! Text in and out: the model's tokenizer and chat template, one generation call, and the HTTP server.
//!
//! Every protocol turns what it receives into a [`Request`], calls [`generate`], and words the
//! [`Piece`]s of the [`Answer`] in its own way.

mod answer;
mod error;
mod request;
mod server;
mod text;

pub use answer::{Answer, End, Piece, Usage, generate};
pub use error::Error;
pub use request::{Message, Prompt, Request, Role};
pub use server::{MAX_BODY_BYTES, install_metrics, serve};
pub use tandem_coordinator::Finish;
pub use text::{OpenError, Text};
