//! A client for Tandem's gRPC API.
//!
//! ```no_run
//! use tandem_client::{ChatRequest, Client, Message, Role};
//!
//! # async fn ask() -> Result<(), tandem_client::Error> {
//! let client = Client::builder("http://127.0.0.1:8080").connect().await?;
//! let messages = vec![Message::new(Role::User, "Name three rivers.")];
//! let mut answer = client.chat(ChatRequest { messages, ..Default::default() }).await?;
//! while let Some(update) = answer.next().await? {
//!     print!("{}", update.text());
//! }
//! # Ok(())
//! # }
//! ```
//!
//! An [`Answer`] ends without an error only if its tokens match the digest that the server sent with its
//! [`Integrity`] verdict. Dropping it cancels the request, and [`Client::with_timeout`] sets a deadline.

#![warn(missing_docs)]

mod answer;
mod client;
mod error;

pub use answer::{Answer, Incidents, Reply};
pub use client::{Builder, Client};
pub use error::Error;
pub use tandem_proto::inference::generate_request::Prompt;
pub use tandem_proto::inference::piece::Kind as PieceKind;
pub use tandem_proto::inference::tokenize_request::Prompt as TokenizePrompt;
pub use tandem_proto::inference::{
    Alternative, ChatRequest, End, Finish, Incident, Integrity, Load, Message, Options, Piece, Role, Stage,
    State, Status, Token, TokenIds, Tool, ToolCall, ToolChoice, Update, Usage, Verify,
};
