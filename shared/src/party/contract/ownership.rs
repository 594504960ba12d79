//! Which object is whose, and what may go. No party decides any of this for itself.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::state::{Marker, Ownership, Resource};
use keywell_model::{Name, Period, Problem, Reason, Result};

use super::owner::{Owner, asked_ownership};
use super::{Custody, Desired, Observed, Planner, Scope};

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
    /// For each desired identity: its object, or why it can have none.
    pub pairs: BTreeMap<&'a Name, Result<Pair<'a, P>>>,
    pub removals: Vec<Removal<'a, P>>,
    /// The addresses of suspended identities' objects that another identity asks for.
    pub awaited: BTreeSet<&'a str>,
    /// Objects that are not desired and could not be read, each with its identity if that is known.
    pub unreadable: Vec<(Option<Name>, &'a Problem)>,
    /// The addresses of the desired identities' objects, present or to come.
    pub in_use: BTreeSet<String>,
    /// The addresses of all that was found and is not deleted, foreign objects included.
    pub staying: BTreeSet<&'a str>,
}

/// A desired identity, and the object that may serve it.
pub(crate) struct Pair<'a, P: Planner> {
    pub scope: &'a Scope<'a>,
    pub shared: &'a P::Shared,
    pub desired: &'a Desired<P>,
    /// Where the object is, or is to be made. Empty for a new one whose ID the party chooses.
    pub address: String,
    /// `None` if it is to be created.
    pub current: Option<&'a P::Object>,
    /// What the record has of `current`.
    pub recorded: Option<&'a Resource>,
    pub ownership: Ownership,
    /// What the object is to carry.
    pub marker: String,
}

impl<P: Planner> Pair<'_, P> {
    /// What a field of the manifest comes to, if it is stated or else adopted.
    pub(crate) fn setting<T: Clone>(
        &self,
        stated: Option<&T>,
        field: impl Fn(&P::Object) -> &T,
    ) -> Option<T> {
        stated.or(self.adopted().map(field)).cloned()
    }

    /// The object, if it was adopted. It keeps whatever the manifest does not state.
    pub(crate) fn adopted(&self) -> Option<&P::Object> {
        self.current.filter(|_| self.ownership == Ownership::Adopted)
    }

    /// For [`Resource::works_from`], at a party that takes `lag` to honour a new object.
    pub(crate) fn works_from(&self, lag: Period) -> Option<Timestamp> {
        self.recorded.map_or(Some(lag.after(self.scope.now)), |recorded| recorded.works_from)
    }

    pub(crate) fn custody(&self) -> Custody {
        self.scope.custody.get(&self.desired.name).cloned().unwrap_or_default()
    }

    /// Whether keywell [answers for](Resource::own) a setting. It lifts no other restriction.
    pub(crate) fn has_set(&self, setting: &str) -> bool {
        self.recorded.is_some_and(|recorded| recorded.own.contains(setting))
    }
}

/// An object of keywell's that no identity has a use for.
pub(crate) struct Removal<'a, P: Planner> {
    pub identity: Name,
    pub found: &'a Found<P::Object>,
    pub object: &'a P::Object,
    pub disposal: Disposal,
    /// Whether it carries the issuer's marker.
    pub is_marked: bool,
    /// A create whose reply was lost leaves a second object, which was never in service.
    pub is_duplicate: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Disposal {
    Delete,
    /// The object stays, without its marker.
    Release,
}

/// What was found, with its owner unless it is foreign.
type Attributed<'a, O> = (&'a Found<O>, Option<Owner>);

/// Pairs what is desired with what was found.
pub(crate) fn pair<'a, P: Planner>(
    scope: &'a Scope<'a>,
    desired: &'a [Desired<P>],
    Observed { shared, found }: &'a Observed<P>,
) -> Pairing<'a, P> {
    let owners = scope.owners();
    let objects = Vec::from_iter(found.iter().map(|it| (it, owners.of(&it.id, &it.marker))));
    let mut addresses = place(scope, shared, desired, &objects);
    // Passing to another identity would reopen it.
    let mut awaited = BTreeSet::new();
    for (&name, address) in &mut addresses {
        let there = objects.iter().find(|(found, _)| address.as_ref() == Ok(&found.address));
        if let Some(&(found, Some(Owner { ref identity, .. }))) = there
            && identity != name
            && scope.suspends(identity)
        {
            awaited.insert(found.address.as_str());
            *address = Err(suspended(&found.title, identity));
        }
    }
    let in_use: BTreeSet<String> = addresses.values().flatten().cloned().collect();
    let pairs = BTreeMap::from_iter(desired.iter().map(|desired| {
        let pair = addresses[&desired.name].clone().and_then(|address| {
            let object = objects.iter().find(|(found, _)| found.address == address);
            take(scope, shared, desired, address, object)
        });
        (&desired.name, pair)
    }));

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
        let Some(Owner { identity, ownership, is_inherited }) = owner else { continue };
        let chooses_ids = |pair: &Pair<'_, P>| P::homes(scope, shared, pair.desired).is_empty();
        let has_twin = pairs
            .get(&identity)
            .into_iter()
            .flatten()
            .any(|pair| pair.ownership != Ownership::Adopted && chooses_ids(pair));
        let is_duplicate = has_twin
            && !is_inherited
            && ownership != Ownership::Adopted
            && scope.recorded.with_id(&found.id).is_none();
        let disposal = if ownership == Ownership::Owned || is_duplicate {
            if !awaited.contains(found.address.as_str()) {
                staying.remove(found.address.as_str());
            }
            Disposal::Delete
        } else {
            Disposal::Release
        };
        let is_marked = found.marker.starts_with(&scope.marker);
        removals.push(Removal { identity, found, object, disposal, is_marked, is_duplicate });
    }
    Pairing { scope, shared, pairs, removals, awaited, unreadable, in_use, staying }
}

/// Each identity's address: the one it states, else its object's, else the first of its homes that
/// is free. An object passes to another identity only from one that has no use for any.
fn place<'a, P: Planner>(
    scope: &Scope<'_>,
    shared: &P::Shared,
    desired: &'a [Desired<P>],
    objects: &[Attributed<'_, P::Object>],
) -> BTreeMap<&'a Name, Result<String>> {
    let (mut addresses, mut taken) = (BTreeMap::new(), BTreeSet::new());
    let names = BTreeSet::from_iter(desired.iter().map(|desired| &desired.name));
    for desired in desired {
        let Some(address) = P::stated_address(desired) else { continue };
        let there = objects.iter().find(|(found, _)| found.address == address);
        let holder = there.and_then(|(found, owner)| Some((found, &owner.as_ref()?.identity)));
        let verdict = match holder {
            Some((found, holder)) if *holder != desired.name && names.contains(holder) => {
                Err(in_service(&found.title, holder))
            }
            _ if taken.insert(address.clone()) => Ok(address),
            _ => Err(in_use(&address)),
        };
        addresses.insert(&desired.name, verdict);
    }
    for desired @ Desired { name, .. } in desired {
        let own = objects.iter().filter(|(found, _)| !taken.contains(&found.address));
        let own = own.filter(|(found, _)| P::can_serve(desired, found));
        let own = own.filter_map(|(found, owner)| Some((found, owner.as_ref()?)));
        // Of several, the recorded one stays: its ID is what workloads are set up with.
        let recorded = scope.recorded.identities.get(name).map(|resource| &resource.id);
        let best = (own.filter(|(_, owner)| owner.identity == *name))
            .min_by_key(|(found, owner)| (Some(&found.id) != recorded, owner.is_inherited));
        if let Some((found, _)) = best.filter(|_| !addresses.contains_key(name)) {
            taken.insert(found.address.clone());
            addresses.insert(name, Ok(found.address.clone()));
        }
    }
    for desired in desired {
        addresses.entry(&desired.name).or_insert_with(|| {
            let homes = P::homes(scope, shared, desired);
            match (homes.iter().find(|&home| taken.insert(home.clone())), homes.first()) {
                (Some(free), _) => Ok(free.clone()),
                (None, Some(first)) => Err(in_use(first)),
                (None, None) => Ok(String::new()),
            }
        });
    }
    addresses
}

/// Whether `desired` may have the object or a new one, and on what terms.
fn take<'a, P: Planner>(
    scope: &'a Scope<'a>,
    shared: &'a P::Shared,
    desired: &'a Desired<P>,
    address: String,
    object: Option<&Attributed<'a, P::Object>>,
) -> Result<Pair<'a, P>> {
    let recorded = object.and_then(|(found, _)| scope.recorded.with_id(&found.id));
    let recorded = recorded.map(|(_, resource)| resource);
    let pair = |current, ownership| {
        let marker = Marker::new(&desired.name, ownership).text(&scope.marker);
        Ok(Pair { scope, shared, desired, address, current, recorded, ownership, marker })
    };
    let asked = asked_ownership(&desired.grant);
    // The same answer whether there is such an object or not.
    if scope.withholds && asked == Ownership::Adopted && object.is_none_or(|(_, it)| it.is_none()) {
        return Err(withheld());
    }
    let Some(&(found, ref owner)) = object else {
        return match &desired.grant.adopt {
            Some(id) => Err(nothing_to_adopt(id)),
            None => pair(None, asked),
        };
    };
    let current = Some(found.object.as_ref().map_err(Clone::clone)?);
    let ownership = owner.as_ref().map(|owner| owner.ownership);
    match ownership.or_else(|| scope.brought_along(&desired.name, &found.marker)) {
        Some(Ownership::Adopted) => pair(current, Ownership::Adopted),
        Some(_) => pair(current, asked),
        None if Marker::is_anyones(&found.marker) => Err(another_issuers(&found.title)),
        None if asked == Ownership::Adopted => pair(current, asked),
        None => Err(foreign(&found.title)),
    }
}

/// The names that a new object of this identity may get. The second is for when a renamed identity
/// has the first.
pub(crate) fn names_for(identity: &Name) -> [String; 2] {
    [identity.to_string(), format!("{identity}-2")]
}

/// For an object that a list shows and a read does not. It is not known to be gone.
pub(crate) fn elusive(object: &str) -> Problem {
    let message = format!("{object} is listed, and yet reading it answers 404");
    Problem::new(Reason::Unavailable, message, "the next run looks again")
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
        format!("{object} belongs to another connection, issuer or stack"),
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

fn withheld() -> Problem {
    Problem::new(
        Reason::Withheld,
        "what `adopt` would change is not shown to a caller who may only plan",
        "plan with the rights to apply before you merge this",
    )
}

fn in_service(object: &str, identity: &Name) -> Problem {
    let hint = format!("name another, or first take this party's block from {identity}");
    Problem::new(Reason::Claimed, format!("{object} serves the identity {identity}"), hint)
}

fn suspended(object: &str, identity: &Name) -> Problem {
    let message = format!("{object} is that of {identity}, which is suspended");
    Problem::new(Reason::Suspended, message, "name another, or resume when it is safe")
}

fn in_use(address: &str) -> Problem {
    let message = format!("two identities name the same object, {address}");
    Problem::new(Reason::Claimed, message, "give each its own")
}

#[cfg(test)]
mod tests;
