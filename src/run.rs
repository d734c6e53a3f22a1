//! `tandem run`

use std::io::{IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use tandem_api::{Finish, Message, Prompt, Request, Role, Text, generate};
use tandem_coordinator::Coordinator;
use tandem_step::Sampling;
use tokio::signal::ctrl_c;
use tokio::sync::oneshot;

/// The tokens that a single answer gets room for by default.
const ONE_ANSWER: usize = 16_384;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: crate::cluster::Args,
    /// What to answer [default: all of standard input, or a chat if that is a terminal]
    prompt: Option<String>,
    /// The system message [default: the model's own]
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.0, value_name = "T")]
    temperature: f32,
    /// For a temperature above 0 [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most tokens in one answer [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

struct Conversation<'a> {
    args: &'a Args,
    coordinator: Coordinator,
    text: Text,
    messages: Vec<Message>,
}

pub fn run(mut args: Args) -> Result<()> {
    let prompt = match &args.prompt {
        None if !std::io::stdin().is_terminal() => Some(
            std::io::read_to_string(std::io::stdin())
                .context("cannot read the prompt from standard input")?,
        ),
        prompt => prompt.clone(),
    };
    let model = args.cluster.open()?;
    let text = Text::open(&model)?;
    if !text.can_chat() && args.system.is_none() {
        eprintln!("This model has no usable chat template, so it continues your text.");
    }
    let messages: Vec<_> = args.system.iter().map(|system| Message::new(Role::System, system)).collect();
    if let Some(prompt) = &prompt {
        // A whole context can be gigabytes, which one answer would only wait for.
        let tokens = text.tokenize(&ask(&text, &mut messages.clone(), prompt))?.len();
        args.cluster.most_context = Some(tokens.saturating_add(args.max_tokens.unwrap_or(ONE_ANSWER).max(1)));
    }
    crate::block_on(args.cluster.with(&model, async |coordinator| {
        crate::cluster::ready(&coordinator).await;
        let mut conversation = Conversation { args: &args, coordinator, text, messages };
        match prompt {
            Some(prompt) => conversation.answer(prompt).await,
            None => conversation.chat().await,
        }
    }))
}

/// Adds a question to the history, and gives the prompt for it. A base model has no template, and continues
/// the question, unless there is a system message that it would have to ignore.
fn ask(text: &Text, messages: &mut Vec<Message>, question: &str) -> Prompt {
    messages.push(Message::new(Role::User, question));
    if text.can_chat() || messages[0].role == Role::System {
        Prompt::Chat(messages.clone())
    } else {
        Prompt::Text(question.into())
    }
}

/// It reads on a thread of its own, which the runtime does not wait for at exit.
async fn read_line() -> Result<Option<String>> {
    let (sender, line) = oneshot::channel();
    std::thread::spawn(|| sender.send(std::io::stdin().lines().next()));
    Ok(line.await?.transpose()?)
}

impl Conversation<'_> {
    async fn chat(&mut self) -> Result<()> {
        eprintln!("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the chat.");
        loop {
            eprint!("> ");
            let line = tokio::select! {
                line = read_line() => line?,
                _ = ctrl_c() => None,
            };
            let Some(line) = line else {
                eprintln!();
                return Ok(());
            };
            if !line.trim().is_empty() {
                tokio::select! {
                    answered = self.answer(line) => answered.unwrap_or_else(|error| eprintln!("error: {error:#}")),
                    _ = ctrl_c() => eprintln!("\n[stopped, and left out of the chat]"),
                }
            }
        }
    }

    /// Prints the answer as it comes. The turn joins the history only if it was completed.
    async fn answer(&mut self, question: String) -> Result<()> {
        let Args { temperature, seed, max_tokens, .. } = self.args;
        let mut messages = self.messages.clone();
        let prompt = ask(&self.text, &mut messages, &question);
        let sampling = Sampling {
            temperature: *temperature,
            seed: seed.unwrap_or_else(|| fastrand::u64(..)),
            ..Sampling::GREEDY
        };
        let request = Request { prompt, sampling, stop: Vec::new(), max_tokens: *max_tokens };
        let mut answer = generate(&self.coordinator, &self.text, request).await?;

        let (mut out, mut said, mut first_token) = (std::io::stdout(), String::new(), None);
        let terminal = out.is_terminal();
        while let Some(piece) = answer.next().await {
            let piece = piece.inspect_err(|_| eprintln!())?;
            let start = *first_token.get_or_insert_with(Instant::now);
            // What a model writes must not steer the terminal.
            let harmful = |c: char| terminal && c.is_control() && !matches!(c, '\n' | '\t');
            write!(out, "{}", piece.text.replace(harmful, ""))?;
            out.flush()?;
            said += &piece.text;
            let Some(end) = piece.end else { continue };
            writeln!(out)?;
            let tokens = end.usage.completion_tokens;
            if end.finish == Finish::Length && Some(tokens) != *max_tokens {
                eprintln!("[cut off, as the context is full; see --context]");
            } else if terminal && tokens > 1 {
                eprintln!(
                    "[{tokens} tokens, {:.1} a second]",
                    (tokens - 1) as f64 / start.elapsed().as_secs_f64()
                );
            }
        }
        messages.push(Message::new(Role::Assistant, said));
        self.messages = messages;
        Ok(())
    }
}
