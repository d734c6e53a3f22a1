//! Turns a `MODEL` argument into a path, downloading from the Hugging Face hub if need be.

mod cache;
mod choice;
mod error;
mod name;
mod remote;

use std::env;
use std::path::{Path, PathBuf};

use cache::Cache;
use choice::Choice;
pub use error::Error;
use name::Name;
pub use name::display_name;
use remote::Remote;
pub use remote::tls;

/// The GGUF file or the folder that `model` names: a path, `owner/repo` or `owner/repo:Q4_K_M`.
///
/// It blocks while it downloads, and draws progress bars on stderr.
pub fn resolve(model: &str) -> Result<PathBuf, Error> {
    if Path::new(model).exists() { Ok(model.into()) } else { Hub::from_env()?.fetch(model) }
}

/// Where models come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
}

impl Hub {
    /// The settings that the hub's own tools use.
    pub fn from_env() -> Result<Self, Error> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let saved_token =
            || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        Ok(Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: variable("HF_TOKEN").or_else(saved_token).map(|token| token.trim().into()),
            cache: path("HF_HUB_CACHE").or_else(|| in_home("hub")).ok_or(Error::NoHome)?,
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())),
        })
    }

    /// The path of a model named `owner/repo` or `owner/repo:TAG`. A cached one needs no network.
    pub fn fetch(&self, model: &str) -> Result<PathBuf, Error> {
        let name = Name::parse(model)?;
        let cache = Cache::new(&self.cache, name.repo);
        let usable = match cached(&cache, &name) {
            Some(Cached::Whole(path)) => return Ok(path),
            Some(Cached::Usable(path)) => Some(path),
            None => None,
        };
        let remote = match self.offline {
            true => Err(Error::Offline { model: model.into(), cache: self.cache.clone() }),
            false => Remote::open(self, name.repo),
        };
        let remote = match remote {
            Ok(remote) => remote,
            Err(error) => return usable.ok_or(error),
        };
        let snapshot = cache.snapshot(remote.commit());
        let store = |path: &str| {
            let file = remote.file(path)?;
            cache.store(&snapshot, file, |offset| remote.read(file, offset))
        };
        let paths = remote.paths();
        let choice = Choice::new(&name, &paths, choice::has_checkpoint(&paths))?;
        choice.files.iter().try_for_each(|path| store(path))?;
        choice.shards(&snapshot)?.iter().try_for_each(|path| store(path))?;
        cache.set_main(remote.commit(), &paths)?;
        Ok(choice.path(&snapshot))
    }
}

enum Cached {
    Whole(PathBuf),
    /// It can be opened, but the hub may have more of it, such as its chat template.
    Usable(PathBuf),
}

fn cached(cache: &Cache, name: &Name) -> Option<Cached> {
    let main = cache.main()?;
    let choice = Choice::new(name, &main.paths, main.may_have_checkpoint).ok()?;
    let shards = choice.shards(&main.folder).ok()?;
    let complete = choice.files.iter().chain(&shards).all(|path| main.paths.contains(path));
    let state = if main.may_lack_settings && !choice.is_gguf { Cached::Usable } else { Cached::Whole };
    complete.then(|| state(choice.path(&main.folder)))
}
