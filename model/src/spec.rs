//! The one description of a model, whatever its family and file format.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Rope;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    pub architecture: String,
    pub hidden: usize,
    pub vocab: usize,
    /// The positions that the model was made for.
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    /// Multiplies the embedding.
    pub embedding_scale: f32,
    /// Multiplies what each block adds to the residual.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// The output head is the embedding table.
    pub tied: bool,
    pub layers: Vec<Layer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mixer {
    Attention(Attention),
    Delta(Delta),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Queries, keys and values have a bias.
    pub bias: bool,
    /// Queries and keys are normalised per head.
    pub head_norms: bool,
    /// The result is multiplied by the sigmoid of a fourth projection.
    pub gated: bool,
    /// Multiplies the scores.
    pub scale: f32,
}

/// Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Delta {
    pub key_heads: usize,
    pub value_heads: usize,
    /// Value heads are in GGUF's order, which goes through the key heads again and again. Restoring the
    /// checkpoint's order would cut through the blocks of the output matrix.
    pub tiled: bool,
}

impl Delta {
    /// Of keys and of values.
    pub const HEAD_DIM: usize = 128;
    /// The positions that the convolution covers.
    pub const TAPS: usize = 4;
    /// Unless a file says otherwise, one layer in this many is attention.
    pub(crate) const INTERVAL: usize = 4;

    /// Queries, keys and values together.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * Self::HEAD_DIM
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        if self.tiled {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }
}

/// SwiGLU experts. A row takes those with the largest router logits, weighted by the softmax over just these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
    /// A multiple of 32, as is the hidden size.
    pub width: usize,
    /// The width of one more expert, which every row takes, weighted by the sigmoid of its own logit.
    pub shared_width: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FeedForward {
    /// SwiGLU.
    Dense {
        width: usize,
    },
    Experts(Experts),
}

/// A tensor that the spec calls for. A vector has one row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weight {
    pub name: String,
    pub rows: usize,
    pub columns: usize,
}

impl ModelSpec {
    pub const EMBEDDING: &str = "token_embd.weight";
    pub const HEAD_NORM: &str = "output_norm.weight";
    pub(crate) const HEAD: &str = "output.weight";

    /// The name of the matrix that makes logits.
    pub fn head(&self) -> &'static str {
        if self.tied { Self::EMBEDDING } else { Self::HEAD }
    }

    /// Every tensor that a stage with these layers needs, each once. The first layer brings the embedding
    /// and the last the output head.
    pub fn weights(&self, layers: Range<usize>) -> Vec<Weight> {
        let weight = |name: &str, rows| Weight { name: name.into(), rows, columns: self.hidden };
        let (first, last) = (layers.start == 0, layers.end == self.layers.len());
        let mut weights = Vec::from_iter(first.then(|| weight(Self::EMBEDDING, self.vocab)));
        weights.extend(layers.flat_map(|index| self.layers[index].weights(index, self.hidden)));
        if last {
            weights.push(weight(Self::HEAD_NORM, 1));
            weights.extend((!first || !self.tied).then(|| weight(self.head(), self.vocab)));
        }
        weights
    }
}

impl Layer {
    /// The full name of the tensor `part` in layer `index`.
    pub fn tensor_name(index: usize, part: &str) -> String {
        format!("blk.{index}.{part}")
    }

    pub(crate) fn weights(&self, index: usize, hidden: usize) -> Vec<Weight> {
        Self::parts(Some(self.mixer), Some(self.feed_forward), hidden)
            .map(|(part, rows, columns)| Weight { name: Self::tensor_name(index, part), rows, columns })
            .collect()
    }

    /// The tensors of a layer with these blocks.
    pub(crate) fn parts(
        mixer: Option<Mixer>,
        feed_forward: Option<FeedForward>,
        hidden: usize,
    ) -> impl Iterator<Item = Part> + Clone {
        let mixer = mixer.map(|mixer| ("attn_norm.weight", mixer.parts(hidden)));
        let feed_forward = feed_forward.map(|block| ("ffn_norm.weight", block.parts(hidden)));
        let blocks = mixer.into_iter().chain(feed_forward);
        blocks.flat_map(move |(norm, parts)| [(norm, 1, hidden)].into_iter().chain(parts))
    }
}

/// A tensor's name within its layer, its rows and its columns.
pub(crate) type Part = (&'static str, usize, usize);

impl Mixer {
    /// The heads of keys, and how many heads of the result read each.
    pub(crate) fn groups(self) -> (usize, usize) {
        match self {
            Self::Attention(Attention { heads, kv_heads, .. }) => (kv_heads, heads / kv_heads),
            Self::Delta(Delta { key_heads, value_heads, .. }) => (key_heads, value_heads / key_heads),
        }
    }

    pub(crate) fn head_dim(self) -> usize {
        if let Self::Attention(attention) = self { attention.head_dim } else { Delta::HEAD_DIM }
    }

    fn parts(self, hidden: usize) -> Vec<Part> {
        match self {
            Self::Attention(Attention { heads, kv_heads, head_dim, bias, head_norms, gated, .. }) => {
                let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
                let parts = [
                    (true, ("attn_q.weight", queries, hidden)),
                    (true, ("attn_k.weight", keys, hidden)),
                    (true, ("attn_v.weight", keys, hidden)),
                    (true, ("attn_output.weight", hidden, queries)),
                    (gated, ("attn_gate.weight", queries, hidden)),
                    (bias, ("attn_q.bias", 1, queries)),
                    (bias, ("attn_k.bias", 1, keys)),
                    (bias, ("attn_v.bias", 1, keys)),
                    (head_norms, ("attn_q_norm.weight", 1, head_dim)),
                    (head_norms, ("attn_k_norm.weight", 1, head_dim)),
                ];
                parts.into_iter().filter_map(|(present, part)| present.then_some(part)).collect()
            }
            Self::Delta(delta) => {
                let (heads, values) = (delta.value_heads, delta.value_heads * Delta::HEAD_DIM);
                vec![
                    ("attn_qkv.weight", delta.channels(), hidden),
                    ("attn_gate.weight", values, hidden),
                    ("ssm_alpha.weight", heads, hidden),
                    ("ssm_beta.weight", heads, hidden),
                    ("ssm_conv1d.weight", delta.channels(), Delta::TAPS),
                    ("ssm_a", 1, heads),
                    ("ssm_dt.bias", 1, heads),
                    ("ssm_norm.weight", 1, Delta::HEAD_DIM),
                    ("ssm_out.weight", hidden, values),
                ]
            }
        }
    }
}

impl FeedForward {
    /// The experts' matrices are stacked, one below the other.
    fn parts(self, hidden: usize) -> Vec<Part> {
        let swiglu = |[gate, up, down]: [&'static str; 3], count: usize, width: usize| {
            vec![(gate, count * width, hidden), (up, count * width, hidden), (down, count * hidden, width)]
        };
        match self {
            Self::Dense { width } => {
                swiglu(["ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"], 1, width)
            }
            Self::Experts(Experts { count, width, shared_width, .. }) => {
                let mut parts = swiglu(
                    ["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"],
                    count,
                    width,
                );
                parts.push(("ffn_gate_inp.weight", count, hidden));
                if let Some(width) = shared_width {
                    parts.extend(swiglu(
                        ["ffn_gate_shexp.weight", "ffn_up_shexp.weight", "ffn_down_shexp.weight"],
                        1,
                        width,
                    ));
                    parts.push(("ffn_gate_inp_shexp.weight", 1, hidden));
                }
                parts
            }
        }
    }
}
