//! `asof certs`: an authority and a node's certificate, for those who have no other source.
//!
//! Invariant: an authority that exists is never replaced, and only its owner can read a key.

use std::{
    fs,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{failure::Failure, output::say, serve::DEFAULT_PEER_NAME};

const AUTHORITY_NAME: &str = "Asof authority";
const AUTHORITY_DAYS: u32 = 3650;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

const AFTER_HELP: &str = "\
Writes ca.crt, ca.key, tls.crt and tls.key. Every node can use the same tls.crt and tls.key, for
clients and for peers. Give clients ca.crt, and keep ca.key away from the nodes. Running it again
renews the certificate under the same authority, and nodes pick it up without a restart.

Example:
  asof certs tls --host a.example.com --host b.example.com --host 10.0.0.3
  asof serve --data d --tls-cert tls/tls.crt --tls-key tls/tls.key --peer-tls-ca tls/ca.crt";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Certs {
    /// The directory to write to, created if it is missing
    dir: PathBuf,

    /// A name or an IP address that clients reach a node at; *.example.com is allowed
    #[arg(long = "host", value_name = "NAME", value_delimiter = ',', value_parser = parse_name)]
    #[arg(default_value = "localhost,127.0.0.1,::1")]
    hosts: Vec<String>,

    /// The name that marks a node's certificate, as `serve` is given it
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PEER_NAME, value_parser = parse_name)]
    peer_tls_name: String,

    /// How long the certificate lasts
    #[arg(long, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u32).range(1..=i64::from(AUTHORITY_DAYS)))]
    days: u32,
}

fn parse_name(text: &str) -> Result<String, String> {
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let is_valid = text.parse::<std::net::IpAddr>().is_ok()
        || text.strip_prefix("*.").unwrap_or(text).split('.').all(is_label);
    is_valid.then(|| text.to_owned()).ok_or_else(|| "it is not a DNS name or an IP address".into())
}

/// Valid from a day ago, for the sake of slow clocks.
fn params(name: &str, hosts: Vec<String>, days: u32) -> anyhow::Result<CertificateParams> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed()?;
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (now - DAY, now + DAY * days);
    Ok(params)
}

/// Replaces the file at once, so that a node never reads half of it.
fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let written = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path).map_err(|error| error.error)
    };
    written().map(drop).with_context(|| format!("cannot write {path:?}"))
}

impl Certs {
    pub fn run(self) -> Result<(), Failure> {
        let (dir, hosts) = (self.dir.clone(), self.hosts.join(", "));
        self.make()?;
        say(format_args!("Wrote tls.crt and tls.key in {dir:?}, signed by ca.crt, for {hosts}."));
        Ok(())
    }

    fn make(self) -> anyhow::Result<()> {
        let issuer = self.authority()?;
        let Self { dir, mut hosts, peer_tls_name, days } = self;
        hosts.push(peer_tls_name);
        let mut node = params("Asof node", hosts, days)?;
        node.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        node.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        node.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = node.signed_by(&key, &issuer)?;
        write(&dir.join("tls.key"), &key.serialize_pem(), 0o600)?;
        write(&dir.join("tls.crt"), &certificate.pem(), 0o644)
    }

    fn authority(&self) -> anyhow::Result<Issuer<'static, KeyPair>> {
        let dir = &self.dir;
        fs::create_dir_all(dir).with_context(|| format!("cannot create {dir:?}"))?;
        let (cert_path, key_path) = (dir.join("ca.crt"), dir.join("ca.key"));
        let mut authority = params(AUTHORITY_NAME, Vec::new(), AUTHORITY_DAYS)?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        if !["ca.crt", "ca.key", "tls.crt", "tls.key"].iter().any(|name| dir.join(name).exists()) {
            let key = KeyPair::generate()?;
            write(&key_path, &key.serialize_pem(), 0o600)?;
            write(&cert_path, &authority.self_signed(&key)?.pem(), 0o644)?;
            return Ok(Issuer::new(authority, key));
        }
        let read = |path: &Path| {
            fs::read_to_string(path).with_context(|| format!("cannot renew without {path:?}"))
        };
        let (cert, key) = (read(&cert_path)?, KeyPair::from_pem(&read(&key_path)?).ok());
        match key.filter(|key| is_own_authority(&cert, key)) {
            Some(key) => Ok(Issuer::new(authority, key)),
            None => bail!("ca.crt and ca.key in {dir:?} are not a pair that `asof certs` made"),
        }
    }
}

/// Whether the first certificate in `pem` has the authority's name and this key.
fn is_own_authority(pem: &str, key: &KeyPair) -> bool {
    let Ok(der) = CertificateDer::from_pem_slice(pem.as_bytes()) else { return false };
    let has = |part: &[u8]| memchr::memmem::find(&der, part).is_some();
    has(AUTHORITY_NAME.as_bytes()) && has(key.public_key_raw())
}
