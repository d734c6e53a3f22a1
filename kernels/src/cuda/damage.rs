//! Breaks the backend on purpose, for tests.

use tandem_model::Delta;

use super::Cuda;
use super::driver::Address;
use super::tiling::{STATE_BYTES, cache_tile_bytes};
use crate::{Damage, Op, Target};

const MATRIX_BYTES: usize = 4 * Delta::HEAD_DIM * Delta::HEAD_DIM;
const HISTORY_BYTES: usize = 4 * 3 * (Delta::TAPS - 1) * Delta::HEAD_DIM;

impl Cuda {
    pub(super) fn inflict(&mut self, damage: Damage) {
        self.gpu.bind().and_then(|()| self.gpu.synchronize()).unwrap();
        match damage {
            Damage::Flip { target, bit } => {
                let runs = self.runs(target);
                let mut byte = bit / 8 % runs.iter().map(|run| run.1 as u64).sum::<u64>();
                let run =
                    runs.iter().find(|run| byte.checked_sub(run.1 as u64).map(|rest| byte = rest).is_none());
                let (address, mut bits) = (run.unwrap().0 + byte, [0u8]);
                self.gpu.read(address, &mut bits).unwrap();
                self.gpu.write(address, &[bits[0] ^ 1 << (bit % 8)]).unwrap();
            }
            Damage::Replace { op, phase, with } => {
                let prepared = self.prepared.as_mut().unwrap();
                prepared.substitutes.replaced.insert((op, phase), with);
                prepared.renew(&mut self.gpu, &self.weights).unwrap();
            }
        }
    }

    /// Where each part of a target starts, and its bytes.
    fn runs(&self, target: Target) -> Vec<(Address, usize)> {
        let (prepared, weights) = (self.prepared.as_ref().unwrap(), &self.weights);
        let mut ops = prepared.program.ops.iter().zip(&prepared.workspace.kept);
        let strided = |start: Address, first: usize, stride: usize, count: usize, bytes: usize| {
            (0..count).map(|index| (start + (first + index * stride) as Address, bytes)).collect()
        };
        match target {
            Target::Matrix(matrix) => {
                (weights.matrices[matrix.0].sweeps.iter().flat_map(|sweep| &sweep.segments))
                    .map(|(_, segment)| (segment.tiles, (segment.sums - segment.tiles) as usize))
                    .collect()
            }
            Target::Vector(vector) => {
                let entry = weights
                    .ledger
                    .iter()
                    .find(|entry| entry.0.vector == weights.vectors[vector.0])
                    .unwrap()
                    .0;
                vec![(entry.vector, 16 * entry.chunks as usize)]
            }
            Target::Keys { cache, page } | Target::Values { cache, page } => {
                let Some((Op::Attend(attend), kept)) =
                    ops.by_ref().filter(|op| matches!(op.0, Op::Attend(_))).nth(cache)
                else {
                    panic!("there is no such cache")
                };
                let (heads, tile) = (attend.heads.kv, cache_tile_bytes(attend.heads, attend.kv));
                let first = 2 * page as usize * heads + usize::from(matches!(target, Target::Values { .. }));
                strided(kept.values, first * tile, 2 * tile, heads, tile)
            }
            Target::State { state, slot } | Target::History { state, slot } => {
                let Some((Op::Recur(recur), kept)) =
                    ops.by_ref().filter(|op| matches!(op.0, Op::Recur(_))).nth(state)
                else {
                    panic!("there is no such state")
                };
                let (skipped, bytes) = if matches!(target, Target::State { .. }) {
                    (0, MATRIX_BYTES)
                } else {
                    (MATRIX_BYTES, HISTORY_BYTES)
                };
                let first = slot as usize * prepared.workspace.slot_states * STATE_BYTES + skipped;
                strided(kept.values, first, STATE_BYTES, recur.heads.value_heads, bytes)
            }
        }
    }
}
