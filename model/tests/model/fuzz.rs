//! Damaged files give errors or whole tensors: never a panic, and never an allocation that a count asked for.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fastrand::Rng;
use tandem_model::{Model, Result};

use crate::assert_refused;
use crate::formats::Case;
use crate::gguf::{self, Gguf, Key, NVFP4, Stored};

const EXTREMES: [u64; 10] = [0, 1, 2, 3, 32, 128, 1 << 22, u32::MAX as u64, 1 << 63, u64::MAX];

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn huge_counts_are_refused_without_allocating() {
    let file = Gguf::default().key("k", Key::Sizes(&[1])).tensor("t", Stored::zeros(&[1])).bytes();
    let places = [("tensors", 8), ("keys", 16), ("key", 24), ("elements", 41), ("name", 53), ("columns", 66)];
    for (what, at) in places {
        assert_eq!(file[at..][..8], 1u64.to_le_bytes(), "{what}");
        for count in [1 << 22, 1 << 40, u64::MAX] {
            let mut file = file.clone();
            file[at..][..8].copy_from_slice(&count.to_le_bytes());
            LARGEST_ALLOCATION.set(0);
            assert!(gguf::open(&file).is_err());
            assert!(LARGEST_ALLOCATION.get() < 4096, "{count} {what}");
        }
    }
    let header = [b"GGUF\x03\0\0\0", &(1u64 << 40).to_le_bytes()[..], &[0; 8]].concat();
    assert_refused(gguf::open(&header), &["claims 1099511627776 tensors"]);
}

/// Gated attention and fused experts, with DeltaNet's keys.
fn hybrid() -> Gguf {
    let mut file = Gguf::llama(32, 32).renamed("qwen35moe");
    let sizes = [
        ("expert_count", 2),
        ("expert_used_count", 1),
        ("full_attention_interval", 1),
        ("block_count", 2),
        ("nextn_predict_layers", 1),
        ("rope.dimension_count", 8),
        ("ssm.group_count", 1),
        ("ssm.time_step_rank", 1),
        ("ssm.state_size", 128),
        ("ssm.inner_size", 128),
        ("ssm.conv_kernel", 4),
    ];
    file.keys.extend(sizes.map(|(key, size)| (format!("qwen35moe.{key}"), Key::Size(size))));
    for part in ["gate", "up", "down"] {
        let dense = file.tensors.remove(&format!("blk.0.ffn_{part}.weight")).unwrap();
        file.tensors.insert(format!("blk.0.ffn_{part}_shexp.weight"), dense);
    }
    let parts: [(_, &[_]); _] = [
        ("attn_q", &[32, 32]),
        ("attn_q_norm", &[16]),
        ("attn_k_norm", &[16]),
        ("ffn_gate_inp", &[32, 2]),
        ("ffn_gate_inp_shexp", &[32]),
        ("ffn_gate_up_exps", &[32, 64, 2]),
        ("ffn_down.0", &[32, 32]),
        ("ffn_down.1", &[32, 32]),
    ];
    file.tensors.extend(parts.map(|(part, sizes)| (format!("blk.0.{part}.weight"), Stored::zeros(sizes))));
    file
}

/// Permuted rows, rope scaling, a block format and NVFP4.
fn llama() -> Gguf {
    let ones = 1f32.to_le_bytes().repeat(8);
    Gguf::llama(32, 128)
        .key("general.alignment", Key::Size(32))
        .key("llama.rope.scaling.type", Key::Text("yarn"))
        .key("llama.rope.scaling.factor", Key::Float(2.0))
        .key("tokenizer.ggml.token_type", Key::Sizes(&[1; 4]))
        .tensor("rope_freqs.weight", Stored { bytes: ones, ..Stored::zeros(&[8]) })
        .tensor("blk.0.attn_q.weight", Stored { kind: 8, ..Stored::zeros(&[32, 16]) })
        .tensor("blk.0.ffn_down.weight", Stored { kind: NVFP4, ..Stored::zeros(&[128, 32]) })
        .tensor("blk.0.ffn_down.scale", Stored::zeros(&[1]))
}

/// Whether the model opened, in which case its tensors are what its spec says.
fn survives(model: Result<Model>) -> bool {
    let Ok(model) = model else { return false };
    for weight in model.spec().weights(0..model.spec().layers.len()) {
        if let Ok(tensor) = model.tensor(&weight.name) {
            assert_eq!((tensor.rows(), tensor.columns()), (weight.rows, weight.columns));
            assert_eq!(
                tensor.bytes().len() as u64,
                model.piece_bytes(&tandem_model::Piece {
                    name: weight.name.clone(),
                    cut: tandem_model::Cut::Whole
                })
            );
        }
    }
    true
}

#[test]
fn damaged_gguf_headers() {
    const ROUNDS: usize = 10_000;
    for file in [llama(), hybrid()] {
        file.open().unwrap_or_else(|error| panic!("{error}"));
        let (header, original, mut rng) = (file.header().len(), file.bytes(), Rng::with_seed(1));
        let opened = (0..ROUNDS).filter(|_| {
            let mut bytes = original.clone();
            for _ in 0..rng.usize(1..4) {
                let (at, extreme) = (rng.usize(..header), rng.choice(EXTREMES).unwrap().to_le_bytes());
                match rng.u8(..5) {
                    0 => bytes[at] ^= 1 << rng.u8(..8),
                    1 => bytes[at] = rng.u8(..),
                    2 => bytes[at..][..4].copy_from_slice(&extreme[..4]),
                    3 => bytes[at..][..8].copy_from_slice(&extreme),
                    _ => bytes[at] = extreme[0],
                }
            }
            survives(gguf::open(&bytes))
        });
        assert!((ROUNDS / 200..ROUNDS / 2).contains(&opened.count()), "the damage is too much or too little");
    }
}

/// Most damage to bytes spoils a name. These files are well formed, and have the wrong sizes.
#[test]
fn extreme_gguf_sizes() {
    for file in [llama(), hybrid()] {
        let mut opened = 0;
        for extreme in EXTREMES {
            for key in file.keys.keys() {
                opened += usize::from(survives(file.clone().key(key, Key::Size(extreme as u32)).open()));
            }
            for (name, tensor) in &file.tensors {
                for dimension in 0..tensor.sizes.len() {
                    let mut tensor = tensor.clone();
                    tensor.sizes[dimension] = extreme as usize;
                    opened += usize::from(survives(file.clone().tensor(name, tensor).open()));
                }
            }
        }
        assert!(opened > 0);
    }
}

#[test]
fn reshaped_quantized_layers() {
    let names = ["gptq", "awq", "compressed_int4_zeros", "compressed_nvfp4", "compressed_fp8_rows"];
    for checkpoint in names.map(|name| Case::read(name).checkpoint()) {
        let mut refused = 0;
        for (name, array) in checkpoint.arrays.iter().filter(|(name, _)| name.contains("down_proj")) {
            let count: usize = array.shape.iter().product();
            let whole =
                (1..=count).filter(|rows| count.is_multiple_of(*rows)).map(|rows| vec![rows, count / rows]);
            for shape in whole.chain([vec![], vec![0, 8], vec![1, 1], vec![count], vec![1, 1, count]]) {
                let array = crate::checkpoint::Array::zeros(array.dtype, &shape);
                refused += usize::from(!survives(checkpoint.clone().array(name, array).open()));
            }
        }
        assert!(refused > 0);
    }
}
