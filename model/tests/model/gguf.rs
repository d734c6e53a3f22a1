//! GGUF files to order.

use std::collections::BTreeMap;
use std::io::Write;

use tandem_model::{Model, Result};
use tempfile::NamedTempFile;

use crate::{HEAD_DIM, llama};

const ALIGNMENT: usize = 32;
pub const F32: u32 = 0;
pub const NVFP4: u32 = 40;

#[derive(Clone, Copy)]
pub enum Key {
    Size(u32),
    Float(f32),
    Bool(bool),
    Text(&'static str),
    Sizes(&'static [u32]),
}

#[derive(Clone)]
pub struct Stored {
    pub kind: u32,
    /// Columns first.
    pub sizes: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn zeros(sizes: &[usize]) -> Self {
        Self { kind: F32, sizes: sizes.into(), bytes: vec![0; 4 * sizes.iter().product::<usize>()] }
    }
}

#[derive(Clone, Default)]
pub struct Gguf {
    pub keys: BTreeMap<String, Key>,
    pub tensors: BTreeMap<String, Stored>,
}

impl Gguf {
    pub fn llama(hidden: usize, width: usize) -> Self {
        let tensors = llama(hidden, width).into_iter();
        let tensors =
            tensors.map(|(name, _, rows, columns)| (name, Stored::zeros(&[columns, rows]))).collect();
        Self { tensors, ..Self::default() }
            .key("general.architecture", Key::Text("llama"))
            .key("llama.block_count", Key::Size(1))
            .key("llama.context_length", Key::Size(64))
            .key("llama.embedding_length", Key::Size(hidden as u32))
            .key("llama.feed_forward_length", Key::Size(width as u32))
            .key("llama.attention.head_count", Key::Size(1))
            .key("llama.attention.key_length", Key::Size(HEAD_DIM as u32))
            .key("llama.attention.layer_norm_rms_epsilon", Key::Float(1e-5))
    }

    /// With the same keys under another architecture.
    pub fn renamed(mut self, architecture: &'static str) -> Self {
        self.keys =
            self.keys.into_iter().map(|(key, value)| (key.replace("llama", architecture), value)).collect();
        self.key("general.architecture", Key::Text(architecture))
    }

    pub fn key(mut self, key: &str, value: Key) -> Self {
        self.keys.insert(key.into(), value);
        self
    }

    pub fn tensor(mut self, name: &str, tensor: Stored) -> Self {
        self.tensors.insert(name.into(), tensor);
        self
    }

    pub fn header(&self) -> Vec<u8> {
        let size = |size: usize| (size as u64).to_le_bytes().to_vec();
        let text = |text: &str| [size(text.len()), text.into()].concat();
        let word = |word: u32| word.to_le_bytes().to_vec();
        let mut fields = vec![b"GGUF".to_vec(), word(3), size(self.tensors.len()), size(self.keys.len())];
        for (key, &value) in &self.keys {
            fields.push(text(key));
            fields.extend(match value {
                Key::Size(value) => vec![word(4), word(value)],
                Key::Float(value) => vec![word(6), word(value.to_bits())],
                Key::Bool(value) => vec![word(7), vec![value.into()]],
                Key::Text(value) => vec![word(8), text(value)],
                Key::Sizes(values) => {
                    vec![
                        word(9),
                        word(4),
                        size(values.len()),
                        values.iter().flat_map(|&value| word(value)).collect(),
                    ]
                }
            });
        }
        let mut offset = 0;
        for (name, Stored { kind, sizes, bytes }) in &self.tensors {
            fields.extend([text(name), word(sizes.len() as u32)]);
            fields.extend(sizes.iter().copied().map(size).chain([word(*kind), size(offset)]));
            offset += bytes.len().next_multiple_of(ALIGNMENT);
        }
        fields.concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.tensors.values().fold(self.header(), |mut file, tensor| {
            file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
            file.extend(&tensor.bytes);
            file
        })
    }

    pub fn open(&self) -> Result<Model> {
        open(&self.bytes())
    }
}

/// The file has no extension, like Ollama's blobs.
pub fn open(bytes: &[u8]) -> Result<Model> {
    let mut file = NamedTempFile::with_prefix("sha256-").unwrap();
    file.write_all(bytes).unwrap();
    Model::open(file.path())
}
