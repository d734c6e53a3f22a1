//! How weights are stored, and what the stored bytes mean.

mod blocks;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[allow(non_camel_case_types, reason = "these are the names that users see in file names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Format {
    F32,
    F16,
    BF16,
    Q4_0,
    Q5_0,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

struct Layout {
    values: usize,
    fields: &'static [usize],
    decode: fn(&[u8], &mut [f32]),
}

impl Format {
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q5_0,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
    ];

    const fn layout(self) -> Layout {
        match self {
            Self::F32 => Layout { values: 1, fields: &[4], decode: blocks::f32 },
            Self::F16 => Layout { values: 1, fields: &[2], decode: blocks::f16 },
            Self::BF16 => Layout { values: 1, fields: &[2], decode: blocks::bf16 },
            Self::Q4_0 => Layout { values: 32, fields: &[2, 16], decode: blocks::q4_0 },
            Self::Q5_0 => Layout { values: 32, fields: &[2, 4, 16], decode: blocks::q5_0 },
            Self::Q8_0 => Layout { values: 32, fields: &[2, 32], decode: blocks::q8_0 },
            Self::Q4_K => Layout { values: 256, fields: &[16, 128], decode: blocks::q4_k },
            Self::Q5_K => Layout { values: 256, fields: &[16, 32, 128], decode: blocks::q5_k },
            Self::Q6_K => Layout { values: 256, fields: &[128, 64, 16, 2], decode: blocks::q6_k },
        }
    }

    /// Values in one block. A row is a whole number of blocks.
    pub const fn block_values(self) -> usize {
        self.layout().values
    }

    /// The sizes in bytes of a block's parts (scales, high bits, codes), in stored order.
    pub const fn fields(self) -> &'static [usize] {
        self.layout().fields
    }

    pub fn block_bytes(self) -> usize {
        self.fields().iter().sum()
    }

    /// The bytes that a matrix takes.
    pub fn size(self, rows: usize, columns: usize) -> Result<usize> {
        let block = self.block_values();
        let size = (columns / block).checked_mul(self.block_bytes()).and_then(|row| row.checked_mul(rows));
        size.filter(|&size| size > 0 && columns.is_multiple_of(block)).ok_or_else(|| {
            Error::Invalid(format!("{rows} x {columns} values cannot be stored as {self} blocks of {block}"))
        })
    }

    /// Decodes whole blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len() / self.block_bytes() * self.block_values(), values.len());
        (self.layout().decode)(bytes, values);
    }

    pub(crate) fn unknown(kind: &str, tensor: &str, known: &[Self]) -> Error {
        let known = known.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
        Error::Unknown { what: format!("the weight type {kind} of tensor {tensor:?}"), known }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}
