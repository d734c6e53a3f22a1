//! Tells a hub name from a path.

use std::path::Path;

use crate::Error;

pub(crate) struct Name<'a> {
    /// `owner/repo`.
    pub repo: &'a str,
    pub tag: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// Whatever is not a hub name is taken for a path that is missing.
    pub fn parse(model: &'a str) -> Result<Self, Error> {
        let (repo, tag) = model.split_once(':').map_or((model, None), |(repo, tag)| (repo, Some(tag)));
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let is_file = tag.is_none() && [".gguf", ".safetensors"].iter().any(|end| repo.ends_with(end));
        let (owner, _) = repo
            .split_once('/')
            .filter(|(owner, name)| is_word(owner) && is_word(name) && !is_file)
            .ok_or_else(|| Error::NoSuchFile(model.into()))?;
        if tag.is_none() && Path::new(owner).is_dir() {
            return Err(Error::NotInFolder { model: model.into(), folder: owner.into() });
        }
        Ok(Self { repo, tag })
    }
}

/// A short name for a `MODEL` argument: no folders, owner or `.gguf`.
pub fn display_name(model: &str) -> String {
    let path = std::path::absolute(model).unwrap_or_default();
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or(model);
    name.strip_suffix(".gguf").unwrap_or(name).into()
}
