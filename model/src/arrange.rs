//! From the ways in which files divide weights among tensors to the one way of [`ModelSpec::weights`].

use crate::error::ensure;
use crate::recipe::{Recipe, Recipes};
use crate::{Error, Experts, FeedForward, Layer, Mixer, ModelSpec, Result};

pub(crate) fn arrange(spec: &ModelSpec, recipes: &mut Recipes) -> Result<()> {
    (0..spec.layers.len()).try_for_each(|index| arrange_layer(spec, index, recipes))
}

pub(crate) fn arrange_layer(spec: &ModelSpec, index: usize, recipes: &mut Recipes) -> Result<()> {
    let (layer, mut parts) = (spec.layers[index], LayerParts { recipes, index, hidden: spec.hidden });
    if let Mixer::Attention(attention) = layer.mixer
        && attention.gated
    {
        parts.unzip("attn_q", attention.heads, attention.head_dim, ["attn_q", "attn_gate"])?;
    }
    if let FeedForward::Experts(experts) = layer.feed_forward {
        parts.experts(experts)?;
    }
    Ok(())
}

pub(crate) fn missing(name: &str) -> Error {
    Error::Invalid(format!("tensor {name} is missing"))
}

pub(crate) fn insert(recipes: &mut Recipes, name: String, recipe: Recipe) -> Result<()> {
    ensure(!recipes.contains_key(&name), || format!("two tensors hold {name:?}"))?;
    recipes.insert(name, recipe);
    Ok(())
}

struct LayerParts<'a> {
    recipes: &'a mut Recipes,
    index: usize,
    hidden: usize,
}

impl LayerParts<'_> {
    fn name(&self, part: &str) -> String {
        Layer::tensor_name(self.index, &format!("{part}.weight"))
    }

    fn has(&self, part: &str) -> bool {
        self.recipes.contains_key(&self.name(part))
    }

    fn take(&mut self, part: &str, shape: (usize, usize)) -> Result<Recipe> {
        let name = self.name(part);
        let recipe = self.recipes.remove(&name).ok_or_else(|| missing(&name))?;
        recipe.check_shape(&name, shape).map(|()| recipe)
    }

    /// Parts a tensor that holds, `count` times over, `rows` rows of one and then `rows` of the other.
    fn unzip(&mut self, both: &str, count: usize, rows: usize, parts: [&str; 2]) -> Result<()> {
        let halves = self.take(both, (2 * count * rows, self.hidden))?.unzipped(rows)?;
        let names = parts.map(|part| self.name(part));
        names.into_iter().zip(halves).try_for_each(|(name, half)| insert(self.recipes, name, half))
    }

    fn experts(&mut self, Experts { count, width, .. }: Experts) -> Result<()> {
        if self.has("ffn_gate_up_exps") {
            self.unzip("ffn_gate_up_exps", count, width, ["ffn_gate_exps", "ffn_up_exps"])?;
        }
        let (wide, narrow) = ((width, self.hidden), (self.hidden, width));
        for (part, shape) in [("ffn_gate", wide), ("ffn_up", wide), ("ffn_down", narrow)] {
            if self.has(&format!("{part}.0")) {
                let each = (0..count).map(|expert| self.take(&format!("{part}.{expert}"), shape));
                let (each, name) = (each.collect::<Result<_>>()?, self.name(&format!("{part}_exps")));
                let stack = Recipe::stacked(&name, each)?;
                insert(self.recipes, name, stack)?;
            }
        }
        Ok(())
    }
}
