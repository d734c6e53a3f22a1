//! From a step's recordings to the kernels that they condemn.

use fastrand::Rng;
use rayon::prelude::*;
use tandem_step::{Fault, LAST_SAMPLED, Phase, Sequence, Verify};

use super::Audited;
use super::judge::{Case, Finding, Judge};
use super::schedule::Uses;
use crate::{Output, Recording, Tap};

/// More taps than a sampled audit has, which are worth handing to other threads even beside a CPU's own.
const MANY_TAPS: usize = 64;

/// A batch that the device has.
pub struct Running {
    pub phase: Phase,
    pub uses: Uses,
    pub taps: Vec<Tap>,
    /// Only if it has taps.
    pub sequences: Vec<Sequence>,
    /// Each draw's row and slot.
    pub draws: Vec<(usize, usize)>,
}

impl Audited {
    fn case<'a>(&self, running: &'a Running, output: &'a Output, tap: Tap) -> Case<'a> {
        let (mut sequences, mut offset) = (running.sequences.iter(), tap.row);
        let sequence = loop {
            let sequence = sequences.next().expect("the row is in the batch");
            match offset.checked_sub(sequence.tokens.len()) {
                Some(later) => offset = later,
                None => break sequence,
            }
        };
        let token = match sequence.tokens[offset] {
            LAST_SAMPLED => self.last_sampled[sequence.slot as usize],
            token => Some(token),
        };
        // A draw from logits that are not finite is missing from the list.
        let draw =
            running.draws.iter().position(|draw| draw.0 == tap.row).filter(|_| output.faults.is_empty());
        Case {
            tap,
            phase: running.phase,
            bytes: self.device.rounds_to_bytes(),
            sequence,
            offset,
            token,
            sampled: draw.and_then(|draw| output.sampled.get(draw)),
            few: (self.verify == Verify::Standard).then(|| Rng::with_seed(self.steps).usize(..)),
        }
    }

    /// Returns the faults that it finds.
    pub(super) fn audit(
        &mut self,
        running: &Running,
        output: &Output,
        recordings: &[Recording],
    ) -> Vec<Fault> {
        let (program, kept) = (self.program.as_ref().expect("it is prepared"), &self.kept);
        let judge = |&tap: &Tap| Judge { program, kept, case: self.case(running, output, tap) };
        let judges: Vec<_> = running.taps.iter().map(judge).collect();
        // A device with a queue leaves the host idle, and stalls if this takes longer than a step.
        let task = if self.device.queue_depth() > 1 || judges.len() > MANY_TAPS { 1 } else { usize::MAX };
        let cases = judges.par_iter().zip(recordings).with_min_len(task);
        let findings = cases.map(|(judge, recording)| Ok((&judge.case, judge.judge(recording)?)));
        let findings: Vec<(&Case, Finding)> = match findings.collect() {
            Ok(findings) => findings,
            Err(fault) => return vec![fault],
        };

        let mut faults = Vec::new();
        for (index, ops) in running.uses.iter() {
            let own: Vec<_> =
                findings.iter().filter(|(case, _)| ops.binary_search(&case.tap.op).is_ok()).collect();
            if own.is_empty() || self.failed.iter().any(|failed| failed.0 == *index) {
                continue;
            }
            let variant = &mut self.schedule.variants[*index];
            let all = Finding::of_any(own.iter().map(|own| own.1).collect());
            self.history.note(&variant.label(), all);
            variant.saw_too_little = !all.is_sharp();
            if let Some((case, finding)) = own.into_iter().find(|own| own.1.failed()) {
                let fault = Fault::Kernel {
                    kernel: variant.name.clone(),
                    site: program.ops[case.tap.op].site(|matrix| &kept.matrix(matrix).name).into(),
                    position: case.position() as u32,
                    error: finding.error,
                    suspect_steps: self.steps - variant.suspect_since.unwrap_or(self.steps),
                };
                self.failed.push((*index, faults.push_mut(fault).clone()));
            } else if all.is_sharp() {
                variant.suspect_since = None;
            }
        }
        faults
    }
}
