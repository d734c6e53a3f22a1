use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: no such file or folder; a model is a GGUF file, a folder, owner/repo or owner/repo:TAG")]
    NoSuchFile(String),
    #[error(
        "{model}: no such file or folder in {folder}/; if a hub name was meant, run this from another folder"
    )]
    NotInFolder { model: String, folder: String },
    #[error("there is no home folder to keep models in; set HF_HOME")]
    NoHome,
    #[error("{model} is not in the cache at {}, and HF_HUB_OFFLINE forbids downloading it", cache.display())]
    Offline { model: String, cache: PathBuf },
    #[error("cannot reach {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error(
        "the hub refused {what} (HTTP {status}); check the name, and if the model is private or gated, \
         set HF_TOKEN to a token that may read it"
    )]
    Refused { what: String, status: u16 },
    #[error("the hub answered {url} with {problem}")]
    Answer { url: String, problem: String },
    #[error("{repo} {problem}")]
    Contents { repo: String, problem: String },
    #[error("the download of {file} broke off: {cause}; run the command again to resume it")]
    Interrupted { file: String, cause: String },
    #[error("{0} arrived damaged and was discarded; run the command again")]
    Damaged(String),
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
