//! Hides numbers at even depths in a text that fills the context, and asks the model for each.

use std::io::Write;

use anyhow::{Result, bail};
use fastrand::Rng;
use tandem_api::{Prompt, Text};
use tandem_coordinator::{Coordinator, Request};
use tandem_step::Sampling;

const OWNERS: [&str; 8] = ["Alice", "Bruno", "Clara", "David", "Elena", "Felix", "Grace", "Henry"];
/// Enough for a number that is spelt digit by digit.
const ANSWER_TOKENS: usize = 10;
const FILLER: [[&str; 6]; 3] = [
    ["The river", "A cold wind", "The old road", "A flock of geese", "The evening train", "A thin mist"],
    ["passed", "turned towards", "came down from", "went round", "slowly left", "reached"],
    [
        "the hills",
        "the quiet village",
        "a field of barley",
        "the northern coast",
        "the forest",
        "an empty mill",
    ],
];

/// A text of so many sentences besides the hidden ones, and the numbers in it.
fn haystack(sentences: usize) -> (String, [u32; OWNERS.len()]) {
    let (mut rng, mut text) = (Rng::with_seed(1), String::from("Remember each person's secret number.\n\n"));
    let numbers = OWNERS.map(|_| rng.u32(10_000..100_000));
    for (owner, number) in OWNERS.iter().zip(numbers) {
        let mut filler = || -> String {
            let sentence = |_| FILLER.map(|words| words[rng.usize(..words.len())]).join(" ") + ". ";
            (0..sentences / (2 * OWNERS.len())).map(sentence).collect()
        };
        text += &format!("{}The secret number of {owner} is {number}. {}", filler(), filler());
    }
    (text, numbers)
}

fn question(text: &str, owner: &str) -> String {
    format!(
        "{text}\n\nQuestion: What is the secret number of {owner}?\nAnswer: The secret number of {owner} is"
    )
}

/// Reports each answer, and returns whether at least half are right.
pub async fn check(
    coordinator: &Coordinator,
    text: &Text,
    context: usize,
    out: &mut impl Write,
) -> Result<bool> {
    let mut sentences = context / 4;
    let (prompts, numbers) = loop {
        let (haystack, numbers) = haystack(sentences);
        let tokenize = |owner: &&str| text.tokenize(&Prompt::Text(question(&haystack, owner)));
        let prompts = OWNERS.iter().map(tokenize).collect::<Result<Vec<_>, _>>()?;
        let needed = prompts.iter().map(Vec::len).max().unwrap_or(0) + ANSWER_TOKENS;
        match sentences {
            _ if needed <= context => break (prompts, numbers),
            0 => bail!("recall takes a context of at least {needed} tokens; raise --context"),
            _ => sentences = sentences * context / needed,
        }
    };
    // The questions share the text, which the prefix cache then holds.
    let shared = prompts[0].iter().zip(&prompts[1]).take_while(|(a, b)| a == b).count();
    let mut found = 0;
    for (index, (prompt, number)) in prompts.into_iter().zip(numbers).enumerate() {
        tracing::debug!("asking {prompt:?}");
        let request = Request {
            boundaries: vec![shared],
            ..Request::new(prompt, Some(ANSWER_TOKENS), Sampling::GREEDY)
        };
        let (mut events, mut answer) = (coordinator.generate(request).await?, Vec::new());
        while let Some(event) = events.recv().await {
            answer.extend(text.token_bytes(event?.sampled.token));
        }
        let (answer, depth) =
            (String::from_utf8_lossy(&answer), (2 * index + 1) * shared / (2 * OWNERS.len()));
        if answer.replace(',', "").contains(&number.to_string()) {
            found += 1;
            writeln!(out, "  near token {depth:>6}: recalled {number}")?;
        } else {
            writeln!(out, "  near token {depth:>6}: missed {number}, and said {:?}", answer.trim())?;
        }
    }
    writeln!(out, "  {found} of {} numbers were recalled", OWNERS.len())?;
    Ok(2 * found >= OWNERS.len())
}
