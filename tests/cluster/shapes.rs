//! GGUF files with real models' shapes and the Q4_K_M mix of types. Only the header is written, and the rest is a hole.

use std::io::Write;

use tandem_model::Format::{self, F32, Q4_K, Q6_K};
use tempfile::NamedTempFile;

pub struct Shape {
    architecture: &'static str,
    layers: usize,
    hidden: usize,
    width: usize,
    /// Query heads, key-value heads, and their size.
    heads: [usize; 3],
    vocab: usize,
    context: usize,
    /// Of DeltaNet, which has 16 key heads. With any, three layers in four are DeltaNet.
    value_heads: usize,
    /// All, and those that a token uses.
    experts: [usize; 2],
}

pub const QWEN_27B: Shape = Shape {
    architecture: "qwen35",
    layers: 64,
    hidden: 5120,
    width: 17_408,
    heads: [24, 4, 256],
    vocab: 248_320,
    context: 262_144,
    value_heads: 48,
    experts: [0, 0],
};
pub const QWEN_35B: Shape = Shape {
    architecture: "qwen35moe",
    layers: 40,
    hidden: 2048,
    width: 512,
    heads: [16, 2, 256],
    value_heads: 32,
    experts: [256, 8],
    ..QWEN_27B
};
pub const MIXTRAL: Shape = Shape {
    architecture: "llama",
    layers: 32,
    hidden: 4096,
    width: 14_336,
    heads: [32, 8, 128],
    vocab: 32_000,
    context: 32_768,
    value_heads: 0,
    experts: [8, 2],
};

type Tensor = (String, Vec<usize>, Format);

impl Shape {
    fn layer(&self, index: usize) -> Vec<Tensor> {
        let Self {
            layers,
            hidden,
            width,
            heads: [heads, kv_heads, size],
            value_heads,
            experts: [experts, _],
            ..
        } = *self;
        let hybrid = value_heads > 0;
        let more_bits = index < layers / 8 || index >= 7 * layers / 8 || (index - layers / 8) % 3 == 2;
        let wide = if more_bits { Q6_K } else { Q4_K };
        let mut tensors = Vec::new();
        let mut add = |name: &str, shape: &[usize], format| {
            let suffix = if matches!(name, "ssm_a" | "ssm_dt.bias") { "" } else { ".weight" };
            tensors.push((format!("blk.{index}.{name}{suffix}"), shape.into(), format));
        };
        add("attn_norm", &[hidden], F32);
        add(if hybrid { "post_attention_norm" } else { "ffn_norm" }, &[hidden], F32);
        if hybrid && index % 4 < 3 {
            let (values, channels) = (128 * value_heads, 128 * (32 + value_heads));
            add("attn_qkv", &[channels, hidden], wide);
            add("attn_gate", &[values, hidden], Q4_K);
            add("ssm_conv1d", &[channels, 4], F32);
            ["ssm_a", "ssm_dt.bias"].iter().for_each(|name| add(name, &[value_heads], F32));
            ["ssm_alpha", "ssm_beta"].iter().for_each(|name| add(name, &[value_heads, hidden], Q4_K));
            add("ssm_norm", &[128], F32);
            add("ssm_out", &[hidden, values], Q4_K);
        } else {
            add("attn_q", &[heads * size * (1 + usize::from(hybrid)), hidden], Q4_K);
            add("attn_k", &[kv_heads * size, hidden], Q4_K);
            add("attn_v", &[kv_heads * size, hidden], wide);
            add("attn_output", &[hidden, heads * size], Q4_K);
            if hybrid {
                ["attn_q_norm", "attn_k_norm"].iter().for_each(|name| add(name, &[size], F32));
            }
        }
        let kinds =
            [("", experts == 0, 1), ("_exps", experts > 0, experts), ("_shexp", experts > 0 && hybrid, 1)];
        for (suffix, _, count) in kinds.into_iter().filter(|kind| kind.1) {
            add(&format!("ffn_gate{suffix}"), &[count, width, hidden], Q4_K);
            add(&format!("ffn_up{suffix}"), &[count, width, hidden], Q4_K);
            add(&format!("ffn_down{suffix}"), &[count, hidden, width], wide);
            if !suffix.is_empty() {
                add(&format!("ffn_gate_inp{}", suffix.replace("_exps", "")), &[count, hidden], F32);
            }
        }
        tensors
    }

    fn keys(&self) -> Vec<(&'static str, usize)> {
        let [heads, kv_heads, size] = self.heads;
        let mut keys = vec![
            ("block_count", self.layers),
            ("context_length", self.context),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.width),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", size),
            ("expert_count", self.experts[0]),
            ("expert_used_count", self.experts[1]),
        ];
        if self.value_heads > 0 {
            keys.extend([
                ("rope.dimension_count", size / 4),
                ("ssm.conv_kernel", 4),
                ("ssm.state_size", 128),
            ]);
            keys.extend([("ssm.group_count", 16), ("ssm.time_step_rank", self.value_heads)]);
            keys.push(("ssm.inner_size", 128 * self.value_heads));
        }
        keys.retain(|key| key.1 > 0);
        keys
    }

    pub fn write(&self) -> NamedTempFile {
        let mut tensors = vec![
            ("token_embd.weight".into(), vec![self.vocab, self.hidden], Q4_K),
            ("output.weight".into(), vec![self.vocab, self.hidden], Q6_K),
            ("output_norm.weight".into(), vec![self.hidden], F32),
        ];
        tensors.extend((0..self.layers).flat_map(|index| self.layer(index)));

        let (word, long) = (
            |value: usize| (value as u32).to_le_bytes().to_vec(),
            |value: usize| (value as u64).to_le_bytes().to_vec(),
        );
        let text = |text: &str| [long(text.len()), text.into()].concat();
        let key = |name| text(&format!("{}.{name}", self.architecture));
        let mut parts = vec![b"GGUF".into(), word(3), long(tensors.len()), long(self.keys().len() + 2)];
        parts.extend([text("general.architecture"), word(8), text(self.architecture)]);
        parts.extend([key("attention.layer_norm_rms_epsilon"), word(6), 1e-6f32.to_le_bytes().into()]);
        parts.extend(self.keys().into_iter().flat_map(|(name, value)| [key(name), word(4), word(value)]));
        let mut size = 0;
        for (name, shape, format) in tensors {
            let code = [(F32, 0), (Q4_K, 12), (Q6_K, 14)].iter().find(|known| known.0 == format).unwrap().1;
            parts.extend([text(&name), word(shape.len())]);
            parts.extend(shape.iter().rev().map(|&length| long(length)).chain([word(code), long(size)]));
            size += format.size(1, shape.iter().product()).unwrap().next_multiple_of(32);
        }
        let (mut file, header) = (NamedTempFile::new().unwrap(), parts.concat());
        file.write_all(&header).unwrap();
        file.as_file().set_len((header.len().next_multiple_of(32) + size) as u64).unwrap();
        file
    }
}
