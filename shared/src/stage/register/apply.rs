//! Working through a survey, and the record that results.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use super::Register;
use super::outputs::{self, Output, Write};
use super::survey::{Survey, Task};
use super::trust::{Executor, Outcome};
use crate::name::short_hash;
use crate::party::{Deferred, OVERLAP, Plan};
use crate::preview::Action;
use crate::state::{FORMAT, Holdings, Lifecycle, Purpose, Registered, Repair};
use crate::store::{Claim, Sensitivity};
use crate::{Name, Problem, Result};

/// A run in which the parties are done, and the parameters are yet to be written.
pub(super) struct Progress {
    record: Registered,
    problems: Vec<Problem>,
    wanted: BTreeMap<String, Output>,
    claims: BTreeSet<Claim>,
    pub writes: Vec<Write>,
}

impl Register {
    /// The record with all that the survey may bring into being, to be stored before any of it
    /// is. A run that follows a crash then knows where to look, whatever its manifest says.
    pub(super) fn intent(&self, task: &Task<'_>, survey: &Survey) -> Registered {
        let mut record = Registered { format: FORMAT, ..task.record.clone() };
        for (connection, plan) in &survey.plans {
            if plan.as_ref().is_ok_and(|plan| plan.steps().next().is_some()) {
                record.connections.entry(connection.clone()).or_default();
            }
        }
        let wanted = self.outputs(task, &BTreeMap::new());
        record.claims.extend(claims(survey, &wanted));
        record.parameters.extend(wanted.into_iter().map(|(name, output)| (name, output.purpose)));
        record
    }

    /// Runs the parties' steps, and plans the parameters. It writes nothing if there are no steps.
    pub(super) async fn apply_parties(&self, task: &Task<'_>, survey: Survey) -> Progress {
        let mut record = self.intent(task, &survey);
        let claims = claims(&survey, &self.outputs(task, &BTreeMap::new()));
        let unseen: BTreeSet<_> = survey
            .plans
            .iter()
            .filter(|(_, plan)| plan.is_err())
            .map(|(name, _)| name.clone())
            .collect();
        let outcomes = survey.plans.into_iter().map(async |(connection, plan)| {
            let outcome = self.apply_party(task, &connection, plan).await;
            (connection, outcome)
        });

        let wanted_connections = task.wanted_connections();
        let version = task
            .manifest()
            .map(|manifest| short_hash(&serde_json::json!(manifest).to_string(), 16));
        let mut problems = Vec::new();
        for (connection, Outcome { mut holdings, problems: own, changes }) in
            join_all(outcomes).await
        {
            let is_wanted = wanted_connections.contains(&connection);
            if !is_wanted && (own.is_empty() || task.keyring.abandoned.contains(&connection)) {
                record.connections.remove(&connection);
                continue;
            }
            if version.is_some() && task.held(&connection).settled == version {
                changes.iter().for_each(|change| {
                    Repair::report(&mut record.repairs, change, Timestamp::now())
                });
            }
            // A connection where nothing was ever tried is left out, so that a misspelt one can go.
            if own.is_empty() || record.connections.contains_key(&connection) {
                holdings.settled = if own.is_empty() {
                    version.clone()
                } else {
                    task.held(&connection)
                        .settled
                        .clone()
                        .filter(|old| Some(old) == version.as_ref())
                };
                record.connections.insert(connection.clone(), holdings);
            }
            problems.extend(own.into_iter().map(|problem| {
                if is_wanted { problem } else { may_abandon(problem, &connection) }
                    .about(&connection)
            }));
        }

        let wanted = self.outputs(task, &record.connections);
        let mut writes = Vec::new();
        let observed = async { self.observe_parameters(task, &wanted, survey.values?).await };
        match observed.await {
            Ok(observed) => {
                let is_in_use =
                    |purpose: &Purpose| is_in_use(purpose, &record.connections, &unseen);
                let plan = outputs::plan(&wanted, &record.parameters, &observed, is_in_use);
                let is_pending =
                    |name: &String| plan.writes.iter().any(|write| write.name == *name);
                record.parameters.retain(|name, _| {
                    wanted.contains_key(name)
                        || plan.lingering.contains_key(name)
                        || is_pending(name)
                });
                problems.extend(plan.problems);
                writes = plan.writes;
            }
            Err(problem) => problems.push(problem),
        }
        Progress { record, problems, wanted, claims, writes }
    }

    /// Writes the parameters, and returns the record of the whole run.
    pub(super) async fn finish(&self, task: &Task<'_>, progress: Progress) -> Registered {
        let Progress { mut record, mut problems, wanted, claims, writes } = progress;
        let (issuer, before) = (&task.keyring.name, task.record);
        let was_settled = before.generation == task.keyring.generation
            && before.problem.is_none()
            && !before.connections.is_empty();
        // A renamed parameter is written before the old one goes.
        let (puts, deletes): (Vec<_>, Vec<_>) =
            writes.iter().partition(|write| write.value.is_some());
        let earlier_problems = problems.len();
        for mut writes in [puts, deletes] {
            writes.retain(|write| !write.is_move || problems.len() == earlier_problems);
            let results = stream::iter(writes)
                .map(async |write| (write, self.write_parameter(issuer, write).await));
            for (write, result) in results.buffered(OVERLAP).collect::<Vec<_>>().await {
                match result {
                    Ok(()) if was_settled => {
                        Repair::report(&mut record.repairs, &write.change, Timestamp::now())
                    }
                    Ok(()) => tracing::info!(change = %write.change, "changed"),
                    Err(problem) => {
                        problems.push(problem);
                        continue;
                    }
                }
                if !wanted.contains_key(&write.name) {
                    record.parameters.remove(&write.name);
                }
            }
        }

        record.cleared = task.keyring.lifecycle != Lifecycle::Active && problems.is_empty();
        record.problem = Problem::merge(problems);
        (record.uid, record.generation) = (task.keyring.uid.clone(), task.keyring.generation);
        // After a failure the plans may not show all that is in use, so every claim stays.
        if record.problem.is_none() {
            record.claims = claims;
        }
        record
    }

    /// Gives up the claims of `before` that `record` no longer has. Those that fail go back in.
    pub(super) async fn release_claims(
        &self,
        issuer: &Name,
        before: &Registered,
        record: &mut Registered,
    ) {
        for claim in &before.claims - &record.claims {
            if let Err(problem) = self.claims().release(&claim, issuer).await {
                record.claims.insert(claim);
                (record.problem, record.cleared) = (Some(problem), false);
            }
        }
    }

    async fn apply_party(
        &self,
        task: &Task<'_>,
        connection: &Name,
        plan: Result<Plan<Deferred>>,
    ) -> Outcome {
        let held = task.held(connection);
        match plan {
            Ok(plan) => {
                Executor { issuer: &task.keyring.name, claims: self.claims(), held }.run(plan).await
            }
            Err(problem) => {
                Outcome { holdings: held.clone(), problems: vec![problem], changes: Vec::new() }
            }
        }
    }

    async fn write_parameter(&self, issuer: &Name, write: &Write) -> Result<()> {
        if let Some(claim) = &write.claim {
            self.claims().take(claim, issuer).await?;
        }
        let Some(value) = &write.value else {
            return self.parameters.delete(&write.name).await;
        };
        let marker =
            (write.change.action == Action::Create).then(|| self.env.stack.issuer_marker(issuer));
        self.parameters.put(&write.name, value, Sensitivity::Plain, marker.as_deref()).await
    }
}

fn claims(survey: &Survey, wanted: &BTreeMap<String, Output>) -> BTreeSet<Claim> {
    let tracks = survey.plans.values().flatten().flat_map(Plan::tracks);
    let custom =
        wanted.iter().filter(|(_, output)| output.is_custom).map(|(name, _)| outputs::claim(name));
    tracks.flat_map(|track| track.claims.iter().cloned()).chain(custom).collect()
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
