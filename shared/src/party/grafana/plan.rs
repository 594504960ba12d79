//! What to write in Grafana.
//!
//! An account has no field for a marker, so its name carries it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::rotation::{NewToken, Rotation, StoredToken, Token};
use super::settings::TOKEN;
use super::{GrafanaRole, GrafanaSettings};
use crate::party::plan::foreign;
use crate::party::{self, Plan, Step, Tenure, Track};
use crate::preview::Action::{Create, Delete, Release, Update};
use crate::preview::Change;
use crate::state::Holding;
use crate::store::Claim;
use crate::{Name, Result};

pub(super) type Assignment<'a> = party::Assignment<'a, GrafanaSettings>;
pub(super) type Wanted<'a> = party::Wanted<'a, GrafanaSettings>;

pub(crate) struct Observed {
    /// Those that are marked, held or to be adopted, by ID.
    pub(super) accounts: BTreeMap<String, (Account, Vec<Token>)>,
    /// By identity. Absent where the parameter is.
    pub(super) parameters: BTreeMap<Name, StoredToken>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Account {
    pub(super) name: String,
    #[serde(default, skip_serializing)]
    login: String,
    role: GrafanaRole,
    is_disabled: bool,
}

impl Account {
    /// What the record holds of an account. Its number alone would match a stranger's in a rebuilt
    /// Grafana; its login outlasts a rename.
    pub(super) fn proof(&self, id: &str) -> String {
        format!("{id} {}", self.login)
    }
}

#[derive(Debug)]
pub(crate) enum Action {
    Create(Account, Tenure, NewToken),
    Update(String, Account),
    Delete(String),
    Issue(String, NewToken),
    DeleteToken(String, u64),
}

pub(super) fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
    let owner = |id: &str, account: &Account| assignment.owner(&account.proof(id), &account.name);
    let mut plan = Plan::default();
    let mut in_use = BTreeSet::new();
    for (&name, wanted) in &assignment.wanted {
        let mut accounts = observed.accounts.iter();
        let own = accounts
            .find(|(id, (account, _))| owner(id, account).is_some_and(|(owner, _)| owner == *name));
        let id = wanted.grant.adopt.as_ref().or(own.map(|(id, _)| id));
        in_use.extend(id);
        let track = Track::planned(|track| converge(track, assignment, observed, wanted, id));
        // While the account to adopt cannot be had, the one in service stays.
        in_use.extend(own.map(|(id, _)| id).filter(|_| track.problem.is_some()));
        plan.identities.insert(name.clone(), track);
    }

    for (id, (account, _)) in observed.accounts.iter().filter(|(id, _)| !in_use.contains(id)) {
        let Some((name, tenure)) = owner(id, account) else {
            continue;
        };
        if tenure == Tenure::Owned {
            let change = Change::new(Delete, describe(&name)).note("its tokens stop working");
            plan.track(&name).steps.push(Step::narrowing(change, Action::Delete(id.clone())));
        } else if account.name.starts_with(&assignment.marker_prefix) {
            let unmarked =
                Account { name: format!("{}-{name}-{id}", assignment.issuer), ..account.clone() };
            let change =
                Change::new(Release, describe(&name)).note("its token works until it expires");
            plan.track(&name)
                .steps
                .push(Step::narrowing(change, Action::Update(id.clone(), unmarked)));
        }
    }
    plan
}

pub(super) fn parameter(assignment: &Assignment<'_>, wanted: &Wanted<'_>) -> String {
    wanted.grant.view().parameter(&assignment.stack.name, assignment.issuer, wanted.name, TOKEN)
}

fn converge(
    track: &mut Track<Action>,
    assignment: &Assignment<'_>,
    observed: &Observed,
    wanted: &Wanted<'_>,
    id: Option<&String>,
) -> Result<()> {
    let GrafanaSettings { role, disabled, .. } = wanted.grant.settings;
    let object = describe(wanted.name);
    let stored = observed.parameters.get(wanted.name);
    let parameter = parameter(assignment, wanted);
    if stored.is_some_and(|stored| !stored.is_ours) && wanted.grant.adopt.is_none() {
        return Err(foreign(&format!("the parameter {parameter}")));
    }
    track.claims.push(Claim::new("parameter", parameter));
    let rotation = Rotation { assignment, wanted, stored };

    let Some((id, (current, tokens))) = id.and_then(|id| observed.accounts.get_key_value(id))
    else {
        wanted.check_may_create()?;
        let name = assignment.marker_text(wanted.name, wanted.grant.tenure());
        let change = Change::new(Create, object).field("role", "", format!("{role:?}"));
        let account = Account { name, login: String::new(), role, is_disabled: disabled };
        track.steps.push(Step::widening(
            change,
            Action::Create(account, wanted.grant.tenure(), rotation.new_token()),
        ));
        return Ok(());
    };

    let tenure = assignment.take_over(wanted, &current.proof(id), &current.name, &object)?;
    track.holding = Some(Holding::new(&current.proof(id), tenure, []));
    let name = if tenure == Tenure::Adopted && !current.name.starts_with(&assignment.marker_prefix)
    {
        // People know the account by this name. The manifest and the record say that it is held.
        track
            .claims
            .push(Claim::new("Grafana account", format_args!("{id} at {}", assignment.connection)));
        current.name.clone()
    } else {
        assignment.marker_text(wanted.name, tenure)
    };
    let desired = Account { name, login: current.login.clone(), role, is_disabled: disabled };
    if *current != desired {
        let change = Change::new(Update, object)
            .field("name", &current.name, &desired.name)
            .field("role", format!("{:?}", current.role), format!("{role:?}"))
            .field("disabled", current.is_disabled, disabled);
        let common = Account {
            role: role.min(current.role),
            is_disabled: disabled || current.is_disabled,
            ..desired.clone()
        };
        let write = |account: &Account| Action::Update(id.clone(), account.clone());
        track.steps.push(Step::replacing(change, [current, &common, &desired], write));
    }
    track.steps.extend(rotation.steps(id, tokens));
    Ok(())
}

pub(super) fn describe(identity: &Name) -> String {
    format!("Grafana service account {identity}")
}
