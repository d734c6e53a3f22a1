//! Runs the `tandem` binary. Every wait has an end, and no process outlives its test.

use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

/// Far beyond what any wait takes on a loaded machine. It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(300);
pub const TOKEN: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
/// Tests run side by side, so each CPU worker takes one thread.
pub const ONE_CPU: &str = "--devices cpu --threads 1";

/// Writes past the test harness's capture, which would hide the word from a passing test.
pub fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    let (test, mut stderr) = (std::thread::current(), std::io::stderr());
    writeln!(stderr, "{} skipped: {reason}", test.name().unwrap_or("a test")).unwrap();
}

/// Asks until there is an answer.
#[track_caller]
pub fn eventually<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "expected all of {words:?} in:\n{text}");
}

/// `tandem` with `arguments` as they are, and then `options` split at spaces.
pub fn tandem(arguments: &[&str], options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tandem"));
    command.args(arguments).args(options.split_whitespace());
    command.env("TANDEM_TOKEN", TOKEN).env_remove("TANDEM_API_KEY").env_remove("RUST_LOG");
    command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

pub fn worker(address: &str, name: &str) -> Process {
    Process::start(&mut tandem(&["worker", "--join", address, "--name", name], ONE_CPU))
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let mut process = Process::start(command);
    assert!(process.exit().success());
    std::fs::read_to_string(&process.stdout).unwrap()
}

/// Runs a command that must fail, and not by a panic, with an error that has all of `words`.
#[track_caller]
pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let mut process = Process::start(command);
    assert_eq!(process.exit().code(), Some(1));
    assert_mentions(process.log().split_once("error: ").expect("no error was printed").1, words);
}

pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into()
    }

    /// Waits for a whole line of standard error that has `words`, and returns what follows them.
    #[track_caller]
    pub fn says(&mut self, words: &str) -> String {
        eventually(words, || {
            let ended = self.child.try_wait().unwrap().is_some();
            let rest =
                self.log().split_once(words).and_then(|(_, rest)| Some(rest.split_once('\n')?.0.into()));
            assert!(rest.is_some() || !ended, "the process ended without saying {words:?}");
            rest
        })
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        eventually("the process to end", || self.child.try_wait().unwrap())
    }

    /// Sends a signal by its name, such as `TERM`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("--- standard error of process {}\n{log}", self.child.id());
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
