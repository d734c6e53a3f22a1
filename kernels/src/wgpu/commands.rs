//! One batch's work, on its way to the queue.

use super::gpu::{Bound, Gpu, bytes};
use super::launches::{Counts, Launch};

pub(super) struct Commands<'a> {
    gpu: &'a Gpu,
    memory: &'a Bound,
    counts: Counts,
    /// Launches in a row share one. It must end before the encoder is used.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
}

impl<'a> Commands<'a> {
    pub fn new(gpu: &'a Gpu, memory: &'a Bound, counts: Counts) -> Self {
        Self { gpu, memory, counts, pass: None, encoder: gpu.encoder() }
    }

    pub fn launch(&mut self, launch: &Launch) {
        let [x, y, z] = launch.grid(&self.counts);
        if x == 0 {
            return;
        }
        let pass = self.pass.get_or_insert_with(|| {
            let mut pass = self.encoder.begin_compute_pass(&Default::default()).forget_lifetime();
            pass.set_bind_group(0, &self.memory.group, &[]);
            pass
        });
        pass.set_pipeline(self.gpu.compiled(&launch.pipeline));
        if let Some(data) = &launch.data {
            pass.set_bind_group(1, data, &[]);
        }
        pass.set_immediates(0, bytemuck::cast_slice(&launch.arguments));
        pass.dispatch_workgroups(x, y, z);
    }

    pub fn all(&mut self, launches: &[Launch]) {
        launches.iter().for_each(|launch| self.launch(launch));
    }

    /// Each end is a buffer and a word in it.
    pub fn copy(&mut self, from: (&wgpu::Buffer, usize), to: (&wgpu::Buffer, usize), words: usize) {
        self.pass = None;
        self.encoder.copy_buffer_to_buffer(from.0, bytes(from.1), to.0, bytes(to.1), bytes(words));
    }

    /// Takes what has been added so far.
    pub fn finish(&mut self) -> wgpu::CommandBuffer {
        self.pass = None;
        std::mem::replace(&mut self.encoder, self.gpu.encoder()).finish()
    }
}
