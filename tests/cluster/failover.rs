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

#[test]
fn the_only_worker_is_killed_and_returns() {
    let tiny = Tiny::new();
    let mut server = Server::start(tiny.path(), REMOTE);
    let attic = worker(&server.entrance(), "attic");
    server.await_health();
    let (before, stream) = (sample(&server), server.endless_stream());

    drop(attic);
    assert_ends_in_error(stream, &["worker attic has left"]);
    assert_eq!(server.get("/health").0, 503);
    assert_eq!(server.try_complete(&json!({"prompt": "Hello"})).0, 503);
    for gauge in ["tandem_ready", "tandem_workers", "tandem_requests_running", "tandem_kv_pages_used"] {
        assert_eq!(server.metric(gauge), 0.0, "{gauge}");
    }

    let _attic = worker(&server.entrance(), "attic");
    server.await_health();
    assert_eq!(sample(&server), before);
}

/// A worker that is asked to stop closes its links, which its neighbour notices. One that is killed does not.
#[test]
fn the_worker_that_went_is_named_and_the_other_goes_on() {
    let tiny = Tiny::new();
    for (signal, stage) in [("KILL", 0), ("KILL", 1), ("TERM", 0), ("TERM", 1)] {
        let mut server = Server::start(tiny.path(), &format!("{REMOTE} --wait-for 2"));
        let workers = ["attic", "cellar"].map(|name| (name, worker(&server.entrance(), name)));
        server.await_health();
        let (before, stream, stages) =
            (sample(&server), server.endless_stream(), server.status()["stages"].take());

        let (name, process) = workers.iter().find(|(name, _)| stages[stage]["worker"] == *name).unwrap();
        process.signal(signal);
        assert_ends_in_error(stream, &[&format!("worker {name} has left")]);
        server.await_health();
        assert_eq!(server.status()["stages"][0]["worker"], stages[1 - stage]["worker"]);
        assert_eq!(sample(&server), before);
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
    let options = format!("--devices none --cluster {entrance}");
    let mut server = Server::ready(tiny.path(), &options);
    let (before, stream) = (sample(&server), server.endless_stream());
    server.process.signal("TERM");
    assert_ends_in_error(stream, &["shutting down"]);
    assert!(server.process.exit().success());

    assert_eq!(sample(&Server::ready(tiny.path(), &options)), before);
}
