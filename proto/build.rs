use std::path::PathBuf;

use protox::prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=cluster.proto");
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["cluster.proto"], ["."])?)?;

    println!("cargo::rerun-if-changed=inference.proto");
    let public = protox::compile(["inference.proto"], ["."])?;
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("inference.bin"), public.encode_to_vec())?;
    Ok(tonic_prost_build::configure().boxed(".tandem.v1.TokenizeRequest.prompt.chat").compile_fds(public)?)
}
