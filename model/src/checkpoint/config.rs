//! From `config.json` to a [`ModelSpec`].

use serde::Deserialize;
use serde_json::{Value, json};

use super::rope::RopeSettings;
use crate::error::ensure;
use crate::family::{Family, Trait};
use crate::recipe::Recipes;
use crate::{Attention, Delta, Error, Experts, FeedForward, Layer, Mixer, ModelSpec, Result, Rope, limits};

#[derive(Deserialize)]
pub(super) struct Config {
    hidden_size: usize,
    intermediate_size: Option<usize>,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,

    partial_rotary_factor: Option<f64>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeSettings>,
    rope_parameters: Option<RopeSettings>,

    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    shared_expert_intermediate_size: Option<usize>,

    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<usize>,
    linear_num_key_heads: Option<usize>,
    linear_num_value_heads: Option<usize>,
    linear_key_head_dim: Option<usize>,
    linear_value_head_dim: Option<usize>,
    linear_conv_kernel_dim: Option<usize>,

    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

/// What transformers takes for a field that is left out, where that differs among model types.
fn defaults(model_type: &str) -> Value {
    match model_type {
        "mixtral" => json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6}),
        "qwen3_moe" => json!({"norm_topk_prob": false, "sliding_window": 4096}),
        _ => json!({"sliding_window": 4096}),
    }
}

/// Fields that change the arithmetic unless they have one of these values.
fn fixed_fields() -> [(&'static str, Value); 8] {
    [
        ("hidden_act", json!(["silu", "swish"])),
        ("output_gate_type", json!(["silu", "swish"])),
        ("attn_output_gate", json!([true])),
        ("norm_topk_prob", json!([true])),
        ("decoder_sparse_step", json!([1])),
        ("mlp_only_layers", json!([[]])),
        ("is_causal", json!([true])),
        ("use_bidirectional_attention", json!([false])),
    ]
}

fn need(value: Option<usize>, field: &str) -> Result<usize> {
    value.ok_or_else(|| Error::Invalid(format!("{field} is missing")))
}

impl Config {
    /// Looks at the family first, so that an unknown one is not reported as a missing field.
    pub fn parse(json: &Value) -> Result<(&'static Family, Self)> {
        let model_type = json["model_type"].as_str();
        let model_type = model_type.ok_or_else(|| Error::Invalid("model_type is missing".into()))?;
        let (family, mut fields) = (Family::of_checkpoint(model_type)?, defaults(model_type));
        for (field, value) in json["text_config"].as_object().or(json.as_object()).into_iter().flatten() {
            fields[field] = value.clone();
        }
        if json["tie_word_embeddings"] == true {
            fields["tie_word_embeddings"] = true.into();
        }
        for (field, allowed) in fixed_fields() {
            let value = &fields[field];
            if !value.is_null() && allowed.as_array().is_some_and(|allowed| !allowed.contains(value)) {
                return Err(Error::Unsupported(format!("{field} = {value}")));
            }
        }
        let config: Self =
            serde_path_to_error::deserialize(fields).map_err(|error| Error::Invalid(error.to_string()))?;
        let windowed =
            ["mistral", "mixtral"].contains(&model_type) || config.use_sliding_window == Some(true);
        match config.sliding_window.filter(|_| windowed) {
            Some(window) if window < config.max_position_embeddings => {
                Err(Error::Unsupported(format!("sliding_window = {window}")))
            }
            _ => Ok((family, config)),
        }
    }

    pub fn says_tied(&self) -> bool {
        self.tie_word_embeddings == Some(true)
    }

    pub fn describe(&self, family: &Family, recipes: &Recipes, tied: bool) -> Result<ModelSpec> {
        let heads = self.num_attention_heads;
        let head_dim = self.head_dim.unwrap_or(self.hidden_size / heads.max(1));
        let multiplier = |value: Option<f32>| family.has(Trait::Multipliers).then(|| value.unwrap_or(1.0));
        let attention = Attention {
            heads,
            kv_heads: self.num_key_value_heads.unwrap_or(heads),
            head_dim,
            bias: recipes.contains_key("blk.0.attn_q.bias"),
            head_norms: family.has(Trait::HeadNorms),
            gated: family.has(Trait::Hybrid),
            scale: multiplier(self.attention_multiplier).unwrap_or((head_dim as f32).sqrt().recip()),
        };
        let (mixers, feed_forward) = (self.mixers(family, attention)?, self.feed_forward(family)?);
        let (rope, context) = self.rope(family, head_dim)?;
        Ok(ModelSpec {
            architecture: family.architecture.into(),
            hidden: self.hidden_size,
            vocab: self.vocab_size,
            context,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rope,
            embedding_scale: multiplier(self.embedding_multiplier).unwrap_or(1.0),
            residual_scale: multiplier(self.residual_multiplier).unwrap_or(1.0),
            logit_scale: multiplier(self.logits_scaling).map_or(1.0, f32::recip),
            tied,
            layers: mixers.into_iter().map(|mixer| Layer { mixer, feed_forward }).collect(),
        })
    }

    fn mixers(&self, family: &Family, attention: Attention) -> Result<Vec<Mixer>> {
        let (count, attention) = (self.num_hidden_layers, Mixer::Attention(attention));
        limits::check_layer_count(count)?;
        let delta = family.has(Trait::Hybrid).then(|| self.delta()).transpose()?.map(Mixer::Delta);
        let Some(types) = &self.layer_types else {
            let interval = self.full_attention_interval.unwrap_or(Delta::INTERVAL);
            let mixer = |index: usize| delta.filter(|_| !index.is_multiple_of(interval)).unwrap_or(attention);
            return Ok((1..=count).map(mixer).collect());
        };
        ensure(types.len() == count, || format!("layer_types lists {} of {count} layers", types.len()))?;
        let mixer = |kind: &String| match (kind.as_str(), delta) {
            ("full_attention", _) => Ok(attention),
            ("linear_attention", Some(delta)) => Ok(delta),
            _ => Err(Error::Unsupported(format!("the layer type {kind:?}"))),
        };
        types.iter().map(mixer).collect()
    }

    fn delta(&self) -> Result<Delta> {
        let head_dims = [self.linear_key_head_dim, self.linear_value_head_dim];
        let taps = self.linear_conv_kernel_dim.unwrap_or(Delta::TAPS);
        limits::check_delta_shape(head_dims.map(|size| size.unwrap_or(Delta::HEAD_DIM)), taps)?;
        Ok(Delta {
            key_heads: need(self.linear_num_key_heads, "linear_num_key_heads")?,
            value_heads: need(self.linear_num_value_heads, "linear_num_value_heads")?,
            tiled: false,
        })
    }

    fn feed_forward(&self, family: &Family) -> Result<FeedForward> {
        let Some(count) = self.num_local_experts.or(self.num_experts).filter(|_| family.has(Trait::Experts))
        else {
            return Ok(FeedForward::Dense { width: need(self.intermediate_size, "intermediate_size")? });
        };
        let shared_width = || need(self.shared_expert_intermediate_size, "shared_expert_intermediate_size");
        Ok(FeedForward::Experts(Experts {
            count,
            used: need(self.num_experts_per_tok, "num_experts_per_tok")?,
            width: need(self.moe_intermediate_size.or(self.intermediate_size), "intermediate_size")?,
            shared_width: family.has(Trait::SharedExpert).then(shared_width).transpose()?,
        }))
    }

    /// The rope, and the context that it reaches.
    fn rope(&self, family: &Family, head_dim: usize) -> Result<(Rope, usize)> {
        let settings = self.rope_scaling.clone().or_else(|| self.rope_parameters.clone()).unwrap_or_default();
        let share = match settings.partial_rotary_factor.or(self.partial_rotary_factor) {
            share if family.has(Trait::Hybrid) => share.unwrap_or(0.25),
            None | Some(1.0) => 1.0,
            Some(share) => return Err(Error::Unsupported(format!("partial_rotary_factor = {share}"))),
        };
        let dimensions = (head_dim as f64 * share) as usize;
        limits::check_rotary(dimensions, head_dim)?;
        let base = settings.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        settings.describe(base, dimensions, self.max_position_embeddings)
    }
}
