//! Which steps are audited, and where they are tapped.

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;
use tandem_step::{DECODE_ROWS, Phase};

use crate::{Backend, Batch, Op, Program, Tap};

/// A kernel is audited at least once in this many of its steps.
const PERIOD: u32 = 56;
/// The further audits that it may get in that time, while they could not have seen an error of 5%.
const RETRIES: u32 = 6;
/// How far past its deepest audit a decode kernel may draw before it is audited again.
const DECODE_REACH: usize = 256;

/// One kernel in one phase.
pub struct Variant {
    pub phase: Phase,
    pub name: String,
    /// The first step that has used it since it last passed.
    pub suspect_since: Option<u64>,
    /// In its last audit.
    pub saw_too_little: bool,
    /// Counts its audits, which go round its operations.
    turn: usize,
    /// Since it was last due.
    steps: u32,
    /// The greatest position at which it was tapped, unless it has to prove itself anew.
    deepest: Option<usize>,
}

impl Variant {
    pub fn label(&self) -> String {
        label(self.phase, &self.name)
    }

    /// No prompt gives a token from a depth at which its kernels have not passed.
    fn is_due(&self, depth: usize, draws: bool) -> bool {
        let reach = |deepest: usize| match self.phase {
            Phase::Decode => deepest + DECODE_REACH,
            Phase::Prefill if draws => deepest,
            Phase::Prefill => 2 * deepest,
        };
        self.steps >= PERIOD || self.deepest.is_none_or(|deepest| depth > reach(deepest))
    }
}

pub fn label(phase: Phase, name: &str) -> String {
    format!("{}: {name}", if phase == Phase::Prefill { "prefill" } else { "decode" })
}

/// The variants that a batch runs, each with its operations.
pub type Uses = Arc<[(usize, Vec<usize>)]>;

pub struct Schedule {
    /// All that have run.
    pub variants: Vec<Variant>,
    /// By phase, rows and draws.
    uses: HashMap<(Phase, usize, usize), Uses>,
    rng: Rng,
}

/// The heads that an operation is tapped by, if it is a mixer.
fn heads(op: &Op) -> Option<usize> {
    match op {
        Op::Attend(attend) => Some(attend.heads.queries),
        Op::Recur(recur) => Some(recur.heads.value_heads),
        _ => None,
    }
}

/// The rows at which `op` can be tapped. A tap of DeltaNet takes in its sequence's other rows.
fn tappable(op: &Op, batch: &Batch) -> Vec<usize> {
    match op {
        Op::Sum { .. } => Vec::new(),
        Op::Sample { .. } => batch.draws().map(|draw| draw.row).collect(),
        Op::Recur(_) => {
            batch.sequences().map(|(first, sequence, _)| first + sequence.tokens.len() - 1).collect()
        }
        _ => (0..batch.row_count()).collect(),
    }
}

/// The last row of the sequence that reaches furthest, and its position.
fn deepest_row(batch: &Batch) -> (usize, usize) {
    let last = |(first, sequence, _): (usize, &tandem_step::Sequence, _)| {
        (first + sequence.tokens.len() - 1, sequence.start as usize + sequence.tokens.len() - 1)
    };
    batch.sequences().map(last).max_by_key(|last| last.1).expect("a batch has rows")
}

/// Every row and head of every operation.
pub fn all_taps(program: &Program, batch: &Batch) -> Vec<Tap> {
    let of = |(op, operation): (usize, &Op)| {
        let heads = 0..heads(operation).unwrap_or(1);
        tappable(operation, batch)
            .into_iter()
            .flat_map(move |row| heads.clone().map(move |head| Tap { op, row, head }))
    };
    program.ops.iter().enumerate().flat_map(of).collect()
}

impl Schedule {
    pub fn new() -> Self {
        Self { variants: Vec::new(), uses: HashMap::new(), rng: Rng::with_seed(0) }
    }

    pub fn uses(&mut self, device: &dyn Backend, program: &Program, batch: &Batch) -> Uses {
        let (phase, rows, draws) =
            (batch.phase(), batch.row_count().min(DECODE_ROWS + 1), batch.draws().count());
        let variants = &mut self.variants;
        let list = || {
            let mut uses: Vec<(usize, Vec<usize>)> = Vec::new();
            for (op, operation) in program.ops.iter().enumerate() {
                let samples =
                    matches!(operation, Op::Sample { .. }) && (phase == Phase::Prefill || draws == 0);
                let count = if samples { draws } else { rows };
                let Some(name) = (count > 0).then(|| device.kernel(op, phase, count)) else { continue };
                let known =
                    variants.iter().position(|variant| variant.phase == phase && variant.name == name);
                let variant = known.unwrap_or_else(|| {
                    variants.push(Variant {
                        phase,
                        name,
                        suspect_since: None,
                        saw_too_little: false,
                        turn: 0,
                        steps: 0,
                        deepest: None,
                    });
                    variants.len() - 1
                });
                match uses.iter_mut().find(|used| used.0 == variant) {
                    Some(used) => used.1.push(op),
                    None => uses.push((variant, vec![op])),
                }
            }
            uses.into()
        };
        self.uses.entry((phase, rows, draws)).or_insert_with(list).clone()
    }

    /// For when operations have changed kernels.
    pub fn forget_uses(&mut self) {
        self.uses.clear();
    }

    /// Makes every kernel's next step an audited one.
    pub fn doubt_all(&mut self) {
        self.variants.iter_mut().for_each(|variant| variant.deepest = None);
    }

    /// Counts a step, and taps one operation of each of its kernels if any of them is due, or if it `must`.
    pub fn sampled_taps(&mut self, program: &Program, batch: &Batch, uses: &Uses, must: bool) -> Vec<Tap> {
        let (depth, draws) = (deepest_row(batch).1, batch.draws().next().is_some());
        uses.iter().for_each(|used| self.variants[used.0].steps += 1);
        let due = must || uses.iter().any(|used| self.variants[used.0].is_due(depth, draws));
        let mut taps = Vec::new();
        for (variant, ops) in uses.iter() {
            let variant = &mut self.variants[*variant];
            if due {
                (variant.steps, variant.deepest) = (0, variant.deepest.max(Some(depth)));
            } else if !(std::mem::take(&mut variant.saw_too_little) && variant.steps <= RETRIES) {
                continue;
            }
            variant.turn += 1;
            let op = ops[variant.turn % ops.len()];
            taps.extend(self.taps_of(program, batch, op));
        }
        taps.sort_by_key(|tap| tap.op);
        taps
    }

    /// The row that is likeliest to be wrong, and any other. For a mixer that is the deepest row, and otherwise
    /// the last, whose tile may be ragged.
    pub fn taps_of(&mut self, program: &Program, batch: &Batch, op: usize) -> Vec<Tap> {
        let (heads, mut rows) = (heads(&program.ops[op]), tappable(&program.ops[op], batch));
        let Some(&last) = rows.last() else { return Vec::new() };
        let first = if heads.is_some() { deepest_row(batch).0 } else { last };
        rows.retain(|&row| row != first);
        let rows = [Some(first), self.rng.choice(rows)].into_iter().flatten();
        rows.map(|row| Tap { op, row, head: self.rng.usize(..heads.unwrap_or(1)) }).collect()
    }
}
