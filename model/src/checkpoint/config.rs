//! From `config.json` to a [`ModelSpec`].

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::family::{Family, Trait};
use crate::model::Tensors;
use crate::rope::Yarn;
use crate::{Attention, Error, FeedForward, Layer, Mixer, ModelSpec, Result, Rope, limits};

#[derive(Deserialize)]
pub(super) struct Config {
    model_type: String,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    partial_rotary_factor: Option<f32>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeSettings>,
    rope_parameters: Option<RopeSettings>,
}

#[derive(Clone, Default, Deserialize)]
struct RopeSettings {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    attention_factor: Option<f32>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Config {
    /// Looks at the family first, so that an unknown one is not reported as a missing field.
    pub fn parse(json: Value) -> Result<Self> {
        let model_type = json["model_type"].as_str();
        Family::of_checkpoint(model_type.ok_or_else(|| Error::Invalid("model_type is missing".into()))?)?;
        if !json["quantization_config"].is_null() {
            let method = &json["quantization_config"]["quant_method"];
            return Err(Error::Unsupported(format!("a quantized checkpoint (quant_method {method})")));
        }
        serde_json::from_value(json).map_err(|error| Error::Invalid(error.to_string()))
    }

    pub fn describe(&self, tensors: &Tensors) -> Result<ModelSpec> {
        self.refuse_other_arithmetic()?;
        let family = Family::of_checkpoint(&self.model_type)?;
        if [Trait::Multipliers, Trait::Hybrid].iter().any(|&other| family.has(other)) {
            return Err(Error::Unsupported(format!("a {} model in safetensors", self.model_type)));
        }
        let heads = self.num_attention_heads;
        let head_dim = self.head_dim.unwrap_or(self.hidden_size / heads.max(1));
        let attention = Attention {
            heads,
            kv_heads: self.num_key_value_heads.unwrap_or(heads),
            head_dim,
            bias: tensors.contains_key("blk.0.attn_q.bias"),
            head_norms: family.has(Trait::HeadNorms),
            gated: false,
            scale: (head_dim as f32).sqrt().recip(),
        };
        limits::check_layer_count(self.num_hidden_layers)?;
        limits::check_rotary(head_dim, head_dim)?;
        let feed_forward = FeedForward::Dense { width: self.intermediate_size };
        let layers = vec![Layer { mixer: Mixer::Attention(attention), feed_forward }; self.num_hidden_layers];
        let (rope, context) = self.rope(attention.head_dim)?;
        // Some fine-tunes say that they are tied and ship a head of their own, which is then the one to use.
        let same_head =
            tensors.get(ModelSpec::HEAD).is_none_or(|head| Some(head) == tensors.get(ModelSpec::EMBEDDING));
        Ok(ModelSpec {
            architecture: family.architecture.into(),
            hidden: self.hidden_size,
            vocab: self.vocab_size,
            context,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rope,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            tied: self.tie_word_embeddings == Some(true) && same_head,
            layers,
        })
    }

    fn refuse_other_arithmetic(&self) -> Result<()> {
        let windowed = match self.model_type.as_str() {
            "mistral" => true,
            _ => self.use_sliding_window == Some(true),
        };
        let window = self.sliding_window.filter(|&window| windowed && window < self.max_position_embeddings);
        let activation = self.hidden_act.as_deref().filter(|name| !["silu", "swish"].contains(name));
        let rotary = self.partial_rotary_factor.filter(|&factor| factor != 1.0);
        let refused = (window.map(|window| format!("sliding_window = {window}")))
            .or(activation.map(|name| format!("hidden_act = {name:?}")))
            .or(rotary.map(|factor| format!("partial_rotary_factor = {factor}")));
        refused.map_or(Ok(()), |setting| Err(Error::Unsupported(setting)))
    }

    /// The rope, and the context that it reaches.
    fn rope(&self, dimensions: usize) -> Result<(Rope, usize)> {
        let settings = self.rope_scaling.clone().or_else(|| self.rope_parameters.clone()).unwrap_or_default();
        let harmless = |key: &str, value: &Value| {
            value.is_null()
                || (key == "partial_rotary_factor" && *value == 1.0)
                || (key == "truncate" && *value == true)
        };
        if let Some((key, value)) = settings.others.iter().find(|(key, value)| !harmless(key, value)) {
            return Err(Error::Unsupported(format!("the rope setting {key:?} = {value}")));
        }
        let need = |value: Option<f32>, name| {
            value.ok_or_else(|| Error::Invalid(format!("rope scaling needs {name}")))
        };
        let factor = need(settings.factor, "factor");
        let mut context = self.max_position_embeddings;
        let original_context = settings.original_max_position_embeddings.unwrap_or(context as f32);
        let base = settings.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let rope = Rope::new(base, dimensions);
        let rope = match settings.rope_type.or(settings.older_type).as_deref().unwrap_or("default") {
            "default" => rope,
            "linear" => factor.map(|factor| rope.divided(|_| factor))?,
            "llama3" => {
                let low = need(settings.low_freq_factor, "low_freq_factor")?;
                rope.llama3(
                    factor?,
                    low,
                    need(settings.high_freq_factor, "high_freq_factor")?,
                    original_context,
                )
            }
            "yarn" => {
                let yarn = Yarn {
                    factor: factor?,
                    original_context,
                    beta_fast: settings.beta_fast.unwrap_or(Yarn::BETA_FAST),
                    beta_slow: settings.beta_slow.unwrap_or(Yarn::BETA_SLOW),
                    magnitude: settings.attention_factor,
                };
                context = context.max((original_context * yarn.factor) as usize);
                rope.yarn(base, &yarn)
            }
            other => return Err(Error::Unsupported(format!("the rope scaling {other:?}"))),
        };
        Ok((rope, context))
    }
}
