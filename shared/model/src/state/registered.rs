//! `register`'s record: what it has, or is about to have, at each party and in SSM.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Claim, Ownership, Record, Repair, Versioned};
use crate::{Name, Problem};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registered {
    pub format: u32,
    /// The `uid` and `generation` of the keyring that was last worked through.
    pub uid: String,
    pub generation: u64,
    /// A connection is entered before anything is made there, and stays until all of it is gone.
    pub connections: BTreeMap<Name, Resources>,
    /// Parameters are entered before they are written, too.
    pub parameters: BTreeMap<String, Purpose>,
    pub claims: BTreeSet<Claim>,
    pub problem: Option<Problem>,
    /// In a teardown: all trust and all parameters are gone.
    pub cleared: bool,
    pub repairs: Vec<Repair>,
}

impl Versioned for Registered {
    const FORMAT: u32 = 2;

    fn upgrade(&mut self) {
        // Format 1's roles lack their guard, and adding it undoes nobody's change.
        if self.format == 1
            && let Some(roles) = self.connections.get_mut("aws")
        {
            roles.settled = None;
        }
        self.format = Self::FORMAT;
    }
}

impl Record for Registered {
    const PREFIX: &'static str = "state/registered/";
}

/// What one issuer has at one party.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// The party that the connection led to. `None` until it has been reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub party: Option<Name>,
    pub identities: BTreeMap<Name, Resource>,
    /// What the identities have in common, such as a provider or a mount.
    pub shared: Option<Resource>,
    /// A hash of the manifest that was last reached in full. Further changes for it undo drift.
    pub settled: Option<String>,
}

/// Whose output a parameter holds. Both are `None` for one of the issuer's own.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purpose {
    pub identity: Option<Name>,
    pub connection: Option<Name>,
}

impl Purpose {
    pub fn of(identity: &Name, connection: &Name) -> Self {
        Self { identity: Some(identity.clone()), connection: Some(connection.clone()) }
    }
}

/// One object at a party.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    /// The party's own ID, which proves that the object is keywell's if its marker is erased.
    pub id: String,
    #[serde(rename = "tenure")]
    pub ownership: Ownership,
    /// By field.
    pub outputs: BTreeMap<String, String>,
    /// For a party that caches keys for good: keys that had left by then have been seen to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys_as_of: Option<Timestamp>,
}

impl Resource {
    /// `outputs` is a struct of strings, whose fields are the party's outputs.
    pub fn new(id: &str, ownership: Ownership, outputs: impl Serialize) -> Self {
        let outputs = serde_json::from_value(serde_json::json!(outputs)).unwrap_or_default();
        Self { id: id.to_owned(), ownership, outputs, keys_as_of: None }
    }
}
