//! TLS and credentials.
//!
//! Invariant: a password is sent only over TLS, and `Debug` never shows it.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use tonic::{
    Request, Status,
    metadata::{Ascii, MetadataValue},
    service::Interceptor,
    transport::{Certificate, ClientTlsConfig, Endpoint, Uri},
};

use crate::Error;

/// What a [`ClientBuilder`](crate::ClientBuilder) has been told.
#[derive(Clone, Default)]
pub(crate) struct Login {
    pub ca_pem: Option<Vec<u8>>,
    pub server_name: Option<String>,
    pub credentials: Option<(String, String)>,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.credentials.as_ref().map(|(user, _)| user);
        let mut login = f.debug_struct("Login");
        login.field("tls", &self.ca_pem.is_some()).field("user", &user).finish_non_exhaustive()
    }
}

impl Login {
    pub fn check(self) -> Result<(Tls, Authorization), Error> {
        let invalid = |message: &str| Err(Error::InvalidInput(message.to_owned()));
        let Some(pem) = self.ca_pem else {
            return match (self.credentials, self.server_name) {
                (None, None) => Ok((Tls(None), Authorization(None))),
                _ => invalid("credentials and a server name need TLS: give a CA to trust"),
            };
        };
        let pem = pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&pem);
        if !String::from_utf8_lossy(pem).contains("-----BEGIN CERTIFICATE-----") {
            return invalid("the CA is not a PEM certificate");
        }
        let mut config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem));
        if let Some(name) = self.server_name {
            config = config.domain_name(name);
        }
        let header = match self.credentials {
            Some((user, _)) if user.contains(':') => return invalid("a user's name has no ':'"),
            Some((user, password)) => {
                let basic =
                    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
                let mut header: MetadataValue<Ascii> = basic.parse().expect("base64 is ASCII");
                header.set_sensitive(true);
                Some(header)
            }
            None => None,
        };
        Ok((Tls(Some(config)), Authorization(header)))
    }
}

pub(crate) struct Tls(Option<ClientTlsConfig>);

impl Tls {
    /// Fails if the CA is damaged, or no certificate could have the server's name.
    pub fn endpoint(&self, server: &Uri) -> Result<Endpoint, Error> {
        let Some(config) = &self.0 else { return Ok(Endpoint::from(server.clone())) };
        let address = server.authority().map_or("", |authority| authority.as_str());
        let endpoint = Endpoint::from_shared(format!("https://{address}"));
        endpoint.and_then(|endpoint| endpoint.tls_config(config.clone())).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::InvalidInput(format!("cannot use TLS with {address}: {cause}"))
        })
    }
}

/// Adds the credentials to every call.
#[derive(Clone)]
pub(crate) struct Authorization(Option<MetadataValue<Ascii>>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use crate::Client;

    #[test]
    fn a_password_is_neither_shown_nor_sent_in_the_clear() {
        let builder = Client::builder(["localhost:1"]).credentials("ann", "hunter2");
        assert!(!format!("{builder:?}").contains("hunter2"));
        assert!(builder.build().unwrap_err().to_string().contains("need TLS"));
        let request =
            asof_proto::v1::SetPasswordRequest { password: "hunter2".into(), ..Default::default() };
        assert!(!format!("{request:?}").contains("hunter2"));
    }
}
