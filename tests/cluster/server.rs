//! A `tandem serve` process, and an HTTP client for it.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::process::{PATIENCE, Process, eventually, tandem};

pub struct Server {
    pub process: Process,
    pub url: String,
    agent: Agent,
}

fn whole(response: Response<Body>) -> (u16, String) {
    (response.status().as_u16(), response.into_body().read_to_string().unwrap())
}

impl Server {
    /// Returns once it listens, which may be before it is ready.
    pub fn start(model: &str, options: &str) -> Self {
        let mut process = Process::start(&mut tandem(&["serve", model, "--port", "0"], options));
        let url = process.says("Listening on ");
        let config =
            Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        Self { process, url, agent: config.build().into() }
    }

    pub fn ready(model: &str, options: &str) -> Self {
        let mut server = Self::start(model, options);
        server.process.says("Ready");
        server
    }

    /// Where workers join.
    pub fn entrance(&mut self) -> String {
        self.process.says("Workers can join at ")
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        whole(self.agent.get(format!("{}{path}", self.url)).call().unwrap())
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status").1).unwrap()
    }

    #[track_caller]
    pub fn await_health(&self) {
        eventually("/health to be 200", || (self.get("/health").0 == 200).then_some(()));
    }

    /// The value of a line of `/metrics`.
    pub fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").1;
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("{name} is not in:\n{page}")).parse().unwrap()
    }

    fn post(&self, request: &Value) -> Response<Body> {
        self.agent.post(format!("{}/v1/completions", self.url)).send(request.to_string()).unwrap()
    }

    pub fn try_complete(&self, request: &Value) -> (u16, Value) {
        let (status, body) = whole(self.post(request));
        (status, serde_json::from_str(&body).unwrap())
    }

    #[track_caller]
    pub fn complete(&self, request: &Value) -> Value {
        let (status, answer) = self.try_complete(request);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The data of each event of a streamed answer.
    pub fn stream(&self, mut request: Value) -> impl Iterator<Item = String> + use<> {
        request["stream"] = true.into();
        let response = self.post(&request);
        assert_eq!(response.status(), 200);
        let lines = BufReader::new(response.into_body().into_reader()).lines();
        lines.filter_map(|line| line.unwrap().strip_prefix("data: ").map(String::from))
    }

    /// The events that follow the first, in an answer that only the context's end would stop.
    pub fn endless_stream(&self) -> impl Iterator<Item = String> + use<> {
        let mut events = self.stream(json!({"prompt": "On and on", "max_tokens": 1 << 30}));
        assert!(events.next().unwrap().contains("choices"));
        events
    }
}
