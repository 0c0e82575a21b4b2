//! When certificates expire. No I/O.

use std::time::Duration;

use rustls::{
    CertificateError, Error, RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

/// Later than any date that a certificate can hold.
const END_OF_TIME: Duration = Duration::from_secs(1 << 40);

/// The first time, in seconds since the Unix epoch, at which a certificate in `pem` expires.
pub(super) fn first_expiry(pem: &[u8]) -> Option<u64> {
    CertificateDer::pem_slice_iter(pem).flatten().filter_map(|it| expiry(&it)).min()
}

/// rustls gives the date only in a refusal, and looks at it before anything else.
fn expiry(certificate: &CertificateDer<'_>) -> Option<u64> {
    let parsed = ParsedCertificate::try_from(certificate).ok()?;
    let (roots, at) = (RootCertStore::empty(), UnixTime::since_unix_epoch(END_OF_TIME));
    match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], at, &[]) {
        Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
            Some(not_after.as_secs())
        }
        _ => None,
    }
}
