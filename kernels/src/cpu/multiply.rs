//! The matrix kernels: one panel of weights times one tile of rows, with the panel summed as it streams by.
//!
//! A lane is one output, so nothing is summed across lanes. The quantized kernel unpacks 32 columns of the
//! panel into registers, and runs all of the tile's terms for those columns past them, a few at a time. The
//! sums stay in the nearest cache. The float kernel runs the panel past a few rows at a time, whose sums stay
//! in registers. Prefill and decode share both. A lone row has a variant of the quantized kernel that gives the
//! same bits.

use std::sync::atomic::Ordering::Relaxed;

use tandem_model::Format;

use super::activations::{TILE_ROWS, Term, Tile};
use super::formats::opened::{Opened, Unpacked};
use super::formats::{Block, Float, GROUP, QUADS, Quantized, on_format};
use super::product::{Left, product};
use super::simd::{LANES, Line, Simd, enter, unrolled};

/// For each row of a tile, a panel's outputs.
pub type Sums = [[[f32; LANES]; 2]; TILE_ROWS];

/// How many lines ahead of the kernel the weights are fetched. Less leaves a core waiting on a server's RAM.
const AHEAD: usize = 192;

/// Fills the tile's rows of `sums`. Returns the checksum of `panel`.
pub fn multiply<S: Simd>(
    simd: S,
    format: Format,
    panel: &[Line],
    tile: &Tile,
    opened: &mut Opened,
    sums: &mut Sums,
) -> u32 {
    on_format!(format, F,
    float => enter!(simd, floats::<S, F>(simd, panel, tile, sums)),
    quantized => match tile.rows {
        1 => enter!(simd, quantized_row::<S, F>(simd, panel, tile, opened, &mut sums[0])),
        _ => enter!(simd, quantized::<S, F>(simd, panel, tile, opened, sums)),
    })
}

/// Adds lines to a checksum, and asks for as many further on.
#[inline(always)]
pub fn stream<S: Simd>(simd: S, lines: &[Line], checksum: &mut S::Words) {
    for line in lines {
        simd.prefetch(std::ptr::from_ref(line).wrapping_add(AHEAD));
        *checksum = *checksum + simd.words(line);
    }
}

/// Streams one of `shares` about equal shares of the lines.
#[inline(always)]
fn stream_share<S: Simd>(simd: S, lines: &[Line], index: usize, shares: usize, checksum: &mut S::Words) {
    let (share, rest) = (lines.len() / shares, lines.len() % shares);
    stream(simd, &lines[index * share..][..share], checksum);
    if index < rest {
        stream(simd, &lines[shares * share + index..][..1], checksum);
    }
}

#[inline(always)]
fn quantized<S: Simd, F: Quantized>(
    simd: S,
    panel: &[Line],
    tile: &Tile,
    opened: &mut Opened,
    sums: &mut Sums,
) -> u32 {
    let (lines, groups) = const { (F::LINES, F::FORMAT.block_values() / GROUP) };
    sums[..tile.rows].fill([[0.0; LANES]; 2]);
    let mut checksum = simd.splat_word(0);
    for (index, block) in panel.chunks_exact(lines).enumerate() {
        opened.read::<S, F>(simd, block, 0);
        opened.read::<S, F>(simd, block, 1);
        for group in 0..groups {
            stream_share(simd, block, group, groups, &mut checksum);
            let weights =
                [opened.unpack::<S, F>(simd, block, group, 0), opened.unpack::<S, F>(simd, block, group, 1)];
            let mut terms = tile.terms(index * groups + group);
            if S::SUMS >= 8 && F::SCALES == 1 {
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
fn add_terms<'a, S: Simd, F: Quantized, const COUNT: usize>(
    simd: S,
    weights: &[Unpacked<S>; 2],
    terms: &'a [Term],
    sums: &mut Sums,
) -> &'a [Term] {
    let (batches, rest) = terms.as_chunks();
    for terms in batches {
        for (term, products) in terms.iter().zip(&products::<S, F, COUNT, 2>(simd, weights, terms)) {
            let (sums, scale) = (&mut sums[term.row as usize % TILE_ROWS], simd.splat(term.scale));
            for (sum, &product) in sums.iter_mut().zip(products) {
                *sum = simd.float_lanes(simd.fma(product, scale, simd.floats(sum)));
            }
        }
    }
    rest
}

/// The arithmetic of [`quantized`] for a lone row. Its sums stay in registers.
#[inline(always)]
fn quantized_row<S: Simd, F: Quantized>(
    simd: S,
    panel: &[Line],
    tile: &Tile,
    opened: &mut Opened,
    output: &mut [[f32; LANES]; 2],
) -> u32 {
    let (lines, groups) = const { (F::LINES, F::FORMAT.block_values() / GROUP) };
    let (mut sums, mut checksum) = ([simd.splat(0.0); 2], simd.splat_word(0));
    let (terms, refined) = tile.lone_row();
    for (block, (terms, refined)) in
        panel.chunks_exact(lines).zip(terms.chunks_exact(groups).zip(refined.chunks_exact(groups)))
    {
        opened.read::<S, F>(simd, block, 0);
        opened.read::<S, F>(simd, block, 1);
        for (group, ([first, second], refined)) in terms.iter().zip(refined).enumerate() {
            stream_share(simd, block, group, groups, &mut checksum);
            add_term::<S, F>(simd, block, opened, group, first, &mut sums);
            if refined.load(Relaxed) > 0 {
                // Or the compiler would keep the codes for this, and run out of registers.
                let block = &std::hint::black_box(block)[..lines];
                add_term::<S, F>(simd, block, opened, group, second, &mut sums);
            }
        }
    }
    *output = [simd.float_lanes(sums[0]), simd.float_lanes(sums[1])];
    simd.sum_words(checksum)
}

/// Each code is used as soon as it is unpacked. With enough registers the halves take turns, to hide latency.
#[inline(always)]
fn add_term<S: Simd, F: Quantized>(
    simd: S,
    block: &[Line],
    opened: &Opened,
    group: usize,
    term: &Term,
    sums: &mut [S::Floats; 2],
) {
    let (terms, low) = (std::array::from_ref(term), opened.unpack::<S, F>(simd, block, group, 0));
    let [low, high] = if S::SUMS >= 8 {
        products::<S, F, 1, 2>(simd, &[low, opened.unpack::<S, F>(simd, block, group, 1)], terms)[0]
    } else {
        let low = products::<S, F, 1, 1>(simd, &[low], terms)[0][0];
        [low, products::<S, F, 1, 1>(simd, &[opened.unpack::<S, F>(simd, block, group, 1)], terms)[0][0]]
    };
    *sums = [simd.fma(low, simd.splat(term.scale), sums[0]), simd.fma(high, simd.splat(term.scale), sums[1])];
}

/// One group's weights times the bytes of each term, for one or both halves of the panel.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices name registers in several arrays")]
fn products<S: Simd, F: Quantized, const COUNT: usize, const HALVES: usize>(
    simd: S,
    weights: &[Unpacked<S>; HALVES],
    terms: &[Term; COUNT],
) -> [[S::Floats; HALVES]; COUNT] {
    let quads = QUADS / F::SCALES;
    let run_length = S::run_length(F::CODE_BITS).min(quads);
    let zero = F::ZERO.cast_signed() - S::centre(F::CODE_BITS).cast_signed();
    let mut products = [[simd.splat(0.0); HALVES]; COUNT];
    for part in 0..F::SCALES {
        let mut negated_sums = [simd.splat_word(0); COUNT];
        let mut dots = [[simd.splat_word(0); HALVES]; COUNT];
        for term in 0..COUNT {
            let [first, all] = terms[term].negated_sums;
            let sum = if F::SCALES == 1 { all } else { [first, all.wrapping_sub(first)][part] };
            negated_sums[term] = simd.splat_word(sum.cast_unsigned());
            dots[term] = [simd.splat_word(sum.wrapping_mul(zero).cast_unsigned()); HALVES];
        }
        let mut runs = dots;
        unrolled!(S, step in ..QUADS / F::SCALES => {
            let quad = part * quads + step;
            for term in 0..COUNT {
                let bytes = simd.splat_word(terms[term].quads[quad]);
                for half in 0..HALVES {
                    let (total, run) = (&mut dots[term][half], &mut runs[term][half]);
                    if step.is_multiple_of(run_length) {
                        *run = simd.open_run(*total);
                    }
                    *run = simd.dot(F::CODE_BITS, *run, weights[half].codes[quad], bytes);
                    if (step + 1).is_multiple_of(run_length) {
                        *total = simd.close_run(*total, *run);
                    }
                }
            }
        });
        for term in 0..COUNT {
            for half in 0..HALVES {
                let (dot, scale) =
                    (simd.convert(dots[term][half]), simd.floats(&weights[half].factors[part][0]));
                let product = &mut products[term][half];
                *product = if part == 0 { dot * scale } else { simd.fma(dot, scale, *product) };
                if F::MINIMUMS {
                    *product = simd.fma(
                        simd.convert(negated_sums[term]),
                        simd.floats(&weights[half].factors[part][1]),
                        *product,
                    );
                }
            }
        }
    }
    products
}

#[inline(always)]
fn floats<S: Simd, F: Float>(simd: S, panel: &[Line], tile: &Tile, sums: &mut Sums) -> u32 {
    let (mut row, mut checksum) = (0, 0);
    while row < tile.rows {
        let (left, sums) = (Left { values: tile.floats, stride: tile.stride }.skip(row), &mut sums[row..]);
        // The last pass's checksum is the one kept, since it was taken after every other read.
        let (rows, sum) = match (tile.rows - row, S::SUMS) {
            (8.., 16..) => (8, float_rows::<S, F, 8, 2>(simd, panel, left, sums)),
            (4.., 8..) => (4, float_rows::<S, F, 4, 2>(simd, panel, left, sums)),
            (5 | 9.., 6..8) => (5, float_rows::<S, F, 5, 1>(simd, panel, left, sums)),
            (4.., 6..8) => (4, float_rows::<S, F, 4, 1>(simd, panel, left, sums)),
            (2.., 6..8) => (2, float_rows::<S, F, 2, 1>(simd, panel, left, sums)),
            (2.., 4..) => (2, float_rows::<S, F, 2, 2>(simd, panel, left, sums)),
            _ => (1, float_rows::<S, F, 1, 2>(simd, panel, left, sums)),
        };
        (row, checksum) = (row + rows, sum);
    }
    checksum
}

/// Multiplies `ROWS` rows by the panel, `HALVES` halves of it at a time.
#[inline(always)]
fn float_rows<S: Simd, F: Float, const ROWS: usize, const HALVES: usize>(
    simd: S,
    panel: &[Line],
    left: Left,
    sums: &mut [[[f32; LANES]; 2]],
) -> u32 {
    let (columns, mut checksum) = (const { F::FORMAT.block_values() }, simd.splat_word(0));
    for first in (0..2).step_by(HALVES) {
        checksum = simd.splat_word(0);
        let products = product::<S, ROWS, HALVES>(
            simd,
            left,
            panel.len() / F::LINES * columns,
            #[inline(always)]
            |column| {
                let (block, mut values) =
                    (&panel[column / columns * F::LINES..][..F::LINES], [simd.splat(0.0); HALVES]);
                stream_share(simd, block, column % columns, columns, &mut checksum);
                for (half, value) in values.iter_mut().enumerate() {
                    *value = F::value(Block::new::<F>(simd, block, first + half), column % columns);
                }
                values
            },
        );
        for (sums, products) in sums[..ROWS].iter_mut().zip(&products) {
            for (sum, &product) in sums[first..].iter_mut().zip(products) {
                *sum = simd.float_lanes(product);
            }
        }
    }
    simd.sum_words(checksum)
}
