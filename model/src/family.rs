//! The model families, as data.

use crate::{Error, Result};

pub(crate) struct Family {
    /// `general.architecture` in GGUF.
    pub architecture: &'static str,
    /// `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    traits: &'static [Trait],
}

/// How a family differs from the plainest transformer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trait {
    /// Queries and keys are normalised per head.
    HeadNorms,
    /// GGUF stores each head's query and key rows so that rope turns adjacent pairs.
    AdjacentPairs,
    /// Most layers are Gated DeltaNet. The others have gated attention, with rope on a part of each head.
    Hybrid,
    /// In a checkpoint, every norm but DeltaNet's multiplies by one more than its weight.
    OffsetNorms,
    /// The feed-forward blocks are experts if the settings count any.
    Experts,
    SharedExpert,
    /// The embedding, the attention scores, each block's result and the logits are scaled.
    Multipliers,
}

use Trait::*;

const fn family(
    architecture: &'static str,
    model_types: &'static [&'static str],
    traits: &'static [Trait],
) -> Family {
    Family { architecture, model_types, traits }
}

const FAMILIES: &[Family] = &[
    family("llama", &["llama", "mistral", "mixtral"], &[AdjacentPairs, Experts]),
    family("qwen2", &["qwen2"], &[]),
    family("qwen3", &["qwen3"], &[HeadNorms]),
    family("qwen3moe", &["qwen3_moe"], &[HeadNorms, Experts]),
    family("qwen35", &["qwen3_5", "qwen3_5_text"], &[HeadNorms, Hybrid, OffsetNorms]),
    family(
        "qwen35moe",
        &["qwen3_5_moe", "qwen3_5_moe_text"],
        &[HeadNorms, Hybrid, OffsetNorms, Experts, SharedExpert],
    ),
    family("granite", &["granite"], &[AdjacentPairs, Multipliers]),
    family("granitemoe", &["granitemoe"], &[AdjacentPairs, Multipliers, Experts]),
];

impl Family {
    pub fn of_gguf(architecture: &str) -> Result<&'static Self> {
        Self::find(architecture, |family| std::slice::from_ref(&family.architecture))
    }

    pub fn of_checkpoint(model_type: &str) -> Result<&'static Self> {
        Self::find(model_type, |family| family.model_types)
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    fn find(name: &str, names: fn(&'static Self) -> &'static [&'static str]) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| names(family).contains(&name)).ok_or_else(|| Error::Unknown {
            what: format!("the architecture {name:?}"),
            known: FAMILIES.iter().flat_map(names).copied().collect::<Vec<_>>().join(", "),
        })
    }
}
