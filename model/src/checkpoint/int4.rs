//! Layers of 4-bit integers: GPTQ, AWQ, AutoRound and compressed-tensors. All hold eight codes to a word,
//! lowest first, and differ in which eight.

use std::array::from_fn;

use bytes::Bytes;
use half::f16;
use safetensors::Dtype;

use super::files::{Array, Module};
use super::quantization::{Packing, Quantization};
use crate::format::pack::{interleave, word};
use crate::recipe::{Recipe, fill};
use crate::{Error, Format, Result, Tensor};

/// The nibble in which AWQ keeps each of a word's outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
const SYMMETRIC_ZERO: u8 = 8;
/// Holding a scale in f16 may move it by this share of the tensor's largest scale: f16's own rounding, and
/// a thousandth of what rounding to 4 bits may do.
const SCALE_ERROR: f32 = 1.0 / 2048.0;

/// GPTQ and AWQ, whose tensors have the outputs as their last dimension.
pub(super) fn transposed(codes: Array, module: &mut Module, quantization: Quantization) -> Result<Recipe> {
    let packing = quantization.packing.ok_or_else(|| {
        Error::Unsupported(format!(
            "the tensor {:?}, in a packing that config.json does not name,",
            codes.name
        ))
    })?;
    let (scales, zeros) = (module.require("scales", &codes)?, module.require("qzeros", &codes)?);
    let (groups, rows) = scales.matrix(scales.dtype)?;
    let bits = 32 * zeros.matrix(Dtype::I32)?.1 / rows;
    if bits != 4 {
        let what = format!("the {bits}-bit tensor {:?}", codes.name);
        return Err(Error::Unknown { what, known: "4 bits".into() });
    }
    if !rows.is_multiple_of(8) {
        return Err(scales.wrong_shape("a multiple of 8 outputs"));
    }
    zeros.expect(Dtype::I32, (groups, rows / 8))?;
    let (height, _) = codes.matrix(Dtype::I32)?;
    let (columns, width) = if packing == Packing::Awq { (height, rows / 8) } else { (8 * height, rows) };
    codes.expect(Dtype::I32, (height, width))?;
    let (scales, zeros, order) = (scales.floats()?, Some(zeros.bytes), module.take("g_idx"));
    Layer { codes, scales, zeros, order, packing, rows, columns, groups }.recipe()
}

/// compressed-tensors.
pub(super) fn by_rows(codes: Array, module: &mut Module) -> Result<Recipe> {
    let (rows, words) = codes.matrix(Dtype::I32)?;
    let scales = module.require("weight_scale", &codes)?;
    let (scale_rows, groups) = scales.matrix(scales.dtype)?;
    if scale_rows != rows {
        return Err(scales.wrong_shape("scales for each row"));
    }
    let zeros = module.take("weight_zero_point");
    zeros.iter().try_for_each(|zeros| zeros.expect(Dtype::I32, (rows.div_ceil(8), groups)))?;
    let (scales, zeros, order) =
        (scales.floats()?, zeros.map(|zeros| zeros.bytes), module.take("weight_g_idx"));
    Layer { codes, scales, zeros, order, packing: Packing::Rows, rows, columns: 8 * words, groups }.recipe()
}

/// Tensors whose shapes agree. An octet is eight consecutive rows, which are converted together.
struct Layer {
    codes: Array,
    scales: Tensor,
    zeros: Option<Bytes>,
    /// The group of each input.
    order: Option<Array>,
    packing: Packing,
    rows: usize,
    columns: usize,
    /// In each row.
    groups: usize,
}

impl Layer {
    fn group_size(&self) -> usize {
        self.columns / self.groups
    }

    fn recipe(self) -> Result<Recipe> {
        // A row that ends in part of a group never passes for one with a smaller power of two.
        let size = self.group_size();
        let whole = self.columns.is_multiple_of(self.groups) && (self.groups == 1 || size.is_power_of_two());
        let mut formats = [Format::INT4_G128, Format::INT4_G64, Format::INT4_G32].into_iter();
        let format = formats.find(|format| whole && size.is_multiple_of(format.block_values()));
        let format = format.ok_or_else(|| Error::Unknown {
            what: format!("{} groups over the {} inputs of {:?}", self.groups, self.columns, self.codes.name),
            known: "equal groups of 32, 64, 128 and so on, or whole rows".into(),
        })?;
        Recipe::new(format, (self.rows, self.columns), move || self.convert(format))
    }

    fn convert(&self, format: Format) -> Result<Bytes> {
        self.check_order()?;
        let (scales, row_bytes) = (self.narrow_scales()?, format.size(1, self.columns)?);
        let (values, block_bytes) = (format.block_values(), format.block_bytes());
        let octets = fill(self.rows.div_ceil(8), 8 * row_bytes, |octet, bytes| {
            for block in 0..self.columns / values {
                let (start, group) = (block * block_bytes, block * values / self.group_size());
                for (row, bytes) in (8 * octet..self.rows).zip(bytes.chunks_exact_mut(row_bytes)) {
                    let scale = match self.packing {
                        Packing::Rows => scales[row * self.groups + group],
                        _ => scales[group * self.rows + row],
                    };
                    bytes[start..][..2].copy_from_slice(&scale.to_le_bytes());
                    bytes[start + 2] = self.zero(row, group);
                }
                // Of each 32 values, byte `i` holds values `i` and `i + 16`.
                for eighth in 0..values / 16 {
                    let first = block * values / 8 + eighth / 2 * 4 + eighth % 2;
                    let (low, high) = (self.words(octet, first), self.words(octet, first + 2));
                    for row in 0..8 {
                        let at = row * row_bytes + start + 3 + 8 * eighth;
                        bytes[at..][..8].copy_from_slice(&interleave(low[row], high[row]));
                    }
                }
            }
            Ok(())
        })?;
        Ok(octets.slice(..self.rows * row_bytes))
    }

    /// For each row of an octet, its codes for the eight inputs from `8 * index`.
    fn words(&self, octet: usize, index: usize) -> [u32; 8] {
        let stored = |at| word(&self.codes.bytes, at);
        match self.packing {
            Packing::Rows => {
                from_fn(|row| stored((8 * octet + row).min(self.rows - 1) * (self.columns / 8) + index))
            }
            Packing::Gptq { .. } => from_fn(|row| stored(index * self.rows + 8 * octet + row)),
            Packing::Awq => {
                let inputs: [u32; 8] = from_fn(|input| stored((8 * index + input) * (self.rows / 8) + octet));
                AWQ_NIBBLES.map(|nibble| {
                    (0..8).fold(0, |word, input| word | (inputs[input] >> (4 * nibble) & 15) << (4 * input))
                })
            }
        }
    }

    fn zero(&self, row: usize, group: usize) -> u8 {
        let Some(zeros) = &self.zeros else { return SYMMETRIC_ZERO };
        let stored = |at, nibble: usize| (word(zeros, at) >> (4 * nibble) & 15) as u8;
        let transposed = group * (self.rows / 8) + row / 8;
        match self.packing {
            Packing::Rows => stored(row / 8 * self.groups + group, row % 8),
            Packing::Gptq { zero_offset } => stored(transposed, row % 8) + zero_offset,
            Packing::Awq => stored(transposed, AWQ_NIBBLES[row % 8]),
        }
    }

    fn check_order(&self) -> Result<()> {
        let Some(order) = &self.order else { return Ok(()) };
        let size = self.group_size();
        let fits = order.dtype == Dtype::I32 && order.shape == [self.columns];
        if fits && (0..self.columns).all(|input| word(&order.bytes, input) as usize == input / size) {
            return Ok(());
        }
        Err(Error::Unsupported(format!("act-order, in which {:?} scatters the groups,", order.name)))
    }

    fn narrow_scales(&self) -> Result<Vec<f16>> {
        let scales = self.scales.decode();
        let allowed = SCALE_ERROR * scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest));
        let narrow = |&scale: &f32| {
            Some(f16::from_f32(scale)).filter(|narrow| (narrow.to_f32() - scale).abs() <= allowed).ok_or_else(
                || {
                    Error::Unsupported(format!(
                        "the scale {scale:e} of {:?}, which f16 cannot hold,",
                        self.codes.name
                    ))
                },
            )
        };
        scales.iter().map(narrow).collect()
    }
}
