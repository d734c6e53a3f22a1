//! The rope settings of `config.json`.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::rope::Yarn;
use crate::{Error, Result, Rope};

/// These share out the pairs among time, height and width, which in text all have the token's position.
const IMAGE_SETTINGS: [&str; 2] = ["mrope_section", "mrope_interleaved"];

#[derive(Clone, Default, Deserialize)]
pub(super) struct RopeSettings {
    pub rope_theta: Option<f32>,
    pub partial_rotary_factor: Option<f64>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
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

impl RopeSettings {
    /// The rope, and the context that it reaches.
    pub fn describe(self, base: f32, dimensions: usize, mut context: usize) -> Result<(Rope, usize)> {
        let harmless = |key: &str, value: &Value| {
            value.is_null() || IMAGE_SETTINGS.contains(&key) || (key == "truncate" && *value == true)
        };
        if let Some((key, value)) = self.others.iter().find(|(key, value)| !harmless(key, value)) {
            return Err(Error::Unsupported(format!("the rope setting {key:?} = {value}")));
        }
        let need = |value: Option<f32>, name| {
            value.ok_or_else(|| Error::Invalid(format!("rope scaling needs {name}")))
        };
        let factor = need(self.factor, "factor");
        let original_context = self.original_max_position_embeddings.unwrap_or(context as f32);
        let rope = Rope::new(base, dimensions);
        let rope = match self.rope_type.or(self.older_type).as_deref().unwrap_or("default") {
            "default" => rope,
            "linear" => factor.map(|factor| rope.divided(|_| factor))?,
            "llama3" => {
                let low = need(self.low_freq_factor, "low_freq_factor")?;
                rope.llama3(factor?, low, need(self.high_freq_factor, "high_freq_factor")?, original_context)
            }
            "yarn" => {
                let yarn = Yarn {
                    factor: factor?,
                    original_context,
                    beta_fast: self.beta_fast.unwrap_or(Yarn::BETA_FAST),
                    beta_slow: self.beta_slow.unwrap_or(Yarn::BETA_SLOW),
                    magnitude: self.attention_factor,
                };
                context = context.max((original_context * yarn.factor) as usize);
                rope.yarn(base, &yarn)
            }
            other => return Err(Error::Unsupported(format!("the rope scaling {other:?}"))),
        };
        Ok((rope, context))
    }
}
