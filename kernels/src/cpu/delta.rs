//! The delta rule's two kernels, which run some rows past one value head's matrix.
//!
//! Decode takes a row at a time. One sweep over a strip decays it, adds the row's update, and takes its products
//! with that row's query and the next row's key.
//!
//! Prefill takes a chunk at a time, and writes the matrix `S` once for all of its rows. With `d(i)` the product of
//! the chunk's decays up to row `i`, and `d(i, j)` that of the decays after row `j`:
//!
//! ```text
//! change(i) = beta(i) * (v(i) - d(i) k(i) · S - sum over j < i of d(i, j) (k(i) · k(j)) change(j))
//! result(i) = d(i) q(i) · S + sum over j <= i of d(i, j) (q(i) · k(j)) change(j)
//! S = d(last) S + sum over j of d(last, j) outer(k(j), change(j))
//! ```

use std::ops::Range;

use tandem_step::PREFILL_ALIGNMENT;

use super::multiply::stream;
use super::product::{Left, product};
use super::simd::{LANES, Simd};
use super::state::{Head, Piece, SIZE, STRIP_VECTORS, STRIPS, Strip};
use crate::checksum::checksum;

/// A chunk's rows are the lanes of a vector.
pub const CHUNK: usize = LANES;
const _: () = assert!(PREFILL_ALIGNMENT.is_multiple_of(CHUNK));
/// A product of decays below this is taken as zero, before it can make subnormal numbers, which are slow.
const FORGOTTEN: f32 = 1e-18;

/// One sequence's rows, for one value head.
pub struct Rows<'a> {
    /// These two go on for a chunk after the last row.
    pub queries: &'a [Head],
    pub keys: &'a [Head],
    /// Decay and beta.
    pub factors: &'a [[f32; 2]],
    /// The results replace them.
    pub values: &'a mut [Head],
}

type Vectors<S> = [<S as Simd>::Floats; STRIP_VECTORS];

#[inline(always)]
fn load<S: Simd>(simd: S, piece: &Piece) -> Vectors<S> {
    [simd.floats(&piece[0]), simd.floats(&piece[1])]
}

#[inline(always)]
fn store<S: Simd>(simd: S, vectors: Vectors<S>) -> Piece {
    [simd.float_lanes(vectors[0]), simd.float_lanes(vectors[1])]
}

/// `factor * vectors + sums`
#[inline(always)]
fn add<S: Simd>(simd: S, factor: f32, vectors: Vectors<S>, sums: Vectors<S>) -> Vectors<S> {
    [simd.fma(simd.splat(factor), vectors[0], sums[0]), simd.fma(simd.splat(factor), vectors[1], sums[1])]
}

#[inline(always)]
fn times<S: Simd>(simd: S, factor: f32, vectors: Vectors<S>) -> Vectors<S> {
    [simd.splat(factor) * vectors[0], simd.splat(factor) * vectors[1]]
}

impl Rows<'_> {
    /// Leaves the matrix as it is after the first `sure` rows. Returns its checksums before and after.
    #[inline(always)]
    pub fn one_by_one<S: Simd>(&mut self, simd: S, matrix: &mut [Strip; STRIPS], sure: usize) -> [u32; 2] {
        let (rows, mut before, mut after) = (self.values.len(), simd.splat_word(0), 0u32);
        for (index, strip) in matrix.iter_mut().enumerate() {
            let mut recalled = [simd.splat(0.0); STRIP_VECTORS];
            for (piece, &key) in strip.iter().zip(self.keys[0].as_flattened()) {
                stream(simd, bytemuck::cast_slice(piece), &mut before);
                recalled = add(simd, key, load(simd, piece), recalled);
            }
            recalled = self.sweep(simd, strip, index, 0..sure, recalled);
            after = after.wrapping_add(checksum(strip));
            if sure < rows {
                self.sweep(simd, &mut Aligned(*strip).0, index, sure..rows, recalled);
            }
        }
        [simd.sum_words(before), after]
    }

    /// `recalled` is the strip's product with the first row's key. Returns that with the key after the last.
    #[inline(always)]
    fn sweep<S: Simd>(
        &mut self,
        simd: S,
        strip: &mut Strip,
        index: usize,
        rows: Range<usize>,
        mut recalled: Vectors<S>,
    ) -> Vectors<S> {
        for row in rows {
            let ([decay, beta], value) = (self.factors[row], &mut self.values[row].as_chunks_mut().0[index]);
            let change = times(simd, beta, add(simd, -decay, recalled, load(simd, value)));
            let [key, query, next] =
                [&self.keys[row], &self.queries[row], &self.keys[row + 1]].map(|head| head.as_flattened());
            let mut result = [simd.splat(0.0); STRIP_VECTORS];
            recalled = result;
            for (element, piece) in strip.iter_mut().enumerate() {
                let state = add(simd, key[element], change, times(simd, decay, load(simd, piece)));
                *piece = store(simd, state);
                result = add(simd, query[element], state, result);
                recalled = add(simd, next[element], state, recalled);
            }
            *value = store(simd, result);
        }
        recalled
    }

    /// `start` is the first row's position. Returns the matrix's checksums before and after.
    #[inline(always)]
    pub fn in_chunks<S: Simd>(&mut self, simd: S, matrix: &mut [Strip; STRIPS], start: usize) -> [u32; 2] {
        let (before, mut first) = (checksum(matrix), 0);
        while first < self.values.len() {
            let rows = first..self.values.len().min(first + CHUNK - (start + first) % CHUNK);
            first = rows.end;
            match S::SUMS {
                16.. => self.chunk::<S, 8, 8>(simd, matrix, rows),
                4.. => self.chunk::<S, 2, 4>(simd, matrix, rows),
                _ => self.chunk::<S, 1, 2>(simd, matrix, rows),
            }
        }
        [before, checksum(matrix)]
    }

    /// Products take `TILE` rows at a time, or `THIN` if they are one vector wide. Those of a ragged chunk run on
    /// into rows whose results are not used.
    #[inline(always)]
    fn chunk<S: Simd, const TILE: usize, const THIN: usize>(
        &mut self,
        simd: S,
        matrix: &mut [Strip; STRIPS],
        rows: Range<usize>,
    ) {
        let (count, factors) = (rows.len(), &self.factors[rows.clone()]);
        let mut transposed = Aligned([[0.0; CHUNK]; SIZE]);
        let keys = self.keys[rows.start..].first_chunk::<CHUNK>().expect("the keys go on");
        for (vector, columns) in transposed.0.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            *columns = std::array::from_fn(|lane| std::array::from_fn(|row| keys[row][vector][lane]));
        }
        let lefts = [self.keys, self.queries]
            .map(|heads| Left { values: bytemuck::cast_slice(&heads[rows.start..]), stride: SIZE });

        // For keys and then queries: their products with the keys, which then take on `d(i, j)`.
        let mut overlaps = Aligned([[[0.0; CHUNK]; CHUNK]; 2]);
        for (left, overlaps) in lefts.iter().zip(&mut overlaps.0) {
            for first in (0..count).step_by(THIN) {
                let products = product::<S, THIN, 1>(
                    simd,
                    left.skip(first),
                    SIZE,
                    #[inline(always)]
                    |element| [simd.floats(&transposed.0[element])],
                );
                for (overlap, [vector]) in overlaps[first..].iter_mut().zip(products) {
                    *overlap = simd.float_lanes(vector);
                }
            }
        }
        let (mut since, mut whole, mut kept) = ([0.0; CHUNK], [0.0; CHUNK], 1.0);
        for (row, &[decay, _]) in factors.iter().enumerate() {
            let fade = |share: f32| if share * decay < FORGOTTEN { 0.0 } else { share * decay };
            since.iter_mut().for_each(|share| *share = fade(*share));
            kept = fade(kept);
            (since[row], whole[row]) = (1.0, kept);
            for overlaps in &mut overlaps.0 {
                overlaps[row] = simd.float_lanes(simd.floats(&overlaps[row]) * simd.floats(&since));
            }
        }

        for (index, strip) in matrix.iter_mut().enumerate() {
            let mut products = [[[simd.splat(0.0); STRIP_VECTORS]; CHUNK]; 2];
            for (left, products) in lefts.iter().zip(&mut products) {
                for first in (0..count).step_by(TILE) {
                    products[first..][..TILE].copy_from_slice(&product::<S, TILE, STRIP_VECTORS>(
                        simd,
                        left.skip(first),
                        SIZE,
                        #[inline(always)]
                        |element| load(simd, &strip[element]),
                    ));
                }
            }
            // Each row's change takes the place of its key's product.
            let [changes, answers] = &mut products;
            for (row, (value, &[_, beta])) in self.values[rows.clone()].iter_mut().zip(factors).enumerate() {
                let value = &mut value.as_chunks_mut().0[index];
                let (mut recalled, mut result) =
                    (times(simd, whole[row], changes[row]), times(simd, whole[row], answers[row]));
                for (earlier, &change) in changes[..row].iter().enumerate() {
                    recalled = add(simd, overlaps.0[0][row][earlier], change, recalled);
                    result = add(simd, overlaps.0[1][row][earlier], change, result);
                }
                changes[row] = times(simd, beta, add(simd, -1.0, recalled, load(simd, value)));
                *value = store(simd, add(simd, overlaps.0[1][row][row], changes[row], result));
            }
            for (change, &share) in changes[..count].iter_mut().zip(&since) {
                *change = times(simd, share, *change);
            }
            for (tile, pieces) in strip.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
                let updates = product::<S, TILE, STRIP_VECTORS>(
                    simd,
                    Left { values: transposed.0.as_flattened(), stride: CHUNK }.skip(tile * TILE),
                    count.min(CHUNK),
                    #[inline(always)]
                    |row| changes[row],
                );
                for (piece, update) in pieces.iter_mut().zip(updates) {
                    *piece = store(simd, add(simd, kept, load(simd, piece), update));
                }
            }
        }
    }
}

#[repr(align(64))]
struct Aligned<T>(T);
