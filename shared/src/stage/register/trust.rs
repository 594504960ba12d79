//! Carrying out one party's plan: which steps may run, and what is held afterwards.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};

use crate::party::{Deferred, Effect, OVERLAP, Plan, Step, Track};
use crate::preview::{Change, join};
use crate::state::{Holding, Holdings};
use crate::store::Claims;
use crate::{Name, Problem, Result};

/// How things stand at one connection after a run.
#[derive(Default)]
pub(super) struct Outcome {
    pub holdings: Holdings,
    pub problems: Vec<Problem>,
    /// The changes that were made, other than upkeep.
    pub changes: Vec<Change>,
}

/// Takes out the steps that may not run. `barrier` is why no trust may be widened, if so.
pub(super) fn admit<A>(plan: &mut Plan<A>, barrier: Option<&Problem>) {
    bar(&mut plan.shared, barrier);
    let barrier = barrier.or(plan.shared.problem.as_ref());
    for track in plan.identities.values_mut() {
        bar(track, barrier);
    }
    if plan.tracks().any(|track| track.problem.is_some()) {
        plan.cleanup.clear();
    }
}

fn bar<A>(track: &mut Track<A>, barrier: Option<&Problem>) {
    let Some(barrier) = track.problem.as_ref().or(barrier).cloned() else {
        return;
    };
    for step in std::mem::take(&mut track.steps) {
        let Effect::Widens { narrowing } = step.effect else {
            track.steps.push(step);
            continue;
        };
        track.problem = Some(barrier.clone());
        track.steps.extend(narrowing.map(|action| narrowing_part(step.change, action)));
    }
}

fn narrowing_part<A>(change: Change, action: A) -> Step<A> {
    Step {
        change: change.note("only the part that narrows trust"),
        effect: Effect::Narrows,
        action,
    }
}

pub(super) struct Executor<'a> {
    pub issuer: &'a Name,
    pub claims: Claims<'a>,
    pub held: &'a Holdings,
}

impl Executor<'_> {
    /// Does no I/O for a plan that has no steps.
    pub(super) async fn run(&self, plan: Plan<Deferred>) -> Outcome {
        let Plan { shared, mut identities, cleanup } = plan;
        let mut outcome = Outcome::default();
        let shared = self.run_track(shared, self.held.shared.as_ref()).await;
        identities.values_mut().for_each(|track| bar(track, shared.problem.as_ref()));

        let run = async |(name, track): (Name, _)| {
            let result = self.run_track(track, self.held.identities.get(&name)).await;
            (name, result)
        };
        let results: BTreeMap<_, _> =
            stream::iter(identities).map(run).buffer_unordered(OVERLAP).collect().await;
        outcome.changes = shared.changes;
        outcome.problems.extend(shared.problem);
        // What holds up many identities is said once.
        let mut failures: Vec<(Problem, Vec<Name>)> = Vec::new();
        for (name, TrackResult { holding, problem, changes }) in results {
            outcome.holdings.identities.extend(holding.map(|holding| (name.clone(), holding)));
            outcome.changes.extend(changes);
            match (failures.iter_mut().find(|(known, _)| Some(known) == problem.as_ref()), problem)
            {
                (Some((_, names)), _) => names.push(name),
                (None, Some(problem)) if !outcome.problems.contains(&problem) => {
                    failures.push((problem, vec![name]))
                }
                (None, _) => {}
            }
        }
        outcome
            .problems
            .extend(failures.into_iter().map(|(problem, names)| problem.about(some_of(&names))));

        if outcome.problems.is_empty() {
            let last = self.run_track(Track { steps: cleanup, ..Track::default() }, None).await;
            outcome.changes.extend(last.changes);
            outcome.problems.extend(last.problem);
        }
        let unfinished = self.held.shared.clone().filter(|_| !outcome.problems.is_empty());
        outcome.holdings.shared = shared.holding.or(unfinished);
        outcome
    }

    async fn run_track(&self, mut track: Track<Deferred>, held: Option<&Holding>) -> TrackResult {
        let mut changes = Vec::new();
        let mut created = None;
        if !track.steps.is_empty()
            && let Err(problem) = self.take_claims(&track).await
        {
            return TrackResult { holding: held.cloned(), problem: Some(problem), changes };
        }
        while !track.steps.is_empty() {
            let Step { change, effect, action } = track.steps.remove(0);
            match action().await {
                Ok(holding) => {
                    tracing::info!(%change, "changed");
                    created = holding.or(created);
                    changes.extend((!matches!(effect, Effect::Upkeep)).then_some(change));
                }
                Err(problem) => {
                    tracing::warn!(%change, %problem, "a change failed");
                    track.problem.get_or_insert(problem);
                    if let Effect::Widens { narrowing: Some(action) } = effect {
                        track.steps.insert(0, narrowing_part(change, action));
                    }
                    bar(&mut track, None);
                }
            }
        }
        let holding =
            created.or(if track.problem.is_none() { track.holding } else { held.cloned() });
        TrackResult { holding, problem: track.problem, changes }
    }

    async fn take_claims(&self, track: &Track<Deferred>) -> Result<()> {
        for claim in &track.claims {
            self.claims.take(claim, self.issuer).await?;
        }
        Ok(())
    }
}

struct TrackResult {
    holding: Option<Holding>,
    problem: Option<Problem>,
    changes: Vec<Change>,
}

fn some_of(names: &[Name]) -> String {
    match names {
        [first, _, _, _, ..] => format!("{first} and {} more", names.len() - 1),
        few => join(few),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reason;
    use crate::preview::Action;

    fn step(action: &'static str, effect: Effect<&'static str>) -> Step<&'static str> {
        Step { change: Change::new(Action::Update, action), effect, action }
    }

    #[test]
    fn a_barrier_stops_only_what_widens_trust() {
        let steps = vec![
            step("attach", Effect::Widens { narrowing: None }),
            step("detach", Effect::Narrows),
            step("swap scopes", Effect::Widens { narrowing: Some("drop a scope") }),
        ];
        let mut plan =
            Plan { cleanup: vec![step("delete provider", Effect::Narrows)], ..Plan::default() };
        plan.identities.insert(Name::literal("app"), Track { steps, ..Track::default() });
        admit(&mut plan, Some(&Problem::new(Reason::NotPublic, "403", "open it")));
        assert_eq!(
            plan.steps().map(|step| step.action).collect::<Vec<_>>(),
            ["detach", "drop a scope"]
        );
        assert!(plan.identities["app"].problem.is_some());
    }
}
