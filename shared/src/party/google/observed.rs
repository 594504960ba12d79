//! What one issuer has in a project, put together from what was read. Pure.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::Result;
use keywell_model::state::{Ownership, Resource};

use super::attribute::{self, Attribute};
use super::policy::{Membership, Policy};
use super::pool::{Endpoint, Location, Pool};
use super::provider::{CUSTOM, Provider};
use super::settings::Account;
use crate::party::contract::{Found, Scope};

/// [Recorded](Resource::own) before an account, for when the attribute that names it is gone.
pub(super) const MEMBER_OF: &str = "member of ";

pub(crate) struct Site {
    pub(super) at: Location,
    pub(super) endpoint: Endpoint,
    /// The pool's.
    pub(super) ownership: Ownership,
    pub(super) pool: Option<Pool>,
    /// `None` too if it is deleted, or its pool is.
    pub(super) provider: Option<Provider>,
    /// The pool's other providers that are not deleted.
    pub(super) neighbours: Vec<Provider>,
    /// `None` for an account that does not exist.
    pub(super) policies: BTreeMap<Account, Result<Option<Policy>>>,
}

/// One identity's attribute and member.
pub(crate) struct Principal {
    pub(super) at: Location,
    pub(super) key: String,
    /// A closed one if only the member is left.
    pub(super) attribute: Attribute,
    /// As the provider has it.
    pub(super) expression: Option<String>,
    pub(super) membership: Result<Membership>,
}

impl Site {
    pub(super) fn id(&self, key: &str) -> String {
        format!("{}/{key}", self.at.pool)
    }

    /// Those of keywell's own attributes, whose policies [`Self::found`] needs.
    pub(super) fn accounts(&self, scope: &Scope<'_>) -> BTreeSet<Account> {
        let all = self.attributes(scope).into_iter();
        let own = all.filter(|(key, it)| scope.may_own(&self.id(key), &it.marker));
        own.filter_map(|(_, attribute)| attribute.account).collect()
    }

    pub(super) fn found(&self, scope: &Scope<'_>) -> Vec<Found<Principal>> {
        let found = self.attributes(scope).into_iter().filter_map(|(key, attribute)| {
            let mapping = self.provider.as_ref().map(|it| &it.attribute_mapping);
            let expression = mapping.and_then(|it| it.get(&format!("{CUSTOM}{key}"))).cloned();
            let membership = self.membership(attribute.account.as_ref(), &key);
            if expression.is_none() && membership.as_ref().is_ok_and(|it| *it != Membership::Plain)
            {
                return None;
            }
            Some(Found {
                address: key.clone(),
                id: self.id(&key),
                marker: attribute.marker.clone(),
                title: attribute::title(&self.at.pool, &key),
                object: Ok(Principal {
                    at: self.at.clone(),
                    key,
                    attribute,
                    expression,
                    membership,
                }),
            })
        });
        found.collect()
    }

    fn membership(&self, account: Option<&Account>, key: &str) -> Result<Membership> {
        match account.and_then(|account| self.policies.get(account)) {
            Some(Ok(Some(policy))) => Ok(policy.membership(&self.at.principal(key))),
            Some(Err(problem)) => Err(problem.clone()),
            Some(Ok(None)) | None => Ok(Membership::Absent),
        }
    }

    /// Those that are mapped or recorded, by key. Of an account the record knows best.
    fn attributes(&self, scope: &Scope<'_>) -> BTreeMap<String, Attribute> {
        let mapped = self.provider.iter().flat_map(Provider::attributes);
        let mut all = BTreeMap::from_iter(mapped.map(|(key, it)| (key.to_owned(), it)));
        for (_, resource) in scope.recorded.objects() {
            if let Some(key) = resource.id.strip_prefix(&self.id("")) {
                all.entry(key.to_owned()).or_default().account = recorded_account(resource);
            }
        }
        all
    }
}

pub(super) fn recorded_account(resource: &Resource) -> Option<Account> {
    resource.own.iter().find_map(|it| it.strip_prefix(MEMBER_OF)?.parse().ok())
}
