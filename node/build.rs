//! Compiles the node's own messages with protox, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["remote.proto"], ["proto", "../proto/proto"])?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .boxed(".asof.node.Reply.kind.changed")
        .boxed(".asof.node.GroupCall.kind.beat")
        .boxed(".asof.node.DecisionCall.kind.decide")
        .boxed(".asof.node.DocketChange.kind.file")
        .boxed(".asof.node.PointerRecord.decided")
        .skip_debug([".asof.node.Credential"])
        .extern_path(".asof.v1", "::asof_proto::v1")
        .compile_fds(files)?;
    Ok(())
}
