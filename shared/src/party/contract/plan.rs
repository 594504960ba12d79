//! A party's plan, put together from the pairing and from what the party says of each object.

use jiff::Timestamp;
use keywell_model::change::Change;
use keywell_model::state::Ownership;
use keywell_model::{Name, Problem, Reason};

use super::ownership::pair;
use super::steps::Departure;
use super::{Desired, Disposal, ObjectPlan, Observed, Plan, Planner, Scope, Step, suspension};

/// Pure.
pub(crate) fn plan<P: Planner>(
    scope: &Scope<'_>,
    desired: &[Desired<P>],
    observed: &Observed<P>,
) -> Plan<P::Write> {
    let pairing = pair(scope, desired, observed);
    let mut plan = Plan {
        shared: ObjectPlan::with(|plan| P::plan_shared(plan, &pairing)),
        cleanup: P::remove_shared(&pairing),
        ..Plan::default()
    };
    if scope.suspensions.stop(None) {
        plan.shared.freeze(scope.recorded.shared.as_ref());
    }
    plan.shared.steps.extend(endings(P::end_shared(&pairing)));
    let end = |identity: &Name, object| {
        let cutoff = cutoff::<P>(scope, identity);
        endings(cutoff.map(|at| P::end_issued(scope, identity, object, at)).unwrap_or_default())
    };
    for (&name, pair) in &pairing.pairs {
        let mut object =
            ObjectPlan::with(|plan| P::plan_object(plan, pair.as_ref().map_err(Clone::clone)?));
        let mut is_closing = false;
        if let Ok(pair) = pair
            && scope.suspends(name)
        {
            object = suspension::plan(pair, object);
            is_closing = !object.steps.is_empty();
            let found = observed.found.iter().find(|found| found.address == pair.address);
            plan.unended
                .extend(found.and_then(|it| suspension::unended(&pairing, name, it, is_closing)));
        }
        // An object whose adoption is refused is not keywell's to touch.
        if let Ok(pair) = pair
            && let Some(current) = pair.current
            && (pair.recorded.is_some() || object.resource.is_some())
            && !is_closing
        {
            object.steps.extend(end(name, current));
        }
        plan.identities.insert(name.clone(), object);
    }
    plan.occupants = pairing.pairs.values().flatten().filter_map(P::occupant).collect();
    let in_use = observed.found.iter().filter(|found| pairing.in_use.contains(&found.address));
    plan.managed = in_use.map(|found| found.title.clone()).collect();

    for removal in &pairing.removals {
        let mut steps = narrowings(P::remove(scope, removal));
        let object = plan.identities.entry(removal.identity.clone()).or_default();
        if removal.is_duplicate {
            object.steps.extend(steps);
            continue;
        }
        let mut meanwhile = Vec::new();
        if scope.suspends(&removal.identity) {
            let is_released = removal.disposal == Disposal::Release;
            let ownership = if is_released { Ownership::Adopted } else { Ownership::Owned };
            meanwhile =
                narrowings(P::close(scope, &removal.found.address, removal.object, ownership));
            let is_closing = !meanwhile.is_empty();
            plan.unended.extend(suspension::unended(
                &pairing,
                &removal.identity,
                removal.found,
                is_closing,
            ));
            plan.closing.extend(is_closing.then(|| removal.found.id.clone()));
            if pairing.awaited.contains(removal.found.address.as_str()) {
                object.steps.extend(meanwhile);
                plan.held.insert(removal.found.id.clone());
                plan.cleanup = None;
                continue;
            }
            if is_released && is_closing {
                let message = format!("{} is closed before it is released", removal.found.title);
                object.problem =
                    Some(Problem::new(Reason::Pending, message, "the next run goes on"));
                object.steps.extend(meanwhile);
                continue;
            }
        }
        if meanwhile.is_empty() {
            meanwhile.extend(endings(P::secure(&pairing, removal)));
            meanwhile.extend(end(&removal.identity, removal.object));
        }
        let trusts_on = removal.disposal == Disposal::Release && P::INFO.federates;
        if trusts_on {
            // Its release ends nothing, and this is keywell's last chance to.
            steps.splice(..0, end(&removal.identity, removal.object));
        }
        plan.departures.push(Departure {
            identity: removal.identity.clone(),
            id: removal.found.id.clone(),
            steps,
            leftover: trusts_on.then(|| removal.found.title.clone()),
            meanwhile,
        });
    }
    // What is not known to be gone stays recorded, and nothing that depends on its going runs.
    for (identity, problem) in pairing.unreadable {
        let object = match identity {
            Some(identity) => plan.identities.entry(identity).or_default(),
            None => &mut plan.shared,
        };
        object.problem = Some(problem.clone());
    }
    plan
}

/// What an identity got until then is to be ended. A secret that replaced a leaked one is leaked
/// too, if a session that was yet to be ended could read it.
pub(crate) fn cutoff<P: Planner>(scope: &Scope<'_>, identity: &Name) -> Option<Timestamp> {
    let custody = scope.custody.get(identity).filter(|_| P::INFO.secret_output.is_some());
    let exposed_until = custody.and_then(|custody| custody.exposed_until);
    scope.cutoff.max(scope.suspensions.cutoff(Some(identity))).max(exposed_until)
}

pub(super) fn narrowings<W>(writes: Vec<(Change, W)>) -> Vec<Step<W>> {
    writes.into_iter().map(|(change, write)| Step::narrowing(change, write)).collect()
}

fn endings<W>(writes: Vec<(Change, W)>) -> Vec<Step<W>> {
    writes.into_iter().map(|(change, write)| Step::ending(change, write)).collect()
}
