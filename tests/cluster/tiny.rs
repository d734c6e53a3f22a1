//! A Llama checkpoint of seeded noise. Its tokens are bytes, and it has no stop token.

use std::path::PathBuf;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const LAYERS: usize = 4;
/// Enough that an answer is still under way, however slowly a test reacts to its first token.
const POSITIONS: usize = 1 << 16;
const HIDDEN: usize = 128;
const KV_WIDTH: usize = 64;
const WIDTH: usize = 192;
const VOCAB: usize = 256;

pub struct Tiny(TempDir);

impl Tiny {
    pub fn new() -> Self {
        let tiny = Self(TempDir::new().unwrap());
        let config = json!({
            "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS,
            "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCAB,
            "max_position_embeddings": POSITIONS, "rms_norm_eps": 1e-5,
        });
        tiny.write("config.json", config.to_string());
        tiny.write("tokenizer.json", tokenizer().to_string());
        tiny.write("model.safetensors", weights("F32"));
        tiny
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns the file's path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.file(name), contents).unwrap();
        self.file(name).to_str().unwrap().into()
    }
}

fn tokenizer() -> Value {
    // Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
    let mut hidden = '\u{100}'..;
    let spell = |byte: u8| match byte {
        0x21..=0x7e | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => hidden.next().unwrap(),
    };
    let vocab: Map<_, _> =
        (0..=255).map(spell).zip(0..).map(|(token, id)| (token.into(), json!(id))).collect();
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

fn shapes() -> Vec<(String, Vec<usize>)> {
    let ends = [
        ("model.embed_tokens", vec![VOCAB, HIDDEN]),
        ("model.norm", vec![HIDDEN]),
        ("lm_head", vec![VOCAB, HIDDEN]),
    ];
    let layer = [
        ("input_layernorm", vec![HIDDEN]),
        ("self_attn.q_proj", vec![HIDDEN, HIDDEN]),
        ("self_attn.k_proj", vec![KV_WIDTH, HIDDEN]),
        ("self_attn.v_proj", vec![KV_WIDTH, HIDDEN]),
        ("self_attn.o_proj", vec![HIDDEN, HIDDEN]),
        ("post_attention_layernorm", vec![HIDDEN]),
        ("mlp.gate_proj", vec![WIDTH, HIDDEN]),
        ("mlp.up_proj", vec![WIDTH, HIDDEN]),
        ("mlp.down_proj", vec![HIDDEN, WIDTH]),
    ];
    let layers = (0..LAYERS)
        .flat_map(|index| layer.clone().map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape)));
    ends.map(|(name, shape)| (name.into(), shape)).into_iter().chain(layers).collect()
}

/// A safetensors file of `f32` values, which its header calls `dtype`.
pub fn weights(dtype: &str) -> Vec<u8> {
    let (mut rng, mut header, mut data) = (fastrand::Rng::with_seed(1), Map::new(), Vec::new());
    for (name, shape) in shapes() {
        let (start, mean) = (data.len(), if shape.len() == 1 { 1.0 } else { 0.0 });
        for _ in 0..shape.iter().product() {
            data.extend((mean + 0.4 * (rng.f32() - 0.5)).to_le_bytes());
        }
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(format!("{name}.weight"), entry);
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
