//! How weights are stored, and what the stored bytes mean.

mod blocks;
pub mod lookup;
pub(crate) mod pack;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

struct Layout {
    values: usize,
    fields: &'static [usize],
    decode: fn(&[u8], &mut [f32]),
}

/// Declares each format with the values in a block, the sizes of the block's fields, and its decoder.
macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident: $values:literal, $fields:expr, $decode:expr;)*) => {
        #[allow(non_camel_case_types, reason = "these are the names that users see in file names")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Format {
            $($(#[$doc])* $name,)*
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            const fn layout(self) -> Layout {
                match self {
                    $(Self::$name => Layout { values: $values, fields: &$fields, decode: $decode },)*
                }
            }
        }
    };
}

formats! {
    F32: 1, [4], blocks::f32;
    F16: 1, [2], blocks::f16;
    BF16: 1, [2], blocks::bf16;
    Q4_0: 32, [2, 16], blocks::q4_0;
    Q5_0: 32, [2, 4, 16], blocks::q5_0;
    Q8_0: 32, [2, 32], blocks::q8_0;
    Q4_K: 256, [16, 128], blocks::q4_k;
    Q5_K: 256, [16, 32, 128], blocks::q5_k;
    Q6_K: 256, [128, 64, 16, 2], blocks::q6_k;
    Q4_1: 32, [4, 16], blocks::q4_1;
    Q5_1: 32, [4, 4, 16], blocks::q5_1;
    Q2_K: 256, [16, 64, 4], blocks::q2_k;
    Q3_K: 256, [32, 64, 12, 2], blocks::q3_k;
    IQ4_NL: 32, [2, 16], lookup::iq4_nl;
    IQ4_XS: 256, [8, 128], lookup::iq4_xs;
    IQ3_XXS: 256, [2, 64, 32], |bytes, values| lookup::from_book(Self::IQ3_XXS, bytes, values);
    IQ3_S: 256, [2, 64, 8, 32, 4], |bytes, values| lookup::from_book(Self::IQ3_S, bytes, values);
    IQ2_XXS: 256, [2, 64], |bytes, values| lookup::from_book(Self::IQ2_XXS, bytes, values);
    IQ2_XS: 256, [2, 64, 8], |bytes, values| lookup::from_book(Self::IQ2_XS, bytes, values);
    IQ2_S: 256, [2, 32, 32, 8, 8], |bytes, values| lookup::from_book(Self::IQ2_S, bytes, values);
    MXFP4: 32, [1, 16], lookup::mxfp4;
    /// The tensor's f32 scale, an E4M3 scale for each 16 values, and their codes in GGUF's order. This and
    /// the formats below are made at load, from files that keep scales apart from codes.
    NVFP4: 128, [4, 8, 64], lookup::nvfp4;
    /// An f32 scale, and E4M3 values.
    FP8: 128, [4, 128], lookup::fp8;
    /// An f16 scale, a zero point of at most 16, and codes as in Q4_0.
    INT4_G32: 32, [2, 1, 16], blocks::int4::<19, 32>;
    INT4_G64: 64, [2, 1, 32], blocks::int4::<35, 64>;
    INT4_G128: 128, [2, 1, 64], blocks::int4::<67, 128>;
}

impl Format {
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
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}
