use std::fs::File;
use std::path::Path;

use bytes::Bytes;

use crate::error::ensure;
use crate::{Error, Format, Result};

/// A matrix as it is stored: `rows` outputs of `columns` inputs each. Cloning shares the bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    format: Format,
    rows: usize,
    columns: usize,
    bytes: Bytes,
}

impl Tensor {
    pub fn new(format: Format, rows: usize, columns: usize, bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        let size = format.size(rows, columns)?;
        ensure(bytes.len() == size, || {
            format!("{rows} x {columns} {format} values take {size} bytes, not {}", bytes.len())
        })?;
        Ok(Self { format, rows, columns, bytes })
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let size = self.bytes.len() / self.rows;
        &self.bytes[row * size..][..size]
    }

    /// `count` tensors of equally many rows, which share these bytes.
    pub fn split_rows(&self, count: usize) -> impl Iterator<Item = Self> {
        let (rows, size) = (self.rows / count, self.bytes.len() / count);
        (0..count).map(move |index| Self {
            rows,
            bytes: self.bytes.slice(index * size..(index + 1) * size),
            ..*self
        })
    }

    /// With rows of zeros added, up to a multiple of `rows`. Zero bytes are zeros in every format.
    pub fn padded(self, rows: usize) -> Self {
        let rows = self.rows.next_multiple_of(rows);
        if rows == self.rows {
            return self;
        }
        let mut bytes = self.bytes.to_vec();
        bytes.resize(self.bytes.len() / self.rows * rows, 0);
        Self { rows, bytes: bytes.into(), ..self }
    }

    /// Every value, row by row.
    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.format.decode(&self.bytes, &mut values);
        values
    }
}

#[allow(unsafe_code)]
pub(crate) fn map_file(path: &Path) -> Result<Bytes> {
    // SAFETY: the map is read-only and read as plain bytes. A model file must not be rewritten while it is open.
    let map = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    map.map(Bytes::from_owner).map_err(|cause| Error::Io { path: path.into(), cause })
}
