use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("the file is truncated: {0}; download or copy it again")]
    Truncated(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("{what} is not supported (supported: {known})")]
    Unknown { what: String, known: String },
    #[error("{}: {cause}", path.display())]
    InFile { path: PathBuf, cause: Box<Error> },
}

impl Error {
    pub(crate) fn in_tensor(self, name: &str) -> Self {
        Self::Invalid(format!("tensor {name:?}: {self}"))
    }

    /// Names the file at fault, unless the error already does.
    pub(crate) fn in_file(self, path: impl Into<PathBuf>) -> Self {
        match self {
            Self::Io { .. } | Self::InFile { .. } => self,
            _ => Self::InFile { path: path.into(), cause: Box::new(self) },
        }
    }
}

pub(crate) fn ensure(condition: bool, problem: impl FnOnce() -> String) -> Result<()> {
    condition.ok_or_else(|| Error::Invalid(problem()))
}
