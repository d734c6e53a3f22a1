//! A loaded stage: takes frames, runs them on the backends of its ranks, and passes them on.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tandem_kernels::{Backend, Output, PageTables};
use tandem_step::{Drafts, Fault, Sampled, Sequence, Steering, Step};
use tandem_transport::{Cargo, Frame, Inbox, Outlet};

use crate::ranks::{Cue, Ranks, Verdict, blame};
use crate::{Drafter, Result};

/// Long enough for the coordinator to answer a result with a step, and shorter than a step on a GPU.
const TURNAROUND: Duration = Duration::from_micros(200);

/// One rank's part in it.
pub(crate) struct Stage {
    /// Of the first rank.
    pub seat: u32,
    pub first: bool,
    pub last: bool,
    pub checked: bool,
    /// The names of the program's sums.
    pub sums: Vec<String>,
    pub backend: Box<dyn Backend>,
    pub drafter: Option<Drafter>,
    pub tables: PageTables,
    pub ranks: Ranks,
    /// The least of all ranks.
    pub queue_depth: usize,
}

impl Stage {
    /// Runs the first rank until the link is closed or something fails. The device is given the next step, if
    /// there is one, before the host waits for the last.
    pub fn lead(mut self, inbox: &mut Inbox, outlet: &Outlet) -> Result<!> {
        let mut running = VecDeque::new();
        loop {
            if running.is_empty() || (running.len() < self.queue_depth && self.has_more(inbox)) {
                let frame = inbox.blocking_receive()?;
                if let Cargo::Step(step) = &frame.cargo {
                    let batch = self.tables.admit(step)?;
                    if !self.ranks.is_alone() {
                        self.ranks.cue(Some(Cue::Submit(unsteered(step))))?;
                    }
                    self.backend.submit(&batch, &frame.rows, &[])?;
                }
                running.push_back(frame);
            } else if let Some(frame) = running.pop_front() {
                outlet.send(self.finish(frame)?);
            }
        }
    }

    /// Runs any other rank.
    pub fn follow(mut self) -> Result<!> {
        loop {
            match self.ranks.cue(None)? {
                Cue::Submit(step) => self.backend.submit(&self.tables.admit(&step)?, &[], &[])?,
                Cue::Collect => drop(self.collect()?),
            }
        }
    }

    /// An only stage is sent its next step in answer to its last result, so that is worth a short wait.
    fn has_more(&self, inbox: &Inbox) -> bool {
        let start = Instant::now();
        while self.first && self.last && inbox.is_empty() && start.elapsed() < TURNAROUND {
            std::thread::yield_now();
        }
        !inbox.is_empty()
    }

    /// This rank's output, and every rank's verdict.
    fn collect(&mut self) -> Result<(Output, Vec<Verdict>)> {
        let mut output = self.backend.collect()?;
        let (faults, sums) = (std::mem::take(&mut output.faults), std::mem::take(&mut output.sums));
        let verdicts =
            self.ranks.gather(Verdict { faults, sums, queue_depth: self.backend.queue_depth() })?;
        self.queue_depth = verdicts.iter().map(|verdict| verdict.queue_depth).fold(usize::MAX, usize::min);
        Ok((output, verdicts))
    }

    fn draft(&mut self, step: &Step, residuals: &[f32], sampled: &[Sampled]) -> Result<Drafts> {
        let Some(drafter) = self.drafter.as_mut().filter(|_| step.drafts > 0) else {
            return Ok(Drafts::default());
        };
        let start = Instant::now();
        let drafts = drafter.draft(step, residuals, sampled)?;
        let tokens = drafts.iter().map(|draft| draft.iter().map(|guess| guess.token).collect()).collect();
        Ok(Drafts { tokens, time: start.elapsed() })
    }

    fn finish(&mut self, frame: Frame) -> Result<Frame> {
        let Cargo::Step(step) = &frame.cargo else { return Ok(frame) };
        self.ranks.cue(Some(Cue::Collect))?;
        let (Output { rows, sampled, input_sum, rows_sum, .. }, mut verdicts) = self.collect()?;
        if self.checked && !self.first && input_sum != frame.rows_sum {
            verdicts[0].faults.insert(0, Fault::Activations);
        }
        let faults = blame(&verdicts, if self.checked { &self.sums } else { &[] });
        Ok(if !faults.is_empty() {
            let seated = faults.into_iter().map(|(rank, fault)| (self.seat + rank as u32, fault));
            Frame { cargo: Cargo::Faulted(seated.collect()), rows: Vec::new(), ..frame }
        } else if self.last {
            let drafts = self.draft(step, &rows, &sampled)?;
            Frame { cargo: Cargo::Sampled(sampled, drafts), rows: Vec::new(), ..frame }
        } else {
            Frame { rows, rows_sum, ..frame }
        })
    }
}

/// Only the first rank draws, so the others need no masks.
fn unsteered(step: &Step) -> Step {
    let mut step = step.clone();
    let draws = step.sequences.iter_mut().flat_map(|Sequence { draws, .. }| draws);
    draws.for_each(|draw| draw.steering = Steering::default());
    step
}
