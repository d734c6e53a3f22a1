//! A matrix as the kernels read it: panels of 32 rows, each one stream of cache lines with its own checksum.
//!
//! A panel is the stored blocks of its rows, transposed as [`super::formats`] describes, so it takes the room
//! that they took in the file. A tensor's last panel is filled up with zeros.

use std::ops::Range;

use tandem_model::{Format, Tensor};

use super::formats::{Layout, on_format};
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::{LANES, Line};
use crate::checksum::checksum;
use crate::{Parts, Result};

pub const PANEL_ROWS: usize = 2 * LANES;
/// No format's block is larger.
const BLOCK_BYTES: usize = 256;

pub struct Panel {
    pub format: Format,
    /// Which of the matrix's outputs it makes.
    pub outputs: Range<usize>,
    lines: Range<usize>,
}

pub struct Panels {
    pub name: String,
    pub columns: usize,
    /// Of each expert. A matrix without experts counts as one.
    pub outputs: usize,
    pub experts: usize,
    /// Those of one expert's tensors.
    pub formats: Vec<Format>,
    /// By expert, then output. In a gated matrix, each gate panel is followed by its up panel.
    pub panels: Vec<Panel>,
    sums: Region<u32>,
    lines: Region<Line>,
}

/// The lines that hold one block of each of a panel's rows.
pub const fn block_lines(format: Format) -> usize {
    let (fields, mut index, mut bytes) = (format.fields(), 0, 0);
    while index < fields.len() {
        (bytes, index) = (bytes + fields[index], index + 1);
    }
    bytes * PANEL_ROWS / size_of::<Line>()
}

/// Calls `visit` with each field's bytes in a stored block, and its offset in the block's lines for `row`.
#[inline(always)]
fn each_field<L: Layout>(row: usize, mut visit: impl FnMut(Range<usize>, usize)) {
    let bytes = const { 2 * block_lines(L::FORMAT) };
    for short in 0..L::SHORTS.len() / 2 {
        let start = L::SHORTS.start + 2 * short;
        visit(start..start + 2, 2 * (short * PANEL_ROWS + row));
    }
    for word in 0..(bytes - L::SHORTS.len()) / 4 {
        let start = 4 * word + if 4 * word < L::SHORTS.start { 0 } else { L::SHORTS.len() };
        visit(start..start + 4, L::SHORTS.len() * PANEL_ROWS + 4 * (word * PANEL_ROWS + row));
    }
}

/// Transposes up to a panel's worth of stored rows.
fn pack<L: Layout>(stored: &[u8], panel: &mut [Line]) {
    let lines = const { block_lines(L::FORMAT) };
    let (block, row_bytes) = (&mut [0; BLOCK_BYTES][..2 * lines], 2 * panel.len());
    // Some lines at a time, which stay in the nearest cache until every row has been written to them.
    let step = 128usize.next_multiple_of(lines);
    for (index, target) in panel.chunks_mut(step).enumerate() {
        for (row, stored) in stored.chunks_exact(row_bytes).enumerate().take(PANEL_ROWS) {
            let blocks = stored[2 * index * step..].chunks_exact(2 * lines);
            for (stored, target) in blocks.zip(target.chunks_exact_mut(lines)) {
                block.copy_from_slice(stored);
                L::rearrange(block);
                let target: &mut [u8] = bytemuck::cast_slice_mut(target);
                each_field::<L>(row, |field, at| target[at..at + field.len()].copy_from_slice(&block[field]));
            }
        }
    }
}

fn decode_row<L: Layout>(panel: &[Line], row: usize, values: &mut [f32]) {
    let lines = const { block_lines(L::FORMAT) };
    let block = &mut [0; BLOCK_BYTES][..2 * lines];
    for (source, values) in panel.chunks_exact(lines).zip(values.chunks_mut(L::FORMAT.block_values())) {
        let source: &[u8] = bytemuck::cast_slice(source);
        each_field::<L>(row, |field, at| block[field.clone()].copy_from_slice(&source[at..at + field.len()]));
        L::rearrange(block);
        L::FORMAT.decode(block, values);
    }
}

impl Panels {
    pub fn new(name: &str, parts: Parts, arena: &mut Arena, pool: &mut Pool) -> Result<Self> {
        let tensors = parts.tensors();
        // Each panel's first output, its tensor and its first row there.
        let mut sources: Vec<(usize, &Tensor, usize)> = Vec::new();
        let mut outputs = 0;
        let per_expert = match parts {
            Parts::Stacked(_) | Parts::Gated(_) => tensors.len(),
            Parts::Experts(_) => 1,
            Parts::GatedExperts(_) => 2,
        };
        for expert in tensors.chunks(per_expert) {
            let start = sources.len();
            for tensor in expert {
                let first = if matches!(parts, Parts::Stacked(_)) { outputs } else { 0 };
                sources.extend((0..tensor.rows()).step_by(PANEL_ROWS).map(|row| (first + row, tensor, row)));
                outputs = first + tensor.rows();
            }
            sources[start..].sort_by_key(|source| source.0);
        }

        let (columns, mut end) = (tensors[0].columns(), 0);
        let place = |&(output, tensor, row): &(usize, &Tensor, usize)| {
            let (format, start) = (tensor.format(), end);
            end += columns / format.block_values() * block_lines(format);
            Panel { format, outputs: output..output + PANEL_ROWS.min(tensor.rows() - row), lines: start..end }
        };
        let panels: Vec<Panel> = sources.iter().map(place).collect();
        let (sums, lines) = (arena.untouched(panels.len())?, arena.untouched(end)?);
        pool.run(panels.len(), &|tasks, _| {
            for index in tasks {
                let (panel, (_, tensor, row)) = (&panels[index], sources[index]);
                // SAFETY: a panel's lines and sum are its own task's.
                let (lines, sum) = unsafe { (lines.part(panel.lines.start, panel.lines.len()), sums.part(index, 1)) };
                let stored = &tensor.bytes()[row * tensor.row(0).len()..];
                on_format!(panel.format, L, float => pack::<L>(stored, lines), quantized => pack::<L>(stored, lines));
                sum[0] = checksum(lines);
            }
        });
        let formats = tensors[..per_expert].iter().map(Tensor::format).collect();
        let experts = tensors.len() / per_expert;
        Ok(Self { name: name.into(), columns, outputs, experts, formats, panels, sums, lines })
    }

    /// A panel's lines, and the checksum that they had when they were written.
    #[inline(always)]
    pub fn lines(&self, panel: usize) -> (&[Line], u32) {
        (&self.lines[self.panels[panel].lines.clone()], self.sums[panel])
    }

    /// Decodes one row of a single tensor. Says whether its panel matched its checksum.
    #[inline(always)]
    pub fn read_row(&self, row: usize, values: &mut [f32]) -> bool {
        let ((lines, sum), row) = (self.lines(row / PANEL_ROWS), row % PANEL_ROWS);
        let intact = checksum(lines) == sum;
        on_format!(self.formats[0], L,
            float => decode_row::<L>(lines, row, values),
            quantized => decode_row::<L>(lines, row, values));
        intact
    }

    #[cfg(test)]
    pub fn corrupt(&mut self) {
        self.lines[0][0] ^= 1;
    }
}
