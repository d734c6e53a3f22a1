//! Prints how much of the card's memory bandwidth each weight format reaches in decode.

use std::time::Instant;

use fastrand::Rng;
use tandem_model::{Format, Rope, Tensor};
use tandem_step::{KvType, Limits, Phase, Sequence, Step};

use crate::conformance::skip;
use crate::cuda::Cuda;
use crate::{Attend, Backend, Heads, Norm, Op, PageTables, Parts, Program, random};

/// A layer of Llama-3.3-70B. Its weights are far larger than any cache, so all layers can share them.
const HIDDEN: usize = 8192;
const WIDTH: usize = 28_672;
const HEADS: Heads = Heads { queries: 64, kv: 8, size: 128 };
const LAYERS: usize = 20;
const LIMITS: Limits = Limits { rows: 16, pages: 1, slots: 1, snapshots: 0 };

/// Returns the bytes that a step reads, as they are stored.
fn prepare(cuda: &mut Cuda, format: Format) -> usize {
    let (mut rng, mut bytes) = (Rng::with_seed(1), 0);
    let mut tensor = |rows: usize, columns| {
        let repeated = random::tensor(&mut rng, format, 64, columns).bytes().repeat(rows / 64);
        bytes += LAYERS * repeated.len();
        Tensor::new(format, rows, columns, repeated).unwrap()
    };
    let qkv_width = (HEADS.queries + 2 * HEADS.kv) * HEADS.size;
    let gate = cuda.load_matrix("gate", Parts::Gated(&[(); 2].map(|()| tensor(WIDTH, HIDDEN)))).unwrap();
    let [project, merge, down] = [(qkv_width, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, WIDTH)]
        .map(|(rows, columns)| cuda.load_matrix("matrix", Parts::Stacked(&[tensor(rows, columns)])).unwrap());
    let norm = Norm { weight: cuda.load_vector("norm", &[1.0; HIDDEN]).unwrap(), epsilon: 1e-5 };

    let mut program = Program::new(Rope::new(10_000.0, HEADS.size));
    let (residual, qkv) = (program.buffer(HIDDEN), program.buffer(qkv_width));
    let (output, gated) = (program.operand(HIDDEN), program.operand(WIDTH));
    let (name, kv) = ("cache".into(), KvType::F16);
    let layer = [
        Op::Project { input: residual, norm, matrix: project, bias: None, output: qkv },
        Op::Attend(Attend { name, qkv, heads: HEADS, kv, norms: None, scale: 0.1, gated: false, output }),
        Op::Accumulate { input: output, matrix: merge, residual },
        Op::Gate { input: residual, norm, matrix: gate, output: gated },
        Op::Accumulate { input: gated, matrix: down, residual },
    ];
    program.ops = layer.iter().cycle().take(LAYERS * layer.len()).cloned().collect();
    program.input = Some(residual);
    cuda.prepare(program, LIMITS).unwrap();
    bytes
}

/// The median of several steps, each queued behind the last.
fn step_seconds(cuda: &mut Cuda, rows: usize) -> f64 {
    let (mut tables, input) =
        (PageTables::new(LIMITS, 1), random::values(&mut Rng::with_seed(2), rows * HIDDEN));
    let sequence = Sequence {
        slot: 0,
        start: 0,
        tokens: vec![0; rows],
        new_pages: vec![0],
        guesses: 0,
        draws: Vec::new(),
    };
    let step = Step::new(Phase::Decode, vec![sequence]);
    let batch = tables.admit(&step).unwrap();
    cuda.submit(&batch, &input, &[]).unwrap();
    let mut seconds = [(); 11].map(|()| {
        let start = Instant::now();
        cuda.submit(&batch, &input, &[]).unwrap();
        assert_eq!(cuda.collect().unwrap().faults, []);
        start.elapsed().as_secs_f64()
    });
    cuda.collect().unwrap();
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

#[test]
#[ignore = "a benchmark"]
fn of_every_format() {
    let _turn = crate::Device::Cuda(0).take_turn();
    for &format in Format::ALL.iter().filter(|&&format| !matches!(format, Format::F32 | Format::BF16)) {
        let mut cuda = match Cuda::new(0) {
            Ok(cuda) => cuda,
            Err(error) => return skip(module_path!(), &error.to_string()),
        };
        let bytes = prepare(&mut cuda, format) as f64;
        let [one, eight, sixteen] = [1, 8, 16].map(|rows| step_seconds(&mut cuda, rows));
        let (rate, eight, sixteen) = (bytes / one / 1e12, eight / one, sixteen / one);
        println!(
            "{format:9?} {rate:.2} TB/s; 8 rows take {eight:.2} times as long, and 16 rows {sixteen:.2}"
        );
    }
}
