//! Which layers go on which device. A pure function of the model's sizes and the devices' measurements.

use std::collections::BTreeSet;
use std::ops::Range;

use tandem_model::{Experts, FeedForward, Layer, Model, ModelSpec, Weight};
use tandem_step::{DECODE_ROWS, Limits, PAGE_TOKENS};

use crate::{SLOTS, Settings};

/// With no context asked for, a plan is worth having if it holds this many tokens.
const USEFUL_CONTEXT: usize = 4096;
/// Seconds that a step takes to cross to a device in another process.
const HOP: f64 = 300e-6;
/// The time spent on prompts for each second of decoding on one device. Stages read a prompt at the same
/// time, so only the slowest counts for that part.
const PREFILL_SHARE: f64 = 0.5;
/// Backends pad the rows of a matrix to at most this.
const ROW_PADDING: usize = 256;
/// Recurrent state takes at most one part in this many of the memory, unless one request needs more.
const STATE_SHARE: u64 = 25;
/// Logits, partial attention results and tables, for each row of a decode step and token of the vocabulary.
const DECODE_SCRATCH: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Split {
    /// The fastest plan, on as many devices as help.
    #[default]
    Auto,
    /// Some layers on every device.
    Layers,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    pub memory: u64,
    pub bandwidth: f64,
    pub weight_growth: f64,
    pub prefill_rows: usize,
    pub remote: bool,
}

/// What a model needs, in bytes.
#[derive(Clone, Debug)]
pub(crate) struct Needs {
    layers: Vec<LayerNeeds>,
    /// Requests that run at one time.
    slots: usize,
    /// KV pages beyond those of one context.
    extra_pages: usize,
    embedding: u64,
    head: u64,
    tied: bool,
    scratch_per_row: u64,
    scratch: u64,
    context: usize,
}

#[derive(Clone, Copy, Debug)]
struct LayerNeeds {
    weights: u64,
    /// The part of them that one token reads.
    streamed: u64,
    /// For one token.
    kv: u64,
    /// For one slot.
    state: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Plan {
    pub stages: Vec<Stage>,
    pub context: usize,
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stage {
    /// An index into the devices that were offered.
    pub device: usize,
    pub layers: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("--context {asked} is more than the {most} positions that this model was made for")]
    ContextTooLong { asked: usize, most: usize },
    #[error("the model has {layers} layers, too few to split over {devices} devices")]
    TooManyDevices { layers: usize, devices: usize },
    #[error(
        "the model does not fit: with a context of {context} tokens it needs about {} MiB, in whole layers, and the \
         devices offer {} MiB; {}",
        needed >> 20, offered >> 20,
        fits.map_or("add a device or a worker, or use a smaller file".into(), |fits| format!("--context {fits} would fit"))
    )]
    DoesNotFit { context: usize, needed: u64, offered: u64, fits: Option<usize> },
    #[error(
        "workers {0} and {1} cannot reach each other, as one joined over loopback; give it the coordinator's LAN address"
    )]
    Unreachable(String, String),
}

impl Needs {
    pub fn of(model: &Model, settings: &Settings) -> Self {
        let spec = model.spec();
        let weights = spec.weights(0..spec.layers.len());
        let bytes = |prefix: &str| -> u64 {
            let named = weights.iter().filter(|weight| weight.name.starts_with(prefix));
            let padded = |weight: &Weight| {
                model.tensor_bytes(&weight.name) / weight.rows as u64
                    * weight.columns.next_multiple_of(ROW_PADDING) as u64
                    / weight.columns as u64
                    * weight.rows as u64
            };
            named.map(padded).sum()
        };
        let layer = |(index, layer): (usize, &Layer)| {
            let weights = bytes(&Layer::tensor_name(index, ""));
            let idle = match layer.feed_forward {
                FeedForward::Dense { .. } => 0,
                FeedForward::Experts(Experts { count, used, .. }) => {
                    let stacks = ["gate", "up", "down"]
                        .map(|part| bytes(&Layer::tensor_name(index, &format!("ffn_{part}_exps"))));
                    stacks.iter().sum::<u64>() / count as u64 * (count - used) as u64
                }
            };
            LayerNeeds {
                weights,
                streamed: weights - idle,
                kv: layer.kv_bytes() as u64,
                state: layer.state_bytes() as u64,
            }
        };
        // Unlike blocks have scratch of their own.
        let activations: BTreeSet<_> = spec
            .layers
            .iter()
            .flat_map(|layer| layer.activations(spec.hidden).into_iter().enumerate())
            .collect();
        Self {
            layers: spec.layers.iter().enumerate().map(layer).collect(),
            embedding: bytes(ModelSpec::EMBEDDING),
            head: bytes(spec.head()),
            tied: spec.tied,
            scratch_per_row: 4 * activations.iter().map(|(_, values)| values).sum::<usize>() as u64,
            slots: SLOTS,
            extra_pages: settings.extra_pages,
            scratch: DECODE_SCRATCH * (DECODE_ROWS * spec.vocab) as u64,
            context: settings
                .most_context
                .filter(|_| settings.context.is_none())
                .map_or(spec.context, |most| most.min(spec.context)),
        }
    }

    pub fn kv_bytes(&self, layers: Range<usize>, pages: usize) -> u64 {
        self.layers[layers].iter().map(|layer| layer.kv).sum::<u64>() * (pages * PAGE_TOKENS) as u64
    }

    /// The output head's weights, if these layers bring it.
    fn head(&self, layers: &Range<usize>) -> u64 {
        if layers.end == self.layers.len() { self.head } else { 0 }
    }

    /// The weights that a step reads.
    fn streamed(&self, layers: Range<usize>) -> u64 {
        self.head(&layers) + self.layers[layers].iter().map(|layer| layer.streamed).sum::<u64>()
    }

    /// Everything but the KV of one context.
    fn fixed(&self, layers: Range<usize>, device: &Device) -> u64 {
        let shared = self.tied && layers.end == self.layers.len();
        let embedding = if layers.start == 0 && !shared { self.embedding } else { 0 };
        let head = self.head(&layers);
        let extra = self.kv_bytes(layers.clone(), self.extra_pages);
        let layers = &self.layers[layers];
        let weights = (embedding + head + layers.iter().map(|layer| layer.weights).sum::<u64>()) as f64;
        let states = 2 * self.slots as u64 * layers.iter().map(|layer| layer.state).sum::<u64>();
        (weights * device.weight_growth) as u64
            + extra
            + states
            + self.scratch
            + self.scratch_per_row * device.prefill_rows as u64
    }

    /// With no more slots than leave most of the memory to weights and KV.
    fn within(&self, devices: &[Device]) -> Self {
        let room = devices.iter().map(|device| device.memory).sum::<u64>() / STATE_SHARE;
        let slots = room.checked_div(self.layers.iter().map(|layer| layer.state).sum()).unwrap_or(u64::MAX);
        Self { slots: slots.clamp(1, SLOTS as u64) as usize, ..self.clone() }
    }

    /// The pages that fit beside these layers, up to a whole context's. Layers without KV fit any number.
    fn pages(&self, layers: Range<usize>, device: &Device) -> usize {
        let room = device.memory.saturating_sub(self.fixed(layers.clone(), device));
        (room / self.kv_bytes(layers, 1).max(1)).min(self.context.div_ceil(PAGE_TOKENS) as u64) as usize
    }

    fn seconds(&self, layers: Range<usize>, device: &Device) -> f64 {
        self.streamed(layers) as f64 / device.bandwidth
    }
}

pub(crate) fn plan(
    needs: &Needs,
    devices: &[Device],
    split: Split,
    context: Option<usize>,
) -> Result<Plan, PlanError> {
    if let Some(asked) = context.filter(|&asked| asked > needs.context) {
        return Err(PlanError::ContextTooLong { asked, most: needs.context });
    }
    if split == Split::Layers && devices.len() > needs.layers.len() {
        return Err(PlanError::TooManyDevices { layers: needs.layers.len(), devices: devices.len() });
    }
    let needs = &needs.within(devices);
    let least = context.unwrap_or(USEFUL_CONTEXT.min(needs.context));
    let least_pages = least.div_ceil(PAGE_TOKENS);
    let stages = fastest(needs, devices, split, least_pages).ok_or_else(|| {
        let all = 0..needs.layers.len();
        let smaller: Vec<usize> = (1..least_pages).collect();
        let fitting = smaller.partition_point(|&pages| fastest(needs, devices, split, pages).is_some());
        PlanError::DoesNotFit {
            context: least,
            needed: devices.first().map_or(0, |device| needs.fixed(all.clone(), device))
                + needs.kv_bytes(all, least_pages),
            offered: devices.iter().map(|device| device.memory).sum(),
            fits: (fitting > 0).then_some(fitting * PAGE_TOKENS),
        }
    })?;
    let room =
        stages.iter().map(|stage| needs.pages(stage.layers.clone(), &devices[stage.device]) * PAGE_TOKENS);
    let context = context.unwrap_or_else(|| room.fold(needs.context, usize::min));
    // Shorter chunks fill a pipeline sooner.
    let rows = stages.iter().map(|stage| devices[stage.device].prefill_rows).min().unwrap_or(0)
        / stages.len().min(2);
    let pages = context.div_ceil(PAGE_TOKENS) + needs.extra_pages;
    Ok(Plan {
        stages,
        context,
        limits: Limits {
            rows: rows.clamp(DECODE_ROWS, pages * PAGE_TOKENS),
            pages,
            slots: needs.slots,
            snapshots: if needs.layers.iter().any(|layer| layer.state > 0) { needs.slots } else { 0 },
        },
    })
}

fn fastest(needs: &Needs, devices: &[Device], split: Split, pages: usize) -> Option<Vec<Stage>> {
    let mut order: Vec<usize> = (0..devices.len()).collect();
    order.sort_by(|&a, &b| devices[a].bandwidth.total_cmp(&devices[b].bandwidth));
    let (fastest, count) = (&devices[*order.last()?], needs.layers.len());
    let sizes = if split == Split::Auto { 1 } else { devices.len() }..=devices.len().min(count);
    let bounds = (0..count).map(|start| needs.seconds(start..count, fastest)).chain([f64::INFINITY]);
    let candidates = sizes.flat_map(|size| bounds.clone().map(move |bound| (size, bound)));
    let plans = candidates
        .filter_map(|(size, bound)| cut(needs, devices, &order[order.len() - size..], pages, bound));
    plans.min_by(|a, b| cost(needs, devices, a).total_cmp(&cost(needs, devices, b)))
}

pub(crate) fn cost(needs: &Needs, devices: &[Device], stages: &[Stage]) -> f64 {
    let times = stages.iter().map(|stage| needs.seconds(stage.layers.clone(), &devices[stage.device]));
    let hops = stages.iter().filter(|stage| devices[stage.device].remote).count();
    times.clone().sum::<f64>() + PREFILL_SHARE * times.fold(0.0, f64::max) + HOP * hops as f64
}

/// Fills devices from the last stage, which is the fastest and takes the output head, back to the first.
/// Each but the first takes the layers that fit in its memory and in `bound` seconds, and at least one.
fn cut(needs: &Needs, devices: &[Device], order: &[usize], pages: usize, bound: f64) -> Option<Vec<Stage>> {
    let (mut stages, mut end) = (Vec::new(), needs.layers.len());
    for (before, &index) in order.iter().enumerate().rev() {
        let device = &devices[index];
        let starts = if before == 0 { 0..1 } else { before..end };
        let start = starts.into_iter().find(|&start| {
            let quick = before == 0 || start + 1 == end || needs.seconds(start..end, device) <= bound;
            quick && needs.pages(start..end, device) >= pages
        })?;
        stages.insert(0, Stage { device: index, layers: start..end });
        end = start;
    }
    Some(stages)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// 32 layers of a quarter GiB, whose KV takes one GiB for 8,192 tokens.
    fn needs() -> Needs {
        Needs {
            layers: vec![LayerNeeds { weights: GIB / 4, streamed: GIB / 4, kv: 4096, state: 0 }; 32],
            slots: SLOTS,
            extra_pages: 0,
            embedding: 0,
            head: 0,
            tied: false,
            scratch_per_row: 0,
            scratch: 0,
            context: 65_536,
        }
    }

    fn device(gibibytes: u64, bandwidth: f64) -> Device {
        Device { memory: gibibytes * GIB, bandwidth, weight_growth: 1.0, prefill_rows: 512, remote: true }
    }

    fn cuts(devices: &[Device], split: Split, context: Option<usize>) -> Vec<(usize, Range<usize>)> {
        let stages = plan(&needs(), devices, split, context).unwrap().stages;
        stages.into_iter().map(|stage| (stage.device, stage.layers)).collect()
    }

    #[test]
    fn equal_devices_share_equally() {
        assert_eq!(cuts(&[device(24, 5e10); 2], Split::Auto, None), [(0, 0..16), (1, 16..32)]);
    }

    #[test]
    fn a_slow_device_is_used_only_when_needed_or_asked_for() {
        assert_eq!(cuts(&[device(24, 9e11), device(64, 5e10)], Split::Auto, None), [(0, 0..32)]);
        assert_eq!(cuts(&[device(24, 9e11), device(64, 5e10)], Split::Layers, None), [(1, 0..1), (0, 1..32)]);
        assert_eq!(
            cuts(&[device(6, 9e11), device(64, 5e10)], Split::Auto, Some(32_768)),
            [(1, 0..16), (0, 16..32)]
        );
    }

    #[test]
    fn the_context_is_the_most_that_fits() {
        let context =
            |gibibytes| plan(&needs(), &[device(gibibytes, 1e11)], Split::Auto, None).unwrap().context;
        assert_eq!([context(9), context(11), context(99)], [8192, 24_576, 65_536]);
    }

    #[test]
    fn recurrent_state_limits_the_slots_on_a_small_device() {
        let mut hybrid = needs();
        hybrid.layers.iter_mut().for_each(|layer| layer.state = GIB / 256);
        let slots =
            |gibibytes| plan(&hybrid, &[device(gibibytes, 1e11)], Split::Auto, None).unwrap().limits.slots;
        assert_eq!([slots(10), slots(25), slots(80)], [3, 8, SLOTS]);
    }

    #[test]
    fn a_refusal_says_what_would_fit() {
        let refusal = |gibibytes, context| {
            plan(&needs(), &[device(gibibytes, 1e11)], Split::Auto, context).unwrap_err().to_string()
        };
        assert!(
            refusal(9, Some(16_384)).contains("10240 MiB")
                && refusal(9, Some(16_384)).ends_with("--context 8192 would fit")
        );
        assert!(refusal(7, None).contains("add a device"));
        assert!(refusal(99, Some(70_000)).contains("65536"));
    }
}
