//! A matrix's input, normed and laid out for the matrix kernels. One task stages one row.
//!
//! Float weights read plain `f32`. Quantized weights read terms: 32 signed bytes with one scale. Every group
//! of 32 values has one term, and may have a second that holds what the first rounded away, which takes it
//! from 8 bits to 16. The groups that are large for their row get one: rounding noise grows with a group's
//! peak, so those few make most of it.
//!
//! Staged rows are cut into tiles. A tile lists its terms group by group: each row's first, then the second
//! terms. A row that goes to several experts is rounded once, and copied to its place in a tile of each.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytemuck::{Pod, Zeroable};
use tandem_model::Format;

use super::formats::{GROUP, QUADS, is_float};
use super::memory::{Arena, Region};
use super::panels::Panels;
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
    /// Says whether the input's length is finite.
    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, input: &[f32], output: &mut [f32]) -> bool {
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
        squares.is_finite()
    }
}

/// What is to be staged.
pub struct Input<'a> {
    pub rows: usize,
    pub columns: usize,
    pub row: &'a (dyn Fn(usize) -> &'a [f32] + Sync),
    /// Where each row is staged, equally many times. Otherwise it is staged once, at its own index.
    pub places: Option<&'a [u32]>,
    pub norm: Option<Scaling<'a>>,
    /// Of the weights that will read it.
    pub formats: &'a [Format],
    /// Refines every group.
    pub exact: bool,
}

pub struct Activations {
    /// Each tile's expert and places.
    tiles: Vec<(usize, Range<usize>)>,
    /// For each place.
    tile_of: Region<u32>,
    columns: usize,
    floats: Region<f32>,
    terms: Region<Term>,
    /// For each tile and group, how many second terms it has.
    refined: Vec<AtomicU32>,
    /// For each thread, the peaks of a row's groups.
    peaks: Region<f32>,
    /// For each thread.
    normed: Region<f32>,
}

/// Up to [`TILE_ROWS`] staged rows.
pub struct Tile<'a> {
    pub expert: usize,
    pub first_row: usize,
    pub rows: usize,
    pub floats: &'a [f32],
    /// From one row of `floats` to the next.
    pub stride: usize,
    terms: &'a [Term],
    refined: &'a [AtomicU32],
}

/// Rows a power of two apart would compete for the same sets of the cache.
fn stride(columns: usize) -> usize {
    (columns.div_ceil(LANES) | 1) * LANES
}

/// A group is refined if the square of its peak is at least this many times the mean of those in its row.
///
/// Other engines round activations in groups as long as the weights' blocks. Against blocks of 256, shorter
/// groups are already a wide margin, and only true outliers need more.
fn threshold(format: Format) -> f32 {
    if format.block_values() >= 8 * GROUP { 4.0 } else { 1.5 }
}

/// Rounds values of at most 127 to a term, and leaves in them what was rounded away.
#[inline(always)]
fn round<S: Simd>(simd: S, values: &mut [S::Floats; 2], scale: f32) -> Term {
    let codes = [simd.round(values[0]), simd.round(values[1])];
    *values = [values[0] - simd.convert(codes[0]), values[1] - simd.convert(codes[1])];
    // Both sums fit 16 bits, so one pass across the lanes takes them.
    let sums = simd.sum_words(codes[0] + (codes[1] << 16)).cast_signed();
    let first = i32::from(sums as i16);
    Term {
        quads: bytemuck::cast([simd.narrow_bytes(codes[0]), simd.narrow_bytes(codes[1])]),
        scale,
        negated_sums: [-first, -first - (sums.wrapping_sub(first) >> 16)],
        row: 0,
    }
}

impl Activations {
    /// `uses` has each matrix, with the most places that it multiplies.
    pub fn new(arena: &mut Arena, uses: &[(&Panels, usize)], threads: usize) -> Result<Self> {
        let most = |size: &dyn Fn(&Panels, usize) -> usize| {
            uses.iter().map(|&(matrix, places)| size(matrix, places)).max().unwrap_or(0)
        };
        let values = |float: bool| {
            most(&|matrix, places| {
                let read = matrix.formats.iter().any(|&format| is_float(format) == float);
                if read { places.saturating_mul(stride(matrix.columns)) } else { 0 }
            })
        };
        let tiles = |matrix: &Panels, places: usize| places / TILE_ROWS + matrix.experts.min(places);
        let columns = most(&|matrix, _| matrix.columns);
        Ok(Self {
            columns: 0,
            floats: arena.touched(&[values(true)])?,
            terms: arena.touched(&[values(false) / GROUP, 2])?,
            tiles: Vec::with_capacity(most(&tiles)),
            tile_of: arena.touched(&[most(&|_, places| places)])?,
            refined: (0..most(&|matrix, places| tiles(matrix, places) * (matrix.columns / GROUP)))
                .map(|_| AtomicU32::new(0))
                .collect(),
            peaks: arena.touched(&[threads, stride(columns / GROUP)])?,
            normed: arena.touched(&[threads, columns.next_multiple_of(LANES)])?,
        })
    }

    /// Cuts the places of what is staged from now on into tiles. Each expert's places end at its entry of `ends`.
    pub fn cut(&mut self, ends: &[u32]) {
        self.tiles.clear();
        let mut start = 0;
        for (expert, &end) in ends.iter().enumerate() {
            let end = end as usize;
            while start < end {
                // Tiles are about equal, because a few rows left over would cost a whole pass of unpacking.
                let rows = (end - start).div_ceil((end - start).div_ceil(TILE_ROWS)).next_multiple_of(8);
                let places = start..end.min(start + rows);
                self.tile_of[places.clone()].fill(self.tiles.len() as u32);
                start = places.end;
                self.tiles.push((expert, places));
            }
        }
    }

    /// Says whether all the rows that it normed were finite.
    pub fn stage<S: Simd>(&mut self, simd: S, pool: &mut Pool, input: &Input) -> bool {
        self.columns = input.columns;
        let lists = self.tiles() * (self.columns / GROUP);
        self.refined[..lists].iter_mut().for_each(|count| *count.get_mut() = 0);
        let floats = input.formats.iter().copied().any(is_float);
        let quantized = input.formats.iter().filter(|&&format| !is_float(format));
        let threshold =
            quantized.map(|&format| if input.exact { 0.0 } else { threshold(format) }).reduce(f32::min);
        let copies = input.places.map_or(1, |places| places.len() / input.rows);
        let finite = AtomicBool::new(true);
        pool.run(input.rows, &|rows, thread| {
            enter!(simd, {
                for row in rows {
                    let (mut values, own) = ((input.row)(row), [row as u32]);
                    let places = input.places.map_or(&own[..], |places| &places[row * copies..][..copies]);
                    if let Some(norm) = input.norm {
                        let first = thread * self.columns.next_multiple_of(LANES);
                        // SAFETY: each thread has its own row.
                        let normed = unsafe { self.normed.part(first, self.columns) };
                        if !norm.apply(simd, values, normed) {
                            finite.store(false, Ordering::Relaxed);
                        }
                        values = normed;
                    }
                    if floats {
                        for &place in places {
                            // SAFETY: the place is this row's.
                            unsafe { self.floats.part(place as usize * stride(self.columns), self.columns) }
                                .copy_from_slice(values);
                        }
                    }
                    if let Some(threshold) = threshold {
                        self.quantize(simd, values, places, threshold, thread);
                    }
                }
            })
        });
        finite.into_inner()
    }

    #[inline(always)]
    fn quantize<S: Simd>(&self, simd: S, values: &[f32], places: &[u32], threshold: f32, thread: usize) {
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

        for (group, (&peak, [low, high])) in peaks.iter().zip(groups).enumerate() {
            let (scale, inverse) = (peak * (1.0 / 127.0), simd.splat(127.0 / peak));
            let mut values = [simd.floats(low) * inverse, simd.floats(high) * inverse];
            let (first, mut second) = (round(simd, &mut values, scale), None);
            if peak * peak >= large {
                let mut rest = [values[0] * simd.splat(254.0), values[1] * simd.splat(254.0)];
                second = Some(round(simd, &mut rest, scale * (1.0 / 254.0)));
            }
            for &place in places {
                self.list(place as usize, group, first, second);
            }
        }
    }

    /// Adds one group's terms to the tile that holds `place`.
    #[inline(always)]
    fn list(&self, place: usize, group: usize, first: Term, second: Option<Term>) {
        let (tile, groups) = (self.tile_of[place] as usize, self.columns / GROUP);
        let places = &self.tiles[tile].1;
        let (list, row) = (2 * (places.start * groups + group * places.len()), place - places.start);
        // SAFETY: this entry of the list is this row's.
        let entry = unsafe { self.terms.part(list + row, 1) };
        entry[0] = Term { row: row as u32, ..first };
        if let Some(second) = second {
            // The order of second terms varies from run to run, but each adds only to its own row.
            let index = self.refined[tile * groups + group].fetch_add(1, Ordering::Relaxed) as usize;
            // SAFETY: the counter gave this entry to nobody else.
            let entry = unsafe { self.terms.part(list + places.len() + index, 1) };
            entry[0] = Term { row: row as u32, ..second };
        }
    }

    pub fn tiles(&self) -> usize {
        self.tiles.len()
    }

    pub fn tile(&self, tile: usize) -> Tile<'_> {
        let ((expert, places), groups, stride) =
            (&self.tiles[tile], self.columns / GROUP, stride(self.columns));
        Tile {
            expert: *expert,
            first_row: places.start,
            rows: places.len(),
            // Only the form that the matrix reads has room for these places.
            floats: self.floats.get(places.start * stride..).unwrap_or_default(),
            stride,
            terms: self.terms.get(2 * places.start * groups..).unwrap_or_default(),
            refined: &self.refined[tile * groups..],
        }
    }
}

impl Tile<'_> {
    /// For a tile of one row: each group's room for two terms, and whether it has the second.
    #[inline(always)]
    pub fn lone_row(&self) -> (&[[Term; 2]], &[AtomicU32]) {
        (self.terms.as_chunks().0, self.refined)
    }

    #[inline(always)]
    pub fn terms(&self, group: usize) -> &[Term] {
        &self.terms[2 * group * self.rows..]
            [..self.rows + self.refined[group].load(Ordering::Relaxed) as usize]
    }
}
