//! Working through a survey: the parties' steps, and then the parameters.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use super::Register;
use super::outputs::{self, Output, Write};
use super::progress::Progress;
use super::survey::{Survey, Task};
use super::trust::{Executor, Outcome};
use crate::party::{Deferred, OVERLAP, Plan};
use crate::preview::Action;
use crate::state::Registered;
use crate::store::Claim;
use crate::{Name, Result};

impl Register {
    /// The record with all that the survey may bring into being, to be stored before any of it
    /// is. A run that follows a crash then knows where to look, whatever its manifest says.
    pub(super) fn intent(&self, task: &Task<'_>, survey: &Survey) -> Registered {
        let mut record = task.record.clone();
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
        let mut progress = Progress {
            record: self.intent(task, &survey),
            claims: claims(&survey, &self.outputs(task, &BTreeMap::new())),
            problems: Vec::new(),
            writes: Vec::new(),
        };
        let unseen = survey.unseen();
        let outcomes = survey.plans.into_iter().map(async |(connection, plan)| {
            let outcome = self.apply_party(task, &connection, plan).await;
            (connection, outcome)
        });
        for (connection, outcome) in join_all(outcomes).await {
            progress.note_party(task, connection, outcome, Timestamp::now());
        }

        let wanted = self.outputs(task, &progress.record.connections);
        match self.observe_parameters(task, &wanted, survey.values).await {
            Ok(observed) => progress.plan_parameters(&wanted, &observed, &unseen),
            Err(problem) => progress.problems.push(problem),
        }
        progress
    }

    /// Writes the parameters, and returns the record of the whole run.
    pub(super) async fn finish(&self, task: &Task<'_>, mut progress: Progress) -> Registered {
        let (puts, mut deletes): (Vec<_>, Vec<_>) =
            progress.writes.drain(..).partition(|write| write.value.is_some());
        // A renamed parameter is written before the old one goes.
        if !self.write_parameters(task, &puts, &mut progress).await {
            deletes.retain(|write| !write.is_move);
        }
        self.write_parameters(task, &deletes, &mut progress).await;
        progress.into_record(task)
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

    /// Returns whether all succeeded.
    async fn write_parameters(
        &self,
        task: &Task<'_>,
        writes: &[Write],
        progress: &mut Progress,
    ) -> bool {
        let results =
            stream::iter(writes).map(|write| self.write_parameter(&task.keyring.name, write));
        let results: Vec<_> = results.buffered(OVERLAP).collect().await;
        let all_succeeded = results.iter().all(Result::is_ok);
        for (write, result) in writes.iter().zip(results) {
            match result {
                Ok(true) => progress.note_parameter(task, write, Timestamp::now()),
                Ok(false) => {}
                Err(problem) => progress.problems.push(problem),
            }
        }
        all_succeeded
    }

    /// `false` if the parameter was there all along, and SSM did not show it yet.
    async fn write_parameter(&self, issuer: &Name, write: &Write) -> Result<bool> {
        if let Some(claim) = &write.claim {
            self.claims().take(claim, issuer).await?;
        }
        let Some(value) = &write.value else {
            return self.secrets.parameters.delete(&write.name).await.map(|()| true);
        };
        let marker =
            (write.change.action == Action::Create).then(|| self.env.stack.issuer_marker(issuer));
        self.secrets.parameters.put(&write.name, value, marker.as_deref()).await
    }
}

fn claims(survey: &Survey, wanted: &BTreeMap<String, Output>) -> BTreeSet<Claim> {
    let tracks = survey.plans.values().flatten().flat_map(Plan::tracks);
    let custom =
        wanted.iter().filter(|(_, output)| output.is_custom).map(|(name, _)| outputs::claim(name));
    tracks.flat_map(|track| track.claims.iter().cloned()).chain(custom).collect()
}
