//! The one description of a model, whatever its family and file format.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::{Error, Result, Rope};

/// Above any real model, and low enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_DIM: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    pub architecture: String,
    pub hidden: usize,
    pub vocab: usize,
    /// The positions that the model was made for.
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    /// The output head is the embedding table.
    pub tied: bool,
    pub layers: Vec<Layer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mixer {
    Attention(Attention),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Queries, keys and values have a bias.
    pub bias: bool,
    /// Queries and keys are normalised per head.
    pub head_norms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FeedForward {
    /// SwiGLU.
    Dense { width: usize },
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

    /// `count` equal layers, if their sizes make sense.
    pub(crate) fn uniform_layers(count: usize, attention: Attention, width: usize) -> Result<Vec<Layer>> {
        let Attention { heads, kv_heads, head_dim, .. } = attention;
        check_size("layer count", count, MAX_LAYERS)?;
        check_size("head count", heads, MAX_SIZE / MAX_HEAD_DIM)?;
        check_size("feed-forward width", width, MAX_SIZE)?;
        ensure(kv_heads > 0 && heads.is_multiple_of(kv_heads), || {
            format!("{heads} heads cannot share {kv_heads} key-value heads evenly")
        })?;
        if !(1..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(16) {
            let known = format!("multiples of 16 up to {MAX_HEAD_DIM}");
            return Err(Error::Unknown { what: format!("the head size {head_dim}"), known });
        }
        Ok(vec![
            Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense { width } };
            count
        ])
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_size("hidden size", self.hidden, MAX_SIZE)?;
        check_size("vocabulary size", self.vocab, MAX_SIZE)?;
        check_size("context length", self.context, MAX_SIZE)?;
        ensure(self.norm_epsilon > 0.0 && self.norm_epsilon < 1.0, || {
            format!("the norm epsilon is {}, but must be between 0 and 1", self.norm_epsilon)
        })?;
        self.rope.check()
    }
}

fn check_size(what: &str, size: usize, most: usize) -> Result<()> {
    ensure((1..=most).contains(&size), || format!("the {what} is {size}, but must be from 1 to {most}"))
}

impl Layer {
    /// The full name of the tensor `part` in layer `index`.
    pub fn tensor_name(index: usize, part: &str) -> String {
        format!("blk.{index}.{part}")
    }

    /// What one token adds to this layer's cache: for each head, f16 keys and values, padded to a
    /// multiple of 64, and their checksums.
    pub fn kv_bytes(&self) -> usize {
        let Mixer::Attention(attention) = self.mixer;
        attention.kv_heads * (4 * attention.head_dim.next_multiple_of(64) + 8)
    }

    /// A bound on the values that one row has in scratch on its way through this layer.
    pub fn activations(&self, hidden: usize) -> usize {
        let Mixer::Attention(Attention { heads, kv_heads, head_dim, .. }) = self.mixer;
        let FeedForward::Dense { width } = self.feed_forward;
        3 * hidden + (3 * heads + 2 * kv_heads) * head_dim + 2 * width
    }

    fn weights(&self, index: usize, hidden: usize) -> Vec<Weight> {
        let Mixer::Attention(Attention { heads, kv_heads, head_dim, bias, head_norms }) = self.mixer;
        let FeedForward::Dense { width } = self.feed_forward;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let mut parts = vec![
            ("attn_norm.weight", 1, hidden),
            ("attn_q.weight", queries, hidden),
            ("attn_k.weight", keys, hidden),
            ("attn_v.weight", keys, hidden),
            ("attn_output.weight", hidden, queries),
            ("ffn_norm.weight", 1, hidden),
            ("ffn_gate.weight", width, hidden),
            ("ffn_up.weight", width, hidden),
            ("ffn_down.weight", hidden, width),
        ];
        if bias {
            parts.extend([("attn_q.bias", 1, queries), ("attn_k.bias", 1, keys), ("attn_v.bias", 1, keys)]);
        }
        if head_norms {
            parts.extend([("attn_q_norm.weight", 1, head_dim), ("attn_k_norm.weight", 1, head_dim)]);
        }
        let weight = |(part, rows, columns)| Weight { name: Self::tensor_name(index, part), rows, columns };
        parts.into_iter().map(weight).collect()
    }
}
