//! An opened model: its spec, and tensors that have been checked against it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::arrange::{arrange, missing};
use crate::recipe::{Recipe, Recipes};
use crate::{Error, Format, ModelSpec, Piece, Result, Tensor, Weight, checkpoint, gguf, limits};

/// Where the tokenizer, the chat template and the stop tokens are found.
pub enum Source {
    Gguf(gguf::Metadata),
    Folder(PathBuf),
}

pub struct Model {
    pub(crate) spec: ModelSpec,
    source: Source,
    pub(crate) recipes: Recipes,
    /// The bytes of the files' tensors, by their names there.
    stored: BTreeMap<String, Bytes>,
}

impl Model {
    /// Opens a GGUF file or a Hugging Face folder. Weights are mapped, not read.
    pub fn open(path: &Path) -> Result<Self> {
        let model = if path.is_dir() { checkpoint::open(path) } else { gguf::open(path) };
        model.map_err(|error| error.in_file(path))
    }

    /// Checks that `recipes` come to exactly the tensors that `spec` calls for.
    pub(crate) fn new(
        spec: ModelSpec,
        source: Source,
        mut recipes: Recipes,
        stored: BTreeMap<String, Bytes>,
    ) -> Result<Self> {
        limits::check(&spec)?;
        arrange(&spec, &mut recipes)?;
        let weights = spec.weights(0..spec.layers.len());
        for weight in &weights {
            let recipe = recipes.get(&weight.name).ok_or_else(|| missing(&weight.name))?;
            recipe.check_shape(&weight.name, (weight.rows, weight.columns))?;
        }
        // A tensor that the pass would not use means arithmetic that it would not do.
        let used: BTreeSet<_> = weights.iter().map(|weight| &weight.name).collect();
        if let Some(name) = recipes.keys().find(|name| !used.contains(name)) {
            return Err(Error::Unsupported(format!(
                "a {} model with the tensor {name:?}",
                spec.architecture
            )));
        }
        Ok(Self { spec, source, recipes, stored })
    }

    /// A model with no file and no tokenizer. `make` gives each weight, in its `format`, when it is asked for.
    pub fn synthetic(
        spec: ModelSpec,
        format: impl Fn(&Weight) -> Format,
        make: fn(&Weight, Format) -> Tensor,
    ) -> Result<Self> {
        limits::check(&spec)?;
        let recipe = |weight: Weight| {
            let (name, format, shape) = (weight.name.clone(), format(&weight), (weight.rows, weight.columns));
            Ok((name, Recipe::new(format, shape, move || Ok(make(&weight, format).bytes().clone()))?))
        };
        let recipes = spec.weights(0..spec.layers.len()).into_iter().map(recipe).collect::<Result<_>>()?;
        Ok(Self { spec, source: Source::Gguf(gguf::Metadata::default()), recipes, stored: BTreeMap::new() })
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// One of the tensors that [`ModelSpec::weights`] names. It shares the file's bytes, unless they have to
    /// be reordered or converted, which happens on each call.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.recipes.get(name).ok_or_else(|| missing(name))?.make()
    }

    /// A cut of [`Model::tensor`]. It is refused if it does not fit.
    pub fn piece(&self, Piece { name, cut }: &Piece) -> Result<Tensor> {
        let recipe = self.recipes.get(name).ok_or_else(|| missing(name))?;
        cut.check(name, recipe.shape(), recipe.format.block_values())?;
        cut.take(recipe.make()?)
    }

    /// The size of what [`Model::piece`] gives, or zero if it refuses.
    pub fn piece_bytes(&self, Piece { name, cut }: &Piece) -> u64 {
        let size = self.recipes.get(name).and_then(|recipe| {
            cut.check(name, recipe.shape(), recipe.format.block_values()).ok()?;
            let (rows, columns) = cut.shape(recipe.shape());
            recipe.format.size(rows, columns).ok()
        });
        size.unwrap_or(0) as u64
    }

    pub fn format(&self, name: &str) -> Option<Format> {
        self.recipes.get(name).map(|recipe| recipe.format)
    }

    /// BLAKE3 over the names and bytes of all stored tensors, in hexadecimal. It reads the whole model.
    pub fn hash(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, bytes) in &self.stored {
            hasher.update(name.as_bytes()).update_rayon(bytes);
        }
        hasher.finalize().to_string()
    }
}
