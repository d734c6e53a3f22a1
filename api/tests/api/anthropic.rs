//! What `/v1/messages` takes and gives.

use serde_json::{Value, json};
use tandem_api::Settings;
use tandem_coordinator::{Finish, RequestError};

use crate::fixtures::decode;
use crate::fixtures::families::{self, HERMES, said};
use crate::script::{Reply, Server};

const MESSAGES: &str = "/v1/messages";
const ANSWER: &str = r#"<think>so</think>Wait. <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><tool_call>{"name": "f"}"#;

fn body(fields: Value) -> Value {
    let mut body = json!({"model": "any", "max_tokens": 99, "messages": [{"role": "user", "content": "a"}]});
    fields.as_object().unwrap().iter().for_each(|(name, value)| body[name] = value.clone());
    body
}

fn with_tools(stream: bool) -> Value {
    let thinking = json!({"type": "enabled", "budget_tokens": 50});
    json!({"tools": [{"name": "f", "input_schema": {}}], "thinking": thinking, "stream": stream})
}

/// The prompt, and what the client gets if the model says `answer`.
async fn exchange(fields: Value, answer: &str) -> (String, Reply) {
    let text = families::text(HERMES);
    let ((server, mut script), tokens) =
        (Server::with(text.clone(), Settings::default()).await, said(&text, answer));
    let counted = server.post("/v1/messages/count_tokens", body(fields.clone())).await;
    assert_eq!(counted.status, 200, "{}", counted.body);
    let (reply, (request, _)) =
        tokio::join!(server.post(MESSAGES, body(fields)), script.play(&tokens, Some(Finish::Stop)));
    assert_eq!(counted.json(), json!({"input_tokens": request.prompt.len()}));
    (decode(&text, &request.prompt), reply)
}

#[tokio::test]
async fn blocks_become_messages_and_a_last_one_from_the_assistant_is_continued() {
    let text = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let messages = json!([
        {"role": "user", "content": "a"},
        {"role": "user", "content": [text("b")]},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "hm", "signature": ""},
            {"type": "tool_use", "id": "one", "name": "f", "input": {}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "one", "content": [text("c")], "is_error": true}, text("d")]},
        {"role": "assistant", "content": "It"},
    ]);
    let (prompt, reply) =
        exchange(json!({"system": [text("x-anthropic-billing-header: cch=1a2b3;"), text("s")], "messages": messages, "stop_sequences": ["!"]}), " is!").await;
    assert_eq!(
        prompt.replace("<|im_start|>", "").replace("<|im_end|>", "|"),
        "system s|user a\nb|assistant <think>hm</think><tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>|\
         tool one Error: c|user d|assistant <think></think>It"
    );
    let reply = reply.json();
    assert_eq!(reply["content"], json!([{"type": "text", "text": " is"}]));
    assert_eq!([&reply["stop_reason"], &reply["stop_sequence"]], ["stop_sequence", "!"]);
    assert_eq!(reply["usage"]["cache_read_input_tokens"], 1);
}

#[tokio::test]
async fn an_answer_has_a_block_for_its_thinking_its_text_and_each_call() {
    let mut reply = exchange(with_tools(false), ANSWER).await.1.json();
    assert_ne!(reply["content"][2]["id"].take(), reply["content"][3]["id"].take());
    let call = |input| json!({"type": "tool_use", "id": null, "name": "f", "input": input});
    let (thinking, text) = (
        json!({"type": "thinking", "thinking": "so", "signature": ""}),
        json!({"type": "text", "text": "Wait."}),
    );
    assert_eq!(reply["content"], json!([thinking, text, call(json!({"a": 1})), call(json!({}))]));
    assert_eq!(reply["stop_reason"], "tool_use");

    let reply = exchange(with_tools(false), r#"<tool_call>{"name": "f", "arguments": {a}}"#).await.1.json();
    assert_eq!(reply["content"][0]["input"], json!({"INVALID_JSON": "{a}"}));
}

#[tokio::test]
async fn a_stream_opens_fills_and_closes_each_block() {
    let (_, reply) = exchange(with_tools(true), ANSWER).await;
    assert!(reply.body.starts_with("event: message_start\ndata: "));
    let word = |event: &Value| match event["type"].as_str().unwrap() {
        "content_block_start" => {
            format!("({} {} ", event["index"], event["content_block"]["type"].as_str().unwrap())
        }
        "content_block_delta" => {
            event["delta"].as_object().unwrap().values().nth(1).unwrap().as_str().unwrap().into()
        }
        "content_block_stop" => format!(" {})", event["index"]),
        "message_delta" => event["delta"]["stop_reason"].to_string(),
        kind => format!("[{kind}]"),
    };
    assert_eq!(
        String::from_iter(reply.events().iter().map(word)),
        r#"[message_start](0 thinking so 0)(1 text Wait. 1)(2 tool_use {"a": 1} 2)(3 tool_use {} 3)"tool_use"[message_stop]"#
    );
}

#[tokio::test]
async fn errors_have_anthropics_shape_and_names() {
    let (server, mut script) = Server::start(None).await;
    let failure = |reply: Reply| {
        let body = reply.json();
        assert_eq!(body["type"], "error");
        format!(
            "{} {} {}",
            reply.status,
            body["error"]["type"].as_str().unwrap(),
            body["error"]["message"].as_str().unwrap()
        )
    };
    for (fields, name) in [
        (
            json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
            "messages[0].content[0].type",
        ),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "tools[0].type"),
        (json!({"tool_choice": {"type": "tool", "name": "f"}}), "tool_choice"),
        (json!({"thinking": {"type": "enabled"}}), "thinking"),
        (json!({"stop_sequences": ["a".repeat(1025)]}), "stop_sequences"),
        (json!({"output_config": {"format": {"type": "json_schema", "schema": 1}}}), "output_config.format"),
        (json!({"mcp_servers": [{}]}), "mcp_servers"),
    ] {
        let said = failure(server.post(MESSAGES, body(fields)).await);
        assert!(said.starts_with(&format!("400 invalid_request_error {name}: ")), "{said}");
    }
    let too_long = RequestError::TooLong { prompt: 99, context: 64 };
    let (reply, ()) = tokio::join!(server.post(MESSAGES, body(json!({}))), script.refuse(too_long));
    assert_eq!(failure(reply), "400 invalid_request_error prompt is too long: 99 tokens > 63 maximum");
    assert!(failure(server.get(MESSAGES, &["origin: null"]).await).starts_with("403 permission_error"));

    let (reply, ()) = tokio::join!(server.post(MESSAGES, body(json!({"stream": true}))), async {
        drop(script.play(&[0], None).await)
    });
    assert_eq!(reply.events().pop().unwrap()["error"]["type"], "api_error");
}
