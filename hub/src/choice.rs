//! Which of a repository's files make up the model that was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Error, Name};

const DEFAULT_TAG: &str = "Q4_K_M";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A repository with either of these holds a checkpoint.
pub(crate) const CHECKPOINT_FILES: [&str; 2] = [WEIGHTS, INDEX];
const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
pub(crate) const OPTIONAL: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "hf_quant_config.json",
];

pub(crate) fn has_checkpoint(paths: &BTreeSet<String>) -> bool {
    CHECKPOINT_FILES.iter().any(|name| paths.contains(*name))
}

pub(crate) struct Choice<'a> {
    repo: &'a str,
    /// In the order to download them: weights last.
    pub files: Vec<String>,
    pub is_gguf: bool,
}

impl<'a> Choice<'a> {
    pub fn new(name: &Name<'a>, paths: &BTreeSet<String>, has_checkpoint: bool) -> Result<Self, Error> {
        let is_gguf = name.tag.is_some() || !has_checkpoint;
        let files = if is_gguf { gguf_files(paths, name.tag) } else { checkpoint_files(paths) };
        let files = files.map_err(|problem| Error::Contents { repo: name.repo.into(), problem })?;
        Ok(Self { repo: name.repo, files, is_gguf })
    }

    /// The further files that the index names, once `files` are in `snapshot`.
    pub fn shards(&self, snapshot: &Path) -> Result<BTreeSet<String>, Error> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        if !self.files.iter().any(|file| file == INDEX) {
            return Ok(BTreeSet::new());
        }
        let path = snapshot.join(INDEX);
        let text = std::fs::read_to_string(&path).map_err(Error::io(&path))?;
        let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| {
            Error::Contents { repo: self.repo.into(), problem: format!("has an unreadable {INDEX}: {cause}") }
        })?;
        Ok(index.weight_map.into_values().collect())
    }

    /// What to open: the folder, or the first GGUF file.
    pub fn path(&self, snapshot: &Path) -> PathBuf {
        if self.is_gguf { snapshot.join(&self.files[0]) } else { snapshot.into() }
    }
}

fn checkpoint_files(paths: &BTreeSet<String>) -> Result<Vec<String>, String> {
    if let Some(missing) = REQUIRED.iter().find(|name| !paths.contains(**name)) {
        return Err(format!("has no {missing}"));
    }
    let optional = OPTIONAL.into_iter().filter(|name| paths.contains(*name));
    let weights = if paths.contains(WEIGHTS) { WEIGHTS } else { INDEX };
    Ok(REQUIRED.into_iter().chain(optional).chain([weights]).map(String::from).collect())
}

fn gguf_files(paths: &BTreeSet<String>, tag: Option<&str>) -> Result<Vec<String>, String> {
    let mut models = BTreeMap::new();
    for gguf in paths.iter().filter_map(|path| Gguf::parse(path)) {
        // Of a model that is published both whole and in parts, take the whole.
        if gguf.parts.is_none() || !models.contains_key(gguf.stem) {
            models.insert(gguf.stem, gguf);
        }
    }
    if models.is_empty() {
        return Err(match tag {
            Some(tag) => format!("has no GGUF files, so :{tag} means nothing; leave it out"),
            None => "has neither safetensors nor GGUF weights".into(),
        });
    }
    let tag = tag.unwrap_or(DEFAULT_TAG);
    let matches: Vec<_> = models.values().filter(|gguf| gguf.answers_to(tag)).collect();
    let list = |names: BTreeSet<String>| Vec::from_iter(names).join(", ");
    match matches[..] {
        [gguf] => Ok(gguf.files()),
        [] => Err(format!("has no {tag} file; it has {}", list(models.values().map(Gguf::tag).collect()))),
        _ => Err(format!(
            "has several {tag} files; put one of these after the colon: {}",
            list(matches.iter().map(|gguf| gguf.stem.into()).collect())
        )),
    }
}

/// A model in one GGUF file or several.
struct Gguf<'a> {
    /// The path without the part number and the extension.
    stem: &'a str,
    parts: Option<u16>,
}

impl<'a> Gguf<'a> {
    /// Vision projectors, draft heads and importance matrices are not models.
    fn parse(path: &'a str) -> Option<Self> {
        let stem = path.strip_suffix(".gguf")?;
        let name = stem.rsplit('/').next()?.to_lowercase();
        if name.contains("mmproj") || name.starts_with("mtp-") || name.starts_with("imatrix") {
            return None;
        }
        let split = stem.rsplit_once("-of-").and_then(|(head, parts)| {
            Some(Self { stem: head.rsplit_once('-')?.0, parts: Some(parts.parse().ok().filter(|&n| n > 0)?) })
        });
        split.or(Some(Self { stem, parts: None }))
    }

    /// The quantization in the file's name, such as `Q4_K_M` or `UD-Q4_K_XL`, or else the name itself.
    fn tag(&self) -> String {
        let name = self.stem.rsplit('/').next().unwrap_or(self.stem).to_uppercase();
        let starts_tag = |text: &str| {
            ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"].iter().any(|kind| {
                text.strip_prefix(kind).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
            })
        };
        let word_starts = name.rmatch_indices(['-', '.', '_']).map(|(at, _)| at + 1).chain([0]);
        let Some((before, tag)) = word_starts.map(|at| name.split_at(at)).find(|(_, tag)| starts_tag(tag))
        else {
            return self.stem.into();
        };
        let tag = tag.split(['-', '.']).next().unwrap_or(tag);
        if before.ends_with("-UD-") { format!("UD-{tag}") } else { tag.into() }
    }

    fn answers_to(&self, tag: &str) -> bool {
        self.tag().eq_ignore_ascii_case(tag) || self.stem == tag.strip_suffix(".gguf").unwrap_or(tag)
    }

    fn files(&self) -> Vec<String> {
        let stem = self.stem;
        match self.parts {
            None => vec![format!("{stem}.gguf")],
            Some(parts) => (1..=parts).map(|part| format!("{stem}-{part:05}-of-{parts:05}.gguf")).collect(),
        }
    }
}
