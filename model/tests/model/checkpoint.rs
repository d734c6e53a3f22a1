//! Hugging Face folders to order.

use std::collections::BTreeMap;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tandem_model::{Model, Result};
use tempfile::TempDir;

use crate::{HEAD_DIM, llama};

/// The module of [`crate::DOWN`].
pub const DOWN_MODULE: &str = "model.layers.0.mlp.down_proj";

#[derive(Clone)]
pub struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn zeros(dtype: Dtype, shape: &[usize]) -> Self {
        Self {
            dtype,
            shape: shape.into(),
            bytes: vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8],
        }
    }

    pub fn floats(shape: &[usize], values: impl Iterator<Item = f32>) -> Self {
        let bytes = values.take(shape.iter().product()).flat_map(f32::to_le_bytes).collect();
        Self { dtype: Dtype::F32, shape: shape.into(), bytes }
    }
}

#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    pub arrays: BTreeMap<String, Array>,
}

impl Checkpoint {
    pub fn llama(hidden: usize, width: usize) -> Self {
        let config = json!({
            "model_type": "llama", "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 1,
            "num_attention_heads": 1, "head_dim": HEAD_DIM, "vocab_size": 4, "max_position_embeddings": 64,
            "tie_word_embeddings": true,
        });
        let arrays = llama(hidden, width).into_iter();
        let arrays =
            arrays.map(|(_, name, rows, columns)| (name, Array::zeros(Dtype::F16, &[rows, columns])));
        Self { config, arrays: arrays.collect() }
    }

    pub fn with(mut self, fields: Value) -> Self {
        self.config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self
    }

    pub fn array(mut self, name: &str, array: Array) -> Self {
        self.arrays.insert(name.into(), array);
        self
    }

    /// With one of [`DOWN_MODULE`]'s tensors.
    pub fn down(self, kind: &str, array: Array) -> Self {
        self.array(&format!("{DOWN_MODULE}.{kind}"), array)
    }

    pub fn weights(&self) -> Vec<u8> {
        let views = self.arrays.iter().map(|(name, Array { dtype, shape, bytes })| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }

    pub fn open(&self) -> Result<Model> {
        self.open_with(&self.weights())
    }

    pub fn open_with(&self, weights: &[u8]) -> Result<Model> {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        Model::open(folder.path())
    }
}
