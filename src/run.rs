//! `tandem run`

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tandem_api::{
    Chat, Finish, Message, Piece, Prompt, Reasoning, Request, Role, SamplingOptions, Text, Usage, generate,
    join,
};
use tandem_coordinator::Coordinator;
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
    /// 0 always takes the likeliest token [default: the model's own, or else 0]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// For a temperature above 0 [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most tokens in one answer [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Have a reasoning model answer at once
    #[arg(long)]
    no_reasoning: bool,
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
        let tokens = text.tokenize(&ask(&args, &text, &mut messages.clone(), prompt))?.len();
        args.cluster.most_context = Some(tokens.saturating_add(args.max_tokens.unwrap_or(ONE_ANSWER).max(1)));
        args.cluster.wanted_context = tokens + 1;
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
fn ask(args: &Args, text: &Text, messages: &mut Vec<Message>, question: &str) -> Prompt {
    messages.push(Message::new(Role::User, question));
    if text.can_chat() || messages[0].role == Role::System {
        let reasoning = Reasoning { enabled: args.no_reasoning.then_some(false), ..Reasoning::default() };
        Prompt::Chat(Chat { reasoning, ..messages.clone().into() })
    } else {
        Prompt::Text(question.into())
    }
}

/// Lines that the user types, with editing and this session's history. Ctrl-C drops the line.
///
/// It reads on a thread of its own, which the runtime does not wait for at exit.
async fn read_line(mut editor: DefaultEditor) -> Result<Option<(String, DefaultEditor)>> {
    let (sender, read) = oneshot::channel();
    std::thread::spawn(move || sender.send((editor.readline("> "), editor)).ok());
    match read.await? {
        (Ok(line), editor) => Ok(Some((line, editor))),
        (Err(ReadlineError::Interrupted), editor) => Ok(Some((String::new(), editor))),
        (Err(ReadlineError::Eof), _) => Ok(None),
        (Err(error), _) => Err(error).context("cannot read from the terminal"),
    }
}

/// What a model writes must not steer a terminal.
fn harmless(text: &str, terminal: bool) -> String {
    text.replace(|letter: char| terminal && letter.is_control() && !matches!(letter, '\n' | '\t'), "")
}

/// On standard error, where a terminal shows it faintly.
fn aside(text: &str) {
    let terminal = std::io::stderr().is_terminal();
    let (faint, plain) = if terminal { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    eprint!("{faint}{}{plain}", harmless(text, terminal));
}

fn speed_line(usage: Usage, first_token: Duration, rest: Duration) -> String {
    let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = usage;
    let speed = (completion_tokens - 1) as f64 / rest.as_secs_f64();
    format!(
        "[{completion_tokens} tokens, {speed:.1} a second; a prompt of {prompt_tokens} ({cached_tokens} cached) in {:.2} s]\n",
        first_token.as_secs_f64()
    )
}

impl Conversation<'_> {
    async fn chat(&mut self) -> Result<()> {
        eprintln!("Type a message. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends the chat.");
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
        let mut editor = DefaultEditor::with_config(config)?;
        while let Some((line, same)) = read_line(editor).await? {
            editor = same;
            match line.trim() {
                "" => continue,
                "/clear" => self.messages.retain(|message| message.role == Role::System),
                _ => tokio::select! {
                    answered = self.answer(line) => answered.unwrap_or_else(|error| eprintln!("error: {error:#}")),
                    _ = ctrl_c() => aside("\n[stopped, and left out of the chat]\n"),
                },
            }
            eprintln!();
        }
        Ok(())
    }

    /// Prints the answer as it comes. The turn joins the history only if it was completed.
    async fn answer(&mut self, question: String) -> Result<()> {
        let Args { temperature, seed, max_tokens, .. } = *self.args;
        let mut messages = self.messages.clone();
        let prompt = ask(self.args, &self.text, &mut messages, &question);
        let temperature = temperature.or(self.text.sampling_defaults().temperature).or(Some(0.0));
        let sampling = SamplingOptions { temperature, seed, ..SamplingOptions::default() };
        let asked = Instant::now();
        let mut answer =
            generate(&self.coordinator, &self.text, Request { sampling, max_tokens, ..Request::new(prompt) })
                .await?;

        let (mut out, mut pieces, mut first_token) = (std::io::stdout(), Vec::new(), None);
        let terminal = out.is_terminal();
        while let Some(update) = answer.next().await {
            let update = update.inspect_err(|_| eprintln!())?;
            let start = *first_token.get_or_insert_with(Instant::now);
            for piece in update.pieces {
                match &piece {
                    Piece::Reasoning(text) => aside(text),
                    Piece::Text(text) => {
                        if matches!(pieces.last(), Some(Piece::Reasoning(_))) {
                            eprintln!("\n");
                        }
                        write!(out, "{}", harmless(text, terminal))?;
                        out.flush()?;
                    }
                    Piece::Call { .. } | Piece::Arguments(_) => (),
                }
                pieces.push(piece);
            }
            let Some(end) = update.end else { continue };
            writeln!(out)?;
            let tokens = update.usage.completion_tokens;
            if end.finish == Finish::Length && Some(tokens) != max_tokens {
                eprintln!("[cut off, as the context is full; see --context]");
            } else if terminal && tokens > 1 {
                aside(&speed_line(update.usage, start - asked, start.elapsed()));
            }
        }
        messages.push(join(pieces));
        self.messages = messages;
        Ok(())
    }
}
