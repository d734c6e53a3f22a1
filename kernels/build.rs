//! Lists the CUDA sources, so that the library can hold them all.

use std::path::{Path, PathBuf};

fn main() -> std::io::Result<()> {
    let variable = |name| PathBuf::from(std::env::var_os(name).expect("cargo sets it"));
    let folder = Path::new("src/cuda/device");
    println!("cargo::rerun-if-changed={}", folder.display());
    let mut entries = Vec::new();
    for file in folder.read_dir()? {
        let name = file?.file_name();
        let path = variable("CARGO_MANIFEST_DIR").join(folder).join(&name);
        entries.push(format!("({name:?}, include_str!({path:?})),"));
    }
    entries.sort();
    std::fs::write(variable("OUT_DIR").join("device.rs"), format!("&[{}]", entries.concat()))
}
