//! The CUDA driver, as one stream that owns everything which was made for it.

mod heap;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use heap::Heap;
use rayon::prelude::*;

use super::nvrtc::Nvrtc;
use super::tiling::{Kernel, Target};
use crate::{Error, Result};

/// An address in the device's memory. Zero is null.
pub(super) type Address = u64;

const GUARD_BYTES: usize = 1024;
const GUARD: u8 = 0xa5;
const OLDEST_ARCHITECTURE: u32 = 61;
/// Older cards run the portable tier.
const FAST_ARCHITECTURE: u32 = 80;
const OLDEST_DRIVER: i32 = 12_000;
/// The first driver that keeps dependent launches in a captured graph.
const DEPENDENT_LAUNCH_DRIVER: i32 = 12_030;

/// Freeing and loading wait for the whole device, which would spoil another worker's capture.
static CAPTURE: Mutex<()> = Mutex::new(());

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Device(format!(
            "CUDA reports {:?}: {}",
            error.0,
            error.error_string().unwrap_or_default().to_string_lossy()
        ))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Graph(sys::CUgraphExec);
#[derive(Clone, Copy)]
pub(super) struct Event(sys::CUevent);

/// Host memory that the device can reach at the same address.
pub(super) struct Pinned {
    start: *mut u32,
    words: usize,
}

impl Pinned {
    pub fn address(&self) -> Address {
        self.start as Address
    }

    pub fn len(&self) -> usize {
        self.words
    }

    /// # Safety
    /// Its [`Gpu`] must be alive, and no work that uses this memory may be in the stream.
    pub unsafe fn words(&mut self) -> &mut [u32] {
        // SAFETY: it was allocated and zeroed with this length, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.words) }
    }
}

pub(super) struct Gpu {
    pub ordinal: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
    stream: sys::CUstream,
    pub target: Target,
    heap: Heap,
    /// Those outside the heap, with their sizes.
    allocations: Vec<(Address, usize)>,
    guards: Vec<Address>,
    pinned: Vec<*mut c_void>,
    modules: Vec<sys::CUmodule>,
    functions: HashMap<Kernel, sys::CUfunction>,
    graphs: Vec<Graph>,
    events: Vec<Event>,
}

/// Makes a driver call whose handles belong to a live [`Gpu`], and whose pointers are borrowed for the call.
macro_rules! driver {
    ($call:expr) => {
        // SAFETY: the library was found by `device_count`, and the handles and pointers are valid as said above.
        unsafe { $call }
    };
}
use driver;

pub(super) fn device_count() -> Result<usize> {
    // SAFETY: it only tries to load the library.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Unavailable(
            "NVIDIA's driver (libcuda.so.1) was not found; install it, or use --devices cpu".into(),
        ));
    }
    result::init().map_err(|error| {
        Error::Unavailable(format!("NVIDIA's driver does not start: {}", Error::from(error)))
    })?;
    Ok(result::device::get_count()? as usize)
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Unavailable(format!(
                "this machine has {count} CUDA devices, numbered from 0"
            )));
        }
        let device = result::device::get(ordinal as i32)?;
        let attribute =
            |attribute| driver!(result::device::get_attribute(device, attribute)).map(|value| value as u32);
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let architecture = 10 * major + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut version = 0;
        driver!(sys::cuDriverGetVersion(&mut version)).result()?;
        if architecture < OLDEST_ARCHITECTURE || version < OLDEST_DRIVER {
            return Err(Error::Unavailable(format!(
                "it is sm_{architecture} with a driver for CUDA {}, and Tandem needs sm_61 (GTX 10) and CUDA 12 or newer",
                version / 1000
            )));
        }
        let target = Target {
            architecture,
            hopper: architecture == 90,
            portable: false,
            checked: true,
            dependent_launch: architecture >= 90 && version >= DEPENDENT_LAUNCH_DRIVER,
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
        };
        let target = if architecture < FAST_ARCHITECTURE { target.plain() } else { target };
        let context = driver!(result::primary_ctx::retain(device))?;
        driver!(result::ctx::set_current(context))?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        let (heap, allocations, guards, pinned, modules, functions, graphs, events) = Default::default();
        Ok(Self {
            ordinal,
            device,
            context,
            stream,
            target,
            heap,
            allocations,
            guards,
            pinned,
            modules,
            functions,
            graphs,
            events,
        })
    }

    /// Must come before other calls on a thread.
    pub fn bind(&self) -> Result<()> {
        Ok(driver!(result::ctx::set_current(self.context))?)
    }

    pub fn name(&self) -> Result<String> {
        Ok(result::device::get_name(self.device)?)
    }

    pub fn uuid(&self) -> Result<String> {
        Ok(result::device::get_uuid(self.device)?.bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn free_bytes(&self) -> Result<usize> {
        Ok(result::mem_get_info()?.0)
    }

    /// The bytes that it holds on the device.
    pub fn allocated(&self) -> usize {
        self.heap.bytes() + self.allocations.iter().map(|allocation| allocation.1).sum::<usize>()
    }

    pub fn stream(&self) -> *mut c_void {
        self.stream.cast()
    }

    /// Lets this device's kernels use what `other` has made [`Gpu::for_peers`], if they can.
    pub fn reach(&self, other: &Self) -> bool {
        let enabled = || driver!(sys::cuCtxEnablePeerAccess(other.context, 0));
        other.ordinal == self.ordinal
            || matches!(enabled(), CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    }

    /// Zeroed memory that other devices can be given access to.
    pub fn for_peers(&mut self, bytes: usize) -> Result<Address> {
        let address = self.allocate_alone(bytes)?;
        driver!(result::memset_d8_async(address, 0, bytes, self.stream))?;
        self.synchronize().map(|()| address)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        // Within the heap a sanitizer could not see a read past the end of a buffer.
        if cfg!(test) { self.allocate_alone(bytes) } else { self.heap.allocate(self.device, bytes) }
    }

    fn allocate_alone(&mut self, bytes: usize) -> Result<Address> {
        let address =
            driver!(result::malloc_sync(bytes.max(1))).map_err(|error| out_of_memory(error, bytes))?;
        Ok(self.allocations.push_mut((address, bytes)).0)
    }

    /// Memory for kernels to write, zeroed, between guard regions.
    pub fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let start = self.allocate(bytes + 2 * GUARD_BYTES)? + GUARD_BYTES as Address;
        driver!(result::memset_d8_async(start, 0, bytes, self.stream))?;
        for guard in [start - GUARD_BYTES as Address, start + bytes as Address] {
            driver!(result::memset_d8_async(guard, GUARD, GUARD_BYTES, self.stream))?;
            self.guards.push(guard);
        }
        Ok(start)
    }

    pub fn upload<T: bytemuck::NoUninit>(&mut self, values: &[T]) -> Result<Address> {
        let address = self.allocate(size_of_val(values))?;
        self.write(address, values).map(|()| address)
    }

    pub fn read<T: bytemuck::Pod>(&self, address: Address, values: &mut [T]) -> Result<()> {
        driver!(result::memcpy_dtoh_async(values, address, self.stream))?;
        self.synchronize()
    }

    pub fn write<T: bytemuck::NoUninit>(&self, address: Address, values: &[T]) -> Result<()> {
        driver!(result::memcpy_htod_async(address, values, self.stream))?;
        self.synchronize()
    }

    pub fn pinned(&mut self, words: usize) -> Result<Pinned> {
        let bytes = 4 * words.max(1);
        let start = driver!(result::malloc_host(
            bytes,
            sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE
        ))
        .map_err(|error| out_of_memory(error, bytes))?;
        // SAFETY: that many bytes were just allocated.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Pinned { start: self.pinned.push_mut(start).cast(), words })
    }

    /// Queues a copy between any two of device and pinned memory.
    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        Ok(driver!(sys::cuMemcpyAsync(to, from, bytes, self.stream)).result()?)
    }

    /// The same for `width` words of each of `rows` rows. Each side is an address and a pitch.
    pub fn copy_rows(
        &self,
        to: (Address, usize),
        from: (Address, usize),
        rows: usize,
        width: usize,
    ) -> Result<()> {
        let (rows, width) = if [to.1, from.1] == [width; 2] { (1, rows * width) } else { (rows, width) };
        let row = |(start, pitch): (Address, usize), row: usize| start + (4 * row * pitch) as Address;
        (0..rows).try_for_each(|index| self.copy(row(to, index), row(from, index), 4 * width))
    }

    /// Queues the writing of one word.
    pub fn fill(&self, address: Address, word: u32) -> Result<()> {
        Ok(driver!(sys::cuMemsetD32Async(address, word, 1, self.stream)).result()?)
    }

    pub fn synchronize(&self) -> Result<()> {
        Ok(driver!(result::stream::synchronize(self.stream))?)
    }

    pub fn event(&mut self) -> Result<Event> {
        Ok(*self.events.push_mut(Event(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?)))
    }

    pub fn record(&self, event: Event) -> Result<()> {
        Ok(driver!(result::event::record(event.0, self.stream))?)
    }

    pub fn wait(&self, event: Event, patience: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        while let Some(patience) = patience
            && driver!(sys::cuEventQuery(event.0)) == CUresult::CUDA_ERROR_NOT_READY
        {
            if start.elapsed() > patience {
                return Err(Error::Device(format!("a step has not ended after {patience:?}")));
            }
            std::thread::yield_now();
        }
        Ok(driver!(result::event::synchronize(event.0))?)
    }

    /// Makes kernels ready to launch, compiling those that are new.
    pub fn load(&mut self, kernels: impl IntoIterator<Item = Kernel>) -> Result<()> {
        let new: Vec<_> = kernels.into_iter().filter(|kernel| !self.functions.contains_key(kernel)).collect();
        let (nvrtc, target) = (Nvrtc::get()?, self.target);
        let cubins = new.par_iter().map(|kernel| nvrtc.cubin(kernel, &target)).collect::<Result<Vec<_>>>()?;
        new.into_iter().zip(cubins).try_for_each(|(kernel, cubin)| self.load_cubin(kernel, &cubin))
    }

    fn load_cubin(&mut self, kernel: Kernel, cubin: &[u8]) -> Result<()> {
        use sys::CUfunction_attribute::*;
        let _capture = CAPTURE.lock();
        let module = *self.modules.push_mut(driver!(result::module::load_data(cubin.as_ptr().cast()))?);
        let function = driver!(result::module::get_function(
            module,
            CString::new(kernel.name).expect("a name holds no NUL")
        ))?;
        let set =
            |attribute, value| driver!(result::function::set_function_attribute(function, attribute, value));
        set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes as i32)?;
        // Kernels can share a processor only if they divide its memory alike.
        set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, kernel.carveout as i32)?;
        self.functions.insert(kernel, function);
        Ok(())
    }

    /// Queues a kernel whose one parameter is `argument`. If `dependent`, it may start before the last has ended.
    pub fn launch(&self, kernel: &Kernel, grid: [usize; 3], argument: &[u8], dependent: bool) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: kernel.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_bytes as u32,
            hStream: self.stream,
            attrs: &mut attribute,
            numAttrs: (dependent && self.target.dependent_launch).into(),
        };
        let mut parameters = [argument.as_ptr().cast_mut().cast()];
        Ok(driver!(sys::cuLaunchKernelEx(
            &config,
            self.functions[kernel],
            parameters.as_mut_ptr(),
            null_mut()
        ))
        .result()?)
    }

    /// Records what `queue` launches, without running it.
    pub fn capture(&mut self, queue: impl FnOnce(&Self) -> Result<()>) -> Result<Graph> {
        let _capture = CAPTURE.lock();
        driver!(result::stream::begin_capture(
            self.stream,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED
        ))?;
        let queued = queue(self);
        let recording = driver!(result::stream::end_capture(self.stream));
        let (recording, mut graph) = (queued.and(recording.map_err(Error::from))?, null_mut());
        let instantiated = driver!(sys::cuGraphInstantiateWithFlags(&mut graph, recording, 0));
        driver!(result::graph::destroy(recording))?;
        instantiated.result()?;
        self.graphs.push(Graph(graph));
        driver!(result::graph::upload(graph, self.stream))?;
        Ok(Graph(graph))
    }

    pub fn replay(&self, graph: Graph) -> Result<()> {
        Ok(driver!(result::graph::launch(graph.0, self.stream))?)
    }

    #[cfg(test)]
    pub fn guards_intact(&self) -> bool {
        let mut bytes = [0; GUARD_BYTES];
        self.guards.iter().all(|&guard| self.read(guard, &mut bytes).is_ok() && bytes == [GUARD; GUARD_BYTES])
    }
}

fn out_of_memory(error: DriverError, bytes: usize) -> Error {
    if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Error::OutOfMemory { bytes } } else { error.into() }
}

impl Drop for Gpu {
    /// After a device fault each call fails, and releasing the context is what frees everything.
    fn drop(&mut self) {
        let _capture = CAPTURE.lock();
        self.bind().and_then(|()| self.synchronize()).ok();
        self.graphs.iter().for_each(|graph| _ = driver!(result::graph::exec_destroy(graph.0)));
        self.events.iter().for_each(|event| _ = driver!(result::event::destroy(event.0)));
        self.modules.iter().for_each(|&module| _ = driver!(result::module::unload(module)));
        self.allocations.iter().for_each(|&(address, _)| _ = driver!(result::free_sync(address)));
        self.heap.free();
        self.pinned.iter().for_each(|&start| _ = driver!(result::free_host(start)));
        _ = driver!(result::stream::destroy(self.stream));
        _ = driver!(result::primary_ctx::release(self.device));
    }
}
