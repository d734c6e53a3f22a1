//! Rearranges a matrix's stored bytes into the strips, tiles and slices that `device/span.cuh` describes.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use tandem_model::lookup::Book;
use tandem_model::{Format, Tensor};

use super::codebooks::{self, Recoder};
use crate::checksum::checksum;
use crate::{Error, Result};

pub(super) const STRIP_ROWS: usize = 16;
pub(super) const TILE_COLUMNS: usize = 256;
pub(super) const SPAN_COLUMNS: usize = 64;

/// A row of one of a matrix's tensors, or nothing for a row of zeros.
pub(super) type Source<'a> = Option<(&'a Tensor, usize)>;

/// The format in which the device holds a tensor.
pub(super) fn device_format(format: Format) -> Format {
    if format.block_values() == 1 { Format::F16 } else { format }
}

/// The values in a block as the device holds it, and the sizes of its fields.
fn held_block(format: Format) -> (usize, Vec<usize>) {
    match (format.block_values(), Book::of(format)) {
        // Floats have no fields to sort, so a span of them counts as one block.
        (1, _) => (SPAN_COLUMNS, vec![2 * SPAN_COLUMNS]),
        (values, None) => (values, format.fields().to_vec()),
        (values, Some(book)) => (values, codebooks::fields(&book)),
    }
}

pub(super) fn tile_bytes(format: Format) -> usize {
    let block_bytes = Book::of(format).map_or(format.block_bytes(), |book| book.held_bytes());
    STRIP_ROWS * TILE_COLUMNS / format.block_values() * block_bytes
}

/// How many slices a tile has.
fn slices(format: Format) -> usize {
    TILE_COLUMNS / format.block_values().max(SPAN_COLUMNS)
}

/// The column at a place of a prefill operand, as in `device/operand.cuh`.
pub(super) fn column_at(place: usize) -> usize {
    (place & !255) + place / 2 % 4 * 64 + place / 8 % 32 * 2 + place % 2
}

/// A run of at most 16 bytes on its way from a row into a slice.
#[derive(Clone, Copy)]
struct Move {
    from: usize,
    to: usize,
    bytes: usize,
}

/// The moves for one row of one of a tile's slices, which `Span::read` undoes.
fn moves(format: Format, row: usize, slice: usize) -> Vec<Move> {
    let ((values, fields), slices) = (held_block(format), slices(format));
    let (blocks, block_bytes) = (TILE_COLUMNS / slices / values, fields.iter().sum::<usize>());
    let (run, spans) = (32 / slices, 4 / slices);
    let skew = slice * (2 * spans + run - tile_bytes(format) / 16 / slices % run);
    let (mut moves, mut before) = (Vec::new(), 0);
    for field in fields {
        let (own, quarter) = (field * blocks, field * blocks / spans);
        for (block, within) in
            (0..blocks).flat_map(|block| (0..field).step_by(16).map(move |within| (block, within)))
        {
            let at = block * field + within;
            let place = match own * slices % 64 {
                0 => {
                    let chunk = (row / 2 * spans + at / quarter + skew) % run;
                    ((row % 2 * (quarter / 16) + at % quarter / 16) * run + chunk) * 16 + at % 16
                }
                _ => (row % 2 * 8 + row / 2) * own + at,
            };
            let (from, to) = (block * block_bytes + before + within, before * blocks * STRIP_ROWS + place);
            moves.push(Move { from, to, bytes: (field - within).min(16) });
        }
        before += field;
    }
    moves
}

/// The sizes of a segment: its strips, then zeros for the rest of the last one's last tile, then the checksums.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    format: Format,
    columns: usize,
    strips: usize,
    pub strip_bytes: usize,
    /// How far a strip's last tile reaches past its end.
    overrun: usize,
}

impl Layout {
    pub fn new(format: Format, strips: usize, columns: usize) -> Self {
        let (tile, slices) = (tile_bytes(format), slices(format));
        let strip_bytes = columns.div_ceil(TILE_COLUMNS / slices) * (tile / slices);
        Self {
            format,
            columns,
            strips,
            strip_bytes,
            overrun: strip_bytes.next_multiple_of(tile) - strip_bytes,
        }
    }

    /// Where the checksums start.
    pub fn sums(&self) -> usize {
        self.strips * self.strip_bytes + self.overrun
    }

    pub fn bytes(&self) -> usize {
        self.sums() + 4 * self.strips
    }

    /// Fills `packed` with the rows that `source` gives. Returns the segment's `unit`.
    pub fn pack<'a>(&self, source: impl Fn(usize) -> Source<'a> + Sync, packed: &mut [u8]) -> Result<f32> {
        let &Self { format, columns, strips, strip_bytes, overrun } = self;
        let recoder = Book::of(format).map(|book| {
            let rows = (0..strips * STRIP_ROWS).into_par_iter().filter_map(&source);
            let scales = rows.map(|(tensor, row)| codebooks::largest_scale(format, tensor.row(row)));
            Recoder::new(book, scales.reduce(|| 0.0, f32::max))
        });
        let slice_bytes = tile_bytes(format) / slices(format);
        let row_moves = |row| (0..slices(format)).map(|slice| moves(format, row, slice)).collect::<Vec<_>>();
        let moves: Vec<_> = (0..STRIP_ROWS).map(row_moves).collect();
        let (tiles, sums) = packed.split_at_mut(self.sums());
        tiles[strips * strip_bytes..].fill(0);

        let scratch = || (vec![0; strip_bytes / STRIP_ROWS], vec![0.0; columns], vec![f16::ZERO; columns]);
        let each = tiles.par_chunks_mut(strip_bytes).zip(sums.par_chunks_mut(4)).enumerate();
        each.try_for_each_init(scratch, |(held, wide, narrow), (index, (strip, sum))| {
            for (row, moves) in (index * STRIP_ROWS..).zip(&moves) {
                match (source(row), &recoder) {
                    (None, _) => held.fill(0),
                    (Some((tensor, row)), Some(recoder)) => {
                        let blocks = tensor.row(row).chunks(format.block_bytes());
                        let places = held.chunks_mut(slice_bytes / STRIP_ROWS);
                        blocks.zip(places).for_each(|(block, held)| recoder.recode(block, held));
                    }
                    (Some((tensor, row)), None) => {
                        let stored = narrowed(tensor, row, wide, narrow)?;
                        held[..stored.len()].copy_from_slice(stored);
                    }
                }
                let parts = held.chunks(slice_bytes / STRIP_ROWS).zip(strip.chunks_mut(slice_bytes));
                for ((values, slice), moves) in parts.zip(moves.iter().cycle()) {
                    for &Move { from, to, bytes } in moves {
                        // The usual length is spelt out, so that it is not a call.
                        match bytes {
                            16 => slice[to..to + 16].copy_from_slice(&values[from..from + 16]),
                            _ => slice[to..to + bytes].copy_from_slice(&values[from..from + bytes]),
                        }
                    }
                }
            }
            sum.copy_from_slice(&checksum(strip).to_le_bytes());
            Ok::<_, Error>(())
        })?;
        sums.as_chunks_mut().0.par_iter_mut().enumerate().with_min_len(256).for_each(|(index, sum)| {
            let rest = checksum(&tiles[(index + 1) * strip_bytes..][..overrun]);
            *sum = u32::from_le_bytes(*sum).wrapping_add(rest).to_le_bytes();
        });
        Ok(recoder.map_or(1.0, |recoder| recoder.unit()))
    }
}

/// A row's bytes in the tensor's [`device_format`].
fn narrowed<'a>(tensor: &'a Tensor, row: usize, wide: &mut [f32], narrow: &'a mut [f16]) -> Result<&'a [u8]> {
    if tensor.format() == device_format(tensor.format()) {
        return Ok(tensor.row(row));
    }
    tensor.format().decode(tensor.row(row), wide);
    if wide.iter().fold(false, |large, value| large | (value.abs() > f16::MAX.to_f32())) {
        return Err(Error::Unsupported("a weight beyond the range of f16".into()));
    }
    narrow.convert_from_f32_slice(wide);
    Ok(bytemuck::cast_slice(narrow))
}
