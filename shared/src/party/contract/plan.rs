//! A party's plan, put together from the pairing and from what the party says of each object.

use super::ownership::pair;
use super::{Desired, ObjectPlan, Observed, Plan, Planner, Scope, Step};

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
    for (&name, pair) in &pairing.pairs {
        let object =
            ObjectPlan::with(|plan| P::plan_object(plan, pair.as_ref().map_err(Clone::clone)?));
        plan.identities.insert(name.clone(), object);
    }
    for removal in &pairing.removals {
        let (change, write) = P::remove(scope, removal);
        let step = if removal.awaits_successor {
            Step::after_successor(change, write)
        } else {
            Step::narrowing(change, write)
        };
        plan.identities.entry(removal.identity.clone()).or_default().steps.push(step);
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
