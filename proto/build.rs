//! Compiles the `.proto` files with protox, so that no `protoc` is needed.

use std::{collections::BTreeSet, env, error::Error, fs, path::PathBuf};

use prost::Message;
use tonic_prost_build::FileDescriptorSet;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let paths = fs::read_dir("proto/asof/v1")?.map(|entry| entry.map(|entry| entry.path()));
    let sources = paths.collect::<Result<BTreeSet<_>, _>>()?;
    let files = protox::compile(sources, ["proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;
    fs::write(out.join("shapes.rs"), shapes(&files))?;
    tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
        .skip_debug([".asof.v1.SetPasswordRequest"])
        .compile_fds(files)?;
    Ok(())
}

/// An implementation of `codec::Shape` for each message.
fn shapes(files: &FileDescriptorSet) -> String {
    // The entries of a map are the only nested types.
    let top_level = |name: &str| {
        name.strip_prefix(".asof.v1.").filter(|name| !name.contains('.')).map(str::to_owned)
    };
    let services = files.file.iter().flat_map(|file| &file.service);
    let methods = services.flat_map(|service| &service.method);
    let requests: BTreeSet<_> = methods.filter_map(|it| top_level(it.input_type())).collect();
    let mut code = String::new();
    for message in files.file.iter().flat_map(|file| &file.message_type) {
        let mut fields = String::new();
        for field in &message.field {
            let inner = match top_level(field.type_name()) {
                Some(name) => format!("<v1::{name} as Shape>::FIELDS"),
                None => "&[]".to_owned(),
            };
            let shape = match (field.label().as_str_name(), field.r#type().as_str_name()) {
                ("LABEL_REPEATED", "TYPE_MESSAGE" | "TYPE_STRING" | "TYPE_BYTES") => {
                    format!("List({inner})")
                }
                ("LABEL_REPEATED", _) => "Numbers".to_owned(),
                (_, "TYPE_MESSAGE") => format!("Message({inner})"),
                _ => continue,
            };
            fields += &format!("({}, Field::{shape}),", field.number());
        }
        let (name, is_request) = (message.name(), requests.contains(message.name()));
        code += &format!(
            "impl Shape for v1::{name} {{
                const IS_REQUEST: bool = {is_request};
                const FIELDS: &'static [(u32, Field)] = &[{fields}];
            }}\n"
        );
    }
    code
}
