//! An opened model: its spec, and tensors that have been checked against it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::ensure;
use crate::{Error, ModelSpec, Result, Tensor, checkpoint, gguf};

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// Where the tokenizer, the chat template and the stop tokens are found.
pub enum Source {
    Gguf(gguf::Metadata),
    Folder(PathBuf),
}

pub struct Model {
    pub(crate) spec: ModelSpec,
    pub(crate) source: Source,
    pub(crate) tensors: Tensors,
    /// Tensors that are stored with rope's pairs adjacent, each with its head size.
    pub(crate) adjacent_pairs: BTreeMap<String, usize>,
}

impl Model {
    /// Opens a GGUF file or a Hugging Face folder. Weights are mapped, not read.
    pub fn open(path: &Path) -> Result<Self> {
        let model = if path.is_dir() { checkpoint::open(path) } else { gguf::open(path) };
        model.and_then(Self::checked).map_err(|error| error.in_file(path))
    }

    fn checked(self) -> Result<Self> {
        self.spec.check()?;
        let weights = self.spec.weights(0..self.spec.layers.len());
        for weight in &weights {
            let (name, tensor) = (&weight.name, self.stored(&weight.name)?);
            let (found, wanted) = ((tensor.rows(), tensor.columns()), (weight.rows, weight.columns));
            ensure(found == wanted, || {
                format!("tensor {name} has the shape {found:?}, but the model's settings call for {wanted:?}")
            })?;
            ensure(weight.rows > 1 || tensor.format().block_values() == 1, || {
                format!("the vector {name} is stored as {}, not as floats", tensor.format())
            })?;
        }
        // A tensor that the pass would not use means arithmetic that it would not do.
        match self.tensors.keys().find(|name| !weights.iter().any(|weight| weight.name == **name)) {
            Some(name) => Err(Error::Unsupported(format!(
                "a {} model with the tensor {name:?}",
                self.spec.architecture
            ))),
            None => Ok(self),
        }
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    fn stored(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| Error::Invalid(format!("tensor {name} is missing")))
    }

    /// One of the tensors that [`ModelSpec::weights`] names.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let tensor = self.stored(name)?;
        Ok(self
            .adjacent_pairs
            .get(name)
            .map_or_else(|| tensor.clone(), |&size| tensor.with_pairs_split(size)))
    }

    /// The stored size of the tensors that a stage with these layers needs.
    pub fn weight_bytes(&self, layers: Range<usize>) -> u64 {
        self.spec.weights(layers).iter().map(|weight| self.tensor_bytes(&weight.name)).sum()
    }

    /// The stored size of a tensor, or zero if there is none of that name.
    pub fn tensor_bytes(&self, name: &str) -> u64 {
        self.tensors.get(name).map_or(0, |tensor| tensor.bytes().len() as u64)
    }

    /// BLAKE3 over the names and bytes of all tensors, in hexadecimal. It reads the whole model.
    pub fn hash(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, tensor) in &self.tensors {
            hasher.update(name.as_bytes()).update_rayon(tensor.bytes());
        }
        hasher.finalize().to_string()
    }
}
