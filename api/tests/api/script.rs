//! A coordinator that the test plays by hand, and a server in front of it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tandem_api::{Message, Settings, Text, Update, generate, join, serve};
use tandem_coordinator::{
    Command, Coordinator, Event, Finish, Incident, Request, RequestError, State, Status,
};
use tandem_step::{Logprobs, Sampled};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinHandle;

use crate::fixtures::{byte_level, id};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub type Events = mpsc::UnboundedSender<Result<Event, RequestError>>;

pub struct Script {
    pub coordinator: Coordinator,
    pub status: watch::Sender<Status>,
    /// They come with the next token.
    pub repairs: Vec<Incident>,
    commands: mpsc::Receiver<Command>,
}

impl Script {
    pub fn new() -> Self {
        let (sender, commands) = mpsc::channel(1);
        let status = Status { model: "tiny".into(), state: State::Ready, context: 64, ..Status::default() };
        let (status, watcher) = watch::channel(status);
        Self { coordinator: Coordinator::new(sender, watcher), status, repairs: Vec::new(), commands }
    }

    async fn command(&mut self) -> Command {
        tokio::time::timeout(PATIENCE, self.commands.recv()).await.expect("a request").unwrap()
    }

    pub async fn refuse(&mut self, error: RequestError) {
        self.command().await.reply.send(Err(error)).unwrap();
    }

    /// Accepts a request, scores its prompt if it asks, and generates `tokens`, the last with `finish`.
    ///
    /// Each has the log probability -0.5, and the alternatives are `z` at -0.25 and `y` at minus infinity.
    /// One token of the prompt was cached.
    pub async fn play(&mut self, tokens: &[u32], finish: Option<Finish>) -> (Request, Events) {
        let Command { request, reply } = self.command().await;
        let (events, generation) = mpsc::unbounded_channel();
        let tokens = [if request.score_prompt { &request.prompt[1..] } else { &[] }, tokens].concat();
        for (index, &token) in tokens.iter().enumerate() {
            let top = [(id("z"), -0.25), (id("y"), f32::NEG_INFINITY)];
            let logprobs = (request.sampling.logprobs).map(|count| Logprobs {
                chosen: -0.5,
                top: top[..count.into()].into(),
                logits_sum: 0,
            });
            let (finish, repairs) =
                (finish.filter(|_| index + 1 == tokens.len()), std::mem::take(&mut self.repairs));
            events
                .send(Ok(Event { sampled: Sampled { token, logprobs }, finish, cached_tokens: 1, repairs }))
                .unwrap();
        }
        reply.send(Ok(generation)).unwrap();
        (request, events)
    }
}

pub fn incident(number: u64) -> Incident {
    let fields = json!({
        "number": number, "time": 5, "kind": "weights", "worker": "attic", "device": "cpu", "layer": 3,
        "operation": "blk.3.attn_q", "cause": "a bit flipped", "repair": "loaded again",
    });
    serde_json::from_value(fields).unwrap()
}

/// What the coordinator is asked, and the updates that come of its `tokens`, with no server between.
pub async fn exchange(
    text: &Text,
    request: tandem_api::Request,
    tokens: &[u32],
    finish: Finish,
) -> (Request, Vec<Update>) {
    let mut script = Script::new();
    let coordinator = script.coordinator.clone();
    let answer = async { generate(&coordinator, text, request).await.unwrap() };
    let (mut answer, (request, events)) = tokio::join!(answer, script.play(tokens, Some(finish)));
    let mut updates = Vec::new();
    while let Some(update) = answer.next().await {
        updates.push(update.unwrap());
    }
    assert!(events.is_closed(), "an answer that has ended holds no request");
    (request, updates)
}

/// The message of a request that is refused before it reaches the coordinator.
pub async fn refusal(text: &Text, request: tandem_api::Request) -> String {
    let coordinator = Script::new().coordinator;
    generate(&coordinator, text, request).await.err().expect("an error").to_string()
}

pub fn whole(mut updates: Vec<Update>) -> (Message, tandem_api::Finish) {
    let finish = updates.last_mut().unwrap().end.take().unwrap().finish;
    (join(updates.into_iter().flat_map(|update| update.pieces)), finish)
}

pub struct Server {
    pub address: SocketAddr,
    pub signal: Arc<Notify>,
    pub task: JoinHandle<std::io::Result<()>>,
}

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Server {
    pub async fn start(api_key: Option<&str>) -> (Self, Script) {
        Self::with(byte_level(), Settings { api_key: api_key.map(String::from), ..Settings::default() }).await
    }

    pub async fn with(text: Text, settings: Settings) -> (Self, Script) {
        let (script, listener) = (Script::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (address, signal) = (listener.local_addr().unwrap(), Arc::new(Notify::new()));
        let signals = signal.clone();
        let serving = serve(listener, script.coordinator.clone(), text, settings, move || {
            signals.clone().notified_owned()
        });
        (Self { address, signal, task: tokio::spawn(serving) }, script)
    }

    /// Sends a request such as `GET /health`, and leaves its reply unread.
    pub async fn send(&self, request: &str, headers: &[&str], body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let length = body.len();
        let text = format!(
            "{request} HTTP/1.1\r\n{headers}connection: close\r\ncontent-length: {length}\r\n\r\n{body}"
        );
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }

    pub async fn get(&self, path: &str, headers: &[&str]) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), headers, "").await).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        Reply::read(self.send(&format!("POST {path}"), &[], &body.to_string()).await).await
    }
}

impl Reply {
    pub async fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        tokio::time::timeout(PATIENCE, stream.read_to_string(&mut text)).await.expect("a reply").unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        // Sizes and chunks alternate, and no chunk holds a CR.
        let body = if head.contains("chunked") {
            body.split("\r\n").skip(1).step_by(2).collect()
        } else {
            body.into()
        };
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each server-sent event; `[DONE]` is a string.
    pub fn events(&self) -> Vec<Value> {
        let data = self
            .body
            .split_terminator("\n\n")
            .filter_map(|event| event.lines().last()?.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap_or(data.into())).collect()
    }

    /// The status and the error's code.
    pub fn failure(&self) -> (u16, Value) {
        (self.status, self.json()["error"]["code"].clone())
    }
}
