//! Compiles kernels with NVRTC, and keeps the results on disk.
//!
//! The library is loaded here and not by cudarc, which panics if it is missing and does not know CUDA 13's name.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;

use super::codebooks;
use super::tiling::{Kernel, Target};
use crate::{Error, Result};

const LIBRARIES: &[&str] = &[
    "libnvrtc.so.12",
    "libnvrtc.so.13",
    "/usr/local/cuda/lib64/libnvrtc.so",
    "nvrtc64_120_0.dll",
    "nvrtc64_130_0.dll",
];

/// Each file in `device/` by name, as `build.rs` lists them.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/device.rs"));

/// The files, and a header with the model crate's lookup tables.
static SOURCES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    static TABLES: LazyLock<String> = LazyLock::new(codebooks::header);
    [FILES, &[("tables.cuh", &TABLES)]].concat()
});

type Program = *mut c_void;
type Texts = *const *const c_char;

pub(super) struct Nvrtc(Library);

/// Calls a function of the library, and gives its status.
macro_rules! call {
    ($nvrtc:expr, $name:literal, $($argument:expr => $kind:ty),*) => {{
        let function = $nvrtc.0.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name.as_bytes());
        function.map_err(|error| Error::Unavailable(format!("NVRTC is damaged: {error}")))?($($argument),*)
    }};
}

fn c_texts<'a>(texts: impl Iterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> =
        texts.map(|text| CString::new(text).expect("sources and options hold no NUL")).collect();
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    (owned, pointers)
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: LazyLock<Option<Nvrtc>> = LazyLock::new(|| {
            // SAFETY: these names are NVIDIA's library, which is safe to initialise.
            LIBRARIES.iter().find_map(|&name| unsafe { Library::new(name) }.ok().map(Nvrtc))
        });
        NVRTC.as_ref().ok_or_else(|| {
            Error::Unavailable(
                "CUDA's run-time compiler (libnvrtc.so.12 or .13) was not found; install the CUDA toolkit, or run \
                 `pip install nvidia-cuda-nvrtc-cu12` and add its lib folder to LD_LIBRARY_PATH"
                    .into(),
            )
        })
    }

    /// The kernel's machine code, from the cache if it is there and whole.
    pub fn cubin(&self, kernel: &Kernel, target: &Target) -> Result<Vec<u8>> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the signature is that of nvrtc.h.
        unsafe { call!(self, "nvrtcVersion", &raw mut major => *mut c_int, &raw mut minor => *mut c_int) };
        let mut key = blake3::Hasher::new();
        key.update(format!("{major}.{minor} {} {:?}", kernel.name, kernel.options(target)).as_bytes());
        SOURCES.iter().for_each(|(_, source)| _ = key.update(source.as_bytes()));
        let path = cache_folder()
            .map(|folder| folder.join(format!("{}-{}", kernel.name, &key.finalize().to_hex()[..32])));

        let stored = path.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        if let Some((hash, cubin)) = stored.split_first_chunk::<32>()
            && blake3::hash(cubin) == *hash
        {
            return Ok(cubin.to_vec());
        }
        let (cubin, _) = self.compile(kernel, target)?;
        if let Some(Err(error)) = path.map(|path| store(&path, &cubin)) {
            tracing::debug!("a compiled kernel was not cached: {error}");
        }
        Ok(cubin)
    }

    /// The machine code, and the compiler's remarks.
    pub fn compile(&self, kernel: &Kernel, target: &Target) -> Result<(Vec<u8>, String)> {
        let main = CString::new(format!("#include \"{}.cu\"", kernel.name)).expect("a name holds no NUL");
        let (_names, names) = c_texts(SOURCES.iter().map(|source| source.0));
        let (_sources, sources) = c_texts(SOURCES.iter().map(|source| source.1));
        let (_options, options) = c_texts(kernel.options(target).iter().map(String::as_str));
        let (mut program, mut size) = (null_mut(), 0);
        // SAFETY: the signatures are those of nvrtc.h, the texts outlive the calls, and each output buffer has
        // the size that the library has just asked for.
        unsafe {
            call!(self, "nvrtcCreateProgram", &raw mut program => *mut Program, main.as_ptr() => *const c_char,
                c"main.cu".as_ptr() => *const c_char, SOURCES.len() as c_int => c_int, sources.as_ptr() => Texts, names.as_ptr() => Texts);
            let status = call!(self, "nvrtcCompileProgram", program => Program, options.len() as c_int => c_int, options.as_ptr() => Texts);
            call!(self, "nvrtcGetProgramLogSize", program => Program, &raw mut size => *mut usize);
            let mut log = vec![0; size + 1];
            call!(self, "nvrtcGetProgramLog", program => Program, log.as_mut_ptr() => *mut u8);
            size = 0;
            call!(self, "nvrtcGetCUBINSize", program => Program, &raw mut size => *mut usize);
            let mut cubin = vec![0; size];
            call!(self, "nvrtcGetCUBIN", program => Program, cubin.as_mut_ptr() => *mut u8);
            call!(self, "nvrtcDestroyProgram", &raw mut program => *mut Program);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
            if status != 0 || cubin.is_empty() {
                return Err(Error::Device(format!(
                    "NVRTC cannot compile {kernel} for sm_{}; a newer one may: {log}",
                    target.architecture
                )));
            }
            Ok((cubin, log))
        }
    }
}

fn cache_folder() -> Option<PathBuf> {
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(caches.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("tandem/kernels"))
}

/// Writes the hash first, so that a reader can tell a file that is damaged or still being written.
fn store(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(path.parent().expect("it is in the cache folder"))?;
    std::fs::File::create(path)?.write_all(&[blake3::hash(cubin).as_bytes(), cubin].concat())
}
