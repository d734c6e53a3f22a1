//! Matrices on the device. Their bytes stay as they are stored, and only whole words change places.
//!
//! A row is cut into units, each a whole number of blocks padded to whole words. A tile has [`TILE`] rows, word by
//! word: the first word of each, then the second of each, and at the end each row's negated checksum. A segment is
//! the tiles of one format that one binding holds.

use std::ops::Range;

use rayon::prelude::*;
use tandem_model::{Format, Tensor};

use super::gpu::{Bound, Gpu};
use super::shaders::Data;
use crate::checksum::checksum;
use crate::{Parts, Result};

pub(super) const TILE: usize = Parts::ALIGNMENT;
/// The fewest values in a unit.
pub(super) const UNIT: usize = 64;
/// The most workgroups along one side of a dispatch, and so the most tiles of an expert in a segment.
const MOST_TILES: usize = 65_535;
/// What is packed and sent at a time.
const UPLOAD_WORDS: usize = 8 << 20;

#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub values: usize,
    bytes: usize,
    pub words: usize,
}

impl Unit {
    pub fn of(format: Format) -> Self {
        let values = format.block_values().max(UNIT);
        let bytes = values / format.block_values() * format.block_bytes();
        Self { values, bytes, words: bytes.div_ceil(4) }
    }
}

pub(super) struct Segment {
    pub format: Format,
    pub data: Bound,
    /// In each row.
    pub units: usize,
    /// Of each expert. Every tensor's start at a multiple of [`TILE`].
    pub outputs: Range<usize>,
    /// A matrix without experts is one expert.
    pub experts: Range<usize>,
}

pub(super) struct Loaded {
    pub name: String,
    /// The rows of each of an expert's tensors.
    pub heights: Vec<usize>,
    pub segments: Vec<Segment>,
}

fn chunks(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
}

fn pack(tensor: &Tensor, first_row: usize, tile: &mut [u32]) {
    let (unit, tile) = (Unit::of(tensor.format()), tile.as_chunks_mut::<TILE>().0);
    let (sums, tile) = tile.split_last_mut().expect("a tile has checksums");
    let mut words = vec![0u32; unit.words];
    for (lane, row) in (first_row..tensor.rows()).take(TILE).enumerate() {
        for (stored, to) in tensor.row(row).chunks(unit.bytes).zip(tile.chunks_mut(unit.words)) {
            let (own, padding) = bytemuck::cast_slice_mut::<_, u8>(&mut words).split_at_mut(stored.len());
            own.copy_from_slice(stored);
            padding.fill(0);
            sums[lane] = sums[lane].wrapping_sub(checksum(&words));
            to.iter_mut().zip(&words).for_each(|(to, word)| to[lane] = *word);
        }
    }
}

/// `tiles` has each one's tensor and first row.
fn upload(gpu: &Gpu, tiles: &[(&Tensor, usize)], tile_words: usize) -> Result<Bound> {
    let (data, mut words) = (gpu.bound(Data::Weights, tiles.len() * tile_words)?, Vec::new());
    for some in chunks(tiles.len(), UPLOAD_WORDS.div_ceil(tile_words)) {
        words.clear();
        words.resize(some.len() * tile_words, 0);
        let jobs = words.par_chunks_mut(tile_words).zip(&tiles[some.clone()]);
        jobs.for_each(|(tile, &(tensor, first_row))| pack(tensor, first_row, tile));
        gpu.write(&data.buffer, some.start * tile_words, &words);
        gpu.flush()?;
    }
    Ok(data)
}

impl Loaded {
    pub fn new(gpu: &Gpu, name: &str, parts: Parts) -> Result<Self> {
        let stack = match parts {
            Parts::Stacked(_) | Parts::Gated(_) => parts.tensors().len(),
            Parts::Experts(_) => 1,
            Parts::GatedExperts(_) => 2,
        };
        let experts: Vec<&[Tensor]> = parts.tensors().chunks(stack).collect();
        let heights: Vec<_> = experts[0].iter().map(Tensor::rows).collect();
        let tiles: Vec<(usize, usize)> = (heights.iter().enumerate())
            .flat_map(|(tensor, &height)| (0..height).step_by(TILE).map(move |row| (tensor, row)))
            .collect();
        let (mut segments, mut first) = (Vec::new(), 0);
        for alike in tiles.chunk_by(|a, b| experts[0][a.0].format() == experts[0][b.0].format()) {
            let (format, columns) = (experts[0][alike[0].0].format(), experts[0][0].columns());
            let unit = Unit::of(format);
            let units = columns.div_ceil(unit.values);
            let tile_words = TILE * (units * unit.words + 1);
            let room = (gpu.piece_words / tile_words).max(1);
            for tiles in alike.chunks(room.min(MOST_TILES)) {
                let (tensor, row) = tiles[tiles.len() - 1];
                let end = first + (tiles.len() - 1) * TILE + (heights[tensor] - row).min(TILE);
                for some in chunks(experts.len(), room / tiles.len()) {
                    let all: Vec<_> = (experts[some.clone()].iter())
                        .flat_map(|expert| tiles.iter().map(|&(tensor, row)| (&expert[tensor], row)))
                        .collect();
                    let data = upload(gpu, &all, tile_words)?;
                    segments.push(Segment { format, data, units, outputs: first..end, experts: some });
                }
                first += tiles.len() * TILE;
            }
        }
        Ok(Self { name: name.into(), heights, segments })
    }

    /// Of each expert, with the gaps between tensors.
    pub fn outputs(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.outputs.end)
    }
}

#[derive(Default)]
pub(super) struct Weights {
    pub matrices: Vec<Loaded>,
    /// They stay here until there is a workspace for them.
    pub vectors: Vec<(String, Vec<f32>)>,
}
