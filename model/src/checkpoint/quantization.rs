//! What a config's `quantization_config` says that the tensors cannot.

use serde_json::{Value, json};

use super::floats::FP8_BLOCK;
use crate::{Error, Result};

const METHODS: &str = "fp8, modelopt, compressed-tensors, gptq, awq, auto-round";

/// Which eight codes share a word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    /// Eight inputs, with the tensor stored row by row.
    Rows,
    /// Eight inputs, with the tensor transposed. Zero points are stored less `zero_offset`.
    Gptq { zero_offset: u8 },
    /// Eight outputs.
    Awq,
}

#[derive(Clone, Copy)]
pub(super) struct Quantization {
    /// That of tensors named `qweight`.
    pub packing: Option<Packing>,
}

impl Quantization {
    pub fn parse(config: &Value) -> Result<Self> {
        let mut places =
            [config, &config["text_config"]].map(|config| &config["quantization_config"]).into_iter();
        let settings = Settings(places.find(|settings| !settings.is_null()).unwrap_or(&Value::Null));
        settings.allow("weight_block_size", &[json!([FP8_BLOCK, FP8_BLOCK])])?;
        let packing = match settings.0["quant_method"].as_str() {
            None | Some("fp8" | "modelopt") => None,
            Some("compressed-tensors") => settings.check_compressed_tensors().map(|()| None)?,
            Some("gptq") => Some(settings.gptq()?),
            Some("awq") => Some(settings.awq()?),
            Some("auto-round") => settings.auto_round(),
            Some(other) => {
                return Err(Error::Unknown {
                    what: format!("quant_method = {other:?}"),
                    known: METHODS.into(),
                });
            }
        };
        Ok(Self { packing })
    }
}

#[derive(Clone, Copy)]
struct Settings<'a>(&'a Value);

impl Settings<'_> {
    /// Refuses a setting that is present and is none of `allowed`.
    fn allow(self, key: &str, allowed: &[Value]) -> Result<()> {
        let value = &self.0[key];
        if value.is_null() || allowed.contains(value) {
            return Ok(());
        }
        let known = allowed.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
        Err(Error::Unknown { what: format!("the quantization setting {key} = {value}"), known })
    }

    fn gptq(self) -> Result<Packing> {
        if self.0["static_groups"] != true && self.0["group_size"] != -1 {
            self.allow("desc_act", &[json!(false)])?;
        }
        let keys = ["checkpoint_format", "format"];
        keys.iter().try_for_each(|key| self.allow(key, &[json!("gptq"), json!("gptq_v2")]))?;
        let format = keys.iter().find_map(|key| self.0[key].as_str());
        Ok(Packing::Gptq { zero_offset: u8::from(format != Some("gptq_v2")) })
    }

    fn awq(self) -> Result<Packing> {
        let gemm = [json!("gemm"), json!("GEMM")];
        ["version", "format"].iter().try_for_each(|key| self.allow(key, &gemm)).map(|()| Packing::Awq)
    }

    fn auto_round(self) -> Option<Packing> {
        match self.0["packing_format"].as_str()? {
            "auto_round:auto_gptq" => Some(Packing::Gptq { zero_offset: 1 }),
            "auto_round" | "auto_round:gptqmodel" => Some(Packing::Gptq { zero_offset: 0 }),
            "auto_round:auto_awq" => Some(Packing::Awq),
            _ => None,
        }
    }

    fn check_compressed_tensors(self) -> Result<()> {
        self.allow("transform_config", &[json!({})])?;
        self.allow("moe_sparsity_config", &[json!({})])?;
        for group in self.0["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
            let weights = Settings(&group["weights"]);
            let float = weights.0["type"] == "float";
            weights.allow("type", &[json!("int"), json!("float")])?;
            weights.allow("num_bits", &[json!(4), json!(8)][..1 + usize::from(float)])?;
            weights.allow("actorder", &[json!(false), json!("weight"), json!("static")])?;
            weights.allow("block_structure", &[json!([FP8_BLOCK, FP8_BLOCK])])?;
        }
        Ok(())
    }
}
