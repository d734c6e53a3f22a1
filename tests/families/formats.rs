//! Tensor splits of quantized models, whose cuts must fall between blocks. The weights are seeded noise.

use std::hash::{DefaultHasher, Hash, Hasher};

use tandem_kernels::{Device, random};
use tandem_model::{
    Attention, Delta, Experts, FeedForward, Format, Layer, Mixer, Model, ModelSpec, Rope, Tensor, Weight,
};

use crate::pass::{Record, distance};
use crate::{FAST_TOLERANCE, REFERENCE_TOLERANCE, SPLITS, open};

fn noise(weight: &Weight, format: Format) -> Tensor {
    let mut hasher = DefaultHasher::new();
    weight.name.hash(&mut hasher);
    random::weight(&mut fastrand::Rng::with_seed(hasher.finish()), format, weight)
}

/// Every kind of block. Heads are narrower than the largest blocks, and three ranks are more than the key heads.
fn model(format: Format) -> Model {
    let attention = Attention {
        heads: 8,
        kv_heads: 2,
        head_dim: 128,
        bias: false,
        head_norms: true,
        gated: true,
        scale: 0.09,
    };
    // Every expert is used, so that rounding cannot change which.
    let experts = Experts { count: 2, used: 2, width: 512, shared_width: Some(256) };
    let layers = vec![
        Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense { width: 768 } },
        Layer {
            mixer: Mixer::Delta(Delta { key_heads: 4, value_heads: 8, tiled: true }),
            feed_forward: FeedForward::Experts(experts),
        },
    ];
    let spec = ModelSpec {
        hidden: 256,
        vocab: 100,
        tied: true,
        layers,
        ..Model::open(&crate::fixture("qwen2", "")).unwrap().spec().clone()
    };
    let spec = ModelSpec { rope: Rope::new(1e4, 64), ..spec };
    let format = |weight: &Weight| {
        let float = weight.rows == 1 || weight.name.contains("conv1d") || weight.name.contains("gate_inp");
        if float { Format::F32 } else { format }
    };
    Model::synthetic(spec, format, noise).unwrap()
}

fn check(device: Device, formats: &[Format], tolerance: f32) {
    if open(device, "quantized splits").is_none() {
        return;
    }
    let record = Record::of([3, 14, 15, 92, 65].chunks(5), &[35, 89]);
    for (index, &format) in formats.iter().enumerate() {
        let model = model(format);
        let whole = record.run(device, &model, model.spec());
        // Inputs that are rounded to 8 bits fall differently in each run, and either may be that far from the truth.
        let rounds = matches!(device, Device::Cpu { .. }) && format.block_values() > 1;
        let rounding = rounds.then(|| distance(&whole, &record.run(Device::Reference, &model, model.spec())));
        let tolerance = rounding.map_or(tolerance, |rounding| tolerance + 2.0 * rounding);
        // The splits take turns among the formats.
        for (shares, share_head) in SPLITS.into_iter().skip(index % 2).step_by(2) {
            let distance =
                distance(&record.run_split(device, &model, &model.divide(shares, share_head)), &whole);
            println!("{format} on {device}, split {shares:?}: {distance:.5} from unsplit");
            assert!(
                distance <= tolerance,
                "{format} on {device}, split {shares:?}, is {distance} from unsplit"
            );
        }
    }
}

#[test]
fn reference() {
    check(Device::Reference, Format::ALL, REFERENCE_TOLERANCE);
}

#[test]
fn cpu() {
    check(Device::Cpu { threads: 1 }, Format::ALL, FAST_TOLERANCE);
}

/// Each shape compiles kernels of its own, so this takes one format of each block size.
#[test]
fn cuda() {
    let _turn = Device::Cuda(0).take_turn();
    check(Device::Cuda(0), &[Format::Q4_K, Format::Q8_0, Format::NVFP4], FAST_TOLERANCE);
}

#[test]
fn ranks_hold_one_model_between_them() {
    let model = model(Format::Q4_K);
    let bytes = |shares: &[f64], rank| {
        let shard = model.shard(&model.divide(shares, true), 0..2, rank);
        shard.pieces().iter().map(|piece| model.piece_bytes(piece)).sum::<u64>() as f64
    };
    let (whole, halves) = (bytes(&[1.0], 0), [0, 1].map(|rank| bytes(&[1.0, 1.0], rank)));
    assert!(halves.iter().all(|half| (0.4..0.62).contains(&(half / whole))), "{halves:?} of {whole}");
    assert!(halves[0] + halves[1] < 1.02 * whole);
}
