//! A stage's forward pass, as data: a list of fused operations over numbered weights and buffers.

use tandem_model::{Rope, Tensor};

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
    /// Up to three, one below the other. All but the last have a multiple of 16 rows.
    Stacked(&'a [Tensor]),
    /// The gate and up projections of SwiGLU, of equal shape, for [`Op::Gate`].
    Gated(&'a [Tensor; 2]),
}

impl<'a> Parts<'a> {
    pub fn tensors(self) -> &'a [Tensor] {
        match self {
            Self::Stacked(tensors) => tensors,
            Self::Gated(tensors) => tensors,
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

/// Norms and turns queries and keys, adds keys and values to this operation's own f16 cache, and attends
/// causally with the scale `1 / sqrt(size)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Attend {
    /// Names the cache in verdicts.
    pub name: String,
    /// Each row holds all query heads, then the key heads, then the value heads.
    pub qkv: Buffer,
    pub heads: Heads,
    /// For each query head and each key head, before rope.
    pub norms: Option<[Norm; 2]>,
    pub output: Operand,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `output = table[token]`. The table is one tensor, and may also be the matrix of [`Op::Sample`].
    Embed {
        table: Matrix,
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
    /// `residual += matrix · input`
    Accumulate {
        input: Operand,
        matrix: Matrix,
        residual: Buffer,
    },
    /// Draws a token from `matrix · norm(input)` for the last row of each sequence that has a `sampling`,
    /// and keeps it as the slot's last sampled token. It uses the decode kernels in either phase.
    Sample {
        input: Buffer,
        norm: Norm,
        matrix: Matrix,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Filled from the submitted rows before the first operation.
    pub input: Option<Buffer>,
    pub ops: Vec<Op>,
    /// Returned after the last operation.
    pub output: Option<Buffer>,
    pub rope: Rope,
    /// The width of each [`Buffer`].
    pub(crate) buffers: Vec<usize>,
    /// The width of each [`Operand`].
    pub(crate) operands: Vec<usize>,
}

impl Program {
    pub fn new(rope: Rope) -> Self {
        Self { input: None, ops: Vec::new(), output: None, rope, buffers: Vec::new(), operands: Vec::new() }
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

    /// Refuses submitted rows that do not fill the input buffer exactly.
    pub(crate) fn check_input(&self, rows: usize, input: &[f32]) -> crate::Result<()> {
        let wanted = self.input.map_or(0, |buffer| rows * self.buffers[buffer.0]);
        if input.len() == wanted {
            return Ok(());
        }
        Err(crate::Error::BadStep(format!("it brings {} activations, not {wanted}", input.len())))
    }
}
