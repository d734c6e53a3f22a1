//! What an audit asks a backend to record of one operation, as it runs on a live batch.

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
