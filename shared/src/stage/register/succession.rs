//! Make before break: which objects in service may go in this pass. Pure.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::manifest::Grant;
use keywell_model::stack::Stack;
use keywell_model::{Name, Problem, Reason, Result};

use super::issuer::Issuer;
use super::outputs::{Output, Parameters};
use super::progress::PartyPlans;
use crate::party;
use crate::party::Call;
use crate::party::contract::{Departure, Step};

struct Judge<'a> {
    stack: &'a Stack,
    /// Worked out only if a successor is asked about.
    outputs: OnceCell<BTreeMap<String, Output>>,
    issuer: &'a Issuer,
    plans: &'a PartyPlans,
    parameters: &'a Result<Parameters>,
    now: Timestamp,
}

/// Judges every departure in `plans`. Returns whether one waits for a successor.
pub(super) fn judge(
    stack: &Stack,
    issuer: &Issuer,
    plans: &mut PartyPlans,
    parameters: &Result<Parameters>,
    now: Timestamp,
) -> bool {
    if issuer.only_closes() {
        for plan in plans.values_mut().flatten() {
            plan.judge(|_| true);
            plan.cleanup = None;
        }
        return false;
    }
    let judge = Judge { stack, outputs: OnceCell::new(), issuer, plans, parameters, now };
    let mut obstacles = BTreeMap::new();
    for (connection, plan) in plans.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?)))
    {
        for departure @ Departure { identity, id, .. } in &plan.departures {
            let obstacle = judge.unknown(identity, connection, id);
            let obstacle =
                obstacle.or_else(|| judge.successor(departure, connection, plan.party.as_ref()));
            obstacles.extend(obstacle.map(|it| ((connection.clone(), identity.clone()), it)));
        }
    }
    let handovers =
        BTreeMap::from_iter(plans.keys().filter_map(|it| Some((it.clone(), judge.handover(it)?))));
    for (connection, plan) in plans.iter_mut() {
        let Ok(plan) = plan else { continue };
        if let Some(problem) = handovers.get(connection) {
            (plan.cleanup, plan.shared.notice) = (None, Some(problem.clone()));
        }
        let obstacle = |identity: &Name| obstacles.get(&(connection.clone(), identity.clone()));
        // As for a held manifest, a preview shows what would follow the confirmation.
        let is_shown =
            |problem: &Problem| issuer.is_preview() && problem.reason == Reason::RemovalHeld;
        plan.judge(|identity| obstacle(identity).is_some_and(|it| !is_shown(it)));
        for (identity, object) in &mut plan.identities {
            object.notice = obstacle(identity).cloned().or(object.notice.take());
        }
    }
    obstacles.values().chain(handovers.values()).any(|problem| problem.reason == Reason::Pending)
}

impl Judge<'_> {
    /// Why a shared object has to stay: another connection to its server may be taking it over.
    fn handover(&self, connection: &Name) -> Option<Problem> {
        let old = self.plans.get(connection)?.as_ref().ok().filter(|it| it.cleanup.is_some())?;
        let (heir, _) = self.plans.iter().find(|(other, plan)| {
            *other != connection
                && plan.as_ref().is_ok_and(|new| {
                    (&new.party, &new.server) == (&old.party, &old.server)
                        && !new.shared.steps.is_empty()
                })
        })?;
        let message = format!("what the identities shared stays until {heir} has taken it over");
        Some(Problem::new(Reason::Pending, message, "the next run looks again"))
    }

    /// Why an identity's unwanted object at a connection has to wait for its successor.
    fn successor(
        &self,
        Departure { identity, id, .. }: &Departure<Call>,
        connection: &Name,
        party: Option<&Name>,
    ) -> Option<Problem> {
        let manifest = self.issuer.manifest()?;
        let lineage = &self.issuer.keyring().lineage;
        let heirs = lineage.heirs(identity, connection);
        let (heir, successors) = heirs.into_iter().find_map(|heir| {
            let grants = &manifest.identities.get(heir)?.grants;
            let all = match grants.at(connection) {
                Some(here) => vec![here],
                None => grants.of_party(party?).collect(),
            };
            (!all.is_empty()).then_some((heir, all))
        })?;
        let mut places = successors.into_iter().map(Grant::connection);
        // It has no successor, and need only not be the last that workloads can find.
        if lineage.dropped.contains(&(heir.clone(), connection.clone()))
            && places.clone().any(|at| self.has_outputs(heir, at))
        {
            return None;
        }
        let propagation = places.clone().find_map(|at| self.propagation(heir, at));
        places
            .find(|at| !self.is_in_service(heir, at) || self.is_yet_to_take_over(heir, at, id))
            .map(|at| {
                let message = format!("the old object stays until {heir} is in service at {at}");
                if self.issuer.suspensions.stop(Some(heir)) {
                    let hint =
                        format!("{heir} is suspended: resume when it is safe, or undo the change");
                    return Problem::new(Reason::Suspended, message, hint);
                }
                let hint = "mend what keeps that from working, or undo the change";
                Problem::new(Reason::Pending, message, hint)
            })
            .or(propagation)
    }

    /// Why a successor that is in place may not work yet.
    fn propagation(&self, identity: &Name, connection: &Name) -> Option<Problem> {
        let from = self.issuer.recorded(connection).identities.get(identity)?.works_from?;
        (self.now < from && !self.issuer.is_preview()).then(|| {
            let message = format!(
                "the old object stays until {from:.0}, while the new one propagates at {connection}"
            );
            let hint =
                "move the workload to the new outputs; the first sweep after that time goes on";
            Problem::new(Reason::Pending, message, hint)
        })
    }

    /// Why an object has to stay that may be newer than the record, and in service.
    fn unknown(&self, identity: &Name, connection: &Name, id: &str) -> Option<Problem> {
        let (issuer, recorded) = (self.issuer, self.issuer.recorded(connection));
        let held = || {
            Problem::new(
                Reason::RemovalHeld,
                "keywell made it, and no manifest that the control bucket knows of has it, as after a restore",
                "apply the latest manifest; to remove it, pass --allow-removal, or upload the manifest's version ID as `confirm`",
            )
        };
        if issuer.removes_unknown || recorded.with_id(id).is_some() {
            return None;
        }
        if issuer.manifest()?.grant(identity, connection).is_some() {
            return Some(held());
        }
        if issuer.knows_of(identity, connection) {
            return None;
        }
        // Only SSM tells an object that is in service from one that a lost create has left.
        if let Err(problem) = self.parameters {
            return Some(problem.clone());
        }
        let mut unknown = issuer.unknown_outputs.values();
        let has_outputs = unknown.any(|purpose| purpose.grant() == Some((identity, connection)));
        (has_outputs || recorded.doubt.is_none()).then(held)
    }

    /// Whether the identity's object is as the manifest says, and workloads can find it. A preview
    /// asks only whether it will be.
    fn is_in_service(&self, identity: &Name, connection: &Name) -> bool {
        let recorded = self.issuer.recorded(connection);
        let (is_settled, recorded) =
            (recorded.settled.is_some(), recorded.identities.get(identity));
        let Some(Ok(plan)) = self.plans.get(connection) else {
            // An entry that is in service beside the one that moves must not hold that up by an outage.
            return is_settled && recorded.is_some() && self.has_outputs(identity, connection);
        };
        let Some(object) = plan.identities.get(identity) else { return false };
        if object.problem.is_some() || plan.shared.problem.is_some() {
            return false;
        }
        if self.issuer.is_preview() {
            return true;
        }
        let is_recorded =
            recorded.zip(object.resource.as_ref()).is_some_and(|(recorded, planned)| {
                (&recorded.id, &recorded.outputs) == (&planned.id, &planned.outputs)
            });
        is_recorded
            && object.steps.iter().all(Step::is_routine)
            && !plan.shared.steps.iter().any(Step::widens)
            && self.has_outputs(identity, connection)
            && self.readers_are_ready(identity, plan.party.as_ref())
    }

    /// Two connections may lead to one server, and a suspension keeps the object from being marked anew.
    fn is_yet_to_take_over(&self, identity: &Name, connection: &Name, id: &str) -> bool {
        let plans = self.plans.get(connection).into_iter().flatten();
        let mut planned = plans.filter_map(|plan| plan.identities.get(identity)?.resource.as_ref());
        self.issuer.suspensions.stop(Some(identity)) && planned.any(|resource| resource.id == id)
    }

    fn has_outputs(&self, identity: &Name, connection: &Name) -> bool {
        let outputs = self
            .outputs
            .get_or_init(|| self.issuer.outputs(self.stack, &self.issuer.record.connections));
        let mut outputs =
            outputs.iter().filter(|(_, it)| it.purpose.grant() == Some((identity, connection)));
        self.parameters.as_ref().is_ok_and(|it| outputs.all(|(name, output)| it.has(name, output)))
    }

    /// A secret is of no use until the identity's other objects, which read it, are in order too.
    fn readers_are_ready(&self, identity: &Name, party: Option<&Name>) -> bool {
        if party.is_none_or(|party| party::info(party).secret_output.is_none()) {
            return true;
        }
        self.issuer.readers().iter().all(|connection| match self.plans.get(connection) {
            None => true,
            Some(Err(_)) => false,
            Some(Ok(plan)) => plan.identities.get(identity).is_none_or(|object| {
                object.problem.is_none() && object.steps.iter().all(Step::is_routine)
            }),
        })
    }
}
