//! The GPUs that wgpu finds, and how much of their memory is free.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use wgpu::{Backends, DeviceType};

use crate::{Error, Result};

const NVIDIA: u32 = 0x10de;

pub(super) struct Adapter {
    pub raw: wgpu::Adapter,
    pub info: wgpu::AdapterInfo,
    /// As CUDA prints it. Only Vulkan tells it.
    pub uuid: Option<String>,
    /// Likewise.
    pub free_memory: Option<u64>,
}

/// Outside a browser, wgpu's futures are ready at once.
pub(super) fn now<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("a native future is ready"),
    }
}

fn of_api(backends: Backends) -> Vec<Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    (descriptor.backends, descriptor.flags) = (backends, wgpu::InstanceFlags::empty());
    let adapters = now(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    let describe = |raw: wgpu::Adapter| {
        let (uuid, free_memory) = ask_vulkan(&raw).unzip();
        Adapter { info: raw.get_info(), raw, uuid, free_memory }
    };
    adapters.into_iter().map(describe).collect()
}

/// Each GPU once, through the first API that reaches any, and then the software rasterizers.
pub(super) fn all() -> Vec<Adapter> {
    let mut all = Vec::<Adapter>::new();
    for api in [Backends::VULKAN, Backends::METAL, Backends::DX12] {
        if all.iter().all(Adapter::is_software) {
            for adapter in of_api(api) {
                // A card may have two drivers installed.
                if !all.iter().any(|known| known.is_same_card(&adapter)) {
                    all.push(adapter);
                }
            }
        }
    }
    all.sort_by_key(|adapter| (adapter.is_software(), adapter.shares_ram()));
    all
}

pub(super) fn get(ordinal: usize) -> Result<Adapter> {
    let mut all = all();
    if ordinal < all.len() {
        return Ok(all.swap_remove(ordinal));
    }
    let names: Vec<_> =
        (0..).zip(&all).map(|(n, adapter)| format!("wgpu:{n} is {}", adapter.name())).collect();
    Err(Error::Unavailable(match names.is_empty() {
        true => "no Vulkan, Metal or DX12 driver has a device".into(),
        false => format!("there is no such device: {}", names.join(", ")),
    }))
}

/// The ordinals of the GPUs that are worth taking, but for those with one of these UUIDs, which CUDA has.
pub(super) fn beside_cuda(taken: &[String]) -> Vec<usize> {
    // Vulkan loads every driver that is installed, and a software one brings a compiler of 100 MB.
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0", "/dev/kgsl-3d0"];
    if cfg!(target_os = "linux") && !nodes.iter().any(|node| std::path::Path::new(node).exists()) {
        return Vec::new();
    }
    wanted(&all(), taken)
}

pub(super) fn wanted(all: &[Adapter], taken: &[String]) -> Vec<usize> {
    // Vulkan still lists the cards that the user has hidden from CUDA.
    let hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    let is_left = |adapter: &Adapter| match &adapter.uuid {
        _ if adapter.info.vendor != NVIDIA => true,
        Some(uuid) => !hidden && !taken.contains(uuid),
        None => !hidden && taken.is_empty(),
    };
    // An integrated GPU reads the same RAM as the CPU and may use less of it, so only Apple's is taken unasked.
    let helps = |adapter: &Adapter| !adapter.shares_ram() || adapter.info.backend == wgpu::Backend::Metal;
    (0..all.len()).filter(|&ordinal| helps(&all[ordinal]) && is_left(&all[ordinal])).collect()
}

impl Adapter {
    pub fn name(&self) -> String {
        format!("{}, {:?}", self.info.name, self.info.backend)
    }

    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    pub fn shares_ram(&self) -> bool {
        matches!(self.info.device_type, DeviceType::Cpu | DeviceType::IntegratedGpu)
    }

    fn is_same_card(&self, other: &Self) -> bool {
        let bus = &self.info.device_pci_bus_id;
        let same_place = !bus.is_empty() && *bus == other.info.device_pci_bus_id;
        self.uuid.is_some() && (same_place || self.uuid == other.uuid)
    }
}

/// The UUID, and the free bytes of the largest heap on the device. wgpu tells neither.
#[cfg(not(target_vendor = "apple"))]
fn ask_vulkan(adapter: &wgpu::Adapter) -> Option<(String, u64)> {
    use ash::vk;
    // SAFETY: the handles are only asked about themselves, and are not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (shared, capabilities) = (adapter.shared_instance(), adapter.physical_device_capabilities());
    if shared.instance_api_version().min(capabilities.properties().api_version) < vk::API_VERSION_1_1 {
        return None;
    }
    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME);
    let (mut id, mut budget) =
        (vk::PhysicalDeviceIDProperties::default(), vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default());
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut id);
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    let (instance, device) = (shared.raw_instance(), adapter.raw_physical_device());
    // SAFETY: Vulkan 1.1 has both calls, and the device has the extension whose structure is chained.
    unsafe {
        instance.get_physical_device_properties2(device, &mut properties);
        instance.get_physical_device_memory_properties2(device, &mut memory);
    }
    let heaps = memory.memory_properties;
    let local = heaps.memory_heaps_as_slice().iter().enumerate();
    let (index, heap) = local
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size)?;
    let free = match has_budget {
        true => budget.heap_budget[index].saturating_sub(budget.heap_usage[index]),
        // A desktop and its programs may hold the rest.
        false => heap.size / 4 * 3,
    };
    Some((id.device_uuid.iter().map(|byte| format!("{byte:02x}")).collect(), free))
}

#[cfg(target_vendor = "apple")]
fn ask_vulkan(_: &wgpu::Adapter) -> Option<(String, u64)> {
    None
}
