//! The tensors of a checkpoint, under their GGUF names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use super::read_json;
use crate::error::ensure;
use crate::model::Tensors;
use crate::tensor::map_file;
use crate::{Error, Format, Result, Tensor};

const MODULES: &[(&str, &str)] =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

const LAYER_MODULES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn read(folder: &Path) -> Result<Tensors> {
    let (single, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
    let files: BTreeSet<String> = if folder.join(single).exists() || !index.exists() {
        [single.into()].into()
    } else {
        read_json::<Index>(&index)?.weight_map.into_values().collect()
    };
    let mut tensors = Tensors::new();
    for file in files {
        ensure(Path::new(&file).file_name() == Some(file.as_ref()), || {
            format!("the index names {file:?}, which is not a file in the folder")
        })?;
        let path = folder.join(file);
        read_file(&path, &mut tensors).map_err(|error| error.in_file(path))?;
    }
    Ok(tensors)
}

fn read_file(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let file = map_file(path)?;
    let contents = SafeTensors::deserialize(&file).map_err(|error| match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            Error::Truncated(format!("its {} bytes are not what its header describes", file.len()))
        }
        _ if file.starts_with(b"version https://git-lfs") => {
            Error::Invalid("this is a Git LFS pointer, not the weights; run `git lfs pull`".into())
        }
        error => Error::Invalid(format!("this is not a safetensors file: {error}")),
    })?;
    // Older checkpoints store rope's frequencies, which follow from the config.
    for (name, view) in contents.iter().filter(|(name, _)| !name.ends_with("rotary_emb.inv_freq")) {
        let format = match view.dtype() {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => {
                return Err(Format::unknown(
                    &other.to_string(),
                    name,
                    &[Format::F32, Format::F16, Format::BF16],
                ));
            }
        };
        let (&columns, outer) = view.shape().split_last().unwrap_or((&1, &[]));
        let tensor = Tensor::new(format, outer.iter().product(), columns, file.slice_ref(view.data()))?;
        let earlier = tensors.insert(gguf_name(name).unwrap_or_else(|| name.into()), tensor);
        ensure(earlier.is_none(), || format!("there are two tensors named {name:?}"))?;
    }
    Ok(())
}

fn gguf_name(name: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], module| {
        table.iter().find(|entry| entry.0 == module).map(|entry| entry.1)
    };
    let (module, kind) = name.rsplit_once('.')?;
    Some(match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((index, module)) => format!("blk.{index}.{}.{kind}", find(LAYER_MODULES, module)?),
        None => format!("{}.{kind}", find(MODULES, module)?),
    })
}
