//! Builds a program on a backend and feeds it steps.

use std::ops::Range;

use fastrand::Rng;
use tandem_model::{Format, Rope, Tensor};
use tandem_step::{Draw, Limits, PAGE_TOKENS, Phase, Sampling, Sequence, StateCopy, Step};

use super::{Subject, random, reference};
use crate::{Backend, Buffer, Matrix, Norm, Op, Operand, Output, PageTables, Parts, Program, Tap, Vector};

pub const VOCAB: usize = 1003;
const SLOTS: usize = 16;
pub const SNAPSHOTS: [u32; 2] = [SLOTS as u32, SLOTS as u32 + 1];

pub struct Builder {
    pub backend: Box<dyn Backend>,
    pub program: Program,
    pub rng: Rng,
    /// The phases in which plain code is to run every operation.
    pub plain: Vec<Phase>,
    /// Gives tensors as the F32 that they mean, which the reference reads many times faster.
    decoded: bool,
}

impl Builder {
    pub fn tensor(&mut self, format: Format, rows: usize, columns: usize) -> Tensor {
        let tensor = random::tensor(&mut self.rng, format, rows, columns);
        if !self.decoded {
            return tensor;
        }
        Tensor::new(Format::F32, rows, columns, bytemuck::cast_slice(&tensor.decode()).to_vec()).unwrap()
    }

    pub fn stacked(&mut self, name: &str, parts: &[(Format, usize)], columns: usize) -> Matrix {
        let tensors: Vec<_> =
            parts.iter().map(|&(format, rows)| self.tensor(format, rows, columns)).collect();
        self.backend.load_matrix(name, Parts::Stacked(&tensors)).unwrap()
    }

    pub fn gated(&mut self, name: &str, formats: [Format; 2], rows: usize, columns: usize) -> Matrix {
        let tensors = formats.map(|format| self.tensor(format, rows, columns));
        self.backend.load_matrix(name, Parts::Gated(&tensors)).unwrap()
    }

    /// Makes a mixer the whole program: its result is added to a buffer of zeros through an identity matrix.
    pub fn alone(&mut self, input: Buffer, mixer: Op, output: Operand) {
        let width = self.program.operands[output.0];
        let zeros = Tensor::new(Format::F16, VOCAB, width, vec![0; 2 * VOCAB * width]).unwrap();
        let [table, matrix] = [zeros, random::selector(width, width, 0)]
            .map(|tensor| self.backend.load_matrix("plain", Parts::Stacked(&[tensor])).unwrap());
        let residual = self.program.buffer(width);
        self.program.ops = vec![
            Op::Embed { table, scale: 1.0, output: residual },
            mixer,
            Op::Accumulate { input: output, matrix, residual },
        ];
        (self.program.input, self.program.output) = (Some(input), Some(residual));
    }

    pub fn vector(&mut self, name: &str, width: usize, mean: f32) -> Vector {
        let values: Vec<f32> =
            random::values(&mut self.rng, width).iter().map(|value| mean * (1.0 + 0.2 * value)).collect();
        self.backend.load_vector(name, &values).unwrap()
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Norm {
        Norm { weight: self.vector(name, width, 1.0), epsilon: 1e-5 }
    }

    /// One of its weights is NaN.
    pub fn poisoned_norm(&mut self, width: usize) -> Norm {
        let mut weights = vec![1.0; width];
        weights[width / 3] = f32::NAN;
        Norm { weight: self.backend.load_vector("poison", &weights).unwrap(), epsilon: 1e-5 }
    }
}

/// Consecutive positions of one slot's sequence.
#[derive(Clone)]
pub struct Span {
    pub slot: u32,
    pub positions: Range<usize>,
    pub draws: Vec<Draw>,
    pub guesses: u32,
    /// Each row's token and activations are a function of this and its position.
    pub text: u32,
    /// So many rows at the end are from another text.
    pub wrong: usize,
    /// In place of the text's tokens.
    pub token: Option<u32>,
}

pub fn span(slot: u32, positions: Range<usize>) -> Span {
    Span { slot, positions, draws: Vec::new(), guesses: 0, text: slot, wrong: 0, token: None }
}

pub fn drawing(sampling: Sampling, span: Span) -> Span {
    Span { draws: vec![sampling.into()], ..span }
}

pub struct Rig {
    pub backend: Box<dyn Backend>,
    pub program: Program,
    tables: PageTables,
    free: Vec<u32>,
    pub pages: Vec<Vec<u32>>,
    /// For each slot, how many of its pages earlier steps have named.
    named: [usize; SLOTS],
    /// For the next step only.
    pub copies: Vec<StateCopy>,
    /// Likewise.
    pub taps: Vec<Tap>,
}

impl Rig {
    /// Equal calls of `build` make equal weights.
    pub fn new(subject: &Subject, rows: usize, pages: usize, build: impl Fn(&mut Builder)) -> Self {
        Self::on((subject.open)(), rows, pages, build)
    }

    pub fn on(backend: Box<dyn Backend>, rows: usize, pages: usize, build: impl Fn(&mut Builder)) -> Self {
        let program = Program::new(Rope::new(10_000.0, 16));
        let mut builder =
            Builder { backend, program, rng: Rng::with_seed(1), plain: Vec::new(), decoded: false };
        build(&mut builder);
        let Builder { mut backend, program, mut rng, plain, .. } = builder;
        let limits = Limits { rows, pages, slots: SLOTS, snapshots: SNAPSHOTS.len() };
        backend.prepare(program.clone(), limits).unwrap();
        for phase in plain {
            backend.use_plain(&Vec::from_iter(0..program.ops.len()), phase).unwrap();
        }
        let mut free: Vec<u32> = (0..pages as u32).collect();
        rng.shuffle(&mut free);
        Self {
            backend,
            program,
            tables: PageTables::new(limits, VOCAB),
            free,
            pages: vec![Vec::new(); SLOTS],
            named: [0; SLOTS],
            copies: Vec::new(),
            taps: Vec::new(),
        }
    }

    /// Gives an unused slot the first pages of another. Neither may go back into them afterwards.
    pub fn share(&mut self, from: usize, to: usize, pages: usize) {
        self.pages[to] = self.pages[from][..pages].to_vec();
    }

    /// A span that starts earlier than the slot had reached gives the later pages back, with what they hold.
    pub fn run(&mut self, phase: Phase, spans: &[Span]) -> Output {
        self.run_changed(phase, spans, |_| ())
    }

    pub fn run_changed(&mut self, phase: Phase, spans: &[Span], change: impl FnOnce(&mut [f32])) -> Output {
        let input_width = self.program.input.map_or(0, |buffer| self.program.buffers[buffer.0]);
        let (mut input, mut sequences) = (Vec::new(), Vec::new());
        for Span { slot, positions, draws, guesses, text, wrong, token } in spans.iter().cloned() {
            let (pages, kept) = (&mut self.pages[slot as usize], positions.start.div_ceil(PAGE_TOKENS));
            self.free.extend(pages.drain(kept..));
            pages.extend((kept..positions.end.div_ceil(PAGE_TOKENS)).map(|_| self.free.pop().unwrap()));
            let (start, mut tokens) = (positions.start as u32, Vec::new());
            for position in positions.clone() {
                let text = if position + wrong < positions.end { text } else { !text };
                let mut rng = Rng::with_seed(u64::from(text) << 32 | position as u64);
                tokens.push(token.unwrap_or(rng.u32(..VOCAB as u32)));
                input.extend(random::values(&mut rng, input_width));
            }
            let named = std::mem::replace(&mut self.named[slot as usize], pages.len());
            let new_pages = pages[kept.min(named)..].to_vec();
            sequences.push(Sequence { slot, start, tokens, new_pages, guesses, draws });
        }
        change(&mut input);
        let step = Step { copies: std::mem::take(&mut self.copies), ..Step::new(phase, sequences) };
        self.backend
            .submit(&self.tables.admit(&step).unwrap(), &input, &std::mem::take(&mut self.taps))
            .unwrap();
        let output = self.backend.collect().unwrap();
        assert!(self.backend.guards_intact(), "a kernel wrote outside its buffer");
        output
    }
}

/// The error is relative to the length of `wanted`.
pub fn assert_near(found: &[f32], wanted: &[f32], tolerance: f32, label: &str) {
    assert_eq!(found.len(), wanted.len(), "{label}");
    let error: f32 = found.iter().zip(wanted).map(|(a, b)| (a - b) * (a - b)).sum();
    let error = (error / wanted.iter().map(|value| value * value).sum::<f32>()).sqrt();
    assert!(
        error <= tolerance || found == wanted,
        "{label} is off by {error}: {:?}, not {:?}",
        &found[..4],
        &wanted[..4]
    );
}

/// Requires a clean verdict, and each row of `width` values within `tolerance`.
pub fn assert_close(found: &Output, wanted: &Output, width: usize, tolerance: f32, label: &str) {
    assert_eq!(found.faults, [], "{label}");
    assert_eq!((found.rows.len(), found.sampled.len()), (wanted.rows.len(), wanted.sampled.len()), "{label}");
    for (row, (found, wanted)) in found.rows.chunks(width).zip(wanted.rows.chunks(width)).enumerate() {
        assert_near(found, wanted, tolerance, &format!("{label}: row {row}"));
    }
}

type Change = Box<dyn Fn(&mut [f32])>;

/// A subject beside the reference, with the same program.
pub struct Pair {
    rigs: [Rig; 2],
    label: String,
    pub tolerance: f32,
    /// Applied to the inputs of each batch.
    pub change: Change,
}

impl Pair {
    pub fn new(
        subject: &Subject,
        label: String,
        formats: &[Format],
        rows: usize,
        pages: usize,
        build: impl Fn(&mut Builder),
    ) -> Self {
        let quantized = formats.iter().any(|format| format.block_values() > 1);
        let tolerance = if quantized { subject.quantized_tolerance } else { subject.float_tolerance };
        let expected = Rig::new(&reference(), rows, pages, |b| {
            b.decoded = true;
            build(b);
        });
        Self {
            rigs: [Rig::new(subject, rows, pages, &build), expected],
            label,
            tolerance,
            change: Box::new(|_| ()),
        }
    }

    /// Requires the two to agree. Returns the subject's output first.
    pub fn check(&mut self, phase: Phase, spans: &[Span]) -> [Output; 2] {
        let [found, wanted] = self.rigs.each_mut().map(|rig| rig.run_changed(phase, spans, &self.change));
        let rows: usize = spans.iter().map(|span| span.positions.len()).sum();
        let label = format!("{}, {phase:?} of {rows} rows from {}", self.label, spans[0].positions.start);
        assert_close(&found, &wanted, (wanted.rows.len() / rows).max(1), self.tolerance, &label);
        [found, wanted]
    }

    /// Batches of many sizes, none above `rows`.
    pub fn check_sizes(&mut self, rows: usize) {
        let mut fewer = Vec::new();
        for count in [1, 2, 7, 9, 16] {
            let [Output { rows, .. }, _] = self.check(Phase::Decode, &[span(0, 0..count)]);
            assert!(rows.starts_with(&fewer), "{}: a batch of {count} changes the first rows", self.label);
            fewer = rows;
        }
        for count in [1, 19, 67, rows] {
            self.check(Phase::Prefill, &[span(0, 0..count)]);
        }
    }
}
