//! Turns an answer's tokens into pieces: reasoning first, then text up to a stop string, then the calls in that text.

use crate::calls::Parser;
use crate::text::Detokenizer;
use crate::thought::{Part, Stage, Thought};
use crate::{Finish, Piece, Text};

#[derive(Clone)]
pub struct Reader {
    text: Text,
    thought: Option<Thought>,
    reasoning: Detokenizer,
    /// White space that is shown only if more reasoning follows. There is none to hold before the first word.
    gap: Option<String>,
    answer: Detokenizer,
    /// Newlines that follow reasoning, or that a grammar lets come first, are not part of the answer.
    skip_newlines: bool,
    parser: Option<Parser>,
    /// A control token that starts a call is spelled, for the parser or because a grammar counts it as text.
    spell_markers: bool,
    pub reasoning_tokens: usize,
}

impl Reader {
    /// `continues` says that the tokens go on from the prompt's text, rather than start a text of their own.
    pub fn new(
        text: &Text,
        stops: Vec<String>,
        continues: bool,
        thought: Option<Thought>,
        parser: Option<Parser>,
        has_grammar: bool,
    ) -> Self {
        Self {
            text: text.clone(),
            thought,
            reasoning: Detokenizer::new(Vec::new(), false),
            gap: None,
            answer: Detokenizer::new(stops, !continues && text.adds_leading_space()),
            skip_newlines: thought.is_some() || has_grammar && !continues,
            spell_markers: parser.is_some() || has_grammar,
            parser,
            reasoning_tokens: 0,
        }
    }

    /// `finish` is the coordinator's, but the text may end the answer sooner.
    pub fn read(
        &mut self,
        token: u32,
        finish: Option<tandem_coordinator::Finish>,
    ) -> (Vec<Piece>, Option<Finish>) {
        let (last, stop_token) = (finish.is_some(), finish == Some(tandem_coordinator::Finish::Stop));
        if !stop_token {
            self.push(token);
        }
        let mut pieces = Vec::new();
        Piece::Reasoning(self.release_reasoning(last)).add_to(&mut pieces);

        let (text, stop_string) = self.answer.release(last);
        match &mut self.parser {
            Some(parser) => parser.read(&text, last || stop_string.is_some(), &mut pieces),
            None => Piece::Text(text).add_to(&mut pieces),
        }

        let finish = match (&self.parser, stop_string) {
            (Some(parser), _) if parser.is_done() => Some(Finish::Calls),
            (_, Some(stop)) => Some(Finish::StopString(stop)),
            (Some(parser), _) if stop_token && parser.has_called() => Some(Finish::Calls),
            _ if stop_token => Some(Finish::Stop),
            _ => last.then_some(Finish::Length),
        };
        (pieces, finish)
    }

    fn push(&mut self, token: u32) {
        let bytes = self.text.shown_bytes(token);
        match self.thought.as_mut().map(|thought| thought.push(token, self.text.token_bytes(token))) {
            Some(Part::Tag) => self.reasoning_tokens += 1,
            Some(Part::Reasoning) => {
                self.reasoning_tokens += 1;
                self.reasoning.push(bytes);
            }
            Some(Part::Answer) | None => {
                let bytes = if self.spell_markers { self.text.marked_bytes(token) } else { bytes };
                let skipped = bytes.iter().take_while(|&&byte| self.skip_newlines && byte == b'\n').count();
                self.skip_newlines &= skipped == bytes.len();
                self.answer.push(&bytes[skipped..]);
            }
        }
    }

    /// Reasoning without the white space at either of its ends.
    fn release_reasoning(&mut self, last: bool) -> String {
        let closed = self.thought.is_none_or(|thought| thought.stage == Stage::After);
        let (new, _) = self.reasoning.release(last || closed);
        if new.is_empty() {
            return new;
        }
        let mut text = self.gap.take().map_or_else(|| new.trim_start().into(), |gap| gap + &new);
        if !text.is_empty() {
            self.gap = Some(text.split_off(text.trim_end().len()));
        }
        text
    }
}
