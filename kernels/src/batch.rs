//! A step that has been checked against a stage's limits, so that kernels may index by it.

use tandem_step::{
    DECODE_ROWS, LAST_SAMPLED, Limits, MAX_TOP_LOGPROBS, PAGE_TOKENS, Phase, Sampling, Sequence, StateCopy,
    Steering, Step,
};

use crate::{Error, Result};

/// Each slot's pages, kept up to date from the steps that pass.
pub struct PageTables {
    limits: Limits,
    vocab: usize,
    tables: Vec<Vec<u32>>,
}

pub struct Batch<'a> {
    step: &'a Step,
    tables: &'a [Vec<u32>],
}

impl PageTables {
    pub fn new(limits: Limits, vocab: usize) -> Self {
        Self { limits, vocab, tables: vec![Vec::new(); limits.slots] }
    }

    pub fn admit<'a>(&'a mut self, step: &'a Step) -> Result<Batch<'a>> {
        let most = match step.phase {
            Phase::Prefill => self.limits.rows,
            Phase::Decode => DECODE_ROWS.min(self.limits.rows),
        };
        require((1..=most).contains(&step.rows()), "it has no rows, or too many")?;
        require(step.sequences.len() <= DECODE_ROWS, "it has too many sequences")?;
        let draws: usize = step.sequences.iter().map(|sequence| sequence.draws.len()).sum();
        require(draws <= DECODE_ROWS, "it has too many draws")?;
        let states = self.limits.slots + self.limits.snapshots;
        let copies = |copy: &StateCopy| copy.from != copy.to && (copy.from.max(copy.to) as usize) < states;
        require(step.copies.iter().all(copies), "a state that it copies is out of range")?;
        for (index, sequence) in step.sequences.iter().enumerate() {
            let most_guesses =
                if step.phase == Phase::Decode { sequence.tokens.len().saturating_sub(1) } else { 0 };
            require(sequence.guesses as usize <= most_guesses, "a sequence has too many guesses")?;
            require(
                step.sequences[..index].iter().all(|other| other.slot != sequence.slot),
                "a slot repeats",
            )?;
            self.extend(sequence)?;
        }
        let mut written: Vec<_> = (step.sequences.iter())
            .flat_map(|sequence| {
                &self.tables[sequence.slot as usize][sequence.start as usize / PAGE_TOKENS..]
            })
            .collect();
        written.sort_unstable();
        require(written.array_windows().all(|[a, b]| a != b), "it writes to a page twice")?;
        Ok(Batch { step, tables: &self.tables })
    }

    fn extend(&mut self, sequence: &Sequence) -> Result<()> {
        let Sequence { slot, start, tokens, new_pages, draws, .. } = sequence;
        let known = |&token: &u32| (token as usize) < self.vocab || token == LAST_SAMPLED;
        require(
            !tokens.is_empty() && tokens.iter().all(known),
            "a token is missing or outside the vocabulary",
        )?;
        require((*slot as usize) < self.limits.slots, "a slot is out of range")?;
        require(new_pages.iter().all(|&page| (page as usize) < self.limits.pages), "a page is out of range")?;
        require(draws.len() <= tokens.len(), "a sequence has more draws than rows")?;
        let steered = draws.iter().all(|draw| draw.steering.fits(self.vocab));
        require(steered, "a draw is steered outside the vocabulary")?;
        let alternatives = draws.iter().filter_map(|draw| draw.sampling.logprobs).max().unwrap_or(0);
        require(usize::from(alternatives) <= MAX_TOP_LOGPROBS, "it asks for too many log probabilities")?;

        let table = &mut self.tables[*slot as usize];
        let needed = (*start as usize + tokens.len()).div_ceil(PAGE_TOKENS);
        let kept = needed.wrapping_sub(new_pages.len());
        let covered =
            kept <= table.len().min((*start as usize).div_ceil(PAGE_TOKENS)) && needed <= self.limits.pages;
        require(covered, "a sequence's pages do not match its positions")?;
        table.truncate(kept);
        table.extend(new_pages);
        Ok(())
    }
}

fn require(condition: bool, problem: &str) -> Result<()> {
    condition.ok_or_else(|| Error::BadStep(problem.into()))
}

/// One row of a batch.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub sequence: &'a Sequence,
    pub token: u32,
    pub position: usize,
    /// The sequence's pages, which cover all of its rows in this batch.
    pub pages: &'a [u32],
}

impl<'a> Batch<'a> {
    pub fn phase(&self) -> Phase {
        self.step.phase
    }

    pub(crate) fn copies(&self) -> &'a [StateCopy] {
        &self.step.copies
    }

    pub(crate) fn row_count(&self) -> usize {
        self.step.rows()
    }

    /// Each sequence, with the index of its first row and its pages.
    pub fn sequences(&self) -> impl Iterator<Item = (usize, &'a Sequence, &'a [u32])> + use<'a> {
        let tables = self.tables;
        self.step.sequences.iter().scan(0, move |next, sequence| {
            let first = std::mem::replace(next, *next + sequence.tokens.len());
            Some((first, sequence, tables[sequence.slot as usize].as_slice()))
        })
    }

    /// The sequence that has `row`, and all of its rows.
    pub(crate) fn sequence_of(&self, row: usize) -> (&'a Sequence, std::ops::Range<usize>) {
        let (first, sequence, _) =
            self.sequences().take_while(|sequence| sequence.0 <= row).last().expect("it has rows");
        (sequence, first..first + sequence.tokens.len())
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'a>> + use<'a> {
        self.sequences().flat_map(|(_, sequence, pages)| {
            let positions = sequence.start as usize..;
            sequence.tokens.iter().zip(positions).map(move |(&token, position)| Row {
                sequence,
                token,
                position,
                pages,
            })
        })
    }

    /// The rows after which a token is drawn.
    pub(crate) fn draws(&self) -> impl Iterator<Item = Draw<'a>> + use<'a> {
        self.sequences().flat_map(|(first, sequence, _)| {
            let rows = sequence.tokens.len() - sequence.draws.len()..;
            sequence.draws.iter().zip(rows).map(move |(draw, row)| Draw {
                row: first + row,
                slot: sequence.slot as usize,
                position: sequence.start as usize + row,
                sampling: draw.sampling,
                steering: &draw.steering,
            })
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Draw<'a> {
    pub row: usize,
    pub slot: usize,
    pub position: usize,
    pub sampling: Sampling,
    pub steering: &'a Steering,
}
