//! Audits all that one device computes for a small random model, which has every kind of block and weight format.

use std::collections::HashMap;
use std::io::Write;

use anyhow::Result;
use fastrand::Rng;
use tandem_kernels::{Audited, Backend, Device, Error, History, PageTables, random};
use tandem_model::{
    Attention, Delta, Experts, FeedForward, Format, Layer, Mixer, ModelSpec, Piece, Rope, Shard,
};
use tandem_step::{Fault, KvType, Limits, Phase, Sampling, Sequence, Step, Verify};
use tandem_worker::build_program;

/// It crosses into a second page, and leaves a tile ragged.
const PROMPT: usize = 83;
const LIMITS: Limits = Limits { rows: PROMPT, pages: 2, slots: 1, snapshots: 0 };

fn spec() -> ModelSpec {
    let attention = Attention {
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        bias: true,
        head_norms: false,
        gated: false,
        scale: 0.125,
    };
    let gated = Attention {
        heads: 2,
        kv_heads: 1,
        head_dim: 256,
        bias: false,
        head_norms: true,
        gated: true,
        scale: 0.0625,
    };
    let delta = Delta { key_heads: 1, value_heads: 2, tiled: true };
    let mixers = [Mixer::Attention(attention), Mixer::Delta(delta), Mixer::Attention(gated)];
    let experts = Experts { count: 4, used: 2, width: 256, shared_width: Some(256) };
    let blocks = [FeedForward::Dense { width: 256 }, FeedForward::Experts(experts)];
    let layer = |index: usize| Layer { mixer: mixers[index % 3], feed_forward: blocks[index % 2] };
    ModelSpec {
        architecture: "random".into(),
        hidden: 256,
        vocab: 1003,
        context: 128,
        norm_epsilon: 1e-6,
        rope: Rope::new(10_000.0, 64),
        embedding_scale: 16.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        tied: false,
        layers: (0..Format::ALL.len().div_ceil(4)).map(layer).collect(),
    }
}

/// Each of a layer's four products has a format of its own.
fn format(name: &str) -> Format {
    let Some(layer) = name.split('.').nth(1).and_then(|layer| layer.parse::<usize>().ok()) else {
        return Format::Q6_K;
    };
    let product =
        2 * usize::from(name.contains("ffn")) + usize::from(name.contains("_out") || name.contains("_down"));
    Format::ALL[(4 * layer + product) % Format::ALL.len()]
}

/// Returns the faults that it finds.
fn exercise(device: Device, kv: KvType, history: &History) -> Result<Vec<Fault>> {
    let (spec, mut rng) = (spec(), Rng::with_seed(1));
    let layers = 0..spec.layers.len();
    let weights: HashMap<_, _> =
        spec.weights(layers.clone()).into_iter().map(|weight| (weight.name.clone(), weight)).collect();
    let mut fetch = |piece: &Piece| Ok(random::weight(&mut rng, format(&piece.name), &weights[&piece.name]));
    let mut backend = Audited::new(device.open()?, Verify::Full, history.clone(), |_| ());
    let program = build_program(&mut backend, &Shard::whole(&spec, layers), kv, &mut fetch)?;
    backend.prepare(program, LIMITS)?;

    let (mut tables, mut faults) = (PageTables::new(LIMITS, spec.vocab), Vec::new());
    for (phase, start, rows, new_pages) in
        [(Phase::Prefill, 0, PROMPT, vec![1, 0]), (Phase::Decode, PROMPT as u32, 1, vec![])]
    {
        let tokens = (0..rows).map(|_| rng.u32(..spec.vocab as u32)).collect();
        let sequence = Sequence {
            start,
            tokens,
            new_pages,
            draws: vec![Sampling::GREEDY.into()],
            ..Sequence::default()
        };
        backend.submit(&tables.admit(&Step::new(phase, vec![sequence]))?, &[], &[])?;
        faults.extend(backend.collect()?.faults);
    }
    Ok(faults)
}

/// Reports on the device, and returns whether it passed.
pub fn check(device: Device, out: &mut impl Write) -> Result<bool> {
    writeln!(out, "{device}: {}", device.probe()?.description)?;
    let (history, mut problems) = (History::default(), Vec::new());
    for kv in [KvType::F16, KvType::Q8] {
        match exercise(device, kv, &history) {
            Ok(faults) => problems.extend(faults.iter().map(Fault::to_string)),
            Err(error) if matches!(error.downcast_ref(), Some(Error::SelfTest(_))) => {
                problems.push(error.to_string())
            }
            Err(error) => return Err(error),
        }
    }
    let mut passed = history.standings();
    passed.retain(|_, standing| !standing.condemned());
    if let Some((name, nearest)) = passed.iter().max_by(|a, b| a.1.worst.total_cmp(&b.1.worst)) {
        let formats = Format::ALL.len();
        writeln!(out, "  {} kernels agree with plain code, over {formats} weight formats", passed.len())?;
        writeln!(out, "  the largest error is {:.0}% of its tolerance, in {name}", 100.0 * nearest.worst)?;
    }
    problems.iter().try_for_each(|problem| writeln!(out, "  FAILED: {problem}"))?;
    Ok(problems.is_empty())
}
