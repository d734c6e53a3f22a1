//! Memory into which the other ranks of this process write from their kernels. See `device/ranks.cuh`.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::Route;
use crate::Result;
use crate::cuda::driver::{Address, Gpu};

/// Each rank holds every inbox of its group, so none is freed while a kernel may still write to it.
pub(super) struct Inbox {
    pub key: u64,
    pub address: Address,
    /// The owner of the memory.
    pub gpu: Gpu,
}

// SAFETY: a shared inbox is only asked for plain values, and dropping it binds its context first.
unsafe impl Send for Inbox {}
// SAFETY: as above.
unsafe impl Sync for Inbox {}

static INBOXES: Mutex<Vec<Weak<Inbox>>> = Mutex::new(Vec::new());

impl Inbox {
    pub fn new(ordinal: usize, route: Route, bytes: usize) -> Result<Arc<Self>> {
        let mut gpu = Gpu::open(ordinal)?;
        let address =
            if route == Route::HostMemory { gpu.pinned(bytes / 4)?.address() } else { gpu.for_peers(bytes)? };
        let inbox = Arc::new(Self { key: fastrand::u64(1..), address, gpu });
        let mut all = INBOXES.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|inbox| inbox.strong_count() > 0);
        all.push(Arc::downgrade(&inbox));
        Ok(inbox)
    }

    /// `None` if it is in another process.
    pub fn find(key: u64) -> Option<Arc<Self>> {
        let all = INBOXES.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter_map(Weak::upgrade).find(|inbox| inbox.key == key)
    }
}
