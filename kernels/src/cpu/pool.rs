//! The threads of one backend.
//!
//! The submitting thread walks the program, posts each parallel part as a job of numbered tasks, and works
//! on it too. Each thread is dealt an equal run of tasks. It claims them from the front, so that its weights
//! are one stream, and then takes from the back of the others' runs. A job is over when its tasks are, so
//! nobody waits for a thread that has no core and has claimed nothing. Between jobs the helpers spin, then
//! yield, then park: they stay awake through a program and the gap before the next.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// A claim takes one part in this many of what is left of a run.
const PARTS: u64 = 4;
const SPINS: usize = 200;
const AWAKE: Duration = Duration::from_micros(500);

/// Takes a run of tasks, and the index of the thread, which no other thread has.
type Work<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

/// Keeps a counter's cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Tasks that nobody has claimed: the first in the low half of a word, and their end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Run(AtomicU64);

impl Run {
    fn claim(&self, from_front: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let take = |run: u64| {
            let (first, end) = (run & u64::from(u32::MAX), run >> 32);
            let count = (end - first).div_ceil(PARTS);
            claimed = if from_front { first..first + count } else { end - count..end };
            (count > 0).then(|| if from_front { run + count } else { run - (count << 32) })
        };
        self.0.try_update(Acquire, Relaxed, take).ok()?;
        Some(claimed.start as usize..claimed.end as usize)
    }
}

struct Board {
    work: UnsafeCell<&'static Work<'static>>,
    /// One for each thread.
    runs: Vec<Run>,
    /// How many jobs there have been.
    posted: Counter,
    unfinished: Counter,
    parked: Counter,
    panicked: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `work` is written only while no task is unfinished, and read only by the holder of such a task.
unsafe impl Sync for Board {}

pub struct Pool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
}

/// Spins and then yields until `ready` holds, or `patience` has passed. Says whether it holds.
fn wait(patience: Duration, ready: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..if since.is_none() { SPINS } else { 1 } {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > patience {
            return false;
        }
        thread::yield_now();
    }
}

impl Board {
    fn work(&self, thread: usize) {
        let mut finished = 0;
        for owner in (thread..self.runs.len()).chain(0..thread) {
            while let Some(tasks) = self.runs[owner].claim(owner == thread) {
                finished += tasks.len();
                // SAFETY: this thread holds unfinished tasks, and its claim saw their work being posted.
                let work = unsafe { *self.work.get() };
                if catch_unwind(AssertUnwindSafe(|| work(tasks, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }

    fn help(&self, thread: usize) {
        while !self.closed.load(SeqCst) {
            let seen = self.posted.0.load(SeqCst);
            let called = || self.posted.0.load(SeqCst) != seen || self.closed.load(SeqCst);
            self.work(thread);
            if !wait(AWAKE, called) {
                self.parked.0.fetch_add(1, SeqCst);
                if !called() {
                    thread::park();
                }
                self.parked.0.fetch_sub(1, SeqCst);
            }
        }
    }
}

impl Pool {
    /// `threads` counts the submitting thread.
    pub fn new(threads: usize) -> Result<Self> {
        if threads == 0 {
            return Err(Error::Unsupported("a thread count of zero".into()));
        }
        let board = Board {
            work: UnsafeCell::new(&|_, _| ()),
            runs: (0..threads).map(|_| Run::default()).collect(),
            posted: Counter::default(),
            unfinished: Counter::default(),
            parked: Counter::default(),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        };
        let mut pool = Self { board: Arc::new(board), helpers: Vec::new() };
        for index in 1..threads {
            let board = pool.board.clone();
            let helper = thread::Builder::new().name(format!("cpu-{index}")).spawn(move || board.help(index));
            let failed =
                |cause| Error::Device(format!("cannot start {threads} threads: {cause}; lower --threads"));
            pool.helpers.push(helper.map_err(failed)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.runs.len()
    }

    /// Gives each of `count` tasks to `work` once, and returns when all are done.
    pub fn run(&mut self, count: usize, work: &Work) {
        if count <= 1 || self.helpers.is_empty() {
            return work(0..count, 0);
        }
        let (board, tasks) = (&*self.board, u32::try_from(count).expect("a job has fewer than 2^32 tasks"));
        // SAFETY: the last job is over, so nobody reads the cell. The work is called only for unfinished
        // tasks, and this function neither returns nor unwinds while there are any.
        unsafe { *board.work.get() = std::mem::transmute::<&Work, &'static Work<'static>>(work) };
        board.unfinished.0.store(count, Relaxed);
        let first = |thread: usize| (u64::from(tasks) * thread as u64).div_ceil(board.runs.len() as u64);
        for (thread, run) in board.runs.iter().enumerate() {
            run.0.store(first(thread) | first(thread + 1) << 32, Release);
        }
        board.posted.0.fetch_add(1, SeqCst);
        if board.parked.0.load(SeqCst) > 0 {
            self.wake();
        }
        board.work(0);
        wait(Duration::MAX, || board.unfinished.0.load(Acquire) == 0);
        assert!(!board.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }

    /// Each task's result, in order.
    pub fn map<T: Send + Sync>(&mut self, count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
        self.run(count, &|tasks, _| tasks.for_each(|task| _ = results[task].set(work(task))));
        results.into_iter().map(|result| result.into_inner().expect("every task has run")).collect()
    }

    fn wake(&self) {
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.wake();
        for helper in self.helpers.drain(..) {
            // A helper catches the panics of its tasks, so there is nothing to learn here.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::new(7).unwrap();
        for count in (0..3000).map(|round| round % 97) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|tasks, _| tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed)));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn parked_helpers_wake_for_a_job() {
        let mut pool = Pool::new(3).unwrap();
        wait(Duration::MAX, || pool.board.parked.0.load(SeqCst) == 2);
        let (meeting, threads) = (std::sync::Barrier::new(3), AtomicUsize::new(0));
        pool.run(3, &|_, thread| {
            meeting.wait();
            threads.fetch_or(1 << thread, Relaxed);
        });
        assert_eq!(threads.into_inner(), 0b111);
    }

    #[test]
    #[should_panic(expected = "a CPU kernel panicked")]
    fn a_panic_reaches_the_submitter() {
        Pool::new(3).unwrap().run(50, &|tasks, _| assert!(!tasks.contains(&31)));
    }
}
