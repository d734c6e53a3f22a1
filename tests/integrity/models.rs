//! Small models of seeded noise, written as users' files are.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Map, Value, json};
use tandem_kernels::random;
use tandem_model::{
    Attention, Delta, Experts, FeedForward, Format, Layer, Mixer, Model, ModelSpec, Rope, Weight,
};
use tempfile::TempDir;

pub const VOCAB: usize = 301;
const HIDDEN: usize = 256;
const WIDTH: usize = 256;
const POSITIONS: usize = 1 << 16;

pub fn hybrid(experts: bool) -> Arc<Model> {
    open(&[("model.gguf", hybrid_file(experts))], "model.gguf")
}

/// Two layers of DeltaNet and two of attention, in turn, with the formats of a Q4_K_M file.
pub fn hybrid_file(experts: bool) -> Vec<u8> {
    let attention = Attention {
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        bias: false,
        head_norms: true,
        gated: true,
        scale: 0.125,
    };
    let mixers =
        [Mixer::Delta(Delta { key_heads: 1, value_heads: 2, tiled: true }), Mixer::Attention(attention)];
    let feed_forward = match experts {
        true => FeedForward::Experts(Experts { count: 4, used: 2, width: WIDTH, shared_width: Some(WIDTH) }),
        false => FeedForward::Dense { width: WIDTH },
    };
    let layers = (0..4).map(|index| Layer { mixer: mixers[index % 2], feed_forward }).collect();
    let sizes = [
        ("block_count", 4),
        ("context_length", POSITIONS),
        ("embedding_length", HIDDEN),
        ("feed_forward_length", WIDTH),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 64),
        ("ssm.conv_kernel", Delta::TAPS),
        ("ssm.state_size", Delta::HEAD_DIM),
        ("ssm.group_count", 1),
        ("ssm.time_step_rank", 2),
        ("ssm.inner_size", 2 * Delta::HEAD_DIM),
        ("full_attention_interval", 2),
        ("expert_count", if experts { 4 } else { 0 }),
        ("expert_used_count", 2),
    ];
    let mut weights = shapes(layers);
    // A file holds attention's gates among its queries.
    weights.retain(|weight| {
        !["blk.1.attn_gate.weight", "blk.3.attn_gate.weight"].contains(&weight.name.as_str())
    });
    weights
        .iter_mut()
        .filter(|weight| weight.name.ends_with("attn_q.weight"))
        .for_each(|weight| weight.rows *= 2);
    gguf(if experts { "qwen35moe" } else { "qwen35" }, &sizes, &weights)
}

/// The weights of a model with these layers.
fn shapes(layers: Vec<Layer>) -> Vec<Weight> {
    let spec = ModelSpec {
        architecture: String::new(),
        hidden: HIDDEN,
        vocab: VOCAB,
        context: POSITIONS,
        norm_epsilon: 1e-6,
        rope: Rope::new(10_000.0, 64),
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        tied: false,
        layers,
    };
    spec.weights(0..spec.layers.len())
}

fn gguf(architecture: &str, sizes: &[(&str, usize)], weights: &[Weight]) -> Vec<u8> {
    let (word, long) =
        (|n: usize| (n as u32).to_le_bytes().to_vec(), |n: usize| (n as u64).to_le_bytes().to_vec());
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let key = |key: &str| text(&format!("{architecture}.{key}"));
    let mut file = vec![b"GGUF".to_vec(), word(3), long(weights.len()), long(sizes.len() + 2)];
    file.extend([text("general.architecture"), word(8), text(architecture)]);
    file.extend([key("attention.layer_norm_rms_epsilon"), word(6), 1e-6f32.to_le_bytes().to_vec()]);
    file.extend(sizes.iter().flat_map(|&(name, size)| [key(name), word(4), word(size)]));
    let (mut rng, mut data) = (Rng::with_seed(1), Vec::new());
    for weight in weights {
        let wide = ["down", "attn_v", "attn_qkv"].iter().any(|part| weight.name.contains(part));
        let tensor = random::weight(&mut rng, if wide { Format::Q6_K } else { Format::Q4_K }, weight);
        let kind = match tensor.format() {
            Format::Q4_K => 12,
            Format::Q6_K => 14,
            _ => 0,
        };
        file.extend([
            text(&weight.name),
            word(2),
            long(weight.columns),
            long(weight.rows),
            word(kind),
            long(data.len()),
        ]);
        data.extend_from_slice(tensor.bytes());
        data.resize(data.len().next_multiple_of(32), 0);
    }
    let mut file = file.concat();
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

/// A Llama of two layers, whose matrices are FP8 with a scale for each block of 128 by 128.
pub fn fp8() -> Arc<Model> {
    let config = json!({
        "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": 2,
        "num_attention_heads": 4, "vocab_size": VOCAB, "max_position_embeddings": POSITIONS, "rms_norm_eps": 1e-6,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    });
    let (mut rng, mut header, mut data) = (Rng::with_seed(1), Map::new(), Vec::new());
    let mut add = |name: String, dtype: &str, shape: &[usize], bytes: &[u8]| {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    };
    let ones = 1f32.to_le_bytes().repeat(HIDDEN);
    add("model.norm.weight".into(), "F32", &[HIDDEN], &ones);
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        add(
            name.into(),
            "BF16",
            &[VOCAB, HIDDEN],
            random::tensor(&mut rng, Format::BF16, VOCAB, HIDDEN).bytes(),
        );
    }
    for layer in ["model.layers.0", "model.layers.1"] {
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            add(format!("{layer}.{norm}.weight"), "F32", &[HIDDEN], &ones);
        }
        for part in
            ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]
        {
            // Codes of either sign up to 2, and scales near a fourteenth.
            let codes: Vec<u8> =
                (0..HIDDEN * HIDDEN).map(|_| rng.u8(0x20..=0x40) | rng.u8(..) & 0x80).collect();
            let scales: Vec<u8> = (0..4).flat_map(|_| ((0.5 + rng.f32()) / 14.0).to_le_bytes()).collect();
            add(format!("{layer}.{part}_proj.weight"), "F8_E4M3", &[HIDDEN, HIDDEN], &codes);
            add(format!("{layer}.{part}_proj.weight_scale_inv"), "F32", &[2, 2], &scales);
        }
    }
    let header = Value::from(header).to_string();
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    open(&[("config.json", config.to_string().into()), ("model.safetensors", weights)], "")
}

/// The model's maps outlive its files' names.
fn open(files: &[(&str, Vec<u8>)], name: &str) -> Arc<Model> {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    Arc::new(Model::open(&folder.path().join(name)).unwrap())
}
