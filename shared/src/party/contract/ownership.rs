//! Which object is whose, and what may go. No party decides any of this for itself.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::manifest::{DeletionPolicy, Grant};
use keywell_model::state::{Marker, Ownership};
use keywell_model::{Name, Problem, Reason, Result};

use super::{Desired, Observed, Planner, Scope};

/// An object at a party, whoever made it.
#[derive(Clone)]
pub(crate) struct Found<O> {
    /// What the party's API and `adopt` know it by.
    pub address: String,
    /// What the record knows it by. Where it can, this tells it from a later one at its address.
    pub id: String,
    /// The text in the place where a marker would be.
    pub marker: String,
    /// How a message names it.
    pub title: String,
    /// An error if it could not be read, and so is not known to be gone.
    pub object: Result<O>,
}

pub(crate) struct Pairing<'a, P: Planner> {
    pub scope: &'a Scope<'a>,
    pub shared: &'a P::Shared,
    pub desired: &'a [Desired<P>],
    /// For each desired identity: its object, or why it can have none.
    pub pairs: BTreeMap<&'a Name, Result<Pair<'a, P>>>,
    pub removals: Vec<Removal<'a, P>>,
    /// Objects that are not desired and could not be read, each with its identity if that is known.
    pub unreadable: Vec<(Option<Name>, &'a Problem)>,
    /// The addresses of all that was found and is not deleted, foreign objects included.
    pub staying: BTreeSet<&'a str>,
}

/// A desired identity, and the object that may serve it.
pub(crate) struct Pair<'a, P: Planner> {
    pub scope: &'a Scope<'a>,
    pub shared: &'a P::Shared,
    pub desired: &'a Desired<P>,
    /// Its address and itself. `None` if it is to be created.
    pub current: Option<(&'a str, &'a P::Object)>,
    pub ownership: Ownership,
    /// What the object is to carry.
    pub marker: String,
}

/// An object of keywell's that no identity has a use for.
pub(crate) struct Removal<'a, P: Planner> {
    pub identity: Name,
    pub address: &'a str,
    pub object: &'a P::Object,
    pub disposal: Disposal,
    /// Whether the identity is moving to another object, which has to be in service first.
    pub awaits_successor: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Disposal {
    Delete,
    /// The object stays, without its marker.
    Release,
}

/// Pairs what is desired with what was found.
pub(crate) fn pair<'a, P: Planner>(
    scope: &'a Scope<'a>,
    desired: &'a [Desired<P>],
    Observed { shared, found }: &'a Observed<P>,
) -> Pairing<'a, P> {
    let addresses: BTreeMap<&Name, Option<String>> =
        desired.iter().map(|desired| (&desired.name, P::address(scope, desired))).collect();
    let named: BTreeSet<&String> = addresses.values().flatten().collect();
    let owners = scope.owners();
    let objects = Vec::from_iter(found.iter().map(|it| (it, owners.of(&it.id, &it.marker))));

    let (mut pairs, mut in_use) = (BTreeMap::new(), BTreeSet::new());
    for desired in desired {
        let name = &desired.name;
        let object = match &addresses[name] {
            Some(address) if in_use.contains(address) => {
                pairs.insert(name, Err(named_twice(address)));
                continue;
            }
            Some(address) => objects.iter().find(|(found, _)| found.address == *address),
            // Of duplicates, the recorded one stays: its ID is what workloads are set up with.
            None => (objects.iter())
                .filter(|(found, _)| !named.contains(&found.address))
                .filter(|(_, owner)| owner.as_ref().is_some_and(|owner| owner.identity == *name))
                .min_by_key(|(found, _)| !scope.records(name, &found.id)),
        };
        in_use.extend(addresses[name].clone().or(object.map(|(found, _)| found.address.clone())));
        pairs.insert(name, take(scope, shared, desired, object));
    }

    let (mut removals, mut unreadable) = (Vec::new(), Vec::new());
    let mut staying: BTreeSet<_> = found.iter().map(|found| found.address.as_str()).collect();
    for (found, owner) in objects.into_iter().filter(|(it, _)| !in_use.contains(&it.address)) {
        let object = match &found.object {
            Ok(object) => object,
            Err(problem) => {
                unreadable.push((owner.map(|owner| owner.identity), problem));
                continue;
            }
        };
        let Some(Owner { identity, ownership }) = owner else { continue };
        // A create whose reply was lost leaves a second object, which nobody has heard of.
        let is_duplicate = matches!(addresses.get(&identity), Some(None))
            && ownership != Ownership::Adopted
            && !scope.records(&identity, &found.id);
        let disposal = if ownership == Ownership::Owned || is_duplicate {
            staying.remove(found.address.as_str());
            Disposal::Delete
        } else if found.marker.starts_with(&scope.marker) {
            Disposal::Release
        } else {
            continue;
        };
        let awaits_successor = addresses.contains_key(&identity) && !is_duplicate;
        let address = &found.address;
        removals.push(Removal { identity, address, object, disposal, awaits_successor });
    }
    Pairing { scope, shared, desired, pairs, removals, unreadable, staying }
}

/// Whether `desired` may have the object or a new one, and on what terms.
fn take<'a, P: Planner>(
    scope: &'a Scope<'a>,
    shared: &'a P::Shared,
    desired: &'a Desired<P>,
    object: Option<&(&'a Found<P::Object>, Option<Owner>)>,
) -> Result<Pair<'a, P>> {
    let pair = |current, ownership| {
        let marker = Marker::new(&desired.name, ownership).text(&scope.marker);
        Ok(Pair { scope, shared, desired, current, ownership, marker })
    };
    let asked = asked_ownership(&desired.grant);
    let Some(&(found, ref owner)) = object else {
        return match &desired.grant.adopt {
            Some(id) => Err(nothing_to_adopt(id)),
            None => pair(None, asked),
        };
    };
    let current = Some((found.address.as_str(), found.object.as_ref().map_err(Clone::clone)?));
    match owner {
        Some(owner) if owner.ownership == Ownership::Adopted => pair(current, Ownership::Adopted),
        Some(_) => pair(current, asked),
        None if Marker::is_anyones(&found.marker) => Err(another_issuers(&found.title)),
        None if asked == Ownership::Adopted => pair(current, asked),
        None => Err(foreign(&found.title)),
    }
}

fn asked_ownership<S>(grant: &Grant<S>) -> Ownership {
    match (&grant.adopt, grant.deletion_policy) {
        (Some(_), _) => Ownership::Adopted,
        (None, DeletionPolicy::Retain) => Ownership::Retained,
        (None, DeletionPolicy::Delete) => Ownership::Owned,
    }
}

/// The identity that an object serves, and on what terms.
struct Owner {
    identity: Name,
    ownership: Ownership,
}

/// Tells an object's owner, by the record and by its marker.
struct Owners<'a> {
    scope: &'a Scope<'a>,
    /// Identities by their label in a marker, which shortens a long name.
    labelled: BTreeMap<Name, &'a Name>,
}

impl Owners<'_> {
    /// `None` for a foreign object.
    fn of(&self, id: &str, marker: &str) -> Option<Owner> {
        let scope = self.scope;
        let recorded = scope.recorded.identities.iter().find(|(_, resource)| resource.id == id);
        let (identity, mut ownership) = match Marker::parse(&scope.marker, marker) {
            Some(Marker { label, ownership }) => {
                (self.labelled.get(&label).map_or(label, |&name| name.clone()), ownership)
            }
            // Another issuer's marker outweighs a record, which may be a restored one.
            None if Marker::is_anyones(marker) => return None,
            None => recorded.map(|(name, resource)| (name.clone(), resource.ownership))?,
        };
        // Where the three disagree on whether to keep the object, it is kept.
        if let Some((_, resource)) = recorded {
            ownership = ownership.max(resource.ownership);
        }
        let last = scope.last_manifest.and_then(|manifest| manifest.identities.get(&identity));
        if let Some(grant) = last.and_then(|last| last.grants.at(scope.connection)) {
            ownership = ownership.max(asked_ownership(grant));
        }
        Some(Owner { identity, ownership })
    }
}

impl Scope<'_> {
    /// Whether an object is worth reading in full: it is recorded, or marked as the issuer's.
    pub(crate) fn may_own(&self, id: &str, marker: &str) -> bool {
        marker.starts_with(&self.marker)
            || self.recorded.identities.values().any(|resource| resource.id == id)
    }

    fn records(&self, identity: &Name, id: &str) -> bool {
        self.recorded.identities.get(identity).is_some_and(|resource| resource.id == id)
    }

    fn owners(&self) -> Owners<'_> {
        let manifests = self.last_manifest.iter().chain(&self.manifest);
        let names = manifests.flat_map(|manifest| manifest.identities.keys());
        let names = self.recorded.identities.keys().chain(names);
        Owners { scope: self, labelled: names.map(|name| (Marker::label(name), name)).collect() }
    }
}

pub(crate) fn foreign(object: &str) -> Problem {
    Problem::new(
        Reason::Foreign,
        format!("{object} exists, and keywell did not make it"),
        "rename or remove it, or name it in `adopt` under the party",
    )
}

fn another_issuers(object: &str) -> Problem {
    Problem::new(
        Reason::Claimed,
        format!("{object} belongs to another issuer or stack"),
        "use another name, or release it there with `deletionPolicy: retain`",
    )
}

fn nothing_to_adopt(id: &str) -> Problem {
    Problem::new(
        Reason::NotFound,
        format!("there is no `{id}` to adopt"),
        "correct `adopt`, or remove it to have a new one created",
    )
}

fn named_twice(address: &str) -> Problem {
    let message = format!("two identities name the same object, {address}");
    Problem::new(Reason::Claimed, message, "give each its own")
}

#[cfg(test)]
mod tests;
