//! A matrix as the kernels read it: panels of 32 rows, each one stream of cache lines with its own checksum.
//!
//! A panel is the stored blocks of its rows, transposed as [`super::formats`] describes, so it takes at most
//! a tenth more room than they took in the file. A tensor's last panel is filled up with zeros.

use std::ops::Range;

use tandem_model::{Format, Tensor};

use super::formats::{Layout, on_format, stored_bytes};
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
    pub gated: bool,
    /// Those of one expert's tensors.
    pub formats: Vec<Format>,
    /// By expert, then output. In a gated matrix, each gate panel is followed by its up panel.
    pub panels: Vec<Panel>,
    sums: Region<u32>,
    lines: Region<Line>,
}

/// Writes a recoded block to a row's places in the block's lines.
#[inline(always)]
fn transpose<L: Layout>(block: &[u8], row: usize, lines: &mut [Line]) {
    let (shorts, words) = lines.split_at_mut(L::SHORTS.len() / 2);
    for (line, short) in shorts.iter_mut().zip(block[L::SHORTS].as_chunks().0) {
        bytemuck::cast_mut::<_, [u16; PANEL_ROWS]>(line)[row] = u16::from_le_bytes(*short);
    }
    let words = bytemuck::cast_slice_mut::<_, [u32; PANEL_ROWS]>(words);
    let (before, after) = words.split_at_mut(L::SHORTS.start / 4);
    for (lines, bytes) in [(before, block), (after, &block[L::SHORTS.end..])] {
        for (lines, word) in lines.iter_mut().zip(bytes.as_chunks().0) {
            lines[row] = u32::from_le_bytes(*word);
        }
    }
}

/// Transposes up to a panel's worth of stored rows.
fn pack<L: Layout>(stored: &[u8], panel: &mut [Line]) {
    let (block, bytes) = (&mut [0; BLOCK_BYTES][..L::BYTES], const { stored_bytes(L::FORMAT) });
    let row_bytes = panel.len() / L::LINES * bytes;
    // Some blocks at a time, whose lines stay in the nearest cache until every row has been written to them.
    let step = 128usize.div_ceil(L::LINES);
    for (index, target) in panel.chunks_mut(step * L::LINES).enumerate() {
        for (row, stored) in stored.chunks_exact(row_bytes).enumerate().take(PANEL_ROWS) {
            let blocks = stored[index * step * bytes..].chunks_exact(bytes);
            for (stored, target) in blocks.zip(target.chunks_exact_mut(L::LINES)) {
                block[..bytes].copy_from_slice(stored);
                L::recode(block);
                transpose::<L>(block, row, target);
            }
        }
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
            end += columns / format.block_values() * on_format!(format, L => L::LINES);
            Panel { format, outputs: output..output + PANEL_ROWS.min(tensor.rows() - row), lines: start..end }
        };
        let panels: Vec<Panel> = sources.iter().map(place).collect();
        let (sums, lines) = (arena.untouched(panels.len())?, arena.untouched(end)?);
        pool.run(panels.len(), &|tasks, _| {
            for index in tasks {
                let (panel, (_, tensor, row)) = (&panels[index], sources[index]);
                // SAFETY: a panel's lines and sum are its own task's.
                let (lines, sum) =
                    unsafe { (lines.part(panel.lines.start, panel.lines.len()), sums.part(index, 1)) };
                let stored = &tensor.bytes()[row * tensor.row(0).len()..];
                on_format!(panel.format, L => pack::<L>(stored, lines));
                sum[0] = checksum(lines);
            }
        });
        let formats = tensors[..per_expert].iter().map(Tensor::format).collect();
        let experts = tensors.len() / per_expert;
        let gated = matches!(parts, Parts::Gated(_) | Parts::GatedExperts(_));
        Ok(Self { name: name.into(), columns, outputs, experts, gated, formats, panels, sums, lines })
    }

    /// A panel's lines, and the checksum that they had when they were written.
    #[inline(always)]
    pub fn lines(&self, panel: usize) -> (&[Line], u32) {
        (&self.lines[self.panels[panel].lines.clone()], self.sums[panel])
    }

    #[cfg(any(test, feature = "faults"))]
    pub fn flip(&mut self, bit: u64) {
        super::memory::flip(&mut self.lines, bit);
    }
}
