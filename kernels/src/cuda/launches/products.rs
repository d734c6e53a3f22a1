//! The launches that multiply by a matrix.

use tandem_model::Format;
use tandem_step::Phase;

use super::{Launches, decode_size};
use crate::cuda::arguments::{Ending, Normalize, Normed, Product, Segment};
use crate::cuda::driver::Address;
use crate::cuda::packing::{STRIP_ROWS, tile_bytes};
use crate::cuda::tiling::{self, DECODE_SIZES, Form, Kernel, Seat};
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

/// For some of a sweep's segments.
pub(super) fn form(matrix: &DeviceMatrix, segments: &[(Format, Segment)], ending: Ending) -> Form {
    let rows = segments[0].1.strips as usize * STRIP_ROWS;
    let gated_width = match ending {
        Ending::Store | Ending::Accumulate => 0,
        Ending::Swiglu => rows / 2,
        Ending::Silu | Ending::Multiply => rows,
    };
    let formats = segments.iter().map(|segment| segment.0).collect();
    Form { formats, tiles: matrix.tiles, ending, gated_width, chosen: None }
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

    /// A product with its input. Only the fast kernel for one row norms that itself.
    pub(super) fn normed_input(
        &self,
        extent: Extent,
        input: Buffer,
        norm: Norm,
        product: Product,
    ) -> Product {
        if extent.phase == Phase::Decode && extent.rows == 1 && !self.target.portable {
            return Product { normed: self.normed(input, norm, extent.gather), ..product };
        }
        let operands = self.workspace.normed[input.0].expect("it is an operation's input");
        Product { input: operands.of(extent.phase), ..product }
    }

    pub(super) fn normed_product(
        &mut self,
        extent: Extent,
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
        product: Product,
    ) {
        let product = self.normed_input(extent, input, norm, product);
        if product.normed.values == 0 {
            let normed = self.normed(input, norm, extent.gather);
            let argument = Normalize { normed, output: product.input, rows: extent.count };
            let kernel = tiling::normalize(extent.phase, self.weights.matrices[matrix.0].tiles);
            self.push(kernel, [extent.rows, 1, 1], argument);
        }
        self.product(extent, matrix, Ending::Store, product);
    }

    /// A gated matrix has endings of its own.
    pub(super) fn product(&mut self, extent: Extent, matrix: Matrix, ending: Ending, product: Product) {
        let matrix = &self.weights.matrices[matrix.0];
        for sweep in &matrix.sweeps {
            let ending = sweep.ending.unwrap_or(ending);
            if extent.phase == Phase::Decode {
                self.decode_product(
                    extent,
                    matrix,
                    &sweep.segments,
                    &form(matrix, &sweep.segments, ending),
                    product,
                );
                continue;
            }
            // A few rows of floats would shrink the rings for all the others.
            for segments in sweep.segments.chunk_by(|a, b| (a.0 == Format::F16) == (b.0 == Format::F16)) {
                let (kernel, most_rows) = self.target.prefill_product(&form(matrix, segments, ending));
                let shares = self.job_shares(segments);
                let (group_rows, blocks) =
                    self.target.prefill_groups(shares.iter().sum(), extent.rows, most_rows);
                let product = Product { rows: extent.count, group_rows: group_rows as u32, ..product };
                self.push_product(kernel, blocks, matrix, segments, &shares, product);
            }
        }
    }

    /// Each segment's groups of strips.
    pub(super) fn job_shares(&self, segments: &[(Format, Segment)]) -> Vec<usize> {
        segments
            .iter()
            .map(|(_, segment)| (segment.strips as usize).div_ceil(self.target.job_strips()))
            .collect()
    }

    pub(super) fn decode_product(
        &mut self,
        extent: Extent,
        matrix: &DeviceMatrix,
        segments: &[(Format, Segment)],
        form: &Form,
        product: Product,
    ) {
        let (rows, product) =
            (DECODE_SIZES[decode_size(extent.rows)], Product { rows: extent.count, ..product });
        if self.target.portable {
            let (kernel, group_rows) = self.target.portable_product(form, Phase::Decode, rows);
            let (shares, product) =
                (self.job_shares(segments), Product { group_rows: group_rows as u32, ..product });
            let blocks = shares.iter().sum::<usize>() * rows.div_ceil(group_rows);
            return self.push_product(kernel, blocks, matrix, segments, &shares, product);
        }
        let (seat, processors) = (self.seat, self.target.processors);
        // The work of several rows with experts is known only on the device.
        let shares = match form.chosen {
            Some(_) if rows > 1 => vec![processors.max(rows)],
            _ => decode_shares(segments, processors),
        };
        let working = shares.iter().sum();
        if rows > 1
            && let Some(kernel) = self.target.gang_product(form, rows)
        {
            return self.push_product(kernel, working, matrix, segments, &shares, product);
        }
        let kernel = self.target.decode_product(form, rows, product.normed.values != 0, seat);
        let blocks = if seat == Seat::Wide { processors.max(working) } else { working };
        self.push_product(kernel, blocks, matrix, segments, &shares, product);
        if seat == Seat::Wide && self.target.dependent_launch {
            self.seat = Seat::Narrow;
        }
    }

    pub(super) fn push_product(
        &mut self,
        kernel: Kernel,
        blocks: usize,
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
        self.push(kernel, [blocks, 1, 1], product);
    }
}
