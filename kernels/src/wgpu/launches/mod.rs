//! Turns operations into launches. Only a launch's grid depends on the batch, so they are made once.

mod mixers;
mod products;

use std::sync::Arc;

use tandem_step::{DECODE_ROWS, Phase};

use super::gpu::{Bound, Gpu, Pipeline};
use super::shaders::{Data, Kernel, Tier};
use super::weights::Weights;
use super::workspace::{Operand, Space, Word, Workspace};
use crate::{Batch, Buffer, Op, Program, Vector};

/// Names and values, where a variable stands for both.
macro_rules! arguments {
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        vec![$((stringify!($name), arguments!(@value $name $($value)?))),*]
    };
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
}
use arguments;

type Arguments = Vec<(&'static str, usize)>;

fn bits(value: f32) -> usize {
    value.to_bits() as usize
}

/// What a batch has so many of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Count {
    One,
    Rows,
    Draws,
    Sequences,
    /// The rows of the longest sequence.
    Longest,
}

/// Each [`Count`] of one batch.
pub(super) struct Counts([usize; 5]);

impl Counts {
    pub fn of(batch: &Batch) -> Self {
        let lengths = || batch.sequences().map(|(_, sequence, _)| sequence.tokens.len());
        Self([1, batch.row_count(), batch.draws().count(), lengths().count(), lengths().max().unwrap_or(0)])
    }
}

/// The workgroups along one side: a count times the first number, over the second.
#[derive(Clone, Copy)]
struct Extent(Count, usize, usize);

const ONE: Extent = fixed(1);

const fn fixed(workgroups: usize) -> Extent {
    Extent(Count::One, workgroups, 1)
}

fn each(count: Count) -> Extent {
    Extent(count, 1, 1)
}

#[derive(Clone)]
pub(super) struct Launch {
    pub pipeline: Arc<Pipeline>,
    pub data: Option<wgpu::BindGroup>,
    pub arguments: Vec<u32>,
    grid: [Extent; 3],
}

impl Launch {
    pub fn grid(&self, counts: &Counts) -> [u32; 3] {
        self.grid.map(|Extent(count, times, over)| (counts.0[count as usize] * times).div_ceil(over) as u32)
    }

    /// With other values for some arguments.
    pub fn with(&self, changes: &[(&str, usize)]) -> Self {
        let mut launch = self.clone();
        for &(name, value) in changes {
            let index = self.pipeline.kernel.arguments.iter().position(|&own| own == name);
            launch.arguments[index.expect("it has the argument")] = value as u32;
        }
        launch
    }
}

/// One operation in one phase.
#[derive(Default)]
pub(super) struct Part {
    pub launches: Vec<Launch>,
    /// For each piece of what it keeps: plain attention for a tap, or the copy of a state.
    pub occasional: Vec<Launch>,
    /// Where it leaves the head's or the router's logits, and what its experts' downs read.
    pub logits: usize,
    pub hidden: Operand,
    /// Where its scratch ends.
    pub end: usize,
}

pub(super) struct Builder<'a> {
    pub gpu: &'a Gpu,
    pub weights: &'a Weights,
    pub workspace: &'a Workspace,
    pub program: &'a Program,
}

/// Makes one [`Part`].
struct Launches<'a> {
    gpu: &'a Gpu,
    weights: &'a Weights,
    workspace: &'a Workspace,
    program: &'a Program,
    op: usize,
    phase: Phase,
    plain: bool,
    /// What its rows are.
    count: Count,
    scratch: Space,
    part: Part,
}

impl<'a> Builder<'a> {
    fn start(&self, op: usize, phase: Phase, plain: bool) -> Launches<'a> {
        let &Self { gpu, weights, workspace, program } = self;
        let (scratch, part) = (Space { end: workspace.space.end, guards: Vec::new() }, Part::default());
        Launches { gpu, weights, workspace, program, op, phase, plain, count: Count::Rows, scratch, part }
    }

    /// `actual` is what is computed, which only damage makes differ from the program's operation.
    pub fn part(&self, index: usize, actual: &Op, phase: Phase, plain: bool) -> Part {
        let mut launches = self.start(index, phase, plain);
        match *actual {
            Op::Embed { table, scale, output } => launches.embed(table, scale, output),
            Op::Project { input, norm, matrix, bias, output } => {
                launches.project(input, norm, matrix, bias, output)
            }
            Op::Gate { input, norm, matrix, output } => launches.gate(input, norm, matrix, output),
            Op::Accumulate { input, matrix, residual } => launches.accumulate(input, matrix, residual),
            Op::Sample { input, norm, matrix } => launches.logits(input, norm, matrix),
            Op::Mixture(ref mixture) => launches.mixture(mixture),
            Op::Attend(ref attend) => launches.attend(attend),
            Op::Recur(ref recur) => launches.recur(recur),
            Op::Sum { .. } => (),
        }
        Part { end: launches.scratch.end, ..launches.part }
    }

    /// The checks before the first operation, and after the last.
    pub fn ends(&self) -> [Vec<Launch>; 2] {
        let (launches, program) = (self.start(0, Phase::Decode, false), self.program);
        let input = program.input.map(|buffer| launches.inspect(buffer, Word::InputSum, 0));
        let output = program.output.map(|buffer| launches.inspect(buffer, Word::RowsSum, program.ops.len()));
        let vectors = program.checked.then(|| {
            let arguments =
                arguments![bounds: self.workspace.bounds, entries: self.workspace.address(Word::Vector(0))];
            let grid = [fixed(1 + self.workspace.vectors.len()), ONE, ONE];
            launches.launch(launches.kernel("inspect_vectors", 256, &[]), None, grid, arguments)
        });
        [input.into_iter().collect(), output.into_iter().chain(vectors).collect()]
    }
}

impl Launches<'_> {
    fn tier(&self) -> Tier {
        if self.plain { Tier::PLAIN } else { self.gpu.tier }
    }

    /// The most that it may be given.
    fn rows(&self) -> usize {
        self.workspace.limits.rows.min(if self.phase == Phase::Decode { DECODE_ROWS } else { usize::MAX })
    }

    fn vector(&self, vector: Vector) -> usize {
        self.workspace.vectors[vector.0].start
    }

    /// Its address and its width.
    fn buffer(&self, buffer: Buffer) -> (usize, usize) {
        (self.workspace.buffers[buffer.0], self.program.buffers[buffer.0])
    }

    fn kernel(&self, name: &'static str, threads: usize, files: &[&'static str]) -> Kernel {
        let (constants, switches, arguments) = Default::default();
        let (tier, files) = (self.tier(), files.to_vec());
        Kernel { name, threads, tier, data: Data::None, files, format: None, constants, switches, arguments }
    }

    fn launch(
        &self,
        kernel: Kernel,
        data: Option<&Bound>,
        grid: [Extent; 3],
        arguments: Arguments,
    ) -> Launch {
        let (names, arguments) = arguments.into_iter().map(|(name, value)| (name, value as u32)).unzip();
        let pipeline = self.gpu.pipeline(Kernel { arguments: names, ..kernel });
        Launch { pipeline, data: data.map(|data| data.group.clone()), arguments, grid }
    }

    fn push(&mut self, kernel: Kernel, data: Option<&Bound>, grid: [Extent; 3], arguments: Arguments) {
        self.part.launches.push(self.launch(kernel, data, grid, arguments));
    }

    /// The arguments of `device/operand.wgsl`.
    fn emitting(&self, Operand { values, packed, width, pitch }: Operand) -> Arguments {
        let packed = if self.phase == Phase::Decode && self.gpu.tier.integers { packed } else { 0 };
        arguments![output: values, packed, width, pitch]
    }

    fn inspect(&self, buffer: Buffer, sum: Word, op: usize) -> Launch {
        let ((input, width), workspace) = (self.buffer(buffer), self.workspace);
        let arguments =
            arguments![input, width, sum: workspace.address(sum), alarm: workspace.address(Word::Alarm(op))];
        self.launch(self.kernel("inspect_rows", 64, &[]), None, [each(Count::Rows), ONE, ONE], arguments)
    }
}
