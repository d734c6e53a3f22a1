//! Hugging Face folders: `config.json` beside one or more safetensors files.

mod config;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Model, ModelSpec, Result, Source};

pub(crate) fn open(folder: &Path) -> Result<Model> {
    let path = folder.join("config.json");
    let config = config::Config::parse(read_json(&path)?).map_err(|error| error.in_file(&path))?;
    let mut tensors = weights::read(folder)?;
    let spec = config.describe(&tensors).map_err(|error| error.in_file(&path))?;
    if spec.tied {
        tensors.remove(ModelSpec::HEAD);
    }
    let stored = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.bytes().clone())).collect();
    let recipes = tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect();
    Model::new(spec, Source::Folder(folder.into()), recipes, stored)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::Io { path: path.into(), cause })?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::Invalid(format!("this is not the JSON that was expected: {error}")).in_file(path)
    })
}
