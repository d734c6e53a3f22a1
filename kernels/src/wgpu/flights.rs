//! The batches that the device has been sent, and what the host makes of their results. It draws every token.

use std::collections::VecDeque;

use rayon::prelude::*;
use tandem_step::{Fault, Sampling, Steering};

use super::gpu::Gpu;
use super::prepared::{Stage, out_of_turn};
use super::recording::Recorder;
use super::step::OF_SLOT;
use crate::batch::Draw;
use crate::{Batch, Error, Output, Peers, Result, Tap, peers};

pub(super) const QUEUE_DEPTH: usize = 2;

/// A [`Draw`] that outlives its batch.
pub(super) struct Pending {
    slot: usize,
    position: usize,
    sampling: Sampling,
    steering: Steering,
}

/// What one batch has to itself.
pub(super) struct Flight {
    /// The ledger, the logits, and then the output rows or a residual on its way to the other ranks.
    pub results: wgpu::Buffer,
    pub recorder: Recorder,
    pub rows: usize,
    pub draws: Vec<Pending>,
    pub sums: Vec<u32>,
}

pub(super) struct Flights {
    running: VecDeque<(Flight, wgpu::SubmissionIndex)>,
    landed: VecDeque<Output>,
    idle: Vec<Flight>,
    last_sampled: Vec<u32>,
    peers: Option<Box<dyn Peers>>,
}

impl Flights {
    /// `words` is the most that a batch's results take.
    pub fn new(gpu: &Gpu, words: usize, slots: usize, peers: Option<Box<dyn Peers>>) -> Result<Self> {
        let flight = |_| {
            let (results, recorder) = (gpu.readable(words)?, Recorder::new(gpu)?);
            Ok(Flight { results, recorder, rows: 0, draws: Vec::new(), sums: Vec::new() })
        };
        let idle = (0..QUEUE_DEPTH).map(flight).collect::<Result<_>>()?;
        Ok(Self {
            running: VecDeque::new(),
            landed: VecDeque::new(),
            idle,
            last_sampled: vec![0; slots],
            peers,
        })
    }

    pub fn peers(&mut self) -> Result<&mut dyn Peers> {
        Ok(&mut **self.peers.as_mut().ok_or_else(|| Error::BadStep("it has no other ranks".into()))?)
    }

    pub fn board(&mut self, stage: &Stage, batch: &Batch, taps: &[Tap]) -> Result<Flight> {
        let mut flight = self.idle.pop().ok_or_else(out_of_turn)?;
        let pending = |Draw { slot, position, sampling, steering, .. }| Pending {
            slot,
            position,
            sampling,
            steering: steering.clone(),
        };
        flight.rows = batch.row_count();
        flight.draws = batch.draws().filter(|_| stage.vocab > 0).map(pending).collect();
        flight.recorder.expect(taps);
        Ok(flight)
    }

    pub fn depart(
        &mut self,
        gpu: &Gpu,
        stage: &Stage,
        flight: Flight,
        submission: wgpu::SubmissionIndex,
    ) -> Result<()> {
        self.running.push_back((flight, submission));
        // The other ranks wait for the logits.
        if self.peers.is_some() { self.land(gpu, stage) } else { Ok(()) }
    }

    pub fn collect(&mut self, gpu: &Gpu, stage: &Stage) -> Result<Output> {
        if self.landed.is_empty() {
            self.land(gpu, stage)?;
        }
        self.landed.pop_front().ok_or_else(out_of_turn)
    }

    /// It waits for a draw that is still to be made, unless that is greedy and the device will know its token.
    pub fn last_sampled(&mut self, gpu: &Gpu, stage: &Stage, slot: u32) -> Result<u32> {
        loop {
            match self
                .running
                .iter()
                .flat_map(|(flight, _)| &flight.draws)
                .rfind(|draw| draw.slot == slot as usize)
            {
                None => return Ok(self.last_sampled[slot as usize]),
                // A wrong token from the device fails the embedding's audit, so after any failure it is not asked.
                Some(draw)
                    if draw.sampling.temperature == 0.0
                        && draw.steering.is_none()
                        && stage.plain.is_empty() =>
                {
                    return Ok(OF_SLOT + slot);
                }
                Some(_) => self.land(gpu, stage)?,
            }
        }
    }

    /// Waits for the oldest batch, and makes its output.
    fn land(&mut self, gpu: &Gpu, stage: &Stage) -> Result<()> {
        let (mut flight, submission) = self.running.pop_front().ok_or_else(out_of_turn)?;
        let mut output = gpu.read(&flight.results, submission.clone(), |words| {
            let (ledger, rest) = words.split_at(stage.workspace.ledger.len());
            let mut output = stage.workspace.verdict(ledger);
            output.rows =
                stage.program.output.map_or(Vec::new(), |buffer| stage.rows_in(words, &flight, buffer));
            let logits = bytemuck::cast_slice(&rest[..flight.draws.len() * stage.vocab]);
            self.draw(&stage.program.vocabulary_shares, &flight, logits, &mut output).map(|()| output)
        })??;
        output.sums = std::mem::take(&mut flight.sums);
        output.recordings = flight.recorder.take(gpu, &stage.program, &submission)?;
        self.landed.push_back(output);
        self.idle.push(flight);
        Ok(())
    }

    fn draw(
        &mut self,
        shares: &[usize],
        Flight { draws, .. }: &Flight,
        own: &[f32],
        output: &mut Output,
    ) -> Result<()> {
        let mut gathered = vec![0.0; draws.len() * shares.iter().sum::<usize>()];
        if !gathered.is_empty() {
            peers::gather(self.peers()?, shares, own, &mut gathered)?;
        }
        if draws.is_empty() || (!gathered.is_empty() && self.peers()?.rank() > 0) {
            return Ok(());
        }
        let logits = if gathered.is_empty() { own } else { &gathered };
        let rows = logits.par_chunks(logits.len() / draws.len()).zip(draws);
        let sample = |(logits, &Pending { slot, position, sampling, ref steering })| {
            Draw { row: 0, slot, position, sampling, steering }.sample(logits).map(|sampled| (slot, sampled))
        };
        for drawn in rows.map(sample).collect::<Vec<_>>() {
            match drawn {
                Some((slot, sampled)) => self.last_sampled[slot] = output.sampled.push_mut(sampled).token,
                None if output.faults.iter().any(|fault| matches!(fault, Fault::NotFinite(_))) => (),
                None => output.faults.push(Fault::NotFinite("output".into())),
            }
        }
        Ok(())
    }
}
