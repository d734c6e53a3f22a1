//! The words in which kernels report on a step. `device/verdict.cu` hands them to the host and clears them.

use tandem_step::Fault;

use super::arguments::Entry;
use super::driver::{Address, Gpu};
use super::weights::Weights;
use crate::{Error, Op, Output, Program, Result};

/// The words that follow the weights' and the caches' balances.
#[derive(Clone, Copy)]
pub(super) enum Word {
    InputSum,
    RowsSum,
    /// A rank stopped waiting for another.
    GaveUp,
    /// The submitted rows are not finite.
    InputAlarm,
    /// What this operation norms is not finite. After the last come the output rows.
    Alarm(usize),
    /// The checksum of this operation's result, if it is a sum.
    Sum(usize),
}

#[derive(Default)]
pub(super) struct Ledger {
    pub entries: Address,
    pub words: Address,
    pub count: usize,
    /// What each balance means if it is not zero.
    faults: Vec<Fault>,
    /// For each alarm, what last added to the residual.
    suspects: Vec<String>,
    sums: Vec<usize>,
}

impl Ledger {
    pub fn new(gpu: &mut Gpu, weights: &Weights, program: &Program) -> Result<Self> {
        let (mut entries, faults): (Vec<Entry>, Vec<Fault>) = weights.ledger.iter().cloned().unzip();
        let suspects = program.suspects(|matrix| faults[weights.matrices[matrix.0].entry].site());
        let sums = (0..program.ops.len()).filter(|&op| matches!(program.ops[op], Op::Sum { .. })).collect();
        let mut ledger = Self { faults, suspects, sums, ..Self::default() };
        ledger.count = ledger.index(Word::Sum(program.ops.len())) + 1;
        entries.resize(ledger.count, Entry::default());
        Ok(Self { entries: gpu.upload(&entries)?, words: gpu.zeroed(4 * ledger.count)?, ..ledger })
    }

    fn index(&self, word: Word) -> usize {
        self.faults.len()
            + match word {
                Word::InputSum => 0,
                Word::RowsSum => 1,
                Word::GaveUp => 2,
                Word::InputAlarm => 3,
                Word::Alarm(op) => 4 + op,
                Word::Sum(op) => 4 + self.suspects.len() + self.sums.partition_point(|&sum| sum < op),
            }
    }

    pub fn address(&self, word: Word) -> Address {
        self.words + 4 * self.index(word) as Address
    }

    /// What a step's words say. It leaves them zero.
    pub fn read(&self, words: &mut [u32]) -> Result<Output> {
        let word = |word| words[self.index(word)];
        if word(Word::GaveUp) != 0 {
            return Err(Error::Device("another rank of its tensor split stopped answering".into()));
        }
        let unbalanced = self.faults.iter().zip(&*words).filter(|(_, word)| **word != 0);
        // Each later layer has its alarm too.
        let alarms = [(Word::InputAlarm, 0)]
            .into_iter()
            .chain((0..self.suspects.len()).map(|op| (Word::Alarm(op), op)));
        let not_finite =
            alarms.filter(|alarm| word(alarm.0) != 0).map(|(_, op)| self.suspects[op].clone()).next();
        let output = Output {
            faults: unbalanced
                .map(|(fault, _)| fault.clone())
                .chain(not_finite.map(Fault::NotFinite))
                .collect(),
            input_sum: word(Word::InputSum),
            rows_sum: word(Word::RowsSum),
            sums: self.sums.iter().map(|&op| word(Word::Sum(op))).collect(),
            ..Output::default()
        };
        words.fill(0);
        Ok(output)
    }
}
