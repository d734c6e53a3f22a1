//! Tensors that are made from stored ones when they are asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use rayon::prelude::*;

use crate::error::ensure;
use crate::{Error, Format, Result, Tensor};

/// Less than this is not worth handing to another thread.
const TASK_BYTES: usize = 1 << 16;

pub(crate) type Recipes = BTreeMap<String, Recipe>;

/// A tensor whose format and shape are known, and whose bytes have not been read yet.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// In bytes.
    pub size: usize,
    make: Arc<dyn Fn() -> Result<Bytes> + Send + Sync>,
}

impl From<Tensor> for Recipe {
    fn from(tensor: Tensor) -> Self {
        let (format, rows, columns) = (tensor.format(), tensor.rows(), tensor.columns());
        let size = tensor.bytes().len();
        Self { format, rows, columns, size, make: Arc::new(move || Ok(tensor.bytes().clone())) }
    }
}

impl Recipe {
    pub fn new(
        format: Format,
        (rows, columns): (usize, usize),
        make: impl Fn() -> Result<Bytes> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self { format, rows, columns, size: format.size(rows, columns)?, make: Arc::new(make) })
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    pub fn make(&self) -> Result<Tensor> {
        Tensor::new(self.format, self.rows, self.columns, (self.make)()?)
    }

    pub fn check_shape(&self, name: &str, wanted: (usize, usize)) -> Result<()> {
        let found = self.shape();
        ensure(found == wanted, || {
            format!("tensor {name} has the shape {found:?}, but the model's settings call for {wanted:?}")
        })?;
        ensure(self.rows > 1 || self.format.block_values() == 1, || {
            format!("the vector {name} is stored as {}, not as floats", self.format)
        })
    }

    /// A tensor of `shape` whose `index`th run of `run` bytes is run `source(index)` of this one.
    fn gathered(
        self,
        shape: (usize, usize),
        run: usize,
        source: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Result<Self> {
        let runs = self.format.size(shape.0, shape.1)? / run;
        Self::new(self.format, shape, move || {
            let stored = (self.make)()?;
            fill(runs, run, |index, bytes| {
                bytes.copy_from_slice(&stored[source(index) * run..][..run]);
                Ok(())
            })
        })
    }

    /// The even runs of `rows` rows, and the odd ones.
    pub fn unzipped(self, rows: usize) -> Result<[Self; 2]> {
        let (shape, row) = ((self.rows / 2, self.columns), self.size / self.rows);
        let half = |parity| {
            self.clone().gathered(shape, row, move |index| (index / rows * 2 + parity) * rows + index % rows)
        };
        Ok([half(0)?, half(1)?])
    }

    /// With the even outputs of each head before the odd ones. A vector's outputs are its values.
    pub fn with_pairs_split(self, head_dim: usize) -> Result<Self> {
        let (shape, pairs) = (self.shape(), head_dim / 2);
        let output = self.size / if self.rows == 1 { self.columns } else { self.rows };
        self.gathered(shape, output, move |index| {
            index / head_dim * head_dim + index % pairs * 2 + index % head_dim / pairs
        })
    }

    /// With `change` applied to each value, in f32.
    pub fn mapped(self, change: fn(f32) -> f32) -> Result<Self> {
        Self::new(Format::F32, self.shape(), move || {
            Ok(self.make()?.decode().into_iter().flat_map(|value| change(value).to_le_bytes()).collect())
        })
    }

    /// One below the other. There is at least one part, and all have one shape.
    pub fn stacked(name: &str, parts: Vec<Self>) -> Result<Self> {
        let Self { format, rows, columns, size, .. } = parts[0];
        if let Some(other) = parts.iter().find(|part| part.format != format) {
            return Err(Error::Unsupported(format!("a mix of {format} and {} in {name}", other.format)));
        }
        Self::new(format, (parts.len() * rows, columns), move || {
            fill(parts.len(), size, |index, bytes| {
                (parts[index].make)().map(|part| bytes.copy_from_slice(&part))
            })
        })
    }
}

/// `count` runs of `size` bytes, each written by `write` from its index, in parallel.
pub(crate) fn fill(
    count: usize,
    size: usize,
    write: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<Bytes> {
    let mut bytes = vec![0; count * size];
    let runs = bytes.par_chunks_mut(size).with_min_len(TASK_BYTES.div_ceil(size));
    runs.enumerate().try_for_each(|(index, run)| write(index, run))?;
    Ok(bytes.into())
}

/// A tensor's blocks, each written by `write` from its row and its first column.
pub(crate) fn fill_blocks(
    format: Format,
    (rows, columns): (usize, usize),
    write: impl Fn(usize, usize, &mut [u8]) + Sync,
) -> Result<Bytes> {
    let (values, size) = (format.block_values(), format.block_bytes());
    fill(rows, format.size(1, columns)?, |row, bytes| {
        bytes.chunks_exact_mut(size).enumerate().for_each(|(index, block)| write(row, index * values, block));
        Ok(())
    })
}
