//! One repository in the cache that the hub's own tools share.
//!
//! `blobs/HASH` holds contents, `snapshots/COMMIT/PATH` links to them, `refs/main` names a commit,
//! and an empty `.no_exist/COMMIT/PATH` records that the commit has no such file.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use crate::Error;
use crate::choice::{CHECKPOINT_FILES, OPTIONAL};
use crate::remote::File;

const BUFFER_BYTES: usize = 1 << 20;

pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// What the cache holds of the main branch.
pub(crate) struct Snapshot {
    pub folder: PathBuf,
    pub paths: BTreeSet<String>,
    /// The repository is not known to be without safetensors.
    pub may_have_checkpoint: bool,
    /// Some optional file is neither here nor known not to exist. Other tools fetch only what they use.
    pub may_lack_settings: bool,
}

impl Cache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn absence_mark(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn main(&self) -> Option<Snapshot> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        let folder = self.snapshot(commit.trim());
        let mut paths = BTreeSet::new();
        list(&folder, "", &mut paths).ok()?;
        let may_exist = |name: &str| !self.absence_mark(commit.trim(), name).exists();
        let may_have_checkpoint = CHECKPOINT_FILES.into_iter().any(may_exist);
        let may_lack_settings = OPTIONAL.into_iter().any(|name| !paths.contains(name) && may_exist(name));
        Some(Snapshot { folder, paths, may_have_checkpoint, may_lack_settings })
    }

    /// `paths` are all the files that the commit has.
    pub fn set_main(&self, commit: &str, paths: &BTreeSet<String>) -> Result<(), Error> {
        for name in CHECKPOINT_FILES.into_iter().chain(OPTIONAL).filter(|name| !paths.contains(*name)) {
            create(&self.absence_mark(commit, name), |path| fs::write(path, ""))?;
        }
        create(&self.folder.join("refs/main"), |path| fs::write(path, commit))
    }

    /// Puts `file` in `snapshot`. If its contents are new, `read` gives them from some offset on.
    pub fn store<R: Read>(
        &self,
        snapshot: &Path,
        file: &File,
        read: impl FnOnce(u64) -> Result<(u64, R), Error>,
    ) -> Result<(), Error> {
        let _lock = create(&self.locks.join(format!("{}.lock", file.blob())), |path| {
            fs::File::create(path).and_then(|lock| lock.lock().map(|()| lock))
        })?;
        let (link, blob) = (snapshot.join(&file.path), self.folder.join("blobs").join(file.blob()));
        if link.exists() {
            return Ok(());
        }
        if !blob.exists() {
            let partial = blob.with_extension("incomplete");
            download(file, &partial, read)?;
            fs::rename(&partial, &blob).map_err(Error::io(&blob))?;
        }
        // A link that is already there lost its blob, and has it again.
        if link.is_symlink() {
            return Ok(());
        }
        cfg_select! {
            unix => {
                let target = format!("{}blobs/{}", "../".repeat(file.path.split('/').count() + 1), file.blob());
                create(&link, |link| std::os::unix::fs::symlink(target, link))
            }
            // A symbolic link would need a privilege.
            _ => create(&link, |link| fs::hard_link(blob, link)),
        }
    }
}

/// Makes `path` by `make`, and the folders above it first.
fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Error> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(Error::io(path))
}

fn list(folder: &Path, prefix: &str, paths: &mut BTreeSet<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            list(&entry.path(), &format!("{path}/"), paths)?;
        } else if entry.path().exists() {
            paths.insert(path);
        }
    }
    Ok(())
}

/// Completes `partial`, and checks it against what the hub said of the file.
fn download<R: Read>(
    file: &File,
    partial: &Path,
    read: impl FnOnce(u64) -> Result<(u64, R), Error>,
) -> Result<(), Error> {
    let disk = Error::io(partial);
    let mut out =
        create(partial, |path| fs::File::options().read(true).append(true).create(true).open(path))?;
    let kept = out.metadata().map_err(&disk)?.len();
    let (start, body) = read(if kept < file.size { kept } else { 0 })?;
    out.set_len(start).map_err(&disk)?;

    let mut hash = digest::Context::new(&digest::SHA256);
    each_block(&out, &disk, |block| {
        hash.update(block);
        Ok(())
    })?;
    let bar = progress_bar(file).with_position(start);
    let interrupted =
        |cause: io::Error| Error::Interrupted { file: file.path.clone(), cause: cause.to_string() };
    each_block(bar.wrap_read(body.take(file.size - start)), interrupted, |block| {
        hash.update(block);
        out.write_all(block).map_err(&disk)
    })?;
    if bar.position() < file.size {
        return Err(interrupted(io::ErrorKind::UnexpectedEof.into()));
    }

    let sha256: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if file.sha256().is_some_and(|expected| expected != sha256) {
        fs::remove_file(partial).map_err(&disk)?;
        return Err(Error::Damaged(file.path.clone()));
    }
    out.sync_all().map_err(&disk)
}

fn each_block(
    mut source: impl Read,
    unreadable: impl Fn(io::Error) -> Error,
    mut take: impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match source.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => take(&buffer[..count])?,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(unreadable(cause)),
        }
    }
}

fn progress_bar(file: &File) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:32} {wide_bar} {bytes:>10} / {total_bytes:10} {eta:>3}")
        .expect("the template is valid");
    ProgressBar::new(file.size)
        .with_style(style)
        .with_message(file.path.clone())
        .with_finish(ProgressFinish::Abandon)
}
