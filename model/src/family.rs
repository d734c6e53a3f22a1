//! The model families, as data.

use crate::{Error, Result};

pub(crate) struct Family {
    /// `general.architecture` in GGUF.
    pub architecture: &'static str,
    /// `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// Queries and keys are normalised per head.
    pub head_norms: bool,
    /// GGUF stores each head's query and key rows so that rope turns adjacent pairs.
    pub gguf_pairs_adjacent: bool,
}

const FAMILIES: &[Family] = &[
    Family {
        architecture: "llama",
        model_types: &["llama", "mistral"],
        head_norms: false,
        gguf_pairs_adjacent: true,
    },
    Family { architecture: "qwen2", model_types: &["qwen2"], head_norms: false, gguf_pairs_adjacent: false },
    Family { architecture: "qwen3", model_types: &["qwen3"], head_norms: true, gguf_pairs_adjacent: false },
];

impl Family {
    pub fn of_gguf(architecture: &str) -> Result<&'static Self> {
        Self::find(architecture, |family| std::slice::from_ref(&family.architecture))
    }

    pub fn of_checkpoint(model_type: &str) -> Result<&'static Self> {
        Self::find(model_type, |family| family.model_types)
    }

    fn find(name: &str, names: fn(&'static Self) -> &'static [&'static str]) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| names(family).contains(&name)).ok_or_else(|| Error::Unknown {
            what: format!("the architecture {name:?}"),
            known: FAMILIES.iter().flat_map(names).copied().collect::<Vec<_>>().join(", "),
        })
    }
}
