//! The gRPC API, through its client library.

use std::time::Duration;

use tandem_api::{Settings, Tls};
use tandem_client::{ChatRequest, Client, Error, Finish, Message, Options, Role, State, Tool, Verify};
use tandem_coordinator::Finish::{Length, Stop};
use tandem_coordinator::RequestError;
use tandem_proto::inference::GenerateRequest;
use tandem_proto::inference::inference_client::InferenceClient;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::fixtures::families::{self, HERMES, said};
use crate::fixtures::{byte_level, id};
use crate::script::{PATIENCE, Server, incident};

async fn connect(server: &Server) -> Client {
    Client::builder(format!("http://{}", server.address)).connect().await.unwrap()
}

fn endpoint(server: &Server) -> Endpoint {
    Endpoint::from_shared(format!("http://{}", server.address)).unwrap()
}

#[tokio::test]
async fn a_chat_comes_back_whole_with_its_verdict() {
    let text = families::text(HERMES);
    let (server, mut script) = Server::with(text.clone(), Settings::default()).await;
    let client = connect(&server).await;
    let request = ChatRequest {
        messages: vec![Message::new(Role::User, "a")],
        tools: vec![Tool { name: "f".into(), ..Tool::default() }],
        options: Some(Options { temperature: Some(0.5), max_tokens: Some(70), ..Options::default() }),
        ..ChatRequest::default()
    };
    let tokens = said(&text, r#"<think>so</think>Wait. <tool_call>{"name": "f", "arguments": {"a": 1}}"#);
    script.repairs = vec![incident(4)];
    let (answer, (asked, _)) = tokio::join!(client.chat(request.clone()), script.play(&tokens, Some(Stop)));
    assert_eq!((asked.sampling.temperature, asked.max_tokens), (0.5, Some(70)));
    assert_eq!(client.tokenize(request).await.unwrap(), asked.prompt);

    let reply = answer.unwrap().finish().await.unwrap();
    let Message { reasoning, content, calls, .. } = &reply.message;
    assert_eq!(
        [reasoning, content, &calls[0].name, &calls[0].arguments],
        ["so", "Wait.", "f", r#"{"a": 1}"#]
    );
    assert_eq!(Vec::from_iter(reply.tokens.iter().map(|token| token.id)), tokens);
    assert_eq!((reply.end.finish(), reply.end.usage.unwrap().cached_tokens), (Finish::Calls, 1));
    let integrity = reply.end.integrity.unwrap();
    assert_eq!((integrity.verify(), integrity.repairs[0].number), (Verify::Standard, 4));
}

#[tokio::test]
async fn token_ids_are_scored_and_the_digest_is_sha_256() {
    let (server, mut script) = Server::start(None).await;
    let (client, options) = (connect(&server).await, Options { score_prompt: true, ..Options::default() });
    let (answer, _) =
        tokio::join!(client.generate(vec![5, 6], options), script.play(&[1, 258], Some(Length)));
    let reply = answer.unwrap().finish().await.unwrap();
    assert_eq!(
        Vec::from_iter(reply.prompt_scores.iter().map(|token| (token.id, token.logprob))),
        [(6, Some(-0.5))]
    );
    // printf '\1\0\0\0\2\1\0\0' | sha256sum
    assert_eq!(reply.end.digest[..4], [0xfb, 0x8b, 0xbe, 0x2a]);
}

#[tokio::test]
async fn a_token_that_changes_on_its_way_is_noticed() {
    let (server, mut script) = Server::start(None).await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, target) = (relay.local_addr().unwrap(), server.address);
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = relay.accept().await.unwrap().0.into_split();
        let (mut from_server, mut to_server) = TcpStream::connect(target).await.unwrap().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
        let mut last = [0; 3];
        while let Ok(byte) = from_server.read_u8().await {
            // An update whose token is 7.
            to_client.write_u8(if last == [0x0a, 2, 8] && byte == 7 { 6 } else { byte }).await.unwrap();
            last = [last[1], last[2], byte];
        }
    });
    let client = Client::builder(format!("http://{address}")).connect().await.unwrap();
    let (answer, _) =
        tokio::join!(client.generate("a", Options::default()), script.play(&[7, 8], Some(Length)));
    assert_eq!(answer.unwrap().finish().await, Err(Error::Corrupt));
}

#[tokio::test]
async fn errors_are_typed() {
    let (server, mut script) = Server::start(None).await;
    let client = connect(&server).await;
    for (options, name) in [
        (Options { top_p: Some(2.0), ..Options::default() }, "top_p"),
        (Options { json_schema: "{".into(), ..Options::default() }, "json_schema"),
        (Options { json_schema: r#"{"not": {}}"#.into(), ..Options::default() }, "json_schema"),
    ] {
        let error = client.generate("a", options).await.err().unwrap();
        assert!(
            matches!(&error, Error::Invalid { parameter: Some(parameter), .. } if parameter == name),
            "{error}"
        );
    }
    for (refusal, expected) in [
        (RequestError::TooLong { prompt: 99, context: 64 }, Error::TooLong { prompt: 99, context: 64 }),
        (RequestError::Busy(3), Error::Busy(RequestError::Busy(3).to_string())),
        (RequestError::Unavailable("é".into()), Error::Unavailable("the cluster is not ready: é".into())),
    ] {
        let (answer, ()) = tokio::join!(client.generate("a", Options::default()), script.refuse(refusal));
        assert_eq!(answer.err(), Some(expected));
    }
    let tokens = [id("a")];
    let (answer, (_, events)) =
        tokio::join!(client.generate("a", Options::default()), script.play(&tokens, None));
    let mut answer = answer.unwrap();
    assert_eq!(answer.next().await.unwrap().unwrap().text(), "a");
    events.send(Err(RequestError::Failed("a worker failed".into()))).unwrap();
    assert!(answer.next().await.is_err());
    assert_eq!(answer.finish().await, Err(Error::Failed("a worker failed".into())));
}

#[tokio::test]
async fn a_dropped_answer_and_a_deadline_cancel_the_request() {
    let (server, mut script) = Server::start(None).await;
    let client = connect(&server).await;
    let (answer, (_, events)) =
        tokio::join!(client.generate("a", Options::default()), script.play(&[], None));
    drop(answer.unwrap());
    timeout(PATIENCE, events.closed()).await.expect("the request is cancelled");

    let hasty = client.with_timeout(Duration::from_millis(50));
    let incident = async { hasty.incidents(0).await?.next().await };
    assert_eq!(incident.await, Err(Error::DeadlineExceeded));

    // tonic's own client sends the deadline, but does not hold a stream to it.
    let mut plain = InferenceClient::new(endpoint(&server).connect().await.unwrap());
    let mut call = tonic::Request::new(GenerateRequest { prompt: Some("a".into()), options: None });
    call.set_timeout(Duration::from_secs(3));
    let (updates, (_, events)) = tokio::join!(plain.generate(call), script.play(&[], None));
    assert_eq!(updates.unwrap().get_mut().message().await.unwrap_err().code(), Code::DeadlineExceeded);
    assert!(events.is_closed());
}

#[tokio::test]
async fn status_incidents_and_health_follow_the_coordinator() {
    let (server, script) = Server::start(None).await;
    script.status.send_modify(|status| status.incidents = vec![incident(1), incident(2)]);
    let client = connect(&server).await;
    let status = client.status().await.unwrap();
    assert_eq!((&*status.model, status.state(), status.incidents[0].layer), ("tiny", State::Ready, Some(3)));

    let mut incidents = client.incidents(1).await.unwrap();
    assert_eq!(incidents.next().await.unwrap().unwrap().number, 2);
    script.status.send_modify(|status| status.incidents.push(incident(3)));
    assert_eq!(incidents.next().await.unwrap().unwrap().number, 3);

    let mut health = HealthClient::new(endpoint(&server).connect().await.unwrap());
    let mut changes = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(changes.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    script.status.send_modify(|status| status.state = tandem_coordinator::State::Loading);
    assert_eq!(changes.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    server.signal.notify_one();
    assert_eq!(incidents.next().await, Ok(None));
}

#[tokio::test]
async fn without_a_key_the_authority_must_be_loopback() {
    let (server, _script) = Server::start(None).await;
    let channel = endpoint(&server).origin("http://site.example".parse().unwrap()).connect().await.unwrap();
    let refusal = InferenceClient::new(channel).generate(GenerateRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
}

#[tokio::test]
async fn tls_and_the_key_guard_calls() {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let (certificate, key) = (own.cert.pem(), own.signing_key.serialize_pem());
    assert!(Tls::from_pem(other.cert.pem().as_bytes(), key.as_bytes()).is_err());
    let from_windows = format!("\u{feff}{}", certificate.replace('\n', "\r\n"));
    let tls = Some(Tls::from_pem(from_windows.as_bytes(), key.as_bytes()).unwrap());
    let settings = Settings { api_key: Some("secret".into()), tls, ..Settings::default() };
    let (server, _script) = Server::with(byte_level(), settings).await;
    let _silent = TcpStream::connect(server.address).await.unwrap();

    let status = async |authority: &str, key: &str| {
        let builder = Client::builder(format!("https://{}", server.address)).ca_certificate(authority);
        builder.api_key(key).connect().await?.status().await
    };
    assert_eq!(status(&certificate, "secret").await.unwrap().model, "tiny");
    std::assert_matches!(status(&certificate, "wrong").await, Err(Error::Denied(_)));
    std::assert_matches!(status(&other.cert.pem(), "secret").await, Err(Error::Connect { .. }));
}
