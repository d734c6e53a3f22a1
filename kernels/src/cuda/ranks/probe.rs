//! Picks the routes between ranks by trying them. Some boards report peer access and then corrupt what crosses it.
//!
//! Every rank takes the same steps here, and each decision is made on what all of them report.

use std::time::Instant;

use tandem_step::{DECODE_ROWS, Phase};

use super::inbox::Inbox;
use super::nccl::Nccl;
use super::{Ranks, Route};
use crate::Result;
use crate::cuda::driver::Gpu;
use crate::cuda::step::Step;
use crate::cuda::workspace::Rows;
use crate::peers::hear;

/// Enough to time a route by.
const MOST_ROWS: usize = 512;
/// Of the device's memory, for NCCL's own buffers and kernels.
const NCCL_ROOM: usize = 400 << 20;

impl Ranks {
    fn all_agree(&mut self, own: bool) -> Result<bool> {
        Ok(hear(&mut *self.peers, &[own.into()])?.iter().all(|words| words == &[1]))
    }

    /// `greetings` are the ranks' hosts. A rank that is not on CUDA has none.
    pub(super) fn choose_routes(
        &mut self,
        gpu: &Gpu,
        greetings: &[Vec<u32>],
        allowed: &[Route],
    ) -> Result<()> {
        if greetings.iter().any(|greeting| *greeting != greetings[0]) {
            return Ok(());
        }
        let mut timed = Vec::new();
        for route in
            [Route::PeerMemory, Route::HostMemory].into_iter().filter(|route| allowed.contains(route))
        {
            if self.open_inboxes(gpu, route)?
                && self.seconds(gpu, Phase::Decode, route)?.is_some()
                && let Some(seconds) = self.seconds(gpu, Phase::Prefill, route)?
            {
                self.decode = timed.push_mut((route, seconds)).0;
                break;
            }
            self.inboxes.clear();
            // Freeing an inbox binds its own device.
            gpu.bind()?;
        }
        // NCCL refuses two ranks on one card.
        let apart = self.inboxes.iter().filter(|inbox| inbox.gpu.ordinal == gpu.ordinal).count() <= 1;
        let usable =
            allowed.contains(&Route::Nccl) && apart && gpu.free_bytes()? > NCCL_ROOM && Nccl::is_present();
        if self.all_agree(usable)? && self.open_nccl(gpu)? {
            timed.extend(
                self.seconds(gpu, Phase::Prefill, Route::Nccl)?.map(|seconds| (Route::Nccl, seconds)),
            );
        }
        if !timed.is_empty() && self.decode == Route::Host && allowed.contains(&Route::Host) {
            timed.extend(
                self.seconds(gpu, Phase::Prefill, Route::Host)?.map(|seconds| (Route::Host, seconds)),
            );
        }
        self.prefill =
            timed.iter().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Route::Host, |fastest| fastest.0);
        self.nccl.take_if(|_| self.prefill != Route::Nccl);
        tracing::debug!("routes between ranks, with their seconds: {timed:?}");
        Ok(())
    }

    fn open_inboxes(&mut self, gpu: &Gpu, route: Route) -> Result<bool> {
        let bytes = (self.peers.ranks() - 1) * self.place_bytes(self.peers.rank());
        let own = Inbox::new(gpu.ordinal, route, bytes).ok();
        let keys =
            hear(&mut *self.peers, bytemuck::cast_slice(&[own.as_ref().map_or(0, |inbox| inbox.key)]))?;
        let find =
            |key: &Vec<u32>| Inbox::find(bytemuck::try_pod_read_unaligned(bytemuck::cast_slice(key)).ok()?);
        self.inboxes = keys.iter().map(find).collect::<Option<_>>().unwrap_or_default();
        let reached = self.inboxes.iter().all(|inbox| route == Route::HostMemory || gpu.reach(&inbox.gpu));
        self.all_agree(reached && !self.inboxes.is_empty())
    }

    fn open_nccl(&mut self, gpu: &Gpu) -> Result<bool> {
        let (rank, ranks) = (self.peers.rank(), self.peers.ranks());
        let own = (rank == 0).then(Nccl::id).and_then(Result::ok);
        let Ok(id) = hear(&mut *self.peers, own.as_ref().map_or(&[], |id| id))?[0][..].try_into() else {
            return Ok(false);
        };
        let joined = Nccl::join(gpu.ordinal, id, rank, ranks, 4 * self.rows * self.residual.pitch);
        self.nccl = joined.inspect_err(|error| tracing::debug!("{error}")).ok();
        self.all_agree(self.nccl.is_some())
    }

    /// What the slowest rank takes for a sum by this route, or `None` if any of them gets a wrong result.
    fn seconds(&mut self, gpu: &Gpu, phase: Phase, route: Route) -> Result<Option<f32>> {
        let rows = self.rows.min(if phase == Phase::Decode { DECODE_ROWS } else { MOST_ROWS });
        let (Rows { values, width, pitch }, ranks) = (self.residual, self.peers.ranks());
        // Whole numbers add up exactly.
        let value = |rank: usize, at: usize| {
            if at % pitch < width { ((at + 1) * (2 * rank + 7919) % 65_521) as f32 } else { 0.0 }
        };
        let own: Vec<f32> = (0..rows * pitch).map(|at| value(self.peers.rank(), at)).collect();
        gpu.write(
            self.blank.step,
            &[Step { rows: rows as u32, exchanges: self.exchanges, ..Step::default() }],
        )?;
        self.exchanges += 2;
        let (mut seconds, [sum, alarm]) = (0.0, self.sums[0].1);
        for index in 0..2 {
            gpu.write(values, &own)?;
            self.all_agree(true)?;
            let start = Instant::now();
            self.sum_by(
                gpu,
                route,
                phase,
                rows,
                super::Exchange { index, impatient: 3, sum, alarm, ..self.blank },
                false,
            )?;
            gpu.synchronize()?;
            seconds = start.elapsed().as_secs_f32();
        }
        let mut found = own;
        gpu.read(values, &mut found)?;
        let wanted = |at| value(0, at) + (1..ranks).map(|rank| value(rank, at) - value(0, at)).sum::<f32>();
        let right = found.iter().enumerate().all(|(at, &found)| found == wanted(at));
        [self.blank.gave_up, sum, alarm].into_iter().try_for_each(|word| gpu.write(word, &[0u32]))?;
        let reports = hear(&mut *self.peers, &[if right { seconds } else { f32::INFINITY }.to_bits()])?;
        let slowest = reports.concat().into_iter().map(f32::from_bits).fold(0.0, f32::max);
        if slowest.is_infinite() {
            tracing::warn!("sums between ranks through {route} come out wrong, so that is not used");
        }
        Ok(slowest.is_finite().then_some(slowest))
    }
}
