//! Runs a model's multi-token prediction head beside the last stage, on a backend of its own.
//!
//! The head reads pairs of a position's hidden state and the token after it, and guesses the token after that.
//! Its guesses are verified like any others, so nothing here is checked, and a mistake costs only speed. That is
//! also why it can keep a short window of its own, which may have gaps, and of which the scheduler knows nothing.

use tandem_kernels::{Backend, Norm, Op, PageTables, Parts, Program, shifted_seed};
use tandem_model::{DrafterSpec, ModelSpec, Piece, Tensor};
use tandem_step::{
    DECODE_ROWS, KvType, LAST_SAMPLED, Limits, PAGE_TOKENS, Phase, Sampled, Sampling, Sequence, Step,
};

use crate::{Result, build_program};

const WINDOW_PAGES: usize = DrafterSpec::WINDOW / PAGE_TOKENS;

pub struct Drafter {
    backend: Box<dyn Backend>,
    tables: PageTables,
    embedding: Tensor,
    /// The weights of the model's last norm, and of the head's.
    norms: [Vec<f32>; 2],
    epsilon: f32,
    windows: Vec<Window>,
}

#[derive(Clone, Default)]
struct Window {
    /// Pairs in the head's cache.
    filled: usize,
    /// The sequence's first position whose hidden state has not come yet.
    next: usize,
    /// The one before that, if the token after it had not come either.
    unpaired: Option<Vec<f32>>,
}

/// One sequence's rows for the head.
struct Turn {
    /// Of the sequence in the model's step.
    index: usize,
    slot: usize,
    start: usize,
    rows: Vec<Vec<f32>>,
    /// If it is to draft.
    sampling: Option<Sampling>,
}

impl Drafter {
    /// Asks `fetch` for each of the spec's pieces once.
    pub fn load(
        mut backend: Box<dyn Backend>,
        spec: &DrafterSpec,
        fetch: &mut dyn FnMut(&Piece) -> Result<Tensor>,
    ) -> Result<Self> {
        let ModelSpec { hidden, vocab, norm_epsilon: epsilon, .. } = spec.shard.spec;
        let (mut embedding, mut output_norm) = (None, Vec::new());
        let mut program = build_program(&mut *backend, &spec.shard, KvType::F16, &mut |piece| {
            let own = spec.own(piece);
            let tensor = fetch(&own)?;
            if own == spec.embedding {
                embedding = Some(tensor.clone());
            } else if piece.name == ModelSpec::HEAD_NORM {
                output_norm = tensor.decode();
            }
            Ok(tensor)
        })?;
        // Each half of a row comes with a mean square of one, so one norm over both is each half's own.
        let weights = [fetch(&spec.input_norms[0])?.decode(), fetch(&spec.input_norms[1])?.decode()].concat();
        let norm = Norm { weight: backend.load_vector(&spec.input_norms[0].name, &weights)?, epsilon };
        let matrix = backend.load_matrix(&spec.input.name, Parts::Stacked(&[fetch(&spec.input)?]))?;
        let input = program.buffer(2 * hidden);
        let residual = program.input.replace(input).expect("a later stage takes rows");
        program.ops.insert(0, Op::Project { input, norm, matrix, bias: None, output: residual });
        (program.output, program.checked) = (Some(residual), false);
        let (rows, slots) = (DrafterSpec::ROWS, DrafterSpec::SLOTS);
        let limits = Limits { rows, pages: slots * WINDOW_PAGES, slots, snapshots: 0 };
        backend.prepare(program, limits)?;
        Ok(Self {
            backend,
            tables: PageTables::new(limits, vocab),
            embedding: embedding.map_or_else(|| fetch(&spec.embedding), Ok)?,
            norms: [fetch(&spec.hidden_norm)?.decode(), output_norm],
            epsilon,
            windows: vec![Window::default(); slots],
        })
    }

    /// Has the last stage's program return the residual that it draws from.
    pub fn attach(program: &mut Program) {
        if let Some(&Op::Sample { input, .. }) = program.ops.last() {
            program.output = Some(input);
        }
    }

    pub fn allocated(&self) -> u64 {
        self.backend.allocated()
    }

    fn unit(&self, mut row: Vec<f32>) -> Vec<f32> {
        let mean_square = row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32;
        let scale = (mean_square + self.epsilon).sqrt().recip();
        row.iter_mut().for_each(|value| *value *= scale);
        row
    }

    /// The head's input from a residual, the weights of the norm that makes it a hidden state, and the next token.
    fn pair(&self, residual: &[f32], norm: &[f32], token: u32) -> Vec<f32> {
        let (format, columns) = (self.embedding.format(), self.embedding.columns());
        let row = Tensor::new(format, 1, columns, self.embedding.row(token as usize).to_vec());
        let hidden =
            self.unit(residual.to_vec()).iter().zip(norm).map(|(value, weight)| value * weight).collect();
        [self.unit(row.expect("it is a row of a tensor").decode()), self.unit(hidden)].concat()
    }

    /// Takes a step that the model has run, with its residual rows and its draws. Returns for each sequence
    /// `step.drafts` guesses at what follows its last right draw, or none.
    pub fn draft(
        &mut self,
        step: &Step,
        residuals: &[f32],
        mut sampled: &[Sampled],
    ) -> Result<Vec<Vec<Sampled>>> {
        let hidden = self.embedding.columns();
        let (mut residuals, mut turns) = (residuals.chunks(hidden), Vec::new());
        for (index, sequence) in step.sequences.iter().enumerate() {
            let own: Vec<_> = residuals.by_ref().take(sequence.tokens.len()).collect();
            let drawn = sampled.split_off(..sequence.draws.len()).unwrap_or_default();
            turns.extend(self.turn(step, index, &own, drawn));
        }
        let mut drafts = vec![Vec::new(); step.sequences.len()];
        for _ in 0..step.drafts {
            turns = self.run(turns, &mut drafts)?;
        }
        Ok(drafts)
    }

    /// The pairs that a sequence has gained: up to its first wrong guess, and without rows that are sent again.
    fn turn(&mut self, step: &Step, index: usize, residuals: &[&[f32]], drawn: &[Sampled]) -> Option<Turn> {
        let Sequence { slot, start, tokens, guesses, draws, .. } = &step.sequences[index];
        let (slot, start, guesses) = (*slot as usize, *start as usize, *guesses as usize);
        let (known, guessed) = tokens.split_at(tokens.len() - guesses);
        let drawn = drawn[drawn.len().saturating_sub(guesses + 1)..].iter().map(|sampled| sampled.token);
        let right = guessed.iter().zip(drawn.clone()).take_while(|(guess, token)| **guess == *token).count();
        let following: Vec<_> = known[1..].iter().copied().chain(drawn.take(right + 1)).collect();

        let mut window = std::mem::take(self.windows.get_mut(slot)?);
        let continues = if step.phase == Phase::Prefill {
            window.next == start
        } else {
            window.next < start + known.len()
        };
        if !continues {
            window = Window::default();
        }
        let unpaired = window.unpaired.take().filter(|_| window.next == start && known[0] != LAST_SAMPLED);
        let earlier = unpaired.iter().map(|residual| (&residual[..], known[0]));
        let own = residuals.iter().copied().zip(following).skip(window.next.saturating_sub(start));
        let pairs: Vec<_> = earlier.chain(own).collect();
        let pairs = &pairs[pairs.len().saturating_sub(DrafterSpec::ROWS / step.sequences.len())..];
        let rows: Vec<_> =
            pairs.iter().map(|&(residual, token)| self.pair(residual, &self.norms[0], token)).collect();

        let fits = window.filled + rows.len() + step.drafts as usize <= DrafterSpec::WINDOW;
        let (first, next) = (if fits { window.filled } else { 0 }, start + known.len() + right);
        let unpaired = residuals.last().filter(|_| draws.is_empty()).map(|residual| residual.to_vec());
        self.windows[slot] = Window { filled: first + rows.len(), next, unpaired };
        // With the noise that the model will draw with, a draft is right far more often.
        let ahead = (next + 1).wrapping_sub(first + rows.len());
        let shifted =
            |sampling: Sampling| Sampling { seed: shifted_seed(sampling.seed, ahead as u64), ..sampling };
        let sampling = draws.last().map(|draw| shifted(draw.sampling));
        (!rows.is_empty()).then_some(Turn { index, slot, start: first, rows, sampling })
    }

    /// Adds one guess to each draft, and returns the turns that would add the next.
    fn run(&mut self, turns: Vec<Turn>, drafts: &mut [Vec<Sampled>]) -> Result<Vec<Turn>> {
        let sequence = |Turn { slot, start, rows, sampling, .. }: &Turn| Sequence {
            slot: *slot as u32,
            start: *start as u32,
            tokens: vec![0; rows.len()],
            new_pages: (0..(start + rows.len()).div_ceil(PAGE_TOKENS))
                .map(|page| (slot * WINDOW_PAGES + page) as u32)
                .collect(),
            guesses: 0,
            draws: Vec::from_iter(sampling.map(Into::into)),
        };
        let mut step = Step::new(Phase::Decode, turns.iter().map(sequence).collect());
        match step.rows() {
            0 => return Ok(turns),
            1..=DECODE_ROWS => (),
            _ => step.phase = Phase::Prefill,
        }
        let input = Vec::from_iter(turns.iter().flat_map(|turn| turn.rows.concat()));
        self.backend.submit(&self.tables.admit(&step)?, &input, &[])?;
        let output = self.backend.collect()?;
        if !output.faults.is_empty() {
            return Ok(Vec::new());
        }
        let (mut residuals, mut sampled) =
            (output.rows.chunks(self.embedding.columns()), output.sampled.into_iter());
        let next = |turn: Turn| {
            let residual = residuals.nth(turn.rows.len() - 1)?;
            let guess = drafts[turn.index].push_mut(turn.sampling.and_then(|_| sampled.next())?);
            let rows = vec![self.pair(residual, &self.norms[1], guess.token)];
            Some(Turn { start: turn.start + turn.rows.len(), rows, ..turn })
        };
        Ok(turns.into_iter().filter_map(next).collect())
    }
}
