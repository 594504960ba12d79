//! What became of identities that have left the manifest.
//!
//! It is kept apart from the manifest because a party may be down for longer than a `renamedFrom`
//! stays in the file.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::manifest::Manifest;

/// Leads from a former name to an identity of the manifest in force.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// The identity has the former one's objects.
    pub renamed: BTreeMap<Name, Name>,
    pub replaced: BTreeSet<Succession>,
    /// Identities, each with a connection whose entry has left its list with none in its place.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped: BTreeSet<(Name, Name)>,
}

/// The heir gets an object of its own, and the former identity's at this connection waits for that.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Succession {
    pub former: Name,
    pub connection: Name,
    pub heir: Name,
}

impl Lineage {
    pub fn is_empty(&self) -> bool {
        self.renamed.is_empty() && self.replaced.is_empty() && self.dropped.is_empty()
    }

    /// What an identity is called by now.
    pub fn name_of<'a>(&'a self, identity: &'a Name) -> &'a Name {
        self.renamed.get(identity).unwrap_or(identity)
    }

    /// Whose object may succeed the identity's at a connection, best first. An object that already
    /// waited for a move when its identity was replaced has no heir at its own connection.
    pub fn heirs<'a>(&'a self, identity: &'a Name, connection: &Name) -> Vec<&'a Name> {
        let all = self.replaced.iter().filter(|it| it.former == *identity);
        let here = all.clone().filter(|it| it.connection == *connection).map(|it| &it.heir);
        here.chain([identity]).chain(all.map(|it| &it.heir)).collect()
    }

    /// The lineage once `manifest` is in force, which makes these replacements.
    #[must_use]
    pub fn under(&self, manifest: &Manifest, replaced: BTreeSet<Succession>) -> Self {
        let identities = &manifest.identities;
        let renames = identities
            .iter()
            .filter_map(|(name, identity)| Some((identity.renamed_from.clone()?, name.clone())));
        let step = Self { renamed: renames.collect(), replaced, dropped: BTreeSet::new() };
        let named =
            |it: &Succession| Succession { former: step.name_of(&it.former).clone(), ..it.clone() };
        let mut next = Self { replaced: step.replaced.iter().map(named).collect(), ..step.clone() };
        for (former, heir) in &self.renamed {
            next.renamed.entry(former.clone()).or_insert(step.name_of(heir).clone());
            let inherited = step.replaced.iter().filter(|it| it.former == *heir);
            next.replaced
                .extend(inherited.map(|it| Succession { former: former.clone(), ..it.clone() }));
        }
        for Succession { former, connection, heir } in &self.replaced {
            let mut heirs = step.heirs(heir, connection).into_iter().map(|it| step.name_of(it));
            if let Some(heir) = heirs.find(|&it| identities.contains_key(it)) {
                let [former, connection, heir] =
                    [step.name_of(former), connection, heir].map(Name::clone);
                next.replaced.insert(Succession { former, connection, heir });
            }
        }
        next.renamed
            .retain(|old, new| !identities.contains_key(old) && identities.contains_key(new));
        next.replaced.retain(|Succession { former, connection, heir }| {
            identities.contains_key(heir) && manifest.grant(former, connection).is_none()
        });
        let dropped =
            self.dropped.iter().map(|(identity, at)| (step.name_of(identity).clone(), at.clone()));
        next.dropped = dropped
            .filter(|(it, at)| identities.contains_key(it) && manifest.grant(it, at).is_none())
            .collect();
        next
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn after(edits: &[Value]) -> Value {
        let lineage = edits.iter().fold(Lineage::default(), |lineage, identities| {
            let manifest = json!({"version": 1, "name": "home", "identities": identities});
            lineage.under(&serde_json::from_value(manifest).unwrap(), BTreeSet::new())
        });
        json!(lineage.renamed)
    }

    #[test]
    fn a_rename_outlasts_its_line_and_the_next_rename() {
        let edits = [
            json!({"b": {"renamedFrom": "a"}}),
            json!({"b": {}}),
            json!({"c": {"renamedFrom": "b"}}),
        ];
        assert_eq!(after(&edits), json!({"a": "c", "b": "c"}));
    }

    #[test]
    fn a_former_name_is_forgotten_once_it_is_used_again_or_its_heir_goes() {
        let rename = json!({"b": {"renamedFrom": "a"}});
        assert_eq!(after(&[rename.clone(), json!({"a": {}, "b": {}})]), json!({}));
        assert_eq!(after(&[rename, json!({})]), json!({}));
    }
}
