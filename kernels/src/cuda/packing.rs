//! Rearranges a matrix's stored bytes into the strips and tiles that `device/formats.cuh` describes.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use tandem_model::{Format, Tensor};

use crate::checksum::checksum;
use crate::{Error, Result};

pub(super) const STRIP_ROWS: usize = 16;
pub(super) const TILE_COLUMNS: usize = 256;

/// The format in which the device holds a tensor.
pub(super) fn device_format(format: Format) -> Format {
    if format.block_values() == 1 { Format::F16 } else { format }
}

pub(super) fn tile_bytes(format: Format) -> usize {
    STRIP_ROWS * TILE_COLUMNS / format.block_values() * format.block_bytes()
}

/// The column at a place of a prefill operand, as in `device/operand.cuh`.
pub(super) fn column_at(place: usize) -> usize {
    (place & !255) + place / 2 % 4 * 64 + place / 8 % 32 * 2 + place % 2
}

/// A run of at most 16 bytes on its way from a row's 256 values into a tile.
#[derive(Clone, Copy)]
struct Move {
    from: usize,
    to: usize,
    bytes: usize,
}

/// The moves for one row of a tile. Planes whose rows are a multiple of 64 bytes are ordered so that a warp
/// reads consecutive chunks.
fn moves(format: Format, row: usize) -> Vec<Move> {
    // Floats have no fields to sort, so they count as one block.
    let (fields, blocks) = match format.block_values() {
        1 => (&[2 * TILE_COLUMNS][..], 1),
        values => (format.fields(), TILE_COLUMNS / values),
    };
    let (mut moves, mut before) = (Vec::new(), 0);
    for &field in fields {
        let (row_bytes, quarter) = (field * blocks, field * blocks / 4);
        for (block, within) in
            (0..blocks).flat_map(|block| (0..field).step_by(16).map(move |within| (block, within)))
        {
            let at = block * field + within;
            let place = match row_bytes % 64 {
                0 => {
                    (row % 2 * (quarter / 16) + at % quarter / 16) * 512
                        + (row / 2 * 4 + at / quarter) * 16
                        + at % 16
                }
                _ => row * row_bytes + at,
            };
            let from = block * format.block_bytes() + before + within;
            moves.push(Move {
                from,
                to: before * blocks * STRIP_ROWS + place,
                bytes: (field - within).min(16),
            });
        }
        before += field;
    }
    moves
}

/// Packs `strips` strips of `columns` values into the start of `packed`, as all the tiles and then each strip's checksum.
/// `source` gives the tensor and row for each, or nothing for a row of zeros. Returns the tiles' size.
pub(super) fn pack<'a>(
    format: Format,
    strips: usize,
    columns: usize,
    source: impl Fn(usize) -> Option<(&'a Tensor, usize)> + Sync,
    packed: &mut Vec<u8>,
) -> Result<usize> {
    let tile = tile_bytes(format);
    let (strip_bytes, row_bytes) = (columns.div_ceil(TILE_COLUMNS) * tile, tile / STRIP_ROWS);
    let moves: Vec<_> = (0..STRIP_ROWS).map(|row| moves(format, row)).collect();
    packed.resize(packed.len().max(strips * (strip_bytes + 4)), 0);
    let (tiles, sums) = packed.split_at_mut(strips * strip_bytes);
    let scratch = || (vec![0; strip_bytes / STRIP_ROWS], vec![0.0; columns], vec![f16::ZERO; columns]);
    let strips = tiles.par_chunks_mut(strip_bytes).zip(sums.par_chunks_mut(4)).enumerate();
    strips.try_for_each_init(scratch, |(padded, wide, narrow), (index, (strip, sum))| {
        for (row, moves) in (index * STRIP_ROWS..).zip(&moves) {
            let stored = match source(row) {
                None => &[],
                Some((tensor, row)) if tensor.format() == format => tensor.row(row),
                Some((tensor, row)) => {
                    tensor.format().decode(tensor.row(row), wide);
                    if wide.iter().fold(false, |large, value| large | (value.abs() > f16::MAX.to_f32())) {
                        return Err(Error::Unsupported("a weight beyond the range of f16".into()));
                    }
                    narrow.convert_from_f32_slice(wide);
                    bytemuck::cast_slice(narrow)
                }
            };
            padded[..stored.len()].copy_from_slice(stored);
            padded[stored.len()..].fill(0);
            for (values, tile) in padded.chunks(row_bytes).zip(strip.chunks_mut(tile)) {
                for &Move { from, to, bytes } in moves {
                    // The usual length is spelt out, so that it is not a call.
                    match bytes {
                        16 => tile[to..to + 16].copy_from_slice(&values[from..from + 16]),
                        _ => tile[to..to + bytes].copy_from_slice(&values[from..from + bytes]),
                    }
                }
            }
        }
        sum.copy_from_slice(&checksum(strip).to_le_bytes());
        Ok(())
    })?;
    Ok(tiles.len())
}
