//! GGUF's NVFP4, whose last factor is a tensor of its own.

use super::reader::Stored;
use crate::error::ensure;
use crate::recipe::{Recipe, fill_blocks};
use crate::{Format, Result};

/// Four scales and the codes of 64 values. Two make one block of [`Format::NVFP4`].
const HALF_BYTES: usize = 36;
/// E4M3's NaN, which these files read as zero.
const NO_SCALE: u8 = 0x7f;

pub(super) fn stored_size(rows: usize, columns: usize) -> Result<usize> {
    Ok(Format::NVFP4.size(rows, columns)? / Format::NVFP4.block_bytes() * 2 * HALF_BYTES)
}

/// `factors` holds one for each expert, or just one.
pub(super) fn recipe(codes: Stored, factors: Option<Stored>) -> Result<Recipe> {
    let factors = factors.map(Stored::plain).transpose()?;
    let count = factors.as_ref().map_or(1, |factors| factors.rows() * factors.columns());
    ensure(count == 1 || count == codes.matrices, || {
        format!("it has {count} scales for {} matrices", codes.matrices)
    })?;
    let shape @ (rows, columns) = (codes.rows, codes.columns);
    Recipe::new(Format::NVFP4, shape, move || {
        let factors = factors.as_ref().map_or(vec![1.0], |factors| factors.decode());
        let halves = codes.bytes.as_chunks::<HALF_BYTES>().0;
        fill_blocks(Format::NVFP4, shape, |row, column, block| {
            block[..4].copy_from_slice(&factors[row / (rows / count)].to_le_bytes());
            for (index, half) in halves[(row * columns + column) / 64..][..2].iter().enumerate() {
                for (scale, stored) in block[4 + 4 * index..][..4].iter_mut().zip(half) {
                    *scale = if stored & 0x7f == NO_SCALE { 0 } else { stored & 0x7f };
                }
                block[12 + 32 * index..][..32].copy_from_slice(&half[4..]);
            }
        })
    })
}
