//! What to write at Entra.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::manifest::DeletionPolicy;
use keywell_model::state::{Claim, Ownership, Resource};
use keywell_model::{Name, Period, Problem, Reason, Result};

use super::Entra;
use super::address::{Address, Guid, Parent};
use super::credential::{self, Credential};
use super::settings::{
    DEFAULT_AUDIENCE, EntraOutputs, MAX_CREDENTIALS, WHEN_FULL, blocks, parent_of,
};
use crate::party::contract::{
    Desired, Disposal, Found, Issued, ObjectPlan, Observed, Pair, Pairing, Planner, Removal, Scope,
    Step, Writes, names_for,
};

/// Microsoft says only "a few minutes".
const PROPAGATION: Period = Period::from_secs(300);

pub(crate) struct Tenant {
    pub(super) id: Guid,
    /// The client ID that `register` signs in with.
    pub(super) own: Guid,
    /// `None` for one that does not exist.
    pub(super) parents: BTreeMap<Parent, Result<Option<Holder>>>,
}

/// What a parent has.
pub(super) struct Holder {
    pub client_id: Guid,
    /// Without those whose names keywell could not use, which only `count` has.
    pub credentials: BTreeMap<Address, Credential>,
    pub count: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Write {
    Put(Address, Credential),
    Delete(Address),
}

impl Tenant {
    /// Each credential that was read, and each that is recorded and could not be.
    pub(super) fn found(&self, scope: &Scope<'_>) -> Vec<Found<(Address, Credential)>> {
        let holders = self.parents.values().flatten().flatten();
        let read = holders.flat_map(|it| it.credentials.clone()).map(|(at, it)| (at, Ok(it)));
        let unread = known_addresses(scope).filter_map(|address| {
            let problem = self.parents.get(&address.parent)?.as_ref().err()?;
            Some((address, Err(problem.clone())))
        });
        let found = |(address, credential): (Address, Result<Credential>)| Found {
            address: address.to_string(),
            id: address.to_string(),
            marker: credential::marker(scope, &address, credential.as_ref().ok()),
            title: address.title(),
            object: credential.map(|credential| (address, credential)),
        };
        BTreeMap::from_iter(read.chain(unread)).into_iter().map(found).collect()
    }

    pub(super) fn holder(&self, parent: &Parent) -> Result<&Holder> {
        match self.parents.get(parent) {
            Some(Ok(Some(holder))) => Ok(holder),
            Some(Err(problem)) => Err(problem.clone()),
            Some(Ok(None)) | None => Err(Problem::new(
                Reason::NotFound,
                format!("the {} does not exist", parent.title()),
                "give an application's client ID or a managed identity's resource ID, or create it: keywell makes none",
            )),
        }
    }
}

/// No list leads to a parent, so the record and SSM have to.
pub(super) fn known_addresses(scope: &Scope<'_>) -> impl Iterator<Item = Address> {
    let recorded = scope.recorded.objects().map(|(_, resource)| &resource.id);
    recorded.chain(&scope.recorded.sought).chain(scope.leads).filter_map(|id| Address::parse(id))
}

impl Planner for Entra {
    type Shared = Tenant;
    type Object = (Address, Credential);
    type Write = Write;

    fn stated_address(desired: &Desired<Self>) -> Option<String> {
        Some(Address::parse(desired.grant.adopt.as_ref()?)?.to_string())
    }

    /// One that has the issuer and the subject comes first, since there cannot be a second.
    fn homes(scope: &Scope<'_>, tenant: &Tenant, desired: &Desired<Self>) -> Vec<String> {
        let Some(parent) = parent_of(&desired.grant) else { return Vec::new() };
        let present = tenant.holder(&parent).into_iter().flat_map(|it| &it.credentials);
        let same = present.filter(|(_, it)| it.is_for(scope.url, &desired.subjects));
        let ownership = match desired.grant.deletion_policy {
            DeletionPolicy::Delete => Ownership::Owned,
            DeletionPolicy::Retain => Ownership::Retained,
        };
        let labels =
            names_for(&desired.name.shortened(60)).into_iter().filter_map(|it| it.parse().ok());
        let new =
            labels.map(|label| format!("{parent}/{}", credential::name(scope, &label, ownership)));
        same.map(|(address, _)| address.to_string()).chain(new).collect()
    }

    fn can_serve(desired: &Desired<Self>, found: &Found<Self::Object>) -> bool {
        Address::parse(&found.address).map(|it| it.parent) == parent_of(&desired.grant)
    }

    /// A tenant's ID never changes.
    fn recognises(_: &Scope<'_>, _: &Observed<Self>) -> bool {
        false
    }

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let (tenant, id) = (pair.shared, &pair.address);
        let address = Address::parse(id).ok_or_else(|| {
            Problem::new(Reason::InvalidManifest, "it names no parent", "run `keywell validate`")
        })?;
        let holder = tenant.holder(&address.parent)?;
        check_not_own(tenant, holder)?;
        let adopted = pair.adopted().and_then(|(_, it)| it.audiences.first());
        let stated = pair.desired.grant.settings.audience.as_ref();
        let audience = stated.or(adopted).map_or(DEFAULT_AUDIENCE, String::as_str).to_owned();
        let desired = Credential {
            issuer: pair.scope.url.to_owned(),
            subject: pair.desired.subjects.first().cloned().unwrap_or_default(),
            audiences: vec![audience.clone()],
            is_closed: false,
        };
        let outputs = EntraOutputs {
            client_id: holder.client_id.clone(),
            tenant_id: tenant.id.clone(),
            audience,
            credential: id.clone(),
        };
        let works_from = pair.works_from(PROPAGATION);
        let resource = Resource { works_from, ..Resource::new(id, pair.ownership, outputs) };
        let write = |credential: &Credential| Write::Put(address.clone(), credential.clone());
        let Some((_, current)) = pair.current else {
            check_room(pair, &address.parent, holder)?;
            let change = Credential::default().diff(&desired, Action::Create, &address);
            plan.steps.push(Step::widening(
                change.note("it may take a few minutes to work"),
                write(&desired),
            ));
            (plan.resource, plan.sought) = (Some(resource), Some(id.clone()));
            return Ok(());
        };

        if pair.ownership == Ownership::Adopted {
            check_trusts_issuer(pair, current)?;
            plan.claims.push(Claim::new("Entra credential", id));
        }
        plan.resource = Some(resource);
        if *current != desired {
            let is_same_caller = current.is_for(&desired.issuer, &pair.desired.subjects);
            let common = if is_same_caller { current.clone() } else { current.closed() };
            let change = current.diff(&desired, Action::Update, &address);
            plan.steps.push(Step::replacing(change, [current, &common, &desired], write));
        }
        Ok(())
    }

    /// A release leaves the name as it is, and so does a move to another connection to the tenant.
    fn remove(scope: &Scope<'_>, removal: &Removal<'_, Self>) -> Writes<Self> {
        let (address, current) = removal.object;
        let heir = scope.manifest.and(credential::wanted_by(scope, &address.parent, current));
        if removal.disposal == Disposal::Release
            || heir.is_some_and(|it| it.grant.connection() != scope.connection)
        {
            return Vec::new();
        }
        vec![(Change::new(Action::Delete, &removal.found.title), Write::Delete(address.clone()))]
    }

    fn close(
        _: &Scope<'_>,
        _: &str,
        (address, current): &Self::Object,
        _: Ownership,
    ) -> Writes<Self> {
        if current.is_closed {
            return Vec::new();
        }
        let change = current.diff(&current.closed(), Action::Update, address);
        vec![(change, Write::Put(address.clone(), current.closed()))]
    }

    fn unended(_: &Pairing<'_, Self>, _: &str, (address, _): &Self::Object) -> Option<Issued> {
        let minutes = match address.parent {
            Parent::ManagedIdentity { .. } => 24 * 60,
            Parent::Application(_) => 90,
        };
        Some(Issued {
            what: "Entra access tokens",
            lifetime: Some(Period::from_secs(minutes * 60)),
        })
    }

    /// Entra revokes none for a credential.
    fn end_issued(_: &Scope<'_>, _: &Name, _: &Self::Object, _: Timestamp) -> Writes<Self> {
        Vec::new()
    }
}

fn check_not_own(tenant: &Tenant, holder: &Holder) -> Result<()> {
    if holder.client_id != tenant.own {
        return Ok(());
    }
    let message = "that is the identity that keywell itself signs in as";
    Err(Problem::new(Reason::Denied, message, "give the workload one of its own"))
}

/// Of the identities that are yet to get a credential, the first by name get the room that is left.
fn check_room(pair: &Pair<'_, Entra>, parent: &Parent, holder: &Holder) -> Result<()> {
    let scope = pair.scope;
    let has_one = |identity: &Name, subjects: &[String]| {
        let recorded =
            scope.recorded.identities.get(identity).and_then(|it| Address::parse(&it.id));
        holder
            .credentials
            .iter()
            .any(|(at, it)| it.is_for(scope.url, subjects) || Some(at) == recorded.as_ref())
    };
    let ahead = scope.manifest.into_iter().flat_map(blocks).filter(|block| {
        *block.identity < pair.desired.name
            && block.parent == *parent
            && !has_one(block.identity, &block.subjects)
    });
    if holder.count + ahead.count() < MAX_CREDENTIALS {
        return Ok(());
    }
    let message = format!(
        "the {} would have more than the {MAX_CREDENTIALS} credentials that Entra allows",
        parent.title()
    );
    Err(Problem::new(Reason::LimitExceeded, message, WHEN_FULL))
}

/// A mistyped name must not take the credential of another cluster or of a pipeline.
fn check_trusts_issuer(pair: &Pair<'_, Entra>, current: &Credential) -> Result<()> {
    if pair.recorded.is_some() || current.issuer == pair.scope.url {
        return Ok(());
    }
    Err(Problem::new(
        Reason::Foreign,
        format!("the credential to adopt trusts another issuer, {}", current.issuer),
        "name its parent in place of `adopt`, and keywell puts a new one beside it",
    ))
}
