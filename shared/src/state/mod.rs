//! The JSON objects that the stages keep in the control bucket. Each has one writer.
//!
//! Every later release must open these: add fields with defaults, and rename nothing.

#[cfg(test)]
pub(crate) mod compatibility;
mod keyring;
mod published;
mod registered;
mod status;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::keyring::{InputRecord, Key, Phase, Revocation, SIGNER_CACHE, Site};
pub use self::keyring::{Keyring, Lifecycle};
pub(crate) use self::published::{Published, Sighting};
pub(crate) use self::registered::{Holding, Holdings, Purpose, Registered};
pub use self::status::{
    Condition, ConditionType, InputStatus, KeyState, KeyStatus, Outputs, Repair, Status,
};
use crate::{Name, Problem, Reason, Result};

/// The format that this release writes, and the newest that it reads.
pub(crate) const FORMAT: u32 = 1;

/// A state object of which each issuer has one.
pub(crate) trait Record: Serialize + DeserializeOwned {
    const PREFIX: &'static str;

    fn key(issuer: &Name) -> String {
        format!("{}{issuer}.json", Self::PREFIX)
    }
}

/// Parses the state object or status at `key`, refusing one from a later release.
pub fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }
    let corrupt = |error: serde_json::Error| {
        Problem::new(
            Reason::CorruptState,
            format!("{key} is damaged: {error}"),
            "restore its previous version, or delete it so that keywell rebuilds it",
        )
    };
    let Versioned { format } = serde_json::from_slice(bytes).map_err(corrupt)?;
    if format > FORMAT.into() {
        return Err(Problem::new(
            Reason::NewerFormat,
            format!("{key} has format {format}, and this release reads up to {FORMAT}"),
            "upgrade keywell to the release that wrote it",
        ));
    }
    serde_json::from_slice(bytes).map_err(corrupt)
}

/// Indented JSON with a final newline.
pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec_pretty(value).expect("keywell's maps have string keys");
    json.push(b'\n');
    json
}
