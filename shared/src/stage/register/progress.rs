//! What a run has achieved so far, or would, and the record that comes of it. Nothing here makes
//! a call.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::change::Change;
use keywell_model::hash::short_hash;
use keywell_model::stack::Stack;
use keywell_model::state::{Claim, Lifecycle, Purpose, Registered, Repair};
use keywell_model::{Name, Problem, Result};

use super::issuer::Issuer;
use super::outcome::Outcome;
use super::outputs::{self, Output, Parameters, Write};
use crate::party::Call;
use crate::party::contract::Plan;

/// By connection. An error where the party could not be observed.
pub(super) type PartyPlans = BTreeMap<Name, Result<Plan<Call>>>;

pub(super) struct Progress<'a> {
    stack: &'a Stack,
    issuer: &'a Issuer,
    pub record: Registered,
    pub problems: Vec<Problem>,
    /// Those that the plans rely on.
    claims: BTreeSet<Claim>,
    unobserved: BTreeSet<Name>,
}

impl<'a> Progress<'a> {
    /// Its record has all that the plans may bring into being, and is stored before any of it is.
    /// A run that follows a crash then knows where to look, whatever its manifest says.
    pub(super) fn begin(stack: &'a Stack, issuer: &'a Issuer, plans: &PartyPlans) -> Self {
        let mut record = issuer.record.clone();
        let (mut claims, mut unobserved) = (BTreeSet::new(), BTreeSet::new());
        for (connection, plan) in plans {
            let Ok(plan) = plan else {
                unobserved.insert(connection.clone());
                continue;
            };
            claims.extend(plan.objects().flat_map(|object| &object.claims).cloned());
            if plan.steps().next().is_some() {
                record.connections.entry(connection.clone()).or_default();
            }
        }
        for (name, output) in issuer.outputs(stack, &BTreeMap::new()) {
            if output.is_custom {
                claims.insert(outputs::claim(&name));
            }
            record.parameters.insert(name, output.purpose);
        }
        record.claims.extend(claims.iter().cloned());
        Self { stack, issuer, record, problems: Vec::new(), claims, unobserved }
    }

    pub(super) fn note_party(&mut self, connection: &Name, outcome: Outcome, now: Timestamp) {
        let Outcome { mut resources, mut problems, changes } = outcome;
        let (manifest, succeeded) = (self.issuer.manifest(), problems.is_empty());
        let party = manifest.and_then(|manifest| manifest.connections().remove(connection));
        if party.is_none() {
            // What others still use stays, and has to hear of keys that leave.
            let is_empty = succeeded && resources.shared.is_none();
            if is_empty || self.issuer.keyring().abandoned.contains(connection) {
                self.record.connections.remove(connection);
                return;
            }
            problems =
                problems.into_iter().map(|problem| self.may_abandon(problem, connection)).collect();
        }
        self.problems.extend(problems.into_iter().map(|problem| problem.about(connection)));

        let hash =
            manifest.map(|manifest| short_hash(&serde_json::json!(manifest).to_string(), 16));
        let was_settled = hash.is_some() && self.issuer.recorded(connection).settled == hash;
        if was_settled {
            changes.iter().for_each(|change| self.note_repair(change, now));
        }
        resources.settled = if succeeded || was_settled { hash } else { None };
        resources.party = match party {
            Some(party) if !self.unobserved.contains(connection) => Some(party),
            _ => self.issuer.recorded(connection).party.clone(),
        };
        // A connection where nothing was ever tried is left out, so that a misspelt one can go.
        if succeeded || self.record.connections.contains_key(connection) {
            self.record.connections.insert(connection.clone(), resources);
        }
    }

    /// The parameters as they should be by now.
    pub(super) fn outputs(&self) -> BTreeMap<String, Output> {
        self.issuer.outputs(self.stack, &self.record.connections)
    }

    pub(super) fn plan_parameters(&mut self, observed: &Result<Parameters>) -> Vec<Write> {
        let observed = match observed {
            Ok(observed) => observed,
            Err(problem) => {
                self.problems.push(problem.clone());
                return Vec::new();
            }
        };
        let desired = self.outputs();
        let plan =
            outputs::plan(&desired, &self.record.parameters, observed, |it| self.is_in_use(it));
        self.record
            .parameters
            .retain(|name, _| desired.contains_key(name) || observed.is_ours(name));
        self.problems.extend(plan.problems);
        plan.writes
    }

    pub(super) fn note_parameter(&mut self, write: &Write, now: Timestamp) {
        let before = &self.issuer.record;
        // With no connection, nothing tells the first write of `url` from a repair.
        let was_settled = before.generation == self.issuer.keyring().generation
            && before.problem.is_none()
            && !before.connections.is_empty();
        if was_settled {
            self.note_repair(&write.change, now);
        } else {
            tracing::info!(change = %write.change, "changed");
        }
        if write.value.is_none() {
            self.record.parameters.remove(&write.name);
        }
    }

    pub(super) fn into_record(self) -> Registered {
        let keyring = self.issuer.keyring();
        let mut record = self.issuer.record.clone();
        let mut succeeded = true;
        if self.issuer.has_duties() {
            succeeded = self.problems.is_empty();
            record = Registered { problem: Problem::merge(self.problems), ..self.record };
            // After a failure the plans may not show all that is in use, so every claim stays.
            if succeeded {
                record.claims = self.claims;
            }
        }
        Registered {
            uid: keyring.uid.clone(),
            generation: keyring.generation,
            cleared: succeeded && keyring.lifecycle != Lifecycle::Active,
            ..record
        }
    }

    fn may_abandon(&self, problem: Problem, connection: &Name) -> Problem {
        let hint = &problem.hint;
        let mut hint =
            format!("{hint}; if that party is gone for good, upload an empty abandon/{connection}");
        if self.issuer.manifest().is_none() {
            hint += &format!(", or run `keywell destroy --abandon {connection}`");
        }
        problem.with_hint(hint)
    }

    fn note_repair(&mut self, change: &Change, now: Timestamp) {
        tracing::warn!(%change, "drift repaired");
        Repair::record(&mut self.record.repairs, change, now);
    }

    /// Whether the object behind a parameter that is no longer desired may still be there.
    fn is_in_use(&self, Purpose { identity, connection }: &Purpose) -> bool {
        let Some(connection) = connection else { return false };
        let Some(resources) = self.record.connections.get(connection) else { return false };
        let is_recorded = match identity {
            Some(identity) => resources.identities.contains_key(identity),
            None => resources.shared.is_some(),
        };
        is_recorded || self.unobserved.contains(connection)
    }
}
