//! What the planner is told of a device.

use std::time::Instant;

use tandem_model::{Format, Rope, Scratch, Sizes, Tensor};
use tandem_step::{Limits, Phase, Sequence, Step};

use super::Wgpu;
use super::weights::{TILE, UNIT, Unit};
use crate::device::host_probe;
use crate::reference::plain::Recurrence;
use crate::{Backend, Device, Op, PageTables, Parts, Probe, Program, Result};

/// For pipelines, uploads on their way, and the ends of the blocks that small buffers share.
const RESERVE: u64 = 512 << 20;

fn sizes() -> Sizes {
    // With a row's checksum for every 1,024 weights, which is the mean of a model with narrow experts.
    let weight = |&format: &Format| {
        (format, 4.0 * (Unit::of(format).words as f64 / Unit::of(format).values as f64 + 1.0 / 1024.0))
    };
    Sizes {
        weights: Format::ALL.iter().map(weight).collect(),
        padding: [TILE, UNIT],
        head_padding: 1,
        head_sums: 4,
        state: [4 * (Recurrence::HISTORY + 4), 0],
        scratch: Scratch {
            residual: 4.0,
            // And twice that for what it is made from: gates and ups, or queries and their parts.
            operand: 12.0,
            input: [4.0; 2],
            expert: [4.0, 12.0],
            logit: [4.0, 0.0, 0.0],
            decode_query: 4.0 * 36.0,
            fixed: f64::from(32 << 20),
            ..Scratch::default()
        },
    }
}

impl Wgpu {
    /// A card, which need not be present. `matrices` says whether it has cooperative ones.
    pub fn describe(matrices: bool, free_memory: u64, bandwidth: f64) -> Probe {
        // Operations in prefill for each byte in decode, and the step at which prefill reaches that.
        let (intensity, prefill_rows) = if matrices { (40.0, 1024) } else { (10.0, 512) };
        Probe {
            description: String::new(),
            memory_pool: String::new(),
            hardware: String::new(),
            part: 1.0,
            free_memory,
            reserve: RESERVE,
            bandwidth,
            compute: intensity * bandwidth,
            // Each sum drains the queue, and goes through the host.
            bus: (3e-4, 3e9),
            sizes: sizes(),
            prefill_rows,
        }
    }

    pub(crate) fn probe(self) -> Result<Probe> {
        let (gpu, host) = (self.gpu.clone(), host_probe("", Device::cores(), 0.0)?);
        let (adapter, bandwidth) = (&gpu.adapter, self.streaming_speed()?);
        let card = adapter.uuid.clone().unwrap_or_else(|| adapter.name());
        // Where the driver does not say, it has at least the memory for its largest buffer.
        let own = adapter.free_memory.unwrap_or(gpu.device.limits().max_buffer_size);
        let (memory_pool, free_memory, reserve) = match adapter.shares_ram() {
            true if adapter.is_software() => (host.memory_pool, host.free_memory, host.reserve),
            true => (host.memory_pool, host.free_memory.min(own), host.reserve.min(own / 5)),
            false => (card.clone(), own, RESERVE),
        };
        let probe = Self::describe(gpu.tier.matrix_side > 0, free_memory, bandwidth);
        Ok(Probe {
            description: adapter.name(),
            memory_pool,
            hardware: if adapter.is_software() { host.hardware } else { card },
            reserve,
            // One binding holds all of a step's rows, and none takes a mebibyte.
            prefill_rows: (gpu.binding_words >> 18).clamp(64, probe.prefill_rows as usize) as u32,
            ..probe
        })
    }

    /// The bytes of weights that decode reads in a second. A copy would flatter a device that is slow to multiply.
    fn streaming_speed(mut self) -> Result<f64> {
        const COLUMNS: usize = 4096;
        // More than any GPU's cache holds.
        let (rows, products) = if self.gpu.adapter.is_software() { (256, 2) } else { (1 << 16, 8) };
        let bytes = Format::Q4_K.size(rows, COLUMNS).expect("they are whole blocks");
        let zeros = Tensor::new(Format::Q4_K, rows, COLUMNS, vec![0; bytes]).expect("it has that size");
        let (matrix, mut program) =
            (self.load_matrix("zeros", Parts::Stacked(&[zeros]))?, Program::new(Rope::new(1.0, 0)));
        let (input, residual) = (program.operand(COLUMNS), program.buffer(rows));
        program.ops = vec![Op::Accumulate { input, matrix, residual }; products];
        let limits = Limits { rows: 1, pages: 1, slots: 1, snapshots: 0 };
        self.prepare(program, limits)?;
        let sequence = Sequence { tokens: vec![0], new_pages: vec![0], ..Sequence::default() };
        let (step, mut tables) = (Step::new(Phase::Decode, vec![sequence]), PageTables::new(limits, 1));
        let mut least = f64::INFINITY;
        for _ in 0..4 {
            let start = Instant::now();
            self.submit(&tables.admit(&step)?, &[], &[])?;
            self.collect()?;
            least = least.min(start.elapsed().as_secs_f64());
        }
        Ok((products * bytes) as f64 / least)
    }
}
