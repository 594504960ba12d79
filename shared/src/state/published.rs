//! `publish`'s record: the keyring that it worked from, and what the public URL served.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Keyring, Record, Repair};
use crate::Problem;
use crate::keys::{Fingerprint, PublicKey};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Published {
    pub format: u32,
    /// A whole copy, so that `register` works from one consistent object.
    pub keyring: Keyring,
    /// Why the documents are not served as they should be.
    pub problem: Option<Problem>,
    /// Whether the keyring's URL has ever passed the anonymous check.
    pub was_served: bool,
    /// By `kid`: the keys that have been served without a known break.
    pub sightings: BTreeMap<String, Sighting>,
    /// In a teardown: the documents are gone.
    pub withdrawn: bool,
    pub repairs: Vec<Repair>,
}

impl Record for Published {
    const PREFIX: &'static str = "state/published/";
}

impl Published {
    /// Since when `key` has been served.
    pub(crate) fn seen_at(&self, key: &PublicKey) -> Option<Timestamp> {
        let sighting = self.sightings.get(key.kid())?;
        (&sighting.fingerprint == key.fingerprint()).then_some(sighting.at)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sighting {
    pub fingerprint: Fingerprint,
    pub at: Timestamp,
}
