//! How fast the threads read RAM, measured as the matrix kernels stream their weights.

use std::time::Instant;

use super::memory::Arena;
use super::multiply::stream;
use super::pool::Pool;
use super::simd::{Line, Simd, enter};
use crate::Result;

/// 256 MiB in all, which is well beyond the caches of a desktop CPU.
const TASKS: usize = 1024;
const TASK_LINES: usize = 4096;
const PASSES: usize = 2;
const PAGE_LINES: usize = 4096 / size_of::<Line>();

/// In bytes a second.
pub fn measure<S: Simd>(simd: S, pool: &mut Pool) -> Result<f64> {
    let lines = Arena::default().untouched::<Line>(TASKS * TASK_LINES)?;
    pool.run(TASKS, &|tasks, _| {
        // SAFETY: these lines are these tasks'.
        let lines = unsafe { lines.part(tasks.start * TASK_LINES, tasks.len() * TASK_LINES) };
        // Pages that were never written would all be one cached page of zeros.
        lines.iter_mut().step_by(PAGE_LINES).for_each(|line| line[0] = 1);
    });
    let pass = |_| {
        let start = Instant::now();
        pool.run(TASKS, &|tasks, _| {
            enter!(simd, {
                let mut sum = simd.splat_word(0);
                stream(simd, &lines[tasks.start * TASK_LINES..tasks.end * TASK_LINES], &mut sum);
                std::hint::black_box(simd.sum_words(sum));
            })
        });
        size_of_val(&*lines) as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..PASSES).map(pass).fold(0.0, f64::max))
}
