//! What a node that rotates its own key says of its source, beside the keys.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Fingerprint, PublicKey, invalid};
use crate::{Result, text};

/// The source of one node: a key set with one more member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSource {
    pub keys: Vec<PublicKey>,
    #[serde(rename = "keywell")]
    pub terms: Terms,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// By then the node means to have replaced its signing key.
    pub due: Timestamp,
    /// Each is revoked once no source holds it, so no source can revoke another's key.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub leaked: BTreeSet<Fingerprint>,
}

impl Terms {
    /// `None` for any other key file.
    pub fn read(file: &[u8]) -> Result<Option<Self>> {
        let document: Value = serde_json::from_str(&text::decode(file)).unwrap_or_default();
        Option::deserialize(&document["keywell"]).map_err(|_| {
            let hint = "run `keywell node rotate` on that node, which writes the source anew";
            invalid("its member `keywell` is not as a node writes it", hint)
        })
    }
}
