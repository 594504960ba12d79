//! What a run has achieved so far, and the record that comes of it. Nothing here makes a call.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::outputs::{self, Observed, Output, Write};
use super::survey::Task;
use super::trust::Outcome;
use crate::name::short_hash;
use crate::state::{Holdings, Lifecycle, Purpose, Registered, Repair};
use crate::store::Claim;
use crate::{Name, Problem};

pub(super) struct Progress {
    pub record: Registered,
    pub problems: Vec<Problem>,
    /// Those that the plans rely on.
    pub claims: BTreeSet<Claim>,
    /// The parameters that are yet to be written or deleted.
    pub writes: Vec<Write>,
}

impl Progress {
    pub(super) fn note_party(
        &mut self,
        task: &Task<'_>,
        connection: Name,
        outcome: Outcome,
        now: Timestamp,
    ) {
        let Outcome { mut holdings, mut problems, changes } = outcome;
        let succeeded = problems.is_empty();
        if !task.wanted_connections().contains(&connection) {
            // What others still use stays, and has to hear of keys that leave.
            if (succeeded && holdings.shared.is_none())
                || task.keyring.abandoned.contains(&connection)
            {
                self.record.connections.remove(&connection);
                return;
            }
            problems =
                problems.into_iter().map(|problem| may_abandon(problem, &connection)).collect();
        }
        self.problems.extend(problems.into_iter().map(|problem| problem.about(&connection)));

        let hash = task
            .manifest()
            .map(|manifest| short_hash(&serde_json::json!(manifest).to_string(), 16));
        let was_settled = hash.is_some() && task.held(&connection).settled == hash;
        for change in changes.iter().filter(|_| was_settled) {
            Repair::report(&mut self.record.repairs, change, now);
        }
        holdings.settled = hash.filter(|_| succeeded || was_settled);
        // A connection where nothing was ever tried is left out, so that a misspelt one can go.
        if succeeded || self.record.connections.contains_key(&connection) {
            self.record.connections.insert(connection, holdings);
        }
    }

    /// `unseen` has the connections that could not be observed.
    pub(super) fn plan_parameters(
        &mut self,
        wanted: &BTreeMap<String, Output>,
        observed: &Observed,
        unseen: &BTreeSet<Name>,
    ) {
        let is_in_use = |purpose: &Purpose| is_in_use(purpose, &self.record.connections, unseen);
        let plan = outputs::plan(wanted, &self.record.parameters, observed, is_in_use);
        self.record
            .parameters
            .retain(|name, _| wanted.contains_key(name) || observed.marked.contains(name));
        self.problems.extend(plan.problems);
        self.writes = plan.writes;
    }

    pub(super) fn note_parameter(&mut self, task: &Task<'_>, write: &Write, now: Timestamp) {
        let before = task.record;
        // With no connection, nothing tells the first write of `url` from a repair.
        let was_settled = before.generation == task.keyring.generation
            && before.problem.is_none()
            && !before.connections.is_empty();
        if was_settled {
            Repair::report(&mut self.record.repairs, &write.change, now);
        } else {
            tracing::info!(change = %write.change, "changed");
        }
        if write.value.is_none() {
            self.record.parameters.remove(&write.name);
        }
    }

    pub(super) fn into_record(self, task: &Task<'_>) -> Registered {
        let succeeded = self.problems.is_empty();
        Registered {
            uid: task.keyring.uid.clone(),
            generation: task.keyring.generation,
            cleared: succeeded && task.keyring.lifecycle != Lifecycle::Active,
            problem: Problem::merge(self.problems),
            // After a failure the plans may not show all that is in use, so every claim stays.
            claims: if succeeded { self.claims } else { self.record.claims },
            ..self.record
        }
    }
}

/// Whether an unwanted parameter's object may still be there.
fn is_in_use(purpose: &Purpose, held: &BTreeMap<Name, Holdings>, unseen: &BTreeSet<Name>) -> bool {
    let Some((connection, holdings)) =
        purpose.connection.as_ref().and_then(|name| held.get_key_value(name))
    else {
        return false;
    };
    let is_held = purpose
        .identity
        .as_ref()
        .map_or(holdings.shared.is_some(), |name| holdings.identities.contains_key(name));
    unseen.contains(connection) || is_held
}

fn may_abandon(problem: Problem, connection: &Name) -> Problem {
    let hint = format!(
        "{}; if that party is gone for good, upload an empty abandon/{connection}, or run `keywell destroy --abandon {connection}`",
        problem.hint
    );
    problem.with_hint(hint)
}
