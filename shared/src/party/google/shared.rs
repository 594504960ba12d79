//! What to write at Google for the issuer as a whole: its pool and its provider.

use keywell_model::change::{Action, Change};
use keywell_model::state::{Ownership, Resource};
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};
use serde_json::json;

use super::observed::Site;
use super::plan::Write;
use super::pool::{self, Pool, State};
use super::provider::{Edit, Provider, SUBJECT};
use super::{Google, attribute};
use crate::party::contract::{Effect, ObjectPlan, Pairing, Scope, Step};

pub(super) fn plan(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Google>) -> Result<()> {
    let (scope, site) = (pairing.scope, pairing.shared);
    let is_wanted = pairing.pairs.values().any(Result::is_ok);
    let is_in_use =
        !pairing.removals.is_empty() || (scope.manifest.is_some() && !pairing.staying.is_empty());
    if !is_wanted && (!is_in_use || site.provider.is_none()) {
        return Ok(());
    }
    match site.ownership {
        Ownership::Owned => plan.steps.extend(pool_steps(scope, site)),
        _ => check_adoptable(scope, site)?,
    }
    plan.resource = Some(resource(site));
    plan.notice = forgery(site).filter(|_| is_wanted);
    plan.sought = Some(site.at.pool.clone());
    plan.steps.extend(provider_step(scope, site));
    // What is on its way out must not wait for its issuer to be served.
    if scope.manifest.is_none() {
        plan.steps.retain(|step| !step.widens());
    }
    Ok(())
}

pub(super) fn remove(pairing: &Pairing<'_, Google>) -> Option<ObjectPlan<Write>> {
    let (scope, site) = (pairing.scope, pairing.shared);
    let pool = site.pool.as_ref().filter(|it| it.state == State::Active)?;
    let is_trusted_on = !pairing.staying.is_empty();
    if !pairing.in_use.is_empty() || (is_trusted_on && scope.manifest.is_some()) {
        return None;
    }
    let (mut plan, title) = (ObjectPlan::default(), pool::title(pool.id()));
    let is_own = site.ownership == Ownership::Owned;
    if is_own && !is_trusted_on && site.neighbours.is_empty() {
        let change = Change::new(Action::Delete, title).note("its federated tokens stop working");
        plan.steps.push(Step::narrowing(change, Write::DeletePool(site.at.clone())));
        return Some(plan);
    }
    if is_trusted_on || is_own {
        plan.leftovers.push(title.clone());
    }
    if !is_trusted_on && site.provider.is_some() {
        let change = Change::new(Action::Delete, provider_title(site));
        plan.steps.push(Step::narrowing(change, Write::DeleteProvider(site.at.clone())));
    }
    if is_own && pool.marker() == Some(&scope.marker) {
        let unmarked = Pool { description: String::new(), ..pool.clone() };
        plan.steps.push(Step::narrowing(
            Change::new(Action::Release, title),
            Write::UpdatePool(unmarked),
        ));
    }
    Some(plan)
}

fn pool_steps(scope: &Scope<'_>, site: &Site) -> Vec<Step<Write>> {
    let Some(current) = &site.pool else {
        let change = Change::new(
            Action::Create,
            format!("Google workload identity pool for {}", scope.issuer),
        );
        let write = Write::CreatePool(site.at.clone(), Pool::default().converged(scope));
        return vec![Step::widening(change, write)];
    };
    let (desired, mut steps) = (current.converged(scope), Vec::new());
    let change = Change::new(Action::Update, pool::title(current.id()));
    let is_deleted = current.state == State::Deleted;
    if is_deleted {
        let change = change.clone().field("state", "deleted", "active");
        steps.push(Step::widening(change, Write::UndeletePool(site.at.clone())));
    }
    if *current != desired {
        let change = change.field("disabled", current.disabled, desired.disabled).field(
            "description",
            &current.description,
            &desired.description,
        );
        let opens = is_deleted || (current.disabled && !desired.disabled);
        let step = if opens { Step::widening } else { Step::narrowing };
        steps.push(step(change, Write::UpdatePool(desired)));
    }
    steps
}

fn provider_step(scope: &Scope<'_>, site: &Site) -> Option<Step<Write>> {
    let Some(current) = &site.provider else {
        let change = Change::new(Action::Create, provider_title(site)).set("issuer", scope.url);
        return Some(Step::widening(
            change,
            Write::OpenProvider(site.at.clone(), scope.url.to_owned()),
        ));
    };
    let trust = Edit::Trust(scope.url.to_owned());
    let desired = current.edited(&trust);
    if *current == desired {
        return None;
    }
    let write = |edit| Write::EditProvider(site.at.clone(), edit);
    // Until it may trust the issuer again, it must not trust whatever it has been given instead.
    let effect = if current.oidc == desired.oidc {
        Effect::Narrows
    } else {
        let is_open = *current != current.edited(&Edit::CloseAll);
        Effect::Widens { narrowing: is_open.then(|| write(Edit::CloseAll)) }
    };
    let change = Change::new(Action::Update, provider_title(site))
        .field("issuer", &current.oidc.issuer_uri, scope.url)
        .note(format!("sets back {}", join(current.update_mask(&desired))));
    Some(Step { change, effect, write: write(trust) })
}

fn resource(site: &Site) -> Resource {
    let provider = site.provider.as_ref();
    let restrictions = [
        site.pool
            .as_ref()
            .is_some_and(Pool::is_disabled_by_others)
            .then(|| "the pool is disabled".to_owned()),
        provider.is_some_and(|it| it.disabled).then(|| "the provider is disabled".to_owned()),
        provider
            .and_then(|it| attribute::restriction(&it.attribute_condition))
            .map(|it| format!("the provider's condition {it}")),
    ];
    Resource {
        restrictions: restrictions.into_iter().flatten().collect(),
        ..Resource::new(&site.at.pool, site.ownership, json!({"audience": site.at.audience()}))
    }
}

/// A provider can claim any of its pool's subjects. So a manifest gets one only where its issuer can
/// claim them all anyway, which rules out the pool that `register` signs in through.
fn check_adoptable(scope: &Scope<'_>, site: &Site) -> Result<()> {
    let trusts_issuer = |it: &Provider| {
        let is_bare = it.attribute_mapping.get(SUBJECT.0).is_some_and(|it| it.trim() == SUBJECT.1);
        it.oidc.issuer_uri == scope.url
            && is_bare
            && it.attribute_condition.is_empty()
            && !it.disabled
    };
    let is_anothers =
        site.pool.as_ref().and_then(Pool::marker).is_some_and(|it| it != scope.marker);
    if site.provider.is_some() || (site.neighbours.iter().any(trusts_issuer) && !is_anothers) {
        return Ok(());
    }
    // The same answer whether there is such a pool or not, since a caller may only be planning.
    Err(Problem::new(
        Reason::Foreign,
        format!(
            "there is no {} of yours with a provider that takes every subject of {} as it stands",
            pool::title(&site.at.pool),
            scope.url
        ),
        "correct `pool`; if its provider has a condition or changes the subject, leave `pool` out, and grant to the new principal too",
    ))
}

fn forgery(site: &Site) -> Option<Problem> {
    let own = site.provider.as_ref()?;
    let mut open = site.neighbours.iter().filter(|it| !it.disabled);
    let (other, key) = open.find_map(|it| Some((it.id(), it.forgeries_of(own).next()?)))?;
    let message = format!(
        "the provider {other} in the {} maps {key} too, so its tokens may pass for that identity",
        pool::title(&site.at.pool)
    );
    Some(Problem::new(
        Reason::Foreign,
        message,
        "delete that provider, or take the attribute out of its mapping",
    ))
}

fn provider_title(site: &Site) -> String {
    format!("Google workload identity provider {}", site.at.provider)
}
