//! The matrix kernels: one panel of weights times one tile of rows, with the panel summed as it streams by.
//!
//! A lane is one output, so nothing is summed across lanes. The quantized kernel unpacks 32 columns of the
//! panel into registers, and runs all of the tile's terms for those columns past them, a few at a time. The
//! sums stay in the nearest cache. The float kernel runs the panel past a few rows at a time, whose sums stay
//! in registers. Prefill and decode share both, and differ in their terms.

use tandem_model::Format;

use super::activations::{TILE_ROWS, Term, Tile};
use super::formats::{Block, Float, GROUP, QUADS, Quantized, on_format};
use super::panels::block_lines;
use super::product::{Left, product};
use super::simd::{LANES, Line, Simd, enter};

/// For each row of a tile, a panel's outputs.
pub type Sums = [[[f32; LANES]; 2]; TILE_ROWS];

/// How many lines ahead of the kernel the weights are fetched.
const AHEAD: usize = 48;

/// Fills the tile's rows of `sums`. Returns the checksum of `panel`.
pub fn multiply<S: Simd>(simd: S, format: Format, panel: &[Line], tile: &Tile, sums: &mut Sums) -> u32 {
    on_format!(format, F,
        float => enter!(simd, floats::<S, F>(simd, panel, tile, sums)),
        quantized => enter!(simd, quantized::<S, F>(simd, panel, tile, sums)))
}

/// Adds lines to a checksum, and asks for as many further on.
#[inline(always)]
pub fn stream<S: Simd>(simd: S, lines: &[Line], checksum: &mut S::Words) {
    for line in lines {
        simd.prefetch(std::ptr::from_ref(line).wrapping_add(AHEAD));
        *checksum = *checksum + simd.words(line);
    }
}

/// One group of 16 rows, unpacked.
#[derive(Clone, Copy)]
struct Unpacked<S: Simd> {
    codes: [S::Words; QUADS],
    scales: [S::Floats; 2],
    minimums: [S::Floats; 2],
}

#[inline(always)]
fn unpack<S: Simd, F: Quantized>(simd: S, lines: &[Line], half: usize, group: usize) -> Unpacked<S> {
    let (block, zeros) = (Block::new::<F>(simd, lines, half), [simd.splat(0.0); 2]);
    let mut unpacked = Unpacked { codes: [simd.splat_word(0); QUADS], scales: zeros, minimums: zeros };
    for quad in 0..QUADS {
        unpacked.codes[quad] = F::codes(block, group, quad);
    }
    for part in 0..F::SCALES {
        unpacked.scales[part] = F::scale(block, group, part);
        unpacked.minimums[part] = F::minimum(block, group, part);
    }
    unpacked
}

#[inline(always)]
fn quantized<S: Simd, F: Quantized>(simd: S, panel: &[Line], tile: &Tile, sums: &mut Sums) -> u32 {
    let (lines, groups) = const { (block_lines(F::FORMAT), F::FORMAT.block_values() / GROUP) };
    sums[..tile.rows].fill([[0.0; LANES]; 2]);
    let mut checksum = simd.splat_word(0);
    for (index, block) in panel.chunks_exact(lines).enumerate() {
        let (odd, even) = block.split_at(lines % groups);
        stream(simd, odd, &mut checksum);
        for group in 0..groups {
            stream(simd, &even[group * (lines / groups)..][..lines / groups], &mut checksum);
            let weights = [unpack::<S, F>(simd, block, 0, group), unpack::<S, F>(simd, block, 1, group)];
            let mut terms = tile.terms(index * groups + group);
            if S::SUMS >= 8 {
                terms = add_terms::<S, F, 4>(simd, &weights, terms, sums);
            }
            if S::SUMS >= 4 {
                terms = add_terms::<S, F, 2>(simd, &weights, terms, sums);
            }
            add_terms::<S, F, 1>(simd, &weights, terms, sums);
        }
    }
    simd.sum_words(checksum)
}

/// Adds the products of one group with `COUNT` terms at a time. Returns the terms that are left over.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices name registers in several arrays")]
fn add_terms<'a, S: Simd, F: Quantized, const COUNT: usize>(
    simd: S,
    weights: &[Unpacked<S>; 2],
    terms: &'a [Term],
    sums: &mut Sums,
) -> &'a [Term] {
    let quads = QUADS / F::SCALES;
    let run_length = S::run_length(F::CODE_BITS).min(quads);
    let zero = F::ZERO.cast_signed() - S::centre(F::CODE_BITS).cast_signed();
    let (batches, rest) = terms.as_chunks::<COUNT>();
    for terms in batches {
        let mut products = [[simd.splat(0.0); 2]; COUNT];
        for part in 0..F::SCALES {
            let mut negated_sums = [simd.splat_word(0); COUNT];
            let mut dots = [[simd.splat_word(0); 2]; COUNT];
            for term in 0..COUNT {
                let [first, all] = terms[term].negated_sums;
                let sum = if F::SCALES == 1 { all } else { [first, all.wrapping_sub(first)][part] };
                negated_sums[term] = simd.splat_word(sum.cast_unsigned());
                dots[term] = [simd.splat_word(sum.wrapping_mul(zero).cast_unsigned()); 2];
            }
            for run in 0..quads / run_length {
                let mut runs = dots;
                for run in runs.as_flattened_mut() {
                    *run = simd.open_run(*run);
                }
                for step in 0..run_length {
                    let quad = part * quads + run * run_length + step;
                    for term in 0..COUNT {
                        let bytes = simd.splat_word(terms[term].quads[quad]);
                        for half in 0..2 {
                            runs[term][half] =
                                simd.dot(F::CODE_BITS, runs[term][half], weights[half].codes[quad], bytes);
                        }
                    }
                }
                for (dot, run) in dots.as_flattened_mut().iter_mut().zip(runs.as_flattened()) {
                    *dot = simd.close_run(*dot, *run);
                }
            }
            for term in 0..COUNT {
                for half in 0..2 {
                    let (dot, scale) = (simd.convert(dots[term][half]), weights[half].scales[part]);
                    let product = &mut products[term][half];
                    *product = if part == 0 { dot * scale } else { simd.fma(dot, scale, *product) };
                    if F::MINIMUMS {
                        *product = simd.fma(
                            simd.convert(negated_sums[term]),
                            weights[half].minimums[part],
                            *product,
                        );
                    }
                }
            }
        }
        for (term, products) in terms.iter().zip(products) {
            for (sum, product) in sums[term.row as usize % TILE_ROWS].iter_mut().zip(products) {
                *sum = simd.float_lanes(simd.fma(product, simd.splat(term.scale), simd.floats(sum)));
            }
        }
    }
    rest
}

#[inline(always)]
fn floats<S: Simd, F: Float>(simd: S, panel: &[Line], tile: &Tile, sums: &mut Sums) -> u32 {
    let (mut row, mut checksum) = (0, 0);
    while row < tile.rows {
        let (left, sums) = (Left { values: tile.floats, stride: tile.stride }.skip(row), &mut sums[row..]);
        // The last pass's checksum is the one kept, since it was taken after every other read.
        let (rows, sum) = match (tile.rows - row).min(S::SUMS / 2) {
            8.. => (8, float_rows::<S, F, 8>(simd, panel, left, sums)),
            4.. => (4, float_rows::<S, F, 4>(simd, panel, left, sums)),
            2.. => (2, float_rows::<S, F, 2>(simd, panel, left, sums)),
            _ => (1, float_rows::<S, F, 1>(simd, panel, left, sums)),
        };
        (row, checksum) = (row + rows, sum);
    }
    checksum
}

#[inline(always)]
fn float_rows<S: Simd, F: Float, const ROWS: usize>(
    simd: S,
    panel: &[Line],
    left: Left,
    sums: &mut [[[f32; LANES]; 2]],
) -> u32 {
    let (lines, mut checksum) = (const { block_lines(F::FORMAT) }, simd.splat_word(0));
    let products = product::<S, ROWS, 2>(
        simd,
        left,
        panel.len() / lines,
        #[inline(always)]
        |column| {
            let block = &panel[column * lines..][..lines];
            stream(simd, block, &mut checksum);
            [F::value(Block::new::<F>(simd, block, 0)), F::value(Block::new::<F>(simd, block, 1))]
        },
    );
    for (sums, [low, high]) in sums[..ROWS].iter_mut().zip(products) {
        *sums = [simd.float_lanes(low), simd.float_lanes(high)];
    }
    simd.sum_words(checksum)
}
