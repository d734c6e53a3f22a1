//! Weights on the device, and the ledger in which kernels account for reading them.

use tandem_model::{Format, Tensor};
use tandem_step::Fault;

use super::arguments::{Ending, Entry, Segment};
use super::driver::{Address, Gpu};
use super::packing::{STRIP_ROWS, TILE_COLUMNS, column_at, device_format, pack};
use crate::checksum::checksum;
use crate::{Parts, Result};

/// The segments that one launch multiplies by.
pub(super) struct Sweep {
    pub formats: Vec<Format>,
    pub segments: Vec<Segment>,
    /// For a part of a gated matrix.
    pub ending: Option<Ending>,
}

pub(super) struct DeviceMatrix {
    pub sweeps: Vec<Sweep>,
    pub rows: usize,
    pub tiles: usize,
    /// Its index in the ledger.
    pub entry: usize,
}

#[derive(Default)]
pub(super) struct Weights {
    pub matrices: Vec<DeviceMatrix>,
    pub vectors: Vec<Address>,
    /// Each entry, with what it means if it does not balance.
    pub ledger: Vec<(Entry, Fault)>,
    /// Reused from matrix to matrix, as fresh pages cost more than packing does.
    packed: Vec<u8>,
}

impl Weights {
    pub fn open_entry(&mut self, entry: Entry, fault: Fault) -> usize {
        self.ledger.push((entry, fault));
        self.ledger.len() - 1
    }

    pub fn finish_loading(&mut self) {
        self.packed = Vec::new();
    }

    pub fn load_vector(&mut self, gpu: &mut Gpu, name: &str, values: &[f32]) -> Result<()> {
        let mut padded = values.to_vec();
        padded.resize(values.len().next_multiple_of(TILE_COLUMNS), 0.0);
        let vector = *self.vectors.push_mut(gpu.upload(&padded)?);
        self.open_entry(Entry { vector, chunks: (padded.len() / 4) as u32, sum: checksum(values) }, Fault::Weights(name.into()));
        Ok(())
    }

    pub fn load_matrix(&mut self, gpu: &mut Gpu, name: &str, parts: Parts) -> Result<()> {
        let tensors = parts.tensors();
        let sweeps = match parts {
            Parts::Stacked(tensors) => vec![self.stacked(gpu, tensors)?],
            Parts::Gated([gate, up]) if format_of(gate) == format_of(up) => vec![self.gated(gpu, tensors, Ending::Swiglu)?],
            Parts::Experts(_) | Parts::GatedExperts(_) => unimplemented!(),
            Parts::Gated(_) => vec![self.gated(gpu, &tensors[..1], Ending::Silu)?, self.gated(gpu, &tensors[1..], Ending::Multiply)?],
        };
        let entry = self.open_entry(Entry::default(), Fault::Weights(name.into()));
        let (rows, tiles) = (tensors.iter().map(Tensor::rows).sum(), tensors[0].columns().div_ceil(TILE_COLUMNS));
        self.matrices.push(DeviceMatrix { sweeps, rows, tiles, entry });
        Ok(())
    }

    fn stacked(&mut self, gpu: &mut Gpu, tensors: &[Tensor]) -> Result<Sweep> {
        let (mut sweep, mut first_output) = (Sweep { formats: Vec::new(), segments: Vec::new(), ending: None }, 0);
        for run in tensors.chunk_by(|a, b| format_of(a) == format_of(b)) {
            let rows: usize = run.iter().map(Tensor::rows).sum();
            let source = |mut row: usize| {
                run.iter().find_map(|tensor| match row.checked_sub(tensor.rows()) {
                    Some(later) => {
                        row = later;
                        None
                    }
                    None => Some((tensor, row)),
                })
            };
            sweep.segments.push(Segment { first_output, ..self.segment(gpu, &run[0], rows, source)? });
            sweep.formats.push(format_of(&run[0]));
            first_output += rows as u32;
        }
        Ok(sweep)
    }

    /// The rows of `tensors` in turn, in the order in which a prefill operand holds their results.
    fn gated(&mut self, gpu: &mut Gpu, tensors: &[Tensor], ending: Ending) -> Result<Sweep> {
        let source = |row: usize| {
            let (tensor, row) = (&tensors[row % tensors.len()], column_at(row / tensors.len()));
            (row < tensor.rows()).then_some((tensor, row))
        };
        let rows = tensors.len() * tensors[0].rows().next_multiple_of(TILE_COLUMNS);
        let segment = self.segment(gpu, &tensors[0], rows, source)?;
        Ok(Sweep { formats: vec![format_of(&tensors[0])], segments: vec![segment], ending: Some(ending) })
    }

    fn segment<'a>(
        &mut self,
        gpu: &mut Gpu,
        like: &Tensor,
        rows: usize,
        source: impl Fn(usize) -> Option<(&'a Tensor, usize)> + Sync,
    ) -> Result<Segment> {
        let size = pack(format_of(like), rows, like.columns(), source, &mut self.packed)?;
        let tiles = gpu.upload(&self.packed)?;
        Ok(Segment { tiles, sums: tiles + size as Address, strips: rows.div_ceil(STRIP_ROWS) as u32, ..Segment::default() })
    }
}

fn format_of(tensor: &Tensor) -> Format {
    device_format(tensor.format())
}
