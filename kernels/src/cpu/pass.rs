//! One batch's walk through the program. Each operation goes to its fast kernels, or to plain code.

use tandem_step::{LAST_SAMPLED, Phase};

use super::Prepared;
use super::Weights;
use super::linear::Linear;
use super::pool::Pool;
use super::scratch::Scratch;
use super::simd::Tier;
use super::verdict::Verdict;
use crate::batch::{Draw, Row};
use crate::checksum::checksum;
use crate::{Batch, Buffer, Error, Op, Output, Peers, Program, Result, Tap, peers};

pub struct Pass<'a> {
    pub tier: Tier,
    pub pool: &'a mut Pool,
    pub weights: &'a Weights,
    pub program: &'a Program,
    pub scratch: &'a mut Scratch,
    pub linear: &'a mut Linear,
    pub phase: Phase,
    pub rows: &'a [Row<'a>],
    pub draws: &'a [Draw<'a>],
    pub verdict: Verdict<'a>,
    /// The next attention operation's cache.
    pub cache: usize,
    /// The next DeltaNet operation's state.
    pub state: usize,
}

type Ranks<'a> = Option<&'a mut Box<dyn Peers>>;

impl Prepared {
    pub fn run(
        &mut self,
        (tier, pool, weights): (Tier, &mut Pool, &Weights),
        mut peers: Ranks,
        batch: &Batch,
        input: &[f32],
        taps: &[Tap],
    ) -> Result<Output> {
        let Self { program, scratch, linear, plain, replaced } = self;
        let (rows, draws, phase): (Vec<_>, Vec<_>, _) =
            (batch.rows().collect(), batch.draws().collect(), batch.phase());
        if let Some(buffer) = program.input {
            scratch.buffers[buffer.0][..input.len()].copy_from_slice(input);
        }
        if !batch.copies().is_empty() {
            pool.run(scratch.states.len(), &|tasks, _| {
                for state in &scratch.states[tasks] {
                    // SAFETY: the state is this task's, and a batch copies no slot to itself.
                    batch.copies().iter().for_each(|copy| unsafe { state.copy(copy.from, copy.to) });
                }
            });
        }
        scratch.attention.begin(pool, &program.rope, &rows);
        scratch.recurrence.begin(batch);
        let verdict =
            Verdict { tier, weights, checked: program.checked, writer: "input", faults: Vec::new() };
        let mut pass = Pass {
            tier,
            pool,
            weights,
            program,
            scratch,
            linear,
            phase,
            rows: &rows,
            draws: &draws,
            verdict,
            cache: 0,
            state: 0,
        };
        let (mut output, mut taps) = (Output::default(), taps);
        for (index, op) in program.ops.iter().enumerate() {
            let own;
            (own, taps) = taps.split_at(taps.iter().take_while(|tap| tap.op == index).count());
            let before = pass.before(op, own);
            let traces = match op {
                Op::Sum { residual, .. } => {
                    output.sums.push(pass.sum(joined(&mut peers)?, output.sums.is_empty(), *residual)?);
                    Vec::new()
                }
                _ if plain.contains(&(index, phase)) => pass.plain(op, own),
                _ => pass.fast(replaced.get(&(index, phase)).unwrap_or(op), own),
            };
            output.recordings.extend(pass.record(op, own, before, traces));
            match op {
                Op::Attend(_) => pass.cache += 1,
                Op::Recur(_) => pass.state += 1,
                Op::Sample { matrix, .. } if !draws.is_empty() => {
                    pass.draw(&mut peers, weights.matrices[matrix.0].outputs, &mut output)?;
                }
                Op::Sample { .. } => (),
                _ => pass.verdict.writer = op.site(|matrix| &weights.matrices[matrix.0].name),
            }
        }
        if let Some(buffer) = program.output {
            output.rows = pass.scratch.buffers[buffer.0][..rows.len() * program.buffers[buffer.0]].to_vec();
            pass.verdict.look_at(&output.rows);
        }
        let (input_sum, rows_sum) = (checksum(input), checksum(&output.rows));
        Ok(Output { faults: pass.verdict.faults, input_sum, rows_sum, ..output })
    }
}

fn joined<'a>(peers: &'a mut Ranks) -> Result<&'a mut dyn Peers> {
    Ok(&mut ***peers.as_mut().ok_or_else(|| Error::BadStep("it has no other ranks".into()))?)
}

impl Pass<'_> {
    pub fn tokens(&self) -> Vec<usize> {
        let token = |&Row { token, sequence, .. }: &Row| {
            if token == LAST_SAMPLED { self.scratch.last_sampled[sequence.slot as usize] } else { token }
        };
        self.rows.iter().map(|row| token(row) as usize).collect()
    }

    pub fn row(&self, buffer: Buffer, row: usize) -> &[f32] {
        let width = self.program.buffers[buffer.0];
        &self.scratch.buffers[buffer.0][row * width..][..width]
    }

    fn sum(&mut self, peers: &mut dyn Peers, first: bool, residual: Buffer) -> Result<u32> {
        let length = self.rows.len() * self.program.buffers[residual.0];
        let rows = &mut self.scratch.buffers[residual.0][..length];
        // Afterwards every rank would have the value, and none could say where it was made.
        if !first || peers.rank() == 0 {
            self.verdict.look_at(rows);
        }
        peers::sum(peers, first, rows, &mut self.scratch.last_sum)
    }

    /// Each draw has `vocab` logits on this rank.
    fn draw(&mut self, peers: &mut Ranks, vocab: usize, output: &mut Output) -> Result<()> {
        let (draws, shares) = (self.draws, &self.program.vocabulary_shares);
        let mut logits = &self.scratch.logits[..draws.len() * vocab];
        if !shares.is_empty() {
            let peers = joined(peers)?;
            peers::gather(peers, shares, logits, &mut self.scratch.gathered)?;
            if peers.rank() > 0 {
                return Ok(());
            }
            logits = &self.scratch.gathered[..draws.len() * shares.iter().sum::<usize>()];
        }
        let vocab = logits.len() / draws.len();
        let results =
            self.pool.map(draws.len(), |index| draws[index].sample(&logits[index * vocab..][..vocab]));
        self.verdict.writer = "output";
        for (draw, result) in draws.iter().zip(results) {
            self.verdict.finite(result.is_some());
            if let Some(sampled) = result {
                self.scratch.last_sampled[draw.slot] = sampled.token;
                output.sampled.push(sampled);
            }
        }
        Ok(())
    }
}
