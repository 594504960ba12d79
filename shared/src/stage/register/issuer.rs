//! One issuer, as `register` knows it from the control bucket. Nothing here makes a call.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::manifest::Manifest;
use keywell_model::stack::Stack;
use keywell_model::state::{
    Keyring, Lifecycle, Published, Purpose, Registered, Resources, Status, Versioned,
};
use keywell_model::{Name, Problem, Reason};

use super::outputs::{self, Output};
use crate::io::store::Stored;
use crate::party;
use crate::party::contract::{KeyRemoval, Scope};

pub(crate) struct Issuer {
    pub(super) published: Published,
    /// The ETag of `published`. `None` in a preview, which takes the issuer as served.
    pub(super) revision: Option<String>,
    /// The record to work from, which makes up for a lost or restored one.
    pub(super) record: Registered,
    pub(super) stored: Option<Stored<Registered>>,
    /// A damaged one is simply written again.
    pub(super) stored_status: Option<Stored<Option<Status>>>,
}

impl Issuer {
    pub(super) fn new(
        published: Published,
        revision: Option<String>,
        stored: Option<Stored<Registered>>,
        stored_status: Option<Stored<Option<Status>>>,
    ) -> Self {
        let mut record = match &stored {
            Some(stored) => stored.value.clone(),
            None => Registered { format: Registered::FORMAT, ..Registered::default() },
        };
        if let Some(Stored { value: Some(status), .. }) = &stored_status
            && status.generation > record.generation
        {
            catch_up(&mut record, status);
        }
        if record.uid != published.keyring.uid {
            record.repairs.clear();
        }
        Self { published, revision, record, stored, stored_status }
    }

    pub(super) fn keyring(&self) -> &Keyring {
        &self.published.keyring
    }

    pub(super) fn name(&self) -> &Name {
        &self.keyring().name
    }

    pub(super) fn status(&self) -> Option<&Status> {
        self.stored_status.as_ref()?.value.as_ref()
    }

    pub(super) fn is_preview(&self) -> bool {
        self.revision.is_none()
    }

    /// With no manifest nothing changes: that is not the same as a manifest that wants nothing.
    pub(super) fn has_duties(&self) -> bool {
        match self.keyring().lifecycle {
            Lifecycle::Active => self.keyring().manifest.is_some(),
            Lifecycle::Destroying => true,
            Lifecycle::Destroyed => !self.record.connections.is_empty(),
        }
    }

    /// `None` in a teardown, which wants nothing.
    pub(super) fn manifest(&self) -> Option<&Manifest> {
        match self.keyring().lifecycle {
            Lifecycle::Active => self.keyring().manifest(),
            Lifecycle::Destroying | Lifecycle::Destroyed => None,
        }
    }

    /// Wherever the issuer wants something, or may have something.
    pub(super) fn connections(&self) -> BTreeSet<Name> {
        let mut all: BTreeSet<_> = self.record.connections.keys().cloned().collect();
        match self.manifest() {
            Some(manifest) => all.extend(manifest.connections().into_keys()),
            // What stayed for someone else's sake is in no record, and must not outlive its issuer.
            None if self.keyring().url.is_some() => all.extend(party::built_in_connections()),
            None => {}
        }
        all
    }

    pub(super) fn recorded(&self, connection: &Name) -> &Resources {
        const NOTHING: &Resources =
            &Resources { party: None, identities: BTreeMap::new(), shared: None, settled: None };
        self.record.connections.get(connection).unwrap_or(NOTHING)
    }

    pub(super) fn scope<'a>(
        &'a self,
        stack: &'a Stack,
        connection: &'a Name,
        now: Timestamp,
    ) -> Scope<'a> {
        let keyring = self.keyring();
        Scope {
            stack,
            issuer: &keyring.name,
            url: keyring.url.as_deref().unwrap_or_default(),
            connection,
            marker: stack.connection_marker(&keyring.name, connection),
            manifest: self.manifest(),
            last_manifest: if self.manifest().is_none() { keyring.manifest() } else { None },
            owns_url: keyring.site.as_ref().is_some_and(|site| !site.adopted),
            recorded: self.recorded(connection),
            key_removal: self.key_removal(now),
            revoked: &keyring.revoked,
            now,
        }
    }

    /// The parameters that the manifest calls for, with the values that `resources` give them.
    pub(super) fn outputs(
        &self,
        stack: &Stack,
        resources: &BTreeMap<Name, Resources>,
    ) -> BTreeMap<String, Output> {
        let Some(manifest) = self.manifest() else {
            return BTreeMap::new();
        };
        let url = if self.published.was_served { self.keyring().url.as_deref() } else { None };
        outputs::desired(stack, manifest, url, resources)
    }

    /// `None` while the URL may still serve the key: a party that fetched now would only keep it.
    fn key_removal(&self, now: Timestamp) -> Option<KeyRemoval> {
        let Published { keyring, problem, key_left_at, .. } = &self.published;
        let serves_none =
            |problem: &Problem| matches!(problem.reason, Reason::NoKeys | Reason::NotPublic);
        if !problem.as_ref().is_none_or(serves_none) {
            return None;
        }
        let mut at = (*key_left_at)?;
        // The party's edge of a CDN may hold the old key set for longer than keywell's did.
        let is_cached = keyring.site.as_ref().is_some_and(|site| !site.is_direct());
        if is_cached && keyring.caching.trusted_at(at) <= now {
            at = keyring.caching.trusted_at(at);
        }
        Some(KeyRemoval { at, revoked_at: keyring.last_revoked_at() })
    }
}

/// A status that is newer than the record says where else to look for markers.
fn catch_up(record: &mut Registered, status: &Status) {
    for (connection, resources) in &mut record.connections {
        // What has been released since must not be taken for keywell's again.
        resources.identities.retain(|name, _| {
            status.outputs.get(name).is_some_and(|outputs| outputs.contains_key(connection))
        });
    }
    let mut connections = Vec::from_iter(status.outputs.values().flat_map(BTreeMap::keys).cloned());
    if status.provider_arn.is_some() {
        connections.extend(party::built_in_connections());
    }
    for connection in connections {
        record.connections.entry(connection).or_default().settled = None;
    }
    for (identity, connections) in &status.parameters {
        for (connection, names) in connections {
            let purpose = Purpose::of(identity, connection);
            record.parameters.extend(names.values().map(|name| (name.clone(), purpose.clone())));
        }
    }
}
