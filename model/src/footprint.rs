//! What a rank's part of a model takes of a device, from the sizes that the device's backend states.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tandem_step::{DECODE_ROWS, KvType};

use crate::spec::Part;
use crate::{Delta, Division, DrafterSpec, Experts, FeedForward, Format, Layer, Mixer, Model, ModelSpec};

/// How a backend keeps things, in bytes. The default is the bare values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sizes {
    /// For one weight of each format that is not kept at its stored size.
    pub weights: Vec<(Format, f64)>,
    /// Matrices are padded to multiples of so many rows and columns. The feed-forward width counts as columns.
    pub padding: [usize; 2],
    /// Cached heads are padded to a multiple of so many values.
    pub head_padding: usize,
    /// For the checksums of one cached head's key and value.
    pub head_sums: usize,
    /// What a DeltaNet value head keeps beyond its matrix, and what a channel keeps.
    pub state: [usize; 2],
    pub scratch: Scratch,
}

/// For one row of a step and one value of each kind, but where it says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scratch {
    pub residual: f64,
    /// For sums, and more for each other rank.
    pub sum: [f64; 2],
    /// What mixers and dense blocks give to their last matrix. Each width has its own, as projections do.
    pub operand: f64,
    /// The widest input to a matrix of floats, and to a quantized one.
    pub input: [f64; 2],
    pub query: f64,
    /// Of DeltaNet.
    pub key: f64,
    pub value: f64,
    /// For each expert that a row takes: a value of the hidden size, and of the expert's width.
    pub expert: [f64; 2],
    /// Rows of scratch that each expert wastes.
    pub expert_rows: f64,
    /// These two are for one row of a decode step: a logit that it makes, that any rank makes, and that it draws from.
    pub logit: [f64; 3],
    pub decode_query: f64,
    /// For the whole backend.
    pub fixed: f64,
}

/// A mixer, a feed-forward block, the embedding or the output head.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BlockSize {
    pub weight_bytes: f64,
    /// The part of those that one token reads.
    pub streamed_bytes: f64,
    /// The weights that one token is multiplied by.
    pub products: f64,
    /// For one token.
    pub kv_bytes: f64,
    /// For one slot or snapshot.
    pub state_bytes: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Footprint {
    /// The mixer and the feed-forward block.
    pub layers: Vec<[BlockSize; 2]>,
    pub embedding: BlockSize,
    pub head: BlockSize,
    /// In a stage that has both, the head is the embedding.
    pub tied: bool,
    /// Bytes for each row of a prefill step, for any stage, and for one with the head.
    pub row_scratch: f64,
    pub scratch: f64,
    pub head_scratch: f64,
}

/// The largest of everything that needs scratch.
#[derive(Default)]
struct Widths {
    projections: BTreeSet<usize>,
    operands: BTreeSet<usize>,
    inputs: [usize; 2],
    queries: usize,
    keys: usize,
    values: usize,
    experts: Option<Experts>,
}

impl Sizes {
    fn columns(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.padding[1].max(1))
    }

    fn matrix(&self, format: Format, rows: usize, columns: usize) -> f64 {
        let stored = || format.block_bytes() as f64 / format.block_values() as f64;
        let weight = self.weights.iter().find(|kept| kept.0 == format).map_or_else(stored, |kept| kept.1);
        weight * (rows.next_multiple_of(self.padding[0].max(1)) * self.columns(columns)) as f64
    }

    fn padded(&self, feed_forward: FeedForward) -> FeedForward {
        match feed_forward {
            FeedForward::Dense { width } => FeedForward::Dense { width: self.columns(width) },
            FeedForward::Experts(experts) => FeedForward::Experts(Experts {
                width: self.columns(experts.width),
                shared_width: experts.shared_width.map(|width| self.columns(width)),
                ..experts
            }),
        }
    }

    /// The KV for one token and the state for one slot.
    fn kept(&self, mixer: Mixer, kv: KvType) -> (usize, usize) {
        match mixer {
            Mixer::Attention(attention) => {
                let values = attention.head_dim.next_multiple_of(self.head_padding.max(1));
                let head = if kv == KvType::Q8 { values + 4 } else { 2 * values };
                (attention.kv_heads * (2 * head + self.head_sums), 0)
            }
            Mixer::Delta(delta) => {
                let head = 4 * Delta::HEAD_DIM.pow(2) + self.state[0];
                (0, delta.value_heads * head + delta.channels() * self.state[1])
            }
        }
    }
}

impl Widths {
    fn note(&mut self, mixer: Option<Mixer>, feed_forward: Option<FeedForward>) {
        match mixer {
            Some(Mixer::Attention(attention)) => {
                let (queries, gates) = (attention.heads * attention.head_dim, usize::from(attention.gated));
                self.projections.insert((1 + gates) * queries + 2 * attention.kv_heads * attention.head_dim);
                self.operands.insert(queries);
                self.queries = self.queries.max(queries);
            }
            Some(Mixer::Delta(delta)) => {
                let values = delta.value_heads * Delta::HEAD_DIM;
                self.projections.insert(delta.channels() + values + 2 * delta.value_heads);
                self.operands.insert(values);
                self.keys = self.keys.max(delta.key_heads * Delta::HEAD_DIM);
                self.values = self.values.max(values);
            }
            None => (),
        }
        match feed_forward {
            Some(FeedForward::Dense { width }) => drop(self.operands.insert(width)),
            Some(FeedForward::Experts(experts)) => {
                self.experts = self.experts.filter(|widest| widest.width > experts.width).or(Some(experts));
            }
            None => (),
        }
    }

    /// For each row of a prefill step, and beside those.
    fn scratch(&self, sizes: &Sizes, hidden: usize) -> (f64, f64) {
        let Scratch { residual, operand, input, query, key, value, expert, .. } = sizes.scratch;
        let padded = |widths: &BTreeSet<usize>| widths.iter().map(|&width| sizes.columns(width)).sum();
        let (count, choices, width) = self.experts.map_or((0, 0, 0), |experts| {
            (experts.count, experts.used + usize::from(experts.shared_width.is_some()), experts.width)
        });
        let choice = expert[0] * sizes.columns(hidden) as f64 + expert[1] * width as f64;
        let terms = [
            (residual, sizes.columns(hidden)),
            (4.0, padded(&self.projections) + count),
            (operand, padded(&self.operands)),
            (input[0], self.inputs[0]),
            // A row is staged once for each expert that it takes.
            (input[1], self.inputs[1].max(choices * hidden.max(width))),
            (query, self.queries),
            (key, self.keys),
            (value, self.values),
            (choice, choices),
        ];
        let Scratch { expert_rows, decode_query, fixed, .. } = sizes.scratch;
        (
            terms.iter().map(|&(bytes, count)| bytes * count as f64).sum(),
            fixed + choice * expert_rows * count as f64 + decode_query * (DECODE_ROWS * self.queries) as f64,
        )
    }
}

impl Model {
    pub fn footprint(&self, division: &Division, rank: usize, sizes: &Sizes, kv: KvType) -> Footprint {
        let ModelSpec { hidden, vocab, .. } = self.spec;
        let mut widths = Widths::default();
        let layer = |(index, layer): (usize, &Layer)| {
            let portion = &division.portions[index][rank];
            let (mixer, feed_forward) = (portion.mixer(layer), portion.feed_forward(layer));
            let feed_forward = feed_forward.map(|block| sizes.padded(block));
            widths.note(mixer, feed_forward);
            let mut blocks = [BlockSize::default(); 2];
            let parts = [Layer::parts(mixer, None, hidden), Layer::parts(None, feed_forward, hidden)];
            for (block, parts) in blocks.iter_mut().zip(parts) {
                parts.for_each(|part| self.add(block, index, part, sizes, &mut widths));
            }
            let (kv, state) = mixer.map_or((0, 0), |mixer| sizes.kept(mixer, kv));
            (blocks[0].kv_bytes, blocks[0].state_bytes) = (kv as f64, state as f64);
            blocks
        };
        let layers = self.spec.layers.iter().enumerate().map(layer).collect();
        let table = |name: &str, rows: usize| {
            let bytes = self.format(name).map_or(0.0, |format| sizes.matrix(format, rows, hidden));
            BlockSize { weight_bytes: bytes, streamed_bytes: bytes, ..BlockSize::default() }
        };
        let all = if rank == 0 { vocab } else { 0 };
        let share = division.vocabulary_shares.get(rank).copied().unwrap_or(all);
        let (row_scratch, scratch) = widths.scratch(sizes, hidden);
        let Scratch { sum, logit: [made, gathered, drawn], .. } = sizes.scratch;
        let others = (division.portions[0].len() - 1) as f64;
        let sums = (others.min(1.0) * sum[0] + others * sum[1]) * sizes.columns(hidden) as f64;
        let gathered = gathered * division.vocabulary_shares.iter().sum::<usize>() as f64;
        Footprint {
            layers,
            embedding: table(ModelSpec::EMBEDDING, all),
            head: table(self.spec.head(), share),
            tied: self.spec.tied && share == vocab,
            row_scratch: row_scratch + sums,
            scratch,
            head_scratch: DECODE_ROWS as f64 * (made * share as f64 + gathered + drawn * all as f64),
        }
    }

    /// What the prediction head, if there is one, takes beside a rank of the last stage.
    pub fn drafter_bytes(&self, beside: &Footprint, sizes: &Sizes) -> f64 {
        let Some(drafter) = self.drafter() else { return 0.0 };
        let weights = drafter.device_pieces().into_iter().filter_map(|piece| {
            let recipe = self.recipes.get(&piece.name)?;
            let (rows, columns) = piece.cut.shape(recipe.shape());
            Some(sizes.matrix(recipe.format, rows, columns))
        });
        let (kv, _) = sizes.kept(drafter.shard.spec.layers[self.spec.layers.len()].mixer, KvType::F16);
        let scratch = beside.scratch + beside.head_scratch + beside.row_scratch * DrafterSpec::ROWS as f64;
        weights.sum::<f64>() + (kv * DrafterSpec::SLOTS * DrafterSpec::WINDOW) as f64 + scratch
    }

    /// Adds one of layer `index`'s tensors to its block.
    fn add(&self, block: &mut BlockSize, index: usize, part: Part, sizes: &Sizes, widths: &mut Widths) {
        let (name, rows, columns) = part;
        let is_vector = rows == 1 || columns == Delta::TAPS;
        let Some(format) = self.format(&Layer::tensor_name(index, name)).filter(|_| !is_vector) else {
            return block.weight_bytes += (4 * rows * columns) as f64;
        };
        let (used, count) = match self.spec.layers[index].feed_forward {
            FeedForward::Experts(experts) if name.contains("_exps") => (experts.used, experts.count),
            _ => (1, 1),
        };
        let (bytes, part) = (sizes.matrix(format, rows, columns), used as f64 / count as f64);
        block.weight_bytes += bytes;
        block.streamed_bytes += bytes * part;
        block.products += (rows * columns) as f64 * part;
        let input = &mut widths.inputs[usize::from(format.block_values() > 1)];
        *input = (used * columns).max(*input);
    }
}
