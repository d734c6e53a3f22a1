//! The tensors of safetensors files, as they are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bytes::Bytes;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use super::read_json;
use crate::arrange::missing;
use crate::error::ensure;
use crate::tensor::map_file;
use crate::{Error, Format, Result, Tensor};

pub(super) type Arrays = BTreeMap<String, Array>;

/// A tensor of any type and rank, with at least one element.
pub(super) struct Array {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Array {
    /// With all dimensions but the last as rows.
    pub fn floats(&self) -> Result<Tensor> {
        let format = match self.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            _ => return Err(self.wrong_type("F32, F16, BF16; quantized types with their scales")),
        };
        let (&columns, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        Tensor::new(format, outer.iter().product(), columns, self.bytes.clone())
    }

    /// The rows and columns of what must be a matrix of `dtype`.
    pub fn matrix(&self, dtype: Dtype) -> Result<(usize, usize)> {
        match self.shape[..] {
            _ if self.dtype != dtype => Err(self.wrong_type(&format!("{dtype}, in this kind of layer"))),
            [rows, columns] => Ok((rows, columns)),
            _ => Err(self.wrong_shape("a matrix")),
        }
    }

    pub fn expect(&self, dtype: Dtype, shape: (usize, usize)) -> Result<()> {
        (self.matrix(dtype)? == shape).ok_or_else(|| self.wrong_shape(&format!("{shape:?}")))
    }

    pub fn wrong_shape(&self, wanted: &str) -> Error {
        Error::Unknown {
            what: format!("the shape {:?} of tensor {:?}", self.shape, self.name),
            known: wanted.into(),
        }
    }

    fn wrong_type(&self, known: &str) -> Error {
        Error::Unknown {
            what: format!("the weight type {} of tensor {:?}", self.dtype, self.name),
            known: known.into(),
        }
    }
}

/// The tensors of one PyTorch module, by the last word of their names.
#[derive(Default)]
pub(super) struct Module(pub Arrays);

impl Module {
    pub fn has(&self, kind: &str) -> bool {
        self.0.contains_key(kind)
    }

    pub fn take(&mut self, kind: &str) -> Option<Array> {
        self.0.remove(kind)
    }

    /// Takes a tensor without which `codes` mean nothing.
    pub fn require(&mut self, kind: &str, codes: &Array) -> Result<Array> {
        self.take(kind).ok_or_else(|| missing(&format!("{kind}, which {} needs,", codes.name)))
    }

    pub fn left_over(self) -> Option<Array> {
        self.0.into_values().next()
    }
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn read(folder: &Path) -> Result<Arrays> {
    let (single, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
    let files: BTreeSet<String> = if folder.join(single).exists() || !index.exists() {
        [single.into()].into()
    } else {
        read_json::<Index>(&index)?.weight_map.into_values().collect()
    };
    let mut arrays = Arrays::new();
    for file in files {
        ensure(Path::new(&file).file_name() == Some(file.as_ref()), || {
            format!("the index names {file:?}, which is not a file in the folder")
        })?;
        let path = folder.join(file);
        read_file(&path, &mut arrays).map_err(|error| error.in_file(path))?;
    }
    Ok(arrays)
}

fn read_file(path: &Path, arrays: &mut Arrays) -> Result<()> {
    let file = map_file(path)?;
    let contents = SafeTensors::deserialize(&file).map_err(|error| match error {
        _ if file.starts_with(b"version https://git-lfs") => {
            Error::Invalid("this is a Git LFS pointer, not the weights; run `git lfs pull`".into())
        }
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            Error::Truncated(format!("its {} bytes are not what its header describes", file.len()))
        }
        error => Error::Invalid(format!("this is not a safetensors file: {error}")),
    })?;
    for (name, view) in contents.iter() {
        ensure(!view.data().is_empty(), || format!("tensor {name:?} is empty"))?;
        let (shape, bytes) = (view.shape().to_vec(), file.slice_ref(view.data()));
        let earlier =
            arrays.insert(name.into(), Array { name: name.into(), dtype: view.dtype(), shape, bytes });
        ensure(earlier.is_none(), || format!("there are two tensors named {name:?}"))?;
    }
    Ok(())
}
