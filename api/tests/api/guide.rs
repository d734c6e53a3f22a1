//! Penalties, and grammars under a model that writes at random.

use serde_json::{Map, Value, json};
use tandem_api::{
    Chat, Finish, Message, Prompt, Reasoning, Request, SamplingOptions, Text, Tool, ToolChoice,
};
use tandem_coordinator::Finish::{Length, Stop};

use crate::fixtures::families::{self, ALL, GRANITE, HERMES, LLAMA, MISTRAL, XML, request, said, tool};
use crate::fixtures::{EMBEDDINGS, byte_level};
use crate::script::{exchange, refusal, whole};

/// It has few enough values that a random walk soon ends.
fn schema() -> Value {
    let properties = json!({
        "unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
    });
    json!({
        "type": "object", "properties": properties, "required": ["unit", "days"], "additionalProperties": false,
        "$defs": {"unit": {"enum": ["°C", "F"]}, "flag": {"type": "boolean"}},
    })
}

#[track_caller]
fn assert_fits(json: &str) {
    let mut object: Map<_, _> = serde_json::from_str(json).unwrap_or_else(|_| panic!("{json:?}"));
    assert!(["°C", "F"].contains(&object.remove("unit").unwrap().as_str().unwrap()));
    assert!((1..=30).contains(&object.remove("days").unwrap().as_u64().unwrap()));
    let flags: Vec<bool> =
        object.remove("flags").map(|flags| serde_json::from_value(flags).unwrap()).unwrap_or_default();
    assert!(flags.len() <= 2 && object.is_empty(), "{json}");
}

/// The answer of a model that draws evenly from what the guide allows.
async fn walk(text: &Text, request: &Request, seed: u64) -> (Message, Finish) {
    let mut guide = exchange(text, request.clone(), &[0], Length).await.0.guide.unwrap();
    let (mut random, mut tokens) = (fastrand::Rng::with_seed(seed), Vec::new());
    while !tokens.last().is_some_and(|token| text.stop_tokens().contains(token)) {
        let steering = guide.steer(&tokens).unwrap();
        assert!(steering.fits(EMBEDDINGS));
        let is_open = |token: &u32| {
            steering.allowed.contains(*token) && steering.biases.iter().all(|bias| bias.0 != *token)
        };
        tokens.push(random.choice(Vec::from_iter((0..EMBEDDINGS as u32).filter(is_open))).unwrap());
    }
    whole(exchange(text, request.clone(), &tokens, Stop).await.1)
}

/// Whether the guide lets the model say this and stop.
async fn allows(text: &Text, request: &Request, answer: &str) -> bool {
    let (mut guide, tokens) =
        (exchange(text, request.clone(), &[0], Length).await.0.guide.unwrap(), said(text, answer));
    (0..tokens.len()).all(|at| guide.steer(&tokens[..at]).unwrap().allowed.contains(tokens[at]))
}

#[tokio::test]
async fn penalties_count_the_answer_and_biases_always_apply() {
    let sampling = SamplingOptions {
        frequency_penalty: 0.5,
        presence_penalty: 0.25,
        logit_bias: vec![(8, 3.0)],
        ..SamplingOptions::default()
    };
    let request = Request { sampling, ..Request::new(Prompt::Tokens(vec![5])) };
    let mut guide = exchange(&byte_level(), request, &[0], Length).await.0.guide.unwrap();
    assert_eq!(guide.steer(&[]).unwrap().biases, [(8, 3.0)]);
    let mut offsets = [0.0; 9];
    guide.steer(&[7, 8, 7]).unwrap().offsets(&mut offsets);
    assert_eq!(offsets[5..], [0.0, 0.0, -1.25, 2.25]);
}

#[tokio::test]
async fn a_schema_holds_after_any_reasoning() {
    let reasoning = Reasoning { budget: Some(20), ..Reasoning::default() };
    let request = Request { schema: Some(schema()), ..request(Chat { reasoning, ..Chat::default() }) };
    let (text, mut reasoned) = (families::text(HERMES), 0);
    for seed in 0..20 {
        let (message, finish) = walk(&text, &request, seed).await;
        assert_fits(&message.content);
        assert_eq!(finish, Finish::Stop);
        reasoned += usize::from(message.reasoning.is_some());
    }
    assert!((1..20).contains(&reasoned));
}

#[tokio::test]
async fn a_call_that_is_required_fits_its_schema_in_every_format() {
    let (tools, reasoning) = (
        vec![tool("f", schema()), tool("g", Value::Null)],
        Reasoning { budget: Some(5), ..Reasoning::default() },
    );
    for family in ALL {
        let (text, mut most) = (families::text(family), 0);
        for seed in 0..12 {
            let tool_choice = if seed < 3 { ToolChoice::Named("f".into()) } else { ToolChoice::Required };
            let chat = Chat { tools: tools.clone(), tool_choice, reasoning, ..Chat::default() };
            let (message, finish) = walk(&text, &request(chat), seed).await;
            assert_eq!((&*message.content, finish), ("", Finish::Calls), "{family}");
            assert!(seed >= 3 || message.calls.len() == 1 && message.calls[0].name == "f");
            most = most.max(message.calls.len());
            for call in message.calls {
                if call.name == "f" { assert_fits(&call.arguments) } else { assert_eq!(call.arguments, "{}") }
            }
        }
        assert_eq!(most > 1, family != LLAMA, "{family}");
    }
}

#[tokio::test]
async fn parameters_in_xml_are_found_behind_a_reference_and_refused_in_a_combination() {
    let mut whole = schema();
    let mut definitions = whole.as_object_mut().unwrap().remove("$defs").unwrap();
    definitions["whole"] = whole.clone();
    let calling = |schema| {
        request(Chat { tools: vec![tool("f", schema)], tool_choice: ToolChoice::Required, ..Chat::default() })
    };
    let (text, referring) = (families::text(XML), json!({"$ref": "#/$defs/whole", "$defs": definitions}));
    assert_fits(&walk(&text, &calling(referring), 0).await.0.calls[0].arguments);
    assert!(refusal(&text, calling(json!({"anyOf": [whole]}))).await.contains("`anyOf` in f"));
}

#[tokio::test]
async fn a_strict_tool_leaves_text_free_and_holds_calls() {
    let schema = json!({"properties": {"a": {"type": "string"}}, "required": ["a"]});
    let request =
        request(Chat { tools: vec![Tool { strict: true, ..tool("f", schema) }], ..Chat::default() });
    let list = r#"[{"name": "f", "arguments": {"KEY": "b"}}]"#;
    for (family, call) in [
        (HERMES, "So. <tool_call>\n{\"name\": \"f\", \"arguments\": {\"KEY\": \"b\"}}\n</tool_call>"),
        (
            XML,
            "So. <tool_call>\n<function=f>\n<parameter=KEY>\nb <\nc\n</parameter>\n</function>\n</tool_call>",
        ),
        (MISTRAL, &format!("So. [TOOL_CALLS]{list}")),
        (GRANITE, &format!("<|tool_call|>{list}")),
        (GRANITE, &format!("<tool_call>{list}")),
        (LLAMA, r#"{"name": "f", "parameters": {"KEY": "b"}}"#),
        (LLAMA, r#"<|python_tag|>{"name": "f", "parameters": {"KEY": "b"}}"#),
    ] {
        let text = families::text(family);
        assert!(allows(&text, &request, "Just <b>{words}</b>.\n").await, "{family}");
        assert!(allows(&text, &request, &call.replace("KEY", "a")).await, "{call}");
        assert!(!allows(&text, &request, call).await, "{call}");
    }
    assert!(!allows(&families::text(XML), &request, "<function=f></function>").await);
}

#[tokio::test]
async fn a_schema_that_cannot_be_enforced_is_refused_and_one_that_is_deep_does_no_harm() {
    let text = families::text(XML);
    let with = |schema| Request { schema: Some(schema), ..request(Chat::default()) };
    for (schema, words) in [
        (json!({"uniqueItems": true}), "uniqueItems"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"description": "a".repeat(256 << 10)}), "256 KiB"),
        (json!([]), "must be an object"),
        (json!({"$ref": "#"}), "cannot be enforced"),
    ] {
        let message = refusal(&text, with(schema)).await;
        assert!(message.starts_with("response_format: ") && message.contains(words), "{message}");
    }
    let tools = vec![Tool {
        strict: true,
        ..tool("f", json!({"properties": {"a": {"type": "string", "pattern": "b"}}}))
    }];
    assert!(refusal(&text, request(Chat { tools, ..Chat::default() })).await.contains("`pattern` in f"));

    let chain: Map<_, _> = (0..6000)
        .map(|link| (link.to_string(), json!({"items": {"$ref": format!("#/d/{}", link + 1)}})))
        .collect();
    assert!(refusal(&text, with(json!({"$ref": "#/d/0", "d": chain}))).await.contains("'6000' not found"));
}
