//! The launches that multiply by a matrix.

use tandem_model::Format;
use tandem_step::Phase;

use super::{Launches, decode_size};
use crate::cuda::arguments::{Ending, Normalize, Normed, Product, Segment};
use crate::cuda::driver::Address;
use crate::cuda::packing::tile_bytes;
use crate::cuda::tiling::{self, DECODE_SIZES, Input, Kernel, PREFILL_STRIPS, Seat};
use crate::cuda::weights::DeviceMatrix;
use crate::cuda::workspace::Rows;
use crate::{Buffer, Matrix, Norm};

/// Which of a batch's rows a product is for.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub phase: Phase,
    /// At least the real count.
    pub rows: usize,
    /// Where the device finds the real count.
    pub count: Address,
    pub gather: Address,
}

pub(super) fn into(buffer: Rows) -> Product {
    Product { buffer: buffer.values, buffer_pitch: buffer.pitch as u32, ..Product::default() }
}

pub(super) fn formats(segments: &[(Format, Segment)]) -> Vec<Format> {
    segments.iter().map(|segment| segment.0).collect()
}

/// Each segment's groups of strips.
pub(super) fn prefill_shares(segments: &[(Format, Segment)]) -> Vec<usize> {
    segments.iter().map(|(_, segment)| (segment.strips as usize).div_ceil(PREFILL_STRIPS)).collect()
}

/// Hands out up to `blocks` blocks, each to the segment whose blocks have the most to do.
fn decode_shares(segments: &[(Format, Segment)], blocks: usize) -> Vec<usize> {
    let mut shares = vec![1; segments.len()];
    for _ in shares.len()..blocks {
        let strips = |index: usize| segments[index].1.strips as usize;
        let work = |&index: &usize| strips(index).div_ceil(shares[index]) * tile_bytes(segments[index].0);
        let Some(busiest) = (0..shares.len()).filter(|&index| shares[index] < strips(index)).max_by_key(work)
        else {
            break;
        };
        shares[busiest] += 1;
    }
    // Blocks that would end early only take bandwidth from those that end last.
    let fewest = |((_, segment), shares): (&(Format, Segment), usize)| {
        let strips = segment.strips as usize;
        strips.div_ceil(strips.div_ceil(shares))
    };
    segments.iter().zip(shares).map(fewest).collect()
}

impl Launches<'_> {
    pub(super) fn normed(&self, input: Buffer, norm: Norm, gather: Address) -> Normed {
        let Rows { values, width, .. } = self.workspace.buffers[input.0];
        Normed {
            values,
            weight: self.weights.vectors[norm.weight.0],
            gather,
            alarm: self.alarm,
            epsilon: norm.epsilon,
            columns: width as u32,
        }
    }

    pub(super) fn normed_product(
        &mut self,
        extent: Extent,
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
        mut product: Product,
    ) {
        let normed = self.normed(input, norm, extent.gather);
        if extent.phase == Phase::Decode && extent.rows == 1 {
            product.normed = normed;
        } else {
            product.input =
                self.workspace.normed[input.0].expect("it is an operation's input").of(extent.phase);
            let argument = Normalize { normed, output: product.input, rows: extent.count };
            self.push(
                tiling::normalize(extent.phase, self.weights.matrices[matrix.0].tiles),
                [extent.rows, 1, 1],
                argument,
            );
        }
        self.product(extent, matrix, Ending::Store, product);
    }

    /// A gated matrix has endings of its own.
    pub(super) fn product(&mut self, extent: Extent, matrix: Matrix, ending: Ending, product: Product) {
        let (matrix, product) = (&self.weights.matrices[matrix.0], Product { rows: extent.count, ..product });
        for sweep in &matrix.sweeps {
            let ending = sweep.ending.unwrap_or(ending);
            if extent.phase == Phase::Decode {
                let input = Input {
                    rows: DECODE_SIZES[decode_size(extent.rows)],
                    norms: product.normed.values != 0,
                    routed: None,
                };
                self.decode_product(matrix, &sweep.segments, matrix.tiles, ending, input, product);
                continue;
            }
            // A few rows of floats would shrink the rings for all the others.
            for segments in sweep.segments.chunk_by(|a, b| (a.0 == Format::F16) == (b.0 == Format::F16)) {
                let (kernel, most_rows) =
                    self.target.prefill_product(&formats(segments), matrix.tiles, ending);
                let shares = prefill_shares(segments);
                let (group_rows, blocks) =
                    self.target.prefill_groups(shares.iter().sum(), extent.rows, most_rows);
                self.push_product(
                    kernel,
                    [blocks, 1, 1],
                    matrix,
                    segments,
                    &shares,
                    Product { group_rows: group_rows as u32, ..product },
                );
            }
        }
    }

    pub(super) fn decode_product(
        &mut self,
        matrix: &DeviceMatrix,
        segments: &[(Format, Segment)],
        tiles: usize,
        ending: Ending,
        input: Input,
        product: Product,
    ) {
        let (seat, processors) = (self.seat, self.target.processors);
        let kernel = self.target.decode_product(&formats(segments), tiles, ending, input, seat);
        let (shares, rows) =
            (decode_shares(segments, processors), if input.routed.is_some() { self.all.rows } else { 1 });
        let blocks = if seat == Seat::Wide { processors.max(segments.len()) } else { shares.iter().sum() };
        self.push_product(kernel, [blocks, rows, 1], matrix, segments, &shares, product);
        if seat == Seat::Wide && self.target.dependent_launch {
            self.seat = Seat::Narrow;
        }
    }

    pub(super) fn push_product(
        &mut self,
        kernel: Kernel,
        grid: [usize; 3],
        matrix: &DeviceMatrix,
        segments: &[(Format, Segment)],
        shares: &[usize],
        product: Product,
    ) {
        let (ledger, launch) = (self.ledger(matrix.entry), self.list.len() as u32 + 2);
        let mut product = Product { ledger, launch, batons: self.workspace.batons, ..product };
        for (index, (_, segment)) in segments.iter().enumerate() {
            let first_share = shares[..index].iter().sum::<usize>() as u32;
            product.segments[index] = Segment { first_share, shares: shares[index] as u32, ..*segment };
        }
        self.push(kernel, grid, product);
    }
}
