//! SCRAM (RFC 5802 and 7677) from the server's side, and passwords checked against its
//! credentials. No I/O.
//!
//! Invariant: secrets are compared in constant time. As in Kafka, passwords are not normalized,
//! and there is no channel binding.

use std::{fmt, num::NonZeroU32};

use asof_proto::v1::Refusal;
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use bytes::Bytes;
use ring::{digest::digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use crate::{
    call::invalid,
    wire::{Credential, Mechanism},
};

pub(crate) const MECHANISMS: [Mechanism; 2] = [Mechanism::Sha256, Mechanism::Sha512];
/// What Kafka's brokers accept.
pub(crate) const ITERATIONS_ALLOWED: std::ops::RangeInclusive<u32> = 4096..=16_384;
pub(super) const ITERATIONS: u32 = 8192;
pub(super) const SALT_BYTES: usize = 24;
const MAX_PASSWORD_BYTES: usize = 1024;

pub(crate) fn check_password(password: &str) -> Result<(), Refusal> {
    if (1..=MAX_PASSWORD_BYTES).contains(&password.len()) && !password.contains(char::is_control) {
        return Ok(());
    }
    Err(invalid(format!(
        "a password has 1 to {MAX_PASSWORD_BYTES} bytes and no control characters"
    )))
}

impl Mechanism {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Sha512 { "SCRAM-SHA-512" } else { "SCRAM-SHA-256" }
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
            _ => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        }
    }

    pub(crate) fn key_bytes(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> Bytes {
        let key = hmac::Key::new(self.algorithms().0, key);
        Bytes::copy_from_slice(hmac::sign(&key, message).as_ref())
    }

    fn hash(self, bytes: &[u8]) -> Bytes {
        Bytes::copy_from_slice(digest(self.algorithms().0.digest_algorithm(), bytes).as_ref())
    }
}

impl Credential {
    /// One for each mechanism, with fresh salts. Takes milliseconds.
    pub(crate) fn all_for(password: &str) -> Vec<Self> {
        let derive = |mechanism| {
            let salt = Bytes::copy_from_slice(&rand::random::<[u8; SALT_BYTES]>());
            Self::derive(mechanism, salt, ITERATIONS, password)
        };
        MECHANISMS.map(derive).into()
    }

    fn derive(mechanism: Mechanism, salt: Bytes, iterations: u32, password: &str) -> Self {
        let mut salted = vec![0; mechanism.key_bytes()];
        let rounds = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(mechanism.algorithms().1, rounds, &salt, password.as_bytes(), &mut salted);
        Self::from_salted(mechanism, salt, iterations, &salted)
    }

    pub(crate) fn from_salted(
        mechanism: Mechanism,
        salt: Bytes,
        iterations: u32,
        salted_password: &[u8],
    ) -> Self {
        Self {
            mechanism: mechanism.into(),
            salt,
            iterations,
            stored_key: mechanism.hash(&mechanism.sign(salted_password, b"Client Key")),
            server_key: mechanism.sign(salted_password, b"Server Key"),
        }
    }

    /// Takes milliseconds.
    pub(super) fn is_of(&self, password: &str) -> bool {
        let derived = Self::derive(self.mechanism(), self.salt.clone(), self.iterations, password);
        derived.stored_key.ct_eq(&self.stored_key).into()
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("mechanism", &self.mechanism()).finish_non_exhaustive()
    }
}

/// A client's first message.
pub(crate) struct Hello {
    pub user: String,
    nonce: String,
    header: String,
    bare: String,
}

impl Hello {
    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        let message = str::from_utf8(message).ok()?;
        let (acts_as, bare) =
            message.strip_prefix("n,").or_else(|| message.strip_prefix("y,"))?.split_once(',')?;
        let mut fields = bare.split(',');
        let (name, nonce) =
            (fields.next()?.strip_prefix("n=")?, fields.next()?.strip_prefix("r=")?);
        if nonce.is_empty() || !(acts_as.is_empty() || acts_as.strip_prefix("a=") == Some(name)) {
            return None;
        }
        Some(Self {
            user: name.replace("=2C", ",").replace("=3D", "="),
            nonce: nonce.to_owned(),
            header: message.strip_suffix(bare)?.to_owned(),
            bare: bare.to_owned(),
        })
    }

    /// `nonce` must never have been used, and has no comma.
    pub(super) fn challenge(self, credential: Credential, nonce: &str) -> Challenge {
        let nonce = format!("{}{nonce}", self.nonce);
        let (salt, iterations) = (BASE64.encode(&credential.salt), credential.iterations);
        let message = format!("r={nonce},s={salt},i={iterations}");
        Challenge { hello: self, credential, nonce, message }
    }
}

/// The server's first message, and what is needed to judge the answer.
pub(crate) struct Challenge {
    pub hello: Hello,
    pub message: String,
    pub(super) credential: Credential,
    nonce: String,
}

impl Challenge {
    /// The server's last message, if `answer` proves that the client knows the password.
    pub(super) fn judge(&self, answer: &[u8]) -> Option<String> {
        let (signed, proof) = str::from_utf8(answer).ok()?.rsplit_once(",p=")?;
        let mut fields = signed.split(',');
        let header = BASE64.decode(fields.next()?.strip_prefix("c=")?).ok()?;
        let nonce = fields.next()?.strip_prefix("r=")?;
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let extra = nonce.strip_suffix(&self.nonce)?;
        if header != self.hello.header.as_bytes() || !["", &self.hello.nonce].contains(&extra) {
            return None;
        }
        let Credential { stored_key, server_key, .. } = &self.credential;
        let mechanism = self.credential.mechanism();
        let transcript = format!("{},{},{signed}", self.hello.bare, self.message);
        let signature = mechanism.sign(stored_key, transcript.as_bytes());
        let proof = BASE64.decode(proof).ok().filter(|proof| proof.len() == signature.len())?;
        let client_key: Vec<u8> = proof.iter().zip(&signature).map(|(a, b)| a ^ b).collect();
        bool::from(mechanism.hash(&client_key).ct_eq(stored_key)).then(|| {
            format!("v={}", BASE64.encode(mechanism.sign(server_key, transcript.as_bytes())))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const ANSWER: &str = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,\
                          p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    /// The example in RFC 7677.
    fn challenge(password: &str, nonce: &str) -> Challenge {
        let salt = BASE64.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap().into();
        let credential = Credential::derive(Mechanism::Sha256, salt, 4096, password);
        Hello::parse(b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO").unwrap().challenge(credential, nonce)
    }

    #[test]
    fn the_standards_example_logs_in() {
        let challenge = challenge("pencil", NONCE);
        assert!(challenge.message.ends_with("$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096"));
        let last = challenge.judge(ANSWER.as_bytes()).unwrap();
        assert_eq!(last, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert!(challenge.credential.is_of("pencil") && !challenge.credential.is_of("pencil "));
    }

    #[test]
    fn a_wrong_password_a_replay_and_any_cut_are_refused() {
        assert_eq!(challenge("crayon", NONCE).judge(ANSWER.as_bytes()), None);
        assert_eq!(challenge("pencil", "fresh").judge(ANSWER.as_bytes()), None);
        let challenge = challenge("pencil", NONCE);
        assert!((0..ANSWER.len()).all(|cut| challenge.judge(&ANSWER.as_bytes()[..cut]).is_none()));
    }

    #[test]
    fn a_first_message_names_one_user() {
        let user = |message: &str| Hello::parse(message.as_bytes()).map(|hello| hello.user);
        assert_eq!(user("y,a=a=2Cb=3D2C,n=a=2Cb=3D2C,r=x,more=1").as_deref(), Some("a,b=2C"));
        for bad in ["", "n,,", "n,a=admin,n=ann,r=x", "p=tls-unique,,n=a,r=x", "n,,n=a,r="] {
            assert_eq!(user(bad), None, "{bad}");
        }
    }
}
