//! A multi-token prediction head: one more attention layer, which guesses the tokens after the next.
//!
//! Its tensors are named as in GGUF, as those of the layer after the last.

use crate::arrange::arrange_layer;
use crate::cut::Runs;
use crate::recipe::Recipes;
use crate::{Cut, Layer, Mixer, Model, ModelSpec, Piece, Result, Shard, Weight};

/// Only the first tokens of the vocabulary, which are the commonest, are drafted. That saves most of the time.
const VOCABULARY: usize = 1 << 16;

/// What a worker needs to run the head.
#[derive(Clone, Debug)]
pub struct DrafterSpec {
    /// The head's layer, as the last stage of a model that has it for one more.
    pub shard: Shard,
    /// Of the model itself.
    pub embedding: Piece,
    pub hidden_norm: Piece,
    /// Of the head's input: the two halves' norms, and the matrix that joins them.
    pub input_norms: [Piece; 2],
    pub input: Piece,
    output_norm: Piece,
}

fn whole(name: String) -> Piece {
    Piece { name, cut: Cut::Whole }
}

impl DrafterSpec {
    /// The head has a cache of its own, of so many positions for each of the first slots.
    pub const WINDOW: usize = 1024;
    pub const SLOTS: usize = 8;
    /// The most that it reads of one step's rows.
    pub const ROWS: usize = 128;

    /// What the head of a model with `spec` would be.
    pub fn of(spec: &ModelSpec) -> Option<Self> {
        let (mut longer, index) = (spec.clone(), spec.layers.len());
        longer.layers.push(*spec.layers.iter().rfind(|layer| matches!(layer.mixer, Mixer::Attention(_)))?);
        let own = |part: &str| whole(Layer::tensor_name(index, &format!("nextn.{part}.weight")));
        Some(Self {
            shard: Shard::whole(&longer, index..index + 1),
            embedding: whole(ModelSpec::EMBEDDING.into()),
            hidden_norm: whole(ModelSpec::HEAD_NORM.into()),
            input_norms: ["enorm", "hnorm"].map(own),
            input: own("eh_proj"),
            output_norm: own("shared_head_norm"),
        })
    }

    /// What the head has in the place of one of its shard's pieces.
    pub fn own(&self, piece: &Piece) -> Piece {
        let spec = &self.shard.spec;
        match piece.name.as_str() {
            ModelSpec::HEAD_NORM => self.output_norm.clone(),
            name if name == spec.head() && spec.vocab > VOCABULARY => Piece {
                name: name.into(),
                cut: Cut::Rows(Runs::new(spec.vocab, std::iter::once(0..VOCABULARY))),
            },
            _ => piece.clone(),
        }
    }

    /// What goes to the device.
    pub fn device_pieces(&self) -> Vec<Piece> {
        let layer = self.shard.pieces().into_iter().map(|piece| self.own(&piece));
        layer.chain(self.input_norms.clone()).chain([self.input.clone()]).collect()
    }

    /// Everything that it loads, each once.
    pub fn pieces(&self) -> Vec<Piece> {
        let mut pieces = self.device_pieces();
        pieces.extend((!pieces.contains(&self.embedding)).then(|| self.embedding.clone()));
        pieces.push(self.hidden_norm.clone());
        pieces
    }

    fn weights(&self) -> Vec<Weight> {
        let (Shard { spec, layers, .. }, hidden) = (&self.shard, self.shard.spec.hidden);
        let weight = |piece: &Piece, rows, columns| Weight { name: piece.name.clone(), rows, columns };
        let mut weights = spec.layers[layers.start].weights(layers.start, hidden);
        weights
            .extend(self.input_norms.iter().chain([&self.output_norm]).map(|norm| weight(norm, 1, hidden)));
        weights.push(weight(&self.input, hidden, 2 * hidden));
        weights
    }
}

impl Model {
    /// Takes the head's tensors, if they are exactly those of a head. The model runs as well without.
    pub(crate) fn add_drafter(&mut self, recipes: Result<Recipes>) {
        let (Ok(mut recipes), Some(drafter)) = (recipes, DrafterSpec::of(&self.spec)) else { return };
        let (weights, Shard { spec, layers, .. }) = (drafter.weights(), &drafter.shard);
        let arranged = arrange_layer(spec, layers.start, &mut recipes).is_ok();
        let fits = |Weight { name, rows, columns }: &Weight| {
            recipes.get(name).is_some_and(|recipe| recipe.check_shape(name, (*rows, *columns)).is_ok())
        };
        if arranged && recipes.len() == weights.len() && weights.iter().all(fits) {
            self.recipes.append(&mut recipes);
        }
    }

    pub fn drafter(&self) -> Option<DrafterSpec> {
        DrafterSpec::of(&self.spec).filter(|drafter| self.recipes.contains_key(&drafter.input.name))
    }
}
