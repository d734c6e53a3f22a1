//! Audits of attention and Gated DeltaNet. Their errors mix across a head, so each value's tolerance is a share of
//! the head's largest.

use rayon::prelude::*;
use tandem_model::Delta;
use tandem_step::{KvType, Phase};

use super::judge::{Finding, HALF_ROUNDING, HALF_SMALLEST, Judge, Judgement, Wanted};
use crate::reference::plain::{Attention, Recurrence, Update, dot, peak};
use crate::{Attend, Recur};

const SIZE: usize = Delta::HEAD_DIM;
/// The rows of DeltaNet that are worth handing to another thread.
const TASK_ROWS: usize = 256;

/// The length of the terms of a dot product, which is what rounding each of them adds up to.
fn terms_length(a: &[f32], b: &[f32]) -> f32 {
    let terms: Vec<f32> = a.iter().zip(b).map(|(a, b)| a * b).collect();
    dot(&terms, &terms).sqrt()
}

impl Judge<'_> {
    pub fn attend(
        &self,
        attend: &Attend,
        qkv: &[f32],
        entry: &[f32],
        plain: &[f32],
        output: &[f32],
    ) -> Judgement {
        let norms = match attend.norms {
            Some([query, key]) => Some([self.kept.vector(query.weight)?, self.kept.vector(key.weight)?]),
            None => None,
        };
        let attention = Attention { attend, rope: &self.program.rope, norms };
        let (head, position, size) = (self.case.tap.head, self.case.position(), attend.heads.size);
        let wanted = attention.entry(qkv, head / attend.heads.group(), position);
        let step = match attend.kv {
            KvType::F16 => HALF_ROUNDING,
            KvType::Q8 => 1.0 / 127.0,
        };
        let stored = wanted.chunks(size).flat_map(|part| Wanted::within(step, part).map(Wanted::halved));
        let stored = Finding::between(entry, stored);

        // An error in a score is the same share of its weight. The row's own key stands for the others.
        let score = attend.scale * terms_length(&attention.turned(qkv, head, position), &wanted[..size]);
        let mut gates = vec![1.0; size];
        attention.gate(qkv, head, &mut gates);
        let results = Wanted::within(HALF_ROUNDING * (16.0 + 4.0 * score), plain).zip(gates);
        Ok(stored.and(Finding::between(output, results.map(|(result, gate)| result.times(gate).halved()))))
    }

    pub fn recur(
        &self,
        recur: &Recur,
        inputs: &[f32],
        [before, after]: &[Vec<f32>; 2],
        output: &[f32],
    ) -> Judgement {
        let [convolution, rate, bias, norm] = [recur.convolution, recur.rate, recur.bias, recur.norm.weight]
            .map(|vector| self.kept.vector(vector));
        let recurrence =
            Recurrence { recur, convolution: convolution?, rate: rate?, bias: bias?, norm: norm? };
        let mut state =
            if self.case.sequence.start == 0 { vec![0.0; Recurrence::STATE] } else { before.clone() };
        let (history, matrix) = state.split_at_mut(Recurrence::HISTORY);
        let rows: Vec<&[f32]> =
            history.chunks(Recurrence::CHANNELS).chain(inputs.chunks(Recurrence::INPUTS)).collect();
        let windows = rows.par_windows(Delta::TAPS).with_min_len(TASK_ROWS);
        let window =
            |rows: &[&'_ [f32]]| recurrence.update(self.case.tap.head, std::array::from_fn(|age| rows[age]));
        let updates: Vec<Update> = windows.map(window).collect();
        let sure = updates.len() - self.case.sequence.guesses as usize;

        // The elements of the value do not meet until the norm. Each gives its result and its squared length by row.
        let runs = matrix.par_chunks_mut(SIZE).with_min_len(SIZE * TASK_ROWS / updates.len()).enumerate();
        let results: Vec<Vec<[f32; 2]>> = runs
            .map(|(element, kept)| {
                let mut run = kept.to_vec();
                let advance = |(row, update): (usize, &Update)| {
                    let result = update.apply(element, &mut run);
                    if row + 1 == sure {
                        kept.copy_from_slice(&run);
                    }
                    [result, dot(&run, &run)]
                };
                updates.iter().enumerate().map(advance).collect()
            })
            .collect();

        // A prompt may go through tensor cores in chunks, which rounds each value several times.
        let share = HALF_ROUNDING * if self.case.phase == Phase::Prefill { 32.0 } else { 8.0 };
        let floor =
            |wanted: Wanted| Wanted { tolerance: wanted.tolerance.max(share * HALF_SMALLEST), ..wanted };
        let history = rows[sure..][..Delta::TAPS - 1].iter().flat_map(|row| &row[..Recurrence::CHANNELS]);
        let history =
            Finding::between(after, history.map(|&value| Wanted { value, tolerance: 0.0 }.halved()));
        let matrix =
            Finding::between(&after[Recurrence::HISTORY..], Wanted::within(share, matrix).map(floor));
        let outputs = output.par_chunks(SIZE).with_min_len(TASK_ROWS).enumerate().map(|(row, found)| {
            let (results, squares): (Vec<f32>, Vec<f32>) = results.iter().map(|run| run[row].into()).unzip();
            // A query that is nearly square to the state gives a small result from large terms.
            let terms = peak(&squares).sqrt() / SIZE as f32;
            let tolerance = share * peak(&results).max(terms).max(HALF_SMALLEST);
            let wanted = results.iter().zip(recurrence.factors(rows[row + Delta::TAPS - 1], &results));
            Finding::between(
                found,
                wanted.map(|(&value, factor)| Wanted { value, tolerance }.times(factor).halved()),
            )
        });
        let outputs: Vec<Finding> = outputs.collect();
        Ok(history.and(matrix).and(Finding::of_any(outputs)))
    }
}
