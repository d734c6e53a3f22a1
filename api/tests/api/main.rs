//! The text layer against reference tokenizers, and the server against a scripted coordinator.

mod answer;
mod fixtures;
mod openai;
mod script;
mod server;
mod text;
