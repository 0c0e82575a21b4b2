//! A cluster that requires TLS and credentials, set up as the manual says.

use std::{
    fs,
    ops::{Deref, DerefMut},
    path::PathBuf,
};

use asof_client::Client;

use crate::support::{Asof, PATIENCE, TestCluster, asof};

pub const ADMIN: &str = "admin";

/// A user's name and password.
pub type Login<'a> = (&'a str, &'a str);

/// Every password ends in this, so that logs can be searched for them all.
pub const SECRET: &str = "correct horse";

pub fn password(user: &str) -> String {
    format!("{user}: {SECRET}")
}

pub struct Secured(TestCluster);

impl Secured {
    /// A healthy cluster whose nodes also have `flags`.
    #[track_caller]
    pub fn start(size: u32, flags: &[&str]) -> Self {
        let mut this = Self(TestCluster::planned(size));
        asof("certs").arg(this.tls("")).ok();
        fs::write(this.tls("admin.txt"), password(ADMIN) + "\n").unwrap();
        let files = [
            ("--tls-cert", "tls.crt"),
            ("--tls-key", "tls.key"),
            ("--peer-tls-ca", "ca.crt"),
            ("--admin-password-file", "admin.txt"),
        ]
        .map(|(flag, name)| [flag.into(), this.tls(name).into_os_string()]);
        for node in this.nodes_mut() {
            node.spec.flags.extend(files.iter().flatten().cloned());
            node.spec.flags.extend(["--auth"].iter().chain(flags).map(Into::into));
        }
        this.start_all().unwrap();
        this.admin("status --wait").ok();
        this
    }

    /// A file among the certificates.
    pub fn tls(&self, name: &str) -> PathBuf {
        self.dir().join("tls").join(name)
    }

    /// `asof ARGS` as `user`.
    pub fn by(&self, user: &str, args: &str) -> Asof {
        let timeout = if args.contains("--timeout") { "" } else { "--timeout 90s" };
        (self.asof(&format!("{args} {timeout}")).env("ASOF_TLS_CA", self.tls("ca.crt")))
            .env("ASOF_USER", user)
            .env("ASOF_PASSWORD", password(user))
    }

    pub fn admin(&self, args: &str) -> Asof {
        self.by(ADMIN, args)
    }

    /// Creates a user, and gives it each of `rights`, in the words of `asof acl allow`.
    #[track_caller]
    pub fn add_user(&self, user: &str, rights: &[&str]) {
        self.admin(&format!("user create {user} --new-password-file -")).input(password(user)).ok();
        for right in rights {
            self.admin(&format!("acl allow {user} --operation {right}")).ok();
        }
    }

    /// The Rust client, as `user`, of one node and no other.
    pub fn client(&self, id: u32, user: &str) -> Client {
        (Client::builder([&self.node(id).spec.listen]).only_listed_servers(true))
            .tls(fs::read(self.tls("ca.crt")).unwrap())
            .credentials(user, password(user))
            .timeout(PATIENCE)
            .build()
            .unwrap()
    }

    pub fn log(&self, id: u32) -> String {
        fs::read_to_string(&self.node(id).spec.log).unwrap()
    }
}

impl Deref for Secured {
    type Target = TestCluster;

    fn deref(&self) -> &TestCluster {
        &self.0
    }
}

impl DerefMut for Secured {
    fn deref_mut(&mut self) -> &mut TestCluster {
        &mut self.0
    }
}
