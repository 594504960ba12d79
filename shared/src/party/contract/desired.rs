//! What one issuer wants at one connection.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::keys::Fingerprint;
use keywell_model::manifest::{Grant, Manifest};
use keywell_model::stack::Stack;
use keywell_model::state::{Resources, Revocation};
use keywell_model::{Name, Problem, Reason, Result};

use super::{Info, Rules};

/// One issuer at one connection.
pub(crate) struct Scope<'a> {
    pub stack: &'a Stack,
    pub issuer: &'a Name,
    pub url: &'a str,
    pub connection: &'a Name,
    /// How every marker here begins. It differs by connection, so that two connections to one
    /// party leave each other's objects be.
    pub marker: String,
    /// `None` in a teardown.
    pub manifest: Option<&'a Manifest>,
    /// In a teardown: the last manifest, whose `deletionPolicy` may not have reached the party.
    pub last_manifest: Option<&'a Manifest>,
    /// Whether keywell, rather than someone else, answers for the documents at `url`.
    pub owns_url: bool,
    pub recorded: &'a Resources,
    pub key_removal: Option<KeyRemoval>,
    pub revoked: &'a BTreeMap<Fingerprint, Revocation>,
    pub now: Timestamp,
}

/// When a key last left the issuer's URL.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeyRemoval {
    pub at: Timestamp,
    /// When one was last revoked, which is no later.
    pub revoked_at: Option<Timestamp>,
}

/// One identity, as the manifest wants it at a party.
pub(crate) struct Desired<P: Rules> {
    pub name: Name,
    /// The pattern for a token's `sub`.
    pub subject: String,
    pub grant: Grant<P::Settings>,
    /// The SSM names of the identity's secret outputs, at whichever party.
    pub secrets: Vec<String>,
}

/// The identities that the manifest wants at a connection to `party`, by name.
pub(crate) fn desired<P: Rules>(
    scope: &Scope<'_>,
    party: &Name,
    info: fn(&Name) -> Info,
) -> Result<Vec<Desired<P>>> {
    let Resources { party: recorded, identities, shared, .. } = scope.recorded;
    // Another party would show none of what is recorded, which would so seem to be gone.
    if let Some(recorded) = recorded.as_ref().filter(|&recorded| recorded != party)
        && (!identities.is_empty() || shared.is_some())
    {
        return Err(Problem::new(
            Reason::InvalidConnection,
            format!("the connection is to {party}, and the issuer still has objects at {recorded}"),
            format!("point it at {recorded} again, and give {party} a connection of its own"),
        ));
    }
    let mut all = Vec::new();
    for (name, identity) in scope.manifest.iter().flat_map(|manifest| &manifest.identities) {
        let Some(grant) = identity.grants.at(scope.connection) else { continue };
        if grant.party != *party {
            return Err(Problem::new(
                Reason::InvalidConnection,
                format!(
                    "the connection is to {party}, and the manifest uses it for {}",
                    grant.party
                ),
                "name another connection in the manifest",
            ));
        }
        let secrets = identity.grants.iter().filter_map(|grant| {
            let field = info(&grant.party).secret_output?;
            Some(grant.parameter(&scope.stack.name, scope.issuer, name, field))
        });
        all.push(Desired {
            name: name.clone(),
            subject: identity.subject(),
            grant: grant.parse()?,
            secrets: secrets.collect(),
        });
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use keywell_model::state::Ownership;
    use serde_json::json;

    use super::*;
    use crate::party::contract::testing::Scene;
    use crate::party::vault::Vault;

    #[test]
    fn a_connection_changes_its_party_only_when_nothing_is_left_there() {
        let mut scene = Scene::new("vault", json!({}));
        scene.recorded.party = Some(Name::literal("tailscale"));
        let refusal = |scene: &Scene| {
            desired::<Vault>(&scene.scope(), &Name::literal("vault"), |_| Info::default()).err()
        };
        assert_eq!(refusal(&scene), None);
        scene.record("app", "id", Ownership::Owned);
        assert_eq!(refusal(&scene).unwrap().reason, Reason::InvalidConnection);
    }
}
