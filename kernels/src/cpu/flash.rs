//! The flash attention kernel: some queries of one key-value head, over a run of pages.
//!
//! It takes a page at a time. The page serves all the queries, up to six at a time: scores, a running softmax,
//! and the weighted values. Meanwhile the next page is fetched. Then it is summed, while it is still in the
//! nearest cache. Pages lie at fixed positions and a hidden token weighs exactly zero, so a query's bits do
//! not depend on the queries beside it.

use std::ops::Range;

use tandem_step::PAGE_TOKENS;

use super::cache::{Cache, Element, Sheet};
use super::product::{Left, product};
use super::simd::{LANES, Simd};

const PAGE_VECTORS: usize = PAGE_TOKENS / LANES;

/// A query's state is its weighted values, then these: its weights' sums by lane, and its largest score.
const EXTRA: usize = 2 * LANES;

pub fn state_len(head_size: usize) -> usize {
    head_size + EXTRA
}

pub struct Queries<'a> {
    /// Position by position, scaled so that scores are logarithms to base 2.
    pub values: &'a [f32],
    pub size: usize,
    /// How many share a position.
    pub group: usize,
    pub first_position: usize,
}

impl Queries<'_> {
    /// How many of a page's tokens a query may see.
    #[inline(always)]
    fn visible(&self, query: usize, page: usize) -> usize {
        (self.first_position + query / self.group + 1).saturating_sub(page * PAGE_TOKENS).min(PAGE_TOKENS)
    }
}

pub struct History<'a> {
    pub cache: &'a Cache,
    pub head: usize,
    pub table: &'a [u32],
    /// The part of `table` to attend over.
    pub pages: Range<usize>,
    pub checked: bool,
}

/// Fills each query's state. Says whether all that it read matched its checksums.
#[inline(always)]
pub fn attend<S: Simd, E: Element>(
    simd: S,
    queries: &Queries,
    history: &History,
    states: &mut [f32],
) -> bool {
    let (count, len) = (queries.values.len() / queries.size, state_len(queries.size));
    for state in states.chunks_exact_mut(len).take(count) {
        state.fill(0.0);
        state[len - 1] = f32::MIN;
    }
    let mut intact = true;
    for page in history.pages.clone() {
        let sheet = history.cache.sheet::<E>(history.head, history.table[page]);
        let next = history
            .cache
            .sheet::<E>(history.head, *history.table.get(page + 1).unwrap_or(&history.table[page]));
        let mut first = (page * PAGE_TOKENS).saturating_sub(queries.first_position) * queries.group;
        while first < count {
            let tile = Tile { queries, first, page, sheet, next };
            let states = &mut states[first * len..];
            first += match (count - first).min(S::SUMS) {
                6.. => tile.attend::<S, 6>(simd, states),
                4.. => tile.attend::<S, 4>(simd, states),
                3 => tile.attend::<S, 3>(simd, states),
                2 => tile.attend::<S, 2>(simd, states),
                _ => tile.attend::<S, 1>(simd, states),
            };
        }
        intact &= !history.checked || sheet.intact(simd, queries.visible(count - 1, page));
    }
    intact
}

/// Joins one query's states, which cover all of its pages between them, into its output.
#[inline(always)]
pub fn finish<'a, S: Simd>(simd: S, states: impl Iterator<Item = &'a [f32]> + Clone, output: &mut [f32]) {
    let size = output.len();
    let largest = states.clone().fold(f32::MIN, |largest, state| largest.max(state[size + EXTRA - 1]));
    let mut total = 0.0;
    output.fill(0.0);
    for state in states {
        let weight = simd.exp2(simd.splat(state[size + EXTRA - 1] - largest));
        let vectors = state.as_chunks().0;
        total += simd.sum(weight * simd.floats(&vectors[size / LANES]));
        for (output, vector) in output.as_chunks_mut().0.iter_mut().zip(vectors) {
            *output = simd.float_lanes(simd.fma(weight, simd.floats(vector), simd.floats(output)));
        }
    }
    let inverse = total.recip();
    output.iter_mut().for_each(|value| *value *= inverse);
}

/// A few queries and one page.
struct Tile<'a, E> {
    queries: &'a Queries<'a>,
    first: usize,
    page: usize,
    sheet: Sheet<'a, E>,
    next: Sheet<'a, E>,
}

#[repr(align(64))]
struct Scores<const ROWS: usize>([[[f32; LANES]; PAGE_VECTORS]; ROWS]);

impl<E: Element> Tile<'_, E> {
    /// A vector of tokens' numbers, times the scales of their keys (side 0) or values (side 1).
    #[inline(always)]
    fn scaled<S: Simd>(&self, simd: S, side: usize, column: usize, vector: S::Floats) -> S::Floats {
        if E::SCALED { vector * simd.floats(&self.sheet.scales[side].as_chunks().0[column]) } else { vector }
    }

    /// Returns `ROWS`.
    #[inline(always)]
    fn attend<S: Simd, const ROWS: usize>(&self, simd: S, states: &mut [f32]) -> usize {
        let (size, len) = (self.queries.size, state_len(self.queries.size));
        let mut scores = Scores([[[0.0; LANES]; PAGE_VECTORS]; ROWS]);
        let left = Left { values: self.queries.values, stride: size }.skip(self.first);
        let keys =
            Right { elements: self.sheet.keys, next: self.next.keys, width: PAGE_VECTORS, steps: size };
        keys.multiply::<S, ROWS>(
            simd,
            left,
            #[inline(always)]
            |row, column, vector| {
                scores.0[row][column] = simd.float_lanes(self.scaled(simd, 0, column, vector))
            },
        );

        let mut decays = [simd.splat(0.0); ROWS];
        for (row, scores) in scores.0.iter_mut().enumerate() {
            scores.as_flattened_mut()[self.queries.visible(self.first + row, self.page)..]
                .fill(f32::NEG_INFINITY);
            let [totals, extra] = &mut states[row * len + size..].as_chunks_mut().0[..2] else {
                unreachable!()
            };
            let before = simd.splat(extra[LANES - 1]);
            let mut largest = before;
            for vector in &*scores {
                largest = simd.max(largest, simd.floats(vector));
            }
            extra[LANES - 1] = simd.largest(largest);
            let largest = simd.splat(extra[LANES - 1]);
            decays[row] = simd.exp2(before - largest);
            let mut total = simd.floats(totals) * decays[row];
            for (column, vector) in scores.iter_mut().enumerate() {
                let weights = simd.exp2(simd.floats(vector) - largest);
                (*vector, total) = (simd.float_lanes(self.scaled(simd, 1, column, weights)), total + weights);
            }
            *totals = simd.float_lanes(total);
        }

        // Tokens that no query sees are left out: they may hold anything, and zero times NaN is NaN.
        let steps = self.queries.visible(self.first + ROWS - 1, self.page);
        let left = Left { values: scores.0.as_flattened().as_flattened(), stride: PAGE_TOKENS };
        let values =
            Right { elements: self.sheet.values, next: self.next.values, width: size / LANES, steps };
        let states = states.as_chunks_mut().0;
        values.multiply::<S, ROWS>(
            simd,
            left,
            #[inline(always)]
            |row, column, vector| {
                let sum = &mut states[row * (len / LANES) + column];
                *sum = simd.float_lanes(simd.fma(simd.floats(sum), decays[row], vector));
            },
        );
        ROWS
    }
}

/// Keys or values as the right operand of a product: `steps` rows of `width` vectors.
struct Right<'a, E> {
    elements: &'a [[E; LANES]],
    /// The same in the next page.
    next: &'a [[E; LANES]],
    width: usize,
    steps: usize,
}

impl<E: Element> Right<'_, E> {
    /// Gives each vector of the product to `take`, with its row and column.
    #[inline(always)]
    fn multiply<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        left: Left,
        mut take: impl FnMut(usize, usize, S::Floats),
    ) {
        let mut column = 0;
        while column < self.width {
            column += match (self.width - column).min(S::SUMS / ROWS) {
                4.. => self.columns::<S, ROWS, 4>(simd, left, column, &mut take),
                2.. => self.columns::<S, ROWS, 2>(simd, left, column, &mut take),
                _ => self.columns::<S, ROWS, 1>(simd, left, column, &mut take),
            };
        }
    }

    /// Returns `WIDTH`.
    #[inline(always)]
    fn columns<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &self,
        simd: S,
        left: Left,
        first: usize,
        take: &mut impl FnMut(usize, usize, S::Floats),
    ) -> usize {
        assert!(first + WIDTH <= self.width && self.steps * self.width <= self.elements.len());
        let products = product::<S, ROWS, WIDTH>(
            simd,
            left,
            self.steps,
            #[inline(always)]
            |step| {
                let mut vectors = [simd.splat(0.0); WIDTH];
                for (column, vector) in vectors.iter_mut().enumerate() {
                    let index = step * self.width + first + column;
                    if column % (4 / size_of::<E>()) == 0 {
                        simd.prefetch(self.next.as_ptr().wrapping_add(index).cast());
                    }
                    // SAFETY: the assertion above covers every step and column.
                    *vector = E::widen(simd, unsafe { self.elements.get_unchecked(index) });
                }
                vectors
            },
        );
        for (row, vectors) in products.iter().enumerate() {
            for (column, &vector) in vectors.iter().enumerate() {
                take(row, first + column, vector);
            }
        }
        WIDTH
    }
}
