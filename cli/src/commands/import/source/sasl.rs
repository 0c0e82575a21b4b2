//! SASL from the client's side: PLAIN, and SCRAM (RFC 5802 and 7677). No I/O.
//!
//! Invariant: a SCRAM login succeeds only if the broker has proved that it knows the password too.

use std::{num::NonZeroU32, ops::RangeInclusive};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ring::{digest::digest, hmac, pbkdf2};

/// Fewer would make the password cheap to guess, and more would let a broker stall the import.
const ITERATIONS: RangeInclusive<u32> = 4096..=1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Mechanism {
    #[value(name = "PLAIN")]
    Plain,
    #[value(name = "SCRAM-SHA-256")]
    ScramSha256,
    #[value(name = "SCRAM-SHA-512")]
    ScramSha512,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
        }
    }
}

pub struct Credentials {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: String,
}

/// The last message that a broker must send.
pub struct Proof {
    key: hmac::Key,
    transcript: String,
}

impl Credentials {
    pub fn first_message(&self, nonce: &str) -> String {
        match self.mechanism {
            Mechanism::Plain => format!("\0{}\0{}", self.user, self.password),
            _ => format!("n,,{}", self.bare(nonce)),
        }
    }

    fn bare(&self, nonce: &str) -> String {
        format!("n={},r={nonce}", self.user.replace('=', "=3D").replace(',', "=2C"))
    }

    /// SCRAM's answer to the broker's challenge.
    pub fn answer(&self, nonce: &str, challenge: &[u8]) -> Result<(String, Proof), &'static str> {
        const MALFORMED: &str = "its SCRAM challenge is malformed";
        let challenge = str::from_utf8(challenge).map_err(|_| MALFORMED)?;
        let mut fields = challenge.split(',');
        let mut field = |name| fields.next().and_then(|it| it.strip_prefix(name)).ok_or(MALFORMED);
        let (joint_nonce, salt, rounds) = (field("r=")?, field("s=")?, field("i=")?);
        if !joint_nonce.starts_with(nonce) {
            return Err("its SCRAM challenge is for another login");
        }
        let salt = BASE64.decode(salt).map_err(|_| MALFORMED)?;
        let rounds = rounds.parse().ok().filter(|rounds| ITERATIONS.contains(rounds));
        let rounds = rounds.and_then(NonZeroU32::new);
        let rounds = rounds.ok_or("it asks for too few or too many SCRAM iterations")?;

        let (mac, stretch) = match self.mechanism {
            Mechanism::ScramSha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
            _ => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        };
        let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(mac, key), text.as_bytes());
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(stretch, rounds, &salt, self.password.as_bytes(), &mut salted);
        let unproven = format!("c=biws,r={joint_nonce}");
        let transcript = format!("{},{challenge},{unproven}", self.bare(nonce));
        let client_key = sign(&salted, "Client Key");
        let stored_key = digest(mac.digest_algorithm(), client_key.as_ref());
        let signature = sign(stored_key.as_ref(), &transcript);
        let proof: Vec<_> =
            client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        let key = hmac::Key::new(mac, sign(&salted, "Server Key").as_ref());
        Ok((format!("{unproven},p={}", BASE64.encode(proof)), Proof { key, transcript }))
    }
}

impl Proof {
    pub fn check(&self, message: &[u8]) -> Result<(), &'static str> {
        let text = message.strip_prefix(b"v=").and_then(|it| it.split(|&byte| byte == b',').next());
        let signature = text.and_then(|text| BASE64.decode(text).ok()).unwrap_or_default();
        hmac::verify(&self.key, self.transcript.as_bytes(), &signature)
            .map_err(|_| "it did not prove that it knows the password")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const JOINT: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";

    fn user() -> Credentials {
        Credentials {
            mechanism: Mechanism::ScramSha256,
            user: "user".into(),
            password: "pencil".into(),
        }
    }

    #[test]
    fn the_exchange_is_that_of_rfc_7677() {
        assert_eq!(user().first_message(NONCE), format!("n,,n=user,r={NONCE}"));
        let challenge = format!("{JOINT},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096");
        let (answer, proof) = user().answer(NONCE, challenge.as_bytes()).unwrap();
        assert_eq!(
            answer,
            format!("c=biws,{JOINT},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=")
        );
        assert_eq!(proof.check(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="), Ok(()));
        for wrong in ["", "v=", "e=other-error", "v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="] {
            assert!(proof.check(wrong.as_bytes()).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_bad_challenge_gets_no_answer() {
        let own = [",s=AA==,i=1", ",s=AA==,i=99999999", ",s=*,i=4096", ""]
            .map(|it| format!("{JOINT}{it}"));
        for bad in own.iter().map(String::as_str).chain(["", "r=other,s=AA==,i=4096"]) {
            assert!(user().answer(NONCE, bad.as_bytes()).is_err(), "{bad}");
        }
    }
}
