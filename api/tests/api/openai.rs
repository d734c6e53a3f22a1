//! What the two generating endpoints take and give.

use serde_json::{Value, json};
use tandem_api::Settings;
use tandem_coordinator::{Finish, Request, RequestError};
use tandem_step::Sampling;

use crate::fixtures::families::{self, HERMES, said};
use crate::fixtures::{byte_level, decode, encode, folder, gguf, id};
use crate::script::{Reply, Server, incident};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

/// A small request to `path`, with more fields.
fn body(path: &str, fields: Value) -> Value {
    let mut body = if path == CHAT {
        json!({"messages": [{"role": "user", "content": "a"}]})
    } else {
        json!({"prompt": "xé"})
    };
    fields.as_object().unwrap().iter().for_each(|(name, value)| body[name] = value.clone());
    body
}

/// What the coordinator is asked, and what the client gets, if the model says "aé" in three tokens and stops.
async fn exchange(path: &str, fields: Value) -> (Request, Reply) {
    let (server, mut script) = Server::start(None).await;
    let tokens = ["a", "Ã", "©", "<|im_end|>"].map(id);
    let (reply, (request, _)) =
        tokio::join!(server.post(path, body(path, fields)), script.play(&tokens, Some(Finish::Stop)));
    assert_eq!(reply.status, 200, "{}", reply.body);
    (request, reply)
}

#[tokio::test]
async fn a_chat_request_reaches_the_coordinator_and_is_answered() {
    let parts = json!([{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]);
    let fields = json!({
        "model": "any name", "messages": [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}],
        "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "seed": -2,
        "max_tokens": 5, "max_completion_tokens": 9,
    });
    let (request, reply) = exchange(CHAT, fields).await;
    let sampling =
        Sampling { temperature: 0.5, top_k: 7, top_p: 0.75, min_p: 0.25, seed: u64::MAX - 1, logprobs: None };
    let (prompt, stop_tokens) =
        (encode(&byte_level(), "system: a;user: b\nc;"), byte_level().stop_tokens().into());
    assert_eq!(
        (request.prompt.clone(), request.max_tokens, request.sampling, request.stop_tokens),
        (prompt, Some(9), sampling, stop_tokens)
    );

    let (reply, prompt) = (reply.json(), request.prompt.len());
    assert_eq!([&reply["object"], &reply["model"]], ["chat.completion", "tiny"]);
    let message = json!({"role": "assistant", "content": "aé"});
    assert_eq!(
        reply["choices"],
        json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}])
    );
    assert_eq!(
        reply["usage"],
        json!({
            "prompt_tokens": prompt, "completion_tokens": 4, "total_tokens": prompt + 4,
            "prompt_tokens_details": {"cached_tokens": 1}, "completion_tokens_details": {"reasoning_tokens": 0},
        })
    );
}

#[tokio::test]
async fn a_stream_has_the_role_once_then_the_finish_the_usage_and_done() {
    let (_, reply) = exchange(CHAT, json!({"stream": true, "stream_options": {"include_usage": true}})).await;
    assert!(reply.head.contains("text/event-stream"));
    let events = reply.events();
    let choices = events[..3].iter().map(|event| &event["choices"][0]);
    assert_eq!(
        Value::from_iter(choices.map(|choice| json!([choice["delta"], choice["finish_reason"]]))),
        json!([[{"role": "assistant", "content": "a"}, null], [{"content": "é"}, null], [{"content": ""}, "stop"]]),
    );
    assert_eq!((&events[3]["choices"], &events[3]["usage"]["completion_tokens"]), (&json!([]), &json!(4)));
    assert!(
        events[..4]
            .iter()
            .all(|event| event["id"] == events[0]["id"] && event["object"] == "chat.completion.chunk")
    );
    assert_eq!(events[4..], ["[DONE]"]);
}

#[tokio::test]
async fn chat_logprobs_give_each_token_its_bytes_and_alternatives() {
    let (_, reply) = exchange(CHAT, json!({"logprobs": true, "top_logprobs": 2})).await;
    let content = &reply.json()["choices"][0]["logprobs"]["content"];
    let top = json!([{"token": "z", "logprob": -0.25, "bytes": [122]}, {"token": "y", "logprob": -9999.0, "bytes": [121]}]);
    assert_eq!(
        content[1],
        json!({"token": "bytes:\\xc3", "logprob": -0.5, "bytes": [0xc3], "top_logprobs": top})
    );

    let (_, reply) = exchange(CHAT, json!({"logprobs": true, "top_logprobs": 2, "stream": true})).await;
    let streamed =
        reply.events().into_iter().map(|event| event["choices"][0]["logprobs"]["content"][0].clone());
    assert_eq!(Value::from_iter(streamed.filter(|entry| !entry.is_null())), *content);
}

#[tokio::test]
async fn completion_logprobs_are_in_columns() {
    let (request, reply) = exchange(COMPLETIONS, json!({"logprobs": 1})).await;
    assert_eq!(request.max_tokens, Some(16));
    let tokens = ["a", "bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"];
    let logprobs = json!({
        "tokens": tokens,
        "token_logprobs": [-0.5, -0.5, -0.5, -0.5],
        "top_logprobs": tokens.map(|token| json!({"z": -0.25, token: -0.5})),
        "text_offset": [2, 3, 4, 4],
    });
    assert_eq!(
        reply.json()["choices"],
        json!([{"index": 0, "text": "aé", "logprobs": logprobs, "finish_reason": "stop"}])
    );
}

#[tokio::test]
async fn a_completion_takes_token_ids_and_a_stop_string_and_draws_its_own_seed() {
    let mut seeds = Vec::new();
    for (prompt, stop) in [(json!([5, 6]), json!("é")), (json!([[5, 6]]), json!(["q", "é"]))] {
        let (request, reply) =
            exchange(COMPLETIONS, json!({"prompt": prompt, "stop": stop, "stream": true})).await;
        assert_eq!(request.prompt, [5, 6]);
        let texts = reply.events().into_iter().map(|event| event["choices"][0]["text"].clone());
        assert_eq!(Value::from_iter(texts), json!(["a", "", null]));
        seeds.push(request.sampling.seed);
    }
    assert_ne!(seeds[0], seeds[1]);
}

#[tokio::test]
async fn neutral_values_pass() {
    let fields = json!({
        "n": 1, "frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "tools": [], "tool_choice": "none",
        "response_format": {"type": "text"}, "echo": false, "user": "u", "top_k": -1, "stop": null, "suffix": null,
        "seed": 0, "temperature": 0,
    });
    let (request, _) = exchange(CHAT, fields).await;
    assert!(request.sampling == Sampling::GREEDY && request.guide.is_none());
}

#[tokio::test]
async fn a_bad_or_unsupported_parameter_is_refused_by_name() {
    let (server, _script) = Server::start(None).await;
    let either = json!([
           ["functions", [{"name": "f"}]], ["tool_choice", "required"], ["n", 0], ["n", 129], ["frequency_penalty", 2.5],
           ["presence_penalty", -3], ["logit_bias", {"512": 1}], ["logit_bias", {"5": 101}], ["logit_bias", {"a": 1}],
           ["response_format", {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}],
           ["repetition_penalty", 1.1], ["best_of", 2], ["reasoning_effort", "high"],
    ["suffix", "a"], ["temprature", 0], ["temperature", -1], ["temperature", 101],
           ["temperature", "hot"], ["top_p", 1.5], ["min_p", -0.1], ["top_k", -2], ["seed", 1.5], ["max_tokens", 0],
           ["max_tokens", -1], ["stop", [1]], ["stop", "a".repeat(1025)], ["stream", 1], ["stream_options", true],
       ]);
    let mut cases = Vec::new();
    for (name, value) in crate::fixtures::parse::<Vec<(String, Value)>>(&either) {
        cases.extend([CHAT, COMPLETIONS].map(|path| (path, json!({&name: value}), name.clone())));
    }
    let message = |message: Value| json!({"messages": [message]});
    let others = [
        (CHAT, json!({"messages": null}), "messages"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, message(json!("a")), "messages[0]"),
        (CHAT, message(json!({"role": "function", "content": "a"})), "messages[0].role"),
        (CHAT, message(json!({"role": "user"})), "messages[0].content"),
        (
            CHAT,
            message(json!({"role": "user", "content": [{"type": "image_url"}]})),
            "messages[0].content[0].type",
        ),
        (
            CHAT,
            message(json!({"role": "assistant", "tool_calls": [{}]})),
            "messages[0].tool_calls[0].function",
        ),
        (CHAT, json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (CHAT, json!({"tools": [{"function": {"name": "a b"}}]}), "tools[0]"),
        (CHAT, json!({"chat_template_kwargs": {"messages": []}}), "chat_template_kwargs"),
        (CHAT, json!({"response_format": {"type": "regex"}}), "response_format.type"),
        (
            CHAT,
            json!({"response_format": {"type": "text", "schema": {"type": "object"}}}),
            "response_format.schema",
        ),
        (
            CHAT,
            json!({"tools": [{"function": {"name": "a", "paramters": {"a": 1}}}]}),
            "tools[0].function.paramters",
        ),
        (CHAT, json!({"echo": true}), "echo"),
        (CHAT, json!({"top_logprobs": 1}), "top_logprobs"),
        (COMPLETIONS, json!({"logprobs": 21}), "logprobs"),
        (COMPLETIONS, json!({"prompt": ["a", 1]}), "prompt"),
        (COMPLETIONS, json!({"prompt": [512]}), "prompt"),
        (COMPLETIONS, json!({"prompt": []}), "prompt"),
    ];
    cases.extend(others.map(|(path, fields, name)| (path, fields, name.into())));
    for (path, fields, name) in cases {
        let reply = server.post(path, body(path, fields)).await;
        let error = &reply.json()["error"];
        assert_eq!((reply.status, &error["param"]), (400, &json!(name)), "{error}");
        assert!(
            error["message"].as_str().unwrap().starts_with(&name) && error["type"] == "invalid_request_error"
        );
    }
}

#[tokio::test]
async fn a_refusal_has_its_status_even_if_a_stream_was_asked_for() {
    let (server, mut script) = Server::start(None).await;
    for (error, status, code) in [
        (RequestError::TooLong { prompt: 99, context: 64 }, 400, "context_length_exceeded"),
        (RequestError::Busy(3), 429, "rate_limit_exceeded"),
        (RequestError::Unavailable("loading".into()), 503, "unavailable"),
    ] {
        let (reply, ()) = tokio::join!(
            server.post(CHAT, body(CHAT, json!({"stream": true}))),
            script.refuse(error.clone())
        );
        assert_eq!(reply.failure(), (status, code.into()));
        assert_eq!(reply.json()["error"]["message"], error.to_string());
    }
}

#[tokio::test]
async fn an_answer_that_breaks_off_is_an_error() {
    let (server, mut script) = Server::start(None).await;
    for (stream, fault) in [(true, Some("worker a failed")), (true, None), (false, None)] {
        let (reply, ()) = tokio::join!(server.post(CHAT, body(CHAT, json!({"stream": stream}))), async {
            let (_, events) = script.play(&[id("a")], None).await;
            fault.into_iter().for_each(|fault| events.send(Err(RequestError::Failed(fault.into()))).unwrap());
        });
        let (status, last) = if stream { (200, reply.events().pop().unwrap()) } else { (500, reply.json()) };
        assert_eq!(reply.status, status);
        assert!(last["error"]["message"].as_str().unwrap().contains(fault.unwrap_or("coordinator stopped")));
    }
}

#[tokio::test]
async fn sampling_defaults_come_from_the_model() {
    let generation = |config| folder(&[("generation_config.json", config)]).unwrap();
    let keys =
        json!({"general.sampling.temp": 0.5, "general.sampling.top_k": 20, "general.sampling.top_p": 0.25});
    for (text, expected) in [
        (gguf(keys).unwrap(), (0.5, 20, 0.75)),
        (
            generation(r#"{"do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": 0.25}"#),
            (0.5, 20, 0.75),
        ),
        (generation(r#"{"do_sample": false, "temperature": 0.5, "top_k": -1}"#), (0.0, 0, 0.75)),
        (generation(r#"{"temperature": -1}"#), (1.0, 0, 0.75)),
    ] {
        let (server, mut script) = Server::with(text, Settings::default()).await;
        let asking = server.post(COMPLETIONS, json!({"prompt": "a", "top_p": 0.75}));
        let (_, (Request { sampling, .. }, _)) = tokio::join!(asking, script.play(&[0], Some(Finish::Stop)));
        assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), expected);
    }
}

#[tokio::test]
async fn each_prompt_gets_n_choices_with_seeds_of_their_own_and_one_verdict() {
    for stream in [false, true] {
        let (server, mut script) = Server::start(None).await;
        let fields = json!({"prompt": [[5], [6, 7]], "n": 2, "seed": 9, "stream": stream, "stream_options": {"include_usage": true}});
        let (reply, asked) = tokio::join!(server.post(COMPLETIONS, fields), async {
            let mut asked = Vec::new();
            for letter in ["a", "b", "c", "d"] {
                script.repairs = vec![incident(1)];
                let (request, _) = script.play(&[id(letter)], Some(Finish::Length)).await;
                asked.push((request.prompt[0], request.sampling.seed));
            }
            asked
        });
        assert_eq!(asked, [(5, 9), (5, 10), (6, 9), (6, 10)]);
        let chunks = if stream { reply.events()[..5].to_vec() } else { vec![reply.json()] };
        let choices = chunks.iter().flat_map(|chunk| chunk["choices"].as_array().unwrap());
        let mut texts =
            Vec::from_iter(choices.map(|choice| format!("{}{}", choice["index"], choice["text"])));
        texts.sort();
        assert_eq!(texts.concat(), r#"0"a"1"b"2"c"3"d""#);
        let last = chunks.last().unwrap();
        assert_eq!([&last["usage"]["prompt_tokens"], &last["usage"]["completion_tokens"]], [3, 4]);
        assert_eq!(last["integrity"], json!({"verify": "standard", "repairs": [incident(1)]}));
    }
}

#[tokio::test]
async fn echo_gives_the_prompt_and_its_log_probabilities() {
    let (server, mut script) =
        Server::with(gguf(json!({"ggml.add_bos_token": true})).unwrap(), Settings::default()).await;
    for (answer, text, offsets) in
        [(&[id("a")][..], "xqa", json!([0, 0, 1, 2])), (&[], "xq", json!([0, 0, 1]))]
    {
        let fields = json!({"prompt": "xq", "echo": true, "logprobs": 1, "max_tokens": answer.len()});
        let (reply, _) =
            tokio::join!(server.post(COMPLETIONS, fields), script.play(answer, Some(Finish::Length)));
        let (choice, count) = (&reply.json()["choices"][0], 3 + answer.len());
        assert_eq!([&choice["text"], &choice["finish_reason"]], [text, "length"]);
        assert_eq!(choice["logprobs"]["tokens"], json!(["<s>", "x", "q", "a"][..count]));
        assert_eq!(
            choice["logprobs"]["token_logprobs"],
            json!([None, Some(-0.5), Some(-0.5), Some(-0.5)][..count])
        );
        assert_eq!(choice["logprobs"]["text_offset"], offsets);
    }
}

#[tokio::test]
async fn reasoning_and_calls_go_in_and_come_out_streamed_or_not() {
    let text = families::text(HERMES);
    let (server, mut script) = Server::with(text.clone(), Settings::default()).await;
    let call = json!({"id": "one", "type": "function", "function": {"name": "f", "arguments": "{\"a\":1}"}});
    let mut fields = json!({
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [
            {"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "one", "content": "2"},
        ],
    });
    let call =
        |value| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"a\": {value}}}}}\n</tool_call>");
    let tokens = said(&text, &format!("<think>so</think>{}\n{}", call(3), call(4)));
    let (reply, (request, _)) =
        tokio::join!(server.post(CHAT, fields.clone()), script.play(&tokens, Some(Finish::Stop)));
    assert!(
        decode(&text, &request.prompt)
            .contains(&format!("hm</think>{}<|im_end|><|im_start|>tool one 2", call(1)))
    );
    let choice = &reply.json()["choices"][0];
    let message = &choice["message"];
    assert_eq!(
        json!([choice["finish_reason"], message["content"], message["reasoning_content"]]),
        json!(["tool_calls", null, "so"])
    );
    assert_eq!(message["tool_calls"][1]["function"], json!({"name": "f", "arguments": "{\"a\": 4}"}));
    assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);

    fields["stream"] = true.into();
    let (reply, _) = tokio::join!(server.post(CHAT, fields), script.play(&tokens, Some(Finish::Stop)));
    let mut calls = [String::new(), String::new()];
    for event in reply.events() {
        for call in event["choices"][0]["delta"]["tool_calls"].as_array().into_iter().flatten() {
            let parts = ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap_or_default());
            calls[call["index"].as_u64().unwrap() as usize].extend(parts);
        }
    }
    assert_eq!(calls, [r#"f{"a": 3}"#, r#"f{"a": 4}"#]);
}
