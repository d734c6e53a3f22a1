//! Tells an answer's reasoning from the rest, by the tokens that open and close it.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";

#[derive(Clone, Copy, Debug)]
pub struct Thought {
    pub open: u32,
    pub close: u32,
    /// It starts a call, and so ends the reasoning of a model that may leave out `close`.
    pub call: Option<u32>,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The model may still start to reason.
    Before,
    /// With the tokens of reasoning so far.
    Within(usize),
    After,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Tag,
    Reasoning,
    Answer,
}

impl Thought {
    /// Takes the next token, which spells `bytes`.
    pub fn push(&mut self, token: u32, bytes: &[u8]) -> Part {
        let part;
        (self.stage, part) = match self.stage {
            Stage::Before if token == self.open => (Stage::Within(0), Part::Tag),
            Stage::Before if bytes.trim_ascii().is_empty() => (Stage::Before, Part::Answer),
            Stage::Within(_) if token == self.close => (Stage::After, Part::Tag),
            Stage::Within(_) if Some(token) == self.call => (Stage::After, Part::Answer),
            Stage::Within(tokens) => (Stage::Within(tokens + 1), Part::Reasoning),
            Stage::Before | Stage::After => (Stage::After, Part::Answer),
        };
        part
    }
}
