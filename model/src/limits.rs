//! The sizes that every backend can take.

use crate::error::ensure;
use crate::{Attention, Delta, Error, Experts, FeedForward, Mixer, ModelSpec, Result};

/// Above any real model, and low enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_DIM: usize = 256;
const MAX_HEADS: usize = MAX_SIZE / MAX_HEAD_DIM;
const MAX_EXPERTS: usize = 1024;
const MAX_USED_EXPERTS: usize = 16;

pub(crate) fn check_layer_count(count: usize) -> Result<()> {
    check_size("layer count", count, MAX_LAYERS)
}

pub(crate) fn check_rotary(dimensions: usize, head_dim: usize) -> Result<()> {
    check_head_dim(head_dim)?;
    check_multiple("rotary size", dimensions, 2, head_dim)
}

/// The two sizes that [`Delta`] fixes.
pub(crate) fn check_delta_shape(head_dims: [usize; 2], taps: usize) -> Result<()> {
    let only = |what: &str, size: usize, known: usize| match size == known {
        true => Ok(()),
        false => {
            Err(Error::Unknown { what: format!("the DeltaNet {what} {size}"), known: known.to_string() })
        }
    };
    head_dims.iter().try_for_each(|&size| only("head size", size, Delta::HEAD_DIM))?;
    only("convolution length", taps, Delta::TAPS)
}

pub(crate) fn check(spec: &ModelSpec) -> Result<()> {
    check_size("hidden size", spec.hidden, MAX_SIZE)?;
    check_size("vocabulary size", spec.vocab, MAX_SIZE)?;
    check_size("context length", spec.context, MAX_SIZE)?;
    ensure(spec.norm_epsilon > 0.0 && spec.norm_epsilon < 1.0, || {
        format!("the norm epsilon is {}, but must be between 0 and 1", spec.norm_epsilon)
    })?;
    check_scale("embedding", spec.embedding_scale)?;
    check_scale("residual", spec.residual_scale)?;
    check_scale("logit", spec.logit_scale)?;
    for layer in &spec.layers {
        check_mixer(layer.mixer)?;
        check_feed_forward(layer.feed_forward, spec.hidden)?;
    }
    spec.rope.check()
}

fn check_mixer(mixer: Mixer) -> Result<()> {
    let (heads, shared, what) = match mixer {
        Mixer::Attention(Attention { heads, kv_heads, head_dim, scale, bias, gated, .. }) => {
            if bias && gated {
                return Err(Error::Unsupported("gated attention with a bias".into()));
            }
            check_head_dim(head_dim)?;
            check_scale("attention", scale)?;
            (heads, kv_heads, "key-value")
        }
        Mixer::Delta(Delta { key_heads, value_heads, .. }) => (value_heads, key_heads, "DeltaNet key"),
    };
    check_size("head count", heads, MAX_HEADS)?;
    ensure(shared > 0 && heads.is_multiple_of(shared), || {
        format!("{heads} heads cannot share {shared} {what} heads evenly")
    })
}

fn check_feed_forward(feed_forward: FeedForward, hidden: usize) -> Result<()> {
    match feed_forward {
        FeedForward::Dense { width } => check_size("feed-forward width", width, MAX_SIZE),
        FeedForward::Experts(Experts { count, used, width, shared_width }) => {
            check_size("expert count", count, MAX_EXPERTS)?;
            check_size("count of experts for each token", used, count.min(MAX_USED_EXPERTS))?;
            check_multiple("hidden size of a model with experts", hidden, 32, MAX_SIZE)?;
            let mut widths = [width].into_iter().chain(shared_width);
            widths.try_for_each(|width| check_multiple("expert width", width, 32, MAX_SIZE))
        }
    }
}

fn check_head_dim(head_dim: usize) -> Result<()> {
    check_multiple("head size", head_dim, 16, MAX_HEAD_DIM)
}

fn check_multiple(what: &str, size: usize, step: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&size) && size.is_multiple_of(step) {
        return Ok(());
    }
    Err(Error::Unknown {
        what: format!("the {what}, {size},"),
        known: format!("multiples of {step} up to {most}"),
    })
}

fn check_size(what: &str, size: usize, most: usize) -> Result<()> {
    ensure((1..=most).contains(&size), || format!("the {what} is {size}, but must be from 1 to {most}"))
}

fn check_scale(what: &str, scale: f32) -> Result<()> {
    ensure(scale.is_normal() && scale > 0.0, || {
        format!("the {what} scale is {scale}, but must be a positive number")
    })
}
