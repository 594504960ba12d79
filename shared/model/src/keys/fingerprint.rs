//! The name of a key that follows from the key alone.

use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Serialize;
use serde_with::DeserializeFromStr;

use crate::text::one_line;
use crate::{Problem, Reason};

/// The base64url SHA-256 of a key's SubjectPublicKeyInfo, which Kubernetes uses as its key ID.
///
/// One in 64 begins with `-`, so a command line has to allow that.
#[derive(
    Debug,
    Clone,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    derive_more::Display,
    Serialize,
    DeserializeFromStr,
)]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn of(spki_der: &[u8]) -> Self {
        Self(BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, spki_der)))
    }
}

impl FromStr for Fingerprint {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match BASE64_URL_SAFE_NO_PAD.decode(text) {
            Ok(hash) if hash.len() == SHA256_OUTPUT_LEN => Ok(Self(text.to_owned())),
            _ => Err(Problem::new(
                Reason::InvalidInput,
                format!("`{}` is not a key's fingerprint", one_line(text, 60)),
                "use the 43 characters that `keywell keys list` shows",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_has_one_spelling() {
        let good = format!("-{}", "A".repeat(42));
        assert_eq!(good.parse::<Fingerprint>().unwrap().as_str(), good);
        for bad in [&good[1..], &format!("{good}="), &format!("{}B", &good[..42]), "../x"] {
            assert!(bad.parse::<Fingerprint>().is_err(), "{bad}");
        }
    }
}
