//! Taps: which values are copied to the host before and after an operation.

use std::ops::Range;

use tandem_model::Delta;

use super::commands::Commands;
use super::gpu::Gpu;
use super::launches::{Launch, Part};
use super::prepared::Stage;
use super::weights::Weights;
use crate::reference::plain::Recurrence;
use crate::tap::assemble;
use crate::{Batch, Buffer, Op, Operand, Program, Recording, Recur, Result, Tap};

const HEAD: usize = Delta::HEAD_DIM;
/// The fewest words that are asked for at a time. Most audits need no more.
const SHEET: usize = 1 << 20;

/// Some columns of some rows.
pub(super) struct Piece<'a> {
    /// What makes them, if the operation does not.
    launch: Option<Launch>,
    buffer: &'a wgpu::Buffer,
    start: usize,
    pitch: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

fn run(index: usize, length: usize) -> Range<usize> {
    index * length..(index + 1) * length
}

/// What to copy before a tapped operation and after it, in the order that [`assemble`] takes.
pub(super) fn pieces<'a>(
    Stage { program, workspace, memory, .. }: &'a Stage,
    weights: &Weights,
    part: &Part,
    batch: &Batch,
    Tap { op, row, head }: Tap,
) -> [Vec<Piece<'a>>; 2] {
    let piece = |start, pitch, rows, columns| Piece {
        launch: None,
        buffer: &memory.buffer,
        start,
        pitch,
        rows,
        columns,
    };
    let whole = |start, width, row| piece(start, width, run(row, 1), 0..width);
    let buffer = |buffer: Buffer| whole(workspace.buffers[buffer.0], program.buffers[buffer.0], row);
    let some = |operand: Operand, rows, columns| {
        piece(workspace.operands[operand.0].values, workspace.operands[operand.0].pitch, rows, columns)
    };
    let operand = |operand: Operand| some(operand, run(row, 1), 0..program.operands[operand.0]);
    let logits = |matrix: crate::Matrix, row| whole(part.logits, weights.matrices[matrix.0].outputs(), row);
    match &program.ops[op] {
        Op::Embed { output, .. } => [vec![], vec![buffer(*output)]],
        Op::Project { input, output, .. } => [vec![buffer(*input)], vec![buffer(*output)]],
        Op::Gate { input, output, .. } => [vec![buffer(*input)], vec![operand(*output)]],
        Op::Sample { input, matrix, .. } => {
            let draw = batch.draws().position(|draw| draw.row == row).expect("a tapped row draws");
            [vec![buffer(*input)], vec![logits(*matrix, draw)]]
        }
        Op::Accumulate { input, residual, .. } => {
            [vec![operand(*input), buffer(*residual)], vec![buffer(*residual)]]
        }
        Op::Mixture(mixture) => {
            let mut after = vec![buffer(mixture.residual), logits(mixture.router, row)];
            for (set, choice) in
                mixture.sets.iter().flat_map(|set| set.choices.clone().map(move |c| (set, c)))
            {
                let (entry, width) =
                    (row * mixture.choices() + choice, weights.matrices[set.gate_up.0].heights[0]);
                after.push(piece(part.hidden.values, part.hidden.pitch, run(entry, 1), 0..width));
            }
            [vec![buffer(mixture.residual)], after]
        }
        Op::Attend(attend) => {
            let (size, kv_head) = (attend.heads.size, head / attend.heads.group());
            let index = workspace.kept[op].pieces.partition_point(|piece| piece.0.end <= kv_head);
            let launch = Some(part.occasional[index].with(&[("first_row", row), ("first_query", head)]));
            let attended = Piece { launch, ..whole(workspace.tapped, 3 * size, 0) };
            [vec![], vec![buffer(attend.qkv), attended, some(attend.output, run(row, 1), run(head, size))]]
        }
        Op::Recur(Recur { input, heads, output, .. }) => {
            let (sequence, rows) = batch.sequence_of(row);
            let [.., width] = Recur::columns(*heads);
            let (buffer, start) = workspace.kept[op].locate(sequence.slot as usize, head);
            let state = || Piece { buffer, ..whole(start, Recurrence::STATE, 0) };
            let inputs = Recur::inputs(*heads, head)
                .map(|columns| piece(workspace.buffers[input.0], width, rows.clone(), columns));
            [
                vec![state()],
                [state(), some(*output, rows.clone(), run(head, HEAD))].into_iter().chain(inputs).collect(),
            ]
        }
        Op::Sum { .. } => [vec![], vec![]],
    }
}

/// A sheet, and some of its words.
type Place = (usize, Range<usize>);

/// Host memory for one batch's taps. It grows for a batch that has many, and shrinks again.
pub(super) struct Recorder {
    /// Each with the words that are used.
    sheets: Vec<(wgpu::Buffer, usize)>,
    /// Each tap's operation, and where its pieces are.
    taps: Vec<(usize, Vec<Place>)>,
}

impl Recorder {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { sheets: vec![(gpu.readable(SHEET)?, 0)], taps: Vec::new() })
    }

    pub fn expect(&mut self, taps: &[Tap]) {
        self.taps = taps.iter().map(|tap| (tap.op, Vec::new())).collect();
    }

    pub fn record(&mut self, gpu: &Gpu, commands: &mut Commands, tap: usize, pieces: &[Piece]) -> Result<()> {
        for Piece { launch, buffer, start, pitch, rows, columns } in pieces {
            let words = rows.len() * columns.len();
            if self.sheets.last().is_none_or(|(sheet, used)| used + words > sheet.size() as usize / 4) {
                self.sheets.push((gpu.readable(words.max(SHEET))?, 0));
            }
            let index = self.sheets.len() - 1;
            let (sheet, used) = &mut self.sheets[index];
            self.taps[tap].1.push((index, *used..*used + words));
            commands.all(launch.as_slice());
            for row in rows.clone() {
                commands.copy((buffer, start + row * pitch + columns.start), (sheet, *used), columns.len());
                *used += columns.len();
            }
        }
        Ok(())
    }

    pub fn take(
        &mut self,
        gpu: &Gpu,
        program: &Program,
        submission: &wgpu::SubmissionIndex,
    ) -> Result<Vec<Recording>> {
        if self.taps.is_empty() {
            return Ok(Vec::new());
        }
        let read = |(sheet, used): &(wgpu::Buffer, usize)| {
            gpu.read(sheet, submission.clone(), |words| bytemuck::cast_slice(&words[..*used]).to_vec())
        };
        let sheets: Vec<Vec<f32>> = self.sheets.iter().map(read).collect::<Result<_>>()?;
        self.sheets.truncate(1);
        self.sheets[0].1 = 0;
        let recordings = self.taps.drain(..).map(|(op, pieces)| {
            assemble(&program.ops[op], pieces.into_iter().map(|(sheet, place)| &sheets[sheet][place]))
        });
        Ok(recordings.collect())
    }
}
