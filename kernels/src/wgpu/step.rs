//! A batch as the device reads it. `device/memory.wgsl` has the same structures.

use tandem_model::Rope;
use tandem_step::{DECODE_ROWS, Limits, PAGE_TOKENS};

use super::tables;
use crate::Batch;

const SEQUENCE_WORDS: usize = 8;
const ROW_WORDS: usize = 4;

/// A step follows the tables, so that kernels know where its parts are.
pub(super) const START: usize = tables::ROOM;
const DRAWN_ROWS: usize = START + 4;
const DRAWN_SLOTS: usize = DRAWN_ROWS + DECODE_ROWS;
const SEQUENCES: usize = DRAWN_SLOTS + DECODE_ROWS;
const ROWS: usize = SEQUENCES + DECODE_ROWS * SEQUENCE_WORDS;

/// For a draw that is not its slot's last.
const NO_SLOT: u32 = u32::MAX;
/// With a slot added, it stands for the token that the device last found likeliest there.
pub(super) const OF_SLOT: u32 = 1 << 31;

pub(super) const CONSTANTS: [(&str, usize); 8] = [
    ("NO_SLOT", NO_SLOT as usize),
    ("OF_SLOT", OF_SLOT as usize),
    ("DRAWN_SLOTS", DRAWN_SLOTS),
    ("PAGE", PAGE_TOKENS),
    ("ROW_COUNT", START),
    ("DRAWN_ROWS", DRAWN_ROWS),
    ("SEQUENCES", SEQUENCES),
    ("ROWS", ROWS),
];

pub(super) fn most_words(limits: Limits, rope: &Rope) -> usize {
    ROWS - START + limits.rows * (ROW_WORDS + 2 * rope.frequencies.len()) + DECODE_ROWS * limits.pages
}

/// Where a row's token is among a step's words.
pub(super) fn token_index(row: usize) -> usize {
    ROWS - START + row * ROW_WORDS
}

/// The host works out rope's sines and cosines, since a device's own are coarse for large angles.
pub(super) fn encode(batch: &Batch, rope: &Rope) -> Vec<u32> {
    let mut words = vec![0; token_index(batch.row_count())];
    words[0] = batch.row_count() as u32;
    for (index, draw) in batch.draws().enumerate() {
        let is_last = batch.draws().skip(index + 1).all(|later| later.slot != draw.slot);
        words[DRAWN_ROWS - START + index] = draw.row as u32;
        words[DRAWN_SLOTS - START + index] = if is_last { draw.slot as u32 } else { NO_SLOT };
    }
    for (index, (first_row, sequence, table)) in batch.sequences().enumerate() {
        let &tandem_step::Sequence { start, slot, guesses, ref tokens, .. } = sequence;
        let pages = (START + words.len()) as u32;
        words.extend(table);
        let fields = [first_row as u32, tokens.len() as u32, start, slot, pages, guesses];
        words[SEQUENCES - START + index * SEQUENCE_WORDS..][..fields.len()].copy_from_slice(&fields);
        for ((row, position), &token) in (first_row..).zip(start..).zip(tokens) {
            let turns = (START + words.len()) as u32;
            words.extend(rope.turns(position as usize).flat_map(|(cos, sin)| [cos.to_bits(), sin.to_bits()]));
            words[token_index(row)..][..ROW_WORDS].copy_from_slice(&[token, position, pages, turns]);
        }
    }
    words
}
