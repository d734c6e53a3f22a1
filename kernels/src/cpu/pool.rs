//! The threads of one backend.
//!
//! The submitting thread walks the program, posts each parallel part as a job of numbered tasks, and works
//! on it too. Threads claim runs of consecutive tasks, long at first and short at the end. A job is over when
//! its tasks are, so nobody waits for a thread that has no core and has claimed nothing. Between jobs the
//! helpers spin, then yield, then park: they stay awake through a program and the gap before the next.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Error, Result};

const SPINS: usize = 200;
const AWAKE: Duration = Duration::from_micros(500);

/// Takes a run of tasks, and the index of the thread, which no other thread has.
type Work<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

/// Keeps a counter's cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

struct Board {
    threads: usize,
    /// The work, and how many tasks it has.
    job: UnsafeCell<(&'static Work<'static>, usize)>,
    unclaimed: Counter,
    unfinished: Counter,
    parked: Counter,
    panicked: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `job` is written only while no task is unfinished, and read only by the holder of such a task.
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
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left: usize| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.0.fetch_update(Acquire, Relaxed, claim) {
            // SAFETY: this thread holds unfinished tasks, and the claim saw the job being posted.
            let (work, count) = unsafe { *self.job.get() };
            let tasks = count - left..count - left + share(left);
            if catch_unwind(AssertUnwindSafe(|| work(tasks, thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.0.fetch_sub(share(left), Release);
        }
    }

    fn help(&self, thread: usize) {
        let called = || self.unclaimed.0.load(SeqCst) > 0 || self.closed.load(SeqCst);
        while !self.closed.load(SeqCst) {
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
            threads,
            job: UnsafeCell::new((&|_, _| (), 0)),
            unclaimed: Counter::default(),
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
        self.board.threads
    }

    /// Gives each of `count` tasks to `work` once, and returns when all are done.
    pub fn run(&mut self, count: usize, work: &Work) {
        if count <= 1 || self.helpers.is_empty() {
            return work(0..count, 0);
        }
        let board = &*self.board;
        // SAFETY: the last job is over, so nobody reads the cell. The work is called only for unfinished
        // tasks, and this function neither returns nor unwinds while there are any.
        unsafe { *board.job.get() = (std::mem::transmute::<&Work, &'static Work<'static>>(work), count) };
        board.unfinished.0.store(count, Relaxed);
        board.unclaimed.0.store(count, SeqCst);
        if board.parked.0.load(SeqCst) > 0 {
            self.wake();
        }
        board.work(0);
        wait(Duration::MAX, || board.unfinished.0.load(Acquire) == 0);
        assert!(!board.panicked.swap(false, Relaxed), "a CPU kernel panicked");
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
