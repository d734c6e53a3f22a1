//! GGUF files.

mod metadata;
mod reader;
mod spec;

use std::path::Path;

pub use metadata::{Metadata, Value};

use crate::tensor::map_file;
use crate::{Model, Result};

pub(crate) fn open(path: &Path) -> Result<Model> {
    let (metadata, tensors) = reader::read(&map_file(path)?)?;
    spec::describe(metadata, tensors)
}

/// Reads only the keys and values of a file, which need not hold a model that Tandem runs.
pub fn read_metadata(path: &Path) -> Result<Metadata> {
    reader::read(&map_file(path)?).map(|(metadata, _)| metadata).map_err(|error| error.in_file(path))
}
