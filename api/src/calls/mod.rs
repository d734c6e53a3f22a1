//! Tool calls as models write them: each family's format, and a parser for streams of it.
//!
//! The parser takes one character at a time, so its pieces cannot depend on where a stream is cut.

mod json;
mod schema;
mod xml;

use std::sync::Arc;

use json::JsonCall;
pub use schema::{listing, resolve, types};
use xml::XmlCall;
pub use xml::{FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};

use crate::{Piece, Tool};

/// How a family writes calls: `open`, the calls with `between` them, and `close`.
#[derive(Debug, PartialEq, Eq)]
pub struct Format {
    pub open: &'static str,
    /// `None` if a turn has one call at most.
    pub between: Option<&'static str>,
    pub close: &'static str,
    pub body: Body,
    /// What the parser takes for the start of calls. Any may be a control token.
    pub markers: &'static [&'static str],
    /// The template takes ids of nine letters and digits only.
    pub short_ids: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Body {
    /// An object with `name`, and the arguments under this key.
    Json(&'static str),
    Xml,
}

const TAG: &str = "<tool_call>";
const TAG_END: &str = "</tool_call>";

/// Qwen2.5 and Qwen3, and the format that a model without one of its own is taught.
pub const HERMES: Format = Format {
    open: "<tool_call>\n",
    between: Some("\n</tool_call>\n<tool_call>\n"),
    close: "\n</tool_call>",
    body: Body::Json("arguments"),
    markers: &[TAG],
    short_ids: false,
};
/// Qwen3.5, Qwen3.6 and Qwen3-Coder, which sometimes leave out the outer tag.
const QWEN_XML: Format = Format { body: Body::Xml, markers: &[TAG, FUNCTION], ..HERMES };
const MISTRAL: Format = Format {
    open: "[TOOL_CALLS][",
    between: Some(", "),
    close: "]",
    markers: &["[TOOL_CALLS]"],
    short_ids: true,
    ..HERMES
};
const GRANITE: Format =
    Format { open: "<|tool_call|>[", markers: &["<|tool_call|>", TAG], short_ids: false, ..MISTRAL };
/// The whole answer is the call.
const LLAMA: Format = Format {
    open: "",
    between: None,
    close: "",
    body: Body::Json("parameters"),
    markers: &["<|python_tag|>"],
    short_ids: false,
};
pub const FORMATS: [&Format; 5] = [&HERMES, &QWEN_XML, &MISTRAL, &GRANITE, &LLAMA];

impl Format {
    /// All that the parser must see spelled out.
    pub fn tags(&self) -> impl Iterator<Item = &'static str> {
        self.markers.iter().copied().chain([TAG_END])
    }
}

#[derive(Clone)]
pub struct Parser {
    format: &'static Format,
    tools: Arc<[Tool]>,
    single: bool,
    state: State,
    /// What was read and is neither shown nor known to be part of a call.
    held: String,
    /// Where in `held` a tag may have started. Before it is only white space, or what led up to a call.
    tag_at: usize,
    calls: usize,
    /// A call has started since the last text, so what is held is its punctuation.
    after_call: bool,
}

#[derive(Clone)]
enum State {
    Text,
    /// A call may start.
    Between,
    Json(JsonCall),
    Xml(XmlCall),
    Done,
}

/// What a character of a call comes to.
#[derive(Default)]
struct Progress {
    /// The call's name, once it is sure to be a call.
    name: Option<String>,
    arguments: String,
    ended: bool,
}

impl Parser {
    /// With `single`, or in a format that has one call a turn, nothing after the first call is read.
    pub fn new(format: &'static Format, tools: &[Tool], single: bool) -> Self {
        Self {
            format,
            tools: tools.into(),
            single: single || format.between.is_none(),
            state: if format.open.is_empty() { State::Between } else { State::Text },
            held: String::new(),
            tag_at: 0,
            calls: 0,
            after_call: false,
        }
    }

    pub fn has_called(&self) -> bool {
        self.calls > 0
    }

    /// Whether the one call that was allowed is complete.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn read(&mut self, text: &str, last: bool, pieces: &mut Vec<Piece>) {
        text.chars().for_each(|letter| self.push(letter, pieces));
        if last && !self.after_call && !(self.has_called() && self.held.trim().is_empty()) {
            self.show(self.held.len(), pieces);
        }
    }

    fn push(&mut self, letter: char, pieces: &mut Vec<Piece>) {
        self.held.push(letter);
        let progress = match &mut self.state {
            State::Text => return self.text(pieces),
            State::Between => return self.between(pieces),
            State::Json(call) => call.push(letter),
            State::Xml(call) => call.push(letter, &self.tools),
            State::Done => return,
        };
        // With no marker before it, an object is a call only if it names a tool.
        let known = |name: &String| self.tools.iter().any(|tool| tool.name == *name);
        match progress.name {
            Some(name) if self.format.open.is_empty() && !known(&name) => return self.give_up(pieces),
            Some(name) => {
                let id = std::iter::repeat_with(fastrand::alphanumeric).take(24);
                pieces.push(Piece::Call { id: "call_".chars().chain(id).collect(), name });
                (self.calls, self.after_call) = (self.calls + 1, true);
            }
            None => (),
        }
        if self.after_call {
            self.held.clear();
        }
        Piece::Arguments(progress.arguments).add_to(pieces);
        match (progress.ended, self.after_call) {
            (false, _) => (),
            (true, false) => self.give_up(pieces),
            (true, true) if self.single => self.state = State::Done,
            (true, true) => {
                // A tag ends a call whose last brace is missing.
                self.held.extend((letter == '<').then_some(letter));
                (self.state, self.tag_at) = (State::Between, 0);
            }
        }
    }

    /// Shows all but the white space and the part of a tag that the text ends with.
    fn text(&mut self, pieces: &mut Vec<Piece>) {
        let mut starts = self.held[self.tag_at..].char_indices().map(|(at, _)| self.tag_at + at);
        let tag_at = starts.find(|&at| self.may_be_tag(&self.held[at..])).unwrap_or(self.held.len());
        let words = self.held[self.tag_at..tag_at].trim_end().len();
        let shown = if words == 0 { 0 } else { self.tag_at + words };
        self.show(shown, pieces);
        self.tag_at = tag_at - shown;
        self.follow_tag();
    }

    /// Acts on the tag that is held, if it is whole.
    fn follow_tag(&mut self) {
        match &self.held[self.tag_at..] {
            TAG_END if self.has_called() => self.close(),
            FUNCTION if self.format.body == Body::Xml => self.open(State::Xml(XmlCall::default())),
            tag if self.format.markers.contains(&tag) => self.open(State::Between),
            _ => (),
        }
    }

    fn between(&mut self, pieces: &mut Vec<Piece>) {
        let in_list = !self.format.open.is_empty();
        match &self.held[self.tag_at..] {
            "{" if self.format.body != Body::Xml => self.open(State::Json(JsonCall::default())),
            "]" if self.after_call => self.close(),
            "," | ";" | "}" if self.after_call => self.tag_at += 1,
            "[" if in_list && !self.after_call => self.tag_at += 1,
            tag if tag.trim().is_empty() => self.tag_at = self.held.len(),
            tag if self.may_be_tag(tag) => self.follow_tag(),
            _ => self.give_up(pieces),
        }
    }

    fn may_be_tag(&self, start: &str) -> bool {
        self.format.tags().any(|tag| tag.starts_with(start))
    }

    fn open(&mut self, state: State) {
        self.drop_punctuation();
        (self.state, self.tag_at) = (state, self.held.len());
    }

    fn close(&mut self) {
        self.held.clear();
        (self.state, self.tag_at, self.after_call) = (State::Text, 0, false);
    }

    fn drop_punctuation(&mut self) {
        if std::mem::take(&mut self.after_call) {
            self.held.drain(..self.held[..self.tag_at].trim_end().len());
        }
    }

    /// What looked like a call is text.
    fn give_up(&mut self, pieces: &mut Vec<Piece>) {
        self.drop_punctuation();
        self.show(self.held.len(), pieces);
        (self.state, self.tag_at) = (State::Text, 0);
    }

    fn show(&mut self, bytes: usize, pieces: &mut Vec<Piece>) {
        Piece::Text(self.held.drain(..bytes).collect()).add_to(pieces);
    }
}
