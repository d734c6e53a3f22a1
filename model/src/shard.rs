//! What one rank of a stage holds: the same layers with fewer heads and columns, and the cuts that make them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cut::Runs;
use crate::{Attention, Cut, Delta, Experts, FeedForward, Layer, Mixer, ModelSpec, Piece};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    /// Of the whole model.
    pub spec: ModelSpec,
    pub layers: Range<usize>,
    pub rank: usize,
    pub ranks: usize,
    /// One for each of `layers`.
    pub portions: Vec<Portion>,
    /// Whether the ranks add up their results before each block, and after the last.
    pub sums: Vec<bool>,
    /// Each rank's rows of the output head. If there are none, the first rank has them all.
    pub vocabulary_shares: Vec<usize>,
}

/// One rank's part of one layer. A block that is too small to go round leaves some ranks nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Portion {
    /// The key-value heads of attention, or the key heads of DeltaNet.
    pub groups: Range<usize>,
    /// Of the query heads, or value heads, that read each of those.
    pub members: Range<usize>,
    /// Columns of the feed-forward block, or of each expert.
    pub width: Range<usize>,
    /// Columns of the shared expert. It has none unless it has some of `width`.
    pub shared_width: Range<usize>,
}

impl Portion {
    pub fn whole(layer: &Layer) -> Self {
        let (groups, members) = layer.mixer.groups();
        let (width, shared_width) = match layer.feed_forward {
            FeedForward::Dense { width } => (width, 0),
            FeedForward::Experts(experts) => (experts.width, experts.shared_width.unwrap_or(0)),
        };
        Self { groups: 0..groups, members: 0..members, width: 0..width, shared_width: 0..shared_width }
    }

    pub(crate) fn has_mixer(&self) -> bool {
        !self.groups.is_empty() && !self.members.is_empty()
    }

    pub fn mixer(&self, layer: &Layer) -> Option<Mixer> {
        let (groups, heads) = (self.groups.len(), self.groups.len() * self.members.len());
        self.has_mixer().then_some(match layer.mixer {
            Mixer::Attention(whole) => Mixer::Attention(Attention { heads, kv_heads: groups, ..whole }),
            Mixer::Delta(whole) => Mixer::Delta(Delta { key_heads: groups, value_heads: heads, ..whole }),
        })
    }

    pub fn feed_forward(&self, layer: &Layer) -> Option<FeedForward> {
        let (width, shared_width) = (self.width.len(), Some(self.shared_width.len()).filter(|&len| len > 0));
        (width > 0).then_some(match layer.feed_forward {
            FeedForward::Dense { .. } => FeedForward::Dense { width },
            FeedForward::Experts(whole) => FeedForward::Experts(Experts { width, shared_width, ..whole }),
        })
    }

    /// Its query or value heads among all of the mixer's, if each takes `size` places.
    pub(crate) fn heads(&self, mixer: Mixer, size: usize) -> Runs {
        let (groups, members) = mixer.groups();
        let (outer, inner, stride) = match mixer {
            Mixer::Delta(Delta { tiled: true, .. }) => (&self.members, &self.groups, groups),
            _ => (&self.groups, &self.members, members),
        };
        let runs = outer.clone().map(|index| scaled(inner, size, index * stride * size));
        Runs::new(groups * members * size, runs)
    }

    /// Its part of the layer's tensor that is called `part` and has this shape when whole.
    fn cut(&self, layer: &Layer, part: &str, (rows, columns): (usize, usize)) -> Cut {
        let (size, groups) = (layer.mixer.head_dim(), layer.mixer.groups().0);
        let heads = |size| self.heads(layer.mixer, size);
        let keys = |first| scaled(&self.groups, size, first);
        let whole = Self::whole(layer);
        let width = || Runs::new(whole.width.end, [self.width.clone()]);
        let shared = || Runs::new(whole.shared_width.end, [self.shared_width.clone()]);
        let cut = match part.strip_suffix(".weight").unwrap_or(part) {
            "attn_q" | "attn_gate" => Cut::Rows(heads(size)),
            "attn_k" | "attn_v" => Cut::Rows(Runs::new(rows, [keys(0)])),
            "attn_q.bias" | "attn_output" | "ssm_out" => Cut::Columns(heads(size)),
            "attn_k.bias" | "attn_v.bias" => Cut::Columns(Runs::new(columns, [keys(0)])),
            "attn_qkv" | "ssm_conv1d" => {
                let values = heads(size).ranges.into_iter().map(|run| scaled(&run, 1, 2 * groups * size));
                Cut::Rows(Runs::new(rows, [keys(0), keys(groups * size)].into_iter().chain(values)))
            }
            "ssm_alpha" | "ssm_beta" => Cut::Rows(heads(1)),
            "ssm_a" | "ssm_dt.bias" => Cut::Columns(heads(1)),
            "ffn_gate" | "ffn_up" | "ffn_gate_exps" | "ffn_up_exps" => Cut::Rows(width()),
            "ffn_down" | "ffn_down_exps" => Cut::Columns(width()),
            "ffn_gate_shexp" | "ffn_up_shexp" => Cut::Rows(shared()),
            "ffn_down_shexp" => Cut::Columns(shared()),
            _ => Cut::Whole,
        };
        if cut.shape((rows, columns)) == (rows, columns) { Cut::Whole } else { cut }
    }
}

fn scaled(range: &Range<usize>, size: usize, first: usize) -> Range<usize> {
    first + range.start * size..first + range.end * size
}

impl Shard {
    /// A stage of one rank.
    pub fn whole(spec: &ModelSpec, layers: Range<usize>) -> Self {
        let portions = spec.layers[layers.clone()].iter().map(Portion::whole).collect();
        let sums = vec![false; 2 * layers.len() + 1];
        Self { spec: spec.clone(), layers, rank: 0, ranks: 1, portions, sums, vocabulary_shares: Vec::new() }
    }

    /// Whether its parts agree with each other, which one that was sent may not.
    pub fn is_sound(&self) -> bool {
        self.spec.layers.get(self.layers.clone()).is_some_and(|layers| layers.len() == self.portions.len())
            && !self.portions.is_empty()
            && self.sums.len() == 2 * self.portions.len() + 1
            && self.rank < self.ranks
            && [0, self.ranks].contains(&self.vocabulary_shares.len())
    }

    /// Each layer's index, with what this rank has of its two blocks.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, Option<Mixer>, Option<FeedForward>)> {
        self.layers.clone().zip(&self.portions).map(|(index, portion)| {
            let layer = &self.spec.layers[index];
            (index, portion.mixer(layer), portion.feed_forward(layer))
        })
    }

    pub fn embedding(&self) -> Option<Piece> {
        let embeds = self.layers.start == 0 && self.rank == 0;
        embeds.then(|| Piece { name: ModelSpec::EMBEDDING.into(), cut: Cut::Whole })
    }

    /// Its part of the matrix that makes logits.
    pub fn head(&self) -> Option<Piece> {
        let cut = match self.vocabulary_shares.get(self.rank) {
            _ if self.layers.end < self.spec.layers.len() => return None,
            None if self.rank > 0 => return None,
            None => Cut::Whole,
            Some(rows) => {
                let first = self.vocabulary_shares[..self.rank].iter().sum();
                Cut::Rows(Runs::new(self.spec.vocab, std::iter::once(first..first + rows)))
            }
        };
        Some(Piece { name: self.spec.head().into(), cut })
    }

    /// Everything that it loads, each once.
    pub fn pieces(&self) -> Vec<Piece> {
        let mut pieces = Vec::from_iter(self.embedding());
        for ((index, mixer, feed_forward), portion) in self.blocks().zip(&self.portions) {
            let (layer, hidden) = (&self.spec.layers[index], self.spec.hidden);
            let own = Layer::parts(mixer, feed_forward, hidden);
            let all = Layer::parts(Some(layer.mixer), Some(layer.feed_forward), hidden);
            for (part, rows, columns) in all.filter(|part| own.clone().any(|own| own.0 == part.0)) {
                let cut = portion.cut(layer, part, (rows, columns));
                pieces.push(Piece { name: Layer::tensor_name(index, part), cut });
            }
        }
        if let Some(head) = self.head() {
            pieces.push(Piece { name: ModelSpec::HEAD_NORM.into(), cut: Cut::Whole });
            pieces.extend((head != pieces[0]).then_some(head));
        }
        pieces
    }
}
