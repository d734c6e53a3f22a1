//! The text layer against reference tokenizers, and the server against a scripted coordinator.

mod answer;
mod anthropic;
mod calls;
mod fixtures;
mod grpc;
mod guide;
mod openai;
mod reasoning;
mod script;
mod server;
mod text;
