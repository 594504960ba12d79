//! What a party is asked for, what it answers with, and the rules of ownership that all share.

use std::collections::BTreeMap;
use std::ops::Deref;

use jiff::Timestamp;

use super::marker::{Marker, Tenure};
use super::{Grant, Settings};
use crate::keys::Fingerprint;
use crate::manifest::{Identity, Manifest};
use crate::preview::Change;
use crate::stack::Stack;
use crate::state::{Holding, Holdings, Revocation};
use crate::store::Claim;
use crate::{Name, Problem, Reason, Result};

/// One issuer's business at one connection.
#[derive(Clone, Copy)]
pub(crate) struct Brief<'a> {
    pub stack: &'a Stack,
    pub issuer: &'a Name,
    pub url: &'a str,
    pub connection: &'a Name,
    /// `None` in a teardown.
    pub manifest: Option<&'a Manifest>,
    /// In a teardown: the last manifest, whose `deletionPolicy` may not have reached the party.
    pub departing: Option<&'a Manifest>,
    /// Whether keywell, rather than someone else, answers for the documents at `url`.
    pub owns_url: bool,
    pub held: &'a Holdings,
    pub departure: Option<Departure>,
    pub revoked: &'a BTreeMap<Fingerprint, Revocation>,
    pub now: Timestamp,
}

/// When a key last left the issuer's URL.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Departure {
    pub at: Timestamp,
    /// When one was last revoked, which is no later.
    pub revoked_at: Option<Timestamp>,
}

/// A brief, with the identities that the manifest wants at this party.
pub(crate) struct Assignment<'a, S> {
    brief: Brief<'a>,
    /// Differs by connection, so that two connections to one party leave each other's objects be.
    pub marker_prefix: String,
    pub wanted: BTreeMap<&'a Name, Wanted<'a, S>>,
}

pub(crate) struct Wanted<'a, S> {
    pub name: &'a Name,
    pub identity: &'a Identity,
    pub grant: &'a Grant<S>,
}

impl<S> Wanted<'_, S> {
    /// For an object that does not exist: keywell creates none that it was told to adopt.
    pub(super) fn check_may_create(&self) -> Result<()> {
        let Some(id) = &self.grant.adopt else {
            return Ok(());
        };
        Err(Problem::new(
            Reason::NotFound,
            format!("there is no `{id}` to adopt"),
            "correct `adopt`, or remove it to have a new one created",
        ))
    }
}

impl<'a, S: Settings> Assignment<'a, S> {
    pub(super) fn new(brief: Brief<'a>) -> Self {
        let identities = brief.manifest.into_iter().flat_map(|manifest| &manifest.identities);
        let wanted = identities.filter_map(|(name, identity)| {
            let grant = S::of(&identity.grants)?;
            let is_here = &grant.view().connection == brief.connection;
            is_here.then_some((name, Wanted { name, identity, grant }))
        });
        let marker_prefix = brief.stack.connection_marker(brief.issuer, brief.connection);
        Self { brief, marker_prefix, wanted: wanted.collect() }
    }

    pub(super) fn marker_text(&self, identity: &Name, tenure: Tenure) -> String {
        Marker::new(identity, tenure).text(&self.marker_prefix)
    }

    /// The identity that an object serves and how it is held, going by the record and by its
    /// marker. `None` for a foreign object.
    pub(super) fn owner(&self, id: &str, marker: &str) -> Option<(Name, Tenure)> {
        let held = self.held.identities.iter().find(|(_, holding)| holding.id == id);
        let held = held.map(|(name, holding)| (name, holding.tenure));
        let parsed = Marker::parse(&self.marker_prefix, marker);
        let (name, tenure) = match &parsed {
            Some(marker) => {
                let departing =
                    self.departing.into_iter().flat_map(|manifest| manifest.identities.keys());
                let mut names =
                    self.wanted.keys().copied().chain(self.held.identities.keys()).chain(departing);
                (names.find(|name| marker.is_for(name)).unwrap_or(&marker.label), marker.tenure)
            }
            // Another issuer's marker outweighs a record, which may be a restored one.
            None => held.filter(|_| !Marker::is_anyones(marker))?,
        };
        let last_word =
            self.departing.and_then(|manifest| S::of(&manifest.identities.get(name)?.grants));
        let opinions =
            held.map(|(_, tenure)| tenure).into_iter().chain(last_word.map(Grant::tenure));
        Some((name.clone(), opinions.fold(tenure, Tenure::max)))
    }

    /// The step that removes an identity's object. If the identity is still wanted, the step waits
    /// for the object that replaces this one, as a step that widens trust would.
    pub(super) fn removal<A>(&self, identity: &Name, change: Change, action: A) -> Step<A> {
        let step =
            if self.wanted.contains_key(identity) { Step::widening } else { Step::narrowing };
        step(change, action)
    }

    /// The tenure under which an existing object may serve `wanted`, or why it may not.
    pub(super) fn take_over(
        &self,
        wanted: &Wanted<'_, S>,
        id: &str,
        marker: &str,
        object: &str,
    ) -> Result<Tenure> {
        match self.owner(id, marker) {
            Some((_, Tenure::Adopted)) => Ok(Tenure::Adopted),
            Some(_) => Ok(wanted.grant.tenure()),
            None if Marker::is_anyones(marker) => Err(Problem::new(
                Reason::Claimed,
                format!("{object} belongs to another issuer or stack"),
                "use another name, or release it there with `deletionPolicy: retain`",
            )),
            None if wanted.grant.adopt.is_some() => Ok(Tenure::Adopted),
            None => Err(foreign(object)),
        }
    }
}

impl<'a, S> Deref for Assignment<'a, S> {
    type Target = Brief<'a>;

    fn deref(&self) -> &Brief<'a> {
        &self.brief
    }
}

pub(super) fn foreign(object: &str) -> Problem {
    Problem::new(
        Reason::Foreign,
        format!("{object} exists, and keywell did not make it"),
        "rename or remove it, or name it in `adopt` under the party",
    )
}

/// The writes that bring one party in line with one issuer.
pub(crate) struct Plan<A> {
    /// Comes first. No identity's trust is widened unless this succeeds.
    pub shared: Track<A>,
    /// Each succeeds or fails alone.
    pub identities: BTreeMap<Name, Track<A>>,
    /// Comes last, and only if all else succeeded.
    pub cleanup: Vec<Step<A>>,
}

/// The steps for one object. After one fails, only those that narrow trust go on.
pub(crate) struct Track<A> {
    pub steps: Vec<Step<A>>,
    /// What is held once the steps are done, unless one of them creates it.
    pub holding: Option<Holding>,
    /// Taken before the first step.
    pub claims: Vec<Claim>,
    /// Counts as a failed step before the first.
    pub problem: Option<Problem>,
}

pub(crate) struct Step<A> {
    pub change: Change,
    pub effect: Effect<A>,
    pub action: A,
}

/// What a step does to trust.
pub(crate) enum Effect<A> {
    /// Waits until the issuer is served. Meanwhile `narrowing` does the part that need not wait.
    Widens { narrowing: Option<A> },
    /// Narrows trust, or leaves it as it is.
    Narrows,
    /// Is due with time, and so no sign of drift.
    Upkeep,
}

impl<A> Plan<A> {
    pub(super) fn track(&mut self, identity: &Name) -> &mut Track<A> {
        self.identities.entry(identity.clone()).or_default()
    }

    pub(crate) fn tracks(&self) -> impl Iterator<Item = &Track<A>> {
        std::iter::once(&self.shared).chain(self.identities.values())
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step<A>> {
        self.tracks().flat_map(|track| &track.steps).chain(&self.cleanup)
    }

    pub(super) fn map<B>(self, convert: &impl Fn(A) -> B) -> Plan<B> {
        let steps = |steps: Vec<Step<A>>| steps.into_iter().map(|step| step.map(convert)).collect();
        let track = |Track { steps: own, holding, claims, problem }| Track {
            steps: steps(own),
            holding,
            claims,
            problem,
        };
        Plan {
            shared: track(self.shared),
            identities: self.identities.into_iter().map(|(name, own)| (name, track(own))).collect(),
            cleanup: steps(self.cleanup),
        }
    }
}

impl<A> Default for Plan<A> {
    fn default() -> Self {
        Self { shared: Track::default(), identities: BTreeMap::new(), cleanup: Vec::new() }
    }
}

impl<A> Default for Track<A> {
    fn default() -> Self {
        Self { steps: Vec::new(), holding: None, claims: Vec::new(), problem: None }
    }
}

impl<A> Track<A> {
    /// Plans with `fill`, whose error becomes the track's problem.
    pub(super) fn planned(fill: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        let mut track = Self::default();
        track.problem = fill(&mut track).err();
        track
    }
}

impl<A> Step<A> {
    pub(super) fn widening(change: Change, action: A) -> Self {
        Self { change, effect: Effect::Widens { narrowing: None }, action }
    }

    pub(super) fn narrowing(change: Change, action: A) -> Self {
        Self { change, effect: Effect::Narrows, action }
    }

    /// Replaces `current` with `desired`. `common` is `desired` less all that it adds to trust.
    pub(super) fn replacing<T: PartialEq>(
        change: Change,
        [current, common, desired]: [&T; 3],
        write: impl Fn(&T) -> A,
    ) -> Self {
        let effect = if common == desired {
            Effect::Narrows
        } else {
            Effect::Widens { narrowing: (common != current).then(|| write(common)) }
        };
        Self { change, effect, action: write(desired) }
    }

    fn map<B>(self, convert: &impl Fn(A) -> B) -> Step<B> {
        let effect = match self.effect {
            Effect::Widens { narrowing } => Effect::Widens { narrowing: narrowing.map(convert) },
            Effect::Narrows => Effect::Narrows,
            Effect::Upkeep => Effect::Upkeep,
        };
        Step { change: self.change, effect, action: convert(self.action) }
    }
}

impl Holding {
    pub(super) fn new<const N: usize>(
        id: &str,
        tenure: Tenure,
        outputs: [(&str, &str); N],
    ) -> Self {
        let outputs = outputs.map(|(field, value)| (field.to_owned(), value.to_owned()));
        Self { id: id.to_owned(), tenure, outputs: outputs.into(), keys_as_of: None }
    }
}
