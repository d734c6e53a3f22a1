//! Seeded weights and activations.

use fastrand::Rng;
use half::{bf16, f16};
use tandem_model::{Format, Tensor};

/// Zero mean, unit variance.
pub fn values(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0).collect()
}

/// Where a block keeps its f16 scales, and their sizes relative to each other.
fn scales(format: Format) -> &'static [(usize, f32)] {
    match format {
        Format::Q4_K => &[(0, 1.0), (2, 7.5)],
        Format::Q5_K => &[(0, 1.0), (2, 15.5)],
        Format::Q6_K => &[(208, 1.0)],
        _ => &[(0, 1.0)],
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

fn blocks(rng: &mut Rng, format: Format, rows: usize, columns: usize, scale: f32) -> Vec<u8> {
    let mut bytes = vec![0; format.size(rows, columns).unwrap()];
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(format.block_bytes()) {
        let scale = scale * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        for &(at, share) in scales(format) {
            block[at..at + 2].copy_from_slice(&f16::from_f32(scale * share).to_le_bytes());
        }
    }
    bytes
}

pub fn identity(size: usize) -> Tensor {
    let value = |index: usize| if index / size == index % size { f16::ONE } else { f16::ZERO };
    let bytes: Vec<u8> = (0..size * size).flat_map(|index| value(index).to_le_bytes()).collect();
    Tensor::new(Format::F16, size, size, bytes).unwrap()
}
