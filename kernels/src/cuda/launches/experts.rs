//! The launches for a mixture of experts. The host never learns which experts a row chose.

use tandem_step::Phase;

use super::Launches;
use super::products::{form, into};
use crate::cuda::arguments::{Dispatch, Ending, Group, Product, Segment};
use crate::cuda::driver::Address;
use crate::cuda::tiling::{self, Chosen, Form, Routing};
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
        let scratch = &self.workspace.experts;
        // The router has left its normed rows in place.
        let normed = self.normed_input(self.all, mixture.residual, mixture.norm, Product::default());
        for (set, hidden) in mixture.sets.iter().zip(scratch.decode_hidden) {
            self.routed_product(routing, set, set.gate_up, Product { gated: hidden, ..normed });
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
        let product = Product { logits: logits.values, logits_pitch: logits.pitch as u32, ..product };
        for sweep in &matrix.sweeps {
            let ((format, segment), choices) = (sweep.segments[0], set.choices.clone());
            let stacked = if sweep.ending.is_some() { choices.len() as u32 } else { 1 };
            let (first_expert, expert_strips) = (set.experts.start, segment.strips as usize);
            let form = Form {
                chosen: Some(Chosen { routing, choices, first_expert, expert_strips }),
                ..form(matrix, &sweep.segments, sweep.ending.unwrap_or(Ending::Accumulate))
            };
            let segments = [(format, Segment { strips: stacked * segment.strips, ..segment })];
            self.decode_product(self.all, matrix, &segments, &form, product);
        }
    }

    fn prefill_experts(&mut self, mixture: &Mixture, routing: Routing) {
        let (scratch, rows, weights, target) =
            (&self.workspace.experts, self.all.rows, self.weights, self.target);
        // Each product of a set, with its kernel and the most rows that this takes in a group.
        let products = |set: &ExpertSet| {
            [set.gate_up, set.down].map(|matrix| &weights.matrices[matrix.0]).into_iter().flat_map(
                move |matrix| {
                    matrix.sweeps.iter().map(move |sweep| {
                        let form = form(matrix, &sweep.segments, sweep.ending.unwrap_or(Ending::Store));
                        (matrix, sweep, target.prefill_product(&form))
                    })
                },
            )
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
                // Each block takes every n-th job, as only the device knows how many there are.
                let blocks = target.processors * if target.portable { 12 } else { 1 };
                let shares = self.job_shares(&sweep.segments);
                self.push_product(kernel, blocks, matrix, &sweep.segments, &shares, product);
            }
        }
        self.push(combine, [rows, 1, 1], dispatch);
    }
}
