//! The ranks of one stage: what any range of layers takes of their memory and time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use tandem_model::{BlockSize, Division, FeedForward, Footprint};
use tandem_step::{Limits, PAGE_TOKENS};

use super::{Link, Planner};

/// Seconds that a block takes beyond reading its weights. One with experts has twice as many kernels.
const BLOCK: f64 = 6e-6;
/// Shares are rounded to whole parts in so many of the largest.
const SHARE_STEPS: f64 = 32.0;
/// Devices that are this near to the best have an equal share, as a measurement is no more exact.
const ALIKE: f64 = 0.9;

/// How ranks take their shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sharing {
    BySpeed,
    Between,
    ByMemory,
    /// A card has everything but the experts of so many layers, which a CPU has.
    Experts(usize),
}

pub(crate) struct Group {
    /// One for each rank.
    pub devices: Vec<usize>,
    pub sharing: Sharing,
    pub parts: Rc<Parts>,
    /// Of all the layers before each.
    times: Vec<Times>,
    head: f64,
}

/// What depends only on the ranks' shares and backends.
pub(crate) struct Parts {
    pub division: Division,
    /// What the first rank reads for one token.
    pub streamed_bytes: f64,
    /// For each rank, with the weights, KV and state of all the layers before each.
    footprints: Vec<(Footprint, Vec<[f64; 3]>)>,
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    /// For a generated token, and for each position before it.
    pub token: f64,
    pub depth: f64,
    /// For a step of a prompt, and for each row in it.
    pub step: f64,
    pub row: f64,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    pub weights: f64,
    pub kv: f64,
    pub state: f64,
    pub scratch: f64,
}

/// Each rank's backend, and how the model is divided.
type Shape = (Vec<usize>, Rule);

#[derive(PartialEq, Eq, Hash)]
enum Rule {
    Shares { steps: Vec<u8>, share_head: bool },
    Experts(usize),
}

/// The ranks, and how they share.
type Choice = (Vec<usize>, Sharing);

/// Everything that has been worked out so far.
#[derive(Default)]
pub(super) struct Groups {
    parts: RefCell<HashMap<Shape, Rc<Parts>>>,
    groups: RefCell<HashMap<Choice, Rc<Group>>>,
}

impl Memory {
    pub fn total(self) -> f64 {
        self.weights + self.kv + self.state + self.scratch
    }
}

impl Parts {
    /// The sums after these layers' blocks.
    pub(super) fn sums(&self, layers: &Range<usize>) -> usize {
        (2 * layers.start + 1..=2 * layers.end).filter(|&block| self.division.sums_before(block)).count()
    }
}

impl Group {
    pub fn memory(&self, rank: usize, layers: &Range<usize>, limits: &Limits) -> Memory {
        let (footprint, before) = &self.parts.footprints[rank];
        let (start, end) = (before[layers.start], before[layers.end]);
        let mut memory = Memory {
            weights: end[0] - start[0],
            kv: (end[1] - start[1]) * (limits.pages * PAGE_TOKENS) as f64,
            state: (end[2] - start[2]) * (limits.slots + limits.snapshots) as f64,
            scratch: footprint.scratch + footprint.row_scratch * limits.rows as f64,
        };
        let last = layers.end == footprint.layers.len();
        if last {
            memory.weights += footprint.head.weight_bytes;
            memory.scratch += footprint.head_scratch;
        }
        if layers.start == 0 && !(last && footprint.tied) {
            memory.weights += footprint.embedding.weight_bytes;
        }
        memory
    }

    /// A rank's part of these layers' weights.
    pub fn share(&self, rank: usize, layers: &Range<usize>) -> f64 {
        let weights = |(_, before): &(_, Vec<[f64; 3]>)| before[layers.end][0] - before[layers.start][0];
        weights(&self.parts.footprints[rank]) / self.parts.footprints.iter().map(weights).sum::<f64>()
    }

    pub(super) fn times(&self, layers: &Range<usize>) -> Times {
        let (start, end) = (&self.times[layers.start], &self.times[layers.end]);
        let head = if layers.end + 1 == self.times.len() { self.head } else { 0.0 };
        Times {
            token: end.token - start.token + head,
            depth: end.depth - start.depth,
            step: end.step - start.step,
            row: end.row - start.row,
        }
    }
}

impl Planner<'_> {
    pub(super) fn group(&self, ranks: &[usize], sharing: Sharing) -> Rc<Group> {
        let sharing = if ranks.len() == 1 { Sharing::BySpeed } else { sharing };
        let mut groups = self.groups.groups.borrow_mut();
        groups.entry((ranks.into(), sharing)).or_insert_with(|| Rc::new(self.timed(ranks, sharing))).clone()
    }

    /// The whole model on one device.
    pub(super) fn alone(&self, device: usize) -> Rc<Group> {
        self.group(&[device], Sharing::BySpeed)
    }

    /// A device's bandwidth and compute, as one of `ranks`.
    pub(super) fn rates(&self, device: usize, ranks: &[usize]) -> [f64; 2] {
        let turns = self.crowding(device, ranks).max(1.0);
        [self.devices[device].bandwidth / turns, self.devices[device].compute / turns]
    }

    /// The seconds that one sum over `ranks` takes in decode.
    pub(super) fn sum_seconds(&self, ranks: &[usize]) -> f64 {
        let Link { latency, bandwidth } = self.sum_link(ranks);
        latency + self.row_bytes() / bandwidth
    }

    pub(super) fn row_bytes(&self) -> f64 {
        (4 * self.model.spec().hidden) as f64
    }

    fn parts(&self, ranks: &[usize], sharing: Sharing) -> Rc<Parts> {
        let relative = |measure: &dyn Fn(usize) -> f64, device: usize| {
            measure(device) / ranks.iter().map(|&other| measure(other)).fold(1.0, f64::max)
        };
        let share = |&device: &usize| {
            let speed = relative(&|device| self.rates(device, ranks)[0], device);
            let speed = if speed > ALIKE { 1.0 } else { speed };
            let memory = relative(&|device| self.memory(device, ranks), device);
            let share = match sharing {
                Sharing::BySpeed => speed,
                Sharing::Between => speed.midpoint(memory),
                Sharing::ByMemory | Sharing::Experts(_) => memory,
            };
            (share * SHARE_STEPS).round().max(1.0) as u8
        };
        // Full logits never cross a link.
        let one_host = ranks.iter().all(|&rank| self.devices[rank].host() == self.devices[ranks[0]].host());
        let rule = match sharing {
            Sharing::Experts(layers) => Rule::Experts(layers),
            _ => Rule::Shares { steps: ranks.iter().map(share).collect(), share_head: one_host },
        };
        let mut known = self.groups.parts.borrow_mut();
        let parts = known.entry((ranks.iter().map(|&rank| self.devices[rank].backend).collect(), rule));
        parts.or_insert_with_key(|shape| Rc::new(self.divided(shape))).clone()
    }

    fn divided(&self, (backends, rule): &Shape) -> Parts {
        let division = match rule {
            Rule::Shares { steps, share_head } => {
                self.model.divide(&Vec::from_iter(steps.iter().map(|&steps| f64::from(steps))), *share_head)
            }
            Rule::Experts(layers) => self.model.divide_by_blocks(*layers),
        };
        let footprint = |(rank, &backend): (usize, &usize)| {
            let sizes = &self.devices[backend].sizes;
            let mut footprint = self.model.footprint(&division, rank, sizes, self.settings.kv);
            if rank == 0 && self.settings.speculate {
                footprint.head_scratch += self.model.drafter_bytes(&footprint, sizes);
            }
            let mut before = vec![[0.0; 3]];
            for [mixer, feed_forward] in &footprint.layers {
                let [weights, kv, state] = before[before.len() - 1];
                let weights = weights + mixer.weight_bytes + feed_forward.weight_bytes;
                before.push([weights, kv + mixer.kv_bytes, state + mixer.state_bytes]);
            }
            (footprint, before)
        };
        let footprints: Vec<_> = backends.iter().enumerate().map(footprint).collect();
        let Footprint { layers, head, .. } = &footprints[0].0;
        let streamed_bytes = layers.iter().flatten().chain([head]).map(|block| block.streamed_bytes).sum();
        Parts { division, streamed_bytes, footprints }
    }

    /// Each block takes as long as its slowest rank, and then its sum.
    fn timed(&self, ranks: &[usize], sharing: Sharing) -> Group {
        let (parts, link, sum) = (self.parts(ranks, sharing), self.sum_link(ranks), self.sum_seconds(ranks));
        let rates: Vec<_> = ranks.iter().map(|&device| self.rates(device, ranks)).collect();
        let slowest = |block: &dyn Fn(&Footprint) -> &BlockSize| {
            let mut times = Times::default();
            for ((footprint, _), [bandwidth, compute]) in parts.footprints.iter().zip(&rates) {
                let block = block(footprint);
                times.token = times.token.max(block.streamed_bytes / bandwidth);
                times.depth = times.depth.max(block.kv_bytes / bandwidth);
                times.step = times.step.max(block.weight_bytes / bandwidth);
                times.row = times.row.max(2.0 * block.products / compute);
            }
            times
        };
        let mut times = vec![Times::default()];
        for (index, layer) in self.model.spec().layers.iter().enumerate() {
            let (mixer, rest) =
                (slowest(&|all| &all.layers[index][0]), slowest(&|all| &all.layers[index][1]));
            let kernels =
                BLOCK * if matches!(layer.feed_forward, FeedForward::Experts(_)) { 3.0 } else { 2.0 };
            let sums = parts.sums(&(index..index + 1)) as f64;
            let Times { token, depth, step, row } = times[index];
            times.push(Times {
                token: token + mixer.token + rest.token + kernels + sums * sum,
                depth: depth + mixer.depth,
                step: step + mixer.step + rest.step + kernels + sums * link.latency,
                row: row + mixer.row + rest.row + sums * self.row_bytes() / link.bandwidth,
            });
        }
        let logits = parts.division.vocabulary_shares.iter().max().map_or(0.0, |&rows| 4.0 * rows as f64);
        let head = slowest(&|all| &all.head).token + logits / link.bandwidth;
        Group { devices: ranks.into(), sharing, parts, times, head }
    }
}
