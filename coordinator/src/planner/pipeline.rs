//! Given the stages' devices and their order: where to cut the layers, how much to allocate, and how fast that is.

use std::rc::Rc;

use tandem_step::{DECODE_ROWS, Limits, PAGE_TOKENS, PREFILL_ALIGNMENT, Verify};

use super::group::Sharing;
use super::{Demand, Group, Plan, Planner, Stage, first_where};
use crate::{SLOTS, Settings};

/// The tokens of the request by whose time plans are compared.
pub(super) const PROMPT: usize = 4096;
pub(super) const ANSWER: usize = 512;
/// The slots' recurrent state takes at most one part in this many of the memory, and so do the snapshots.
const STATE_SHARE: f64 = 25.0;
/// What prefill rows and recurrent states are divided by, until the model fits. The last leaves the least of each.
const THRIFTS: [usize; 4] = [1, 2, 4, 16];
/// With no context asked for, layers move to make room for a longer one if that costs no more than this.
const ROOM_PRICE: f64 = 1.05;
/// With no context asked for, the KV pool holds at most so many.
const MOST_CONTEXTS: usize = 4;
const BALANCING_ROUNDS: usize = 8;

/// The devices of each stage.
pub(super) type Order = [Vec<usize>];

/// In seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Speed {
    /// For a generated token, and for each position before it.
    token: f64,
    depth: f64,
    /// For [`PROMPT`] tokens.
    prompt: f64,
}

impl Speed {
    /// What the planner minimises.
    pub fn request_seconds(self) -> f64 {
        self.prompt + ANSWER as f64 * self.token
    }

    /// Tokens a second.
    pub fn decode(self, depth: usize) -> f64 {
        (self.token + self.depth * depth as f64).recip()
    }

    pub fn prefill(self) -> f64 {
        PROMPT as f64 / self.prompt
    }
}

/// Stages that are yet to be given their layers.
pub(super) struct Pipeline<'a> {
    planner: &'a Planner<'a>,
    order: Vec<Vec<usize>>,
    groups: Vec<Rc<Group>>,
    /// What each rank of each may use.
    memory: Vec<Vec<f64>>,
    /// Its pages are those of one context, and the extra ones.
    limits: Limits,
}

impl Planner<'_> {
    /// With the most generous limits and the fastest shares that fit.
    pub(super) fn pipeline(&self, order: &Order, demand: Demand) -> Option<Pipeline<'_>> {
        let used = order.concat();
        let offered = |&device: &usize| self.memory(device, &used) + demand.bonus;
        let memory: Vec<Vec<f64>> = order.iter().map(|ranks| ranks.iter().map(offered).collect()).collect();
        let total: f64 = memory.iter().flatten().sum();
        let one = Limits { rows: 0, pages: 0, slots: 1, snapshots: 0 };
        let whole = self.alone(used[0]).memory(0, &(0..self.layers()), &one);
        // No backend keeps weights in half the room that another does, but for floats, and none in a third.
        if order.len() > self.layers() || total < whole.weights / 3.0 || self.strangers(&used).is_some() {
            return None;
        }
        let for_states = if self.offloads(order) { memory[0][0] } else { total } / STATE_SHARE;
        let mut pipeline =
            Pipeline { planner: self, order: order.into(), groups: Vec::new(), memory, limits: one };
        for thrift in THRIFTS {
            let (slots, snapshots) = self.states(for_states / whole.state, thrift);
            let pages = demand.pages + self.settings.extra_pages;
            pipeline.limits = Limits { rows: self.rows(order, thrift), pages, slots, snapshots };
            if pipeline.share_out() {
                return Some(pipeline);
            }
        }
        None
    }

    fn rows(&self, order: &Order, thrift: usize) -> usize {
        if self.settings.verify == Verify::Full {
            return DECODE_ROWS;
        }
        let least =
            order.iter().flatten().map(|&device| self.devices[device].prefill_rows).min().unwrap_or(0);
        // Each expert has only a few of the rows.
        let best = if self.offloads(order) { 4 * least } else { least };
        // Shorter chunks fill a pipeline sooner.
        let rows = best / order.len().min(2) / thrift / PREFILL_ALIGNMENT * PREFILL_ALIGNMENT;
        let pages = self.contexts()[1].div_ceil(PAGE_TOKENS) + self.settings.extra_pages;
        rows.clamp(DECODE_ROWS, pages * PAGE_TOKENS)
    }

    /// Slots and snapshots, if `affordable` recurrent states of each fit. A model without any affords infinitely many.
    fn states(&self, affordable: f64, thrift: usize) -> (usize, usize) {
        let count = (affordable as usize).min(SLOTS) / thrift;
        let (slots, snapshots) = match thrift {
            _ if affordable.is_infinite() => (SLOTS, 0),
            _ if thrift == THRIFTS[THRIFTS.len() - 1] => (1, 0),
            _ => (count.max(1), count.max(2)),
        };
        (self.settings.slots.unwrap_or(slots), snapshots)
    }
}

impl Pipeline<'_> {
    /// Gives the ranks the fastest shares with which the model fits, if there are any.
    fn share_out(&mut self) -> bool {
        let (planner, layers) = (self.planner, self.planner.layers());
        let sharings = if planner.offloads(&self.order) {
            let card = |count| {
                planner.group(&self.order[0], Sharing::Experts(count)).memory(0, &(0..layers), &self.limits)
            };
            vec![Sharing::Experts(first_where(1..layers, |count| card(count).total() <= self.memory[0][0]))]
        } else if self.order.iter().any(|ranks| ranks.len() > 1) {
            vec![Sharing::BySpeed, Sharing::Between, Sharing::ByMemory]
        } else {
            vec![Sharing::BySpeed]
        };
        sharings.into_iter().any(|sharing| {
            self.groups = self.order.iter().map(|ranks| planner.group(ranks, sharing)).collect();
            self.cut(f64::INFINITY).is_some()
        })
    }

    /// The fastest cut, with the context that then fits.
    pub fn plan(&self) -> Option<Plan> {
        let mut stages = self.cut(f64::INFINITY)?;
        let mut speed = self.speed(&stages);
        // Decode is fastest when the fastest devices have the most, and a prompt when all stages take equally long.
        let slowest = stages.iter().map(|stage| self.step_seconds(stage)).fold(0.0, f64::max);
        let mut bounds = 0.0..slowest;
        for _ in (0..BALANCING_ROUNDS).filter(|_| self.groups.len() > 1) {
            let bound = bounds.start.midpoint(bounds.end);
            let Some(cut) = self.cut(bound) else {
                bounds.start = bound;
                continue;
            };
            bounds.end = cut.iter().map(|stage| self.step_seconds(stage)).fold(0.0, f64::max).min(bound);
            let other = self.speed(&cut);
            if other.request_seconds() < speed.request_seconds() {
                (stages, speed) = (cut, other);
            }
        }
        let (most, extra) = (self.planner.contexts()[1], self.planner.settings.extra_pages);
        let overflows = |pages| self.overflows(&stages, pages);
        let pages = first_where(self.limits.pages..most.div_ceil(PAGE_TOKENS) + extra + 1, overflows) - 1;
        let limits = Limits { pages, rows: self.limits.rows.min(pages * PAGE_TOKENS), ..self.limits };
        Some(Plan { stages, context: most.min((pages - extra) * PAGE_TOKENS), limits, speed })
    }

    /// `plan` with its cuts and shares moved for the longest context that costs little.
    pub fn widened(mut self, mut plan: Plan) -> Plan {
        let (most, extra) = (self.planner.contexts()[1], self.planner.settings.extra_pages);
        let price = ROOM_PRICE * plan.speed.request_seconds();
        let mut beyond = most.div_ceil(PAGE_TOKENS) + extra + 1;
        while self.memory.concat().len() > 1 && plan.limits.pages + 1 < beyond {
            self.limits.pages = plan.limits.pages.midpoint(beyond);
            match self
                .share_out()
                .then(|| self.plan())
                .flatten()
                .filter(|wider| wider.speed.request_seconds() <= price)
            {
                Some(wider) => plan = wider,
                None => beyond = self.limits.pages,
            }
        }
        self.pooled(plan)
    }

    /// `plan` with pages for more requests, in half of what its cards would leave unused.
    fn pooled(&self, mut plan: Plan) -> Plan {
        let Settings { context, most_context, .. } = self.planner.settings;
        let cards = self.order.iter().flatten().all(|&device| self.planner.devices[device].is_card);
        if cards && context.is_none() && most_context.is_none() {
            let own = plan.limits.pages;
            let beyond = |more| self.overflows(&plan.stages, own + 2 * more);
            plan.limits.pages += first_where(1..(MOST_CONTEXTS - 1) * own + 1, beyond) - 1;
        }
        plan
    }

    fn overflows(&self, stages: &[Stage], pages: usize) -> bool {
        let limits = Limits { pages, ..self.limits };
        !stages.iter().zip(&self.memory).all(|(stage, memory)| fits(stage, memory, &limits))
    }

    fn step_seconds(&self, stage: &Stage) -> f64 {
        let times = stage.group.times(&stage.layers);
        times.step + times.row * self.limits.rows as f64
    }

    /// Fills stages from the last, which takes the output head, back to the first. Each takes the layers that fit
    /// in its memory and, beyond one, in `bound` seconds for a step of a prompt.
    fn cut(&self, bound: f64) -> Option<Vec<Stage>> {
        let (mut stages, mut end) = (Vec::new(), self.planner.layers());
        for (before, (group, memory)) in self.groups.iter().zip(&self.memory).enumerate().rev() {
            let stage = |start| Stage { group: group.clone(), layers: start..end };
            let can_take = |start| {
                let stage = stage(start);
                (start + 1 == end || self.step_seconds(&stage) <= bound) && fits(&stage, memory, &self.limits)
            };
            let starts = if before == 0 { 0..1 } else { before..end };
            let start = Some(first_where(starts.clone(), can_take)).filter(|start| starts.contains(start))?;
            stages.push(stage(start));
            end = start;
        }
        stages.reverse();
        Some(stages)
    }

    /// A token goes through every stage and link in turn. The steps of a prompt follow each other at the pace of
    /// the slowest stage, link, or hardware that stages share.
    fn speed(&self, stages: &[Stage]) -> Speed {
        let planner = self.planner;
        let (mut token, mut depth, mut first_step, mut pace) = (0.0, 0.0, 0.0, 0f64);
        let (mut busy, mut from) = (vec![0.0; planner.devices.len()], None);
        for stage in stages {
            let (ranks, times, step) =
                (&stage.group.devices, stage.group.times(&stage.layers), self.step_seconds(stage));
            let link = planner.hop(from, Some(ranks[0]));
            let row = if from.is_some() { planner.row_bytes() / link.bandwidth } else { 0.0 };
            let rows = row * self.limits.rows as f64;
            token += link.latency + row + times.token;
            depth += times.depth;
            first_step += link.latency + rows + step;
            pace = pace.max(rows).max(step);
            for &rank in ranks {
                let device = &planner.devices[rank];
                busy[device.hardware] += step * device.part / planner.crowding(rank, ranks).max(1.0);
                pace = pace.max(busy[device.hardware]);
            }
            from = Some(ranks[0]);
        }
        let steps = PROMPT as f64 / self.limits.rows as f64;
        let prompt = first_step * steps.min(1.0) + pace * (steps - 1.0).max(0.0);
        Speed { token: token + planner.hop(from, None).latency, depth, prompt }
    }
}

fn fits(stage: &Stage, memory: &[f64], limits: &Limits) -> bool {
    (0..memory.len()).all(|rank| stage.group.memory(rank, &stage.layers, limits).total() <= memory[rank])
}
