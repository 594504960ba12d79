//! How things stand at one connection once its plan has run. Nothing here makes a call.

use std::collections::BTreeMap;

use keywell_model::change::Change;
use keywell_model::state::{Resource, Resources};
use keywell_model::text::join;
use keywell_model::{Name, Problem};

use crate::party::contract::{ObjectPlan, Plan};

#[derive(Default)]
pub(super) struct Outcome {
    pub resources: Resources,
    pub problems: Vec<Problem>,
    /// The changes that were made, other than upkeep.
    pub changes: Vec<Change>,
}

/// The same for one object.
#[derive(Default)]
pub(super) struct ObjectOutcome {
    pub resource: Option<Resource>,
    pub problem: Option<Problem>,
    pub changes: Vec<Change>,
}

impl ObjectOutcome {
    /// If no step fails or creates the object. With a problem, the record stays as it is.
    pub(super) fn expected<W>(plan: &ObjectPlan<W>, recorded: Option<&Resource>) -> Self {
        let resource = if plan.problem.is_none() { plan.resource.as_ref() } else { recorded };
        Self { resource: resource.cloned(), problem: plan.problem.clone(), changes: Vec::new() }
    }
}

impl Outcome {
    pub(super) fn unobserved(problem: Problem, recorded: &Resources) -> Self {
        Self { resources: recorded.clone(), problems: vec![problem], changes: Vec::new() }
    }

    pub(super) fn expected<W>(plan: &Plan<W>, recorded: &Resources) -> Self {
        let identities = plan.identities.iter().map(|(name, object)| {
            (name.clone(), ObjectOutcome::expected(object, recorded.identities.get(name)))
        });
        let shared = ObjectOutcome::expected(&plan.shared, recorded.shared.as_ref());
        let mut outcome = Self::new(shared, identities.collect(), recorded);
        if let Some(cleanup) = &plan.cleanup {
            outcome.note_shared(ObjectOutcome::expected(cleanup, recorded.shared.as_ref()));
        }
        outcome
    }

    pub(super) fn new(
        shared: ObjectOutcome,
        identities: BTreeMap<Name, ObjectOutcome>,
        recorded: &Resources,
    ) -> Self {
        let mut outcome = Self::default();
        outcome.note_shared(shared);
        // What holds up many identities is said once.
        let mut failures: Vec<(Problem, Vec<Name>)> = Vec::new();
        for (name, ObjectOutcome { resource, problem, changes }) in identities {
            outcome.changes.extend(changes);
            if let Some(resource) = resource {
                outcome.resources.identities.insert(name.clone(), resource);
            }
            let Some(problem) = problem.filter(|it| !outcome.problems.contains(it)) else {
                continue;
            };
            match failures.iter_mut().find(|(known, _)| *known == problem) {
                Some((_, names)) => names.push(name),
                None => failures.push((problem, vec![name])),
            }
        }
        for (problem, names) in failures {
            outcome.problems.push(problem.about(some_of(&names)));
        }
        // The shared object has not been removed, even if it is no longer desired.
        if !outcome.problems.is_empty() && outcome.resources.shared.is_none() {
            outcome.resources.shared.clone_from(&recorded.shared);
        }
        outcome
    }

    /// Takes in what became of the shared object.
    pub(super) fn note_shared(&mut self, shared: ObjectOutcome) {
        self.resources.shared = shared.resource;
        self.problems.extend(shared.problem);
        self.changes.extend(shared.changes);
    }
}

fn some_of(names: &[Name]) -> String {
    match names {
        [first, _, _, _, ..] => format!("{first} and {} more", names.len() - 1),
        few => join(few),
    }
}
