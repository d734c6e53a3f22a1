//! The launches of the operations that read matrices.

use std::ops::Range;

use tandem_step::Phase;

use super::{Arguments, Count, Extent, Launches, ONE, arguments, bits, each, fixed};
use crate::wgpu::shaders::{Data, Kernel, has_integer_codes};
use crate::wgpu::weights::{Segment, TILE};
use crate::wgpu::workspace::{Operand, Word};
use crate::{Buffer, Matrix, Mixture, Norm, Vector};

/// Where a product's results go.
#[derive(Clone, Copy, Default)]
pub(super) struct Rows {
    pub start: usize,
    pub pitch: usize,
    pub bias: usize,
    pub adds: bool,
}

/// How a product finds each entry's expert. `device/route.wgsl` writes the routes and the lists.
#[derive(Clone, Copy)]
struct Routing {
    routes: usize,
    lists: usize,
    choices: usize,
    /// The number of the matrix's first.
    first_expert: usize,
    /// A row's choices all read its one input for gate and up, and then each its own.
    entries_per_input: usize,
}

const DENSE: Routing = Routing { routes: 0, lists: 0, choices: 1, first_expert: 0, entries_per_input: 1 };

impl Launches<'_> {
    fn reading(
        &self,
        segment: &Segment,
        name: &'static str,
        threads: usize,
        files: &[&'static str],
    ) -> Kernel {
        let switches = vec![("HELD", name == "decode_product" && self.tier().unrolled)];
        Kernel {
            data: Data::Weights,
            format: Some(segment.format),
            switches,
            ..self.kernel(name, threads, files)
        }
    }

    fn of_segment(&self, matrix: Matrix, Segment { units, outputs, .. }: &Segment) -> Arguments {
        let entry = self.workspace.address(Word::Matrix(matrix.0));
        arguments![units: *units, outputs: outputs.len(), first_output: outputs.start, entry]
    }

    fn product_kernel(&self, segment: &Segment, choices: usize) -> (Kernel, [Extent; 3]) {
        let (tier, outputs) = (self.tier(), |each: usize| fixed(segment.outputs.len().div_ceil(each)));
        let entries = Extent(self.count, choices, 1);
        if self.plain {
            return (self.reading(segment, "plain_product", 64, &["product"]), [entries, outputs(64), ONE]);
        }
        if self.phase == Phase::Decode {
            let dot =
                if tier.integers && has_integer_codes(segment.format) { "integer_dot" } else { "float_dot" };
            let threads = TILE * if segment.units > 8 { 16 } else { 4 };
            return (
                self.reading(segment, "decode_product", threads, &["product", dot]),
                [entries, outputs(TILE), ONE],
            );
        }
        let (tiles, threads, entries, height, depth) = match tier.matrix_side {
            0 => ("vector_tiles", 256, 64, 128, 1),
            side => ("matrix_tiles", 16 * side, 8 * side, 8 * side, 2),
        };
        let constants = vec![
            ("ENTRIES", entries),
            ("OUTPUTS", height),
            ("DEPTH", depth),
            ("SIDE", tier.matrix_side),
            ("INPUT_TURNS", entries * 8 * depth / threads),
        ];
        // An expert has at most one entry for each row.
        let grid = [Extent(self.count, 1, entries), outputs(height), fixed(segment.experts.len())];
        (Kernel { constants, ..self.reading(segment, "prefill_product", threads, &["product", tiles]) }, grid)
    }

    fn product(&mut self, input: Operand, matrix: Matrix, output: Rows, routing: Routing) {
        let Routing { routes, lists, choices, first_expert, entries_per_input } = routing;
        for segment in &self.weights.matrices[matrix.0].segments {
            let (kernel, grid) = self.product_kernel(segment, choices);
            let arguments = arguments![
                input: input.values, packed: input.packed, pitch: input.pitch,
                output: output.start, output_pitch: output.pitch, bias: output.bias, adds: output.adds.into(),
                routes, lists, list_pitch: self.rows(), counts: self.workspace.counts, entries_per_input,
                first_expert: first_expert + segment.experts.start, experts: segment.experts.len(),
            ];
            self.push(
                kernel,
                Some(&segment.data),
                grid,
                [arguments, self.of_segment(matrix, segment)].concat(),
            );
        }
    }

    fn normed(&mut self, input: Buffer, norm: Norm) -> Operand {
        let (input, width) = self.buffer(input);
        let normed = self.scratch.operand(self.rows(), 1, width);
        let arguments = arguments![
            input, weight: self.vector(norm.weight), epsilon: bits(norm.epsilon),
            drawn: (self.count == Count::Draws).into(), alarm: self.workspace.address(Word::Alarm(self.op)),
        ];
        let kernel = self.kernel("normalize", if width > 1024 { 256 } else { 64 }, &["operand"]);
        self.push(kernel, None, [each(self.count), ONE, ONE], [arguments, self.emitting(normed)].concat());
        normed
    }

    /// Each row has `choices` entries, of which `own` are taken. `ups` is where they start in an entry, or zero.
    pub(super) fn activate(
        &mut self,
        input: Rows,
        ups: usize,
        output: Operand,
        choices: usize,
        own: Range<usize>,
    ) {
        let kernel =
            Kernel { switches: vec![("GATED", ups > 0)], ..self.kernel("activate", 64, &["operand"]) };
        let arguments = arguments![
            input: input.start, input_pitch: input.pitch, ups, choices, first_choice: own.start, own_choices: own.len(),
        ];
        let grid = [Extent(self.count, choices, 1), fixed(output.pitch.div_ceil(16 * kernel.threads)), ONE];
        self.push(kernel, None, grid, [arguments, self.emitting(output)].concat());
    }

    /// Scratch with `each` entries for each row.
    pub(super) fn scratch_rows(&mut self, each: usize, pitch: usize) -> Rows {
        Rows { start: self.scratch.take(self.rows() * each * pitch), pitch, ..Rows::default() }
    }

    fn scratch_logits(&mut self, normed: Operand, matrix: Matrix) -> Rows {
        let logits = self.scratch_rows(1, self.weights.matrices[matrix.0].outputs());
        self.product(normed, matrix, logits, DENSE);
        self.part.logits = logits.start;
        logits
    }

    pub fn embed(&mut self, table: Matrix, scale: f32, output: Buffer) {
        let ((output, width), last_sampled) = (self.buffer(output), self.workspace.last_sampled);
        for segment in &self.weights.matrices[table.0].segments {
            let arguments = [
                arguments![output, width, scale: bits(scale), last_sampled],
                self.of_segment(table, segment),
            ]
            .concat();
            let kernel = self.reading(segment, "embed", 64, &[]);
            self.push(kernel, Some(&segment.data), [each(Count::Rows), ONE, ONE], arguments);
        }
    }

    pub fn project(
        &mut self,
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
        bias: Option<Vector>,
        output: Buffer,
    ) {
        let (normed, (start, pitch)) = (self.normed(input, norm), self.buffer(output));
        let bias = bias.map_or(0, |bias| self.vector(bias));
        self.product(normed, matrix, Rows { start, pitch, bias, adds: false }, DENSE);
    }

    pub fn gate(&mut self, input: Buffer, norm: Norm, matrix: Matrix, output: crate::Operand) {
        let (normed, output) = (self.normed(input, norm), self.workspace.operands[output.0]);
        let ups = output.width.next_multiple_of(TILE);
        let both = self.scratch_rows(1, 2 * ups);
        self.product(normed, matrix, both, DENSE);
        self.activate(both, ups, output, 1, 0..1);
    }

    pub fn accumulate(&mut self, input: crate::Operand, matrix: Matrix, residual: Buffer) {
        let (start, pitch) = self.buffer(residual);
        self.product(
            self.workspace.operands[input.0],
            matrix,
            Rows { start, pitch, bias: 0, adds: true },
            DENSE,
        );
    }

    /// The host draws from them.
    pub fn logits(&mut self, input: Buffer, norm: Norm, matrix: Matrix) {
        (self.phase, self.count) = (Phase::Decode, Count::Draws);
        let normed = self.normed(input, norm);
        let Rows { start: logits, pitch: vocab, .. } = self.scratch_logits(normed, matrix);
        let (shares, last_sampled) = (self.scratch.take(2 * 64 * self.rows()), self.workspace.last_sampled);
        for (last, workgroups) in [(false, 64), (true, 1)] {
            let kernel = Kernel { switches: vec![("LAST", last)], ..self.kernel("likeliest", 64, &[]) };
            let grid = [each(Count::Draws), fixed(workgroups), ONE];
            self.push(kernel, None, grid, arguments![logits, vocab, shares, last_sampled]);
        }
    }

    pub fn mixture(&mut self, mixture: &Mixture) {
        let &Mixture { residual, norm, router, count, used, ref sets } = mixture;
        let (normed, choices, rows) = (self.normed(residual, norm), mixture.choices(), self.rows());
        let (logits, counts) = (self.scratch_logits(normed, router), self.workspace.counts);
        let (routes, lists) = (self.scratch.take(2 * rows * choices), self.scratch.take((count + 1) * rows));
        let arguments = arguments![
            logits: logits.start, pitch: logits.pitch, count, used, choices, shared_logit: mixture.shared_logit(),
            routes, lists, list_pitch: rows, counts,
        ];
        let kernel = self.kernel("route", if count > 64 { 256 } else { 64 }, &[]);
        self.push(kernel, None, [each(Count::Rows), ONE, ONE], arguments);

        let widths: Vec<_> = sets.iter().map(|set| self.weights.matrices[set.gate_up.0].heights[0]).collect();
        let widest = widths.iter().copied().max().unwrap_or(0);
        let (both, results) =
            (self.scratch_rows(choices, 2 * widest), self.scratch_rows(choices, normed.width));
        let hidden = self.scratch.operand(rows, choices, widest);
        for (set, width) in sets.iter().zip(widths) {
            let routing = Routing { routes, lists, choices, first_expert: set.experts.start, ..DENSE };
            self.product(normed, set.gate_up, both, Routing { entries_per_input: choices, ..routing });
            self.activate(both, width, Operand { width, ..hidden }, choices, set.choices.clone());
            self.product(hidden, set.down, results, routing);
        }
        let (output, width) = self.buffer(residual);
        let arguments = arguments![input: results.start, output, width, choices, routes, counts, count];
        self.push(
            self.kernel("combine", 64, &[]),
            None,
            [each(Count::Rows), fixed(width.div_ceil(64)), ONE],
            arguments,
        );
        self.part.hidden = hidden;
    }
}
