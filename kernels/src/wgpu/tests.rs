//! The conformance suite on the first adapter, and what is particular to this backend.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use tandem_model::{Format, Rope};
use tandem_step::{LAST_SAMPLED, Limits, Phase, Sampling, Sequence, Step};

use super::gpu::{Gpu, best_tier};
use super::shaders::Tier;
use super::{Wgpu, adapters};
use crate::conformance::{Subject, is_thorough, skip, suite};
use crate::{Backend, Error, Norm, Op, PageTables, Parts, Program, random};

/// Cases share a device, and so its pipelines.
type Shared = LazyLock<Result<Arc<Gpu>, String>>;

fn open(change: fn(Tier) -> Tier) -> Result<Gpu, String> {
    let adapter = adapters::get(0).map_err(|error| error.to_string())?;
    let tier = change(best_tier(&adapter));
    Gpu::open(adapter, tier).map_err(|error| error.to_string())
}

static BEST: Shared = LazyLock::new(|| open(|tier| tier).map(Arc::new));
/// No optional feature, and bindings so small that every matrix, cache and state is cut. Loops are unrolled even on
/// a software adapter.
static LEAST: Shared = LazyLock::new(|| {
    let mut gpu = open(|_| Tier { unrolled: true, ..Tier::PLAIN })?;
    gpu.piece_words = 20_000;
    Ok(Arc::new(gpu))
});

fn subject(gpu: &Shared) -> Result<Subject, String> {
    let gpu = (**gpu).clone()?;
    // Cooperative matrices take f16. Elsewhere a key may round to the f16 beside the one that the reference takes.
    let tolerance = if gpu.tier.matrix_side > 0 { 2e-3 } else { 5e-4 };
    let (depth, pages) = if gpu.adapter.is_software() { (1024, 50) } else { (65_536, 4000) };
    let open = Box::new(move || Box::new(Wgpu::on(gpu.clone())) as _);
    Ok(Subject { open, float_tolerance: tolerance, quantized_tolerance: tolerance, depth, pages })
}

fn unless_slow(gpu: &Shared) -> Result<Subject, String> {
    if (**gpu).clone()?.adapter.is_software() && !is_thorough() {
        return Err("it takes minutes on a software adapter; set THOROUGH=1".into());
    }
    subject(gpu)
}

suite!(best, unless_slow(&BEST));

/// Every operation, and the checksums.
mod quick {
    use super::*;
    suite!(@cases subject(&BEST); records_like_the_reference runs_a_model_on_its_own_tokens
        finds_planted_keys_at_depth flipped_bits_are_faults);
}

mod least {
    use super::*;
    suite!(@cases unless_slow(&LEAST); records_like_the_reference rows_do_not_depend_on_the_batch copies_states
        flipped_bits_are_faults flipped_bits_in_hybrids_are_faults);
}

fn own_device(test: &str) -> Option<Wgpu> {
    Wgpu::new(0).inspect_err(|error| skip(&format!("{}::{test}", module_path!()), &error.to_string())).ok()
}

#[test]
fn weights_keep_their_size() {
    let Some(mut backend) = own_device("weights_keep_their_size") else { return };
    for &format in Format::ALL {
        let (tensor, before) = (random::tensor(&mut Rng::with_seed(0), format, 32, 512), backend.allocated());
        let stored = tensor.bytes().len() as f64;
        backend.load_matrix("matrix", Parts::Stacked(&[tensor])).unwrap();
        let growth = (backend.allocated() - before) as f64 / stored;
        assert!((1.0..=1.1).contains(&growth), "{format} grows by {growth}");
    }
}

/// The second slot draws twice in a step, and only every third round needs the host.
#[test]
fn queued_steps_go_on_from_the_tokens_drawn() {
    let [Some(queued), Some(single)] =
        [(); 2].map(|()| own_device("queued_steps_go_on_from_the_tokens_drawn"))
    else {
        return;
    };
    let (vocab, limits) = (9001, Limits { rows: 3, pages: 2, slots: 2, snapshots: 0 });
    let [queued, single] = [(queued, 2), (single, 1)].map(|(mut backend, depth)| {
        let (mut rng, mut program) = (Rng::with_seed(0), Program::new(Rope::new(1.0, 0)));
        let [table, matrix] = [(); 2].map(|()| {
            backend
                .load_matrix("table", Parts::Stacked(&[random::tensor(&mut rng, Format::F16, vocab, 64)]))
                .unwrap()
        });
        let (rows, weight) = (program.buffer(64), backend.load_vector("norm", &[1.0; 64]).unwrap());
        let norm = Norm { weight, epsilon: 1e-5 };
        program.ops =
            vec![Op::Embed { table, scale: 1.0, output: rows }, Op::Sample { input: rows, norm, matrix }];
        backend.prepare(program, limits).unwrap();
        let (mut tables, mut outputs) = (PageTables::new(limits, vocab), Vec::new());
        for round in 0..12 {
            let sampling =
                Sampling { temperature: if round % 3 == 2 { 1.0 } else { 0.0 }, ..Sampling::GREEDY };
            let sequence = |slot: u32, mut tokens: Vec<u32>| {
                tokens.push(if round == 0 { slot } else { LAST_SAMPLED });
                let draws = vec![sampling.into(); tokens.len()];
                Sequence { slot, tokens, new_pages: vec![slot], draws, ..Sequence::default() }
            };
            let step = Step::new(Phase::Decode, vec![sequence(0, vec![]), sequence(1, vec![7])]);
            backend.submit(&tables.admit(&step).unwrap(), &[], &[]).unwrap();
            if round + 1 >= depth {
                outputs.push(backend.collect().unwrap());
            }
        }
        outputs
    });
    assert!(queued.iter().all(|output| output.faults.is_empty() && output.sampled.len() == 3));
    assert_eq!(queued, single[..11]);
    assert_ne!(single[0].sampled, single[1].sampled);
}

#[test]
fn a_lost_device_is_an_error() {
    let Some(mut backend) = own_device("a_lost_device_is_an_error") else { return };
    let (table, mut program) = ([random::selector(16, 64, 0)], Program::new(Rope::new(1.0, 0)));
    let (output, limits) = (program.buffer(64), Limits { rows: 1, pages: 1, slots: 1, snapshots: 0 });
    let matrix = backend.load_matrix("table", Parts::Stacked(&table)).unwrap();
    program.ops.push(Op::Embed { table: matrix, scale: 1.0, output });
    backend.prepare(program, limits).unwrap();
    let sequence = Sequence { tokens: vec![3], new_pages: vec![0], ..Sequence::default() };
    let (step, mut tables) = (Step::new(Phase::Decode, vec![sequence]), PageTables::new(limits, 16));
    backend.submit(&tables.admit(&step).unwrap(), &[], &[]).unwrap();

    backend.gpu.device.destroy();
    let outcomes = [
        backend.collect().map(drop),
        backend.submit(&tables.admit(&step).unwrap(), &[], &[]),
        backend.load_matrix("table", Parts::Stacked(&table)).map(drop),
    ];
    for outcome in outcomes {
        std::assert_matches!(outcome, Err(Error::Device(why)) if why.contains("lost"));
    }
}

#[test]
fn auto_takes_no_software_adapter() {
    let all = adapters::all();
    if !all.iter().any(adapters::Adapter::is_software) {
        return skip("wgpu::tests::auto_takes_no_software_adapter", "there is none");
    }
    assert!(adapters::wanted(&all, &[]).into_iter().all(|ordinal| !all[ordinal].is_software()));
}
