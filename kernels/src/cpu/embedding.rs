//! One row of a matrix as `f32`. The format's routine decodes 16 rows of its panel, and one lane is kept.

use super::formats::opened::Opened;
use super::formats::{Block, Float, GROUP, Quantized, on_format};
use super::panels::{PANEL_ROWS, Panels};
use super::simd::{LANES, Line, Simd, enter};
use crate::checksum::checksum;

/// `table` is a single tensor. Says whether the row's panel matched its checksum.
pub fn read_row<S: Simd>(simd: S, table: &Panels, row: usize, values: &mut [f32]) -> bool {
    let ((panel, sum), row) = (table.lines(row / PANEL_ROWS), row % PANEL_ROWS);
    let intact = enter!(simd, checksum(panel)) == sum;
    on_format!(table.formats[0], F,
        float => enter!(simd, floats::<S, F>(simd, panel, row, values)),
        quantized => enter!(simd, quantized::<S, F>(simd, panel, row, values)));
    intact
}

#[inline(always)]
fn floats<S: Simd, F: Float>(simd: S, panel: &[Line], row: usize, values: &mut [f32]) {
    for (lines, values) in panel.chunks_exact(F::LINES).zip(values.chunks_mut(F::FORMAT.block_values())) {
        for (column, value) in values.iter_mut().enumerate() {
            *value =
                simd.float_lanes(F::value(Block::new::<F>(simd, lines, row / LANES), column))[row % LANES];
        }
    }
}

#[inline(always)]
fn quantized<S: Simd, F: Quantized>(simd: S, panel: &[Line], row: usize, values: &mut [f32]) {
    let (groups, half, lane) = (const { F::FORMAT.block_values() / GROUP }, row / LANES, row % LANES);
    let mut opened: Opened = bytemuck::Zeroable::zeroed();
    for (lines, values) in panel.chunks_exact(F::LINES).zip(values.chunks_exact_mut(groups * GROUP)) {
        opened.read::<S, F>(simd, lines, half);
        for (group, values) in values.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let (unpacked, mut codes) = (opened.unpack::<S, F>(simd, lines, group, half), [0; GROUP]);
            for (codes, quad) in codes.as_chunks_mut().0.iter_mut().zip(unpacked.codes) {
                *codes = simd.word_lanes(quad)[lane].to_le_bytes();
            }
            for (part, values) in values.chunks_exact_mut(GROUP / F::SCALES).enumerate() {
                let [scale, minimum] = unpacked.factors[part].map(|factors| factors[lane]);
                for (value, &code) in values.iter_mut().zip(&codes[part * GROUP / F::SCALES..]) {
                    *value = scale * (f32::from(code) - F::ZERO as f32) - minimum;
                }
            }
        }
    }
}
