//! `register`'s writes: its intent, the parties' steps, the parameters, its record, the status.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use keywell_model::change::Action;
use keywell_model::state::Registered;
use keywell_model::{Name, Result};

use super::execute::Executor;
use super::issuer::Issuer;
use super::outcome::Outcome;
use super::outputs::{Parameters, Write};
use super::plan::Plan;
use super::progress::Progress;
use super::{Register, status};
use crate::io::cache::Freshness;
use crate::io::store::Stored;
use crate::party::Call;
use crate::party::contract::{self, OVERLAP, ObjectPlan};
use crate::stage::{Health, Stage};

impl Register {
    pub(super) async fn carry_out(&self, plan: Plan) -> Result<Health> {
        let Plan { issuer, is_outdated, parties, parameters, .. } = plan;
        if is_outdated {
            return Ok(Health::NotReady);
        }
        let (stack, name) = (&self.env.stack, issuer.name());
        let mut stored = issuer.stored.clone();
        let mut progress = Progress::begin(stack, &issuer, &parties);
        let claimed = progress.record.claims.clone();
        if issuer.has_duties() {
            self.save(name, &progress.record, &mut stored).await?;
        }

        let outcomes = parties.into_iter().map(async |(connection, plan)| {
            let outcome = match plan {
                Ok(plan) => self.apply_party(&issuer, &connection, plan).await,
                Err(problem) => Outcome::unobserved(problem, issuer.recorded(&connection)),
            };
            (connection, outcome)
        });
        for (connection, outcome) in join_all(outcomes).await {
            progress.note_party(&connection, outcome, Timestamp::now());
        }
        self.apply_parameters(name, parameters, &mut progress).await;

        let mut record = progress.into_record();
        for claim in &claimed - &record.claims {
            if let Err(problem) = self.claims().release(&claim, name).await {
                record.claims.insert(claim);
                (record.problem, record.cleared) = (Some(problem), false);
            }
        }
        if let Some(problem) = &record.problem {
            tracing::warn!(reason = %problem.reason, %problem, "not everything is registered");
        }
        self.save(name, &record, &mut stored).await?;

        let status =
            status::build(stack, &issuer.published, &record, issuer.status(), Timestamp::now());
        if issuer.status() != Some(&status) {
            self.env
                .control
                .write(name, &status, Stored::expect(issuer.stored_status.as_ref()))
                .await?;
        }
        Ok(status::health(&issuer.published, &record, &status))
    }

    async fn apply_party(
        &self,
        issuer: &Issuer,
        connection: &Name,
        mut plan: contract::Plan<Call>,
    ) -> Outcome {
        let recorded = issuer.recorded(connection);
        let executor = Executor { issuer: issuer.name(), claims: self.claims(), recorded };
        let cleanup = plan.cleanup.take();
        let mut outcome = executor.run(plan).await;
        if let Some(mut cleanup) = cleanup
            && outcome.problems.is_empty()
        {
            if !outcome.changes.is_empty() {
                cleanup = self.plan_cleanup(issuer, connection).await.unwrap_or_else(|problem| {
                    ObjectPlan { problem: Some(problem), ..ObjectPlan::default() }
                });
            }
            outcome.note_shared(executor.run_object(cleanup, recorded.shared.as_ref()).await);
        }
        outcome
    }

    /// Whether a shared object may go depends on who uses it once the issuer's own objects are gone.
    async fn plan_cleanup(&self, issuer: &Issuer, connection: &Name) -> Result<ObjectPlan<Call>> {
        let scope = issuer.scope(&self.env.stack, connection, Timestamp::now());
        let client = self.clients.get(connection).await?;
        let plan = client.observe(&scope, Freshness::Fresh).await?.plan(&scope);
        if let Some(problem) = plan.objects().find_map(|object| object.problem.clone()) {
            return Err(problem);
        }
        // If it is needed after all, it gets the upkeep that the first plan saw no need for.
        Ok(plan.cleanup.unwrap_or(plan.shared))
    }

    async fn apply_parameters(
        &self,
        issuer: &Name,
        mut observed: Result<Parameters>,
        progress: &mut Progress<'_>,
    ) {
        if let Ok(parameters) = &mut observed
            && let Err(problem) =
                self.trace_parameters(issuer, &progress.outputs(), parameters).await
        {
            observed = Err(problem);
        }
        let writes = progress.plan_parameters(&observed).into_iter();
        let (puts, mut deletes): (Vec<_>, Vec<_>) = writes.partition(|write| write.value.is_some());
        // A renamed parameter is written before the old one goes.
        if !self.write_parameters(issuer, &puts, progress).await {
            deletes.retain(|write| !write.is_move);
        }
        self.write_parameters(issuer, &deletes, progress).await;
    }

    /// Returns whether all succeeded.
    async fn write_parameters(
        &self,
        issuer: &Name,
        writes: &[Write],
        progress: &mut Progress<'_>,
    ) -> bool {
        let results = stream::iter(writes).map(|write| self.write_parameter(issuer, write));
        let results: Vec<_> = results.buffered(OVERLAP).collect().await;
        let all_succeeded = results.iter().all(Result::is_ok);
        for (write, result) in writes.iter().zip(results) {
            match result {
                Ok(true) => progress.note_parameter(write, Timestamp::now()),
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

    async fn save(
        &self,
        issuer: &Name,
        record: &Registered,
        stored: &mut Option<Stored<Registered>>,
    ) -> Result<()> {
        if stored.as_ref().is_none_or(|stored| stored.value != *record) {
            let etag =
                self.env.control.write(issuer, record, Stored::expect(stored.as_ref())).await?;
            *stored = Some(Stored { value: record.clone(), etag });
        }
        Ok(())
    }
}
