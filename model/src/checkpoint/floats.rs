//! FP8 and NVFP4 layers, which keep their scales apart from their codes.

use safetensors::Dtype;

use super::files::{Array, Module};
use crate::format::pack::{NVFP4_GROUP, interleave, word};
use crate::recipe::{Recipe, fill_blocks};
use crate::{Format, Result};

/// The side of a square of weights that shares a scale.
pub(super) const FP8_BLOCK: usize = 128;

pub(super) fn fp8(codes: Array, scales: Array) -> Result<Recipe> {
    let shape @ (rows, columns) = codes.matrix(Dtype::F8_E4M3)?;
    let grid = match scales.shape[..] {
        [] => Some((1, 1)),
        [rows] => Some((rows, 1)),
        [rows, columns] | [rows, 1, columns, 1] => Some((rows, columns)),
        _ => None,
    };
    let (height, width) = [shape, (1, columns), (1, FP8_BLOCK), (FP8_BLOCK, FP8_BLOCK)]
        .into_iter()
        .find(|&(height, width)| grid == Some((rows.div_ceil(height), columns.div_ceil(width))))
        .ok_or_else(|| scales.wrong_shape("a scale for the tensor, each row, or each block of 128 x 128"))?;
    let (name, scales, values) = (codes.name.clone(), scales.floats()?, Format::FP8.block_values());
    let recipe = Recipe::new(Format::FP8, shape, move || {
        let scales = scales.decode();
        fill_blocks(Format::FP8, shape, |row, column, block| {
            let scale = scales[row / height * (columns / width) + column / width];
            block[..4].copy_from_slice(&scale.to_le_bytes());
            block[4..].copy_from_slice(&codes.bytes[row * columns + column..][..values]);
        })
    });
    recipe.map_err(|error| error.in_tensor(&name))
}

/// `factor` makes the tensor's multiplier of what is stored in `global`.
pub(super) fn nvfp4(
    codes: Array,
    module: &mut Module,
    global: Array,
    factor: fn(f32) -> f32,
) -> Result<Recipe> {
    let (rows, pairs) = codes.matrix(Dtype::U8)?;
    let shape @ (_, columns) = (rows, 2 * pairs);
    let scales = module.require("weight_scale", &codes)?;
    scales.expect(Dtype::F8_E4M3, (rows, columns / NVFP4_GROUP))?;
    if global.shape.iter().any(|&size| size != 1) {
        return Err(global.wrong_shape("one number"));
    }
    let (name, global) = (codes.name.clone(), global.floats()?);
    let recipe = Recipe::new(Format::NVFP4, shape, move || {
        let factor = factor(global.decode()[0]).to_le_bytes();
        fill_blocks(Format::NVFP4, shape, |row, column, block| {
            let first = (row * columns + column) / NVFP4_GROUP;
            block[..4].copy_from_slice(&factor);
            block[4..12].copy_from_slice(&scales.bytes[first..][..8]);
            for (group, packed) in (first..).zip(block[12..].as_chunks_mut().0) {
                *packed = interleave(word(&codes.bytes, 2 * group), word(&codes.bytes, 2 * group + 1));
            }
        })
    });
    recipe.map_err(|error| error.in_tensor(&name))
}
