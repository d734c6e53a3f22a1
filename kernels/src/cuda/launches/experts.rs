//! The launches for a mixture of experts. The host never learns which experts a row chose.

use tandem_step::Phase;

use super::Launches;
use super::products::{formats, into, prefill_shares};
use crate::cuda::arguments::{Dispatch, Ending, Group, Product, Segment};
use crate::cuda::driver::Address;
use crate::cuda::tiling::{self, Input, Routing};
use crate::{ExpertSet, Matrix, Mixture};

impl Launches<'_> {
    pub(super) fn mixture(&mut self, mixture: &Mixture) {
        let routing = Routing { experts: mixture.count, used: mixture.used, choices: mixture.choices() };
        self.normed_product(
            self.all,
            mixture.residual,
            mixture.norm,
            mixture.router,
            into(self.workspace.experts.logits),
        );
        match self.all.phase {
            Phase::Decode => self.decode_experts(mixture, routing),
            Phase::Prefill => self.prefill_experts(mixture, routing),
        }
    }

    /// Every set's gate and up come first, as they read the residual that down changes.
    fn decode_experts(&mut self, mixture: &Mixture, routing: Routing) {
        let (scratch, normed) = (&self.workspace.experts, self.normed(mixture.residual, mixture.norm, 0));
        for (set, hidden) in mixture.sets.iter().zip(scratch.decode_hidden) {
            self.routed_product(
                routing,
                set,
                set.gate_up,
                Product { normed, gated: hidden, ..Product::default() },
            );
        }
        for (set, hidden) in mixture.sets.iter().zip(scratch.decode_hidden) {
            self.routed_product(
                routing,
                set,
                set.down,
                Product { input: hidden, ..into(self.workspace.buffers[mixture.residual.0]) },
            );
        }
    }

    fn routed_product(&mut self, routing: Routing, set: &ExpertSet, matrix: Matrix, product: Product) {
        let (matrix, logits) = (&self.weights.matrices[matrix.0], self.workspace.experts.logits);
        for sweep in &matrix.sweeps {
            let ((format, segment), gated) = (sweep.segments[0], sweep.ending.is_some());
            let (stacked, side_by_side) = if gated { (set.choices.len(), 1) } else { (1, set.choices.len()) };
            let ending = sweep.ending.unwrap_or(Ending::Accumulate);
            let input = Input { rows: 1, norms: gated, routed: Some((routing, matrix.tiles)) };
            let product = Product {
                rows: self.all.count,
                logits: logits.values,
                logits_pitch: logits.pitch as u32,
                first_choice: set.choices.start as u32,
                first_expert: set.experts.start as u32,
                expert_strips: segment.strips,
                ..product
            };
            let segments = [(format, Segment { strips: stacked as u32 * segment.strips, ..segment })];
            self.decode_product(matrix, &segments, side_by_side * matrix.tiles, ending, input, product);
        }
    }

    fn prefill_experts(&mut self, mixture: &Mixture, routing: Routing) {
        let (scratch, rows, weights, target) =
            (&self.workspace.experts, self.all.rows, self.weights, self.target);
        // Each product of a set, with its kernel and the most rows that this takes in a group.
        let products = |set: &ExpertSet| {
            [set.gate_up, set.down].map(|matrix| &weights.matrices[matrix.0]).into_iter().flat_map(|matrix| {
                let kernel =
                    |segments, ending| target.prefill_product(&formats(segments), matrix.tiles, ending);
                let kernels: Vec<_> = matrix
                    .sweeps
                    .iter()
                    .map(|sweep| {
                        (matrix, sweep, kernel(&sweep.segments, sweep.ending.unwrap_or(Ending::Store)))
                    })
                    .collect();
                kernels
            })
        };
        let group_rows = |index: usize| {
            mixture
                .sets
                .get(index)
                .into_iter()
                .flat_map(products)
                .map(|(.., (_, rows))| rows as u32)
                .min()
                .unwrap_or(1)
        };
        let dispatch = Dispatch {
            normed: self.normed(mixture.residual, mixture.norm, 0),
            logits: scratch.logits.values,
            logits_pitch: scratch.logits.pitch as u32,
            residual: self.workspace.buffers[mixture.residual.0].values,
            rows: rows as u32,
            first_set_experts: mixture.sets[0].experts.end as u32,
            group_rows: [0, 1].map(group_rows),
            ..scratch.dispatch
        };
        let [route, group, gather, combine] =
            tiling::dispatch(routing, weights.matrices[mixture.router.0].tiles);
        let route_blocks = rows.div_ceil(route.threads / 32);
        self.push(route, [route_blocks, 1, 1], dispatch);
        self.push(group, [1, 1, 1], dispatch);
        self.push(gather, [rows, 1, 1], dispatch);
        for (index, set) in mixture.sets.iter().enumerate() {
            let groups =
                dispatch.groups + (index * dispatch.most_groups as usize * size_of::<Group>()) as Address;
            for (matrix, sweep, (kernel, _)) in products(set) {
                let product = match sweep.ending {
                    Some(_) => Product {
                        input: dispatch.gathered,
                        gated: scratch.prefill_hidden,
                        ..Product::default()
                    },
                    None => Product {
                        input: scratch.prefill_hidden,
                        buffer: dispatch.results,
                        ..into(self.workspace.buffers[mixture.residual.0])
                    },
                };
                let product = Product {
                    rows: dispatch.group_counts + 4 * index as Address,
                    groups,
                    group_rows: dispatch.group_rows[index],
                    ..product
                };
                self.push_product(
                    kernel,
                    [target.processors, 1, 1],
                    matrix,
                    &sweep.segments,
                    &prefill_shares(&sweep.segments),
                    product,
                );
            }
        }
        self.push(combine, [rows, 1, 1], dispatch);
    }
}
