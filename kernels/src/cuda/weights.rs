//! Weights on the device, and the ledger in which kernels account for reading them.

use tandem_model::{Format, Tensor};
use tandem_step::Fault;

use super::arguments::{Ending, Entry, Segment};
use super::driver::{Address, Gpu};
use super::packing::{Layout, STRIP_ROWS, Source, TILE_COLUMNS, column_at, device_format};
use crate::checksum::checksum;
use crate::{Parts, Result};

/// The segments that one launch multiplies by. With experts there is one, whose `strips` are each expert's.
pub(super) struct Sweep {
    pub segments: Vec<(Format, Segment)>,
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

/// A row of the tensors when they are one below the other.
fn stacked_row(tensors: &[Tensor], row: usize) -> Source<'_> {
    let (first, later) = tensors.split_first()?;
    if row < first.rows() { Some((first, row)) } else { stacked_row(later, row - first.rows()) }
}

/// The rows of the tensors in turn, in the order in which a prefill operand holds their results. Those that
/// make up less than a tile come last, in plain order.
fn gated_row(tensors: &[Tensor], row: usize) -> Source<'_> {
    let (tensor, index) = (&tensors[row % tensors.len()], row / tensors.len());
    let whole = tensor.rows().next_multiple_of(STRIP_ROWS) / TILE_COLUMNS * TILE_COLUMNS;
    let row = if index < whole { column_at(index) } else { index };
    (row < tensor.rows()).then_some((tensor, row))
}

fn format_of(tensor: &Tensor) -> Format {
    device_format(tensor.format())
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
        self.open_entry(
            Entry { vector, chunks: (padded.len() / 4) as u32, sum: checksum(values) },
            Fault::Weights(name.into()),
        );
        Ok(())
    }

    pub fn load_matrix(&mut self, gpu: &mut Gpu, name: &str, parts: Parts) -> Result<()> {
        let tensors = parts.tensors();
        let sweeps = match parts {
            Parts::Stacked(tensors) => vec![self.stacked(gpu, tensors)?],
            Parts::Experts(tensors) => {
                let segment = self.segment(
                    gpu,
                    &tensors.chunks(1).collect::<Vec<_>>(),
                    tensors[0].rows(),
                    stacked_row,
                )?;
                vec![Sweep { segments: vec![segment], ending: None }]
            }
            Parts::Gated(pair) => self.gated(gpu, std::slice::from_ref(pair))?,
            Parts::GatedExperts(pairs) => self.gated(gpu, pairs)?,
        };
        let entry = self.open_entry(Entry::default(), Fault::Weights(name.into()));
        let (rows, tiles) =
            (tensors.iter().map(Tensor::rows).sum(), tensors[0].columns().div_ceil(TILE_COLUMNS));
        self.matrices.push(DeviceMatrix { sweeps, rows, tiles, entry });
        Ok(())
    }

    fn stacked(&mut self, gpu: &mut Gpu, tensors: &[Tensor]) -> Result<Sweep> {
        let (mut segments, mut first_output) = (Vec::new(), 0);
        for run in tensors.chunk_by(|a, b| format_of(a) == format_of(b)) {
            let rows: usize = run.iter().map(Tensor::rows).sum();
            let (format, segment) = self.segment(gpu, &[run], rows, stacked_row)?;
            segments.push((format, Segment { first_output, ..segment }));
            first_output += rows as u32;
        }
        Ok(Sweep { segments, ending: None })
    }

    fn gated(&mut self, gpu: &mut Gpu, pairs: &[[Tensor; 2]]) -> Result<Vec<Sweep>> {
        let alike = format_of(&pairs[0][0]) == format_of(&pairs[0][1]);
        let parts = if alike {
            vec![(0..2, Ending::Swiglu)]
        } else {
            vec![(0..1, Ending::Silu), (1..2, Ending::Multiply)]
        };
        let sweep = |(part, ending): (std::ops::Range<usize>, _)| {
            let experts: Vec<_> = pairs.iter().map(|pair| &pair[part.clone()]).collect();
            let rows = part.len() * pairs[0][0].rows().next_multiple_of(STRIP_ROWS);
            Ok(Sweep { segments: vec![self.segment(gpu, &experts, rows, gated_row)?], ending: Some(ending) })
        };
        parts.into_iter().map(sweep).collect()
    }

    /// Uploads `rows` rows for each of `experts`, as `source` takes them from that expert's tensors.
    fn segment(
        &mut self,
        gpu: &mut Gpu,
        experts: &[&[Tensor]],
        rows: usize,
        source: fn(&[Tensor], usize) -> Source,
    ) -> Result<(Format, Segment)> {
        let (like, rows) = (&experts[0][0], rows.next_multiple_of(STRIP_ROWS));
        let source = |row: usize| source(experts[row / rows], row % rows);
        let layout = Layout::new(format_of(like), experts.len() * rows / STRIP_ROWS, like.columns());
        self.packed.resize(self.packed.len().max(layout.bytes()), 0);
        let packed = &mut self.packed[..layout.bytes()];
        let unit = layout.pack(source, packed)?;
        let tiles = gpu.upload(packed)?;
        let segment = Segment {
            tiles,
            sums: tiles + layout.sums() as Address,
            strips: (rows / STRIP_ROWS) as u32,
            strip_chunks: (layout.strip_bytes / 16) as u32,
            unit,
            ..Segment::default()
        };
        Ok((format_of(like), segment))
    }
}
