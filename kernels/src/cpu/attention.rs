//! [`Attend`] as jobs for the pool.
//!
//! The first job norms and turns queries and keys, and writes the cache: a task is one row of one key-value
//! head. A task of the second is a run of one sequence's rows in one key-value head. In prefill it covers all
//! their pages. In decode it covers one split of them, so that there is work for every thread, and a third job
//! joins the splits. A row's splits depend only on its last page, which the rows of a run in decode share.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tandem_model::Rope;
use tandem_step::{DECODE_ROWS, KvType, PAGE_TOKENS, Phase};

use super::activations::Scaling;
use super::cache::Cache;
use super::flash::{self, History, Queries, state_len};
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::{Simd, enter};
use crate::batch::Row;
use crate::{Attend, Heads, Program, Result};

const LARGEST_HEAD: usize = 256;
/// About how many queries share one pass over the cache in prefill.
const RUN_QUERIES: usize = 96;
const MOST_SPLITS: usize = 32;
const LEAST_SPLIT_PAGES: usize = 4;

/// What the attention operations of a program share.
pub struct Attention {
    pairs: usize,
    /// For each row, rope's cosines and then its sines.
    turns: Region<f32>,
    /// By key-value head, then row.
    queries: Region<f32>,
    /// By thread in prefill. By run, key-value head and split in decode.
    states: Region<f32>,
    /// The rows of each task.
    runs: Vec<Range<usize>>,
}

/// One operation on one batch.
pub struct Request<'a> {
    pub phase: Phase,
    pub rows: &'a [Row<'a>],
    pub heads: Heads,
    pub norms: Option<[Scaling<'a>; 2]>,
    pub scale: f32,
    pub gated: bool,
    pub checked: bool,
    pub qkv: &'a [f32],
}

impl Request<'_> {
    /// `head` counts through queries, keys, values and gates.
    #[inline(always)]
    fn head(&self, row: usize, head: usize) -> &[f32] {
        let Heads { queries, kv, size } = self.heads;
        &self.qkv[(row * ((1 + usize::from(self.gated)) * queries + 2 * kv) + head) * size..][..size]
    }

    /// Joins a query's states into its result. `query` counts through the heads of all rows.
    ///
    /// # Safety
    /// Nobody else may be using that result.
    #[inline(always)]
    unsafe fn finish<'a, S: Simd>(
        &self,
        simd: S,
        query: usize,
        states: impl Iterator<Item = &'a [f32]> + Clone,
        output: &Region<f32>,
    ) {
        let Heads { queries, kv, size } = self.heads;
        // SAFETY: the caller has it to itself.
        let result = unsafe { output.part(query * size, size) };
        flash::finish(simd, states, result);
        if self.gated {
            let gates = self.head(query / queries, queries + 2 * kv + query % queries);
            for (value, gate) in result.as_chunks_mut().0.iter_mut().zip(gates.as_chunks().0) {
                *value = simd.float_lanes(simd.times_sigmoid(simd.floats(value), simd.floats(gate)));
            }
        }
    }
}

fn run_rows(heads: Heads) -> usize {
    RUN_QUERIES.div_ceil(heads.group())
}

/// The pages of each split for a row.
fn splits(row: &Row) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
    let pages = row.position / PAGE_TOKENS + 1;
    let step = pages.div_ceil(MOST_SPLITS).max(LEAST_SPLIT_PAGES);
    (0..pages).step_by(step).map(move |first| first..pages.min(first + step))
}

impl Attention {
    pub fn new(arena: &mut Arena, program: &Program, rows: usize, threads: usize) -> Result<Self> {
        let most = |size: &dyn Fn(Heads) -> usize| {
            program.attends().map(|&Attend { heads, .. }| size(heads)).max().unwrap_or(0)
        };
        let states = |heads: Heads| {
            let decode = rows.min(DECODE_ROWS) * heads.queries * MOST_SPLITS;
            decode.max(threads * run_rows(heads) * heads.group()) * state_len(heads.size)
        };
        let pairs = program.rope.frequencies.len();
        Ok(Self {
            pairs,
            turns: arena.touched(&[rows, 2 * pairs])?,
            queries: arena.touched(&[rows, most(&|heads| heads.queries * heads.size)])?,
            states: arena.touched(&[most(&states)])?,
            runs: Vec::with_capacity(rows),
        })
    }

    /// Takes the batch's angles, once for all operations.
    pub fn begin(&mut self, pool: &mut Pool, rope: &Rope, rows: &[Row]) {
        pool.run(rows.len(), &|tasks, _| {
            for row in tasks {
                // SAFETY: the row is this task's.
                let turns = unsafe { self.turns.part(row * 2 * self.pairs, 2 * self.pairs) };
                for (pair, turn) in rope.turns(rows[row].position).enumerate() {
                    (turns[pair], turns[self.pairs + pair]) = turn;
                }
            }
        });
    }

    /// Says whether all that it read of the cache matched its checksums.
    pub fn run<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        request: &Request,
        cache: &mut Cache,
        output: &mut Region<f32>,
    ) -> bool {
        let rows = request.rows.len();
        pool.run(request.heads.kv * rows, &|tasks, _| {
            enter!(simd, {
                for task in tasks {
                    self.store(simd, request, cache, task / rows, task % rows);
                }
            })
        });
        self.runs.clear();
        for (index, row) in request.rows.iter().enumerate() {
            let has_room = |run: &Range<usize>| match request.phase {
                Phase::Prefill => run.len() < run_rows(request.heads),
                Phase::Decode => !row.position.is_multiple_of(PAGE_TOKENS),
            };
            match self.runs.last_mut() {
                Some(run) if has_room(run) && request.rows[run.start].sequence.slot == row.sequence.slot => {
                    run.end += 1
                }
                _ => self.runs.push(index..index + 1),
            }
        }
        match request.phase {
            Phase::Prefill => self.prefill(simd, pool, request, cache, output),
            Phase::Decode => self.decode(simd, pool, request, cache, output),
        }
    }

    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, request: &Request, cache: &Cache, head: usize, row: usize) {
        let Heads { queries, kv, size } = request.heads;
        let (group, input) = (request.heads.group(), |head| request.head(row, head));
        // SAFETY: this head's queries in this row are this task's.
        let turned =
            unsafe { self.queries.part((head * request.rows.len() + row) * group * size, group * size) };
        let scale = std::f32::consts::LOG2_E * request.scale;
        for (index, query) in turned.chunks_exact_mut(size).enumerate() {
            self.turn(simd, row, request.norms.map(|norms| norms[0]), input(head * group + index), query);
            query.iter_mut().for_each(|value| *value *= scale);
        }
        let key = &mut [0.0; LARGEST_HEAD][..size];
        self.turn(simd, row, request.norms.map(|norms| norms[1]), input(queries + head), key);
        let Row { position, pages, .. } = request.rows[row];
        let (page, value) = (pages[position / PAGE_TOKENS], input(queries + kv + head));
        // SAFETY: this job only writes the cache, and the coordinator lets no two rows of a step write one
        // place in a page.
        unsafe {
            match cache.kv {
                KvType::F16 => cache.write::<S, u16>(simd, head, page, position % PAGE_TOKENS, [key, value]),
                KvType::Q8 => cache.write::<S, i8>(simd, head, page, position % PAGE_TOKENS, [key, value]),
            }
        }
    }

    #[inline(always)]
    fn turn<S: Simd>(&self, simd: S, row: usize, norm: Option<Scaling>, input: &[f32], output: &mut [f32]) {
        match norm {
            Some(norm) => _ = norm.apply(simd, input, output),
            None => output.copy_from_slice(input),
        }
        let (cosines, sines) = self.turns[row * 2 * self.pairs..][..2 * self.pairs].split_at(self.pairs);
        let (low, high) = output.split_at_mut(self.pairs);
        for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
            (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
        }
    }

    /// The flash kernel, on consecutive rows of one sequence.
    fn attend<S: Simd>(
        &self,
        simd: S,
        request: &Request,
        rows: Range<usize>,
        history: &History,
        states: &mut [f32],
    ) -> bool {
        let (group, size) = (request.heads.group(), request.heads.size);
        let first = (history.head * request.rows.len() + rows.start) * group * size;
        let values = &self.queries[first..][..rows.len() * group * size];
        let queries = Queries { values, size, group, first_position: request.rows[rows.start].position };
        match history.cache.kv {
            KvType::F16 => enter!(simd, flash::attend::<S, u16>(simd, &queries, history, states)),
            KvType::Q8 => enter!(simd, flash::attend::<S, i8>(simd, &queries, history, states)),
        }
    }

    fn prefill<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        request: &Request,
        cache: &Cache,
        output: &Region<f32>,
    ) -> bool {
        let Request { rows, heads, checked, .. } = *request;
        let (group, len, intact) = (heads.group(), state_len(heads.size), AtomicBool::new(true));
        pool.run(heads.kv * self.runs.len(), &|tasks, thread| {
            let thread_len = run_rows(heads) * group * len;
            // SAFETY: each thread has its own states.
            let states = unsafe { self.states.part(thread * thread_len, thread_len) };
            for task in tasks {
                // Later rows have more to read, so they go first.
                let (head, run) =
                    (task / self.runs.len(), &self.runs[self.runs.len() - 1 - task % self.runs.len()]);
                let last = &rows[run.end - 1];
                let history = History {
                    cache,
                    head,
                    table: last.pages,
                    pages: 0..last.position / PAGE_TOKENS + 1,
                    checked,
                };
                if !self.attend(simd, request, run.clone(), &history, states) {
                    intact.store(false, Relaxed);
                }
                enter!(simd, {
                    for (index, state) in states.chunks_exact(len).take(run.len() * group).enumerate() {
                        let query =
                            (run.start + index / group) * heads.queries + head * group + index % group;
                        // SAFETY: this head's queries in these rows are this task's.
                        unsafe { request.finish(simd, query, std::iter::once(state), output) };
                    }
                });
            }
        });
        intact.into_inner()
    }

    fn decode<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        request: &Request,
        cache: &Cache,
        output: &Region<f32>,
    ) -> bool {
        let Request { rows, heads, checked, .. } = *request;
        let (group, len, intact) = (heads.group(), state_len(heads.size), AtomicBool::new(true));
        let most = rows.iter().map(|row| splits(row).len()).max().unwrap_or(0);
        // Where the states of a run's queries in one head and split start.
        let first = |run: &Range<usize>, head: usize, split: usize| {
            (run.start * heads.kv * most + (head * most + split) * run.len()) * group * len
        };
        pool.run(self.runs.len() * heads.kv * most, &|tasks, _| {
            for task in tasks {
                let (run, head, split) =
                    (&self.runs[task / most / heads.kv], task / most % heads.kv, task % most);
                let Some(pages) = splits(&rows[run.start]).nth(split) else { continue };
                // SAFETY: each task has its own states.
                let states = unsafe { self.states.part(first(run, head, split), run.len() * group * len) };
                let history = History { cache, head, table: rows[run.start].pages, pages, checked };
                if !self.attend(simd, request, run.clone(), &history, states) {
                    intact.store(false, Relaxed);
                }
            }
        });
        pool.run(self.runs.len() * heads.kv, &|tasks, _| {
            enter!(simd, {
                for task in tasks {
                    let (run, head) = (&self.runs[task / heads.kv], task % heads.kv);
                    for index in 0..run.len() * group {
                        let states =
                            self.states[first(run, head, 0) + index * len..].chunks(run.len() * group * len);
                        let states = states.take(splits(&rows[run.start]).len());
                        let query =
                            (run.start + index / group) * heads.queries + head * group + index % group;
                        // SAFETY: this head's queries in these rows are this task's.
                        unsafe { request.finish(simd, query, states, output) };
                    }
                }
            })
        });
        intact.into_inner()
    }
}
