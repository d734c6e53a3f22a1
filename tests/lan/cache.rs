//! What a worker keeps on disk saves fetching, and can never make it run the wrong weights.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::cluster::{answer, await_stages};
use crate::process::{ONE_CPU, Process, TOKEN, assert_mentions, assert_refused, tandem};
use crate::server::Server;
use crate::skip;
use crate::tiny::{self, Tiny};

const REMOTE: &str = "--devices none --cluster 127.0.0.1:0 --context 256";

struct Trial {
    tiny: Tiny,
    cache: TempDir,
}

impl Trial {
    fn new() -> Self {
        Self { tiny: Tiny::new(), cache: TempDir::new().unwrap() }
    }

    fn worker(&self, entrance: &str, options: &str) -> Command {
        let cache = self.cache.path().to_str().unwrap();
        tandem(&["worker", "--join", entrance, "--cache", cache], options)
    }

    /// Starts a cluster, checks its answer, and returns the bytes of weights that were sent and the worker's log.
    fn serve_by(&self, options: &str, worker: impl FnOnce(&str) -> Command) -> (u64, String) {
        let alone = Server::ready(self.tiny.path(), &format!("{ONE_CPU} --context 256"));
        let mut server = Server::start(self.tiny.path(), &format!("{REMOTE} {options}"));
        let mut worker = Process::start(&mut worker(&server.entrance()));
        server.await_health();
        assert_eq!(answer(&server, "Hello", 8), answer(&alone, "Hello", 8));
        worker.signal("TERM");
        assert!(worker.exit().success());
        (server.metric("tandem_weights_sent_bytes_total") as u64, worker.log())
    }

    fn serve(&self, options: &str) -> (u64, String) {
        self.serve_by("", |entrance| self.worker(entrance, &format!("{ONE_CPU} {options}")))
    }

    /// With their sizes, the largest first.
    fn entries(&self) -> Vec<(u64, PathBuf)> {
        let entries = fs::read_dir(self.cache.path().join("v1")).unwrap().map(Result::unwrap);
        let mut entries: Vec<_> =
            entries.map(|entry| (entry.metadata().unwrap().len(), entry.path())).collect();
        entries.sort_by(|one, other| other.cmp(one));
        entries
    }

    fn kept(&self) -> u64 {
        self.entries().iter().map(|entry| entry.0).sum()
    }
}

fn edit(path: &PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_restart_fetches_only_what_is_missing_damaged_or_changed() {
    let trial = Trial::new();
    assert_eq!(trial.serve("").0, trial.kept());
    assert_eq!(trial.serve("").0, 0);

    let entries = trial.entries();
    edit(&entries[0].1, |bytes| bytes[999] ^= 1);
    edit(&entries[1].1, |bytes| bytes.truncate(1000));
    edit(&entries[2].1, |bytes| *bytes = vec![7; 1000]);
    let (sent, log) = trial.serve("");
    assert_eq!(sent, entries[0].0 + (entries[1].0 - 1000) + (2 * entries[2].0 - 1000));
    assert_mentions(&log, &["is damaged"]);

    // The last tensor changes, in a file of the same size and date.
    let (file, mut weights) = (trial.tiny.file("model.safetensors"), tiny::weights("F32"));
    let date = fs::metadata(&file).unwrap().modified().unwrap();
    *weights.last_mut().unwrap() ^= 0x80;
    fs::write(&file, weights).unwrap();
    fs::File::open(&file).unwrap().set_modified(date).unwrap();
    assert_eq!(trial.serve("").0, 4 * 128 * 192);
}

#[test]
fn a_cache_that_is_too_small_keeps_to_its_limit() {
    let trial = Trial::new();
    let (all, log) = trial.serve("--cache-size 1MB");
    assert_mentions(&log, &["--cache-size"]);
    assert!((500_000..=1_000_000).contains(&trial.kept()) && all > 2_000_000);
}

#[test]
fn the_devices_of_one_worker_share_its_cache() {
    let trial = Trial::new();
    let mut server = Server::start(trial.tiny.path(), &format!("{REMOTE} --split layers --wait-for 2"));
    let _worker = Process::start(&mut trial.worker(&server.entrance(), "--devices cpu,cpu --threads 1"));
    let status = await_stages(&server, 2);
    assert_eq!(status["links"][0]["latency"], status["links"][1]["latency"]);
    assert_eq!(trial.serve("").0, 0);
}

#[test]
fn a_failing_write_or_a_full_disk_leaves_weights_in_memory() {
    let trial = Trial::new();
    trial.serve("");
    let entry = &trial.entries()[0].1;
    fs::remove_file(entry).and_then(|()| std::os::unix::fs::symlink("/dev/full", entry)).unwrap();
    assert_mentions(&trial.serve("").1, &["not all weights can be kept", "No space left"]);

    let small_disk = |then: &str| {
        let script = format!("mount -t tmpfs -o size=1m disk \"$0\" && exec {then}");
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &script]).arg(trial.cache.path()).env("TANDEM_TOKEN", TOKEN);
        command
    };
    if !small_disk("true").output().is_ok_and(|output| output.status.success()) {
        return skip("it cannot mount a small disk");
    }
    let (_, log) = trial.serve_by("", |entrance| {
        let (worker, mut command) = (trial.worker(entrance, ONE_CPU), small_disk("\"$@\""));
        command.arg(worker.get_program()).args(worker.get_args());
        command
    });
    assert_mentions(&log, &["not all weights can be kept", "No space left"]);
}

#[test]
fn a_cache_that_cannot_be_made_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let worker = |options| {
        tandem(&["worker", "--join", "127.0.0.1:1", "--cache", file.path().to_str().unwrap()], options)
    };
    assert_refused(&mut worker(""), &["cannot keep weights in", "--cache-size 0"]);
    assert_refused(&mut worker("--cache-size 0"), &["no effect"]);
}
