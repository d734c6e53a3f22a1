//! What the audits keep of the weights: some stored rows of each tensor, under checksums of their own.

use fastrand::Rng;
use rayon::prelude::*;
use tandem_model::{ModelSpec, Tensor};
use tandem_step::Fault;

use crate::checksum::checksum;
use crate::reference::plain;
use crate::{Matrix, Parts, Vector};

/// The rows kept of a tensor.
const ROWS: usize = 64;
/// Most gates are nearly shut, which makes their outputs too small to tell from rounding.
const GATED_ROWS: usize = 192;
/// Of an expert, one row in this many, because a model has thousands of them.
const EXPERT_SHARE: usize = 128;
/// A row's choices have their gates' outputs between them, but all add to the same rows of the residual.
const FEWEST_GATES: usize = 4;
const FEWEST_DOWNS: usize = 16;
/// The fewest values kept of each token's embedding.
const SPAN: usize = 32;

pub struct Excerpt {
    /// The rows of the whole tensor.
    pub outputs: usize,
    /// Which of them are kept, in order. The last is always among them.
    pub rows: Vec<u32>,
    kept: Tensor,
    sums: Vec<u32>,
}

impl Excerpt {
    fn new(outputs: usize, rows: Vec<u32>, kept: Tensor) -> Self {
        Self { outputs, rows, sums: (0..kept.rows()).map(|row| checksum(kept.row(row))).collect(), kept }
    }

    fn whole(tensor: &Tensor) -> Self {
        Self::new(tensor.rows(), (0..tensor.rows() as u32).collect(), tensor.clone())
    }

    /// Copies `columns` values of each of `rows`, from the column that `first` gives.
    fn copied(tensor: &Tensor, rows: Vec<u32>, columns: usize, first: impl Fn(usize) -> usize) -> Self {
        let format = tensor.format();
        let size = |columns: usize| columns / format.block_values() * format.block_bytes();
        let mut bytes = Vec::with_capacity(rows.len() * size(columns));
        for row in rows.iter().map(|&row| row as usize) {
            bytes.extend_from_slice(&tensor.row(row)[size(first(row))..][..size(columns)]);
        }
        let kept = Tensor::new(format, rows.len(), columns, bytes).expect("they are whole blocks");
        Self::new(tensor.rows(), rows, kept)
    }

    /// One row from each of `count` equal runs. Tensors with as many rows keep the same ones for one `seed`.
    fn sample(tensor: &Tensor, count: usize, seed: usize) -> Self {
        let (rows, count, mut rng) = (tensor.rows(), count.min(tensor.rows()), Rng::with_seed(seed as u64));
        let chosen = (1..count).map(|run| rng.usize((run - 1) * rows / count..run * rows / count));
        let chosen = chosen.chain([rows - 1]).map(|row| row as u32).collect();
        Self::copied(tensor, chosen, tensor.columns(), |_| 0)
    }

    /// A span of every row, as any token may come.
    fn spans(table: &Tensor) -> Self {
        let span = table.format().block_values().max(SPAN).min(table.columns());
        let first = |token| first_of_span(token, span, table.columns());
        Self::copied(table, (0..table.rows() as u32).collect(), span, first)
    }

    pub fn is_quantized(&self) -> bool {
        self.kept.format().block_values() > 1
    }
}

/// Tokens take turns, so that between them their spans cover the columns.
pub fn first_of_span(token: usize, span: usize, columns: usize) -> usize {
    token % (columns / span) * span
}

#[derive(Default)]
pub struct KeptMatrix {
    pub name: String,
    /// One for each tensor.
    pub excerpts: Vec<Excerpt>,
    /// If it is the embedding table.
    pub table: Option<Excerpt>,
}

impl KeptMatrix {
    /// `whole` keeps every row, and so keeps the tensors alive.
    pub fn new(name: &str, parts: Parts, whole: bool) -> Self {
        // Rows differ from layer to layer, but not among the experts of one, whose outputs are summed.
        let layer = name.split('.').find_map(|part| part.parse().ok()).unwrap_or(0);
        let share = |expert: &Tensor, fewest| (expert.rows() / EXPERT_SHARE).clamp(fewest, ROWS);
        let excerpt = |tensor: &Tensor| match parts {
            _ if whole => Excerpt::whole(tensor),
            Parts::Stacked(_) => Excerpt::sample(tensor, ROWS, layer),
            Parts::Gated(_) => Excerpt::sample(tensor, GATED_ROWS, layer),
            Parts::GatedExperts(_) => Excerpt::sample(tensor, share(tensor, FEWEST_GATES), layer),
            Parts::Experts(_) => Excerpt::sample(tensor, share(tensor, FEWEST_DOWNS), layer),
        };
        let table = if whole { Excerpt::whole } else { Excerpt::spans };
        Self {
            name: name.into(),
            excerpts: parts.tensors().iter().map(excerpt).collect(),
            table: (name == ModelSpec::EMBEDDING).then(|| table(&parts.tensors()[0])),
        }
    }

    /// The meaning of the `index`th kept row of one of its excerpts.
    pub fn weights(&self, excerpt: &Excerpt, index: usize) -> Result<Vec<f32>, Fault> {
        match checksum(excerpt.kept.row(index)) == excerpt.sums[index] {
            true => Ok(plain::weights(&excerpt.kept, index)),
            false => Err(Fault::Weights(self.name.clone())),
        }
    }
}

#[derive(Default)]
pub struct Kept {
    matrices: Vec<KeptMatrix>,
    vectors: Vec<(String, Vec<f32>, u32)>,
}

/// A backend may give out numbers that the audits never see.
fn put<T: Default>(list: &mut Vec<T>, index: usize, item: T) {
    list.resize_with(list.len().max(index + 1), T::default);
    list[index] = item;
}

impl Kept {
    pub fn add_matrix(&mut self, matrix: Matrix, kept: KeptMatrix) {
        put(&mut self.matrices, matrix.0, kept);
    }

    pub fn add_vector(&mut self, vector: Vector, name: &str, values: &[f32]) {
        put(&mut self.vectors, vector.0, (name.into(), values.to_vec(), checksum(values)));
    }

    pub fn matrix(&self, matrix: Matrix) -> &KeptMatrix {
        &self.matrices[matrix.0]
    }

    pub fn vector(&self, vector: Vector) -> Result<&[f32], Fault> {
        let (name, values, sum) = &self.vectors[vector.0];
        if checksum(values) == *sum { Ok(values) } else { Err(Fault::Weights(name.clone())) }
    }
}

/// The checksum of all of a matrix's stored bytes.
pub fn stored_sum(parts: Parts) -> u32 {
    let pieces = parts.tensors().par_iter().flat_map(|tensor| tensor.bytes().par_chunks(1 << 20));
    pieces.map(checksum).reduce(|| 0, u32::wrapping_add)
}
