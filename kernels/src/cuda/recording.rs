//! Taps: which values are copied to the host before and after an operation.

use std::ops::Range;

use tandem_model::Delta;
use tandem_step::Phase;

use super::arguments::{Attention, Operand, Record};
use super::driver::Address;
use super::launches::Launches;
use super::tiling::{Kernel, STATE_BYTES};
use super::workspace::Rows;
use crate::reference::plain::route;
use crate::{Batch, Mixture, Op, Recording, Recur, Tap};

const HEAD: usize = Delta::HEAD_DIM;
const MATRIX: usize = HEAD * HEAD;
const HISTORY: usize = 3 * (Delta::TAPS - 1) * HEAD;

/// A run of values on its way to the host.
pub(super) enum Piece {
    Copied(Record),
    /// A cache entry and a head's result, from plain attention's two launches.
    Attended {
        launches: [(Kernel, [usize; 3]); 2],
        argument: Box<Attention>,
        values: usize,
    },
}

impl Piece {
    pub fn values(&self) -> usize {
        match self {
            Self::Copied(record) => record.rows as usize * record.width as usize,
            Self::Attended { values, .. } => *values,
        }
    }
}

fn copied(from: Rows, rows: Range<usize>, columns: Range<usize>) -> Record {
    let [row, rows, first, width] =
        [rows.start, rows.len(), columns.start, columns.len()].map(|value| value as u32);
    Record { from: from.values, pitch: from.pitch as u32, row, rows, first, width, ..Record::default() }
}

fn whole(from: Rows, row: usize) -> Piece {
    Piece::Copied(copied(from, row..row + 1, 0..from.width))
}

fn run(index: usize, length: usize) -> Range<usize> {
    index * length..(index + 1) * length
}

/// What to copy before a tapped operation, and after it, for [`crate::tap::assemble`].
pub(super) fn pieces(launches: &Launches, batch: &Batch, tap: Tap) -> [Vec<Piece>; 2] {
    let (Launches { workspace, program, .. }, Tap { row, head, .. }) = (launches, tap);
    let prefill = (batch.phase() == Phase::Prefill).into();
    let of_operand = |operand: Operand, rows, columns| Record {
        operand,
        prefill,
        ..copied(Rows::default(), rows, columns)
    };
    let part = |operand: crate::Operand, rows, columns| {
        Piece::Copied(of_operand(workspace.operands[operand.0].of(batch.phase()), rows, columns))
    };
    let buffer = |buffer: crate::Buffer| whole(workspace.buffers[buffer.0], row);
    let operand = |operand: crate::Operand| part(operand, row..row + 1, 0..program.operands[operand.0]);
    match &program.ops[tap.op] {
        Op::Embed { output, .. } => [vec![], vec![buffer(*output)]],
        Op::Project { input, output, .. } => [vec![buffer(*input)], vec![buffer(*output)]],
        Op::Gate { input, output, .. } => [vec![buffer(*input)], vec![operand(*output)]],
        Op::Sample { input, .. } => {
            let draw = batch.draws().position(|draw| draw.row == row).expect("a tapped row draws");
            [vec![buffer(*input)], vec![whole(workspace.own_logits, draw)]]
        }
        Op::Accumulate { input, residual, .. } => {
            [vec![operand(*input), buffer(*residual)], vec![buffer(*residual)]]
        }
        Op::Mixture(mixture @ Mixture { residual, router, sets, .. }) => {
            let (scratch, matrices) = (&workspace.experts, &launches.weights.matrices);
            let logits = whole(Rows { width: matrices[router.0].rows, ..scratch.logits }, row);
            let hidden = sets.iter().zip(scratch.decode_hidden).flat_map(|(set, decoded)| {
                let width = matrices[set.gate_up.0].rows / (2 * set.experts.len());
                set.choices.clone().map(move |choice| match batch.phase() {
                    Phase::Decode => {
                        let first = (choice - set.choices.start)
                            * width.next_multiple_of(super::packing::TILE_COLUMNS);
                        of_operand(decoded, row..row + 1, first..first + width)
                    }
                    Phase::Prefill => Record {
                        placed: scratch.dispatch.placed,
                        starts: scratch.dispatch.starts,
                        ..of_operand(
                            scratch.prefill_hidden,
                            run(row * mixture.choices() + choice, 1),
                            0..width,
                        )
                    },
                })
            });
            [
                vec![buffer(*residual)],
                [buffer(*residual), logits].into_iter().chain(hidden.map(Piece::Copied)).collect(),
            ]
        }
        Op::Attend(attend) => {
            let ((launches, argument), size) = (launches.audit(attend, tap), attend.heads.size);
            let attended = Piece::Attended { launches, argument: Box::new(argument), values: 3 * size };
            [vec![], vec![buffer(attend.qkv), attended, part(attend.output, row..row + 1, run(head, size))]]
        }
        Op::Recur(Recur { input, heads, output, .. }) => {
            let (sequence, rows) = batch.sequence_of(row);
            let values = workspace.kept[tap.op].values
                + ((sequence.slot as usize * workspace.slot_states + head) * STATE_BYTES) as Address;
            let state = || whole(Rows { values, width: MATRIX + HISTORY, pitch: 0 }, 0);
            let inputs = Recur::inputs(*heads, head)
                .map(|columns| Piece::Copied(copied(workspace.buffers[input.0], rows.clone(), columns)));
            [
                vec![state()],
                [state(), part(*output, rows.clone(), run(head, HEAD))].into_iter().chain(inputs).collect(),
            ]
        }
        Op::Sum { .. } => [vec![], vec![]],
    }
}

/// In decode, the experts' hidden values are kept with their routing weights applied.
pub(super) fn unweigh(op: &Op, phase: Phase, recording: &mut Recording) {
    if let (Op::Mixture(mixture), Phase::Decode, Recording::Mixture { logits, hidden, .. }) =
        (op, phase, recording)
    {
        for (values, (_, weight)) in hidden.iter_mut().zip(route(mixture, logits)) {
            values.iter_mut().for_each(|value| *value /= weight.max(f32::MIN_POSITIVE));
        }
    }
}
