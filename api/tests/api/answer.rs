//! From tokens to pieces of text.

use tandem_api::{Finish, Message, Prompt, Request, Role, Update, Usage, join};
use tandem_coordinator::Finish::{Length, Stop};

use crate::fixtures::{EMBEDDINGS, byte_level, bytewise, encode, id, sentencepiece};
use crate::script::{exchange, whole};

/// The text of each update in the byte-level vocabulary, with a bar between them, and the last update.
async fn barred(tokens: &[u32], stop: &[&str], finish: tandem_coordinator::Finish) -> (String, Update) {
    let stop = stop.iter().map(|&stop| stop.into()).collect();
    let request = Request { stop, ..Request::new(Prompt::Tokens(vec![0, 0])) };
    let (_, mut updates) = exchange(&byte_level(), request, tokens, finish).await;
    let texts = updates.iter().map(|update| join(update.pieces.clone()).content);
    (Vec::from_iter(texts).join("|"), updates.pop().unwrap())
}

#[tokio::test]
async fn no_piece_splits_a_character() {
    assert_eq!(barred(&bytewise("aé🦀\u{fffd}".as_bytes()), &[], Length).await.0, "a||é||||🦀|||\u{fffd}");
    assert_eq!(barred(&bytewise(b"\xffa\xe2b\xe2\x82"), &[], Length).await.0, "�|a||�b||�");
}

#[tokio::test]
async fn control_tokens_unknown_ids_and_the_stop_token_show_nothing() {
    let tokens = [id("<think>"), id("<s>"), EMBEDDINGS as u32 - 1, u32::MAX, id("a"), id("b")];
    let (texts, last) = barred(&tokens, &[], Stop).await;
    assert_eq!((&*texts, last.end.unwrap().finish), ("<think>||||a|", Finish::Stop));
    assert_eq!(
        last.usage,
        Usage { prompt_tokens: 2, cached_tokens: 1, completion_tokens: 6, reasoning_tokens: 0 }
    );
}

#[tokio::test]
async fn text_is_held_while_it_may_start_a_stop_string() {
    let at = |stop: &str| Finish::StopString(stop.into());
    for (answer, stop, expected, finish) in [
        ("xaaabyz", &["aab"][..], "x|||a|", at("aab")),
        ("abxa", &["abc", ""], "||abx|a", Finish::Length),
        ("aé!b", &["é!"], "a|||", at("é!")),
        ("ab", &["b"], "a|", at("b")),
        ("abcd", &["abcd", "bc"], "||a", at("bc")),
    ] {
        let (pieces, last) = barred(&bytewise(answer.as_bytes()), stop, Length).await;
        assert_eq!((&*pieces, last.end.unwrap().finish), (expected, finish), "{answer}");
    }
    assert_eq!(barred(&[id("<think>")], &["<think", "hi"], Length).await.0, "<t");
}

#[tokio::test]
async fn the_leading_space_of_sentencepiece_continues_a_prompt_but_does_not_open_a_reply() {
    let text = sentencepiece();
    let tokens = encode(&text, "Hello 🦀\n world");
    let chat = Prompt::Chat(vec![Message::new(Role::User, "a")].into());
    for (prompt, expected) in [(chat, "Hello 🦀\n world"), (Prompt::Text("a".into()), " Hello 🦀\n world")]
    {
        let (_, updates) = exchange(&text, Request::new(prompt), &tokens, Length).await;
        assert_eq!(whole(updates).0.content, expected);
    }
}
