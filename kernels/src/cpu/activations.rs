//! A matrix's input, normed and laid out for the matrix kernels. One task stages one row.
//!
//! Float weights read plain `f32`. Quantized weights read terms: 32 signed bytes with one scale. Every group
//! of 32 values has one term, and may have a second that holds what the first rounded away, which takes it
//! from 8 bits to 16. Decode waits on memory, so it refines every group. Prefill refines the groups that are
//! large for their row: rounding noise grows with a group's peak, so those few make most of it.
//!
//! Rows are cut into tiles. A tile lists its terms group by group: each row's first, then the second terms.

use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::{Pod, Zeroable};
use tandem_model::Format;
use tandem_step::Phase;

use super::formats::{GROUP, QUADS};
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::{LANES, Simd, enter};
use crate::Result;

/// The most rows that one pass over a panel serves.
pub const TILE_ROWS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Term {
    pub quads: [u32; QUADS],
    pub scale: f32,
    /// The negated sums of the first 16 bytes, and of all 32.
    pub negated_sums: [i32; 2],
    /// Within the tile.
    pub row: u32,
}

/// An RMS norm whose weights have been checked.
#[derive(Clone, Copy)]
pub struct Scaling<'a> {
    pub weights: &'a [f32],
    pub epsilon: f32,
}

impl Scaling<'_> {
    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, input: &[f32], output: &mut [f32]) {
        let (vectors, rest) = input.as_chunks();
        let mut squares = simd.splat(0.0);
        for vector in vectors {
            squares = simd.fma(simd.floats(vector), simd.floats(vector), squares);
        }
        let squares = rest.iter().fold(simd.sum(squares), |sum, value| sum + value * value);
        let scale = (squares / input.len() as f32 + self.epsilon).sqrt().recip();
        for ((output, input), weight) in output.iter_mut().zip(input).zip(self.weights) {
            *output = input * scale * weight;
        }
    }
}

/// What is to be staged.
pub struct Input<'a> {
    pub rows: usize,
    pub columns: usize,
    pub row: &'a (dyn Fn(usize) -> &'a [f32] + Sync),
    pub norm: Option<Scaling<'a>>,
    /// Of the weights that will read it.
    pub formats: &'a [Format],
    pub phase: Phase,
}

pub struct Activations {
    rows: usize,
    columns: usize,
    phase: Phase,
    floats: Region<f32>,
    terms: Region<Term>,
    /// For each tile and group, how many second terms it has.
    refined: Vec<AtomicU32>,
    /// For each thread, the peaks of a row's groups.
    peaks: Region<f32>,
}

/// Up to [`TILE_ROWS`] staged rows.
pub struct Tile<'a> {
    pub first_row: usize,
    pub rows: usize,
    pub floats: &'a [f32],
    /// From one row of `floats` to the next.
    pub stride: usize,
    terms: &'a [Term],
    refined: &'a [AtomicU32],
    phase: Phase,
}

/// Rows a power of two apart would compete for the same sets of the cache.
fn stride(columns: usize) -> usize {
    (columns.div_ceil(LANES) | 1) * LANES
}

/// Prefill refines a group if the square of its peak is at least this many times the mean of those in its row.
///
/// Other engines round activations in groups as long as the weights' blocks. Against blocks of 256, shorter
/// groups are already a wide margin, and only true outliers need more.
fn threshold(format: Format) -> f32 {
    if format.block_values() > GROUP { 4.0 } else { 1.5 }
}

/// Rounds values of at most 127 to a term, and leaves in them what was rounded away.
#[inline(always)]
fn round<S: Simd>(simd: S, values: &mut [S::Floats; 2], scale: f32, row: usize) -> Term {
    let codes = [simd.round(values[0]), simd.round(values[1])];
    *values = [values[0] - simd.convert(codes[0]), values[1] - simd.convert(codes[1])];
    // Both sums fit 16 bits, so one pass across the lanes takes them.
    let sums = simd.sum_words(codes[0] + (codes[1] << 16)).cast_signed();
    let first = i32::from(sums as i16);
    Term {
        quads: bytemuck::cast([simd.narrow_bytes(codes[0]), simd.narrow_bytes(codes[1])]),
        scale,
        negated_sums: [-first, -first - (sums.wrapping_sub(first) >> 16)],
        row: (row % TILE_ROWS) as u32,
    }
}

impl Activations {
    pub fn new(arena: &mut Arena, rows: usize, columns: usize, threads: usize) -> Result<Self> {
        let groups = columns / GROUP;
        Ok(Self {
            rows: 0,
            columns: 0,
            phase: Phase::Prefill,
            floats: arena.touched(&[rows, stride(columns)])?,
            terms: arena.touched(&[rows, groups, 2])?,
            refined: (0..rows.div_ceil(TILE_ROWS) * groups).map(|_| AtomicU32::new(0)).collect(),
            peaks: arena.touched(&[threads, stride(groups)])?,
        })
    }

    pub fn stage<S: Simd>(&mut self, simd: S, pool: &mut Pool, input: &Input) {
        (self.rows, self.columns, self.phase) = (input.rows, input.columns, input.phase);
        let lists = self.tiles() * (self.columns / GROUP);
        self.refined[..lists].iter_mut().for_each(|count| *count.get_mut() = 0);
        let floats = input.formats.iter().any(|format| format.block_values() == 1);
        let quantized = input.formats.iter().filter(|format| format.block_values() > 1);
        let threshold = quantized.copied().map(threshold).reduce(f32::min);
        pool.run(input.rows, &|rows, thread| {
            enter!(simd, {
                for row in rows {
                    let mut values = (input.row)(row);
                    // SAFETY: the row is this task's.
                    let staged = unsafe { self.floats.part(row * stride(self.columns), self.columns) };
                    if let Some(norm) = input.norm {
                        norm.apply(simd, values, staged);
                        values = staged;
                    } else if floats {
                        staged.copy_from_slice(values);
                    }
                    if let Some(threshold) = threshold {
                        self.quantize(simd, values, row, threshold, thread);
                    }
                }
            })
        });
    }

    #[inline(always)]
    fn quantize<S: Simd>(&self, simd: S, values: &[f32], row: usize, threshold: f32, thread: usize) {
        let groups: &[[[f32; LANES]; 2]] = bytemuck::cast_slice(values);
        // SAFETY: each thread has its own peaks.
        let peaks = unsafe { self.peaks.part(thread * stride(groups.len()), groups.len()) };
        let mut squares = 0.0;
        for (peak, [low, high]) in peaks.iter_mut().zip(groups) {
            // As bits, infinity and NaN are the largest, so they reach the scale and from there every product.
            let magnitude = simd.splat_word(u32::MAX >> 1);
            let sizes = simd
                .max_words(simd.bits(simd.floats(low)) & magnitude, simd.bits(simd.floats(high)) & magnitude);
            *peak = f32::from_bits(simd.largest_word(sizes).max(1e-18f32.to_bits()));
            squares += *peak * *peak;
        }
        let large = threshold * squares / groups.len() as f32;

        let (tile, place) = (row / TILE_ROWS, row % TILE_ROWS);
        let tile_rows = self.tile_rows(tile);
        for (group, (&peak, [low, high])) in peaks.iter().zip(groups).enumerate() {
            let list = 2 * (tile * TILE_ROWS * groups.len() + group * tile_rows);
            let (scale, inverse) = (peak * (1.0 / 127.0), simd.splat(127.0 / peak));
            let mut values = [simd.floats(low) * inverse, simd.floats(high) * inverse];
            // SAFETY: this place in the list is this row's.
            let first = unsafe { self.terms.part(list + place, 1) };
            first[0] = round(simd, &mut values, scale, row);
            if self.phase == Phase::Decode || peak * peak >= large {
                // The order of second terms varies from run to run, but each adds only to its own row.
                let place =
                    self.refined[tile * groups.len() + group].fetch_add(1, Ordering::Relaxed) as usize;
                let mut rest = [values[0] * simd.splat(254.0), values[1] * simd.splat(254.0)];
                // SAFETY: the counter gave this place to nobody else.
                let second = unsafe { self.terms.part(list + tile_rows + place, 1) };
                second[0] = round(simd, &mut rest, scale * (1.0 / 254.0), row);
            }
        }
    }

    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    fn tile_rows(&self, tile: usize) -> usize {
        TILE_ROWS.min(self.rows - tile * TILE_ROWS)
    }

    pub fn tile(&self, tile: usize) -> Tile<'_> {
        let (first_row, groups, stride) = (tile * TILE_ROWS, self.columns / GROUP, stride(self.columns));
        Tile {
            first_row,
            rows: self.tile_rows(tile),
            floats: &self.floats[first_row * stride..],
            stride,
            terms: &self.terms[2 * first_row * groups..],
            refined: &self.refined[tile * groups..],
            phase: self.phase,
        }
    }
}

impl Tile<'_> {
    /// Each group's two terms, if this is one row of decode.
    pub fn refined_row(&self) -> Option<&[[Term; 2]]> {
        (self.rows == 1 && self.phase == Phase::Decode).then_some(self.terms.as_chunks().0)
    }

    #[inline(always)]
    pub fn terms(&self, group: usize) -> &[Term] {
        &self.terms[2 * group * self.rows..]
            [..self.rows + self.refined[group].load(Ordering::Relaxed) as usize]
    }
}
