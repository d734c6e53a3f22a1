//! What an audit asks a backend to record of one operation, as it runs on a live batch.

use tandem_model::Delta;

use crate::Op;

/// Recording changes no bit of the batch's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tap {
    /// An index into the program's operations. It is not an [`crate::Op::Sum`].
    pub op: usize,
    /// A row of the batch. For [`crate::Op::Sample`], one that draws.
    pub row: usize,
    /// A query head of attention, or a value head of DeltaNet.
    pub head: usize,
}

/// Values as the device holds them, in the order in which the program states them.
#[derive(Clone, Debug, PartialEq)]
pub enum Recording {
    Embed {
        output: Vec<f32>,
    },
    /// For `Project`, `Gate` and `Sample`, whose output is this rank's logits. The input is not yet normed.
    Product {
        input: Vec<f32>,
        output: Vec<f32>,
    },
    Accumulate {
        input: Vec<f32>,
        /// The residual, before and after.
        residual: [Vec<f32>; 2],
    },
    Mixture {
        residual: [Vec<f32>; 2],
        /// The router's.
        logits: Vec<f32>,
        /// For each of the row's choices in order, `silu(gate) * up`.
        hidden: Vec<Vec<f32>>,
    },
    Attend {
        /// The row's whole input.
        qkv: Vec<f32>,
        /// The key and then the value that the cache now holds for the row, in the head's key-value head.
        entry: Vec<f32>,
        /// The head's result before its gate, computed again from `qkv` and the cache by plain code that shares
        /// nothing with the kernel. The backend does this because a long cache is too large to move.
        plain: Vec<f32>,
        /// The head's.
        output: Vec<f32>,
    },
    /// The head's part in all the rows that the row's sequence has in the batch.
    Recur {
        /// For each row the head's query, key, value and gate, and then its alpha and beta.
        inputs: Vec<f32>,
        /// Before and after: the convolution's last three inputs, oldest first and each a query, key and value,
        /// and then the matrix, in one run of 128 for each element of the value. A sequence at position 0 has
        /// anything before. What is after is the state that is kept, which leaves out guesses.
        state: [Vec<f32>; 2],
        /// The head's, for each row.
        output: Vec<f32>,
    },
}

/// From the runs of values that a device has copied out for a tap. They are in the order of the recording's fields, but:
/// `entry` and `plain` are one run; and DeltaNet's are its two states, each with the
/// matrix before the history, its output, and then each of its six inputs for all rows.
pub(crate) fn assemble<'a>(op: &Op, mut pieces: impl Iterator<Item = &'a [f32]>) -> Recording {
    let mut next = || pieces.next().unwrap_or_default().to_vec();
    match op {
        Op::Embed { .. } | Op::Sum { .. } => Recording::Embed { output: next() },
        Op::Project { .. } | Op::Gate { .. } | Op::Sample { .. } => {
            Recording::Product { input: next(), output: next() }
        }
        Op::Accumulate { .. } => Recording::Accumulate { input: next(), residual: [next(), next()] },
        Op::Mixture(_) => Recording::Mixture {
            residual: [next(), next()],
            logits: next(),
            hidden: pieces.map(<[f32]>::to_vec).collect(),
        },
        Op::Attend(attend) => {
            let (qkv, mut entry) = (next(), next());
            Recording::Attend { qkv, plain: entry.split_off(2 * attend.heads.size), entry, output: next() }
        }
        Op::Recur(_) => {
            let (mut state, output) = ([next(), next()], next());
            state.iter_mut().for_each(|state| state.rotate_left(Delta::HEAD_DIM * Delta::HEAD_DIM));
            let (parts, rows): (Vec<_>, _) = (pieces.collect(), output.len() / Delta::HEAD_DIM);
            let mut inputs = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
            for row in 0..rows {
                parts.iter().for_each(|part| {
                    inputs.extend_from_slice(&part[row * part.len() / rows..][..part.len() / rows])
                });
            }
            Recording::Recur { inputs, state, output }
        }
    }
}
