//! Running the steps for a party's objects.

use futures_util::{StreamExt, stream};
use keywell_model::state::{Resource, Resources};
use keywell_model::{Name, Result};

use super::outcome::{ObjectOutcome, Outcome};
use crate::io::store::Claims;
use crate::party::Call;
use crate::party::contract::{Effect, OVERLAP, ObjectPlan, Plan, Step};

pub(super) struct Executor<'a> {
    pub issuer: &'a Name,
    pub claims: Claims<'a>,
    pub recorded: &'a Resources,
}

impl Executor<'_> {
    /// Runs all but the clean-up.
    pub(super) async fn run(&self, plan: Plan<Call>) -> Outcome {
        let shared = self.run_object(plan.shared, self.recorded.shared.as_ref()).await;
        let run = async |(name, mut object): (Name, ObjectPlan<Call>)| {
            object.admit(shared.problem.as_ref());
            let outcome = self.run_object(object, self.recorded.identities.get(&name)).await;
            (name, outcome)
        };
        let identities = stream::iter(plan.identities).map(run).buffer_unordered(OVERLAP);
        let identities = identities.collect().await;
        Outcome::new(shared, identities, self.recorded)
    }

    pub(super) async fn run_object(
        &self,
        mut plan: ObjectPlan<Call>,
        recorded: Option<&Resource>,
    ) -> ObjectOutcome {
        if !plan.steps.is_empty()
            && let Err(problem) = self.take_claims(&plan).await
        {
            plan.problem = Some(problem);
            plan.steps.clear();
        }
        let (mut changes, mut created) = (Vec::new(), None);
        while !plan.steps.is_empty() {
            let Step { change, effect, write } = plan.steps.remove(0);
            match write().await {
                Ok(resource) => {
                    tracing::info!(%change, "changed");
                    created = resource.or(created);
                    if !matches!(effect, Effect::Upkeep) {
                        changes.push(change);
                    }
                }
                Err(problem) => {
                    tracing::warn!(%change, %problem, "a change failed");
                    plan.problem.get_or_insert(problem);
                    if let Effect::Widens { narrowing: Some(write) } = effect {
                        plan.steps.insert(0, Step::narrowing_part(change, write));
                    }
                    plan.admit(None);
                }
            }
        }
        let ObjectOutcome { resource, problem, .. } = ObjectOutcome::expected(&plan, recorded);
        ObjectOutcome { resource: created.or(resource), problem, changes }
    }

    async fn take_claims(&self, plan: &ObjectPlan<Call>) -> Result<()> {
        for claim in &plan.claims {
            self.claims.take(claim, self.issuer).await?;
        }
        Ok(())
    }
}
