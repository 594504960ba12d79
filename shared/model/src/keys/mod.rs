//! Public signing keys, and the files in which people have them.

mod asn1;
pub mod discovery;
mod file;
mod fingerprint;
mod jwk;
mod pem;
mod private;
mod public;
mod terms;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::file::KeyFile;
pub use self::fingerprint::Fingerprint;
pub use self::private::holds_private_material;
pub use self::public::PublicKey;
pub use self::terms::{NodeSource, Terms};
use crate::{Problem, Reason, Result, text};

/// The JWS algorithms with which Kubernetes signs. Each follows from the type of the key.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Algorithm {
    Rs256,
    Es256,
    Es384,
    Es512,
}

impl Algorithm {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A JSON Web Key Set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeySet {
    pub keys: Vec<PublicKey>,
}

impl KeySet {
    /// AWS STS reads 100 RSA and 100 EC keys.
    const MAX_SERVED: usize = 200;

    /// Reads the key set that an issuer serves, as a verifier would: a key that is of no use for
    /// checking a token is skipped, and there may be none.
    pub fn from_served(bytes: &[u8]) -> Result<Self> {
        let keys = Self::members(bytes)?.into_iter().flat_map(serde_json::from_value);
        Ok(Self { keys: keys.collect() })
    }

    /// The algorithms that an issuer may sign with, going by the key set that it serves. Verifiers
    /// know more of them than keywell publishes keys for.
    pub fn served_algorithms(bytes: &[u8]) -> BTreeSet<String> {
        Self::members(bytes).iter().flatten().filter_map(jwk::algorithm).collect()
    }

    /// Reads a key set that keywell is to serve from now on, and so must be able to keep whole.
    pub fn take_over(bytes: &[u8]) -> Result<Self> {
        let refuse = |number: usize, why: &str| {
            let hint = "keywell would drop it; once no token needs it, remove it from the key set";
            invalid(format!("key {number} {why}"), hint)
        };
        let mut keys: Vec<PublicKey> = Vec::new();
        for (number, member) in (1..).zip(Self::members(bytes)?) {
            match jwk::read(&member) {
                Ok(Entry::Key(key)) if keys.contains(&key) => {}
                Ok(Entry::Key(key)) if keys.iter().any(|other| other.kid() == key.kid()) => {
                    return Err(refuse(number, "has the key ID of another"));
                }
                Ok(Entry::Key(key)) => keys.push(key),
                Ok(Entry::Skipped(why)) => return Err(refuse(number, why)),
                Err(problem) => return Err(refuse(number, &format!("is unusable: {problem}"))),
            }
        }
        Ok(Self { keys })
    }

    fn members(bytes: &[u8]) -> Result<Vec<Value>> {
        let document: Value = serde_json::from_str(&text::decode(bytes)).unwrap_or_default();
        let Some(members) = document["keys"].as_array() else {
            return Err(invalid(
                "the reply is not a JSON object with a list of `keys`",
                "check that `jwks_uri` names the issuer's key set",
            ));
        };
        let (count, limit) = (members.len(), Self::MAX_SERVED);
        if count > limit {
            let message = format!("the key set has {count} keys; the limit is {limit}");
            let hint = "remove the keys that no longer sign";
            return Err(Problem::new(Reason::LimitExceeded, message, hint));
        }
        Ok(members.clone())
    }
}

/// One well-formed item of a key file.
enum Entry {
    Key(PublicKey),
    /// Why it cannot verify a token, as a predicate: "is a symmetric key".
    Skipped(&'static str),
}

fn invalid(message: impl AsRef<str>, hint: impl AsRef<str>) -> Problem {
    Problem::new(Reason::InvalidKeys, message, hint)
}

fn damaged(message: impl AsRef<str>) -> Problem {
    invalid(message, "copy the original file again, whole and unedited")
}
