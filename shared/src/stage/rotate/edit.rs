//! What a new manifest does to the objects of the one in force.

use std::collections::BTreeSet;

use keywell_model::Name;
use keywell_model::manifest::{Identity, Manifest};
use keywell_model::state::Succession;

use super::draft::Draft;

/// What one identity has at one connection.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{identity}/{connection}")]
pub(crate) struct Object {
    pub identity: Name,
    pub connection: Name,
}

impl Object {
    pub(super) fn new(identity: &Name, connection: &Name) -> Self {
        Self { identity: identity.clone(), connection: connection.clone() }
    }
}

pub(super) struct Edit<'a> {
    pub manifest: &'a Manifest,
    /// `None` if it is lost. Nothing is then known of subjects and parties.
    in_force: Option<&'a Manifest>,
    pub before: BTreeSet<Object>,
    pub removed: BTreeSet<Object>,
    added: BTreeSet<Object>,
}

impl<'a> Edit<'a> {
    pub(super) fn new(draft: &'a Draft, manifest: &'a Manifest) -> Self {
        let in_force = draft.keyring.manifest();
        let before = in_force.map_or_else(|| draft.traces.objects.clone(), objects);
        let after = objects(manifest);
        let (mut removed, mut added) = (&before - &after, &after - &before);
        added.retain(|new| {
            let former = manifest.identities[&new.identity].renamed_from.as_ref();
            !former.is_some_and(|former| removed.remove(&Object::new(former, &new.connection)))
        });
        let mut edit = Self { manifest, in_force, before, removed, added };

        // Going back to what is still in service, from what never was, loses nothing.
        let is_undone = |old: &Object| {
            let renamed = &draft.keyring.lineage.renamed;
            let successor = || edit.moves_of(old).next().or_else(|| edit.look_alike(old));
            !draft.in_service.contains(old)
                && successor().is_some_and(|new| {
                    draft.in_service.contains(new) && !renamed.contains_key(&new.identity)
                })
        };
        edit.removed = edit.removed.iter().filter(|old| !is_undone(old)).cloned().collect();
        edit
    }

    /// The same identity's new objects at other connections to the same party.
    pub(super) fn moves_of(&self, old: &Object) -> impl Iterator<Item = &Object> {
        let party = self.party_before(old);
        self.added.iter().filter(move |new| {
            let identity = &self.manifest.identities[&new.identity];
            (new.identity == old.identity || identity.renamed_from.as_ref() == Some(&old.identity))
                && identity.grants.at(&new.connection).is_some_and(|it| Some(&it.party) == party)
        })
    }

    fn party_before(&self, old: &Object) -> Option<&Name> {
        Some(&self.identity_before(old)?.grants.at(&old.connection)?.party)
    }

    /// The objects that go while another identity gains their like.
    pub(super) fn look_alikes(&self) -> BTreeSet<Succession> {
        let pair = |old: &Object| {
            let Object { identity: heir, connection } = self.look_alike(old)?.clone();
            Some(Succession { former: old.identity.clone(), connection, heir })
        };
        self.removed.iter().filter_map(pair).collect()
    }

    /// The objects that go from an identity which keeps others at their party, and gains none there.
    pub(super) fn dropped(&self) -> BTreeSet<(Name, Name)> {
        let is_dropped = |old: &&Object| {
            let party = self.party_before(old);
            let grants = self
                .manifest
                .identities
                .get(&old.identity)
                .into_iter()
                .flat_map(|it| it.grants.iter());
            let mut alike =
                grants.filter(|it| party.is_none_or(|party| *party == it.party)).peekable();
            alike.peek().is_some()
                && alike
                    .all(|it| !self.added.contains(&Object::new(&old.identity, it.connection())))
        };
        self.removed
            .iter()
            .filter(is_dropped)
            .map(|old| (old.identity.clone(), old.connection.clone()))
            .collect()
    }

    /// Those that neither stay nor are renamed.
    pub(super) fn removed_identities(&self) -> BTreeSet<&Name> {
        self.removed.iter().map(|old| &old.identity).filter(|it| !self.keeps(it)).collect()
    }

    /// Whether an identity stays, under whichever name.
    pub(super) fn keeps(&self, identity: &Name) -> bool {
        let identities = &self.manifest.identities;
        identities.contains_key(identity)
            || identities.values().any(|it| it.renamed_from.as_ref() == Some(identity))
    }

    pub(super) fn had(&self, identity: &Name) -> bool {
        self.before.iter().any(|object| object.identity == *identity)
    }

    fn look_alike(&self, old: &Object) -> Option<&Object> {
        let subjects = self.identity_before(old).map(Identity::subjects);
        self.added.iter().filter(|new| new.connection == old.connection).find(|new| {
            let identity = &self.manifest.identities[&new.identity];
            let adopts = identity.grants.at(&new.connection).is_some_and(|it| it.adopt.is_some());
            let is_alike = |old: &Vec<String>| {
                let new = identity.subjects();
                *old == new || old.iter().any(|subject| new.contains(subject))
            };
            subjects.as_ref().is_none_or(is_alike)
                // That is how one object passes from an identity that stays to another.
                && !(adopts && self.keeps(&old.identity))
        })
    }

    fn identity_before(&self, old: &Object) -> Option<&Identity> {
        self.in_force?.identities.get(&old.identity)
    }
}

fn objects(manifest: &Manifest) -> BTreeSet<Object> {
    manifest.grants().map(|(identity, grant)| Object::new(identity, grant.connection())).collect()
}
