//! Seeded weights and activations, for testing a device without a model.

use fastrand::Rng;
use half::{bf16, f16};
use tandem_model::{Format, Tensor, Weight};

/// Zero mean, unit variance.
pub fn values(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0).collect()
}

/// Gives a block of random bytes its scales, and removes the codes that its format forbids.
fn set_scale(format: Format, block: &mut [u8], scale: f32) {
    let halves: &[(usize, f32)] = match format {
        Format::Q2_K => &[(80, 1.0), (82, 1.5)],
        Format::Q3_K => &[(108, 1.0)],
        Format::Q4_K => &[(0, 1.0), (2, 7.5)],
        Format::Q5_K => &[(0, 1.0), (2, 15.5)],
        Format::Q6_K => &[(208, 1.0)],
        Format::Q4_1 => &[(0, 1.0), (2, -7.3)],
        Format::Q5_1 => &[(0, 1.0), (2, -15.1)],
        Format::MXFP4 | Format::NVFP4 | Format::FP8 => &[],
        _ => &[(0, 1.0)],
    };
    for &(at, share) in halves {
        block[at..at + 2].copy_from_slice(&f16::from_f32(scale * share).to_le_bytes());
    }
    match format {
        Format::MXFP4 => block[0] = (127.0 + scale.abs().log2()).round() as u8,
        Format::NVFP4 | Format::FP8 => {
            block[..4].copy_from_slice(&scale.abs().to_le_bytes());
            let (end, sign) = if format == Format::FP8 { (132, 0x80) } else { (12, 0) };
            block[4..end].iter_mut().for_each(|byte| *byte = *byte & sign | (*byte & 0x7f).min(0x7e));
        }
        Format::INT4_G32 | Format::INT4_G64 | Format::INT4_G128 => block[2] %= 17,
        _ => (),
    }
}

/// Any bits that the format allows, scaled so that unit inputs give unit outputs.
pub fn tensor(rng: &mut Rng, format: Format, rows: usize, columns: usize) -> Tensor {
    let deviation = (columns as f32).sqrt().recip();
    let floats = |rng: &mut Rng| values(rng, rows * columns).into_iter().map(move |value| value * deviation);
    let bytes: Vec<u8> = match format {
        Format::F32 => floats(rng).flat_map(f32::to_le_bytes).collect(),
        Format::F16 => floats(rng).flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        Format::BF16 => floats(rng).flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => {
            let unit =
                Tensor::new(format, 16, columns, blocks(rng, format, 16, columns, 1.0)).unwrap().decode();
            let size = (unit.iter().map(|value| value * value).sum::<f32>() / unit.len() as f32).sqrt();
            blocks(rng, format, rows, columns, deviation / size)
        }
    };
    Tensor::new(format, rows, columns, bytes).unwrap()
}

/// One of a model's weights, with values that suit its name. Only a large matrix takes `format`.
pub fn weight(rng: &mut Rng, format: Format, Weight { name, rows, columns }: &Weight) -> Tensor {
    let mut floats = |value: fn(f32) -> f32| {
        let bytes: Vec<u8> = (0..rows * columns).flat_map(|_| value(rng.f32()).to_le_bytes()).collect();
        Tensor::new(Format::F32, *rows, *columns, bytes).unwrap()
    };
    match name {
        _ if name.ends_with("norm.weight") => floats(|share| 0.8 + 0.4 * share),
        _ if name.ends_with("ssm_a") => floats(|share| -(-6.0 * share).exp()),
        _ if name.ends_with("bias") || name.contains("conv1d") => floats(|share| 2.0 * share - 1.0),
        _ => tensor(rng, if name.contains("gate_inp") { Format::F32 } else { format }, *rows, *columns),
    }
}

fn blocks(rng: &mut Rng, format: Format, rows: usize, columns: usize, scale: f32) -> Vec<u8> {
    let mut bytes = vec![0; format.size(rows, columns).unwrap()];
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(format.block_bytes()) {
        let scale = scale * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        set_scale(format, block, scale);
    }
    bytes
}

/// Copies the inputs from `first` on to its outputs.
pub fn selector(rows: usize, columns: usize, first: usize) -> Tensor {
    let value = |index: usize| if first + index / columns == index % columns { f16::ONE } else { f16::ZERO };
    let bytes: Vec<u8> = (0..rows * columns).flat_map(|index| value(index).to_le_bytes()).collect();
    Tensor::new(Format::F16, rows, columns, bytes).unwrap()
}
