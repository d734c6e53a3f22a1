//! [`Mixture`] as matrix operations: the router, and then each set's gates and downs with rows grouped by expert.

use super::Weights;
use super::activations::Input;
use super::linear::Finish;
use super::memory::{Arena, Region};
use super::pass::Pass;
use super::routing::Routing;
use super::scratch::Scratch;
use super::simd::on_tier;
use super::taps::Trace;
use crate::{Matrix, Mixture, Op, Program, Result, Tap};

/// The weights in one matrix of an expert, below which its result hangs on so few values that rounding noise
/// does not average out. The inputs of a smaller expert are refined throughout.
const SMALL_EXPERT: usize = 1024 * 512;

/// What the mixtures of a program share.
pub struct Experts {
    routing: Routing,
    logits: Region<f32>,
    /// By place in one set.
    gated: Region<f32>,
    /// By set, then place.
    results: Region<f32>,
}

impl Experts {
    pub fn new(arena: &mut Arena, program: &Program, weights: &Weights, rows: usize) -> Result<Self> {
        let most = |size: &dyn Fn(&Mixture) -> usize| {
            let sizes =
                program.ops.iter().map(|op| if let Op::Mixture(mixture) = op { size(mixture) } else { 0 });
            sizes.max().unwrap_or(0)
        };
        let outputs = |matrix: Matrix| weights.matrices[matrix.0].outputs;
        let gated = |mixture: &Mixture| {
            mixture.sets.iter().map(|set| set.choices.len() * outputs(set.gate_up)).max().unwrap_or(0)
        };
        let results = |mixture: &Mixture| mixture.choices() * program.buffers[mixture.residual.0];
        Ok(Self {
            routing: Routing::new(arena, rows, most(&Mixture::choices), most(&|mixture| mixture.count + 1))?,
            logits: arena.touched(&[rows, most(&|mixture| outputs(mixture.router))])?,
            gated: arena.touched(&[rows, most(&gated)])?,
            results: arena.touched(&[rows, most(&results)])?,
        })
    }
}

impl Pass<'_> {
    /// Returns a trace for each tap.
    pub fn mix(&mut self, mixture: &Mixture, taps: &[Tap]) -> Vec<Trace> {
        let (matrices, rows, store) = (&self.weights.matrices, self.rows.len(), Finish::Store { bias: None });
        let (router, residual) = (&matrices[mixture.router.0], mixture.residual.0);
        self.stage(|scratch| &scratch.buffers[residual], Some(mixture.norm), mixture.router, false);
        self.multiply(mixture.router, store, |scratch| &mut scratch.experts.logits, 0);
        let Experts { routing, logits, .. } = &mut self.scratch.experts;
        routing.choose(self.pool, mixture, &logits[..rows * router.outputs], router.outputs);
        let logits = |tap: &Tap| logits[tap.row * router.outputs..][..router.outputs].to_vec();
        let mut traces: Vec<_> =
            taps.iter().map(|tap| Trace { logits: logits(tap), hidden: Vec::new() }).collect();
        for set in &mixture.sets {
            let (places, ends) = self.scratch.experts.routing.sort(mixture, set, rows);
            let (gate_up, down) = (&matrices[set.gate_up.0], &matrices[set.down.0]);
            let exact = down.outputs * down.columns < SMALL_EXPERT;
            let residual = &self.scratch.buffers[residual];
            let input = Input {
                rows,
                columns: gate_up.columns,
                row: &|row| &residual[row * gate_up.columns..][..gate_up.columns],
                places: Some(places),
                norm: Some(self.verdict.scaling(mixture.norm)),
                formats: &gate_up.formats,
                exact,
            };
            self.linear.activations.cut(ends);
            self.linear.stage(self.tier, self.pool, &input);
            self.multiply(set.gate_up, Finish::Gate, |scratch| &mut scratch.experts.gated, 0);
            let Experts { routing, gated, .. } = &self.scratch.experts;
            let input = Input {
                rows: rows * set.choices.len(),
                columns: down.columns,
                row: &|place| &gated[place * down.columns..][..down.columns],
                places: None,
                norm: None,
                formats: &down.formats,
                exact,
            };
            for (trace, tap) in traces.iter_mut().zip(taps) {
                let places = routing.places(set, rows, tap.row).iter();
                trace.hidden.extend(places.map(|&place| (input.row)(place as usize).to_vec()));
            }
            self.linear.stage(self.tier, self.pool, &input);
            self.multiply(set.down, store, |scratch| &mut scratch.experts.results, rows * set.choices.start);
        }
        let Scratch { experts: Experts { routing, results, .. }, buffers, .. } = self.scratch;
        let (shape, residual) = ([rows, router.columns], &mut buffers[residual]);
        on_tier!(self.tier, |simd| routing.combine(simd, self.pool, mixture, results, shape, residual));
        traces
    }
}
