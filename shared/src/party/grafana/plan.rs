//! What to write in Grafana.

use std::collections::BTreeMap;

use keywell_model::change::{Action, Change};
use keywell_model::state::{Claim, Ownership, Resource};
use keywell_model::{Name, Result};

use super::Grafana;
use super::account::Account;
use super::rotation::{Chore, NewToken, Rotation, StoredToken};
use super::settings::{GrafanaSettings, token_parameter};
use crate::party::contract::{Disposal, ObjectPlan, Pair, Planner, Removal, Scope, Step, foreign};

/// By identity. Absent where the parameter is.
pub(super) type StoredTokens = BTreeMap<Name, StoredToken>;

#[derive(Debug)]
pub(crate) enum Write {
    Create(Account, Ownership, NewToken),
    Update(Account),
    Delete(u64),
    Issue(u64, NewToken),
    DeleteToken { account: u64, token: u64 },
}

impl Planner for Grafana {
    type Shared = StoredTokens;
    type Object = Account;
    type Write = Write;

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let (scope, stored) = (pair.scope, pair.shared);
        let Pair { desired: identity, ownership, marker, .. } = pair;
        let GrafanaSettings { role, disabled, .. } = identity.grant.settings;
        let object = describe(&identity.name);
        let stored = stored.get(&identity.name);
        let parameter = token_parameter(scope, identity);
        if stored.is_some_and(|stored| !stored.is_ours) && identity.grant.adopt.is_none() {
            return Err(foreign(&format!("the parameter {parameter}")));
        }
        plan.claims.push(Claim::new("parameter", parameter));
        let rotation = Rotation { scope, identity, stored };

        let Some((_, current)) = pair.current else {
            let (name, login, tokens) = (marker.clone(), String::new(), Vec::new());
            let account = Account { id: 0, name, login, role, is_disabled: disabled, tokens };
            let write = Write::Create(account, *ownership, rotation.new_token());
            plan.steps
                .push(Step::widening(Change::new(Action::Create, object).set("role", role), write));
            return Ok(());
        };

        plan.resource = Some(Resource::new(&current.proof(), *ownership, ()));
        let mut desired = Account { role, is_disabled: disabled, ..current.clone() };
        if *ownership == Ownership::Adopted && !current.name.starts_with(&scope.marker) {
            // People know the account by its name, so only the manifest and the record say whose it is.
            let account = format_args!("{} at {}", current.id, scope.connection);
            plan.claims.push(Claim::new("Grafana account", account));
        } else {
            desired.name.clone_from(marker);
        }
        if *current != desired {
            let change = Change::new(Action::Update, &object)
                .field("name", &current.name, &desired.name)
                .field("role", current.role, role)
                .field("disabled", current.is_disabled, disabled);
            let common = Account {
                role: role.min(current.role),
                is_disabled: disabled || current.is_disabled,
                ..desired.clone()
            };
            let write = |account: &Account| Write::Update(account.clone());
            plan.steps.push(Step::replacing(change, [current, &common, &desired], write));
        }
        for chore in rotation.chores(&current.tokens) {
            let change = |action, token| Change::new(action, format!("{token} of {object}"));
            let delete = |token| Write::DeleteToken { account: current.id, token };
            let issue = || Write::Issue(current.id, rotation.new_token());
            plan.steps.push(match chore {
                Chore::DeleteOld(id) => {
                    Step::upkeep(change(Action::Delete, "old token"), delete(id))
                }
                Chore::DeleteUnstored(id) => {
                    Step::upkeep(change(Action::Delete, "unstored token"), delete(id))
                }
                Chore::Renew => Step::upkeep(change(Action::Create, "token"), issue()),
                // Not held back with the steps that widen trust: the workload has no token meanwhile.
                Chore::Restore => Step::narrowing(change(Action::Create, "token"), issue()),
            });
        }
        Ok(())
    }

    fn remove(scope: &Scope<'_>, removal: &Removal<'_, Self>) -> (Change, Write) {
        let Removal { identity, object: account, .. } = removal;
        let change = |action| Change::new(action, describe(identity));
        match removal.disposal {
            Disposal::Delete => {
                (change(Action::Delete).note("its tokens stop working"), Write::Delete(account.id))
            }
            Disposal::Release => {
                let name = format!("{}-{identity}-{}", scope.issuer, account.id);
                let unmarked = Account { name, ..Account::clone(account) };
                (
                    change(Action::Release).note("its token works until it expires"),
                    Write::Update(unmarked),
                )
            }
        }
    }
}

fn describe(identity: &Name) -> String {
    format!("Grafana service account {identity}")
}
