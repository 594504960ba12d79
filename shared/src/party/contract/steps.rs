//! Plans as values, and which of their steps may run.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::state::{Claim, Resource, Resources, Unended};
use keywell_model::{Name, Problem, Reason, Result};

/// The writes that bring one connection in line with one issuer.
pub(crate) struct Plan<W> {
    /// Comes first. No identity's trust is widened unless this succeeds.
    pub shared: ObjectPlan<W>,
    /// Each succeeds or fails alone.
    pub identities: BTreeMap<Name, ObjectPlan<W>>,
    /// For a shared object that is no longer needed. Comes last, and only if all else succeeded.
    pub cleanup: Option<ObjectPlan<W>>,
    /// None of these has a step under `identities` until it has been [judged](Self::judge).
    pub departures: Vec<Departure<W>>,
    /// The IDs of those that were judged to stay for now.
    pub held: BTreeSet<String>,
    /// The titles of the objects that identities have.
    pub managed: BTreeSet<String>,
    /// The parameters for secrets that were looked into, each with the identity whose secret it holds.
    pub occupants: BTreeMap<String, Name>,
    /// The IDs of the unwanted objects that a step closes. One may yet be wanted again.
    pub closing: BTreeSet<String>,
    /// By ID: what the suspended objects have issued, and no step ends.
    pub unended: BTreeMap<String, Unended>,
    /// The party that this is for, and which of its servers.
    pub party: Option<Name>,
    pub server: Option<String>,
}

/// An object that may be in service, and that the manifest no longer wants.
pub(crate) struct Departure<W> {
    pub identity: Name,
    pub id: String,
    pub steps: Vec<Step<W>>,
    /// Its title, if it will stay and go on trusting the issuer.
    pub leftover: Option<String>,
    /// What it needs for as long as it may not go.
    pub meanwhile: Vec<Step<W>>,
}

/// The steps for one object. After one fails, only those that do not widen trust go on.
pub(crate) struct ObjectPlan<W> {
    pub steps: Vec<Step<W>>,
    /// What to record once the steps are done, unless one of them creates it.
    pub resource: Option<Resource>,
    /// Taken before the first step.
    pub claims: Vec<Claim>,
    /// [Recorded](Resources::sought) before the first step, if one creates the object.
    pub sought: Option<String>,
    /// Counts as a failed step before the first.
    pub problem: Option<Problem>,
    /// Is reported, and holds up no step.
    pub notice: Option<Problem>,
    /// The titles of what goes on trusting the issuer once keywell has let go of it.
    pub leftovers: Vec<String>,
    /// Whether its going stands in for the steps that would close it, or end what it issued.
    pub goes_instead: bool,
}

pub(crate) struct Step<W> {
    pub change: Change,
    pub effect: Effect<W>,
    pub write: W,
}

/// What a step does to trust.
pub(crate) enum Effect<W> {
    /// Waits until the issuer is served. Meanwhile `narrowing` does the part that need not wait.
    Widens { narrowing: Option<W> },
    /// Narrows trust, or leaves it as it is.
    Narrows,
    /// Is due with time, and so no sign of drift.
    Upkeep,
    /// Ends what was issued. If it fails, all else goes on as if it had not.
    Ends,
}

impl<W> Plan<W> {
    pub(crate) fn objects(&self) -> impl Iterator<Item = &ObjectPlan<W>> {
        std::iter::once(&self.shared).chain(self.identities.values()).chain(&self.cleanup)
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step<W>> {
        self.objects().flat_map(|object| &object.steps)
    }

    /// Notes which unwanted objects keywell closes, and so may reopen.
    pub(crate) fn note_closings(&self, resources: &mut Resources) {
        for resource in resources.objects_mut().filter(|it| self.closing.contains(&it.id)) {
            resource.own.insert(super::SUSPENDED.to_owned());
        }
    }

    /// Takes out the steps that may not run. `barrier` is why no trust may be widened, if so.
    pub(crate) fn admit(&mut self, barrier: Option<&Problem>) {
        self.shared.admit(barrier);
        let mut is_sound = self.shared.problem.is_none();
        for object in self.identities.values_mut() {
            object.admit(barrier.or(self.shared.problem.as_ref()));
            is_sound &= object.problem.is_none();
        }
        if !is_sound {
            self.cleanup = None;
        }
    }

    /// Lets each departure go ahead, unless its identity's must wait.
    pub(crate) fn judge(&mut self, must_wait: impl Fn(&Name) -> bool) {
        for Departure { identity, id, steps, leftover, meanwhile } in self.departures.drain(..) {
            let must_wait = must_wait(&identity);
            let object = self.identities.entry(identity).or_default();
            if !must_wait {
                object.steps.extend(steps);
                object.leftovers.extend(leftover);
                object.goes_instead |= !meanwhile.is_empty();
                continue;
            }
            object.steps.extend(meanwhile);
            self.held.insert(id);
            self.cleanup = None;
        }
    }

    pub(crate) fn map<V>(self, convert: &impl Fn(W) -> V) -> Plan<V> {
        let identities = self.identities.into_iter().map(|(name, it)| (name, it.map(convert)));
        let departures = self.departures.into_iter().map(|departure| {
            let Departure { identity, id, steps, leftover, meanwhile } = departure;
            let [steps, meanwhile] = [steps, meanwhile].map(|steps| map_all(steps, convert));
            Departure { identity, id, steps, leftover, meanwhile }
        });
        Plan {
            shared: self.shared.map(convert),
            identities: identities.collect(),
            cleanup: self.cleanup.map(|object| object.map(convert)),
            departures: departures.collect(),
            held: self.held,
            managed: self.managed,
            occupants: self.occupants,
            closing: self.closing,
            unended: self.unended,
            party: self.party,
            server: self.server,
        }
    }
}

impl<W> Default for Plan<W> {
    fn default() -> Self {
        Self {
            shared: ObjectPlan::default(),
            identities: BTreeMap::new(),
            cleanup: None,
            departures: Vec::new(),
            held: BTreeSet::new(),
            managed: BTreeSet::new(),
            occupants: BTreeMap::new(),
            closing: BTreeSet::new(),
            unended: BTreeMap::new(),
            party: None,
            server: None,
        }
    }
}

impl<W> ObjectPlan<W> {
    /// Plans with `fill`, whose error becomes the problem.
    pub(crate) fn with(fill: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        let mut plan = Self::default();
        plan.problem = fill(&mut plan).err();
        plan
    }

    /// With a problem or a barrier, cuts each step that widens trust to its narrowing part.
    pub(crate) fn admit(&mut self, barrier: Option<&Problem>) {
        let Some(barrier) = self.problem.as_ref().or(barrier).cloned() else {
            return;
        };
        for step in std::mem::take(&mut self.steps) {
            if let Effect::Widens { narrowing } = step.effect {
                self.problem = Some(barrier.clone());
                self.steps.extend(narrowing.map(|write| Step::narrowing_part(step.change, write)));
            } else {
                self.steps.push(step);
            }
        }
    }

    /// Whether a revocation or a suspension waits for it. Upkeep is how Vault learns of a
    /// revocation, and otherwise has time.
    pub(crate) fn is_urgent(&self, has_new_revocation: bool) -> bool {
        self.goes_instead
            || self.steps.iter().any(|step| match step.effect {
                Effect::Ends => true,
                Effect::Upkeep => has_new_revocation,
                Effect::Widens { .. } | Effect::Narrows => false,
            })
    }

    /// None of its steps is to run.
    pub(crate) fn stop(&mut self, problem: Problem) {
        self.problem = Some(problem);
        self.steps.clear();
    }

    /// Cuts it as a barrier would, but as no fault. What it would have widened stays as recorded.
    pub(super) fn freeze(&mut self, recorded: Option<&Resource>) {
        if self.steps.iter().any(Step::widens) {
            let problem = self.problem.take();
            self.admit(Some(&Problem::new(Reason::Suspended, "", "")));
            (self.problem, self.resource) = (problem, recorded.cloned());
        }
    }

    fn map<V>(self, convert: &impl Fn(W) -> V) -> ObjectPlan<V> {
        let Self { steps, resource, claims, sought, problem, notice, leftovers, goes_instead } =
            self;
        let steps = map_all(steps, convert);
        ObjectPlan { steps, resource, claims, sought, problem, notice, leftovers, goes_instead }
    }
}

impl<W> Default for ObjectPlan<W> {
    fn default() -> Self {
        let (steps, resource, claims, sought, problem, notice, leftovers) = Default::default();
        Self { steps, resource, claims, sought, problem, notice, leftovers, goes_instead: false }
    }
}

impl<W> Step<W> {
    pub(crate) fn widening(change: Change, write: W) -> Self {
        Self { change, effect: Effect::Widens { narrowing: None }, write }
    }

    pub(crate) fn narrowing(change: Change, write: W) -> Self {
        Self { change, effect: Effect::Narrows, write }
    }

    pub(crate) fn upkeep(change: Change, write: W) -> Self {
        Self { change, effect: Effect::Upkeep, write }
    }

    pub(super) fn ending(change: Change, write: W) -> Self {
        Self { change, effect: Effect::Ends, write }
    }

    pub(crate) fn narrowing_part(change: Change, write: W) -> Self {
        Self::narrowing(change.note("only the part that narrows trust"), write)
    }

    /// Replaces `current` with `desired`. `common` is `desired` less all that it adds to trust.
    pub(crate) fn replacing<T: PartialEq>(
        change: Change,
        [current, common, desired]: [&T; 3],
        write: impl Fn(&T) -> W,
    ) -> Self {
        let effect = if common == desired {
            Effect::Narrows
        } else {
            Effect::Widens { narrowing: (common != current).then(|| write(common)) }
        };
        Self { change, effect, write: write(desired) }
    }

    pub(crate) fn widens(&self) -> bool {
        matches!(self.effect, Effect::Widens { .. })
    }

    pub(crate) fn creates(&self) -> bool {
        self.widens() && self.change.action == Action::Create
    }

    /// Whether it is due although the object is as the manifest says.
    pub(crate) fn is_routine(&self) -> bool {
        matches!(self.effect, Effect::Upkeep | Effect::Ends)
    }

    pub(crate) fn map<V>(self, convert: &impl Fn(W) -> V) -> Step<V> {
        let effect = match self.effect {
            Effect::Widens { narrowing } => Effect::Widens { narrowing: narrowing.map(convert) },
            Effect::Narrows => Effect::Narrows,
            Effect::Upkeep => Effect::Upkeep,
            Effect::Ends => Effect::Ends,
        };
        Step { change: self.change, effect, write: convert(self.write) }
    }
}

/// Stands in for the outcome of a read or a write that a later run is to make.
pub(crate) fn put_off() -> Problem {
    Problem::new(Reason::Pending, "the work is under way", "wait; it goes on by itself")
}

fn map_all<W, V>(steps: Vec<Step<W>>, convert: &impl Fn(W) -> V) -> Vec<Step<V>> {
    steps.into_iter().map(|step| step.map(convert)).collect()
}

#[cfg(test)]
mod tests {
    use keywell_model::Reason;

    use super::*;

    fn step(write: &'static str, effect: Effect<&'static str>) -> Step<&'static str> {
        Step { change: Change::new(Action::Update, write), effect, write }
    }

    #[test]
    fn upkeep_is_urgent_only_for_a_revocation() {
        let urgency = |effect| {
            let object = ObjectPlan { steps: vec![step("", effect)], ..ObjectPlan::default() };
            [false, true].map(|has_new_revocation| object.is_urgent(has_new_revocation))
        };
        assert_eq!(urgency(Effect::Upkeep), [false, true]);
        assert_eq!(urgency(Effect::Ends), [true, true]);
        assert_eq!(urgency(Effect::Narrows), [false, false]);
    }

    #[test]
    fn a_barrier_stops_only_what_widens_trust() {
        let object = |steps| ObjectPlan { steps, ..ObjectPlan::default() };
        let steps = vec![
            step("attach", Effect::Widens { narrowing: None }),
            step("detach", Effect::Narrows),
            step("swap scopes", Effect::Widens { narrowing: Some("drop a scope") }),
        ];
        let cleanup = Some(object(vec![step("delete provider", Effect::Narrows)]));
        let mut plan = Plan { cleanup, ..Plan::default() };
        plan.identities.insert(Name::literal("app"), object(steps));
        plan.admit(Some(&Problem::new(Reason::NotPublic, "403", "open it")));
        assert_eq!(Vec::from_iter(plan.steps().map(|step| step.write)), ["detach", "drop a scope"]);
        assert!(plan.identities["app"].problem.is_some());
    }
}
