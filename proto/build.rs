//! Compiles the `.proto` files with protox, so that no `protoc` is needed.

use std::{collections::BTreeSet, env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let paths = fs::read_dir("proto/asof/v1")?.map(|entry| entry.map(|entry| entry.path()));
    let sources = paths.collect::<Result<BTreeSet<_>, _>>()?;
    let files = protox::compile(sources, ["proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .skip_debug([".asof.v1.SetPasswordRequest"])
        .compile_fds(files)?;
    Ok(())
}
