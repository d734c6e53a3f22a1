//! The GGUF container. No count in a header is believed until the file is seen to be long enough for it.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Metadata, Value, nvfp4};
use crate::error::ensure;
use crate::{Error, Format, Result, Tensor};

/// Keys, array elements and tensors in one header. The largest vocabularies need about a million.
const MAX_ITEMS: usize = 1 << 23;
const MAX_DIMENSIONS: usize = 4;
const DEFAULT_ALIGNMENT: usize = 32;
const ARRAY: u32 = 9;

/// Tensor types by their number in the file. Numbers that were withdrawn are blank.
#[rustfmt::skip]
const TYPE_NAMES: &[&str] = &[
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M",
    "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4",
    "NVFP4",
];

pub(super) type Tensors = BTreeMap<String, Stored>;

/// A tensor as it is in the file. For NVFP4, that is not how [`Format`] has it.
pub(super) struct Stored {
    pub format: Format,
    /// The experts that it stacks, or one.
    pub matrices: usize,
    /// Of all matrices together.
    pub rows: usize,
    pub columns: usize,
    pub bytes: Bytes,
}

impl Stored {
    pub fn plain(self) -> Result<Tensor> {
        Tensor::new(self.format, self.rows, self.columns, self.bytes)
    }
}

struct Entry {
    name: String,
    format: Format,
    /// Columns, rows, and the dimensions that stack those.
    sizes: [usize; MAX_DIMENSIONS],
    offset: usize,
}

pub(super) fn add(tensors: &mut Tensors, name: String, tensor: Stored) -> Result<()> {
    ensure(!tensors.contains_key(&name), || format!("there are two tensors named {name:?}"))?;
    tensors.insert(name, tensor);
    Ok(())
}

pub(super) fn read(file: &Bytes) -> Result<(Metadata, Tensors)> {
    ensure(b"GGUF".starts_with(&file[..file.len().min(4)]), || {
        "this is not a GGUF file; for safetensors, name the folder that holds config.json".into()
    })?;
    let mut header = Header { file, at: 0, items_left: MAX_ITEMS };
    header.take(4)?;
    let version = header.u32()?;
    if !(2..=3).contains(&version) {
        return Err(Error::Unknown {
            what: format!("GGUF version {version}"),
            known: "2 and 3, little-endian".into(),
        });
    }
    let (tensor_count, key_count) = (header.count("tensors")?, header.count("keys")?);
    let metadata = Metadata((0..key_count).map(|_| header.pair()).collect::<Result<_>>()?);
    let entries = (0..tensor_count).map(|_| header.entry()).collect::<Result<Vec<_>>>()?;

    let alignment = metadata.get("general.alignment", Value::size)?.unwrap_or(DEFAULT_ALIGNMENT);
    ensure(alignment.is_power_of_two(), || format!("the alignment {alignment} is not a power of two"))?;
    let data = header.at.next_multiple_of(alignment);
    let mut tensors = Tensors::new();
    for Entry { name, format, sizes: [columns, rows, inner, outer], offset } in entries {
        let matrices = inner.saturating_mul(outer);
        let rows = rows.saturating_mul(matrices);
        let size = match format {
            Format::NVFP4 => nvfp4::stored_size(rows, columns),
            _ => format.size(rows, columns),
        };
        let size = size.map_err(|error| error.in_tensor(&name))?;
        let end = data.saturating_add(offset).saturating_add(size);
        if end > file.len() {
            return Err(Error::Truncated(format!(
                "it has {} bytes, but tensor {name:?} ends at {end}",
                file.len()
            )));
        }
        add(
            &mut tensors,
            name,
            Stored { format, matrices, rows, columns, bytes: file.slice(end - size..end) },
        )?;
    }
    Ok((metadata, tensors))
}

struct Header<'a> {
    file: &'a [u8],
    at: usize,
    items_left: usize,
}

impl Header<'_> {
    fn take(&mut self, length: usize) -> Result<&[u8]> {
        let bytes = self.file[self.at..].get(..length);
        let bytes = bytes.ok_or_else(|| {
            Error::Truncated(format!("it ends in its header, at {} bytes", self.file.len()))
        })?;
        self.at += length;
        Ok(bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("the length was asked for"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.bytes()?)).unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str) -> Result<usize> {
        let count = self.size()?;
        ensure(count <= self.items_left, || {
            format!("the header claims {count} {what}, but may hold only {MAX_ITEMS} items in all")
        })?;
        self.items_left -= count;
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.size()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn pair(&mut self) -> Result<(String, Value)> {
        let key = self.text()?;
        let value = match self.u32()? {
            ARRAY => {
                let (kind, count) = (self.u32()?, self.count("array elements")?);
                Value::Array((0..count).map(|_| self.scalar(kind, &key)).collect::<Result<_>>()?)
            }
            kind => self.scalar(kind, &key)?,
        };
        Ok((key, value))
    }

    fn scalar(&mut self, kind: u32, key: &str) -> Result<Value> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::Text(self.text()?),
            10 => Value::Integer(u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            ARRAY => return Err(Error::Unsupported(format!("the nested array in key {key:?}"))),
            _ => return Err(Error::Invalid(format!("the key {key:?} has the unknown value type {kind}"))),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.text()?;
        let dimensions = self.u32()? as usize;
        ensure((1..=MAX_DIMENSIONS).contains(&dimensions), || {
            format!("tensor {name:?} has {dimensions} dimensions")
        })?;
        let mut sizes = [1; MAX_DIMENSIONS];
        for size in &mut sizes[..dimensions] {
            *size = self.size()?;
        }
        let number = self.u32()?;
        let kind = TYPE_NAMES.get(number as usize).filter(|kind| !kind.is_empty());
        let kind = kind.map_or_else(|| format!("number {number}"), |kind| (*kind).into());
        let known = || Format::ALL.iter().copied().filter(|&format| format <= Format::NVFP4);
        let format = known().find(|format| format.to_string() == kind).ok_or_else(|| Error::Unknown {
            what: format!("the weight type {kind} of tensor {name:?}"),
            known: known().map(|format| format.to_string()).collect::<Vec<_>>().join(", "),
        })?;
        Ok(Entry { name, format, sizes, offset: self.size()? })
    }
}
