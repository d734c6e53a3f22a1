//! GGUF files.

mod metadata;
mod nvfp4;
mod parts;
mod reader;
mod spec;

use std::path::Path;

pub use metadata::{Metadata, Value};

use crate::arrange::insert;
use crate::family::Trait;
use crate::recipe::Recipes;
use crate::tensor::map_file;
use crate::{Format, Layer, Mixer, Model, ModelSpec, Result, Source};

pub(crate) fn open(path: &Path) -> Result<Model> {
    let (metadata, mut tensors) = parts::read(path)?;
    let keys = spec::Keys::new(&metadata)?;
    let (own_layers, all_layers) = keys.layer_counts()?;
    let stored = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.bytes.clone())).collect();
    let drafts = |name: &String, _: &mut _| {
        let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
        layer.is_some_and(|layer| (own_layers..all_layers).contains(&layer))
    };
    let drafter = recipes(tensors.extract_if(.., drafts).collect());
    let mut recipes = recipes(tensors)?;
    let spec = keys.describe(&mut recipes)?;
    let adjacent_pairs = keys.family.has(Trait::AdjacentPairs);
    let mut model = Model::new(spec, Source::Gguf(metadata), recipes, stored)?;
    if adjacent_pairs {
        split_pairs(&model.spec, &mut model.recipes)?;
    }
    model.add_drafter(drafter);
    Ok(model)
}

fn recipes(mut tensors: reader::Tensors) -> Result<Recipes> {
    // Input scales are for engines that quantize activations to four bits.
    tensors.retain(|name, _| !name.ends_with(".input_scale"));
    let mut recipes = Recipes::new();
    // From the last, which comes to each `.weight` before its `.scale`.
    while let Some((name, tensor)) = tensors.pop_last() {
        let recipe = match tensor.format {
            Format::NVFP4 => {
                let factors =
                    name.strip_suffix(".weight").and_then(|stem| tensors.remove(&format!("{stem}.scale")));
                nvfp4::recipe(tensor, factors).map_err(|error| error.in_tensor(&name))?
            }
            _ => tensor.plain()?.into(),
        };
        insert(&mut recipes, name.replace(".post_attention_norm.", ".ffn_norm."), recipe)?;
    }
    Ok(recipes)
}

/// Restores the checkpoint's order of each head's queries and keys.
fn split_pairs(spec: &ModelSpec, recipes: &mut Recipes) -> Result<()> {
    for (index, layer) in spec.layers.iter().enumerate() {
        let Mixer::Attention(attention) = layer.mixer else { continue };
        for part in ["attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"] {
            if let Some(recipe) = recipes.get_mut(&Layer::tensor_name(index, part)) {
                *recipe = recipe.clone().with_pairs_split(attention.head_dim)?;
            }
        }
    }
    Ok(())
}

/// Reads only the keys and values of a file, which need not hold a model that Tandem runs.
pub fn read_metadata(path: &Path) -> Result<Metadata> {
    reader::read(&map_file(path)?).map(|(metadata, _)| metadata).map_err(|error| error.in_file(path))
}
