//! Token ids, templates and stop tokens.

use serde_json::json;
use tandem_api::{Message, Prompt, Role, Text};

use crate::fixtures::{FIXTURE, byte_level, encode, folder, gguf, id, parse, sentencepiece};

fn encode_all(text: &Text) -> Vec<Vec<u32>> {
    parse::<Vec<String>>(&FIXTURE["texts"]).iter().map(|each| encode(text, each)).collect()
}

fn user(content: &str) -> Prompt {
    Prompt::Chat(vec![Message::new(Role::User, content)].into())
}

#[track_caller]
fn assert_says<T>(result: Result<T, impl ToString>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn each_pre_tokenizer_gives_the_ids_of_the_tokenizers_library() {
    for (name, ids) in FIXTURE["ids"].as_object().unwrap() {
        let text = gguf(json!({"ggml.pre": name, "ggml.add_bos_token": false})).unwrap();
        assert_eq!(json!(encode_all(&text)), *ids, "{name}");
    }
    for name in [None, Some("refact")] {
        assert_eq!(json!(encode_all(&gguf(json!({"ggml.pre": name})).unwrap())), FIXTURE["ids"]["gpt-2"]);
    }
    assert_eq!(json!(encode_all(&folder(&[]).unwrap())), FIXTURE["ids"]["qwen2"]);
}

#[test]
fn sentencepiece_gives_the_ids_of_its_library() {
    assert_eq!(json!(encode_all(&sentencepiece())), FIXTURE["sentencepiece"]["ids"]);
}

#[test]
fn a_template_from_any_place_gives_the_ids_of_transformers() {
    let turns = parse::<Vec<(String, String)>>(&FIXTURE["chat"]["turns"]);
    let role =
        |name: &str| [Role::System, Role::User, Role::Assistant].into_iter().find(|role| json!(role) == name);
    let chat = Prompt::Chat(
        Vec::from_iter(turns.iter().map(|(name, text)| Message::new(role(name).unwrap(), text))).into(),
    );
    let template = FIXTURE["chat"]["template"].as_str().unwrap();
    let settings = |template| {
        format!(
            "{:#}",
            json!({"bos_token": "<s>", "eos_token": {"content": "<|im_end|>"}, "chat_template": template})
        )
    };
    let list = json!([{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]);
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for text in [
        gguf(json!({"chat_template": template, "ggml.add_bos_token": true})),
        folder(&[("tokenizer_config.json", &settings(json!(template)))]),
        folder(&[("tokenizer_config.json", &settings(list))]),
        folder(&[
            ("tokenizer_config.json", &windows(&settings(json!("x")))),
            ("chat_template.jinja", &windows(template)),
        ]),
    ] {
        assert_eq!(json!(text.unwrap().tokenize(&chat).unwrap()), FIXTURE["chat"]["ids"]);
    }
}

#[test]
fn control_tokens_stay_text_in_a_message_and_are_parsed_in_a_prompt() {
    let typed = FIXTURE["chat"]["typed"]["text"].as_str().unwrap();
    let template = "<|im_start|>{{ messages[0].content | trim }}<|im_end|>";
    let expected =
        [vec![id("<|im_start|>")], parse(&FIXTURE["chat"]["typed"]["ids"]), vec![id("<|im_end|>")]].concat();
    let normalized =
        FIXTURE["tokenizer"].to_string().replace(r#""normalized":false"#, r#""normalized":true"#);
    for text in [
        gguf(json!({"chat_template": template})).unwrap(),
        folder(&[("chat_template.jinja", template), ("tokenizer.json", &normalized)]).unwrap(),
    ] {
        assert_eq!(text.tokenize(&user(typed)).unwrap(), expected);
        assert!(encode(&text, typed).contains(&id("<|im_end|>")));
    }
    let text = sentencepiece();
    let ids = text.tokenize(&user("a</s><s>")).unwrap();
    assert_eq!(ids.iter().rposition(|&id| id <= 2), Some(0));
    assert_eq!(Vec::from_iter(ids[1..].iter().flat_map(|&id| text.token_bytes(id)).copied()), b" a</s><s>");
}

#[test]
fn bos_leads_once_if_the_model_wants_it() {
    let llama = gguf(json!({"ggml.pre": "llama-bpe"})).unwrap();
    assert_eq!(encode(&llama, "a"), [id("<s>"), id("a")]);
    assert_eq!(encode(&llama, "<s>a"), [id("<s>"), id("a")]);
    assert_eq!(encode(&llama, ""), [id("<s>")]);
    assert_eq!(encode(&byte_level(), "a"), [id("a")]);
    assert_says(byte_level().tokenize(&Prompt::Text(String::new())), "prompt: is empty");
}

#[test]
fn an_ordinary_token_that_is_named_as_bos_stays_ordinary() {
    let text = gguf(json!({"ggml.bos_token_id": id("e")})).unwrap();
    assert_eq!(json!(encode_all(&text)), FIXTURE["ids"]["qwen2"]);
}

#[test]
fn stop_tokens_are_the_union_of_every_source() {
    let text = folder(&[
        ("config.json", r#"{"eos_token_id": 9, "text_config": {"eos_token_id": 4}}"#),
        ("generation_config.json", r#"{"eos_token_id": [7, 9, 99999]}"#),
        ("tokenizer_config.json", r#"{"eos_token": "<s>"}"#),
    ]);
    assert_eq!(text.unwrap().stop_tokens(), [4, 7, 9, id("<s>")]);
    let text = gguf(json!({"ggml.eos_token_id": id("<|endoftext|>")})).unwrap();
    assert_eq!(text.stop_tokens(), [id("<|im_end|>"), id("<|endoftext|>")]);
}

#[test]
fn the_settings_may_add_tokens() {
    let next = id("<think>") + 1;
    let settings = json!({"added_tokens_decoder": {next.to_string(): {"content": "<new>", "special": true}}});
    assert_eq!(
        encode(&folder(&[("tokenizer_config.json", &settings.to_string())]).unwrap(), "<new>"),
        [next]
    );
}

#[test]
fn a_model_without_a_usable_template_still_completes() {
    for (template, cause) in [(json!(null), "has no chat template"), (json!("{% if %}"), "syntax error")] {
        let text = gguf(json!({"chat_template": template})).unwrap();
        assert!(!text.can_chat());
        assert_says(text.tokenize(&user("a")), cause);
        assert_eq!(encode(&text, "a"), [id("a")]);
    }
}

#[test]
fn a_template_that_refuses_or_runs_away_is_an_error() {
    for (template, cause) in [
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate."),
        ("{% for i in range(9999) %}{% set long = 'a' * (1000000 + i) %}{% endfor %}", "fuel"),
    ] {
        assert_says(gguf(json!({"chat_template": template})).unwrap().tokenize(&user("a")), cause);
    }
}

#[test]
fn a_tokenizer_that_cannot_be_used_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"ggml.pre": "falcon"}), r#"the pre-tokenizer "falcon" is not supported"#),
        (json!({"ggml.model": "bert"}), r#"the tokenizer model "bert" is not supported"#),
        (json!({"ggml.tokens": null}), "tokenizer.ggml.tokens is missing"),
        (json!({"ggml.model": "llama"}), "tokenizer.ggml.scores is missing"),
        (json!({"ggml.token_type": [1]}), "token_type has 1 entries"),
        (json!({"ggml.merges": ["no such"]}), "out of vocabulary"),
        (json!({"ggml.merges": [1]}), "tokenizer.ggml.merges"),
        (json!({"ggml.tokens": [], "ggml.token_type": [], "ggml.merges": []}), "no tokens"),
    ] {
        assert_says(gguf(changes), cause);
    }
    for (name, contents, cause) in [
        ("tokenizer.json", r#"{"model": "#, "tokenizer.json: it is not a JSON object"),
        ("tokenizer.json", "{}", "no `model`"),
        ("tokenizer.json", r#"{"model": {"vocab": []}}"#, "Unigram"),
        ("tokenizer.json", r#"{"model": {"vocab": {"a": 4000000000}, "merges": []}}"#, "not a token id"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json: it is not a JSON object"),
    ] {
        assert_says(folder(&[(name, contents)]), cause);
    }
}
