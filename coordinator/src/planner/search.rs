//! Which devices to use, which of them to make ranks of one stage, and in what order.
//!
//! The search takes the workers in the order in which they joined, and after each tries a few arrangements of those
//! that it has so far. It keeps the best of all. So one more worker only adds to what is tried, and cannot make
//! the plan slower.

use std::collections::HashMap;

use tandem_model::FeedForward;

use super::pipeline::{Order, Pipeline};
use super::{Demand, Device, Plan, Planner, Split};

/// A plan takes the place of an earlier one if it needs less than this of its time.
pub(super) const WORTHWHILE: f64 = 0.98;
/// Stages are added until so many in a row have not helped.
const PATIENCE: usize = 2;
const MOST_RANKS: usize = 8;
/// Seconds that a rank must save for each token. Less than this is lost in waking it.
pub(super) const LEAST_SAVING: f64 = 250e-6;

/// Gives the time of a request, if the model fits.
type Trial<'a> = &'a mut dyn FnMut(&Order) -> Option<f64>;

impl Planner<'_> {
    pub(super) fn fastest(&self) -> Option<Plan> {
        let (mut best, mut tried) = (None::<Plan>, HashMap::new());
        let mut run = |order: &Order| {
            let pipeline = self.fitted(order, self.demand())?;
            let plan = pipeline.plan()?;
            let seconds = plan.speed.request_seconds();
            let to_beat =
                best.as_ref().map_or(f64::INFINITY, |best| WORTHWHILE * best.speed.request_seconds());
            if seconds < to_beat {
                let wide = pipeline.widened(plan.clone());
                best = Some(if wide.speed.request_seconds() < to_beat { wide } else { plan });
            }
            Some(seconds)
        };
        let mut trial = |order: &Order| match tried.get(order) {
            Some(&seconds) => seconds,
            None => *tried.entry(order.to_vec()).or_insert(run(order)),
        };
        match self.imposed() {
            Some(order) => drop(trial(&order)),
            None => (1..=self.devices.len()).for_each(|count| self.propose(count, &mut trial)),
        }
        best
    }

    pub(super) fn anything_fits(&self, demand: Demand) -> bool {
        let mut fits = false;
        let mut trial = |order: &Order| {
            fits = fits || self.fitted(order, demand).is_some();
            fits.then_some(0.0)
        };
        match self.imposed() {
            Some(order) => drop(trial(&order)),
            None => self.propose(self.devices.len(), &mut trial),
        }
        fits
    }

    /// `stages`, fastest last, as it takes the output head. Failing that, the roomiest take the head and the embedding.
    pub(super) fn fitted(&self, stages: &Order, demand: Demand) -> Option<Pipeline<'_>> {
        let mut order = stages.to_vec();
        order.sort_by(|a, b| self.bandwidth(a).total_cmp(&self.bandwidth(b)));
        self.pipeline(&order, demand).or_else(|| {
            let by_speed = order.clone();
            order.sort_by(|a, b| self.room(a).total_cmp(&self.room(b)));
            let others = order.len() - 1;
            if others > 1 && self.room(&order[0]) < self.room(&order[others - 1]) {
                order[..others].rotate_right(1);
            }
            (order != by_speed).then(|| self.pipeline(&order, demand))?
        })
    }

    /// The stages, unless `--split` leaves them to the search.
    pub(super) fn imposed(&self) -> Option<Vec<Vec<usize>>> {
        let ranks = match self.settings.split {
            Split::Auto => return None,
            Split::Layers => 1,
            Split::Tensor => self.settings.ranks.unwrap_or(self.devices.len()),
        };
        let mut all = Vec::from_iter(0..self.devices.len());
        if ranks > 1 {
            all.sort_by_key(|&device| self.devices[device].host());
        }
        Some(all.chunks(ranks).map(|ranks| self.led(ranks)).collect())
    }

    /// Tries arrangements of the first `count` devices.
    fn propose(&self, count: usize, trial: Trial) {
        let newest = count - 1;
        trial(&[vec![newest]]);
        let mut singles: Vec<_> = (0..count).map(|device| vec![device]).collect();
        singles.sort_by(|a, b| self.room(b).total_cmp(&self.room(a)));
        grow(&singles, trial);
        self.rank_by_speed(&mut singles);
        grow(&singles, trial);

        let fastest = |wanted: &dyn Fn(&Device) -> bool| {
            singles.iter().map(|it| it[0]).find(|&it| wanted(&self.devices[it]))
        };
        if let Some(card) = fastest(&|device| device.is_card)
            && let Some(cpu) =
                fastest(&|device| !device.is_card && device.host() == self.devices[card].host())
            && self.offloads(&[vec![card, cpu]])
        {
            trial(&[vec![card, cpu]]);
        }

        // Otherwise only devices of one kind share layers: all of them, or those of one host.
        let (mut stages, mut left) = (Vec::new(), singles.concat());
        let kind = |device: usize| (self.devices[device].backend, self.devices[device].host());
        let alike = Vec::from_iter(left.iter().copied().filter(|&device| kind(device).0 == kind(left[0]).0));
        for ranks in 2..=self.paying(&alike) {
            trial(&[self.led(&alike[..ranks])]);
        }
        while let Some(&first) = left.first() {
            let host: Vec<_> = left.extract_if(.., |device| kind(*device) == kind(first)).collect();
            let ranks = self.paying(&host);
            for ranks in 2..=ranks {
                trial(&[self.led(&host[..ranks])]);
            }
            stages.extend(host.chunks(ranks).map(|ranks| self.led(ranks)));
        }
        if stages.len() < count {
            self.rank_by_speed(&mut stages);
            grow(&stages, trial);
        }
    }

    /// Whether `order` is a card with a CPU for the experts that do not fit it.
    pub(super) fn offloads(&self, order: &Order) -> bool {
        let experts = matches!(self.model.spec().layers[0].feed_forward, FeedForward::Experts(_));
        let kinds = || order[0].iter().map(|&device| self.devices[device].is_card);
        experts && self.settings.split == Split::Auto && order.len() == 1 && kinds().eq([true, false])
    }

    /// Fastest first, counting the way to each.
    fn rank_by_speed(&self, stages: &mut [Vec<usize>]) {
        let bytes = self.streamed_bytes();
        let seconds =
            |ranks: &Vec<usize>| bytes / self.bandwidth(ranks) + self.hop(None, Some(ranks[0])).latency;
        // The bits of positive floats are in their order.
        stages.sort_by_cached_key(|ranks| seconds(ranks).to_bits());
    }

    /// How many of `devices`, from the first, each save more by reading weights than they cost in sums.
    fn paying(&self, devices: &[usize]) -> usize {
        let most = devices.len().min(MOST_RANKS);
        let seconds = |ranks: usize| self.tensor_seconds(&devices[..ranks]).iter().sum::<f64>();
        (1..most).find(|&ranks| seconds(ranks + 1) + LEAST_SAVING > seconds(ranks)).unwrap_or(most)
    }

    /// What a token would take if `ranks` could share every layer exactly: to read weights, and for sums.
    pub(super) fn tensor_seconds(&self, ranks: &[usize]) -> [f64; 2] {
        [self.streamed_bytes() / self.bandwidth(ranks), 2.0 * self.layers() as f64 * self.sum_seconds(ranks)]
    }

    fn streamed_bytes(&self) -> f64 {
        self.alone(0).parts.streamed_bytes
    }

    fn bandwidth(&self, ranks: &[usize]) -> f64 {
        ranks.iter().map(|&device| self.rates(device, ranks)[0]).sum()
    }

    fn room(&self, ranks: &[usize]) -> f64 {
        ranks.iter().map(|&device| self.memory(device, ranks)).sum()
    }

    /// With the roomiest first, as it has the embedding too.
    fn led(&self, ranks: &[usize]) -> Vec<usize> {
        let mut ranks = ranks.to_vec();
        let gibibytes = |device: usize| (self.devices[device].memory as u64) >> 30;
        ranks.sort_by_key(|&device| (std::cmp::Reverse(gibibytes(device)), device));
        ranks
    }
}

/// Tries ever more of `stages`, from the first, while that helps.
fn grow(stages: &Order, trial: Trial) {
    let (mut best, mut idle) = (f64::INFINITY, 0);
    for count in 1..=stages.len() {
        match trial(&stages[..count]) {
            Some(seconds) if seconds < best => (best, idle) = (seconds, 0),
            _ => idle += usize::from(best.is_finite()),
        }
        if idle == PATIENCE {
            return;
        }
    }
}
