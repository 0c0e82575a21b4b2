//! The flags that say how to reach a Kafka cluster.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsConnector;

use super::{
    connection::Dialer,
    sasl::{Credentials, Mechanism},
};
use crate::{failure::Failure, output::say, secret, values::parse_duration};

/// Where Debian, Red Hat, SUSE, and Alpine and macOS keep the authorities that they trust.
const SYSTEM_AUTHORITIES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(clap::Args)]
#[command(next_help_heading = "The Kafka cluster")]
pub struct SourceOptions {
    /// Some of its brokers
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', required = true, value_parser = address)]
    pub(super) source: Vec<String>,

    /// How long it may go without answering
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    source_timeout: Duration,

    /// Connect over TLS, and trust this system's authorities
    #[arg(long)]
    source_tls: bool,

    /// Connect over TLS, and trust the authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    source_tls_ca: Option<PathBuf>,

    /// Connect over TLS, and show the certificate in this PEM file
    #[arg(long, value_name = "FILE", requires = "source_tls_key")]
    source_tls_cert: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "source_tls_cert")]
    source_tls_key: Option<PathBuf>,

    /// Log in as this user, by SASL
    #[arg(long, value_name = "NAME")]
    source_user: Option<String>,

    /// A file that holds the user's password [default: the variable ASOF_SOURCE_PASSWORD]
    #[arg(long, value_name = "FILE", requires = "source_user")]
    source_password_file: Option<PathBuf>,

    /// How to log in
    #[arg(
        long,
        value_name = "NAME",
        value_enum,
        ignore_case = true,
        default_value = "SCRAM-SHA-512"
    )]
    source_mechanism: Mechanism,
}

fn address(text: &str) -> Result<String, &'static str> {
    match text.trim().rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.trim().into())
        }
        _ => Err("it must be HOST:PORT"),
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&secret::read_small(path)?).collect();
    found
        .ok()
        .filter(|it| !it.is_empty())
        .ok_or_else(|| format!("{path:?} has no PEM certificates"))
}

impl SourceOptions {
    pub(super) fn dialer(&self) -> Result<Dialer, Failure> {
        let uses_tls =
            self.source_tls || self.source_tls_ca.is_some() || self.source_tls_cert.is_some();
        let tls = uses_tls.then(|| self.tls()).transpose().map_err(Failure::usage)?;
        let mut credentials = None;
        if let Some(user) = self.source_user.clone() {
            let (file, mechanism) = (self.source_password_file.as_deref(), self.source_mechanism);
            let password = secret::password(file, "--source-password-file", "ASOF_SOURCE_PASSWORD");
            credentials =
                Some(Credentials { mechanism, user, password: password.map_err(Failure::usage)? });
            if mechanism == Mechanism::Plain && !uses_tls {
                say("warning: without --source-tls, PLAIN sends the password in the clear");
            }
        }
        Ok(Dialer { tls, credentials, timeout: self.source_timeout })
    }

    #[allow(deprecated, reason = "it lacks post-quantum key exchange, as the nodes do")]
    fn tls(&self) -> Result<TlsConnector, String> {
        let system = || SYSTEM_AUTHORITIES.iter().map(PathBuf::from).find(|path| path.exists());
        let named =
            self.source_tls_ca.clone().or_else(|| env::var_os("SSL_CERT_FILE").map(Into::into));
        let path = named
            .or_else(system)
            .ok_or("this system trusts no authorities: give --source-tls-ca")?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&path)?);
        let builder =
            ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let builder =
            builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        let builder = builder.with_root_certificates(roots);
        let config = match (&self.source_tls_cert, &self.source_tls_key) {
            (Some(chain), Some(path)) => {
                let key = PrivateKeyDer::from_pem_slice(&secret::read_small(path)?);
                let key = key.map_err(|_| format!("{path:?} has no unencrypted PEM key"))?;
                let config = builder.with_client_auth_cert(certificates(chain)?, key);
                config.map_err(|error| format!("cannot use {chain:?} with {path:?}: {error}"))?
            }
            _ => builder.with_no_client_auth(),
        };
        Ok(Arc::new(config).into())
    }
}
