//! What to write at Google for one identity.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::state::{Ownership, Resource};
use keywell_model::text::join;
use keywell_model::{Name, Period, Problem, Reason, Result, pattern};

use super::attribute::{self, Attribute, MAX_ATTRIBUTES};
use super::observed::{MEMBER_OF, Principal, Site, recorded_account};
use super::policy::Membership;
use super::pool::{self, Location, Pool};
use super::provider::{Edit, Provider};
use super::settings::Account;
use super::{Google, shared};
use crate::party::contract::{
    Desired, Disposal, Found, Issued, ObjectPlan, Observed, Pair, Pairing, Planner, Removal, Scope,
    Step, Writes, names_for,
};

/// What IAM mostly stays under, to honour a new member.
const PROPAGATION: Period = Period::from_secs(420);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Write {
    CreatePool(Location, Pool),
    UndeletePool(Location),
    UpdatePool(Pool),
    DeletePool(Location),
    /// For the issuer at this URL.
    OpenProvider(Location, String),
    EditProvider(Location, Edit),
    DeleteProvider(Location),
    /// Returns the resource. A preview cannot know it, as a new issuer has no `uid` yet.
    CreateAttribute(Location, Edit, Box<Resource>),
    /// Each with a principal.
    AddMember(Account, String),
    RemoveMember(Account, String),
}

impl Planner for Google {
    type Shared = Site;
    type Object = Principal;
    type Write = Write;

    /// An attribute that was deleted comes back under its key, which a rename did not change.
    fn homes(scope: &Scope<'_>, site: &Site, desired: &Desired<Self>) -> Vec<String> {
        let account = desired.grant.settings.account();
        let recorded = scope.recorded.identities.get(&desired.name);
        let recorded = recorded.filter(|it| recorded_account(it) == account);
        let recorded = recorded.and_then(|it| it.id.strip_prefix(&site.id("")));
        let usual = names_for(&desired.name).map(|name| attribute::key(&name, account.as_ref()));
        recorded.map(str::to_owned).into_iter().chain(usual).collect()
    }

    fn can_serve(desired: &Desired<Self>, found: &Found<Principal>) -> bool {
        let account = desired.grant.settings.account();
        found.object.as_ref().is_ok_and(|it| it.attribute.account == account)
    }

    /// A project's number never changes.
    fn recognises(_: &Scope<'_>, _: &Observed<Self>) -> bool {
        false
    }

    fn plan_shared(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Self>) -> Result<()> {
        shared::plan(plan, pairing)
    }

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let (site, key) = (pair.shared, &pair.address);
        let desired = Attribute {
            marker: pair.marker.clone(),
            account: pair.desired.grant.settings.account(),
            subjects: pair.desired.subjects.iter().cloned().collect(),
        };
        let object = format!("Google attribute {key}");
        let edit = |attribute: &Attribute| Edit::Map(key.clone(), Some(attribute.clone()));
        let add_member = desired.account.as_ref().map(|account| {
            let write = Write::AddMember(account.clone(), site.at.principal(key));
            Step::widening(of_account(account).set("impersonator", key), write)
        });
        let Some(current) = pair.current else {
            check_pool(pair).and(check_room(site)).and(check_account(site, &desired))?;
            let change = diff(&Attribute::default(), &desired, Action::Create, object);
            let resource = Box::new(resource(pair, &desired));
            let write = Write::CreateAttribute(site.at.clone(), edit(&desired), resource);
            plan.steps.push(Step::widening(change, write));
            plan.steps.extend(add_member);
            return Ok(());
        };

        check_same_account(current, &desired)?;
        plan.resource = Some(resource(pair, &desired));
        if current.expression != Some(desired.expression(&site.at.provider)) {
            let change = diff(&current.attribute, &desired, Action::Update, object);
            let write = |it: &Attribute| Write::EditProvider(site.at.clone(), edit(it));
            let (current, common) = (&current.attribute, common(&current.attribute, &desired));
            plan.steps.push(Step::replacing(change, [current, &common, &desired], write));
        }
        check_pool(pair).and(check_account(site, &desired))?;
        plan.steps.extend(add_member.filter(|_| current.membership == Ok(Membership::Absent)));
        Ok(())
    }

    fn remove(_: &Scope<'_>, removal: &Removal<'_, Self>) -> Writes<Self> {
        let (current, title) = (removal.object, &removal.found.title);
        let map = |change, attribute| {
            current.expression.is_some().then(|| (change, current.map(attribute)))
        };
        match removal.disposal {
            Disposal::Delete => {
                let change =
                    Change::new(Action::Delete, title).note("grants to its principal stop working");
                // The attribute goes last, since it leads to the member.
                current.remove_member().into_iter().chain(map(change, None)).collect()
            }
            Disposal::Release if removal.is_marked => {
                // An expression that someone has changed stands for `*` here, which must not be written.
                let is_intact =
                    current.expression == Some(current.attribute.expression(&current.at.provider));
                let kept =
                    if is_intact { current.attribute.clone() } else { current.attribute.closed() };
                let unmarked = Attribute { marker: String::new(), ..kept };
                Vec::from_iter(map(Change::new(Action::Release, title), Some(unmarked)))
            }
            Disposal::Release => Vec::new(),
        }
    }

    /// A federated token keeps the attribute, so without the member it cannot be traded on.
    fn close(_: &Scope<'_>, key: &str, current: &Principal, _: Ownership) -> Writes<Self> {
        let (open, closed) = (&current.attribute, current.attribute.closed());
        let change = diff(open, &closed, Action::Update, attribute::title(&current.at.pool, key));
        let close = (*open != closed).then(|| (change, current.map(Some(closed))));
        close.into_iter().chain(current.remove_member()).collect()
    }

    fn unended(_: &Pairing<'_, Self>, _: &str, _: &Principal) -> Option<Issued> {
        // A federated token lasts as long as the one that was traded for it.
        Some(Issued { what: "Google access tokens", lifetime: Some(Period::from_secs(24 * 3600)) })
    }

    /// Google revokes none.
    fn end_issued(_: &Scope<'_>, _: &Name, _: &Principal, _: Timestamp) -> Writes<Self> {
        Vec::new()
    }

    fn remove_shared(pairing: &Pairing<'_, Self>) -> Option<ObjectPlan<Write>> {
        shared::remove(pairing)
    }
}

impl Principal {
    fn map(&self, attribute: Option<Attribute>) -> Write {
        Write::EditProvider(self.at.clone(), Edit::Map(self.key.clone(), attribute))
    }

    /// Also where the policy could not be read, so that the failure is not lost.
    fn remove_member(&self) -> Option<(Change, Write)> {
        let may_be_there = matches!(self.membership, Ok(Membership::Plain) | Err(_));
        let account = self.attribute.account.as_ref().filter(|_| may_be_there)?;
        let write = Write::RemoveMember(account.clone(), self.at.principal(&self.key));
        Some((of_account(account).unset("impersonator", &self.key), write))
    }
}

fn resource(pair: &Pair<'_, Google>, desired: &Attribute) -> Resource {
    let (site, key, account) = (pair.shared, &pair.address, desired.account.as_ref());
    let is_limited = pair.current.is_some_and(|it| it.membership == Ok(Membership::Conditional));
    Resource {
        own: account.iter().map(|it| format!("{MEMBER_OF}{it}")).collect(),
        restrictions: BTreeSet::from_iter(
            is_limited.then(|| "a condition on its member".to_owned()),
        ),
        works_from: pair.works_from(PROPAGATION),
        ..Resource::new(
            &site.id(key),
            pair.ownership,
            site.at.outputs(key, account, &site.endpoint),
        )
    }
}

/// As much of `desired` as adds no trust to `current`.
fn common(current: &Attribute, desired: &Attribute) -> Attribute {
    let covered = |narrow: &Attribute, wide: &Attribute| {
        let is_covered = |it: &&String| wide.subjects.iter().any(|wide| pattern::covers(wide, it));
        BTreeSet::from_iter(narrow.subjects.iter().filter(is_covered).cloned())
    };
    let mut subjects = covered(desired, current);
    if subjects != desired.subjects {
        subjects.extend(covered(current, desired));
    }
    Attribute { subjects, ..desired.clone() }
}

fn diff(from: &Attribute, to: &Attribute, action: Action, object: String) -> Change {
    Change::new(action, object).field("subjects", join(&from.subjects), join(&to.subjects)).field(
        "marker",
        &from.marker,
        &to.marker,
    )
}

fn of_account(account: &Account) -> Change {
    Change::new(Action::Update, format!("Google service account {account}"))
}

fn check_pool(pair: &Pair<'_, Google>) -> Result<()> {
    let actual = &pair.shared.at.pool;
    if pair.desired.grant.settings.pool.as_ref().is_none_or(|stated| stated == actual) {
        return Ok(());
    }
    let message = format!("the issuer is in the {} already", pool::title(actual));
    let hint = "leave `pool` out; to move, name a second `connection` to the project beside it";
    Err(Problem::new(Reason::Claimed, message, hint))
}

fn check_room(site: &Site) -> Result<()> {
    if site.provider.as_ref().map_or(0, Provider::custom_count) < MAX_ATTRIBUTES {
        return Ok(());
    }
    let message =
        format!("the provider has all the {MAX_ATTRIBUTES} attributes that Google allows");
    Err(Problem::new(Reason::LimitExceeded, message, attribute::WHEN_FULL))
}

fn check_account(site: &Site, desired: &Attribute) -> Result<()> {
    match desired.account.as_ref().and_then(|account| site.policies.get_key_value(account)) {
        Some((account, Ok(None))) => Err(no_account(account)),
        Some((_, Err(problem))) => Err(problem.clone()),
        Some((_, Ok(Some(_)))) | None => Ok(()),
    }
}

pub(super) fn no_account(account: &Account) -> Problem {
    let message = format!("the service account {account} does not exist");
    Problem::new(
        Reason::NotFound,
        message,
        "correct `serviceAccount`, or create it: keywell makes none",
    )
}

/// An attribute that someone has rewritten may have lost its account, which does no harm.
fn check_same_account(current: &Principal, desired: &Attribute) -> Result<()> {
    match &current.attribute.account {
        Some(account) if desired.account.as_ref() != Some(account) => Err(Problem::new(
            Reason::Foreign,
            format!("the attribute {} is for {account}", current.key),
            "give that as `serviceAccount`, or take `adopt` out to have a new one made",
        )),
        _ => Ok(()),
    }
}
