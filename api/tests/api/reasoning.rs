//! Reasoning: where it starts and ends, its switch and its budget.

use tandem_api::{Chat, Effort, Finish, Reasoning, Request, Text};
use tandem_coordinator::Finish::{Length, Stop};
use tandem_step::Allowed;

use crate::fixtures::families::{self, HERMES, request, said, template, with_template};
use crate::fixtures::{byte_level, bytewise, decode, encode};
use crate::script::{exchange, refusal, whole};

/// Its prompt opens the reasoning, and it has no switch.
fn always_open() -> Text {
    with_template(&template(HERMES, "<think>{{ '\\n' }}"))
}

fn asking(reasoning: Reasoning) -> Request {
    request(Chat { reasoning, ..Chat::default() })
}

#[tokio::test]
async fn reasoning_is_told_from_the_answer() {
    let (own, open) = (families::text(HERMES), always_open());
    for (text, answer, reasoning, content) in [
        (&own, "<think>\né\n\n b\n</think>\n\n c \n", Some("é\n\n b"), " c \n"),
        (&own, "\n<think>\n\n</think>\n\nc", None, "c"),
        (&own, "c <think>d</think>", None, "c <think>d</think>"),
        (&own, "<think>a END", Some("a END"), ""),
        (&open, "a END <think></think>c</think> END d", Some("a END <think>"), "c</think> "),
    ] {
        let request = Request { stop: vec!["END".into(), "\n\n".into()], ..asking(Reasoning::default()) };
        let (asked, updates) = exchange(text, request, &said(text, answer), Stop).await;
        let (message, _) = whole(updates);
        assert_eq!((message.reasoning.as_deref(), &*message.content), (reasoning, content));
        assert!(asked.guide.is_none());
    }
}

#[tokio::test]
async fn a_tag_that_is_only_spelled_closes_nothing() {
    let (_, updates) =
        exchange(&always_open(), asking(Reasoning::default()), &bytewise("é</think>b".as_bytes()), Length)
            .await;
    assert_eq!(updates.last().unwrap().usage.reasoning_tokens, 11);
    let (message, finish) = whole(updates);
    assert_eq!((message.reasoning.unwrap(), finish), ("é</think>b".into(), Finish::Length));
}

#[tokio::test]
async fn a_budget_closes_the_reasoning_and_then_steers_no_more() {
    let text = always_open();
    let close = encode(&text, "</think>")[0];
    let effort = Reasoning { effort: Some(Effort::Minimal), ..Reasoning::default() };
    for (reasoning, budget) in [(effort, 256), (Reasoning { budget: Some(3), ..effort }, 3)] {
        let mut guide = exchange(&text, asking(reasoning), &[0], Length).await.0.guide.unwrap();
        let answer = [vec![0; budget], vec![close]].concat();
        assert!(guide.steer(&answer[..budget - 1]).unwrap().is_none());
        assert_eq!(guide.steer(&answer[..budget]).unwrap().allowed, Allowed::Only(close));
        assert!(guide.steer(&answer).unwrap().is_none() && guide.is_spent());
    }
}

#[tokio::test]
async fn reasoning_can_be_turned_off_with_or_without_a_switch() {
    let off = asking(Reasoning { enabled: Some(false), ..Reasoning::default() });
    for (text, ending) in
        [(families::text(HERMES), " <think></think>"), (always_open(), " <think>\n\n</think>\n\n")]
    {
        let (asked, updates) = exchange(&text, off.clone(), &said(&text, "a"), Stop).await;
        assert!(decode(&text, &asked.prompt).ends_with(ending) && asked.guide.is_none());
        assert_eq!(whole(updates).0.content, "a");
    }
    let unprompted = with_template(&template(HERMES, ""));
    let mut guide = exchange(&unprompted, off, &[0], Length).await.0.guide.unwrap();
    let tags = encode(&unprompted, "<think></think>");
    assert_eq!(guide.steer(&tags[..1]).unwrap().allowed, Allowed::Only(tags[1]));

    let on = asking(Reasoning { enabled: Some(true), ..Reasoning::default() });
    assert_eq!(refusal(&byte_level(), on).await, "reasoning_effort: this model does not reason");
}
