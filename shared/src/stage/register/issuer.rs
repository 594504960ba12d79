//! One issuer, as `register` knows it from the control bucket. Nothing here makes a call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use jiff::Timestamp;
use keywell_model::Name;
use keywell_model::manifest::Manifest;
use keywell_model::stack::Stack;
use keywell_model::stack::layout::{self, Input};
use keywell_model::state::{
    Keyring, Lifecycle, Published, Purpose, Registered, Resource, Resources, Secret, Status,
    Suspensions, Versioned,
};

use super::outputs::{self, Output, Parameters};
use super::{custody, recall};
use crate::io::store::Stored;
use crate::party;
use crate::party::contract::{Custody, KeyRemoval, Scope};

/// A job with up to this many objects, or changes, takes seconds even at the paced rates.
pub(super) const SMALL: usize = 20;

/// What a pass sees to. In a large issuer, what is urgent gets a pass of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Focus {
    Everything,
    Urgent,
    /// The same, and identities that are not suspended need not even be read.
    Suspended,
}

#[derive(Clone)]
pub(crate) struct Issuer {
    pub(super) published: Published,
    /// The ETag of `published`. `None` in a preview, which takes the issuer as served.
    pub(super) revision: Option<String>,
    /// The record to work from, which makes up for a lost or restored one.
    pub(super) record: Registered,
    pub(super) stored: Option<Stored<Registered>>,
    /// A damaged one is simply written again.
    pub(super) stored_status: Option<Stored<Option<Status>>>,
    pub(super) custody: BTreeMap<Name, Custody>,
    /// Parameters that keywell has written for this issuer, and that the record knows nothing of.
    pub(super) unknown_outputs: BTreeMap<String, Purpose>,
    /// By connection: [`Scope::leads`].
    pub(super) leads: BTreeMap<Name, BTreeSet<String>>,
    /// Whether objects that the record knows nothing of may go. Otherwise it may be a restored one.
    pub(super) removes_unknown: bool,
    /// The keyring's, and those that it has lost and SSM has not.
    pub(super) suspensions: Suspensions,
    /// Whether this is a preview for a caller who may only plan.
    pub(super) withholds: bool,
    /// How many passes this run has made already.
    pub(super) passes: usize,
}

impl Issuer {
    pub(super) fn new(
        stack: &Stack,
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
            recall::catch_up(&mut record, status);
        }
        if record.uid != published.keyring.uid {
            record.repairs.clear();
            // What trusted the last issuer's URL trusts this one, unless it has another.
            if record.cleared
                && published.keyring.url.is_some()
                && published.keyring.url != record.url
            {
                record.left_behind.clear();
            }
        }
        recall::follow_renames(&mut record, &published.keyring.lineage);
        if let Some(manifest) = published.keyring.manifest() {
            recall::note_retention(&mut record, manifest);
        }
        let Keyring { confirmation, lifecycle, .. } = &published.keyring;
        let is_confirmed = confirmation.is_some() && *confirmation != record.confirmation;
        // With no record at all, the manifest has passed the guard against its forerunner, or SSM.
        let removes_unknown = record.parameters.is_empty()
            || *lifecycle != Lifecycle::Active
            || (is_confirmed && revision.is_some());
        let (custody, unknown_outputs, leads, passes) = Default::default();
        let mut suspensions = published.keyring.suspensions.clone();
        if let Some(Stored { value: Some(status), .. }) = &stored_status {
            suspensions.merge(status.suspensions.clone());
        }
        let issuer = Self {
            suspensions,
            withholds: false,
            published,
            revision,
            record,
            stored,
            stored_status,
            custody,
            unknown_outputs,
            leads,
            removes_unknown,
            passes,
        };
        Self { custody: issuer.custody_in(stack, &issuer.record), ..issuer }
    }

    pub(super) fn custody_in(&self, stack: &Stack, record: &Registered) -> BTreeMap<Name, Custody> {
        self.manifest().map(|manifest| custody::of(stack, manifest, record)).unwrap_or_default()
    }

    /// The connections whose objects read secret outputs.
    pub(super) fn readers(&self) -> BTreeSet<Name> {
        let wanted = self.manifest().map(Manifest::connections).unwrap_or_default();
        let all = wanted.keys().chain(self.record.connections.keys());
        all.filter(|connection| party::reads_secrets(connection)).cloned().collect()
    }

    /// Whether the parameter is to pass to another identity, and has to be deleted first.
    pub(super) fn is_occupied(&self, parameter: &str) -> bool {
        self.custody.values().any(|custody| custody.occupied.contains_key(parameter))
    }

    /// What a party sees in a parameter outweighs the record, which may be a restored one.
    pub(super) fn recall_occupants(&mut self, stack: &Stack, occupants: BTreeMap<String, Purpose>) {
        let Some(manifest) = self.manifest().filter(|_| !self.custody.is_empty()) else { return };
        let wanted = outputs::desired(stack, manifest, None, &BTreeMap::new());
        for (name, output) in &wanted {
            if let Some(found) = occupants.get(name).filter(|&found| *found != output.purpose) {
                let purpose = Purpose { secret: Some(Secret::Found), ..found.clone() };
                let recorded = self.record.parameters.entry(name.clone()).or_default();
                if recorded.grant() != purpose.grant() {
                    *recorded = purpose;
                }
            }
        }
        self.custody = self.custody_in(stack, &self.record);
        let is_unseen = |name: &&String| {
            wanted.get(*name).is_some_and(|it| it.is_custom) && !occupants.contains_key(*name)
        };
        for custody in self.custody.values_mut() {
            custody.unseen = custody.readable.iter().filter(is_unseen).cloned().collect();
        }
    }

    /// `values` are those of the issuer's parameters.
    pub(super) fn recall_suspensions(&mut self, stack: &Stack, values: &BTreeMap<String, String>) {
        let noted = Suspensions::from_parameters(&stack.name, self.name(), values);
        // A record gets each parameter before SSM does, so this one is from before the stop.
        let mut unknown = values.clone();
        unknown.retain(|name, _| !self.record.parameters.contains_key(name));
        let unknown = Suspensions::from_parameters(&stack.name, self.name(), &unknown);
        recall::note_closings(&mut self.record, &unknown);
        self.suspensions.merge(noted);
        self.suspensions.follow(&self.published.keyring.lineage.renamed);
    }

    /// `values` are those of the issuer's parameters.
    pub(super) fn recall_leads(&mut self, stack: &Stack, values: &BTreeMap<String, String>) {
        let path = layout::issuer_parameters(&stack.name, self.name());
        for (name, value) in values {
            if let Some(field) = name.rsplit('/').next().filter(|field| party::is_lead(field))
                && let Some((_, connection)) = layout::owner_of_output(&path, name)
                && self
                    .recorded(&connection)
                    .objects()
                    .all(|(_, it)| it.outputs.get(field) != Some(value))
            {
                self.leads.entry(connection).or_default().insert(value.clone());
            }
        }
    }

    /// Outputs in SSM say at which connections the issuer has something, whatever the record and the
    /// manifest say. They become the record's unless that would let a restore remove their objects.
    pub(super) fn recall_outputs(&mut self, stack: &Stack, parameters: &Parameters) {
        let path = layout::issuer_parameters(&stack.name, self.name());
        let names = parameters.makers.keys().filter(|&name| parameters.is_ours(name));
        let names = names.filter(|&name| !self.record.parameters.contains_key(name));
        let unknown = BTreeMap::from_iter(names.filter_map(|name| {
            let (identity, connection) = layout::owner_of_output(&path, name)?;
            Some((
                name.clone(),
                Purpose::of(self.keyring().lineage.name_of(&identity), &connection),
            ))
        }));
        if !self.removes_unknown {
            self.unknown_outputs = unknown;
            return;
        }
        for connection in unknown.values().filter_map(|purpose| purpose.connection.clone()) {
            self.record.connections.entry(connection).or_default();
        }
        self.record.parameters.extend(unknown);
    }

    /// Whether a manifest that this control bucket has seen can have asked for such an object.
    pub(super) fn knows_of(&self, identity: &Name, connection: &Name) -> bool {
        let shown = self.status().and_then(|status| status.outputs.get(identity));
        let mut asked_for =
            self.record.parameters.values().filter(|it| it.secret != Some(Secret::Found));
        self.recorded(connection).objects().any(|(name, _)| name == identity)
            || asked_for.any(|it| it.grant() == Some((identity, connection)))
            || shown.is_some_and(|connections| connections.contains_key(connection))
    }

    /// Whether something that is suspended is, or is meant to be, at a connection.
    pub(super) fn suspends_at(&self, connection: &Name) -> bool {
        let grants = self.manifest().into_iter().flat_map(Manifest::grants);
        let wanted = grants.filter(|(_, it)| it.connection() == connection).map(|(name, _)| name);
        let recorded = self.recorded(connection).objects().map(|(name, _)| name);
        self.suspensions.stop(None)
            || wanted.chain(recorded).any(|it| self.suspensions.stop(Some(it)))
    }

    /// The version of `abandon/<connection>`, if there is one.
    pub(super) fn abandonment(&self, connection: &Name) -> Option<String> {
        let input = self.keyring().inputs.get(&Input::Abandon(connection.as_str()).to_string())?;
        Some(input.version_id.clone())
    }

    /// Whether what cannot be removed at the connection is to be forgotten.
    pub(super) fn abandons(&self, connection: &Name) -> bool {
        self.keyring().abandoned.contains(connection)
            && self.abandonment(connection) != self.recorded(connection).spent_abandonment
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

    pub(super) fn is_large(&self) -> bool {
        let wanted = self.manifest().map_or(0, |manifest| manifest.grants().count());
        let recorded = self.record.connections.values().flat_map(Resources::objects).count();
        wanted.max(recorded) > SMALL
    }

    /// Some parties have to be told, and the status is how the user learns that it is done.
    pub(super) fn is_urgent(&self) -> bool {
        self.has_new_revocation()
            || self.suspensions.go_beyond(self.status().map(|it| &it.suspensions))
    }

    pub(super) fn focus(&self) -> Focus {
        if self.is_preview() || !self.is_urgent() || !self.is_large() {
            Focus::Everything
        } else if self.has_new_revocation() || self.suspensions.stop(None) {
            Focus::Urgent
        } else {
            Focus::Suspended
        }
    }

    pub(super) fn has_new_revocation(&self) -> bool {
        self.keyring().revoked.len() > self.status().map_or(0, |it| it.revoked_keys().count())
    }

    /// With no manifest nothing changes: that is not the same as a manifest that wants nothing.
    pub(super) fn has_duties(&self) -> bool {
        match self.keyring().lifecycle {
            Lifecycle::Active => self.keyring().manifest.is_some(),
            Lifecycle::Destroying => true,
            Lifecycle::Destroyed => !self.record.connections.is_empty(),
        }
    }

    /// Whether a suspension has come while the manifest is lost. All that can be found by its
    /// marker is then closed, and nothing else is written or recorded.
    pub(super) fn only_closes(&self) -> bool {
        let keyring = self.keyring();
        keyring.lifecycle == Lifecycle::Active
            && keyring.manifest.is_none()
            && keyring.url.is_some()
            && self.suspensions.in_force().next().is_some()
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
        all.extend(self.unknown_outputs.values().filter_map(|purpose| purpose.connection.clone()));
        match self.manifest() {
            Some(manifest) => all.extend(manifest.connections().into_keys()),
            // What stayed for someone else's sake is in no record, and must not outlive its issuer.
            None if self.keyring().url.is_some() => all.extend(party::built_in_connections()),
            None => {}
        }
        all
    }

    pub(super) fn recorded(&self, connection: &Name) -> &Resources {
        static NOTHING: LazyLock<Resources> = LazyLock::new(Resources::default);
        self.record.connections.get(connection).unwrap_or(&NOTHING)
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
            uid: &keyring.uid,
            url: keyring.url.as_deref().or(self.record.url.as_deref()).unwrap_or_default(),
            connection,
            marker: stack.connection_marker(&keyring.name, connection),
            connections: self.connections(),
            manifest: self.manifest(),
            last_manifest: if self.manifest().is_none() { keyring.manifest() } else { None },
            lineage: &keyring.lineage,
            custody: &self.custody,
            owns_url: keyring.site.as_ref().is_some_and(|site| !site.adopted),
            recorded: self.recorded(connection),
            leads: self.leads.get(connection).unwrap_or(const { &BTreeSet::new() }),
            left_behind: &self.record.left_behind,
            key_removal: self.key_removal(now),
            revoked: &keyring.revoked,
            cutoff: self
                .manifest()
                .and(self.published.cutoff(now).max(self.suspensions.cutoff(None))),
            suspensions: &self.suspensions,
            withholds: self.withholds,
            only_suspended: self.focus() == Focus::Suspended,
            now,
        }
    }

    /// The parameters that the manifest calls for and that are vacant, with the values that `resources` give them.
    pub(super) fn outputs(
        &self,
        stack: &Stack,
        resources: &BTreeMap<Name, Resources>,
    ) -> BTreeMap<String, Output> {
        let Some(manifest) = self.manifest() else {
            return BTreeMap::new();
        };
        let url = if self.published.was_served { self.keyring().url.as_deref() } else { None };
        let mut outputs = outputs::desired(stack, manifest, url, resources);
        outputs.retain(|name, _| !self.is_occupied(name));
        for (name, value) in self.suspensions.to_parameters(&stack.name, self.name()) {
            outputs.insert(name, Output { value: Some(value), ..Output::default() });
        }
        outputs
    }

    /// Those that one object settles: an identity's, or with `None` the shared one's and the issuer's.
    pub(super) fn outputs_of(
        &self,
        stack: &Stack,
        connection: &Name,
        identity: Option<&Name>,
        resource: &Resource,
    ) -> BTreeMap<String, Output> {
        let Some(identity) = identity else {
            let resources = Resources { shared: Some(resource.clone()), ..Resources::default() };
            let mut outputs = self.outputs(stack, &[(connection.clone(), resources)].into());
            outputs.retain(|_, output| output.purpose.identity.is_none());
            return outputs;
        };
        let grant = self.manifest().and_then(|manifest| manifest.grant(identity, connection));
        let of_grant = |it| outputs::of_grant(stack, self.name(), identity, it, Some(resource));
        grant.map(of_grant).unwrap_or_default()
    }

    /// `None` while the URL may still serve the key: a party that fetched now would only keep it.
    fn key_removal(&self, now: Timestamp) -> Option<KeyRemoval> {
        let Published { keyring, problem, key_left_at, .. } = &self.published;
        if problem.as_ref().is_some_and(|problem| !problem.reason.serves_no_key()) {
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
