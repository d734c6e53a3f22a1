//! Access, limits, reports, disconnection and shutdown.

use std::time::Duration;

use serde_json::json;
use tandem_api::{MAX_BODY_BYTES, Settings, serve};
use tandem_coordinator::{Event, Finish, State};
use tandem_step::Sampled;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::fixtures::{byte_level, id};
use crate::script::{PATIENCE, Reply, Script, Server};

const COMPLETE: &str = "POST /v1/completions";

#[tokio::test]
async fn health_status_and_models_follow_the_coordinator() {
    let (server, script) = Server::start(None).await;
    assert_eq!(server.get("/health", &[]).await.status, 200);
    assert_eq!(server.get("/v1/models", &[]).await.json()["data"][0]["id"], "tiny");
    assert_eq!(server.get("/v1/models/any/name", &[]).await.json()["id"], "tiny");
    script
        .status
        .send_modify(|status| (status.state, status.detail) = (State::Loading, "half loaded".into()));
    let health = server.get("/health", &[]).await;
    assert!(health.status == 503 && health.body.contains("half loaded"), "{}", health.body);
    assert_eq!(server.get("/status", &[]).await.json(), json!(script.coordinator.status()));
}

#[tokio::test]
async fn metrics_hold_the_requests_and_what_others_record() {
    let (server, _script) = Server::start(None).await;
    assert_eq!(server.get("/no/such/page", &[]).await.failure(), (404, json!("not_found")));
    assert_eq!(server.get("/v1/completions", &[]).await.failure(), (405, json!("method_not_allowed")));
    metrics::counter!("tandem_elsewhere_total").increment(3);
    let page = server.get("/metrics", &[]).await.body;
    for line in [
        r#"tandem_http_requests_total{route="other",status="404"} 1"#,
        r#"tandem_http_requests_total{route="/v1/completions",status="405"} 1"#,
        r#"tandem_http_request_duration_seconds_bucket{route="other",le="+Inf"} 1"#,
        "tandem_elsewhere_total 3",
    ] {
        assert!(page.contains(line), "{page}");
    }
}

#[tokio::test]
async fn a_key_guards_all_but_health_and_the_page() {
    let (server, _script) = Server::start(Some("secret")).await;
    for path in ["/status", "/metrics", "/v1/models", "/v1/completions"] {
        for headers in [&[][..], &["authorization: Bearer secre"], &["authorization: Basic secret"]] {
            assert_eq!(server.get(path, headers).await.failure(), (401, json!("invalid_api_key")));
        }
    }
    assert_eq!(server.get("/health", &[]).await.status, 200);
    let page = server.get("/", &[]).await;
    assert!(page.status == 200 && page.head.contains("content-security-policy: default-src 'self'"));
    assert_eq!(server.get("/status", &["x-api-key: secret"]).await.status, 200);
    assert_eq!(
        server.get("/status", &["host: box.example", "authorization: bearer secret"]).await.status,
        200
    );
}

#[tokio::test]
async fn without_a_key_only_loopback_names_pass() {
    let (server, _script) = Server::start(None).await;
    for header in ["host: localhost:80", "host: 127.0.0.1", "host: [::1]:80", "origin: http://localhost:3000"]
    {
        assert_eq!(server.get("/status", &[header]).await.status, 200, "{header}");
    }
    for header in
        ["host: site.example", "host: localhost.example", "origin: https://site.example", "origin: null"]
    {
        assert_eq!(
            server.get("/status", &[header]).await.failure(),
            (403, json!("foreign_host")),
            "{header}"
        );
    }
}

#[tokio::test]
async fn an_empty_key_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = Settings { api_key: Some(String::new()), ..Settings::default() };
    let result = serve(listener, Script::new().coordinator, byte_level(), settings, || async {}).await;
    assert!(result.unwrap_err().to_string().contains("API key"));
}

#[tokio::test]
async fn a_body_must_be_json_within_the_limit() {
    let (server, _script) = Server::start(None).await;
    let reply = async |body: &str| Reply::read(server.send(COMPLETE, &[], body).await).await;
    assert_eq!(reply("{").await.json()["error"]["param"], "body");
    assert_eq!(reply("\u{feff}{\r\n}").await.json()["error"]["message"], "prompt: is required");
    assert_eq!(reply(&"x".repeat(MAX_BODY_BYTES)).await.json()["error"]["param"], "body");
    assert_eq!(reply(&"x".repeat(MAX_BODY_BYTES + 1)).await.failure(), (413, json!("body_too_large")));
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_never_finishes_its_headers_is_closed() {
    let (server, _script) = Server::start(None).await;
    for sent in ["", "GET /health HTTP/1.1\r\n"] {
        let mut stream = TcpStream::connect(server.address).await.unwrap();
        stream.write_all(sent.as_bytes()).await.unwrap();
        let closed = timeout(Duration::from_secs(600), stream.read_to_end(&mut Vec::new())).await;
        assert!(closed.is_ok(), "{sent:?}");
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_request() {
    let (server, mut script) = Server::start(None).await;
    for stream in [true, false] {
        let client = server.send(COMPLETE, &[], &json!({"prompt": "a", "stream": stream}).to_string()).await;
        let (_, events) = script.play(&[], None).await;
        assert!(!events.is_closed());
        drop(client);
        timeout(PATIENCE, events.closed()).await.expect("the request is cancelled");
    }
}

#[tokio::test]
async fn a_stream_that_outlasts_the_drain_ends_with_an_error() {
    let (server, mut script) = Server::start(None).await;
    let client = server.send(COMPLETE, &[], r#"{"prompt": "a", "stream": true}"#).await;
    let _open = script.play(&[id("a")], None).await;
    server.signal.notify_one();
    let events = Reply::read(client).await.events();
    assert_eq!(
        [&events[0]["choices"][0]["text"], &events[1]["error"]["message"]],
        ["a", "the server is shutting down"]
    );
    timeout(PATIENCE, server.task).await.unwrap().unwrap().unwrap();
}

#[tokio::test]
async fn a_shutdown_refuses_new_requests_and_waits_for_open_ones_or_a_second_signal() {
    for hurried in [false, true] {
        let (server, mut script) =
            Server::with(byte_level(), Settings { drain: PATIENCE * 2, ..Settings::default() }).await;
        let client = server.send(COMPLETE, &[], r#"{"prompt": "a"}"#).await;
        let (_, events) = script.play(&[id("a")], None).await;
        server.signal.notify_one();
        timeout(PATIENCE, async { while server.get("/health", &[]).await.status == 200 {} }).await.unwrap();
        assert_eq!(
            server.post("/v1/completions", json!({"prompt": "a"})).await.failure(),
            (503, json!("unavailable"))
        );

        if hurried {
            server.signal.notify_one();
            assert_eq!(Reply::read(client).await.status, 503);
        } else {
            let sampled = Sampled { token: id("b"), logprobs: None };
            events
                .send(Ok(Event {
                    sampled,
                    finish: Some(Finish::Length),
                    cached_tokens: 0,
                    repairs: Vec::new(),
                }))
                .unwrap();
            assert_eq!(Reply::read(client).await.json()["choices"][0]["text"], "ab");
        }
        timeout(PATIENCE, server.task).await.unwrap().unwrap().unwrap();
    }
}
