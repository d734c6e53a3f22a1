//! Weights on disk, one file for each piece, named by its hash and size.
//!
//! Nothing here is trusted: an entry is hashed each time that it is read. An entry is only ever appended to, by whoever
//! holds its lock, or removed. So a short one is a download to go on with, and several processes can share the folder.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;

/// The layout's version, and the folder that has it.
const VERSION: &str = "v1";
/// A twentieth of the disk is left free, or this if that is less.
const SPARE_BYTES: u64 = 2 << 30;

/// What a piece's bytes must be.
#[derive(Clone, Copy)]
pub(super) struct Key {
    pub hash: blake3::Hash,
    pub size: u64,
}

impl Key {
    pub fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.size && blake3::Hasher::new().update_rayon(bytes).finalize() == self.hash
    }

    fn file_name(&self) -> String {
        format!("{}-{}", self.hash, self.size)
    }

    fn of_file(path: &Path) -> Option<Self> {
        let (hash, size) = path.file_name()?.to_str()?.split_once('-')?;
        Some(Self { hash: hash.parse().ok()?, size: size.parse().ok()? })
    }
}

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    limit: u64,
}

impl Cache {
    /// Keeps at most `limit` bytes under `folder`.
    pub fn open(folder: &Path, limit: u64) -> io::Result<Self> {
        let cache = Self { folder: folder.join(VERSION), limit };
        cache.make_folder()?;
        cache.evict(0, SystemTime::now()).map(|_| cache)
    }

    fn make_folder(&self) -> io::Result<()> {
        let mut folder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(&self.folder)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(key.file_name())
    }

    /// The entry's bytes, mapped, if it is whole and right. One that is whole and wrong is removed.
    #[allow(unsafe_code)]
    pub(super) fn read(&self, key: Key) -> Option<Bytes> {
        let file = File::open(self.path(key)).ok()?;
        // SAFETY: the map is read-only and read as plain bytes, and entries are never shortened or rewritten.
        let map = unsafe { memmap2::Mmap::map(&file) }.ok().filter(|map| map.len() as u64 >= key.size)?;
        if key.matches(&map) {
            return Some(Bytes::from_owner(map));
        }
        tracing::warn!("{} is damaged, and is fetched again", self.path(key).display());
        self.remove(key);
        None
    }

    /// The entry to append to and its length, or nothing if it is whole or another worker is at it. To make room, it
    /// removes the entries that have gone unused longest, but none that was used `since`.
    pub(super) fn resume(&self, key: Key, since: SystemTime) -> io::Result<Option<(File, u64)>> {
        // The user may have cleared the cache.
        self.make_folder()?;
        let file = File::options().append(true).create(true).open(self.path(key))?;
        // It is only a hint of what to keep.
        file.set_modified(SystemTime::now()).ok();
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let length = file.metadata()?.len();
        if length >= key.size {
            return Ok(None);
        }
        if let Some(obstacle) = self.evict(key.size - length, since)? {
            self.remove(key);
            return Err(io::Error::other(obstacle));
        }
        Ok(Some((file, length)))
    }

    pub(super) fn remove(&self, key: Key) {
        fs::remove_file(self.path(key)).ok();
    }

    /// Returns what still stands in the way of writing `coming` bytes. Entries count at their full size from the
    /// moment that they exist, so workers that add some at once need no lock to stay within the limit.
    fn evict(&self, coming: u64, since: SystemTime) -> io::Result<Option<&'static str>> {
        let paths = fs::read_dir(&self.folder)?.filter_map(|entry| Some(entry.ok()?.path()));
        let entries: Vec<_> = paths.filter_map(|path| Some((Key::of_file(&path)?.size, path))).collect();
        let disk = fs4::statvfs(&self.folder)?;
        let wanted = coming + (disk.total_space() / 20).min(SPARE_BYTES);
        let mut lacking = if coming == 0 { 0 } else { wanted.saturating_sub(disk.available_space()) };
        let total = entries.iter().fold(0u64, |total, (size, _)| total.saturating_add(*size));
        let mut excess = total.saturating_sub(self.limit);
        if excess > 0 || lacking > 0 {
            let dated = entries
                .into_iter()
                .filter_map(|(size, path)| Some((fs::metadata(&path).ok()?.modified().ok()?, size, path)));
            // The system dates writes by a clock that lags a little, and a date far ahead is a wrong clock's.
            let recent = since - Duration::from_millis(20)..SystemTime::now() + Duration::from_secs(60);
            let mut unused: Vec<_> = dated.filter(|(used, ..)| !recent.contains(used)).collect();
            unused.sort();
            for (_, size, path) in unused {
                if excess > 0 || lacking > 0 {
                    fs::remove_file(path).ok();
                    (excess, lacking) = (excess.saturating_sub(size), lacking.saturating_sub(size));
                }
            }
        }
        Ok(if lacking > 0 {
            Some("No space left on the disk")
        } else {
            (excess > 0).then_some("they take more than --cache-size")
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn key(bytes: &[u8]) -> Key {
        Key { hash: blake3::hash(bytes), size: bytes.len() as u64 }
    }

    fn ago(seconds: u64) -> SystemTime {
        SystemTime::now() - Duration::from_secs(seconds)
    }

    /// Returns the bytes that were there already.
    fn add(cache: &Cache, bytes: &[u8], used: SystemTime) -> io::Result<u64> {
        let (mut file, length) = cache.resume(key(bytes), ago(10))?.unwrap();
        file.write_all(&bytes[length as usize..]).and_then(|()| file.set_modified(used)).map(|()| length)
    }

    #[test]
    fn an_entry_is_resumed_by_one_writer_and_read_only_when_right() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, bytes) = (Cache::open(folder.path(), 100).unwrap(), b"0123456789");
        let (mut file, _) = cache.resume(key(bytes), ago(10)).unwrap().unwrap();
        file.write_all(&bytes[..4]).unwrap();
        assert!(cache.read(key(bytes)).is_none() && cache.resume(key(bytes), ago(10)).unwrap().is_none());
        drop(file);
        assert_eq!(add(&cache, bytes, ago(0)).unwrap(), 4);
        assert_eq!(cache.read(key(bytes)).unwrap(), bytes[..]);

        for damaged in [&b"0123456788"[..], b"0123456789a"] {
            fs::write(cache.path(key(bytes)), damaged).unwrap();
            assert!(cache.read(key(bytes)).is_none());
            assert_eq!(add(&cache, bytes, ago(0)).unwrap(), 0);
        }
    }

    #[test]
    fn the_longest_unused_entries_go_first_and_never_those_of_this_load() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, pieces) =
            (Cache::open(folder.path(), 30).unwrap(), [0, 1, 2, 3, 4, 5].map(|value| [value; 10]));
        let kept = || pieces.map(|piece| cache.read(key(&piece)).is_some());
        for (piece, age) in pieces.iter().zip([50, 70, 60, 0]) {
            add(&cache, piece, ago(age)).unwrap();
        }
        assert_eq!(kept(), [true, false, true, true, false, false]);

        let other = cache.folder.join("notes.txt");
        fs::write(&other, [0; 99]).unwrap();
        assert!(cache.resume(key(&pieces[2]), ago(10)).unwrap().is_none());
        add(&cache, &pieces[4], ago(0)).unwrap();
        assert!(add(&cache, &pieces[5], ago(0)).unwrap_err().to_string().contains("--cache-size"));
        assert_eq!(kept(), [false, false, true, true, true, false]);
        assert!(other.exists());
    }
}
