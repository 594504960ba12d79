//! Make before break: which objects in service may go in this pass. Pure.

use std::collections::BTreeMap;

use keywell_model::stack::Stack;
use keywell_model::{Name, Problem, Reason, Result};

use super::issuer::Issuer;
use super::outputs::Parameters;
use super::progress::PartyPlans;
use crate::party;
use crate::party::contract::Step;

struct Judge<'a> {
    stack: &'a Stack,
    issuer: &'a Issuer,
    plans: &'a PartyPlans,
    parameters: &'a Result<Parameters>,
}

/// Judges every departure in `plans`. Returns whether one waits for a successor.
pub(super) fn judge(
    stack: &Stack,
    issuer: &Issuer,
    plans: &mut PartyPlans,
    parameters: &Result<Parameters>,
) -> bool {
    let judge = Judge { stack, issuer, plans, parameters };
    let mut obstacles = BTreeMap::new();
    for (connection, plan) in plans.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?)))
    {
        for identity in plan.departures.iter().map(|departure| &departure.identity) {
            let obstacle = judge.obstacle(identity, connection, plan.party.as_ref());
            obstacles.extend(obstacle.map(|it| ((connection.clone(), identity.clone()), it)));
        }
    }
    for (connection, plan) in plans.iter_mut() {
        let Ok(plan) = plan else { continue };
        let obstacle = |identity: &Name| obstacles.get(&(connection.clone(), identity.clone()));
        // As for a held manifest, a preview shows what would follow the confirmation.
        let is_shown =
            |problem: &Problem| issuer.is_preview() && problem.reason == Reason::RemovalHeld;
        plan.judge(|identity| obstacle(identity).is_some_and(|it| !is_shown(it)));
        for (identity, object) in &mut plan.identities {
            object.notice = obstacle(identity).cloned().or(object.notice.take());
        }
    }
    obstacles.values().any(|problem| problem.reason == Reason::Pending)
}

impl Judge<'_> {
    /// Why an identity's unwanted object at a connection has to stay for now.
    fn obstacle(
        &self,
        identity: &Name,
        connection: &Name,
        party: Option<&Name>,
    ) -> Option<Problem> {
        let manifest = self.issuer.manifest()?;
        if let Some(problem) = self.unknown(identity, connection) {
            return Some(problem);
        }
        let heir = self.issuer.keyring().lineage.heir(identity, connection);
        let grants = &manifest.identities.get(heir)?.grants;
        let moved = || grants.iter().find(|grant| Some(&grant.party) == party);
        let at = grants.at(connection).or_else(moved)?.connection();
        (!self.is_in_service(heir, at)).then(|| {
            let message = format!("the old object stays until {heir} is in service at {at}");
            let hint = "mend what keeps that from working, or undo the change";
            Problem::new(Reason::Pending, message, hint)
        })
    }

    /// Fails for an object that is newer than the record, and may be in service.
    fn unknown(&self, identity: &Name, connection: &Name) -> Option<Problem> {
        let issuer = self.issuer;
        if issuer.knows_of(identity, connection) {
            return None;
        }
        // Only SSM tells an object that is in service from one that a lost create has left.
        if let Err(problem) = self.parameters {
            return Some(problem.clone());
        }
        let mut unknown = issuer.unknown_outputs.values();
        let has_outputs = unknown.any(|purpose| purpose.grant() == Some((identity, connection)));
        (has_outputs || issuer.recorded(connection).doubt.is_none()).then(|| {
            Problem::new(
                Reason::RemovalHeld,
                "keywell made it, and no manifest that the control bucket knows of has it, as after a restore",
                "apply the latest manifest; to remove it, pass --allow-removal, or upload the manifest's version ID as `confirm`",
            )
        })
    }

    /// Whether the identity's object is as the manifest says, and workloads can find it. A preview
    /// asks only whether it will be.
    fn is_in_service(&self, identity: &Name, connection: &Name) -> bool {
        let Some(Ok(plan)) = self.plans.get(connection) else { return false };
        let Some(object) = plan.identities.get(identity) else { return false };
        if object.problem.is_some() || plan.shared.problem.is_some() {
            return false;
        }
        if self.issuer.is_preview() {
            return true;
        }
        let recorded = self.issuer.recorded(connection).identities.get(identity);
        let is_recorded =
            recorded.zip(object.resource.as_ref()).is_some_and(|(recorded, planned)| {
                (&recorded.id, &recorded.outputs) == (&planned.id, &planned.outputs)
            });
        let outputs = self.issuer.outputs(self.stack, &self.issuer.record.connections);
        let mut outputs =
            outputs.iter().filter(|(_, it)| it.purpose.grant() == Some((identity, connection)));
        is_recorded
            && object.steps.iter().all(Step::is_routine)
            && !plan.shared.steps.iter().any(Step::widens)
            && self
                .parameters
                .as_ref()
                .is_ok_and(|it| outputs.all(|(name, output)| it.has(name, output)))
            && self.readers_are_ready(identity, plan.party.as_ref())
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
