mod products;
#[cfg(unix)]
mod routes;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rayon::prelude::*;
use tandem_model::{Delta, Format};
use tandem_step::KvType;

use super::Cuda;
use super::nvrtc::Nvrtc;
use super::tiling::{self, Kernel, Target};
use crate::Heads;
use crate::conformance::{Subject, is_thorough, skip, suite};

const H100: Target = Target {
    architecture: 90,
    hopper: true,
    portable: false,
    checked: true,
    dependent_launch: true,
    processors: 132,
    shared_bytes: 227 << 10,
};
const RTX_3090: Target = Target {
    architecture: 86,
    hopper: false,
    portable: false,
    checked: true,
    dependent_launch: false,
    processors: 82,
    shared_bytes: 99 << 10,
};
const RTX_5090: Target = Target { architecture: 120, dependent_launch: true, processors: 170, ..RTX_3090 };
const GTX_1070: Target =
    Target { architecture: 61, portable: true, processors: 15, shared_bytes: 48 << 10, ..RTX_3090 };

/// Weights and activations are rounded to f16, whatever the format.
const TOLERANCE: f32 = 2e-3;

/// The first device, made to look like the target that `restrict` gives.
fn subject(restrict: fn(Target) -> Option<Target>) -> Result<Subject, String> {
    let turn = crate::Device::Cuda(0).take_turn();
    let own = Cuda::new(0).map_err(|error| error.to_string())?.gpu.target;
    let target = restrict(own).ok_or("the device lacks this tier")?;
    let open = move || -> Box<dyn crate::Backend> {
        // The subject keeps the card for as long as it lives.
        let _turn = &turn;
        let mut cuda = Cuda::new(0).unwrap();
        cuda.gpu.target = target;
        Box::new(cuda)
    };
    Ok(Subject {
        open: Box::new(open),
        float_tolerance: TOLERANCE,
        quantized_tolerance: TOLERANCE,
        depth: 262_144,
        pages: 327_680,
    })
}

suite!(hopper, subject(|own| own.hopper.then_some(own)));
suite!(
    sm_80,
    subject(|own| Some(Target { architecture: own.architecture, processors: own.processors, ..RTX_3090 }))
);
suite!(portable, subject(|own| Some(Target { dependent_launch: false, ..own.plain() })));

/// Every kernel, with every format, size and ending at least once.
fn kernels(target: &Target, formats: &[Format]) -> Vec<Kernel> {
    let mut kernels = vec![
        Kernel::new("turns", 64),
        Kernel::new("verdict", 256),
        Kernel::new("tally_rows", 512),
        tiling::record(),
    ];
    kernels.extend(tiling::exchanges());
    kernels.extend(tiling::sampling());
    kernels.extend(products::kernels(target, formats));
    let [plain, fast @ ..] = tiling::delta(Delta { key_heads: 16, value_heads: 48, tiled: true });
    let mut fast = fast.to_vec();
    kernels.push(plain);
    for (queries, kv, size, cache) in [
        (9, 3, 64, KvType::F16),
        (32, 8, 128, KvType::Q8),
        (24, 4, 256, KvType::F16),
        (16, 1, 256, KvType::Q8),
    ] {
        let (heads, rope_pairs) = (Heads { queries, kv, size }, size.min(128) / 2);
        let attention = target.attention(tiling::AttentionKind {
            heads,
            kv: cache,
            rope_pairs,
            scale: 0.1,
            gated: size == 256,
        });
        kernels.extend(attention.plain);
        fast.extend([attention.prefill_heads, attention.prefill, attention.decode, attention.merge]);
    }
    kernels.extend(fast.into_iter().filter(|_| !target.portable));
    kernels
}

#[test]
fn every_kernel_compiles_without_a_device() {
    let nvrtc = match Nvrtc::get() {
        Ok(nvrtc) => nvrtc,
        Err(error) => return skip("every_kernel_compiles_without_a_device", &error.to_string()),
    };
    for (turn, target) in [H100, RTX_3090, GTX_1070, RTX_5090].into_iter().enumerate() {
        // The newest architecture runs the same source as the oldest, so a few formats will do there.
        let formats = if target.architecture > 90 { &[Format::Q4_K] } else { Format::ALL };
        let (mut kernels, mut seen) = (kernels(&target, formats), HashMap::new());
        for kernel in &kernels {
            assert!(
                kernel.shared_bytes <= target.shared_bytes,
                "{kernel} does not fit sm_{}",
                target.architecture
            );
        }
        // Each target compiles each source, and the first three take turns at its further variants.
        kernels.retain(|kernel| {
            let variant = *seen.entry(kernel.name).and_modify(|variant| *variant += 1).or_insert(0);
            is_thorough() || variant == 0 || variant % 3 == turn
        });
        kernels.into_par_iter().for_each(|kernel| {
            let (_, remarks) = nvrtc.compile(&kernel, &target).unwrap_or_else(|error| panic!("{error}"));
            let remarks: String = remarks.lines().filter(|line| !line.contains("prior to")).collect();
            assert_eq!(remarks, "", "{kernel} for sm_{}", target.architecture);
        });
    }
}

#[test]
fn a_scale_does_not_rename_attention() {
    let identity = |scale, size| {
        let heads = Heads { queries: 4, kv: 2, size };
        let kind = tiling::AttentionKind { heads, kv: KvType::F16, rope_pairs: 32, scale, gated: false };
        BuildHasherDefault::<DefaultHasher>::default().hash_one(H100.attention(kind).decode.identity())
    };
    assert_eq!(identity(0.1, 64), identity(0.2, 64));
    assert_ne!(identity(0.1, 64), identity(0.1, 128));
}
