//! Text in and out: the model's tokenizer and chat template, one generation call, and the server.
//!
//! Every protocol turns what it receives into a [`Request`], calls [`generate`], and words the
//! [`Piece`]s of the [`Answer`] in its own way.

mod answer;
mod calls;
mod chat;
mod error;
mod generate;
mod guide;
mod request;
mod server;
mod text;
mod thought;

pub use answer::{Answer, End, Finish, Piece, Update, Usage, join};
pub use chat::{Chat, Effort, Message, Reasoning, Role, Tool, ToolCall, ToolChoice};
pub use error::Error;
pub use generate::generate;
pub use request::{Prompt, Request, SamplingOptions};
pub use server::{MAX_BODY_BYTES, Settings, Tls, install_metrics, serve};
pub use text::{OpenError, Text};
