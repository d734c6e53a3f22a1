//! Sums and logits between the ranks of a tensor split. Every route gives the same bits.

mod inbox;
mod nccl;
mod probe;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use inbox::Inbox;
pub(super) use nccl::Nccl;
use tandem_step::{DECODE_ROWS, Limits, Phase};

use super::arguments::{Exchange, MAX_RANKS};
use super::driver::{Address, Gpu, Pinned};
use super::ledger::Word;
use super::tiling::{self, Kernel};
use super::workspace::{Rows, Workspace};
use crate::{Error, Op, Peers, Program, Result, peers};

/// Few enough that a rank which waits leaves most of a shared card to the one that it waits for.
const BLOCKS: usize = 32;
const LETTER_BYTES: usize = 16;
/// The stages of `device/sum_ranks.cu`.
const SENDS: u32 = 1;
const SIGNALS: u32 = 2;
const ADDS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// Kernels write to each other's cards. This and the next are for ranks in one process.
    PeerMemory,
    /// Kernels write to pinned memory.
    HostMemory,
    Nccl,
    /// The host waits for the device, and sums over the cluster's links.
    Host,
}

impl Route {
    pub const ALL: &[Self] = &[Self::PeerMemory, Self::HostMemory, Self::Nccl, Self::Host];
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::PeerMemory => "peer memory",
            Self::HostMemory => "pinned memory",
            Self::Nccl => "NCCL",
            Self::Host => "the cluster's links",
        })
    }
}

pub(super) struct Ranks {
    peers: Box<dyn Peers>,
    pub decode: Route,
    pub prefill: Route,
    /// By rank, if `decode` goes by them.
    inboxes: Vec<Arc<Inbox>>,
    nccl: Option<Nccl>,
    /// Each sum's operation, and its words for the checksum and the alarm.
    sums: Vec<(usize, [Address; 2])>,
    /// The sums of earlier steps.
    exchanges: u32,
    /// What all exchanges have in common.
    blank: Exchange,
    kernels: [Kernel; 2],
    rows: usize,
    residual: Rows,
    shares: Vec<usize>,
    /// This rank's, and all.
    logits: [Rows; 2],
    /// For [`Route::Host`]: the rows on their way, and the last sum.
    host: (Pinned, Vec<f32>),
}

impl Ranks {
    pub fn new(
        gpu: &mut Gpu,
        program: &Program,
        workspace: &Workspace,
        limits: Limits,
        mut peers: Box<dyn Peers>,
        allowed: &[Route],
    ) -> Result<Self> {
        let (mut sums, mut residual) = (Vec::new(), None);
        for (index, op) in program.ops.iter().enumerate() {
            if let Op::Sum { residual: buffer, .. } = op {
                sums.push((
                    index,
                    [Word::Sum(index), Word::Alarm(index)].map(|word| workspace.ledger.address(word)),
                ));
                residual = Some(workspace.buffers[buffer.0]);
            }
        }
        let residual = residual.filter(|_| peers.ranks() <= MAX_RANKS);
        let residual = residual
            .ok_or_else(|| Error::Unsupported(format!("a tensor split over more than {MAX_RANKS} ranks")))?;
        let kernels = tiling::exchanges();
        gpu.load(kernels.clone())?;
        let blank = Exchange {
            step: workspace.step,
            values: residual.values,
            last: gpu.zeroed(4 * limits.rows * residual.pitch)?,
            gave_up: workspace.ledger.address(Word::GaveUp),
            rank: peers.rank() as u32,
            ranks: peers.ranks() as u32,
            pitch: residual.pitch as u32,
            width: residual.width as u32,
            ..Exchange::default()
        };
        let host = blake3::hash(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        let greetings = peers::hear(&mut *peers, &bytemuck::cast::<_, [u32; 8]>(*host.as_bytes()))?;
        let values = limits.rows * residual.pitch;
        let mut ranks = Self {
            peers,
            decode: Route::Host,
            prefill: Route::Host,
            inboxes: Vec::new(),
            nccl: None,
            sums,
            exchanges: 0,
            blank,
            kernels,
            rows: limits.rows,
            residual,
            shares: program.vocabulary_shares.clone(),
            logits: [workspace.own_logits, workspace.logits],
            host: (gpu.pinned(values.max(DECODE_ROWS * workspace.own_logits.width))?, vec![0.0; values]),
        };
        ranks.choose_routes(gpu, &greetings, allowed).map(|()| ranks)
    }

    pub fn in_graphs(&self) -> bool {
        self.decode != Route::Host
    }

    /// How long a step may take, if nothing else bounds the wait for another rank.
    pub fn patience(&self) -> Option<Duration> {
        self.nccl.as_ref().map(|_| Duration::from_secs(120))
    }

    /// What it holds on the device besides the backend's memory.
    pub fn allocated(&self) -> usize {
        let inbox = self.inboxes.get(self.peers.rank()).map(|inbox| &inbox.gpu);
        inbox.into_iter().chain(self.nccl.as_ref().map(|nccl| &nccl.gpu)).map(Gpu::allocated).sum()
    }

    /// Returns the number of earlier sums. Hosts meet first, so that a kernel never waits for one that is compiling.
    pub fn begin_step(&mut self) -> Result<u32> {
        if self.in_graphs() || self.nccl.is_some() {
            self.peers.exchange(&[], &mut |_, _| ())?;
        }
        let next = self.exchanges.wrapping_add(self.sums.len() as u32);
        Ok(std::mem::replace(&mut self.exchanges, next))
    }

    /// Where a half's rows start, after its letters, and where it ends.
    fn half(&self) -> [usize; 2] {
        let letters = LETTER_BYTES * self.rows.max(DECODE_ROWS * self.residual.pitch / 2);
        [letters, letters + 4 * self.rows * self.residual.pitch]
    }

    /// The part of `rank`'s inbox that one other rank writes: two halves for sums, and then logits.
    fn place_bytes(&self, rank: usize) -> usize {
        let share = self.shares.iter().skip(1).max().filter(|_| rank == 0);
        2 * self.half()[1] + LETTER_BYTES * DECODE_ROWS * share.map_or(0, |share| share.div_ceil(2))
    }

    /// `exchange`, with the places `offset` bytes into the inboxes.
    fn addressed(&self, mut exchange: Exchange, offset: usize) -> Exchange {
        let place = |receiver: usize, sender: usize| {
            let index = sender - usize::from(sender > receiver);
            self.inboxes[receiver].address + (index * self.place_bytes(receiver) + offset) as Address
        };
        for other in 0..self.inboxes.len() {
            (exchange.to[other], exchange.from[other]) =
                (place(other, self.peers.rank()), place(self.peers.rank(), other));
        }
        [exchange.rows_start, exchange.second_half] = self.half().map(|bytes| bytes as u64);
        exchange
    }

    /// Queues operation `op`. `dependent` and the result say whether the stream ends in a kernel of this batch.
    pub fn sum(&mut self, gpu: &Gpu, op: usize, phase: Phase, rows: usize, dependent: bool) -> Result<bool> {
        let index = self.sums.partition_point(|sum| sum.0 < op);
        let route = if phase == Phase::Decode { self.decode } else { self.prefill };
        let [sum, alarm] = self.sums[index].1;
        let exchange = Exchange { index: index as u32, sum, alarm, ..self.blank };
        self.sum_by(gpu, route, phase, rows, exchange, dependent).map(|()| route != Route::Host)
    }

    fn sum_by(
        &mut self,
        gpu: &Gpu,
        route: Route,
        phase: Phase,
        rows: usize,
        exchange: Exchange,
        dependent: bool,
    ) -> Result<()> {
        let (kernel, Rows { values, width, pitch }) = (&self.kernels[0], self.residual);
        let launch = |blocks, exchange: Exchange, dependent| {
            gpu.launch(kernel, [blocks, 1, 1], bytemuck::bytes_of(&exchange), dependent)
        };
        match (route, &self.nccl, &mut self.host) {
            (Route::Nccl, Some(nccl), _) => {
                let from = std::array::from_fn(|rank| nccl.rows + (4 * rank * rows * pitch) as Address);
                let exchange = Exchange { to: [from[self.peers.rank()]; MAX_RANKS], from, ..exchange };
                launch(rows, Exchange { stages: SENDS, ..exchange }, dependent)?;
                nccl.all_gather(gpu, rows * pitch)?;
                launch(rows, Exchange { stages: ADDS, ..exchange }, false)
            }
            (Route::Host, _, (pinned, last)) => {
                gpu.copy_rows((pinned.address(), width), (values, pitch), rows, width)?;
                gpu.synchronize()?;
                // SAFETY: the stream is idle.
                let residual = bytemuck::cast_slice_mut(&mut unsafe { pinned.words() }[..rows * width]);
                let counts = exchange.index > 0 || exchange.rank == 0;
                if counts && !residual.iter().fold(true, |finite, value: &f32| finite & value.is_finite()) {
                    gpu.fill(exchange.alarm, 1)?;
                }
                let sum =
                    peers::sum(&mut *self.peers, exchange.index == 0, residual, &mut last[..rows * width])?;
                gpu.copy_rows((values, pitch), (pinned.address(), width), rows, width)?;
                gpu.fill(exchange.sum, sum)
            }
            _ if phase == Phase::Decode => {
                launch(width.div_ceil(2 * kernel.threads), self.addressed(exchange, 0), dependent)
            }
            _ => launch(
                BLOCKS.min(rows),
                Exchange { stages: SENDS | SIGNALS | ADDS, ..self.addressed(exchange, 0) },
                dependent,
            ),
        }
    }

    /// Queues the bringing of all logits to the first rank. The result is as [`Ranks::sum`]'s.
    pub fn gather(&mut self, gpu: &Gpu, draws: usize) -> Result<bool> {
        let [own, all] = self.logits;
        if let (Route::Host, (pinned, _)) = (self.decode, &mut self.host) {
            gpu.copy_rows((pinned.address(), own.width), (own.values, own.pitch), draws, own.width)?;
            gpu.synchronize()?;
            // SAFETY: the stream is idle.
            let values = bytemuck::cast_slice(&unsafe { pinned.words() }[..draws * own.width]);
            let mut logits = vec![0.0; draws * all.width];
            peers::gather(&mut *self.peers, &self.shares, values, &mut logits)?;
            let mut rows = (0..).zip(logits.chunks(all.width.max(1)));
            return rows
                .try_for_each(|(row, logits)| gpu.write(all.values + 4 * row * all.pitch as Address, logits))
                .map(|()| false);
        }
        let exchange = Exchange {
            values: own.values,
            pitch: own.pitch as u32,
            logits: all.values,
            logits_pitch: all.pitch as u32,
            shares: std::array::from_fn(|rank| self.shares.get(rank).map_or(0, |&share| share as u32)),
            ..self.addressed(self.blank, 2 * self.half()[1])
        };
        gpu.launch(&self.kernels[1], [BLOCKS, 1, 1], bytemuck::bytes_of(&exchange), true).map(|()| true)
    }
}
