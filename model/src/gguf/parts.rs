//! Models in several files, of which the first has the keys.

use std::path::Path;

use super::reader::{self, Tensors};
use super::{Metadata, Value};
use crate::error::ensure;
use crate::tensor::map_file;
use crate::{Error, Result};

/// The keys of the file at `path`, and the tensors of all its parts.
pub(super) fn read(path: &Path) -> Result<(Metadata, Tensors)> {
    let (metadata, mut tensors) = reader::read(&map_file(path)?)?;
    let (index, count) = place(&metadata)?;
    if count <= 1 {
        return Ok((metadata, tensors));
    }
    let ending = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(0)));
    let stem = stem.filter(|_| index == 0).ok_or_else(|| {
        Error::Invalid(format!(
            "this is part {} of {count}; name the first part, whose name must end in {}",
            index + 1,
            ending(0)
        ))
    })?;
    for index in 1..count {
        let path = path.with_file_name(format!("{stem}{}", ending(index)));
        add_part(&path, (index, count), &mut tensors).map_err(|error| error.in_file(path))?;
    }
    let total = metadata.require("split.tensors.count", Value::size)?;
    ensure(tensors.len() == total, || format!("the parts hold {} tensors, not {total}", tensors.len()))?;
    Ok((metadata, tensors))
}

/// Which part a file is, from zero, and of how many.
fn place(metadata: &Metadata) -> Result<(usize, usize)> {
    let number = |key| metadata.get(key, Value::size).map(Option::unwrap_or_default);
    Ok((number("split.no")?, number("split.count")?))
}

fn add_part(path: &Path, wanted: (usize, usize), tensors: &mut Tensors) -> Result<()> {
    let (metadata, part) = reader::read(&map_file(path)?)?;
    ensure(place(&metadata)? == wanted, || format!("this is not part {} of {}", wanted.0 + 1, wanted.1))?;
    part.into_iter().try_for_each(|(name, tensor)| reader::add(tensors, name, tensor))
}
