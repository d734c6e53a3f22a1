//! What the tests share: a model to serve, and a coordinator with three workers that are given only the token.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::network::{Host, Lan};
use crate::process::{ONE_CPU, Process, eventually, tandem};
use crate::server::Server;
use crate::tiny::Tiny;

pub const OPEN: &str = "--devices none --cluster 0.0.0.0:7070";

pub struct Model {
    pub path: String,
    /// With this context, it does not fit in `memory`.
    pub context: usize,
    pub memory: &'static str,
    /// One token's activations.
    pub row_bytes: usize,
    tiny: Option<Tiny>,
}

impl Model {
    pub fn tiny() -> Self {
        let tiny = Tiny::new();
        Self {
            path: tiny.path().into(),
            context: 65536,
            memory: "56MiB",
            row_bytes: 4 * 128,
            tiny: Some(tiny),
        }
    }

    /// SmolLM2-1.7B-Instruct in Q4_K_M.
    pub fn real() -> Self {
        let path = std::env::var("LAN_MODEL").expect("LAN_MODEL names SmolLM2-1.7B-Instruct in Q4_K_M");
        Self { path, context: 2048, memory: "700MiB", row_bytes: 4 * 2048, tiny: None }
    }

    pub fn is_real(&self) -> bool {
        self.tiny.is_none()
    }

    /// One process that runs it all, on loopback.
    pub fn alone(&self) -> Server {
        Server::ready(&self.path, &format!("{ONE_CPU} --context {}", self.context))
    }
}

/// A greedy answer with its log probabilities, which show any difference in the arithmetic.
pub fn answer(server: &Server, prompt: &str, tokens: usize) -> Value {
    let request = json!({"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 1});
    server.complete(&request)["choices"].take()
}

/// Returns the status.
pub fn await_stages(server: &Server, count: usize) -> Value {
    let serves =
        |status: &Value| status["state"] == "ready" && status["stages"].as_array().unwrap().len() == count;
    eventually("a plan", || Some(server.status()).filter(serves))
}

/// A worker that is named after its host, and has a cache of its own.
pub struct Worker<'a> {
    pub host: &'a Host,
    pub process: Process,
    options: String,
    _cache: TempDir,
}

impl<'a> Worker<'a> {
    pub fn start(host: &'a Host, options: &str) -> Self {
        let cache = TempDir::new().unwrap();
        let options =
            format!("{ONE_CPU} --name {} --cache {} {options}", host.address, cache.path().display());
        Self { host, process: Self::process(host, &options), options, _cache: cache }
    }

    /// One on each host but the first, which is the coordinator's.
    pub fn everywhere(lan: &'a Lan, options: &str) -> Vec<Self> {
        lan[1..].iter().map(|host| Self::start(host, options)).collect()
    }

    fn process(host: &Host, options: &str) -> Process {
        host.run(|| Process::start(&mut tandem(&["worker"], options)))
    }

    pub fn restart(&mut self) {
        self.process = Self::process(self.host, &self.options);
    }
}
