//! An open device: its buffers, its pipelines, and its failures as errors.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};

use wgpu::{BufferUsages, CooperativeScalarType, Features};

use super::adapters::{Adapter, now};
use super::shaders::{Data, Kernel, Tier};
use crate::{Error, Result};

/// The most that a kernel's arguments take.
const ARGUMENT_BYTES: u32 = 96;
/// What attention's and prefill's tiles need, and what prefill's need with cooperative matrices of 16.
const WORKGROUP_BYTES: [u32; 2] = [32 << 10, 48 << 10];

pub(super) struct Gpu {
    pub adapter: Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub tier: Tier,
    /// The most that one binding holds.
    pub binding_words: usize,
    /// What matrices, caches and states are cut to. Only tests make it less.
    pub piece_words: usize,
    /// The first thing that went wrong. The device is of no use afterwards.
    failure: Arc<OnceLock<String>>,
    /// By [`Data`]. That of [`Data::None`] is the workspace's.
    layouts: [wgpu::BindGroupLayout; 3],
    pipelines: Mutex<HashMap<Kernel, Arc<Pipeline>>>,
}

pub(super) struct Pipeline {
    pub kernel: Kernel,
    compiled: OnceLock<wgpu::ComputePipeline>,
}

/// A buffer that kernels can be given.
#[derive(Clone)]
pub(super) struct Bound {
    pub buffer: wgpu::Buffer,
    pub group: wgpu::BindGroup,
}

pub(super) fn bytes(words: usize) -> u64 {
    4 * words as u64
}

/// All that the adapter can do.
pub(super) fn best_tier(adapter: &Adapter) -> Tier {
    let (features, info) = (adapter.raw.features(), &adapter.info);
    let needed = Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    let room = adapter.raw.limits().max_compute_workgroup_storage_size;
    let sides = adapter.raw.cooperative_matrix_properties().into_iter().filter_map(|matrix| {
        let (side, types) = (matrix.m_size, [matrix.ab_type, matrix.cr_type]);
        let usable = [matrix.n_size, matrix.k_size] == [side; 2]
            && types == [CooperativeScalarType::F16, CooperativeScalarType::F32]
            // A workgroup must have eight subgroups, and wgpu cannot ask for their size.
            && info.subgroup_max_size <= 2 * side
            && room >= WORKGROUP_BYTES[usize::from(side > 8)];
        (usable && features.contains(needed)).then_some(side as usize)
    });
    Tier {
        subgroups: features.contains(Features::SUBGROUP),
        // Metal has no instruction for them.
        integers: info.backend != wgpu::Backend::Metal,
        matrix_side: sides.max().unwrap_or(0),
        unrolled: !adapter.is_software(),
    }
}

impl Gpu {
    pub fn open(adapter: Adapter, tier: Tier) -> Result<Self> {
        let (limits, unusable) =
            (adapter.raw.limits(), |why: String| Error::Unavailable(format!("{} {why}", adapter.name())));
        if limits.max_compute_workgroup_storage_size < WORKGROUP_BYTES[0]
            || limits.max_compute_invocations_per_workgroup < 256
        {
            return Err(unusable("has no workgroups of 256 threads and 32 KiB".into()));
        }
        let mut required_features = Features::IMMEDIATES;
        required_features.set(Features::SUBGROUP, tier.subgroups);
        required_features
            .set(Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX, tier.matrix_side > 0);
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: limits.clone(),
            // SAFETY: only cooperative matrices are used, in shapes that the adapter lists.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Large buffers get memory of their own, so that none is lost at the ends of blocks.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 8 << 20..8 << 20,
            },
            ..Default::default()
        };
        let (device, queue) = now(adapter.raw.request_device(&descriptor))
            .map_err(|error| unusable(format!("cannot be opened: {error}")))?;

        let failure = Arc::new(OnceLock::new());
        let (refused, lost) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = refused.set(error.to_string())));
        device.set_device_lost_callback(move |_, why| _ = lost.set(format!("the device was lost. {why}")));
        let layouts = [Data::None, Data::Weights, Data::Kept].map(|data| {
            let ty = wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: data == Data::Weights },
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(16),
            };
            let visibility = wgpu::ShaderStages::COMPUTE;
            let entry = |binding| wgpu::BindGroupLayoutEntry { binding, visibility, ty, count: None };
            let entries: Vec<_> = (0..data.views()).map(entry).collect();
            device
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
        });
        // Some drivers keep a byte's place in a signed word.
        let binding = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64);
        let (binding_words, pipelines) = (binding as usize / 4, Mutex::default());
        Ok(Self {
            adapter,
            device,
            queue,
            tier,
            binding_words,
            piece_words: binding_words,
            failure,
            layouts,
            pipelines,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Device(failure.trim().into())))
    }

    fn buffer(&self, words: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let (scope, size) = (self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory), bytes(words));
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let buffer = self.device.create_buffer(&descriptor);
        match now(scope.pop()) {
            Some(_) => Err(Error::OutOfMemory { bytes: 4 * words }),
            None => self.check().map(|()| buffer),
        }
    }

    /// It starts as zeros.
    pub fn bound(&self, data: Data, words: usize) -> Result<Bound> {
        let buffer =
            self.buffer(words, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        let entry = |binding| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() };
        let entries: Vec<_> = (0..data.views()).map(entry).collect();
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layouts[data as usize],
            entries: &entries,
        };
        let group = self.device.create_bind_group(&descriptor);
        if data != Data::Weights {
            // wgpu would put this off until the first step.
            let mut encoder = self.encoder();
            encoder.clear_buffer(&buffer, 0, None);
            self.submit(encoder.finish())?;
        }
        Ok(Bound { buffer, group })
    }

    /// Host memory for results.
    pub fn readable(&self, words: usize) -> Result<wgpu::Buffer> {
        self.buffer(words.max(1), BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// It takes effect before whatever is submitted next.
    pub fn write<T: bytemuck::NoUninit>(&self, buffer: &wgpu::Buffer, word: usize, values: &[T]) {
        self.queue.write_buffer(buffer, bytes(word), bytemuck::cast_slice(values));
    }

    pub fn submit(&self, commands: wgpu::CommandBuffer) -> Result<wgpu::SubmissionIndex> {
        let index = self.queue.submit([commands]);
        self.check()?;
        index.ok_or_else(lost)
    }

    pub fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        let until = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        // wgpu panics if the device is lost during the wait.
        let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(until)));
        self.check()?;
        polled.ok().and_then(Result::ok).map(drop).ok_or_else(lost)
    }

    /// Waits until all that was written has arrived, and its staging is free.
    pub fn flush(&self) -> Result<()> {
        self.wait(self.submit(self.encoder().finish())?)
    }

    /// Waits for the submission that fills a [`Gpu::readable`], and shows its words.
    pub fn read<T>(
        &self,
        buffer: &wgpu::Buffer,
        submission: wgpu::SubmissionIndex,
        take: impl FnOnce(&[u32]) -> T,
    ) -> Result<T> {
        let (sender, mapped) = mpsc::channel();
        buffer.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
        self.wait(submission)?;
        let view = mapped.recv().ok().and_then(Result::ok).and_then(|()| buffer.get_mapped_range(..).ok());
        let taken = take(bytemuck::cast_slice(&view.ok_or_else(lost)?));
        buffer.unmap();
        Ok(taken)
    }

    pub fn pipeline(&self, kernel: Kernel) -> Arc<Pipeline> {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        let new = |kernel: &Kernel| Arc::new(Pipeline { kernel: kernel.clone(), compiled: OnceLock::new() });
        pipelines.entry(kernel).or_insert_with_key(new).clone()
    }

    pub fn compiled<'a>(&self, Pipeline { kernel, compiled }: &'a Pipeline) -> &'a wgpu::ComputePipeline {
        compiled.get_or_init(|| {
            let (label, source) = (Some(kernel.name), wgpu::ShaderSource::Wgsl(kernel.source().into()));
            let (descriptor, checks) =
                (wgpu::ShaderModuleDescriptor { label, source }, wgpu::ShaderRuntimeChecks::unchecked());
            // SAFETY: kernels index by a batch that was checked against the limits that sized the buffers, and their
            // loops end with it.
            let module = unsafe { self.device.create_shader_module_trusted(descriptor, checks) };
            let groups = [0, kernel.data as usize].map(|index| Some(&self.layouts[index]));
            let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &groups[..if kernel.data == Data::None { 1 } else { 2 }],
                immediate_size: ARGUMENT_BYTES,
            });
            self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&layout),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            })
        })
    }
}

fn lost() -> Error {
    Error::Device("the device was lost".into())
}
