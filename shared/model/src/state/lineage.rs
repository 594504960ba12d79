//! What became of identities that have left the manifest.
//!
//! It is kept apart from the manifest because a party may be down for longer than a `renamedFrom`
//! stays in the file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::manifest::Manifest;

/// Both maps lead from a former name to an identity of the manifest in force.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// The identity has the former one's objects.
    pub renamed: BTreeMap<Name, Name>,
    /// The identity gets objects of its own, and the former one's wait for those.
    pub replaced: BTreeMap<Name, Name>,
}

impl Lineage {
    pub fn is_empty(&self) -> bool {
        self.renamed.is_empty() && self.replaced.is_empty()
    }

    /// What an identity is called by now.
    pub fn name_of<'a>(&'a self, identity: &'a Name) -> &'a Name {
        self.renamed.get(identity).unwrap_or(identity)
    }

    /// The lineage once `manifest` is in force, which replaces these identities.
    #[must_use]
    pub fn under(&self, manifest: &Manifest, replacements: BTreeMap<Name, Name>) -> Self {
        let identities = &manifest.identities;
        let renames = identities
            .iter()
            .filter_map(|(name, identity)| Some((identity.renamed_from.clone()?, name.clone())));
        let step = Self { renamed: renames.collect(), replaced: replacements };
        let mut next = step.clone();
        for (former, heir) in self.renamed.iter().chain(&self.replaced) {
            let replacement = step.replaced.get(heir);
            let keeps_objects = self.renamed.contains_key(former) && replacement.is_none();
            let map = if keeps_objects { &mut next.renamed } else { &mut next.replaced };
            map.entry(former.clone()).or_insert(replacement.unwrap_or(step.name_of(heir)).clone());
        }
        for map in [&mut next.renamed, &mut next.replaced] {
            map.retain(|old, new| !identities.contains_key(old) && identities.contains_key(new));
        }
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
            lineage.under(&serde_json::from_value(manifest).unwrap(), BTreeMap::new())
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
