//! A suspended identity's object is closed, and otherwise left as it is: nothing that a manifest
//! says can open it, and nothing that is wrong with one can keep it open. Its ordinary plan reopens it.

use keywell_model::hash::random_id;
use keywell_model::state::{Ownership, Resource, Unended};
use keywell_model::{Name, Period};

use super::plan::narrowings;
use super::{Found, ObjectPlan, Pair, Pairing, Planner};

/// [Recorded](Resource::own) of an object that keywell has closed, and so may reopen.
pub(crate) const SUSPENDED: &str = "suspended";
/// For the time between planning a write and its taking effect.
const MARGIN: Period = Period::from_secs(300);

const CLOSED: &str = "keywell-suspended-";

/// For a party with no off switch. A leaked key can sign any subject that is known, so this has 128
/// random bits, which must go no further than the call that carries them.
pub(crate) fn closed_subject() -> String {
    format!("{CLOSED}{}", random_id())
}

pub(crate) fn is_closed_subject(subject: &str) -> bool {
    let is_random = |it: &str| it.len() == 32 && it.bytes().all(|byte| byte.is_ascii_hexdigit());
    subject.strip_prefix(CLOSED).is_some_and(is_random)
}

/// What an object has issued, and that keywell cannot end.
pub(crate) struct Issued {
    pub what: &'static str,
    /// `None` if it may never expire.
    pub lifetime: Option<Period>,
}

/// What is to be done in the place of `usual`.
pub(super) fn plan<P: Planner>(
    pair: &Pair<'_, P>,
    usual: ObjectPlan<P::Write>,
) -> ObjectPlan<P::Write> {
    let mut plan = ObjectPlan { claims: usual.claims, ..ObjectPlan::default() };
    let Some(object) = pair.current else { return plan };
    // The steps that would have seen to the keys do not run.
    let planned = usual.resource.map(|it| Resource { keys_as_of: None, ..it });
    plan.resource = pair.recorded.cloned().or(planned);
    if plan.resource.is_none() && pair.ownership == Ownership::Adopted {
        return ObjectPlan { problem: usual.problem, ..plan };
    }
    plan.steps = narrowings(P::close(pair.scope, &pair.address, object, pair.ownership));
    if let Some(resource) = &mut plan.resource
        && (!plan.steps.is_empty() || pair.recorded.is_none())
    {
        resource.own.insert(SUSPENDED.to_owned());
    }
    plan
}

/// The object's ID, and what it leaves unended if its identity is suspended. The time counts from
/// when it is closed.
pub(super) fn unended<P: Planner>(
    pairing: &Pairing<'_, P>,
    identity: &Name,
    found: &Found<P::Object>,
    is_closing: bool,
) -> Option<(String, Unended)> {
    let scope = pairing.scope;
    let object = found.object.as_ref().ok().filter(|_| scope.suspends(identity))?;
    let Issued { what, lifetime } = P::unended(pairing, &found.address, object)?;
    let until = lifetime.map(|it| it.after(MARGIN.after(scope.now)));
    let known = scope.recorded.with_id(&found.id).and_then(|(_, it)| it.unended.as_deref());
    let unended = known.filter(|_| !is_closing).cloned();
    Some((found.id.clone(), unended.unwrap_or(Unended { what: what.to_owned(), until })))
}
