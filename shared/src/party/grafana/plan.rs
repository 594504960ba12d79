//! What to write in Grafana.
//!
//! Neither an account nor a token has a field for a marker, so their names carry it. A token's
//! name also says which version of its SSM parameter it is to become. Comparing that with the
//! parameter tells a stored token from one that a crash left unstored, with no record and without
//! reading the secret.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::settings::TOKEN;
use super::{GrafanaRole, GrafanaSettings};
use crate::party::plan::foreign;
use crate::party::{self, Effect, Plan, Step, Tenure, Track};
use crate::preview::Action::{Create, Delete, Release, Update};
use crate::preview::Change;
use crate::state::Holding;
use crate::store::Claim;
use crate::{Name, Period, Result};

pub(super) type Assignment<'a> = party::Assignment<'a, GrafanaSettings>;
pub(super) type Wanted<'a> = party::Wanted<'a, GrafanaSettings>;

pub(crate) struct Observed {
    /// Those that are marked, held or to be adopted, by ID.
    pub(super) accounts: BTreeMap<String, (Account, Vec<Token>)>,
    /// By identity. Absent where the parameter is.
    pub(super) parameters: BTreeMap<Name, StoredToken>,
}

pub(super) struct StoredToken {
    pub version: i64,
    pub may_overwrite: bool,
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

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Token {
    id: u64,
    name: String,
    created: Option<Timestamp>,
    expiration: Option<Timestamp>,
    last_used_at: Option<Timestamp>,
    is_revoked: Option<bool>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Create(Account, Tenure, NewToken),
    Update(String, Account),
    Delete(String),
    Issue(String, NewToken),
    DeleteToken(String, u64),
}

#[derive(Debug)]
pub(crate) struct NewToken {
    pub(super) name: String,
    pub(super) seconds_to_live: u64,
    pub(super) parameter: String,
    /// Set if the parameter has to be created.
    pub(super) marker: Option<String>,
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
    if stored.is_some_and(|stored| !stored.may_overwrite) {
        return Err(foreign(&format!("the parameter {parameter}")));
    }
    track.claims.push(Claim::new("parameter", parameter));
    let rotation =
        Rotation { assignment, wanted, version: stored.map_or(0, |stored| stored.version) };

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

struct Rotation<'a> {
    assignment: &'a Assignment<'a>,
    wanted: &'a Wanted<'a>,
    /// The parameter's version; 0 if it is absent.
    version: i64,
}

impl Rotation<'_> {
    fn steps(&self, account: &str, tokens: &[Token]) -> Vec<Step<Action>> {
        let now = self.assignment.now;
        let every = self.wanted.grant.settings.rotate_every;
        let half = Period::from_secs(every.as_secs() / 2);
        let ours: Vec<_> =
            tokens.iter().filter_map(|token| Some((self.version_of(token)?, token))).collect();
        let stored =
            ours.iter().filter(|(version, _)| *version == self.version).map(|(_, token)| *token);
        let stored =
            stored.max_by_key(|token| token.id).filter(|token| token.is_revoked != Some(true));
        let age_reaches = |period: Period| {
            stored.is_some_and(|token| token.created.is_none_or(|at| period.after(at) <= now))
        };
        let object = |what| format!("{what} of {}", describe(self.wanted.name));

        let mut steps = Vec::new();
        for &(version, token) in
            ours.iter().filter(|(_, token)| stored.is_none_or(|stored| stored.id != token.id))
        {
            // One that has been used was stored, in a parameter that has since been deleted.
            let is_unstored = version == self.version + 1 && token.last_used_at.is_none();
            if is_unstored || age_reaches(half) {
                let change = Change::new(
                    Delete,
                    object(if is_unstored { "unstored token" } else { "old token" }),
                );
                let action = Action::DeleteToken(account.to_owned(), token.id);
                steps.push(Step { change, effect: Effect::Upkeep, action });
            }
        }
        // The second test matters once `rotateEvery` has been raised past the token's own life.
        let is_due =
            age_reaches(every) || stored.is_some_and(|token| token.has_spent_three_quarters(now));
        if stored.is_none() || is_due {
            // Not held back with the steps that widen trust: the old token would just expire.
            let effect = if is_due { Effect::Upkeep } else { Effect::Narrows };
            let action = Action::Issue(account.to_owned(), self.new_token());
            steps.push(Step { change: Change::new(Create, object("token")), effect, action });
        }
        steps
    }

    fn new_token(&self) -> NewToken {
        let every = self.wanted.grant.settings.rotate_every.as_secs();
        // Names are unique across the organisation, and versions start again with the parameter.
        let unique = self.assignment.now.as_millisecond();
        NewToken {
            name: format!(
                "{} {} v{} {unique}",
                self.assignment.marker_prefix,
                self.wanted.name,
                self.version + 1
            ),
            // Enough for the overlap, and for some missed sweeps.
            seconds_to_live: every + every.max(3600),
            parameter: parameter(self.assignment, self.wanted),
            marker: (self.version == 0)
                .then(|| self.assignment.stack.issuer_marker(self.assignment.issuer)),
        }
    }

    /// `None` for a token that someone else made.
    fn version_of(&self, token: &Token) -> Option<i64> {
        let words: Vec<_> = token.name.split(' ').collect();
        match words[..] {
            [marker, _, version, _] if marker == self.assignment.marker_prefix => {
                version.strip_prefix('v')?.parse().ok()
            }
            _ => None,
        }
    }
}

impl Token {
    fn has_spent_three_quarters(&self, now: Timestamp) -> bool {
        self.created.zip(self.expiration).is_some_and(|(created, expiration)| {
            expiration.duration_since(now) <= expiration.duration_since(created) / 4
        })
    }
}

fn describe(identity: &Name) -> String {
    format!("Grafana service account {identity}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::party::testing::Scene;

    /// The changes at `now`, with the parameter at `version` and a token made for each version at
    /// each of the seconds `made`. Rotation is every 100 seconds.
    fn changes(now: i64, version: i64, made: &[i64]) -> Vec<String> {
        let scene = Scene::new("grafana", "{app: {grafana: {rotateEvery: 100s}}}");
        let assignment = scene.at(now);
        let token = |(id, &at): (u64, &i64)| Token {
            id,
            name: format!("{} app v{id} {at}", assignment.marker_prefix),
            created: Timestamp::from_second(at).ok(),
            expiration: None,
            last_used_at: None,
            is_revoked: None,
        };
        let mut tokens: Vec<_> = (1..).zip(made).map(token).collect();
        tokens.push(Token { name: "a person's".to_owned(), ..token((99, &0)) });
        let rotation = Rotation {
            assignment: &assignment,
            wanted: assignment.wanted.values().next().unwrap(),
            version,
        };
        let words = |step: &Step<Action>| {
            step.change.to_string().replace(" of Grafana service account app", "")
        };
        rotation.steps("1", &tokens).iter().map(words).collect()
    }

    #[test]
    fn a_token_is_replaced_when_due_and_goes_after_the_overlap() {
        assert!(changes(99, 1, &[0]).is_empty());
        assert_eq!(changes(100, 1, &[0]), ["create token"]);
        assert!(changes(149, 2, &[0, 100]).is_empty());
        assert_eq!(changes(150, 2, &[0, 100]), ["delete old token"]);
    }

    #[test]
    fn a_token_that_was_never_stored_goes_and_the_stored_one_stays() {
        assert_eq!(changes(101, 1, &[0, 100]), ["delete unstored token", "create token"]);
    }
}
