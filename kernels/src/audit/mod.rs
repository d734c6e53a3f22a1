//! Audits: a checksum cannot see a kernel that computes the wrong thing from the right bytes.
//!
//! [`Audited`] wraps a backend. `schedule` picks operations to tap, and `judge` computes them again from their
//! recorded inputs, by the reference's plain code and from the stored weights in `excerpt`. One operation at a
//! time keeps tolerances tight. A kernel that fails gives way to the plain one.

mod draws;
mod excerpt;
mod history;
mod judge;
mod mixers;
mod products;
mod schedule;
mod self_test;
mod verdict;

use std::collections::VecDeque;
use std::time::Instant;

use tandem_step::{DECODE_ROWS, Fault, Limits, Phase, Verify};

use self::excerpt::{Kept, KeptMatrix, stored_sum};
pub use self::history::{History, Standing};
use self::schedule::{Schedule, Uses, all_taps, label};
use self::verdict::Running;
use crate::{
    Backend, Batch, Error, Matrix, Op, Output, PageTables, Parts, Peers, Program, Result, Tap, Vector,
};

/// The share of its time that prefill spends on audits beyond those that are due. On a slow device, that is
/// enough for every step.
const PREFILL_ALLOWANCE: f64 = 0.005;
/// Seconds: about what recording costs a GPU, which the host cannot time.
const TAP_COST: f64 = 0.001;

pub struct Audited {
    device: Box<dyn Backend>,
    verify: Verify,
    history: History,
    report: Box<dyn FnMut(Vec<String>) + Send>,
    kept: Kept,
    /// Absent until it is prepared, and if nothing is audited.
    program: Option<Program>,
    schedule: Schedule,
    running: VecDeque<Running>,
    /// The steps collected.
    steps: u64,
    last_sampled: Vec<Option<u32>>,
    /// The variants that have failed, and are replaced as soon as nothing is running.
    failed: Vec<(usize, Fault)>,
    /// What the self-test found, for the first verdict.
    unreported: Vec<Fault>,
    /// Seconds.
    prefill_credit: f64,
    busy_since: Instant,
}

impl Audited {
    /// `history` is the device's. `report` is told [`Backend::kernels`] whenever they change.
    pub fn new(
        device: Box<dyn Backend>,
        verify: Verify,
        history: History,
        report: impl FnMut(Vec<String>) + Send + 'static,
    ) -> Self {
        Self {
            device,
            verify,
            history,
            report: Box::new(report),
            kept: Kept::default(),
            program: None,
            schedule: Schedule::new(),
            running: VecDeque::new(),
            steps: 0,
            last_sampled: Vec::new(),
            failed: Vec::new(),
            unreported: Vec::new(),
            prefill_credit: 0.0,
            busy_since: Instant::now(),
        }
    }

    /// Puts plain code in place of every kernel that has ever failed on this device.
    fn replace_condemned(&mut self, ops: usize) -> Result<()> {
        let standings = self.history.standings();
        if !standings.values().any(Standing::condemned) {
            return Ok(());
        }
        for phase in [Phase::Prefill, Phase::Decode] {
            let mut fast: Vec<usize> = (0..ops).collect();
            // Replacing one operation's kernel may give its neighbour another, which may be condemned too.
            loop {
                let condemned = |op: &mut usize| {
                    let mut names = (1..=DECODE_ROWS + 1).map(|rows| self.device.kernel(*op, phase, rows));
                    names.any(|name| standings.get(&label(phase, &name)).is_some_and(Standing::condemned))
                };
                match &fast.extract_if(.., condemned).collect::<Vec<_>>()[..] {
                    [] => break,
                    ops => self.device.use_plain(ops, phase)?,
                }
            }
        }
        self.schedule.forget_uses();
        Ok(())
    }

    /// Taps every operation of a few batches. They are the same whatever is found, as ranks must keep in step.
    fn self_test(&mut self, limits: Limits, vocab: usize, width: usize) -> Result<()> {
        let (mut tables, mut faults) = (PageTables::new(limits, vocab), Vec::new());
        for (step, input) in self_test::steps(limits, vocab, width) {
            self.start(&tables.admit(&step)?, &input, |schedule, program, batch, _| {
                (0..program.ops.len()).flat_map(|op| schedule.taps_of(program, batch, op)).collect()
            })?;
            faults.extend(self.collect()?.faults);
            self.schedule.variants.iter_mut().for_each(|variant| variant.suspect_since = None);
        }
        let (kernels, others): (Vec<_>, _) =
            faults.into_iter().partition(|fault| matches!(fault, Fault::Kernel { .. }));
        // A kernel that has been replaced may have left anything behind it.
        if let Some(fault) = others.first().filter(|_| kernels.is_empty()) {
            return Err(Error::SelfTest(fault.clone()));
        }
        (self.unreported, self.prefill_credit) = (kernels, 0.0);
        Ok(())
    }

    fn start(
        &mut self,
        batch: &Batch,
        input: &[f32],
        taps: impl FnOnce(&mut Schedule, &Program, &Batch, &Uses) -> Vec<Tap>,
    ) -> Result<()> {
        let (program, known) = (self.program.as_ref().expect("it is prepared"), self.schedule.variants.len());
        let uses = self.schedule.uses(&*self.device, program, batch);
        let taps = taps(&mut self.schedule, program, batch, &uses);
        let started = Instant::now();
        if self.running.is_empty() {
            self.busy_since = started;
        }
        self.device.submit(batch, input, &taps)?;
        if !taps.is_empty() {
            tracing::debug!(
                "{:?} with {} taps was submitted in {:.2?}",
                batch.phase(),
                taps.len(),
                started.elapsed()
            );
        }
        self.running.push_back(Running {
            phase: batch.phase(),
            uses,
            sequences: batch
                .sequences()
                .filter(|_| !taps.is_empty())
                .map(|(_, sequence, _)| sequence.clone())
                .collect(),
            taps,
            draws: batch.draws().map(|draw| (draw.row, draw.slot)).collect(),
        });
        if self.schedule.variants.len() > known {
            self.report_kernels();
        }
        Ok(())
    }

    fn report_kernels(&mut self) {
        let kernels = self.kernels();
        (self.report)(kernels);
    }
}

impl Backend for Audited {
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix> {
        if self.verify == Verify::Off {
            return self.device.load_matrix(name, parts);
        }
        // The device's own checksums start from what it has packed. This one covers the time until then.
        let sum = stored_sum(parts);
        let kept = KeptMatrix::new(name, parts, self.verify == Verify::Full);
        let matrix = self.device.load_matrix(name, parts)?;
        if stored_sum(parts) != sum {
            return Err(Error::Device(format!(
                "the weights {name} changed in memory while they were loaded"
            )));
        }
        self.kept.add_matrix(matrix, kept);
        Ok(matrix)
    }

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector> {
        let vector = self.device.load_vector(name, values)?;
        self.kept.add_vector(vector, name, values);
        Ok(vector)
    }

    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()> {
        self.device.join(peers)
    }

    fn prepare(&mut self, mut program: Program, limits: Limits) -> Result<()> {
        program.checked = self.verify != Verify::Off;
        self.device.prepare(program.clone(), limits)?;
        if !program.checked {
            self.report_kernels();
            return Ok(());
        }
        let table = program
            .ops
            .iter()
            .find_map(|op| if let Op::Embed { table, .. } = op { Some(*table) } else { None });
        let vocab = table.map_or(1, |table| self.kept.matrix(table).excerpts[0].outputs);
        let width = program.input.map_or(0, |buffer| program.buffers[buffer.0]);
        self.replace_condemned(program.ops.len())?;
        (self.program, self.last_sampled) = (Some(program), vec![None; limits.slots]);
        self.self_test(limits, vocab, width)
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()> {
        if self.program.is_none() {
            return self.device.submit(batch, input, taps);
        }
        if !taps.is_empty() {
            return Err(Error::Unsupported("a tap beside the audits'".into()));
        }
        let (verify, affordable) =
            (self.verify, batch.phase() == Phase::Prefill && self.prefill_credit > 0.0);
        self.start(batch, input, |schedule, program, batch, uses| match verify {
            Verify::Full => all_taps(program, batch),
            _ => schedule.sampled_taps(program, batch, uses, affordable),
        })
    }

    fn collect(&mut self) -> Result<Output> {
        let mut output = self.device.collect()?;
        let Some(running) = self.running.pop_front() else { return Ok(output) };
        let (collected, recordings) = (Instant::now(), std::mem::take(&mut output.recordings));
        if recordings.len() != running.taps.len() {
            return Err(Error::Device("it did not record what an audit asked for".into()));
        }
        let mut faults = std::mem::take(&mut self.unreported);
        for (variant, _) in running.uses.iter() {
            self.schedule.variants[*variant].suspect_since.get_or_insert(self.steps);
            faults.extend(
                self.failed.iter().filter(|failed| failed.0 == *variant).map(|failed| failed.1.clone()),
            );
        }
        // A kernel is not to blame for what it made of damaged bytes.
        if !recordings.is_empty() && output.faults.iter().all(|fault| matches!(fault, Fault::NotFinite(_))) {
            faults.extend(self.audit(&running, &output, &recordings));
            tracing::debug!("{} taps were judged in {:.2?}", recordings.len(), collected.elapsed());
        }
        let clean = output.faults.is_empty();
        for (index, &(_, slot)) in running.draws.iter().enumerate() {
            self.last_sampled[slot] =
                output.sampled.get(index).filter(|_| clean).map(|sampled| sampled.token);
        }
        output.faults.splice(..0, faults);
        if !output.faults.is_empty() {
            self.schedule.doubt_all();
        }
        if running.phase == Phase::Prefill {
            let earned = PREFILL_ALLOWANCE * (collected - self.busy_since).as_secs_f64();
            let spent =
                if recordings.is_empty() { 0.0 } else { TAP_COST + collected.elapsed().as_secs_f64() };
            self.prefill_credit += earned - spent;
        }
        (self.steps, self.busy_since) = (self.steps + 1, collected);
        if self.running.is_empty() && !self.failed.is_empty() {
            self.failed.clear();
            self.replace_condemned(self.program.as_ref().map_or(0, |program| program.ops.len()))?;
            self.report_kernels();
        }
        Ok(output)
    }

    /// The queue runs dry when a kernel is to be replaced.
    fn queue_depth(&self) -> usize {
        if self.failed.is_empty() { self.device.queue_depth() } else { 1 }
    }

    /// Those that have run, as the device named them for the batches that it was given.
    fn kernels(&self) -> Vec<String> {
        if self.program.is_none() {
            return self.device.kernels();
        }
        let standings = self.history.standings();
        let describe = |label: String| match standings.get(&label).is_some_and(Standing::condemned) {
            true => format!("{label} (failed an audit)"),
            false => label,
        };
        let mut kernels: Vec<_> =
            self.schedule.variants.iter().map(|variant| describe(variant.label())).collect();
        kernels.sort();
        kernels
    }

    fn kernel(&self, op: usize, phase: Phase, rows: usize) -> String {
        self.device.kernel(op, phase, rows)
    }

    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()> {
        self.schedule.forget_uses();
        self.device.use_plain(ops, phase)
    }

    fn rounds_to_bytes(&self) -> bool {
        self.device.rounds_to_bytes()
    }

    fn allocated(&self) -> u64 {
        self.device.allocated()
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        self.device.damage(damage);
    }

    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        self.device.guards_intact()
    }
}
