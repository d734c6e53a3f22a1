use tandem_step::{Fault, Limits, Phase, Sampled};

use crate::{Batch, Matrix, Parts, Peers, Program, Recording, Tap, Vector};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device, or a library that it needs, is absent or too old.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0} is not supported on this device")]
    Unsupported(String),
    #[error("out of memory when {bytes} more bytes were needed; lower --context or --memory")]
    OutOfMemory { bytes: usize },
    #[error("the step is malformed: {0}")]
    BadStep(String),
    #[error("the self-test failed: {0}")]
    SelfTest(Fault),
    #[error("{0}")]
    Device(String),
}

/// What one batch made.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// The program's output buffer, row by row, or nothing if it has none.
    pub rows: Vec<f32>,
    /// One for each draw, in order, if the program draws.
    pub sampled: Vec<Sampled>,
    /// The verdict. Unless it is empty, nothing above may be used.
    pub faults: Vec<Fault>,
    /// Checksums, taken on the device, of the input rows as it got them and of `rows` as it made them.
    pub input_sum: u32,
    pub rows_sum: u32,
    /// The checksum of each [`crate::Op::Sum`]'s result, on which all ranks must agree.
    pub sums: Vec<u32>,
    /// One for each tap, in order.
    pub recordings: Vec<Recording>,
}

/// One device. Every implementation keeps three promises, which the conformance suite tests:
///
/// - All memory is allocated by the time [`Backend::prepare`] returns.
/// - A row's bits depend on its phase and its sequence's earlier rows, never on the rest of the batch, on
///   where a prompt was cut (at multiples of `PREFILL_ALIGNMENT`), on which pages it has, or on the number of threads.
/// - Weights and KV are summed as they are read, and a sum that differs from the one taken when they were
///   written is a fault in that batch's output.
pub trait Backend: Send {
    /// `name` is for verdicts.
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix>;

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector>;

    /// Makes this one rank of a tensor split, before [`Backend::prepare`], which all ranks then call together.
    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()>;

    /// Takes the one program that this backend will run, after all of its weights are loaded.
    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()>;

    /// Starts the program on a batch. `input` fills the program's input buffer, row by row. Taps are in
    /// the order of their operations.
    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()>;

    /// Waits for the oldest batch that has not been collected.
    fn collect(&mut self) -> Result<Output>;

    /// How many batches may be submitted and not yet collected.
    fn queue_depth(&self) -> usize {
        1
    }

    /// Names the kernels that the prepared program runs.
    fn kernels(&self) -> Vec<String>;

    /// Names the code that runs operation `op` on so many rows, or draws. Operations that run the same code have the
    /// same name, and above [`tandem_step::DECODE_ROWS`] the count makes no difference.
    fn kernel(&self, op: usize, phase: Phase, rows: usize) -> String;

    /// Runs these operations in this phase by plain code from now on. No batch may be in flight.
    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()>;

    /// Whether it may round a quantized matrix's inputs, in groups of 32, to steps of a 127th of the group's peak
    /// or of twice the RMS of the row's peaks, whichever is less. Audits otherwise hold it to f16.
    fn rounds_to_bytes(&self) -> bool {
        false
    }

    /// The bytes that it holds on the device, or zero if it does not count them.
    fn allocated(&self) -> u64 {
        0
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage);

    /// Whether the guard regions on both sides of every writable buffer are as they were made.
    #[cfg(test)]
    fn guards_intact(&mut self) -> bool;
}
