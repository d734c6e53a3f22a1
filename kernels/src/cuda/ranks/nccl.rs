//! NCCL, for ranks on one host. It only carries each rank's rows to the others, so that they are added in the same
//! order as on any other route.
//!
//! The library is loaded here and not by cudarc, which panics if it is missing and does not try its installed name.

use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use libloading::Library;

use crate::cuda::driver::{Address, Gpu};
use crate::{Error, Result};

/// `ncclUniqueId`.
pub type Id = [u32; 32];

const FLOAT: c_int = 7;
const SET_UP: Duration = Duration::from_secs(30);

/// NCCL listens without authentication, and by default on the LAN. Before `main` no other thread can be reading
/// the environment.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static KEEP_TO_LOOPBACK: extern "C" fn() = {
    extern "C" fn set() {
        if std::env::var_os("NCCL_SOCKET_IFNAME").is_none() {
            // SAFETY: there is one thread.
            unsafe { std::env::set_var("NCCL_SOCKET_IFNAME", "lo") }
        }
    }
    set
};

// SAFETY: the name is NVIDIA's library, which is safe to initialise.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libnccl.so.2") }.ok());

macro_rules! call {
    ($name:literal, $($argument:expr => $kind:ty),*) => {{
        let library = LIBRARY.as_ref().ok_or_else(|| Error::Unavailable("NCCL was not found".into()));
        // SAFETY: the signatures are those of nccl.h, and each pointer is valid for as long as NCCL needs it.
        let function = library.and_then(|library| unsafe { library.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name) }
            .map_err(|error| Error::Unavailable(error.to_string())));
        // SAFETY: as above.
        function.and_then(|function| match unsafe { function($($argument),*) } {
            0 => Ok(()),
            code => Err(Error::Device(format!("{} failed with code {code}", $name))),
        })
    }};
}

#[repr(C)]
struct ByValue(Id);

pub struct Nccl {
    communicator: usize,
    rank: usize,
    /// Each rank's rows, one after the other.
    pub rows: Address,
    /// The owner of that memory.
    pub(super) gpu: Gpu,
}

// SAFETY: it is used by one thread at a time, which binds the context first.
unsafe impl Send for Nccl {}

impl Nccl {
    pub fn is_present() -> bool {
        LIBRARY.is_some()
    }

    pub fn id() -> Result<Id> {
        let mut id = [0; 32];
        call!("ncclGetUniqueId", &raw mut id => *mut Id).map(|()| id)
    }

    /// Every rank calls this with the first one's `id`. NCCL would wait for ever for one that does not, so it
    /// connects on a thread that can be left behind.
    pub fn join(ordinal: usize, id: Id, rank: usize, ranks: usize, bytes: usize) -> Result<Self> {
        let connect = move || {
            let mut gpu = Gpu::open(ordinal)?;
            let (rows, mut communicator) = (gpu.for_peers(ranks * bytes)?, 0);
            call!("ncclCommInitRank", &raw mut communicator => *mut usize, ranks as c_int => c_int,
                ByValue(id) => ByValue, rank as c_int => c_int)?;
            let nccl = Self { communicator, rank, rows, gpu };
            nccl.all_gather(&nccl.gpu, bytes / 4).and_then(|()| nccl.gpu.synchronize()).map(|()| nccl)
        };
        let (sender, joined) = mpsc::channel();
        std::thread::spawn(move || sender.send(connect()).ok());
        joined.recv_timeout(SET_UP).unwrap_or_else(|_| Err(Error::Device("NCCL did not connect".into())))
    }

    /// Queues in `gpu`'s stream the passing round of so many values from each rank.
    pub(super) fn all_gather(&self, gpu: &Gpu, values: usize) -> Result<()> {
        let own = self.rows + (4 * values * self.rank) as Address;
        call!("ncclAllGather", own => Address, self.rows => Address, values => usize, FLOAT => c_int,
            self.communicator => usize, gpu.stream() => *mut c_void)
    }
}

impl Drop for Nccl {
    /// This also ends kernels that are waiting for a rank that has gone.
    fn drop(&mut self) {
        self.gpu.bind().and_then(|()| call!("ncclCommAbort", self.communicator => usize)).ok();
    }
}
