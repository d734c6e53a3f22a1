//! Hugging Face folders: `config.json` beside one or more safetensors files.

mod config;
mod files;
mod floats;
mod int4;
mod names;
mod quantization;
mod rope;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use self::config::Config;
use self::files::{Array, Arrays, Module};
use self::quantization::Quantization;
use crate::arrange::insert;
use crate::family::{Family, Trait};
use crate::recipe::{Recipe, Recipes};
use crate::{Error, Model, ModelSpec, Result, Source};

pub(crate) fn open(folder: &Path) -> Result<Model> {
    let path = folder.join("config.json");
    let json: Value = read_json(&path)?;
    let (family, config) = Config::parse(&json).map_err(|error| error.in_file(&path))?;
    let quantization = Quantization::parse(&json).map_err(|error| error.in_file(&path))?;
    let mut arrays = files::read(folder)?;
    let stored = arrays.iter().map(|(name, array)| (name.clone(), array.bytes.clone())).collect();
    let drafter = names::take_drafter(&mut arrays);
    let mut own = recipes(arrays, family, quantization)?;
    let tied = config.says_tied() && drop_copied_head(&mut own)?;
    let spec = config.describe(family, &own, tied).map_err(|error| error.in_file(&path))?;
    let mut model = Model::new(spec, Source::Folder(folder.into()), own, stored)?;
    model.add_drafter(recipes(names::as_layer(drafter, model.spec.layers.len()), family, quantization));
    Ok(model)
}

fn recipes(arrays: Arrays, family: &Family, quantization: Quantization) -> Result<Recipes> {
    let mut recipes = Recipes::new();
    for (path, mut module) in names::modules(arrays) {
        let name = names::canonical(&path).unwrap_or_else(|| path.clone());
        if let Some(bias) = module.take("bias") {
            // GPTQ's tools give every layer a bias, which is zero if it had none.
            let filler = module.has("qweight") && bias.bytes.iter().all(|&byte| byte == 0);
            if !filler || [".attn_q", ".attn_k", ".attn_v"].iter().any(|part| name.ends_with(part)) {
                insert(&mut recipes, format!("{name}.bias"), bias.floats()?.into())?;
            }
        }
        if let Some(weight) = weight(&mut module, quantization)? {
            let offset =
                family.has(Trait::OffsetNorms) && name.ends_with("norm") && !name.ends_with("ssm_norm");
            let weight = if offset { weight.mapped(|weight| 1.0 + weight)? } else { weight };
            insert(&mut recipes, format!("{name}.weight"), weight)?;
        }
        if let Some(rates) = module.take("A_log") {
            let rates = Recipe::from(rates.floats()?).mapped(|log| -log.exp())?;
            insert(&mut recipes, format!("{name}_a"), rates)?;
        }
        if let Some(bias) = module.take("dt_bias") {
            insert(&mut recipes, format!("{name}_dt.bias"), bias.floats()?.into())?;
        }
        if let Some(Array { name, .. }) = module.left_over() {
            return Err(Error::Unsupported(format!(
                "a {} model with the tensor {name:?}",
                family.architecture
            )));
        }
    }
    Ok(recipes)
}

/// Checkpoints mix formats, so each module's own tensors say which it has.
fn weight(module: &mut Module, quantization: Quantization) -> Result<Option<Recipe>> {
    let recipe = if let Some(codes) = module.take("qweight") {
        int4::transposed(codes, module, quantization)
    } else if let Some(codes) = module.take("weight_packed") {
        match module.take("weight_global_scale") {
            Some(divisor) => floats::nvfp4(codes, module, divisor, f32::recip),
            None => int4::by_rows(codes, module),
        }
    } else if let Some(weight) = module.take("weight") {
        if let Some(factor) = module.take("weight_scale_2") {
            floats::nvfp4(weight, module, factor, |factor| factor)
        } else if let Some(scales) = module.take("weight_scale_inv").or_else(|| module.take("weight_scale")) {
            floats::fp8(weight, scales)
        } else {
            weight.floats().map(Recipe::from)
        }
    } else {
        return Ok(None);
    };
    recipe.map(Some)
}

/// Whether the head is the embedding. Some fine-tunes say that they are tied and ship a head of their own,
/// which is then the one to use, so a checkpoint with both has them compared.
fn drop_copied_head(recipes: &mut Recipes) -> Result<bool> {
    if let (Some(head), Some(embedding)) = (recipes.get(ModelSpec::HEAD), recipes.get(ModelSpec::EMBEDDING))
        && (head.format != embedding.format || head.make()? != embedding.make()?)
    {
        return Ok(false);
    }
    recipes.remove(ModelSpec::HEAD);
    Ok(true)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::Io { path: path.into(), cause })?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::Invalid(format!("this is not the JSON that was expected: {error}")).in_file(path)
    })
}
