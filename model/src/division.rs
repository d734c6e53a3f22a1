//! How the ranks of a stage divide each layer, as near to their shares as heads and blocks allow.

use std::ops::Range;

use crate::{FeedForward, Layer, Mixer, Model, Portion, Shard};

/// Columns that a GPU takes at once. Cuts fall on multiples of it if there are enough to go round.
const TILE: usize = 256;
/// Every backend takes a multiple of this many columns, or rows of an expert.
const GRAIN: usize = 32;
/// A share of the output head is a multiple of this many rows.
const HEAD_GRAIN: usize = 16;
/// A block of fewer units than this is divided too coarsely to do so alike in every layer. What a rank gets too
/// much of in one layer, it gets less of in the next, which evens out the memory.
const COARSE: usize = 32;

/// Every rank's part of every layer. It does not depend on where stages are cut.
#[derive(Clone, Debug, PartialEq)]
pub struct Division {
    /// By layer, then rank.
    pub portions: Vec<Vec<Portion>>,
    /// As in [`Shard::vocabulary_shares`].
    pub vocabulary_shares: Vec<usize>,
}

/// Deals out one kind of block, layer after layer.
struct Dealer<'a> {
    /// They add up to one.
    shares: &'a [f64],
    /// The part of a block that each rank has had too little of.
    owed: Vec<f64>,
}

impl Division {
    /// Whether ranks add up their results before block `index`, counting two blocks to a layer and then the output
    /// head. They need not between two blocks that only the first rank has.
    pub fn sums_before(&self, index: usize) -> bool {
        let is_shared = |index: usize| match self.portions.get(index / 2) {
            None => !self.vocabulary_shares.is_empty(),
            Some(ranks) if index.is_multiple_of(2) => ranks[1..].iter().any(Portion::has_mixer),
            Some(ranks) => ranks[1..].iter().any(|portion| !portion.width.is_empty()),
        };
        is_shared(index) || index.checked_sub(1).is_some_and(is_shared)
    }
}

impl<'a> Dealer<'a> {
    fn new(shares: &'a [f64]) -> Self {
        Self { shares, owed: vec![0.0; shares.len()] }
    }

    /// Consecutive ranges of `length` that begin at multiples of `unit`.
    fn deal(&mut self, length: usize, unit: usize) -> Vec<Range<usize>> {
        let units = length.div_ceil(unit);
        let mut counts: Vec<usize> =
            self.shares.iter().map(|share| (share * units as f64) as usize).collect();
        let short = |rank: usize, counts: &[usize]| {
            self.owed[rank] + self.shares[rank] - counts[rank] as f64 / units as f64
        };
        for _ in counts.iter().sum()..units {
            let takers = (0..counts.len()).rev().filter(|&rank| self.shares[rank] > 0.0);
            let rank = takers.max_by(|&a, &b| short(a, &counts).total_cmp(&short(b, &counts)));
            counts[rank.expect("some rank has a share")] += 1;
        }
        if (1..COARSE).contains(&units) {
            self.owed = (0..counts.len()).map(|rank| short(rank, &counts)).collect();
        }
        let edge = |rank| length.min(unit * counts[..rank].iter().sum::<usize>());
        (0..counts.len()).map(|rank| edge(rank)..edge(rank + 1)).collect()
    }

    /// The coarser of two units that leaves something for each rank.
    fn unit(&self, length: usize, block: usize) -> usize {
        if length.div_ceil(TILE) >= self.shares.len() { TILE } else { block.max(GRAIN) }
    }

    /// The groups and the members of each rank. The output matrix is stored in blocks of `block` columns.
    fn heads(&mut self, layer: &Layer, block: usize) -> Vec<(Range<usize>, Range<usize>)> {
        let (mixer, ranks) = (layer.mixer, self.shares.len());
        let ((groups, members), size) = (mixer.groups(), mixer.head_dim());
        let can_cut = |groups, members| {
            let runs = Portion { groups, members, ..Portion::whole(layer) }.heads(mixer, size);
            runs.fits(runs.period, block.max(GRAIN))
        };
        if ranks <= groups || !can_cut(0..1, 0..members) {
            let unit = (1..groups).find(|&unit| can_cut(0..unit, 0..members)).unwrap_or(groups);
            return self.deal(groups, unit).into_iter().map(|groups| (groups, 0..members)).collect();
        }
        // Several ranks keep the same key, and each has some of the heads that read it.
        let unit = (1..members).find(|&unit| can_cut(0..1, 0..unit)).unwrap_or(members);
        let share_out = |group: usize| {
            let shares = normalized(&self.shares[group * ranks / groups..(group + 1) * ranks / groups]);
            let members = Dealer::new(&shares).deal(members, unit);
            members.into_iter().map(move |members| (group..group + 1, members))
        };
        (0..groups).flat_map(share_out).collect()
    }
}

fn normalized(shares: &[f64]) -> Vec<f64> {
    shares.iter().map(|share| share / shares.iter().sum::<f64>()).collect()
}

impl Model {
    /// Divides the model in proportion to positive `shares`, and the output head too if `share_head`.
    pub fn divide(&self, shares: &[f64], share_head: bool) -> Division {
        let shares = normalized(shares);
        let [mut attention, mut delta, mut feed_forward] = [(); 3].map(|()| Dealer::new(&shares));
        let portions = |(index, layer): (usize, &Layer)| {
            let block =
                |part| self.format(&Layer::tensor_name(index, part)).map_or(1, |it| it.block_values());
            let heads = match layer.mixer {
                Mixer::Attention(_) => attention.heads(layer, block("attn_output.weight")),
                Mixer::Delta(_) => delta.heads(layer, block("ssm_out.weight")),
            };
            let block = match layer.feed_forward {
                FeedForward::Dense { .. } => block("ffn_down.weight"),
                FeedForward::Experts(_) => block("ffn_down_exps.weight").max(block("ffn_down_shexp.weight")),
            };
            let Portion { width, shared_width, .. } = Portion::whole(layer);
            let unit = feed_forward.unit(width.end, block);
            let widths = feed_forward.deal(width.end, unit);
            // In the same proportions, so that it stays as wide as the others if it was.
            let like = normalized(&widths.iter().map(|width| width.len() as f64).collect::<Vec<_>>());
            let shared = Dealer::new(&like).deal(shared_width.end, unit);
            let portion =
                |(((groups, members), width), shared_width)| Portion { groups, members, width, shared_width };
            heads.into_iter().zip(widths).zip(shared).map(portion).collect()
        };
        let rows = Dealer::new(&shares).deal(self.spec.vocab, HEAD_GRAIN);
        let shared = share_head && rows.len() > 1 && !rows.iter().any(Range::is_empty);
        Division {
            portions: self.spec.layers.iter().enumerate().map(portions).collect(),
            vocabulary_shares: rows.iter().filter(|_| shared).map(Range::len).collect(),
        }
    }

    /// For two ranks, of which the second has only the feed-forward blocks of the first `count` layers.
    pub fn divide_by_blocks(&self, count: usize) -> Division {
        let portions = |(index, layer): (usize, &Layer)| {
            let whole = Portion::whole(layer);
            let (mixer, rest) = (
                Portion { width: 0..0, shared_width: 0..0, ..whole.clone() },
                Portion { groups: 0..0, ..whole.clone() },
            );
            if index < count { vec![mixer, rest] } else { vec![whole, Portion { groups: 0..0, ..mixer }] }
        };
        Division {
            portions: self.spec.layers.iter().enumerate().map(portions).collect(),
            vocabulary_shares: Vec::new(),
        }
    }

    pub fn shard(&self, division: &Division, layers: Range<usize>, rank: usize) -> Shard {
        let last = layers.end == self.spec.layers.len();
        let (ranks, blocks) = (division.portions[0].len(), 2 * layers.start..=2 * layers.end);
        // A stage's first sum hands out its input.
        let sum = |block| ranks > 1 && (block == 2 * layers.start || division.sums_before(block));
        Shard {
            sums: blocks.map(sum).collect(),
            spec: self.spec.clone(),
            portions: division.portions[layers.clone()].iter().map(|ranks| ranks[rank].clone()).collect(),
            layers,
            rank,
            ranks,
            vocabulary_shares: if last { division.vocabulary_shares.clone() } else { Vec::new() },
        }
    }
}
