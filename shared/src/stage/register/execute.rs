//! Running the steps for a party's objects.

use std::mem::take;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use keywell_model::state::{Resource, Resources};
use keywell_model::{Name, Problem, Result};

use super::issuer::Issuer;
use super::outcome::{ObjectOutcome, Outcome};
use super::shift::Shift;
use crate::io::store::Claims;
use crate::party::Call;
use crate::party::contract::{Effect, OVERLAP, ObjectPlan, Plan, Step};

pub(super) struct Executor<'a> {
    pub issuer: &'a Issuer,
    pub claims: Claims<'a>,
    pub recorded: &'a Resources,
    pub shift: &'a Shift,
    pub clock: fn() -> Timestamp,
}

impl Executor<'_> {
    /// Runs all but the clean-up. `made` hears of each object as soon as that is in order.
    pub(super) async fn run(
        &self,
        mut plan: Plan<Call>,
        made: impl Fn(Option<&Name>, &Resource),
    ) -> Outcome {
        let shared = self.run_object(take(&mut plan.shared), self.recorded.shared.as_ref()).await;
        shared.in_order().into_iter().for_each(|resource| made(None, resource));
        let has_new_revocation = self.issuer.has_new_revocation();
        let is_urgent = |name: &Name, object: &ObjectPlan<Call>| {
            object.is_urgent(has_new_revocation) || self.issuer.suspensions.stop(Some(name))
        };
        let run = async |(name, mut object): (Name, ObjectPlan<Call>)| {
            object.admit(shared.problem.as_ref());
            if !object.steps.is_empty()
                && let Err(problem) = self.shift.admit(is_urgent(&name, &object))
            {
                object.stop(problem);
            }
            let outcome = self.run_object(object, self.recorded.identities.get(&name)).await;
            outcome.in_order().into_iter().for_each(|resource| made(Some(&name), resource));
            (name, outcome)
        };
        let mut identities = Vec::from_iter(take(&mut plan.identities));
        identities.sort_by_key(|(name, object)| !is_urgent(name, object));
        let identities = stream::iter(identities).map(run).buffer_unordered(OVERLAP);
        let identities = identities.collect().await;
        Outcome::new(&plan, shared, identities, self.recorded)
    }

    pub(super) async fn run_object(
        &self,
        mut plan: ObjectPlan<Call>,
        recorded: Option<&Resource>,
    ) -> ObjectOutcome {
        if !plan.steps.is_empty()
            && let Err(problem) = self.take_claims(&plan).await
        {
            plan.stop(problem);
        }
        let (mut changes, mut created, mut ended_at) = (Vec::new(), None, None);
        while !plan.steps.is_empty() {
            let is_routine = plan.steps[0].is_routine();
            let Step { change, effect, write } = plan.steps.remove(0);
            match write().await {
                Ok(resource) => {
                    tracing::info!(%change, "changed");
                    self.shift.count_change();
                    created = resource.or(created);
                    if matches!(effect, Effect::Ends) {
                        ended_at = Some((self.clock)());
                    }
                    if !is_routine {
                        changes.push(change);
                    }
                }
                Err(problem) if matches!(effect, Effect::Ends) => {
                    tracing::warn!(%change, %problem, "what was issued is not ended");
                    plan.notice = Problem::merge(plan.notice.take().into_iter().chain([problem]));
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
        let expected = ObjectOutcome::expected(&plan, recorded);
        let resource = created.or(expected.resource);
        let resource = resource.map(|it| Resource { ended_at: it.ended_at.max(ended_at), ..it });
        ObjectOutcome { resource, changes, ..expected }
    }

    async fn take_claims(&self, plan: &ObjectPlan<Call>) -> Result<()> {
        for claim in &plan.claims {
            self.claims.take(claim, self.issuer.name()).await?;
        }
        Ok(())
    }
}
