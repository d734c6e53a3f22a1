//! Device memory that is handed out end to end. The driver would round each allocation up to 2 MiB, which over a
//! model's matrices comes to hundreds of them.

use cudarc::driver::sys;

use super::{Address, driver, out_of_memory};
use crate::Result;

/// Addresses cost nothing until memory is mapped to them.
const ADDRESSES: usize = 1 << 39;
const ALIGNMENT: usize = 1024;

#[derive(Default)]
pub(super) struct Heap {
    start: Address,
    used: usize,
    /// The end of each piece that is mapped.
    ends: Vec<usize>,
}

impl Heap {
    pub fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn allocate(&mut self, device: sys::CUdevice, bytes: usize) -> Result<Address> {
        if self.start == 0 {
            driver!(sys::cuMemAddressReserve(&mut self.start, ADDRESSES, 0, 0, 0)).result()?;
        }
        let end = (self.used + bytes).next_multiple_of(ALIGNMENT);
        if end > self.bytes() {
            self.grow(device, end - self.bytes())?;
        }
        Ok(self.start + std::mem::replace(&mut self.used, end) as Address)
    }

    fn grow(&mut self, device: sys::CUdevice, bytes: usize) -> Result<()> {
        let location =
            sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device };
        let kind = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            // SAFETY: zero means none for each of the other fields.
            ..unsafe { std::mem::zeroed() }
        };
        let (mut page, mut piece, at) = (0, 0, self.start + self.bytes() as Address);
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        driver!(sys::cuMemGetAllocationGranularity(&mut page, &kind, least)).result()?;
        let bytes = bytes.next_multiple_of(page);
        driver!(sys::cuMemCreate(&mut piece, bytes, &kind, 0))
            .result()
            .map_err(|error| out_of_memory(error, bytes))?;
        // The mapping keeps the memory alive.
        let mapped = driver!(sys::cuMemMap(at, bytes, 0, piece, 0)).result();
        driver!(sys::cuMemRelease(piece)).result().and(mapped)?;
        self.ends.push(self.bytes() + bytes);
        let access = sys::CUmemAccessDesc {
            location,
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        Ok(driver!(sys::cuMemSetAccess(at, bytes, &access, 1)).result()?)
    }

    /// No work that uses the memory may be in flight.
    pub fn free(&mut self) {
        while let Some(end) = self.ends.pop() {
            _ = driver!(sys::cuMemUnmap(self.start + self.bytes() as Address, end - self.bytes()));
        }
        if self.start != 0 {
            _ = driver!(sys::cuMemAddressFree(self.start, ADDRESSES));
        }
    }
}
