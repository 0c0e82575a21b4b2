//! One node under the memory cap, and its answers in one form for every door.
//!
//! Invariant: a node has the topic `t`, with a record at offset 0.

use std::{
    fs,
    io::{self, Read},
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use asof_kafka::ErrorCode;
use asof_proto::v1::{
    AppendRequest, Objection, Refusal, append_response::Outcome, log_client::LogClient,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::Value;
use tonic::{
    Request, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use crate::{
    case::Answer,
    kafka::Kafka,
    socket::{Socket, connect},
    support::{Asof, TestCluster, append_request, asof_under, block_on, eventually, http_agent},
};

/// Of private writable memory, whether it has been touched or not.
pub const CAP_BYTES: usize = 512 << 20;
pub const PASSWORD: &str = "correct horse";
pub const TIMEOUT_MS: u32 = 60_000;

/// A command that runs its arguments under the cap.
fn capped(cap_bytes: usize) -> [String; 4] {
    // The cap counts what the allocator reserves, a gibibyte at a time if left alone, and the
    // threads' stacks, which would depend on the machine.
    let script = format!(
        "ulimit -c 0 && ulimit -d {} && \
         MIMALLOC_ARENA_RESERVE=32MiB TOKIO_WORKER_THREADS=2 exec \"$@\"",
        cap_bytes >> 10
    );
    ["sh".into(), "-c".into(), script, "sh".into()]
}

pub struct Node {
    pub cluster: TestCluster,
    /// Of a node that requires TLS and credentials.
    authority: Option<PathBuf>,
    names: AtomicUsize,
}

impl Node {
    pub fn start(flags: &[&str]) -> Self {
        Self::launch(flags, false, CAP_BYTES)
    }

    /// One with room for a thousand partitions, which reserve more than the cap as they start.
    pub fn roomy() -> Self {
        Self::launch(&[], false, 4 * CAP_BYTES)
    }

    /// One that requires credentials. Every user has [`PASSWORD`].
    pub fn secured(flags: &[&str]) -> Self {
        Self::launch(flags, true, CAP_BYTES)
    }

    fn launch(flags: &[&str], is_secured: bool, cap_bytes: usize) -> Self {
        let mut cluster = TestCluster::planned(1);
        let tls = cluster.dir().join("tls");
        let spec = &mut cluster.node_mut(1).spec;
        spec.prefix = capped(cap_bytes).iter().map(Into::into).collect();
        spec.flags.extend(flags.iter().map(Into::into));
        if is_secured {
            asof_under(&[], "certs").arg(&tls).ok();
            spec.peers.clear();
            spec.flags.extend(["--tls-cert".into(), tls.join("tls.crt").into_os_string()]);
            spec.flags.extend(["--tls-key".into(), tls.join("tls.key").into_os_string()]);
            spec.flags.push("--auth".into());
            spec.env.push(("ASOF_ADMIN_PASSWORD".into(), PASSWORD.into()));
        }
        cluster.start_all().unwrap();
        let authority = is_secured.then(|| tls.join("ca.crt"));
        let node = Self { cluster, authority, names: AtomicUsize::new(0) };
        node.asof("status --wait").ok();
        node.asof("topic create t").ok();
        node.assert_it_serves();
        node
    }

    pub fn assert_it_serves(&self) {
        eventually("a write commits", || self.append(append_request("t", 0, &["alive"])));
    }

    fn proc(&self, file: &str) -> String {
        let pid = self.cluster.node(1).pid().unwrap();
        fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()
    }

    fn proc_number(&self, file: &str, field: &str) -> Option<u64> {
        let text = self.proc(file);
        let rest = text.lines().find_map(|line| line.strip_prefix(field))?;
        rest.split_whitespace().next()?.parse().ok()
    }

    /// In user mode and in the kernel, which counts in hundredths of a second.
    pub fn processor_time(&self) -> Duration {
        let stat = self.proc("stat");
        let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        Duration::from_millis(times.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum())
    }

    /// What counts against the cap.
    pub fn data_bytes(&self) -> u64 {
        self.proc_number("status", "VmData:").expect("the node is dead") << 10
    }

    pub fn cap_bytes(&self) -> Option<u64> {
        self.proc_number("limits", "Max data size")
    }

    /// Lowers the cap to what the node has now.
    pub fn take_away_its_room(&self) {
        let pid = Pid::from_raw(self.cluster.node(1).pid().unwrap().cast_signed());
        let bytes = Some(self.data_bytes());
        prlimit(pid, Resource::Data, Rlimit { current: bytes, maximum: bytes }).unwrap();
    }

    /// A name that nothing on this node has.
    pub fn fresh(&self) -> String {
        format!("n{}", self.names.fetch_add(1, Ordering::Relaxed))
    }

    /// Creates a topic with the options of `asof topic create`, and gives its name.
    pub fn topic(&self, options: &str) -> String {
        let name = self.fresh();
        self.asof(&format!("topic create {name} {options}")).ok();
        name
    }

    /// `asof ARGS` under the cap, as the administrator.
    pub fn asof(&self, args: &str) -> Asof {
        let is_local = args.starts_with("serve") || args.starts_with("dev");
        let timeout = if is_local || args.contains("--timeout") { "" } else { "--timeout 80s" };
        let (name, flags) = args.split_at(args.find(" --").unwrap_or(args.len()));
        let command = asof_under(&capped(CAP_BYTES), &format!("{name} {timeout} {flags}"));
        let command = command.env("ASOF_SERVERS", &self.cluster.node(1).spec.listen);
        let Some(authority) = &self.authority else { return command };
        command
            .env("ASOF_TLS_CA", authority)
            .env("ASOF_USER", "admin")
            .env("ASOF_PASSWORD", PASSWORD)
    }

    pub fn channel(&self) -> Channel {
        let Some(authority) = &self.authority else { return self.cluster.grpc(1).channel };
        let authority = Certificate::from_pem(fs::read(authority).unwrap());
        let tls = ClientTlsConfig::new().ca_certificate(authority).domain_name("localhost");
        let endpoint =
            Endpoint::from_shared(format!("https://{}", self.cluster.node(1).spec.listen));
        block_on(endpoint.unwrap().tls_config(tls).unwrap().connect()).unwrap()
    }

    pub fn append(&self, request: AppendRequest) -> Answer {
        self.append_as("admin", request)
    }

    pub fn append_as(&self, user: &str, request: AppendRequest) -> Answer {
        let mut request = Request::new(request);
        if self.authority.is_some() {
            request.metadata_mut().insert("authorization", basic(user).parse().unwrap());
        }
        appended(call(LogClient::new(self.channel()).append(request))?.outcome)
    }

    pub fn kafka(&self) -> Kafka<Box<dyn Socket>> {
        Kafka::over(connect(&self.cluster.node(1).spec.kafka_listen, self.authority.as_deref()))
    }

    /// Sends a Kafka frame of `head` and `zeros`, for as long as the node reads.
    pub fn frame(&self, kafka: &mut Kafka<Box<dyn Socket>>, head: &[u8], zeros: usize) -> Answer {
        let peer = kafka.socket.tcp().local_addr().unwrap().to_string();
        let size = u32::try_from(head.len() + zeros).unwrap().to_be_bytes();
        let mut frame = size.as_slice().chain(head).chain(io::repeat(0).take(zeros as u64));
        drop(io::copy(&mut frame, &mut kafka.socket));
        if kafka.frame().is_some() {
            return Ok(());
        }
        Err(eventually("the node logs why it closed the connection", || {
            let log = self.cluster.node(1).log_tail(20);
            let line = log.lines().rfind(|line| line.contains(&peer));
            line.map(|line| format!("closed: {line}")).ok_or_else(|| log.clone())
        }))
    }

    /// Sends an HTTP request as it is, for as long as the node reads.
    pub fn http(&self, mut request: impl Read) -> Answer {
        let mut socket = connect(&self.cluster.node(1).spec.http_listen, self.authority.as_deref());
        drop(io::copy(&mut request, &mut socket));
        let mut response = Vec::new();
        drop(socket.read_to_end(&mut response));
        let response = String::from_utf8_lossy(&response);
        match response.split(' ').nth(1) {
            Some("200") => Ok(()),
            status => Err(format!("{}: {response}", status.unwrap_or_default())),
        }
    }

    /// Sends the registry a request such as `GET /subjects`.
    pub fn rest(&self, request: &str, body: &Value) -> Result<Value, String> {
        let (method, path) = request.split_once(' ').unwrap();
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.cluster.node(1).spec.http_listen))
            .header("content-type", "application/json");
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut response = http_agent().run(request.body(body).unwrap()).unwrap();
        let answer: Value = response.body_mut().read_json().unwrap();
        match answer["message"].as_str() {
            Some(message) => Err(format!("{}: {message}", answer["error_code"])),
            None => Ok(answer),
        }
    }
}

/// A user's `Authorization` header.
pub fn basic(user: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{PASSWORD}")))
}

pub fn text(bytes: usize) -> String {
    "x".repeat(bytes)
}

pub fn call<T>(
    sent: impl Future<Output = Result<tonic::Response<T>, Status>>,
) -> Result<T, String> {
    block_on(sent).map(tonic::Response::into_inner).map_err(failed)
}

pub fn failed(status: Status) -> String {
    let plain = || format!("{:?}: {}", status.code(), status.message());
    Refusal::from_status(&status).map_or_else(plain, refused)
}

fn refused(refusal: Refusal) -> String {
    match refusal.registry_code {
        0 => format!("{}: {refusal}", refusal.reason().as_str_name().replace("REASON_", "")),
        code => format!("{code}: {refusal}"),
    }
}

pub fn appended(outcome: Option<Outcome>) -> Answer {
    match outcome {
        Some(Outcome::Committed(_)) => Ok(()),
        Some(Outcome::Refused(refusal)) => Err(refused(refusal)),
        other => Err(format!("{other:?}")),
    }
}

pub fn objected(objection: Option<Objection>) -> Answer {
    objection.map_or(Ok(()), |it| {
        Err(format!("{}: {}", it.ground().as_str_name().replace("GROUND_", ""), it.message))
    })
}

pub fn coded(code: ErrorCode, message: Option<String>) -> Answer {
    match code {
        ErrorCode::NONE => Ok(()),
        code => Err(format!("{code}: {}", message.unwrap_or_default())),
    }
}
