//! A model whose every token is a hash of what a device's pages and state really hold, and a device that runs it.

use std::collections::HashSet;

use tandem_kernels::PageTables;
use tandem_step::{
    Allowed, Draw, Fault, LAST_SAMPLED, Limits, Logprobs, PAGE_TOKENS, Phase, Sampled, Sequence, Step,
};

/// Prompts are written in the tokens below this, and answers in those from it on.
pub const FIRST_ANSWER_TOKEN: u32 = 50;
pub const VOCAB: usize = 100;
/// A row with this token is never finite.
pub const POISON: u32 = 1;

pub fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(29) ^ b).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn successor(token: u32) -> u32 {
    FIRST_ANSWER_TOKEN + (token + 1) % 7
}

#[derive(Clone, Copy)]
pub struct Toy {
    pub recurrent: bool,
    /// A row's bits depend on its phase, as on a real device.
    pub rounds: bool,
}

impl Toy {
    pub fn row(self, before: u64, token: u32, phase: Phase) -> u64 {
        mix(before, u64::from(2 * token) + u64::from(self.rounds && phase == Phase::Decode))
    }

    /// A head that expects no surprise.
    pub fn draft(step: &Step, mut sampled: &[Sampled]) -> Vec<Vec<u32>> {
        let draft = |Sequence { tokens, guesses, draws, .. }: &Sequence| {
            let drawn = sampled.split_off(..draws.len()).unwrap();
            let mut guessed = tokens[tokens.len() - *guesses as usize..].iter();
            let last = drawn.iter().map(|sampled| sampled.token).find(|token| guessed.next() != Some(token));
            std::iter::successors(last, |&token| Some(successor(token)))
                .skip(1)
                .take(step.drafts.into())
                .collect()
        };
        step.sequences.iter().map(draft).collect()
    }

    /// Most tokens follow from the last, so that guesses are often right. `logits_sum` shows all the rest.
    pub fn draw(hash: u64, last: u32, draw: &Draw) -> Sampled {
        let hash = mix(hash, draw.sampling.seed) >> 16;
        let surprising = (hash % 100) as f32 / 100.0 < draw.sampling.temperature;
        let choice = if surprising {
            FIRST_ANSWER_TOKEN + (hash >> 8) as u32 % FIRST_ANSWER_TOKEN
        } else {
            successor(last)
        };
        let token = match draw.steering.allowed {
            Allowed::Only(token) => token,
            _ => choice,
        };
        Sampled { token, logprobs: Some(Logprobs { chosen: 0.0, top: Vec::new(), logits_sum: hash as u32 }) }
    }
}

#[derive(Clone, Copy, Default)]
struct State {
    hash: u64,
    flipped: bool,
}

/// A kernel that is wrong until an audit finds it.
pub struct BadKernel {
    pub phase: Phase,
    pub steps: u64,
    pub audit_after: u64,
}

pub struct Device {
    toy: Toy,
    admission: PageTables,
    tables: Vec<Vec<u32>>,
    /// Each position holds a hash of its sequence so far.
    pages: Vec<[u64; PAGE_TOKENS]>,
    states: Vec<State>,
    last: Vec<u32>,
    flipped_pages: HashSet<u32>,
    /// Reported by every step.
    pub lasting: Option<Fault>,
    /// Spoils the next step.
    pub passing: Option<Fault>,
    pub bad_kernel: Option<BadKernel>,
}

impl Device {
    pub fn new(toy: Toy, limits: Limits) -> Self {
        Self {
            toy,
            admission: PageTables::new(limits, VOCAB),
            tables: vec![Vec::new(); limits.slots],
            pages: vec![[0; PAGE_TOKENS]; limits.pages],
            states: vec![State::default(); limits.slots + limits.snapshots],
            last: vec![0; limits.slots],
            flipped_pages: HashSet::new(),
            lasting: None,
            passing: None,
            bad_kernel: None,
        }
    }

    pub fn flip(&mut self, rng: &mut fastrand::Rng) {
        if self.toy.recurrent && rng.bool() {
            let index = rng.usize(..self.states.len());
            self.states[index] = State { hash: rng.u64(..), flipped: true };
        } else {
            let page = rng.usize(..self.pages.len());
            self.pages[page] = [rng.u64(..); PAGE_TOKENS];
            self.flipped_pages.insert(page as u32);
        }
    }

    pub fn run(&mut self, step: &Step, number: u64) -> Result<Vec<Sampled>, Vec<Fault>> {
        self.admission.admit(step).unwrap();
        step.copies.iter().for_each(|copy| self.states[copy.to as usize] = self.states[copy.from as usize]);
        let wrong =
            self.passing.is_some() || self.bad_kernel.as_ref().is_some_and(|bad| bad.phase == step.phase);
        let mut faults = Vec::from_iter(self.lasting.clone().into_iter().chain(self.passing.take()));
        let run = |sequence| self.sequence(sequence, step.phase, wrong, &mut faults);
        let sampled = step.sequences.iter().flat_map(run).collect();
        let audited = |bad: &mut BadKernel| bad.phase == step.phase && bad.steps >= bad.audit_after;
        if let Some(BadKernel { steps: suspect_steps, .. }) = self.bad_kernel.take_if(audited) {
            let (kernel, site) = (format!("kernel {number}"), "blk.2.ffn".into());
            faults.push(Fault::Kernel { kernel, site, position: 0, error: 0.05, suspect_steps });
        }
        self.bad_kernel.iter_mut().for_each(|bad| bad.steps += 1);
        if faults.is_empty() { Ok(sampled) } else { Err(faults) }
    }

    fn sequence(
        &mut self,
        sequence: &Sequence,
        phase: Phase,
        wrong: bool,
        faults: &mut Vec<Fault>,
    ) -> Vec<Sampled> {
        let Sequence { slot, start, tokens, new_pages, guesses, draws } = sequence;
        let (slot, start, end) = (*slot as usize, *start as usize, *start as usize + tokens.len());
        assert!(phase == Phase::Decode || start.is_multiple_of(tandem_step::PREFILL_ALIGNMENT));
        let table = &mut self.tables[slot];
        table.truncate(end.div_ceil(PAGE_TOKENS) - new_pages.len());
        table.extend(new_pages);
        let read = &table[..start.div_ceil(PAGE_TOKENS)];
        if read.iter().any(|page| self.flipped_pages.contains(page)) {
            faults.push(Fault::Cache("blk.1.attn".into()));
        }
        let mut state = if start == 0 { State::default() } else { self.states[slot] };
        if state.flipped {
            faults.push(Fault::State("blk.0.ssm".into()));
        }
        let mut sampled = Vec::new();
        for (position, &token) in (start..).zip(tokens) {
            let token = if token == LAST_SAMPLED { self.last[slot] } else { token };
            if token == POISON {
                faults.push(Fault::NotFinite("blk.3.ffn".into()));
            }
            let at =
                |position: usize| self.pages[table[position / PAGE_TOKENS] as usize][position % PAGE_TOKENS];
            let row = self.toy.row(position.checked_sub(1).map_or(0, at), token, phase) ^ u64::from(wrong);
            let page = table[position / PAGE_TOKENS];
            self.pages[page as usize][position % PAGE_TOKENS] = row;
            if position % PAGE_TOKENS == 0 {
                self.flipped_pages.remove(&page);
            }
            state.hash = if self.toy.recurrent { self.toy.row(state.hash, token, phase) } else { 0 };
            if position < end - *guesses as usize {
                self.states[slot] = state;
            }
            if let Some(draw) = (position + draws.len()).checked_sub(end).map(|index| &draws[index]) {
                // Whoever else wrote to a page began at its start.
                let starts =
                    table[..=position / PAGE_TOKENS].iter().map(|&page| self.pages[page as usize][0]);
                sampled.push(Toy::draw(mix(mix(starts.fold(0, mix), row), state.hash), token, draw));
            }
        }
        sampled.last().inspect(|sampled| self.last[slot] = sampled.token);
        sampled
    }
}
