//! A stage's forward pass, as data: a list of fused operations over numbered weights and buffers.

use std::ops::Range;

use tandem_model::{Delta, Rope, Tensor};
use tandem_step::KvType;

/// A loaded matrix. Backends number them from zero, in the order of loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix(pub(crate) usize);

/// A loaded vector, numbered likewise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector(pub(crate) usize);

/// One row of `f32` for each row of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer(pub(crate) usize);

/// Rows that only [`Op::Accumulate`] reads, so a backend keeps them as its matrix kernels like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand(pub(crate) usize);

/// The tensors that make up one matrix. They have equal columns, and any formats.
#[derive(Clone, Copy, Debug)]
pub enum Parts<'a> {
    /// Up to four, one below the other. All but the last have a multiple of [`Parts::ALIGNMENT`] rows.
    Stacked(&'a [Tensor]),
    /// The gate and up projections of SwiGLU, of equal shape, for [`Op::Gate`].
    Gated(&'a [Tensor; 2]),
    /// One tensor for each expert, all of one shape and format, with a multiple of 32 rows.
    Experts(&'a [Tensor]),
    /// Likewise each expert's gate and up. The gates' format may differ from the ups'.
    GatedExperts(&'a [[Tensor; 2]]),
}

impl<'a> Parts<'a> {
    pub const ALIGNMENT: usize = 16;

    pub fn tensors(self) -> &'a [Tensor] {
        match self {
            Self::Stacked(tensors) | Self::Experts(tensors) => tensors,
            Self::Gated(tensors) => tensors,
            Self::GatedExperts(pairs) => pairs.as_flattened(),
        }
    }
}

/// RMS norm: `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub queries: usize,
    /// Query head `h` reads key-value head `h / group()`.
    pub kv: usize,
    /// A multiple of 16, up to 256.
    pub size: usize,
}

impl Heads {
    pub fn group(&self) -> usize {
        self.queries / self.kv
    }
}

/// Norms and turns queries and keys, adds keys and values to this operation's own cache, and attends
/// causally.
#[derive(Clone, Debug, PartialEq)]
pub struct Attend {
    /// Names the cache in verdicts.
    pub name: String,
    /// Each row holds all query heads, then the key heads, then the value heads, and then the gates.
    pub qkv: Buffer,
    pub heads: Heads,
    pub kv: KvType,
    /// For each query head and each key head, before rope.
    pub norms: Option<[Norm; 2]>,
    /// Multiplies the scores.
    pub scale: f32,
    /// Each result is multiplied by the sigmoid of its gate.
    pub gated: bool,
    pub output: Operand,
}

/// Gated DeltaNet. It keeps an f32 state for each slot and snapshot. A row at position 0 starts its slot's afresh.
///
/// Queries, keys and values go through the causal convolution and SiLU; queries and keys are then scaled to
/// unit length, and queries by `1 / sqrt(128)` more. For each value head, with its key head's `q` and `k`:
///
/// ```text
/// state *= exp(rate * softplus(alpha + bias))
/// state += outer(k, sigmoid(beta) * (v - k · state))
/// output = norm(q · state) * silu(gate)
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Recur {
    /// Names the state in verdicts.
    pub name: String,
    /// Each row holds queries, keys, values, and then what [`Recur::columns`] locates.
    pub input: Buffer,
    pub heads: Delta,
    /// For each channel, its taps from the oldest position to the row's own.
    pub convolution: Vector,
    pub rate: Vector,
    pub bias: Vector,
    pub norm: Norm,
    pub output: Operand,
}

impl Recur {
    /// Where a row's gates, alphas and betas start, and where it ends.
    pub fn columns(heads: Delta) -> [usize; 4] {
        let alphas = heads.channels() + heads.value_heads * Delta::HEAD_DIM;
        let betas = alphas + heads.value_heads.next_multiple_of(Parts::ALIGNMENT);
        [heads.channels(), alphas, betas, betas + heads.value_heads]
    }

    /// The query, key and value that a value head reads, counted in heads among all channels.
    pub(crate) fn channels(heads: Delta, head: usize) -> [usize; 3] {
        [heads.key_head(head), heads.key_heads + heads.key_head(head), 2 * heads.key_heads + head]
    }

    /// The columns of a value head's query, key, value, gate, alpha and beta.
    pub(crate) fn inputs(heads: Delta, head: usize) -> [Range<usize>; 6] {
        let ([query, key, value], [gates, alphas, betas, _]) =
            (Self::channels(heads, head), Self::columns(heads));
        let [query, key, value, gate] = [query, key, value, gates / Delta::HEAD_DIM + head]
            .map(|index| index * Delta::HEAD_DIM..(index + 1) * Delta::HEAD_DIM);
        let [alpha, beta] = [alphas, betas].map(|first| first + head..first + head + 1);
        [query, key, value, gate, alpha, beta]
    }
}

/// Adds to each row the weighted results of its choices of SwiGLU experts, which all read `norm(residual)`.
///
/// A row's first `used` choices are the experts with the largest logits, largest first and the lower index
/// first among equals; their weights are the softmax of those logits. If the router has a logit at
/// [`Mixture::shared_logit`], one more choice is the shared expert, weighted by its sigmoid.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture {
    pub residual: Buffer,
    pub norm: Norm,
    pub router: Matrix,
    /// Routed experts: at most 1,024, of which at most 16 are used. The shared expert is number `count`.
    pub count: usize,
    pub used: usize,
    /// One set, or two if the shared expert differs from the others in width or format.
    pub sets: Vec<ExpertSet>,
}

impl Mixture {
    pub fn shared_logit(&self) -> usize {
        self.count.next_multiple_of(Parts::ALIGNMENT)
    }

    pub fn choices(&self) -> usize {
        self.sets.last().map_or(0, |set| set.choices.end)
    }
}

/// Experts of one shape and format.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertSet {
    /// From [`Parts::GatedExperts`].
    pub gate_up: Matrix,
    /// From [`Parts::Experts`].
    pub down: Matrix,
    /// The experts that those hold.
    pub experts: Range<usize>,
    /// Which of a row's choices fall among them.
    pub choices: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `output = table[token] * scale`. The table is one tensor, and may also be the matrix of [`Op::Sample`].
    Embed {
        table: Matrix,
        scale: f32,
        output: Buffer,
    },
    /// `output = matrix · norm(input) + bias`
    Project {
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
        bias: Option<Vector>,
        output: Buffer,
    },
    /// `output = silu(gate · norm(input)) * (up · norm(input))`
    Gate {
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
        output: Operand,
    },
    Attend(Attend),
    Recur(Recur),
    Mixture(Mixture),
    /// `residual += matrix · input`
    Accumulate {
        input: Operand,
        matrix: Matrix,
        residual: Buffer,
    },
    /// Joins the ranks of a tensor split, which all then hold the same bits. The program's first gives each the
    /// first rank's residual. Each later one takes what every rank has added since the last, which is its residual
    /// less the last result, and adds those to that result in the order of the ranks.
    Sum {
        /// Names it in verdicts.
        name: String,
        residual: Buffer,
    },
    /// Makes each of the batch's draws from `matrix · norm(input)`, and keeps a slot's last as its last sampled
    /// token. It uses the decode kernels in either phase. See [`Program::vocabulary_shares`].
    Sample {
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
    },
}

impl Op {
    /// Names it in verdicts, given the names of the matrices.
    pub(crate) fn site<'a>(&'a self, name: impl Fn(Matrix) -> &'a str) -> &'a str {
        match self {
            Self::Attend(Attend { name, .. }) | Self::Recur(Recur { name, .. }) | Self::Sum { name, .. } => {
                name
            }
            Self::Mixture(mixture) => name(mixture.sets[0].down),
            Self::Embed { table: matrix, .. }
            | Self::Project { matrix, .. }
            | Self::Gate { matrix, .. }
            | Self::Accumulate { matrix, .. }
            | Self::Sample { matrix, .. } => name(*matrix),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Filled from the submitted rows before the first operation.
    pub input: Option<Buffer>,
    pub ops: Vec<Op>,
    /// Returned after the last operation.
    pub output: Option<Buffer>,
    pub rope: Rope,
    /// The rows of each rank's [`Op::Sample`] matrix, if ranks share the head. The first rank gathers the logits,
    /// and it alone draws. All but the last share are multiples of [`Parts::ALIGNMENT`].
    pub vocabulary_shares: Vec<usize>,
    /// If false, kernels need not sum what they read, and no checksum is a fault.
    pub checked: bool,
    /// The width of each [`Buffer`].
    pub(crate) buffers: Vec<usize>,
    /// The width of each [`Operand`].
    pub(crate) operands: Vec<usize>,
}

impl Program {
    pub fn new(rope: Rope) -> Self {
        Self {
            input: None,
            ops: Vec::new(),
            output: None,
            rope,
            vocabulary_shares: Vec::new(),
            checked: true,
            buffers: Vec::new(),
            operands: Vec::new(),
        }
    }

    pub fn buffer(&mut self, width: usize) -> Buffer {
        self.buffers.push(width);
        Buffer(self.buffers.len() - 1)
    }

    pub fn operand(&mut self, width: usize) -> Operand {
        self.operands.push(width);
        Operand(self.operands.len() - 1)
    }

    /// The attention operations, in order. Each has a cache.
    pub(crate) fn attends(&self) -> impl Iterator<Item = &Attend> {
        self.ops.iter().filter_map(|op| if let Op::Attend(attend) = op { Some(attend) } else { None })
    }

    /// Who is to blame if the residual is not finite: before each operation, and after the last.
    pub(crate) fn suspects<'a>(&'a self, name: impl Fn(Matrix) -> &'a str) -> Vec<String> {
        let mut suspects = vec!["input".to_owned()];
        for (index, op) in self.ops.iter().enumerate() {
            let adds =
                matches!(op, Op::Embed { .. } | Op::Accumulate { .. } | Op::Mixture(_) | Op::Sum { .. });
            suspects.push(if adds { op.site(&name).into() } else { suspects[index].clone() });
        }
        suspects
    }

    /// Refuses submitted rows that do not fill the input buffer exactly.
    pub(crate) fn check_input(&self, rows: usize, input: &[f32]) -> crate::Result<()> {
        let wanted = self.input.map_or(0, |buffer| rows * self.buffers[buffer.0]);
        if input.len() == wanted {
            return Ok(());
        }
        Err(crate::Error::BadStep(format!("it brings {} activations, not {wanted}", input.len())))
    }
}
