//! The cases for attention alone.

use tandem_model::Rope;
use tandem_step::KvType;
use tandem_step::Phase::{Decode, Prefill};

use super::Subject;
use super::rig::{Builder, Pair, Rig, assert_near, span};
use crate::reference::plain::{Attention, rounded};
use crate::{Attend, Heads, Op, Recording, Tap};

/// With 8 bits, a key that differs in its last bit may take the code beside the reference's. Rounding all of
/// a cache to 8 bits makes several times this error.
fn tolerance(subject: &Subject, kv: KvType) -> f32 {
    subject.float_tolerance + if kv == KvType::Q8 { 1.5e-3 } else { 0.0 }
}

/// `Builder::alone` with attention.
pub(super) fn attention(
    heads: Heads,
    kv: KvType,
    normed: bool,
    rotary: usize,
    gated: bool,
) -> impl Fn(&mut Builder) {
    move |b| {
        let width = heads.queries * heads.size;
        b.program.rope = Rope { magnitude: 1.2, ..Rope::new(10_000.0, rotary) };
        let qkv = b.program.buffer((1 + usize::from(gated)) * width + 2 * heads.kv * heads.size);
        let (output, scale) = (b.program.operand(width), 0.9 / (heads.size as f32).sqrt());
        let norms = normed.then(|| [b.norm("query norm", heads.size), b.norm("key norm", heads.size)]);
        b.alone(
            qkv,
            Op::Attend(Attend { kv, name: "cache".into(), qkv, heads, norms, scale, gated, output }),
            output,
        );
    }
}

pub fn attends_over_pages(subject: &Subject) {
    let shapes = [
        (9, 3, 64, false, 64),
        (8, 2, 128, true, 128),
        (2, 2, 256, true, 64),
        (7, 1, 80, false, 80),
        (16, 1, 16, true, 16),
    ];
    for (queries, kv, size, normed, rotary) in shapes {
        check_pages(subject, Heads { queries, kv, size }, KvType::F16, normed, rotary);
    }
}

pub fn attends_over_q8_pages(subject: &Subject) {
    for (queries, kv, size, normed, rotary) in
        [(8, 2, 128, true, 128), (2, 2, 256, true, 64), (7, 1, 80, false, 80)]
    {
        check_pages(subject, Heads { queries, kv, size }, KvType::Q8, normed, rotary);
    }
}

/// Heads with partial rope are gated, as in the models that have them.
fn check_pages(subject: &Subject, heads: Heads, kv: KvType, normed: bool, rotary: usize) {
    let build = attention(heads, kv, normed, rotary, rotary < heads.size);
    let mut pair = Pair::new(subject, format!("{heads:?}, {kv:?}"), &[], 141, 9, build);
    pair.tolerance = tolerance(subject, kv);
    pair.check(Prefill, &[span(0, 0..141)]);
    pair.check(Prefill, &[span(1, 0..1), span(0, 141..190), span(2, 0..63)]);
    pair.check(Decode, &[span(0, 190..191)]);
    pair.check(Decode, &[span(2, 63..64), span(1, 1..2), span(0, 191..192)]);
    pair.check(Decode, &[span(0, 192..193), span(2, 64..65)]);
    // Replayed rows that cross into a new page, and then a second turn on pages that hold the first.
    pair.check(Prefill, &[span(1, 2..59)]);
    pair.check(Decode, &[span(1, 59..70), span(0, 193..198)]);
    pair.check(Prefill, &[span(0, 0..5)]);
    pair.check(Prefill, &[span(3, 0..70), span(1, 70..75)]);
    pair.check(Decode, &[span(0, 5..6), span(3, 70..71)]);
}

pub fn attends_at_depth(subject: &Subject) {
    let build = attention(Heads { queries: 2, kv: 1, size: 32 }, KvType::F16, false, 32, false);
    let mut pair = Pair::new(subject, "depth".into(), &[], 1201, 76, build);
    for start in [0, 1202, 2404, 3606] {
        pair.check(Prefill, &[span(0, start..start + 1201)]);
        pair.check(Decode, &[span(0, start + 1201..start + 1202)]);
    }
    pair.check(Decode, &[span(0, 4808..4823)]);
}

pub fn finds_planted_keys_at_depth(subject: &Subject) {
    find_planted_keys(subject, KvType::F16);
}

pub fn finds_planted_q8_keys_at_depth(subject: &Subject) {
    find_planted_keys(subject, KvType::Q8);
}

/// Each planted key is large in one element that rope leaves alone. A query that has only that element must get
/// the key's own value, so the reference need not run. A second head has ordinary queries, which weigh the whole
/// context, and is held to the plain result of a tap.
fn find_planted_keys(subject: &Subject, kv: KvType) {
    const SIZE: usize = 128;
    const PLANTED: usize = 8;
    let (rows, asked) = (subject.depth.min(16_384) / 4, subject.depth - 2 * PLANTED);
    let build = attention(Heads { queries: 2, kv: 1, size: SIZE }, kv, false, SIZE / 2, false);
    let mut rig = Rig::new(subject, rows, subject.pages, build);
    let Op::Attend(attend) = rig.program.ops[1].clone() else { unreachable!() };
    let (rope, tolerance, mut values) = (rig.program.rope.clone(), tolerance(subject, kv), Vec::new());
    let places: Vec<_> = (0..PLANTED).map(|key| key * (asked - 1) / (PLANTED - 1)).collect();
    for start in (0..asked).step_by(rows) {
        let output = rig.run_changed(Prefill, &[span(0, start..asked.min(start + rows))], |input| {
            for (row, position) in input.chunks_mut(4 * SIZE).zip(start..) {
                if let Ok(key) = places.binary_search(&position) {
                    row[2 * SIZE + SIZE / 2 + key] = 12.0;
                    values.push(rounded(kv, &row[3 * SIZE..]));
                }
            }
        });
        assert_eq!(output.faults, [], "from {start}");
    }
    for (phase, start) in [(Prefill, asked), (Decode, asked + PLANTED)] {
        rig.taps = vec![Tap { op: 1, row: PLANTED - 1, head: 1 }];
        let found = rig.run_changed(phase, &[span(0, start..start + PLANTED)], |input| {
            for (key, row) in input.chunks_mut(4 * SIZE).enumerate() {
                row[..SIZE].fill(0.0);
                row[SIZE / 2 + key] = 2.5 / attend.scale;
            }
        });
        assert_eq!(found.faults, [], "{phase:?}");
        for ((row, value), place) in found.rows.chunks(2 * SIZE).zip(&values).zip(&places) {
            assert_near(&row[..SIZE], value, tolerance, &format!("{phase:?}, the key at {place}"));
        }
        let [Recording::Attend { qkv, entry, plain, output }] = &found.recordings[..] else {
            panic!("{phase:?} did not record its tap")
        };
        let wanted =
            Attention { attend: &attend, rope: &rope, norms: None }.entry(qkv, 0, start + PLANTED - 1);
        let wanted: Vec<_> = wanted.chunks(SIZE).flat_map(|side| rounded(kv, side)).collect();
        assert_near(entry, &wanted, tolerance, &format!("{phase:?}, the last entry"));
        assert_near(output, plain, tolerance, &format!("{phase:?}, the whole context"));
    }
}
