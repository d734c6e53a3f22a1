//! From GGUF's keys to a [`ModelSpec`].

use super::{Metadata, Value};
use crate::arrange::missing;
use crate::family::{Family, Trait};
use crate::recipe::{Recipe, Recipes};
use crate::rope::Yarn;
use crate::{Attention, Delta, Error, Experts, FeedForward, Layer, Mixer, ModelSpec, Result, Rope, limits};

/// Keys that change the arithmetic when they are not zero, except in families with the trait that reads them.
const REFUSED: &[(&str, Option<Trait>)] = &[
    ("expert_count", Some(Trait::Experts)),
    ("expert_shared_feed_forward_length", Some(Trait::SharedExpert)),
    ("attention.scale", Some(Trait::Multipliers)),
    ("logit_scale", Some(Trait::Multipliers)),
    ("residual_scale", Some(Trait::Multipliers)),
    ("embedding_scale", Some(Trait::Multipliers)),
    ("attention.clamp_kqv", None),
    ("attention.max_alibi_bias", None),
    ("attn_logit_softcapping", None),
    ("final_logit_softcapping", None),
    ("rope.scaling.yarn_log_multiplier", None),
];

/// Keys that change the arithmetic when they are neither zero nor one.
const REFUSED_FACTORS: &[&str] = &[
    "expert_weights_scale",
    "expert_gating_func",
    "expert_group_count",
    "rope.scaling.attn_factor",
    "rope.scaling.yarn_ext_factor",
];

/// The keys under one architecture's prefix.
pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    pub family: &'static Family,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Self> {
        Ok(Self {
            metadata,
            family: Family::of_gguf(metadata.require("general.architecture", Value::text)?)?,
        })
    }

    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.family.architecture)
    }

    fn get<T>(&self, key: &str, read: fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.metadata.get(&self.name(key), read)
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.metadata.require(&self.name(key), Value::size)
    }

    /// Zero stands for a factor that is not set.
    fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.get(key, Value::float)?.filter(|&factor| factor != 0.0))
    }

    /// Refuses a number that is set and that `harmless` does not accept.
    fn refuse_unless(&self, key: &str, harmless: impl Fn(f32) -> bool) -> Result<()> {
        match self.factor(key)? {
            Some(value) if !harmless(value) => {
                Err(Error::Unsupported(format!("{} = {value}", self.name(key))))
            }
            _ => Ok(()),
        }
    }

    fn refuse_false(&self, key: &str) -> Result<()> {
        match self.get(key, Value::bool)? {
            Some(false) => Err(Error::Unsupported(format!("{} = false", self.name(key)))),
            _ => Ok(()),
        }
    }

    /// The model's layers, and with them those of its multi-token prediction head.
    pub fn layer_counts(&self) -> Result<(usize, usize)> {
        let all = self.size("block_count")?;
        let own = all.saturating_sub(self.get("nextn_predict_layers", Value::size)?.unwrap_or(0));
        limits::check_layer_count(own).map(|()| (own, all))
    }

    pub fn describe(&self, recipes: &mut Recipes) -> Result<ModelSpec> {
        let (hidden, context) = (self.size("embedding_length")?, self.size("context_length")?);
        let heads = self.size("attention.head_count")?;
        let head_dim = self.get("attention.key_length", Value::size)?.unwrap_or(hidden / heads.max(1));
        self.refuse_other_arithmetic(head_dim, context)?;
        let attention = Attention {
            heads,
            kv_heads: self.get("attention.head_count_kv", Value::size)?.unwrap_or(heads),
            head_dim,
            bias: recipes.contains_key("blk.0.attn_q.bias"),
            head_norms: self.family.has(Trait::HeadNorms),
            gated: self.family.has(Trait::Hybrid),
            scale: self.factor("attention.scale")?.unwrap_or((head_dim as f32).sqrt().recip()),
        };
        let feed_forward = self.feed_forward()?;
        let layers = self.mixers(attention)?.into_iter().map(|mixer| Layer { mixer, feed_forward }).collect();
        let epsilon = self.name("attention.layer_norm_rms_epsilon");
        Ok(ModelSpec {
            architecture: self.family.architecture.into(),
            hidden,
            vocab: recipes.get(ModelSpec::EMBEDDING).ok_or_else(|| missing(ModelSpec::EMBEDDING))?.rows,
            context,
            norm_epsilon: self.metadata.require(&epsilon, Value::float)?,
            rope: self.rope(head_dim, context, recipes.remove("rope_freqs.weight"))?,
            embedding_scale: self.factor("embedding_scale")?.unwrap_or(1.0),
            residual_scale: self.factor("residual_scale")?.unwrap_or(1.0),
            logit_scale: self.factor("logit_scale")?.map_or(1.0, f32::recip),
            tied: !recipes.contains_key(ModelSpec::HEAD),
            layers,
        })
    }

    fn refuse_other_arithmetic(&self, head_dim: usize, context: usize) -> Result<()> {
        for (key, reader) in REFUSED {
            self.refuse_unless(key, |_| reader.is_some_and(|reader| self.family.has(reader)))?;
        }
        REFUSED_FACTORS.iter().try_for_each(|key| self.refuse_unless(key, |value| value == 1.0))?;
        self.refuse_unless("attention.sliding_window", |window| window >= context as f32)?;
        self.refuse_unless("attention.value_length", |size| size == head_dim as f32)?;
        self.refuse_unless("rope.dimension_count", |size| {
            size == head_dim as f32 || self.family.has(Trait::Hybrid)
        })?;
        if self.family.has(Trait::Multipliers) {
            // Granite files say with this key whether there is any rope.
            self.refuse_false("rope.scaling.finetuned")?;
        }
        self.refuse_false("expert_weights_norm")?;
        self.refuse_false("attention.causal")
    }

    fn mixers(&self, attention: Attention) -> Result<Vec<Mixer>> {
        let (count, attention) = (self.layer_counts()?.0, Mixer::Attention(attention));
        if !self.family.has(Trait::Hybrid) {
            return Ok(vec![attention; count]);
        }
        let (key_heads, value_heads) = (self.size("ssm.group_count")?, self.size("ssm.time_step_rank")?);
        let head_dims = [self.size("ssm.state_size")?, self.size("ssm.inner_size")? / value_heads.max(1)];
        limits::check_delta_shape(head_dims, self.size("ssm.conv_kernel")?)?;
        let delta = Mixer::Delta(Delta { key_heads, value_heads, tiled: true });
        let listed = self.metadata.list(&self.name("attention.recurrent_layers"), Value::bool)?;
        let interval = self.get("full_attention_interval", Value::size)?.unwrap_or(Delta::INTERVAL);
        let recurrent = |index: usize| {
            let listed = listed.as_ref().and_then(|listed| listed.get(index).copied());
            listed.unwrap_or(!(index + 1).is_multiple_of(interval))
        };
        Ok((0..count).map(|index| if recurrent(index) { delta } else { attention }).collect())
    }

    fn feed_forward(&self) -> Result<FeedForward> {
        let width = |key| self.get(key, Value::size)?.map_or_else(|| self.size("feed_forward_length"), Ok);
        Ok(match self.get("expert_count", Value::size)?.unwrap_or(0) {
            0 => FeedForward::Dense { width: self.size("feed_forward_length")? },
            count => FeedForward::Experts(Experts {
                count,
                used: self.size("expert_used_count")?,
                width: width("expert_feed_forward_length")?,
                shared_width: (self.family.has(Trait::SharedExpert))
                    .then(|| width("expert_shared_feed_forward_length"))
                    .transpose()?,
            }),
        })
    }

    fn rope(&self, head_dim: usize, context: usize, divisors: Option<Recipe>) -> Result<Rope> {
        let dimensions = self.get("rope.dimension_count", Value::size)?.unwrap_or(head_dim);
        limits::check_rotary(dimensions, head_dim)?;
        let base = self.get("rope.freq_base", Value::float)?.unwrap_or(10_000.0);
        let mut rope = Rope::new(base, dimensions);
        if let Some(divisors) = divisors {
            divisors.check_shape("rope_freqs.weight", (1, dimensions / 2))?;
            let divisors = divisors.make()?.decode();
            rope = rope.divided(|pair| divisors[pair]);
        }
        let factor = self.factor("rope.scaling.factor")?.or(self.factor("rope.scale_linear")?).unwrap_or(1.0);
        let setting = |key: &str| self.get(&format!("rope.scaling.{key}"), Value::float);
        match self.get("rope.scaling.type", Value::text)?.unwrap_or("linear") {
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
}
