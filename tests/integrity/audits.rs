//! The audits of one backend, counted step by step.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;

use fastrand::Rng;
use tandem_kernels::{Audited, Backend, Device, History, Op, PageTables, Parts};
use tandem_model::{Model, Piece, Shard};
use tandem_step::{Fault, KvType, Limits, PAGE_TOKENS, Phase, Sampling, Sequence, Step, Verify};
use tandem_worker::build_program;

use crate::models::{self, VOCAB};
use crate::saboteur::Plot;

const LIMITS: Limits = Limits { rows: 64, pages: 32, slots: 1, snapshots: 0 };

struct Stage {
    backend: Audited,
    ops: usize,
    tables: PageTables,
    position: usize,
    rng: Rng,
}

impl Stage {
    fn load(device: Device, model: &Model, plot: &Plot) -> tandem_worker::Result<Self> {
        let mut backend =
            Audited::new(plot.wrap(device.open()?), Verify::Standard, History::default(), |_| ());
        let shard = Shard::whole(model.spec(), 0..model.spec().layers.len());
        let program =
            build_program(&mut backend, &shard, KvType::F16, &mut |piece: &Piece| Ok(model.piece(piece)?))?;
        let ops = program.ops.len();
        backend.prepare(program, LIMITS)?;
        Ok(Self { backend, ops, tables: PageTables::new(LIMITS, VOCAB), position: 0, rng: Rng::with_seed(2) })
    }

    /// Returns the verdict.
    fn step(&mut self, phase: Phase, rows: usize) -> Vec<Fault> {
        // New depths are audited at once, which would make it easy.
        let start = if self.position + rows > 200 { 0 } else { self.position };
        self.position = start + rows;
        let draws = if phase == Phase::Decode { rows } else { 1 };
        let sequence = Sequence {
            start: start as u32,
            tokens: (0..rows).map(|_| self.rng.u32(..VOCAB as u32)).collect(),
            new_pages: (start.div_ceil(PAGE_TOKENS) as u32..self.position.div_ceil(PAGE_TOKENS) as u32)
                .collect(),
            draws: vec![Sampling { temperature: 1.0, top_p: 0.9, ..Sampling::GREEDY }.into(); draws],
            ..Sequence::default()
        };
        self.backend
            .submit(&self.tables.admit(&Step::new(phase, vec![sequence])).unwrap(), &[], &[])
            .unwrap();
        self.backend.collect().unwrap().faults
    }

    /// Those that such a step runs.
    fn kernels(&self, phase: Phase, rows: usize) -> Vec<String> {
        let count = |op| if op + 1 == self.ops && phase == Phase::Prefill { 1 } else { rows };
        (0..self.ops).map(|op| self.backend.kernel(op, phase, count(op))).collect()
    }

    /// The steps that it takes until one has faults, and those.
    fn until_caught(&mut self, phase: Phase, rows: usize) -> Option<(usize, Vec<Fault>)> {
        (1..=64).map(|steps| (steps, self.step(phase, rows))).find(|step| !step.1.is_empty())
    }
}

pub fn every_kernel_that_is_wrong_by_5_percent_is_caught_in_64_steps(device: Device) {
    let (mut tried, mut slowest) = (BTreeSet::new(), 0);
    for model in [models::hybrid(false), models::hybrid(true), models::fp8()] {
        for (phase, rows) in
            [(Phase::Prefill, 32), (Phase::Decode, 1), (Phase::Decode, 5), (Phase::Decode, 11)]
        {
            let plot = Plot::default();
            let mut stage = Stage::load(device, &model, &plot).unwrap();
            loop {
                // The first step after a fault is audited, so the next fault comes once that has passed.
                plot.set(|_| ());
                (0..2).for_each(|_| assert_eq!(stage.step(phase, rows), []));
                let mut names = stage.kernels(phase, rows).into_iter().filter(|name| !name.contains("plain"));
                let Some(name) = names.find(|name| tried.insert((phase == Phase::Decode, name.clone())))
                else {
                    break;
                };
                let mut once = Some(name.clone());
                plot.set(move |scene| {
                    if let Some(name) = once.take() {
                        scene.victim.set_wrong(&scene.victim.users(&name, phase), phase, true);
                    }
                });
                let (steps, faults) =
                    stage.until_caught(phase, rows).unwrap_or_else(|| panic!("{name} passed"));
                let [Fault::Kernel { kernel, suspect_steps, error, .. }] = &faults[..] else {
                    panic!("{faults:?}")
                };
                println!("{phase:?} by {name} was off by {error} after {steps} steps");
                assert_eq!(*kernel, name);
                assert!(*suspect_steps as usize + 1 >= steps, "{faults:?} after {steps} steps");
                slowest = slowest.max(steps);
            }
        }
    }
    crate::note(format!("{device}: {} wrong kernels were each caught within {slowest} steps", tried.len()));
}

pub fn a_replacement_that_never_runs_is_not_listed(device: Device) {
    let plot = Plot { stubborn: true, ..Plot::default() };
    let mut stage = Stage::load(device, &models::fp8(), &plot).unwrap();
    plot.set(|scene| {
        scene.victim.set_wrong(&scene.victim.find(|op| matches!(op, Op::Gate { .. })), Phase::Decode, true)
    });
    (0..3).for_each(|_| {
        std::assert_matches!(stage.until_caught(Phase::Decode, 1).unwrap().1[..], [Fault::Kernel { .. }])
    });
    let kernels = stage.backend.kernels();
    assert!(kernels.iter().any(|kernel| kernel.ends_with("(failed an audit)")), "{kernels:?}");
    assert!(!kernels.iter().any(|kernel| kernel.contains("plain")), "{kernels:?}");
}

pub fn a_wrong_draw_is_caught(device: Device) {
    let plot = Plot::default();
    let mut stage = Stage::load(device, &models::fp8(), &plot).unwrap();
    assert_eq!(stage.step(Phase::Decode, 1), []);
    plot.set(|scene| scene.victim.misdraws = true);
    let (_, faults) = stage.until_caught(Phase::Decode, 1).unwrap();
    std::assert_matches!(&faults[..], [Fault::Kernel { site, .. }] if site == "output.weight");
}

pub fn weights_that_change_as_they_load_are_refused(device: Device) {
    let folder = tempfile::TempDir::new().unwrap();
    let (path, bytes) = (folder.path().join("model.gguf"), models::hybrid_file(false));
    std::fs::write(&path, &bytes).unwrap();
    // The file's last bytes are the head's, which the model maps.
    let head = [Model::open(&path).unwrap().tensor("output.weight").unwrap()];
    let on_load = Arc::new(move || {
        let mut bytes = bytes.clone();
        *bytes.iter_mut().nth_back(100).unwrap() ^= 4;
        std::fs::OpenOptions::new().write(true).open(&path).unwrap().write_all(&bytes).unwrap();
    });
    let plot = Plot { on_load: Some(on_load), ..Plot::default() };
    let mut backend =
        Audited::new(plot.wrap(device.open().unwrap()), Verify::Standard, History::default(), |_| ());
    let error = backend.load_matrix("output.weight", Parts::Stacked(&head)).unwrap_err();
    assert_eq!(error.to_string(), "the weights output.weight changed in memory while they were loaded");
}
