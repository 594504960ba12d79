//! Whose an object is, by its marker and by the record.

use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::manifest::{DeletionPolicy, Grant, Manifest};
use keywell_model::state::{Marker, Ownership};

use super::Scope;

/// The identity that an object serves, and on what terms.
pub(crate) struct Owner {
    pub identity: Name,
    pub ownership: Ownership,
    /// Whether the object was made under another of the identity's names.
    pub is_inherited: bool,
}

pub(crate) struct Owners<'a> {
    scope: &'a Scope<'a>,
    /// Identities by their label in a marker, which shortens a long name.
    labelled: BTreeMap<Name, &'a Name>,
}

impl Owners<'_> {
    /// `None` for a foreign object.
    pub(crate) fn of(&self, id: &str, marker: &str) -> Option<Owner> {
        let scope = self.scope;
        let recorded = scope.recorded.with_id(id);
        let (name, mut ownership) = match Marker::parse(&scope.marker, marker) {
            Some(Marker { label, ownership }) => {
                (self.labelled.get(&label).map_or(label, |&name| name.clone()), ownership)
            }
            // Another issuer's marker outweighs a record, which may be a restored one.
            None if Marker::is_anyones(marker) => return None,
            None => recorded.map(|(name, resource)| (name.clone(), resource.ownership))?,
        };
        let mut identity = scope.lineage.name_of(&name);
        // Where the three disagree on whether to keep the object, it is kept.
        if let Some((recorded_for, resource)) = recorded {
            ownership = ownership.max(resource.ownership);
            if resource.is_renamed || scope.grant(scope.manifest, identity).is_none() {
                identity = recorded_for;
            }
        }
        if let Some(grant) = scope.grant(scope.last_manifest, identity) {
            ownership = ownership.max(asked_ownership(grant));
        }
        Some(Owner { identity: identity.clone(), ownership, is_inherited: *identity != name })
    }
}

impl Scope<'_> {
    pub(crate) fn owners(&self) -> Owners<'_> {
        let manifests = self.last_manifest.iter().chain(&self.manifest);
        let names = (self.recorded.objects().map(|(name, _)| name))
            .chain(self.lineage.renamed.keys())
            .chain(self.lineage.replaced.iter().map(|it| &it.former))
            .chain(manifests.flat_map(|manifest| manifest.identities.keys()));
        Owners { scope: self, labelled: names.map(|name| (Marker::label(name), name)).collect() }
    }

    /// Whether an object is worth reading in full: it is recorded, or marked as the issuer's.
    pub(crate) fn may_own(&self, id: &str, marker: &str) -> bool {
        marker.starts_with(&self.marker) || self.recorded.with_id(id).is_some()
    }

    /// The issuer's other connection that a marker is of. Both then lead to the same server.
    pub(crate) fn sibling(&self, marker: &str) -> Option<&Name> {
        let mut others = self.connections.iter().filter(|&other| other != self.connection);
        others.find(|other| marker.starts_with(&self.stack.connection_marker(self.issuer, other)))
    }

    /// The terms on which the identity had this object at a connection that it has left for this one.
    pub(super) fn brought_along(&self, identity: &Name, marker: &str) -> Option<Ownership> {
        let former = self.sibling(marker)?;
        let marker = Marker::parse(&self.stack.connection_marker(self.issuer, former), marker)?;
        let grants = &self.manifest?.identities.get(identity)?.grants;
        (marker.label == Marker::label(identity) && grants.at(former).is_none())
            .then_some(marker.ownership)
    }

    pub(crate) fn is_wanted(&self, connection: &Name) -> bool {
        self.manifest.is_some_and(|manifest| manifest.uses(connection))
    }

    fn grant<'m>(&self, manifest: Option<&'m Manifest>, identity: &Name) -> Option<&'m Grant> {
        manifest?.grant(identity, self.connection)
    }
}

pub(super) fn asked_ownership<S>(grant: &Grant<S>) -> Ownership {
    match (&grant.adopt, grant.deletion_policy) {
        (Some(_), _) => Ownership::Adopted,
        (None, DeletionPolicy::Retain) => Ownership::Retained,
        (None, DeletionPolicy::Delete) => Ownership::Owned,
    }
}
