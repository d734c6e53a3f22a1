//! Workers and coordinators come and go.

use std::net::UdpSocket;

use serde_json::{Value, json};
use tokio::net::TcpSocket;

use crate::process::{assert_mentions, eventually, worker};
use crate::server::Server;
use crate::tiny::Tiny;

const REMOTE: &str = "--devices none --cluster 127.0.0.1:0 --split layers";

fn sample(server: &Server) -> Value {
    server.complete(&json!({"prompt": "Hello", "seed": 1, "logprobs": 3}))["choices"].take()
}

#[track_caller]
fn assert_ends_in_error(stream: impl Iterator<Item = String>, words: &[&str]) {
    let last: Value = serde_json::from_str(&stream.last().unwrap()).unwrap();
    assert_mentions(last["error"]["message"].as_str().unwrap(), words);
}

/// The log probability of each token of a seeded answer that only the context's end would stop. It has begun.
fn long_answer(server: &Server) -> impl Iterator<Item = f64> + use<> {
    let events = server.stream(json!({"prompt": "On", "max_tokens": 1 << 30, "seed": 1, "logprobs": 0}));
    let tokens = events.flat_map(|event| {
        let tokens =
            serde_json::from_str::<Value>(&event).unwrap()["choices"][0]["logprobs"]["token_logprobs"].take();
        serde_json::from_value::<Vec<f64>>(tokens).expect(&event)
    });
    let mut tokens = tokens.peekable();
    tokens.peek();
    tokens
}

/// Reads on until well past the last failover, and compares with an answer that nothing disturbs.
fn assert_goes_on(server: &Server, answer: impl Iterator<Item = f64>) {
    let count = server.status()["totals"]["generated_tokens"].as_u64().unwrap() as usize + 20;
    let disturbed: Vec<_> = answer.take(count).collect();
    assert_eq!(disturbed.len(), count);
    assert_eq!(disturbed, Vec::from_iter(long_answer(server).take(count)));
}

#[test]
fn the_only_worker_is_killed_and_returns() {
    let tiny = Tiny::new();
    let mut server = Server::start(tiny.path(), REMOTE);
    let attic = worker(&server.entrance(), "attic");
    server.await_health();
    let answer = long_answer(&server);

    drop(attic);
    eventually("the loss", || (server.status()["detail"] == "no worker has joined").then_some(()));
    assert_eq!(server.get("/health").0, 503);
    assert_eq!(server.try_complete(&json!({"prompt": "Hello"})).0, 503);
    for gauge in ["tandem_ready", "tandem_workers", "tandem_requests_running", "tandem_kv_pages_used"] {
        assert_eq!(server.metric(gauge), 0.0, "{gauge}");
    }

    let _attic = worker(&server.entrance(), "attic");
    server.await_health();
    assert_goes_on(&server, answer);
}

/// A worker that is asked to stop closes its links, which its neighbour notices. One that is killed does not.
#[test]
fn the_worker_that_went_is_named_and_the_other_goes_on() {
    let tiny = Tiny::new();
    for (signal, stage) in [("KILL", 0), ("KILL", 1), ("TERM", 0), ("TERM", 1)] {
        let mut server = Server::start(tiny.path(), &format!("{REMOTE} --wait-for 2"));
        let entrance = server.entrance();
        let workers = ["attic", "cellar"].map(|name| (name, worker(&entrance, name)));
        server.await_health();
        let (answer, stages) = (long_answer(&server), server.status()["stages"].take());

        let (name, process) = workers.iter().find(|(name, _)| stages[stage]["worker"] == *name).unwrap();
        process.signal(signal);
        let await_stages = |count: usize| {
            let serves = |status: &Value| {
                status["state"] == "ready" && status["stages"].as_array().unwrap().len() == count
            };
            eventually("a new plan", || Some(server.status()).filter(serves))
        };
        let status = await_stages(1);
        assert_eq!(status["stages"][0]["worker"], stages[1 - stage]["worker"]);
        let incident = status["incidents"].as_array().unwrap().last().unwrap();
        assert_eq!([&incident["kind"], &incident["worker"]], ["left", name]);
        assert_goes_on(&server, answer);

        let _returned = worker(&entrance, name);
        await_stages(2);
    }
}

/// A port that is closed to connections, and that the system gives to nobody else while this lives.
fn reserve_port() -> (TcpSocket, UdpSocket) {
    eventually("a free port", || {
        let (tcp, udp) = (TcpSocket::new_v4().unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        tcp.set_reuseaddr(true).unwrap();
        tcp.bind(udp.local_addr().unwrap()).ok().map(|()| (tcp, udp))
    })
}

#[test]
fn a_worker_waits_for_its_coordinator_and_outlives_it() {
    let (tiny, reserved) = (Tiny::new(), reserve_port());
    let entrance = reserved.1.local_addr().unwrap().to_string();
    let mut early = worker(&entrance, "early");
    early.says("cannot reach a coordinator");

    drop(reserved);
    let options = format!("--devices none --cluster {entrance} --drain 0");
    let mut server = Server::ready(tiny.path(), &options);
    let (before, stream) = (sample(&server), server.endless_stream());
    server.process.signal("TERM");
    assert_ends_in_error(stream, &["shutting down"]);
    assert!(server.process.exit().success());

    assert_eq!(sample(&Server::ready(tiny.path(), &options)), before);
}
