//! From GGUF's keys to a [`ModelSpec`].

use std::collections::BTreeMap;

use super::{Metadata, Value};
use crate::error::ensure;
use crate::family::Family;
use crate::model::Tensors;
use crate::rope::Yarn;
use crate::{Attention, Error, Layer, Model, ModelSpec, Result, Rope, Source, Tensor};

/// Keys that change the arithmetic when they are not zero.
const REFUSED: &[&str] = &[
    "expert_count",
    "attention.scale",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logit_scale",
    "residual_scale",
    "embedding_scale",
    "rope.scaling.attn_factor",
    "rope.scaling.yarn_log_multiplier",
];

/// The keys under one architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    fn get<T>(&self, key: &str, read: fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.prefix), read)
    }

    fn require<T>(&self, key: &str, read: fn(&'a Value) -> Option<T>) -> Result<T> {
        self.metadata.require(&format!("{}.{key}", self.prefix), read)
    }

    /// Refuses a size that is present and that `harmless` does not accept.
    fn refuse_unless(&self, key: &str, harmless: impl Fn(f32) -> bool) -> Result<()> {
        match self.get(key, Value::float)? {
            Some(value) if !harmless(value) => {
                Err(Error::Unsupported(format!("{}.{key} = {value}", self.prefix)))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn describe(metadata: Metadata, mut tensors: Tensors) -> Result<Model> {
    if metadata.get("split.count", Value::size)?.is_some_and(|count| count > 1) {
        return Err(Error::Unsupported("a GGUF file in several parts".into()));
    }
    let family = Family::of_gguf(metadata.require("general.architecture", Value::text)?)?;
    let keys = Keys { metadata: &metadata, prefix: family.architecture };
    let hidden = keys.require("embedding_length", Value::size)?;
    let context = keys.require("context_length", Value::size)?;
    let heads = keys.require("attention.head_count", Value::size)?;
    let head_dim = keys.get("attention.key_length", Value::size)?.unwrap_or(hidden / heads.max(1));

    REFUSED.iter().try_for_each(|key| keys.refuse_unless(key, |value| value == 0.0))?;
    keys.refuse_unless("attention.sliding_window", |window| window == 0.0 || window >= context as f32)?;
    keys.refuse_unless("attention.value_length", |size| size == head_dim as f32)?;
    keys.refuse_unless("rope.dimension_count", |size| size == head_dim as f32)?;
    if keys.get("attention.causal", Value::bool)? == Some(false) {
        return Err(Error::Unsupported("attention that is not causal".into()));
    }

    let attention = Attention {
        heads,
        kv_heads: keys.get("attention.head_count_kv", Value::size)?.unwrap_or(heads),
        head_dim,
        bias: tensors.contains_key("blk.0.attn_q.bias"),
        head_norms: family.head_norms,
        gated: false,
        scale: (head_dim as f32).sqrt().recip(),
    };
    let count = keys.require("block_count", Value::size)?;
    let layers =
        ModelSpec::uniform_layers(count, attention, keys.require("feed_forward_length", Value::size)?)?;
    let embedding = tensors.get(ModelSpec::EMBEDDING);
    let spec = ModelSpec {
        architecture: family.architecture.into(),
        hidden,
        vocab: embedding.ok_or_else(|| Error::Invalid("the file has no embedding table".into()))?.rows(),
        context,
        norm_epsilon: keys.require("attention.layer_norm_rms_epsilon", Value::float)?,
        rope: rope(&keys, head_dim, context, tensors.remove("rope_freqs.weight"))?,
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        tied: !tensors.contains_key(ModelSpec::HEAD),
        layers,
    };
    let mut adjacent_pairs = BTreeMap::new();
    if family.gguf_pairs_adjacent {
        for part in ["attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"] {
            adjacent_pairs.extend((0..count).map(|index| (Layer::tensor_name(index, part), head_dim)));
        }
    }
    Ok(Model { spec, source: Source::Gguf(metadata), tensors, adjacent_pairs })
}

fn rope(keys: &Keys, dimensions: usize, context: usize, divisors: Option<Tensor>) -> Result<Rope> {
    let base = keys.get("rope.freq_base", Value::float)?.unwrap_or(10_000.0);
    let mut rope = Rope::new(base, dimensions);
    if let Some(divisors) = divisors {
        ensure((divisors.rows(), divisors.columns()) == (1, dimensions / 2), || {
            format!("rope_freqs.weight must hold {} values", dimensions / 2)
        })?;
        let divisors = divisors.decode();
        rope = rope.divided(|pair| divisors[pair]);
    }
    let factor =
        keys.get("rope.scaling.factor", Value::float)?.or(keys.get("rope.scale_linear", Value::float)?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    let setting = |key: &str| keys.get(&format!("rope.scaling.{key}"), Value::float);
    match keys.get("rope.scaling.type", Value::text)?.unwrap_or("linear") {
        "none" => Ok(rope),
        "linear" => Ok(rope.divided(|_| factor)),
        "yarn" => {
            let yarn = Yarn {
                factor,
                original_context: setting("original_context_length")?.unwrap_or(context as f32),
                beta_fast: setting("yarn_beta_fast")?.unwrap_or(Yarn::BETA_FAST),
                beta_slow: setting("yarn_beta_slow")?.unwrap_or(Yarn::BETA_SLOW),
                magnitude: setting("yarn_attn_factor")?,
            };
            Ok(rope.yarn(base, &yarn))
        }
        other => Err(Error::Unsupported(format!("the rope scaling {other:?}"))),
    }
}
