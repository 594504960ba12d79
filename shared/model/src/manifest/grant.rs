//! An identity's block for one party. All blocks have some fields in common, and the rest is
//! opaque here: the party parses it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::stack::layout;
use crate::{Name, Problem, Reason, Result};

/// A party's own fields, unparsed.
pub type Settings = Map<String, Value>;

/// One identity at one party.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields, rename = "{S}Grant")]
pub struct Grant<S = Settings> {
    /// The name of the block, which [`Grants`] fills in.
    #[serde(skip, default = "unnamed")]
    pub party: Name,
    /// Where it stands in the block, if that is a list.
    #[serde(skip)]
    position: Option<usize>,
    /// The connection that reaches the party. Default: the party's name.
    connection: Option<Name>,
    /// The ID of an existing object to manage. It is never deleted.
    pub adopt: Option<String>,
    /// What happens to the object when the identity goes.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Other SSM names for the outputs, by field.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
    #[serde(flatten)]
    pub settings: S,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeletionPolicy {
    /// Delete the object.
    #[default]
    Delete,
    /// Leave the object as it is.
    Retain,
}

impl<S> Grant<S> {
    pub fn connection(&self) -> &Name {
        self.connection.as_ref().unwrap_or(&self.party)
    }

    pub fn names_connection(&self) -> bool {
        self.connection.is_some()
    }

    /// Its path in the manifest.
    pub fn path(&self, identity: &Name) -> Vec<String> {
        let block = ["identities", identity.as_str(), self.party.as_str()].map(str::to_owned);
        block.into_iter().chain(self.position.map(|it| it.to_string())).collect()
    }

    /// The SSM name of one output. `stack` is the stack's `Name` parameter.
    pub fn parameter(&self, stack: &str, issuer: &Name, identity: &Name, field: &str) -> String {
        match self.parameters.get(field) {
            Some(custom) => custom.clone(),
            None => layout::output_parameter(stack, issuer, identity, self.connection(), field),
        }
    }
}

impl Grant {
    /// The same grant, with the settings as its party's type.
    pub fn parse<S: DeserializeOwned>(&self) -> Result<Grant<S>> {
        let Self { party, position, connection, adopt, deletion_policy, parameters, settings } =
            self.clone();
        let settings = serde_json::from_value(settings.into()).map_err(|error| {
            let hint = "compare the manifest with `keywell schema`";
            Problem::new(Reason::InvalidManifest, error.to_string(), hint)
        })?;
        Ok(Grant { party, position, connection, adopt, deletion_policy, parameters, settings })
    }
}

/// An identity's grants, in the order of their parties' names. A party's block may be a list, with
/// one for each connection.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Name, Block>", into = "BTreeMap<Name, Block>")]
pub struct Grants(Vec<Grant>);

impl Grants {
    pub fn iter(&self) -> impl Iterator<Item = &Grant> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Grant> {
        self.0.iter_mut()
    }

    pub fn at(&self, connection: &Name) -> Option<&Grant> {
        self.iter().find(|grant| grant.connection() == connection)
    }

    pub fn of_party(&self, party: &Name) -> impl Iterator<Item = &Grant> {
        self.iter().filter(move |grant| grant.party == *party)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Block {
    One(Grant),
    Many(Vec<Grant>),
}

impl From<BTreeMap<Name, Block>> for Grants {
    fn from(blocks: BTreeMap<Name, Block>) -> Self {
        let mut all = Vec::new();
        for (party, block) in blocks {
            let placed = |position, grant| Grant { party: party.clone(), position, ..grant };
            match block {
                Block::One(grant) => all.push(placed(None, grant)),
                Block::Many(grants) => {
                    all.extend((0..).map(Some).zip(grants).map(|(at, it)| placed(at, it)))
                }
            }
        }
        Self(all)
    }
}

impl From<Grants> for BTreeMap<Name, Block> {
    fn from(Grants(all): Grants) -> Self {
        let block = |grants: &[Grant]| match grants {
            [only] if only.position.is_none() => Block::One(only.clone()),
            several => Block::Many(several.to_vec()),
        };
        let by_party = all.chunk_by(|one, next| one.party == next.party);
        by_party.map(|grants| (grants[0].party.clone(), block(grants))).collect()
    }
}

fn unnamed() -> Name {
    Name::literal("unnamed")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_party_may_have_a_grant_at_each_of_several_connections() {
        let block =
            |connection| json!({"connection": connection, "deletionPolicy": "delete", "own": [1]});
        let stored =
            json!({"a": [block("prod"), block("test")], "b": {"deletionPolicy": "retain"}});
        let grants: Grants = serde_json::from_value(stored.clone()).unwrap();
        let places =
            grants.iter().map(|grant| format!("{} at {}", grant.party, grant.connection()));
        assert_eq!(Vec::from_iter(places), ["a at prod", "a at test", "b at b"]);
        assert_eq!(json!(grants), stored);
    }
}
