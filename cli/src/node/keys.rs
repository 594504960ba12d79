//! A signing key, and the keys that an API server is started with.

use std::fmt;

use keywell_model::keys::{Fingerprint, KeyFile, PublicKey};
use keywell_model::{Problem, Reason, Result, text};
use pem::{EncodeConfig, LineEnding, Pem};
use serde::{Deserialize, Serialize};

use crate::base::{ApiServer, count};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KeyPair {
    pub public: PublicKey,
    pub private_pem: String,
}

impl KeyPair {
    /// RS256, which every party takes.
    pub(super) fn generate() -> Result<Self> {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).map_err(|error| {
            let message = format!("cannot make an RSA key: {error}");
            Problem::new(Reason::Unavailable, message, "the next run tries again")
        })?;
        Self::read(key.serialize_pem().as_bytes())
    }

    /// The first private key of a file, which is the one that an API server signs with.
    pub(super) fn read(file: &[u8]) -> Result<Self> {
        let blocks = pem::parse_many(text::decode(file)).unwrap_or_default();
        let private_pem = blocks.iter().find(|it| it.tag().ends_with("PRIVATE KEY")).map(encode);
        let private_pem = private_pem.ok_or_else(|| {
            let hint = "it has to be the file that the API server signs with";
            Problem::new(Reason::InvalidKeys, "it holds no private key in PEM", hint)
        })?;
        let public = KeyFile::read(private_pem.as_bytes())?.keys.remove(0);
        Ok(Self { public, private_pem })
    }

    pub(super) fn fingerprint(&self) -> &Fingerprint {
        self.public.fingerprint()
    }
}

impl fmt::Debug for KeyPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fingerprint().fmt(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Setup {
    pub signer: KeyPair,
    /// Sorted, and with the signer's.
    pub accepted: Vec<PublicKey>,
    /// Whether the server's flags name keywell's two files, or the distribution's own.
    pub has_flags: bool,
}

impl Setup {
    /// With keywell's flags.
    pub(super) fn new<'a>(
        signer: &KeyPair,
        others: impl IntoIterator<Item = &'a PublicKey>,
    ) -> Self {
        let mut accepted = Vec::from_iter(others.into_iter().cloned());
        accepted.push(signer.public.clone());
        accepted.sort_by(|a, b| a.fingerprint().cmp(b.fingerprint()));
        accepted.dedup_by(|a, b| a.fingerprint() == b.fingerprint());
        Self { signer: signer.clone(), accepted, has_flags: true }
    }

    pub(super) fn fingerprints(&self) -> impl Iterator<Item = &Fingerprint> {
        self.accepted.iter().map(PublicKey::fingerprint)
    }

    pub(super) fn accepts(&self, key: &Fingerprint) -> bool {
        self.fingerprints().any(|accepted| accepted == key)
    }

    pub(super) fn accepted_pem(&self) -> String {
        self.accepted.iter().map(|key| encode(&Pem::new("PUBLIC KEY", key.spki_der()))).collect()
    }

    /// How a server departs from this. It is ready with a wrong key too, and skips a damaged one.
    pub(super) fn difference(&self, server: &ApiServer) -> Option<String> {
        let lacking = self.fingerprints().filter(|key| !server.accepts(key)).count();
        let surplus = server.accepted.iter().filter(|key| !self.accepts(key.fingerprint())).count();
        if server.signer != *self.signer.fingerprint() {
            Some(format!("signs with {}, not {}", server.signer, self.signer.fingerprint()))
        } else if lacking > 0 {
            Some(format!("refuses {} that it should accept", count(lacking, "key")))
        } else {
            (surplus > 0).then(|| format!("accepts {} that it should not", count(surplus, "key")))
        }
    }
}

fn encode(block: &Pem) -> String {
    pem::encode_config(block, EncodeConfig::new().set_line_ending(LineEnding::LF))
}
