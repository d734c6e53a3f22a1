//! From tokens to pieces of text.

use tandem_api::{End, Finish, Message, Piece, Prompt, Request, Role, Text, Usage, generate};
use tandem_step::Sampling;

use crate::fixtures::{EMBEDDINGS, byte_level, encode, id, sentencepiece};
use crate::script::Script;

async fn pieces(text: &Text, prompt: Prompt, stop: &[&str], tokens: &[u32], finish: Finish) -> Vec<Piece> {
    let mut script = Script::new();
    let coordinator = script.coordinator.clone();
    let stop = stop.iter().map(|&stop| stop.into()).collect();
    let request = Request { prompt, sampling: Sampling::GREEDY, stop, max_tokens: None };
    let (answer, (_, events)) =
        tokio::join!(generate(&coordinator, text, request), script.play(tokens, Some(finish)));
    let (mut answer, mut pieces) = (answer.unwrap(), Vec::new());
    while let Some(piece) = answer.next().await {
        pieces.push(piece.unwrap());
    }
    assert!(events.is_closed(), "an answer that has ended holds no request");
    pieces
}

/// The pieces of an answer in the byte-level vocabulary, with a bar between them, and its end.
async fn barred(tokens: &[u32], stop: &[&str], finish: Finish) -> (String, End) {
    let pieces = pieces(&byte_level(), Prompt::Tokens(vec![0, 0]), stop, tokens, finish).await;
    (Vec::from_iter(pieces.iter().map(|piece| &*piece.text)).join("|"), pieces.last().unwrap().end.unwrap())
}

fn bytewise(bytes: &[u8]) -> Vec<u32> {
    let text = byte_level();
    bytes.iter().map(|&byte| (0..256).find(|&id| text.token_bytes(id) == [byte]).unwrap()).collect()
}

#[tokio::test]
async fn no_piece_splits_a_character() {
    assert_eq!(
        barred(&bytewise("aé🦀\u{fffd}".as_bytes()), &[], Finish::Length).await.0,
        "a||é||||🦀|||\u{fffd}"
    );
    assert_eq!(barred(&bytewise(b"\xffa\xe2b\xe2\x82"), &[], Finish::Length).await.0, "�|a||�b||�");
}

#[tokio::test]
async fn control_tokens_unknown_ids_and_the_stop_token_show_nothing() {
    let tokens = [id("<think>"), id("<s>"), EMBEDDINGS as u32 - 1, u32::MAX, id("a"), id("b")];
    let end = End { finish: Finish::Stop, usage: Usage { prompt_tokens: 2, completion_tokens: 6 } };
    assert_eq!(barred(&tokens, &[], Finish::Stop).await, ("<think>||||a|".into(), end));
}

#[tokio::test]
async fn text_is_held_while_it_may_start_a_stop_string() {
    for (answer, stop, expected, finish) in [
        ("xaaabyz", &["aab"][..], "x|||a|", Finish::Stop),
        ("abxa", &["abc", ""], "||abx|a", Finish::Length),
        ("aé!b", &["é!"], "a|||", Finish::Stop),
        ("ab", &["b"], "a|", Finish::Stop),
        ("abcd", &["abcd", "bc"], "||a", Finish::Stop),
    ] {
        let (pieces, end) = barred(&bytewise(answer.as_bytes()), stop, Finish::Length).await;
        assert_eq!((&*pieces, end.finish), (expected, finish), "{answer}");
    }
    assert_eq!(barred(&[id("<think>")], &["<think", "hi"], Finish::Length).await.0, "<t");
}

#[tokio::test]
async fn the_leading_space_of_sentencepiece_continues_a_prompt_but_does_not_open_a_reply() {
    let text = sentencepiece();
    let tokens = encode(&text, "Hello 🦀\n world");
    let chat = Prompt::Chat(vec![Message::new(Role::User, "a")]);
    for (prompt, expected) in [(chat, "Hello 🦀\n world"), (Prompt::Text("a".into()), " Hello 🦀\n world")]
    {
        let pieces = pieces(&text, prompt, &[], &tokens, Finish::Length).await;
        assert_eq!(pieces.into_iter().map(|piece| piece.text).collect::<String>(), expected);
    }
}
